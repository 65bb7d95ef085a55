"""Vertices and faces: splitting polygons, moving and joining."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import mapbox_earcut
import numpy as np

from torchray import limits
from torchray.checks import Array
from torchray.errors import TorchrayError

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
        faces.append(indexing(points, triangles) + count)
        count += len(points)
    return np.concatenate(vertices), np.concatenate(faces)


def triangulate(vertices: Array, polygons: Iterable[Sequence[int] | Array]) -> Array:
    listed = list(polygons)
    return split(vertices, np.array([len(polygon) for polygon in listed], np.int64), list(chain.from_iterable(listed)))


def split(vertices: Array, counts: Array, corners: Any) -> Array:
    """The triangles of polygons that have `counts` of the `corners` each."""
    indices, counts = indexing(vertices, np.asarray(corners, np.int64)), np.asarray(counts, np.int64)
    if counts.min(initial=3) < 3:
        raise TorchrayError("a face has fewer than 3 corners; the file is damaged or cut short")
    if counts.sum() != len(indices):
        raise TorchrayError(f"its faces have {counts.sum()} corners and {len(indices)} indices; the file is damaged")
    limits.check("it", int((counts - 2).sum()), "triangles")
    starts = counts.cumsum() - counts
    groups = (indices[starts[counts == count, None] + np.arange(count)] for count in dict.fromkeys(counts.tolist()))
    return np.concatenate([np.zeros((0, 3), np.int64), *(_fans(vertices, group) for group in groups)])


def trimmed(vertices: Array, faces: Array) -> Triangles:
    """Without the vertices that no face uses."""
    used, index = np.unique(faces, return_inverse=True)
    return vertices[used], index.reshape(-1, 3)


def indexing(vertices: Array, faces: Array) -> Array:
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
    if corners == 4:
        return np.concatenate([*done, polygons])[:, fan].reshape(-1, 3)
    return np.concatenate([np.concatenate(done)[:, fan].reshape(-1, 3), *(_ears(vertices, one) for one in polygons)])


def _ears(vertices: Array, polygon: Array) -> Array:
    """Split as seen along the axis that is nearest to its normal."""
    points = vertices[polygon] - vertices[polygon[0]]
    normal = np.cross(points, np.roll(points, -1, 0)).sum(0)
    outline = np.ascontiguousarray(np.delete(points, np.abs(normal).argmax(), 1), float)
    ears = mapbox_earcut.triangulate_float64(outline, np.array([len(outline)], np.uint32)).reshape(-1, 3)
    a, b, c = np.moveaxis(points[ears], 1, 0)
    faces: Array = polygon[np.where((np.cross(b - a, c - a) @ normal < 0)[:, None], ears[:, ::-1], ears)]
    return faces
