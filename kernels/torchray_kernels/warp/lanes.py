"""Vector arithmetic that compiles to single instructions, on any CPU, through clang's vector types.

`Lanes` holds a value for each ray of a packet, and `Slots` one for each slot of a node. A mask is an
int with a bit per element.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any, TypeVar, dataclass_transform

import warp as wp

from torchray_kernels import layout

PACKET = 16
# A packet is four runs of four rays, which lie one after another or form a tile of an image.
RUN = 4
Lanes: Any = wp.types.vector(PACKET, wp.float32)
Slots: Any = wp.types.vector(layout.WIDTH, wp.float32)

# The triangle test depends on how each product is rounded, so products are fused here and nowhere else.
# A CPU without the instruction has their exact value in a double.
_FUSED = """
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define FUSED(x, y, z) __builtin_elementwise_fma(x, y, z)
#else
#define WIDE(x) __builtin_convertvector(x, D)
#define FUSED(x, y, z) __builtin_convertvector(WIDE(x) * WIDE(y) + WIDE(z), F)
#endif
"""


T = TypeVar("T")


@dataclass_transform()
def struct(fields: type[T]) -> type[T]:
    """`wp.struct`, with its constructor made known to type checkers."""
    return wp.struct(fields)


def snippet(vector: Any, body: str) -> str:
    """C++ in which F, D, I and B are float, double, int and bool vectors of this width, and V is Warp's own type."""
    width = vector._length_
    types = "".join(
        f"typedef {scalar} {name} __attribute__((ext_vector_type({width})));"
        for scalar, name in (("float", "F"), ("double", "D"), ("int", "I"), ("bool", "B"))
    )
    bits = "unsigned short" if width == PACKET else "unsigned char"
    return f"{_FUSED}{types} typedef {bits} Bits; typedef wp::vec_t<{width}, float> V;\n{body}\n"


def _overloads(expression: str, result: Any, arity: int) -> Iterator[tuple[str, Any, tuple[Any, ...]]]:
    """(code, result type, argument types) for both widths, with any of the arguments but one a scalar."""
    for vector in (Lanes, Slots):
        for types in list(product((vector, float), repeat=arity))[:-1]:
            inputs = "".join(
                f"F {name} = {f'(F){argument}' if kind is float else f'__builtin_bit_cast(F, {argument})'};"
                for name, argument, kind in zip("xyz", "abc", types, strict=False)
            )
            returned = {
                None: f"__builtin_bit_cast(V, {expression})",
                int: f"__builtin_bit_cast(Bits, __builtin_convertvector({expression}, B))",
                float: expression,
            }[result]
            yield snippet(vector, f"{inputs} return {returned};"), result or vector, types


def _unary(expression: str, result: Any = None) -> Any:
    for code, returned, (first,) in _overloads(expression, result, 1):

        @wp.func_native(code)
        def unary(a: first) -> returned: ...

    return unary


def lanewise(expression: str, result: Any = None) -> Any:
    for code, returned, (first, second) in _overloads(expression, result, 2):

        @wp.func_native(code)
        def binary(a: first, b: second) -> returned: ...

    return binary


def _multiply_add(expression: str) -> Any:
    for code, returned, (first, second, third) in _overloads(expression, None, 3):

        @wp.func_native(code)
        def multiply_add(a: first, b: second, c: third) -> returned: ...

    return multiply_add


def _masked(expression: str) -> Any:
    for code, returned, (first, second) in _overloads(expression, None, 2):

        @wp.func_native(code)
        def masked(mask: int, a: first, b: second) -> returned: ...

    return masked


minimum = lanewise("x < y ? x : y")
maximum = lanewise("x > y ? x : y")
less = lanewise("x < y", int)
at_most = lanewise("x <= y", int)
less_as_ints = lanewise("__builtin_bit_cast(I, x) < __builtin_bit_cast(I, y)", int)
equal = lanewise("x == y", int)
fma = _multiply_add("FUSED(x, y, z)")
fms = _multiply_add("FUSED(x, y, -z)")
fnma = _multiply_add("FUSED(-x, y, z)")
select = _masked("__builtin_convertvector(__builtin_bit_cast(B, (Bits)mask), I) != 0 ? x : y")
negate = _unary("-x")
absolute = _unary("__builtin_elementwise_abs(x)")
root = _unary("__builtin_elementwise_sqrt(x)")
int_bits = _unary("__builtin_convertvector(x, I)")
whole = _unary("__builtin_convertvector(__builtin_convertvector(x, I), F)")


# Of a positive number: the power of two at or below it, and as int bits which power that is.
power_of_two = _unary("__builtin_bit_cast(I, x) & 0x7f800000")
exponent = _unary("(__builtin_bit_cast(I, x) >> 23) - 127")


def _fold(width: int, keep: str) -> str:
    """Halves a vector until one element is left; clang's own reductions pay to order NaNs."""
    steps, step = [], width // 2
    while step:
        swapped = ", ".join(str(lane ^ step) for lane in range(width))
        steps.append(f"y = __builtin_shufflevector(x, x, {swapped}); x = x {keep} y ? x : y;")
        step //= 2
    return f"F x = __builtin_bit_cast(F, a), y; {' '.join(steps)} return x[0];"


@wp.func_native(snippet(Slots, _fold(layout.WIDTH, "<")))
def least_slot(a: Slots) -> float: ...


@wp.func_native(snippet(Lanes, _fold(PACKET, "<")))
def least(a: Lanes) -> float: ...


@wp.func_native(snippet(Lanes, _fold(PACKET, ">")))
def greatest(a: Lanes) -> float: ...


@wp.func_native(snippet(Lanes, "return __builtin_bit_cast(V, (F)a);"))
def lanes(a: float) -> Lanes: ...


@wp.func_native(snippet(Lanes, f"return __builtin_bit_cast(V, F{{{str([*range(PACKET)])[1:-1]}}});"))
def lane_numbers() -> Lanes: ...


@wp.func_native(snippet(Slots, "return __builtin_bit_cast(V, ((I)word >> (I{0,4,8,12,16,20,24,28} ^ flip)) & 7);"))
def digits(word: int, flip: int) -> Slots:
    """The eight 4-bit digits of a word, as int bits; backwards if `flip` is 28."""


@wp.func_native(snippet(Slots, "return __builtin_bit_cast(V, (F)a);"))
def slots(a: float) -> Slots: ...


@wp.func_native(snippet(Slots, "return __builtin_bit_cast(V, F{1, 2, 4, 8, 16, 32, 64, 128});"))
def slot_bits() -> Slots: ...


_PERMUTE = """F x = __builtin_bit_cast(F, a); I i = __builtin_bit_cast(I, indices);
#ifdef __AVX2__
return __builtin_bit_cast(V, __builtin_ia32_permvarsf256(x, i));
#else
return __builtin_bit_cast(V, __builtin_shufflevector(x, i));
#endif"""


@wp.func_native(snippet(Slots, _PERMUTE))
def permute(a: Slots, indices: Slots) -> Slots: ...


_COMPRESS = f"""
#ifdef __AVX512VL__
F x = __builtin_bit_cast(F, a);
return __builtin_bit_cast(V, __builtin_ia32_compresssf256_mask(x, x, (Bits)mask));
#else
I indices = ((I)set_slots >> I{{0,4,8,12,16,20,24,28}}) & 7;
{_PERMUTE}
#endif"""


@wp.func_native(snippet(Slots, _COMPRESS))
def compress(a: Slots, mask: int, set_slots: int) -> Slots:
    """The masked elements first. `set_slots` lists them as digits, for CPUs that lack the instruction."""


_PICK = """typedef float F8 __attribute__((ext_vector_type(8))); typedef int I8 __attribute__((ext_vector_type(8)));
F x = __builtin_bit_cast(F, a); I8 i = __builtin_bit_cast(I8, indices); F8 y;
#ifdef __AVX512F__
x = __builtin_ia32_permvarsf512(x, __builtin_shufflevector(i, i, 0,1,2,3,4,5,6,7, -1,-1,-1,-1,-1,-1,-1,-1)); y = x.lo;
#elif defined(__AVX2__)
y = i > 7 ? (F8)__builtin_ia32_permvarsf256(x.hi, i) : (F8)__builtin_ia32_permvarsf256(x.lo, i);
#else
for (int k = 0; k < 8; ++k) y[k] = x[i[k]];
#endif
return __builtin_bit_cast(wp::vec_t<8, float>, y);"""


@wp.func_native(snippet(Lanes, _PICK))
def pick(a: Lanes, indices: Slots) -> Slots: ...


_TWICE = """F x = __builtin_bit_cast(F, a);
return __builtin_bit_cast(wp::vec_t<16, float>, __builtin_shufflevector(x, x, 0,1,2,3,4,5,6,7, 0,1,2,3,4,5,6,7));"""


@wp.func_native(snippet(Slots, _TWICE))
def twice(a: Slots) -> Lanes: ...


_LOOK_UP = """typedef float F8 __attribute__((ext_vector_type(8)));
F8 x = __builtin_bit_cast(F8, a); I i = __builtin_bit_cast(I, indices); F y;
#ifdef __AVX512F__
y = __builtin_ia32_permvarsf512(__builtin_shufflevector(x, x, 0,1,2,3,4,5,6,7, -1,-1,-1,-1,-1,-1,-1,-1), i);
#elif defined(__AVX2__)
y.lo = __builtin_ia32_permvarsf256(x, i.lo); y.hi = __builtin_ia32_permvarsf256(x, i.hi);
#else
for (int k = 0; k < 16; ++k) y[k] = x[i[k]];
#endif
return __builtin_bit_cast(V, y);"""


@wp.func_native(snippet(Lanes, _LOOK_UP))
def look_up(a: Slots, indices: Lanes) -> Lanes: ...


@wp.func_native("return __builtin_popcount(mask);")
def count(mask: int) -> int: ...


@wp.func_native("return __builtin_ctz(mask);")
def first(mask: int) -> int: ...


@wp.func_native("return (int)(a < b) | ((int)(a == b) & on_tie);")
def precedes(a: float, b: float, on_tie: int) -> int:
    """1 or 0, without a branch."""


@wp.func_native("return a < b;")
def is_below(a: int, b: int) -> int: ...


@wp.func_native(snippet(Lanes, "return __builtin_bit_cast(V, __builtin_bit_cast(I, a) & ~mask | bits);"))
def with_bits(a: Lanes, mask: int, bits: int) -> Lanes: ...
