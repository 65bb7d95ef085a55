"""Conservative tests of rays against the boxes of a node."""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp import call as room
from torchray_kernels.warp.call import Call
from torchray_kernels.warp.lanes import (
    Lanes,
    Slots,
    absolute,
    add_to_ints,
    at_most,
    compress,
    count,
    digits,
    fma,
    fms,
    fnma,
    greatest,
    least,
    maximum,
    minimum,
    permute,
    select,
    slots,
    struct,
)
from torchray_kernels.warp.memory import Memory, load_slots, load_vec3, put_real, put_slots, put_word, real, word
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401
from torchray_kernels.warp.rays import Packet, Span, Triple, inverse

WIDEN = 1.0 + layout.PADDING
BACKWARDS = 28


@struct
class Slopes:
    """Along each axis a ray reaches coordinate c at distance c * step - offset."""

    step: Triple
    offset: Triple


@wp.func
def slopes_of(ray: Packet) -> Slopes:
    step = Triple(inverse(ray.direction.x), inverse(ray.direction.y), inverse(ray.direction.z))
    return Slopes(step, Triple(ray.origin.x * step.x, ray.origin.y * step.y, ray.origin.z * step.z))


@wp.func
def rays_in_box(slopes: Slopes, near: Lanes, far: Lanes, centre: wp.vec3, half: wp.vec3) -> Span:
    x = fms(slopes.step.x, centre[0], slopes.offset.x)
    y = fms(slopes.step.y, centre[1], slopes.offset.y)
    z = fms(slopes.step.z, centre[2], slopes.offset.z)
    pace = Triple(absolute(slopes.step.x), absolute(slopes.step.y), absolute(slopes.step.z))
    enter = maximum(
        maximum(fnma(pace.x, half[0], x), fnma(pace.y, half[1], y)), maximum(fnma(pace.z, half[2], z), near)
    )
    leave = minimum(minimum(fma(pace.x, half[0], x), fma(pace.y, half[1], y)), minimum(fma(pace.z, half[2], z), far))
    return Span(enter, leave, at_most(enter, leave * WIDEN))


@wp.func
def rays_in_slot(slopes: Slopes, near: Lanes, far: Lanes, nodes: Memory, slot: int) -> Span:
    centre = load_vec3(nodes, slot + layout.NODE_CENTRE, layout.WIDTH)
    return rays_in_box(slopes, near, far, centre, load_vec3(nodes, slot + layout.NODE_HALF, layout.WIDTH))


# A beam is a box that holds every ray of a packet, and whose six faces move at a steady pace. Each face has
# a start, a step, and a role: +HUGE if crossing it is a way into a box, -HUGE if it is a way out.
FACE_WORDS = 3
BEAM_ORDER = room.BEAM + 6 * FACE_WORDS
BEAM_FLIP = BEAM_ORDER + 1


@wp.func
def put_face(scratch: Memory, at: int, start: float, pace: float, side: float) -> None:
    step = 1.0 / wp.where(wp.abs(pace) < layout.TINY, layout.TINY, pace)
    put_real(scratch, at, start)
    put_real(scratch, at + 1, step)
    put_real(scratch, at + 2, wp.copysign(layout.HUGE, side * step))


@wp.func
def put_faces(scratch: Memory, at: int, mask: int, origin: Lanes, direction: Lanes) -> int:
    """The two faces across one axis. Returns 1 if the beam runs against it."""
    slowest = least(select(mask, direction, layout.HUGE))
    fastest = greatest(select(mask, direction, -layout.HUGE))
    put_face(scratch, at, least(select(mask, origin, layout.HUGE)), slowest, -1.0)
    put_face(scratch, at + FACE_WORDS, greatest(select(mask, origin, -layout.HUGE)), fastest, 1.0)
    return wp.where(slowest + fastest < 0.0, 1, 0)


@wp.func
def put_beam(scratch: Memory, ray: Packet) -> None:
    x = put_faces(scratch, room.BEAM, ray.mask, ray.origin.x, ray.direction.x)
    y = put_faces(scratch, room.BEAM + 2 * FACE_WORDS, ray.mask, ray.origin.y, ray.direction.y)
    descends = put_faces(scratch, room.BEAM + 4 * FACE_WORDS, ray.mask, ray.origin.z, ray.direction.z)
    put_word(scratch, BEAM_ORDER, (x | y << 1) ^ 3 * descends)
    put_word(scratch, BEAM_FLIP, BACKWARDS * (1 - descends))


@wp.func
def line_start(link: int) -> int:
    return (link & ~layout.TAG_MASK) << 2


@wp.func
def far_to_near(nodes: Memory, node: int, order: int, flip: int) -> Slots:
    return digits(word(nodes, node + layout.NODE_ORDER + order), flip)


@wp.func
def push_touched(call: Call, scratch: Memory, nodes: Memory, node: int, top: int) -> int:
    """Push the slots of a node that the beam touches, the nearest last. Returns the new end of the stack."""
    enter = slots(call.min_distance)
    leave = slots(call.max_distance)
    for axis in range(3):
        centre = load_slots(nodes, node + layout.NODE_CENTRE + layout.WIDTH * axis)
        half = load_slots(nodes, node + layout.NODE_HALF + layout.WIDTH * axis)
        face = room.BEAM + 2 * FACE_WORDS * axis
        low = (centre + half - real(scratch, face)) * real(scratch, face + 1)
        high = (centre - half - real(scratch, face + FACE_WORDS)) * real(scratch, face + FACE_WORDS + 1)
        low_role = real(scratch, face + 2)
        high_role = real(scratch, face + FACE_WORDS + 2)
        enter = maximum(enter, maximum(minimum(low, low_role), minimum(high, high_role)))
        leave = minimum(leave, minimum(maximum(low, low_role), maximum(high, high_role)))
    order = far_to_near(nodes, node, word(scratch, BEAM_ORDER), word(scratch, BEAM_FLIP))
    touched = at_most(permute(fnma(leave, WIDEN, enter), order), 0.0)
    put_slots(scratch, top, compress(add_to_ints(order, node), touched, word(scratch, room.SET_SLOTS + touched)))
    return top + count(touched)
