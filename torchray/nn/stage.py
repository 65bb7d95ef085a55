"""What a pipeline needs of a stage, beyond being a module."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from torchray import checks
from torchray.errors import TorchrayError
from torchray.module import DeviceModule, update_rows
from torchray.nn.clock import Clock, Tick


class Reading(NamedTuple):
    value: Tensor
    valid: Tensor
    miss: float  # what stands where there is no return


def plain_reading(value: Tensor) -> Reading:
    """A tensor that comes without a mask: every finite value is a return, and 0 will mark a lost one."""
    return Reading(value, value.isfinite(), 0.0)


def plain_attributes(module: torch.nn.Module) -> dict[str, Any]:
    def plain(value: Any) -> bool:
        return all(map(plain, value)) if isinstance(value, tuple | list) else isinstance(value, int | float | str)

    return {
        name: value for name, value in vars(module).items() if name != "training" and name[0] != "_" and plain(value)
    }


class Stage(DeviceModule):
    """`forward` takes a plain tensor. `_step` takes a reading, and is what a pipeline calls."""

    # A fault of the real sensor, which the robot does not need simulated.
    _simulated: ClassVar[bool] = False
    # Each output is a fixed function of the same input element, so a crop may come before it as well as after.
    _pointwise: ClassVar[bool] = False

    def _step(self, reading: Reading, tick: Tick) -> Reading:
        return Reading(self(reading.value), reading.valid, reading.miss)

    def _settings(self) -> dict[str, Any]:
        return plain_attributes(self)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._settings().items())


class Noise(Stage):
    """Spoils each frame on its own. It may take returns away, and never adds one."""

    _simulated = True

    def _spoil(self, reading: Reading) -> Reading:
        raise NotImplementedError

    def _step(self, reading: Reading, tick: Tick) -> Reading:
        return self._spoil(reading)

    def forward(self, x: Tensor) -> Tensor:
        return self._spoil(plain_reading(x)).value


class Timed(Stage):
    """Remembers earlier frames. A pipeline allocates it; on its own, its first call does."""

    def __init__(self) -> None:
        super().__init__()
        self.clock: Clock | None = None

    def _allocate(self, envs: int, example: Reading) -> None:
        raise NotImplementedError

    def forward(self, x: Tensor, reset: Tensor | None = None) -> Tensor:
        """`reset`, bool [envs], restarts those rows."""
        reading = plain_reading(x)
        if self.clock is None:
            self.clock = Clock(x.shape[0])
            self.to(x.device)._allocate(x.shape[0], reading)
        return self._step(reading, self.clock(x.shape[0], reset)).value


class Hold(Timed):
    """Rows that are not due keep their reading, so noise is not drawn again for an old frame."""

    _simulated = True

    def _allocate(self, envs: int, example: Reading) -> None:
        self.value, self.valid = (self._own(part.new_zeros(envs, *part.shape[1:])) for part in example[:2])

    def _keep(self, reading: Reading, rows: Tensor) -> Reading:
        check_frame(self, reading.value, self.value)
        return Reading(
            update_rows(self.value, rows, reading.value), update_rows(self.valid, rows, reading.valid), reading.miss
        )

    def _step(self, reading: Reading, tick: Tick) -> Reading:
        return self._keep(reading, tick.due)


def check_frame(stage: Stage, value: Tensor, store: Tensor) -> None:
    if value.shape[1:] != store.shape[1:]:
        name = type(stage).__name__
        raise TorchrayError(f"{name} holds frames of shape {list(store.shape[1:])}, but got {list(value.shape[1:])}")


def image_size(stage: Stage, x: Tensor) -> tuple[int, int]:
    if x.dim() < 3:
        raise TorchrayError(
            f"{type(stage).__name__} needs images [envs, ..., H, W], but got {list(x.shape)}; "
            "flatten after it, not before"
        )
    return x.shape[-2], x.shape[-1]


def whole_range(name: str, value: Any, *, least: int = 0) -> tuple[int, int]:
    """A number, or a pair (low, high) with both ends included."""
    pair = value if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2:
        raise TorchrayError(f"{name} must be a whole number or a pair (low, high); got {value!r}")
    low = checks.whole(name, pair[0], least=least)
    return low, checks.whole(f"the high end of {name}", pair[1], least=low)


def draw_whole(bounds: tuple[int, int], shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.randint(bounds[0], bounds[1] + 1, shape, device=device)
