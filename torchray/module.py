"""The base of torchray's modules."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor


def pin_address(tensor: Tensor) -> Tensor:
    """Tells CUDA graphs that this tensor stays where it is, so they neither copy it nor refuse to update it."""
    if tensor.device.type != "cpu" and not torch.compiler.is_compiling():
        from torch._dynamo import mark_static_address

        mark_static_address(tensor, guard=False)
    return tensor


class DeviceModule(torch.nn.Module):
    """A module whose tensor attributes follow it between devices, and are otherwise left alone.

    They are not buffers: those would enter a `state_dict`, be rounded by `.half()`, and be overwritten
    from rank 0 by DistributedDataParallel.
    """

    def __init__(self) -> None:
        super().__init__()
        self._anchor = torch.empty(0)

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    def _own(self, tensor: Tensor) -> Tensor:
        """A copy here that can be updated in place: learners collect in `inference_mode` and reset outside it."""
        with torch.inference_mode(False):
            return pin_address(tensor.to(self.device, copy=True, memory_format=torch.contiguous_format))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = fn(self._anchor).device
        with torch.inference_mode(False):
            vars(self).update({name: pin_address(value.to(device)) for name, value in self._tensors().items()})
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for name, value in self._tensors().items():
            if value.is_inference():
                setattr(self, name, self._own(value))

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


def by_row(rows: Tensor, like: Tensor) -> Tensor:
    """A value per environment, shaped to broadcast against `like`."""
    return rows.reshape(rows.shape[0], *[1] * (like.dim() - 1))


def update_rows(held: Tensor, rows: Tensor, fresh: Tensor) -> Tensor:
    """Take `fresh` into the masked rows of `held`. The result is a tensor of its own, with those rows' gradients."""
    merged = torch.where(by_row(rows, held), fresh, held)
    held.copy_(merged.detach())
    return merged
