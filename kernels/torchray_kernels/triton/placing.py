"""Places the moving geoms of every environment: a row of nodes, then their records in the world frame."""

import triton
import triton.language as tl

from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.vectors import (
    Strided,
    absolute,
    choose,
    inverse_rotation_of,
    largest,
    load_pose,
    plus,
    put_reals,
    reals,
    rotate,
)

WORDS_PER_NODE = tl.constexpr(layout.NODE_WORDS + layout.WIDTH * layout.GEOM_WORDS)


@triton.jit
def placed_start(placed: tl.tensor, env: tl.tensor, nodes: tl.tensor) -> tl.tensor:
    return placed + env.to(tl.int64) * nodes * WORDS_PER_NODE


@triton.jit(do_not_specialize=["envs", "bodies", "count", "nodes"])
def place(
    placed: tl.tensor,
    geoms: tl.tensor,
    moving: tl.tensor,
    body_pos: Strided,
    body_quat: Strided,
    variants: Strided,
    envs: tl.tensor,
    bodies: tl.tensor,
    count: tl.tensor,
    nodes: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Lanes past the end repeat the last slot, and write the same values to it.
    item = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), envs * nodes * layout.WIDTH - 1)
    env, index = item // (nodes * layout.WIDTH), item % (nodes * layout.WIDTH)
    row = tl.load(moving + tl.minimum(index, count - 1))
    source = geoms + tl.maximum(row, 0) * layout.GEOM_WORDS
    seen = index < count
    if variants is None:
        seen &= row >= 0
    else:
        source = tl.where(row < 0, variants[0] + (env * variants[1] + ~row * layout.GEOM_WORDS), source)
    seen &= tl.load(source + layout.GEOM_HIDDEN) == 0
    fixed = tl.load(source + layout.GEOM_FIXED) != 0
    zero = tl.zeros((BLOCK,), tl.float32)
    turn, shift = ((zero + 1.0, zero, zero), (zero, zero + 1.0, zero), (zero, zero, zero + 1.0)), (zero, zero, zero)
    if body_pos is None:
        seen &= fixed
    else:
        body = tl.load(source + layout.GEOM_BODY)
        rows, position, good = load_pose(body_pos, body_quat, env, tl.minimum(body, bodies - 1))
        seen &= fixed | (good & (body < bodies))
        turn = choose(fixed, turn[0], rows[0]), choose(fixed, turn[1], rows[1]), choose(fixed, turn[2], rows[2])
        shift = choose(fixed, shift, position)
    local = inverse_rotation_of(source)
    rows = rotate(local, turn[0]), rotate(local, turn[1]), rotate(local, turn[2])
    position = plus(shift, rotate(turn, reals(source + layout.GEOM_POSITION, 1)))

    start = placed_start(placed, env, nodes)
    record = start + nodes * layout.NODE_WORDS + index * layout.GEOM_WORDS
    for axis in tl.static_range(3):
        put_reals(record + layout.GEOM_ROTATION + 3 * axis, 1, rows[axis])
    put_reals(record + layout.GEOM_POSITION, 1, position)
    for word in tl.static_range(layout.GEOM_HALF, layout.GEOM_END):
        tl.store(record + word, tl.load(source + word))

    centre = plus(position, rotate(rows, reals(source + layout.GEOM_CENTRE, 1)))
    reach = rotate((absolute(rows[0]), absolute(rows[1]), absolute(rows[2])), reals(source + layout.GEOM_HALF, 1))
    padding = layout.PADDING * largest(plus(absolute(centre), reach))
    half = plus(reach, (padding, padding, padding))
    slot = start + index // layout.WIDTH * layout.NODE_WORDS + index % layout.WIDTH
    put_reals(slot + layout.NODE_CENTRE, layout.WIDTH, choose(seen, centre, (0.0, 0.0, 0.0)))
    put_reals(slot + layout.NODE_HALF, layout.WIDTH, choose(seen, half, (-layout.HUGE, -layout.HUGE, -layout.HUGE)))
    tl.store(slot + layout.NODE_LINKS, tl.where(seen, (index << layout.TAG_BITS) | layout.GEOM, layout.EMPTY))
    tl.store(slot + layout.NODE_ORDER, layout.IN_SLOT_ORDER)
