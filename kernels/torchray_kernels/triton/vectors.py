"""Vectors, rotations and bits."""

from typing import TypeAlias

import triton
import triton.language as tl

from torchray_kernels.triton.constants import layout

Vector: TypeAlias = tl.tuple
Matrix: TypeAlias = tl.tuple
Quaternion: TypeAlias = tl.tuple  # w, and a vector
Strided: TypeAlias = tl.tuple
Words: TypeAlias = tl.tuple
Slopes: TypeAlias = tl.tuple


@triton.jit
def real(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def reals(pointer: tl.tensor, stride: tl.constexpr) -> Vector:
    return real(pointer), real(pointer + stride), real(pointer + 2 * stride)


@triton.jit
def load_words(pointers: tl.tensor, count: tl.constexpr) -> Words:
    """Each lane's next words, as floats, in loads of 16 bytes. Loads whose words go unused are not compiled."""
    words: Words = ()
    for first in tl.static_range(0, count, 4):
        four = real(pointers[:, None] + (first + tl.arange(0, 4))[None, :])
        even, odd = tl.split(tl.reshape(four, (pointers.shape[0], 2, 2)))
        a, c = tl.split(even)
        b, d = tl.split(odd)
        words = words + (a, b, c, d)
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
def bits_of(a: tl.tensor) -> tl.tensor:
    return a.to(tl.int32, bitcast=True)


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


COMPILED = tl.constexpr(isinstance(negative, triton.JITFunction))


@triton.jit
def fused(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c, rounded once. The interpreter's `tl.fma` rounds the product too."""
    if COMPILED:
        result = tl.fma(a, b, c)
    else:
        result = (a.to(tl.float64) * b.to(tl.float64) + c.to(tl.float64)).to(tl.float32)
    return result


@triton.jit
def reciprocal(a: tl.tensor) -> tl.tensor:
    """What `1.0 / a` compiles to, less six instructions for sizes outside 1e-38 to 1e38."""
    if COMPILED:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [a], tl.float32, True, 1)
    else:
        result = 1.0 / a
    return result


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
def columns(a: Vector) -> Vector:
    return a[0][:, None], a[1][:, None], a[2][:, None]


@triton.jit
def address(source: Strided, env: tl.tensor, item: tl.tensor) -> tl.tensor:
    """In 64 bits, because a small view may have the strides of a huge tensor."""
    return source[0] + (tl.cast(env, tl.int64) * source[1] + tl.cast(item, tl.int64) * source[2])


@triton.jit
def load_vector(source: Strided, env: tl.tensor, item: tl.tensor, first_axis: tl.constexpr) -> Vector:
    stride = tl.cast(source[3], tl.int64)
    at = address(source, env, item) + first_axis * stride
    return tl.load(at), tl.load(at + stride), tl.load(at + 2 * stride)


@triton.jit
def load_quaternion(source: Strided, env: tl.tensor, item: tl.tensor, first_axis: tl.constexpr) -> Quaternion:
    w = tl.load(address(source, env, item) + first_axis * tl.cast(source[3], tl.int64))
    return w, load_vector(source, env, item, first_axis + 1)


@triton.jit
def load_pose(pos: Strided, quat: Strided, env: tl.tensor, item: tl.tensor) -> tuple[Matrix, Vector, tl.tensor]:
    return pose_of(load_vector(pos, env, item, 0), load_quaternion(quat, env, item, 0))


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
    """Of a byte or a single bit. Read from a float's exponent: the interpreter has no count of leading zeros."""
    return ((bits_of(bits.to(tl.float32)) >> 23) - 127) & 31


@triton.jit
def lowest_bit(bits: tl.tensor) -> tl.tensor:
    return highest_bit(bits & -bits)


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
def slopes_of(origin: Vector, direction: Vector) -> Slopes:
    """Along each axis a ray reaches coordinate c at distance c * step + offset."""
    step = inverse(direction[0]), inverse(direction[1]), inverse(direction[2])
    return step, times(scale(origin, -1.0), step)


@triton.jit
def enters_box(slopes: Slopes, near: tl.tensor, far: tl.tensor, centre: Vector, half: Vector) -> tl.tensor:
    step, offset = slopes
    enter, leave = near, far
    for axis in tl.static_range(3):
        middle = tl.fma(centre[axis], step[axis], offset[axis])
        enter = tl.maximum(enter, tl.fma(negative(half[axis]), tl.abs(step[axis]), middle))
        leave = tl.minimum(leave, tl.fma(half[axis], tl.abs(step[axis]), middle))
    return enter <= leave * (1.0 + layout.PADDING)
