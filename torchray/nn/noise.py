"""Errors in the values of returns."""

import torch
from torch import Tensor

from torchray import checks
from torchray.errors import TorchrayError
from torchray.nn.stage import Noise, Reading

Band = tuple[float, float] | None


def checked_band(band: Band) -> Band:
    """Either end may be infinite."""
    if band is None:
        return None
    ends = band if isinstance(band, tuple | list) else ()
    if len(ends) != 2 or not all(isinstance(end, int | float) for end in ends) or not band[0] <= band[1]:
        raise TorchrayError(f"band must be a pair (low, high) with low <= high; got {band!r}")
    return float(band[0]), float(band[1])


def returns_in(band: Band, reading: Reading) -> Tensor:
    value, valid, _ = reading
    return valid if band is None else valid & (value >= band[0]) & (value <= band[1])


def _rounded(x: Tensor, resolution: float) -> Tensor:
    """Gradients pass straight through."""
    rounded = (x / resolution).round() * resolution
    return rounded.detach() + (x - x.detach()) if x.requires_grad else rounded


class RangeNoise(Noise):
    """Gaussian noise on the returns within `band`, of deviation sigma + linear * |x| + quadratic * x**2."""

    def __init__(self, sigma: float = 0.0, *, linear: float = 0.0, quadratic: float = 0.0, band: Band = None) -> None:
        super().__init__()
        self.sigma = checks.number("sigma", sigma, least=0)
        self.linear = checks.number("linear", linear, least=0)
        self.quadratic = checks.number("quadratic", quadratic, least=0)
        self.band = checked_band(band)

    def _spoil(self, reading: Reading) -> Reading:
        value, noisy = reading.value, returns_in(self.band, reading)
        size = torch.where(noisy, value, 0).abs()
        error = torch.randn_like(value) * (self.sigma + size * (self.linear + size * self.quadratic))
        return Reading(torch.where(noisy, value + error, value), reading.valid, reading.miss)


class Quantize(Noise):
    """Rounds returns to multiples of `resolution`."""

    _pointwise = True

    def __init__(self, resolution: float) -> None:
        super().__init__()
        self.resolution = checks.positive("resolution", resolution)

    def _spoil(self, reading: Reading) -> Reading:
        value, valid, miss = reading
        return Reading(torch.where(valid, _rounded(value, self.resolution), value), valid, miss)


class StereoNoise(Noise):
    """A stereo camera measures the disparity focal_length * baseline / depth, so its error grows as depth squared.

    `focal_length` is in pixels at the resolution that the real camera matches at. The disparity gets Gaussian noise of
    `sigma` pixels and is rounded to `resolution` pixels. A return whose disparity is not in (0, max_disparity] is lost.
    """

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
        self.focal_length, self.baseline = (
            checks.positive("focal_length", focal_length),
            checks.positive("baseline", baseline),
        )
        self.sigma, self.resolution = checks.number("sigma", sigma, least=0), checks.positive("resolution", resolution)
        self.max_disparity = checks.positive("max_disparity", max_disparity)

    def _spoil(self, reading: Reading) -> Reading:
        value, valid, miss = reading
        scale = self.focal_length * self.baseline
        disparity = _rounded(
            scale / torch.where(valid, value, 1) + self.sigma * torch.randn_like(value), self.resolution
        )
        matched = valid & (disparity > 0) & (disparity <= self.max_disparity)
        return Reading(
            torch.where(matched, scale / torch.where(matched, disparity, 1), value.masked_fill(valid, miss)),
            matched,
            miss,
        )
