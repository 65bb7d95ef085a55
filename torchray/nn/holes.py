"""Lost returns. They become invalid, and read as `fill`, or without one as the sensor's misses do."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchray import checks, limits
from torchray.clock import Tick
from torchray.nn.image import Margins
from torchray.nn.noise import Band, Noise, checked_band, depth_of
from torchray.nn.stage import need_image, whole_range
from torchray.reading import Description, Reading

# Stands in for a depth of zero, which has no inverse.
NEAREST = 1e-4


class Dropout(Noise):
    """Loses each return within `band` with this probability."""

    metric, loses = False, True

    def __init__(self, probability: float, *, band: Band = None, fill: float | None = None) -> None:
        super().__init__()
        self.probability = checks.probability("probability", probability)
        self.band, self.fill = checked_band(band), checks.fill(fill)

    def step(self, reading: Reading, tick: Tick) -> Reading:
        return reading.lose(self.returns(reading) & tick.chance(self.probability, *reading.value.shape[1:]), self.fill)


class EdgeHoles(Noise):
    """Loses returns within `width` pixels of an edge, each with this probability.

    An edge lies between two neighbours of which one is a miss, or that differ by more than `threshold` beyond what
    the slope on either side of them explains. So a plane has none, however low the angle that it is seen at.
    """

    loses = True

    def __init__(
        self, threshold: float, *, probability: float = 1.0, width: int = 1, fill: float | None = None
    ) -> None:
        super().__init__()
        self.threshold = checks.positive("threshold", threshold)
        self.probability = checks.probability("probability", probability)
        self.width, self.fill = limits.passes("width", width), checks.fill(fill)

    def bind(self, description: Description) -> Description:
        need_image(self, description)
        return super().bind(description)

    def step(self, reading: Reading, tick: Tick) -> Reading:
        valid, depth = reading.valid, depth_of(reading).detach()
        # Across an image, a plane's inverse depth is linear, as its height is across a scan.
        inverse = reading.description.quantity != "height"
        level = depth.reciprocal().clamp_(-1 / NEAREST, 1 / NEAREST) if inverse else depth
        level, near_edge = torch.where(valid, level, 0), torch.zeros_like(depth)
        for axis in (-2, -1):
            gaps = depth.shape[axis] - 1
            if gaps:
                slopes = _padded(level.diff(dim=axis), axis, 1)
                before, step, after = (slopes.narrow(axis, start, gaps) for start in range(3))
                unexplained = torch.minimum(step.abs(), torch.minimum((step - before).abs_(), (step - after).abs_()))
                limit = level.narrow(axis, 0, gaps) * level.narrow(axis, 1, gaps) if inverse else torch.ones_like(step)
                edge = unexplained > limit.abs_().mul_(self.threshold)
                first, second = valid.narrow(axis, 0, gaps), valid.narrow(axis, 1, gaps)
                # As floats, because Inductor cannot compile the padding of a computed mask.
                edges = _padded((first ^ second | first & edge).to(depth.dtype), axis, self.width)
                for start in range(2 * self.width):
                    near_edge += edges.narrow(axis, start, gaps + 1)
        return reading.lose(valid & (near_edge > 0) & tick.chance(self.probability, *valid.shape[1:]), self.fill)


def _padded(x: Tensor, axis: int, width: int) -> Tensor:
    return F.pad(x, [0, 0] * (axis == -2) + [width, width])


class Patches(Noise):
    """Blanks up to `count` rectangles per environment, each present with this probability and placed uniformly.

    `height` and `width` are pixels, or ranges (low, high). A patch covers the "returns" within `band`, the "misses"
    (which stay invalid), or "all" of these.
    """

    metric, loses = False, True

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
        self.count = limits.passes("count", count, least=0)
        self.probability = checks.probability("probability", probability)
        self.height, self.width = whole_range("height", height, least=1), whole_range("width", width, least=1)
        self.on = checks.choice("on", on, ("returns", "misses", "all"))
        self.band, self.fill = checked_band(band), checks.fill(fill)

    def bind(self, description: Description) -> Description:
        need_image(self, description)
        return super().bind(description)

    def step(self, reading: Reading, tick: Tick) -> Reading:
        valid, (height, width) = reading.valid, reading.valid.shape[-2:]
        rows, columns = self._stretches(self.height, height, tick), self._stretches(self.width, width, tick)
        rows = rows & tick.chance(self.probability, self.count, 1)
        covered = (rows[..., None] & columns[..., None, :]).any(1)
        covered = covered.reshape(valid.shape[0], *[1] * (valid.dim() - 3), height, width)
        returns = self.returns(reading)
        return reading.lose(
            covered & {"returns": returns, "misses": ~valid, "all": returns | ~valid}[self.on], self.fill
        )

    def _stretches(self, sizes: tuple[int, int], length: int, tick: Tick) -> Tensor:
        """Masks [envs, count, length] of one run of pixels each."""
        size = tick.whole(*sizes, self.count, 1).clamp(max=length)
        start = (tick.uniform(self.count, 1) * (length - size + 1)).floor()
        pixels = torch.arange(length, device=size.device)
        return (pixels >= start) & (pixels < start + size)


class BlindMargins(Margins, Noise):
    """Loses the returns within this many pixels of each side."""

    metric, loses = False, True

    def __init__(
        self, *, top: int = 0, bottom: int = 0, left: int = 0, right: int = 0, fill: float | None = None
    ) -> None:
        super().__init__(top=top, bottom=bottom, left=left, right=right)
        self.fill = checks.fill(fill)

    def step(self, reading: Reading, tick: Tick) -> Reading:
        blind = reading.valid.new_ones(reading.valid.shape[-2:])
        self.within(blind).fill_(False)
        return reading.lose(reading.valid & blind, self.fill)
