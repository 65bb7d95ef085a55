"""What `refit` starts from: the tree over an environment's variants, and surfaces whose vertices can be replaced."""

from typing import NamedTuple

import numpy as np

from torchray_kernels import layout
from torchray_kernels.build import wide
from torchray_kernels.build.binary import Array
from torchray_kernels.build.surfaces import encode_field, encode_surfaces


def own_tree(leaves: int) -> tuple[Array, Array]:
    """A full tree with room for this many variants and none in it yet, and its levels."""
    counts = [max(-(-leaves // layout.WIDTH), 1)]
    while counts[0] > 1:
        counts.insert(0, -(-counts[0] // layout.WIDTH))
    starts = np.r_[0, np.cumsum(counts)]
    nodes = np.zeros((starts[-1], layout.NODE_WORDS), np.int32)
    nodes.view(np.float32)[:, layout.NODE_HALF : layout.NODE_LINKS] = -layout.HUGE
    nodes[:, layout.NODE_ORDER : layout.NODE_PARENT] = layout.IN_SLOT_ORDER
    nodes[0, layout.NODE_PARENT], nodes[0, layout.ROOT_LEAVES] = -1, leaves
    for above, start, count in zip(starts, starts[1:], counts[1:], strict=False):
        child = start + np.arange(count)
        parent, slot = np.divmod(np.arange(count), layout.WIDTH)
        nodes[above + parent, layout.NODE_LINKS + slot] = wide.link(layout.NODE_LINES * child, layout.NODE)
        nodes[child, layout.NODE_PARENT] = layout.NODE_LINES * (above + parent)
    return nodes.reshape(-1, layout.GEOM_WORDS), (layout.NODE_LINES * starts).astype(np.int32)


class Template(NamedTuple):
    """A surface as if it began at line 0: its leaves, then its nodes."""

    lines: Array
    shifts: Array  # what each word grows by for every line that the surface lies further on
    sources: Array  # as `query.SurfaceRefit` has them
    levels: Array


def mesh_template(vertices: Array, faces: Array) -> Template:
    """Its values are the vertices, flattened. The tree is that of this shape, which suits any bending of it."""
    surface = encode_surfaces([(vertices, faces)], [])
    root = int(surface.roots[0]) >> layout.TAG_BITS
    face_ids = surface.lines[:root].reshape(-1, 10, layout.WIDTH)[:, -1]
    sources = np.full((len(face_ids), 10, layout.WIDTH), -1)
    sources[:, :-1] = (3 * faces[face_ids][..., None] + np.arange(3)).reshape(-1, layout.WIDTH, 9).transpose(0, 2, 1)
    return _template(surface.lines, root, sources)


def field_template(shape: tuple[int, ...], extent: Array) -> Template:
    """Its values are the heights, flattened, then the height of its floor and that of its bottom."""
    (rows, columns), surface = shape, encode_field(np.ones(shape, np.float32), extent, 0)
    root, patches = int(surface.roots[0]) >> layout.TAG_BITS, (rows // 2) * (columns // 2)

    def source(x: Array, y: Array, z: Array) -> Array:
        row, column = (
            np.rint((at / half + 1) / 2 * (n - 1)) for at, half, n in ((y, extent[1], rows), (x, extent[0], columns))
        )
        return np.where(z > 0, row.astype(int) * columns + column.astype(int), rows * columns + (z < 0))

    reals, sources = surface.lines[:root].view(np.float32), np.full((root, layout.LINE), -1)
    x, y, z, _ = np.split(reals[:patches], [layout.PATCH_Y, layout.PATCH_Z, layout.PATCH_END], 1)
    sources[:patches, layout.PATCH_Z : layout.PATCH_END] = source(np.tile(x, 3), y.repeat(3, 1), z)
    walls, wall_sources = (words[patches:].reshape(-1, 10, layout.WIDTH) for words in (reals, sources))
    wall_sources[:, 2:9:3] = source(walls[:, 0:9:3], walls[:, 1:9:3], walls[:, 2:9:3])
    return _template(surface.lines, root, sources)


def _template(lines: Array, root: int, sources: Array) -> Template:
    nodes, shifts = lines[root:].reshape(-1, layout.NODE_WORDS), np.zeros_like(lines)
    links, of_nodes = nodes[:, layout.NODE_LINKS : layout.NODE_ORDER], shifts[root:].reshape(nodes.shape)
    of_nodes[:, layout.NODE_LINKS : layout.NODE_ORDER] = (links != layout.EMPTY) << layout.TAG_BITS
    of_nodes[1:, layout.NODE_PARENT] = 1
    starts = [0, 1]
    while below := int((links[starts[-2] : starts[-1]] & layout.TAG_MASK == layout.NODE).sum()):
        starts.append(starts[-1] + below)
    levels = root + layout.NODE_LINES * np.array(starts, np.int32)
    return Template(lines, shifts, sources.astype(np.int32).ravel(), levels)
