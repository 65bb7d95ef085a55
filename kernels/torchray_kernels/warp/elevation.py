"""An elevation map's update. `reference.elevation` states it more plainly."""

import warp as wp
from torch import Tensor

from torchray_kernels.elevation import LEAST_VARIANCE, PARTS, RAY_MARGIN, WALL_STEPS, Frame, Rules
from torchray_kernels.warp.lanes import (
    PACKET,
    Lanes,
    absolute,
    at_most,
    count,
    first,
    int_bits,
    lane_numbers,
    lanes,
    less,
    less_as_ints,
    select,
    snippet,
    struct,
    whole,
    with_bits,
)
from torchray_kernels.warp.memory import (
    Memory,
    gather,
    load_lanes,
    load_vec3,
    part,
    put_lanes,
    put_real,
    put_word,
    real,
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
    load_run,
    long_word,
    row_of,
    run_rows,
)

wp.set_module_options({"enable_backward": False, "fuse_fp": False})

# A thread's planes, a word for each cell: the highest point; of those near it, the sums of their heights and of their
# squared distances, their count, and a bit for each column and row of the cell that they lie in. Then whether
# it has a wall, and whether a ray passed under it.
TOP, LEVEL, SQUARES, COUNT, BITS, WALL, WORN, PLANES = range(8)
# Its lists, a word for each point on the map.
CELL, Z, SQUARE, BIT, LISTS = range(5)


@struct
class Fuse:
    maps: Memory
    slots: Memory
    points: Memory
    valid: Memory
    source: Memory
    sources: Memory
    placing: Memory
    shift: Memory
    rays: Memory
    scratch: Memory
    tickets: Memory
    envs: int
    side: int
    noise: float
    step: float
    gate: float
    doubt: float
    ageing: float
    max_variance: float


@wp.func_native(
    "assert(at >= 0 && at + n <= to.size); float* p = (float*)to.address + at; __builtin_memset(p, 0, 4 * (size_t)n);"
)
def put_zeros(to: Memory, at: int, n: int) -> None: ...


@wp.func_native(
    "assert(at >= 0 && at + n <= to.size && start >= 0 && start + n <= source.size);"
    "__builtin_memcpy((float*)to.address + at, (float*)source.address + start, 4 * (size_t)n);"
)
def put_copy(to: Memory, at: int, source: Memory, start: int, n: int) -> None: ...


_BITS = f"""I x = __builtin_convertvector(__builtin_bit_cast(F, a) * {PARTS}, I) & {PARTS - 1};
I y = __builtin_convertvector(__builtin_bit_cast(F, b) * {PARTS}, I) & {PARTS - 1};
return __builtin_bit_cast(V, (I)1 << x | (I)1 << (y + {PARTS}));"""


@wp.func_native(snippet(Lanes, _BITS))
def part_bits(a: Lanes, b: Lanes) -> Lanes: ...


# A float's exponent is the place of the highest bit.
_FOOTPRINT = """I bits = __builtin_bit_cast(I, new_bits);
I old = __builtin_convertvector(__builtin_bit_cast(F, before), I);
I wide = __builtin_convertvector(__builtin_bit_cast(B, (Bits)widens), I) != 0;
I x = bits & 0xFFFF | (wide ? (I)1 << (old & 15) | (I)1 << (old >> 4 & 15) : 0);
I y = bits >> 16 & 0xFFFF | (wide ? (I)1 << (old >> 8 & 15) | (I)1 << (old >> 12 & 15) : 0);
#define HIGHEST(v) ((((I)__builtin_convertvector(v, F) >> 23) - 127) & 15)
I digits = HIGHEST(x & -x) | HIGHEST(x) << 4 | HIGHEST(y & -y) << 8 | HIGHEST(y) << 12;
return __builtin_bit_cast(V, __builtin_convertvector(digits, F));"""


@wp.func_native(snippet(Lanes, _FOOTPRINT))
def footprint_of(new_bits: Lanes, before: Lanes, widens: int) -> Lanes: ...


@wp.func
def scroll(after: Memory, before: Memory, side: int, dx: int, dy: int) -> None:
    """Each layer moves as one run of cells, and what that wraps around is then cleared."""
    cells = side * side
    moved = wp.clamp(dy * side + dx, -cells, cells)
    for layer in range(3):
        start = layer * cells
        put_copy(after, start + wp.max(-moved, 0), before, start + wp.max(moved, 0), cells - wp.abs(moved))
        put_zeros(after, start + wp.where(moved > 0, cells - moved, 0), wp.abs(moved))
        if dx != 0:
            for row in range(side):
                put_zeros(after, start + row * side + wp.where(dx > 0, side - dx, 0), wp.abs(dx))


@wp.func
def placed(p: Packet, placing: Memory, at: int) -> Lanes:
    return p.x * real(placing, at) + p.y * real(placing, at + 1) + p.z * real(placing, at + 2) + real(placing, at + 3)


@wp.func
def placed_point(p: wp.vec3, placing: Memory) -> wp.vec3:
    result = wp.vec3()
    for axis in range(3):
        m = load_vec3(placing, 4 * axis, 1)
        result[axis] = p[0] * m[0] + p[1] * m[1] + p[2] * m[2] + real(placing, 4 * axis + 3)
    return result


@wp.func
def sources_of(source: Memory, sources: Memory, at: int, n: int, spare: Memory) -> Packet:
    """Its mask is of the points that are new."""
    numbers = load_run(source, at * source.item_stride, source.item_stride, n)
    own = word(source, at * source.item_stride)
    same = with_bits(numbers, -1, own)
    if (less_as_ints(numbers, same) | less_as_ints(same, numbers)) == 0:
        p = load_vec3(sources, 4 * own, 1)
        return Packet(lanes(p[0]), lanes(p[1]), lanes(p[2]), wp.where(real(sources, 4 * own + 3) > 0.0, -1, 0))
    put_lanes(spare, 0, numbers)
    new = less(0.0, gather(sources, 3, 4, spare, 0))
    return Packet(
        gather(sources, 0, 4, spare, 0), gather(sources, 1, 4, spare, 0), gather(sources, 2, 4, spare, 0), new
    )


@wp.func
def list_points(call: Fuse, env: int, lists: Memory, spare: Memory) -> int:
    """Those that are new and on the map."""
    points = row_of(call.points, env, 4)
    valid = row_of(call.valid, env, 1)
    source = row_of(call.source, env, 4)
    sources = row_of(call.sources, env, 4)
    placing = row_of(call.placing, env, 4)
    room = lists.size // LISTS
    side = float(call.side)
    found = int(0)
    for packet in range((valid.size + PACKET - 1) // PACKET):
        at = packet * PACKET
        n = wp.min(PACKET, valid.size - at)
        mask = load_flags(valid, at, n)
        if mask == 0:
            continue
        p = load_points(points, at, n, mask)
        x = placed(p, placing, 0)
        y = placed(p, placing, 4)
        mask &= inside(x, side) & inside(y, side)
        if mask == 0:
            continue
        origin = sources_of(source, sources, at, n, spare)
        z = placed(p, placing, 8)
        mask &= origin.valid & at_most(z, real(placing, 12))
        dx = p.x - origin.x
        dy = p.y - origin.y
        dz = p.z - origin.z
        append(lists, CELL * room + found, int_bits(whole(y) * side + whole(x)), mask)
        append(lists, Z * room + found, z, mask)
        append(lists, SQUARE * room + found, dx * dx + dy * dy + dz * dz, mask)
        append(lists, BIT * room + found, part_bits(x, y), mask)
        found += count(mask)
    return found


@wp.func
def add_to(memory: Memory, at: int, value: float) -> None:
    put_real(memory, at, real(memory, at) + value)


@wp.func
def sum_points(lists: Memory, found: int, planes: Memory, plane: int, step: float) -> None:
    room = lists.size // LISTS
    for i in range(found):
        top = TOP * plane + word(lists, CELL * room + i)
        z = real(lists, Z * room + i)
        put_real(planes, top, wp.where(z > real(planes, top), z, real(planes, top)))
    for i in range(found):
        cell = word(lists, CELL * room + i)
        z = real(lists, Z * room + i)
        # Points below the top go to a spare cell, which saves a branch.
        below = real(planes, TOP * plane + cell) - z
        put_real(planes, WALL * plane + wp.where(below > WALL_STEPS * step, cell, plane - 1), 1.0)
        cell = wp.where(below <= step, cell, plane - 1)
        add_to(planes, LEVEL * plane + cell, z)
        add_to(planes, SQUARES * plane + cell, real(lists, SQUARE * room + i))
        add_to(planes, COUNT * plane + cell, 1.0)
        put_word(planes, BITS * plane + cell, word(planes, BITS * plane + cell) | word(lists, BIT * room + i))


@wp.func
def mark_rays(call: Fuse, env: int, after: Memory, worn: Memory, spare: Memory) -> None:
    rays = row_of(call.rays, env, 8)
    points = row_of(call.points, env, 4)
    sources = row_of(call.sources, env, 4)
    placing = row_of(call.placing, env, 4)
    side = float(call.side)
    for ray in range(rays.size):
        number = long_word(rays, ray)
        if number < 0:
            continue
        own = 4 * word(row_of(call.source, env, 4), number * call.source.item_stride)
        if not real(sources, own + 3) > 0.0:
            continue
        start = placed_point(load_vec3(sources, own, 1), placing)
        span = placed_point(load_vec3(points, number * points.item_stride, points.axis_stride), placing) - start
        length = wp.max(wp.abs(span[0]), wp.abs(span[1]))
        for packet in range((call.side // 2 + PACKET - 1) // PACKET):
            steps = lane_numbers() + float(packet * PACKET + 1)
            x = steps * (span[0] / length) + start[0]
            y = steps * (span[1] / length) + start[1]
            mask = less(steps, length - RAY_MARGIN) & at_most(steps, side / 2.0) & inside(x, side) & inside(y, side)
            if mask == 0:
                continue
            put_lanes(spare, 0, int_bits(select(mask, whole(y) * side + whole(x), 0.0)))
            mask &= less(steps * (span[2] / length) + start[2], gather(after, 0, 1, spare, 0) - call.step)
            while mask != 0:
                put_real(worn, word(spare, first(mask)), 1.0)
                mask &= mask - 1


@wp.func
def update_cells(call: Fuse, after: Memory, planes: Memory, plane: int) -> None:
    """It leaves the planes blank for the next environment."""
    cells = call.side * call.side
    for packet in range(cells // PACKET):
        at = packet * PACKET
        variance = load_lanes(after, cells + at)
        seen = less(0.0, variance)
        variance = select(seen, variance + call.ageing, 0.0)
        number = load_lanes(planes, COUNT * plane + at)
        hit = less(0.0, number)
        worn = less(0.0, load_lanes(planes, WORN * plane + at))
        if (hit | worn) == 0:
            put_lanes(after, cells + at, select(less(call.max_variance, variance), 0.0, variance))
            continue
        height = load_lanes(after, at)
        level = load_lanes(planes, LEVEL * plane + at) / number
        error = load_lanes(planes, SQUARES * plane + at) / number * call.noise + LEAST_VARIANCE
        rise = level - height
        tells = hit & ~(less(0.0, load_lanes(planes, WALL * plane + at)) & less(rise, -call.step))
        agrees = tells & seen & at_most(rise * rise, (variance + error) * call.gate)
        gain = variance / (variance + error)
        variance = select(agrees, gain * error, select(seen & (tells | worn), variance + call.doubt, variance))
        variance = select(less(call.max_variance, variance), 0.0, variance)
        starts = hit & ~less(0.0, variance) & at_most(error, call.max_variance)
        footprint = load_lanes(after, 2 * cells + at)
        widens = agrees & ~starts & at_most(absolute(rise), call.step)
        own = footprint_of(load_lanes(planes, BITS * plane + at), footprint, widens)
        put_lanes(after, at, select(starts, level, select(agrees, height + gain * rise, height)))
        put_lanes(after, cells + at, select(starts, error, variance))
        put_lanes(after, 2 * cells + at, select(starts | agrees, own, footprint))
        blank(planes, plane, at)


@wp.func
def blank(planes: Memory, plane: int, at: int) -> None:
    put_lanes(planes, TOP * plane + at, lanes(-wp.inf))
    for which in range(LEVEL, PLANES):
        put_lanes(planes, which * plane + at, lanes(0.0))


@wp.kernel
def fuse_rows(call: Fuse) -> None:
    scratch = row_of(call.scratch, take_ticket(call.tickets, 1), 4)
    cells = call.side * call.side
    # With a packet to spare, the planes also fall in different sets of the cache.
    plane = cells + PACKET
    spare = part(scratch, 0, PACKET)
    planes = part(scratch, PACKET, PLANES * plane)
    lists = part(scratch, PACKET + planes.size, scratch.size - PACKET - planes.size)
    for packet in range(plane // PACKET):
        blank(planes, plane, packet * PACKET)
    while True:
        env = take_ticket(call.tickets, 0)
        if env >= call.envs:
            break
        maps = row_of(call.maps, env, 4)
        slot = long_word(row_of(call.slots, env, 8), 0)
        shift = row_of(call.shift, env, 8)
        after = part(maps, 3 * cells * slot, 3 * cells)
        scroll(
            after, part(maps, 3 * cells * (1 - slot), 3 * cells), call.side, long_word(shift, 0), long_word(shift, 1)
        )
        sum_points(lists, list_points(call, env, lists, spare), planes, plane, call.step)
        mark_rays(call, env, after, part(planes, WORN * plane, cells), spare)
        update_cells(call, after, planes, plane)


def fuse(maps: Tensor, slots: Tensor, frame: Frame, rules: Rules) -> None:
    side, n = maps.shape[-1], frame.valid.shape[1]
    given = [x if name in ("points", "source") else x.contiguous() for name, x in frame._asdict().items()]
    words = PACKET + PLANES * (side * side + PACKET) + LISTS * (n + 2 * PACKET)
    run_rows(fuse_rows, Fuse, [maps, slots, *given], words, n + side * side, side, *rules)
