"""A frame, and the slot of memory that it lends."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from torchray.checks import Array
from torchray.contract.protocols import Key, Spec
from torchray.errors import FrameError

ALIGNMENT = 64
Stream = torch.cuda.Stream


def _sizes(specs: Mapping[Key, Spec], envs: int) -> Iterator[int]:
    return (-(-envs * math.prod(shape) * dtype.itemsize // ALIGNMENT) * ALIGNMENT for shape, dtype in specs.values())


def slot_bytes(specs: Mapping[Key, Spec], envs: int) -> int:
    return sum(_sizes(specs, envs))


class Slot:
    """All outputs of a frame in one block of bytes, so that one transfer downloads them."""

    def __init__(self, block: Tensor, specs: Mapping[Key, Spec], envs: int) -> None:
        self.block, self.specs, self.envs = block, specs, envs
        self.tensors: dict[Key, Tensor] = {}
        start = block.storage_offset()
        with torch.inference_mode(False):
            for (key, (shape, dtype)), size in zip(specs.items(), _sizes(specs, envs), strict=True):
                # A storage each: the compiler cannot write to views of one storage that differ in dtype.
                storage, start = block.untyped_storage()[start : start + size], start + size
                self.tensors[key] = torch.empty(0, dtype=dtype, device=block.device).set_(storage, 0, (envs, *shape))  # type: ignore[call-overload]
        self._addresses = [tensor.data_ptr() for tensor in self.tensors.values()]

    def check_unmoved(self) -> None:
        if self._addresses != [tensor.data_ptr() for tensor in self.tensors.values()]:
            raise FrameError(
                "a frame's tensor was moved to shared memory, as a multiprocessing queue does; "
                "send a clone, or use torchray.frame_channel()"
            )


class Frame:
    """One step's outputs. Nothing overwrites them until `release`, or the end of a `with` block.

    Tensors taken from a frame are its slot's memory: clone what you need after releasing it.
    """

    def __init__(self, slot: Slot, frame_id: int, backend: str, on_release: Callable[[list[Any]], None]) -> None:
        self.frame_id, self.backend, self.device = frame_id, backend, slot.block.device
        self.shapes = MappingProxyType({key: tuple(tensor.shape) for key, tensor in slot.tensors.items()})
        self.dtypes = MappingProxyType({key: tensor.dtype for key, tensor in slot.tensors.items()})
        self.stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        self._ready = None if self.stream is None else self.stream.record_event()
        self._readers: set[Stream] = set()
        self._slot: Slot | None = slot
        self._on_release, self._host = on_release, dict[Key, Array]()

    @property
    def released(self) -> bool:
        return self._slot is None

    def keys(self) -> list[Key]:
        return list(self.shapes)

    def __iter__(self) -> Iterator[Key]:
        return iter(self.shapes)

    def __getitem__(self, key: Key) -> Tensor:
        return self.get(key)

    def get(self, key: Key, *, device: torch.device | str | None = None, stream: Stream | None = None) -> Tensor:
        """The tensor itself, for a consumer on `device` and `stream`: by default the frame's, and the current."""
        tensors = self._held().tensors
        if key not in tensors:
            raise FrameError(f"the frame has no {key!r}; it has {self.keys()}")
        if stream is not None and not isinstance(stream, Stream):
            raise FrameError(f"stream must be a torch.cuda.Stream; got {stream!r}")
        for consumer in (None if device is None else torch.device(device), None if stream is None else stream.device):
            if consumer is not None and (
                consumer.type != self.device.type or consumer.index not in (None, self.device.index or 0)
            ):
                self._refuse(consumer)
        self._order(stream)
        lent = tensors[key].detach()
        lent.__dlpack__ = partial(self._export, tensors[key])  # type: ignore[method-assign]
        return lent

    def _export(self, tensor: Tensor, *, stream: int | None = None, dl_device: Any = None, **options: Any) -> Any:
        """DLPack under the frame's rules. The tensor's own method would copy to another device, and order one way."""
        self._held()
        if dl_device is not None and tuple(dl_device) != tensor.__dlpack_device__():
            self._refuse(f"DLPack device {tuple(dl_device)}")
        if self.stream is not None and stream != -1:
            # DLPack numbers CUDA's default streams 1 and 2.
            default = stream is None or stream in (1, 2)
            self._order(
                torch.cuda.default_stream(self.device) if default else torch.cuda.ExternalStream(stream, self.device)
            )
        # Torch exports only from the current device.
        with torch.cuda.device_of(tensor):
            return tensor.__dlpack__(stream=None if self.stream is None else -1, **options)

    def _refuse(self, consumer: object) -> NoReturn:
        raise FrameError(
            f"the frame is on {self.device} and its consumer on {consumer}; run both on one device, or use to_host()"
        )

    def _order(self, stream: Stream | None) -> None:
        if self._ready is not None:
            reader = stream or torch.cuda.current_stream(self.device)
            if reader not in self._readers:
                reader.wait_event(self._ready)
                self._readers.add(reader)
                # Else a ring that is dropped would give its memory back while that stream still reads it.
                self._held().block.record_stream(reader)

    def to_host(self) -> Mapping[Key, Array]:
        """Every output as NumPy, by one transfer however often it is called. The arrays outlive the frame."""
        slot = self._held()
        if not self._host:
            slot.check_unmoved()
            self._order(None)
            block = torch.empty(slot.block.shape, dtype=torch.uint8, device="cpu", pin_memory=self.stream is not None)
            self._host = {
                key: tensor.numpy()
                for key, tensor in Slot(block.copy_(slot.block), slot.specs, slot.envs).tensors.items()
            }
        return MappingProxyType(self._host)

    def release(self) -> None:
        """Give the slot back, once the work queued so far on its readers' streams is done. Again, it does nothing."""
        if self._slot is not None:
            self._slot, self._host = None, {}
            written = [] if self._ready is None else [self._ready]
            self._on_release(written + [reader.record_event() for reader in self._readers])

    def _held(self) -> Slot:
        if self._slot is None:
            raise FrameError(
                f"frame {self.frame_id} was released, and its slot may hold another; read it before releasing it"
            )
        return self._slot

    def __enter__(self) -> Self:
        self._held()
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __reduce__(self) -> NoReturn:
        raise FrameError(
            "a frame cannot be pickled or copied: its slot belongs to its ring. For another process use "
            "torchray.frame_channel(); for the values, frame.to_host() or frame[key].clone()"
        )

    def __repr__(self) -> str:
        return f"Frame({self.frame_id}, {dict(self.shapes)}, on {self.device}{', released' * self.released})"
