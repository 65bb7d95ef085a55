"""Shadows and jitter, as `reference.stereo` describes them, on contiguous images [n, H, W]."""

from collections.abc import Sequence

import torch
import warp as wp
from torch import Tensor

from torchray_kernels.warp.lanes import struct
from torchray_kernels.warp.memory import Memory, take_ticket
from torchray_kernels.warp.rows import row_of, run_rows

wp.set_module_options({"enable_backward": False, "fuse_fp": False})


@struct
class Images:
    value: Memory
    valid: Memory
    given: Memory  # the depths, or the bits
    result: Memory
    kept: Memory
    limits: Memory
    scratch: Memory
    tickets: Memory
    envs: int
    height: int
    width: int
    fill: float
    scale: float
    first: float
    nearest: float


_IMAGE = """const int height = call.height, width = call.width; const float fill = call.fill;
assert(call.value.size >= height * width && scratch.size >= 2 * width);
for (int row = 0; row < height; ++row) {
    const long long start = ((long long)image * height + row) * width;
    const float* __restrict value = (float*)call.value.address + start;
    const char* __restrict valid = (char*)call.valid.address + start;
    float* __restrict result = (float*)call.result.address + start;
    char* __restrict kept = (char*)call.kept.address + start;
"""

# Only the running minimum is serial, so it has a loop of its own, and the others are vectorised.
_SHADOW = """const float* __restrict depth = (float*)call.given.address + start;
    float* __restrict there = (float*)scratch.address; float* __restrict least = there + width;
    const float scale = call.scale, first = call.first, nearest = call.nearest;
    for (int j = 0; j < width; ++j) {
        float disparity = scale / (depth[j] > nearest ? depth[j] : nearest);
        there[j] = ((float)j + first) - (valid[j] ? disparity : 0.0f);
    }
    float running = there[width - 1];
    for (int j = width - 1; j >= 0; --j) least[j] = running = running < there[j] ? running : there[j];
    for (int j = 0; j < width; ++j) {
        char lost = valid[j] & (least[j] < there[j] | there[j] < 0.0f); float own = value[j];
        result[j] = lost ? fill : own; kept[j] = valid[j] ^ lost;
    }
}"""

_JITTER = """const int* __restrict bits = (int*)call.given.address + start;
    int* __restrict down = (int*)scratch.address; int* __restrict right = down + width;
    for (int j = 0; j < width; ++j) { down[j] = row; right[j] = j; }
    for (int k = 0; k < call.limits.size; ++k) {
        const int limit = ((int*)call.limits.address)[k];
        for (int j = 0; j < width; ++j) {
            int high = bits[j] >> 16, low = (short)bits[j];
            down[j] += (high >= limit) - (high < -limit); right[j] += (low >= limit) - (low < -limit);
        }
    }
    for (int j = 0; j < width; ++j) {
        int i = down[j] < 0 ? 0 : down[j] < height ? down[j] : height - 1;
        int k = right[j] < 0 ? 0 : right[j] < width ? right[j] : width - 1;
        right[j] = j + (((i - row) * width + k - j) & -(int)valid[j]);
    }
    for (int j = 0; j < width; ++j) { result[j] = value[right[j]]; kept[j] = valid[right[j]]; }
    for (int j = 0; j < width; ++j) { float taken = result[j]; result[j] = valid[j] > kept[j] ? fill : taken; }
}"""


@wp.func_native(_IMAGE + _SHADOW)
def shadow_image(call: Images, image: int, scratch: Memory) -> None: ...


@wp.func_native(_IMAGE + _JITTER)
def jitter_image(call: Images, image: int, scratch: Memory) -> None: ...


@wp.kernel
def spoil_images(call: Images) -> None:
    scratch = row_of(call.scratch, take_ticket(call.tickets, 1), 4)
    while True:
        image = take_ticket(call.tickets, 0)
        if image >= call.envs:
            break
        if call.scale > 0.0:
            shadow_image(call, image, scratch)
        else:
            jitter_image(call, image, scratch)


def _run(value: Tensor, valid: Tensor, given: Tensor, limits: Tensor | None, *numbers: float) -> tuple[Tensor, Tensor]:
    (_, height, width), result, kept = value.shape, torch.empty_like(value), torch.empty_like(valid)
    tensors = [*(x.flatten(1) for x in (value, valid, given, result, kept)), limits]
    run_rows(spoil_images, Images, tensors, 2 * width, height * width, height, width, *numbers)
    return result, kept


def shadow(
    value: Tensor, valid: Tensor, depth: Tensor, scale: float, first: float, nearest: float, fill: float
) -> tuple[Tensor, Tensor]:
    return _run(value, valid, depth, None, fill, scale, first, nearest)


def jitter(value: Tensor, valid: Tensor, bits: Tensor, limits: Sequence[int], fill: float) -> tuple[Tensor, Tensor]:
    return _run(value, valid, bits, bits.new_tensor([limits]), fill, 0.0, 0.0, 0.0)
