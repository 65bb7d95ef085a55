"""Errors in the values of returns."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from torchray import checks
from torchray.clock import State, Tick
from torchray.errors import TorchrayError
from torchray.module import by_row, by_rows, differentiated
from torchray.nn.stage import Stage, need_image, need_whole
from torchray.reading import FRACTIONS, NUMBERS, VECTORS, Description, Reading

Band = tuple[float, float] | None


class Noise(Stage):
    """Spoils each frame on its own. It may take returns away, and never adds one."""

    simulated = True
    stateless: ClassVar[bool] = True
    # Whether its settings are lengths, whether it loses returns, and whether it needs rows and columns.
    metric, loses, on_images = True, False, False
    band: Band = None
    fill: float | None = None

    def bind(self, description: Description) -> Description:
        name = type(self).__name__
        (need_image if self.on_images else need_whole)(self, description)
        if description.quantity in (*NUMBERS, *FRACTIONS, *VECTORS) or (
            description.unit != "m" and (self.metric or self.band)
        ):
            raise TorchrayError(
                f"{name} needs a measurement in metres, but an earlier stage has changed it; "
                "put it before Normalize, and before modules of your own that rescale"
            )
        if self.loses and self.fill is None and description.miss is None:
            raise TorchrayError(f"after an earlier stage, a miss has no one value for {name} to write; give it a fill")
        return description

    def returns(self, reading: Reading) -> Tensor:
        """Those within the band."""
        if self.band is None:
            return reading.valid
        return reading.valid & (reading.value >= self.band[0]) & (reading.value <= self.band[1])


def checked_band(band: Band) -> Band:
    """Either end may be infinite."""
    if band is None:
        return None
    ends = band if isinstance(band, tuple | list) else ()
    if len(ends) != 2 or not all(isinstance(end, int | float) for end in ends) or not band[0] <= band[1]:
        raise TorchrayError(f"band must be a pair (low, high) with low <= high; got {band!r}")
    return float(band[0]), float(band[1])


def depth_of(reading: Reading) -> Tensor:
    """A camera's depth, even if it measures range. Any other sensor's measurement."""
    is_range = reading.description.quantity == "range" and "cosine" in reading.pixels
    return reading.output("depth") if is_range else reading.value


def _rounded(x: Tensor, resolution: float) -> Tensor:
    """Gradients pass straight through."""
    rounded = (x.detach() * (1 / resolution)).round_().mul_(resolution)
    return rounded + (x - x.detach()) if differentiated(x) else rounded


class RangeNoise(Noise):
    """Gaussian noise on the returns within `band`, of deviation sigma + linear * |x| + quadratic * x**2."""

    def __init__(self, sigma: float = 0.0, *, linear: float = 0.0, quadratic: float = 0.0, band: Band = None) -> None:
        super().__init__()
        self.sigma = checks.number("sigma", sigma, least=0)
        self.linear = checks.number("linear", linear, least=0)
        self.quadratic = checks.number("quadratic", quadratic, least=0)
        self.band = checked_band(band)

    def step(self, reading: Reading, tick: Tick) -> Reading:
        value, noisy = reading.value, self.returns(reading)
        size = torch.where(noisy, value, 0).abs()
        error = tick.normal(*value.shape[1:]) * (self.sigma + size * (self.linear + size * self.quadratic))
        return reading.replace(value=torch.where(noisy, value + error, value))


class DriftingBias(Noise):
    """Adds offset + gain * x to all of an environment's returns: Gaussians of the deviations `sigma` and `linear`.

    They are drawn at a reset, and then wander, keeping 1 / e of their value over `frames`. That may be infinite.
    """

    stateless = False

    def __init__(self, sigma: float = 0.0, *, linear: float = 0.0, frames: float) -> None:
        super().__init__()
        self.sigma, self.linear = checks.number("sigma", sigma, least=0), checks.number("linear", linear, least=0)
        self.frames = math.inf if frames == math.inf else checks.positive("frames", frames)

    def bind(self, description: Description) -> Description:
        self.errors = State([2])
        return super().bind(description)

    def step(self, reading: Reading, tick: Tick) -> Reading:
        value, drawn, kept = reading.value, tick.normal(2), math.exp(-1 / self.frames)
        wandered = kept * tick.recall(self.errors) + math.sqrt(1 - kept**2) * drawn
        offset, gain = tick.keep(self.errors, by_rows(tick.frame == 0, drawn, wandered)).unbind(1)
        biased = value * by_row(1 + self.linear * gain, value) + by_row(self.sigma * offset, value)
        return reading.replace(value=torch.where(reading.valid, biased, value))


class Quantize(Noise):
    """Rounds returns to multiples of `resolution`."""

    pointwise = True

    def __init__(self, resolution: float) -> None:
        super().__init__()
        self.resolution = checks.positive("resolution", resolution)

    def step(self, reading: Reading, tick: Tick) -> Reading:
        return reading.replace(
            value=torch.where(reading.valid, _rounded(reading.value, self.resolution), reading.value)
        )


class StereoNoise(Noise):
    """A stereo camera measures the disparity focal_length * baseline / depth, so its error grows as depth squared.

    `focal_length` is in pixels at the resolution that the real camera matches at. The disparity gets Gaussian noise of
    `sigma` pixels and is rounded to `resolution` pixels. A return whose disparity is not in (0, max_disparity] is lost.
    """

    loses = True

    def __init__(
        self,
        *,
        focal_length: float,
        baseline: float,
        sigma: float,
        resolution: float = 1 / 32,
        max_disparity: float = 1e9,
    ) -> None:
        super().__init__()
        self.focal_length = checks.positive("focal_length", focal_length)
        self.baseline = checks.positive("baseline", baseline)
        self.sigma, self.resolution = checks.number("sigma", sigma, least=0), checks.positive("resolution", resolution)
        self.max_disparity = checks.positive("max_disparity", max_disparity)

    def step(self, reading: Reading, tick: Tick) -> Reading:
        value, valid, depth = reading.value, reading.valid, depth_of(reading)
        scale = self.focal_length * self.baseline
        # What is thrown away may be infinite, but its derivative must not be.
        exact = (torch.where(valid, depth, 1) if differentiated(value) else depth).reciprocal() * scale
        disparity = _rounded(exact.add(tick.normal(*value.shape[1:]), alpha=self.sigma), self.resolution)
        matched = valid & (disparity > 0) & (disparity <= self.max_disparity)
        measured = disparity.clamp(min=self.resolution).reciprocal() * scale
        if depth is not value:
            measured = measured / torch.where(matched, reading.pixels["cosine"], 1)
        return reading.replace(value=torch.where(matched, measured, value)).lose(valid & ~matched)
