"""Vectors, rotations and bits."""

from typing import TypeAlias

import triton
import triton.language as tl

from torchray_kernels.triton.constants import layout

Vector: TypeAlias = tl.tuple
Matrix: TypeAlias = tl.tuple
Strided: TypeAlias = tl.tuple


@triton.jit
def real(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def reals(pointer: tl.tensor, stride: tl.constexpr) -> Vector:
    return real(pointer), real(pointer + stride), real(pointer + 2 * stride)


@triton.jit
def put_reals(pointer: tl.tensor, stride: tl.constexpr, a: Vector) -> None:
    for axis in tl.static_range(3):
        tl.store(pointer + axis * stride, a[axis].to(tl.int32, bitcast=True))


@triton.jit
def dot(a: Vector, b: Vector) -> tl.tensor:
    return tl.fma(a[0], b[0], tl.fma(a[1], b[1], a[2] * b[2]))


@triton.jit
def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@triton.jit
def plus(a: Vector, b: Vector) -> Vector:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@triton.jit
def minus(a: Vector, b: Vector) -> Vector:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@triton.jit
def times(a: Vector, b: Vector) -> Vector:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@triton.jit
def scale(a: Vector, by: tl.tensor) -> Vector:
    return a[0] * by, a[1] * by, a[2] * by


@triton.jit
def choose(condition: tl.tensor, a: Vector, b: Vector) -> Vector:
    return tl.where(condition, a[0], b[0]), tl.where(condition, a[1], b[1]), tl.where(condition, a[2], b[2])


@triton.jit
def absolute(a: Vector) -> Vector:
    return tl.abs(a[0]), tl.abs(a[1]), tl.abs(a[2])


@triton.jit
def largest(a: Vector) -> tl.tensor:
    return tl.maximum(tl.maximum(tl.abs(a[0]), tl.abs(a[1])), tl.abs(a[2]))


@triton.jit
def size_of(a: Vector) -> tl.tensor:
    """NaN if any part is, which `largest` does not promise."""
    return tl.abs(a[0]) + tl.abs(a[1]) + tl.abs(a[2])


@triton.jit
def inverse(a: tl.tensor) -> tl.tensor:
    """Finite even at zero, so that a ray in a face's plane makes no NaN."""
    return 1.0 / tl.where(tl.abs(a) < layout.TINY, layout.TINY, a)


@triton.jit
def rotate(rows: Matrix, a: Vector) -> Vector:
    return dot(rows[0], a), dot(rows[1], a), dot(rows[2], a)


@triton.jit
def rotation_of(record: tl.tensor) -> Matrix:
    at = record + layout.GEOM_ROTATION
    return reals(at, 1), reals(at + 3, 1), reals(at + 6, 1)


@triton.jit
def inverse_rotation_of(record: tl.tensor) -> Matrix:
    at = record + layout.GEOM_ROTATION
    return reals(at, 3), reals(at + 1, 3), reals(at + 2, 3)


@triton.jit
def load_vector(source: Strided, env: tl.tensor, item: tl.tensor, first_axis: tl.constexpr) -> Vector:
    at = source[0] + (env * source[1] + item * source[2] + first_axis * source[3])
    return tl.load(at), tl.load(at + source[3]), tl.load(at + 2 * source[3])


@triton.jit
def load_pose(pos: Strided, quat: Strided, env: tl.tensor, item: tl.tensor) -> tuple[Matrix, Vector, tl.tensor]:
    """A rotation, a position, and whether they are good numbers."""
    position = load_vector(pos, env, item, 0)
    w = tl.load(quat[0] + (env * quat[1] + item * quat[2]))
    x, y, z = load_vector(quat, env, item, 1)
    square = w * w + x * x + y * y + z * z
    sx, sy, sz = scale((x, y, z), 2.0 / square)
    rows = (
        (1.0 - sy * y - sz * z, sx * y - sz * w, sx * z + sy * w),
        (sx * y + sz * w, 1.0 - sx * x - sz * z, sy * z - sx * w),
        (sx * z - sy * w, sy * z + sx * w, 1.0 - sx * x - sy * y),
    )
    return rows, position, (size_of(position) <= layout.MAX_LENGTH) & (square > layout.TINY) & (square < layout.HUGE)


@triton.jit
def any_lane(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32), 0) != 0


@triton.jit
def lowest_bit(bits: tl.tensor) -> tl.tensor:
    """Its index, read from a float's exponent: the interpreter has no count of trailing zeros."""
    return ((bits & -bits).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def line_start(link: tl.tensor) -> tl.tensor:
    return (link >> layout.TAG_BITS) * layout.LINE


@triton.jit
def order_key(direction: Vector) -> tuple[tl.tensor, tl.tensor]:
    """Which word of a node orders its slots for this direction, and what `slot_at` needs to read it."""
    descends = direction[2] < 0
    word = ((direction[0] < 0) ^ descends).to(tl.int32) + 2 * ((direction[1] < 0) ^ descends).to(tl.int32)
    return layout.NODE_ORDER + word, tl.where(descends, 28, 0)


@triton.jit
def slot_at(order: tl.tensor, flip: tl.tensor, rank: tl.tensor) -> tl.tensor:
    return (order >> ((4 * rank) ^ flip)) & 7


@triton.jit
def slopes_of(origin: Vector, direction: Vector) -> tuple[Vector, Vector]:
    """Along each axis a ray reaches coordinate c at distance c * step + offset."""
    step = inverse(direction[0]), inverse(direction[1]), inverse(direction[2])
    return step, times(scale(origin, -1.0), step)


@triton.jit
def enters_box(
    step: Vector, offset: Vector, near: tl.tensor, far: tl.tensor, centre: Vector, half: Vector
) -> tl.tensor:
    enter, leave = near, far
    for axis in tl.static_range(3):
        middle = tl.fma(centre[axis], step[axis], offset[axis])
        enter = tl.maximum(enter, tl.fma(half[axis], -tl.abs(step[axis]), middle))
        leave = tl.minimum(leave, tl.fma(half[axis], tl.abs(step[axis]), middle))
    return enter <= leave * (1.0 + layout.PADDING)
