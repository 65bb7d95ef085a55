"""The table of geoms, and the tree over those that are static."""

import numpy as np

from torchray_kernels import layout
from torchray_kernels.build import binary, wide
from torchray_kernels.build.binary import Array

# A larger ellipsoid would cut too little from its box.
MAX_OVAL = 1.2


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


def oval(vertices: Array, low: Array, high: Array) -> float:
    """`layout.GEOM_OVAL` of a mesh in this box."""
    half = (high.astype(np.float64) - low) / 2
    with np.errstate(all="ignore"):
        scaled = (vertices - (low + half)) / (half + layout.OVAL_SLACK * half.max())
    size = np.sqrt(np.einsum("ni,ni->n", scaled, scaled).max())
    return 1.001 * float(size) if size < MAX_OVAL else 0.0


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


def moving_list(records: Array, geoms: Array, variant_rows: Array, variant_geoms: Array) -> Array:
    """These rows of the table, in a group for each body, and then these variants, each in a group of its own."""
    geoms = geoms[np.argsort(records[geoms, layout.GEOM_BODY], kind="stable")]
    body, reals = records[geoms, layout.GEOM_BODY], records[geoms].view(np.float32)
    rotation = reals[:, layout.GEOM_ROTATION : layout.GEOM_POSITION].reshape(-1, 3, 3).astype(np.float64)
    position, half, centre = (
        reals[:, start : start + 3].astype(np.float64)
        for start in (layout.GEOM_POSITION, layout.GEOM_HALF, layout.GEOM_CENTRE)
    )
    # The farthest corner of each box, along the geom's own axes.
    corner = np.abs(np.einsum("nji,nj->ni", rotation, position) + centre) + half
    radius = np.zeros(body.max(initial=0) + 1)
    np.maximum.at(radius, body, np.minimum(np.linalg.norm(corner, axis=1), layout.HUGE))
    moving = np.zeros((len(geoms) + len(variant_rows), layout.MOVING_WORDS), np.int32)
    carried = np.where(records[variant_geoms, layout.GEOM_FIXED], -1, records[variant_geoms, layout.GEOM_BODY])
    moving[:, layout.MOVING_SOURCE] = np.r_[geoms, ~variant_rows]
    moving[:, layout.MOVING_BODY] = np.r_[body, carried]
    moving[:, layout.MOVING_END] = np.r_[np.searchsorted(body, body, "right"), np.arange(len(geoms), len(moving)) + 1]
    moving.view(np.float32)[: len(geoms), layout.MOVING_RADIUS] = radius[body]
    return moving
