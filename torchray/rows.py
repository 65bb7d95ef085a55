"""Selecting environments by mask, ids or slice, without reading from a GPU."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchray.errors import TorchrayError

Rows = Tensor | Sequence[int] | Sequence[bool] | slice | int | None


def resolve_rows(rows: Rows, envs: int, device: torch.device, *, repeats: bool = False) -> Tensor:
    """A bool mask [envs], or int64 ids, on the device. None is a mask of all. Ids on a GPU are not checked."""
    if rows is None:
        return torch.ones(envs, dtype=torch.bool, device=device)
    try:
        if isinstance(rows, slice):
            return torch.arange(envs, device=device)[rows]
        # torch takes no array that runs backwards.
        given = torch.as_tensor(rows.copy() if isinstance(rows, np.ndarray) else rows)
    except (TypeError, ValueError, RuntimeError):
        raise TorchrayError(f"rows must be int64 ids, a bool mask or a rising slice; got {rows!r:.200}") from None
    if given.dtype == torch.bool:
        if given.shape not in ((envs,), (envs, 1)):
            raise TorchrayError(f"a mask of rows must have the shape [{envs}]; got {list(given.shape)}")
        return given.reshape(envs).to(device)
    if (given.is_floating_point() or given.is_complex() or given.dtype == torch.uint8) and given.numel():
        raise TorchrayError(f"rows must be int64 ids, a bool mask or a slice; got {given.dtype}")
    ids = given.flatten().long()
    if ids.device.type == "cpu":
        outside = ids[(ids < 0) | (ids >= envs)]
        if len(outside):
            raise TorchrayError(f"there is no row {int(outside[0])}; rows go from 0 to {envs - 1}")
        if len(ids) == envs > 1 and ids.max() <= 1 and len(ids.unique()) < envs:
            raise TorchrayError("rows has a 0 or 1 for every environment, but whole numbers are ids; make a mask bool")
        if not repeats and len(ids.unique()) < len(ids):
            raise TorchrayError(f"row {int(ids.mode().values)} is given more than once; each takes one value")
    return ids.to(device)


def row_mask(rows: Rows, envs: int, device: torch.device) -> Tensor:
    return mask_of(resolve_rows(rows, envs, device, repeats=True), envs)


def mask_of(chosen: Tensor, envs: int) -> Tensor:
    """From resolved rows."""
    if chosen.dtype == torch.bool:
        return chosen.contiguous()
    return torch.zeros(envs, dtype=torch.bool, device=chosen.device).index_fill_(0, chosen, True)


def fit_rows(name: str, values: Tensor, rows: Tensor, shape: Sequence[int]) -> Tensor:
    """Values [len(rows), *shape] for resolved rows: one for every environment with a mask, and one per id with ids."""
    if values.shape not in (tuple(shape), (1, *shape), (len(rows), *shape)):
        each = "every environment" if rows.dtype == torch.bool else "each selected id"
        raise TorchrayError(
            f"{name} must have the shape {[len(rows), *shape]}, a row for {each}, or {list(shape)} for all alike; "
            f"got {list(values.shape)}"
        )
    return values.expand(len(rows), *shape)


def write_rows(target: Tensor, rows: Tensor, values: Tensor) -> None:
    """In place, from what `fit_rows` gives. Other rows keep their bits."""
    if rows.dtype == torch.bool:
        torch.where(rows.reshape(-1, *[1] * (target.dim() - 1)), values.detach(), target, out=target)
    else:
        target.index_copy_(0, rows, values.detach())
