"""Stages that fit a reading to a policy's input."""

import math

from torchray import checks
from torchray.clock import Tick
from torchray.errors import TorchrayError
from torchray.nn.stage import Stage
from torchray.reading import Description, Reading


class Normalize(Stage):
    """Clamps the first output to [low, high], then maps that linearly onto `to`."""

    stateless = pointwise = passive = True

    def __init__(self, low: float, high: float, *, to: tuple[float, float] = (0.0, 1.0)) -> None:
        super().__init__()
        self.low, self.high = checks.number("low", low), checks.number("high", high)
        if self.low >= self.high:
            raise TorchrayError(f"Normalize needs low < high; got {low} and {high}. To invert, use to=(1, 0)")
        self.onto = tuple(checks.array("to", to, (2,)).tolist())
        self._gain = (self.onto[1] - self.onto[0]) / (self.high - self.low)
        self._offset = self.onto[0] - self.low * self._gain

    def bind(self, description: Description) -> Description:
        first = description if description.outputs[0] == description.quantity else description.settle()
        miss = first.miss
        if miss is not None and not math.isnan(miss):
            miss = min(max(miss, self.low), self.high) * self._gain + self._offset
        return first.replace(unit=None, miss=miss)

    def step(self, reading: Reading, tick: Tick) -> Reading:
        first = reading if reading.description.outputs[0] == reading.description.quantity else reading.settle()
        scaled = first.value.clamp(self.low, self.high) * self._gain
        return first.rescaled(scaled + self._offset if self._offset else scaled)


class Settle(Stage):
    """Works out the other outputs, so that later stages carry those and not what they are made from."""

    stateless = passive = True

    def bind(self, description: Description) -> Description:
        return description.settle()

    def step(self, reading: Reading, tick: Tick) -> Reading:
        return reading.settle()


class Flatten(Stage):
    """Every output to [envs, n]."""

    stateless = passive = True

    def bind(self, description: Description) -> Description:
        return description.settle().replace(axes=("feature",), images=(), flat=False)

    def step(self, reading: Reading, tick: Tick) -> Reading:
        flat, outputs = reading.settle().map(lambda x: x.flatten(1)), reading.description.outputs
        return flat.replace(frame={name: x.flatten(1) if name in outputs else x for name, x in flat.frame.items()})
