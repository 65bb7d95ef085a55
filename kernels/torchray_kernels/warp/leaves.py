"""A packet against a leaf, a ray in each lane. Each step rounds as it does for a single ray in `surfaces`."""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp import room
from torchray_kernels.warp.boxes import line_start
from torchray_kernels.warp.call import Call
from torchray_kernels.warp.lanes import (
    PACKET,
    Lanes,
    at_most,
    equal,
    fma,
    fms,
    fnma,
    lanes,
    less,
    less_as_ints,
    maximum,
    minimum,
    negate,
    select,
    with_bits,
)
from torchray_kernels.warp.memory import Memory, load_lanes, put_lanes, real, word
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401
from torchray_kernels.warp.queue import Sight, cycle, sight_of
from torchray_kernels.warp.rays import Triple, load_fields, put_fields, triple_of


@wp.func
def put_corner(scratch: Memory, corner: int, point: Triple, sight: Sight) -> None:
    p = point
    if sight.x_longest | sight.y_longest != 0:
        p = cycle(point, sight.x_longest, sight.y_longest)
    z = p.z - sight.origin.z
    seen = Triple(fnma(z, sight.shear.x, p.x - sight.origin.x), fnma(z, sight.shear.y, p.y - sight.origin.y), z)
    put_fields(scratch, room.CORNERS + 3 * PACKET * corner, seen)


@wp.func
def put_corners(lines: Memory, scratch: Memory, link: int, sight: Sight) -> None:
    leaf = line_start(link)
    if (link & layout.TAG_MASK) == layout.PATCH:
        for corner in range(9):
            x = lanes(real(lines, leaf + layout.PATCH_X + corner % 3))
            y = lanes(real(lines, leaf + layout.PATCH_Y + corner // 3))
            put_corner(scratch, corner, Triple(x, y, lanes(real(lines, leaf + layout.PATCH_Z + corner))), sight)
    else:
        i = int(0)
        while i < 3 * layout.WIDTH:
            put_corner(scratch, i, triple_of(lines, leaf + 3 * (i & -layout.WIDTH) + (i & 7), layout.WIDTH), sight)
            i += 1


@wp.func
def seen_corner(scratch: Memory, link: int, slot: int, corner: int) -> Triple:
    of_patch = word(scratch, room.PATCH_AS_BLOCK + layout.WIDTH * (3 * corner + 2) + slot) - layout.PATCH_Z
    index = wp.where((link & layout.TAG_MASK) == layout.PATCH, of_patch, layout.WIDTH * corner + slot)
    return load_fields(scratch, room.CORNERS + 3 * PACKET * index)


@wp.func
def edge_sides(a: Triple, b: Triple) -> Lanes:
    rounded = a.y * b.x
    return fms(a.x, b.y, rounded) + fnma(a.y, b.x, rounded)


@wp.func
def meet_leaf(call: Call, scratch: Memory, packet: int, mask: int, link: int, geom: float, key: float) -> None:
    """Record the hits of the packet's rays of the mask. `key` is what BEST_RECORD will hold."""
    sight = sight_of(scratch, packet)
    put_corners(call.surfaces, scratch, link, sight)
    near = load_lanes(scratch, packet + room.NEAR)
    nearest = lanes(layout.HUGE)
    triangle = lanes(0.0)
    slot = int(0)
    while slot < layout.WIDTH:
        a = seen_corner(scratch, link, slot, 0)
        b = seen_corner(scratch, link, slot, 1)
        c = seen_corner(scratch, link, slot, 2)
        u = edge_sides(b, c)
        v = edge_sides(c, a)
        w = edge_sides(a, b)
        area = u + v + w
        t = (a.z + fma(v, b.z - a.z, w * (c.z - a.z)) / area) * sight.shear.z
        agree = maximum(minimum(minimum(u, v), w), negate(maximum(maximum(u, v), w)))
        nearer = at_most(0.0, agree) & at_most(near, t) & less(t, nearest)
        if call.cull_backfaces != 0:
            nearer &= less(area * sight.shear.z, 0.0)
        nearest = select(nearer, t, nearest)
        triangle = select(nearer, with_bits(triangle, -1, link << 3 | slot), triangle)
        slot += 1
    at = word(scratch, packet + room.RAY)
    far = load_lanes(scratch, room.BEST_DISTANCE + at)
    best_geom = load_lanes(scratch, room.BEST_GEOM + at)
    best_triangle = load_lanes(scratch, room.BEST_TRIANGLE + at)
    lower = less(geom, best_geom) | equal(geom, best_geom) & less_as_ints(triangle, best_triangle)
    better = mask & (less(nearest, far) | equal(nearest, far) & lower)
    put_lanes(scratch, room.BEST_DISTANCE + at, select(better, nearest, far))
    put_lanes(scratch, room.BEST_GEOM + at, select(better, geom, best_geom))
    put_lanes(scratch, room.BEST_RECORD + at, select(better, key, load_lanes(scratch, room.BEST_RECORD + at)))
    put_lanes(scratch, room.BEST_TRIANGLE + at, select(better, triangle, best_triangle))
