"""A program sorts points of a plane along a Hilbert curve, by counting them in its cells.

It clears the bins, takes a ticket for each point, sums the bins up, and then knows each ticket's place. The order
within a cell is that of arrival.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from torchray_kernels.triton.constants import layout

Square: TypeAlias = tl.tuple  # its least x and y, and the inverse of its side


@triton.jit
def square_around(low: tl.tuple, high: tl.tuple) -> Square:
    x, y = tl.min(low[0], 0), tl.min(low[1], 0)
    return x, y, 1.0 / tl.maximum(tl.maximum(tl.max(high[0], 0) - x, tl.max(high[1], 0) - y), layout.TINY)


@triton.jit
def clear_bins(bins: tl.tensor, levels: tl.constexpr) -> None:
    tl.store(bins + tl.arange(0, 4**levels), 0)
    tl.debug_barrier()


@triton.jit
def cell_along(share: tl.tensor, levels: tl.constexpr) -> tl.tensor:
    """A point outside the square goes to its edge, and a NaN to its start."""
    return tl.minimum(tl.where(share > 0, share, 0.0) * 2**levels, 2**levels - 1.0).to(tl.int32)


@triton.jit
def take_ticket(
    bins: tl.tensor, square: Square, x: tl.tensor, y: tl.tensor, mask: tl.tensor, levels: tl.constexpr
) -> tl.tensor:
    """How many points came to its cell before it, above the cell's number."""
    x, y = cell_along((x - square[0]) * square[2], levels), cell_along((y - square[1]) * square[2], levels)
    cell = tl.zeros_like(x)
    for level in tl.static_range(levels - 1, -1, -1):
        right, up = (x >> level) & 1, (y >> level) & 1
        cell = 4 * cell + ((3 * right) ^ up)
        x, y = tl.where(up == 0, y ^ -right, x), tl.where(up == 0, x ^ -right, y)
    return (tl.atomic_add(bins + cell, 1, mask, sem="relaxed") << 2 * levels) | cell


@triton.jit
def sum_up(bins: tl.tensor, levels: tl.constexpr) -> None:
    tl.debug_barrier()
    counts = tl.load(bins + tl.arange(0, 4**levels))
    tl.store(bins + tl.arange(0, 4**levels), tl.cumsum(counts, 0) - counts)
    tl.debug_barrier()


@triton.jit
def place_of(bins: tl.tensor, ticket: tl.tensor, mask: tl.tensor, levels: tl.constexpr) -> tl.tensor:
    return tl.load(bins + (ticket & (4**levels - 1)), mask, 0) + (ticket >> 2 * levels)
