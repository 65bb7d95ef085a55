"""Takes a bundle into the frame of a mesh or height field, and starts it on that surface."""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp import room
from torchray_kernels.warp.boxes import Box, put_slopes, rays_in_box
from torchray_kernels.warp.call import Call
from torchray_kernels.warp.entries import PACKET_COST, ROOT_COST, descend, entry_of, new_entry, open_roots
from torchray_kernels.warp.lanes import (
    PACKET,
    count,
    first,
    fma,
    lanes,
    less,
)
from torchray_kernels.warp.loading import size_of
from torchray_kernels.warp.memory import (
    Memory,
    load_lanes,
    load_vec3,
    put_lanes,
    put_real,
    put_word,
    real,
    word,
)
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401
from torchray_kernels.warp.queue import enqueue, queue_is_full
from torchray_kernels.warp.rays import (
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

# What a bundle pays for its beams, in single rays' steps.
START_COST = 48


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
    elif rays >= ROOT_COST:
        open_roots(call.surfaces, scratch, bundle, kept, root, root_index)
    put_word(scratch, room.PACKETS_QUEUED, word(scratch, room.PACKETS_QUEUED) + kept)
    while kept > 0:
        enqueue(scratch, bundle, geom, key)
        bundle += room.PACKET_WORDS
        kept -= 1
    if queue_is_full(scratch):
        drain(call.surfaces, scratch, call.cull_backfaces)
