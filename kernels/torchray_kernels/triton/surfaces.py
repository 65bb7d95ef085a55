"""The queue of meshes and height fields that a warp has met, and the walks through their trees.

Putting them off lets lanes walk different surfaces side by side, and frees the registers of the walk over geoms.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from torchray_kernels.triton import counting
from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.counting import tally
from torchray_kernels.triton.lanes import move_on, nodes_are_next, open_nodes, start_lanes
from torchray_kernels.triton.packets import WARP, beam_of, packet_goes_on, start_packet, step_packet
from torchray_kernels.triton.placing import World, record_of
from torchray_kernels.triton.rays import NOTHING, Best, Ray, in_frame_of, near_for
from torchray_kernels.triton.triangles import meet_leaves, sight_of
from torchray_kernels.triton.vectors import (
    Words,
    absolute,
    any_lane,
    bits_of,
    enters_box,
    largest,
    load_words,
    lowest_bit,
    order_key,
    plus,
    slopes_of,
    vector_at,
)

# The keys, which lie across the lanes of one register; for each ray, a bit per key that it waits for; and their number.
Queue: TypeAlias = tl.tuple


@triton.jit
def enqueue(queue: Queue, key: tl.tensor, record: Words, ray: Ray, mask: tl.tensor, far: tl.tensor) -> Queue:
    """For the rays that enter the geom's own box, which is tighter than its box in the world."""
    keys, waiting, length = queue
    origin, direction = in_frame_of(record, ray)
    centre, half = vector_at(record, layout.GEOM_CENTRE, 1), vector_at(record, layout.GEOM_HALF, 1)
    padding = layout.PADDING * largest(plus(absolute(centre), half))
    mask &= enters_box(slopes_of(origin, direction), ray[2], far, centre, plus(half, (padding, padding, padding)))
    keys = tl.where(tl.arange(0, WARP) == length, tl.max(tl.where(mask, key, -NOTHING), 0), keys)
    return keys, waiting | (mask.to(tl.int32) << length), length + any_lane(mask).to(tl.int32)


@triton.jit
def take_turn(
    lines: tl.tensor,
    world: World,
    keys: tl.tensor,
    waiting: tl.tensor,
    ray: Ray,
    best: Best,
    patience: tl.tensor,
    width: tl.tensor,
    counts: tl.tensor,
    mode: tl.constexpr,
    span: tl.constexpr,
    cull: tl.constexpr,
    hops: tl.constexpr,
    named: tl.constexpr,
    own: tl.constexpr,
) -> tuple[tl.tensor, Best]:
    """Walks the first surface that each lane waits for. Idle lanes read the first key, which is always a surface's."""
    mask = waiting != 0
    if mode != "own":
        mask &= lowest_bit(waiting) == tl.min(tl.where(mask, lowest_bit(waiting), WARP), 0)
    tally(counts, counting.TURN, mask)
    key = tl.gather(keys, tl.where(mask, lowest_bit(waiting), 0), 0)
    waiting = tl.where(mask, waiting & (waiting - 1), waiting)
    record = load_words(record_of(world, key, own), layout.GEOM_END)
    origin, direction = in_frame_of(record, ray)
    near, geom = near_for(record, ray, hops), bits_of(record[layout.GEOM_ID])
    root = tl.where(mask, bits_of(record[layout.GEOM_ROOT]), layout.EMPTY)
    slopes = slopes_of(origin, direction)
    sight = sight_of(origin, direction, slopes[0])
    nearest = best[0], best[1]
    if named:
        # Only a lower geom wins a tie.
        nearest = best[0], tl.where(geom < best[1], NOTHING, 0)

    if mode == "packet":
        beam = beam_of(origin, direction, mask, counts)
        packet = start_packet(tl.max(root, 0) >> layout.TAG_BITS, True)
        while packet_goes_on(packet):
            far = tl.where(mask, nearest[0], -1.0)
            packet, leaf, inside = step_packet(lines, packet, beam, slopes, near, far, counts)
            if leaf != layout.EMPTY:
                link = tl.where(inside, leaf, layout.EMPTY)
                nearest = meet_leaves(lines, link, sight, near, nearest, width, counts, span, cull, named)
    else:
        order = order_key(direction)
        walk = start_lanes(root)
        while any_lane(walk[0] != layout.EMPTY):
            if nodes_are_next(walk[0], patience):
                walk, served = open_nodes(lines, walk, slopes, order, near, nearest[0], width, counts)
            else:
                served = (walk[0] & layout.TAG_MASK) > layout.NODE
                nearest = meet_leaves(lines, walk[0], sight, near, nearest, width, counts, span, cull, named)
            walk = move_on(lines, walk, order, served)

    distance, triangle = nearest
    if named:
        met = (triangle != NOTHING) & (triangle != 0)
        best = distance, tl.where(met, geom, best[1]), tl.where(met, key, best[2]), tl.where(met, triangle, best[3])
    else:
        best = distance, triangle, best[2], best[3]
    return waiting, best
