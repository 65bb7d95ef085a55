"""A node against a whole bundle, with a packet in each lane.

A packet's beam is a box that holds all its rays, and whose six faces move at a steady pace. Crossing the plane of
another box is a way into it for a face that moves outward, and a way out for one that moves inward.
"""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp import room
from torchray_kernels.warp.boxes import BACKWARDS, WIDEN, far_to_near, line_start
from torchray_kernels.warp.lanes import (
    PACKET,
    Lanes,
    at_most,
    first,
    fms,
    greatest,
    int_bits,
    lanes,
    least,
    less,
    maximum,
    minimum,
    permute,
    select,
    struct,
    twice,
)
from torchray_kernels.warp.memory import (
    Memory,
    load_lanes,
    load_slots,
    prefetch,
    put_extremes,
    put_lanes,
    put_real,
    put_slots,
    put_word,
    word,
)
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401
from torchray_kernels.warp.rays import Span, Triple, inverse, triple_of

# A line per face, the low and the high one of each axis in turn. Then come the range and the order of slots.
STEPS, OFFSETS = 0, 6 * PACKET
NEAR, FAR, ORDER, FLIP = (PACKET * line for line in range(12, 16))


@wp.func
def put_order(scratch: Memory, order: int, flip: int, direction: Triple) -> None:
    """What `far_to_near` needs for each lane's direction."""
    descends = less(direction.z, 0.0)
    x = select(less(direction.x, 0.0) ^ descends, lanes(1.0), 0.0)
    put_lanes(scratch, order, int_bits(x + select(less(direction.y, 0.0) ^ descends, lanes(2.0), 0.0)))
    put_lanes(scratch, flip, int_bits(select(descends, lanes(0.0), float(BACKWARDS))))


@wp.func
def extremes_sum(scratch: Memory, at: int) -> Lanes:
    return load_lanes(scratch, at) + load_lanes(scratch, at + PACKET)


@wp.func
def put_faces(scratch: Memory, beams: int, bundle: int, near: float, far: float) -> None:
    """Each packet's least and greatest origins and directions, which `finish_beams` makes offsets and steps of."""
    put_lanes(scratch, beams + NEAR, lanes(near))
    put_lanes(scratch, beams + FAR, lanes(far))
    field = int(0)
    while field < 6:
        target = beams + (OFFSETS + 2 * PACKET * field) % (12 * PACKET)
        put_extremes(scratch, target, bundle + PACKET * field, room.PACKET_WORDS)
        field += 1


@wp.func
def lowest_heading(scratch: Memory, beams: int) -> Lanes:
    """Each packet's least z of a direction, before `finish_beams`."""
    return load_lanes(scratch, beams + STEPS + 4 * PACKET)


@wp.func
def finish_beams(scratch: Memory, beams: int) -> None:
    x = extremes_sum(scratch, beams + STEPS)
    heading = Triple(
        x, extremes_sum(scratch, beams + STEPS + 2 * PACKET), extremes_sum(scratch, beams + STEPS + 4 * PACKET)
    )
    put_order(scratch, beams + ORDER, beams + FLIP, heading)
    for face in range(6):
        step = inverse(load_lanes(scratch, beams + STEPS + PACKET * face))
        put_lanes(scratch, beams + STEPS + PACKET * face, step)
        put_lanes(scratch, beams + OFFSETS + PACKET * face, step * load_lanes(scratch, beams + OFFSETS + PACKET * face))


@wp.func
def put_bundle_beam(scratch: Memory, packets: int) -> None:
    """From the faces of these packets in the world."""
    line = int(0)
    while line < ORDER:
        low = select(packets, load_lanes(scratch, room.WORLD_BEAMS + line), layout.HUGE)
        high = select(packets, load_lanes(scratch, room.WORLD_BEAMS + line + PACKET), -layout.HUGE)
        put_lanes(scratch, room.BUNDLE_BEAM + line, lanes(least(low)))
        put_lanes(scratch, room.BUNDLE_BEAM + line + PACKET, lanes(greatest(high)))
        line += 2 * PACKET
    finish_beams(scratch, room.BUNDLE_BEAM)


@wp.func
def shorten_beams(scratch: Memory, start: int, packets: int) -> None:
    """The world's beams end with their own longest rays."""
    for packet in range(packets):
        far = greatest(load_lanes(scratch, room.BEST_DISTANCE + start + PACKET * packet))
        put_real(scratch, room.WORLD_BEAMS + FAR + packet, far)


@wp.func
def longest_beam(scratch: Memory) -> float:
    return greatest(load_lanes(scratch, room.WORLD_BEAMS + FAR))


@struct
class Axis:
    """The two faces across one axis, and the masks of the beams in which each moves outward."""

    low_step: Lanes
    low_offset: Lanes
    low_enters: int
    high_step: Lanes
    high_offset: Lanes
    high_enters: int


@wp.func
def axis_of(scratch: Memory, at: int) -> Axis:
    low = load_lanes(scratch, at + STEPS)
    high = load_lanes(scratch, at + STEPS + PACKET)
    offsets = at + OFFSETS
    return Axis(
        low, load_lanes(scratch, offsets), less(low, 0.0), high, load_lanes(scratch, offsets + PACKET), less(0.0, high)
    )


@struct
class Beams:
    x: Axis
    y: Axis
    z: Axis
    near: Lanes
    far: Lanes


@wp.func
def beams_at(scratch: Memory, at: int) -> Beams:
    x = axis_of(scratch, at)
    y = axis_of(scratch, at + 2 * PACKET)
    return Beams(x, y, axis_of(scratch, at + 4 * PACKET), load_lanes(scratch, at + NEAR), load_lanes(scratch, at + FAR))


@wp.func
def between(span: Span, axis: Axis, low_plane: Lanes, high_plane: Lanes) -> Span:
    low = fms(axis.low_step, high_plane, axis.low_offset)
    high = fms(axis.high_step, low_plane, axis.high_offset)
    enter = select(axis.low_enters, maximum(span.enter, low), span.enter)
    leave = select(~axis.low_enters, minimum(span.leave, low), span.leave)
    return Span(
        select(axis.high_enters, maximum(enter, high), enter), select(~axis.high_enters, minimum(leave, high), leave), 0
    )


@wp.func
def touches(beams: Beams, low: Triple, high: Triple) -> int:
    """The lanes in which the beam touches the box."""
    span = between(Span(beams.near, beams.far, 0), beams.x, low.x, high.x)
    span = between(between(span, beams.y, low.y, high.y), beams.z, low.z, high.z)
    return at_most(span.enter, span.leave * WIDEN)


@wp.func
def planes_at(scratch: Memory, at: int) -> Triple:
    x = twice(load_slots(scratch, room.PLANES + at))
    y = twice(load_slots(scratch, room.PLANES + at + 2 * layout.WIDTH))
    return Triple(x, y, twice(load_slots(scratch, room.PLANES + at + 4 * layout.WIDTH)))


@wp.func
def push_touched(scratch: Memory, beams: int, packets: int, nodes: Memory, node: int, stack: int) -> int:
    """Push each slot that some of these packets' beams touch, with their mask, the nearest last. Returns the top."""
    leader = beams + first(packets)
    order = far_to_near(nodes, node, word(scratch, leader + ORDER), word(scratch, leader + FLIP))
    put_slots(scratch, room.PLANES + 6 * layout.WIDTH, order)
    for axis in range(3):
        centre = permute(load_slots(nodes, node + layout.NODE_CENTRE + layout.WIDTH * axis), order)
        half = permute(load_slots(nodes, node + layout.NODE_HALF + layout.WIDTH * axis), order)
        put_slots(scratch, room.PLANES + 2 * layout.WIDTH * axis, centre + half)
        put_slots(scratch, room.PLANES + 2 * layout.WIDTH * axis + layout.WIDTH, centre - half)
    left = int(255)
    if beams == room.WORLD_BEAMS:
        # Over a world of geoms, most slots lie beside the whole bundle.
        whole = beams_at(scratch, room.BUNDLE_BEAM)
        left &= touches(whole, planes_at(scratch, layout.WIDTH), planes_at(scratch, 0))
    faces = beams_at(scratch, beams)
    top = int(stack)
    while left != 0:
        at = room.PLANES + first(left)
        low = triple_of(scratch, at + layout.WIDTH, 2 * layout.WIDTH)
        touching = packets & touches(faces, low, triple_of(scratch, at, 2 * layout.WIDTH))
        put_word(scratch, top, node + word(scratch, at + 6 * layout.WIDTH))
        put_word(scratch, top + 1, touching)
        top += 2 & (-touching >> 31)
        left &= left - 1
    return top


@wp.func
def prefetch_pushed(scratch: Memory, lines: Memory, start: int, top: int) -> None:
    at = int(top)
    while at > start:
        at -= 2
        prefetch(lines, line_start(word(lines, word(scratch, at) + layout.NODE_LINKS)), layout.BLOCK_LINES)
