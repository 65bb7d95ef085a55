"""Orders of a call's rays in which each warp's are neighbours. Any order gives the same hits.

An image is cut into tiles. Other rays follow a curve over the octahedron of directions, in an order for each
environment that has rays of its own.
"""

import triton
import triton.language as tl

from torchray_kernels.triton.arguments import Strided, is_due, kernel, load_vector
from torchray_kernels.triton.curve import clear_bins, place_of, square_around, sum_up, take_ticket
from torchray_kernels.triton.vectors import inverse, minus, size_of

LEVELS = tl.constexpr(6)
# A program sorts this many rays, which is eight to a cell.
RUN = tl.constexpr(8 * 4**LEVELS.value)


@triton.jit
def in_tiles(place: tl.tensor, rays: tl.tensor, columns: tl.tensor, tile_rows: tl.tensor) -> tl.tensor:
    """Down each column of a band of rows, to the right and then back along the next band. An unfinished row stays."""
    band, rows = place // (columns * tile_rows), rays // columns
    top = band * tile_rows
    height, within = tl.maximum(tl.minimum(tile_rows, rows - top), 1), place - top * columns
    column = tl.where((band & 1) == 0, within // height, columns - 1 - within // height)
    return tl.where(place < rows * columns, (top + within % height) * columns + column, place)


@triton.jit
def folded(a: tl.tensor, other: tl.tensor, rises: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """The octahedron's upper half folds outward to fill a square. A bad number goes to the middle."""
    place = tl.where(rises, tl.where(a < 0, -1.0, 1.0) * (1.0 - tl.abs(other)), a) + shift
    return tl.where(tl.abs(place) < 1.0e6, place, 0.0)


@triton.jit
def on_map(origins: Strided, directions: Strided, env: tl.tensor, index: tl.tensor, reach: tl.tensor) -> tl.tuple:
    """An origin counts in units of `reach`, where it matters as much as a direction."""
    shift = minus(load_vector(origins, env, index, 0), load_vector(origins, env, 0, 0))
    x, y, z = load_vector(directions, env, index, 0)
    by = inverse(size_of((x, y, z)))
    return folded(x * by, y * by, z > 0, shift[0] / reach), folded(y * by, x * by, z > 0, shift[1] / reach)


@kernel()
def sort_rays(
    order: tl.tensor,
    tickets: tl.tensor,
    all_bins: tl.tensor,
    origins: Strided,
    directions: Strided,
    active: Strided,
    rays: tl.tensor,
    reach: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    runs, lanes = tl.cdiv(rays, RUN), tl.arange(0, BLOCK)
    env, start = tl.program_id(0) // runs, tl.program_id(0) % runs * RUN
    if not is_due(active, env):
        return
    count, row = tl.minimum(rays - start, RUN), env.to(tl.int64) * rays + start
    bins = all_bins + tl.program_id(0).to(tl.int64) * 4**LEVELS
    # A sample bounds them well enough.
    sample = on_map(origins, directions, env, start + lanes * count // BLOCK, reach)
    square = square_around(sample, sample)
    clear_bins(bins, LEVELS)
    first = tl.zeros_like(count)
    while first < count:
        mask = first + lanes < count
        x, y = on_map(origins, directions, env, start + tl.minimum(first + lanes, count - 1), reach)
        tl.store(tickets + row + first + lanes, take_ticket(bins, square, x, y, mask, LEVELS), mask)
        first += BLOCK
    sum_up(bins, LEVELS)
    first = tl.zeros_like(count)
    while first < count:
        mask = first + lanes < count
        place = place_of(bins, tl.load(tickets + row + first + lanes, mask, 0), mask, LEVELS)
        tl.store(order + row + place, start + first + lanes, mask)
        first += BLOCK
