"""The walk over the shared static geoms, the environment's own, and those that move.

It meets primitives at once, and queues surfaces.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.machine import Words, bits_of, in_place, load_words, word_at
from torchray_kernels.triton.packets import (
    UNOPENED,
    WARP,
    Beam,
    PacketWalk,
    beam_of,
    climb,
    descend,
    start_packet,
    take_slot,
    touched_slots,
    touches,
)
from torchray_kernels.triton.placing import (
    BOX_COUNT,
    BOX_OVAL,
    BOX_WORDS,
    FEWEST_GROUPED,
    World,
    group_boxes,
    placed_record,
    static_record,
)
from torchray_kernels.triton.primitives import Span, box, primitive_span
from torchray_kernels.triton.rays import Best, Ray, in_frame_of, near_for
from torchray_kernels.triton.surfaces import Queue, enqueue
from torchray_kernels.triton.vectors import (
    Slopes,
    any_lane,
    enters_slot,
    gap_to_box,
    largest,
    lowest_bit,
    minus,
    slopes_of,
    vector_at,
)

# The walk through a tree, with its depth and line in one word; and the first moving geom that is still to be met, which
# is -1 while the own tree is still to come.
Search: TypeAlias = tl.tuple
# A warp opens this many nodes on the word of its beam. One that needs more has rays far apart, and asks each of them.
TRUSTED_NODES = tl.constexpr(12)
FINISHED = tl.constexpr(layout.MAX_GEOMS)


@triton.jit
def start_search(roots: tl.tensor, own: tl.constexpr) -> Search:
    stack, _, line, pending = start_packet(roots != 0)
    return stack, line, pending, tl.full((), -1 if own else 0, tl.int32)


@triton.jit
def search_goes_on(search: Search) -> tl.tensor:
    return (search[2] != 0) | (search[3] != FINISHED)


@triton.jit
def is_selected(geoms: tl.tensor, record: Words) -> tl.tensor:
    return word_at(geoms + bits_of(record[layout.GEOM_ID]) * layout.GEOM_WORDS, layout.GEOM_VARIES) != 0


@triton.jit
def is_upright_box(record: Words) -> tl.tensor:
    """A rotation with nothing above its diagonal is diagonal, and leaves a box as it is."""
    at: tl.constexpr = layout.GEOM_ROTATION
    above = bits_of(record[at + 1]) | bits_of(record[at + 2]) | bits_of(record[at + 5])
    return ((above << 1) | (bits_of(record[layout.GEOM_KIND]) ^ layout.BOX)) == 0


@triton.jit
def shape_of(record: Words) -> tl.tuple:
    """A primitive's centre and half extents, and the rounding of its position."""
    slack = layout.ROUNDING * largest(vector_at(record, layout.GEOM_POSITION, 1))
    return vector_at(record, layout.GEOM_CENTRE, 1), vector_at(record, layout.GEOM_HALF, 1), slack


@triton.jit
def meet_span(span: Span, record: Words, key: tl.tensor, ray: Ray, best: Best, named: tl.constexpr) -> Best:
    near, geom = near_for(record, ray, named), bits_of(record[layout.GEOM_ID])
    t = tl.where((span[0] >= near) | ray[4], span[0], span[1])
    met = span[2] & (t >= near) & (t <= best[0])
    if named:
        met &= (t < best[0]) | (geom < best[1])
    else:
        geom = 0
    return (
        tl.where(met, t, best[0]),
        tl.where(met, geom, best[1]),
        tl.where(met, key, best[2]),
        tl.where(met, 0, best[3]),
    )


@triton.jit
def meet_geom(
    record: Words,
    oval: tl.tensor,
    key: tl.tensor,
    ray: Ray,
    mask: tl.tensor,
    best: Best,
    queue: Queue,
    named: tl.constexpr,
) -> tuple[Best, Queue]:
    kind = bits_of(record[layout.GEOM_KIND])
    origin, direction = in_frame_of(record, ray)
    if kind >= layout.SURFACE:
        queue = enqueue(queue, key, record, oval, origin, direction, mask, ray[2], best[0])
    else:
        centre, half, slack = shape_of(record)
        enter, leave, met = primitive_span(kind, origin, direction, centre, half, slack)
        best = meet_span((enter, leave, met & mask), record, key, ray, best, named)
    return best, queue


@triton.jit
def walk_tree(
    tree: tl.tensor,
    first_key: tl.tensor,
    world: World,
    walk: PacketWalk,
    ray: Ray,
    slopes: Slopes,
    beam: Beam,
    best: Best,
    queue: Queue,
    named: tl.constexpr,
    own: tl.constexpr,
) -> tuple[PacketWalk, Best, Queue]:
    if walk[3] == UNOPENED:
        walk = walk[0], walk[1], walk[2], touched_slots(tree, beam, best[0])
    trusted = tl.full((), TRUSTED_NODES, tl.int32)
    while (walk[3] != 0) & (queue[2] < WARP):
        slot, others = take_slot(tree, walk[2], walk[3])
        walk, link = (walk[0], walk[1], walk[2], others), word_at(slot, layout.NODE_LINKS)
        if (link & layout.TAG_MASK) == layout.NODE:
            trusted -= 1
            entered = trusted >= 0
            if not entered:
                entered = any_lane(enters_slot(slot, slopes, ray[2], best[0]))
            if entered:
                walk = descend(tree, walk, link, beam, best[0])
        elif link != layout.EMPTY:
            key = first_key + (link >> layout.TAG_BITS)
            record = load_words(static_record(world, key, own), layout.GEOM_WORDS)
            selected = link != layout.EMPTY
            if own:
                if first_key != 0:
                    selected = is_selected(world[0], record)
            if selected & is_upright_box(record):
                centre, half, slack = shape_of(record)
                span = box(minus(ray[0], vector_at(record, layout.GEOM_POSITION, 1)), slopes[0], centre, half, slack)
                best = meet_span(span, record, key, ray, best, named)
            elif selected:
                mask = best[0] >= 0
                # A plane costs less than its box.
                if bits_of(record[layout.GEOM_KIND]) > layout.PLANE:
                    mask = enters_slot(slot, slopes, ray[2], best[0])
                if any_lane(mask):
                    best, queue = meet_geom(record, record[layout.GEOM_OVAL], key, ray, mask, best, queue, named)
        walk = climb(walk, beam)
    return walk, best, queue


@triton.jit
def touched_boxes(
    boxes: tl.tensor, start: tl.tensor, first: tl.tensor, end: tl.tensor, beam: Beam, far: tl.tensor
) -> tl.tensor:
    """A bit for each of a warp's worth of boxes from `start`, of those from `first` up to `end`."""
    index = start + beam[6]
    each = load_words(boxes + tl.minimum(index, end - 1) * BOX_WORDS, BOX_WORDS)
    touched = touches(beam, far, vector_at(each, 0, 1), vector_at(each, 3, 1)) & (index >= first) & (index < end)
    return tl.sum(tl.where(touched, 1 << beam[6], 0), 0)


@triton.jit
def meet_moving(
    world: World,
    first: tl.tensor,
    ray: Ray,
    slopes: Slopes,
    beam: Beam,
    best: Best,
    queue: Queue,
    named: tl.constexpr,
) -> tuple[tl.tensor, Best, Queue]:
    """Up to a warp's worth of groups, each a warp's worth of geoms. Returns the geom to go on from."""
    boxes, count = world[1], world[2]
    found, base = word_at(boxes, BOX_COUNT), first >> 5
    end = (found + (WARP - 1)) >> 5
    if found > FEWEST_GROUPED:
        groups = touched_boxes(group_boxes(boxes, count), base, base, end, beam, best[0])
    else:
        groups = (1 << (end - base)) - 1
    while (groups != 0) & (queue[2] < WARP):
        start = (base + lowest_bit(groups)) * WARP
        groups &= groups - 1
        pending = touched_boxes(boxes, start, first, found, beam, best[0])
        while (pending != 0) & (queue[2] < WARP):
            index = start + lowest_bit(pending)
            pending &= pending - 1
            first, one = index + 1, load_words(boxes + index * BOX_WORDS, BOX_WORDS)
            mask = gap_to_box(slopes, ray[2], best[0], vector_at(one, 0, 1), vector_at(one, 3, 1)) < 0
            if any_lane(mask):
                record = load_words(placed_record(boxes, count, index), layout.GEOM_END)
                best, queue = meet_geom(record, one[BOX_OVAL], ~index, ray, mask, best, queue, named)
    first = tl.where(queue[2] < WARP, (base + WARP) * WARP, first)
    return tl.where(first < found, first, FINISHED), best, queue


@triton.jit
def search_geoms(
    static_tree: tl.tensor, world: World, search: Search, ray: Ray, best: Best, named: tl.constexpr, own: tl.constexpr
) -> tuple[Search, Best, tl.tensor, tl.tensor]:
    """Goes on until the end, or until the queue is full. Also returns its keys, and what each ray waits for."""
    walk, first = (search[0], search[1] & 31, search[1] >> 5, search[2]), search[3]
    slopes, beam = slopes_of(ray[0], ray[1]), beam_of(ray[0], ray[1], best[0] >= 0)
    queue = tl.zeros((WARP,), tl.int32), tl.zeros(ray[2].shape, tl.int32), tl.zeros_like(first)
    if own:
        while ((walk[3] != 0) | (first < 0)) & (queue[2] < WARP):
            if walk[3] == 0:
                walk, first = start_packet(word_at(world[3], layout.ROOT_LEAVES) != 0), tl.zeros_like(first)
            tree, first_key = tl.where(first < 0, static_tree, world[3]), tl.where(first < 0, 0, layout.MAX_GEOMS)
            walk, best, queue = walk_tree(tree, first_key, world, walk, ray, slopes, beam, best, queue, named, own)
    else:
        walk, best, queue = walk_tree(static_tree, 0, world, walk, ray, slopes, beam, best, queue, named, own)
    if queue[2] < WARP:
        if world[2] == 0:
            first = tl.full((), FINISHED, tl.int32)
        else:
            first, best, queue = meet_moving(world, first, ray, slopes, beam, best, queue, named)
    return (walk[0], in_place(walk[1] & 31 | walk[2] << 5), walk[3], first), best, queue[0], queue[1]
