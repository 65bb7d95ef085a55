"""Vertices and faces: splitting polygons, moving and joining."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from torchray.checks import Array
from torchray.errors import TorchrayError, UnsupportedError

Triangles = tuple[Array, Array]
# To try every corner of a long outline would take quadratic time.
_CORNERS_TRIED = 64


def transformed(vertices: Array, faces: Array, linear: Array, offset: Any = 0.0) -> Triangles:
    """A mirror would turn the triangles inside out, so it reverses them too."""
    return vertices @ linear.T + offset, faces[:, ::-1] if np.linalg.det(linear) < 0 else faces


def joined(parts: Iterable[Triangles]) -> Triangles:
    vertices, faces, count = [np.zeros((0, 3))], [np.zeros((0, 3), np.int64)], 0
    for points, triangles in parts:
        vertices.append(points)
        faces.append(_indexing(points, triangles) + count)
        count += len(points)
    return np.concatenate(vertices), np.concatenate(faces)


def triangulate(vertices: Array, polygons: Iterable[Sequence[int] | Array]) -> Array:
    by_corners = defaultdict(list)
    for polygon in polygons:
        by_corners[len(polygon)].append(polygon)
    if min(by_corners, default=3) < 3:
        raise TorchrayError("a face has fewer than 3 corners; the file is damaged or cut short")
    groups = [_indexing(vertices, np.array(group, np.int64)) for group in by_corners.values()]
    return np.concatenate([np.zeros((0, 3), np.int64), *(_fans(vertices, group) for group in groups)])


def _indexing(vertices: Array, faces: Array) -> Array:
    if faces.size and (faces.min() < 0 or faces.max() >= len(vertices)):
        raise TorchrayError(f"a face refers to a vertex that is not among the {len(vertices)}; the file is damaged")
    return faces


def _fans(vertices: Array, polygons: Array) -> Array:
    """Each polygon is fanned from a corner that sees all of it: from another, a concave one would gain area."""
    corners = polygons.shape[1]
    if corners == 3:
        return polygons
    fan, done = np.array([[0, i, i + 1] for i in range(1, corners - 1)]), []
    for _ in range(min(corners, _CORNERS_TRIED)):
        a, b, c = np.moveaxis(vertices[polygons[:, fan]], 2, 0)
        areas = np.cross(b - a, c - a)
        total = areas.sum(1, keepdims=True)
        # The margin is for corners on a straight edge, whose coordinates were rounded.
        folds = ((areas * total).sum(-1) < -1e-4 * (total**2).sum(-1)).any(1)
        done.append(polygons[~folds])
        polygons = np.roll(polygons[folds], -1, 1)
        if not len(polygons):
            break
    # A quad that folds from every corner crosses itself, so no split is better than another.
    if len(polygons) and corners > 4:
        raise UnsupportedError(f"it has a concave face of {corners} corners; export it with its faces triangulated")
    return np.concatenate([*done, polygons])[:, fan].reshape(-1, 3)
