"""Each lane's ray through the tree of one mesh or height field.

A lane has no stack. It keeps the slots still pending at each ancestor, a byte a level, and climbs by parent links.
"""

import triton
import triton.language as tl

from torchray_kernels.layout import PATCH_AS_BLOCK, PATCH_Z
from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.vectors import (
    Vector,
    any_lane,
    choose,
    enters_box,
    line_start,
    lowest_bit,
    minus,
    order_key,
    reals,
    slopes_of,
    slot_at,
)

# For each corner of a patch's eight triangles, which of the nine heights it has: a hexadecimal digit per slot.
HEIGHT_A, HEIGHT_B, HEIGHT_C = (
    tl.constexpr(sum(word - PATCH_Z << 4 * slot for slot, word in enumerate(row))) for row in PATCH_AS_BLOCK[2::3]
)


@triton.jit
def corner_of(leaf: tl.tensor, is_patch: tl.tensor, slot: tl.tensor, corner: tl.constexpr) -> Vector:
    digits: tl.constexpr = HEIGHT_A if corner == 0 else HEIGHT_B if corner == 1 else HEIGHT_C
    height = (tl.full((), digits, tl.uint32) >> (4 * slot).to(tl.uint32)).to(tl.int32) & 15
    row = 3 * layout.WIDTH * corner + slot
    x = tl.load(leaf + tl.where(is_patch, layout.PATCH_X + height % 3, row))
    y = tl.load(leaf + tl.where(is_patch, layout.PATCH_Y + height // 3, row + layout.WIDTH))
    z = tl.load(leaf + tl.where(is_patch, layout.PATCH_Z + height, row + 2 * layout.WIDTH))
    return x.to(tl.float32, bitcast=True), y.to(tl.float32, bitcast=True), z.to(tl.float32, bitcast=True)


@triton.jit
def cycle(a: Vector, longest: Vector) -> Vector:
    """The axes turned so that the ray's longest comes last. `longest` says whether that is x, and whether y."""
    return choose(longest[0], (a[1], a[2], a[0]), choose(longest[1], (a[2], a[0], a[1]), a))


@triton.jit
def seen_along_ray(point: Vector, origin: Vector, longest: Vector, shear: Vector) -> Vector:
    x, y, z = cycle(minus(point, origin), longest)
    return tl.fma(z, shear[0], x), tl.fma(z, shear[1], y), z


@triton.jit
def edge_side(a: Vector, b: Vector) -> tl.tensor:
    """Kahan's difference of products. Two triangles never both reject a ray at their shared edge."""
    rounded = a[1] * b[0]
    return tl.fma(a[0], b[1], -rounded) + tl.fma(-a[1], b[0], rounded)


@triton.jit
def nearest_triangle(
    lines: tl.tensor,
    link: tl.tensor,
    origin: Vector,
    longest: Vector,
    shear: Vector,
    near: tl.tensor,
    width: tl.tensor,
    cull: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The distance and slot of a leaf's nearest hit, by the watertight test of Woop, Benthin and Wald (2013)."""
    leaf = lines + line_start(link)
    is_patch = (link & layout.TAG_MASK) == layout.PATCH
    nearest = tl.full(link.shape, layout.HUGE, tl.float32)
    nearest_slot = tl.zeros_like(link)
    slot = tl.full((), 0, tl.int32)
    while slot < width:
        a = seen_along_ray(corner_of(leaf, is_patch, slot, 0), origin, longest, shear)
        b = seen_along_ray(corner_of(leaf, is_patch, slot, 1), origin, longest, shear)
        c = seen_along_ray(corner_of(leaf, is_patch, slot, 2), origin, longest, shear)
        u, v, w = edge_side(b, c), edge_side(c, a), edge_side(a, b)
        area = u + v + w
        t = (a[2] + tl.fma(v, b[2] - a[2], w * (c[2] - a[2])) / area) * shear[2]
        inside = (tl.minimum(tl.minimum(u, v), w) >= 0) | (tl.maximum(tl.maximum(u, v), w) <= 0)
        nearer = inside & (t >= near) & (t < nearest)
        if cull:
            nearer &= area * shear[2] < 0
        nearest, nearest_slot = tl.where(nearer, t, nearest), tl.where(nearer, slot, nearest_slot)
        slot += 1
    return nearest, nearest_slot


@triton.jit
def columns(a: Vector) -> Vector:
    return a[0][:, None], a[1][:, None], a[2][:, None]


@triton.jit
def entered_slots(
    node: tl.tensor, step: Vector, offset: Vector, near: tl.tensor, far: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """A bit per slot. Four slots at a time make each row one 16-byte load per lane."""
    entered = tl.zeros(near.shape, tl.int32)
    quartet = tl.full((), 0, tl.int32)
    while 4 * quartet < width:
        slots = 4 * quartet + tl.arange(0, 4)[None, :]
        centre = reals(node[:, None] + layout.NODE_CENTRE + slots, layout.WIDTH)
        half = reals(node[:, None] + layout.NODE_HALF + slots, layout.WIDTH)
        inside = enters_box(columns(step), columns(offset), near[:, None], far[:, None], centre, half)
        entered |= tl.sum(inside.to(tl.int32) << slots, 1)
        quartet += 1
    return entered


@triton.jit
def walk_surface(
    lines: tl.tensor,
    root: tl.tensor,
    mask: tl.tensor,
    origin: Vector,
    direction: Vector,
    near: tl.tensor,
    far: tl.tensor,
    cull: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The nearest hit up to `far`: its distance, and its leaf's link with the slot in three more bits, or 0."""
    step, offset = slopes_of(origin, direction)
    x_longest = tl.abs(direction[0]) > tl.maximum(tl.abs(direction[1]), tl.abs(direction[2]))
    longest = x_longest, tl.abs(direction[1]) > tl.abs(direction[2])
    turned, pace = cycle(direction, longest), cycle(step, longest)[2]
    shear = -turned[0] * pace, -turned[1] * pace, pace
    order_word, flip = order_key(direction)
    # No link is negative, but the compiler cannot know. Unrolled, the loops over slots take twice the registers.
    width = layout.WIDTH + (root >> 31)

    link = tl.where(mask, root, layout.EMPTY)
    node = tl.zeros_like(link) + line_start(root)
    pending = tl.zeros_like(link)
    triangle = tl.zeros_like(link)
    trail = tl.zeros(link.shape, tl.uint64)
    older_trail = tl.zeros(link.shape, tl.uint64)
    while any_lane(link != layout.EMPTY):
        tag = link & layout.TAG_MASK
        # The warp can do one kind of step at a time, and takes the kind that most lanes wait for.
        if tl.sum((tag == layout.NODE).to(tl.int32) - (tag >> 1), 0) >= 0:
            served = tag == layout.NODE
            node = tl.where(served, line_start(link), node)
            entered = entered_slots(lines + tl.multiple_of(node, layout.LINE), step, offset, near, far, width)
            order = tl.load(lines + node + order_word)
            ranked = tl.zeros_like(link)
            for rank in tl.static_range(layout.WIDTH):
                ranked |= ((entered >> slot_at(order, flip, rank)) & 1) << rank
            older_trail = tl.where(served, (older_trail << 8) | (trail >> 56), older_trail)
            trail = tl.where(served, (trail << 8) | pending.to(tl.uint64), trail)
            pending = tl.where(served, ranked, pending)
        else:
            served = tag > layout.NODE
            # The other lanes read the pool's first line as a patch, and drop the result.
            t, slot = nearest_triangle(
                lines, tl.where(served, link, layout.PATCH), origin, longest, shear, near, width, cull
            )
            nearer = served & (t <= far)
            far, triangle = tl.where(nearer, t, far), tl.where(nearer, (link << 3) | slot, triangle)
        climbing = served & (pending == 0) & ((trail | older_trail) != 0)
        while any_lane(climbing):
            node = tl.where(climbing, tl.load(lines + node + layout.NODE_PARENT) * layout.LINE, node)
            pending = tl.where(climbing, trail.to(tl.int32) & 255, pending)
            trail = tl.where(climbing, (trail >> 8) | (older_trail << 56), trail)
            older_trail = tl.where(climbing, older_trail >> 8, older_trail)
            climbing &= pending == 0
        next_slot = slot_at(tl.load(lines + node + order_word), flip, lowest_bit(pending) & 7)
        next_link = tl.where(pending != 0, tl.load(lines + node + layout.NODE_LINKS + next_slot), layout.EMPTY)
        link, pending = tl.where(served, next_link, link), tl.where(served, pending & (pending - 1), pending)
    return far, triangle
