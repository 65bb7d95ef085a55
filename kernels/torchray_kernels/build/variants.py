"""What `refit` starts from: the tree over an environment's variants, and surfaces whose vertices can be replaced."""

from typing import NamedTuple

import numpy as np

from torchray_kernels import layout
from torchray_kernels.build import wide
from torchray_kernels.build.binary import Array
from torchray_kernels.build.surfaces import Field, Origins, encode_field, encode_meshes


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
    # Where large triangles are cut, more values follow the surface's own. Each is a weighted sum of three of those.
    terms: Array
    weights: Array


def mesh_template(vertices: Array, faces: Array) -> Template:
    """Its values are the vertices, flattened. The tree is that of this shape, which suits any bending of it."""
    surface, origins = encode_meshes([(vertices, faces)])
    corners, terms, weights = _corners(origins, len(vertices))
    sources = np.full((len(corners), 10, layout.WIDTH), -1)
    sources[:, :-1] = (3 * corners[..., None] + np.arange(3)).reshape(-1, layout.WIDTH, 9).transpose(0, 2, 1)
    terms = (3 * terms[:, None] + np.arange(3)[:, None]).reshape(-1, 3)
    return _template(surface.lines, sources.ravel(), terms, weights.repeat(3, 0))


def field_template(shape: tuple[int, ...], extent: Array) -> Template:
    """Its values are the heights, flattened, then the height of its floor and that of its bottom."""
    surface, origins = encode_field(Field(np.zeros(shape, np.float32), extent), 0)
    corners, terms, weights = _corners(origins, shape[0] * shape[1] + 2)
    of_patches = np.full((len(origins.patches), layout.LINE), -1)
    of_patches[:, layout.PATCH_Z : layout.PATCH_END] = origins.patches
    of_blocks = np.full((len(corners), 10, layout.WIDTH), -1)
    of_blocks[:, 2:9:3] = corners.transpose(0, 2, 1)
    return _template(surface.lines, np.r_[of_patches.ravel(), of_blocks.ravel()], terms, weights)


def _corners(origins: Origins, given: int) -> tuple[Array, Array, Array]:
    """The blocks' corners [blocks, 8, 3] as indices. Those from `given` on are new, with these terms and weights."""
    weights = origins.pieces.weights.reshape(-1, 3)
    terms = origins.corners[origins.pieces.parents].repeat(3, 0)
    corners = terms[np.arange(len(terms)), weights.argmax(1)].astype(int)
    mixed = ((terms != corners[:, None]) & (weights > 0)).any(1)
    new, index = np.unique(np.c_[terms, weights][mixed], axis=0, return_inverse=True)
    corners[mixed] = given + index.ravel()
    return np.r_[origins.corners, corners.reshape(-1, 3)][origins.members], new[:, :3].astype(int), new[:, 3:].copy()


def _template(lines: Array, sources: Array, terms: Array, weights: Array) -> Template:
    root = len(sources) // layout.LINE
    nodes, shifts = lines[root:].reshape(-1, layout.NODE_WORDS), np.zeros_like(lines)
    links, of_nodes = nodes[:, layout.NODE_LINKS : layout.NODE_ORDER], shifts[root:].reshape(nodes.shape)
    of_nodes[:, layout.NODE_LINKS : layout.NODE_ORDER] = (links != layout.EMPTY) << layout.TAG_BITS
    of_nodes[1:, layout.NODE_PARENT] = 1
    starts = [0, 1]
    while below := int((links[starts[-2] : starts[-1]] & layout.TAG_MASK == layout.NODE).sum()):
        starts.append(starts[-1] + below)
    levels = root + layout.NODE_LINES * np.array(starts, np.int32)
    return Template(lines, shifts, sources.astype(np.int32), levels, terms, weights)
