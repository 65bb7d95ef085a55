"""Geoms as triangles, for a browser to draw. viser brings trimesh with it."""

import numpy as np

from torchray.checks import Array
from torchray.extras import optional
from torchray.scene import HeightField, Mesh

# Half the width that an infinite plane is drawn with.
HORIZON = 30.0


def triangles(kind: str, size: Array, surface: Mesh | HeightField | None) -> tuple[Array, Array]:
    """Vertices in the geom's frame, and faces."""
    if isinstance(surface, Mesh):
        return surface.vertices.numpy(), surface.faces.numpy()
    if isinstance(surface, HeightField):
        return _sheet(surface.heights.numpy(), *surface.half_size)
    if kind == "plane":
        return _sheet(np.zeros((2, 2)), *np.where(size[:2] > 0, size[:2], HORIZON))
    creation = optional("trimesh.creation")
    if kind == "box":
        mesh = creation.box(2 * size)
    elif kind in ("sphere", "ellipsoid"):
        mesh = creation.icosphere().apply_scale(size[0] if kind == "sphere" else size)
    else:
        mesh = getattr(creation, kind)(radius=size[0], height=2 * size[1])
    return np.asarray(mesh.vertices), np.asarray(mesh.faces)


def _sheet(heights: Array, half_x: float, half_y: float) -> tuple[Array, Array]:
    rows, columns = heights.shape
    x, y = np.meshgrid(np.linspace(-half_x, half_x, columns), np.linspace(-half_y, half_y, rows))
    corner = np.arange(heights.size).reshape(rows, columns)[:-1, :-1].reshape(-1, 1, 1)
    faces = corner + np.array([[0, 1, columns + 1], [0, columns + 1, columns]])
    return np.stack([x, y, heights], -1).reshape(-1, 3), faces.reshape(-1, 3)
