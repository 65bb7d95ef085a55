"""Rigid poses, and the placing of moving geoms in one environment."""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp.call import Call
from torchray_kernels.warp.lanes import struct
from torchray_kernels.warp.memory import (
    Memory,
    load_lanes,
    load_vec3,
    part,
    place_of,
    present,
    put_lanes,
    put_vec3,
    put_word,
    real,
    word,
)
from torchray_kernels.warp.room import FRAME, PLACED, POINT_FRAME, placed_nodes, placed_tree_start


@struct
class Pose:
    rotation: wp.mat33
    position: wp.vec3
    valid: bool


@wp.func
def load_pose(pos: Memory, quat: Memory, env: int, item: int, quat_axis: int) -> Pose:
    """The quaternion starts at `quat_axis`, which is 3 where one tensor holds both."""
    position = load_vec3(pos, place_of(pos, env, item, 0), pos.axis_stride)
    at = place_of(quat, env, item, quat_axis)
    w = real(quat, at)
    v = load_vec3(quat, at + quat.axis_stride, quat.axis_stride)
    square = w * w + wp.dot(v, v)
    s = v * (2.0 / square)
    # fmt: off
    rotation = wp.mat33(
        1.0 - s[1] * v[1] - s[2] * v[2], s[0] * v[1] - s[2] * w, s[0] * v[2] + s[1] * w,
        s[0] * v[1] + s[2] * w, 1.0 - s[0] * v[0] - s[2] * v[2], s[1] * v[2] - s[0] * w,
        s[0] * v[2] - s[1] * w, s[1] * v[2] + s[0] * w, 1.0 - s[0] * v[0] - s[1] * v[1],
    )
    # fmt: on
    size = wp.abs(position[0]) + wp.abs(position[1]) + wp.abs(position[2])
    return Pose(rotation, position, size <= layout.MAX_LENGTH and square > layout.TINY and square < layout.HUGE)


@wp.func
def heading_of(rotation: wp.mat33) -> wp.mat33:
    forward = wp.vec2(rotation[0, 0], rotation[1, 0])
    if wp.length_sq(forward) < layout.UPRIGHT:
        forward = wp.vec2(rotation[1, 1], -rotation[0, 1])
    forward = wp.normalize(forward)
    return wp.mat33(forward[0], -forward[1], 0.0, forward[1], forward[0], 0.0, 0.0, 0.0, 1.0)


@wp.func
def put_pose(scratch: Memory, at: int, pose: Pose) -> None:
    """In a struct it would pass through the stack and stall every packet."""
    for axis in range(3):
        put_vec3(scratch, at + axis, 3, pose.rotation[axis])
    put_vec3(scratch, at + 9, 1, pose.position)


@wp.func
def place_frame(call: Call, scratch: Memory, env: int, frame: int) -> bool:
    """Write the frame that a pattern is cast from. Returns whether its pose is good."""
    pose = load_pose(call.frame_pos, call.frame_quat, env, frame, 0)
    if present(call.mount):
        mount = load_pose(call.mount, call.mount, env, frame, 3)
        shift = load_vec3(call.mount, place_of(call.mount, env, frame, 7), call.mount.axis_stride)
        position = pose.position + (pose.rotation * mount.position + shift)
        pose = Pose(pose.rotation * mount.rotation, position, pose.valid and mount.valid)
    if call.heading != 0:
        pose.rotation = heading_of(pose.rotation)
    put_pose(scratch, FRAME, pose)
    return pose.valid


@wp.func
def place_point_frame(call: Call, scratch: Memory, env: int) -> None:
    put_pose(scratch, POINT_FRAME, load_pose(call.point_frame, call.point_frame, env, 0, 3))


@wp.func
def record_pose(records: Memory, record: int) -> Pose:
    at = record + layout.GEOM_ROTATION
    rows = wp.matrix_from_rows(load_vec3(records, at, 1), load_vec3(records, at + 3, 1), load_vec3(records, at + 6, 1))
    return Pose(rows, load_vec3(records, record + layout.GEOM_POSITION, 1), True)


@wp.func
def place_geom(call: Call, scratch: Memory, env: int, index: int, slot: int) -> None:
    """Write a moving geom's record in the world frame, and its box. With a bad pose its slot stays empty."""
    row = word(call.moving, index)
    source = part(call.geoms, row * layout.GEOM_WORDS, layout.GEOM_WORDS)
    if row < 0:
        if not present(call.variants):
            return
        source = part(call.variants, env * call.variants.env_stride + ~row * layout.GEOM_WORDS, layout.GEOM_WORDS)
    body = Pose(wp.identity(3, float), wp.vec3(), word(source, layout.GEOM_FIXED) != 0)
    if word(source, layout.GEOM_FIXED) == 0 and word(source, layout.GEOM_BODY) < call.bodies:
        body = load_pose(call.body_pos, call.body_quat, env, word(source, layout.GEOM_BODY), 0)
    if not body.valid or word(source, layout.GEOM_HIDDEN) != 0:
        return
    local = record_pose(source, 0)
    rotation = body.rotation * local.rotation
    position = body.position + body.rotation * local.position
    record = PLACED + index * layout.GEOM_WORDS
    put_lanes(scratch, record, load_lanes(source, 0))
    put_lanes(scratch, record + layout.LINE, load_lanes(source, layout.LINE))
    put_vec3(scratch, record + layout.GEOM_POSITION, 1, position)
    centre = position + rotation * load_vec3(source, layout.GEOM_CENTRE, 1)
    half = load_vec3(source, layout.GEOM_HALF, 1)
    reach = wp.vec3()
    for axis in range(3):
        put_vec3(scratch, record + layout.GEOM_ROTATION + 3 * axis, 1, rotation[axis])
        reach[axis] = wp.dot(wp.abs(rotation[axis]), half)
    padding = layout.PADDING * wp.max(wp.abs(centre) + reach)
    put_vec3(scratch, slot + layout.NODE_CENTRE, layout.WIDTH, centre)
    put_vec3(scratch, slot + layout.NODE_HALF, layout.WIDTH, reach + wp.vec3(padding))
    put_word(scratch, slot + layout.NODE_LINKS, index << layout.TAG_BITS | layout.GEOM)


@wp.func
def place_moving_geoms(call: Call, scratch: Memory, env: int) -> None:
    """Hang the moving geoms in a flat row of nodes, which is cheaper than a tree at a robot's size."""
    for index in range(placed_nodes(call) * layout.WIDTH):
        slot = placed_tree_start(call) + (index >> 3) * layout.NODE_WORDS + (index & 7)
        put_vec3(scratch, slot + layout.NODE_CENTRE, layout.WIDTH, wp.vec3(0.0))
        put_vec3(scratch, slot + layout.NODE_HALF, layout.WIDTH, wp.vec3(-layout.HUGE))
        put_word(scratch, slot + layout.NODE_LINKS, layout.EMPTY)
        put_word(scratch, slot + layout.NODE_ORDER, layout.IN_SLOT_ORDER)
        if index < call.moving.size:
            place_geom(call, scratch, env, index, slot)
