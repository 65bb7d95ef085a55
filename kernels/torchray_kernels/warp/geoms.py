"""A bundle through the trees over geoms."""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp import room
from torchray_kernels.warp.beams import push_touched
from torchray_kernels.warp.boxes import box_in_slot, line_start, narrow
from torchray_kernels.warp.call import Call
from torchray_kernels.warp.instances import meet_surface
from torchray_kernels.warp.lanes import at_most, count, equal, first, less, select
from torchray_kernels.warp.memory import Memory, load_lanes, load_vec3, part, prefetch, present, put_lanes, word
from torchray_kernels.warp.moving import push_moving
from torchray_kernels.warp.primitives import box, primitive_span
from torchray_kernels.warp.rays import Rays, Span, from_geom_position, is_upright, load_fields, near_for_geom, unrotate
from torchray_kernels.warp.room import geom_stack, placed_nodes_start

# A node that this many beams touch is opened without asking their rays.
TRUSTED_BEAMS = 4
SHARED, OWN, MOVING = range(3)


@wp.func
def keep_nearer(call: Call, scratch: Memory, packet: int, span: Span, geom: float, key: float) -> None:
    at = word(scratch, packet + room.RAY)
    near = near_for_geom(call, scratch, packet, geom)
    far = load_lanes(scratch, room.BEST_DISTANCE + at)
    t = select(at_most(near, span.enter) | -call.cull_backfaces, span.enter, span.leave)
    best_geom = load_lanes(scratch, room.BEST_GEOM + at)
    better = span.mask & at_most(near, t) & (less(t, far) | equal(t, far) & less(geom, best_geom))
    put_lanes(scratch, room.BEST_DISTANCE + at, select(better, t, far))
    put_lanes(scratch, room.BEST_GEOM + at, select(better, geom, best_geom))
    put_lanes(scratch, room.BEST_RECORD + at, select(better, key, load_lanes(scratch, room.BEST_RECORD + at)))


@wp.func
def meet_primitive(call: Call, scratch: Memory, packets: int, records: Memory, record: int, key: float) -> None:
    """Record these packets' hits on it. `key` is what BEST_RECORD will hold."""
    half = load_vec3(records, record + layout.GEOM_HALF, 1)
    centre = load_vec3(records, record + layout.GEOM_CENTRE, 1)
    kind = word(records, record + layout.GEOM_KIND)
    geom = float(word(records, record + layout.GEOM_ID))
    slack = layout.ROUNDING * wp.max(wp.abs(load_vec3(records, record + layout.GEOM_POSITION, 1)))
    upright = is_upright(records, record)
    left = int(packets)
    while left != 0:
        packet = room.PACKETS + first(left) * room.PACKET_WORDS
        ray = Rays(from_geom_position(scratch, packet, records, record), load_fields(scratch, packet + room.DIRECTION))
        if upright and kind == layout.BOX:
            span = box(ray, load_fields(scratch, packet + room.STEP), centre, half, slack)
        else:
            if not upright:
                turn = record + layout.GEOM_ROTATION
                ray = Rays(unrotate(ray.origin, records, turn), unrotate(ray.direction, records, turn))
            span = primitive_span(kind, ray, centre, half, slack)
        keep_nearer(call, scratch, packet, span, geom, key)
        left &= left - 1


@wp.func
def is_own_box(records: Memory, record: int) -> bool:
    """Then testing its box first would save nothing."""
    kind = word(records, record + layout.GEOM_KIND)
    return kind == layout.PLANE or (kind == layout.BOX and is_upright(records, record))


@wp.func
def prefetch_geoms(scratch: Memory, nodes: Memory, records: Memory, start: int, top: int) -> None:
    at = int(start)
    while at < top:
        link = word(nodes, word(scratch, at) + layout.NODE_LINKS)
        is_node = (link & layout.TAG_MASK) == layout.NODE
        prefetch(nodes, wp.where(is_node, line_start(link), 0), layout.NODE_LINES)
        prefetch(records, wp.where(is_node, 0, (link >> layout.TAG_BITS) * layout.GEOM_WORDS), 2)
        at += 2


@wp.func
def walk_geoms(call: Call, scratch: Memory, env: int, packets: int) -> None:
    """Meet the static geoms that all environments share, then this one's own, then those that move."""
    stack = geom_stack(call)
    tier = int(SHARED)
    while tier <= MOVING:
        nodes = call.static_tree
        records = call.geoms
        node = int(0)
        opening = int(0)
        top = int(stack)
        if tier == SHARED:
            opening = wp.where(nodes.size != 0, packets, 0)
        elif tier == OWN and present(call.variants):
            nodes = part(call.variants, env * call.variants.env_stride, call.variant_words)
            records = nodes
            opening = wp.where(word(nodes, layout.ROOT_LEAVES) != 0, packets, 0)
        elif tier == MOVING and call.moving.size != 0:
            nodes = part(scratch, placed_nodes_start(call), stack - placed_nodes_start(call))
            records = part(scratch, room.PLACED, placed_nodes_start(call) - room.PLACED)
            top = push_moving(call, scratch, env, packets, stack)
        while True:
            if opening != 0:
                below = int(top)
                top = push_touched(scratch, room.WORLD_BEAMS, opening, nodes, node, top)
                prefetch_geoms(scratch, nodes, records, below, top)
                opening = 0
            if top == stack:
                break
            top -= 2
            slot = word(scratch, top)
            inside = word(scratch, top + 1)
            link = word(nodes, slot + layout.NODE_LINKS)
            asks = count(inside) < TRUSTED_BEAMS
            if (link & layout.TAG_MASK) == layout.GEOM:
                asks = not is_own_box(records, (link >> layout.TAG_BITS) * layout.GEOM_WORDS)
            if asks:
                inside = narrow(scratch, room.PACKETS, inside, box_in_slot(nodes, slot)).packets
            if (link & layout.TAG_MASK) == layout.NODE:
                node = line_start(link)
                opening = inside
            elif link != layout.EMPTY and inside != 0:
                row = link >> layout.TAG_BITS
                record = row * layout.GEOM_WORDS
                key = float(wp.where(tier == MOVING, ~row, row + tier * layout.MAX_GEOMS))
                if tier == OWN:
                    if (
                        word(
                            call.geoms, word(records, record + layout.GEOM_ID) * layout.GEOM_WORDS + layout.GEOM_VARIES
                        )
                        == 0
                    ):
                        continue
                if word(records, record + layout.GEOM_KIND) == layout.SURFACE:
                    meet_surface(call, scratch, inside, records, record, key)
                else:
                    meet_primitive(call, scratch, inside, records, record, key)
        tier += 1
