"""Lists, for each environment, the moving geoms whose bodies its rays can reach. Only those are then placed."""

import triton
import triton.language as tl

from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.rays import Jitter, load_ray
from torchray_kernels.triton.vectors import (
    Strided,
    Vector,
    address,
    choose,
    inverse,
    load_vector,
    plus,
    real,
    reals,
    scale,
    size_of,
)

# The rays are bounded along x, y, z and the two level diagonals, which hug a camera's view at any heading.
SLABS = tl.constexpr(5)


@triton.jit
def along_slabs(a: Vector) -> tl.tuple:
    return a + ((a[0] + a[1]) * 0.70710678, (a[0] - a[1]) * 0.70710678)


@triton.jit(do_not_specialize=["rays", "frames", "count", "depth_limits"])
def cull(
    kept: tl.tensor,
    moving: tl.tensor,
    body_pos: Strided,
    variants: Strided,
    origins: Strided,
    directions: Strided,
    frame_pos: Strided,
    frame_quat: Strided,
    fars: Strided,
    active: Strided,
    lens: Strided,
    jitter: Jitter,
    max_distance: tl.tensor,
    rays: tl.tensor,
    frames: tl.tensor,
    count: tl.tensor,
    depth_limits: tl.tensor,
    HEADING: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fills [envs, 1 + count]: how many are kept, then their places in `moving`."""
    env, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    row = kept + env.to(tl.int64) * (count + 1)
    if active is not None:
        if tl.load(active[0] + env.to(tl.int64) * active[1]) == 0:
            tl.store(row, 0)
            return
    huge = tl.full((BLOCK,), layout.HUGE, tl.float32)
    low, high = (huge, huge, huge, huge, huge), (-huge, -huge, -huge, -huge, -huge)
    first = tl.zeros_like(rays)
    while first < frames * rays:
        number = tl.minimum(first + lanes, frames * rays - 1)
        index = number % rays
        origin, direction, cosine, good = load_ray(
            origins, directions, frame_pos, frame_quat, lens, jitter, env, number // rays, index, rays, HEADING
        )
        far = max_distance * tl.where((depth_limits != 0) & (cosine < 1.0), inverse(cosine), 1.0)
        if fars is not None:
            far = tl.minimum(far, tl.load(address(fars, env, index)))
        good &= far >= 0
        start = along_slabs(origin)
        end = along_slabs(plus(origin, scale(direction, tl.minimum(far, layout.MAX_LENGTH))))
        lower: tl.tuple = ()
        higher: tl.tuple = ()
        for slab in tl.static_range(SLABS):
            lower = lower + (tl.where(good, tl.minimum(low[slab], tl.minimum(start[slab], end[slab])), low[slab]),)
            higher = higher + (tl.where(good, tl.maximum(high[slab], tl.maximum(start[slab], end[slab])), high[slab]),)
        low, high = lower, higher
        first += BLOCK
    least: tl.tuple = ()
    most: tl.tuple = ()
    for slab in tl.static_range(SLABS):
        least, most = least + (tl.min(low[slab], 0),), most + (tl.max(high[slab], 0),)

    found, first = tl.zeros_like(count), tl.zeros_like(count)
    while first < count:
        entry = moving + tl.minimum(first + lanes, count - 1) * layout.MOVING_WORDS
        body, radius = tl.load(entry + layout.MOVING_BODY), real(entry + layout.MOVING_RADIUS)
        centre = huge, huge, huge
        if body_pos is not None:
            centre = load_vector(body_pos, env, tl.maximum(body, 0), 0)
        if variants is not None:
            source = tl.load(entry + layout.MOVING_SOURCE)
            record = variants[0] + (env.to(tl.int64) * variants[1] + tl.maximum(~source, 0) * layout.GEOM_WORDS)
            radius = tl.where(source < 0, real(record + layout.GEOM_RADIUS), radius)
            centre = choose(body < 0, reals(record + layout.GEOM_POSITION, 1), centre)
        reach, middle = radius + 4.0 * layout.PADDING * (radius + size_of(centre)), along_slabs(centre)
        near = first + lanes < count
        for slab in tl.static_range(SLABS):
            slack = reach + 4.0 * layout.PADDING * (most[slab] - least[slab])
            near &= (middle[slab] + slack >= least[slab]) & (middle[slab] - slack <= most[slab])
        tl.store(row + found + tl.cumsum(near.to(tl.int32), 0), first + lanes, near)
        found += tl.sum(near.to(tl.int32), 0)
        first += BLOCK
    tl.store(row, found)
