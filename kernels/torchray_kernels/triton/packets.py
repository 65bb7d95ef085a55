"""A warp's rays, together, through a tree.

Their beam is a box that holds them all, and whose faces move at a steady pace. Each lane tests it against one slot.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.machine import bits_of, in_place, reciprocal, word_at
from torchray_kernels.triton.vectors import Vector, box_in, highest_bit, largest, negative, order_key

# Per axis, the terms of the distances at which its leading face reaches a box and its trailing face passes it, and
# whether the two faces move apart. Then the word of a node that orders its slots, where in that each lane finds its
# slot, what that slot's digit is worth, and the lanes' numbers.
Beam: TypeAlias = tl.tuple
# A stack that lies across the lanes of one register, its depth, the line of a node, and that node's pending slots.
# Those are a hexadecimal digit each, the nearest first: 8 plus the slot, or 0.
PacketWalk: TypeAlias = tl.tuple
WARP = tl.constexpr(32)
UNOPENED = tl.constexpr(1)
# More than a direction loses when 2 is added to it, and no multiple of that sum's last place, so no pace is zero.
PACE_SLACK = tl.constexpr(1.5 * 2.0**-23)


@triton.jit
def extremes(positive: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Positive floats sort as their bits do, and a warp reduces integers in one instruction."""
    bits = tl.where(mask, bits_of(positive), -1)
    least, most = tl.min(bits.to(tl.uint32, bitcast=True), 0), tl.max(bits, 0)
    return least.to(tl.float32, bitcast=True), most.to(tl.float32, bitcast=True)


@triton.jit
def beam_of(origin: Vector, direction: Vector, mask: tl.tensor) -> Beam:
    """Of at least one ray."""
    lift = tl.max(bits_of(largest(origin)), 0).to(tl.float32, bitcast=True) + layout.TINY
    beam: Beam = ()
    heading: Vector = ()
    for axis in tl.static_range(3):
        low, high = extremes(origin[axis] + lift, mask)
        to_low, to_high = lift * (1.0 + layout.PADDING / 2) - low, lift * (1.0 - layout.PADDING / 2) - high
        slowest, fastest = extremes(direction[axis] + 2.0, mask)
        slowest, fastest = slowest - 2.0 - PACE_SLACK, fastest - 2.0 + PACE_SLACK
        rises = fastest > 0
        lead, trail = reciprocal(tl.where(rises, fastest, slowest)), reciprocal(tl.where(rises, slowest, fastest))
        reaches = lead, negative(tl.abs(lead)), tl.where(rises, to_high, to_low) * lead
        passes = trail, tl.where(rises, trail, negative(trail)), tl.where(rises, to_low, to_high) * trail
        beam = beam + (reaches + passes + (passes[1] < 0,),)
        heading = heading + (slowest + fastest,)
    lanes = in_place(tl.arange(0, WARP))
    word, backwards = order_key(heading)
    digit = 4 * (lanes & (layout.WIDTH - 1))
    return beam + (word, tl.where(backwards, digit, digit ^ 28), tl.where(lanes < layout.WIDTH, 1 << digit, 0), lanes)


@triton.jit
def touches(beam: Beam, far: tl.tensor, centre: Vector, half: Vector) -> tl.tensor:
    """Whether the beam touches each lane's box, short of the farthest that any ray still goes."""
    enter = tl.zeros((WARP,), tl.float32)
    leave = tl.broadcast_to(tl.max(bits_of(far), 0).to(tl.float32, bitcast=True), (WARP,))
    for axis in tl.static_range(3):
        terms = beam[axis]
        enter = tl.maximum(enter, tl.fma(centre[axis], terms[0], tl.fma(half[axis], terms[1], terms[2])))
        passed = tl.fma(centre[axis], terms[3], tl.fma(half[axis], terms[4], terms[5]))
        enter = tl.where(terms[6], tl.maximum(enter, passed), enter)
        leave = tl.where(terms[6], leave, tl.minimum(leave, passed))
    return enter <= leave * (1.0 + layout.PADDING)


@triton.jit
def touched_slots(node: tl.tensor, beam: Beam, far: tl.tensor) -> tl.tensor:
    slots = (word_at(node + beam[3], 0) >> beam[4]) & 7
    centre, half = box_in(node + slots)
    return tl.sum(tl.where(touches(beam, far, centre, half), (slots + 8) * beam[5], 0), 0)


@triton.jit
def start_packet(exists: tl.tensor) -> PacketWalk:
    zero = tl.full((), 0, tl.int32)
    return tl.zeros((WARP,), tl.int32), zero, zero, tl.where(exists, UNOPENED, 0)


@triton.jit
def take_slot(lines: tl.tensor, line: tl.tensor, pending: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The nearest slot, and those that are left."""
    shift = highest_bit(pending) - 3
    digit = (pending.to(tl.uint32, bitcast=True) >> shift.to(tl.uint32)).to(tl.int32)
    return lines + (line * layout.LINE + (digit & 7)), pending - (digit << shift)


@triton.jit
def descend(lines: tl.tensor, walk: PacketWalk, link: tl.tensor, beam: Beam, far: tl.tensor) -> PacketWalk:
    stack, depth, line, pending = walk
    # An entry takes two lanes: the line, and the pending slots. One with none is written over.
    stack = tl.where(beam[6] == depth, line, tl.where(beam[6] == depth + 1, pending, stack))
    line = link >> layout.TAG_BITS
    return stack, tl.where(pending == 0, depth, depth + 2), line, touched_slots(lines + line * layout.LINE, beam, far)


@triton.jit
def climb(walk: PacketWalk, beam: Beam) -> PacketWalk:
    """After this, nothing is pending only at the walk's end."""
    stack, depth, line, pending = walk
    if pending == 0:
        # Below the stack, no lane answers.
        depth -= 2
        line = tl.sum(tl.where(beam[6] == depth, stack, 0), 0)
        pending = tl.sum(tl.where(beam[6] == depth + 1, stack, 0), 0)
    return stack, depth, line, pending
