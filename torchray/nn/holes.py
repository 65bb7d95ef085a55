"""Lost returns. They become invalid, and read as `fill`, or without one as the sensor's misses do."""

import torch
from torch import Tensor

from torchray import checks, limits
from torchray.clock import Tick
from torchray.errors import TorchrayError
from torchray.ledger import stored_mask
from torchray.nn.image import Margins
from torchray.nn.noise import Band, Noise, checked_band, depth_of
from torchray.nn.stage import whole_range
from torchray.reading import Reading

# Stands in for a depth of zero, which has no inverse.
NEAREST = 1e-4
# Stands in for a miss: a step to it passes any threshold.
FAR_OFF = 1e18


class Dropout(Noise):
    """Loses each return within `band` with this probability."""

    metric, loses = False, True

    def __init__(self, probability: float, *, band: Band = None, fill: float | None = None) -> None:
        super().__init__()
        self.probability = checks.probability("probability", probability)
        self.band, self.fill = checked_band(band), checks.fill(fill)

    def step(self, reading: Reading, tick: Tick) -> Reading:
        return reading.lose(self.returns(reading) & tick.chance(self.probability, *reading.value.shape[1:]), self.fill)


class WeakReturns(Noise):
    """Loses returns from beyond reach * sqrt(reflectivity * cos(angle) / at), by their true distance.

    A datasheet gives that `reach` `at` a reflectivity, mostly 0.1. With `spread`, each return's limit is multiplied by
    the exponential of a Gaussian of that deviation, so returns thin out around it.
    """

    metric, loses, needs = False, True, ("signal",)

    def __init__(self, reach: float, *, at: float = 0.1, spread: float = 0.0, fill: float | None = None) -> None:
        super().__init__()
        self.reach, self.at = checks.positive("reach", reach), checks.positive("at", at, most=1)
        self.spread, self.fill = checks.number("spread", spread, least=0, most=1), checks.fill(fill)

    def step(self, reading: Reading, tick: Tick) -> Reading:
        if "signal" not in reading.pixels:
            raise TorchrayError(
                "WeakReturns needs to know what each ray hit; put it in a Pipeline, before Flatten, before sensors are "
                "joined, and before modules of your own that mix elements"
            )
        signal = reading.pixels["signal"]
        if self.spread:
            signal = signal * (tick.normal(*signal.shape[1:]) * (2 * self.spread)).exp_()
        return reading.lose(reading.valid & (signal < self.at / self.reach**2), self.fill)


class EdgeHoles(Noise):
    """Loses returns within `width` pixels of an edge, each with this probability.

    An edge lies between two neighbours of which one is a miss, or that differ by more than `threshold` beyond what
    the slope on either side of them explains. So a plane has none, however low the angle that it is seen at.
    """

    loses = stores_mask = on_images = True

    def __init__(
        self, threshold: float, *, probability: float = 1.0, width: int = 1, fill: float | None = None
    ) -> None:
        super().__init__()
        self.threshold = checks.positive("threshold", threshold)
        self.probability = checks.probability("probability", probability)
        self.width, self.fill = limits.passes("width", width), checks.fill(fill)

    def step(self, reading: Reading, tick: Tick) -> Reading:
        valid, depth = reading.valid, depth_of(reading).detach()
        # Across an image, a plane's inverse depth is linear, as its height or depth is across parallel rays.
        inverse = reading.description.quantity != "height" and not reading.description.parallel
        level = depth.reciprocal().clamp_(-1 / NEAREST, 1 / NEAREST) if inverse else depth
        level = torch.where(valid, level, -FAR_OFF)
        # In floats throughout, which both eager and compiled code take many at a time.
        worst = torch.maximum(self._excess(level, -2, inverse), self._excess(level, -1, inverse))
        left = reading.lose(valid & (worst > 0) & tick.chance(self.probability, *valid.shape[1:]), self.fill)
        return left.replace(valid=stored_mask(left.valid))

    def _excess(self, level: Tensor, axis: int, inverse: bool) -> Tensor:
        """By how much the worst step near each pixel, along one axis, passes the threshold."""
        length, gaps = level.shape[axis], level.shape[axis] + 2 * self.width - 1
        ends = [level.narrow(axis, end, 1) for end in (0, length - 1)]
        padded = torch.cat([ends[0]] * (self.width + 1) + [level] + [ends[1]] * (self.width + 1), axis)
        slopes = padded.diff(dim=axis)
        before, step, after = (slopes.narrow(axis, start, gaps) for start in range(3))
        excess = torch.minimum(step.abs(), torch.minimum((step - before).abs_(), (step - after).abs_()))
        # A step in depth is one in its inverse, times both depths.
        scale = (
            (padded.narrow(axis, 1, gaps) * padded.narrow(axis, 2, gaps)).abs_().clamp_(max=NEAREST**-2)
            if inverse
            else 1
        )
        excess = excess.sub_(scale, alpha=self.threshold)
        worst = excess.narrow(axis, 0, length)
        for start in range(1, 2 * self.width):
            worst = torch.maximum(worst, excess.narrow(axis, start, length))
        return worst


class Patches(Noise):
    """Blanks up to `count` rectangles per environment, each present with this probability and placed uniformly.

    `height` and `width` are pixels, or ranges (low, high). A patch covers the "returns" within `band`, the "misses"
    (which stay invalid), or "all" of these.
    """

    metric, loses, on_images = False, True, True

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
