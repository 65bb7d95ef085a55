"""A warp's rays, together, through a tree.

Their beam is a box that holds them all, and whose faces move at a steady pace. Each lane tests it against one slot,
and the slots that it touches are then tested against each ray.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from torchray_kernels.triton import counting
from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.counting import tally
from torchray_kernels.triton.vectors import (
    Slopes,
    Vector,
    any_lane,
    bits_of,
    enters_box,
    inverse,
    lowest_bit,
    order_key,
    reals,
    slot_at,
)

Beam: TypeAlias = tl.tuple  # per axis its two faces and their inverse paces; then its `order_key`
# A stack that lies across the lanes of one register, its depth, the line of a node, and that node's pending slots.
PacketWalk: TypeAlias = tl.tuple
WARP = tl.constexpr(32)
UNOPENED = tl.constexpr(-1)


@triton.jit
def in_order(bits: tl.tensor) -> tl.tensor:
    """From a float's bits to an integer that sorts as it does, and back. A warp reduces integers in one instruction."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def extremes(a: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    key = in_order(bits_of(a))
    least, most = tl.min(tl.where(mask, key, 0x7F000000), 0), tl.max(tl.where(mask, key, -0x7F000000), 0)
    return in_order(least).to(tl.float32, bitcast=True), in_order(most).to(tl.float32, bitcast=True)


@triton.jit
def beam_of(origin: Vector, direction: Vector, mask: tl.tensor, counts: tl.tensor) -> Beam:
    tally(counts, counting.BEAM, mask)
    beam: Beam = ()
    heading: Vector = ()
    for axis in tl.static_range(3):
        slowest, fastest = extremes(direction[axis], mask)
        beam = beam + (extremes(origin[axis], mask) + (inverse(slowest), inverse(fastest)),)
        heading = heading + (slowest + fastest,)
    return beam + order_key(heading)


@triton.jit
def touched(
    beam: Beam, far: tl.tensor, centre: Vector, half: Vector, exists: tl.tensor, counts: tl.tensor
) -> tl.tensor:
    """A bit for each lane whose box the beam touches, short of the farthest that any ray still goes."""
    tally(counts, counting.BEAM_TEST, exists)
    enter = tl.zeros((WARP,), tl.float32)
    leave = enter + tl.maximum(tl.max(bits_of(far), 0), 0).to(tl.float32, bitcast=True)
    for axis in tl.static_range(3):
        low, high, low_step, high_step = beam[axis]
        low_meets = (centre[axis] + half[axis] - low) * low_step
        high_meets = (centre[axis] - half[axis] - high) * high_step
        enter = tl.where(low_step < 0, tl.maximum(enter, low_meets), enter)
        leave = tl.where(low_step < 0, leave, tl.minimum(leave, low_meets))
        enter = tl.where(high_step < 0, enter, tl.maximum(enter, high_meets))
        leave = tl.where(high_step < 0, tl.minimum(leave, high_meets), leave)
    return tl.sum((exists & (enter <= leave * (1.0 + layout.PADDING))).to(tl.int32) << tl.arange(0, WARP), 0)


@triton.jit
def start_packet(line: tl.tensor, exists: tl.tensor) -> PacketWalk:
    return tl.zeros((WARP,), tl.int32), tl.zeros_like(line), line, tl.where(exists, UNOPENED, 0)


@triton.jit
def packet_goes_on(walk: PacketWalk) -> tl.tensor:
    return (walk[1] | walk[3]) != 0


@triton.jit
def step_packet(
    lines: tl.tensor, walk: PacketWalk, beam: Beam, slopes: Slopes, near: tl.tensor, far: tl.tensor, counts: tl.tensor
) -> tuple[PacketWalk, tl.tensor, tl.tensor]:
    """Takes the nearest pending slot. If it holds a leaf that some rays enter, returns that link and their mask."""
    stack, depth, line, pending = walk
    lanes = tl.arange(0, WARP)
    if pending == UNOPENED:
        node = lines + line * layout.LINE
        slots = node + slot_at(tl.load(node + beam[3]), beam[4], lanes % layout.WIDTH)
        centres, halves = reals(slots + layout.NODE_CENTRE, layout.WIDTH), reals(slots + layout.NODE_HALF, layout.WIDTH)
        pending = touched(beam, far, centres, halves, lanes < layout.WIDTH, counts)
    if (pending == 0) & (depth > 0):
        depth -= 1
        # An entry takes two lanes: the line, and the pending slots.
        line = tl.sum(tl.where(lanes == depth, stack, 0), 0)
        pending = tl.sum(tl.where(lanes == depth + layout.MAX_DEPTH, stack, 0), 0)
    leaf, mask = tl.zeros_like(depth), tl.zeros(far.shape, tl.int1)
    if pending != 0:
        node = lines + line * layout.LINE
        slot = node + slot_at(tl.load(node + beam[3]), beam[4], lowest_bit(pending))
        pending &= pending - 1
        centre, half = reals(slot + layout.NODE_CENTRE, layout.WIDTH), reals(slot + layout.NODE_HALF, layout.WIDTH)
        link = tl.load(slot + layout.NODE_LINKS)
        mask = enters_box(slopes, near, far, centre, half)
        tally(counts, counting.SLOT, mask)
        if any_lane(mask):
            if (link & layout.TAG_MASK) == layout.NODE:
                stack = tl.where(lanes == depth, line, tl.where(lanes == depth + layout.MAX_DEPTH, pending, stack))
                depth += (pending != 0).to(tl.int32)
                line, pending = link >> layout.TAG_BITS, tl.full((), UNOPENED, tl.int32)
            else:
                leaf = link
    return (stack, depth, line, pending), leaf, mask
