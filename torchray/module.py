"""The base of torchray's modules, and the memory that they use."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

# From this size on, glibc maps every allocation afresh, and the first write to each 4 KiB page traps.
FRESHLY_MAPPED = 2**25
# On the CPU, passes over this many elements at a time find them in the cache.
BLOCK = 2**18
# The memory of the last large tensors that have died: about as many as one step makes.
_spare: deque[Any] = deque(maxlen=8)


def pin_address(tensor: Tensor) -> Tensor:
    """Tells CUDA graphs that this tensor stays where it is, so they neither copy it nor refuse to update it."""
    if tensor.device.type != "cpu" and not torch.compiler.is_compiling():
        torch._dynamo.mark_static_address(tensor, guard=False)  # noqa: SLF001
    return tensor


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, for the inside of ops. A large one on the CPU takes the memory of one that has died.

    A virtual machine can take longer to map memory than a kernel takes to fill it.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < FRESHLY_MAPPED or device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    memory = _spare_memory(size)
    lent = memory[:]
    weakref.finalize(lent, _spare.append, memory)
    storage = torch.from_numpy(lent).untyped_storage()
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape)  # type: ignore[call-overload,no-any-return]


def _spare_memory(size: int) -> Any:
    """Or new memory from NumPy, which asks for huge pages. Each step here is atomic, so threads need no lock."""
    with suppress(IndexError):
        for _ in range(len(_spare)):
            memory = _spare.popleft()
            if len(memory) == size:
                return memory
            _spare.append(memory)
    return np.empty(size, np.uint8)


class DeviceModule(torch.nn.Module):
    """A module whose tensor attributes follow it between devices, and are otherwise left alone.

    They are not buffers: those would enter a `state_dict`, be rounded by `.half()`, and be overwritten
    from rank 0 by DistributedDataParallel.
    """

    def __init__(self) -> None:
        super().__init__()
        self._anchor = torch.empty(0)
        self.held: tuple[str, ...] = ()

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    def own(self, tensor: Tensor) -> Tensor:
        """A copy here that can be updated in place: learners collect in `inference_mode` and reset outside it."""
        with torch.inference_mode(False):
            return pin_address(tensor.to(self.device, copy=True, memory_format=torch.contiguous_format))

    def constant(self, values: Any) -> Tensor:
        """Numbers or an array, as float32 here."""
        return self.own(torch.as_tensor(values, dtype=torch.float32))

    def hold(self, name: str, shape: Sequence[int], dtype: torch.dtype = torch.float32, fill: float = 0) -> Tensor:
        """A new attribute that steps change. A pickle stores these, and makes all else again from the settings."""
        with torch.inference_mode(False):
            tensor = pin_address(torch.full(tuple(shape), fill, dtype=dtype, device=self.device))
        vars(self)[name], self.held = tensor, tuple(dict.fromkeys([*self.held, name]))
        return tensor

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = fn(self._anchor).device
        with torch.inference_mode(False):
            vars(self).update({name: pin_address(value.to(device)) for name, value in tensors_of(self).items()})
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for name, value in tensors_of(self).items():
            vars(self)[name] = self.own(value) if value.is_inference() else pin_address(value)


def tensors_of(module: torch.nn.Module) -> dict[str, Tensor]:
    """Its attributes that are neither parameters nor buffers."""
    return {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}


def by_row(rows: Tensor, like: Tensor) -> Tensor:
    """A value per environment, shaped to broadcast against `like`."""
    return rows.reshape(rows.shape[0], *[1] * (like.dim() - 1))


def by_rows(rows: Tensor, chosen: Tensor | float, others: Tensor) -> Tensor:
    mask = by_row(rows, others)
    if others.dtype == torch.bool:  # ONNX Runtime cannot choose between bools
        return mask & (chosen.bool() if isinstance(chosen, Tensor) else bool(chosen)) | ~mask & others
    return torch.where(mask, chosen, others)


def differentiated(*tensors: Tensor | None) -> bool:
    """Whether a derivative is being taken through any of them, in either mode."""
    if forward_ad._current_level >= 0:  # noqa: SLF001
        return True
    return torch.is_grad_enabled() and True in [tensor.requires_grad for tensor in tensors if tensor is not None]
