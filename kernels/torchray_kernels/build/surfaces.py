"""Meshes and height fields as trees in one pool of lines."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchray_kernels import layout
from torchray_kernels.build import binary, wide
from torchray_kernels.build.binary import Array
from torchray_kernels.build.cutting import Pieces, as_seen, cut, may_be_long

SAMPLED_TRIANGLES = 10_000
# The parts of a height field: its ground, the top and the bottom of its base, and then its four sides.
GROUND, TOP, PARTS = 0, 1, 7


class Surfaces(NamedTuple):
    """The pool, and for each mesh and then each height field its root and its box."""

    lines: Array
    roots: Array
    low: Array  # [surfaces, 3]
    high: Array


class Field(NamedTuple):
    """A height field."""

    heights: Array  # [rows, columns]
    extent: Array  # half x, half y, base depth
    shift: Array = np.zeros(3)  # of all of it, in its tree


class Origins(NamedTuple):
    """Where the triangles of a surface's blocks come from."""

    corners: Array  # [triangles, 3]: a mesh's vertices, or a field's heights, after which come its floor and bottom
    pieces: Pieces  # of those triangles
    members: Array  # [blocks, 8]: a triangle, or counting on after those a piece
    patches: Array  # [patches, 9]: the heights of the patches, which lie before the blocks


def encode_surfaces(meshes: Sequence[tuple[Array, Array]], fields: Sequence[Field]) -> Surfaces:
    """Meshes are (vertices, faces). Float64 vertices are rounded only after large triangles are cut."""
    parts = [Surfaces(np.empty((0, layout.LINE), np.int32), np.empty(0, int), np.empty((0, 3)), np.empty((0, 3)))]
    if meshes:
        parts.append(encode_meshes(meshes)[0])
    line = len(parts[-1].lines)
    for field in fields:
        parts.append(encode_field(field, line)[0])
        line += len(parts[-1].lines)
    return Surfaces(*map(np.concatenate, zip(*parts, strict=True)))


def tighter_turn(vertices: Array, faces: Array, rotation: Array) -> Array:
    """This rotation if it brings the edges clearly nearer to the axes, and otherwise none.

    The triangles' own boxes would not tell: half a square has as tight a box at 45 degrees, but a leaf of them has not.
    """
    triangles = vertices[faces[:: len(faces) // SAMPLED_TRIANGLES + 1]].astype(np.float64)
    edges = triangles - np.roll(triangles, 1, axis=1)
    return rotation if np.abs(edges @ rotation.T).sum() < 0.99 * np.abs(edges).sum() else np.eye(3)


def encode_meshes(meshes: Sequence[tuple[Array, Array]]) -> tuple[Surfaces, Origins]:
    triangles = np.concatenate([vertices.astype(np.float32).take(faces, axis=0) for vertices, faces in meshes])
    face_ids = np.concatenate([np.arange(len(faces)) for _, faces in meshes])
    mesh_of = np.repeat(np.arange(len(meshes)), [len(faces) for _, faces in meshes])
    boxes = _boxes(triangles)
    large = may_be_long(boxes)
    owners, starts = np.unique(mesh_of[large], return_index=True)
    by_mesh = zip(owners, np.split(face_ids[large], starts)[1:], strict=True)
    exact = np.concatenate([np.empty((0, 3, 3)), *(meshes[i][0][meshes[i][1][faces]] for i, faces in by_mesh)])
    pieces, items = cut(exact, mesh_of[large]), np.arange(len(triangles))
    if len(pieces.parents):
        small, pieces = pieces.of(exact).astype(np.float32), pieces._replace(parents=large[pieces.parents])
        items = np.delete(np.arange(len(triangles) + len(small)), pieces.parents)
        triangles, boxes = np.r_[triangles, small], np.c_[boxes, _boxes(small)].take(items, axis=1)
        face_ids, mesh_of = np.r_[face_ids, face_ids[pieces.parents]], np.r_[mesh_of, mesh_of[pieces.parents]][items]
    mostly_cut = 2 * np.bincount(mesh_of, items >= len(face_ids) - len(pieces.parents)) > np.bincount(mesh_of)
    if mostly_cut.any():
        shape, leaves, members = _leaves(np.where(mostly_cut[mesh_of], as_seen(boxes), boxes), mesh_of)
        trees = binary.refit(shape, boxes)
    else:
        trees, leaves, members = _leaves(boxes, mesh_of)
        shape = trees
    links, members = np.zeros(len(trees.left), int), items[members]
    links[leaves] = wide.link(layout.BLOCK_LINES * np.arange(len(leaves)), layout.TRIANGLES)
    origins = Origins(np.concatenate([faces for _, faces in meshes]), pieces, members, np.empty((0, 9), int))
    return _with_nodes(_blocks(triangles, face_ids, members), trees, links, 0, shape), origins


def _leaves(boxes: Array, tree_of: Array) -> tuple[binary.BinaryTrees, Array, Array]:
    """Trees over triangles, their leaves, and the eight triangles of each."""
    trees = binary.split(boxes, tree_of, layout.WIDTH, np.zeros(len(tree_of), bool))
    # Blocks in the order of the tree lie near their neighbours in memory.
    leaf = trees.node_of[trees.items]
    start = np.flatnonzero(np.diff(leaf, prepend=-1))
    slot, count = np.arange(layout.WIDTH), np.diff(start, append=len(leaf))
    return trees, leaf[start], trees.items[start[:, None] + slot * (slot < count[:, None])]


def encode_field(field: Field, first_line: int) -> tuple[Surfaces, Origins]:
    """The tree is shaped as if the ground were level, so that other heights suit it too."""
    (rows, columns), (half_x, half_y, base) = field.heights.shape, field.extent
    floor = min(float(field.heights.min()), 0.0)
    x = np.linspace(-half_x, half_x, columns, dtype=np.float64) + field.shift[0]
    y = np.linspace(-half_y, half_y, rows, dtype=np.float64) + field.shift[1]
    z = np.r_[field.heights.ravel().astype(np.float64), floor, floor - base] + field.shift[2]
    patches, patch_boxes, grid = _patches(x, y, z)
    coarse = may_be_long(patch_boxes)
    corners, part = _field_triangles(rows, columns, grid[coarse])
    row, column = np.divmod(corners[..., 0], columns)
    exact = np.stack([x[column], y[row], z[corners[..., 1]]], -1)
    pieces = cut(exact, np.zeros_like(part))
    triangles, part = np.r_[exact, pieces.of(exact)].astype(np.float32), np.r_[part, part[pieces.parents]]
    members = _field_blocks(triangles, part, pieces.parents)
    if len(coarse):
        patches, grid = np.delete(patches, coarse, 0), np.delete(grid, coarse, 0)
        patch_boxes = np.delete(patch_boxes, coarse, 1)

    boxes = np.concatenate([patch_boxes, _boxes(triangles[members].reshape(len(members), -1, 3))], axis=1)
    level = boxes.copy()
    level[2], level[5] = 0, x[0] - x[1]
    apart = np.r_[np.zeros(len(patches), bool), part[members[:, 0]] != GROUND]
    trees = binary.split(level, np.zeros(len(apart), int), 1, apart)
    links = np.zeros(len(trees.left), int)
    links[trees.node_of] = np.r_[
        wide.link(first_line + np.arange(len(patches)), layout.PATCH),
        wide.link(first_line + len(patches) + layout.BLOCK_LINES * np.arange(len(members)), layout.TRIANGLES),
    ]
    leaves = np.concatenate([patches, _blocks(triangles, np.where(part <= TOP, 0, -1), members)])
    surface = _with_nodes(leaves, binary.refit(trees, boxes), links, first_line, trees)
    if not len(coarse):
        root = surface.lines[len(leaves) :].reshape(-1)
        root[layout.ROOT_PATCHES] = len(leaves)
        root[layout.ROOT_FLOOR] = layout.BLOCK_LINES * (len(members) - np.argmax(part[members[:, 0]] == TOP))
    return surface, Origins(corners[..., 1], pieces, members, grid)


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


def _blocks(triangles: Array, face_ids: Array, members: Array) -> Array:
    rows = triangles.take(members, axis=0).reshape(-1, layout.WIDTH, 9).transpose(0, 2, 1).view(np.int32)
    ids, later = face_ids[members].astype(np.int32), members[:, 1:]
    ids[:, 1:][(later == members[:, :1]) | (later == members[:, :-1])] = layout.SPARE
    return np.concatenate([rows, ids[:, None]], axis=1).reshape(-1, layout.LINE)


def _patches(x: Array, y: Array, z: Array) -> tuple[Array, Array, Array]:
    """Their lines, their boxes, and which heights they have."""
    # Past an odd edge a patch repeats the last row or column; the triangles there have no area.
    r, c = (np.minimum(np.arange(0, len(axis) - 1, 2)[:, None] + np.arange(3), len(axis) - 1) for axis in (y, x))
    grid = ((len(x) * r).astype(np.int32)[:, None, :, None] + c.astype(np.int32)[:, None]).reshape(len(r), len(c), 9)
    patches: Array = np.zeros((len(r), len(c), layout.LINE), np.float32)
    patches[..., layout.PATCH_X : layout.PATCH_Y] = x[c]
    patches[..., layout.PATCH_Y : layout.PATCH_Z] = y[r][:, None]
    patches[..., layout.PATCH_Z : layout.PATCH_END] = z.astype(np.float32)[grid]
    patches = patches.reshape(-1, layout.LINE)
    axes = np.split(patches.T[: layout.PATCH_END].copy(), [layout.PATCH_Y, layout.PATCH_Z])
    boxes = np.stack([axis.min(0) for axis in axes] + [-axis.max(0) for axis in axes])
    return patches.view(np.int32), boxes, grid.reshape(-1, 9)


def _field_triangles(rows: int, columns: int, patches: Array) -> tuple[Array, Array]:
    """Those of these patches, the base and the sides, facing outward, and the part that each is of.

    A corner is two numbers: its point of the grid, and which height it has.
    """
    floor, bottom = rows * columns, rows * columns + 1
    ground = patches[:, np.transpose(layout.PATCH_AS_BLOCK[2::3]) - layout.PATCH_Z].reshape(-1, 3)
    ground = ground[(ground != np.roll(ground, 1, 1)).all(1)]
    ring = np.array([0, columns - 1, floor - 1, floor - columns])
    parts = [np.stack([ground, ground], -1)]
    for points, height in ((ring, floor), (ring[::-1], bottom)):
        parts.append(_quads(*np.c_[points, np.full(4, height)][:, None]))
    for start, end, step in zip(ring, np.roll(ring, -1), (1, columns, -1, -columns), strict=True):
        points = np.arange(start, end + step, step)
        edge, foot = np.c_[points, points], np.c_[points, np.full(len(points), bottom)]
        parts.append(_quads(foot[:-1], foot[1:], edge[1:], edge[:-1]))
    return np.concatenate(parts), np.repeat(np.arange(PARTS), [len(part) for part in parts])


def _field_blocks(triangles: Array, part: Array, parents: Array) -> Array:
    """The triangles that were not cut and the pieces, which come last, in eights. Each eight is of one part."""
    whole = np.delete(np.arange(len(part) - len(parents)), parents)
    strips = (whole[part[whole] == one] for one in range(TOP, PARTS))
    blocks = [np.pad(strip, (0, -len(strip) % layout.WIDTH), "edge") for strip in strips if len(strip)]
    loose = np.r_[whole[part[whole] == GROUND], len(part) - len(parents) : len(part)]
    if len(loose):
        blocks.append(
            loose[_leaves(as_seen(_boxes(triangles[loose])), np.unique(part[loose], return_inverse=True)[1])[2]].ravel()
        )
    return np.concatenate(blocks).reshape(-1, layout.WIDTH)


def _quads(a: Array, b: Array, c: Array, d: Array) -> Array:
    return np.stack([a, b, c, a, c, d], axis=1).reshape(-1, 3, 2)
