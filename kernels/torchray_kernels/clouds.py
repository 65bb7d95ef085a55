"""What the kernels on point clouds take, and the constants that they share.

A cloud is `points`, float32 [envs, n, 3] with any strides, and `valid`, bool [envs, n]. A choice of its points is int64
[envs, count], with -1 in the places that are left over. The kernels round as their twins do, so all choose alike.

thin(points, valid, salt, scale, count) -> choice
    Each point has a code, the hash of its cube of side 1 / scale and of its row's `salt`, int32 [envs]. With a scale
    of 0 its number stands in for the cube. The choice is the first point of each of the lowest codes, in their order.
    So it is an even draw among the cubes, which does not depend on the order of the points.
farthest(points, candidates, count) -> choice
    The first candidate, and then always the one farthest from all that are chosen; of several, the first.
occupy(points, valid, grid, key, elements) -> bool [envs, z, y, x]
    With a key, cells whose `hashing.bits(key, elements)` are below `grid.kept_from` stay empty.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Odd, and below 2**31, so that their products with 32 bits fit an int64.
AXIS_FACTORS = (0x2C1B3C6D, 0x297A2D39, 0x45D9F3B3)
SALT_FACTOR = 0x1E35A7BD
MIXERS = (0x7FEB352D, 0x5BD1E995)
# Codes have 30 bits. This is that of a point that is invalid, not finite, or more than MAX_CUBE cubes away.
NO_CODE = 2**30
MAX_CUBE = 2.0**30


class Grid(NamedTuple):
    low: tuple[float, float, float]
    scale: tuple[float, float, float]  # cells a metre
    cells: tuple[int, int, int]  # along x, y and z
    kept_from: int


def lowest_codes(codes: Tensor, count: int) -> Tensor:
    """The choice that `thin` makes from int64 codes [envs, n]."""
    n = codes.shape[1]
    # With its number in the low digits, no two are equal, so that any sort will do.
    ranked = (codes * n + torch.arange(n, device=codes.device)).sort(1).values
    code = ranked // n
    first = (code < NO_CODE) & (code != torch.nn.functional.pad(code[:, :-1], (1, 0), value=-1))
    place = torch.where(first, first.long().cumsum(1) - 1, count).clamp(max=count)
    return codes.new_full((len(codes), count + 1), -1).scatter(1, place, ranked - code * n)[:, :count].contiguous()
