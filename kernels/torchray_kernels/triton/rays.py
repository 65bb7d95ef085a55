"""Reads rays, and moves them into the frame of a geom."""

from typing import TypeAlias

import triton
import triton.language as tl

from torchray_kernels.triton.arguments import Strided, address, is_given, load_pose, load_vector, number_of
from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.machine import Words, bits_of
from torchray_kernels.triton.noise import gaussians
from torchray_kernels.triton.vectors import (
    Matrix,
    Vector,
    choose,
    dot,
    inverse,
    inverse_rotation_of,
    minus,
    normalised,
    plus,
    rotate,
    scale,
    size_of,
    vector_at,
)

Ray: TypeAlias = tl.tuple  # origin, unit direction, near limit, the geom passed, and whether it culls back faces
# Distance, geom id, the geom's key, and a leaf's link with the slot in three more bits, or 0 on a primitive.
# A lane with no ray to cast has a negative distance, and so enters no box.
Best: TypeAlias = tl.tuple
# The strided keys, then the deviations of origins and of directions; or None, since it is much to compile.
Jitter: TypeAlias = tl.tuple
NOTHING = tl.constexpr(2**31 - 1)


@triton.jit
def heading_of(rows: Matrix) -> Matrix:
    upright = rows[0][0] * rows[0][0] + rows[1][0] * rows[1][0] < layout.UPRIGHT
    x, y = tl.where(upright, rows[1][1], rows[0][0]), tl.where(upright, -rows[0][1], rows[1][0])
    length, zero = tl.sqrt_rn(x * x + y * y), tl.zeros_like(x)
    cos, sin = x / length, y / length
    return (cos, -sin, zero), (sin, cos, zero), (zero, zero, zero + 1.0)


@triton.jit
def load_given(origins: Strided, directions: Strided, env: tl.tensor, index: tl.tensor) -> tuple[Vector, Vector]:
    origin, direction = load_vector(origins, env, index, 0), load_vector(directions, env, index, 0)
    # An exact rescaling keeps the square of any finite length in range.
    size = size_of(direction)
    by = tl.where(size < 1.0e-12, layout.RESCALE, tl.where(size > 1.0e12, 1.0 / layout.RESCALE, 1.0))
    return origin, scale(direction, by)


@triton.jit
def through_lens(direction: Vector, lens: Strided, env: tl.tensor) -> tuple[Vector, tl.tensor]:
    """Also its cosine."""
    zoom, left, up = load_vector(lens, env, 0, 0)
    x, y, z = direction
    bent = normalised((x, tl.fma(zoom, y, left * x), tl.fma(zoom, z, up * x)))
    return bent, dot(bent, load_vector(lens, env, 0, 3))


@triton.jit
def stretch_of(cosine: tl.tensor) -> tl.tensor:
    """From a depth to a range."""
    return tl.where(cosine < 1.0, inverse(cosine), 1.0)


@triton.jit
def jittered(
    origin: Vector, direction: Vector, jitter: Jitter, env: tl.tensor, number: tl.tensor
) -> tuple[Vector, Vector]:
    key, origin_deviation, direction_deviation = address(jitter, env, 0), jitter[5], jitter[6]
    a, b = tl.load(key), tl.load(key + number_of(jitter, 4))
    if origin_deviation != 0:
        origin = plus(origin, scale(gaussians(a, b, 6 * number), origin_deviation))
    if direction_deviation != 0:
        direction = plus(normalised(direction), scale(gaussians(a, b, 6 * number + 3), direction_deviation))
    return origin, direction


@triton.jit
def as_unit(origin: Vector, direction: Vector) -> tuple[Vector, Vector, tl.tensor]:
    """Also whether the ray is good. A bad one is zeroed."""
    length = tl.sqrt_rn(dot(direction, direction))
    good = (length > 0) & (length < layout.HUGE) & (size_of(origin) <= layout.MAX_LENGTH)
    unit = tl.div_rn(direction[0], length), tl.div_rn(direction[1], length), tl.div_rn(direction[2], length)
    return choose(good, origin, (0.0, 0.0, 0.0)), choose(good, unit, (0.0, 0.0, 0.0)), good


@triton.jit
def load_ray(
    origins: Strided,
    directions: Strided,
    frame_pos: Strided,
    frame_quat: Strided,
    lens: Strided,
    jitter: Jitter,
    heading: tl.tensor,
    env: tl.tensor,
    frame: tl.tensor,
    index: tl.tensor,
    rays: tl.tensor,
) -> tuple[Vector, Vector, tl.tensor, tl.tensor]:
    """An origin and a unit direction in the world frame, its cosine, and whether it is good."""
    origin, direction = load_given(origins, directions, env, index)
    cosine = tl.full(index.shape, 1.0, tl.float32)
    if is_given(lens[0]):
        direction, cosine = through_lens(direction, lens, env)
    if jitter is not None:
        origin, direction = jittered(origin, direction, jitter, env, frame * rays + index)
    if is_given(frame_pos[0]):
        turn, shift, good_frame = load_pose(frame_pos, frame_quat, env, frame)
        if heading != 0:
            turn = heading_of(turn)
        origin = plus(rotate(turn, origin), shift)
        direction = scale(rotate(turn, direction), tl.where(good_frame, 1.0, 0.0))
    origin, direction, good = as_unit(origin, direction)
    return origin, direction, cosine, good


@triton.jit
def in_frame_of(record: Words, ray: Ray) -> tuple[Vector, Vector]:
    back = inverse_rotation_of(record)
    return rotate(back, minus(ray[0], vector_at(record, layout.GEOM_POSITION, 1))), rotate(back, ray[1])


@triton.jit
def near_for(record: Words, ray: Ray, named: tl.constexpr) -> tl.tensor:
    """A ray that has passed a geom at its near limit meets only higher ids there."""
    near = ray[2]
    if named:
        geom = bits_of(record[layout.GEOM_ID])
        gap = tl.where(ray[3] == geom, tl.maximum(near * layout.PADDING, layout.HOP_GAP), 0.0)
        near += tl.where(geom < ray[3], near * layout.NEXT_FLOAT + layout.TINY, gap)
    return near
