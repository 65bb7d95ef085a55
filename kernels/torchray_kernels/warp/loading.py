"""Reads the caller's rays into packets in the world frame."""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp import room
from torchray_kernels.warp.boxes import put_slopes
from torchray_kernels.warp.call import Call
from torchray_kernels.warp.lanes import (
    PACKET,
    RUN,
    Lanes,
    absolute,
    at_most,
    fma,
    int_bits,
    lane_numbers,
    lanes,
    least,
    less,
    maximum,
    minimum,
    root,
    select,
    struct,
    whole,
)
from torchray_kernels.warp.memory import (
    Memory,
    gather,
    load_axis,
    load_lanes,
    load_strided,
    place_of,
    prefetch,
    present,
    put_lanes,
    put_word,
    word,
)
from torchray_kernels.warp.noise import gaussians
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401
from torchray_kernels.warp.rays import (
    Rays,
    Triple,
    dot,
    inverse,
    load_fields,
    load_ray,
    out_of_frame,
    put_fields,
    put_ray,
    scale,
    shift,
    triple_of,
    zero_outside,
)

EVERY_LANE = (1 << PACKET) - 1
# A direction whose square is this near to 1 is as long as float32 could make it.
UNIT_ERROR = 4.0 * layout.ROUNDING


@struct
class Chunk:
    """One task: consecutive rays of one frame of one environment."""

    env: int
    frame: int
    start: int
    rays: int
    good_frame: bool
    sorted: bool
    shared: bool  # its rays are every environment's
    known: bool  # and the last task has read them


@struct
class Source:
    """Where a packet's rays lie in their chunk."""

    first: int
    gap: int  # between the starts of its runs
    sorted: bool  # then `first` is a place in SOURCES


@wp.func
def first_output(call: Call, chunk: Chunk) -> int:
    return (chunk.env * call.frames + chunk.frame) * call.rays + chunk.start


@wp.func
def tile_at(call: Call, chunk: Chunk, at: int) -> Source:
    """Tiles run along each whole band of four rows. Any other rays stay as they come."""
    if call.columns != 0 and not chunk.sorted:
        band = at - at % (RUN * call.columns)
        if band + RUN * call.columns <= chunk.rays:
            return Source(band + (at - band) // RUN, call.columns, False)
    return Source(at, RUN, False)


@wp.func
def load_values(memory: Memory, scratch: Memory, chunk: Chunk, source: Source, axis: int) -> Lanes:
    start = place_of(memory, chunk.env, chunk.start, axis)
    if source.sorted:
        return gather(memory, start, memory.item_stride, scratch, room.SOURCES + source.first)
    n = wp.min(PACKET, chunk.rays - source.first)
    return load_strided(memory, start + source.first * memory.item_stride, source.gap, memory.item_stride, n)


@wp.func
def read_triple(memory: Memory, scratch: Memory, chunk: Chunk, source: Source, target: int) -> None:
    at = chunk.env * memory.env_stride + (chunk.start + source.first) * memory.item_stride
    packed = memory.item_stride == 3 and memory.axis_stride == 1
    if memory.item_stride == 0:
        put_fields(scratch, target, triple_of(memory, at, memory.axis_stride))
    elif packed and not source.sorted and chunk.rays - source.first >= PACKET:
        for axis in range(3):
            put_lanes(scratch, target + PACKET * axis, load_axis(memory, at, source.gap, axis))
    else:
        for other in range(3):
            put_lanes(scratch, target + PACKET * other, load_values(memory, scratch, chunk, source, other))


@wp.func
def size_of(a: Triple) -> Lanes:
    return absolute(a.x) + absolute(a.y) + absolute(a.z)


@wp.func
def unit(a: Triple, kept: int) -> Triple:
    # An exact rescaling keeps the square of any finite length in range.
    size = size_of(a)
    extreme = select(less(size, 1.0e-12), lanes(layout.RESCALE), 1.0)
    b = scale(a, select(less(1.0e12, size), 1.0 / layout.RESCALE, extreme))
    length = select(kept, 1.0, root(dot(b, b)))
    return Triple(b.x / length, b.y / length, b.z / length)


@wp.func
def renormalised(a: Triple) -> Triple:
    """NaN where little or nothing is left of it."""
    square = dot(a, a)
    return scale(a, select(less(layout.TINY, square) & less(square, layout.HUGE), 1.0 / root(square), wp.nan))


@wp.func
def put_bent(call: Call, scratch: Memory, chunk: Chunk, at: int, packet: int) -> int:
    """The given rays through the lens, and their cosines. Returns the mask of those that keep a direction."""
    ray = load_ray(scratch, given_at(chunk, at))
    a = ray.direction
    by = triple_of(call.lens, place_of(call.lens, chunk.env, 0, 0), call.lens.axis_stride)
    axis = triple_of(call.lens, place_of(call.lens, chunk.env, 0, 3), call.lens.axis_stride)
    bent = renormalised(Triple(a.x, fma(by.x, a.y, by.y * a.x), fma(by.x, a.z, by.z * a.x)))
    put_lanes(scratch, room.COSINE + at, dot(bent, axis))
    put_ray(scratch, packet, Rays(ray.origin, bent))
    return less(size_of(bent), 2.0)


@wp.func
def jittered(call: Call, scratch: Memory, chunk: Chunk, source: Source, ray: Rays) -> Rays:
    run = whole(lane_numbers() / float(RUN))
    numbers = int_bits(fma(run, float(source.gap - RUN), lane_numbers() + float(source.first)))
    if source.sorted:
        numbers = load_lanes(scratch, room.SOURCES + source.first)
    a = word(call.key, place_of(call.key, chunk.env, 0, 0))
    b = word(call.key, place_of(call.key, chunk.env, 0, 1))
    start = chunk.frame * call.rays + chunk.start
    origin = ray.origin
    direction = ray.direction
    if call.origin_jitter != 0.0:
        origin = shift(origin, scale(gaussians(a, b, numbers, start, 0), lanes(call.origin_jitter)))
    if call.direction_jitter != 0.0:
        error = scale(gaussians(a, b, numbers, start, 3), lanes(call.direction_jitter))
        direction = renormalised(shift(direction, error))
    return Rays(origin, direction)


@wp.func
def keep_ray(scratch: Memory, at: int, ray: Rays) -> None:
    put_lanes(scratch, at, ray.origin.x)
    put_lanes(scratch, at + room.ROW, ray.origin.y)
    put_lanes(scratch, at + 2 * room.ROW, ray.origin.z)
    put_lanes(scratch, at + 3 * room.ROW, ray.direction.x)
    put_lanes(scratch, at + 4 * room.ROW, ray.direction.y)
    put_lanes(scratch, at + 5 * room.ROW, ray.direction.z)


@wp.func
def given_at(chunk: Chunk, at: int) -> int:
    return room.GIVEN + wp.where(chunk.shared, (at >> 4) * room.GIVEN_WORDS, 0)


@wp.func
def read_given(call: Call, scratch: Memory, chunk: Chunk, at: int) -> None:
    source = tile_at(call, chunk, at)
    source.sorted = chunk.sorted
    given = given_at(chunk, at)
    read_triple(call.origins, scratch, chunk, source, given + room.ORIGIN)
    read_triple(call.directions, scratch, chunk, source, given + room.DIRECTION)
    direction = load_fields(scratch, given + room.DIRECTION)
    good = at_most(absolute(dot(direction, direction) - 1.0), UNIT_ERROR)
    if good != EVERY_LANE:
        scaled = unit(direction, good)
        put_fields(scratch, given + room.DIRECTION, scaled)
        good = less(size_of(scaled), 2.0)
    put_word(scratch, given + room.GIVEN_GOOD, good)
    put_word(scratch, given + room.GIVEN_FIRST, source.first)
    put_word(scratch, given + room.GIVEN_GAP, source.gap)


@wp.func
def source_at(scratch: Memory, chunk: Chunk, at: int) -> Source:
    given = given_at(chunk, at)
    return Source(word(scratch, given + room.GIVEN_FIRST), word(scratch, given + room.GIVEN_GAP), chunk.sorted)


@wp.func
def keep_for_points(call: Call, scratch: Memory, given: int, at: int) -> None:
    ray = load_ray(scratch, given)
    origin = zero_outside(at_most(size_of(ray.origin), layout.MAX_LENGTH), ray.origin)
    kept = Rays(origin, zero_outside(word(scratch, given + room.GIVEN_GOOD), ray.direction))
    keep_ray(scratch, room.POINT_RAY + at, out_of_frame(kept, scratch, room.POINT_FRAME))
    if call.depth != 0:
        cosine = load_lanes(scratch, room.COSINE + at)
        put_lanes(scratch, room.POINT_SCALE + at, cosine * inverse(ray.direction.x))


@wp.func
def load_rays(call: Call, scratch: Memory, chunk: Chunk, at: int, packet: int) -> int:
    """Write the packet's origins and directions in the world. Returns the mask of those that are numbers."""
    given = given_at(chunk, at)
    good = int(word(scratch, given + room.GIVEN_GOOD))
    now = int(given)
    if present(call.lens):
        good &= put_bent(call, scratch, chunk, at, packet)
        now = packet
    if present(call.point_frame):
        keep_for_points(call, scratch, given, at)
    if present(call.key):
        put_ray(scratch, packet, jittered(call, scratch, chunk, source_at(scratch, chunk, at), load_ray(scratch, now)))
        now = packet
        good &= less(size_of(load_fields(scratch, now + room.DIRECTION)), 2.0)
    if present(call.frame_pos):
        put_ray(scratch, packet, out_of_frame(load_ray(scratch, now), scratch, room.FRAME))
    else:
        put_ray(scratch, packet, load_ray(scratch, now))
    good &= at_most(size_of(load_fields(scratch, packet + room.ORIGIN)), layout.MAX_LENGTH)
    return wp.where(chunk.good_frame, good, 0)


@wp.func
def hide_bad_rays(scratch: Memory, packet: int, good: int) -> None:
    """Among the others, so that they do not widen the beam."""
    at = int(packet + room.ORIGIN)
    while at < packet + room.STEP:
        field = load_lanes(scratch, at)
        put_lanes(scratch, at, select(good, field, least(select(good, field, layout.MAX_LENGTH))))
        at += PACKET


@wp.func
def put_range(scratch: Memory, packet: int, at: int, mask: int, near: Lanes, far: Lanes) -> int:
    left = mask & at_most(near, far)
    put_lanes(scratch, packet + room.NEAR, select(left, near, layout.HUGE))
    put_lanes(scratch, room.BEST_DISTANCE + at, select(left, far, 0.0))
    return left


@wp.func
def narrow_range(call: Call, scratch: Memory, chunk: Chunk, at: int, packet: int, mask: int) -> int:
    """Give each ray its own limits. Returns those of the mask that have any range left."""
    source = source_at(scratch, chunk, at)
    near = lanes(call.min_distance)
    far = lanes(call.max_distance)
    if call.depth_limits != 0:
        # A ray that does not go forward has no depth, and so no range.
        cosine = load_lanes(scratch, room.COSINE + at)
        stretch = 1.0 / minimum(maximum(cosine, layout.TINY), 1.0)
        near = near * stretch
        far = select(less(0.0, cosine), minimum(far * stretch, layout.MAX_LENGTH), -1.0)
    if present(call.near):
        near = maximum(near, load_values(call.near, scratch, chunk, source, 0))
    if present(call.far):
        far = minimum(far, load_values(call.far, scratch, chunk, source, 0))
    return put_range(scratch, packet, at, mask, near, far)


@wp.func
def start_packet(call: Call, scratch: Memory, chunk: Chunk, at: int, packet: int, ray: Rays) -> None:
    prefetch(call.distance, first_output(call, chunk) + at, 1)
    prefetch(call.hit, first_output(call, chunk) + at >> 2, 1)
    put_slopes(scratch, packet, ray.origin, ray.direction)
    put_lanes(scratch, packet + room.RAY, int_bits(lane_numbers() + float(at)))
    put_lanes(scratch, room.BEST_GEOM + at, lanes(room.NO_GEOM))


@wp.func
def load_packet(call: Call, scratch: Memory, chunk: Chunk, at: int, packet: int) -> int:
    """Fill a packet's fields and start its results. Returns the mask of the rays that can hit anything.

    Each optional step works on the fields themselves: a vector that a branch may change is copied through the stack.
    """
    if not chunk.known:
        read_given(call, scratch, chunk, at)
    good = load_rays(call, scratch, chunk, at, packet)
    if call.described != 0 or (present(call.point) and not present(call.point_frame)):
        ray = load_ray(scratch, packet)
        keep_ray(scratch, room.WORLD_RAY + at, Rays(zero_outside(good, ray.origin), zero_outside(good, ray.direction)))
    if good != EVERY_LANE:
        hide_bad_rays(scratch, packet, good)
    start_packet(call, scratch, chunk, at, packet, load_ray(scratch, packet))
    if present(call.passed):
        passed = load_values(call.passed, scratch, chunk, source_at(scratch, chunk, at), 0)
        put_lanes(scratch, packet + room.PASSED, passed)
    mask = good & (1 << wp.min(chunk.rays - at, PACKET)) - 1
    if call.depth_limits != 0 or present(call.near) or present(call.far):
        return narrow_range(call, scratch, chunk, at, packet, mask)
    return put_range(scratch, packet, at, mask, lanes(call.min_distance), lanes(call.max_distance))
