"""`FrameRing`: frames in slots that are allocated once."""

import math
from collections import deque
from functools import partial
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchray import checks, limits
from torchray.contract import Producer
from torchray.errors import FrameError, TorchrayError
from torchray.module import pin_address
from torchray.runtime.frames import Frame, Slot, slot_bytes
from torchray.runtime.hooks import Event, Hooks

MAX_SLOTS = 4096


class FrameRing:
    """Runs a `Pipeline` or an `Arena`, compiled or not, into a free slot. One thread produces; any may release."""

    def __init__(self, producer: Producer, *, slots: int = 2, hooks: Hooks | None = None) -> None:
        if not hasattr(producer, "specs"):
            raise TorchrayError(f"a ring needs a Pipeline or an Arena; got {type(producer).__name__}")
        report = producer.capabilities
        report.require("raycast.device_output", "raycast.same_process_zero_copy")
        self._producer, self._backend, self.hooks = producer, report.backend, hooks or Hooks()
        specs, envs = producer.specs, producer.num_envs
        checks.whole("slots", slots, least=1, most=MAX_SLOTS)
        limits.check("the ring", slots * envs * sum(math.prod(shape) for shape, _ in specs.values()), "stored values")
        self._slots = [Slot(self._allocate(slot_bytes(specs, envs)), specs, envs) for _ in range(slots)]
        for slot in self._slots:
            for tensor in slot.tensors.values():
                pin_address(tensor)
        # Each free slot, with the events that must pass before it is written.
        self._free: deque[tuple[int, list[Any]]] = deque((index, []) for index in range(slots))
        self._held: dict[int, int] = {}
        self._produced, self._closed = 0, False

    def _allocate(self, size: int) -> Tensor:
        with torch.inference_mode(False):
            return torch.zeros(size, dtype=torch.uint8, device=self._producer.device)

    def produce(self, state: TensorDictBase) -> Frame:
        """The next frame. With every slot held this raises, and the producer does not advance."""
        return self._produce(state)[1]

    def _produce(self, state: TensorDictBase) -> tuple[int, Frame]:
        device = self._slots[0].block.device
        if self._closed:
            raise FrameError("the ring is closed")
        if self._producer.device != device:
            raise FrameError(
                f"the slots are on {device} and the producer on {self._producer.device}; move it before making the ring"
            )
        self._producer.note_resets(state)
        if not self._free:
            raise FrameError(
                f"every slot is held, by frames {sorted(self._held.values())}; release one, or give the ring more slots"
            )
        self._announce_episodes(state)
        self.hooks.emit(Event.PRE_STEP, state)
        index, events = self._free[0]
        self._slots[index].check_unmoved()
        for event in events:
            torch.cuda.current_stream(device).wait_event(event)
        self._producer(state.copy(), self._slots[index].tensors)
        self._free.popleft()
        frame = Frame(self._slots[index], self._produced, self._backend, partial(self._retire, index))
        self._held[index], self._produced = frame.frame_id, self._produced + 1
        try:
            self.hooks.emit(Event.POST_STEP, frame)
        except BaseException:
            frame.release()
            raise
        return index, frame

    def _announce_episodes(self, state: TensorDictBase) -> None:
        # Whether any row restarts is read from the device, so only if someone listens.
        if self.hooks.listens(Event.EPISODE_START) or self.hooks.listens(Event.EPISODE_END):
            rows = self._producer.restarting(state)
            if rows.any():
                if self._produced:
                    self.hooks.emit(Event.EPISODE_END, rows)
                self.hooks.emit(Event.EPISODE_START, rows)

    def _retire(self, index: int, events: list[Any]) -> None:
        del self._held[index]
        self._free.append((index, events))

    def close(self) -> None:
        """End every row's episode, and close the hooks. Frames that are held stay readable."""
        if self._closed:
            return
        self._closed = True
        try:
            if self._produced and self.hooks.listens(Event.EPISODE_END):
                self.hooks.emit(
                    Event.EPISODE_END,
                    torch.ones(self._producer.num_envs, dtype=torch.bool, device=self._producer.device),
                )
        finally:
            self.hooks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
