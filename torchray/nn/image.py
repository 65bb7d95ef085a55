"""Stages on the last two axes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchray import checks, limits
from torchray.errors import TorchrayError
from torchray.nn.clock import Tick
from torchray.nn.stage import Reading, Stage, image_size


class Margins(Stage):
    def __init__(self, *, top: int = 0, bottom: int = 0, left: int = 0, right: int = 0) -> None:
        super().__init__()
        self.top, self.bottom = checks.whole("top", top), checks.whole("bottom", bottom)
        self.left, self.right = checks.whole("left", left), checks.whole("right", right)

    def _window(self, x: Tensor) -> tuple[slice, slice]:
        height, width = image_size(self, x)
        for sides, taken, size, unit in (
            (f"top={self.top} and bottom={self.bottom}", self.top + self.bottom, height, "rows"),
            (f"left={self.left} and right={self.right}", self.left + self.right, width, "columns"),
        ):
            if taken >= size:
                raise TorchrayError(
                    f"{type(self).__name__} with {sides} leaves none of the image's {size} {unit}; "
                    f"these are pixels to remove, so make them add up to less than {size}"
                )
        return slice(self.top, height - self.bottom), slice(self.left, width - self.right)


class Crop(Margins):
    """Removes this many pixels from each side."""

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = self._window(x)
        return x[..., rows, columns]

    def _step(self, reading: Reading, tick: Tick) -> Reading:
        return Reading(self(reading.value), self.forward(reading.valid), reading.miss)


class Resize(Stage):
    """Samples at half-pixel centres, with no antialiasing. A pixel is valid if all that it is made from are."""

    def __init__(self, height: int, width: int, *, mode: str = "bilinear") -> None:
        super().__init__()
        self.height, self.width = checks.whole("height", height, least=1), checks.whole("width", width, least=1)
        limits.check(f"an image of {height} x {width} pixels", self.height * self.width, "rays")
        self.mode = checks.choice("mode", mode, ("bilinear", "nearest"))

    def forward(self, x: Tensor) -> Tensor:
        height, width = image_size(self, x)
        if self.mode == "nearest":
            rows, columns = (
                (2 * torch.arange(new, device=x.device) + 1) * old // (2 * new)
                for old, new in ((height, self.height), (width, self.width))
            )
            return x.index_select(-2, rows).index_select(-1, columns)
        resized = F.interpolate(x.reshape(-1, 1, height, width), (self.height, self.width), mode="bilinear")
        return resized.reshape(*x.shape[:-2], self.height, self.width)

    def _step(self, reading: Reading, tick: Tick) -> Reading:
        # A weight that should be zero can round to about 1e-7.
        return Reading(self(reading.value), self.forward((~reading.valid).float()) < 1e-5, reading.miss)


class GaussianBlur(Stage):
    """A square kernel of odd `size`. The border is mirrored without repeating its edge."""

    def __init__(self, size: int, *, sigma: float) -> None:
        super().__init__()
        self.size, self.sigma = limits.passes("size", size), checks.positive("sigma", sigma)
        if size % 2 == 0:
            raise TorchrayError(f"size must be odd, so that the blur has a centre; got {size}")
        weights = [math.exp(-0.5 * ((i - size // 2) / self.sigma) ** 2) for i in range(size)]
        self._weights = tuple(weight / sum(weights) for weight in weights)

    def forward(self, x: Tensor) -> Tensor:
        height, width = image_size(self, x)
        reach = self.size // 2
        if reach >= min(height, width):
            raise TorchrayError(
                f"a blur of size {self.size} does not fit an image of {height} x {width}; use a smaller one"
            )
        # Sums of slices, unlike a convolution, stay float32 under autocast and TF32.
        blurred = x
        for axis, length in ((-2, height), (-1, width)):
            # Inductor vectorises this, and not a reflecting pad.
            before, after = (blurred.narrow(axis, start, reach).flip(axis) for start in (1, length - 1 - reach))
            blurred = torch.cat([before, blurred, after], axis)
            total = blurred.narrow(axis, 0, length) * self._weights[0]
            for start in range(1, self.size):
                total = total.add(blurred.narrow(axis, start, length), alpha=self._weights[start])
            blurred = total
        return blurred
