"""A stereo camera's shadows and jitter, on images [..., H, W]. Both give new values and a new mask.

A return that is lost reads `fill`, and what was no return stays as it was.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def shadow(
    value: Tensor, valid: Tensor, depth: Tensor, scale: float, first: float, nearest: float, fill: float
) -> tuple[Tensor, Tensor]:
    """Column j lies at first + j - scale / depth in the other image.

    A return is lost if that is below zero, or beyond where one on its right lies. A miss is infinitely far, and no
    return nearer than `nearest`.
    """
    columns = torch.arange(valid.shape[-1], dtype=depth.dtype, device=depth.device) + first
    # Torch would multiply a plain number by the reciprocal, which rounds twice.
    there = columns - torch.where(valid, depth.new_full((), scale) / depth.detach().clamp(min=nearest), 0)
    lost = valid & ((there.flip(-1).cummin(-1).values.flip(-1) < there) | (there < 0))
    return value.masked_fill(lost, fill), valid & ~lost


def sources(bits: Tensor, limits: Sequence[int]) -> Tensor:
    """The pixel [..., H * W] that each one reads, from its int32 `bits`.

    Their high half moves it down and their low half right, as signed numbers h: by one for each limit that h reaches,
    and back by one for each that ~h does. It stops at the border.
    """
    height, width = bits.shape[-2:]
    rows, columns = torch.arange(height, device=bits.device)[:, None], torch.arange(width, device=bits.device)
    down, right = bits >> 16, bits << 16 >> 16
    for limit in limits:
        rows = rows + (down >= limit).int() - (down < -limit).int()
        columns = columns + (right >= limit).int() - (right < -limit).int()
    return (rows.clamp(0, height - 1) * width + columns.clamp(0, width - 1)).flatten(-2)


def jitter(value: Tensor, valid: Tensor, bits: Tensor, limits: Sequence[int], fill: float) -> tuple[Tensor, Tensor]:
    """A return takes the value of its source, and is lost if that is no return."""
    index = sources(bits, limits)
    taken, found = (x.flatten(-2).gather(-1, index).view(x.shape) for x in (value, valid))
    return torch.where(valid, taken.masked_fill(~found, fill), value), valid & found
