"""Each environment's time: which rows restart, and which take a frame."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchray import checks, limits
from torchray.errors import TorchrayError
from torchray.module import DeviceModule
from torchray.rows import Rows, row_mask


class Tick(NamedTuple):
    """One call, row by row. Each mask includes the one before it."""

    reset: Tensor  # an episode starts
    advance: Tensor  # a new frame is taken
    due: Tensor  # a frame is taken, or taken again within its step
    frame: Tensor  # the number of the row's latest frame within its episode


class Clock(DeviceModule):
    """Counts steps. A row takes a frame when it restarts, another `period - phase` steps later, then every `period`."""

    def __init__(self, num_envs: int, period: int = 1, phase: Any = 0) -> None:
        super().__init__()
        self.num_envs, self.period = limits.environments(num_envs), checks.whole("period", period, least=1)
        self.random_phase = isinstance(phase, str) and bool(checks.choice("phase", phase, ["random"]))
        if self.random_phase or isinstance(phase, int):
            phase = [0 if self.random_phase else phase] * self.num_envs
        phases = checks.array("phase", phase, (self.num_envs,), integer=True)
        for extreme in (phases.min(initial=0), phases.max(initial=0)):
            checks.whole("phase", int(extreme), most=self.period - 1)
        self.phase = self._own(torch.from_numpy(phases))
        self.pending = self._own(torch.ones(self.num_envs, dtype=torch.bool))
        self.taken = self._own(torch.zeros(self.num_envs, dtype=torch.bool))
        self.frame, self.wait, self.step = (self._own(torch.zeros(self.num_envs, dtype=torch.int64)) for _ in range(3))

    def reset(self, rows: Rows = None) -> None:
        """Restart these rows at the next tick, when their new poses are known."""
        self.pending.logical_or_(row_mask(rows, self.num_envs, self.device))

    def restarting(self, reset: Tensor | None) -> Tensor:
        return self.pending.clone() if reset is None else self.pending | self._per_row("reset", reset)

    def forward(
        self, envs: int, reset: Tensor | None = None, step: Tensor | None = None, due: Tensor | None = None
    ) -> Tick:
        if envs != self.num_envs:
            raise TorchrayError(
                f"this module keeps state for {self.num_envs} environments, but got {envs}; set num_envs"
            )
        reset = self.restarting(reset)
        self.pending.zero_()
        if step is None:
            wait, taken = self.wait - 1, torch.zeros_like(self.taken)
        else:
            step = self._per_row("step", step)
            same_step = step == self.step
            wait, taken = torch.where(same_step, self.wait, self.wait - 1), self.taken & same_step
            self.step.copy_(step)
        advance, again = wait <= 0, taken
        if due is not None:
            due = self._per_row("due", due)
            advance, again = advance & due, again & due
        advance = advance | reset
        phase = torch.randint_like(self.phase, self.period) if self.random_phase else self.phase
        frame = torch.where(reset, 0, self.frame + advance)
        self.wait.copy_(torch.where(advance, self.period - phase * reset, wait))
        self.taken.copy_(taken | advance)
        self.frame.copy_(frame)
        return Tick(reset, advance, advance | again, frame)

    def _per_row(self, name: str, values: Tensor) -> Tensor:
        dtypes = (torch.int64, torch.int32) if name == "step" else (torch.bool,)
        fits = values.shape[0] == self.num_envs and values.numel() == self.num_envs if values.dim() else False
        if not fits or values.dtype not in dtypes or values.device != self.device:
            raise TorchrayError(
                f"{name} must be {dtypes[0]} of shape [{self.num_envs}] on {self.device}; "
                f"got {values.dtype} of shape {list(values.shape)} on {values.device}"
            )
        return values.reshape(self.num_envs)
