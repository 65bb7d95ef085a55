"""Rigid poses, and the boxes of geoms in them."""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp.call import Call
from torchray_kernels.warp.lanes import struct
from torchray_kernels.warp.memory import Memory, load_vec3, place_of, prefetch, present, put_vec3, real
from torchray_kernels.warp.room import FRAME, POINT_FRAME


@struct
class Bounds:
    low: wp.vec3
    high: wp.vec3


@struct
class Pose:
    rotation: wp.mat33
    position: wp.vec3
    valid: bool


@wp.func
def pose_of(position: wp.vec3, quat: Memory, at: int, stride: int) -> Pose:
    w = real(quat, at)
    v = load_vec3(quat, at + stride, stride)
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
def load_pose(pos: Memory, quat: Memory, env: int, item: int, quat_axis: int) -> Pose:
    """The quaternion starts at `quat_axis`, which is 3 where one tensor holds both."""
    position = load_vec3(pos, place_of(pos, env, item, 0), pos.axis_stride)
    return pose_of(position, quat, place_of(quat, env, item, quat_axis), quat.axis_stride)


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
    prefetch(call.frame_pos, place_of(call.frame_pos, env + 1, frame, 0), 1)
    prefetch(call.frame_quat, place_of(call.frame_quat, env + 1, frame, 0), 1)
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
def world_bounds(pose: Pose, records: Memory, record: int) -> Bounds:
    centre = pose.position + pose.rotation * load_vec3(records, record + layout.GEOM_CENTRE, 1)
    half = load_vec3(records, record + layout.GEOM_HALF, 1)
    reach = wp.vec3()
    for axis in range(3):
        reach[axis] = wp.dot(wp.abs(pose.rotation[axis]), half)
    return Bounds(centre - reach, centre + reach)


@wp.func
def put_box(nodes: Memory, slot: int, bounds: Bounds) -> Bounds:
    """Into a slot of a node, with padding. Returns what it wrote."""
    padding = layout.PADDING * wp.max(wp.max(wp.abs(bounds.low), wp.abs(bounds.high)))
    empty = bounds.low[0] > bounds.high[0]
    centre = wp.where(empty, wp.vec3(), 0.5 * (bounds.low + bounds.high))
    half = wp.where(empty, wp.vec3(-layout.HUGE), 0.5 * (bounds.high - bounds.low) + wp.vec3(padding))
    put_vec3(nodes, slot + layout.NODE_CENTRE, layout.WIDTH, centre)
    put_vec3(nodes, slot + layout.NODE_HALF, layout.WIDTH, half)
    return Bounds(centre - half, centre + half)
