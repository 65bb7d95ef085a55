"""Places in the world, ahead of a cast, the moving geoms (their boxes, then their records) and the mounts."""

from typing import TypeAlias

import triton
import triton.language as tl

from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.vectors import (
    Quaternion,
    Strided,
    absolute,
    bits_of,
    choose,
    cross,
    dot,
    inverse_rotation_of,
    largest,
    load_pose,
    load_quaternion,
    load_vector,
    load_words,
    plus,
    pose_of,
    put_words,
    rotate,
    scale,
    vector_at,
)

# The geom table, the environment's placed boxes, the room for them, and its variants.
World: TypeAlias = tl.tuple
# A centre, half extents, how many geoms the environment has placed, and a spare word.
BOX_WORDS = tl.constexpr(8)
BOX_COUNT = tl.constexpr(6)
PLACED_WORDS = tl.constexpr(BOX_WORDS + layout.GEOM_END)
# A position and a quaternion.
POSE_WORDS = tl.constexpr(7)


@triton.jit
def placed_boxes(placed: tl.tensor, env: tl.tensor, count: tl.tensor) -> tl.tensor:
    return placed + env.to(tl.int64) * count * PLACED_WORDS


@triton.jit
def placed_record(boxes: tl.tensor, count: tl.tensor, index: tl.tensor) -> tl.tensor:
    return boxes + (count * BOX_WORDS + index * layout.GEOM_END)


@triton.jit
def static_record(world: World, key: tl.tensor, own: tl.constexpr) -> tl.tensor:
    record = world[0] + key * layout.GEOM_WORDS
    if own:
        record = tl.where(key < layout.MAX_GEOMS, record, world[3] + (key - layout.MAX_GEOMS) * layout.GEOM_WORDS)
    return record


@triton.jit
def record_of(world: World, key: tl.tensor, own: tl.constexpr) -> tl.tensor:
    """A key is a row of the geom table, MAX_GEOMS plus one of the variants, or minus one minus a placed geom."""
    return tl.where(key < 0, placed_record(world[1], world[2], ~key), static_record(world, key, own))


@triton.jit
def world_of(geoms: tl.tensor, placed: tl.tensor, variants: Strided, env: tl.tensor, count: tl.tensor) -> World:
    own = geoms
    if variants is not None:
        own = variants[0] + env.to(tl.int64) * variants[1]
    return geoms, placed_boxes(placed, env, count), count, own


@triton.jit(do_not_specialize=["envs", "count"])
def place(
    placed: tl.tensor,
    geoms: tl.tensor,
    moving: tl.tensor,
    body_pos: Strided,
    body_quat: Strided,
    variants: Strided,
    kept: tl.tensor,
    envs: tl.tensor,
    count: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`kept` is what `culling` lists, or None for all."""
    item = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    exists = item // count < envs
    env, index = tl.minimum(item // count, envs - 1), (item % count).to(tl.int32)
    entry, found = moving + index * layout.MOVING_WORDS, tl.zeros_like(index) + count
    if kept is not None:
        found = tl.load(kept + env * (count + 1))
        entry = moving + tl.load(kept + env * (count + 1) + 1 + index, index < found, 0) * layout.MOVING_WORDS
        exists &= index < tl.maximum(found, 1)
    row, body = tl.load(entry + layout.MOVING_SOURCE), tl.load(entry + layout.MOVING_BODY)
    source = geoms + tl.maximum(row, 0) * layout.GEOM_WORDS
    if variants is not None:
        source = tl.where(row < 0, variants[0] + (env * variants[1] + ~row * layout.GEOM_WORDS), source)
    record = load_words(source, layout.GEOM_WORDS)
    seen, fixed = bits_of(record[layout.GEOM_HIDDEN]) == 0, body < 0
    zero = tl.zeros((BLOCK,), tl.float32)
    turn, shift = ((zero + 1.0, zero, zero), (zero, zero + 1.0, zero), (zero, zero, zero + 1.0)), (zero, zero, zero)
    if body_pos is not None:
        rows, position, good = load_pose(body_pos, body_quat, env, tl.maximum(body, 0))
        seen &= fixed | good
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
    box = choose(seen, centre, (0.0, 0.0, 0.0)) + half + (found.to(tl.float32, bitcast=True), zero)
    put_words(boxes + index * BOX_WORDS, box, BOX_WORDS, exists)


@triton.jit
def unit_quaternion(quaternion: Quaternion) -> Quaternion:
    w, v = quaternion
    by = 1.0 / tl.sqrt(w * w + dot(v, v))
    return w * by, scale(v, by)


@triton.jit(do_not_specialize=["envs", "frames"])
def place_mounts(
    poses: tl.tensor,
    frame_pos: Strided,
    frame_quat: Strided,
    mounts: Strided,
    envs: tl.tensor,
    frames: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fills [envs, frames, POSE_WORDS]. A bad pose gets a quaternion of zero."""
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    env, frame = tl.minimum(row // frames, envs - 1), row % frames
    outer, inner = load_quaternion(frame_quat, env, frame, 0), load_quaternion(mounts, env, frame, 3)
    turn, position, good_body = pose_of(load_vector(frame_pos, env, frame, 0), outer)
    _, within, good_mount = pose_of(load_vector(mounts, env, frame, 0), inner)
    position = plus(position, plus(rotate(turn, within), load_vector(mounts, env, frame, 7)))
    a, u = unit_quaternion(outer)
    b, v = unit_quaternion(inner)
    product = (a * b - dot(u, v),) + plus(plus(scale(v, a), scale(u, b)), cross(u, v))
    for axis in tl.static_range(3):
        tl.store(poses + row * POSE_WORDS + axis, position[axis], row // frames < envs)
    for axis in tl.static_range(4):
        word = tl.where(good_body & good_mount, product[axis], 0.0)
        tl.store(poses + row * POSE_WORDS + 3 + axis, word, row // frames < envs)
