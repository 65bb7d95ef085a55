"""Conservative tests of a packet's rays against a box."""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp import room
from torchray_kernels.warp.lanes import (
    Lanes,
    Slots,
    absolute,
    at_most,
    count,
    digits,
    first,
    fma,
    fms,
    fnma,
    maximum,
    minimum,
    struct,
)
from torchray_kernels.warp.memory import Memory, load_lanes, word
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401
from torchray_kernels.warp.rays import Span, Triple, inverse, load_fields, put_fields, triple_of

WIDEN = 1.0 + layout.PADDING
BACKWARDS = 28


@struct
class Box:
    centre: Triple
    half: Triple


@struct
class Survivors:
    packets: int  # a mask
    rays: int  # a count


@wp.func
def put_slopes(scratch: Memory, packet: int, origin: Triple, direction: Triple) -> None:
    """Along each axis a ray reaches coordinate c at distance c * step - offset."""
    step = Triple(inverse(direction.x), inverse(direction.y), inverse(direction.z))
    put_fields(scratch, packet + room.STEP, step)
    put_fields(scratch, packet + room.OFFSET, Triple(origin.x * step.x, origin.y * step.y, origin.z * step.z))


@wp.func
def best_of(scratch: Memory, packet: int) -> Lanes:
    return load_lanes(scratch, room.BEST_DISTANCE + word(scratch, packet + room.RAY))


@wp.func
def box_in_slot(nodes: Memory, slot: int) -> Box:
    return Box(
        triple_of(nodes, slot + layout.NODE_CENTRE, layout.WIDTH),
        triple_of(nodes, slot + layout.NODE_HALF, layout.WIDTH),
    )


@wp.func
def rays_in_box(scratch: Memory, packet: int, box: Box) -> Span:
    step = load_fields(scratch, packet + room.STEP)
    offset = load_fields(scratch, packet + room.OFFSET)
    x = fms(step.x, box.centre.x, offset.x)
    y = fms(step.y, box.centre.y, offset.y)
    z = fms(step.z, box.centre.z, offset.z)
    pace = Triple(absolute(step.x), absolute(step.y), absolute(step.z))
    enter = maximum(
        maximum(fnma(pace.x, box.half.x, x), fnma(pace.y, box.half.y, y)),
        maximum(fnma(pace.z, box.half.z, z), load_lanes(scratch, packet + room.NEAR)),
    )
    leave = minimum(
        minimum(fma(pace.x, box.half.x, x), fma(pace.y, box.half.y, y)),
        minimum(fma(pace.z, box.half.z, z), best_of(scratch, packet)),
    )
    return Span(enter, leave, at_most(enter, leave * WIDEN))


@wp.func
def narrow(scratch: Memory, bundle: int, packets: int, box: Box) -> Survivors:
    """Of these packets, those with a ray in the box."""
    left = int(packets)
    kept = int(0)
    rays = int(0)
    while left != 0:
        inside = rays_in_box(scratch, bundle + first(left) * room.PACKET_WORDS, box).mask
        kept |= left & -left & (-inside >> 31)
        rays += count(inside)
        left &= left - 1
    return Survivors(kept, rays)


@wp.func
def line_start(link: int) -> int:
    return (link & ~layout.TAG_MASK) << 2


@wp.func
def far_to_near(nodes: Memory, node: int, order: int, flip: int) -> Slots:
    return digits(word(nodes, node + layout.NODE_ORDER + order), flip)
