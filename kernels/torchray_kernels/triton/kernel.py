"""One program: a warp's worth of rays from one frame of one environment."""

from typing import TypeAlias

import triton
import triton.language as tl

from torchray_kernels.triton.arguments import Strided, address, is_due, is_given, kernel
from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.geoms import search_geoms, search_goes_on, start_search
from torchray_kernels.triton.machine import COMPILED, bits_of, in_place, load_words
from torchray_kernels.triton.packets import WARP
from torchray_kernels.triton.placing import record_of, world_of
from torchray_kernels.triton.rays import NOTHING, Jitter, load_given, load_ray, stretch_of, through_lens
from torchray_kernels.triton.results import face_of, local_point, normal_of, point_in_frame, put_vector
from torchray_kernels.triton.sorting import in_tiles
from torchray_kernels.triton.surfaces import take_turn
from torchray_kernels.triton.vectors import any_lane, choose, plus, scale

Output: TypeAlias = tl.tensor  # a pointer, which is null if it is not wanted


@triton.constexpr_function
def announce() -> None:
    """It runs while Triton reads the kernel's source, and so not when that is in its cache."""
    import logging  # Triton refuses global functions that it cannot hash.

    logging.getLogger("torchray").warning(
        "torchray is compiling its CUDA kernel for this kind of sensor, which takes some seconds and is then cached."
    )


@kernel()
def cast(
    geoms: tl.tensor,
    surfaces: tl.tensor,
    static_tree: tl.tensor,
    placed: tl.tensor,
    variants: tl.tensor,
    variant_rows: tl.tensor,
    order: Strided,
    origins: Strided,
    directions: Strided,
    frame_pos: Strided,
    frame_quat: Strided,
    nears: Strided,
    fars: Strided,
    passed: Strided,
    gains: Strided,
    offsets: Strided,
    lens: Strided,
    point_frames: Strided,
    active: Strided,
    jitter: Jitter,
    distances: Output,
    hits: Output,
    points: Output,
    normals: Output,
    geom_ids: Output,
    body_ids: Output,
    face_ids: Output,
    min_distance: tl.tensor,
    max_distance: tl.tensor,
    miss: tl.tensor,
    rays: tl.tensor,
    frames: tl.tensor,
    programs: tl.tensor,
    static_roots: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    tile_rows: tl.tensor,
    patience: tl.tensor,
    heading: tl.tensor,
    culls: tl.tensor,
    depth: tl.tensor,
    depth_limits: tl.tensor,
    plane: tl.tensor,
    NAMED: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row is one frame of one environment, whose `rays` are shared among `programs`.

    Unless it is NAMED, a hit is only a distance: which geom or triangle won is neither settled nor kept.
    That, and whether there are variants and jitter, are all that it is compiled anew for.
    """
    if COMPILED:
        announce()
    own: tl.constexpr = variants is not None
    row, first = tl.program_id(0) // programs, tl.program_id(0) % programs * BLOCK
    if not is_due(active, row // frames):
        return
    # Lanes past the end repeat the last ray.
    index = tl.minimum(first + tl.arange(0, BLOCK), rays - 1)
    if columns != 0:
        index = in_tiles(index, rays, columns, tile_rows)
    elif is_given(order[0]):
        index = tl.load(address(order, row // frames, index))

    zero = tl.zeros((BLOCK,), tl.int32)
    best = tl.full((BLOCK,), layout.MAX_LENGTH, tl.float32), zero + NOTHING, zero, zero
    search, keys, waiting = start_search(static_roots, own), tl.zeros((WARP,), tl.int32), zero
    queued, going, unsettled = tl.full((), 0, tl.int1), tl.full((), 1, tl.int1), tl.full((), 0, tl.int1)
    # Each turn reads the rays again, so that they take no registers during the walk through a surface.
    while going:
        row, index = in_place(tl.program_id(0)) // programs, in_place(index)
        env = row // frames
        origin, direction, cosine, good = load_ray(
            origins, directions, frame_pos, frame_quat, lens, jitter, heading, env, row % frames, index, rays
        )
        near, far = tl.full((BLOCK,), min_distance, tl.float32), tl.full((BLOCK,), max_distance, tl.float32)
        if depth_limits != 0:
            near, far = near * stretch_of(cosine), far * stretch_of(cosine)
            # A ray that does not go forward has no depth, and so no range.
            good &= cosine > 0
        if is_given(nears[0]):
            own_near = tl.load(address(nears, env, index))
            near = tl.where(own_near <= layout.HUGE, tl.maximum(near, own_near), layout.HUGE)
        if is_given(fars[0]):
            own_far = tl.load(address(fars, env, index))
            far = tl.where(own_far >= 0, tl.minimum(far, tl.abs(own_far)), -1.0)
        last = zero - 1
        if NAMED:
            if is_given(passed[0]):
                last = tl.load(address(passed, env, index)).to(tl.int32)
        good &= near <= far
        ray = origin, direction, near, last, culls != 0
        best = tl.where(good, tl.minimum(best[0], far), -1.0), best[1], best[2], best[3]
        world, going = world_of(geoms, placed, variants, variant_rows, env, count), any_lane(good)
        if going & ~queued:
            search, best, keys, waiting = search_geoms(static_tree, world, search, ray, best, NAMED, own)
        if any_lane(waiting != 0):
            waiting, unsettled, best = take_turn(
                surfaces, world, keys, waiting, unsettled, ray, best, patience, NAMED, own
            )
        queued = any_lane(waiting != 0)
        going &= queued | search_goes_on(search)

    row, index = in_place(tl.program_id(0)) // programs, in_place(index)
    env, at, hit = row // frames, row * rays + index, best[1] != NOTHING
    distance, cosine = tl.where(hit, best[0], max_distance), tl.full((BLOCK,), 1.0, tl.float32)
    if depth != 0:
        cosine = through_lens(load_given(origins, directions, env, index)[1], lens, env)[1]
    measured = distance * cosine
    if is_given(gains[0]):
        measured *= tl.load(address(gains, env, index))
    if is_given(offsets[0]):
        measured += tl.load(address(offsets, env, index))
    tl.store(distances + at, tl.where(hit, measured, miss), is_given(distances))
    tl.store(hits + at, hit, is_given(hits))
    if not NAMED:
        if not is_given(points):
            return
    origin, direction, cosine, good = load_ray(
        origins, directions, frame_pos, frame_quat, lens, jitter, heading, env, row % frames, index, rays
    )
    if is_given(points):
        point = plus(origin, scale(direction, distance))
        if is_given(point_frames[0]):
            start, along = load_given(origins, directions, env, index)
            point = point_in_frame(point_frames, env, start, along, distance, cosine, hit & (depth != 0))
        put_vector(points, at, point, env, plane)
    if NAMED:
        body, face = zero - 1, zero - 1
        normal = tl.zeros_like(distance), tl.zeros_like(distance), tl.zeros_like(distance)
        # Lanes that missed read the first geom, and a scene may have none.
        if any_lane(hit):
            record = load_words(
                record_of(world_of(geoms, placed, variants, variant_rows, env, count), best[2], own), layout.GEOM_END
            )
            point = local_point(record, origin, direction, distance)
            body = tl.where(hit, bits_of(record[layout.GEOM_BODY]), -1)
            if is_given(face_ids):
                face = face_of(surfaces, record, best[3], point)
            if is_given(normals):
                normal = choose(hit, normal_of(surfaces, record, best[3], point, direction), normal)
        tl.store(geom_ids + at, tl.where(hit, best[1], -1), is_given(geom_ids))
        tl.store(body_ids + at, body, is_given(body_ids))
        tl.store(face_ids + at, face, is_given(face_ids))
        if is_given(normals):
            put_vector(normals, at, normal, env, plane)
