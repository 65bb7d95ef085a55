"""What a stereo camera gets wrong about where things are in its image."""

import math
from typing import Any

import torch

from torchray import checks, stereo_ops
from torchray.clock import Tick
from torchray.errors import TorchrayError
from torchray.nn.holes import NEAREST
from torchray.nn.noise import Noise, depth_of
from torchray.nn.stage import need_image
from torchray.reading import IDS, Description, Optics, Reading
from torchray_kernels.reference.stereo import sources

# Of a reading's `pixels`, those that tell of the surface that was hit. The others tell of the ray.
OF_SURFACE = (*IDS, "label", "normal", "intensity", "signal")
# A shift that is rarer than this is never drawn.
RARE = 1e-4


class StereoShadows(Noise):
    """Loses what a second imager, `baseline` to the right, cannot see: a band left of near objects and of the image.

    The focal length is the camera's, through crops and resizes. For a reading that has none, give `focal_length` in its
    pixels; unless the stage is `optional`, which then leaves that reading as it is.
    """

    loses = stores_mask = True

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
        numbers = optics.focal_length * self.baseline, optics.left + 0.5, NEAREST, _fill(self, reading)
        value, valid = stereo_ops.shadow(reading.value, reading.valid, depth_of(reading), *numbers)
        return reading.replace(value=value, valid=valid)


class LateralJitter(Noise):
    """Each return takes the measurement of a pixel nearby, at a Gaussian offset of `sigma` pixels along each axis.

    The offset is rounded, so no value lies between two surfaces. A return that lands on a miss is lost.
    """

    loses = stores_mask = on_images = True

    def __init__(self, sigma: float, *, fill: float | None = None) -> None:
        super().__init__()
        self.sigma, self.fill = checks.number("sigma", sigma, least=0, most=8), checks.fill(fill)
        # The chances that a shift is less than 1, 2, ... pixels.
        within = [math.erf((n + 0.5) / (self.sigma * 2**0.5)) for n in range(32 if self.sigma else 0)]
        self._limits = tuple(round(chance * 2**15) for chance in within if chance < 1 - RARE)

    def step(self, reading: Reading, tick: Tick) -> Reading:
        if not self._limits:
            return reading
        depth, fill, bits = depth_of(reading), _fill(self, reading), tick.dice.bits(reading.valid.shape[1:])
        value, valid = stereo_ops.jitter(depth, reading.valid, bits, self._limits, fill)
        if depth is not reading.value:
            ranges = torch.where(valid, value, 0) / torch.where(valid, reading.pixels["cosine"], 1)
            value = torch.where(valid, ranges, reading.value.masked_fill(reading.valid, fill))
        surface = {name: x for name, x in reading.pixels.items() if name in OF_SURFACE}
        if surface:
            index = sources(bits, self._limits)
            for name, part in surface.items():
                surface[name] = reading.each_axis(lambda x: x.flatten(-2).gather(-1, index).view(x.shape), part)
        return reading.replace(value=value, valid=valid, pixels={**reading.pixels, **surface})


def _fill(stage: Noise, reading: Reading) -> float:
    fill: Any = reading.description.miss if stage.fill is None else stage.fill
    return float(fill)
