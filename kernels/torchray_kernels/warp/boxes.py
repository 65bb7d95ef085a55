"""Conservative tests of rays against the boxes of a node."""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp.lanes import (  # noqa: F401
    Lanes,
    Slots,
    absolute,
    add,
    at_most,
    digits,
    fma,
    fms,
    fnma,
    greatest,
    least,
    maximum,
    minimum,
    mul,
    select,
    sub,
)
from torchray_kernels.warp.memory import Memory, load_slots, word
from torchray_kernels.warp.rays import Packet, Triple, inverse

WIDEN = 1.0 + layout.PADDING
BACKWARDS = 28


@wp.struct
class Slopes:
    """Along each axis a ray reaches coordinate c at distance c * step - offset."""

    step: Triple
    offset: Triple


@wp.func
def slopes_of(ray: Packet) -> Slopes:
    step = Triple(inverse(ray.direction.x), inverse(ray.direction.y), inverse(ray.direction.z))
    return Slopes(step, Triple(ray.origin.x * step.x, ray.origin.y * step.y, ray.origin.z * step.z))


@wp.func
def rays_in_box(slopes: Slopes, near: Lanes, far: Lanes, centre: wp.vec3, half: wp.vec3) -> int:
    x = fms(slopes.step.x, centre[0], slopes.offset.x)
    y = fms(slopes.step.y, centre[1], slopes.offset.y)
    z = fms(slopes.step.z, centre[2], slopes.offset.z)
    pace = Triple(absolute(slopes.step.x), absolute(slopes.step.y), absolute(slopes.step.z))
    enter = maximum(maximum(fnma(pace.x, half[0], x), fnma(pace.y, half[1], y)), maximum(fnma(pace.z, half[2], z), near))
    leave = minimum(minimum(fma(pace.x, half[0], x), fma(pace.y, half[1], y)), minimum(fma(pace.z, half[2], z), far))
    return at_most(enter, leave * WIDEN)


@wp.struct
class Beam:
    """A box that holds every ray of a packet, and whose six faces move at a steady pace."""

    low: wp.vec3
    high: wp.vec3
    low_step: wp.vec3
    high_step: wp.vec3
    # +HUGE where crossing the face is a way into a box, -HUGE where it is a way out.
    low_role: wp.vec3
    high_role: wp.vec3
    order: int
    flip: int


@wp.func
def lowest(mask: int, a: Triple) -> wp.vec3:
    top = layout.HUGE
    return wp.vec3(least(select(mask, a.x, top)), least(select(mask, a.y, top)), least(select(mask, a.z, top)))


@wp.func
def highest(mask: int, a: Triple) -> wp.vec3:
    end = -layout.HUGE
    return wp.vec3(greatest(select(mask, a.x, end)), greatest(select(mask, a.y, end)), greatest(select(mask, a.z, end)))


@wp.func
def beam_of(ray: Packet) -> Beam:
    slowest = lowest(ray.mask, ray.direction)
    fastest = highest(ray.mask, ray.direction)
    low_step = wp.vec3()
    high_step = wp.vec3()
    low_role = wp.vec3()
    high_role = wp.vec3()
    octant = int(0)
    for axis in range(3):
        low_step[axis] = 1.0 / wp.where(wp.abs(slowest[axis]) < layout.TINY, layout.TINY, slowest[axis])
        high_step[axis] = 1.0 / wp.where(wp.abs(fastest[axis]) < layout.TINY, layout.TINY, fastest[axis])
        low_role[axis] = wp.copysign(layout.HUGE, -low_step[axis])
        high_role[axis] = wp.copysign(layout.HUGE, high_step[axis])
        octant |= wp.where(slowest[axis] + fastest[axis] < 0.0, 1 << axis, 0)
    order = wp.where(octant < 4, octant, 7 - octant)
    flip = wp.where(octant < 4, BACKWARDS, 0)
    low = lowest(ray.mask, ray.origin)
    return Beam(low, highest(ray.mask, ray.origin), low_step, high_step, low_role, high_role, order, flip)


@wp.struct
class Crossing:
    enter: Slots
    leave: Slots


@wp.func
def beam_in_boxes(beam: Beam, near: float, far: float, nodes: Memory, node: int) -> Crossing:
    enter = Slots(near)
    leave = Slots(far)
    for axis in range(3):
        centre = load_slots(nodes, node + layout.NODE_CENTRE + layout.WIDTH * axis)
        half = load_slots(nodes, node + layout.NODE_HALF + layout.WIDTH * axis)
        low = (centre + half - beam.low[axis]) * beam.low_step[axis]
        high = (centre - half - beam.high[axis]) * beam.high_step[axis]
        enter = maximum(enter, maximum(minimum(low, beam.low_role[axis]), minimum(high, beam.high_role[axis])))
        leave = minimum(leave, minimum(maximum(low, beam.low_role[axis]), maximum(high, beam.high_role[axis])))
    return Crossing(enter, leave * WIDEN)


@wp.func
def far_to_near(nodes: Memory, node: int, order: int, flip: int) -> Slots:
    return digits(word(nodes, node + layout.NODE_ORDER + order), flip)
