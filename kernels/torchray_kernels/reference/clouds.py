"""The kernels on clouds in plain torch. These are what is exported, so they use only what ONNX Runtime has."""

import math

import torch
from torch import Tensor

from torchray_kernels import hashing
from torchray_kernels.clouds import AXIS_FACTORS, MAX_CUBE, MIXERS, NO_CODE, SALT_FACTOR, Grid, lowest_codes


def thin(points: Tensor, valid: Tensor, salt: Tensor, scale: float, count: int) -> Tensor:
    cubes = (points * scale + 0.5).floor()
    near = cubes.abs() < MAX_CUBE
    x, y, z = torch.where(near, cubes, 0).long().unbind(-1)
    x = x if scale else x + torch.arange(points.shape[1], device=points.device)
    code = x * AXIS_FACTORS[0] + y * AXIS_FACTORS[1] + z * AXIS_FACTORS[2] + salt.long()[:, None] * SALT_FACTOR
    code = code & 0xFFFFFFFF
    for mixer in MIXERS:
        code = (code ^ (code // 2**16)) * mixer & 0xFFFFFFFF
    return lowest_codes(torch.where(valid & near.all(-1), code // 4, NO_CODE), count)


def farthest(points: Tensor, candidates: Tensor, count: int) -> Tensor:
    x, y, z = (axis.gather(1, candidates.clamp(min=0)) for axis in points.unbind(-1))

    def choose(step: Tensor, gaps: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A candidate that is absent or chosen has a gap of -1."""
        best = gaps.argmax(1, keepdim=True)
        number = torch.where(gaps.gather(1, best) >= 0, candidates.gather(1, best), -1)
        dx, dy, dz = (axis - axis.gather(1, best) for axis in (x, y, z))
        square = dx * dx + dy * dy + dz * dz
        gaps = torch.where(square < gaps, square, gaps).scatter(1, best, -1.0)
        return step + 1, gaps, chosen.scatter(1, step.expand_as(best), number)

    state = (
        candidates.new_zeros(()),
        torch.where(candidates >= 0, math.inf, -1.0).to(points.dtype),
        candidates.new_full((len(points), count), -1),
    )
    if torch.compiler.is_compiling():  # unrolled, it would take minutes to export
        return torch.while_loop(lambda step, gaps, chosen: step < count, choose, state)[2]  # type: ignore[no-any-return]
    for _ in range(count):
        state = choose(*state)
    return state[2]


def occupy(points: Tensor, valid: Tensor, grid: Grid, key: Tensor | None, elements: Tensor | None) -> Tensor:
    cell, total = torch.zeros_like(valid, dtype=torch.int64), math.prod(grid.cells)
    for axis in (2, 1, 0):
        along = (points[..., axis] - grid.low[axis]) * grid.scale[axis]
        valid = valid & (along >= 0) & (along < grid.cells[axis])
        cell = cell * grid.cells[axis] + torch.where(valid, along, 0).long()
    filled = points.new_zeros(len(points), total + 1).scatter(1, torch.where(valid, cell, total), 1.0)[:, :total] > 0
    if key is not None and elements is not None:
        filled = filled & (hashing.bits(key, elements) >= grid.kept_from)
    return filled.reshape(len(points), *grid.cells[::-1])
