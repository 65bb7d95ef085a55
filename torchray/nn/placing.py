"""From measurements along rays to points."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchray import rotations


class Lines(NamedTuple):
    """One sensor's. A point is `pose` applied to start + value * stride."""

    value: Tensor  # [envs, sources, n]
    valid: Tensor
    pose: Tensor  # [envs, sources, 7]
    stride: Tensor  # [envs or 1, sources, n, 3]
    start: Tensor | None


def placed(lines: Sequence[Lines]) -> tuple[Tensor, Tensor]:
    """All points [envs, n, 3], zero where they are not valid, and their mask."""
    points = []
    for value, valid, pose, stride, start in lines:
        local = torch.where(valid, value, 0)[..., None] * stride
        local = local if start is None else local + start
        moved = pose[:, :, None, :3] + rotations.rotate(pose[:, :, None, 3:], local)
        points.append(torch.where(valid[..., None], moved, 0).flatten(1, 2))
    return torch.cat(points, 1), torch.cat([part.valid.flatten(1) for part in lines], 1)
