"""From measurements along rays to points.

A cloud's x, y and z lie in three planes. Torch works on those with vector instructions, and on triples without.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchray import cloud_ops, rotations
from torchray.ledger import stored_mask
from torchray.module import differentiated, empty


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
    # A trial and a robot have one environment, and so need no kernel.
    if by_hand(*(part for own in lines for part in own)) and len(lines[0].value) > 1:
        return _in_one_pass(lines)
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


def _in_one_pass(lines: Sequence[Lines]) -> tuple[Tensor, Tensor]:
    sizes, like = [own.value.shape[1:].numel() for own in lines], lines[0].value
    points = empty((len(like), 3, sum(sizes)), torch.float32, like.device)
    masks = empty((len(like), sum(sizes)), torch.bool, like.device)
    for own, planes, mask in zip(lines, points.split(sizes, 2), masks.split(sizes, 1), strict=True):
        known, turn, pos = _transform(own.pose)
        rows = torch.cat([turn, pos[:, :, None]], 2).flatten(1, 2)[..., 0].mT
        poses = torch.cat([rows, known[..., None]], 2).float()
        rays = (None if x is None else _in_planes(x).expand(len(like), -1, -1) for x in own[3:])
        cloud_ops.place_on_cpu(planes, mask, own.value.float().flatten(1), own.valid.flatten(1), poses, *rays)
    return points.mT, masks


def _in_planes(rays: Tensor) -> Tensor:
    rays = rays.float().flatten(1, 2)
    return rays.mT.contiguous().mT if len(rays) == 1 else rays
