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
from torchray_kernels.warp.boxes import Box, Survivors, box_in_slot, line_start, narrow, rays_in_box
from torchray_kernels.warp.call import Call
from torchray_kernels.warp.cells import grid_of, no_grid, prefetch_cells
from torchray_kernels.warp.grid import STEEP, is_walked, walk_grid
from torchray_kernels.warp.lanes import (
    PACKET,
    Lanes,
    count,
    first,
    lanes,
    less,
    maximum,
    minimum,
    select,
    with_bits,
)
from torchray_kernels.warp.leaves import meet_leaf, open_leaf
from torchray_kernels.warp.memory import (
    Memory,
    load_lanes,
    load_slots,
    load_vec3,
    put_lanes,
    put_slots,
    put_vec3,
    put_word,
    real,
    word,
)
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401
from torchray_kernels.warp.rays import (
    Span,
    Triple,
    put_fields,
)

# What the bundle pays to open a node, in single rays' steps: once, and for each packet.
NODE_COST = 20
PACKET_COST = 3
# What a packet pays for a leaf, and for a root, in single rays' visits.
LEAF_COST = 4
ROOT_COST = 4
# A node that this many beams touch is opened without asking their rays.
TRUSTED_BEAMS = 12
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
def open_root(lines: Memory, scratch: Memory, packet: int, root: int, root_index: int) -> None:
    """Replace each ray's entry at the root by those at its slots, which are numbered after it."""
    mask = less(load_lanes(scratch, packet + room.ENTRIES), 2.0 * layout.MAX_LENGTH)
    if count(mask) < ROOT_COST:
        return
    a = lanes(layout.HUGE)
    b = lanes(layout.HUGE)
    c = lanes(layout.HUGE)
    d = lanes(layout.HUGE)
    for slot in range(layout.WIDTH):
        span = rays_in_box(scratch, packet, box_in_slot(lines, line_start(root) + slot))
        span.mask = span.mask & mask
        entry = entry_of(span, root_index + 1 + slot)
        d = minimum(d, maximum(c, entry))
        c = minimum(c, maximum(b, entry))
        b = minimum(b, maximum(a, entry))
        a = minimum(a, entry)
    put_fields(scratch, packet + room.ENTRIES, Triple(a, b, c))
    put_lanes(scratch, packet + room.ENTRIES + 3 * PACKET, with_bits(d, INDEX_BITS, root_index))
    put_lanes(scratch, packet + room.ENTRIES + 4 * PACKET, lanes(layout.HUGE))


@wp.func
def open_roots(lines: Memory, scratch: Memory, bundle: int, packets: int, root: int, root_index: int) -> None:
    """For a bundle with too few rays to repay its beams. The root must be the last entry."""
    put_slots(scratch, room.ENTRY_LINKS + root_index + 1, load_slots(lines, line_start(root) + layout.NODE_LINKS))
    put_word(scratch, room.ENTRY_COUNT, root_index + 1 + layout.WIDTH)
    for packet in range(packets):
        open_root(lines, scratch, bundle + packet * room.PACKET_WORDS, root, root_index)
