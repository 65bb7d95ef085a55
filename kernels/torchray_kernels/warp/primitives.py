"""A packet against one primitive, in the primitive's own frame. Each solid gives the span of the line inside it."""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp.lanes import (
    Lanes,
    absolute,
    at_most,
    equal,
    fma,
    lanes,
    less,
    maximum,
    minimum,
    negate,
    root,
    select,
)
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401
from torchray_kernels.warp.rays import Rays, Span, Triple, dot, inverse


@wp.func
def overlap(a: Span, b: Span) -> Span:
    enter = maximum(a.enter, b.enter)
    leave = minimum(a.leave, b.leave)
    return Span(enter, leave, a.mask & b.mask & at_most(enter, leave))


@wp.func
def slab(origin: Lanes, direction: Lanes, step: Lanes, centre: float, half: float, slack: float) -> Span:
    reach = select(less(absolute(direction), layout.PADDING), lanes(slack + 4.0 * layout.ROUNDING * half + half), half)
    low = (centre - reach - origin) * step
    high = (centre + reach - origin) * step
    return Span(minimum(low, high), maximum(low, high), -1)


@wp.func
def ball(origin: Triple, direction: Triple, radius: float) -> Span:
    """Solved from the line's closest approach, which does not cancel for a small ball far away."""
    step = 1.0 / maximum(dot(direction, direction), 1.0e-30)
    middle = negate(dot(origin, direction)) * step
    closest = Triple(
        fma(middle, direction.x, origin.x), fma(middle, direction.y, origin.y), fma(middle, direction.z, origin.z)
    )
    depth = radius * radius - dot(closest, closest)
    half = root(maximum(depth * step, 0.0))
    return Span(middle - half, middle + half, at_most(0.0, depth))


@wp.func
def tube(ray: Rays, radius: float) -> Span:
    zero = ray.origin.z * 0.0
    return ball(Triple(ray.origin.x, ray.origin.y, zero), Triple(ray.direction.x, ray.direction.y, zero), radius)


@wp.func
def on_axis(ray: Rays, centre: float, half: wp.vec3, distance: Lanes) -> Lanes:
    """The centre of the capsule's inscribed ball that is nearest to where the ray is at this distance."""
    z = fma(distance, ray.direction.z, ray.origin.z)
    return minimum(maximum(z, centre - half[2] + half[0]), centre + half[2] - half[0])


@wp.func
def ball_at(ray: Rays, centre: Lanes, radius: float) -> Span:
    return ball(Triple(ray.origin.x, ray.origin.y, ray.origin.z - centre), ray.direction, radius)


@wp.func
def capsule(ray: Rays, centre: float, half: wp.vec3) -> Span:
    side = tube(ray, half[0])
    first = on_axis(ray, centre, half, side.enter)
    last = on_axis(ray, centre, half, side.leave)
    front = ball_at(ray, first, half[0])
    # A ray nearly along the axis only grazes its ball. If the centres differ, it is in the tube between the ends.
    return Span(front.enter, ball_at(ray, last, half[0]).leave, side.mask & (front.mask | ~equal(first, last)))


@wp.func
def ellipsoid(ray: Rays, half: wp.vec3) -> Span:
    s = wp.cw_div(wp.vec3(1.0), half)
    origin = Triple(ray.origin.x * s[0], ray.origin.y * s[1], ray.origin.z * s[2])
    return ball(origin, Triple(ray.direction.x * s[0], ray.direction.y * s[1], ray.direction.z * s[2]), 1.0)


@wp.func
def box(ray: Rays, step: Triple, centre: wp.vec3, half: wp.vec3, slack: float) -> Span:
    x = slab(ray.origin.x, ray.direction.x, step.x, centre[0], half[0], slack)
    y = slab(ray.origin.y, ray.direction.y, step.y, centre[1], half[1], slack)
    return overlap(overlap(x, y), slab(ray.origin.z, ray.direction.z, step.z, centre[2], half[2], slack))


@wp.func
def plane(ray: Rays, centre: wp.vec3, half: wp.vec3, slack: float) -> Span:
    t = negate(ray.origin.z) / ray.direction.z
    reach = half * (1.0 + 4.0 * layout.ROUNDING) + wp.vec3(slack)
    within_x = at_most(absolute(fma(t, ray.direction.x, ray.origin.x) - centre[0]), reach[0])
    within_y = at_most(absolute(fma(t, ray.direction.y, ray.origin.y) - centre[1]), reach[1])
    return Span(t, t, less(ray.direction.z, 0.0) & within_x & within_y)


@wp.func
def primitive_span(kind: int, ray: Rays, centre: wp.vec3, half: wp.vec3, slack: float) -> Span:
    """The centre is zero along the axes in which the shape is round. Ends are found first, to round less."""
    if kind == layout.BOX:
        step = Triple(inverse(ray.direction.x), inverse(ray.direction.y), inverse(ray.direction.z))
        return box(ray, step, centre, half, slack)
    if kind == layout.PLANE:
        return plane(ray, centre, half, slack)
    if kind == layout.ELLIPSOID:
        return ellipsoid(ray, half)
    if kind == layout.CAPSULE:
        return capsule(ray, centre[2], half)
    ends = slab(ray.origin.z, ray.direction.z, inverse(ray.direction.z), centre[2], half[2], slack)
    return overlap(tube(ray, half[0]), ends)


@wp.func
def primitive_normal(kind: int, point: wp.vec3, half: wp.vec3) -> wp.vec3:
    """At a point on the surface, from its centre; of any length and either sign."""
    gap = wp.abs(half - wp.abs(point))
    if kind == layout.BOX:
        normal = wp.vec3()
        normal[wp.int32(wp.argmin(gap))] = 1.0
        return normal
    if kind == layout.ELLIPSOID:
        return wp.cw_div(wp.cw_div(point, half), half)
    if kind == layout.CAPSULE:
        return point - wp.vec3(0.0, 0.0, wp.clamp(point[2], half[0] - half[2], half[2] - half[0]))
    radial = wp.vec3(point[0], point[1], 0.0)
    if kind == layout.CYLINDER and wp.abs(half[0] - wp.length(radial)) < gap[2]:
        return radial
    return wp.vec3(0.0, 0.0, 1.0)
