"""`Stage`: the one protocol of all that stands between a sensor and the policy."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self, SupportsIndex

import torch
from torch import Tensor

from torchray import checks
from torchray.clock import Clock, State, Tick
from torchray.errors import TorchrayError
from torchray.ledger import Dice, Ledger
from torchray.reading import Description, Reading, plain_reading
from torchray.settings import Configured, is_ours, plain


class Stage(Configured):
    """Write `step`, and `bind` if the stage has state, needs a certain input, or changes what the value means.

    Called on a plain tensor, a stage takes every finite value for a return.
    """

    # A fault of the real sensor, which `on_robot` leaves out.
    simulated: ClassVar[bool] = False
    # A body whose pose it needs, from `tick.pose`. It and the later stages then take a frame at every control step.
    follows: str | int | None = None

    # What it reads from a reading's `pixels` or `frame`, which the sensor then gives whatever its outputs.
    needs: ClassVar[tuple[str, ...]] = ()
    # It holds tensors named "past_..." or "last_...", to which it writes each frame once. Its tick is never `replayed`.
    stores_frames: ClassVar[bool] = False
    # It may give another result for a row that is not due, which the flow then holds. A trial finds that out.
    unsteady = False

    # What a pipeline may assume in order to save work. A stage that says none of these is still right.
    # It keeps no state, and treats each environment alone.
    stateless: ClassVar[bool] = False
    # Each result is a fixed function of the same element, so a crop may come before it as well as after.
    pointwise: ClassVar[bool] = False
    # It moves no element, and changes no return in metres, so the other outputs can be settled before it.
    passive: ClassVar[bool] = False
    # Its mask comes out of an op, so a compiled flow need not store it again.
    stores_mask: ClassVar[bool] = False

    _copied = False

    def __init__(self) -> None:
        super().__init__()
        self._alone: Clock | None = None

    def bind(self, description: Description) -> Description:
        """Called once, before any step. Returns the description of what `step` gives; its shape is found by trial."""
        return description

    def step(self, reading: Reading, tick: Tick) -> Reading:
        raise TorchrayError(f"{type(self).__name__} is an nn.Stage, so it needs a method step(self, reading, tick)")

    def preceded_by(self) -> Sequence[torch.nn.Module]:
        """Stages that a pipeline puts before it, unless the sensors have been joined by then."""
        return ()

    def allocate(self, envs: int, example: Reading) -> None:
        for part in self.modules():
            if isinstance(part, State):
                part.allocate(envs)

    def unbound(self) -> Self:
        """A copy to bind, with state of its own. Parameters, buffers and submodules stay shared."""
        twin = copy.copy(self)
        parts = {name: part for name, part in self._modules.items() if name != "_alone"}
        own = {name: State(part.shape, part.dtype) for name, part in parts.items() if isinstance(part, State)}
        vars(twin).update(_modules=parts | own, _alone=None, _copied=False)
        self._copied = True
        return twin

    def __setattr__(self, name: str, value: Any) -> None:
        before = vars(self).get(name)
        is_number = isinstance(before, int | float | str) and not (type(value) is type(before) and value == before)
        is_change = is_number or (isinstance(before, Tensor) and value is not before)
        if is_change and self._copied and name not in ("training", *self._fixed) and not name.startswith("_"):
            raise TorchrayError(
                f"a pipeline has its own copy of this {type(self).__name__}, which would not see the new {name}; "
                f"keep that in a buffer, with register_buffer, and change it in place, as stage.{name}.fill_(...)"
            )
        super().__setattr__(name, value)

    def spec(self) -> dict[str, Any]:
        """What a checkpoint records of it."""
        return plain_attributes(self)

    def forward(self, x: Tensor, reset: Tensor | None = None) -> Tensor:
        """`reset`, bool [envs], restarts those rows. A stage with state takes its size from its first call."""
        reading, ledger = plain_reading(x), Ledger()
        if self.stateless:
            self.bind(reading.description)
            unused: Any = None
            dice = Dice(ledger, x.new_empty((x.shape[0], 2), dtype=torch.int32), None)
            return self.step(reading, Tick(unused, unused, unused, unused, unused, unused, dice, ledger)).value
        clock = self._alone or self._start_alone(reading)
        if reading.description.shape != self._frame:
            name = type(self).__name__
            raise TorchrayError(f"{name} holds frames of shape {list(self._frame)}, but got {list(x.shape[1:])}")
        clock.note(reset)
        value = self.step(reading, clock(x.shape[0], {}, ledger)).value
        ledger.commit([value])
        return value

    def _start_alone(self, reading: Reading) -> Clock:
        self.bind(reading.description)
        self._alone, self._frame, self._dtype = (
            Clock(len(reading.value)),
            reading.description.shape,
            reading.value.dtype,
        )
        self.to(reading.value.device).allocate(len(reading.value), reading)
        return self._alone

    def stored(self) -> dict[str, Any]:
        alone = None if self._alone is None else ((self._alone.num_envs, *self._frame), self._dtype)
        return super().stored() | {"alone": alone}

    def restore(self, stored: Mapping[str, Any]) -> None:
        if stored["alone"] is not None:
            shape, dtype = stored["alone"]
            self._start_alone(plain_reading(torch.zeros(shape, dtype=dtype, device=self.device)))
        super().restore(stored)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A user's stage may hold anything, so it is pickled as any module is."""
        return super().__reduce_ex__(protocol) if is_ours(type(self)) else object.__reduce_ex__(self, protocol)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.spec().items())


def is_simulated(stage: torch.nn.Module) -> bool:
    return getattr(stage, "simulated", False) is True


def is_passive(stage: torch.nn.Module) -> bool:
    return isinstance(stage, Stage) and stage.passive


def is_plain(value: Any) -> bool:
    if isinstance(value, Sequence) and not isinstance(value, str):
        return all(map(is_plain, value))
    return isinstance(value, int | float | str)


def plain_attributes(module: torch.nn.Module) -> dict[str, Any]:
    public = (name for name in vars(module) if name not in ("training", "held") and name[0] != "_")
    return {name: plain(vars(module)[name]) for name in public if is_plain(vars(module)[name])}


def need_image(stage: Stage, description: Description) -> tuple[int, int]:
    """Returns its height and width."""
    axes = description.axes
    if description.sources:
        need_whole(stage, description)
    if len(axes) < 2 or axes[-2] == "frame" or axes[-1] == "xyz":
        remedy = "flatten after it, with nn.Flatten in place of flat=True"
        if axes[-1:] == ("xyz",):
            remedy = "put it before Normalize and modules of your own"
        elif description.quantity == "sectors":
            remedy = "put 'range' before 'sectors' in outputs="
        raise TorchrayError(
            f"{type(stage).__name__} needs images [envs, ..., H, W], but got "
            f"[envs, {', '.join(map(str, description.shape))}], whose axes are {', '.join(axes)}; {remedy}"
        )
    need_whole(stage, description)
    return description.shape[-2], description.shape[-1]


def need_whole(stage: torch.nn.Module, description: Description) -> None:
    """For a stage that moves or spoils elements, which the other outputs have to follow."""
    if description.sources:
        raise TorchrayError(f"{type(stage).__name__} acts on a sensor's own elements; put it before nn.Points")
    if description.settled and len(description.outputs) > 1:
        first, *others = description.outputs
        raise TorchrayError(
            f"{type(stage).__name__} would change {first!r} and not {others}, which no longer lie on its elements; "
            "put it earlier among the stages, leave those out of outputs=, or take them from a sensor of their own"
        )


def whole_range(name: str, value: Any, *, least: int = 0) -> tuple[int, int]:
    """A number, or a pair (low, high) with both ends included."""
    pair = value if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2:
        raise TorchrayError(f"{name} must be a whole number or a pair (low, high); got {value!r}")
    low = checks.whole(name, pair[0], least=least)
    return low, checks.whole(f"the high end of {name}", pair[1], least=low)
