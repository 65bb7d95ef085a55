"""Rays against the eight triangles of a leaf, by the watertight test of Woop, Benthin and Wald (2013).

A cheaper form of its edge tests first finds the triangles that each ray may hit, which is mostly one or none.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from torchray_kernels.layout import PATCH_AS_BLOCK, PATCH_Z
from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.machine import (
    bits_of,
    four_at,
    fused,
    in_place,
    load_words,
    real_at,
    reciprocal,
    two_at,
    with_sign,
)
from torchray_kernels.triton.vectors import (
    Vector,
    any_lane,
    choose,
    highest_bit,
    line_start,
    minus,
    negative,
    vector_at,
)

# A ray with its axes turned so that its longest comes last: whether that is x and whether y, its origin, its shear.
# Then whether it passes through back faces.
Sight: TypeAlias = tl.tuple
Nearest: TypeAlias = tl.tuple  # a distance, and a leaf's link with the slot in three more bits

# For each corner of a patch's eight triangles, which of the nine heights it has: a hexadecimal digit per slot.
HEIGHT_A, HEIGHT_B, HEIGHT_C = (
    tl.constexpr(sum(word - PATCH_Z << 4 * slot for slot, word in enumerate(row))) for row in PATCH_AS_BLOCK[2::3]
)


@triton.jit
def patch_triangle(leaf: tl.tensor, slot: tl.tensor) -> tuple[Vector, Vector, Vector]:
    column, row, second = (slot >> 1) & 1, slot >> 2, (slot & 1) != 0
    x, y, z = leaf + layout.PATCH_X + column, leaf + layout.PATCH_Y + row, leaf + layout.PATCH_Z + (3 * row + column)
    low, high = (real_at(x, 0), real_at(y, 0), real_at(z, 0)), (real_at(x, 1), real_at(y, 1), real_at(z, 4))
    side = real_at(z + 2 * (slot & 1), 1)
    return low, choose(second, high, (high[0], low[1], side)), choose(second, (low[0], high[1], side), high)


@triton.jit
def block_corner(rows: Vector, slot: tl.tensor, corner: tl.constexpr) -> Vector:
    at: tl.constexpr = 3 * layout.WIDTH * corner
    return real_at(rows[0] + slot, at), real_at(rows[1] + slot, at), real_at(rows[2] + slot, at)


@triton.jit
def cycle(a: Vector, longest: Vector) -> Vector:
    return choose(longest[0], (a[1], a[2], a[0]), choose(longest[1], (a[2], a[0], a[1]), a))


@triton.jit
def sight_of(origin: Vector, direction: Vector, step: Vector, culls: tl.tensor) -> Sight:
    x_longest = tl.abs(direction[0]) > tl.maximum(tl.abs(direction[1]), tl.abs(direction[2]))
    longest = x_longest, tl.abs(direction[1]) > tl.abs(direction[2])
    turned, pace = cycle(direction, longest), cycle(step, longest)[2]
    return longest, cycle(origin, longest), (negative(turned[0]) * pace, negative(turned[1]) * pace, pace), culls


@triton.jit
def sheared(offset: Vector, sight: Sight) -> Vector:
    x, y, z = offset
    return tl.fma(z, sight[2][0], x), tl.fma(z, sight[2][1], y), z


@triton.jit
def seen(turned: Vector, sight: Sight) -> Vector:
    return sheared(minus(turned, sight[1]), sight)


@triton.jit
def edge_side(a: Vector, b: Vector) -> tl.tensor:
    """Kahan's difference of products. Two triangles never both reject a ray at their shared edge."""
    rounded = negative(a[1] * b[0])
    return fused(a[0], b[1], rounded) - fused(a[1], b[0], rounded)


@triton.jit
def surely_misses(a: Vector, b: Vector, c: Vector) -> tl.tensor:
    """In its sign. Rounding keeps the order of two products, so their difference has the right sign or is zero."""
    u, v, w = b[0] * c[1] - b[1] * c[0], c[0] * a[1] - c[1] * a[0], a[0] * b[1] - a[1] * b[0]
    # Adding zero makes a zero positive.
    return bits_of(tl.fma(u, v, 0.0)) | bits_of(tl.fma(u, w, 0.0))


@triton.jit
def meet_triangle(
    corners: tl.tuple,
    triangle: tl.tensor,
    mask: tl.tensor,
    sight: Sight,
    near: tl.tensor,
    nearest: Nearest,
    named: tl.constexpr,
) -> Nearest:
    """Ties go to the lower triangle, so that no order of visits shows. Unless it is `named`, any hit is triangle 0."""
    a, b, c = seen(corners[0], sight), seen(corners[1], sight), seen(corners[2], sight)
    u, v, w = edge_side(b, c), edge_side(c, a), edge_side(a, b)
    area, pace = u + v + w, sight[2][2]
    t = (a[2] + tl.fma(v, b[2] - a[2], w * (c[2] - a[2])) * reciprocal(area)) * pace
    met = (tl.minimum(tl.minimum(u, v), w) >= 0) | (tl.maximum(tl.maximum(u, v), w) <= 0)
    met &= mask & (t >= near) & (t <= nearest[0]) & ((area * pace < 0) | ~sight[3])
    if named:
        met &= (t < nearest[0]) | (triangle < nearest[1])
    else:
        triangle = 0
    return tl.where(met, t, nearest[0]), tl.where(met, triangle, nearest[1])


@triton.jit
def missed_in_block(leaf: tl.tensor, rows: Vector, sight: Sight) -> tl.tensor:
    missed, faces = tl.full(leaf.shape, -1, tl.int32), four_at(leaf, layout.BLOCK_FACES + 4)
    # Four at a time would take more registers.
    for pair in tl.static_range(layout.WIDTH - 2, -1, -2):
        corners: tl.tuple = ()
        for at in tl.static_range(pair, 9 * layout.WIDTH, 3 * layout.WIDTH):
            words = two_at(rows[0], at) + two_at(rows[1], at) + two_at(rows[2], at)
            corners = corners + (seen(vector_at(words, 0, 2), sight), seen(vector_at(words, 1, 2), sight))
        for slot in tl.static_range(1, -1, -1):
            misses = surely_misses(corners[slot], corners[2 + slot], corners[4 + slot])
            # A spare slot would only cost time. They come last, and few blocks have more than four.
            if pair >= 4:
                misses = tl.where(bits_of(faces[pair - 4 + slot]) == layout.SPARE, -1, misses)
            missed = with_sign(missed, misses)
    return missed


@triton.jit
def missed_in_patch(leaf: tl.tensor, sight: Sight) -> tl.tensor:
    """Each corner is sheared once, for all the triangles that share it."""
    words, longest = load_words(leaf, layout.LINE), sight[0]
    x, y, z = in_place(sight[1][0]), in_place(sight[1][1]), in_place(sight[1][2])
    origin = choose(longest[0], (z, x, y), choose(longest[1], (y, z, x), (x, y, z)))
    corners: tl.tuple = ()
    for i in tl.static_range(9):
        corner = words[layout.PATCH_X + i % 3], words[layout.PATCH_Y + i // 3], words[layout.PATCH_Z + i]
        corners = corners + (sheared(cycle(minus(corner, origin), longest), sight),)
    missed = tl.zeros(leaf.shape, tl.int32)
    for slot in tl.static_range(7, -1, -1):
        a, b = corners[(HEIGHT_A >> 4 * slot) & 15], corners[(HEIGHT_B >> 4 * slot) & 15]
        missed = with_sign(missed, surely_misses(a, b, corners[(HEIGHT_C >> 4 * slot) & 15]))
    return missed


@triton.jit
def meet_blocks(
    lines: tl.tensor, link: tl.tensor, sight: Sight, near: tl.tensor, nearest: Nearest, named: tl.constexpr
) -> Nearest:
    """Lanes whose link is EMPTY read the first lines, for nothing."""
    leaf = lines + line_start(link)
    # Reading the rows in the ray's own order turns the axes for free.
    x, y, z = cycle((0, layout.WIDTH, 2 * layout.WIDTH), sight[0])
    rows = leaf + in_place(x), leaf + in_place(y), leaf + in_place(z)
    left = tl.where(link != layout.EMPTY, ~missed_in_block(leaf, rows, sight), 0)
    while any_lane(left != 0):
        slot = highest_bit(left | 1)
        corners = block_corner(rows, slot, 0), block_corner(rows, slot, 1), block_corner(rows, slot, 2)
        nearest = meet_triangle(corners, (link << 3) | slot, left != 0, sight, near, nearest, named)
        left &= ~(1 << slot)
    return nearest


@triton.jit
def meet_patches(
    lines: tl.tensor, link: tl.tensor, sight: Sight, near: tl.tensor, nearest: Nearest, named: tl.constexpr
) -> Nearest:
    leaf = lines + line_start(link)
    left = tl.where(link != layout.EMPTY, missed_in_patch(leaf, sight) ^ 255, 0)
    while any_lane(left != 0):
        slot = highest_bit(left | 1)
        a, b, c = patch_triangle(leaf, slot)
        corners = cycle(a, sight[0]), cycle(b, sight[0]), cycle(c, sight[0])
        nearest = meet_triangle(corners, (link << 3) | slot, left != 0, sight, near, nearest, named)
        left &= ~(1 << slot)
    return nearest


@triton.jit
def meet_leaves(
    lines: tl.tensor, link: tl.tensor, sight: Sight, near: tl.tensor, nearest: Nearest, named: tl.constexpr
) -> Nearest:
    """Serves the lanes whose link is a leaf."""
    tag = link & layout.TAG_MASK
    if any_lane(tag == layout.TRIANGLES):
        nearest = meet_blocks(lines, tl.where(tag == layout.TRIANGLES, link, layout.EMPTY), sight, near, nearest, named)
    if tl.max(tag, 0) == layout.PATCH:
        nearest = meet_patches(lines, tl.where(tag == layout.PATCH, link, layout.EMPTY), sight, near, nearest, named)
    return nearest
