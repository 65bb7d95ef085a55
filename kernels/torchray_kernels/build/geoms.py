"""The table of geoms, and the tree over those that are static."""

import numpy as np

from torchray_kernels import layout
from torchray_kernels.build import binary, wide
from torchray_kernels.build.binary import Array


def encode_geoms(
    *,
    kind: Array,
    rotation: Array,
    position: Array,
    half: Array,
    centre: Array,
    body: Array,
    root: Array,
    cells: Array,
    fixed: Array,
) -> Array:
    """One record per geom; see `layout` for the fields."""
    records = np.zeros((len(kind), layout.GEOM_WORDS), np.int32)
    reals = records.view(np.float32)
    reals[:, layout.GEOM_ROTATION : layout.GEOM_POSITION] = rotation.reshape(-1, 9)
    for start, vectors in ((layout.GEOM_POSITION, position), (layout.GEOM_HALF, half), (layout.GEOM_CENTRE, centre)):
        reals[:, start : start + 3] = vectors
    records[:, layout.GEOM_KIND] = kind
    records[:, layout.GEOM_ID] = np.arange(len(kind))
    records[:, layout.GEOM_BODY] = body
    records[:, layout.GEOM_ROOT] = root
    records[:, layout.GEOM_CELLS : layout.GEOM_END] = cells
    records[:, layout.GEOM_FIXED] = fixed
    return records


def static_tree(records: Array, rows: Array) -> Array:
    """The lines of a tree over these rows of the table."""
    if not len(rows):
        return np.empty((0, layout.LINE), np.int32)
    reals = records[rows].view(np.float32)
    rotation = reals[:, layout.GEOM_ROTATION : layout.GEOM_POSITION].reshape(-1, 3, 3).astype(np.float64)
    position, half, centre = (
        reals[:, start : start + 3] for start in (layout.GEOM_POSITION, layout.GEOM_HALF, layout.GEOM_CENTRE)
    )
    middle = position + np.einsum("nij,nj->ni", rotation, centre)
    reach = np.minimum(np.einsum("nij,nj->ni", np.abs(rotation), half), layout.HUGE)
    boxes = np.concatenate([middle - reach, -(middle + reach)], axis=1).T.astype(np.float32, order="C")
    # An infinite plane would widen every box above it.
    trees = binary.split(boxes, np.zeros_like(rows), 1, apart=reach.max(1) > layout.MAX_LENGTH)
    links = np.zeros(len(trees.left), int)
    links[trees.node_of] = wide.link(rows, layout.GEOM)
    return wide.pack(trees, links, 0, trees)
