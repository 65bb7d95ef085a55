"""What a stereo camera gets wrong about where things are in its image."""

import math

import torch
from torch import Tensor

from torchray import checks
from torchray.clock import Tick
from torchray.errors import TorchrayError
from torchray.nn.holes import NEAREST
from torchray.nn.noise import Noise, depth_of
from torchray.nn.stage import need_image
from torchray.reading import IDS, Description, Optics, Reading

# Of a reading's `pixels`, those that tell of the surface that was hit. The others tell of the ray.
OF_SURFACE = (*IDS, "label", "normal", "intensity", "signal")
# A shift that is rarer than this is never drawn.
RARE = 1e-4


class StereoShadows(Noise):
    """Loses what a second imager, `baseline` to the right, cannot see: a band left of near objects and of the image.

    The focal length is the camera's, through crops and resizes. For a reading that has none, give `focal_length` in its
    pixels; unless the stage is `optional`, which then leaves that reading as it is.
    """

    loses = True

    def __init__(
        self, baseline: float, *, focal_length: float | None = None, optional: bool = False, fill: float | None = None
    ) -> None:
        super().__init__()
        self.baseline = checks.positive("baseline", baseline)
        if self.baseline > 2:
            raise TorchrayError(f"baseline is in metres, such as 0.05; got {baseline!r}")
        self.focal_length = None if focal_length is None else checks.positive("focal_length", focal_length)
        self.optional, self.fill = bool(optional), checks.fill(fill)

    def bind(self, description: Description) -> Description:
        need_image(self, description)
        if description.optics is not None and self.focal_length is not None:
            raise TorchrayError("StereoShadows takes the focal length from this camera's lens; leave focal_length out")
        if description.optics is None and self.focal_length is None and not self.optional:
            raise TorchrayError(
                "StereoShadows needs the image of a camera with a Pinhole that is no fisheye, before any module of "
                "your own that moves its pixels. For another image, give focal_length in its pixels"
            )
        return super().bind(description)

    def step(self, reading: Reading, tick: Tick) -> Reading:
        optics = reading.description.optics if self.focal_length is None else Optics(self.focal_length, 0.0)
        if optics is None:
            return reading
        valid, depth = reading.valid, depth_of(reading).detach()
        columns = torch.arange(valid.shape[-1], dtype=depth.dtype, device=depth.device) + (optics.left + 0.5)
        # Where each pixel lies in the right image. A miss is infinitely far, and hides nothing.
        inverse = torch.where(valid, depth.clamp(min=NEAREST).reciprocal_(), 0)
        there = torch.add(columns, inverse, alpha=-optics.focal_length * self.baseline)
        # Below zero if a pixel on its right lies further left there, or if it lies outside that image.
        room = (_least_to_the_right(there) - there).clamp_(max=there)
        return reading.lose(valid & (room < 0), self.fill)


def _least_to_the_right(x: Tensor) -> Tensor:
    """By windows that double, which are vectorised; `cummin` takes four times as long."""
    passes = math.ceil(math.log2(x.shape[-1]))
    x = torch.nn.functional.pad(x, (0, 2**passes - 1), value=math.inf)
    for shift in (2**n for n in range(passes)):
        x = torch.minimum(x[..., :-shift], x[..., shift:])
    return x


class LateralJitter(Noise):
    """Each return takes the measurement of a pixel nearby, at a Gaussian offset of `sigma` pixels along each axis.

    The offset is rounded, so no value lies between two surfaces. A return that lands on a miss is lost.
    """

    loses = True

    def __init__(self, sigma: float, *, fill: float | None = None) -> None:
        super().__init__()
        self.sigma, self.fill = checks.number("sigma", sigma, least=0, most=8), checks.fill(fill)
        # The chances that a shift is less than 1, 2, ... pixels.
        within = [math.erf((n + 0.5) / (self.sigma * 2**0.5)) for n in range(32 if self.sigma else 0)]
        self._within = tuple(chance for chance in within if chance < 1 - RARE)

    def bind(self, description: Description) -> Description:
        need_image(self, description)
        return super().bind(description)

    def step(self, reading: Reading, tick: Tick) -> Reading:
        if not self._within:
            return reading
        value, valid, depth = reading.value, reading.valid, depth_of(reading)
        rows, columns = (self._drawn(tick, valid, axis) for axis in (-2, -1))
        sources = columns.add_(rows, alpha=valid.shape[-1]).long().flatten(-2)

        def moved(x: Tensor) -> Tensor:
            return x.flatten(-2).gather(-1, sources).view(x.shape)

        # One gather moves the mask along with the values.
        taken = moved(torch.where(valid, depth, math.inf))
        lost = valid & (taken == math.inf)
        if depth is not value:
            taken = taken.nan_to_num(posinf=0) / torch.where(valid, reading.pixels["cosine"], 1)
        pixels = {name: reading.each_axis(moved, x) if name in OF_SURFACE else x for name, x in reading.pixels.items()}
        return reading.replace(value=torch.where(valid, taken, value), pixels=pixels).lose(lost, self.fill)

    def _drawn(self, tick: Tick, like: Tensor, axis: int) -> Tensor:
        """Each pixel's source along an axis. In floats, which count exactly as far as a sensor may have rays."""
        bits, length = tick.dice.bits(like.shape[1:]).float(), like.shape[axis]
        place = torch.arange(length, dtype=torch.float32, device=like.device).view(length, *[1] * (-1 - axis))
        for chance in self._within:
            place = (bits * (2.0**-32 / chance)).round_().clamp_(-1, 1).add_(place)
        return place.clamp_(0, length - 1)
