"""Arguments in a form that asks for no variants of a kernel.

Triton compiles anew for each None, each pointer that is not aligned, and each number that is 1 or a multiple of 16.
That can be turned off for an argument, but not within a tuple. So a strided tensor is an aligned pointer, and its
offset and three strides each as 4 n + 2. A tensor that is absent is a null pointer.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchray_kernels.triton.machine import in_place
from torchray_kernels.triton.vectors import Matrix, Quaternion, Vector, pose_of

Strided: TypeAlias = tl.tuple
ALIGNMENT = 16
_NULLS = {dtype: torch.empty(0, dtype=dtype, device="cpu") for dtype in (torch.float32, torch.int32, torch.bool)}


def kernel(*wide: str) -> Callable[[Any], Any]:
    """Like `triton.jit`. Only the pointers that it names are written 16 bytes at a time."""

    def decorate(function: Any) -> Any:
        plain = [name for name in inspect.signature(function).parameters if name.islower() and name not in wide]
        return triton.jit(function, do_not_specialize=plain)

    return decorate


def null(dtype: torch.dtype) -> Tensor:
    return _NULLS[dtype]


def aligned(tensor: Any) -> Any:
    """Only a view that starts within a line of the geometry is copied."""
    return tensor.clone() if tensor is not None and tensor.data_ptr() % ALIGNMENT else tensor


def strided(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> tuple[Any, ...]:
    if tensor is None:
        return null(dtype), 2, 2, 2, 2
    strides = (*tensor.stride(), 0, 0)[:3]
    offset = min(tensor.data_ptr() % ALIGNMENT // tensor.element_size(), int(tensor.storage_offset()))
    if offset:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=False))
        tensor = tensor.as_strided((offset + last + 1,), (1,), tensor.storage_offset() - offset)
    return tensor, *(4 * number + 2 for number in (offset, *strides))


@triton.jit
def is_given(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.int64) != 0


@triton.jit
def number_of(source: Strided, place: tl.constexpr) -> tl.tensor:
    """In 64 bits, because a small view may have the strides of a huge tensor."""
    return (in_place(source[place]) >> 2).to(tl.int64)


@triton.jit
def address(source: Strided, env: tl.tensor, item: tl.tensor) -> tl.tensor:
    return source[0] + (number_of(source, 1) + env * number_of(source, 2) + item * number_of(source, 3))


@triton.jit
def load_vector(source: Strided, env: tl.tensor, item: tl.tensor, first_axis: tl.constexpr) -> Vector:
    stride = number_of(source, 4)
    at = address(source, env, item) + first_axis * stride
    return tl.load(at), tl.load(at + stride), tl.load(at + stride + stride)


@triton.jit
def load_quaternion(source: Strided, env: tl.tensor, item: tl.tensor, first_axis: tl.constexpr) -> Quaternion:
    w = tl.load(address(source, env, item) + first_axis * number_of(source, 4))
    return w, load_vector(source, env, item, first_axis + 1)


@triton.jit
def load_pose(pos: Strided, quat: Strided, env: tl.tensor, item: tl.tensor) -> tuple[Matrix, Vector, tl.tensor]:
    return pose_of(load_vector(pos, env, item, 0), load_quaternion(quat, env, item, 0))


@triton.jit
def is_due(active: Strided, env: tl.tensor) -> tl.tensor:
    return tl.load(address(active, env, 0), is_given(active[0]), 1) != 0
