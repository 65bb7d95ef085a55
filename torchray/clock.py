"""Each environment's time: which rows restart and which take a frame, their random numbers, and their state."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchray import checks, limits
from torchray.errors import TorchrayError
from torchray.ledger import Dice, Ledger, commit
from torchray.module import DeviceModule, by_rows
from torchray.rotations import Pose, identity
from torchray.rows import Rows, row_mask

TIME_KEYS = ("reset", "step", "due")
# A period is a fraction of steps with at most this denominator, so that time is counted exactly and never slips.
MAX_DENOMINATOR = 10_000


class State(DeviceModule):
    """A value per environment that a stage carries from one frame to the next, through `tick.recall` and `tick.keep`.

    It is held twice, as the frame before left it and as this frame does. So a frame may be computed any number of
    times, as it is between a sensor's frames, and still counts once.
    """

    def __init__(self, shape: Sequence[int] = (), dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.shape, self.dtype = tuple(shape), dtype

    def allocate(self, envs: int) -> None:
        limits.check("a stage's state", 2 * envs * math.prod(self.shape), "stored values")
        self.before, self.latest = (self.hold(name, (envs, *self.shape), self.dtype) for name in ("before", "latest"))

    def checked(self) -> "State":
        if not self.held:
            raise TorchrayError("an nn.State must be an attribute of its stage, or in a ModuleList, by the end of bind")
        return self


class Tick(NamedTuple):
    """One call, row by row. `advance` includes `reset`, and `due` includes `advance`."""

    reset: Tensor  # bool [envs]: an episode starts
    advance: Tensor  # a new frame is taken
    due: Tensor  # a frame is taken, or taken again within its step
    frame: Tensor  # int64 [envs]: the number of the row's latest frame within its episode
    stepped: Tensor  # the row has moved on by a control step, or restarts
    step: Tensor  # int64 [envs]: the number of that step within its episode
    dice: Dice
    ledger: Ledger
    # For the stage that makes the last values, where they go. An output that is not here is not wanted.
    into: Mapping[str, Tensor] | None = None
    # Of the bodies that stages follow, [envs, 7]. A trial has None.
    poses: Mapping[str | int, Tensor] | None = {}
    # Once it is `replayed`, the `advance` and `due` that its state goes by.
    masks: tuple[Tensor, Tensor] | None = None

    def replayed(self) -> "Tick":
        """For a user's stage, which is told the same of a frame however often that is computed."""
        return self._replace(reset=self.frame == 0, advance=self.due, masks=(self.advance, self.due))

    def pose(self, body: str | int) -> Pose:
        """In the world at this control step, of the body that the stage `follows`."""
        if self.poses is None:
            pose = identity(self.frame.device).expand(len(self.frame), 7)
        elif body in self.poses:
            pose = self.poses[body]
        else:
            raise TorchrayError(f"a stage that needs the pose of {body!r} must say so, with self.follows = {body!r}")
        return Pose(pose[:, :3], pose[:, 3:])

    def uniform(self, *shape: int) -> Tensor:
        """float32 [envs, *shape] in [0, 1). Like all draws, the same for as long as the row keeps its frame."""
        return (self.dice.bits(shape) >> 8).float() * 2.0**-24 + 0.5

    def normal(self, *shape: int) -> Tensor:
        return self.dice.normal(shape)

    def chance(self, probability: float, *shape: int) -> Tensor:
        """bool [envs, *shape], each true with this probability."""
        bits, limit = self.dice.bits(shape), round(probability * 2**32) - 2**31
        return bits < limit if limit < 2**31 else bits <= limit - 1

    def whole(self, low: int, high: int, *shape: int) -> Tensor:
        """int64 [envs, *shape], uniform from `low` to `high`, both included."""
        return low + (self.uniform(*shape) * (high - low + 1)).long().clamp(max=high - low)

    def recall(self, state: State, first: Tensor | float = 0) -> Tensor:
        """What was kept at the frame before, or `first` in an episode's first frame."""
        advance = self.advance if self.masks is None else self.masks[0]
        before = self.ledger.update(state.checked().before, advance, self.ledger.read(state.latest))
        return by_rows(self.frame == 0, first, before).to(before.dtype)

    def keep(self, state: State, value: Tensor) -> Tensor:
        """Keeps `value` for the next frame to recall, and returns it."""
        if value.shape[1:] != state.shape:
            raise TorchrayError(f"this state has the shape {list(state.shape)} a row; got {list(value.shape[1:])}")
        if self.masks is None:
            self.ledger.put(state.checked().latest, value)
        else:
            self.ledger.update(state.checked().latest, self.masks[1], value)
        return value

    def by_steps(self) -> "Tick":
        """The tick of something that takes a frame at every control step."""
        return self._replace(advance=self.stepped, due=self.stepped | self.due, frame=self.step)


class Clock(DeviceModule):
    """A row takes a frame when it restarts, and frame k at the first step that is k * period - phase or more later."""

    def __init__(self, num_envs: int, period: float = 1, phase: Any = 0) -> None:
        super().__init__()
        self.num_envs = envs = limits.environments(num_envs)
        steps = Fraction(checks.number("period", period, most=2**31)).limit_denominator(MAX_DENOMINATOR)
        if steps < 1:
            raise TorchrayError(
                f"period counts control steps, and must be at least 1; got {period!r}. "
                "For a sensor at 30 Hz under control at 50 Hz, it is 50 / 30"
            )
        # Time is counted in ticks, of which a period and a step both have a whole number.
        self.per_period, self.per_step = steps.numerator, steps.denominator
        self.random_phase = isinstance(phase, str) and bool(checks.choice("phase", phase, ["random"]))
        phases = np.zeros(()) if self.random_phase else checks.array("phase", phase, (envs,) * bool(np.ndim(phase)))
        ticks = np.floor(phases * self.per_step + 1e-6).astype(np.int64)
        if (phases < 0).any() or (ticks >= self.per_period).any():
            raise TorchrayError(f"phase must be from 0 to below the period, {float(steps):g}; got {phase!r:.200}")
        self.phase = self.own(torch.tensor(np.broadcast_to(ticks, envs)))
        self.pending, self.taken = (
            self.hold("pending", [envs], torch.bool, True),
            self.hold("taken", [envs], torch.bool),
        )
        names = "frame", "step", "wait", "counter"
        self.frame, self.step, self.wait, self.counter = (self.hold(name, [envs], torch.int64) for name in names)
        self.key = self.hold("key", (envs, 2), torch.int32)

    @property
    def period(self) -> float:
        return self.per_period if self.per_step == 1 else self.per_period / self.per_step

    def restarted(self) -> "Clock":
        """Another with the same period and phases."""
        return Clock(
            self.num_envs, self.period, "random" if self.random_phase else self.phase.cpu().double() / self.per_step
        )

    def reset(self, rows: Rows = None) -> None:
        """Restart these rows at the next step that completes, when their new poses are known."""
        self.pending.logical_or_(row_mask(rows, self.num_envs, self.device))

    def note(self, reset: Tensor | None) -> None:
        """Call it before anything else that can fail, so that a call that does loses no reset."""
        if reset is not None:
            self._check_envs(reset.shape[0] if reset.dim() else self.num_envs)
            commit([self.pending], [self.pending | self._per_row("reset", reset)], [])

    def forward(self, envs: int, inputs: Mapping[str, Tensor], ledger: Ledger) -> Tick:
        """Time moves on only when the ledger is committed."""
        self._check_envs(envs)
        reset = self.pending.clone()
        if "step" in inputs:
            counter = self._per_row("step", inputs["step"])
            stepped = (counter != self.counter) | reset
            ledger.put(self.counter, counter)
        else:
            stepped = torch.ones_like(reset)
        # The usual case needs none of the arithmetic below.
        always = self.per_period == 1 and "step" not in inputs and "due" not in inputs
        advance = due = taken = stepped
        if not always:
            wait, again = self.wait - self.per_step * stepped, self.taken & ~stepped
            allowed = self._per_row("due", inputs["due"]) if "due" in inputs else True
            advance = (wait <= 0) & allowed | reset
            due, taken = advance | again & allowed, again | advance
        goes_on = ~reset
        frame, step = (self.frame + advance) * goes_on, (self.step + stepped) * goes_on
        tick = Tick(reset, advance, due, frame, stepped, step, Dice(ledger, self.key, due), ledger)
        phase = tick.whole(0, self.per_period - 1) if self.random_phase else self.phase
        if always:
            wait = torch.ones_like(self.wait)
        else:
            # The part of a step that a frame came late by is made up. Whole steps that "due" held it back are not.
            wait = torch.where(advance, self.per_period - torch.where(reset, phase, -wait % self.per_step), wait)
        for held, value in ((self.wait, wait), (self.taken, taken), (self.frame, frame), (self.step, step)):
            ledger.put(held, value)
        ledger.put(self.pending, torch.zeros_like(reset))
        return tick

    def _check_envs(self, envs: int) -> None:
        if envs != self.num_envs:
            raise TorchrayError(
                f"this module keeps state for {self.num_envs} environments, but got {envs}; set num_envs"
            )

    def _per_row(self, name: str, values: Tensor) -> Tensor:
        dtypes = (torch.int64, torch.int32) if name == "step" else (torch.bool,)
        fits = values.shape[0] == self.num_envs and values.numel() == self.num_envs if values.dim() else False
        if not fits or values.dtype not in dtypes or values.device != self.device:
            raise TorchrayError(
                f"{name} must be {dtypes[0]} of shape [{self.num_envs}] on {self.device}; "
                f"got {values.dtype} of shape {list(values.shape)} on {values.device}"
            )
        return values.reshape(self.num_envs)
