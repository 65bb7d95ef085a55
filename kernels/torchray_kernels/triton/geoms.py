"""The walk over the shared static geoms, the environment's own, and those that move.

It meets primitives at once, and queues surfaces.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from torchray_kernels.triton import counting
from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.counting import tally
from torchray_kernels.triton.lanes import move_on, nodes_are_next, open_nodes, start_lanes
from torchray_kernels.triton.packets import WARP, beam_of, packet_goes_on, start_packet, step_packet, touched
from torchray_kernels.triton.placing import BOX_COUNT, BOX_WORDS, World, placed_record, static_record
from torchray_kernels.triton.primitives import box, primitive_span
from torchray_kernels.triton.rays import Best, Ray, in_frame_of, near_for
from torchray_kernels.triton.surfaces import Queue, enqueue
from torchray_kernels.triton.vectors import (
    Vector,
    Words,
    any_lane,
    bits_of,
    enters_box,
    largest,
    load_words,
    lowest_bit,
    minus,
    order_key,
    slopes_of,
    vector_at,
)

# The walk through a tree, and the first moving geom that is still to be met: -1 while the own tree is still to come.
Search: TypeAlias = tl.tuple


@triton.jit
def start_search(roots: tl.tensor, block: tl.constexpr, mode: tl.constexpr, own: tl.constexpr) -> Search:
    if mode == "packet":
        walk = start_packet(tl.zeros_like(roots), roots != 0)
    else:
        walk = start_lanes(tl.zeros((block,), tl.int32) + roots * layout.NODE)
    return walk, tl.zeros_like(roots) - (1 if own else 0)


@triton.jit
def walk_goes_on(walk: tl.tuple, mode: tl.constexpr) -> tl.tensor:
    if mode == "packet":
        going = packet_goes_on(walk)
    else:
        going = any_lane(walk[0] != layout.EMPTY)
    return going


@triton.jit
def search_goes_on(search: Search, count: tl.tensor, mode: tl.constexpr) -> tl.tensor:
    return walk_goes_on(search[0], mode) | (search[1] < count)


@triton.jit
def is_selected(geoms: tl.tensor, record: tl.tensor) -> tl.tensor:
    return tl.load(geoms + tl.load(record + layout.GEOM_ID) * layout.GEOM_WORDS + layout.GEOM_VARIES) != 0


@triton.jit
def is_upright(record: Words) -> tl.tensor:
    """A rotation with nothing above its diagonal is diagonal, and leaves a box as it is."""
    at: tl.constexpr = layout.GEOM_ROTATION
    return (record[at + 1] == 0) & (record[at + 2] == 0) & (record[at + 5] == 0)


@triton.jit
def meet_geom(
    pointer: tl.tensor,
    kind: tl.tensor,
    key: tl.tensor,
    ray: Ray,
    step: Vector,
    mask: tl.tensor,
    best: Best,
    queue: Queue,
    counts: tl.tensor,
    cull: tl.constexpr,
    hops: tl.constexpr,
    named: tl.constexpr,
) -> tuple[Best, Queue]:
    """The lanes of the mask have geoms of one kind; if that is a surface, the same one."""
    record = load_words(tl.broadcast_to(pointer, mask.shape), layout.GEOM_END)
    if kind == layout.SURFACE:
        tally(counts, counting.QUEUE, mask)
        queue = enqueue(queue, key, record, ray, mask, best[0])
    else:
        tally(counts, counting.PRIMITIVE, mask)
        position, half = vector_at(record, layout.GEOM_POSITION, 1), vector_at(record, layout.GEOM_HALF, 1)
        centre, slack = vector_at(record, layout.GEOM_CENTRE, 1), layout.ROUNDING * largest(position)
        if any_lane(mask & ~((kind == layout.BOX) & is_upright(record))):
            origin, direction = in_frame_of(record, ray)
            t, leave, met = primitive_span(kind, origin, direction, centre, half, slack)
        else:
            t, leave, met = box(minus(ray[0], position), step, centre, half, slack)
        near, geom = near_for(record, ray, hops), bits_of(record[layout.GEOM_ID])
        if not cull:
            t = tl.where(t >= near, t, leave)
        met &= mask & (t >= near) & (t <= best[0])
        if named:
            met &= (t < best[0]) | (geom < best[1])
        best = (
            tl.where(met, t, best[0]),
            tl.where(met, geom, best[1]),
            tl.where(met, key, best[2]),
            tl.where(met, 0, best[3]),
        )
    return best, queue


@triton.jit
def search_geoms(
    static_tree: tl.tensor,
    world: World,
    search: Search,
    ray: Ray,
    best: Best,
    patience: tl.tensor,
    width: tl.tensor,
    counts: tl.tensor,
    mode: tl.constexpr,
    cull: tl.constexpr,
    hops: tl.constexpr,
    named: tl.constexpr,
    own: tl.constexpr,
) -> tuple[Search, Best, tl.tensor, tl.tensor]:
    """Goes on until the end, or until the queue is full. Also returns its keys, and what each ray waits for."""
    geoms, boxes, count, variants = world
    walk, first = search
    slopes, near = slopes_of(ray[0], ray[1]), ray[2]
    beam = beam_of(ray[0], ray[1], best[0] >= 0, counts)
    queue = tl.zeros((WARP,), tl.int32), tl.zeros(near.shape, tl.int32), tl.zeros_like(first)
    tree, keys_from = static_tree, 0
    if own:
        if (first < 0) & ~walk_goes_on(walk, mode):
            walk, first = start_search(
                (tl.load(variants + layout.ROOT_LEAVES) != 0).to(tl.int32), near.shape[0], mode, False
            )
        tree, keys_from = tl.where(first < 0, static_tree, variants), tl.where(first < 0, 0, layout.MAX_GEOMS)
    if mode == "packet":
        while packet_goes_on(walk) & (queue[2] < WARP):
            walk, leaf, mask = step_packet(tree, walk, beam, slopes, near, best[0], counts)
            key = keys_from + (leaf >> layout.TAG_BITS)
            record = static_record(world, key, own)
            if own:
                if (leaf != layout.EMPTY) & (first >= 0):
                    leaf = tl.where(is_selected(geoms, record), leaf, layout.EMPTY)
            if leaf != layout.EMPTY:
                kind = tl.load(record + layout.GEOM_KIND)
                best, queue = meet_geom(record, kind, key, ray, slopes[0], mask, best, queue, counts, cull, hops, named)
    else:
        order = order_key(ray[1])
        while any_lane(walk[0] != layout.EMPTY) & (queue[2] < WARP):
            if nodes_are_next(walk[0], patience):
                walk, served = open_nodes(tree, walk, slopes, order, near, best[0], width, counts)
            else:
                rows = tl.where((walk[0] & layout.TAG_MASK) == layout.GEOM, walk[0] >> layout.TAG_BITS, -1)
                row = tl.max(rows, 0)
                records = static_record(world, keys_from + tl.where(rows < 0, row, rows), own)
                kind = tl.load(static_record(world, keys_from + row, own) + layout.GEOM_KIND)
                alike = (rows >= 0) & (tl.load(records + layout.GEOM_KIND) == kind)
                served = tl.where(kind == layout.SURFACE, rows == row, alike)
                met = served
                if own:
                    met &= (first < 0) | is_selected(geoms, records)
                best, queue = meet_geom(
                    records, kind, keys_from + rows, ray, slopes[0], met, best, queue, counts, cull, hops, named
                )
            walk = move_on(tree, walk, order, served)

    # The beam meets a warp's worth of moving geoms in one test.
    while (first.to(tl.uint32) < count.to(tl.uint32)) & (queue[2] < WARP):
        indices, found = first + tl.arange(0, WARP), tl.load(boxes + BOX_COUNT)
        each = load_words(boxes + tl.where(indices < found, indices, 0) * BOX_WORDS, BOX_WORDS)
        pending = touched(beam, best[0], vector_at(each, 0, 1), vector_at(each, 3, 1), indices < found, counts)
        while (pending != 0) & (queue[2] < WARP):
            index = first + lowest_bit(pending)
            pending &= pending - 1
            one = load_words(tl.broadcast_to(boxes + index * BOX_WORDS, near.shape), BOX_WORDS)
            inside = enters_box(slopes, near, best[0], vector_at(one, 0, 1), vector_at(one, 3, 1))
            tally(counts, counting.SLOT, inside)
            if any_lane(inside):
                placed = placed_record(boxes, count, index)
                its = tl.load(placed + layout.GEOM_KIND)
                best, queue = meet_geom(
                    placed, its, ~index, ray, slopes[0], inside, best, queue, counts, cull, hops, named
                )
        first += tl.where(pending == 0, WARP, lowest_bit(pending))
        first = tl.where(first < found, first, count)
    return (walk, first), best, queue[0], queue[1]
