"""The immutable description of what rays can hit."""

from torchray.scene.scene import Scene
from torchray.scene.surfaces import HeightField, Mesh

__all__ = ["HeightField", "Mesh", "Scene"]
