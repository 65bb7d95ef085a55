"""Rewrites variants and surfaces, and the trees over them, a row at a time."""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp.boxes import line_start
from torchray_kernels.warp.lanes import least_slot, negate, struct
from torchray_kernels.warp.memory import (
    Memory,
    flag,
    load_slots,
    load_vec3,
    part,
    put_real,
    put_vec3,
    put_word,
    real,
    take_ticket,
    word,
)
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401
from torchray_kernels.warp.poses import Bounds, pose_of, put_box, record_pose, world_bounds
from torchray_kernels.warp.splitting import ITEM_WORDS, order_slots, sort_items

wp.set_module_options({"enable_backward": False, "fuse_fp": False})


@struct
class Geoms:
    """`query.GeomRefit`."""

    variants: Memory
    values: Memory
    slots: Memory
    bank: Memory
    levels: Memory
    changed: Memory
    rows: Memory
    scratch: Memory
    tickets: Memory
    leaves: int


@struct
class Surface:
    """`query.SurfaceRefit`."""

    surfaces: Memory
    values: Memory
    sources: Memory
    levels: Memory
    rows: Memory
    tickets: Memory
    first_line: int


@wp.func
def node_bounds(lines: Memory, node: int) -> Bounds:
    bounds = Bounds(wp.vec3(), wp.vec3())
    for axis in range(3):
        centre = load_slots(lines, node + layout.NODE_CENTRE + layout.WIDTH * axis)
        half = load_slots(lines, node + layout.NODE_HALF + layout.WIDTH * axis)
        bounds.low[axis] = least_slot(centre - half)
        bounds.high[axis] = -least_slot(negate(centre + half))
    return bounds


@wp.func
def leaf_bounds(lines: Memory, link: int) -> Bounds:
    leaf = line_start(link)
    low = wp.vec3(layout.HUGE)
    high = wp.vec3(-layout.HUGE)
    if (link & layout.TAG_MASK) == layout.PATCH:
        for corner in range(9):
            x = real(lines, leaf + layout.PATCH_X + corner % 3)
            point = wp.vec3(
                x, real(lines, leaf + layout.PATCH_Y + corner // 3), real(lines, leaf + layout.PATCH_Z + corner)
            )
            low = wp.min(low, point)
            high = wp.max(high, point)
    else:
        for row in range(9):
            values = load_slots(lines, leaf + layout.WIDTH * row)
            low[row % 3] = wp.min(low[row % 3], least_slot(values))
            high[row % 3] = wp.max(high[row % 3], -least_slot(negate(values)))
    return Bounds(low, high)


@wp.func
def refit_nodes(lines: Memory, first: int, end: int) -> None:
    """Of the nodes between these words. Children lie after their parents."""
    node = int(end - layout.NODE_WORDS)
    while node >= first:
        slot = int(node)
        while slot < node + layout.WIDTH:
            link = word(lines, slot + layout.NODE_LINKS)
            if (link & layout.TAG_MASK) == layout.NODE:
                put_box(lines, slot, node_bounds(lines, line_start(link)))
            elif link != layout.EMPTY:
                put_box(lines, slot, leaf_bounds(lines, link))
            slot += 1
        node -= layout.NODE_WORDS


@wp.func
def put_primitive(record: Memory, slot: Memory, size: wp.vec3) -> bool:
    """Returns whether the size is usable."""
    kind = word(slot, layout.GEOM_KIND)
    half = wp.vec3()
    usable = bool(kind != layout.CAPSULE or size[1] >= 0.0)
    for axis in range(3):
        for term in range(3):
            half[axis] += wp.where(word(slot, layout.SLOT_TERMS + axis) >> term & 1 != 0, size[term], 0.0)
        usable = usable and half[axis] >= layout.MIN_SIZE and half[axis] <= layout.MAX_LENGTH
    if kind == layout.PLANE:
        usable = size[0] >= 0.0 and size[1] >= 0.0
        for axis in range(2):
            half[axis] = wp.where(size[axis] > 0.0, wp.min(size[axis], layout.HUGE), layout.HUGE)
    put_vec3(record, layout.GEOM_HALF, 1, wp.where(usable, half, wp.vec3()))
    return usable


@wp.func
def put_record(call: Geoms, env: int, index: int, record: Memory) -> None:
    slot = part(call.slots, index * layout.GEOM_WORDS, layout.GEOM_WORDS)
    values = part(call.values, env * call.values.env_stride + index * layout.VALUE_WORDS, layout.VALUE_WORDS)
    pose = pose_of(load_vec3(values, layout.VALUE_POS, 1), values, layout.VALUE_QUAT, 1)
    anchor = record_pose(slot, 0)
    rotation = wp.where(pose.valid, anchor.rotation * pose.rotation, wp.mat33())
    position = anchor.position + wp.where(pose.valid, anchor.rotation * pose.position, wp.vec3())
    shown = bool(pose.valid and real(values, layout.VALUE_VISIBLE) != 0.0 and real(values, layout.VALUE_SHOWN) != 0.0)
    if word(slot, layout.GEOM_KIND) == layout.SURFACE:
        surface = real(values, layout.VALUE_SURFACE)
        known = surface >= float(word(slot, layout.SLOT_FIRST)) and surface < float(word(slot, layout.SLOT_END))
        row = int(wp.where(known, int(surface), word(slot, layout.SLOT_FIRST)))
        if word(call.bank, row * layout.GEOM_WORDS + layout.BANK_COPIES) != 0:
            row = word(call.bank, row * layout.GEOM_WORDS + layout.BANK_COPIES) + env
        entry = part(call.bank, row * layout.GEOM_WORDS, layout.GEOM_WORDS)
        rotation = rotation * wp.transpose(record_pose(entry, 0).rotation)
        for at in range(layout.GEOM_HALF, layout.GEOM_KIND):
            put_word(record, at, word(entry, at))
        for at in range(layout.GEOM_ROOT, layout.GEOM_END):
            put_word(record, at, word(entry, at))
        put_word(record, layout.GEOM_OVAL, word(entry, layout.GEOM_OVAL))
        shown = shown and known and word(entry, layout.GEOM_HIDDEN) == 0
    elif not put_primitive(record, slot, load_vec3(values, layout.VALUE_SIZE, 1)):
        shown = False
    for axis in range(3):
        put_vec3(record, layout.GEOM_ROTATION + 3 * axis, 1, rotation[axis])
    put_vec3(record, layout.GEOM_POSITION, 1, position)
    put_word(record, layout.GEOM_HIDDEN, wp.where(shown, 0, 1))
    corner = wp.abs(load_vec3(record, layout.GEOM_CENTRE, 1)) + load_vec3(record, layout.GEOM_HALF, 1)
    offset = wp.where(word(slot, layout.GEOM_FIXED) != 0, 0.0, wp.length(position))
    put_real(record, layout.GEOM_RADIUS, offset + wp.length(corner))


@wp.func
def record_bounds(variants: Memory, record: int) -> Bounds:
    return world_bounds(record_pose(variants, record), variants, record)


@wp.func
def hang(variants: Memory, bottom: int, record: int) -> None:
    place = word(variants, record + layout.GEOM_PLACE)
    slot = bottom + (place >> 3) * layout.NODE_WORDS + (place & 7)
    if word(variants, record + layout.GEOM_HIDDEN) == 0:
        put_box(variants, slot, record_bounds(variants, record))
        put_word(variants, slot + layout.NODE_LINKS, record // layout.GEOM_WORDS << layout.TAG_BITS | layout.GEOM)
    else:
        put_box(variants, slot, Bounds(wp.vec3(layout.HUGE), wp.vec3(-layout.HUGE)))
        put_word(variants, slot + layout.NODE_LINKS, layout.EMPTY)


@wp.func
def cost_of(variants: Memory, bottom: int, end: int) -> float:
    cost = float(layout.TINY)
    node = int(bottom)
    while node < end:
        bounds = node_bounds(variants, node)
        cost += wp.dot(wp.max(bounds.high - bounds.low, wp.vec3()), wp.vec3(1.0))
        node += layout.NODE_WORDS
    return cost


@wp.func
def rebuild(variants: Memory, items: Memory, leaves: int, bottom: int, records: int) -> None:
    for index in range(leaves):
        bounds = record_bounds(variants, records + index * layout.GEOM_WORDS)
        put_vec3(items, index * ITEM_WORDS, 1, bounds.low + bounds.high)
        put_word(items, index * ITEM_WORDS + 3, records + index * layout.GEOM_WORDS)
    sort_items(items, leaves)
    for place in range(leaves):
        record = word(items, place * ITEM_WORDS + 3)
        put_word(variants, record + layout.GEOM_PLACE, place)
        hang(variants, bottom, record)


@wp.kernel
def refit_geoms(call: Geoms) -> None:
    items = part(call.scratch, take_ticket(call.tickets, 1) * call.scratch.env_stride, call.scratch.env_stride)
    bottom = word(call.levels, call.levels.size - 2) * layout.LINE
    records = word(call.levels, call.levels.size - 1) * layout.LINE
    while True:
        env = take_ticket(call.tickets, 0)
        if env >= call.rows.size:
            break
        if not flag(call.rows, env):
            continue
        variants = part(call.variants, env * call.variants.env_stride, call.variants.env_stride)
        hung = int(0)
        for i in range(call.changed.size):
            index = word(call.changed, i)
            record = records + index * layout.GEOM_WORDS
            put_record(call, env, index, part(variants, record, layout.GEOM_WORDS))
            if index < call.leaves:
                hang(variants, bottom, record)
                hung += 1
        if hung == 0:
            continue
        cost = cost_of(variants, bottom, records)
        built = real(variants, layout.ROOT_COST)
        spoiled = not (cost < built * layout.SPOILED and cost * layout.SPOILED > built)
        if spoiled:
            rebuild(variants, items, call.leaves, bottom, records)
            put_real(variants, layout.ROOT_COST, cost_of(variants, bottom, records))
        refit_nodes(variants, 0, bottom)
        if spoiled:
            for node in range(0, records, layout.NODE_WORDS):
                order_slots(variants, node)


@wp.kernel
def refit_surface(call: Surface) -> None:
    lines = word(call.levels, call.levels.size - 1)
    while True:
        copy = take_ticket(call.tickets, 0)
        if copy >= call.rows.size:
            break
        if not flag(call.rows, copy):
            continue
        first = (call.first_line + copy * lines) * layout.LINE
        values = part(call.values, copy * call.values.env_stride, call.values.env_stride)
        at = int(0)
        while at < call.sources.size:
            source = word(call.sources, at)
            if source >= 0:
                put_word(call.surfaces, first + at, word(values, source))
            at += 1
        refit_nodes(call.surfaces, first + call.sources.size, first + lines * layout.LINE)
