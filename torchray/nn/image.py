"""Stages on the last two axes: a camera's rows and columns, or a LiDAR's rings and columns."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchray import checks, limits
from torchray.clock import Tick
from torchray.errors import TorchrayError
from torchray.nn.stage import Stage, need_image
from torchray.reading import Description, Optics, Reading


class Margins(Stage):
    stateless = True

    def __init__(self, *, top: int = 0, bottom: int = 0, left: int = 0, right: int = 0) -> None:
        super().__init__()
        self.top, self.bottom = checks.whole("top", top), checks.whole("bottom", bottom)
        self.left, self.right = checks.whole("left", left), checks.whole("right", right)

    def bind(self, description: Description) -> Description:
        height, width = need_image(self, description)
        for sides, taken, size, unit in (
            (f"top={self.top} and bottom={self.bottom}", self.top + self.bottom, height, "rows"),
            (f"left={self.left} and right={self.right}", self.left + self.right, width, "columns"),
        ):
            if taken >= size:
                raise TorchrayError(
                    f"{type(self).__name__} with {sides} leaves none of the image's {size} {unit}; "
                    f"these are pixels to remove, so make them add up to less than {size}"
                )
        return super().bind(description)

    def within(self, x: Tensor) -> Tensor:
        return x[..., self.top : x.shape[-2] - self.bottom, self.left : x.shape[-1] - self.right]


class Crop(Margins):
    """Removes this many pixels from each side."""

    def bind(self, description: Description) -> Description:
        optics = super().bind(description).optics
        return description.replace(optics=optics and Optics(optics.focal_length, optics.left + self.left))

    def step(self, reading: Reading, tick: Tick) -> Reading:
        return reading.map(self.within)


class Resize(Stage):
    """Samples at half-pixel centres, with no antialiasing. A pixel is valid if all that it is made from are."""

    stateless = True

    def __init__(self, height: int, width: int, *, mode: str = "bilinear") -> None:
        super().__init__()
        self.height, self.width = checks.whole("height", height, least=1), checks.whole("width", width, least=1)
        limits.check(f"an image of {height} x {width} pixels", self.height * self.width, "rays")
        self.mode = checks.choice("mode", mode, ("bilinear", "nearest"))

    def bind(self, description: Description) -> Description:
        zoom, optics = self.width / need_image(self, description)[1], description.optics
        return description.replace(optics=optics and Optics(optics.focal_length * zoom, optics.left * zoom))

    def step(self, reading: Reading, tick: Tick) -> Reading:
        return _unit_normals(reading.map(self._resize))

    def _resize(self, x: Tensor) -> Tensor:
        height, width = x.shape[-2:]
        if self.mode == "bilinear" and x.dtype == torch.bool:
            # A weight that should be zero can round to about 1e-7.
            return self._resize((~x).float()) < 1e-5
        if self.mode == "bilinear" and x.is_floating_point():
            resized = F.interpolate(x.reshape(-1, 1, height, width), (self.height, self.width), mode="bilinear")
            return resized.reshape(*x.shape[:-2], self.height, self.width)
        rows, columns = (
            (2 * torch.arange(new, device=x.device) + 1) * old // (2 * new)
            for old, new in ((height, self.height), (width, self.width))
        )
        return x.index_select(-2, rows).index_select(-1, columns)


class GaussianBlur(Stage):
    """A square kernel of odd `size`. The border is mirrored without repeating its edge.

    Misses are blurred in at their value. A pixel is valid if all that it is made from are.
    """

    stateless = True

    def __init__(self, size: int, *, sigma: float) -> None:
        super().__init__()
        self.size, self.sigma = limits.passes("size", size), checks.positive("sigma", sigma)
        if size % 2 == 0:
            raise TorchrayError(f"size must be odd, so that the blur has a centre; got {size}")
        weights = [math.exp(-0.5 * ((i - size // 2) / self.sigma) ** 2) for i in range(size)]
        self._weights = tuple(weight / sum(weights) for weight in weights)

    def bind(self, description: Description) -> Description:
        height, width = need_image(self, description)
        if self.size // 2 >= min(height, width):
            raise TorchrayError(
                f"a blur of size {self.size} does not fit an image of {height} x {width}; use a smaller one"
            )
        return description

    def step(self, reading: Reading, tick: Tick) -> Reading:
        pixels = {
            name: reading.each_axis(self._blur, x) if name == "normal" else x for name, x in reading.pixels.items()
        }
        return _unit_normals(
            reading.replace(value=self._blur(reading.value), valid=self._blur(reading.valid), pixels=pixels)
        )

    def _blur(self, x: Tensor) -> Tensor:
        """Sums of slices, unlike a convolution, stay float32 under autocast and TF32."""
        if x.dtype == torch.bool and torch.compiler.is_compiling():
            return self._sum((~x).float(), [1.0] * self.size) == 0
        return self._sum(x, self._weights)

    def _sum(self, x: Tensor, weights: Sequence[float]) -> Tensor:
        reach = self.size // 2
        for axis in (-2, -1):
            length = x.shape[axis]
            # Inductor vectorises this, and not a reflecting pad.
            before, after = (x.narrow(axis, start, reach).flip(axis) for start in (1, length - 1 - reach))
            padded = torch.cat([before, x, after], axis)
            parts = [padded.narrow(axis, start, length) for start in range(self.size)]
            x = parts[0] if x.dtype == torch.bool else parts[0] * weights[0]
            for part, weight in zip(parts[1:], weights[1:], strict=True):
                x = x & part if x.dtype == torch.bool else x.add(part, alpha=weight)
        return x


def _unit_normals(reading: Reading) -> Reading:
    if "normal" not in reading.pixels:
        return reading
    return reading.replace(pixels={**reading.pixels, "normal": F.normalize(reading.pixels["normal"], dim=-1)})
