"""Quaternions in the order wxyz, on the last axis of tensors that broadcast."""

import torch
from torch import Tensor


def normalise(quat: Tensor) -> Tensor:
    """A zero quaternion becomes NaN, which the kernels treat as a bad pose."""
    return quat / quat.square().sum(-1, keepdim=True).sqrt()


def multiply(a: Tensor, b: Tensor) -> Tensor:
    a, b = torch.broadcast_tensors(a, b)
    (aw, av), (bw, bv) = a.split([1, 3], -1), b.split([1, 3], -1)
    return torch.cat([aw * bw - (av * bv).sum(-1, keepdim=True), aw * bv + bw * av + torch.linalg.cross(av, bv)], -1)


def rotate(quat: Tensor, vector: Tensor) -> Tensor:
    axis, vector = torch.broadcast_tensors(quat[..., 1:], vector)
    twice = 2 * torch.linalg.cross(axis, vector)
    rotated: Tensor = vector + quat[..., :1] * twice + torch.linalg.cross(axis, twice)
    return rotated


def conjugate(quat: Tensor) -> Tensor:
    return torch.cat([quat[..., :1], -quat[..., 1:]], -1)


def matrix(quat: Tensor) -> Tensor:
    return rotate(quat[..., None, :], torch.eye(3, dtype=quat.dtype, device=quat.device)).mT
