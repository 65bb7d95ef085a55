"""One program: a block of rays from one frame of one environment."""

from typing import TypeAlias

import triton
import triton.language as tl

from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.packets import Ray, beam_of, walk_geoms
from torchray_kernels.triton.placing import placed_start
from torchray_kernels.triton.results import face_of, local_point, normal_of, put_vector
from torchray_kernels.triton.vectors import (
    Strided,
    any_lane,
    choose,
    dot,
    load_pose,
    load_vector,
    plus,
    rotate,
    scale,
    size_of,
)

NO_GEOM = tl.constexpr(2**30)
Output: TypeAlias = tl.tensor  # a pointer, or None if it is not wanted


@triton.jit
def load_ray(
    origins: Strided,
    directions: Strided,
    frame_pos: Strided,
    frame_quat: Strided,
    env: tl.tensor,
    frame: tl.tensor,
    index: tl.tensor,
    near: tl.tensor,
) -> Ray:
    """In the world frame. A bad ray is zeroed."""
    origin, direction = load_vector(origins, env, index, 0), load_vector(directions, env, index, 0)
    # An exact rescaling keeps the square of any finite length in range.
    size = size_of(direction)
    direction = scale(
        direction, tl.where(size < 1.0e-12, layout.RESCALE, tl.where(size > 1.0e12, 1.0 / layout.RESCALE, 1.0))
    )
    if frame_pos is not None:
        turn, shift, good_frame = load_pose(frame_pos, frame_quat, env, frame)
        origin, direction = (
            plus(rotate(turn, origin), shift),
            scale(rotate(turn, direction), tl.where(good_frame, 1.0, 0.0)),
        )
    length = tl.sqrt_rn(dot(direction, direction))
    good = (length > 0) & (length < layout.HUGE) & (size_of(origin) <= layout.MAX_LENGTH)
    unit = tl.div_rn(direction[0], length), tl.div_rn(direction[1], length), tl.div_rn(direction[2], length)
    return choose(good, origin, (0.0, 0.0, 0.0)), choose(good, unit, (0.0, 0.0, 0.0)), near, good


@triton.jit(do_not_specialize=["rays", "frames", "static_roots", "placed_nodes"])
def cast(
    geoms: tl.tensor,
    surfaces: tl.tensor,
    static_tree: tl.tensor,
    placed: tl.tensor,
    origins: Strided,
    directions: Strided,
    frame_pos: Strided,
    frame_quat: Strided,
    nears: Strided,
    fars: Strided,
    passed: Strided,
    active: Strided,
    distances: Output,
    hits: Output,
    points: Output,
    normals: Output,
    geom_ids: Output,
    body_ids: Output,
    face_ids: Output,
    min_distance: tl.tensor,
    max_distance: tl.tensor,
    rays: tl.tensor,
    frames: tl.tensor,
    static_roots: tl.tensor,
    placed_nodes: tl.tensor,
    CULL: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(rays, BLOCK)
    row = tl.program_id(0) // blocks
    env = row // frames
    if active is not None:
        if tl.load(active[0] + env * active[1]) == 0:
            return
    index = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    exists = index < rays
    source = tl.minimum(index, rays - 1)
    near = tl.zeros((BLOCK,), tl.float32) + min_distance
    distance = tl.zeros((BLOCK,), tl.float32) + max_distance
    if nears is not None:
        near = tl.maximum(near, tl.load(nears[0] + (env * nears[1] + source * nears[2])), tl.PropagateNan.ALL)
    if fars is not None:
        distance = tl.minimum(distance, tl.load(fars[0] + (env * fars[1] + source * fars[2])), tl.PropagateNan.ALL)
    origin, direction, near, good = load_ray(
        origins, directions, frame_pos, frame_quat, env, row % frames, source, near
    )
    last = tl.full((BLOCK,), -1, tl.int32)
    if passed is not None:
        last = tl.load(passed[0] + (env * passed[1] + source * passed[2])).to(tl.int32)
    ray = origin, direction, near, good & exists & (near <= distance), last

    beam = beam_of(ray)
    geom = tl.full((BLOCK,), NO_GEOM, tl.int32)
    key, triangle = tl.zeros_like(geom), tl.zeros_like(geom)
    own = placed_start(placed, env, placed_nodes)
    own_records = own + placed_nodes * layout.NODE_WORDS
    # The static tree counts as -1, ahead of the row of placed nodes.
    tree = -static_roots
    while tree < placed_nodes:
        moving = tree >= 0
        nodes = tl.where(moving, own + tree * layout.NODE_WORDS, static_tree)
        best = distance, geom, key, triangle
        distance, geom, key, triangle = walk_geoms(
            surfaces,
            nodes,
            tl.where(moving, own_records, geoms),
            moving.to(tl.int32),
            ray,
            beam,
            best,
            max_distance,
            CULL,
        )
        tree += 1

    at = row * rays + index
    hit = geom != NO_GEOM
    distance = tl.where(hit, distance, max_distance)
    record = tl.where(key < 0, own_records + ~key * layout.GEOM_WORDS, geoms + key * layout.GEOM_WORDS)
    if distances is not None:
        tl.store(distances + at, distance, exists)
    if hits is not None:
        tl.store(hits + at, hit, exists)
    if geom_ids is not None:
        tl.store(geom_ids + at, tl.where(hit, geom, -1), exists)
    if body_ids is not None:
        tl.store(body_ids + at, tl.load(record + layout.GEOM_BODY, hit, -1), exists)
    if face_ids is not None:
        face = tl.full((BLOCK,), -1, tl.int32)
        if any_lane(hit):
            face = face_of(surfaces, record, triangle, local_point(record, origin, direction, distance))
        tl.store(face_ids + at, face, exists)
    if points is not None:
        put_vector(points, at, plus(origin, scale(direction, distance)), exists)
    if normals is not None:
        x, y, z = tl.zeros_like(near), tl.zeros_like(near), tl.zeros_like(near)
        if any_lane(hit):
            normal = normal_of(surfaces, record, triangle, local_point(record, origin, direction, distance), direction)
            x, y, z = choose(hit, normal, (x, y, z))
        put_vector(normals, at, (x, y, z), exists)
