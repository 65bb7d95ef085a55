"""Turns each ray's nearest hit into the outputs that were asked for."""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp import room
from torchray_kernels.warp.boxes import line_start
from torchray_kernels.warp.call import Call
from torchray_kernels.warp.lanes import PACKET, RUN, Lanes, int_bits, less, select
from torchray_kernels.warp.loading import Chunk, Source, first_output, load_values, source_at, tile_at
from torchray_kernels.warp.memory import (
    Memory,
    gather,
    load_lanes,
    load_vec3,
    part,
    present,
    put_first_lanes,
    put_first_vectors,
    put_flags,
    put_vec3,
    put_word,
    real,
    word,
)
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401
from torchray_kernels.warp.poses import record_pose
from torchray_kernels.warp.primitives import primitive_normal


@wp.func
def triangle_corner(lines: Memory, scratch: Memory, triangle: int, corner: int) -> wp.vec3:
    link = triangle >> 3
    point = wp.vec3()
    for axis in range(3):
        at = layout.WIDTH * (3 * corner + axis) + (triangle & 7)
        if (link & layout.TAG_MASK) == layout.PATCH:
            at = word(scratch, room.PATCH_AS_BLOCK + at)
        point[axis] = real(lines, line_start(link) + at)
    return point


@wp.func
def face_of(lines: Memory, record: Memory, triangle: int, point: wp.vec3) -> int:
    link = triangle >> 3
    if (link & layout.TAG_MASK) == layout.TRIANGLES:
        stored = word(lines, line_start(link) + layout.BLOCK_FACES + (triangle & 7))
        if stored < 0 or word(record, layout.GEOM_CELLS) == 0:
            return stored
    cell = wp.vec2i()
    within = wp.vec2()
    for axis in range(2):
        cells = word(record, layout.GEOM_CELLS + axis)
        offset = point[axis] - real(record, layout.GEOM_CENTRE + axis)
        across = (offset / real(record, layout.GEOM_HALF + axis) + 1.0) * 0.5 * float(cells)
        cell[axis] = wp.clamp(int(across), 0, cells - 1)
        within[axis] = across - float(cell[axis])
    return 2 * (cell[1] * word(record, layout.GEOM_CELLS) + cell[0]) + wp.where(within[1] > within[0], 1, 0)


@wp.func
def normal_of(lines: Memory, scratch: Memory, record: Memory, triangle: int, point: wp.vec3) -> wp.vec3:
    kind = word(record, layout.GEOM_KIND)
    if kind != layout.SURFACE:
        return primitive_normal(
            kind, point - load_vec3(record, layout.GEOM_CENTRE, 1), load_vec3(record, layout.GEOM_HALF, 1)
        )
    a = triangle_corner(lines, scratch, triangle, 0)
    return wp.cross(triangle_corner(lines, scratch, triangle, 1) - a, triangle_corner(lines, scratch, triangle, 2) - a)


@wp.func
def facing(normal: wp.vec3, direction: wp.vec3) -> wp.vec3:
    """Of unit length and against the ray. A shape too small to have a normal faces the ray squarely."""
    largest = wp.max(wp.abs(normal))
    if not largest > 1.0e-30:
        return -direction
    return wp.normalize(normal / wp.where(wp.dot(normal, direction) > 0.0, -largest, largest))


@wp.func
def in_first_plane(call: Call, env: int, out: int) -> int:
    return out + 2 * env * call.frames * call.rays


@wp.func
def describe(call: Call, scratch: Memory, env: int, ray: int, out: int) -> None:
    normal = wp.vec3()
    body = int(-1)
    face = int(-1)
    if real(scratch, room.BEST_GEOM + ray) < room.NO_GEOM:
        row = int(real(scratch, room.BEST_RECORD + ray))
        record = part(call.geoms, row * layout.GEOM_WORDS, layout.GEOM_WORDS)
        if row < 0:
            record = part(scratch, room.PLACED + ~row * layout.GEOM_WORDS, layout.GEOM_WORDS)
        elif row >= layout.MAX_GEOMS:
            at = env * call.variants.env_stride + (row - layout.MAX_GEOMS) * layout.GEOM_WORDS
            record = part(call.variants, at, layout.GEOM_WORDS)
        triangle = word(scratch, room.BEST_TRIANGLE + ray)
        origin = load_vec3(scratch, room.WORLD_RAY + ray, room.ROW)
        direction = load_vec3(scratch, room.WORLD_RAY + 3 * room.ROW + ray, room.ROW)
        travel = real(scratch, room.BEST_DISTANCE + ray) * direction
        body = word(record, layout.GEOM_BODY)
        pose = record_pose(record, 0)
        local = (origin - pose.position + travel) * pose.rotation
        if present(call.face_id) and word(record, layout.GEOM_KIND) == layout.SURFACE:
            face = face_of(call.surfaces, record, triangle, local)
        if present(call.normal):
            normal = facing(pose.rotation * normal_of(call.surfaces, scratch, record, triangle, local), direction)
    if present(call.normal):
        if call.planar != 0:
            put_vec3(call.normal, in_first_plane(call, env, out), call.frames * call.rays, normal)
        else:
            put_vec3(call.normal, 3 * out, 1, normal)
    if present(call.body_id):
        put_word(call.body_id, out, body)
    if present(call.face_id):
        put_word(call.face_id, out, face)


@wp.func
def in_given_order(scratch: Memory, chunk: Chunk, row: int, at: int) -> Lanes:
    if chunk.sorted:
        return gather(scratch, row, 1, scratch, room.PLACES + at)
    return load_lanes(scratch, row + at)


@wp.func
def coordinate(scratch: Memory, chunk: Chunk, row: int, at: int, distance: Lanes) -> Lanes:
    return in_given_order(scratch, chunk, row, at) + distance * in_given_order(scratch, chunk, row + 3 * room.ROW, at)


@wp.func
def write_points(call: Call, scratch: Memory, chunk: Chunk, at: int, tile: Source, out: int, hit: int) -> None:
    n = wp.min(PACKET, chunk.rays - at)
    ray = wp.where(present(call.point_frame), room.POINT_RAY, room.WORLD_RAY)
    distance = in_given_order(scratch, chunk, room.BEST_DISTANCE, at)
    if present(call.point_frame) and call.depth != 0:
        distance = distance * in_given_order(scratch, chunk, room.POINT_SCALE, at)
    distance = select(hit, distance, call.max_distance)
    x = coordinate(scratch, chunk, ray, at, distance)
    y = coordinate(scratch, chunk, ray + room.ROW, at, distance)
    z = coordinate(scratch, chunk, ray + 2 * room.ROW, at, distance)
    if call.planar != 0:
        first = in_first_plane(call, chunk.env, out)
        put_first_lanes(call.point, first, tile.gap, x, n)
        put_first_lanes(call.point, first + call.frames * call.rays, tile.gap, y, n)
        put_first_lanes(call.point, first + 2 * call.frames * call.rays, tile.gap, z, n)
    else:
        put_first_vectors(call.point, 3 * out, tile.gap, x, y, z, n)


@wp.func
def write_packet(call: Call, scratch: Memory, chunk: Chunk, at: int) -> None:
    n = wp.min(PACKET, chunk.rays - at)
    tile = source_at(scratch, chunk, at) if chunk.shared else tile_at(call, chunk, at)
    tile.sorted = False
    out = first_output(call, chunk) + tile.first
    geom = in_given_order(scratch, chunk, room.BEST_GEOM, at)
    hit = less(geom, room.NO_GEOM)
    if present(call.distance):
        distance = in_given_order(scratch, chunk, room.BEST_DISTANCE, at)
        if call.depth != 0:
            distance = distance * in_given_order(scratch, chunk, room.COSINE, at)
        if present(call.gain):
            distance = distance * load_values(call.gain, scratch, chunk, tile, 0)
        if present(call.offset):
            distance = distance + load_values(call.offset, scratch, chunk, tile, 0)
        put_first_lanes(call.distance, out, tile.gap, select(hit, distance, call.miss), n)
    if present(call.hit):
        put_flags(call.hit, out, tile.gap, hit, n)
    if present(call.geom_id):
        put_first_lanes(call.geom_id, out, tile.gap, int_bits(select(hit, geom, -1.0)), n)
    if present(call.point):
        write_points(call, scratch, chunk, at, tile, out, hit)
    if call.described != 0:
        for lane in range(n):
            ray = int(at + lane)
            if chunk.sorted:
                ray = word(scratch, room.PLACES + ray)
            describe(call, scratch, chunk.env, ray, out + lane // RUN * tile.gap + lane % RUN)
