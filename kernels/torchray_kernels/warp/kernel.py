"""What each thread runs: it takes tasks until none is left."""

import warp as wp

from torchray_kernels.warp import call as room
from torchray_kernels.warp.call import Call
from torchray_kernels.warp.lanes import PACKET, lanes
from torchray_kernels.warp.memory import Memory, flag, part, present, put_lanes, take_ticket
from torchray_kernels.warp.packets import walk_geoms
from torchray_kernels.warp.poses import Pose, load_pose, place_moving_geoms
from torchray_kernels.warp.queue import put_triple
from torchray_kernels.warp.rays import load_limit, load_packet
from torchray_kernels.warp.results import write_packet
from torchray_kernels.warp.surfaces import drain

wp.set_module_options({"enable_backward": False, "fuse_fp": False})


@wp.func
def cast_chunk(call: Call, scratch: Memory, env: int, frame: int, start: int) -> None:
    pose = Pose(wp.mat33(), wp.vec3(), True)
    if present(call.frame_pos):
        pose = load_pose(call.frame_pos, call.frame_quat, env, frame)
    rays = wp.min(call.chunk, call.rays - start)
    for at in range(0, rays, PACKET):
        packet = load_packet(call, pose, env, start + at, wp.min(PACKET, rays - at))
        put_lanes(scratch, room.BEST_DISTANCE + at, packet.far)
        put_lanes(scratch, room.BEST_GEOM + at, lanes(room.NO_GEOM))
        if present(call.point) or present(call.normal):
            put_triple(scratch, room.WORLD_RAYS + at, room.ROW, packet.origin)
            put_triple(scratch, room.WORLD_RAYS + 3 * room.ROW + at, room.ROW, packet.direction)
        if present(call.passed):
            put_lanes(scratch, room.PASSED, load_limit(call.passed, env, start + at, wp.min(PACKET, rays - at)))
        if packet.mask != 0:
            walk_geoms(call, scratch, packet, at)
    drain(call.surfaces, scratch, call.cull_backfaces)
    out = (env * call.frames + frame) * call.rays + start
    for at in range(0, rays, PACKET):
        write_packet(call, scratch, at, out + at, wp.min(PACKET, rays - at))


@wp.kernel
def work(call: Call) -> None:
    scratch = part(call.scratch, take_ticket(call.tickets, 1) * call.scratch.env_stride, call.scratch.env_stride)
    chunks = (call.rays + call.chunk - 1) // call.chunk
    placed = int(-1)
    while True:
        task = take_ticket(call.tickets, 0)
        if task >= call.tasks:
            break
        env = task // (chunks * call.frames)
        if present(call.active) and not flag(call.active, env * call.active.env_stride):
            continue
        if env != placed:
            place_moving_geoms(call, scratch, env)
            placed = env
        cast_chunk(call, scratch, env, task // chunks % call.frames, task % chunks * call.chunk)
