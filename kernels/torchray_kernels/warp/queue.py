"""Queues a packet's rays for a mesh or height field, with all that their walk needs."""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp import call as room
from torchray_kernels.warp.boxes import BACKWARDS, Slopes
from torchray_kernels.warp.lanes import (
    PACKET,
    absolute,
    first,
    int_bits,
    lane_numbers,
    lanes,
    less,
    maximum,
    select,
)
from torchray_kernels.warp.memory import (
    Memory,
    put_lanes,
    put_word,
    word,
)
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401
from torchray_kernels.warp.rays import Packet, Triple

# The fields of a queued ray, as offsets from it. The triangle test has its own axes, with z along the ray's longest.
STEP, OFFSET, ORIGIN, SHEAR = (PACKET * field for field in (0, 3, 6, 9))
NEAR, AXES, ORDER, FLIP, RAY, GEOM, RECORD, LINK, TOP, BOTTOM = (
    PACKET * field for field in range(12, room.QUEUED_FIELDS)
)
# What AXES holds: where the rows for the test's x, y and z lie within a corner of a block, a byte each.
XYZ, YZX, ZXY = (float(layout.WIDTH * (x | y << 8 | z << 16)) for x, y, z in ((0, 1, 2), (1, 2, 0), (2, 0, 1)))
# A stack holds links, and this far on the distance at which the ray enters each. An empty link lies at the bottom.
ENTRY = room.STACK


@wp.func
def put_triple(scratch: Memory, at: int, stride: int, a: Triple) -> None:
    put_lanes(scratch, at, a.x)
    put_lanes(scratch, at + stride, a.y)
    put_lanes(scratch, at + 2 * stride, a.z)


@wp.func
def cycle(a: Triple, x_longest: int, y_longest: int) -> Triple:
    return Triple(
        select(x_longest, a.y, select(y_longest, a.z, a.x)),
        select(x_longest, a.z, select(y_longest, a.x, a.y)),
        select(x_longest, a.x, select(y_longest, a.y, a.z)),
    )


@wp.func
def put_fields(
    scratch: Memory, at: int, ray: Packet, slopes: Slopes, first_ray: int, geom: float, record: float
) -> None:
    d = ray.direction
    x_longest = less(maximum(absolute(d.y), absolute(d.z)), absolute(d.x))
    y_longest = less(absolute(d.z), absolute(d.y)) & ~x_longest
    turned = cycle(d, x_longest, y_longest)
    step = cycle(slopes.step, x_longest, y_longest).z
    put_triple(scratch, at + STEP, PACKET, slopes.step)
    put_triple(scratch, at + OFFSET, PACKET, slopes.offset)
    put_triple(scratch, at + ORIGIN, PACKET, cycle(ray.origin, x_longest, y_longest))
    put_triple(scratch, at + SHEAR, PACKET, Triple(turned.x * step, turned.y * step, step))
    put_lanes(scratch, at + NEAR, ray.near)
    put_lanes(scratch, at + AXES, int_bits(select(x_longest, YZX, select(y_longest, lanes(ZXY), XYZ))))
    descends = less(d.z, 0.0)
    order = select(less(d.x, 0.0) ^ descends, lanes(1.0), 0.0) + select(less(d.y, 0.0) ^ descends, lanes(2.0), 0.0)
    put_lanes(scratch, at + ORDER, int_bits(order))
    put_lanes(scratch, at + FLIP, int_bits(select(descends, lanes(0.0), float(BACKWARDS))))
    put_lanes(scratch, at + RAY, int_bits(lane_numbers() + float(first_ray)))
    put_lanes(scratch, at + GEOM, lanes(geom))
    put_lanes(scratch, at + RECORD, lanes(record))


@wp.func
def enqueue(
    scratch: Memory, ray: Packet, slopes: Slopes, first_ray: int, root: int, geom: float, record: float
) -> None:
    rays = int(word(scratch, room.NODES_WAITING))
    packets = word(scratch, room.PACKETS_QUEUED)
    at = room.QUEUED + packets * room.QUEUED_FIELDS * PACKET
    put_fields(scratch, at, ray, slopes, first_ray, geom, record)
    mask = int(ray.mask)
    while mask != 0:
        job = at + first(mask)
        bottom = room.STACKS + rays * room.STACK_STRIDE
        put_word(scratch, job + LINK, root)
        put_word(scratch, job + BOTTOM, bottom)
        put_word(scratch, job + TOP, bottom + 1)
        put_word(scratch, room.AT_NODES + rays, job)
        rays += 1
        mask &= mask - 1
    put_word(scratch, room.NODES_WAITING, rays)
    put_word(scratch, room.PACKETS_QUEUED, packets + 1)


@wp.func
def queue_is_full(scratch: Memory) -> bool:
    return (
        word(scratch, room.NODES_WAITING) >= room.QUEUE_RAYS or word(scratch, room.PACKETS_QUEUED) == room.QUEUE_PACKETS
    )
