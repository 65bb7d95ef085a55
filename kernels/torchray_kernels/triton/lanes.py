"""Each lane's ray, alone, through a tree.

A lane has no stack. It keeps the slots still pending at each ancestor, a byte a level, and climbs by parent links.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from torchray_kernels.triton import counting
from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.counting import tally
from torchray_kernels.triton.vectors import (
    Slopes,
    any_lane,
    columns,
    enters_box,
    highest_bit,
    line_start,
    reals,
    slot_at,
)

# The link that it waits at, the line of that link's node, the node's pending slots, and two words of trail.
LaneWalk: TypeAlias = tl.tuple
Order: TypeAlias = tl.tuple  # from `order_key`


@triton.jit
def start_lanes(root: tl.tensor) -> LaneWalk:
    trail = tl.zeros(root.shape, tl.uint64)
    return root, tl.zeros_like(root), tl.zeros_like(root), trail, trail


@triton.jit
def nodes_are_next(link: tl.tensor, patience: tl.tensor) -> tl.tensor:
    """A warp takes one kind of step at a time: the one that most lanes wait for, with a bias."""
    tag = link & layout.TAG_MASK
    return tl.sum(tl.where(tag == layout.NODE, patience, -(tag >> 1)), 0) >= 0


@triton.jit
def open_nodes(
    lines: tl.tensor,
    walk: LaneWalk,
    slopes: Slopes,
    order: Order,
    near: tl.tensor,
    far: tl.tensor,
    width: tl.tensor,
    counts: tl.tensor,
) -> tuple[LaneWalk, tl.tensor]:
    """Serves the lanes that wait at a node, and returns their mask. The others all read the first line, for nothing."""
    link, line, pending, trail, older_trail = walk
    served = (link & layout.TAG_MASK) == layout.NODE
    tally(counts, counting.NODE, served)
    start = line_start(tl.where(served, link, 0))
    node = lines + start
    entered = tl.zeros_like(link)
    # Four slots at a time make each row one load of 16 bytes.
    quartet = tl.full((), 0, tl.int32)
    while 4 * quartet < width:
        slots = 4 * quartet + tl.arange(0, 4)[None, :]
        centre = reals(node[:, None] + layout.NODE_CENTRE + slots, layout.WIDTH)
        half = reals(node[:, None] + layout.NODE_HALF + slots, layout.WIDTH)
        inside = enters_box((columns(slopes[0]), columns(slopes[1])), near[:, None], far[:, None], centre, half)
        entered |= tl.sum(tl.where(inside, 1 << slots, 0), 1)
        quartet += 1
    slots_by_rank, ranked = tl.load(lines + (start + order[0])), tl.zeros_like(link)
    for rank in tl.static_range(layout.WIDTH):
        ranked |= ((entered >> ((slots_by_rank >> 4 * rank) & 7)) & 1) << rank
    down = served & (entered != 0)
    return (
        link,
        tl.where(down, link >> layout.TAG_BITS, line),
        tl.where(down, ranked, pending),
        tl.where(down, (trail << 8) | pending.to(tl.uint64), trail),
        tl.where(down, (older_trail << 8) | (trail >> 56), older_trail),
    ), served


@triton.jit
def move_on(lines: tl.tensor, walk: LaneWalk, order: Order, served: tl.tensor) -> LaneWalk:
    """Takes these lanes to their nearest pending link, which is EMPTY at the end."""
    link, line, pending, trail, older_trail = walk
    climbing = served & (pending == 0) & ((trail | older_trail) != 0)
    while any_lane(climbing):
        line = tl.load(lines + line * layout.LINE + layout.NODE_PARENT, climbing, line)
        pending = tl.where(climbing, trail.to(tl.int32) & 255, pending)
        trail = tl.where(climbing, (trail >> 8) | (older_trail << 56), trail)
        older_trail = tl.where(climbing, older_trail >> 8, older_trail)
        climbing &= pending == 0
    start, going = line * layout.LINE, served & (pending != 0)
    # Slots are ranked for a ray that rises. One that descends takes them from the other end.
    rank = highest_bit(tl.where(order[1] == 0, pending & -pending, pending)) & 7
    slot = slot_at(tl.load(lines + (start + order[0]), going, 0), 0, rank)
    link = tl.load(lines + (start + slot) + layout.NODE_LINKS, going, tl.where(served, layout.EMPTY, link))
    return link, line, tl.where(going, pending ^ (1 << rank), pending), trail, older_trail
