"""Stages that fit a reading to a policy's input."""

import math

from torch import Tensor

from torchray import checks
from torchray.errors import TorchrayError
from torchray.nn.clock import Tick
from torchray.nn.stage import Reading, Stage


class Normalize(Stage):
    """Clamps to [low, high], then maps that linearly onto `to`."""

    _pointwise = True

    def __init__(self, low: float, high: float, *, to: tuple[float, float] = (0.0, 1.0)) -> None:
        super().__init__()
        self.low, self.high = checks.number("low", low), checks.number("high", high)
        if self.low >= self.high:
            raise TorchrayError(f"Normalize needs low < high; got {low} and {high}. To invert, use to=(1, 0)")
        self.onto = tuple(checks.array("to", to, (2,)).tolist())
        self._gain = (self.onto[1] - self.onto[0]) / (self.high - self.low)
        self._offset = self.onto[0] - self.low * self._gain

    def forward(self, x: Tensor) -> Tensor:
        scaled: Tensor = x.clamp(self.low, self.high) * self._gain
        return scaled + self._offset if self._offset else scaled

    def _step(self, reading: Reading, tick: Tick) -> Reading:
        miss = min(max(reading.miss, self.low), self.high) * self._gain + self._offset
        return Reading(self(reading.value), reading.valid, reading.miss if math.isnan(reading.miss) else miss)


class Flatten(Stage):
    """To [envs, n]."""

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(1)

    def _step(self, reading: Reading, tick: Tick) -> Reading:
        return Reading(self(reading.value), reading.valid.flatten(1), reading.miss)
