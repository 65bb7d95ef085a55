"""Simulators behind one protocol: a scene, its current poses, and capabilities."""

from torchray.backends.base import Backend
from torchray.backends.host import HostBackend
from torchray.backends.registry import create, names

__all__ = ["Backend", "HostBackend", "create", "names"]
