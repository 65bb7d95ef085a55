"""Meshes and height fields, which geoms refer to and share."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchray import checks, limits
from torchray.checks import Array
from torchray.errors import TorchrayError
from torchray_kernels import layout


def read_only(values: Array) -> Tensor:
    """A copy that torch refuses to change in place, so that an attempt to edit a scene is not silently lost."""
    with torch.inference_mode():
        return torch.tensor(values, dtype=torch.float32 if values.dtype.kind == "f" else None, device="cpu")


def lengths(name: str, value: Any, shape: tuple[int | str, ...]) -> Array:
    values = checks.array(name, value, shape)
    if values.size and np.abs(values).max() > layout.MAX_LENGTH:
        raise TorchrayError(
            f"{name} reaches {np.abs(values).max():g}; lengths are in metres, up to {layout.MAX_LENGTH:g}"
        )
    return values


class Mesh:
    """Triangles: `vertices` [n, 3] and `faces` [m, 3], anticlockwise when seen from the front."""

    name = ""

    def __init__(self, vertices: Any, faces: Any, *, name: str = "") -> None:
        self.name = name
        limits.check("the mesh", limits.elements(vertices) // 3, "vertices")
        limits.check("the mesh", limits.elements(faces) // 3, "triangles")
        self._vertices = lengths("vertices", vertices, ("n", 3)).astype(np.float32)
        indices = checks.array("faces", faces, ("m", 3), integer=True)
        if not len(indices):
            raise TorchrayError("a mesh needs at least one face")
        if indices.min() < 0 or indices.max() >= len(self._vertices):
            worst = indices.min() if indices.min() < 0 else indices.max()
            raise TorchrayError(f"faces refer to vertex {worst}, but there are {len(self._vertices)}, counted from 0")
        self._faces = indices.astype(np.int32)

    @property
    def vertices(self) -> Tensor:
        return read_only(self._vertices)

    @property
    def faces(self) -> Tensor:
        return read_only(self._faces)


class HeightField:
    """A solid under a grid of `heights` [rows, columns] in metres, with rows along +y and columns along +x.

    The grid spans `half_size` (x, y) to either side of its geom. The solid's floor is at zero, or at the
    lowest height if that is below zero, and under the floor lies a slab `base` thick.
    """

    def __init__(self, heights: Any, *, half_size: Any, base: float = 0.1) -> None:
        limits.check("the height field", limits.elements(heights), "heights")
        self._heights = lengths("heights", heights, ("rows", "columns")).astype(np.float32)
        if min(self._heights.shape) < 2:
            raise TorchrayError(f"heights needs at least 2 rows and 2 columns; got {list(self._heights.shape)}")
        half_x, half_y = (checks.positive("half_size", float(half)) for half in lengths("half_size", half_size, (2,)))
        self._extent = np.array([half_x, half_y, checks.positive("base", base, most=layout.MAX_LENGTH)])

    @property
    def heights(self) -> Tensor:
        return read_only(self._heights)

    @property
    def half_size(self) -> tuple[float, float]:
        return float(self._extent[0]), float(self._extent[1])

    @property
    def base(self) -> float:
        return float(self._extent[2])


class Rope(NamedTuple):
    """A capsule along each edge."""

    vertices: Array  # float32 [n, 3]
    edges: Array  # int32 [m, 2]
    radius: float
