"""From measurements along rays to points.

A cloud's x, y and z lie in three planes. Torch works on those with vector instructions, and on triples without.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchray import rotations
from torchray.ledger import stored_mask
from torchray.module import BLOCK, differentiated, empty


class Lines(NamedTuple):
    """One sensor's. A point is `pose` applied to start + value * stride."""

    value: Tensor  # [envs, sources, n]
    valid: Tensor
    pose: Tensor  # [envs, sources, 7]
    stride: Tensor  # [envs or 1, sources, n, 3]
    start: Tensor | None


def by_hand(*tensors: Tensor | None) -> bool:
    """Whether to work in place, on a few environments at a time, so that temporaries stay in the CPU's cache."""
    first = tensors[0]
    return first is not None and first.is_cpu and not torch.compiler.is_compiling() and not differentiated(*tensors)


def placed(lines: Sequence[Lines]) -> tuple[Tensor, Tensor]:
    """All points [envs, n, 3], zero where they are not valid, and their mask."""
    if by_hand(*(part for own in lines for part in own)):
        return _in_blocks(lines)
    points, masks = [], []
    for value, valid, pose, stride, start in lines:
        known, turn, pos = _transform(pose)
        valid, value = valid & known[..., None], torch.where(valid, value, 0)
        local = [value * stride[..., k] if start is None else value * stride[..., k] + start[..., k] for k in range(3)]
        for k in range(3):
            pos = pos + turn[:, :, k] * local[k][:, None]
        points.append(torch.where(valid[:, None], pos, 0).flatten(2))
        masks.append(valid.flatten(1))
    return torch.cat(points, 2).mT, stored_mask(torch.cat(masks, 1))


def _transform(pose: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Which poses are numbers, [envs, sources]; rotations [envs, 3, 3, sources, 1]; positions [envs, 3, sources, 1]."""
    known = pose.abs().sum(-1) < 1e30
    pose = torch.where(known[..., None], pose, 0)
    return known, rotations.matrix(pose[..., 3:]).permute(0, 2, 3, 1)[..., None], pose[..., :3].mT[..., None]


def _in_blocks(lines: Sequence[Lines]) -> tuple[Tensor, Tensor]:
    sizes, like = [own.value.shape[1:].numel() for own in lines], lines[0].value
    points = empty((len(like), 3, sum(sizes)), torch.float32, like.device)
    masks = empty((len(like), sum(sizes)), torch.bool, like.device)
    for own, size, planes, mask in zip(lines, sizes, points.split(sizes, 2), masks.split(sizes, 1), strict=True):
        planes, mask = planes.unflatten(2, own.value.shape[1:]), mask.unflatten(1, own.value.shape[1:])
        (known, turn, pos), step = _transform(own.pose), max(BLOCK // 2 // size, 1)
        torch.mul(own.valid.view(torch.uint8), known[..., None].view(torch.uint8), out=mask.view(torch.uint8))
        stride, start = (None if x is None else x.movedim(-1, 1) for x in (own.stride, own.start))
        stride, start = (x.contiguous() if x is not None and len(x) == 1 else x for x in (stride, start))
        for first in range(0, len(like), step):
            rows = slice(first, first + step)
            kept, out = mask[rows, None].view(torch.uint8).float(), planes[rows]
            # A miss may read as NaN or infinity.
            local = (own.value[rows, None] * kept).nan_to_num_(0, 0, 0) * _of(stride, rows)
            if start is not None:
                local.addcmul_(_of(start, rows), kept)
            torch.mul(pos[rows], kept, out=out)
            for k in range(3):
                out.addcmul_(turn[rows, :, k], local[:, k, None])
    return points.mT, masks


def _of(rays: Tensor | None, rows: slice) -> Tensor:
    assert rays is not None
    return rays if len(rays) == 1 else rays[rows]
