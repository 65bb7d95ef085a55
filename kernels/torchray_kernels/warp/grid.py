"""A packet over the cells of a height field, a ray in each lane.

A ray's height over the ground is linear between the places where it crosses a triangle's edge. So while it is clearly
above at each of those, it has hit nothing, and where it is first clearly below, it has hit that triangle. A ray for
which anything is not clear is left to the tree.
"""

from typing import Any

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp import room
from torchray_kernels.warp.boxes import WIDEN, best_of
from torchray_kernels.warp.call import Call
from torchray_kernels.warp.lanes import (
    PACKET,
    Lanes,
    absolute,
    at_most,
    count,
    equal,
    fma,
    int_bits,
    lanes,
    less,
    maximum,
    minimum,
    negate,
    select,
    snippet,
    struct,
    whole,
)
from torchray_kernels.warp.leaves import meet_triangles, seen
from torchray_kernels.warp.memory import Memory, load_lanes, put_lanes, real, word
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401
from torchray_kernels.warp.queue import sight_of
from torchray_kernels.warp.rays import Triple, inverse, load_fields
from torchray_kernels.warp.surfaces import ENTRY_ERROR

# A bundle does not open nodes of this many cells or fewer.
WALKED_CELLS = 80.0
# Fewer rays, or more steps, cost less in the tree.
FEWEST_RAYS = 2
MOST_STEPS = 48


@struct
class Axis:
    start: float
    cells: float
    per_metre: float


@struct
class Grid:
    patches: int  # the first one's line; negative if there is no grid
    across: int  # patches in a row
    x: Axis
    y: Axis
    reach: float  # its largest coordinate
    floor: float  # the ground down here ties with the top of the base, which only the tree has


@wp.func
def axis_of(records: Memory, at: int) -> Axis:
    half = real(records, at + layout.GEOM_HALF)
    cells = float(word(records, at + layout.GEOM_CELLS))
    return Axis(real(records, at + layout.GEOM_CENTRE) - half, cells, 0.5 * cells / half)


@wp.func
def grid_of(lines: Memory, records: Memory, record: int) -> Grid:
    grid = Grid(-1, 0, axis_of(records, record), axis_of(records, record + 1), 0.0, layout.HUGE)
    root = word(records, record + layout.GEOM_ROOT) >> layout.TAG_BITS
    to_patches = word(lines, root * layout.LINE + layout.ROOT_PATCHES)
    to_floor = word(lines, root * layout.LINE + layout.ROOT_FLOOR)
    across = (word(records, record + layout.GEOM_CELLS) + 1) >> 1
    patches = wp.float64(across) * wp.float64((word(records, record + layout.GEOM_CELLS + 1) + 1) >> 1)
    # These words are not verified beforehand.
    if across > 0 and patches > 0 and patches <= wp.float64(to_patches) and to_patches <= root:
        if to_floor > 0 and to_floor <= root:
            for axis in range(3):
                end = wp.abs(real(records, record + layout.GEOM_CENTRE + axis))
                grid.reach = wp.max(grid.reach, end + real(records, record + layout.GEOM_HALF + axis))
            grid.patches = root - to_patches
            grid.across = across
            floor = real(lines, (root - to_floor) * layout.LINE + 2 * layout.WIDTH)
            grid.floor = floor + 16.0 * layout.PADDING * grid.reach
    return grid


@wp.func
def is_walked(grid: Grid, nodes: Memory, slot: int) -> bool:
    half = nodes_half(nodes, slot)
    bottom = real(nodes, slot + layout.NODE_CENTRE + 2 * layout.WIDTH) - half[2]
    return bottom > grid.floor and half[0] * grid.x.per_metre * half[1] * grid.y.per_metre < 0.25 * WALKED_CELLS


@wp.func
def nodes_half(nodes: Memory, slot: int) -> wp.vec3:
    at = slot + layout.NODE_HALF
    return wp.vec3(real(nodes, at), real(nodes, at + layout.WIDTH), real(nodes, at + 2 * layout.WIDTH))


Four: Any = wp.types.matrix((4, PACKET), wp.float32)


def _gather(start: str, words: tuple[int, ...]) -> Any:
    """Four of the eight words from `start` in each lane's patch. The processor's own gathers take much longer."""

    def shuffled(a: str, b: str, lanes: list[int]) -> str:
        return f"__builtin_shufflevector({a}, {b}, {str(lanes)[1:-1]})"

    fours = [8 * lane + at for at in words for lane in range(4)]
    eights = [
        [16 * side + 8 * half + 4 * k + i for k in range(2) for side in range(2) for i in range(4)] for half in range(2)
    ]
    body = f"""I x = __builtin_convertvector(__builtin_bit_cast(F, column), I);
I y = __builtin_convertvector(__builtin_bit_cast(F, row), I);
I all = (first + (y >> 1) * across + (x >> 1)) * {layout.LINE} + {start};
alignas(64) volatile int at[16]; *(volatile I*)at = all; F two[8], four[4], eight[4];
#pragma unroll
for (int k = 0; k < 16; ++k) {{
    int i = at[k]; assert(i >= 0 && i + 8 <= lines.size); decltype(F(two[0]).lo + 0) part;
    __builtin_memcpy(&part, (int*)lines.address + i, 32);
    if (k & 1) two[k >> 1].hi = part; else two[k >> 1].lo = part;
}}
for (int k = 0; k < 4; ++k) four[k] = {shuffled("two[2 * k]", "two[2 * k + 1]", fours)};
for (int k = 0; k < 2; ++k) {{
    eight[k] = {shuffled("four[2 * k]", "four[2 * k + 1]", eights[0])};
    eight[k + 2] = {shuffled("four[2 * k]", "four[2 * k + 1]", eights[1])};
}}
wp::mat_t<4, 16, float> result;
for (int k = 0; k < 2; ++k) {{
    F low = {shuffled("eight[2 * k]", "eight[2 * k + 1]", [*range(8), *range(16, 24)])};
    F high = {shuffled("eight[2 * k]", "eight[2 * k + 1]", [*range(8, 16), *range(24, 32)])};
    __builtin_memcpy(result.data[2 * k], &low, 64); __builtin_memcpy(result.data[2 * k + 1], &high, 64);
}}
return result;"""

    @wp.func_native(snippet(Lanes, body))
    def gather(lines: Memory, first: int, across: int, column: Lanes, row: Lanes) -> Four: ...

    return gather


@wp.func_native(snippet(Lanes, "F x; __builtin_memcpy(&x, four.data[k], 64); return __builtin_bit_cast(V, x);"))
def one_of(four: Four, k: int) -> Lanes: ...


heights_of = _gather(f"{layout.PATCH_Z - 3} + 3 * (y & 1) + (x & 1)", (3, 4, 6, 7))
xs_of = _gather(f"{layout.PATCH_X} + (x & 1)", (0, 1, 0, 1))
ys_of = _gather(f"{layout.PATCH_Y} + (y & 1)", (0, 1, 0, 1))


@wp.func_native(
    snippet(
        Lanes,
        "I x = __builtin_convertvector(__builtin_bit_cast(F, column), I);"
        "I y = __builtin_convertvector(__builtin_bit_cast(F, row), I);"
        f"I link = (first + (y >> 1) * across + (x >> 1)) << {layout.TAG_BITS} | {layout.PATCH};"
        "return __builtin_bit_cast(V, link << 3 | (y & 1) << 2 | (x & 1) << 1 | __builtin_bit_cast(I, second));",
    )
)
def triangle_of(first: int, across: int, column: Lanes, row: Lanes, second: Lanes) -> Lanes:
    """As room.BEST_TRIANGLE has it."""


@struct
class Line:
    """Rays along one axis, in cells."""

    origin: Lanes
    direction: Lanes
    step: Lanes
    sign: Lanes


@wp.func
def line_of(axis: Axis, origin: Lanes, direction: Lanes) -> Line:
    step = inverse(direction * axis.per_metre)
    sign = select(less(step, 0.0), lanes(-1.0), 1.0)
    return Line((origin - axis.start) * axis.per_metre, direction * axis.per_metre, step, sign)


@wp.func
def on_grid(axis: Axis, cell: Lanes) -> Lanes:
    """A NaN goes to the first cell."""
    return minimum(maximum(cell, 0.0), axis.cells - 1.0)


@wp.func
def ground(heights: Four, x: Lanes, y: Lanes) -> Lanes:
    """At these fractions of a cell."""
    side = select(less(x, y), one_of(heights, 2), one_of(heights, 1))
    low = one_of(heights, 0)
    return fma(minimum(x, y), one_of(heights, 3) - side, fma(maximum(x, y), side - low, low))


@wp.func
def meet_cells(
    call: Call, scratch: Memory, packet: int, mask: int, grid: Grid, column: Lanes, row: Lanes, second: int
) -> int:
    """As `meet_triangles`, for the first or second triangle of each ray's cell."""
    x = xs_of(call.surfaces, grid.patches, grid.across, column, row)
    y = ys_of(call.surfaces, grid.patches, grid.across, column, row)
    z = heights_of(call.surfaces, grid.patches, grid.across, column, row)
    b = Triple(one_of(x, 1), select(second, one_of(y, 1), one_of(y, 0)), select(second, one_of(z, 3), one_of(z, 1)))
    c = Triple(select(second, one_of(x, 0), one_of(x, 1)), one_of(y, 1), select(second, one_of(z, 2), one_of(z, 3)))
    above = mask & less(grid.floor, minimum(minimum(b.z, c.z), one_of(z, 0)))
    sight = sight_of(scratch, packet)
    a = seen(Triple(one_of(x, 0), one_of(y, 0), one_of(z, 0)), sight)
    triangle = triangle_of(grid.patches, grid.across, column, row, int_bits(select(second, lanes(1.0), 0.0)))
    return meet_triangles(call, scratch, packet, above, a, seen(b, sight), seen(c, sight), sight, triangle)


@wp.func
def walk_grid(call: Call, scratch: Memory, packet: int, grid: Grid, relief: float) -> None:
    """From each ray's first entry. A ray that it settles loses its entries. No box of theirs is taller than `relief`."""
    entry = load_lanes(scratch, packet + room.ENTRIES)
    going = int(less(entry, 2.0 * layout.MAX_LENGTH))
    if count(going) < FEWEST_RAYS:
        return
    origin = load_fields(scratch, packet + room.ORIGIN)
    direction = load_fields(scratch, packet + room.DIRECTION)
    x = line_of(grid.x, origin.x, direction.x)
    y = line_of(grid.y, origin.y, direction.y)
    # What is misplaced across the ground is misplaced upward by as much again times the slope.
    size = maximum(maximum(absolute(origin.x), absolute(origin.y)), absolute(origin.z)) + grid.reach
    clear = size * (0.5 * layout.PADDING * (1.0 + relief * (grid.x.per_metre + grid.y.per_metre)))
    back = minimum(
        4.0 * clear * absolute(load_lanes(scratch, packet + room.STEP + 2 * PACKET)),
        1.0 / grid.x.per_metre + 4.0 * clear,
    )
    start = entry * (2.0 - ENTRY_ERROR) - back
    end = best_of(scratch, packet) * WIDEN + clear
    across = fma(start, x.direction, x.origin)
    along = fma(start, y.direction, y.origin)
    going &= less(0.0, across) & less(across, grid.x.cells) & less(0.0, along) & less(along, grid.y.cells)
    column = whole(on_grid(grid.x, across))
    row = whole(on_grid(grid.y, along))
    to_diagonal = inverse(x.direction - y.direction)
    hit_column = lanes(0.0)
    hit_row = lanes(0.0)
    hit = int(0)
    second = int(0)
    missed = int(0)
    steps = int(0)
    while True:
        heights = heights_of(call.surfaces, grid.patches, grid.across, column, row)
        u = x.origin - column
        v = y.origin - row
        to_x = (maximum(x.sign, 0.0) - u) * x.step
        to_y = (maximum(y.sign, 0.0) - v) * y.step
        leave = maximum(minimum(to_x, to_y), start)
        middle = minimum(maximum((v - u) * to_diagonal, start), leave)
        if steps == 0:
            below = ground(heights, fma(start, x.direction, u), fma(start, y.direction, v))
            going &= less(clear, fma(start, direction.z, origin.z) - below)
        below = ground(heights, fma(middle, x.direction, u), fma(middle, y.direction, v))
        at_middle = fma(middle, direction.z, origin.z) - below
        below = ground(heights, fma(leave, x.direction, u), fma(leave, y.direction, v))
        at_end = fma(leave, direction.z, origin.z) - below
        past_middle = less(clear, at_middle)
        through = going & less(select(past_middle, at_end, at_middle), negate(clear))
        within = 0.5 * (middle + select(past_middle, leave, start))
        second |= through & less(fma(within, x.direction, u), fma(within, y.direction, v))
        hit_column = select(through, column, hit_column)
        hit_row = select(through, row, hit_row)
        hit |= through
        going &= past_middle & less(clear, at_end)
        sideways = less(to_x, to_y)
        next_column = select(sideways, column + x.sign, column)
        next_row = select(sideways, row, row + y.sign)
        column = on_grid(grid.x, next_column)
        row = on_grid(grid.y, next_row)
        start = leave
        missed |= going & less(end, leave)
        going &= at_most(leave, end) & equal(column, next_column) & equal(row, next_row)
        steps += 1
        if count(going) < FEWEST_RAYS or steps == MOST_STEPS:
            break
    if hit != 0:
        hit = meet_cells(call, scratch, packet, hit, grid, hit_column, hit_row, second)
    put_lanes(scratch, packet + room.ENTRIES, select(hit | missed, layout.HUGE, entry))
