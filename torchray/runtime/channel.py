"""Frames between two processes: slots in shared memory or CUDA IPC, and their ownership over a pipe."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Self

import torch.multiprocessing
from tensordict import TensorDictBase
from torch import Tensor

from torchray import checks
from torchray.contract import Producer
from torchray.errors import FrameError, PeerError, TorchrayError
from torchray.runtime.frames import Frame, Slot
from torchray.runtime.hooks import Hooks
from torchray.runtime.ring import FrameRing


def frame_channel(*, timeout: float = 120.0) -> tuple["FrameSender", "FrameReceiver"]:
    """Two ends. Pass one to a process that you start, and use the other after starting it.

    No wait for the other side lasts longer than `timeout` seconds.
    """
    near, far = torch.multiprocessing.Pipe()
    timeout = checks.positive("timeout", timeout)
    return FrameSender(near, far, timeout, _token()), FrameReceiver(far, near, timeout, _token())


def _token() -> Any:
    """A pipe that holds one byte, which only one process can take."""
    reader, writer = torch.multiprocessing.Pipe(duplex=False)
    with writer:
        os.write(writer.fileno(), b"1")
    return reader


class _End:
    peer = ""

    def __init__(self, connection: Any, other: Any, timeout: float, token: Any) -> None:
        self._connection, self._other, self._timeout, self._token = connection, other, timeout, token
        self._owner: int | None = None

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), (self._connection, None, self._timeout, self._token)

    def _take_over(self) -> None:
        # A dead process is noticed only if it held the last copy of its end.
        if self._other is not None:
            self._other.close()
            self._other = None
        if self._connection.closed:
            raise FrameError(
                "this end of the channel is closed; each end is for one process, and for use until close()"
            )
        if self._owner != os.getpid() and not os.read(self._token.fileno(), 1):
            self._connection.close()
            raise FrameError("another process uses this end of the channel; make one channel for each collector")
        self._owner = os.getpid()

    def _gone(self) -> PeerError:
        return PeerError(f"the {self.peer} has died or closed its end of the channel, or is in this same process")

    def _send(self, *message: Any) -> None:
        self._take_over()
        try:
            self._connection.send(message)
        except ConnectionError:
            raise self._gone() from None

    def _receive(self, waiting_for: str, timeout: float | None = None) -> Any:
        self._take_over()
        try:
            if self._connection.poll(self._timeout if timeout is None else timeout):
                return self._connection.recv()
        except (EOFError, OSError):
            raise self._gone() from None
        raise PeerError(f"waited {self._timeout:g} s for the {self.peer} to {waiting_for}")

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _SharedRing(FrameRing):
    def _allocate(self, size: int) -> Tensor:
        if self._producer.device.type == "cuda":
            self._producer.capabilities.require("raycast.cuda_ipc")
        block: Tensor = super()._allocate(size).share_memory_()
        return block

    @property
    def blocks(self) -> list[Tensor]:
        return [slot.block for slot in self._slots]

    @property
    def full(self) -> bool:
        return not self._free

    def lend(self, state: TensorDictBase) -> tuple[int, Frame]:
        """The next frame, after the index of its block."""
        return self._produce(state)


class FrameSender(_End):
    """The end that produces: `attach` a producer once, then `send` states."""

    peer = "receiver"
    _ring: _SharedRing | None = None

    def attach(self, producer: Producer, *, slots: int = 2, hooks: Hooks | None = None) -> None:
        if self._ring is not None:
            raise TorchrayError("this channel already has a producer")
        self._ring, self._lent = _SharedRing(producer, slots=slots, hooks=hooks), dict[int, Frame]()
        self._send("slots", self._ring.blocks, producer.specs, producer.num_envs)

    def send(self, state: TensorDictBase) -> int:
        """Produce a frame and hand it over, first waiting for a free slot. Returns its id."""
        if self._ring is None:
            raise TorchrayError("the channel has no producer; call sender.attach(pipeline) first")
        self._take_over()
        while self._ring.full or self._connection.poll():
            self._take_back()
        index, frame = self._ring.lend(state)
        if frame.stream is not None:
            frame.stream.synchronize()
        self._lent[index] = frame
        self._send("frame", index, frame.frame_id, frame.backend)
        return frame.frame_id

    def _take_back(self, timeout: float | None = None) -> None:
        held = sorted(frame.frame_id for frame in self._lent.values())
        (index,) = self._receive(f"release one of the frames {held}", timeout)
        self._lent.pop(index).release()

    def close(self) -> None:
        """Say that no more frames come, and wait for the receiver to finish: the slots live in this process."""
        try:
            if not self._connection.closed:
                with suppress(PeerError):
                    self._send("end")
                    deadline = time.monotonic() + self._timeout
                    while self._ring is not None and self._lent:
                        self._take_back(max(deadline - time.monotonic(), 0))
        finally:
            self._abandon()

    def _abandon(self) -> None:
        super().close()
        if self._ring is not None:
            self._ring.close()

    def __exit__(self, *exception: object) -> None:
        # After an exception the receiver must see a failure, not a tidy end.
        if exception[0] is None:
            self.close()
        else:
            self._abandon()


class FrameReceiver(_End):
    """The end that consumes. Iterating it gives frames until the sender closes."""

    peer = "sender"

    def __init__(self, connection: Any, other: Any, timeout: float, token: Any) -> None:
        super().__init__(connection, other, timeout, token)
        self._slots: list[Slot] = []
        self._held: dict[int, int] = {}
        self._ended = False

    def receive(self) -> Frame:
        """The next frame, which is yours until you release it."""
        for frame in self:
            return frame
        raise self._gone()

    def __iter__(self) -> Iterator[Frame]:
        while not self._ended:
            if self._slots and len(self._held) == len(self._slots) and not self._connection.poll():
                raise FrameError(f"every slot is held, by frames {sorted(self._held.values())}; release one first")
            kind, *details = self._receive("send a frame")
            if kind == "slots":
                self._slots = [Slot(block, *details[1:]) for block in details[0]]
            elif kind == "frame":
                index, self._held[index], backend = details
                yield Frame(self._slots[index], self._held[index], backend, partial(self._hand_back, index))
            else:
                self._ended, self._slots = True, []

    def close(self) -> None:
        """Also lets go of the slots, which the sender cannot free until then."""
        self._slots = []
        super().close()

    def _hand_back(self, index: int, events: list[Any]) -> None:
        for event in events:
            event.synchronize()
        del self._held[index]
        # If the sender is gone, the next `receive` says so.
        with suppress(FrameError):
            self._send(index)
