"""Shadows and jitter, as `reference.stereo` describes them, on contiguous images [n, H, W]."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchray_kernels.triton.launch import Launch, Launcher, run

BLOCK = 1024


@triton.jit
def lesser(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b)


@triton.jit
def shadow_rows(
    result: tl.tensor,
    kept: tl.tensor,
    value: tl.tensor,
    valid: tl.tensor,
    depth: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    first: tl.tensor,
    nearest: tl.tensor,
    fill: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """A program takes a row from its right end."""
    column = width - 1 - tl.arange(0, WIDTH)
    at, inside = tl.program_id(0).to(tl.int64) * width + column, column >= 0
    good = tl.load(valid + at, inside, 0) != 0
    disparity = tl.div_rn(scale, tl.maximum(tl.load(depth + at, good, 1.0), nearest))
    there = column + first - tl.where(good, disparity, 0.0)
    lost = good & ((tl.associative_scan(there, 0, lesser) < there) | (there < 0))
    tl.store(result + at, tl.where(lost, fill, tl.load(value + at, inside, 0.0)), inside)
    tl.store(kept + at, good != lost, inside)


@triton.jit
def jitter_pixels(
    result: tl.tensor,
    kept: tl.tensor,
    value: tl.tensor,
    valid: tl.tensor,
    bits: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    fill: tl.tensor,
    LIMITS: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(height * width, BLOCK)
    start = (tl.program_id(0) // blocks).to(tl.int64) * height * width
    pixel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside, row, column = pixel < height * width, pixel // width, pixel % width
    drawn, good = tl.load(bits + start + pixel, inside, 0), tl.load(valid + start + pixel, inside, 0) != 0
    down, right = drawn >> 16, drawn << 16 >> 16
    for k in tl.static_range(COUNT):
        row += (down >= LIMITS[k]).to(tl.int32) - (~down >= LIMITS[k]).to(tl.int32)
        column += (right >= LIMITS[k]).to(tl.int32) - (~right >= LIMITS[k]).to(tl.int32)
    moved = tl.minimum(tl.maximum(row, 0), height - 1) * width + tl.minimum(tl.maximum(column, 0), width - 1)
    source = start + tl.where(good, moved, pixel)
    found = tl.load(valid + source, inside, 0) != 0
    tl.store(result + start + pixel, tl.where(good != found, fill, tl.load(value + source, inside, 0.0)), inside)
    tl.store(kept + start + pixel, found, inside)


def shadow(
    value: Tensor,
    valid: Tensor,
    depth: Tensor,
    scale: float,
    first: float,
    nearest: float,
    fill: float,
    launcher: Launcher = run,
) -> tuple[Tensor, Tensor]:
    (images, height, width), results = value.shape, (torch.empty_like(value), torch.empty_like(valid))
    padded, arguments = triton.next_power_of_2(width), (value, valid, depth, width, scale, first, nearest, fill)
    # Unfused, it rounds as the twin does, and so loses the same pixels.
    options = {"WIDTH": padded, "num_warps": min(max(padded // 256, 1), 16), "enable_fp_fusion": False}
    launcher(Launch(shadow_rows, images * height, (*results, *arguments), options))
    return results


def jitter(
    value: Tensor, valid: Tensor, bits: Tensor, limits: Sequence[int], fill: float, launcher: Launcher = run
) -> tuple[Tensor, Tensor]:
    (images, height, width), results = value.shape, (torch.empty_like(value), torch.empty_like(valid))
    arguments, options = (value, valid, bits, height, width, fill), {"LIMITS": tuple(limits), "COUNT": len(limits)}
    programs = images * triton.cdiv(height * width, BLOCK)
    launcher(Launch(jitter_pixels, programs, (*results, *arguments), options | {"BLOCK": BLOCK}))
    return results
