"""Rays against the eight triangles of a leaf, by the watertight test of Woop, Benthin and Wald (2013)."""

from typing import TypeAlias

import triton
import triton.language as tl

from torchray_kernels.layout import PATCH_AS_BLOCK, PATCH_Z
from torchray_kernels.triton import counting
from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.counting import tally
from torchray_kernels.triton.vectors import (
    Vector,
    any_lane,
    choose,
    columns,
    fused,
    line_start,
    load_words,
    minus,
    negative,
    real,
    reals,
    reciprocal,
    vector_at,
)

# A ray with its axes turned so that its longest comes last: whether that is x and whether y, its origin, its shear.
Sight: TypeAlias = tl.tuple
Nearest: TypeAlias = tl.tuple  # a distance, and a leaf's link with the slot in three more bits

# For each corner of a patch's eight triangles, which of the nine heights it has: a hexadecimal digit per slot.
HEIGHT_A, HEIGHT_B, HEIGHT_C = (
    tl.constexpr(sum(word - PATCH_Z << 4 * slot for slot, word in enumerate(row))) for row in PATCH_AS_BLOCK[2::3]
)


@triton.jit
def corner_of(leaf: tl.tensor, is_patch: tl.tensor, slot: tl.tensor, corner: tl.constexpr) -> Vector:
    digits: tl.constexpr = HEIGHT_A if corner == 0 else HEIGHT_B if corner == 1 else HEIGHT_C
    height = (tl.full((), digits, tl.uint32) >> (4 * slot).to(tl.uint32)).to(tl.int32) & 15
    row = 3 * layout.WIDTH * corner + slot
    return (
        real(leaf + tl.where(is_patch, layout.PATCH_X + height % 3, row)),
        real(leaf + tl.where(is_patch, layout.PATCH_Y + height // 3, row + layout.WIDTH)),
        real(leaf + tl.where(is_patch, layout.PATCH_Z + height, row + 2 * layout.WIDTH)),
    )


@triton.jit
def cycle(a: Vector, longest: Vector) -> Vector:
    return choose(longest[0], (a[1], a[2], a[0]), choose(longest[1], (a[2], a[0], a[1]), a))


@triton.jit
def sight_of(origin: Vector, direction: Vector, step: Vector) -> Sight:
    x_longest = tl.abs(direction[0]) > tl.maximum(tl.abs(direction[1]), tl.abs(direction[2]))
    longest = x_longest, tl.abs(direction[1]) > tl.abs(direction[2])
    turned, pace = cycle(direction, longest), cycle(step, longest)[2]
    return longest, cycle(origin, longest), (-turned[0] * pace, -turned[1] * pace, pace)


@triton.jit
def seen_along_ray(turned: Vector, origin: Vector, shear: Vector) -> Vector:
    x, y, z = minus(turned, origin)
    return tl.fma(z, shear[0], x), tl.fma(z, shear[1], y), z


@triton.jit
def edge_side(a: Vector, b: Vector) -> tl.tensor:
    """Kahan's difference of products. Two triangles never both reject a ray at their shared edge."""
    rounded = a[1] * b[0]
    return fused(a[0], b[1], negative(rounded)) + fused(negative(a[1]), b[0], rounded)


@triton.jit
def distance_to(a: Vector, b: Vector, c: Vector, pace: tl.tensor, near: tl.tensor, cull: tl.constexpr) -> tl.tensor:
    """HUGE on a miss."""
    u, v, w = edge_side(b, c), edge_side(c, a), edge_side(a, b)
    area = u + v + w
    t = (a[2] + tl.fma(v, b[2] - a[2], w * (c[2] - a[2])) * reciprocal(area)) * pace
    met = ((tl.minimum(tl.minimum(u, v), w) >= 0) | (tl.maximum(tl.maximum(u, v), w) <= 0)) & (t >= near)
    if cull:
        met &= area * pace < 0
    return tl.where(met, t, layout.HUGE)


@triton.jit
def nearer(nearest: Nearest, t: tl.tensor, triangle: tl.tensor, served: tl.tensor, named: tl.constexpr) -> Nearest:
    """Ties go to the lower triangle, so that no order of visits shows. Unless it is `named`, any hit is triangle 0."""
    if named:
        better = served & ((t < nearest[0]) | ((t == nearest[0]) & (triangle < nearest[1])))
        result = tl.where(better, t, nearest[0]), tl.where(better, triangle, nearest[1])
    else:
        better = served & (t <= nearest[0])
        result = tl.where(better, t, nearest[0]), tl.where(better, 0, nearest[1])
    return result


@triton.jit
def meet_blocks(
    lines: tl.tensor,
    start: tl.tensor,
    sight: Sight,
    near: tl.tensor,
    width: tl.tensor,
    span: tl.constexpr,
    cull: tl.constexpr,
) -> Nearest:
    # Reading the rows in the ray's own order turns the axes for free.
    rows = cycle((0, 1, 2), sight[0])
    starts: Vector = ()
    for axis in tl.static_range(3):
        # The product shows the compiler that a row is aligned. Triton 3.8 loses a `tl.multiple_of` here.
        starts = starts + ((lines + (start + layout.WIDTH * rows[axis]))[:, None],)
    origin, shear = columns(sight[1]), columns(sight[2])
    least, least_slot = tl.full(near.shape, layout.HUGE, tl.float32), tl.zeros(near.shape, tl.int32)
    part = tl.full((), 0, tl.int32)
    while part * span < width:
        slots = part * span + tl.arange(0, span)[None, :]
        corners: tl.tuple = ()
        for row in tl.static_range(0, 9 * layout.WIDTH, 3 * layout.WIDTH):
            turned = real(starts[0] + slots + row), real(starts[1] + slots + row), real(starts[2] + slots + row)
            corners = corners + (seen_along_ray(turned, origin, shear),)
        each = distance_to(corners[0], corners[1], corners[2], shear[2], near[:, None], cull)
        t = tl.min(each, 1)
        least_slot = tl.where(t < least, tl.min(tl.where(each == t[:, None], slots, layout.WIDTH), 1), least_slot)
        least = tl.minimum(least, t)
        part += 1
    return least, least_slot


@triton.jit
def row_of_corners(x: Vector, y: tl.tensor, z: Vector, sight: Sight) -> tl.tuple:
    corners: tl.tuple = ()
    for i in tl.static_range(3):
        corners = corners + (seen_along_ray(cycle((x[i], y, z[i]), sight[0]), sight[1], sight[2]),)
    return corners


@triton.jit
def meet_patches(leaf: tl.tensor, sight: Sight, near: tl.tensor, width: tl.tensor, cull: tl.constexpr) -> Nearest:
    """A row of two cells at a time. Each corner is sheared once, for all the triangles that share it."""
    words = load_words(leaf, layout.LINE)
    x = vector_at(words, layout.PATCH_X, 1)
    lower = row_of_corners(x, words[layout.PATCH_Y], vector_at(words, layout.PATCH_Z, 1), sight)
    least, least_slot = tl.full(near.shape, layout.HUGE, tl.float32), tl.zeros(near.shape, tl.int32)
    row = tl.full((), 0, tl.int32)
    while 4 * row < width:
        y, z = real(leaf + layout.PATCH_Y + 1 + row), reals(leaf + layout.PATCH_Z + 3 + 3 * row, 1)
        upper = row_of_corners(x, y, z, sight)
        corners = lower + upper
        for slot in tl.static_range(4):
            a, b = corners[(HEIGHT_A >> 4 * slot) & 15], corners[(HEIGHT_B >> 4 * slot) & 15]
            t = distance_to(a, b, corners[(HEIGHT_C >> 4 * slot) & 15], sight[2][2], near, cull)
            least, least_slot = tl.minimum(least, t), tl.where(t < least, 4 * row + slot, least_slot)
        lower = upper
        row += 1
    return least, least_slot


@triton.jit
def meet_leaves(
    lines: tl.tensor,
    link: tl.tensor,
    sight: Sight,
    near: tl.tensor,
    nearest: Nearest,
    width: tl.tensor,
    counts: tl.tensor,
    span: tl.constexpr,
    cull: tl.constexpr,
    named: tl.constexpr,
) -> Nearest:
    """Serves the lanes whose link is a leaf. The others all read the first lines, for nothing."""
    served = (link & layout.TAG_MASK) == layout.TRIANGLES
    if any_lane(served):
        tally(counts, counting.BLOCK, served)
        t, slot = meet_blocks(lines, line_start(tl.where(served, link, 0)), sight, near, width, span, cull)
        nearest = nearer(nearest, t, (link << 3) | slot, served, named)
    served = (link & layout.TAG_MASK) == layout.PATCH
    if any_lane(served):
        tally(counts, counting.PATCH, served)
        t, slot = meet_patches(lines + line_start(tl.where(served, link, 0)), sight, near, width, cull)
        nearest = nearer(nearest, t, (link << 3) | slot, served, named)
    return nearest
