"""An elevation map's update, in four launches. `reference.elevation` states it more plainly."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchray_kernels import elevation
from torchray_kernels.triton.clouds import BLOCK, load_points, options, own_points
from torchray_kernels.triton.launch import Launch, Launcher, run

PARTS, RAY_MARGIN, LEAST_VARIANCE = map(tl.constexpr, (elevation.PARTS, elevation.RAY_MARGIN, elevation.LEAST_VARIANCE))
# Of `sums`, for the points near each cell's top. `bits` has one for each column and row of the cell that they lie in.
LEVEL, SQUARES, COUNT, WALL, WORN, PLANES = map(tl.constexpr, range(6))
WALL_STEPS = tl.constexpr(elevation.WALL_STEPS)
CELLS = 256


@triton.jit
def placed(x: tl.tensor, y: tl.tensor, z: tl.tensor, row: tl.tensor) -> tl.tensor:
    return x * tl.load(row) + y * tl.load(row + 1) + z * tl.load(row + 2) + tl.load(row + 3)


@triton.jit
def source_of(source: tl.tuple, sources: tl.tuple, env: tl.tensor, numbers: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Where it was, and whether it is new."""
    own = sources[0] + env * sources[1] + 4 * tl.load(source[0] + env * source[1] + numbers * source[2], mask, 0)
    return tl.load(own), tl.load(own + 1), tl.load(own + 2), mask & (tl.load(own + 3) > 0)


@triton.jit
def cell_of(x: tl.tensor, y: tl.tensor, side: tl.tensor) -> tl.tuple:
    return y.to(tl.int32) * side + x.to(tl.int32), (x >= 0) & (x < side) & (y >= 0) & (y < side)


@triton.jit
def earlier(
    maps: tl.tensor, slots: tl.tensor, shift: tl.tensor, env: tl.tensor, cell: tl.tensor, side: tl.tensor
) -> tl.tuple:
    """The addresses of these cells in the map before, and whether they were on it."""
    x, y = cell % side + tl.load(shift + 2 * env), cell // side + tl.load(shift + 2 * env + 1)
    before, inside = cell_of(x, y, side)
    return maps + (2 * env + 1 - tl.load(slots + env)) * 3 * side * side + before, inside


@triton.jit
def gather_points(
    tops: tl.tensor,
    sums: tl.tensor,
    bits: tl.tensor,
    points: tl.tuple,
    valid: tl.tensor,
    source: tl.tuple,
    sources: tl.tuple,
    placing: tl.tensor,
    n: tl.tensor,
    side: tl.tensor,
    step: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Finds the cells' tops, or with `sums` adds up the points near them."""
    env, numbers, good, px, py, pz = own_points(points, valid, n, BLOCK)
    ox, oy, oz, good = source_of(source, sources, env, numbers, good)
    row, cells = placing + 13 * env, side * side
    x, y, z = placed(px, py, pz, row), placed(px, py, pz, row + 4), placed(px, py, pz, row + 8)
    cell, inside = cell_of(x, y, side)
    good &= inside & (z <= tl.load(row + 12))
    if sums is None:
        tl.atomic_max(tops + env * cells + cell, z, good, sem="relaxed")
    else:
        below = tl.load(tops + env * cells + cell, good, 0.0) - z
        own, dx, dy, dz = sums + env * PLANES * cells + cell, px - ox, py - oy, pz - oz
        tl.store(own + WALL * cells, 1.0, good & (below > WALL_STEPS * step))
        good &= below <= step
        tl.atomic_add(own + LEVEL * cells, z, good, sem="relaxed")
        tl.atomic_add(own + SQUARES * cells, dx * dx + dy * dy + dz * dz, good, sem="relaxed")
        tl.atomic_add(own + COUNT * cells, tl.full(z.shape, 1.0, tl.float32), good, sem="relaxed")
        column, line = (x * PARTS).to(tl.int32) & (PARTS - 1), (y * PARTS).to(tl.int32) & (PARTS - 1)
        tl.atomic_or(bits + env * cells + cell, 1 << column | 1 << (line + PARTS), good, sem="relaxed")


@triton.jit
def mark_rays(
    sums: tl.tensor,
    maps: tl.tensor,
    slots: tl.tensor,
    shift: tl.tensor,
    points: tl.tuple,
    source: tl.tuple,
    sources: tl.tuple,
    placing: tl.tensor,
    rays: tl.tensor,
    count: tl.tensor,
    side: tl.tensor,
    step: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A lane takes one sample of one ray."""
    blocks = tl.cdiv(count * (side // 2), BLOCK)
    env, sample = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    ray, steps, row = sample // (side // 2), (sample % (side // 2) + 1).to(tl.float32), placing + 13 * env
    numbers = tl.load(rays + env * count + ray, ray < count, -1)
    px, py, pz = load_points(points, env, numbers, numbers >= 0)
    ox, oy, oz, good = source_of(source, sources, env, numbers, numbers >= 0)
    x, y, z = placed(ox, oy, oz, row), placed(ox, oy, oz, row + 4), placed(ox, oy, oz, row + 8)
    dx, dy, dz = placed(px, py, pz, row) - x, placed(px, py, pz, row + 4) - y, placed(px, py, pz, row + 8) - z
    length = tl.maximum(tl.abs(dx), tl.abs(dy))
    cell, inside = cell_of(x + tl.div_rn(dx, length) * steps, y + tl.div_rn(dy, length) * steps, side)
    before, known = earlier(maps, slots, shift, env, cell, side)
    good &= inside & known & (steps < length - RAY_MARGIN)
    good &= z + tl.div_rn(dz, length) * steps < tl.load(before, good, 0.0) - step
    tl.store(sums + (env * PLANES + WORN) * side * side + cell, 1.0, good)


@triton.jit
def ends_of(bits: tl.tensor, old: tl.tensor, widens: tl.tensor) -> tl.tensor:
    """Two digits of a footprint. A float's exponent is the place of the highest bit."""
    bits = bits & 0xFFFF | tl.where(widens, 1 << (old & 15) | 1 << (old >> 4 & 15), 0)
    low, high = (bits & -bits).to(tl.float32), bits.to(tl.float32)
    return (low.to(tl.int32, bitcast=True) >> 23) - 127 + 16 * ((high.to(tl.int32, bitcast=True) >> 23) - 127)


@triton.jit
def update_cells(
    maps: tl.tensor,
    slots: tl.tensor,
    shift: tl.tensor,
    sums: tl.tensor,
    bits: tl.tensor,
    side: tl.tensor,
    rules: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    noise, step, gate, doubt, ageing, max_variance = rules
    cells = side * side
    blocks = cells // BLOCK
    env, cell = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    before, known = earlier(maps, slots, shift, env, cell, side)
    height, variance = tl.load(before, known, 0.0), tl.load(before + cells, known, 0.0)
    footprint, own = tl.load(before + 2 * cells, known, 0.0), sums + env * PLANES * cells + cell
    count = tl.load(own + COUNT * cells)
    hit, seen, worn = count > 0, variance > 0, tl.load(own + WORN * cells) > 0
    level = tl.div_rn(tl.load(own + LEVEL * cells), count)
    error = tl.load(own + SQUARES * cells) / count * noise + LEAST_VARIANCE
    rise, variance = level - height, tl.where(seen, variance + ageing, 0.0)
    tells = hit & ((tl.load(own + WALL * cells) == 0) | (rise >= -step))
    agrees = tells & seen & (rise * rise <= gate * (variance + error))
    gain = variance / (variance + error)
    variance = tl.where(agrees, gain * error, tl.where(seen & (tells | worn), variance + doubt, variance))
    variance = tl.where(variance > max_variance, 0.0, variance)
    starts = hit & (variance == 0) & (error <= max_variance)
    widens, old = agrees & ~starts & (tl.abs(rise) <= step), footprint.to(tl.int32)
    new = tl.load(bits + env * cells + cell)
    digits = ends_of(new, old, widens) + 256 * ends_of(new >> 16, old >> 8, widens)
    after = maps + (2 * env + tl.load(slots + env)) * 3 * cells + cell
    tl.store(after, tl.where(starts, level, tl.where(agrees, height + gain * rise, height)))
    tl.store(after + cells, tl.where(starts, error, variance))
    tl.store(after + 2 * cells, tl.where(starts | agrees, digits.to(tl.float32), footprint))


def fuse(maps: Tensor, slots: Tensor, frame: elevation.Frame, rules: elevation.Rules, launcher: Launcher = run) -> None:
    (envs, n), side, count = frame.valid.shape, maps.shape[-1], frame.rays.shape[1]
    tops, sums = maps.new_full((envs, side * side), -torch.inf), maps.new_zeros(envs, PLANES.value, side * side)
    bits = torch.zeros_like(tops, dtype=torch.int32)
    slots, valid, sources, placing, shift, rays = (x.contiguous() for x in (slots, frame.valid, *frame[3:]))
    points, source, origins = ((x, *x.stride()) for x in (frame.points, frame.source, sources))
    for totals in (None, sums):
        arguments = tops, totals, bits, points, valid, source, origins, placing, n, side, rules.step
        launcher(Launch(gather_points, envs * triton.cdiv(n, BLOCK), arguments, options()))
    if count:
        given = sums, maps, slots, shift, points, source, origins, placing, rays, count, side, rules.step
        launcher(Launch(mark_rays, envs * triton.cdiv(count * (side // 2), BLOCK), given, options()))
    last = maps, slots, shift, sums, bits, side, tuple(rules)
    launcher(Launch(update_cells, envs * side * side // CELLS, last, options(CELLS)))
