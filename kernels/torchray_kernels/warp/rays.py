"""Packets of rays: reading them, and moving them between frames."""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp.call import Call
from torchray_kernels.warp.lanes import (
    PACKET,
    Lanes,
    absolute,
    at_most,
    equal,
    fma,
    lanes,
    less,
    maximum,
    minimum,
    root,
    select,
    struct,
)
from torchray_kernels.warp.memory import Memory, load_axis, load_strided, load_vec3, present, real
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401
from torchray_kernels.warp.poses import Pose


@struct
class Triple:
    x: Lanes
    y: Lanes
    z: Lanes


@struct
class Packet:
    origin: Triple
    direction: Triple  # of unit length
    near: Lanes
    far: Lanes
    mask: int  # the rays that can hit anything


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
def project(a: Triple, onto: wp.vec3) -> Lanes:
    return fma(a.x, onto[0], fma(a.y, onto[1], a.z * onto[2]))


@wp.func
def rotate(rotation: wp.mat33, a: Triple) -> Triple:
    return Triple(project(a, rotation[0]), project(a, rotation[1]), project(a, rotation[2]))


@wp.func
def shift(a: Triple, by: wp.vec3) -> Triple:
    return Triple(a.x + by[0], a.y + by[1], a.z + by[2])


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
def load_triple(memory: Memory, env: int, ray: int, n: int) -> Triple:
    at = env * memory.env_stride + ray * memory.item_stride
    if memory.item_stride == 0:
        shared = load_vec3(memory, at, memory.axis_stride)
        return Triple(lanes(shared[0]), lanes(shared[1]), lanes(shared[2]))
    if n == PACKET and memory.item_stride == 3 and memory.axis_stride == 1:
        return Triple(load_axis(memory, at, 0), load_axis(memory, at, 1), load_axis(memory, at, 2))
    return Triple(
        load_strided(memory, at, memory.item_stride, n),
        load_strided(memory, at + memory.axis_stride, memory.item_stride, n),
        load_strided(memory, at + 2 * memory.axis_stride, memory.item_stride, n),
    )


@wp.func
def load_limit(memory: Memory, env: int, ray: int, n: int) -> Lanes:
    return load_strided(memory, env * memory.env_stride + ray * memory.item_stride, memory.item_stride, n)


@wp.func
def load_packet(call: Call, frame: Pose, env: int, ray: int, n: int) -> Packet:
    """`n` rays in the world frame. Bad ones are zeroed and left out of the mask."""
    origin = load_triple(call.origins, env, ray, n)
    direction = load_triple(call.directions, env, ray, n)
    # An exact rescaling keeps the square of any finite length in range.
    size = absolute(direction.x) + absolute(direction.y) + absolute(direction.z)
    extreme = select(less(size, 1.0e-12), lanes(layout.RESCALE), 1.0)
    direction = scale(direction, select(less(1.0e12, size), 1.0 / layout.RESCALE, extreme))
    if present(call.frame_pos):
        origin = shift(rotate(frame.rotation, origin), frame.position)
        direction = rotate(frame.rotation, direction)
    length = root(dot(direction, direction))
    mask = less(0.0, length) & less(length, layout.HUGE) & wp.where(frame.valid, (1 << n) - 1, 0)
    mask &= at_most(absolute(origin.x) + absolute(origin.y) + absolute(origin.z), layout.MAX_LENGTH)
    origin = zero_outside(mask, origin)
    direction = zero_outside(mask, Triple(direction.x / length, direction.y / length, direction.z / length))
    near = lanes(call.min_distance)
    far = lanes(call.max_distance)
    if present(call.near):
        near = maximum(near, load_limit(call.near, env, ray, n))
    if present(call.far):
        far = minimum(far, load_limit(call.far, env, ray, n))
    return Packet(origin, direction, near, far, mask & at_most(near, far))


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
def into_geom(packet: Packet, records: Memory, record: int, far: Lanes, mask: int) -> Packet:
    """Reads the pose word by word: a wp.mat33 here would pass through the stack and stall."""
    at = record + layout.GEOM_POSITION
    o = packet.origin
    offset = Triple(o.x - real(records, at), o.y - real(records, at + 1), o.z - real(records, at + 2))
    origin = unrotate(offset, records, record + layout.GEOM_ROTATION)
    return Packet(origin, unrotate(packet.direction, records, record + layout.GEOM_ROTATION), packet.near, far, mask)
