"""Loads and stores on tensors' memory, by word. In Warp's debug mode every one checks its bounds."""

import warp as wp

from torchray_kernels.warp.lanes import PACKET, Lanes, Slots, snippet, struct


@struct
class Memory:
    """A tensor: `size` elements from `address`, which is zero if the tensor is absent."""

    address: wp.uint64
    size: int
    env_stride: int
    item_stride: int
    axis_stride: int


def _span(elements: int | str, scalar: str = "int") -> str:
    return f"assert(at >= 0 && at + {elements} <= memory.size); {scalar}* p = ({scalar}*)memory.address + at;"


def _load(elements: int, result: str) -> str:
    return f"{_span(elements)} {result} value; __builtin_memcpy(&value, p, sizeof value); return value;"


def _store(elements: int) -> str:
    return f"{_span(elements)} __builtin_memcpy(p, &value, sizeof value);"


def _load_vector(vector: type, elements: int) -> str:
    return snippet(
        vector, f"{_span(elements)} F x; __builtin_memcpy(&x, p, sizeof x); return __builtin_bit_cast(V, x);"
    )


@wp.func
def present(memory: Memory) -> bool:
    return memory.address != wp.uint64(0)


@wp.func
def part(memory: Memory, start: int, size: int) -> Memory:
    return Memory(memory.address + wp.uint64(4) * wp.uint64(start), size, 0, 0, 0)


@wp.func
def place_of(memory: Memory, env: int, item: int, axis: int) -> int:
    return env * memory.env_stride + item * memory.item_stride + axis * memory.axis_stride


@wp.func_native(_load(1, "int"))
def word(memory: Memory, at: int) -> int: ...


@wp.func_native(_load(1, "float"))
def real(memory: Memory, at: int) -> float: ...


@wp.func_native(f"{_span(1, 'char')} return *p != 0;")
def flag(memory: Memory, at: int) -> bool: ...


@wp.func_native(_load_vector(Lanes, PACKET))
def load_lanes(memory: Memory, at: int) -> Lanes: ...


@wp.func_native(_load_vector(Slots, 8))
def load_slots(memory: Memory, at: int) -> Slots: ...


_EVERY_THIRD = """typedef float F4 __attribute__((ext_vector_type(4))); F4 part[12]; F a, b, c, x;
if (gap == 4) { __builtin_memcpy(&a, p, 64); __builtin_memcpy(&b, p + 16, 64); __builtin_memcpy(&c, p + 32, 64); }
else {
#pragma unroll
    for (int k = 0; k < 12; ++k) __builtin_memcpy(part + k, p + 3 * gap * (k / 3) + 4 * (k % 3), 16);
#define JOIN(v, k) v.lo.lo = part[k]; v.lo.hi = part[k + 1]; v.hi.lo = part[k + 2]; v.hi.hi = part[k + 3];
    JOIN(a, 0) JOIN(b, 4) JOIN(c, 8)
}
#pragma unroll
for (int k = 0; k < 16; ++k) { int i = 3 * k + axis; x[k] = i < 16 ? a[i & 15] : i < 32 ? b[i & 15] : c[i & 15]; }
return __builtin_bit_cast(V, x);"""
# How far n lanes reach when their runs start `gap` items apart. Only a full packet has a gap other than 4.
_ITEMS = "(3 * gap + n - 12)"
_STRIDED = """float x[16];
if (n == 16 && stride == 1) for (int k = 0; k < 4; ++k) __builtin_memcpy(x + 4 * k, p + k * gap, 16);
else if (stride == 0) for (int k = 0; k < 16; ++k) x[k] = p[0];
else for (int k = 0; k < 16; ++k) x[k] = p[(k < n ? (k >> 2) * gap + (k & 3) : 0) * stride];
return __builtin_bit_cast(V, x);"""


@wp.func_native(snippet(Lanes, _span("9 * gap + 12") + _EVERY_THIRD))
def load_axis(memory: Memory, at: int, gap: int, axis: int) -> Lanes:
    """One coordinate of a packet's vectors."""


@wp.func_native(snippet(Lanes, _span(f"({_ITEMS} - 1) * stride + 1", "float") + _STRIDED))
def load_strided(memory: Memory, at: int, gap: int, stride: int, n: int) -> Lanes:
    """The lanes past `n` repeat the first."""


@wp.func_native(
    snippet(
        Lanes,
        f"assert(indices >= 0 && indices + {PACKET} <= list.size); int* index = (int*)list.address + indices; F x;"
        "\n#pragma unroll\n"
        "for (int k = 0; k < 16; ++k) { int at = start + index[k] * stride; " + _span(1, "float") + " x[k] = *p; }"
        "return __builtin_bit_cast(V, x);",
    )
)
def gather(memory: Memory, start: int, stride: int, list: Memory, indices: int) -> Lanes:
    """The items whose numbers lie at `indices` in `list`."""


_EXTREMES = f"""assert(source >= 0 && source + 15 * stride + 16 <= memory.size); F low[16], high[16];
#pragma unroll
for (int k = 0; k < 16; ++k) {{
    __builtin_memcpy(low + k, (int*)memory.address + source + k * stride, 64); high[k] = low[k];
}}
#define EVEN(v) __builtin_shufflevector(v[2 * k], v[2 * k + 1], {str([*range(0, 32, 2)])[1:-1]})
#define ODD(v) __builtin_shufflevector(v[2 * k], v[2 * k + 1], {str([*range(1, 32, 2)])[1:-1]})
#pragma unroll
for (int level = 0; level < 4; ++level)
#pragma unroll
    for (int k = 0; k < 8 >> level; ++k) {{
        low[k] = EVEN(low) < ODD(low) ? EVEN(low) : ODD(low);
        high[k] = EVEN(high) > ODD(high) ? EVEN(high) : ODD(high);
    }}
{_span(2 * PACKET)} __builtin_memcpy(p, low, 64); __builtin_memcpy(p + 16, high, 64);"""


@wp.func_native(snippet(Lanes, _EXTREMES))
def put_extremes(memory: Memory, at: int, source: int, stride: int) -> None:
    """Of 16 lines, a line with each one's least value and then a line with each one's greatest."""


@wp.func_native(_store(1))
def put_word(memory: Memory, at: int, value: int) -> None: ...


@wp.func_native(_store(1))
def put_real(memory: Memory, at: int, value: float) -> None: ...


@wp.func_native(snippet(Lanes, f"{_span(PACKET)} F x = __builtin_bit_cast(F, value); __builtin_memcpy(p, &x, 64);"))
def put_lanes(memory: Memory, at: int, value: Lanes) -> None: ...


@wp.func_native(snippet(Slots, f"{_span(8)} F x = __builtin_bit_cast(F, value); __builtin_memcpy(p, &x, 32);"))
def put_slots(memory: Memory, at: int, value: Slots) -> None: ...


_FIRST_N = """
#define PUT(k, run) { auto copy = run; __builtin_memcpy(p + k * gap, &copy, sizeof copy); }
if (n < 16) for (int k = 0; k < n; ++k) p[k] = x[k];
else if (gap == 4) __builtin_memcpy(p, &x, sizeof x);
else { PUT(0, x.lo.lo) PUT(1, x.lo.hi) PUT(2, x.hi.lo) PUT(3, x.hi.hi) }"""


@wp.func_native(snippet(Lanes, f"{_span(_ITEMS)} I x = __builtin_bit_cast(I, value); {_FIRST_N}"))
def put_first_lanes(memory: Memory, at: int, gap: int, value: Lanes, n: int) -> None: ...


_INTERLEAVED = """F x = __builtin_bit_cast(F, a), y = __builtin_bit_cast(F, b), z = __builtin_bit_cast(F, c), all[3];
#pragma unroll
for (int k = 0; k < 48; ++k) all[k / 16][k % 16] = (k % 3 == 0 ? x : k % 3 == 1 ? y : z)[k / 3];
#define PUT_QUARTER(k, run) { auto copy = run; __builtin_memcpy(p + (k) / 3 * 3 * gap + (k) % 3 * 4, &copy, 16); }
#define PUT_LINE(k) PUT_QUARTER(4 * k, all[k].lo.lo) PUT_QUARTER(4 * k + 1, all[k].lo.hi) \\
    PUT_QUARTER(4 * k + 2, all[k].hi.lo) PUT_QUARTER(4 * k + 3, all[k].hi.hi)
if (n == 16) { PUT_LINE(0) PUT_LINE(1) PUT_LINE(2) }
else { F copy[3] = {all[0], all[1], all[2]}; for (int k = 0; k < 3 * n; ++k) p[k] = copy[k / 16][k % 16]; }"""


@wp.func_native(snippet(Lanes, _span(f"3 * {_ITEMS}", "float") + _INTERLEAVED))
def put_first_vectors(memory: Memory, at: int, gap: int, a: Lanes, b: Lanes, c: Lanes, n: int) -> None:
    """From a packet's three coordinates."""


@wp.func_native(
    snippet(
        Lanes,
        f"{_span(_ITEMS, 'char')} typedef char C __attribute__((ext_vector_type(16)));"
        f"C x = __builtin_convertvector(__builtin_bit_cast(B, (Bits)mask), C) & 1; {_FIRST_N}",
    )
)
def put_flags(memory: Memory, at: int, gap: int, mask: int, n: int) -> None: ...


@wp.func_native(f"{_span(1)} return __atomic_fetch_add(p, 1, __ATOMIC_RELAXED);")
def take_ticket(memory: Memory, at: int) -> int: ...


@wp.func_native("for (int k = 0; k < lines; ++k) __builtin_prefetch((int*)memory.address + at + 16 * k);")
def prefetch(memory: Memory, at: int, lines: int) -> None: ...


@wp.func
def load_vec3(memory: Memory, at: int, stride: int) -> wp.vec3:
    return wp.vec3(real(memory, at), real(memory, at + stride), real(memory, at + 2 * stride))


@wp.func
def put_vec3(memory: Memory, at: int, stride: int, value: wp.vec3) -> None:
    for axis in range(3):
        put_real(memory, at + axis * stride, value[axis])
