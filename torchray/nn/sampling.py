"""A cloud as a fixed number of its points, or as a grid."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchray import checks, cloud_ops, limits
from torchray.clock import Tick
from torchray.errors import TorchrayError
from torchray.kernels import KERNELS
from torchray.nn import cloud
from torchray.nn.stage import Stage
from torchray.reading import Description, Reading
from torchray_kernels.clouds import Grid

# For each method, the side of the cubes that it takes one point from. iDP3 has the 5 mm.
CUBES = {"farthest": 0.001, "voxel": 0.005, "random": 0.0}
# One program of the CUDA kernel holds them all in its registers.
MAX_CANDIDATES = 2**15
# The CPU's kernel counts cells in float32.
MAX_CELLS = 2**24


class OnCloud(Stage):
    """A stage with a kernel, and a twin in plain torch that the robot gets."""

    def __init__(self, kernel: str) -> None:
        super().__init__()
        self.kernel = checks.choice("kernel", kernel, KERNELS)

    def kernel_at(self, tick: Tick) -> str:
        """A trial at construction has no poses. It may be on the CPU, when the kernel is for another device."""
        return self.kernel if tick.ledger.simulated and tick.poses is not None else "reference"

    def forward(self, x: Tensor, reset: Tensor | None = None) -> Tensor:
        raise TorchrayError(f"{type(self).__name__} takes a cloud with its mask, so it works only in a Pipeline")


class SamplePoints(OnCloud):
    """Keeps `n` of a cloud's valid points, with all their outputs. If there are too few, the last are invalid.

    "voxel" keeps one point from each of `n` cubes of side `size`. "farthest" so draws `candidates` times as many, and
    then takes the one farthest from those that it has, `n` times. "random" draws points, and others at each frame.
    All draw by a fixed hash, so the robot chooses as training does.
    """

    def __init__(
        self, n: int, method: str = "farthest", *, size: float | None = None, candidates: int = 4, kernel: str = "auto"
    ) -> None:
        super().__init__(kernel)
        self.n, self.method = checks.whole("n", n, least=1), checks.choice("method", method, CUBES)
        self.candidates = checks.whole("candidates", candidates, least=1)
        limits.check("the sample", self.n, "rays")
        if size is not None and method == "random":
            raise TorchrayError("size is the side of the cubes of the methods 'voxel' and 'farthest'; leave it out")
        self.size = CUBES[method] if size is None else checks.number("size", size, least=1e-6)

    def spec(self) -> dict[str, Any]:
        own = {"candidates": self.candidates} if self.method == "farthest" else {}
        return {"n": self.n, "method": self.method, "size": self.size} | own

    def bind(self, description: Description) -> Description:
        points = cloud.need_cloud(self, description)
        self._drawn = min(self.candidates * self.n, points) if self.method == "farthest" else self.n
        if self.method == "farthest" and self._drawn > MAX_CANDIDATES:
            raise TorchrayError(
                f"farthest points are chosen among at most {MAX_CANDIDATES:,}, and n * candidates is "
                f"{self.candidates * self.n:,}; lower one of them, or use method='voxel'"
            )
        return description

    def step(self, reading: Reading, tick: Tick) -> Reading:
        salt, scale = (tick.frame, 0.0) if not self.size else (torch.zeros_like(tick.frame), 1 / self.size)
        chosen = cloud_ops.thin(reading.value, reading.valid, salt, scale, self._drawn, self.kernel_at(tick))
        if self.method == "farthest":
            chosen = cloud_ops.farthest(reading.value, chosen, self.n, self.kernel_at(tick))
        return cloud.take(reading, chosen.clamp(min=0), chosen >= 0)


class Voxels(OnCloud):
    """Gives "occupancy" [envs, z, y, x]: whether a point lies in each cell of a grid from `low` to below `high`.

    `size` is one number, or one for each of x, y and z. In simulation, `dropout` is the chance that a cell is left
    empty. `dtype` is "bool", a byte for each cell, or "float32".
    """

    def __init__(
        self,
        low: Sequence[float],
        high: Sequence[float],
        *,
        size: float | Sequence[float],
        dropout: float = 0.0,
        dtype: str = "bool",
        kernel: str = "auto",
    ) -> None:
        super().__init__(kernel)
        self.low, self.high = (tuple(checks.array(*corner, (3,)).tolist()) for corner in (("low", low), ("high", high)))
        sides = [size] * 3 if isinstance(size, int | float) else checks.array("size", size, (3,)).tolist()
        self.size = tuple(checks.positive("size", side) for side in sides)
        self.dropout = checks.probability("dropout", dropout)
        self.dtype = checks.choice("dtype", dtype, ("bool", "float32"))
        cells = tuple(_cells(*axis) for axis in zip("xyz", self.low, self.high, self.size, strict=True))
        if math.prod(cells) > MAX_CELLS:
            raise TorchrayError(f"the grid has {math.prod(cells):,} cells, and the limit is {MAX_CELLS:,}; raise size")
        kept_from = min(round(self.dropout * 2**32) - 2**31, 2**31 - 1)
        self._grid = self.low, tuple(1 / side for side in self.size), cells, kept_from

    def spec(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("low", "high", "size")}

    def bind(self, description: Description) -> Description:
        cloud.need_cloud(self, description)
        return description.replace(
            quantity="occupancy", unit=None, axes=("z", "y", "x"), miss=0.0, outputs=("occupancy",), sources=0
        )

    def step(self, reading: Reading, tick: Tick) -> Reading:
        grid = Grid(*self._grid)  # type: ignore[arg-type]
        dice = tick.dice.reserve(grid.cells) if self.dropout and tick.ledger.simulated else None
        filled = cloud_ops.occupy(reading.value, reading.valid, grid, dice, self.kernel_at(tick))
        # A cell with a point is one with a return, so the mask needs no memory of its own.
        return cloud.without_points(reading, filled if self.dtype == "bool" else filled.float(), filled)


def _cells(axis: str, low: float, high: float, size: float) -> int:
    if low >= high:
        raise TorchrayError(f"Voxels needs low < high on each axis; {axis} has {low:g} and {high:g}")
    cells = min((high - low) / size, 2.0 * MAX_CELLS)
    if abs(cells - round(cells)) > 1e-3 or not round(cells):
        raise TorchrayError(
            f"along {axis}, {low:g} to {high:g} is no whole number of cells of {size:g}; "
            f"end it at {low + math.ceil(cells) * size:g}"
        )
    return round(cells)
