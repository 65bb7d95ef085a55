"""Queues a packet's rays for a mesh or height field, with all that their walk needs."""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp import room
from torchray_kernels.warp.beams import put_order
from torchray_kernels.warp.lanes import (
    absolute,
    first,
    int_bits,
    lane_numbers,
    lanes,
    less,
    maximum,
    select,
    struct,
)
from torchray_kernels.warp.memory import Memory, load_lanes, put_lanes, put_word, word
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401
from torchray_kernels.warp.rays import Triple, load_fields, put_fields

# What AXES holds: where the rows for the test's x, y and z lie within a corner of a block, a byte each.
XYZ, YZX, ZXY = (float(layout.WIDTH * (x | y << 8 | z << 16)) for x, y, z in ((0, 1, 2), (1, 2, 0), (2, 0, 1)))


@struct
class Sight:
    """Rays with their axes turned so that z is the longest, and the shear that makes each the z axis."""

    x_longest: int
    y_longest: int
    origin: Triple
    shear: Triple


@wp.func
def cycle(a: Triple, x_longest: int, y_longest: int) -> Triple:
    return Triple(
        select(x_longest, a.y, select(y_longest, a.z, a.x)),
        select(x_longest, a.z, select(y_longest, a.x, a.y)),
        select(x_longest, a.x, select(y_longest, a.y, a.z)),
    )


@wp.func
def sight_of(scratch: Memory, packet: int) -> Sight:
    d = load_fields(scratch, packet + room.DIRECTION)
    x_longest = less(maximum(absolute(d.y), absolute(d.z)), absolute(d.x))
    y_longest = less(absolute(d.z), absolute(d.y)) & ~x_longest
    turned = cycle(d, x_longest, y_longest)
    step = cycle(load_fields(scratch, packet + room.STEP), x_longest, y_longest).z
    origin = cycle(load_fields(scratch, packet + room.ORIGIN), x_longest, y_longest)
    return Sight(x_longest, y_longest, origin, Triple(turned.x * step, turned.y * step, step))


@wp.func
def enqueue(scratch: Memory, packet: int, geom: float, record: float) -> None:
    """Those of its rays that have an entry."""
    mask = less(load_lanes(scratch, packet + room.ENTRIES), layout.MAX_LENGTH * 2.0)
    if mask == 0:
        return
    direction = load_fields(scratch, packet + room.DIRECTION)
    put_order(scratch, packet + room.ORDER, packet + room.FLIP, direction)
    sight = sight_of(scratch, packet)
    put_fields(scratch, packet + room.ORIGIN, sight.origin)
    put_fields(scratch, packet + room.SHEAR, sight.shear)
    axes = select(sight.x_longest, YZX, select(sight.y_longest, lanes(ZXY), XYZ))
    put_lanes(scratch, packet + room.AXES, int_bits(axes))
    put_lanes(scratch, packet + room.GEOM, lanes(geom))
    put_lanes(scratch, packet + room.RECORD, lanes(record))
    put_lanes(scratch, packet + room.NEXT_ENTRY, int_bits(lane_numbers() + float(packet + room.ENTRIES)))
    rays = int(word(scratch, room.RAYS_QUEUED))
    while mask != 0:
        job = packet + first(mask)
        bottom = room.STACKS + rays * room.STACK_STRIDE
        put_word(scratch, job + room.BOTTOM, bottom)
        put_word(scratch, job + room.TOP, bottom)
        put_word(scratch, room.AT_ENTRIES + rays, job)
        rays += 1
        mask &= mask - 1
    put_word(scratch, room.RAYS_QUEUED, rays)
    put_word(scratch, room.ENTRIES_WAITING, rays)


@wp.func
def queue_is_full(scratch: Memory) -> bool:
    return (
        word(scratch, room.RAYS_QUEUED) >= room.QUEUE_RAYS
        or word(scratch, room.PACKETS_QUEUED) >= room.QUEUE_PACKETS
        or word(scratch, room.ENTRY_COUNT) >= room.MAX_ENTRIES // 2
    )
