"""An order of a call's rays in which each warp's are neighbours. Any order gives the same hits.

One order serves every environment. An image is cut into tiles. Other rays follow the first environment's along a
Hilbert curve over the octahedron of directions, if that also draws the last one's packets tighter than they came.
"""

import triton
import triton.language as tl

from torchray_kernels.triton.packets import WARP
from torchray_kernels.triton.rays import load_ray
from torchray_kernels.triton.vectors import Strided, Vector, load_vector, minus, scale, size_of

# The map is twice as wide as the octahedron, to leave room for origins. Its cells span about 0.02 degrees.
CURVE_BITS = tl.constexpr(14)
CELLS = tl.constexpr(2**CURVE_BITS.value)
SAMPLED_PACKETS = tl.constexpr(32)


@triton.jit(do_not_specialize=["rays", "columns", "tile_rows"])
def tiled_order(
    order: tl.tensor,
    rays: tl.tensor,
    columns: tl.tensor,
    tile_rows: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Down each column of a band of rows, to the right and then back along the next band. An unfinished row stays."""
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    band = place // columns // tile_rows
    top = band * tile_rows
    height, within = tl.maximum(tl.minimum(tile_rows, rays // columns - top), 1), place - top * columns
    column = tl.where(band % 2 == 0, within // height, columns - 1 - within // height)
    index = tl.where(place // columns < rays // columns, (top + within % height) * columns + column, place)
    tl.store(order + place, index, place < rays)


@triton.jit
def ray_at(
    origins: Strided, directions: Strided, env: tl.tensor, index: tl.tensor, reach: tl.tensor
) -> tuple[Vector, Vector]:
    """Its origin from the first ray's, in units of `reach`, where it counts as much as its direction."""
    origin, direction, _, _ = load_ray(origins, directions, None, None, None, None, env, 0, index, 0, False)
    return scale(minus(origin, load_vector(origins, env, 0, 0)), 1.0 / reach), direction


@triton.jit
def cell_along(a: tl.tensor, other: tl.tensor, rises: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """The octahedron's upper half folds outward to fill a square. A NaN goes to the middle."""
    place = tl.where(rises, tl.where(a < 0, -1.0, 1.0) * (1.0 - tl.abs(other)), a) + shift
    return ((tl.where(tl.abs(place) < 1.99, place, 0.0) + 2.0) * (CELLS // 4)).to(tl.int32)


@triton.jit(do_not_specialize=["rays"])
def curve_keys(
    keys: tl.tensor,
    origins: Strided,
    directions: Strided,
    rays: tl.tensor,
    reach: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    shift, direction = ray_at(origins, directions, 0, tl.minimum(index, rays - 1), reach)
    a = scale(direction, 1.0 / size_of(direction))
    x, y = cell_along(a[0], a[1], a[2] > 0, shift[0]), cell_along(a[1], a[0], a[2] > 0, shift[1])
    key = tl.zeros_like(x)
    for level in tl.static_range(CURVE_BITS):
        right, up = (x >> (CURVE_BITS - 1 - level)) & 1, (y >> (CURVE_BITS - 1 - level)) & 1
        key = 4 * key + ((3 * right) ^ up)
        x, y = tl.where(up == 0, y ^ -right, x), tl.where(up == 0, x ^ -right, y)
    tl.store(keys + index, key, index < rays)


@triton.jit
def spread_of(origins: Strided, directions: Strided, env: tl.tensor, index: tl.tensor, reach: tl.tensor) -> tl.tensor:
    """The summed sides of the boxes around these packets' ends. It is whole, so every program finds the same."""
    shift, direction = ray_at(origins, directions, env, index, reach)
    sides = tl.zeros((SAMPLED_PACKETS,), tl.int32)
    for axis in tl.static_range(3):
        end = shift[axis] + direction[axis]
        cell = (tl.where(tl.abs(end) < 64.0, end, 0.0) * CELLS).to(tl.int32)
        sides += tl.max(cell, 1) - tl.min(cell, 1)
    return tl.sum(sides, 0)


@triton.jit(do_not_specialize=["envs", "rays"])
def tighter_order(
    order: tl.tensor,
    by_key: tl.tensor,
    origins: Strided,
    directions: Strided,
    envs: tl.tensor,
    rays: tl.tensor,
    reach: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    packets = tl.arange(0, SAMPLED_PACKETS) * tl.cdiv(rays, WARP) // SAMPLED_PACKETS
    sample = tl.minimum(packets[:, None] * WARP + tl.arange(0, WARP)[None, :], rays - 1)
    as_given = spread_of(origins, directions, envs - 1, sample, reach)
    tighter = spread_of(origins, directions, envs - 1, tl.load(by_key + sample), reach) < as_given
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sorted_index = tl.load(by_key + index, index < rays, 0).to(tl.int32)
    tl.store(order + index, tl.where(tighter, sorted_index, index), index < rays)
