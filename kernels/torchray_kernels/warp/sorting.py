"""Rays that come in no order, as a Livox's do, are sorted by direction so that packets hold neighbours."""

import warp as wp

from torchray_kernels.warp import room
from torchray_kernels.warp.call import Call
from torchray_kernels.warp.lanes import (
    PACKET,
    RUN,
    Lanes,
    absolute,
    fma,
    greatest,
    int_bits,
    lanes,
    least,
    less,
    maximum,
    minimum,
    negate,
    select,
    whole,
)
from torchray_kernels.warp.loading import Chunk, Source, read_triple, size_of
from torchray_kernels.warp.memory import Memory, put_lanes, put_word, word
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401
from torchray_kernels.warp.rays import Triple, load_fields, scale

# Fewer rays than this would still be far apart when sorted.
MIN_RAYS = 512
SAMPLES = 4
# On the octahedron, a packet that is wider than this along two axes spans some 60 degrees each way.
WIDE = 0.6


def hilbert_curve() -> list[int]:
    """Every cell of the map, each beside the one before it."""
    cells, side = [(0, 0)], 1
    while side < room.CELLS:
        cells = [
            *((y, x) for x, y in cells),
            *((x, y + side) for x, y in cells),
            *((x + side, y + side) for x, y in cells),
            *((2 * side - 1 - y, side - 1 - x) for x, y in cells),
        ]
        side *= 2
    return [y * room.CELLS + x for x, y in cells]


@wp.func
def on_octahedron(call: Call, scratch: Memory, chunk: Chunk, at: int) -> Triple:
    read_triple(call.directions, scratch, chunk, Source(at, RUN, False), room.PACKETS)
    direction = load_fields(scratch, room.PACKETS)
    return scale(direction, 1.0 / size_of(direction))


@wp.func
def is_unordered(call: Call, scratch: Memory, chunk: Chunk) -> bool:
    if chunk.rays < MIN_RAYS:
        return False
    sample = int(0)
    while sample < SAMPLES:
        a = on_octahedron(call, scratch, chunk, chunk.rays // (SAMPLES * PACKET) * PACKET * sample)
        if not wp.min(greatest(a.x) - least(a.x), greatest(a.y) - least(a.y)) > WIDE:
            return False
        sample += 1
    return True


@wp.func
def cell_along(a: Lanes, other: Lanes, below: int) -> Lanes:
    """The octahedron's lower half folds outward to fill a square. A NaN goes to the first cell."""
    folded = 1.0 - absolute(other)
    place = select(below, select(less(a, 0.0), negate(folded), folded), a)
    half = 0.5 * float(room.CELLS)
    return whole(minimum(maximum(fma(place, half, half), 0.0), float(room.CELLS - 1)))


@wp.func
def sort_rays(call: Call, scratch: Memory, chunk: Chunk) -> None:
    """A counting sort along the curve, into SOURCES and PLACES."""
    i = int(0)
    while i < room.CELLS * room.CELLS:
        put_lanes(scratch, room.CELL_COUNTS + i, lanes(0.0))
        i += PACKET
    i = int(0)
    while i < chunk.rays:
        a = on_octahedron(call, scratch, chunk, i)
        below = less(a.z, 0.0)
        cells = fma(cell_along(a.y, a.x, below), float(room.CELLS), cell_along(a.x, a.y, below))
        put_lanes(scratch, room.PLACES + i, int_bits(cells + float(room.CELL_COUNTS)))
        i += PACKET
    i = int(0)
    while i < chunk.rays:
        cell = word(scratch, room.PLACES + i)
        put_word(scratch, cell, word(scratch, cell) + 1)
        i += 1
    before = int(0)
    i = int(0)
    while i < room.CELLS * room.CELLS:
        cell = room.CELL_COUNTS + word(scratch, room.CURVE + i)
        inside = word(scratch, cell)
        put_word(scratch, cell, before)
        before += inside
        i += 1
    i = int(0)
    while i < chunk.rays:
        cell = word(scratch, room.PLACES + i)
        place = word(scratch, cell)
        put_word(scratch, cell, place + 1)
        put_word(scratch, room.PLACES + i, place)
        put_word(scratch, room.SOURCES + place, i)
        i += 1
    # The last packet's spare lanes.
    while i % PACKET != 0:
        put_word(scratch, room.PLACES + i, 0)
        put_word(scratch, room.SOURCES + i, word(scratch, room.SOURCES + chunk.rays - 1))
        i += 1
