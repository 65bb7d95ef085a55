"""Where lines cross shapes, surface by surface, in the shape's own frame.

Each function takes origins and unit directions [rays, 3] and returns distances [rays, n], NaN where there is
no crossing, with outward normals [rays, n, 3].
"""

import torch
from torch import Tensor

from torchray_kernels import layout

Crossings = tuple[Tensor, Tensor]


def _at(origin: Tensor, direction: Tensor, t: Tensor) -> Tensor:
    return origin[:, None] + t[..., None] * direction[:, None]


def _join(*parts: Crossings) -> Crossings:
    return torch.cat([t for t, _ in parts], 1), torch.cat([normal for _, normal in parts], 1)


def _quadric(origin: Tensor, direction: Tensor, weights: Tensor) -> Crossings:
    """The surface sum(weights * point**2) = 1."""
    a, b = (weights * direction * direction).sum(-1), (weights * origin * direction).sum(-1)
    closest = origin - (b / a)[:, None] * direction
    half = ((1 - (weights * closest * closest).sum(-1)) / a).sqrt()
    t = torch.stack([-b / a - half, -b / a + half], 1)
    return t, weights * _at(origin, direction, t)


def _faces(origin: Tensor, direction: Tensor, half: Tensor, axis: int) -> Crossings:
    """The two unbounded planes across one axis."""
    sides = origin.new_tensor([-1, 1])
    t = (sides * half[axis] - origin[:, axis, None]) / direction[:, axis, None]
    normal = origin.new_zeros(*t.shape, 3)
    normal[..., axis] = sides
    return t, normal


def _rectangles(origin: Tensor, direction: Tensor, half: Tensor, slack: Tensor, axis: int) -> Crossings:
    t, normal = _faces(origin, direction, half, axis)
    parallel = direction.abs() < layout.PADDING
    reach = half + parallel * (slack[:, None] + 4 * layout.ROUNDING * half)
    inside = (_at(origin, direction, t).abs() <= reach[:, None] * (1 + 1e-12)) | (normal != 0)
    return t.where(inside.all(-1), torch.nan), normal


def _round_side(origin: Tensor, direction: Tensor, radius: Tensor, reach: Tensor) -> Crossings:
    t, normal = _quadric(origin, direction, origin.new_tensor([1, 1, 0]) / radius**2)
    return t.where(_at(origin, direction, t)[..., 2].abs() <= reach, torch.nan), normal


def primitive(kind: int, origin: Tensor, direction: Tensor, half: Tensor, slack: Tensor) -> Crossings:
    if kind == layout.ELLIPSOID:
        return _quadric(origin, direction, half**-2)
    if kind == layout.BOX:
        return _join(*(_rectangles(origin, direction, half, slack, axis) for axis in range(3)))
    if kind == layout.PLANE:
        t, normal = _rectangles(origin, direction, half, slack, 2)
        return t[:, 1:].where(direction[:, 2:] < 0, torch.nan), normal[:, 1:]
    if kind == layout.CYLINDER:
        t, normal = _faces(origin, direction, half, 2)
        caps = t.where(_at(origin, direction, t)[..., :2].norm(dim=-1) <= half[0], torch.nan), normal
        return _join(caps, _round_side(origin, direction, half[0], half[2]))
    parts = [_round_side(origin, direction, half[0], half[2] - half[0])]
    for side in (-1, 1):
        centre = origin.new_tensor([0, 0, side]) * (half[2] - half[0])
        t, normal = _quadric(origin - centre, direction, half[0] ** -2)
        parts.append((t.where(side * normal[..., 2] >= 0, torch.nan), normal))
    return _join(*parts)


def triangles(origin: Tensor, direction: Tensor, corners: Tensor) -> Crossings:
    """A line crosses a triangle if it passes all three edges on the same side."""
    a, b, c = corners.unbind(1)
    normal = torch.linalg.cross(b - a, c - a)
    moment, along = torch.linalg.cross(origin, direction), direction @ normal.T
    sides = torch.stack(
        [direction @ torch.linalg.cross(p, q).T + moment @ (q - p).T for p, q in ((a, b), (b, c), (c, a))]
    )
    inside = (sides / along >= -1e-9).all(0)
    t = ((a * normal).sum(-1) - origin @ normal.T) / along
    return t.where(inside, torch.nan), normal.expand(len(origin), -1, -1)
