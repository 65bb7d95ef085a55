"""Single rays through the trees of meshes and height fields.

A ray on its own would stall on every load and mispredict every branch. So rays are queued, and each
round takes one step of every ray, with no branch in it: the steps overlap, and the next line is
fetched while other rays work. The long step at a leaf is cut into three passes for the same reason.
Loops are `while` loops, because Warp's `range` costs a dozen instructions a turn.
"""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp import room
from torchray_kernels.warp.boxes import WIDEN, far_to_near, line_start
from torchray_kernels.warp.lanes import (
    PACKET,
    Slots,
    absolute,
    at_most,
    compress,
    count,
    equal,
    first,
    fma,
    fms,
    fnma,
    is_below,
    least_slot,
    less,
    maximum,
    minimum,
    negate,
    permute,
    pick,
    precedes,
    select,
    slots,
    struct,
)
from torchray_kernels.warp.memory import (
    Memory,
    load_lanes,
    load_slots,
    prefetch,
    put_real,
    put_slots,
    put_word,
    real,
    word,
)
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401
from torchray_kernels.warp.room import (
    AXES,
    BOTTOM,
    FLIP,
    GEOM,
    LINK,
    NEAR,
    NEXT_ENTRY,
    OFFSET,
    ORDER,
    ORIGIN,
    RAY,
    RECORD,
    SHEAR,
    STEP,
    TOP,
)

# A stack holds links, and this far on the distance at which the ray enters each. An empty link lies at the bottom.
ENTRY = room.STACK
# An entry is a distance with an index in its low bits, so it may be too large by this factor.
ENTRY_ERROR = WIDEN + room.MAX_ENTRIES * 2.0 * layout.ROUNDING


@wp.func
def push(scratch: Memory, at: int, mask: int, links: Slots, entries: Slots) -> int:
    set_slots = word(scratch, room.SET_SLOTS + mask)
    put_slots(scratch, at, compress(links, mask, set_slots))
    put_slots(scratch, at + ENTRY, compress(entries, mask, set_slots))
    return at + count(mask)


@wp.func
def open_node(lines: Memory, scratch: Memory, job: int) -> None:
    """Replace the node on top of a ray's stack by the slots it enters, the nearest last."""
    node = line_start(word(scratch, job + LINK))
    enter = slots(real(scratch, job + NEAR))
    leave = slots(real(scratch, room.BEST_DISTANCE + word(scratch, job + RAY)))
    for axis in range(3):
        centre = load_slots(lines, node + layout.NODE_CENTRE + layout.WIDTH * axis)
        half = load_slots(lines, node + layout.NODE_HALF + layout.WIDTH * axis)
        step = slots(real(scratch, job + STEP + PACKET * axis))
        middle = fms(centre, step, real(scratch, job + OFFSET + PACKET * axis))
        enter = maximum(enter, fnma(half, absolute(step), middle))
        leave = minimum(leave, fma(half, absolute(step), middle))
    order = far_to_near(lines, node, word(scratch, job + ORDER), word(scratch, job + FLIP))
    entries = permute(enter, order)
    mask = at_most(entries, permute(leave * WIDEN, order))
    links = permute(load_slots(lines, node + layout.NODE_LINKS), order)
    put_word(scratch, job + TOP, push(scratch, word(scratch, job + TOP), mask, links, entries) - 1)


@struct
class Corners:
    """One corner of eight triangles."""

    x: Slots
    y: Slots
    z: Slots


@wp.func
def load_corners(memory: Memory, at: int, axes: int) -> Corners:
    return Corners(
        load_slots(memory, at + (axes & 255)),
        load_slots(memory, at + (axes >> 8 & 255)),
        load_slots(memory, at + (axes >> 16)),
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
def cross_triangles(lines: Memory, scratch: Memory, job: int, note: int) -> int:
    """Note the terms of the watertight test of Woop, Benthin and Wald (2013) for a ray and its leaf.

    Returns the mask of the triangles that its line crosses.
    """
    link = word(scratch, job + LINK)
    a = seen_along_ray(lines, scratch, job, link, 0)
    b = seen_along_ray(lines, scratch, job, link, 1)
    c = seen_along_ray(lines, scratch, job, link, 2)
    u = edge_side(b, c)
    v = edge_side(c, a)
    w = edge_side(a, b)
    # Not negative where the three sides agree.
    agree = maximum(minimum(minimum(u, v), w), negate(maximum(maximum(u, v), w)))
    put_slots(scratch, note, agree)
    put_slots(scratch, note + layout.WIDTH, u + v + w)
    put_slots(scratch, note + 2 * layout.WIDTH, fma(v, b.z - a.z, w * (c.z - a.z)))
    put_slots(scratch, note + 3 * layout.WIDTH, a.z)
    return at_most(0.0, agree)


@wp.func
def solve_triangles(scratch: Memory, job: int, note: int, cull_backfaces: int) -> None:
    """Turn the note into the distance to each triangle, HUGE where there is no hit."""
    step = real(scratch, job + SHEAR + 2 * PACKET)
    area = load_slots(scratch, note + layout.WIDTH)
    t = (load_slots(scratch, note + 3 * layout.WIDTH) + load_slots(scratch, note + 2 * layout.WIDTH) / area) * step
    mask = at_most(0.0, load_slots(scratch, note)) & at_most(real(scratch, job + NEAR), t)
    if cull_backfaces != 0:
        mask &= less(area * step, 0.0)
    t = select(mask, t, layout.HUGE)
    put_slots(scratch, note, t)
    put_real(scratch, note + layout.WIDTH, least_slot(t))


@wp.func
def keep_nearest(scratch: Memory, job: int, note: int) -> None:
    """Record the nearest hit on the leaf that has just left the stack."""
    top = word(scratch, job + TOP) + 1
    link = word(scratch, job + LINK)
    t = load_slots(scratch, note)
    nearest = real(scratch, note + layout.WIDTH)
    ray = word(scratch, job + RAY)
    geom = real(scratch, job + GEOM)
    triangle = link << 3 | first(equal(t, nearest))
    # Ties within a geom are settled too, since the order of leaves depends on a ray's neighbours.
    lower = is_below(triangle, word(scratch, room.BEST_TRIANGLE + ray))
    lower = precedes(geom, real(scratch, room.BEST_GEOM + ray), lower)
    better = precedes(nearest, real(scratch, room.BEST_DISTANCE + ray), lower)
    # A miss is written to the spare word at the end of each row.
    target = ray + ((room.MAX_CHUNK - ray) & (better - 1))
    put_real(scratch, room.BEST_DISTANCE + target, nearest)
    put_real(scratch, room.BEST_GEOM + target, geom)
    put_real(scratch, room.BEST_RECORD + target, real(scratch, job + RECORD))
    put_word(scratch, room.BEST_TRIANGLE + target, triangle)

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
    put_word(scratch, job + TOP, end - 1)


@wp.func
def requeue(lines: Memory, scratch: Memory, jobs: int, n: int) -> None:
    """Sort rays by what now tops their stacks."""
    entries = int(word(scratch, room.ENTRIES_WAITING))
    nodes = int(word(scratch, room.NODES_WAITING))
    leaves = int(word(scratch, room.LEAVES_WAITING))
    i = int(0)
    while i < n:
        job = word(scratch, jobs + i)
        link = word(scratch, word(scratch, job + TOP))
        put_word(scratch, job + LINK, link)
        prefetch(lines, line_start(link), layout.BLOCK_LINES)
        # The ray is written to the end of every list, and one of them grows.
        put_word(scratch, room.AT_ENTRIES + entries, job)
        put_word(scratch, room.AT_NODES + nodes, job)
        put_word(scratch, room.AT_LEAVES + leaves, job)
        tag = link & layout.TAG_MASK
        entries += wp.where(tag == layout.EMPTY, 1, 0)
        nodes += wp.where(tag == layout.NODE, 1, 0)
        leaves += tag >> 1
        i += 1
    put_word(scratch, room.ENTRIES_WAITING, entries)
    put_word(scratch, room.NODES_WAITING, nodes)
    put_word(scratch, room.LEAVES_WAITING, leaves)


@wp.func
def step_at_entries(lines: Memory, scratch: Memory) -> None:
    """A ray with an empty stack goes on at its next entry, unless that lies behind its hit."""
    n = word(scratch, room.ENTRIES_WAITING)
    going = int(0)
    i = int(0)
    while i < n:
        job = word(scratch, room.AT_ENTRIES + i)
        entry = word(scratch, job + NEXT_ENTRY)
        top = word(scratch, job + TOP) + 1
        put_word(scratch, job + NEXT_ENTRY, entry + PACKET)
        put_word(scratch, job + TOP, top)
        put_word(scratch, top, word(scratch, room.ENTRY_LINKS + (word(scratch, entry) & room.MAX_ENTRIES - 1)))
        put_word(scratch, room.AT_ENTRIES + going, job)
        reach = real(scratch, room.BEST_DISTANCE + word(scratch, job + RAY)) * ENTRY_ERROR + 2.0 * layout.TINY
        going += precedes(real(scratch, entry), reach, 1)
        i += 1
    put_word(scratch, room.ENTRIES_WAITING, 0)
    requeue(lines, scratch, room.AT_ENTRIES, going)


@wp.func
def step_at_nodes(lines: Memory, scratch: Memory) -> None:
    n = word(scratch, room.NODES_WAITING)
    i = int(0)
    while i < n:
        open_node(lines, scratch, word(scratch, room.AT_NODES + i))
        i += 1
    put_word(scratch, room.NODES_WAITING, 0)
    requeue(lines, scratch, room.AT_NODES, n)


@wp.func
def step_at_leaves(lines: Memory, scratch: Memory, cull_backfaces: int) -> None:
    n = word(scratch, room.LEAVES_WAITING)
    crossing = int(0)
    i = int(0)
    while i < n:
        job = word(scratch, room.AT_LEAVES + i)
        mask = cross_triangles(lines, scratch, job, room.NOTES + room.NOTE_WORDS * crossing)
        put_word(scratch, job + TOP, word(scratch, job + TOP) - 1)
        put_word(scratch, room.CROSSING + crossing, job)
        crossing += wp.min(mask, 1)
        i += 1
    i = int(0)
    while i < crossing:
        solve_triangles(scratch, word(scratch, room.CROSSING + i), room.NOTES + room.NOTE_WORDS * i, cull_backfaces)
        i += 1
    i = int(0)
    while i < crossing:
        keep_nearest(scratch, word(scratch, room.CROSSING + i), room.NOTES + room.NOTE_WORDS * i)
        i += 1
    put_word(scratch, room.LEAVES_WAITING, 0)
    requeue(lines, scratch, room.AT_LEAVES, n)


@wp.func
def drain(lines: Memory, scratch: Memory, cull_backfaces: int) -> None:
    """Walk every queued ray to its end."""
    while (
        word(scratch, room.ENTRIES_WAITING) + word(scratch, room.NODES_WAITING) + word(scratch, room.LEAVES_WAITING) > 0
    ):
        step_at_entries(lines, scratch)
        step_at_nodes(lines, scratch)
        step_at_leaves(lines, scratch, cull_backfaces)
    put_word(scratch, room.PACKETS_QUEUED, 0)
    put_word(scratch, room.RAYS_QUEUED, 0)
    put_word(scratch, room.ENTRY_COUNT, 0)
