"""A packet of rays through the trees over geoms."""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp import call as room
from torchray_kernels.warp.boxes import line_start, push_touched, put_beam, rays_in_box, rays_in_slot, slopes_of
from torchray_kernels.warp.call import Call, packet_stack_start, placed_nodes, placed_tree_start
from torchray_kernels.warp.lanes import at_most, equal, less, select
from torchray_kernels.warp.memory import Memory, load_lanes, load_vec3, part, present, put_lanes, word
from torchray_kernels.warp.primitives import primitive_span
from torchray_kernels.warp.queue import enqueue, queue_is_full
from torchray_kernels.warp.rays import Packet, into_geom, near_after_hop
from torchray_kernels.warp.surfaces import drain


@wp.func
def meet_geom(
    call: Call, scratch: Memory, world: Packet, at: int, mask: int, records: Memory, row: int, key: float
) -> None:
    """Record the packet's hits on a primitive, or queue it for a surface. `key` is what BEST_RECORD will hold."""
    record = row * layout.GEOM_WORDS
    ray = into_geom(world, records, record, load_lanes(scratch, room.BEST_DISTANCE + at), mask)
    half = load_vec3(records, record + layout.GEOM_HALF, 1)
    kind = word(records, record + layout.GEOM_KIND)
    geom = float(word(records, record + layout.GEOM_ID))
    if present(call.passed):
        ray.near = near_after_hop(ray.near, load_lanes(scratch, room.PASSED), geom)
    if kind == layout.SURFACE:
        slopes = slopes_of(ray)
        centre = load_vec3(records, record + layout.GEOM_CENTRE, 1)
        padded = half + wp.vec3(layout.PADDING * wp.max(wp.abs(centre) + half))
        ray.mask = mask & rays_in_box(slopes, ray.near, ray.far, centre, padded).mask
        if ray.mask != 0:
            enqueue(scratch, ray, slopes, at, word(records, record + layout.GEOM_ROOT), geom, key)
            if queue_is_full(scratch):
                drain(call.surfaces, scratch, call.cull_backfaces)
        return
    span = primitive_span(
        kind, ray, half, layout.ROUNDING * wp.max(wp.abs(load_vec3(records, record + layout.GEOM_POSITION, 1)))
    )
    t = select(at_most(ray.near, span.enter) | -call.cull_backfaces, span.enter, span.leave)
    best_geom = load_lanes(scratch, room.BEST_GEOM + at)
    better = mask & span.mask & at_most(ray.near, t) & (less(t, ray.far) | equal(t, ray.far) & less(geom, best_geom))
    put_lanes(scratch, room.BEST_DISTANCE + at, select(better, t, ray.far))
    put_lanes(scratch, room.BEST_GEOM + at, select(better, geom, best_geom))
    put_lanes(scratch, room.BEST_RECORD + at, select(better, key, load_lanes(scratch, room.BEST_RECORD + at)))


@wp.func
def walk_geoms(call: Call, scratch: Memory, ray: Packet, at: int) -> None:
    """Meet the static geoms, then the moving ones. `at` is the packet's first ray within the chunk."""
    put_beam(scratch, ray)
    slopes = slopes_of(ray)
    bottom = packet_stack_start(call)
    moving = int(0)
    while moving < 2:
        nodes = call.static_tree
        records = call.geoms
        unopened = int(wp.min(call.static_tree.size, 1))
        if moving == 1:
            nodes = part(scratch, placed_tree_start(call), placed_nodes(call) * layout.NODE_WORDS)
            records = part(scratch, room.PLACED, call.moving.size * layout.GEOM_WORDS)
            unopened = placed_nodes(call)
        node = int(0)
        top = int(bottom)
        while True:
            while unopened > 0:
                top = push_touched(call, scratch, nodes, node, top)
                node += layout.NODE_WORDS
                unopened -= 1
            if top == bottom:
                break
            top -= 1
            slot = word(scratch, top)
            mask = (
                ray.mask
                & rays_in_slot(slopes, ray.near, load_lanes(scratch, room.BEST_DISTANCE + at), nodes, slot).mask
            )
            if mask != 0:
                link = word(nodes, slot + layout.NODE_LINKS)
                if (link & layout.TAG_MASK) == layout.NODE:
                    node = line_start(link)
                    unopened = 1
                elif link != layout.EMPTY:
                    row = link >> layout.TAG_BITS
                    meet_geom(call, scratch, ray, at, mask, records, row, float(row ^ -moving))
        moving += 1
