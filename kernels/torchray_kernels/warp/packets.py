"""A packet of rays through the trees over geoms."""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp import call as room
from torchray_kernels.warp.boxes import Beam, beam_in_boxes, beam_of, far_to_near, rays_in_box, slopes_of
from torchray_kernels.warp.call import Call, packet_stack_start, placed_nodes, placed_tree_start
from torchray_kernels.warp.lanes import add_to_ints, at_most, count, digits, equal, first, less, permute, select
from torchray_kernels.warp.memory import Memory, load_lanes, load_vec3, part, put_lanes, put_slots, word
from torchray_kernels.warp.poses import record_pose
from torchray_kernels.warp.primitives import primitive_span
from torchray_kernels.warp.rays import Packet, into_frame
from torchray_kernels.warp.surfaces import drain, enqueue, line_start, queue_is_full

# With fewer rays than this, finding their common subtree costs more than the steps it saves.
MIN_RAYS_FOR_BEAM = 8


@wp.func
def common_subtree(call: Call, ray: Packet, root: int) -> int:
    """The deepest node of a surface's tree that holds all the packet can hit; EMPTY if it can hit nothing."""
    beam = beam_of(ray)
    link = int(root)
    while True:
        crossing = beam_in_boxes(beam, call.min_distance, call.max_distance, call.surfaces, line_start(link))
        slots = at_most(crossing.enter, crossing.leave)
        if slots == 0:
            return layout.EMPTY
        child = word(call.surfaces, line_start(link) + layout.NODE_LINKS + first(slots))
        if count(slots) > 1 or (child & layout.TAG_MASK) != layout.NODE:
            break
        link = child
    return link


@wp.func
def meet_geom(call: Call, scratch: Memory, world: Packet, at: int, mask: int, records: Memory, row: int, key: float) -> None:
    """Record the packet's hits on a primitive, or queue it for a surface. `key` is what BEST_RECORD will hold."""
    record = row * layout.GEOM_WORDS
    pose = record_pose(records, record)
    ray = into_frame(world, pose, load_lanes(scratch, room.BEST_DISTANCE + at), mask)
    half = load_vec3(records, record + layout.GEOM_HALF, 1)
    kind = word(records, record + layout.GEOM_KIND)
    geom = float(word(records, record + layout.GEOM_ID))
    if kind == layout.SURFACE:
        slopes = slopes_of(ray)
        centre = load_vec3(records, record + layout.GEOM_CENTRE, 1)
        padded = half + wp.vec3(layout.PADDING * wp.max(wp.abs(centre) + half))
        ray.mask = mask & rays_in_box(slopes, ray.near, ray.far, centre, padded)
        link = word(records, record + layout.GEOM_ROOT)
        if count(ray.mask) >= MIN_RAYS_FOR_BEAM:
            link = common_subtree(call, ray, link)
        if ray.mask != 0 and link != layout.EMPTY:
            enqueue(scratch, ray, slopes, at, link, geom, key)
            if queue_is_full(scratch):
                drain(call.surfaces, scratch, call.cull_backfaces)
        return
    span = primitive_span(kind, ray, half, layout.ROUNDING * wp.max(wp.abs(pose.position)))
    t = select(at_most(ray.near, span.enter) | -call.cull_backfaces, span.enter, span.leave)
    best_geom = load_lanes(scratch, room.BEST_GEOM + at)
    better = mask & span.mask & at_most(ray.near, t) & (less(t, ray.far) | equal(t, ray.far) & less(geom, best_geom))
    put_lanes(scratch, room.BEST_DISTANCE + at, select(better, t, ray.far))
    put_lanes(scratch, room.BEST_GEOM + at, select(better, geom, best_geom))
    put_lanes(scratch, room.BEST_RECORD + at, select(better, key, load_lanes(scratch, room.BEST_RECORD + at)))


@wp.func
def push_slots(call: Call, scratch: Memory, beam: Beam, nodes: Memory, node: int, top: int) -> int:
    """Push the slots of a node that the beam touches, the nearest last."""
    crossing = beam_in_boxes(beam, call.min_distance, call.max_distance, nodes, node)
    order = far_to_near(nodes, node, beam.order, beam.flip)
    touched = at_most(permute(crossing.enter, order), permute(crossing.leave, order))
    put_slots(scratch, top, add_to_ints(permute(order, digits(word(scratch, room.SET_SLOTS + touched), 0)), node))
    return top + count(touched)


@wp.func
def walk_geoms(call: Call, scratch: Memory, ray: Packet, at: int) -> None:
    """Meet the static geoms, then the moving ones. `at` is the packet's first ray within the chunk."""
    beam = beam_of(ray)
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
                top = push_slots(call, scratch, beam, nodes, node, top)
                node += layout.NODE_WORDS
                unopened -= 1
            if top == bottom:
                break
            top -= 1
            slot = word(scratch, top)
            centre = load_vec3(nodes, slot + layout.NODE_CENTRE, layout.WIDTH)
            half = load_vec3(nodes, slot + layout.NODE_HALF, layout.WIDTH)
            mask = ray.mask & rays_in_box(slopes, ray.near, load_lanes(scratch, room.BEST_DISTANCE + at), centre, half)
            if mask != 0:
                link = word(nodes, slot + layout.NODE_LINKS)
                if (link & layout.TAG_MASK) == layout.NODE:
                    node = line_start(link)
                    unopened = 1
                elif link != layout.EMPTY:
                    row = link >> layout.TAG_BITS
                    meet_geom(call, scratch, ray, at, mask, records, row, float(row ^ -moving))
        moving += 1
