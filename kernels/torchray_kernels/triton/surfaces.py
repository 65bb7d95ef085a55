"""The queue of meshes and height fields that a warp has met, and the walks through their trees.

Putting them off lets lanes walk different surfaces side by side, and frees the registers of the walk over geoms.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.grid import walk_grid
from torchray_kernels.triton.lanes import walk_lanes
from torchray_kernels.triton.machine import Words, bits_of, in_place, load_words, reciprocal
from torchray_kernels.triton.packets import WARP
from torchray_kernels.triton.placing import World, record_of
from torchray_kernels.triton.rays import NOTHING, Best, Ray, in_frame_of, near_for
from torchray_kernels.triton.triangles import sight_of
from torchray_kernels.triton.vectors import (
    Vector,
    absolute,
    any_lane,
    cross,
    dot,
    gap_to_box,
    largest,
    lowest_bit,
    minus,
    order_key,
    plus,
    size_of,
    slopes_of,
    times,
    vector_at,
)

# The keys, which lie across the lanes of one register; for each ray, a bit per key that it waits for; and their number.
Queue: TypeAlias = tl.tuple


@triton.jit
def through_oval(origin: Vector, direction: Vector, half: Vector, size: tl.tensor) -> tl.tensor:
    """The lines that pass through a mesh's ellipsoid, which has about half the outline of its box."""
    fat = layout.OVAL_SLACK * largest(half)
    squeeze = reciprocal(half[0] + fat), reciprocal(half[1] + fat), reciprocal(half[2] + fat)
    origin, direction = times(origin, squeeze), times(direction, squeeze)
    moment, radius = cross(origin, direction), tl.fma(size_of(origin), 4.0 * layout.PADDING, size)
    return ~(radius * radius * dot(direction, direction) < dot(moment, moment))


@triton.jit
def enqueue(
    queue: Queue,
    key: tl.tensor,
    record: Words,
    oval: tl.tensor,
    origin: Vector,
    direction: Vector,
    mask: tl.tensor,
    near: tl.tensor,
    far: tl.tensor,
) -> Queue:
    """For the rays that enter the geom's own bounds, which are tighter than its box in the world."""
    keys, waiting, length = queue
    centre, half = vector_at(record, layout.GEOM_CENTRE, 1), vector_at(record, layout.GEOM_HALF, 1)
    padding = layout.PADDING * largest(plus(absolute(centre), half))
    mask &= gap_to_box(slopes_of(origin, direction), near, far, centre, plus(half, (padding, padding, padding))) < 0
    if oval != 0:
        mask &= through_oval(minus(origin, centre), direction, half, oval)
    keys = tl.where(in_place(tl.arange(0, WARP)) == length, key, keys)
    return keys, waiting | (mask.to(tl.int32) << length), length + tl.max(mask.to(tl.int32), 0)


@triton.jit
def take_turn(
    lines: tl.tensor,
    world: World,
    keys: tl.tensor,
    waiting: tl.tensor,
    unsettled: tl.tensor,
    ray: Ray,
    best: Best,
    patience: tl.tensor,
    named: tl.constexpr,
    own: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, Best]:
    """Walks the first surface that each lane waits for. Idle lanes read the first key, which is always a surface's.

    A lane that a walk over a grid leaves `unsettled` goes on waiting, and the next turn is in the tree.
    """
    mask = waiting != 0
    key = tl.gather(keys, tl.where(mask, lowest_bit(waiting), 0), 0)
    record = load_words(record_of(world, key, own), layout.GEOM_END)
    origin, direction = in_frame_of(record, ray)
    near, geom = near_for(record, ray, named), bits_of(record[layout.GEOM_ID])
    slopes = slopes_of(origin, direction)
    sight = sight_of(origin, direction, slopes[0], ray[4])
    nearest = best[0], best[1]
    if named:
        # Only a lower geom wins a tie.
        nearest = best[0], tl.where(geom < best[1], NOTHING, 0)

    by_grid, settled = tl.full((), 0, tl.int1), mask
    if not (unsettled | any_lane(mask & (bits_of(record[layout.GEOM_CELLS]) == 0))):
        by_grid, settled, nearest = walk_grid(lines, record, origin, direction, mask, sight, near, nearest, named)
    if by_grid:
        unsettled = any_lane(mask & ~settled)
    else:
        unsettled, settled = by_grid, mask
        root, order = tl.where(mask, bits_of(record[layout.GEOM_ROOT]), layout.EMPTY), order_key(direction)
        nearest = walk_lanes(lines, root, slopes, order, sight, near, nearest, patience, named)

    distance, triangle = nearest
    if named:
        met = (triangle != NOTHING) & (triangle != 0)
        best = distance, tl.where(met, geom, best[1]), tl.where(met, key, best[2]), tl.where(met, triangle, best[3])
    else:
        best = distance, triangle, best[2], best[3]
    return tl.where(settled, waiting & (waiting - 1), waiting), unsettled, best
