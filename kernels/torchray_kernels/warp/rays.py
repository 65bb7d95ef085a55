"""Packets of rays, and moving them between frames."""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp import room
from torchray_kernels.warp.call import Call
from torchray_kernels.warp.lanes import (
    PACKET,
    Lanes,
    absolute,
    equal,
    fma,
    fms,
    lanes,
    less,
    maximum,
    select,
    struct,
)
from torchray_kernels.warp.memory import (
    Memory,
    load_lanes,
    present,
    put_lanes,
    real,
)
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401


@struct
class Triple:
    x: Lanes
    y: Lanes
    z: Lanes


@struct
class Rays:
    origin: Triple
    direction: Triple  # of unit length


@struct
class Span:
    """Where each ray of the mask is inside something."""

    enter: Lanes
    leave: Lanes
    mask: int


@wp.func
def dot(a: Triple, b: Triple) -> Lanes:
    return fma(a.x, b.x, fma(a.y, b.y, a.z * b.z))


@wp.func
def cross(a: Triple, b: Triple) -> Triple:
    return Triple(fms(a.y, b.z, a.z * b.y), fms(a.z, b.x, a.x * b.z), fms(a.x, b.y, a.y * b.x))


@wp.func
def shift(a: Triple, by: Triple) -> Triple:
    return Triple(a.x + by.x, a.y + by.y, a.z + by.z)


@wp.func
def scale(a: Triple, by: Lanes) -> Triple:
    return Triple(a.x * by, a.y * by, a.z * by)


@wp.func
def zero_outside(mask: int, a: Triple) -> Triple:
    return Triple(select(mask, a.x, 0.0), select(mask, a.y, 0.0), select(mask, a.z, 0.0))


@wp.func
def inverse(a: Lanes) -> Lanes:
    """Finite even at zero, so that a ray in a face's plane makes no NaN."""
    return 1.0 / select(less(absolute(a), layout.TINY), layout.TINY, a)


@wp.func
def triple_of(memory: Memory, at: int, stride: int) -> Triple:
    """One vector, in every lane."""
    return Triple(lanes(real(memory, at)), lanes(real(memory, at + stride)), lanes(real(memory, at + 2 * stride)))


@wp.func
def load_fields(scratch: Memory, at: int) -> Triple:
    return Triple(load_lanes(scratch, at), load_lanes(scratch, at + PACKET), load_lanes(scratch, at + 2 * PACKET))


@wp.func
def put_fields(scratch: Memory, at: int, a: Triple) -> None:
    put_lanes(scratch, at, a.x)
    put_lanes(scratch, at + PACKET, a.y)
    put_lanes(scratch, at + 2 * PACKET, a.z)


@wp.func
def load_ray(scratch: Memory, packet: int) -> Rays:
    return Rays(load_fields(scratch, packet + room.ORIGIN), load_fields(scratch, packet + room.DIRECTION))


@wp.func
def put_ray(scratch: Memory, packet: int, ray: Rays) -> None:
    put_fields(scratch, packet + room.ORIGIN, ray.origin)
    put_fields(scratch, packet + room.DIRECTION, ray.direction)


@wp.func
def near_after_hop(near: Lanes, passed: Lanes, geom: float) -> Lanes:
    gap = select(equal(passed, geom), maximum(near * layout.PADDING, layout.HOP_GAP), 0.0)
    return near + select(less(geom, passed), fma(near, layout.NEXT_FLOAT, layout.TINY), gap)


@wp.func
def onto_axis(a: Triple, records: Memory, column: int) -> Lanes:
    return fma(a.x, real(records, column), fma(a.y, real(records, column + 3), a.z * real(records, column + 6)))


@wp.func
def unrotate(a: Triple, records: Memory, at: int) -> Triple:
    return Triple(onto_axis(a, records, at), onto_axis(a, records, at + 1), onto_axis(a, records, at + 2))


@wp.func
def out_of_frame(ray: Rays, scratch: Memory, frame: int) -> Rays:
    origin = shift(unrotate(ray.origin, scratch, frame), triple_of(scratch, frame + 9, 1))
    return Rays(origin, unrotate(ray.direction, scratch, frame))


@wp.func
def is_upright(records: Memory, record: int) -> bool:
    """Whether a geom's axes are the world's."""
    at = record + layout.GEOM_ROTATION
    turned = wp.abs(real(records, at + 1)) + wp.abs(real(records, at + 2)) + wp.abs(real(records, at + 5))
    return turned == 0.0 and real(records, at) + real(records, at + 4) == 2.0


@wp.func
def from_geom_position(scratch: Memory, packet: int, records: Memory, record: int) -> Triple:
    """Reads the pose word by word: a wp.vec3 or wp.mat33 here would pass through the stack and stall."""
    at = record + layout.GEOM_POSITION
    o = load_fields(scratch, packet + room.ORIGIN)
    return Triple(o.x - real(records, at), o.y - real(records, at + 1), o.z - real(records, at + 2))


@wp.func
def near_for_geom(call: Call, scratch: Memory, packet: int, geom: float) -> Lanes:
    near = load_lanes(scratch, packet + room.NEAR)
    if present(call.passed):
        return near_after_hop(near, load_lanes(scratch, packet + room.PASSED), geom)
    return near
