"""Each lane's ray over the patches of a height field, in place of its tree.

It takes every patch that the ray comes within rounding of, column by column, and skips those that lie below it. A ray
that may have reached the field's base or sides is left to the tree.
"""

import triton
import triton.language as tl

from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.machine import Words, bits_of, load_words, real_at, reciprocal, word_at
from torchray_kernels.triton.triangles import Nearest, Sight, meet_patches
from torchray_kernels.triton.vectors import Vector, any_lane, choose, inverse, largest, negative, vector_at

# Longer ways cost less in the tree.
MOST_COLUMNS = tl.constexpr(20.0)


@triton.jit
def grid_of(lines: tl.tensor, record: Words) -> tl.tuple:
    """The first patch's line, the patches along x and y, the top of the base, and whether there is a grid."""
    root = bits_of(record[layout.GEOM_ROOT]) >> layout.TAG_BITS
    node = lines + root * layout.LINE
    to_patches, to_floor = word_at(node, layout.ROOT_PATCHES), word_at(node, layout.ROOT_FLOOR)
    across, along = (bits_of(record[layout.GEOM_CELLS]) + 1) >> 1, (bits_of(record[layout.GEOM_CELLS + 1]) + 1) >> 1
    # The op does not verify these words.
    exists = (tl.minimum(tl.minimum(across, along), to_floor) > 0) & (tl.maximum(to_patches, to_floor) <= root)
    exists &= across.to(tl.int64) * along <= to_patches
    floor = real_at(lines + tl.where(exists, root - to_floor, 0) * layout.LINE, 2 * layout.WIDTH)
    return root - to_patches, (across, along), floor, exists


@triton.jit
def in_patches(record: Words, origin: Vector, direction: Vector, axis: tl.constexpr) -> tl.tuple:
    """The ray's origin and direction along an axis, and the patches in a metre."""
    half = record[layout.GEOM_HALF + axis]
    per_metre = 0.25 * bits_of(record[layout.GEOM_CELLS + axis]).to(tl.float32) * reciprocal(half)
    return (origin[axis] - record[layout.GEOM_CENTRE + axis] + half) * per_metre, direction[axis] * per_metre, per_metre


@triton.jit
def clear_way(
    record: Words, floor: tl.tensor, margin: tl.tensor, origin: Vector, direction: Vector, near: tl.tensor
) -> tl.tensor:
    """How far the ray stays above the base and within the sides. It is negative if it does not start there."""
    above = origin[2] - floor - margin
    inside = tl.fma(near, direction[2], above) > 0
    way = tl.where(direction[2] < 0, negative(above) * inverse(direction[2]), layout.HUGE)
    for axis in tl.static_range(2):
        offset, half = origin[axis] - record[layout.GEOM_CENTRE + axis], record[layout.GEOM_HALF + axis] - margin
        step = inverse(direction[axis])
        inside &= tl.abs(tl.fma(near, direction[axis], offset)) < half
        way = tl.minimum(way, tl.fma(half, tl.abs(step), negative(offset) * step))
    return tl.where(inside, way, -1.0)


@triton.jit
def top_of(patch: tl.tensor) -> tl.tensor:
    words = load_words(patch, layout.LINE)
    top = words[layout.PATCH_Z]
    for at in tl.static_range(layout.PATCH_Z + 1, layout.PATCH_END):
        top = tl.maximum(top, words[at])
    return top


@triton.jit
def walk_grid(
    lines: tl.tensor,
    record: Words,
    origin: Vector,
    direction: Vector,
    mask: tl.tensor,
    sight: Sight,
    near: tl.tensor,
    nearest: Nearest,
    named: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, Nearest]:
    """Whether it suited all of the mask's rays, and those that it has settled."""
    first, sizes, floor, exists = grid_of(lines, record)
    centre, half = vector_at(record, layout.GEOM_CENTRE, 1), vector_at(record, layout.GEOM_HALF, 1)
    margin = 4.0 * layout.PADDING * (largest(origin) + largest(centre) + largest(half))
    clear = clear_way(record, floor, 2.0 * margin, origin, direction, near)
    to_top = (centre[2] + half[2] + margin - origin[2]) * inverse(direction[2])
    start = tl.where(direction[2] < 0, tl.maximum(near, to_top), near)
    end = tl.minimum(nearest[0], tl.where(direction[2] > 0, tl.minimum(clear, to_top), clear))

    # Columns lie across u, the axis along which the ray goes further. It is mirrored so that the ray goes up it.
    x, y = in_patches(record, origin, direction, 0), in_patches(record, origin, direction, 1)
    by_x = tl.abs(x[1]) > tl.abs(y[1])
    u, v = choose(by_x, x, y), choose(by_x, y, x)
    suits = not any_lane(mask & ~(exists & (clear >= 0) & ((end - start) * tl.abs(u[1]) < MOST_COLUMNS)))
    before = nearest
    if suits:
        columns, rows = tl.where(by_x, sizes[0], sizes[1]), tl.where(by_x, sizes[1], sizes[0])
        to_column, to_row = tl.where(by_x, 1, sizes[0]), tl.where(by_x, sizes[0], 1)
        falls, slack = u[1] < 0, margin * tl.maximum(x[2], y[2])
        first, to_column = (
            tl.where(falls, first + (columns - 1) * to_column, first),
            tl.where(falls, -to_column, to_column),
        )
        ahead, pace = tl.where(falls, columns.to(tl.float32) - u[0], u[0]) + slack, inverse(tl.abs(u[1]))
        column = tl.maximum(tl.fma(start, tl.abs(u[1]), ahead) - 2.0 * slack, 0.0).to(tl.int32)
        row, going, low = tl.zeros_like(column), mask, origin[2] - margin
        while any_lane(going):
            link, looking = tl.zeros_like(column), going
            while any_lane(looking):
                offset = column.to(tl.float32) - ahead
                enter = tl.maximum(offset * pace, start)
                leave = tl.minimum((offset + tl.fma(slack, 2.0, 1.0)) * pace, end)
                going &= ~looking | (
                    (enter <= tl.minimum(end, nearest[0]) * (1.0 + layout.PADDING)) & (column < columns)
                )
                looking &= going
                early, late = tl.fma(enter, v[1], v[0]), tl.fma(leave, v[1], v[0])
                last = tl.minimum((tl.maximum(early, late) + slack).to(tl.int32), rows - 1)
                own = tl.minimum(tl.maximum((tl.minimum(early, late) - slack).to(tl.int32), row), rows - 1)
                line = tl.where(looking, first + column * to_column + own * to_row, 0)
                lowest = tl.fma(tl.where(direction[2] < 0, leave, enter), direction[2], low)
                found = looking & (lowest <= top_of(lines + line * layout.LINE))
                link = tl.where(found, (line << layout.TAG_BITS) | layout.PATCH, link)
                column += (looking & (own >= last)).to(tl.int32)
                row = tl.where(looking, tl.where(own >= last, 0, own + 1), row)
                looking &= ~found
            if any_lane(going):
                nearest = meet_patches(lines, link, sight, near, nearest, named)
    # The others' hits are dropped, since the tree may have one that ties and wins.
    settled = mask & (nearest[0] < clear)
    return suits, settled, (tl.where(settled, nearest[0], before[0]), tl.where(settled, nearest[1], before[1]))
