"""Thinning, farthest points and occupancy, as `torchray_kernels.clouds` describes them."""

import math

import numpy as np
import torch
import warp as wp
from torch import Tensor

from torchray_kernels.clouds import AXIS_FACTORS, MAX_CUBE, MIXERS, NO_CODE, SALT_FACTOR, Grid
from torchray_kernels.warp.lanes import (
    PACKET,
    Lanes,
    count,
    equal,
    greatest,
    int_bits,
    lane_numbers,
    lanes,
    least,
    less,
    less_as_ints,
    minimum,
    select,
    snippet,
    struct,
    whole,
    with_bits,
)
from torchray_kernels.warp.memory import (
    Memory,
    load_lanes,
    load_vec3,
    part,
    present,
    put_lanes,
    put_real,
    put_vec3,
    put_word,
    take_ticket,
    word,
)
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401
from torchray_kernels.warp.rows import (
    Packet,
    append,
    inside,
    load_flags,
    load_points,
    long_word,
    put_long,
    row_of,
    run_rows,
)

wp.set_module_options({"enable_backward": False, "fuse_fp": False})


@struct
class Thin:
    points: Memory
    valid: Memory
    salt: Memory
    chosen: Memory
    scratch: Memory
    tickets: Memory
    envs: int
    padded: int  # the points, in whole packets
    scale: float


_CODES = f"""typedef unsigned U __attribute__((ext_vector_type(16)));
I good = __builtin_convertvector(__builtin_bit_cast(B, (Bits)p.valid), I) != 0;
U h = (unsigned)salt * {SALT_FACTOR}u;
#define AXIS(a, factor) {{ F cube = __builtin_elementwise_floor(__builtin_bit_cast(F, a) * scale + 0.5f); \\
    good &= __builtin_elementwise_abs(cube) < {MAX_CUBE}f; \\
    h += (U)__builtin_convertvector(good ? cube : 0, I) * factor; }}
AXIS(p.x, {AXIS_FACTORS[0]}u) AXIS(p.y, {AXIS_FACTORS[1]}u) AXIS(p.z, {AXIS_FACTORS[2]}u)
if (scale == 0) h += (U{{{str([*range(PACKET)])[1:-1]}}} + (unsigned)at) * {AXIS_FACTORS[0]}u;
h = (h ^ h >> 16) * {MIXERS[0]}u; h = (h ^ h >> 16) * {MIXERS[1]}u;
return __builtin_bit_cast(V, good ? (I)(h >> 2) : {NO_CODE});"""


@wp.func_native(snippet(Lanes, _CODES))
def codes_of(p: Packet, scale: float, salt: int, at: int) -> Lanes:
    """As int bits."""


@wp.func
def choose_between(codes: Memory, room: Memory, low: int, high: int, chosen: Memory, found: int) -> int:
    """Adds the points whose codes lie in [low, high). Codes are even, so each is sorted by going to its own place."""
    numbers = part(room, 0, codes.size + PACKET)
    n = int(0)
    at = int(0)
    while at < codes.size:
        code = load_lanes(codes, at)
        within = less_as_ints(code, with_bits(code, -1, high)) & ~less_as_ints(code, with_bits(code, -1, low))
        append(numbers, n, int_bits(lane_numbers() + float(at)), within)
        n += count(within)
        at += PACKET
    # Pairs of a code and a number: two places for each point, and one more for those that are pushed along.
    table = part(room, numbers.size, 6 * n + 4)
    for place in range(3 * n + 2):
        put_word(table, 2 * place, NO_CODE)
    spread = float(2 * n) / float(high - low)
    for i in range(n):
        number = word(numbers, i)
        own = word(codes, number)
        at = 2 * int(float(own - low) * spread)
        while word(table, at) < own:
            at += 2
        while own != word(table, at):
            pushed = word(table, at)
            pushed_number = word(table, at + 1)
            put_word(table, at, own)
            put_word(table, at + 1, number)
            if pushed == NO_CODE:
                break
            own = pushed
            number = pushed_number
            at += 2
    at = int(0)
    total = int(found)
    while at < table.size and total < chosen.size:
        put_long(chosen, total, word(table, at + 1))
        total += wp.where(word(table, at) != NO_CODE, 1, 0)
        at += 2
    return total


@wp.kernel
def thin_rows(call: Thin) -> None:
    scratch = row_of(call.scratch, take_ticket(call.tickets, 1), 4)
    codes = part(scratch, 0, call.padded)
    room = part(scratch, call.padded, scratch.size - call.padded)
    while True:
        env = take_ticket(call.tickets, 0)
        if env >= call.envs:
            break
        points = row_of(call.points, env, 4)
        valid = row_of(call.valid, env, 1)
        chosen = row_of(call.chosen, env, 8)
        salt = word(row_of(call.salt, env, 4), 0)
        returns = int(1)
        at = int(0)
        while at < valid.size:
            n = wp.min(PACKET, valid.size - at)
            mask = load_flags(valid, at, n)
            if mask == 0:
                put_lanes(codes, at, with_bits(lanes(0.0), -1, NO_CODE))
            else:
                put_lanes(codes, at, codes_of(load_points(points, at, n, mask), call.scale, salt, at))
            returns += count(mask)
            at += PACKET
        # Only the lowest codes are sorted. The first guess is right if each point has a cube to itself.
        found = int(0)
        low = int(0)
        share = (1.1 * float(chosen.size) + 16.0) / float(returns)
        while found < chosen.size and low < NO_CODE:
            high = wp.max(int(wp.min(share, 1.0) * float(NO_CODE)), low + 1)
            found = choose_between(codes, room, low, high, chosen, found)
            share *= 1.1 * float(chosen.size + 1) / float(found + 1)
            low = high
        for place in range(found, chosen.size):
            put_long(chosen, place, -1)


@struct
class Farthest:
    points: Memory
    candidates: Memory
    chosen: Memory
    scratch: Memory  # for each packet of candidates, their x, y, z and squared gaps
    tickets: Memory
    envs: int


@wp.func
def place_of_candidate(number: int) -> int:
    return 4 * PACKET * (number // PACKET) + number % PACKET


@wp.func
def next_farthest(scratch: Memory, end: int, last: wp.vec3) -> int:
    widest = lanes(-1.0)
    starts = lanes(0.0)
    at = int(0)
    while at < end:
        dx = load_lanes(scratch, at) - last[0]
        dy = load_lanes(scratch, at + PACKET) - last[1]
        dz = load_lanes(scratch, at + 2 * PACKET) - last[2]
        gap = minimum(dx * dx + dy * dy + dz * dz, load_lanes(scratch, at + 3 * PACKET))
        put_lanes(scratch, at + 3 * PACKET, gap)
        wider = less(widest, gap)
        starts = select(wider, float(at), starts)
        widest = select(wider, gap, widest)
        at += 4 * PACKET
    return int(least(select(equal(widest, greatest(widest)), starts * 0.25 + lane_numbers(), float(end))))


@wp.kernel
def farthest_rows(call: Farthest) -> None:
    scratch = row_of(call.scratch, take_ticket(call.tickets, 1), 4)
    while True:
        env = take_ticket(call.tickets, 0)
        if env >= call.envs:
            break
        points = row_of(call.points, env, 4)
        candidates = row_of(call.candidates, env, 8)
        chosen = row_of(call.chosen, env, 8)
        n = int(0)
        while n < candidates.size:
            number = long_word(candidates, n)
            if number < 0:
                break
            at = place_of_candidate(n)
            if n % PACKET == 0:
                for axis in range(4):
                    put_lanes(scratch, at + axis * PACKET, lanes(-1.0))
            put_vec3(scratch, at, PACKET, load_vec3(points, number * points.item_stride, points.axis_stride))
            put_real(scratch, at + 3 * PACKET, wp.inf)
            n += 1
        best = int(0)
        for place in range(wp.min(n, chosen.size)):
            put_long(chosen, place, long_word(candidates, best))
            at = place_of_candidate(best)
            put_real(scratch, at + 3 * PACKET, -1.0)
            best = next_farthest(scratch, 4 * PACKET * ((n + PACKET - 1) // PACKET), load_vec3(scratch, at, PACKET))
        for place in range(n, chosen.size):
            put_long(chosen, place, -1)


@struct
class Occupy:
    points: Memory
    valid: Memory
    key: Memory
    elements: Memory
    grid: Memory
    scratch: Memory
    tickets: Memory
    envs: int
    low_x: float
    low_y: float
    low_z: float
    scale_x: float
    scale_y: float
    scale_z: float
    cells_x: float
    cells_y: float
    cells_z: float
    kept_from: int


@wp.func_native("__builtin_memset((void*)memory.address, 0, memory.size);")
def clear(memory: Memory) -> None: ...


@wp.func_native("assert(at >= 0 && at < memory.size); ((char*)memory.address)[at] = value;")
def put_flag(memory: Memory, at: int, value: bool) -> None: ...


@wp.func_native("return (int)(((unsigned)a | 1u) * (unsigned)element + (unsigned)b);")
def bits_of(a: int, b: int, element: int) -> int: ...


@wp.kernel
def occupy_rows(call: Occupy) -> None:
    cells = row_of(call.scratch, take_ticket(call.tickets, 1), 4)
    while True:
        env = take_ticket(call.tickets, 0)
        if env >= call.envs:
            break
        points = row_of(call.points, env, 4)
        valid = row_of(call.valid, env, 1)
        found = int(0)
        at = int(0)
        while at < valid.size:
            n = wp.min(PACKET, valid.size - at)
            mask = load_flags(valid, at, n)
            if mask != 0:
                p = load_points(points, at, n, mask)
                x = (p.x - call.low_x) * call.scale_x
                y = (p.y - call.low_y) * call.scale_y
                z = (p.z - call.low_z) * call.scale_z
                mask &= inside(x, call.cells_x) & inside(y, call.cells_y) & inside(z, call.cells_z)
                append(cells, found, int_bits((whole(z) * call.cells_y + whole(y)) * call.cells_x + whole(x)), mask)
                found += count(mask)
            at += PACKET
        grid = row_of(call.grid, env, 1)
        clear(grid)
        if present(call.key):
            a = word(row_of(call.key, env, 4), 0)
            b = word(row_of(call.key, env, 4), call.key.item_stride)
            for i in range(found):
                cell = word(cells, i)
                put_flag(grid, cell, bits_of(a, b, word(call.elements, cell)) >= call.kept_from)
        else:
            for i in range(found):
                put_flag(grid, word(cells, i), True)


def thin(points: Tensor, valid: Tensor, salt: Tensor, scale: float, count: int) -> Tensor:
    chosen, padded = salt.new_empty(len(points), count, dtype=torch.int64), -(-valid.shape[1] // PACKET) * PACKET
    tensors: list[Tensor | None] = [points, valid.contiguous(), salt, chosen]
    run_rows(thin_rows, Thin, tensors, 8 * padded + 2 * PACKET, padded, padded, scale)
    return chosen


def farthest(points: Tensor, candidates: Tensor, count: int) -> Tensor:
    chosen, n = candidates.new_empty(len(points), count), candidates.shape[1]
    run_rows(farthest_rows, Farthest, [points, candidates.contiguous(), chosen], 4 * (n + PACKET), n * count // PACKET)
    return chosen


def occupy(points: Tensor, valid: Tensor, grid: Grid, key: Tensor | None, elements: Tensor | None) -> Tensor:
    # NumPy asks for huge pages, which are first written six times as fast.
    filled, n = torch.from_numpy(np.empty((len(points), math.prod(grid.cells)), bool)), valid.shape[1]
    tensors = [points, valid.contiguous(), key, None if elements is None else elements[None], filled]
    numbers = *grid.low, *grid.scale, *grid.cells, grid.kept_from
    run_rows(occupy_rows, Occupy, tensors, n + PACKET, n + filled.shape[1] // PACKET, *numbers)
    return filled.view(len(points), *grid.cells[::-1])
