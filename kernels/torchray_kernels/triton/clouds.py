"""Thinning, farthest points and occupancy, as `torchray_kernels.clouds` describes them."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchray_kernels import clouds
from torchray_kernels.triton.launch import Launch, Launcher, run

FACTOR_X, FACTOR_Y, FACTOR_Z = map(tl.constexpr, clouds.AXIS_FACTORS)
MIXER_A, MIXER_B = map(tl.constexpr, clouds.MIXERS)
SALT_FACTOR, NO_CODE, MAX_CUBE = map(tl.constexpr, (clouds.SALT_FACTOR, clouds.NO_CODE, clouds.MAX_CUBE))
BLOCK = 1024


@triton.jit
def load_points(points: tl.tuple, env: tl.tensor, numbers: tl.tensor, mask: tl.tensor) -> tl.tuple:
    first = points[0] + env * points[1] + numbers * points[2]
    return tl.load(first, mask, 0.0), tl.load(first + points[3], mask, 0.0), tl.load(first + 2 * points[3], mask, 0.0)


@triton.jit
def own_points(points: tl.tuple, valid: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """A program's environment, its points' numbers, which of them are valid, and their coordinates."""
    blocks = tl.cdiv(n, BLOCK)
    env, numbers = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    good = tl.load(valid + env * n + numbers, numbers < n, 0) != 0
    x, y, z = load_points(points, env, numbers, good)
    return env, numbers, good, x, y, z


@triton.jit
def hash_points(
    codes: tl.tensor,
    points: tl.tuple,
    valid: tl.tensor,
    salt: tl.tensor,
    n: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    env, numbers, good, x, y, z = own_points(points, valid, n, BLOCK)
    x, y, z = tl.floor(x * scale + 0.5), tl.floor(y * scale + 0.5), tl.floor(z * scale + 0.5)
    good &= (tl.abs(x) < MAX_CUBE) & (tl.abs(y) < MAX_CUBE) & (tl.abs(z) < MAX_CUBE)
    code = (x.to(tl.int32) + tl.where(scale == 0, numbers, 0)) * FACTOR_X + y.to(tl.int32) * FACTOR_Y
    code += z.to(tl.int32) * FACTOR_Z + tl.load(salt + env + 0 * numbers) * SALT_FACTOR
    code = code.to(tl.uint32, bitcast=True)
    code = (code ^ (code >> 16)) * MIXER_A
    code = (code ^ (code >> 16)) * MIXER_B
    tl.store(codes + env * n + numbers, tl.where(good, (code >> 2).to(tl.int64), NO_CODE), numbers < n)


@triton.jit
def choose_farthest(
    chosen: tl.tensor, points: tl.tuple, candidates: tl.tensor, n: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A program holds all of an environment's candidates in its registers."""
    env, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    numbers = tl.load(candidates + env * n + lanes, lanes < n, -1)
    x, y, z = load_points(points, env, numbers, numbers >= 0)
    gaps = tl.where(numbers >= 0, float("inf"), -1.0)
    steps = tl.minimum(tl.sum((numbers >= 0).to(tl.int32), 0), count)
    step = tl.zeros_like(steps)
    while step < steps:
        best = tl.argmax(gaps, 0, tie_break_left=True)
        number = tl.load(candidates + env * n + best)
        tl.store(chosen + env * count + step, number)
        last_x, last_y, last_z = load_points(points, env, number, number >= 0)
        dx, dy, dz = x - last_x, y - last_y, z - last_z
        gaps = tl.where(lanes == best, -1.0, tl.minimum(dx * dx + dy * dy + dz * dz, gaps))
        step += 1


@triton.jit
def fill_cells(
    filled: tl.tensor,
    points: tl.tuple,
    valid: tl.tensor,
    key: tl.tensor,
    elements: tl.tensor,
    n: tl.tensor,
    low: tl.tuple,
    scale: tl.tuple,
    cells: tl.tuple,
    kept_from: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    env, _, good, x, y, z = own_points(points, valid, n, BLOCK)
    x, y, z = (x - low[0]) * scale[0], (y - low[1]) * scale[1], (z - low[2]) * scale[2]
    good &= (x >= 0) & (x < cells[0]) & (y >= 0) & (y < cells[1]) & (z >= 0) & (z < cells[2])
    cell = (z.to(tl.int32) * cells[1] + y.to(tl.int32)) * cells[0] + x.to(tl.int32)
    if key is not None:
        good &= (tl.load(key + 2 * env) | 1) * tl.load(elements + cell, good, 0) + tl.load(
            key + 2 * env + 1
        ) >= kept_from
    tl.store(filled + env * cells[0] * cells[1] * cells[2] + cell, good, good)


def options(block: int = BLOCK, warps: int = 4) -> dict[str, Any]:
    """Products are not fused, so that a point falls in the cell that it does in the twin."""
    return {"BLOCK": block, "num_warps": warps, "enable_fp_fusion": False}


def thin(points: Tensor, valid: Tensor, salt: Tensor, scale: float, count: int, launcher: Launcher = run) -> Tensor:
    (envs, n), codes = valid.shape, valid.new_empty(valid.shape, dtype=torch.int64)
    arguments = codes, (points, *points.stride()), valid.contiguous(), salt.contiguous(), n, float(scale)
    launcher(Launch(hash_points, envs * triton.cdiv(n, BLOCK), arguments, options()))
    return clouds.lowest_codes(codes, count)


def farthest(points: Tensor, candidates: Tensor, count: int, launcher: Launcher = run) -> Tensor:
    (envs, n), chosen = candidates.shape, candidates.new_full((len(points), count), -1)
    block = max(triton.next_power_of_2(n), 32)
    arguments = chosen, (points, *points.stride()), candidates.contiguous(), n, count
    launcher(Launch(choose_farthest, envs, arguments, options(block, warps=min(max(block // 512, 1), 16))))
    return chosen


def occupy(
    points: Tensor,
    valid: Tensor,
    grid: clouds.Grid,
    key: Tensor | None,
    elements: Tensor | None,
    launcher: Launcher = run,
) -> Tensor:
    (envs, n), filled = valid.shape, valid.new_zeros(len(valid), math.prod(grid.cells))
    tensors = (
        filled,
        (points, *points.stride()),
        valid.contiguous(),
        None if key is None else key.contiguous(),
        elements,
    )
    launcher(Launch(fill_cells, envs * triton.cdiv(n, BLOCK), (*tensors, n, *grid), options()))
    return filled.view(envs, *grid.cells[::-1])
