"""A bundle down the top of a mesh's or height field's tree, for as long as that is cheaper than single rays.

A packet that reaches a leaf meets it whole. Where the bundle stops, each ray notes an entry: the distance at which it
enters that subtree, with the subtree's number in the low bits. So a chain of minima and maxima keeps a ray's nearest
entries in order.
"""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp import room
from torchray_kernels.warp.beams import (
    finish_beams,
    longest_beam,
    lowest_heading,
    prefetch_pushed,
    push_touched,
    put_faces,
)
from torchray_kernels.warp.boxes import Box, Survivors, box_in_slot, line_start, narrow, put_slopes, rays_in_box
from torchray_kernels.warp.call import Call
from torchray_kernels.warp.cells import grid_of, no_grid, prefetch_cells
from torchray_kernels.warp.grid import STEEP, is_walked, walk_grid
from torchray_kernels.warp.lanes import (
    PACKET,
    Lanes,
    count,
    first,
    fma,
    lanes,
    less,
    maximum,
    minimum,
    select,
    with_bits,
)
from torchray_kernels.warp.leaves import meet_leaf, open_leaf
from torchray_kernels.warp.loading import size_of
from torchray_kernels.warp.memory import (
    Memory,
    load_lanes,
    load_vec3,
    put_lanes,
    put_real,
    put_vec3,
    put_word,
    real,
    word,
)
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401
from torchray_kernels.warp.queue import enqueue, queue_is_full
from torchray_kernels.warp.rays import (
    Span,
    Triple,
    cross,
    dot,
    from_geom_position,
    load_fields,
    near_for_geom,
    put_fields,
    triple_of,
    unrotate,
)
from torchray_kernels.warp.surfaces import drain

# What the bundle pays to open a node, in single rays' steps: once, and for each packet. Starting costs more.
NODE_COST = 12
PACKET_COST = 3
START_COST = 48
# What a packet pays for a leaf, in single rays' visits.
LEAF_COST = 3
# A node that this many beams touch is opened without asking their rays.
TRUSTED_BEAMS = 8
# Each slot that waits on the stack may still need an entry.
MOST_ENTRIES = room.MAX_ENTRIES - room.STACK
INDEX_BITS = room.MAX_ENTRIES - 1


@wp.func
def new_entry(scratch: Memory, link: int) -> int:
    index = word(scratch, room.ENTRY_COUNT)
    put_word(scratch, room.ENTRY_LINKS + index, link)
    put_word(scratch, room.ENTRY_COUNT, index + 1)
    return index


@wp.func
def entry_of(span: Span, index: int) -> Lanes:
    # A zero would become a subnormal number, which a CPU may be set to flush.
    return select(span.mask, with_bits(maximum(span.enter, layout.TINY), INDEX_BITS, index), layout.HUGE)


@wp.func
def stop_at(call: Call, scratch: Memory, bundle: int, packets: int, box: Box, link: int, on_grid: bool) -> None:
    """A packet with enough rays in a leaf meets it now. Other rays note an entry."""
    index = new_entry(scratch, link)
    tag = link & layout.TAG_MASK
    enough = wp.where(tag == layout.NODE, PACKET + 1, LEAF_COST)
    opened = bool(False)
    left = int(packets)
    while left != 0:
        packet = bundle + first(left) * room.PACKET_WORDS
        span = rays_in_box(scratch, packet, box)
        unsettled = int(span.mask)
        if on_grid:
            # The walk will settle most rays that have an entry, before they come to the base.
            unsettled &= less(2.0 * layout.MAX_LENGTH, load_lanes(scratch, packet + room.ENTRIES))
        if count(unsettled) >= enough:
            if not opened:
                open_leaf(call.surfaces, scratch, link)
                opened = True
            meet_leaf(call, scratch, packet, span.mask, link)
        else:
            entry = entry_of(span, index)
            for rank in range(room.KEPT_ENTRIES + 1):
                kept = load_lanes(scratch, packet + room.ENTRIES + PACKET * rank)
                put_lanes(scratch, packet + room.ENTRIES + PACKET * rank, minimum(kept, entry))
                entry = maximum(kept, entry)
        left &= left - 1


@wp.func
def descend(
    call: Call, scratch: Memory, bundle: int, packets: int, records: Memory, record: int, root_index: int
) -> None:
    """Replace each ray's entry at the root by entries further down."""
    put_faces(scratch, room.LOCAL_BEAMS, bundle, call.min_distance, longest_beam(scratch))
    grid = no_grid()
    if less(lowest_heading(scratch, room.LOCAL_BEAMS), -STEEP) & (1 << packets) - 1 != 0:
        grid = grid_of(call.surfaces, records, record)
    finish_beams(scratch, room.LOCAL_BEAMS)
    put_vec3(scratch, room.EYE, 1, load_vec3(scratch, bundle + room.ORIGIN, PACKET))
    root = word(records, record + layout.GEOM_ROOT)
    relief = float(0.0)
    end = bundle + packets * room.PACKET_WORDS
    packet = int(bundle)
    while packet < end:
        for rank in range(room.KEPT_ENTRIES + 2):
            put_lanes(scratch, packet + room.ENTRIES + PACKET * rank, lanes(layout.HUGE))
        packet += room.PACKET_WORDS
    lines = call.surfaces
    top = int(push_touched(scratch, room.LOCAL_BEAMS, (1 << packets) - 1, lines, line_start(root), room.SURFACE_STACK))
    while top > room.SURFACE_STACK:
        top -= 2
        slot = word(scratch, top)
        touching = word(scratch, top + 1)
        link = word(lines, slot + layout.NODE_LINKS)
        box = box_in_slot(lines, slot)
        opens = (link & layout.TAG_MASK) == layout.NODE and word(scratch, room.ENTRY_COUNT) < MOST_ENTRIES
        if opens and is_walked(grid, lines, slot):
            prefetch_cells(lines, grid, slot)
        elif opens:
            inside = Survivors(touching, room.BUNDLE)
            if count(touching) < TRUSTED_BEAMS:
                inside = narrow(scratch, bundle, touching, box)
            touching = inside.packets
            if inside.rays >= NODE_COST + PACKET_COST * count(touching):
                below = int(top)
                top = push_touched(scratch, room.LOCAL_BEAMS, touching, lines, line_start(link), top)
                prefetch_pushed(scratch, lines, below, top)
                continue
        if touching != 0 and link != layout.EMPTY:
            relief = wp.max(relief, 2.0 * real(lines, slot + layout.NODE_HALF + 2 * layout.WIDTH))
            stop_at(call, scratch, bundle, touching, box, link, grid.patches >= 0)
    packet = int(bundle)
    while packet < end:
        rest = packet + room.ENTRIES + PACKET * room.KEPT_ENTRIES
        put_lanes(scratch, rest, with_bits(load_lanes(scratch, rest), INDEX_BITS, root_index))
        if grid.patches >= 0:
            walk_grid(call, scratch, packet, grid, relief)
        packet += room.PACKET_WORDS


@wp.func
def through_oval(origin: Triple, direction: Triple, centre: Triple, half: wp.vec3, size: float) -> int:
    """The lines that pass through a mesh's ellipsoid, which has about half the outline of its box."""
    s = wp.cw_div(wp.vec3(1.0), half + wp.vec3(layout.OVAL_SLACK * wp.max(half)))
    o = Triple((origin.x - centre.x) * s[0], (origin.y - centre.y) * s[1], (origin.z - centre.z) * s[2])
    d = Triple(direction.x * s[0], direction.y * s[1], direction.z * s[2])
    moment = cross(o, d)
    radius = fma(size_of(o), 4.0 * layout.PADDING, size)
    return ~less(radius * radius * dot(d, d), dot(moment, moment))


@wp.func
def meet_surface(call: Call, scratch: Memory, packets: int, records: Memory, record: int, key: float) -> None:
    """Queue these packets' rays for a geom's surface, in its frame. `key` is what BEST_RECORD will hold."""
    geom = float(word(records, record + layout.GEOM_ID))
    root = word(records, record + layout.GEOM_ROOT)
    half = load_vec3(records, record + layout.GEOM_HALF, 1)
    padding = layout.PADDING * wp.max(wp.abs(load_vec3(records, record + layout.GEOM_CENTRE, 1)) + half)
    padded = Triple(lanes(half[0] + padding), lanes(half[1] + padding), lanes(half[2] + padding))
    box = Box(triple_of(records, record + layout.GEOM_CENTRE, 1), padded)
    oval = real(records, record + layout.GEOM_OVAL)
    root_index = new_entry(scratch, root)
    bundle = room.QUEUED + word(scratch, room.PACKETS_QUEUED) * room.PACKET_WORDS
    kept = int(0)
    rays = int(0)
    left = int(packets)
    while left != 0:
        world = room.PACKETS + first(left) * room.PACKET_WORDS
        local = bundle + kept * room.PACKET_WORDS
        origin = unrotate(from_geom_position(scratch, world, records, record), records, record + layout.GEOM_ROTATION)
        direction = unrotate(load_fields(scratch, world + room.DIRECTION), records, record + layout.GEOM_ROTATION)
        put_fields(scratch, local + room.ORIGIN, origin)
        put_fields(scratch, local + room.DIRECTION, direction)
        put_slopes(scratch, local, origin, direction)
        put_lanes(scratch, local + room.NEAR, near_for_geom(call, scratch, world, geom))
        put_lanes(scratch, local + room.RAY, load_lanes(scratch, world + room.RAY))
        span = rays_in_box(scratch, local, box)
        if oval != 0.0:
            span.mask = span.mask & through_oval(origin, direction, box.centre, half, oval)
        put_lanes(scratch, local + room.ENTRIES, entry_of(span, root_index))
        put_lanes(scratch, local + room.ENTRIES + PACKET, lanes(layout.HUGE))
        kept -= -span.mask >> 31
        rays += count(span.mask)
        left &= left - 1
    if rays >= START_COST + PACKET_COST * kept:
        put_real(scratch, room.SURFACE_GEOM, geom)
        put_real(scratch, room.SURFACE_RECORD, key)
        descend(call, scratch, bundle, kept, records, record, root_index)
    put_word(scratch, room.PACKETS_QUEUED, word(scratch, room.PACKETS_QUEUED) + kept)
    while kept > 0:
        enqueue(scratch, bundle, geom, key)
        bundle += room.PACKET_WORDS
        kept -= 1
    if queue_is_full(scratch):
        drain(call.surfaces, scratch, call.cull_backfaces)
