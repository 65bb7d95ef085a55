"""Rays against one primitive, in the primitive's own frame. Each solid gives the span of the line inside it."""

from typing import TypeAlias

import triton
import triton.language as tl

from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.vectors import Vector, absolute, choose, dot, inverse, minus, plus, scale, times

Span: TypeAlias = tl.tuple  # where the line enters, where it leaves, and whether it does


@triton.jit
def slab(origin: tl.tensor, step: tl.tensor, centre: tl.tensor, half: tl.tensor, slack: tl.tensor) -> tl.tuple:
    """Where the line enters and leaves. `step` is the inverse of the direction."""
    reach = tl.where(tl.abs(step) > 1.0 / layout.PADDING, half + tl.fma(half, 4.0 * layout.ROUNDING, slack), half)
    low, high = (centre - reach - origin) * step, (centre + reach - origin) * step
    return tl.minimum(low, high), tl.maximum(low, high)


@triton.jit
def box(origin: Vector, step: Vector, centre: Vector, half: Vector, slack: tl.tensor) -> Span:
    enter, leave = slab(origin[0], step[0], centre[0], half[0], slack)
    for axis in tl.static_range(1, 3):
        first, last = slab(origin[axis], step[axis], centre[axis], half[axis], slack)
        enter, leave = tl.maximum(enter, first), tl.minimum(leave, last)
    return enter, leave, enter <= leave


@triton.jit
def ball(origin: Vector, direction: Vector, radius: tl.tensor) -> Span:
    """Solved from the line's closest approach, which does not cancel for a small ball far away."""
    step = 1.0 / tl.maximum(dot(direction, direction), 1.0e-30)
    middle = -dot(origin, direction) * step
    closest = plus(origin, scale(direction, middle))
    depth = radius * radius - dot(closest, closest)
    half = tl.sqrt(tl.maximum(depth * step, 0.0))
    return middle - half, middle + half, depth >= 0


@triton.jit
def tube(origin: Vector, direction: Vector, radius: tl.tensor) -> Span:
    zero = tl.zeros_like(origin[2])
    return ball((origin[0], origin[1], zero), (direction[0], direction[1], zero), radius)


@triton.jit
def capsule(origin: Vector, direction: Vector, centre: tl.tensor, half: Vector) -> Span:
    """It is entered and left on the inscribed balls that are nearest to where its tube is."""
    side, low, high = tube(origin, direction, half[0]), centre - half[2] + half[0], centre + half[2] - half[0]
    first = tl.minimum(tl.maximum(origin[2] + side[0] * direction[2], low), high)
    last = tl.minimum(tl.maximum(origin[2] + side[1] * direction[2], low), high)
    front = ball((origin[0], origin[1], origin[2] - first), direction, half[0])
    back = ball((origin[0], origin[1], origin[2] - last), direction, half[0])
    # A ray nearly along the axis only grazes its ball. If the centres differ, it is in the tube between the ends.
    return front[0], back[1], side[2] & (front[2] | (first != last))


@triton.jit
def primitive_span(
    kind: tl.tensor, origin: Vector, direction: Vector, centre: Vector, half: Vector, slack: tl.tensor
) -> Span:
    """The centre is zero along the axes in which the shape is round. Ends are found first, to round less."""
    if kind >= layout.BOX:
        step = inverse(direction[0]), inverse(direction[1]), inverse(direction[2])
        enter, leave, met = box(origin, step, centre, half, slack)
    elif kind <= layout.PLANE:
        enter = -origin[2] / direction[2]
        leave = enter
        met = direction[2] < 0
        for axis in tl.static_range(2):
            offset = origin[axis] + enter * direction[axis] - centre[axis]
            met &= tl.abs(offset) <= half[axis] * (1.0 + 4.0 * layout.ROUNDING) + slack
    elif kind == layout.ELLIPSOID:
        squeeze = 1.0 / half[0], 1.0 / half[1], 1.0 / half[2]
        enter, leave, met = ball(times(origin, squeeze), times(direction, squeeze), 1.0)
    elif kind == layout.CAPSULE:
        enter, leave, met = capsule(origin, direction, centre[2], half)
    else:
        ends = slab(origin[2], inverse(direction[2]), centre[2], half[2], slack)
        side = tube(origin, direction, half[0])
        enter, leave = tl.maximum(side[0], ends[0]), tl.minimum(side[1], ends[1])
        met = side[2] & (enter <= leave)
    return enter, leave, met


@triton.jit
def primitive_normal(kind: tl.tensor, point: Vector, half: Vector) -> Vector:
    """At a point on the surface, from its centre; of any length and either sign. Each lane has a kind of its own."""
    zero = tl.zeros_like(point[0])
    gap = absolute(minus(half, absolute(point)))
    is_box = kind == layout.BOX
    along_x = is_box & (gap[0] <= tl.minimum(gap[1], gap[2]))
    along_y = is_box & ~along_x & (gap[1] <= gap[2])
    normal = along_x.to(tl.float32), along_y.to(tl.float32), (~along_x & ~along_y).to(tl.float32)
    stretched = point[0] / half[0] / half[0], point[1] / half[1] / half[1], point[2] / half[2] / half[2]
    normal = choose(kind == layout.ELLIPSOID, stretched, normal)
    on_axis = tl.minimum(tl.maximum(point[2], half[0] - half[2]), half[2] - half[0])
    normal = choose(kind == layout.CAPSULE, (point[0], point[1], point[2] - on_axis), normal)
    radial = point[0], point[1], zero
    return choose((kind == layout.CYLINDER) & (tl.abs(half[0] - tl.sqrt(dot(radial, radial))) < gap[2]), radial, normal)
