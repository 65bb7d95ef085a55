"""Places in the world, ahead of a cast, the moving geoms and the mounts.

An environment has room for whole groups of geoms. It holds their boxes, their records, and each group's box.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from torchray_kernels.triton.arguments import Strided, is_given, kernel, load_pose, load_quaternion, load_vector
from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.machine import bits_of, load_words
from torchray_kernels.triton.vectors import (
    Quaternion,
    Vector,
    absolute,
    any_lane,
    choose,
    cross,
    dot,
    inverse_rotation_of,
    largest,
    plus,
    pose_of,
    put_words,
    rotate,
    scale,
    vector_at,
)

# The geom table, the environment's placed boxes, the room for them, and its variants.
World: TypeAlias = tl.tuple
# A centre, half extents, how many geoms the environment has placed, and the geom's GEOM_OVAL.
BOX_WORDS = tl.constexpr(8)
BOX_COUNT = tl.constexpr(6)
BOX_OVAL = tl.constexpr(7)
GROUP = tl.constexpr(32)
GROUP_WORDS = tl.constexpr(GROUP * (BOX_WORDS + layout.GEOM_END) + BOX_WORDS)
# With no more geoms than this, a test of their groups would save nothing.
FEWEST_GROUPED = tl.constexpr(2 * GROUP)
# A position and a quaternion.
POSE_WORDS = tl.constexpr(7)


@triton.jit
def placed_boxes(placed: tl.tensor, env: tl.tensor, count: tl.tensor) -> tl.tensor:
    return placed + env.to(tl.int64) * ((count >> 5) * GROUP_WORDS)


@triton.jit
def group_boxes(boxes: tl.tensor, count: tl.tensor) -> tl.tensor:
    return placed_record(boxes, count, count)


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
def variants_of(variants: tl.tensor, rows: tl.tensor, env: tl.tensor) -> tl.tensor:
    return variants + env.to(tl.int64) * rows * layout.GEOM_WORDS


@triton.jit
def world_of(
    geoms: tl.tensor, placed: tl.tensor, variants: tl.tensor, rows: tl.tensor, env: tl.tensor, count: tl.tensor
) -> World:
    own = geoms
    if variants is not None:
        own = variants_of(variants, rows, env)
    return geoms, placed_boxes(placed, env, count), count, own


@triton.jit
def put_groups(boxes: tl.tensor, centre: Vector, half: Vector, mask: tl.tensor, first: tl.tensor) -> None:
    """The first lane of each group writes its box. Hidden geoms are inside out, and widen nothing."""
    shape: tl.constexpr = (mask.shape[0] // GROUP, GROUP)
    for axis in tl.static_range(3):
        low = tl.min(tl.reshape(tl.where(mask, centre[axis] - half[axis], layout.HUGE), shape), 1, keep_dims=True)
        high = tl.max(tl.reshape(tl.where(mask, centre[axis] + half[axis], -layout.HUGE), shape), 1, keep_dims=True)
        reach = 0.5 * (high - low) + layout.PADDING * tl.maximum(tl.abs(low), tl.abs(high))
        at = tl.reshape(boxes + axis, shape)
        tl.store(at, bits_of(0.5 * (low + high)), tl.reshape(first, shape))
        tl.store(at + 3, bits_of(reach), tl.reshape(first, shape))


@kernel("placed")
def place(
    placed: tl.tensor,
    geoms: tl.tensor,
    moving: tl.tensor,
    variants: tl.tensor,
    variant_rows: tl.tensor,
    body_pos: Strided,
    body_quat: Strided,
    kept: tl.tensor,
    envs: tl.tensor,
    geom_count: tl.tensor,
    count: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`kept` is what `culling` lists, or null for all. `count` is the room of an environment."""
    item = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    env, index = tl.minimum(item // count, envs - 1), (item % count).to(tl.int32)
    found, listed = tl.zeros_like(index) + geom_count, tl.minimum(index, geom_count - 1)
    if is_given(kept):
        found = tl.load(kept + env * (geom_count + 1))
        listed = tl.load(kept + env * (geom_count + 1) + 1 + index, index < found, 0)
    # The first box says how many there are, even if there are none.
    exists = (item // count < envs) & (index < tl.maximum(found, 1))
    if not any_lane(exists):
        return
    entry = moving + listed * layout.MOVING_WORDS
    row, body = tl.load(entry + layout.MOVING_SOURCE), tl.load(entry + layout.MOVING_BODY)
    source = variants_of(variants, variant_rows, env) + ~row * layout.GEOM_WORDS
    source = tl.where(row < 0, source, geoms + row * layout.GEOM_WORDS)
    record = load_words(source, layout.GEOM_WORDS)
    seen, fixed = bits_of(record[layout.GEOM_HIDDEN]) == 0, body < 0
    zero = tl.zeros((BLOCK,), tl.float32)
    turn, shift = ((zero + 1.0, zero, zero), (zero, zero + 1.0, zero), (zero, zero, zero + 1.0)), (zero, zero, zero)
    if is_given(body_pos[0]):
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
    centre = choose(seen, centre, (0.0, 0.0, 0.0))
    box = centre + half + (found.to(tl.float32, bitcast=True), record[layout.GEOM_OVAL])
    put_words(boxes + index * BOX_WORDS, box, BOX_WORDS, exists)
    if count > FEWEST_GROUPED:
        groups = group_boxes(boxes, count) + index // GROUP * BOX_WORDS
        put_groups(groups, centre, half, exists, exists & (index % GROUP == 0))


@triton.jit
def unit_quaternion(quaternion: Quaternion) -> Quaternion:
    w, v = quaternion
    by = 1.0 / tl.sqrt(w * w + dot(v, v))
    return w * by, scale(v, by)


@kernel()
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
