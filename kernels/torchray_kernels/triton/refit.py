"""Rewrites variants and surfaces, and the trees over them. A program has one row, and leaves at once if it is not due.

Its lanes pass results to each other through memory, so a barrier ends each pass.
"""

import triton
import triton.language as tl

from torchray_kernels.triton.arguments import kernel
from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.machine import Words, bits_of
from torchray_kernels.triton.splitting import order_slots, sort_items
from torchray_kernels.triton.vectors import (
    Vector,
    absolute,
    choose,
    dot,
    inverse_rotation_of,
    largest,
    line_start,
    minus,
    plus,
    pose_of,
    put_words,
    real,
    reals,
    rotate,
    rotation_of,
    scale,
    vector_at,
    words_in,
)


@triton.jit
def lesser(a: Vector, b: Vector) -> Vector:
    return tl.minimum(a[0], b[0]), tl.minimum(a[1], b[1]), tl.minimum(a[2], b[2])


@triton.jit
def greater(a: Vector, b: Vector) -> Vector:
    return tl.maximum(a[0], b[0]), tl.maximum(a[1], b[1]), tl.maximum(a[2], b[2])


@triton.jit
def nothing(like: tl.tensor) -> tuple[Vector, Vector]:
    huge = tl.full(like.shape, layout.HUGE, tl.float32)
    return (huge, huge, huge), (-huge, -huge, -huge)


@triton.jit
def put_box(slot: tl.tensor, low: Vector, high: Vector, mask: tl.tensor) -> None:
    padding, empty = layout.PADDING * tl.maximum(largest(low), largest(high)), low[0] > high[0]
    for axis in tl.static_range(3):
        centre, half = 0.5 * (low[axis] + high[axis]), 0.5 * (high[axis] - low[axis]) + padding
        tl.store(slot + layout.NODE_CENTRE + layout.WIDTH * axis, bits_of(tl.where(empty, 0.0, centre)), mask)
        tl.store(slot + layout.NODE_HALF + layout.WIDTH * axis, bits_of(tl.where(empty, -layout.HUGE, half)), mask)


@triton.jit
def node_bounds(node: tl.tensor) -> tuple[Vector, Vector]:
    slots = node[:, None] + tl.arange(0, layout.WIDTH)[None, :]
    low: Vector = ()
    high: Vector = ()
    centre, half = reals(slots + layout.NODE_CENTRE, layout.WIDTH), reals(slots + layout.NODE_HALF, layout.WIDTH)
    for axis in tl.static_range(3):
        low, high = low + (tl.min(centre[axis] - half[axis], 1),), high + (tl.max(centre[axis] + half[axis], 1),)
    return low, high


@triton.jit
def leaf_bounds(lines: tl.tensor, link: tl.tensor) -> tuple[Vector, Vector]:
    leaf, is_patch = lines + line_start(link), (link & layout.TAG_MASK) == layout.PATCH
    low, high = nothing(link)
    corner = tl.full((), 0, tl.int32)
    while corner < 3 * layout.WIDTH:
        row = corner // layout.WIDTH * 3 * layout.WIDTH + corner % layout.WIDTH
        point = (
            real(leaf + tl.where(is_patch, layout.PATCH_X + corner % 3, row)),
            real(leaf + tl.where(is_patch, layout.PATCH_Y + corner % 3, row + layout.WIDTH)),
            real(leaf + tl.where(is_patch, layout.PATCH_Z + corner % 9, row + 2 * layout.WIDTH)),
        )
        low, high = lesser(low, point), greater(high, point)
        corner += 1
    return low, high


@triton.jit
def refit_levels(
    lines: tl.tensor,
    first_line: tl.tensor,
    levels: tl.tensor,
    count: tl.tensor,
    leaves: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """The upper `count` levels, from the lowest. Lanes with nothing to do read their own node."""
    while count > 0:
        count -= 1
        start = first_line + tl.load(levels + count)
        slots = (first_line + tl.load(levels + count + 1) - start) // layout.NODE_LINES * layout.WIDTH
        first = tl.zeros_like(slots)
        while first < slots:
            index = tl.minimum(first + tl.arange(0, block), slots - 1)
            node = start * layout.LINE + index // layout.WIDTH * layout.NODE_WORDS
            slot = lines + (node + index % layout.WIDTH)
            link = tl.load(slot + layout.NODE_LINKS)
            inner = (link & layout.TAG_MASK) == layout.NODE
            low, high = node_bounds(lines + tl.where(inner, line_start(link), node))
            if leaves:
                least, most = leaf_bounds(lines, tl.where((link & layout.TAG_MASK) > layout.NODE, link, layout.PATCH))
                low, high = choose(inner, low, least), choose(inner, high, most)
            put_box(slot, low, high, link != layout.EMPTY)
            first += block
        tl.debug_barrier()


@triton.jit
def primitive_half(slot: Words, size: Vector) -> tuple[Vector, tl.tensor]:
    """And whether the size is usable."""
    kind = bits_of(slot[layout.GEOM_KIND])
    half: Vector = ()
    usable = (kind != layout.CAPSULE) | (size[1] >= 0)
    for axis in tl.static_range(3):
        total = tl.zeros_like(size[0])
        for term in tl.static_range(3):
            total += tl.where((bits_of(slot[layout.SLOT_TERMS + axis]) >> term) & 1 != 0, size[term], 0.0)
        half, usable = half + (total,), usable & (total >= layout.MIN_SIZE) & (total <= layout.MAX_LENGTH)
    x = tl.where(size[0] > 0, tl.minimum(size[0], layout.HUGE), layout.HUGE)
    y = tl.where(size[1] > 0, tl.minimum(size[1], layout.HUGE), layout.HUGE)
    usable = tl.where(kind == layout.PLANE, (size[0] >= 0) & (size[1] >= 0), usable)
    return choose(usable, choose(kind == layout.PLANE, (x, y, 0.0), half), (0.0, 0.0, 0.0)), usable


@triton.jit
def floats(pointer: tl.tensor) -> Vector:
    return tl.load(pointer), tl.load(pointer + 1), tl.load(pointer + 2)


@triton.jit
def put_records(
    records: tl.tensor, values: tl.tensor, slots: tl.tensor, bank: tl.tensor, env: tl.tensor, mask: tl.tensor
) -> None:
    slot, pos = words_in(slots, layout.GEOM_WORDS), floats(values + layout.VALUE_POS)
    turn, _, good = pose_of(pos, (tl.load(values + layout.VALUE_QUAT), floats(values + layout.VALUE_QUAT + 1)))
    anchor, zero = rotation_of(slot), (0.0, 0.0, 0.0)
    position = plus(vector_at(slot, layout.GEOM_POSITION, 1), choose(good, rotate(anchor, pos), zero))

    is_surface, surface = bits_of(slot[layout.GEOM_KIND]) == layout.SURFACE, tl.load(values + layout.VALUE_SURFACE)
    known = (surface >= bits_of(slot[layout.SLOT_FIRST])) & (surface < bits_of(slot[layout.SLOT_END]))
    row = tl.where(known, tl.where(known, surface, 0.0).to(tl.int32), bits_of(slot[layout.SLOT_FIRST]))
    copies = tl.load(bank + row * layout.GEOM_WORDS + layout.BANK_COPIES)
    entry = words_in(bank + tl.where(copies != 0, copies + env, row) * layout.GEOM_WORDS, layout.GEOM_WORDS)
    half, usable = primitive_half(slot, floats(values + layout.VALUE_SIZE))
    half = choose(is_surface, vector_at(entry, layout.GEOM_HALF, 1), half)
    centre = choose(is_surface, vector_at(entry, layout.GEOM_CENTRE, 1), zero)

    words, back = (), inverse_rotation_of(turn[0] + turn[1] + turn[2])
    for axis in tl.static_range(3):
        row_of_turn = choose(good, rotate(back, anchor[axis]), zero)
        words = words + choose(is_surface, rotate(rotation_of(entry), row_of_turn), row_of_turn)
    tl.static_assert((layout.GEOM_KIND == 18) & (layout.GEOM_ROOT == 21) & (layout.GEOM_END == 24))
    tree = choose(is_surface, vector_at(entry, layout.GEOM_ROOT, 1), zero)
    put_words(
        records, words + position + half + centre + vector_at(slot, layout.GEOM_KIND, 1) + tree, layout.GEOM_END, mask
    )
    shown = good & (tl.load(values + layout.VALUE_VISIBLE) != 0) & (tl.load(values + layout.VALUE_SHOWN) != 0)
    shown &= tl.where(is_surface, known & (bits_of(entry[layout.GEOM_HIDDEN]) == 0), usable)
    tl.store(records + layout.GEOM_HIDDEN, tl.where(shown, 0, 1), mask)
    tl.store(records + layout.GEOM_OVAL, bits_of(entry[layout.GEOM_OVAL]), mask & is_surface)
    corner = plus(absolute(centre), half)
    offset = tl.where(bits_of(slot[layout.GEOM_FIXED]) != 0, 0.0, tl.sqrt(dot(position, position)))
    tl.store(records + layout.GEOM_RADIUS, bits_of(offset + tl.sqrt(dot(corner, corner))), mask)


@triton.jit
def record_bounds(record: Words) -> tuple[Vector, Vector]:
    rows = rotation_of(record)
    centre = plus(vector_at(record, layout.GEOM_POSITION, 1), rotate(rows, vector_at(record, layout.GEOM_CENTRE, 1)))
    reach = rotate((absolute(rows[0]), absolute(rows[1]), absolute(rows[2])), vector_at(record, layout.GEOM_HALF, 1))
    return minus(centre, reach), plus(centre, reach)


@triton.jit
def hang(variants: tl.tensor, bottom: tl.tensor, row: tl.tensor, place: tl.tensor, mask: tl.tensor) -> None:
    record = words_in(variants + row * layout.GEOM_WORDS, layout.GEOM_WORDS)
    slot = variants + (bottom + place // layout.WIDTH * layout.NODE_WORDS + place % layout.WIDTH)
    shown, bounds, empty = bits_of(record[layout.GEOM_HIDDEN]) == 0, record_bounds(record), nothing(row)
    put_box(slot, choose(shown, bounds[0], empty[0]), choose(shown, bounds[1], empty[1]), mask)
    tl.store(slot + layout.NODE_LINKS, tl.where(shown, (row << layout.TAG_BITS) | layout.GEOM, layout.EMPTY), mask)


@triton.jit
def cost_of(bottom: tl.tensor, leaves: tl.tensor, block: tl.constexpr) -> tl.tensor:
    nodes, first, cost = tl.cdiv(leaves, layout.WIDTH), tl.zeros_like(leaves), tl.zeros((block,), tl.float32)
    while first < nodes:
        index = first + tl.arange(0, block)
        low, high = node_bounds(bottom + tl.minimum(index, nodes - 1) * layout.NODE_WORDS)
        sides = greater(minus(high, low), (0.0, 0.0, 0.0))
        cost += tl.where(index < nodes, sides[0] + sides[1] + sides[2], 0.0)
        first += block
    return tl.sum(cost, 0) + layout.TINY


@triton.jit
def rebuild(
    variants: tl.tensor, items: tl.tensor, leaves: tl.tensor, bottom: tl.tensor, records: tl.tensor, block: tl.constexpr
) -> None:
    """`items` has five rows of words: the order, its keys, and three of centres."""
    first = tl.zeros_like(leaves)
    while first < leaves:
        index = tl.minimum(first + tl.arange(0, block), leaves - 1)
        low, high = record_bounds(words_in(variants + (records + index) * layout.GEOM_WORDS, layout.GEOM_END))
        centre = scale(plus(low, high), 0.5)
        tl.store(items + index, index)
        for axis in tl.static_range(3):
            tl.store(items + (2 + axis) * leaves + index, bits_of(centre[axis]))
        first += block
    tl.debug_barrier()
    sort_items(items, items + leaves, items + 2 * leaves, leaves, block)
    first = tl.zeros_like(leaves)
    while first < leaves:
        place = tl.minimum(first + tl.arange(0, block), leaves - 1)
        row = records + tl.load(items + place)
        tl.store(variants + row * layout.GEOM_WORDS + layout.GEOM_PLACE, place)
        hang(variants, bottom, row, place, place < leaves)
        first += block
    tl.debug_barrier()


@kernel("all_variants")
def refit_geoms(
    all_variants: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    bank: tl.tensor,
    levels: tl.tensor,
    changed: tl.tensor,
    rows: tl.tensor,
    scratch: tl.tensor,
    slot_count: tl.tensor,
    depth: tl.tensor,
    count: tl.tensor,
    leaves: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    env = tl.program_id(0)
    if tl.load(rows + env) == 0:
        return
    bottom, records = (
        tl.load(levels + depth - 1) * layout.LINE,
        tl.load(levels + depth) * layout.LINE // layout.GEOM_WORDS,
    )
    variants = all_variants + env.to(tl.int64) * (records + slot_count) * layout.GEOM_WORDS
    first, hung = tl.zeros_like(count), tl.zeros((BLOCK,), tl.int32)
    while first < count:
        exists = first + tl.arange(0, BLOCK) < count
        index = tl.load(changed + first + tl.arange(0, BLOCK), exists, 0)
        record, own = variants + (records + index) * layout.GEOM_WORDS, env.to(tl.int64) * slot_count + index
        put_records(record, values + own * layout.VALUE_WORDS, slots + index * layout.GEOM_WORDS, bank, env, exists)
        tl.debug_barrier()
        exists &= index < leaves
        hang(variants, bottom, records + index, tl.load(record + layout.GEOM_PLACE), exists)
        hung |= exists.to(tl.int32)
        first += BLOCK
    if tl.max(hung, 0) == 0:
        return
    tl.debug_barrier()
    cost, built = cost_of(variants + bottom, leaves, BLOCK), real(variants + layout.ROOT_COST)
    spoiled = (cost >= built * layout.SPOILED) | (cost * layout.SPOILED <= built)
    if spoiled:
        tl.debug_barrier()
        rebuild(variants, scratch + env.to(tl.int64) * 5 * leaves, leaves, bottom, records, BLOCK)
        tl.store(variants + layout.ROOT_COST, bits_of(cost_of(variants + bottom, leaves, BLOCK)))
    refit_levels(variants, tl.zeros_like(depth), levels, depth - 1, False, BLOCK)
    if spoiled:
        order_slots(variants, records * layout.GEOM_WORDS // layout.NODE_WORDS, BLOCK)


@kernel()
def refit_surface(
    surfaces: tl.tensor,
    values: tl.tensor,
    sources: tl.tensor,
    levels: tl.tensor,
    rows: tl.tensor,
    value_count: tl.tensor,
    words: tl.tensor,
    depth: tl.tensor,
    first_line: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    copy = tl.program_id(0)
    if tl.load(rows + copy) == 0:
        return
    line, first = first_line + copy * tl.load(levels + depth), tl.zeros_like(words)
    while first < words:
        at = first + tl.arange(0, 8 * BLOCK)
        source = tl.load(sources + at, at < words, -1)
        value = tl.load(values + copy.to(tl.int64) * value_count + source, source >= 0)
        tl.store(surfaces + line * layout.LINE + at, bits_of(value), source >= 0)
        first += 8 * BLOCK
    tl.debug_barrier()
    refit_levels(surfaces, line, levels, depth, True, BLOCK)
