"""What is one instruction on the GPU, and takes Triton's own operations several. The interpreter gets those.

The loads are for memory that the running kernel does not write.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Words: TypeAlias = tl.tuple


@triton.jit
def bits_of(a: tl.tensor) -> tl.tensor:
    return a.to(tl.int32, bitcast=True)


COMPILED = tl.constexpr(isinstance(bits_of, triton.JITFunction))


@triton.jit
def word_at(pointer: tl.tensor, at: tl.constexpr) -> tl.tensor:
    if COMPILED:
        word = tl.inline_asm_elementwise(f"ld.global.nc.b32 $0, [$1+{4 * at}];", "=r,l", [pointer], tl.int32, True, 1)
    else:
        word = tl.load(pointer + at)
    return word


@triton.jit
def real_at(pointer: tl.tensor, at: tl.constexpr) -> tl.tensor:
    return word_at(pointer, at).to(tl.float32, bitcast=True)


@triton.jit
def four_at(pointer: tl.tensor, at: tl.constexpr) -> Words:
    """As floats, from 16 aligned bytes. If they go unused, the load is not compiled."""
    if COMPILED:
        load: tl.constexpr = f"ld.global.nc.v4.b32 {{$0, $1, $2, $3}}, [$4+{4 * at}];"
        a, b, c, d = tl.inline_asm_elementwise(
            load, "=f,=f,=f,=f,l", [pointer], (tl.float32, tl.float32, tl.float32, tl.float32), True, 1
        )
    else:
        a, b, c, d = real_at(pointer, at), real_at(pointer, at + 1), real_at(pointer, at + 2), real_at(pointer, at + 3)
    return a, b, c, d


@triton.jit
def two_at(pointer: tl.tensor, at: tl.constexpr) -> Words:
    if COMPILED:
        load: tl.constexpr = f"ld.global.nc.v2.b32 {{$0, $1}}, [$2+{4 * at}];"
        a, b = tl.inline_asm_elementwise(load, "=f,=f,l", [pointer], (tl.float32, tl.float32), True, 1)
    else:
        a, b = real_at(pointer, at), real_at(pointer, at + 1)
    return a, b


@triton.jit
def load_words(pointer: tl.tensor, count: tl.constexpr) -> Words:
    words: Words = ()
    for at in tl.static_range(0, count, 4):
        words = words + four_at(pointer, at)
    return words


@triton.jit
def shifted_up(high: tl.tensor, low: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """The high word of the pair, after a shift by the lowest five bits of `shift`."""
    if COMPILED:
        bits = tl.inline_asm_elementwise(
            "shf.l.wrap.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, shift], tl.int32, True, 1
        )
    else:
        bits = (pair_of(high, low) << (shift & 31) >> 32).to(tl.int32)
    return bits


@triton.jit
def shifted_down(high: tl.tensor, low: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """The low word."""
    if COMPILED:
        bits = tl.inline_asm_elementwise(
            "shf.r.wrap.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, shift], tl.int32, True, 1
        )
    else:
        bits = (pair_of(high, low) >> (shift & 31)).to(tl.int32)
    return bits


@triton.jit
def pair_of(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    return (high.to(tl.int64) << 32) | low.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def pick_bytes(high: tl.tensor, low: tl.tensor, digits: tl.tensor) -> tl.tensor:
    """Four of the pair's bytes, by the lowest four hexadecimal digits. With 8 added, a byte is filled with its sign."""
    if COMPILED:
        word = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, digits], tl.int32, True, 1)
    else:
        word = tl.zeros_like(low)
        for place in tl.static_range(4):
            digit = digits >> 4 * place
            byte = (pair_of(high, low) >> 8 * (digit & 7)).to(tl.int8).to(tl.int32)
            word |= (tl.where((digit & 8) != 0, byte >> 7, byte) & 255) << 8 * place
    return word


@triton.jit
def with_sign(bits: tl.tensor, word: tl.tensor) -> tl.tensor:
    """Shifts the word's sign in from below."""
    return shifted_up(bits, word, tl.full(word.shape, 1, tl.int32))


@triton.jit
def in_place(a: tl.tensor) -> tl.tensor:
    """Itself. What is made from it then stays in its loop, and holds no registers in the rest of it."""
    if COMPILED:
        if a.dtype.primitive_bitwidth == 32:
            a = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [a], a.dtype, False, 1)
    return a


@triton.jit
def fused(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c, rounded once. The interpreter's `tl.fma` rounds the product too."""
    if COMPILED:
        result = tl.fma(a, b, c)
    else:
        result = (a.to(tl.float64) * b.to(tl.float64) + c.to(tl.float64)).to(tl.float32)
    return result


@triton.jit
def reciprocal(a: tl.tensor) -> tl.tensor:
    """What `1.0 / a` compiles to, less six instructions for sizes outside 1e-38 to 1e38."""
    if COMPILED:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [a], tl.float32, True, 1)
    else:
        result = 1.0 / a
    return result
