"""A mask that is worked out on a device at each step, and read without waiting for it."""

import numpy as np
import torch
from torch import Tensor

from torchray.checks import Array


class Alarm:
    def __init__(self) -> None:
        self._sent: tuple[Tensor, torch.cuda.Event] | None = None
        self._waiting: Tensor | None = None

    def pass_on(self, mask: Tensor) -> Array:
        """On the CPU, `mask` itself. From a GPU, the earlier ones that have arrived since the last call."""
        arrived = np.zeros(len(mask), bool)
        if not mask.is_cuda:
            return mask.numpy() if mask.is_cpu else arrived
        if torch.cuda.is_current_stream_capturing():
            return arrived
        self._waiting = mask if self._waiting is None else self._waiting | mask
        if self._sent is not None:
            if not self._sent[1].query():
                return arrived
            arrived = self._sent[0].numpy()
        self._sent, self._waiting = (self._waiting.to("cpu", non_blocking=True), torch.cuda.Event()), None
        self._sent[1].record(torch.cuda.current_stream(mask.device))
        return arrived
