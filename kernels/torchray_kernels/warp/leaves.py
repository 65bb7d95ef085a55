"""A packet against a leaf, a ray in each lane.

A quick test, which is set up once for a bundle and errs only towards a hit, tells each ray which triangles to try.
The exact test rounds as it does for a single ray in `surfaces`.
"""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp import room
from torchray_kernels.warp.boxes import line_start
from torchray_kernels.warp.call import Call
from torchray_kernels.warp.lanes import (
    Lanes,
    Slots,
    absolute,
    at_most,
    equal,
    exponent,
    fma,
    fms,
    fnma,
    lanes,
    least_slot,
    less,
    less_as_ints,
    look_up,
    maximum,
    minimum,
    negate,
    pick,
    power_of_two,
    select,
    slot_bits,
    slots,
    with_bits,
)
from torchray_kernels.warp.loading import size_of
from torchray_kernels.warp.memory import Memory, load_lanes, load_slots, put_lanes, put_real, put_slots, real, word
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401
from torchray_kernels.warp.queue import Sight, cycle, sight_of
from torchray_kernels.warp.rays import Triple, cross, dot, load_fields, triple_of
from torchray_kernels.warp.surfaces import Corners

# The rows of room.LEAF: corners as in a block, then each edge's direction and its moment about the eye.
# Then come a bit for each slot that is not spare, and how far the leaf reaches from the eye.
CORNER = 3 * layout.WIDTH
EDGES, MOMENTS, BITS = (room.LEAF + 3 * CORNER * part for part in (1, 2, 3))
REACH = BITS + layout.WIDTH
# Of the way to a corner: more than the errors of the quick test and of the exact one together.
MARGIN = 4.0 * layout.PADDING


@wp.func
def seen(point: Triple, sight: Sight) -> Triple:
    p = cycle(point, sight.x_longest, sight.y_longest)
    z = p.z - sight.origin.z
    return Triple(fnma(z, sight.shear.x, p.x - sight.origin.x), fnma(z, sight.shear.y, p.y - sight.origin.y), z)


@wp.func
def edge_sides(a: Triple, b: Triple) -> Lanes:
    rounded = a.y * b.x
    return fms(a.x, b.y, rounded) + fnma(a.y, b.x, rounded)


@wp.func
def meet_triangles(
    call: Call, scratch: Memory, packet: int, mask: int, a: Triple, b: Triple, c: Triple, sight: Sight, triangle: Lanes
) -> int:
    """Record the hit of each ray of the mask on its own triangle. Returns those that hit it clear of its edges."""
    u = edge_sides(b, c)
    v = edge_sides(c, a)
    w = edge_sides(a, b)
    area = u + v + w
    t = (a.z + fma(v, b.z - a.z, w * (c.z - a.z)) / area) * sight.shear.z
    agree = maximum(minimum(minimum(u, v), w), negate(maximum(maximum(u, v), w)))
    hit = mask & at_most(0.0, agree) & at_most(load_lanes(scratch, packet + room.NEAR), t)
    if call.cull_backfaces != 0:
        hit &= less(area * sight.shear.z, 0.0)
    at = word(scratch, packet + room.RAY)
    geom = real(scratch, room.SURFACE_GEOM)
    far = load_lanes(scratch, room.BEST_DISTANCE + at)
    best_geom = load_lanes(scratch, room.BEST_GEOM + at)
    best_record = load_lanes(scratch, room.BEST_RECORD + at)
    best_triangle = load_lanes(scratch, room.BEST_TRIANGLE + at)
    lower = less(geom, best_geom) | equal(geom, best_geom) & less_as_ints(triangle, best_triangle)
    better = hit & (less(t, far) | equal(t, far) & lower)
    put_lanes(scratch, room.BEST_DISTANCE + at, select(better, t, far))
    put_lanes(scratch, room.BEST_GEOM + at, select(better, geom, best_geom))
    put_lanes(scratch, room.BEST_RECORD + at, select(better, real(scratch, room.SURFACE_RECORD), best_record))
    put_lanes(scratch, room.BEST_TRIANGLE + at, select(better, triangle, best_triangle))
    return hit & less(0.0, agree)


@wp.func
def corners_at(scratch: Memory, at: int) -> Corners:
    return Corners(
        load_slots(scratch, at), load_slots(scratch, at + layout.WIDTH), load_slots(scratch, at + 2 * layout.WIDTH)
    )


@wp.func
def put_edge(scratch: Memory, edge: int) -> Slots:
    """Returns how far its start is from the eye."""
    a = corners_at(scratch, room.LEAF + CORNER * edge)
    b = corners_at(scratch, room.LEAF + CORNER * ((edge + 1) % 3))
    step = 1.0 / maximum(absolute(b.x - a.x) + absolute(b.y - a.y) + absolute(b.z - a.z), 1.0e-37)
    e = Corners((b.x - a.x) * step, (b.y - a.y) * step, (b.z - a.z) * step)
    p = Corners(a.x - real(scratch, room.EYE), a.y - real(scratch, room.EYE + 1), a.z - real(scratch, room.EYE + 2))
    put_slots(scratch, EDGES + CORNER * edge, e.x)
    put_slots(scratch, EDGES + CORNER * edge + layout.WIDTH, e.y)
    put_slots(scratch, EDGES + CORNER * edge + 2 * layout.WIDTH, e.z)
    put_slots(scratch, MOMENTS + CORNER * edge, fms(p.y, e.z, p.z * e.y))
    put_slots(scratch, MOMENTS + CORNER * edge + layout.WIDTH, fms(p.z, e.x, p.x * e.z))
    put_slots(scratch, MOMENTS + CORNER * edge + 2 * layout.WIDTH, fms(p.x, e.y, p.y * e.x))
    return absolute(p.x) + absolute(p.y) + absolute(p.z)


@wp.func
def open_leaf(lines: Memory, scratch: Memory, link: int) -> None:
    spare = int(254)
    if (link & layout.TAG_MASK) == layout.PATCH:
        patch = load_lanes(lines, line_start(link))
        spare = 0
        for row in range(9):
            words = load_slots(scratch, room.PATCH_AS_BLOCK + layout.WIDTH * row)
            put_slots(scratch, room.LEAF + layout.WIDTH * row, pick(patch, words))
    else:
        for row in range(9):
            at = line_start(link) + layout.WIDTH * row
            spare &= equal(load_slots(lines, at), real(lines, at))
            put_slots(scratch, room.LEAF + layout.WIDTH * row, load_slots(lines, at))
    put_slots(scratch, BITS, select(spare, slots(0.0), slot_bits()))
    reach = maximum(maximum(put_edge(scratch, 0), put_edge(scratch, 1)), put_edge(scratch, 2))
    put_real(scratch, REACH, -least_slot(negate(reach)))


@wp.func
def of_edge(scratch: Memory, rows: int, edge: int, slot: int) -> Triple:
    return triple_of(scratch, rows + CORNER * edge + slot, layout.WIDTH)


@wp.func
def candidates_of(scratch: Memory, packet: int) -> Lanes:
    """For each ray, the sum of the bits of the triangles whose three edges it may pass on the same side."""
    direction = load_fields(scratch, packet + room.DIRECTION)
    origin = load_fields(scratch, packet + room.ORIGIN)
    eye = triple_of(scratch, room.EYE, 1)
    offset = Triple(origin.x - eye.x, origin.y - eye.y, origin.z - eye.z)
    apart = less(0.0, size_of(offset))
    moment = cross(offset, direction)
    margin = fma(size_of(offset) + real(scratch, REACH), MARGIN, layout.TINY)
    found = lanes(0.0)
    slot = int(0)
    while slot < layout.WIDTH:
        u = dot(direction, of_edge(scratch, MOMENTS, 0, slot))
        v = dot(direction, of_edge(scratch, MOMENTS, 1, slot))
        w = dot(direction, of_edge(scratch, MOMENTS, 2, slot))
        if apart != 0:
            u = u + dot(moment, of_edge(scratch, EDGES, 0, slot))
            v = v + dot(moment, of_edge(scratch, EDGES, 1, slot))
            w = w + dot(moment, of_edge(scratch, EDGES, 2, slot))
        agree = at_most(negate(margin), minimum(minimum(u, v), w)) | at_most(maximum(maximum(u, v), w), margin)
        found = select(agree, found + real(scratch, BITS + slot), found)
        slot += 1
    return found


@wp.func
def corner_in(scratch: Memory, corner: int, slot: Lanes) -> Triple:
    rows = corners_at(scratch, room.LEAF + CORNER * corner)
    return Triple(look_up(rows.x, slot), look_up(rows.y, slot), look_up(rows.z, slot))


@wp.func
def meet_leaf(call: Call, scratch: Memory, packet: int, mask: int, link: int) -> None:
    """Record the hits of the packet's rays of the mask on the open leaf."""
    left = candidates_of(scratch, packet)
    trying = mask & less(0.0, left)
    while trying != 0:
        sight = sight_of(scratch, packet)
        slot = with_bits(exponent(left), -layout.WIDTH, 0)
        a = seen(corner_in(scratch, 0, slot), sight)
        b = seen(corner_in(scratch, 1, slot), sight)
        c = seen(corner_in(scratch, 2, slot), sight)
        meet_triangles(call, scratch, packet, trying, a, b, c, sight, with_bits(slot, 0, link << 3))
        left = left - power_of_two(left)
        trying &= less(0.0, left)
