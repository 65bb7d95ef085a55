"""Stages that look back in time. They count the sensor's frames, which are steps if its period is 1."""

import torch
from torch import Tensor

from torchray import checks, limits
from torchray.module import update_rows
from torchray.nn.clock import Tick
from torchray.nn.stage import Hold, Reading, Timed, check_frame, draw_whole, whole_range

# index_select, hidden from Inductor: its CPU code for bools takes longer than all the other stages together.
_library = torch.library.Library("torchray", "FRAGMENT")
_library.define("_take_rows(Tensor store, Tensor rows) -> Tensor")
_library.impl("_take_rows", lambda store, rows: store.index_select(0, rows), "CompositeExplicitAutograd")


class _Ring(Timed):
    """Each row's recent frames. A reset clears nothing: no row reads further back than its episode goes."""

    def __init__(self, frames: int, stride: int, delay: tuple[int, int], redraw: float) -> None:
        super().__init__()
        self.frames, self.stride, self.delay, self.redraw = frames, stride, delay, redraw
        self._length = delay[1] + (frames - 1) * stride + 1
        limits.check(f"with its strides and delay, {type(self).__name__}", self._length, "frames")

    def _allocate(self, envs: int, example: Reading) -> None:
        # Rows that are not due write to a spare slot, which keeps the write unconditional and in place.
        slots = self._length + 1
        subject = f"a {type(self).__name__} for {envs:,} environments"
        limits.check(subject, envs * slots * example.value.shape[1:].numel(), "stored values")
        self.values, self.masks = (self._own(part.new_zeros(envs * slots, *part.shape[1:])) for part in example[:2])
        self.starts = self._own(torch.arange(envs) * slots)
        self.ages = self._own(torch.arange(self.frames).flip(0) * self.stride)
        self.delays = self._own(torch.full((envs,), self.delay[0]))

    def _remember(self, reading: Reading, tick: Tick) -> Tensor:
        """Store the frames that are due. Returns the numbers [envs, frames] of those to give out, oldest first."""
        value, valid, _ = reading
        check_frame(self, value, self.values)
        delays = self.delays
        if self.delay[0] < self.delay[1]:
            rows = tick.reset
            if self.redraw:
                rows = rows | tick.advance & (torch.rand(delays.shape, device=self.device) < self.redraw)
            delays = update_rows(delays, rows, draw_whole(self.delay, delays.shape, self.device))
        newest = self.starts + torch.where(tick.due, tick.frame % self._length, self._length)
        self.values.index_copy_(0, newest, value.detach().to(self.values.dtype))
        self.masks.index_copy_(0, newest, valid)
        return (tick.frame[:, None] - delays[:, None] - self.ages).clamp(min=0)

    def _look_back(self, reading: Reading, tick: Tick) -> tuple[Tensor, Tensor]:
        """Values and masks [envs, frames, ...]."""
        value, wanted = reading.value, self._remember(reading, tick)
        slots = (self.starts[:, None] + wanted % self._length).flatten()
        values = self.values.index_select(0, slots).unflatten(0, (-1, self.frames))
        masks = torch.ops.torchray._take_rows(self.masks, slots).unflatten(0, (-1, self.frames))
        if value.requires_grad:
            current = (wanted == tick.frame[:, None]) & tick.due[:, None]
            values = torch.where(current.reshape(*current.shape, *[1] * (value.dim() - 1)), value[:, None], values)
        return values, masks


class History(_Ring):
    """Stacks `frames` frames, oldest first, of ages delay + (frames - 1) * stride, ..., delay + stride, delay.

    Images [envs, C, H, W] become [envs, frames * C, H, W]; anything else becomes [envs, frames, ...].
    The first frame after a reset fills it. A `delay` of (low, high) is drawn per environment at reset.
    """

    def __init__(self, frames: int, *, stride: int = 1, delay: int | tuple[int, int] = 0) -> None:
        frames, stride = checks.whole("frames", frames, least=1), checks.whole("stride", stride, least=1)
        super().__init__(frames, stride, whole_range("delay", delay), 0.0)

    @staticmethod
    def _arrange(stacked: Tensor) -> Tensor:
        return stacked.flatten(1, 2) if stacked.dim() == 5 else stacked

    def _step(self, reading: Reading, tick: Tick) -> Reading:
        values, masks = self._look_back(reading, tick)
        return Reading(self._arrange(values), self._arrange(masks), reading.miss)

    def _step_into(self, reading: Reading, tick: Tick, values: Tensor | None, masks: Tensor | None) -> None:
        """`_step`, straight into these tensors [envs, ...], with no stack of frames in between."""
        slots = self.starts[:, None] + self._remember(reading, tick) % self._length
        for store, target in ((self.values, values), (self.masks, masks)):
            if target is not None and target.is_contiguous():
                torch.index_select(store, 0, slots.flatten(), out=target.view(-1, *store.shape[1:]))
            elif target is not None:
                for frame, part in enumerate(target.view(len(target), self.frames, *store.shape[1:]).unbind(1)):
                    part.copy_(store.index_select(0, slots[:, frame]))


class Latency(_Ring):
    """Gives the frame from `delay` frames ago.

    A `delay` of (low, high) is drawn per environment at reset, and again with probability `redraw` at each frame.
    """

    _simulated = True

    def __init__(self, delay: int | tuple[int, int], *, redraw: float = 0.0) -> None:
        super().__init__(1, 1, whole_range("delay", delay), checks.probability("redraw", redraw))

    def _step(self, reading: Reading, tick: Tick) -> Reading:
        values, masks = self._look_back(reading, tick)
        return Reading(values[:, 0], masks[:, 0], reading.miss)


class Freeze(Hold):
    """At each frame a running sensor freezes with this probability, and repeats its last frame `frames` times."""

    def __init__(self, probability: float, *, frames: int | tuple[int, int]) -> None:
        super().__init__()
        self.probability = checks.probability("probability", probability)
        self.frames = whole_range("frames", frames, least=1)

    def _allocate(self, envs: int, example: Reading) -> None:
        super()._allocate(envs, example)
        self.left = self._own(torch.zeros(envs, dtype=torch.int64))  # frozen frames, counting the current one

    def _step(self, reading: Reading, tick: Tick) -> Reading:
        freezes = torch.rand(self.left.shape, device=self.device) < self.probability
        drawn = draw_whole(self.frames, self.left.shape, self.device) * freezes
        left = torch.where(self.left > 1, self.left - 1, drawn) * ~tick.reset
        return self._keep(reading, tick.due & (update_rows(self.left, tick.advance, left) == 0))
