"""Shadows and jitter, as `reference.stereo` describes them, on contiguous images [n, H, W]."""

from collections.abc import Sequence

import torch
import warp as wp
from torch import Tensor

from torchray_kernels.warp.lanes import PACKET, Lanes, snippet, struct
from torchray_kernels.warp.memory import Memory, take_ticket
from torchray_kernels.warp.rows import run_rows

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


# Each row in packets, from its right end. The lanes past that end are misses.
_PACKETS = f"""typedef char C __attribute__((ext_vector_type(16)));
#define COPY(to, from, size) if (n == 16) __builtin_memcpy(to, from, 16 * size); \\
    else for (int k = 0; k < n * size; ++k) ((char*)(to))[k] = ((char*)(from))[k];
const int height = call.height, width = call.width; const long long start = (long long)image * height * width;
const float* value = (float*)call.value.address + start; const char* valid = (char*)call.valid.address + start;
for (int row = 0; row < height; ++row) {{
    F least = 3e38f;
    for (int left = (width - 1) & -16; left >= 0; left -= 16) {{
        const int n = width - left < 16 ? width - left : 16, at = row * width + left;
        assert(at + n <= call.value.size);
        F result = 0; C flags = 0; I given = 0, column = I{{{str([*range(PACKET)])[1:-1]}}} + left;
        COPY(&flags, valid + at, 1) COPY(&given, (int*)call.given.address + start + at, 4)
        I good = __builtin_convertvector(flags, I) != 0, lost;
"""

_STORE = """result = lost ? call.fill : result; flags = __builtin_convertvector(good & ~lost & 1, C);
COPY((float*)call.result.address + start + at, &result, 4) COPY((char*)call.kept.address + start + at, &flags, 1) }}"""


def _shifted(name: str, shift: int) -> str:
    """Each lane takes the one so far on its right, or the last."""
    return f"__builtin_shufflevector({name}, {name}, {', '.join(str(min(k + shift, 15)) for k in range(PACKET))})"


_SHADOW = f"""COPY(&result, value + at, 4)
F disparity = call.scale / ((F)given > call.nearest ? (F)given : call.nearest);
F there = (__builtin_convertvector(column, F) + call.first) - (good ? disparity : 0.0f), own = there, next;
{"".join(f"next = {_shifted('own', shift)}; own = next < own ? next : own; " for shift in (1, 2, 4, 8))}
own = least < own ? least : own; least = own[0];
lost = good & ((own < there) | (there < 0.0f));
"""

_JITTER = """I high = given >> 16, low = given << 16 >> 16, down = row, right = column;
for (int k = 0; k < call.limits.size; ++k) {
    const int limit = ((int*)call.limits.address)[k]; // A comparison that holds gives -1.
    down += (high < -limit) - (high >= limit); right += (low < -limit) - (low >= limit);
}
down = down < 0 ? 0 : down < height ? down : height - 1; right = right < 0 ? 0 : right < width ? right : width - 1;
I source = (good ? down : row) * width + (good ? right : column < width ? column : width - 1);
#pragma unroll
for (int k = 0; k < 16; ++k) { result[k] = value[source[k]]; flags[k] = valid[source[k]]; }
lost = good & (__builtin_convertvector(flags, I) == 0);
"""


@wp.func_native(snippet(Lanes, _PACKETS + _SHADOW + _STORE))
def shadow_image(call: Images, image: int) -> None: ...


@wp.func_native(snippet(Lanes, _PACKETS + _JITTER + _STORE))
def jitter_image(call: Images, image: int) -> None: ...


@wp.kernel
def spoil_images(call: Images) -> None:
    while True:
        image = take_ticket(call.tickets, 0)
        if image >= call.envs:
            break
        if call.scale > 0.0:
            shadow_image(call, image)
        else:
            jitter_image(call, image)


def _run(value: Tensor, valid: Tensor, given: Tensor, limits: Tensor | None, *numbers: float) -> tuple[Tensor, Tensor]:
    (_, height, width), result, kept = value.shape, torch.empty_like(value), torch.empty_like(valid)
    tensors = [*(x.flatten(1) for x in (value, valid, given, result, kept)), limits]
    run_rows(spoil_images, Images, tensors, 0, height * width, height, width, *numbers)
    return result, kept


def shadow(
    value: Tensor, valid: Tensor, depth: Tensor, scale: float, first: float, nearest: float, fill: float
) -> tuple[Tensor, Tensor]:
    return _run(value, valid, depth, None, fill, scale, first, nearest)


def jitter(value: Tensor, valid: Tensor, bits: Tensor, limits: Sequence[int], fill: float) -> tuple[Tensor, Tensor]:
    return _run(value, valid, bits, bits.new_tensor([limits]), fill, 0.0, 0.0, 0.0)
