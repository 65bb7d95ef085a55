"""Lost returns. They become invalid, and read as `fill`, or without one as the sensor's misses do."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchray import checks, limits
from torchray.nn.image import Margins
from torchray.nn.noise import Band, checked_band, returns_in
from torchray.nn.stage import Noise, Reading, draw_whole, image_size, whole_range


def lose(reading: Reading, lost: Tensor, fill: float | None) -> Reading:
    value, valid, miss = reading
    return Reading(value.masked_fill(lost, miss if fill is None else fill), valid & ~lost, miss)


def _chance(like: Tensor, probability: float) -> Tensor:
    return torch.rand(like.shape, device=like.device) < probability


class Dropout(Noise):
    """Loses each return within `band` with this probability."""

    def __init__(self, probability: float, *, band: Band = None, fill: float | None = None) -> None:
        super().__init__()
        self.probability = checks.probability("probability", probability)
        self.band, self.fill = checked_band(band), checks.fill(fill)

    def _spoil(self, reading: Reading) -> Reading:
        return lose(reading, returns_in(self.band, reading) & _chance(reading.value, self.probability), self.fill)


class EdgeHoles(Noise):
    """Loses returns within `width` pixels of an edge, each with this probability.

    An edge lies between two neighbours that differ by more than `threshold`, or of which one is a miss.
    """

    def __init__(
        self, threshold: float, *, probability: float = 1.0, width: int = 1, fill: float | None = None
    ) -> None:
        super().__init__()
        self.threshold = checks.positive("threshold", threshold)
        self.probability = checks.probability("probability", probability)
        self.width, self.fill = limits.passes("width", width), checks.fill(fill)

    def _spoil(self, reading: Reading) -> Reading:
        value, valid, _ = reading
        edges_near = torch.zeros_like(value)
        for axis, length in zip((-2, -1), image_size(self, value), strict=True):
            before, after = valid.narrow(axis, 0, length - 1), valid.narrow(axis, 1, length - 1)
            edge = (before != after) | before & (value.diff(dim=axis).abs() > self.threshold)
            # As floats, because Inductor cannot compile the padding of a computed mask.
            padded = F.pad(edge.to(value.dtype), [0, 0] * (axis == -2) + [self.width] * 2)
            for start in range(2 * self.width):
                edges_near = edges_near + padded.narrow(axis, start, length)
        return lose(reading, valid & (edges_near > 0) & _chance(value, self.probability), self.fill)


class Patches(Noise):
    """Blanks up to `count` rectangles per environment, each present with this probability and placed uniformly.

    `height` and `width` are pixels, or ranges (low, high). A patch covers the "returns" within `band`, the "misses"
    (which stay invalid), or "all" of these.
    """

    def __init__(
        self,
        count: int,
        *,
        height: int | tuple[int, int],
        width: int | tuple[int, int],
        probability: float = 1.0,
        on: str = "returns",
        band: Band = None,
        fill: float | None = None,
    ) -> None:
        super().__init__()
        self.count, self.probability = (
            limits.passes("count", count, least=0),
            checks.probability("probability", probability),
        )
        self.height, self.width = whole_range("height", height, least=1), whole_range("width", width, least=1)
        self.on = checks.choice("on", on, ("returns", "misses", "all"))
        self.band, self.fill = checked_band(band), checks.fill(fill)

    def _spoil(self, reading: Reading) -> Reading:
        value, valid, _ = reading
        height, width = image_size(self, value)
        rows, columns = self._stretches(self.height, height, value), self._stretches(self.width, width, value)
        rows = rows & _chance(rows[..., :1], self.probability)
        covered = (rows[..., None] & columns[..., None, :]).any(1)
        covered = covered.reshape(value.shape[0], *[1] * (value.dim() - 3), height, width)
        returns = returns_in(self.band, reading)
        return lose(
            reading, covered & {"returns": returns, "misses": ~valid, "all": returns | ~valid}[self.on], self.fill
        )

    def _stretches(self, sizes: tuple[int, int], length: int, like: Tensor) -> Tensor:
        """Masks [envs, count, length] of one run of pixels each."""
        shape = like.shape[0], self.count, 1
        size = draw_whole(sizes, shape, like.device).clamp(max=length)
        start = (torch.rand(shape, device=like.device) * (length - size + 1)).floor()
        pixels = torch.arange(length, device=like.device)
        return (pixels >= start) & (pixels < start + size)


class BlindMargins(Margins, Noise):
    """Loses the returns within this many pixels of each side."""

    def __init__(
        self, *, top: int = 0, bottom: int = 0, left: int = 0, right: int = 0, fill: float | None = None
    ) -> None:
        super().__init__(top=top, bottom=bottom, left=left, right=right)
        self.fill = checks.fill(fill)

    def _spoil(self, reading: Reading) -> Reading:
        rows, columns = self._window(reading.value)
        row, column = (torch.arange(size, device=reading.value.device) for size in image_size(self, reading.value))
        blind = ((row < rows.start) | (row >= rows.stop))[:, None] | (column < columns.start) | (column >= columns.stop)
        return lose(reading, reading.valid & blind, self.fill)
