"""Vectors, rotations and bits."""

from typing import TypeAlias

import triton
import triton.language as tl

from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.machine import Words, bits_of, real_at, reciprocal, with_sign

Vector: TypeAlias = tl.tuple
Matrix: TypeAlias = tl.tuple
Quaternion: TypeAlias = tl.tuple  # w, and a vector
Slopes: TypeAlias = tl.tuple


@triton.jit
def real(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def reals(pointer: tl.tensor, stride: tl.constexpr) -> Vector:
    return real(pointer), real(pointer + stride), real(pointer + 2 * stride)


@triton.jit
def words_in(pointer: tl.tensor, count: tl.constexpr) -> Words:
    """As floats. Unlike `load_words`, it sees what the kernel has written."""
    words: Words = ()
    for at in tl.static_range(count):
        words = words + (real(pointer + at),)
    return words


@triton.jit
def put_words(pointers: tl.tensor, words: Words, count: tl.constexpr, mask: tl.tensor) -> None:
    for first in tl.static_range(0, count, 4):
        four = tl.join(tl.join(words[first], words[first + 2]), tl.join(words[first + 1], words[first + 3]))
        at = pointers[:, None] + (first + tl.arange(0, 4))[None, :]
        tl.store(at, bits_of(tl.reshape(four, (pointers.shape[0], 4))), mask[:, None])


@triton.jit
def vector_at(words: Words, first: tl.constexpr, stride: tl.constexpr) -> Vector:
    return words[first], words[first + stride], words[first + 2 * stride]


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
def normalised(a: Vector) -> Vector:
    """To a few roundings. NaN if it is zero."""
    return scale(a, reciprocal(tl.sqrt(dot(a, a))))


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
def negative(a: tl.tensor) -> tl.tensor:
    """Unlike `-a`, which Triton subtracts from zero, it takes neither an instruction nor a register."""
    return a * -1.0


@triton.jit
def inverse(a: tl.tensor) -> tl.tensor:
    """Finite even at zero, so that a ray in a face's plane makes no NaN."""
    return reciprocal(tl.where(tl.abs(a) < layout.TINY, layout.TINY, a))


@triton.jit
def rotate(rows: Matrix, a: Vector) -> Vector:
    return dot(rows[0], a), dot(rows[1], a), dot(rows[2], a)


@triton.jit
def rotation_of(record: Words) -> Matrix:
    at: tl.constexpr = layout.GEOM_ROTATION
    return vector_at(record, at, 1), vector_at(record, at + 3, 1), vector_at(record, at + 6, 1)


@triton.jit
def inverse_rotation_of(record: Words) -> Matrix:
    at: tl.constexpr = layout.GEOM_ROTATION
    return vector_at(record, at, 3), vector_at(record, at + 1, 3), vector_at(record, at + 2, 3)


@triton.jit
def pose_of(position: Vector, quaternion: Quaternion) -> tuple[Matrix, Vector, tl.tensor]:
    """A rotation, a position, and whether they are good numbers."""
    w = quaternion[0]
    x, y, z = quaternion[1]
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
def highest_bit(bits: tl.tensor) -> tl.tensor:
    """Unless 24 ones lead. It is read from a float's exponent: the interpreter has no count of leading zeros."""
    return (bits_of(bits.to(tl.uint32).to(tl.float32)) >> 23) - 127


@triton.jit
def lowest_bit(bits: tl.tensor) -> tl.tensor:
    return highest_bit(bits & -bits)


@triton.jit
def line_start(link: tl.tensor) -> tl.tensor:
    return (link >> layout.TAG_BITS) * layout.LINE


@triton.jit
def order_key(direction: Vector) -> tuple[tl.tensor, tl.tensor]:
    """Which word of a node orders its slots for this direction, and whether it is read backwards."""
    x, y, z = bits_of(direction[0]), bits_of(direction[1]), bits_of(direction[2])
    return layout.NODE_ORDER + with_sign(((y ^ z) >> 31) & 1, x ^ z), z < 0


@triton.jit
def slopes_of(origin: Vector, direction: Vector) -> Slopes:
    """Along each axis a ray reaches coordinate c at distance c * step + offset."""
    step = inverse(direction[0]), inverse(direction[1]), inverse(direction[2])
    return step, times(scale(origin, -1.0), step)


@triton.jit
def gap_to_box(slopes: Slopes, near: tl.tensor, far: tl.tensor, centre: Vector, half: Vector) -> tl.tensor:
    """Negative if the ray enters the box."""
    step, offset = slopes
    enter, leave = near, far + layout.TINY
    for axis in tl.static_range(3):
        middle = tl.fma(centre[axis], step[axis], offset[axis])
        enter = tl.maximum(enter, tl.fma(half[axis], negative(tl.abs(step[axis])), middle))
        leave = tl.minimum(leave, tl.fma(half[axis], tl.abs(step[axis]), middle))
    return tl.fma(leave, -1.0 - layout.PADDING, enter)


@triton.jit
def box_in(slot: tl.tensor) -> tuple[Vector, Vector]:
    words: tl.tuple = ()
    for at in tl.static_range(0, layout.NODE_LINKS, layout.WIDTH):
        words = words + (real_at(slot, at),)
    return vector_at(words, layout.NODE_CENTRE // layout.WIDTH, 1), vector_at(
        words, layout.NODE_HALF // layout.WIDTH, 1
    )


@triton.jit
def enters_slot(slot: tl.tensor, slopes: Slopes, near: tl.tensor, far: tl.tensor) -> tl.tensor:
    centre, half = box_in(slot)
    return gap_to_box(slopes, near, far, centre, half) < 0
