"""Places the moving geoms of every environment: their boxes, then their records, in the world frame."""

import triton
import triton.language as tl

from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.vectors import (
    Strided,
    absolute,
    bits_of,
    choose,
    inverse_rotation_of,
    largest,
    load_pose,
    load_words,
    plus,
    put_words,
    rotate,
    vector_at,
)

# A centre, half extents and two spare words.
BOX_WORDS = tl.constexpr(8)
PLACED_WORDS = tl.constexpr(BOX_WORDS + layout.GEOM_END)


@triton.jit
def placed_boxes(placed: tl.tensor, env: tl.tensor, count: tl.tensor) -> tl.tensor:
    return placed + env.to(tl.int64) * count * PLACED_WORDS


@triton.jit
def placed_record(boxes: tl.tensor, count: tl.tensor, index: tl.tensor) -> tl.tensor:
    return boxes + (count * BOX_WORDS + index * layout.GEOM_END)


@triton.jit
def record_of(geoms: tl.tensor, boxes: tl.tensor, count: tl.tensor, key: tl.tensor) -> tl.tensor:
    """A key is a row of the geom table, or minus one minus the index of a placed geom."""
    return tl.where(key < 0, placed_record(boxes, count, ~key), geoms + key * layout.GEOM_WORDS)


@triton.jit(do_not_specialize=["envs", "bodies", "count"])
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
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    item = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    exists = item // count < envs
    env, index = tl.minimum(item // count, envs - 1), (item % count).to(tl.int32)
    row = tl.load(moving + index)
    source = geoms + tl.maximum(row, 0) * layout.GEOM_WORDS
    seen = exists
    if variants is None:
        seen &= row >= 0
    else:
        source = tl.where(row < 0, variants[0] + (env * variants[1] + ~row * layout.GEOM_WORDS), source)
    record = load_words(source, layout.GEOM_WORDS)
    seen &= bits_of(record[layout.GEOM_HIDDEN]) == 0
    fixed = bits_of(record[layout.GEOM_FIXED]) != 0
    zero = tl.zeros((BLOCK,), tl.float32)
    turn, shift = ((zero + 1.0, zero, zero), (zero, zero + 1.0, zero), (zero, zero, zero + 1.0)), (zero, zero, zero)
    if body_pos is None:
        seen &= fixed
    else:
        body = bits_of(record[layout.GEOM_BODY])
        rows, position, good = load_pose(body_pos, body_quat, env, tl.minimum(body, bodies - 1))
        seen &= fixed | (good & (body < bodies))
        turn = choose(fixed, turn[0], rows[0]), choose(fixed, turn[1], rows[1]), choose(fixed, turn[2], rows[2])
        shift = choose(fixed, shift, position)
    local = inverse_rotation_of(record)
    rows = rotate(local, turn[0]), rotate(local, turn[1]), rotate(local, turn[2])
    position = plus(shift, rotate(turn, vector_at(record, layout.GEOM_POSITION, 1)))

    boxes = placed_boxes(placed, env, count)
    tl.static_assert((layout.GEOM_ROTATION == 0) & (layout.GEOM_POSITION == 9) & (layout.GEOM_HALF == 12))
    moved = rows[0] + rows[1] + rows[2] + position
    for word in tl.static_range(layout.GEOM_HALF, layout.GEOM_END):
        moved = moved + (record[word],)
    put_words(placed_record(boxes, count, index), moved, layout.GEOM_END, exists)

    centre = plus(position, rotate(rows, vector_at(record, layout.GEOM_CENTRE, 1)))
    sizes = vector_at(record, layout.GEOM_HALF, 1)
    reach = rotate((absolute(rows[0]), absolute(rows[1]), absolute(rows[2])), sizes)
    padding = layout.PADDING * largest(plus(absolute(centre), reach))
    half = choose(seen, plus(reach, (padding, padding, padding)), (-layout.HUGE, -layout.HUGE, -layout.HUGE))
    box = choose(seen, centre, (0.0, 0.0, 0.0)) + half + (zero, zero)
    put_words(boxes + index * BOX_WORDS, box, BOX_WORDS, exists)
