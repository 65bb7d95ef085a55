"""Describes each ray's nearest hit."""

import triton
import triton.language as tl

from torchray_kernels.triton.arguments import Strided, load_quaternion, load_vector
from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.machine import Words, bits_of
from torchray_kernels.triton.primitives import primitive_normal
from torchray_kernels.triton.triangles import block_corner, patch_triangle
from torchray_kernels.triton.vectors import (
    Vector,
    any_lane,
    choose,
    cross,
    dot,
    inverse,
    inverse_rotation_of,
    largest,
    line_start,
    minus,
    normalised,
    plus,
    pose_of,
    rotate,
    rotation_of,
    scale,
    size_of,
    vector_at,
)


@triton.jit
def put_vector(output: tl.tensor, at: tl.tensor, a: Vector, env: tl.tensor, plane: tl.tensor) -> None:
    """`plane` is the length of each coordinate's row, or zero if they lie side by side."""
    first = output + tl.where(plane == 0, 3 * at, at + 2 * env * plane)
    for axis in tl.static_range(3):
        tl.store(first + axis * tl.maximum(plane, 1), a[axis])


@triton.jit
def point_in_frame(
    frames: Strided,
    env: tl.tensor,
    origin: Vector,
    direction: Vector,
    distance: tl.tensor,
    cosine: tl.tensor,
    by_depth: tl.tensor,
) -> Vector:
    """On a ray as it was given, of which a bad origin or direction counts as zero."""
    direction = normalised(direction)
    direction = choose(size_of(direction) < 2.0, direction, (0.0, 0.0, 0.0))
    origin = choose(size_of(origin) <= layout.MAX_LENGTH, origin, (0.0, 0.0, 0.0))
    along = tl.where(by_depth, distance * cosine * inverse(direction[0]), distance)
    turn, shift, _ = pose_of(load_vector(frames, env, 0, 0), load_quaternion(frames, env, 0, 3))
    return plus(rotate(turn, plus(origin, scale(direction, along))), shift)


@triton.jit
def local_point(record: Words, origin: Vector, direction: Vector, distance: tl.tensor) -> Vector:
    offset = plus(minus(origin, vector_at(record, layout.GEOM_POSITION, 1)), scale(direction, distance))
    return rotate(inverse_rotation_of(record), offset)


@triton.jit
def cell_along(record: Words, point: Vector, axis: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    cells = bits_of(record[layout.GEOM_CELLS + axis])
    across = ((point[axis] - record[layout.GEOM_CENTRE + axis]) / record[layout.GEOM_HALF + axis] + 1.0) * 0.5 * cells
    cell = tl.minimum(tl.maximum(across.to(tl.int32), 0), cells - 1)
    return cell, across - cell


@triton.jit
def face_of(lines: tl.tensor, record: Words, triangle: tl.tensor, point: Vector) -> tl.tensor:
    link = triangle >> 3
    in_block = (link & layout.TAG_MASK) == layout.TRIANGLES
    stored = tl.load(lines + line_start(link) + layout.BLOCK_FACES + (triangle & 7), in_block, 0)
    columns = bits_of(record[layout.GEOM_CELLS])
    column, x = cell_along(record, point, 0)
    row, y = cell_along(record, point, 1)
    face = tl.where((stored < 0) | (columns == 0), stored, 2 * (row * columns + column) + (y > x).to(tl.int32))
    return tl.where(triangle != 0, face, -1)


@triton.jit
def normal_of(lines: tl.tensor, record: Words, triangle: tl.tensor, point: Vector, direction: Vector) -> Vector:
    """Of unit length and against the ray. A shape too small to have a normal faces the ray squarely."""
    offset = minus(point, vector_at(record, layout.GEOM_CENTRE, 1))
    x, y, z = primitive_normal(bits_of(record[layout.GEOM_KIND]), offset, vector_at(record, layout.GEOM_HALF, 1))
    if any_lane(triangle != 0):
        link, slot = triangle >> 3, triangle & 7
        is_patch = (link & layout.TAG_MASK) == layout.PATCH
        a, b, c = patch_triangle(lines + line_start(link), slot)
        block = lines + line_start(tl.where(is_patch, 0, link))
        rows = block, block + layout.WIDTH, block + 2 * layout.WIDTH
        a = choose(is_patch, a, block_corner(rows, slot, 0))
        b, c = choose(is_patch, b, block_corner(rows, slot, 1)), choose(is_patch, c, block_corner(rows, slot, 2))
        flat = cross(minus(b, a), minus(c, a))
        x, y, z = choose(triangle != 0, flat, (x, y, z))
    normal = rotate(rotation_of(record), (x, y, z))
    normal = choose(largest(normal) > 1.0e-30, scale(normal, 1.0 / largest(normal)), direction)
    return scale(normal, tl.where(dot(normal, direction) > 0, -1.0, 1.0) / tl.sqrt(dot(normal, normal)))
