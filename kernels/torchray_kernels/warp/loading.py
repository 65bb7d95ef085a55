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
)
from torchray_kernels.warp.memory import Memory, gather, load_axis, load_strided, present, put_lanes
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401
from torchray_kernels.warp.rays import Triple, dot, put_fields, scale, shift, triple_of, unrotate

EVERY_LANE = (1 << PACKET) - 1
# A direction whose square is this near to 1 is as long as float32 could make it.
UNIT_ERROR = 4.0 * layout.ROUNDING


@struct
class Chunk:
    """One task: consecutive rays of one frame of one environment."""

    env: int
    start: int
    rays: int
    good_frame: bool
    sorted: bool


@struct
class Source:
    """Where a packet's rays lie in their chunk."""

    first: int
    gap: int  # between the starts of its runs
    sorted: bool  # then `first` is a place in SOURCES


@struct
class Loaded:
    origin: Triple
    direction: Triple
    good: int  # the rays that are numbers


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
    start = chunk.env * memory.env_stride + chunk.start * memory.item_stride + axis * memory.axis_stride
    if source.sorted:
        return gather(memory, start, memory.item_stride, scratch, room.SOURCES + source.first)
    n = wp.min(PACKET, chunk.rays - source.first)
    return load_strided(memory, start + source.first * memory.item_stride, source.gap, memory.item_stride, n)


@wp.func
def load_triple(memory: Memory, scratch: Memory, chunk: Chunk, source: Source) -> Triple:
    at = chunk.env * memory.env_stride + (chunk.start + source.first) * memory.item_stride
    if memory.item_stride == 0:
        return triple_of(memory, at, memory.axis_stride)
    packed = memory.item_stride == 3 and memory.axis_stride == 1
    if packed and not source.sorted and chunk.rays - source.first >= PACKET:
        gap = source.gap
        return Triple(load_axis(memory, at, gap, 0), load_axis(memory, at, gap, 1), load_axis(memory, at, gap, 2))
    return Triple(
        load_values(memory, scratch, chunk, source, 0),
        load_values(memory, scratch, chunk, source, 1),
        load_values(memory, scratch, chunk, source, 2),
    )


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
def load_rays(call: Call, scratch: Memory, chunk: Chunk, source: Source) -> Loaded:
    origin = load_triple(call.origins, scratch, chunk, source)
    direction = load_triple(call.directions, scratch, chunk, source)
    good = at_most(absolute(dot(direction, direction) - 1.0), UNIT_ERROR)
    if good != EVERY_LANE:
        direction = unit(direction, good)
        good = less(size_of(direction), 2.0)
    if present(call.frame_pos):
        origin = shift(unrotate(origin, scratch, room.FRAME), triple_of(scratch, room.FRAME + 9, 1))
        direction = unrotate(direction, scratch, room.FRAME)
    good &= at_most(size_of(origin), layout.MAX_LENGTH)
    return Loaded(origin, direction, wp.where(chunk.good_frame, good, 0))


@wp.func
def among(mask: int, a: Lanes) -> Lanes:
    return select(mask, a, least(select(mask, a, layout.MAX_LENGTH)))


@wp.func
def load_packet(call: Call, scratch: Memory, chunk: Chunk, at: int, packet: int) -> int:
    """Fill a packet's fields and start its results. Returns the mask of the rays that can hit anything."""
    source = tile_at(call, chunk, at)
    source.sorted = chunk.sorted
    ray = load_rays(call, scratch, chunk, source)
    origin = ray.origin
    direction = ray.direction
    if ray.good != EVERY_LANE:
        # Bad rays hide among the others, so that they do not widen the beam.
        origin = Triple(among(ray.good, origin.x), among(ray.good, origin.y), among(ray.good, origin.z))
        direction = Triple(among(ray.good, direction.x), among(ray.good, direction.y), among(ray.good, direction.z))
    near = lanes(call.min_distance)
    far = lanes(call.max_distance)
    if present(call.near):
        near = maximum(near, load_values(call.near, scratch, chunk, source, 0))
    if present(call.far):
        far = minimum(far, load_values(call.far, scratch, chunk, source, 0))
    if present(call.passed):
        put_lanes(scratch, packet + room.PASSED, load_values(call.passed, scratch, chunk, source, 0))
    mask = ray.good & at_most(near, far) & less(lane_numbers(), float(chunk.rays - at))
    put_fields(scratch, packet + room.ORIGIN, origin)
    put_fields(scratch, packet + room.DIRECTION, direction)
    put_slopes(scratch, packet, origin, direction)
    put_lanes(scratch, packet + room.NEAR, select(mask, near, layout.HUGE))
    put_lanes(scratch, packet + room.RAY, int_bits(lane_numbers() + float(at)))
    put_lanes(scratch, room.BEST_DISTANCE + at, select(mask, far, 0.0))
    put_lanes(scratch, room.BEST_GEOM + at, lanes(room.NO_GEOM))
    return mask
