"""Single rays through the trees of meshes and height fields.

A ray on its own would stall on every load and mispredict every branch. So rays are queued, and each
round takes one step of every ray, with no branch in it: the steps overlap, and the next line is
fetched while other rays work.
"""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp import call as room
from torchray_kernels.warp.boxes import BACKWARDS, WIDEN, Slopes, far_to_near
from torchray_kernels.warp.lanes import (  # noqa: F401
    PACKET,
    Lanes,
    Slots,
    absolute,
    add,
    at_most,
    count,
    digits,
    div,
    equal,
    first,
    fma,
    fms,
    fnma,
    int_bits,
    lane_numbers,
    lanes,
    least_slot,
    less,
    maximum,
    minimum,
    mul,
    permute,
    pick,
    precedes,
    select,
    sub,
)
from torchray_kernels.warp.memory import (
    Memory,
    load_lanes,
    load_slots,
    prefetch,
    put_lanes,
    put_real,
    put_slots,
    put_word,
    real,
    word,
)
from torchray_kernels.warp.rays import Packet, Triple

# The fields of a queued ray, as offsets from it. The triangle test has its own axes, with z along the ray's longest.
STEP, OFFSET, ORIGIN, SHEAR = (PACKET * field for field in (0, 3, 6, 9))
NEAR, AXES, ORDER, FLIP, RAY, GEOM, RECORD, TOP, BOTTOM = (PACKET * field for field in range(12, room.QUEUED_FIELDS))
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
def enqueue(scratch: Memory, ray: Packet, slopes: Slopes, first_ray: int, link: int, geom: float, record: float) -> None:
    rays = word(scratch, room.QUEUE_COUNTS)
    packets = word(scratch, room.QUEUE_COUNTS + 1)
    at = room.QUEUED + packets * room.QUEUED_FIELDS * PACKET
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
    mask = int(ray.mask)
    while mask != 0:
        job = at + first(mask)
        bottom = room.STACKS + rays * room.STACK_STRIDE
        put_word(scratch, bottom + 1, link)
        put_word(scratch, job + BOTTOM, bottom)
        put_word(scratch, job + TOP, bottom + 1)
        put_word(scratch, room.AT_NODES + rays, job)
        rays += 1
        mask &= mask - 1
    put_word(scratch, room.QUEUE_COUNTS, rays)
    put_word(scratch, room.QUEUE_COUNTS + 1, packets + 1)


@wp.func
def queue_is_full(scratch: Memory) -> bool:
    return word(scratch, room.QUEUE_COUNTS) >= room.QUEUE_RAYS or word(scratch, room.QUEUE_COUNTS + 1) == room.QUEUE_PACKETS


@wp.func
def push(scratch: Memory, at: int, mask: int, links: Slots, entries: Slots) -> int:
    kept = digits(word(scratch, room.SET_SLOTS + mask), 0)
    put_slots(scratch, at, permute(links, kept))
    put_slots(scratch, at + ENTRY, permute(entries, kept))
    return at + count(mask)


@wp.func
def line_start(link: int) -> int:
    return (link & ~layout.TAG_MASK) << 2


@wp.func
def open_node(lines: Memory, scratch: Memory, job: int) -> int:
    """Replace the node on top of a ray's stack by the slots it enters, the nearest last. Returns the new top."""
    top = word(scratch, job + TOP)
    node = line_start(word(scratch, top))
    enter = Slots(real(scratch, job + NEAR))
    leave = Slots(real(scratch, room.BEST_DISTANCE + word(scratch, job + RAY)))
    for axis in range(3):
        step = Slots(real(scratch, job + STEP + PACKET * axis))
        centre = load_slots(lines, node + layout.NODE_CENTRE + layout.WIDTH * axis)
        half = load_slots(lines, node + layout.NODE_HALF + layout.WIDTH * axis)
        middle = fms(centre, step, real(scratch, job + OFFSET + PACKET * axis))
        enter = maximum(enter, fnma(half, absolute(step), middle))
        leave = minimum(leave, fma(half, absolute(step), middle))
    order = far_to_near(lines, node, word(scratch, job + ORDER), word(scratch, job + FLIP))
    entries = permute(enter, order)
    mask = at_most(entries, permute(leave * WIDEN, order))
    return push(scratch, top, mask, permute(load_slots(lines, node + layout.NODE_LINKS), order), entries) - 1


@wp.struct
class Corners:
    """One corner of eight triangles."""

    x: Slots
    y: Slots
    z: Slots


@wp.func
def load_corners(memory: Memory, at: int, axes: int) -> Corners:
    return Corners(
        load_slots(memory, at + (axes & 255)), load_slots(memory, at + (axes >> 8 & 255)), load_slots(memory, at + (axes >> 16))
    )


@wp.func
def seen_along_ray(lines: Memory, scratch: Memory, job: int, link: int, corner: int) -> Corners:
    """A corner of a leaf's triangles, sheared so that the ray is the z axis."""
    rows = 3 * layout.WIDTH * corner
    axes = word(scratch, job + AXES)
    if (link & layout.TAG_MASK) == layout.PATCH:
        patch = load_lanes(lines, line_start(link))
        words = load_corners(scratch, room.PATCH_AS_BLOCK + rows, axes)
        p = Corners(pick(patch, words.x), pick(patch, words.y), pick(patch, words.z))
    else:
        p = load_corners(lines, line_start(link) + rows, axes)
    z = p.z - real(scratch, job + ORIGIN + 2 * PACKET)
    x = fnma(z, real(scratch, job + SHEAR), p.x - real(scratch, job + ORIGIN))
    return Corners(x, fnma(z, real(scratch, job + SHEAR + PACKET), p.y - real(scratch, job + ORIGIN + PACKET)), z)


@wp.func
def edge_side(a: Corners, b: Corners) -> Slots:
    """Kahan's difference of products. Two triangles never both reject a ray at their shared edge."""
    rounded = a.y * b.x
    return fms(a.x, b.y, rounded) + fnma(a.y, b.x, rounded)


@wp.func
def test_leaf(lines: Memory, scratch: Memory, job: int, cull_backfaces: int) -> int:
    """The watertight test of Woop, Benthin and Wald (2013) on the top of a ray's stack. Returns the new top."""
    top = word(scratch, job + TOP)
    link = word(scratch, top)
    a = seen_along_ray(lines, scratch, job, link, 0)
    b = seen_along_ray(lines, scratch, job, link, 1)
    c = seen_along_ray(lines, scratch, job, link, 2)
    u = edge_side(b, c)
    v = edge_side(c, a)
    w = edge_side(a, b)
    step = real(scratch, job + SHEAR + 2 * PACKET)
    area = u + v + w
    t = (a.z + fma(v, b.z - a.z, w * (c.z - a.z)) / area) * step
    mask = at_most(0.0, minimum(minimum(u, v), w)) | at_most(maximum(maximum(u, v), w), 0.0)
    mask &= at_most(real(scratch, job + NEAR), t)
    if cull_backfaces != 0:
        mask &= less(area * step, 0.0)
    t = select(mask, t, layout.HUGE)
    nearest = least_slot(t)

    ray = word(scratch, job + RAY)
    geom = real(scratch, job + GEOM)
    better = precedes(nearest, geom, real(scratch, room.BEST_DISTANCE + ray), real(scratch, room.BEST_GEOM + ray))
    # A miss is written to the spare word at the end of each row.
    target = ray + ((room.MAX_CHUNK - ray) & (better - 1))
    put_real(scratch, room.BEST_DISTANCE + target, nearest)
    put_real(scratch, room.BEST_GEOM + target, geom)
    put_real(scratch, room.BEST_RECORD + target, real(scratch, job + RECORD))
    put_word(scratch, room.BEST_TRIANGLE + target, link << 3 | first(equal(t, nearest)))

    # Drop whatever now lies behind the hit. Going upward, no write passes the next read.
    source = int(word(scratch, job + BOTTOM) + 1)
    end = int(source)
    while True:
        entries = load_slots(scratch, source + ENTRY)
        kept = at_most(entries, nearest * WIDEN) & ((1 << wp.min(top - source, layout.WIDTH)) - 1)
        end = push(scratch, end, kept, load_slots(scratch, source), entries)
        source += layout.WIDTH
        if source >= top:
            break
    return end - 1


@wp.func
def requeue(lines: Memory, scratch: Memory, job: int, top: int, ends: wp.vec2i) -> wp.vec2i:
    """Append a ray to the list for what tops its stack: it is written to both, and one of them grows."""
    link = word(scratch, top)
    put_word(scratch, job + TOP, top)
    put_word(scratch, ends[0], job)
    put_word(scratch, ends[1], job)
    prefetch(lines, line_start(link), layout.BLOCK_LINES)
    leaf = link >> 1 & 1
    return ends + wp.vec2i(link & 1 & ~leaf, leaf)


@wp.func
def drain(lines: Memory, scratch: Memory, cull_backfaces: int) -> None:
    """Walk every queued ray to its end."""
    ends = wp.vec2i(room.AT_NODES + word(scratch, room.QUEUE_COUNTS), room.AT_LEAVES)
    while ends[0] > room.AT_NODES or ends[1] > room.AT_LEAVES:
        waiting = ends[0]
        ends = wp.vec2i(room.AT_NODES, ends[1])
        for at in range(room.AT_NODES, waiting):
            job = word(scratch, at)
            ends = requeue(lines, scratch, job, open_node(lines, scratch, job), ends)
        waiting = ends[1]
        ends = wp.vec2i(ends[0], room.AT_LEAVES)
        for at in range(room.AT_LEAVES, waiting):
            job = word(scratch, at)
            ends = requeue(lines, scratch, job, test_leaf(lines, scratch, job, cull_backfaces), ends)
    put_word(scratch, room.QUEUE_COUNTS, 0)
    put_word(scratch, room.QUEUE_COUNTS + 1, 0)
