"""Stages that look back in time. They act on whole readings: the value, the mask, the other outputs and the pose."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchray import checks, limits
from torchray.clock import State, Tick
from torchray.errors import TorchrayError
from torchray.ledger import Dice
from torchray.module import differentiated
from torchray.nn.stage import Stage, whole_range
from torchray.reading import IMAGE, SERIAL, Description, Reading


def _parts(reading: Reading) -> dict[str, Tensor]:
    return {"value": reading.value, "valid": reading.valid, **reading.pixels, **reading.frame}


def _each_part(reading: Reading, change: Callable[[str, Tensor], Tensor]) -> Reading:
    parts = {name: change(name, part) for name, part in _parts(reading).items()}
    pixels, frame = ({name: parts[name] for name in group} for group in (reading.pixels, reading.frame))
    return reading.replace(value=parts["value"], valid=parts["valid"], pixels=pixels, frame=frame)


class _Ring(Stage):
    """Each row's recent readings. A reset clears nothing: no row reads further back than its episode goes."""

    passive = stores_frames = True

    def __init__(self, frames: int, stride: int, delay: tuple[int, int], redraw: float) -> None:
        super().__init__()
        self.frames, self.stride, self.delay, self.redraw = frames, stride, delay, redraw
        # With one to spare, the slot after the newest is never in use. Rows that are not due write there, which
        # keeps the write unconditional, and a step that is interrupted spoils nothing.
        self._slots = delay[1] + (frames - 1) * stride + 2
        limits.check(f"with its strides and delay, {type(self).__name__}", self._slots - 1, "frames")

    def allocate(self, envs: int, example: Reading) -> None:
        super().allocate(envs, example)
        parts = _parts(example)
        size = envs * self._slots * sum(part.shape[1:].numel() for name, part in parts.items() if name != "valid")
        limits.check(f"a {type(self).__name__} for {envs:,} environments", size, "stored values")
        self.held = ()
        for name, part in parts.items():
            self.hold(f"past_{name}", (envs, self._slots, *part.shape[1:]), part.dtype)
        self.delays = self.hold("delays", [envs], torch.int64, self.delay[0])

    def _delays(self, tick: Tick) -> Tensor | int:
        if self.delay[0] == self.delay[1] or not tick.ledger.simulated:
            return self.delay[0]
        rows = tick.reset | tick.advance & tick.chance(self.redraw) if self.redraw else tick.reset
        return tick.ledger.update(self.delays, rows, tick.whole(*self.delay))

    def _look_back(self, reading: Reading, tick: Tick, newest: Tensor) -> Reading:
        """Stores the reading, and gives each part as [envs, frames, ...], oldest first and ending with `newest`."""
        ages = torch.arange((self.frames - 1) * self.stride, -1, -self.stride, device=newest.device)
        wanted = (newest[:, None] - ages).clamp(min=0)
        slot, slots = (tick.frame + ~tick.due) % self._slots, wanted % self._slots

        def exchange(name: str, part: Tensor) -> Tensor:
            store = getattr(self, f"past_{name}")
            if tick.into is not None and name not in (*tick.into, SERIAL):
                tick.ledger.exchange(store, slot, part, slots[:, :0], None)
                return part.new_zeros(()).expand(*slots.shape, *part.shape[1:])
            past = tick.ledger.exchange(store, slot, part, slots, None if tick.into is None else tick.into.get(name))
            if not (part.is_floating_point() and differentiated(part)):
                return past
            current = (wanted == tick.frame[:, None]) & tick.due[:, None]
            return torch.where(current.reshape(*current.shape, *[1] * (part.dim() - 1)), part[:, None], past)

        return _each_part(reading, exchange)


class History(_Ring):
    """Stacks `frames` frames, oldest first, of ages delay + (frames - 1) * stride, ..., delay + stride, delay.

    Images [envs, C, H, W] become [envs, frames * C, H, W]; anything else becomes [envs, frames, ...].
    The first frame after a reset fills it. A `delay` of (low, high) is drawn per environment at reset.
    """

    def __init__(self, frames: int, *, stride: int = 1, delay: int | tuple[int, int] = 0) -> None:
        frames, stride = checks.whole("frames", frames, least=1), checks.whole("stride", stride, least=1)
        super().__init__(frames, stride, whole_range("delay", delay), 0.0)

    def bind(self, description: Description) -> Description:
        return description if description.axes == IMAGE else description.replace(axes=("frame", *description.axes))

    def step(self, reading: Reading, tick: Tick) -> Reading:
        described = reading.description

        def arrange(name: str, stacked: Tensor) -> Tensor:
            if name == SERIAL:
                return stacked[:, -1]
            is_image = described.axes == IMAGE if name not in reading.frame else name in described.images
            return stacked.flatten(1, 2) if is_image else stacked

        return _each_part(self._look_back(reading, tick, tick.frame - self._delays(tick)), arrange)


class Latency(_Ring):
    """Gives the frame from `delay` frames ago, or the one that was the newest `steps` control steps ago.

    A range (low, high) is drawn per environment at reset, and again with probability `redraw` at each frame.
    With `steps`, frames keep their order, and later stages count each one when it arrives.
    """

    simulated = True

    def __init__(
        self,
        delay: int | tuple[int, int] | None = None,
        *,
        steps: int | tuple[int, int] | None = None,
        redraw: float = 0.0,
    ) -> None:
        if (delay is None) == (steps is None):
            raise TorchrayError("give Latency either delay, in the sensor's frames, or steps, in control steps")
        span = whole_range("delay", delay) if steps is None else whole_range("steps", steps)
        super().__init__(1, 1, span, checks.probability("redraw", redraw))
        self.in_steps = steps is not None

    def bind(self, description: Description) -> Description:
        if self.in_steps:
            # The step that is shown, the frame that it had, and how many frames have arrived.
            self.shown = State([3], torch.int64)
        return description

    def allocate(self, envs: int, example: Reading) -> None:
        super().allocate(envs, example)
        if self.in_steps:
            self.numbers = self.hold("numbers", (envs, self._slots), torch.int64)
            self.key, self.count = self.hold("key", (envs, 2), torch.int32), self.hold("count", [envs], torch.int64)

    def step(self, reading: Reading, tick: Tick) -> Reading:
        if not self.in_steps:
            return _each_part(self._look_back(reading, tick, tick.frame - self._delays(tick)), lambda _, x: x[:, 0])
        steps, ledger = tick.by_steps(), tick.ledger
        last_step, last_frame, last_count = steps.recall(self.shown).unbind(1)
        step = torch.maximum(tick.step - self._delays(tick), last_step)
        late = _each_part(self._look_back(reading, steps, step), lambda _, x: x[:, 0])
        slot, wanted = (tick.step + ~steps.due) % self._slots, step[:, None] % self._slots
        frame = ledger.exchange(self.numbers, slot, tick.frame, wanted, None)[:, 0]
        count = last_count + (frame != last_frame)
        steps.keep(self.shown, torch.stack([step, frame, count], 1))
        arrives = (count != self.count) | tick.reset
        ledger.put(self.count, count)
        # With no delay, a frame that is taken again within its step arrives again.
        due = arrives | tick.due & (step == tick.step)
        return late.replace(tick=tick._replace(advance=arrives, due=due, frame=count, dice=Dice(ledger, self.key, due)))


class EveryStep(Stage):
    """From here on, each control step is a frame. It stands before a stage that follows a body."""

    passive = True

    def allocate(self, envs: int, example: Reading) -> None:
        self.key = self.hold("key", (envs, 2), torch.int32)

    def step(self, reading: Reading, tick: Tick) -> Reading:
        # The body may have moved since the last read of this step.
        due = torch.ones_like(tick.due)
        return reading.replace(tick=tick.by_steps()._replace(due=due, dice=Dice(tick.ledger, self.key, tick.stepped)))


class Fresh(Stage):
    """Adds the output "fresh": whether the newest frame is another than at the step before."""

    passive = True

    def bind(self, description: Description) -> Description:
        self.serial = State((), torch.int64)
        return description

    def step(self, reading: Reading, tick: Tick | None) -> Reading:
        serial, steps = reading.frame[SERIAL], None if tick is None else tick.by_steps()
        fresh = serial >= 0 if steps is None else steps.recall(self.serial, -1) != steps.keep(self.serial, serial)
        return reading.replace(frame={**reading.frame, "fresh": fresh})


class Hold(Stage):
    """Rows that are not due keep their reading. It follows stages that are `unsteady`."""

    simulated = passive = stores_frames = True

    def allocate(self, envs: int, example: Reading) -> None:
        super().allocate(envs, example)
        self.held = ()
        for name, part in _parts(example).items():
            self.hold(f"last_{name}", (envs, *part.shape[1:]), part.dtype)

    def step(self, reading: Reading, tick: Tick) -> Reading:
        return _each_part(reading, lambda name, x: tick.ledger.update(getattr(self, f"last_{name}"), tick.due, x))


class Freeze(Hold):
    """At each frame a running sensor freezes with this probability, and repeats its last frame `frames` times."""

    def __init__(self, probability: float, *, frames: int | tuple[int, int]) -> None:
        super().__init__()
        self.probability = checks.probability("probability", probability)
        self.frames = whole_range("frames", frames, least=1)

    def allocate(self, envs: int, example: Reading) -> None:
        super().allocate(envs, example)
        self.left = self.hold("left", [envs], torch.int64)  # frozen frames, counting the current one

    def step(self, reading: Reading, tick: Tick) -> Reading:
        drawn = tick.whole(*self.frames) * tick.chance(self.probability)
        left = torch.where(self.left > 1, self.left - 1, drawn) * ~tick.reset
        running = tick.ledger.update(self.left, tick.advance, left) == 0
        return super().step(reading, tick._replace(due=tick.due & running))
