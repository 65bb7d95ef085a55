"""A warp's rays, together, through a tree over geoms."""

from typing import TypeAlias

import triton
import triton.language as tl

from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.primitives import primitive_span
from torchray_kernels.triton.surfaces import walk_surface
from torchray_kernels.triton.vectors import (
    Vector,
    any_lane,
    enters_box,
    inverse,
    inverse_rotation_of,
    largest,
    line_start,
    lowest_bit,
    minus,
    order_key,
    real,
    reals,
    rotate,
    slopes_of,
    slot_at,
)

Ray: TypeAlias = tl.tuple  # origin, unit direction, near limit, whether it can hit anything, the geom passed
Best: TypeAlias = (
    tl.tuple
)  # distance, geom id, record (a row of the geom table, or minus one minus the placed geom), triangle
Beam: TypeAlias = tl.tuple


@triton.jit
def beam_of(ray: Ray) -> Beam:
    """A box that holds every ray, and whose faces move at a steady pace. Each axis lies in its own eight lanes."""
    origin, direction, _, valid, _ = ray
    axes = tl.arange(0, 4)[:, None]
    low = tl.zeros((4, 1), tl.float32)
    high, slowest, fastest = low, low, low
    heading: Vector = ()
    for axis in tl.static_range(3):
        here = axes % 3 == axis
        least = tl.min(tl.where(valid, direction[axis], layout.HUGE), 0)
        most = tl.max(tl.where(valid, direction[axis], -layout.HUGE), 0)
        slowest, fastest = tl.where(here, least, slowest), tl.where(here, most, fastest)
        heading = heading + (least + most,)
        low = tl.where(here, tl.min(tl.where(valid, origin[axis], layout.HUGE), 0), low)
        high = tl.where(here, tl.max(tl.where(valid, origin[axis], -layout.HUGE), 0), high)
    order_word, flip = order_key(heading)
    return low, high, inverse(slowest), inverse(fastest), order_word, flip


@triton.jit
def touched_slots(beam: Beam, node: tl.tensor, max_distance: tl.tensor) -> tl.tensor:
    """A bit for each slot that the beam touches, the nearest lowest."""
    low, high, low_step, high_step, order_word, flip = beam
    ranks = tl.arange(0, layout.WIDTH)
    at = (
        node + layout.WIDTH * (tl.arange(0, 4)[:, None] % 3) + slot_at(tl.load(node + order_word), flip, ranks)[None, :]
    )
    centre, half = real(at + layout.NODE_CENTRE), real(at + layout.NODE_HALF)
    low_meets, high_meets = (centre + half - low) * low_step, (centre - half - high) * high_step
    enter = tl.maximum(tl.where(low_step < 0, low_meets, 0.0), tl.where(high_step > 0, high_meets, 0.0))
    leave = tl.minimum(
        tl.where(low_step > 0, low_meets, max_distance), tl.where(high_step < 0, high_meets, max_distance)
    )
    touched = tl.maximum(tl.max(enter, 0), 0.0) <= tl.minimum(tl.min(leave, 0), max_distance) * (1.0 + layout.PADDING)
    return tl.sum(touched.to(tl.int32) << ranks, 0)


@triton.jit
def meet_geom(
    surfaces: tl.tensor, record: tl.tensor, key: tl.tensor, ray: Ray, mask: tl.tensor, best: Best, cull: tl.constexpr
) -> Best:
    back, position = inverse_rotation_of(record), reals(record + layout.GEOM_POSITION, 1)
    origin, direction, near = rotate(back, minus(ray[0], position)), rotate(back, ray[1]), ray[2]
    kind, geom = tl.load(record + layout.GEOM_KIND), tl.load(record + layout.GEOM_ID)
    gap = tl.where(ray[4] == geom, tl.maximum(near * layout.PADDING, layout.HOP_GAP), 0.0)
    near += tl.where(geom < ray[4], near * layout.NEXT_FLOAT + layout.TINY, gap)
    if kind == layout.SURFACE:
        root = tl.load(record + layout.GEOM_ROOT)
        t, triangle = walk_surface(surfaces, root, mask, origin, direction, near, best[0], cull)
        met = triangle != 0
    else:
        half = reals(record + layout.GEOM_HALF, 1)
        t, leave, met = primitive_span(kind, origin, direction, half, layout.ROUNDING * largest(position))
        if not cull:
            t = tl.where(t >= near, t, leave)
        met &= mask & (t >= near)
        triangle = tl.zeros_like(best[3])
    better = met & ((t < best[0]) | ((t == best[0]) & (geom < best[1])))
    return (
        tl.where(better, t, best[0]),
        tl.where(better, geom, best[1]),
        tl.where(better, key, best[2]),
        tl.where(better, triangle, best[3]),
    )


@triton.jit
def walk_geoms(
    surfaces: tl.tensor,
    nodes: tl.tensor,
    records: tl.tensor,
    moving: tl.tensor,
    ray: Ray,
    beam: Beam,
    best: Best,
    max_distance: tl.tensor,
    cull: tl.constexpr,
) -> Best:
    """The stack lies across the lanes of one register. An entry is a node and its pending slots."""
    step, offset = slopes_of(ray[0], ray[1])
    levels = tl.arange(0, layout.MAX_DEPTH)
    stack = tl.zeros_like(levels)
    depth = tl.full((), 0, tl.int32)
    node = tl.full((), 0, tl.int32)
    pending = touched_slots(beam, nodes, max_distance)
    distance, geom, record, triangle = best
    while pending != 0:
        slot = nodes + node + slot_at(tl.load(nodes + node + beam[4]), beam[5], lowest_bit(pending))
        pending &= pending - 1
        centre, half = reals(slot + layout.NODE_CENTRE, layout.WIDTH), reals(slot + layout.NODE_HALF, layout.WIDTH)
        mask = ray[3] & enters_box(step, offset, ray[2], distance, centre, half)
        link = tl.load(slot + layout.NODE_LINKS)
        if any_lane(mask) & (link != layout.EMPTY):
            if (link & layout.TAG_MASK) == layout.NODE:
                stack = tl.where(levels == depth, ((node // layout.NODE_WORDS) << 8) | pending, stack)
                depth += (pending != 0).to(tl.int32)
                node = line_start(link)
                pending = touched_slots(beam, nodes + node, max_distance)
            else:
                row = link >> layout.TAG_BITS
                distance, geom, record, triangle = meet_geom(
                    surfaces,
                    records + row * layout.GEOM_WORDS,
                    row ^ -moving,
                    ray,
                    mask,
                    (distance, geom, record, triangle),
                    cull,
                )
        if (pending == 0) & (depth > 0):
            depth -= 1
            entry = tl.sum(tl.where(levels == depth, stack, 0), 0)
            node, pending = (entry >> 8) * layout.NODE_WORDS, entry & 255
    return distance, geom, record, triangle
