"""Lists, for each environment, the moving geoms whose bodies its rays can reach. Only those are then placed.

Neighbours on the ground are neighbours in the list, so that a group of it has a small box.
"""

import triton
import triton.language as tl

from torchray_kernels.triton.arguments import Strided, address, is_due, is_given, kernel, load_vector
from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.curve import clear_bins, place_of, square_around, sum_up, take_ticket
from torchray_kernels.triton.placing import variants_of
from torchray_kernels.triton.rays import Jitter, load_ray, stretch_of
from torchray_kernels.triton.vectors import Vector, choose, plus, real, reals, scale, size_of

# The rays are bounded along x, y, z and the two level diagonals, which hug a camera's view at any heading.
SLABS = tl.constexpr(5)
LEVELS = tl.constexpr(4)


@triton.jit
def along_slabs(a: Vector) -> tl.tuple:
    return a + ((a[0] + a[1]) * 0.70710678, (a[0] - a[1]) * 0.70710678)


@triton.jit
def widened(bounds: tl.tuple, low: tl.tuple, high: tl.tuple, mask: tl.tensor) -> tl.tuple:
    lower: tl.tuple = ()
    higher: tl.tuple = ()
    for axis in tl.static_range(len(low)):
        lower = lower + (
            tl.where(mask, tl.minimum(bounds[0][axis], tl.minimum(low[axis], high[axis])), bounds[0][axis]),
        )
        higher = higher + (
            tl.where(mask, tl.maximum(bounds[1][axis], tl.maximum(low[axis], high[axis])), bounds[1][axis]),
        )
    return lower, higher


@triton.jit
def ball_of(
    moving: tl.tensor, index: tl.tensor, body_pos: Strided, variants: tl.tensor, rows: tl.tensor, env: tl.tensor
) -> tuple[Vector, tl.tensor]:
    entry, huge = moving + index * layout.MOVING_WORDS, tl.full(index.shape, layout.HUGE, tl.float32)
    body, radius, centre = tl.load(entry + layout.MOVING_BODY), real(entry + layout.MOVING_RADIUS), (huge, huge, huge)
    if is_given(body_pos[0]):
        centre = load_vector(body_pos, env, tl.maximum(body, 0), 0)
    if is_given(variants):
        source = tl.load(entry + layout.MOVING_SOURCE)
        record = variants_of(variants, rows, env) + tl.maximum(~source, 0) * layout.GEOM_WORDS
        radius = tl.where(source < 0, real(record + layout.GEOM_RADIUS), radius)
        centre = choose(body < 0, reals(record + layout.GEOM_POSITION, 1), centre)
    return centre, radius


@kernel()
def cull(
    kept: tl.tensor,
    scratch: tl.tensor,
    moving: tl.tensor,
    variants: tl.tensor,
    variant_rows: tl.tensor,
    body_pos: Strided,
    origins: Strided,
    directions: Strided,
    frame_pos: Strided,
    frame_quat: Strided,
    fars: Strided,
    lens: Strided,
    active: Strided,
    jitter: Jitter,
    max_distance: tl.tensor,
    rays: tl.tensor,
    frames: tl.tensor,
    count: tl.tensor,
    heading: tl.tensor,
    depth_limits: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fills [envs, 1 + count]: how many are kept, then their places in `moving`.

    An environment's `scratch` has its bins, then the list as it is found, then the tickets.
    """
    env, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    row = kept + env.to(tl.int64) * (count + 1)
    if not is_due(active, env):
        tl.store(row, 0)
        return
    huge = tl.full((BLOCK,), layout.HUGE, tl.float32)
    reached = (huge, huge, huge, huge, huge), (-huge, -huge, -huge, -huge, -huge)
    frame = tl.zeros_like(frames)
    while frame < frames:
        first = tl.zeros_like(rays)
        while first < rays:
            index = tl.minimum(first + lanes, rays - 1)
            origin, direction, cosine, good = load_ray(
                origins, directions, frame_pos, frame_quat, lens, jitter, heading, env, frame, index, rays
            )
            far = tl.zeros_like(cosine) + max_distance
            if depth_limits != 0:
                far *= stretch_of(cosine)
            if is_given(fars[0]):
                far = tl.minimum(far, tl.load(address(fars, env, index)))
            end = plus(origin, scale(direction, tl.minimum(far, layout.MAX_LENGTH)))
            reached = widened(reached, along_slabs(origin), along_slabs(end), good & (far >= 0))
            first += BLOCK
        frame += 1
    least: tl.tuple = ()
    most: tl.tuple = ()
    for slab in tl.static_range(SLABS):
        least, most = least + (tl.min(reached[0][slab], 0),), most + (tl.max(reached[1][slab], 0),)

    bins = scratch + env.to(tl.int64) * (4**LEVELS + 2 * count)
    listed, tickets = bins + 4**LEVELS, bins + 4**LEVELS + count
    found, first, spread = tl.zeros_like(count), tl.zeros_like(count), ((huge, huge), (-huge, -huge))
    while first < count:
        centre, radius = ball_of(moving, tl.minimum(first + lanes, count - 1), body_pos, variants, variant_rows, env)
        reach, middle = radius + 4.0 * layout.PADDING * (radius + size_of(centre)), along_slabs(centre)
        near = first + lanes < count
        for slab in tl.static_range(SLABS):
            slack = reach + 4.0 * layout.PADDING * (most[slab] - least[slab])
            near &= (middle[slab] + slack >= least[slab]) & (middle[slab] - slack <= most[slab])
        spread = widened(spread, (centre[0], centre[1]), (centre[0], centre[1]), near)
        tl.store(listed + found + tl.cumsum(near.to(tl.int32), 0) - 1, first + lanes, near)
        found += tl.sum(near.to(tl.int32), 0)
        first += BLOCK
    tl.store(row, found)

    square, first = square_around(spread[0], spread[1]), tl.zeros_like(count)
    clear_bins(bins, LEVELS)
    while first < found:
        mask = first + lanes < found
        centre, _ = ball_of(moving, tl.load(listed + first + lanes, mask, 0), body_pos, variants, variant_rows, env)
        tl.store(tickets + first + lanes, take_ticket(bins, square, centre[0], centre[1], mask, LEVELS), mask)
        first += BLOCK
    sum_up(bins, LEVELS)
    first = tl.zeros_like(count)
    while first < found:
        mask = first + lanes < found
        place = place_of(bins, tl.load(tickets + first + lanes, mask, 0), mask, LEVELS)
        tl.store(row + 1 + place, tl.load(listed + first + lanes, mask, 0), mask)
        first += BLOCK
