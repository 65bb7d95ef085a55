"""A packet over the cells of a height field, a ray in each lane.

A ray's height over the ground is linear between the places where it crosses a triangle's edge. So while it is clearly
above at each of those, it has hit nothing, and where it is first clearly below, it has hit that triangle. A ray for
which anything is not clear is left to the tree.
"""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp import room
from torchray_kernels.warp.boxes import WIDEN, best_of
from torchray_kernels.warp.call import Call
from torchray_kernels.warp.cells import Axis, Four, Grid, heights_of, one_of, triangle_of, xs_of, ys_of
from torchray_kernels.warp.lanes import (
    PACKET,
    Lanes,
    absolute,
    at_most,
    count,
    equal,
    fma,
    int_bits,
    lanes,
    less,
    maximum,
    minimum,
    negate,
    select,
    struct,
    whole,
)
from torchray_kernels.warp.leaves import meet_triangles, seen
from torchray_kernels.warp.memory import Memory, load_lanes, load_vec3, put_lanes, real
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401
from torchray_kernels.warp.queue import sight_of
from torchray_kernels.warp.rays import Triple, inverse, load_fields
from torchray_kernels.warp.surfaces import ENTRY_ERROR

# A bundle walks the grid if a ray of it falls this much in a metre. Grazing rays are quicker in the tree.
STEEP = 0.35
# It then opens no node of fewer cells than this.
WALKED_CELLS = 200.0
# Fewer rays, or more steps, cost less in the tree.
FEWEST_RAYS = 3
MOST_STEPS = 24


@wp.func
def is_walked(grid: Grid, lines: Memory, slot: int) -> bool:
    half = load_vec3(lines, slot + layout.NODE_HALF, layout.WIDTH)
    bottom = real(lines, slot + layout.NODE_CENTRE + 2 * layout.WIDTH) - half[2]
    return bottom > grid.floor and 4.0 * half[0] * grid.x.per_metre * half[1] * grid.y.per_metre < WALKED_CELLS


@struct
class Line:
    """Rays along one axis, in cells."""

    origin: Lanes
    direction: Lanes
    step: Lanes
    sign: Lanes


@wp.func
def line_of(axis: Axis, origin: Lanes, direction: Lanes) -> Line:
    step = inverse(direction * axis.per_metre)
    sign = select(less(step, 0.0), lanes(-1.0), 1.0)
    return Line((origin - axis.start) * axis.per_metre, direction * axis.per_metre, step, sign)


@wp.func
def on_grid(axis: Axis, cell: Lanes) -> Lanes:
    """A NaN goes to the first cell."""
    return minimum(maximum(cell, 0.0), axis.cells - 1.0)


@wp.func
def ground(heights: Four, x: Lanes, y: Lanes) -> Lanes:
    """At these fractions of a cell."""
    side = select(less(x, y), one_of(heights, 2), one_of(heights, 1))
    low = one_of(heights, 0)
    return fma(minimum(x, y), one_of(heights, 3) - side, fma(maximum(x, y), side - low, low))


@wp.func
def meet_cells(
    call: Call, scratch: Memory, packet: int, mask: int, grid: Grid, column: Lanes, row: Lanes, second: int
) -> int:
    """As `meet_triangles`, for the first or second triangle of each ray's cell."""
    x = xs_of(call.surfaces, grid, column, row)
    y = ys_of(call.surfaces, grid, column, row)
    z = heights_of(call.surfaces, grid, column, row)
    b = Triple(one_of(x, 1), select(second, one_of(y, 1), one_of(y, 0)), select(second, one_of(z, 3), one_of(z, 1)))
    c = Triple(select(second, one_of(x, 0), one_of(x, 1)), one_of(y, 1), select(second, one_of(z, 2), one_of(z, 3)))
    above = mask & less(grid.floor, minimum(minimum(b.z, c.z), one_of(z, 0)))
    sight = sight_of(scratch, packet)
    a = seen(Triple(one_of(x, 0), one_of(y, 0), one_of(z, 0)), sight)
    triangle = triangle_of(grid, column, row, int_bits(select(second, lanes(1.0), 0.0)))
    return meet_triangles(call, scratch, packet, above, a, seen(b, sight), seen(c, sight), sight, triangle)


@wp.func
def walk_grid(call: Call, scratch: Memory, packet: int, grid: Grid, relief: float) -> None:
    """From each ray's first entry. Settled rays lose their entries, whose boxes are at most `relief` tall."""
    entry = load_lanes(scratch, packet + room.ENTRIES)
    going = int(less(entry, 2.0 * layout.MAX_LENGTH))
    if count(going) < FEWEST_RAYS:
        return
    origin = load_fields(scratch, packet + room.ORIGIN)
    direction = load_fields(scratch, packet + room.DIRECTION)
    x = line_of(grid.x, origin.x, direction.x)
    y = line_of(grid.y, origin.y, direction.y)
    # What is misplaced across the ground is misplaced upward by as much again times the slope.
    size = maximum(maximum(absolute(origin.x), absolute(origin.y)), absolute(origin.z)) + grid.reach
    clear = size * (0.5 * layout.PADDING * (1.0 + relief * (grid.x.per_metre + grid.y.per_metre)))
    # A level box's top is the ground itself, so the walk starts a little before it.
    back = 4.0 * clear * absolute(load_lanes(scratch, packet + room.STEP + 2 * PACKET))
    start = entry * (2.0 - ENTRY_ERROR) - minimum(back, 4.0 * clear + 1.0 / grid.x.per_metre)
    end = best_of(scratch, packet) * WIDEN + clear
    across = fma(start, x.direction, x.origin)
    along = fma(start, y.direction, y.origin)
    going &= less(0.0, across) & less(across, grid.x.cells) & less(0.0, along) & less(along, grid.y.cells)
    column = whole(on_grid(grid.x, across))
    row = whole(on_grid(grid.y, along))
    to_diagonal = inverse(x.direction - y.direction)
    hit_column = lanes(0.0)
    hit_row = lanes(0.0)
    hit = int(0)
    second = int(0)
    missed = int(0)
    steps = int(0)
    while True:
        heights = heights_of(call.surfaces, grid, column, row)
        u = x.origin - column
        v = y.origin - row
        to_x = (maximum(x.sign, 0.0) - u) * x.step
        to_y = (maximum(y.sign, 0.0) - v) * y.step
        leave = maximum(minimum(to_x, to_y), start)
        middle = minimum(maximum((v - u) * to_diagonal, start), leave)
        if steps == 0:
            below = ground(heights, fma(start, x.direction, u), fma(start, y.direction, v))
            going &= less(clear, fma(start, direction.z, origin.z) - below)
        below = ground(heights, fma(middle, x.direction, u), fma(middle, y.direction, v))
        at_middle = fma(middle, direction.z, origin.z) - below
        below = ground(heights, fma(leave, x.direction, u), fma(leave, y.direction, v))
        at_end = fma(leave, direction.z, origin.z) - below
        past_middle = less(clear, at_middle)
        through = going & less(select(past_middle, at_end, at_middle), negate(clear))
        within = 0.5 * (middle + select(past_middle, leave, start))
        second |= through & less(fma(within, x.direction, u), fma(within, y.direction, v))
        hit_column = select(through, column, hit_column)
        hit_row = select(through, row, hit_row)
        hit |= through
        going &= past_middle & less(clear, at_end)
        sideways = less(to_x, to_y)
        next_column = select(sideways, column + x.sign, column)
        next_row = select(sideways, row, row + y.sign)
        column = on_grid(grid.x, next_column)
        row = on_grid(grid.y, next_row)
        start = leave
        missed |= going & less(end, leave)
        going &= at_most(leave, end) & equal(column, next_column) & equal(row, next_row)
        steps += 1
        if count(going) < FEWEST_RAYS or steps == MOST_STEPS:
            break
    if hit != 0:
        hit = meet_cells(call, scratch, packet, hit, grid, hit_column, hit_row, second)
    put_lanes(scratch, packet + room.ENTRIES, select(hit | missed, layout.HUGE, entry))
