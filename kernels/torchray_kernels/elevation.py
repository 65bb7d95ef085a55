"""What the kernels of an elevation map take, and the constants that they share.

A map is float32 [3, side, side], indexed [layer, y, x], with `side` a multiple of 16. Its layers are each cell's
height; its variance, which is 0 if the cell is unseen; and its footprint, the rectangle in which that height was seen.
A footprint is x0 + 16 x1 + 256 y0 + 4096 y1, in sixteenths of the cell, with both ends included.

`fuse(maps, slots, frame, rules)` makes each row's map in `maps` [envs, 2, 3, side, side] at its one of `slots`, int64
[envs], from the other. All rows can then be computed again, and nothing is copied to keep them.
"""

from typing import NamedTuple

from torch import Tensor

HEIGHT, VARIANCE, FOOTPRINT = range(3)
PARTS = 16
# A ray wears no cell within this many of its end, where noise alone would put it under the surface.
RAY_MARGIN = 2.0
# Points that span this many steps in one cell are on a wall, which may go on above what the sensor sees of it.
WALL_STEPS = 3.0
# Of a point at its sensor. A cell that is seen must not have the variance 0.
LEAST_VARIANCE = 1e-8


class Frame(NamedTuple):
    """What happened since the map before."""

    points: Tensor  # [envs, n, 3]
    valid: Tensor
    source: Tensor  # int32 [envs, n]
    sources: Tensor  # [envs, sources, 4]: where each was among the points, and 1 if its points are new
    # [envs, 13]: three rows of 4 that take a point to x and y in cells and z in metres; the highest z that counts.
    placing: Tensor
    shift: Tensor  # int64 [envs, 2]: cell (x, y) was (x, y) + shift, from -side to side
    rays: Tensor  # a choice of points, whose rays wear cells away


class Rules(NamedTuple):
    noise: float  # a point's variance, over its distance squared
    step: float  # heights that differ by more are different surfaces
    gate: float  # the square of the deviations beyond which a height is an outlier
    doubt: float  # the variance that an outlier or a ray adds
    ageing: float  # the variance that a call adds
    max_variance: float  # beyond which a cell is forgotten
