"""A bundle through the trees over geoms."""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp import room
from torchray_kernels.warp.beams import push_touched
from torchray_kernels.warp.boxes import box_in_slot, line_start, narrow
from torchray_kernels.warp.call import Call
from torchray_kernels.warp.entries import meet_surface
from torchray_kernels.warp.lanes import at_most, count, equal, first, less, select
from torchray_kernels.warp.memory import Memory, load_lanes, load_vec3, part, put_lanes, word
from torchray_kernels.warp.primitives import box, primitive_span
from torchray_kernels.warp.rays import Rays, Span, from_geom_position, is_upright, load_fields, near_for_geom, unrotate
from torchray_kernels.warp.room import placed_nodes, placed_tree_start

# A node that this many beams touch is opened without asking their rays.
TRUSTED_BEAMS = 4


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
    kind = word(records, record + layout.GEOM_KIND)
    geom = float(word(records, record + layout.GEOM_ID))
    slack = layout.ROUNDING * wp.max(wp.abs(load_vec3(records, record + layout.GEOM_POSITION, 1)))
    upright = is_upright(records, record)
    left = int(packets)
    while left != 0:
        packet = room.PACKETS + first(left) * room.PACKET_WORDS
        ray = Rays(from_geom_position(scratch, packet, records, record), load_fields(scratch, packet + room.DIRECTION))
        if upright and kind == layout.BOX:
            span = box(ray, load_fields(scratch, packet + room.STEP), half, slack)
        else:
            if not upright:
                turn = record + layout.GEOM_ROTATION
                ray = Rays(unrotate(ray.origin, records, turn), unrotate(ray.direction, records, turn))
            span = primitive_span(kind, ray, half, slack)
        keep_nearer(call, scratch, packet, span, geom, key)
        left &= left - 1


@wp.func
def walk_geoms(call: Call, scratch: Memory, packets: int) -> None:
    """Meet the static geoms, then the moving ones."""
    # The static tree counts as -1, ahead of the row of placed nodes.
    tree = int(-wp.min(call.static_tree.size, 1))
    while tree < placed_nodes(call):
        nodes = call.static_tree
        records = call.geoms
        if tree >= 0:
            nodes = part(scratch, placed_tree_start(call) + tree * layout.NODE_WORDS, layout.NODE_WORDS)
            records = part(scratch, room.PLACED, call.moving.size * layout.GEOM_WORDS)
        node = int(0)
        opening = int(packets)
        top = int(room.GEOM_STACK)
        while True:
            if opening != 0:
                top = push_touched(scratch, room.WORLD_BEAMS, opening, nodes, node, top)
                opening = 0
            if top == room.GEOM_STACK:
                break
            top -= 2
            slot = word(scratch, top)
            inside = word(scratch, top + 1)
            link = word(nodes, slot + layout.NODE_LINKS)
            if (link & layout.TAG_MASK) != layout.NODE or count(inside) < TRUSTED_BEAMS:
                inside = narrow(scratch, room.PACKETS, inside, box_in_slot(nodes, slot)).packets
            if (link & layout.TAG_MASK) == layout.NODE:
                node = line_start(link)
                opening = inside
            elif link != layout.EMPTY and inside != 0:
                row = link >> layout.TAG_BITS
                key = float(row ^ ~(tree >> 31))
                if word(records, row * layout.GEOM_WORDS + layout.GEOM_KIND) == layout.SURFACE:
                    meet_surface(call, scratch, inside, records, row * layout.GEOM_WORDS, key)
                else:
                    meet_primitive(call, scratch, inside, records, row * layout.GEOM_WORDS, key)
        tree += 1
