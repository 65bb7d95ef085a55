"""Finds the cells of a height field by their column and row, a cell in each lane."""

from typing import Any

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp.lanes import PACKET, Lanes, snippet, struct
from torchray_kernels.warp.memory import Memory, load_vec3, prefetch, real, word

Four: Any = wp.types.matrix((4, PACKET), wp.float32)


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
    floor: float  # ground below this ties with the top of the base


@wp.func
def axis_of(records: Memory, at: int) -> Axis:
    half = real(records, at + layout.GEOM_HALF)
    cells = float(word(records, at + layout.GEOM_CELLS))
    return Axis(real(records, at + layout.GEOM_CENTRE) - half, cells, 0.5 * cells / half)


@wp.func
def no_grid() -> Grid:
    return Grid(-1, 0, Axis(0.0, 0.0, 0.0), Axis(0.0, 0.0, 0.0), 0.0, layout.HUGE)


@wp.func
def grid_of(lines: Memory, records: Memory, record: int) -> Grid:
    root = word(records, record + layout.GEOM_ROOT) >> layout.TAG_BITS
    to_patches = word(lines, root * layout.LINE + layout.ROOT_PATCHES)
    to_floor = word(lines, root * layout.LINE + layout.ROOT_FLOOR)
    across = (word(records, record + layout.GEOM_CELLS) + 1) >> 1
    along = (word(records, record + layout.GEOM_CELLS + 1) + 1) >> 1
    # The op does not verify these words.
    if wp.min(wp.min(across, along), to_floor) <= 0 or wp.max(to_patches, to_floor) > root:
        return no_grid()
    if along > to_patches // across:
        return no_grid()
    centre = load_vec3(records, record + layout.GEOM_CENTRE, 1)
    reach = wp.max(wp.abs(centre) + load_vec3(records, record + layout.GEOM_HALF, 1))
    floor = real(lines, (root - to_floor) * layout.LINE + 2 * layout.WIDTH) + 16.0 * layout.PADDING * reach
    return Grid(root - to_patches, across, axis_of(records, record), axis_of(records, record + 1), reach, floor)


@wp.func
def patch_along(axis: Axis, at: float) -> int:
    return int(wp.clamp((at - axis.start) * axis.per_metre, 0.0, axis.cells - 1.0)) >> 1


@wp.func
def prefetch_cells(lines: Memory, grid: Grid, slot: int) -> None:
    """Those in a slot's box."""
    centre = load_vec3(lines, slot + layout.NODE_CENTRE, layout.WIDTH)
    half = 0.9 * load_vec3(lines, slot + layout.NODE_HALF, layout.WIDTH)
    left = patch_along(grid.x, centre[0] - half[0])
    width = patch_along(grid.x, centre[0] + half[0]) - left + 1
    row = int(patch_along(grid.y, centre[1] - half[1]))
    while row <= patch_along(grid.y, centre[1] + half[1]):
        prefetch(lines, (grid.patches + row * grid.across + left) * layout.LINE, width)
        row += 1


_PATCH = """I x = __builtin_convertvector(__builtin_bit_cast(F, column), I);
I y = __builtin_convertvector(__builtin_bit_cast(F, row), I);
I patch = grid.patches + (y >> 1) * grid.across + (x >> 1);"""


def _gather(start: str, words: tuple[int, ...]) -> Any:
    """Four of the eight words from `start` in each lane's patch, by plain loads and a transposition."""

    def mixed(pairs: str, lanes: list[int]) -> str:
        return f"__builtin_shufflevector({pairs}[2 * k], {pairs}[2 * k + 1], {str(lanes)[1:-1]})"

    fours = [8 * lane + at for at in words for lane in range(4)]
    eights = [start + lane for start in (0, 16, 4, 20) for lane in range(4)]
    halves = [*range(8), *range(16, 24)]
    body = f"""{_PATCH} F two[8], four[4], eight[4]; wp::mat_t<4, 16, float> result;
// Reading the addresses back from memory is quicker than taking them out of their register.
alignas(64) volatile int at[16]; *(volatile I*)at = patch * {layout.LINE} + {start};
#pragma unroll
for (int k = 0; k < 16; ++k) {{
    int i = at[k]; assert(i >= 0 && i + 8 <= lines.size); decltype(F(two[0]).lo + 0) part;
    __builtin_memcpy(&part, (int*)lines.address + i, 32);
    if (k & 1) two[k >> 1].hi = part; else two[k >> 1].lo = part;
}}
for (int k = 0; k < 4; ++k) four[k] = {mixed("two", fours)};
for (int k = 0; k < 2; ++k) {{
    eight[k] = {mixed("four", eights)}; eight[k + 2] = {mixed("four", [lane + 8 for lane in eights])};
}}
for (int k = 0; k < 2; ++k) {{
    F low = {mixed("eight", halves)}, high = {mixed("eight", [lane + 8 for lane in halves])};
    __builtin_memcpy(result.data[2 * k], &low, 64); __builtin_memcpy(result.data[2 * k + 1], &high, 64);
}}
return result;"""

    @wp.func_native(snippet(Lanes, body))
    def gather(lines: Memory, grid: Grid, column: Lanes, row: Lanes) -> Four: ...

    return gather


# A cell's four heights by rows, and its two x and two y.
heights_of = _gather(f"{layout.PATCH_Z - 3} + 3 * (y & 1) + (x & 1)", (3, 4, 6, 7))
xs_of = _gather(f"{layout.PATCH_X} + (x & 1)", (0, 1, 0, 1))
ys_of = _gather(f"{layout.PATCH_Y} + (y & 1)", (0, 1, 0, 1))


@wp.func_native(snippet(Lanes, "F x; __builtin_memcpy(&x, four.data[k], 64); return __builtin_bit_cast(V, x);"))
def one_of(four: Four, k: int) -> Lanes: ...


_TRIANGLE = f"""{_PATCH} I link = patch << {layout.TAG_BITS} | {layout.PATCH};
return __builtin_bit_cast(V, link << 3 | (y & 1) << 2 | (x & 1) << 1 | __builtin_bit_cast(I, second));"""


@wp.func_native(snippet(Lanes, _TRIANGLE))
def triangle_of(grid: Grid, column: Lanes, row: Lanes, second: Lanes) -> Lanes:
    """As room.BEST_TRIANGLE has it."""
