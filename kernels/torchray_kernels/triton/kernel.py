"""One program: a few packets of rays from one frame of one environment."""

from typing import TypeAlias

import triton
import triton.language as tl

from torchray_kernels.triton import counting
from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.counting import tally
from torchray_kernels.triton.geoms import search_geoms, search_goes_on, start_search
from torchray_kernels.triton.packets import WARP
from torchray_kernels.triton.placing import record_of, world_of
from torchray_kernels.triton.rays import NOTHING, Best, Jitter, load_given, load_ray
from torchray_kernels.triton.results import face_of, local_point, normal_of, point_in_frame, put_vector
from torchray_kernels.triton.surfaces import take_turn
from torchray_kernels.triton.vectors import (
    Strided,
    address,
    any_lane,
    bits_of,
    choose,
    inverse,
    load_words,
    plus,
    scale,
)

Output: TypeAlias = tl.tensor  # a pointer, or None if it is not wanted


@triton.jit
def no_hit(max_distance: tl.tensor, block: tl.constexpr) -> Best:
    zero = tl.zeros((block,), tl.int32)
    return tl.zeros((block,), tl.float32) + max_distance, zero + NOTHING, zero, zero


@triton.jit
def rays_of(first: tl.tensor, order: tl.tensor, rays: tl.tensor, block: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each lane's ray in its row, and which lanes have one. The others repeat the last."""
    place = first + tl.arange(0, block)
    index = tl.minimum(place, rays - 1)
    if order is not None:
        index = tl.load(order + index)
    return index, place < rays


@triton.jit(
    do_not_specialize=[
        "rays",
        "static_roots",
        "count",
        "programs",
        "share",
        "patience",
        "width",
        "depth",
        "depth_limits",
        "plane",
    ]
)
def cast(
    geoms: tl.tensor,
    surfaces: tl.tensor,
    static_tree: tl.tensor,
    placed: tl.tensor,
    order: tl.tensor,
    variants: Strided,
    origins: Strided,
    directions: Strided,
    frame_pos: Strided,
    frame_quat: Strided,
    nears: Strided,
    fars: Strided,
    passed: Strided,
    gains: Strided,
    offsets: Strided,
    active: Strided,
    lens: Strided,
    point_frames: Strided,
    jitter: Jitter,
    distances: Output,
    hits: Output,
    points: Output,
    normals: Output,
    geom_ids: Output,
    body_ids: Output,
    face_ids: Output,
    counts: Output,
    min_distance: tl.tensor,
    max_distance: tl.tensor,
    miss: tl.tensor,
    rays: tl.tensor,
    frames: tl.tensor,
    static_roots: tl.tensor,
    count: tl.tensor,
    programs: tl.tensor,
    share: tl.tensor,
    patience: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    depth_limits: tl.tensor,
    plane: tl.tensor,
    GEOMS: tl.constexpr,
    SURFACES: tl.constexpr,
    SPAN: tl.constexpr,
    HEADING: tl.constexpr,
    CULL: tl.constexpr,
    NAMED: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row is one frame of one environment. Each of its `programs` casts a `share` of its `rays`.

    Unless it is NAMED, a hit is only a distance: which geom or triangle won is neither settled nor kept.
    `width` is that of a node. As a constant it would unroll the loops over slots, which then take more registers.
    """
    hops: tl.constexpr = passed is not None
    own: tl.constexpr = variants is not None
    row, first = tl.program_id(0) // programs, tl.program_id(0) % programs * share
    own_env, frame, end = row // frames, row % frames, first + tl.minimum(share, rays - first)
    if active is not None:
        if tl.load(active[0] + own_env.to(tl.int64) * active[1]) == 0:
            return
    # With a lens each ray has a far limit of its own.
    reach = max_distance if lens is None else layout.MAX_LENGTH
    best, search = no_hit(reach, BLOCK), start_search(static_roots, BLOCK, GEOMS, own)
    keys, waiting = tl.zeros((WARP,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    # One loop serves all turns of all packets. Each turn reads its rays again, so that they take no registers during
    # the walk through a surface. Mixing in a zero that the compiler cannot see stops it from keeping them.
    while first < end:
        env = own_env + (first >> 31)
        index, exists = rays_of(first, order, rays, BLOCK)
        origin, direction, cosine, good = load_ray(
            origins, directions, frame_pos, frame_quat, lens, jitter, env, frame, index, rays, HEADING
        )
        near, far = tl.zeros((BLOCK,), tl.float32) + min_distance, best[0]
        if lens is not None:
            # A ray that does not go forward has no depth, and so no range.
            stretch = tl.where((depth_limits != 0) & (cosine < 1.0), inverse(cosine), 1.0)
            near, far = near * stretch, tl.minimum(far, max_distance * stretch)
            good &= (depth_limits == 0) | (cosine > 0)
        if nears is not None:
            own_near = tl.load(address(nears, env, index))
            near = tl.where(own_near <= layout.HUGE, tl.maximum(near, own_near), layout.HUGE)
        if fars is not None:
            far = tl.minimum(far, tl.load(address(fars, env, index)), tl.PropagateNan.ALL)
        last = tl.full((BLOCK,), -1, tl.int32)
        if passed is not None:
            last = tl.load(address(passed, env, index)).to(tl.int32)
        good &= exists & (near <= far)
        tally(counts, counting.RAYS, good)
        ray, best = (origin, direction, near, last), (tl.where(good, far, -1.0), best[1], best[2], best[3])
        world = world_of(geoms, placed, variants, env, count)

        if not any_lane(waiting != 0):
            search, best, keys, waiting = search_geoms(
                static_tree, world, search, ray, best, patience, width, counts, GEOMS, CULL, hops, NAMED, own
            )
        if any_lane(waiting != 0):
            waiting, best = take_turn(
                surfaces,
                world,
                keys,
                waiting,
                ray,
                best,
                patience,
                width,
                counts,
                SURFACES,
                SPAN,
                CULL,
                hops,
                NAMED,
                own,
            )
        if not (any_lane(waiting != 0) | search_goes_on(search, count, GEOMS)):
            zero = tl.min(waiting, 0)
            env = own_env + zero
            index, exists = rays_of(first ^ zero, order, rays, BLOCK)
            at, hit = (env * frames + frame) * rays + index, best[1] != NOTHING
            distance = tl.where(hit, best[0], max_distance)
            origin, direction, cosine, good = load_ray(
                origins, directions, frame_pos, frame_quat, lens, jitter, env, frame, index, rays, HEADING
            )
            if distances is not None:
                measured = distance
                if lens is not None:
                    measured *= tl.where(depth != 0, cosine, 1.0)
                if gains is not None:
                    measured *= tl.load(address(gains, env, index))
                if offsets is not None:
                    measured += tl.load(address(offsets, env, index))
                tl.store(distances + at, tl.where(hit, measured, miss), exists)
            if hits is not None:
                tl.store(hits + at, hit, exists)
            if geom_ids is not None:
                tl.store(geom_ids + at, tl.where(hit, best[1], -1), exists)
            if points is not None:
                if point_frames is None:
                    point = plus(origin, scale(direction, distance))
                else:
                    start, along = load_given(origins, directions, env, index)
                    point = point_in_frame(point_frames, env, start, along, distance, cosine, hit & (depth != 0))
                put_vector(points, at, point, exists, env, plane)
            if NAMED:
                body, face = tl.full((BLOCK,), -1, tl.int32), tl.full((BLOCK,), -1, tl.int32)
                normal = tl.zeros_like(distance), tl.zeros_like(distance), tl.zeros_like(distance)
                # Lanes that missed read the first geom, and a scene may have none.
                if any_lane(hit):
                    record = load_words(
                        record_of(world_of(geoms, placed, variants, env, count), best[2], own), layout.GEOM_END
                    )
                    point = local_point(record, origin, direction, distance)
                    body = tl.where(hit, bits_of(record[layout.GEOM_BODY]), -1)
                    if face_ids is not None:
                        face = face_of(surfaces, record, best[3], point)
                    if normals is not None:
                        normal = choose(hit, normal_of(surfaces, record, best[3], point, direction), normal)
                if body_ids is not None:
                    tl.store(body_ids + at, body, exists)
                if face_ids is not None:
                    tl.store(face_ids + at, face, exists)
                if normals is not None:
                    put_vector(normals, at, normal, exists, env, plane)
            best, search = no_hit(reach, BLOCK), start_search(static_roots, BLOCK, GEOMS, own)
            first += BLOCK
