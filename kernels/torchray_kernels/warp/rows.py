"""What the kernels on clouds share: an environment is a task, and its points are read a packet at a time."""

import ctypes
from typing import Any

import torch
import warp as wp
from torch import Tensor

from torchray_kernels.warp.lanes import PACKET, Lanes, at_most, less, snippet, struct
from torchray_kernels.warp.memory import Memory
from torchray_kernels.warp.threads import available_threads, compiled

# Fewer points or cells do not repay waking a thread.
MIN_ITEMS_PER_THREAD = 16_384


@struct
class Packet:
    x: Lanes
    y: Lanes
    z: Lanes
    valid: int


@wp.func
def row_of(memory: Memory, env: int, item_bytes: int) -> Memory:
    """In 64 bits: all rows together may have more elements than an int counts."""
    address = memory.address + wp.uint64(item_bytes) * wp.uint64(env) * wp.uint64(memory.env_stride)
    return Memory(address, memory.size, 0, memory.item_stride, memory.axis_stride)


_FLAGS = """assert(at >= 0 && at + n <= memory.size); char* p = (char*)memory.address + at;
typedef char C __attribute__((ext_vector_type(16))); C x; int mask = 0;
if (n == 16) { __builtin_memcpy(&x, p, 16); return __builtin_bit_cast(Bits, __builtin_convertvector(x != 0, B)); }
#pragma clang loop unroll(disable) vectorize(disable)
for (int k = 0; k < n; ++k) mask |= (p[k] != 0) << k;
return mask;"""


@wp.func_native(snippet(Lanes, _FLAGS))
def load_flags(memory: Memory, at: int, n: int) -> int: ...


# The slow way is kept small, so that the compiler inlines it.
_RUN = """assert(at >= 0 && at + (n - 1) * stride < memory.size); float* p = (float*)memory.address + at; F x;
if (__builtin_expect(n == 16 && stride == 1, 1)) __builtin_memcpy(&x, p, 64);
else {
    float slow[16];
#pragma clang loop unroll(disable) vectorize(disable)
    for (int k = 0; k < 16; ++k) slow[k] = p[(k < n ? k : 0) * stride];
    __builtin_memcpy(&x, slow, 64);
}
return __builtin_bit_cast(V, x);"""


@wp.func_native(snippet(Lanes, _RUN))
def load_run(memory: Memory, at: int, stride: int, n: int) -> Lanes:
    """The lanes past `n` repeat the first."""


@wp.func
def load_points(points: Memory, at: int, n: int, valid: int) -> Packet:
    """Fast where each coordinate lies in a plane of its own, as a cloud's do."""
    start = at * points.item_stride
    return Packet(
        load_run(points, start, points.item_stride, n),
        load_run(points, start + points.axis_stride, points.item_stride, n),
        load_run(points, start + 2 * points.axis_stride, points.item_stride, n),
        valid,
    )


@wp.func
def inside(along: Lanes, cells: float) -> int:
    return at_most(0.0, along) & less(along, cells)


_APPEND = """assert(at >= 0 && at + 16 <= memory.size); float* p = (float*)memory.address + at;
F x = __builtin_bit_cast(F, a);
#ifdef __AVX512F__
x = __builtin_ia32_compresssf512_mask(x, x, (Bits)mask); __builtin_memcpy(p, &x, 64);
#else
if (mask == 0xFFFF) __builtin_memcpy(p, &x, 64);
else for (int k = 0; k < 16; ++k) { *p = x[k]; p += mask >> k & 1; }
#endif"""


@wp.func_native(snippet(Lanes, _APPEND))
def append(memory: Memory, at: int, a: Lanes, mask: int) -> None:
    """The masked lanes, one after another. It may spoil the rest of a packet's room."""


@wp.func_native("assert(at >= 0 && at < memory.size); ((long long*)memory.address)[at] = value;")
def put_long(memory: Memory, at: int, value: int) -> None: ...


@wp.func_native("assert(at >= 0 && at < memory.size); return (int)((long long*)memory.address)[at];")
def long_word(memory: Memory, at: int) -> int: ...


def rows_of(tensor: Tensor | None) -> tuple[int, ...]:
    """As a `Memory` whose size is that of one row."""
    if tensor is None:
        return ()
    sizes, strides = tensor.shape[1:], tensor.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides[1:], strict=True))
    return tensor.data_ptr(), span, *strides[:3]


def run_rows(kernel: Any, call: Any, tensors: list[Tensor | None], words: int, items: int, *numbers: Any) -> None:
    """The struct `call` has the tensors, `words` of scratch for each thread, tickets, the rows, and the numbers."""
    envs = len(tensors[0])  # type: ignore[arg-type]
    threads = max(min(available_threads(), envs, envs * items // MIN_ITEMS_PER_THREAD), 1)
    scratch = torch.empty(threads, -(-max(words, 1) // PACKET) * PACKET, dtype=torch.int32, device="cpu")
    tickets = (ctypes.c_int * 2)()
    given = call.ctype(*map(rows_of, (*tensors, scratch)), (ctypes.addressof(tickets), len(tickets)), envs, *numbers)
    compiled(kernel, call)(given, threads)
