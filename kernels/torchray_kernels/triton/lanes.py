"""Each lane's ray, alone, through a tree.

A lane has no stack. It keeps the slots still pending at each ancestor, a byte a level, and climbs by parent links.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.machine import Words, bits_of, four_at, pick_bytes, shifted_down, shifted_up, word_at
from torchray_kernels.triton.triangles import Nearest, Sight, meet_leaves
from torchray_kernels.triton.vectors import Slopes, enters_slot, gap_to_box, highest_bit, vector_at

# The link that it waits at, the line of that link's node, and four words of trail, whose lowest byte is that node's.
LaneWalk: TypeAlias = tl.tuple
Order: TypeAlias = tl.tuple  # from `order_key`
# Fewer lanes than this wait for one that skips a slot. With more, it may as well take a step beside them.
WAIT_FOR_ONE = tl.constexpr(3)


@triton.jit
def vote(link: tl.tensor, patience: tl.tensor) -> tl.tensor:
    """A warp takes one kind of step at a time: the one that most lanes wait for, with a bias.

    It is positive for nodes, negative for leaves, and zero only when no lane waits.
    """
    tag, worth = link & layout.TAG_MASK, 2 * link.shape[0]
    return tl.sum(tl.where(tag == layout.NODE, patience * worth + 1, (tag >> 1) * (1 - worth)), 0)


@triton.jit
def signs_of(words: Words) -> tl.tensor:
    """A byte of ones for each of four that is negative."""
    zero = tl.zeros_like(words[0])
    signs = pick_bytes(words[1], words[0], zero + 0x00FB)
    return pick_bytes(words[3], pick_bytes(words[2], signs, zero + 0x0F10), zero + 0xF210)


@triton.jit
def open_nodes(
    lines: tl.tensor, walk: LaneWalk, slopes: Slopes, order: Order, near: tl.tensor, far: tl.tensor
) -> tuple[LaneWalk, tl.tensor]:
    """Serves the lanes that wait at a node, and returns their mask. The others all read the first line, for nothing."""
    link, line, trail = walk
    served = (link & layout.TAG_MASK) == layout.NODE
    own = tl.where(served, link >> layout.TAG_BITS, 0)
    node = lines + own * layout.LINE
    entered: Words = ()
    tl.static_assert((layout.NODE_CENTRE == 0) & (layout.NODE_HALF == 3 * layout.WIDTH))
    for quartet in tl.static_range(0, layout.WIDTH, 4):
        boxes: Words = ()
        for at in tl.static_range(quartet, layout.NODE_LINKS, layout.WIDTH):
            boxes = boxes + four_at(node, at)
        gaps: Words = ()
        for slot in tl.static_range(4):
            gap = gap_to_box(slopes, near, far, vector_at(boxes, slot, 4), vector_at(boxes, 12 + slot, 4))
            gaps = gaps + (bits_of(gap),)
        entered = entered + (signs_of(gaps),)
    # The nearest slot gets the highest bit, if the ray rises. One that descends takes them from the other end.
    slots_by_rank = word_at(lines + (own * layout.LINE + order[0]), 0)
    ranked = pick_bytes(entered[1], entered[0], slots_by_rank) & 0x10204080
    ranked |= pick_bytes(entered[1], entered[0], slots_by_rank >> 16) & 0x01020408
    down = served & (ranked != 0)
    # The product sums the bytes in its highest.
    words, shift = (ranked * 0x01010101,) + trail, tl.where(down, 8, 0)
    longer: tl.tuple = ()
    for at in tl.static_range(4):
        longer = longer + (shifted_up(words[at + 1], words[at], shift),)
    return (link, tl.where(down, own, line), longer), served


@triton.jit
def move_on(lines: tl.tensor, walk: LaneWalk, order: Order, served: tl.tensor) -> tuple[LaneWalk, tl.tensor]:
    """Takes these lanes to their nearest pending link, which is EMPTY at the end. Also returns its slot."""
    link, line, trail = walk
    a, b, c, d = trail
    going = served & ((a | b | c | d) != 0)
    shift = tl.where(going & ((a & 255) == 0), 8, 0)
    while tl.max(shift, 0) != 0:
        line = tl.load(lines + (line * layout.LINE + layout.NODE_PARENT), shift != 0, line)
        a, b, c, d = (
            shifted_down(b, a, shift),
            shifted_down(c, b, shift),
            shifted_down(d, c, shift),
            shifted_down(tl.zeros_like(d), d, shift),
        )
        shift = tl.where((a & 255) == 0, shift, 0)
    start = tl.where(going, line, 0) * layout.LINE
    bit, slots_by_rank = highest_bit(a & tl.where(order[1], -a, 255)), word_at(lines + (start + order[0]), 0)
    slot = lines + (start + (shifted_down(slots_by_rank, slots_by_rank, 28 - 4 * bit) & 7))
    link = tl.where(going, word_at(slot, layout.NODE_LINKS), tl.where(served, layout.EMPTY, link))
    return (link, line, (a ^ shifted_up(going.to(tl.int32), tl.zeros_like(a), bit), b, c, d)), slot


@triton.jit
def walk_lanes(
    lines: tl.tensor,
    root: tl.tensor,
    slopes: Slopes,
    order: Order,
    sight: Sight,
    near: tl.tensor,
    nearest: Nearest,
    patience: tl.tensor,
    named: tl.constexpr,
) -> Nearest:
    zero = tl.zeros_like(root)
    walk, choice = (root, zero, (zero, zero, zero, zero)), vote(root, patience)
    while choice != 0:
        if choice > 0:
            walk, served = open_nodes(lines, walk, slopes, order, near, nearest[0])
            walk, _ = move_on(lines, walk, order, served)
        else:
            served, moving = (walk[0] & layout.TAG_MASK) > layout.NODE, choice < 0
            nearest = meet_leaves(lines, walk[0], sight, near, nearest, named)
            # A hit may have left pending slots behind it, and a look at a box costs less than what is in it.
            while moving:
                walk, slot = move_on(lines, walk, order, served)
                served &= (walk[0] != layout.EMPTY) & ~enters_slot(slot, slopes, near, nearest[0])
                moving = tl.sum(tl.where(served, WAIT_FOR_ONE, -tl.minimum(walk[0], 1)), 0) > 0
        choice = vote(walk[0], patience)
    return nearest
