"""Quaternions in the order wxyz, on the last axis of tensors that broadcast."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchray_kernels import layout


class Pose(NamedTuple):
    pos: Tensor
    quat: Tensor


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


def identity(device: torch.device) -> Tensor:
    """A pose [1, 7]: a position, and then a quaternion."""
    return torch.eye(7, dtype=torch.float32, device=device)[3:4]


def compose(outer: Tensor, inner: Tensor) -> Tensor:
    """From a pose `inner` in the frame `outer` to that pose in the frame that `outer` is given in."""
    quat = outer[..., 3:]
    return torch.cat([outer[..., :3] + rotate(quat, inner[..., :3]), multiply(quat, inner[..., 3:])], -1)


def relative(frame: Tensor, pose: Tensor) -> Tensor:
    """The reverse of `compose`."""
    back = conjugate(frame[..., 3:])
    return torch.cat([rotate(back, pose[..., :3] - frame[..., :3]), multiply(back, pose[..., 3:])], -1)


def matrix(quat: Tensor) -> Tensor:
    return rotate(quat[..., None, :], torch.eye(3, dtype=quat.dtype, device=quat.device)).mT


def from_rpy(angles: Tensor) -> Tensor:
    """Roll about x, then pitch about the fixed y, then yaw about the fixed z."""
    (cr, cp, cy), (sr, sp, sy) = (angles / 2).cos().unbind(-1), (angles / 2).sin().unbind(-1)
    return torch.stack(
        [
            cr * cp * cy + sr * sp * sy,
            sr * cp * cy - cr * sp * sy,
            cr * sp * cy + sr * cp * sy,
            cr * cp * sy - sr * sp * cy,
        ],
        -1,
    )


def heading(quat: Tensor, *, by_y: bool = False) -> Tensor:
    """The turn about the vertical that gives the x axis its direction; with x upright or `by_y`, the y axis decides."""
    w, x, y, z = quat.unbind(-1)
    cos, sin = w * w + x * x - y * y - z * z, 2 * (w * z + x * y)
    upright = cos * cos + sin * sin < (2 if by_y else layout.UPRIGHT)
    cos, sin = torch.where(upright, w * w - x * x + y * y - z * z, cos), torch.where(upright, 2 * (w * z - x * y), sin)
    half, zero = torch.atan2(sin, cos) / 2, torch.zeros_like(w)
    return torch.stack([half.cos(), zero, zero, half.sin()], -1)


def slerp(start: Tensor, end: Tensor, fraction: Tensor) -> Tensor:
    """Along the shorter arc, at a steady rate."""
    cosine = (start * end).sum(-1, keepdim=True)
    end = torch.where(cosine < 0, -end, end)
    angle = cosine.abs().clamp(max=1 - 1e-6).acos()
    return normalise(((1 - fraction) * angle).sin() * start + (fraction * angle).sin() * end)


def from_matrix(turn: Tensor) -> Tensor:
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = (row.unbind(-1) for row in turn.unbind(-2))
    # Each row is the quaternion times one of its own components; the largest loses least.
    rows = (
        (1 + xx + yy + zz, zy - yz, xz - zx, yx - xy),
        (zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx),
        (xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy),
        (yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz),
    )
    products = torch.stack([torch.stack(row, -1) for row in rows], -2)
    largest = products.diagonal(0, -2, -1).argmax(-1)
    return normalise(products.take_along_dim(largest[..., None, None], -2)[..., 0, :])
