"""Meshes and height fields as trees in one pool of lines."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchray_kernels import layout
from torchray_kernels.build import binary, wide
from torchray_kernels.build.binary import Array

SAMPLED_TRIANGLES = 10_000


class Surfaces(NamedTuple):
    """The pool, and for each mesh and then each height field its root and its box."""

    lines: Array
    roots: Array
    low: Array  # [surfaces, 3]
    high: Array


def encode_surfaces(meshes: Sequence[tuple[Array, Array]], fields: Sequence[tuple[Array, Array]]) -> Surfaces:
    """Meshes are (vertices, faces). Height fields are (heights [rows, columns], (half x, half y, base depth))."""
    parts = [Surfaces(np.empty((0, layout.LINE), np.int32), np.empty(0, int), np.empty((0, 3)), np.empty((0, 3)))]
    if meshes:
        parts.append(_encode_meshes(meshes))
    line = len(parts[-1].lines)
    for heights, extent in fields:
        parts.append(encode_field(heights, extent, line))
        line += len(parts[-1].lines)
    return Surfaces(*map(np.concatenate, zip(*parts, strict=True)))


def tighter_turn(vertices: Array, faces: Array, rotation: Array) -> Array:
    """This rotation if it brings the edges clearly nearer to the axes, and otherwise none.

    The triangles' own boxes would not tell: half a square has as tight a box at 45 degrees, but a leaf of them has not.
    """
    triangles = vertices[faces[:: len(faces) // SAMPLED_TRIANGLES + 1]].astype(np.float64)
    edges = triangles - np.roll(triangles, 1, axis=1)
    return rotation if np.abs(edges @ rotation.T).sum() < 0.99 * np.abs(edges).sum() else np.eye(3)


def _encode_meshes(meshes: Sequence[tuple[Array, Array]]) -> Surfaces:
    triangles = np.concatenate([vertices[faces] for vertices, faces in meshes])
    face_ids = np.concatenate([np.arange(len(faces)) for _, faces in meshes])
    mesh_of = np.repeat(np.arange(len(meshes)), [len(faces) for _, faces in meshes])
    trees = binary.split(_boxes(triangles), mesh_of, layout.WIDTH, np.zeros(len(mesh_of), bool))

    # Leaves in the order of their first face keep whatever locality the mesh came with.
    by_leaf = np.argsort(trees.node_of, kind="stable")
    count = np.bincount(trees.node_of)
    start, leaves = np.cumsum(count) - count, np.flatnonzero(count)
    leaves = leaves[np.argsort(by_leaf[start[leaves]])]
    slot = np.arange(layout.WIDTH)
    members = by_leaf[start[leaves, None] + slot * (slot < count[leaves, None])]
    links = np.zeros(len(trees.left), int)
    links[leaves] = wide.link(layout.BLOCK_LINES * np.arange(len(leaves)), layout.TRIANGLES)
    return _with_nodes(_blocks(triangles[members], face_ids[members]), trees, links, 0, trees)


def encode_field(heights: Array, extent: Array, first_line: int) -> Surfaces:
    """The tree's shape does not depend on the heights, so other heights fit the same lines."""
    rows, columns = heights.shape
    x = np.linspace(-extent[0], extent[0], columns, dtype=np.float64).astype(np.float32)
    y = np.linspace(-extent[1], extent[1], rows, dtype=np.float64).astype(np.float32)
    patches, patch_boxes = _patches(x, y, heights)
    walls = _walls(x, y, heights, float(extent[2]))
    boxes = np.concatenate([patch_boxes, _boxes(walls.reshape(len(walls), -1, 3))], axis=1)
    items = np.arange(boxes.shape[1])
    level = boxes.copy()
    level[2], level[5] = 0, x[0] - x[1]
    trees = binary.split(level, np.zeros_like(items), 1, items >= len(patches))
    links = np.zeros(len(trees.left), int)
    links[trees.node_of] = np.r_[
        wide.link(first_line + np.arange(len(patches)), layout.PATCH),
        wide.link(first_line + len(patches) + layout.BLOCK_LINES * np.arange(len(walls)), layout.TRIANGLES),
    ]
    face_ids = np.full(walls.shape[:2], -1)
    face_ids[-1] = 0
    leaves = np.concatenate([patches, _blocks(walls, face_ids)])
    return _with_nodes(leaves, binary.refit(trees, boxes), links, first_line, trees)


def _with_nodes(
    leaves: Array, trees: binary.BinaryTrees, links: Array, first_line: int, shaped_like: binary.BinaryTrees
) -> Surfaces:
    first_node, roots = first_line + len(leaves), trees.levels[0]
    return Surfaces(
        np.concatenate([leaves, wide.pack(trees, links, first_node, shaped_like)]),
        wide.link(first_node + layout.NODE_LINES * np.arange(roots.stop), layout.NODE),
        trees.boxes[:3, roots].T,
        -trees.boxes[3:, roots].T,
    )


def _boxes(points: Array) -> Array:
    """The boxes [6, n] of point sets [n, points, 3]."""
    by_point = np.ascontiguousarray(points.transpose(1, 2, 0))
    return np.concatenate([by_point.min(0), -by_point.max(0)])


def _blocks(triangles: Array, face_ids: Array) -> Array:
    rows = triangles.reshape(-1, layout.WIDTH, 9).transpose(0, 2, 1).view(np.int32)
    return np.concatenate([rows, face_ids[:, None].astype(np.int32)], axis=1).reshape(-1, layout.LINE)


def _patches(x: Array, y: Array, heights: Array) -> tuple[Array, Array]:
    # Past an odd edge a patch repeats the last row or column; the triangles there have no area.
    r, c = (np.minimum(np.arange(0, len(axis) - 1, 2)[:, None] + np.arange(3), len(axis) - 1) for axis in (y, x))
    patches: Array = np.zeros((len(r), len(c), layout.LINE), np.float32)
    patches[..., layout.PATCH_X : layout.PATCH_Y] = x[c]
    patches[..., layout.PATCH_Y : layout.PATCH_Z] = y[r][:, None]
    corners = heights[r[:, None, :, None], c[None, :, None, :]]
    patches[..., layout.PATCH_Z : layout.PATCH_END] = corners.reshape(len(r), len(c), 9)
    patches = patches.reshape(-1, layout.LINE)
    axes = np.split(patches.T[: layout.PATCH_END].copy(), [layout.PATCH_Y, layout.PATCH_Z])
    return patches.view(np.int32), np.stack([axis.min(0) for axis in axes] + [-axis.max(0) for axis in axes])


def _walls(x: Array, y: Array, heights: Array, base: float) -> Array:
    """A height field's sides and base as blocks [n, 8, 3, 3] of triangles that face outward; the base's top is last."""
    grid = np.stack(np.broadcast_arrays(x, y[:, None], heights), -1)
    floor, strips = min(float(heights.min()), 0.0), []
    for edge in (grid[0], grid[:, -1], grid[-1, ::-1], grid[::-1, 0]):
        foot = np.c_[edge[:, :2], np.full(len(edge), floor - base)]
        strips.append(_quads(foot[:-1], foot[1:], edge[1:], edge[:-1]))
    corners = grid[[0, 0, -1, -1], [0, -1, -1, 0], None]
    for depth, ring in ((base, corners[::-1]), (0.0, corners)):
        strips.append(_quads(*(ring * [1, 1, 0] + [0, 0, floor - depth])))
    filled = [np.pad(strip, [(0, -len(strip) % layout.WIDTH), (0, 0), (0, 0)], "edge") for strip in strips]
    return np.concatenate(filled).astype(np.float32).reshape(-1, layout.WIDTH, 3, 3)


def _quads(a: Array, b: Array, c: Array, d: Array) -> Array:
    return np.stack([a, b, c, a, c, d], axis=1).reshape(-1, 3, 3)
