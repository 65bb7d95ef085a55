"""What each thread runs: it takes tasks until none is left."""

import warp as wp

from torchray_kernels.warp import room
from torchray_kernels.warp.beams import finish_beams, put_bundle_beam, put_faces, shorten_beams
from torchray_kernels.warp.call import Call
from torchray_kernels.warp.geoms import walk_geoms
from torchray_kernels.warp.lanes import PACKET
from torchray_kernels.warp.loading import Chunk, load_packet
from torchray_kernels.warp.memory import Memory, flag, part, present, put_word, take_ticket
from torchray_kernels.warp.plain import load_plain_packets, write_plain_packets
from torchray_kernels.warp.poses import place_frame, place_point_frame
from torchray_kernels.warp.results import write_packet
from torchray_kernels.warp.sorting import is_unordered, sort_rays
from torchray_kernels.warp.surfaces import drain

wp.set_module_options({"enable_backward": False, "fuse_fp": False})


@wp.func
def cast_bundle(call: Call, scratch: Memory, chunk: Chunk, start: int) -> None:
    packet = int(load_plain_packets(call, scratch, chunk, start))
    packets = int((1 << packet) - 1)
    while packet < PACKET and start + PACKET * packet < chunk.rays:
        mask = load_packet(call, scratch, chunk, start + PACKET * packet, room.PACKETS + packet * room.PACKET_WORDS)
        packets |= wp.min(mask, 1) << packet
        packet += 1
    if packets != 0:
        put_faces(scratch, room.WORLD_BEAMS, room.PACKETS, call.min_distance, call.max_distance)
        if present(call.far) or call.depth_limits != 0:
            shorten_beams(scratch, start, packet)
        put_bundle_beam(scratch, packets)
        finish_beams(scratch, room.WORLD_BEAMS)
        walk_geoms(call, scratch, chunk.env, packets)


@wp.func
def cast_chunk(call: Call, scratch: Memory, chunk: Chunk) -> None:
    if present(call.frame_pos):
        chunk.good_frame = place_frame(call, scratch, chunk.env, chunk.frame)
    if present(call.point_frame):
        place_point_frame(call, scratch, chunk.env)
    at = int(0)
    while at < chunk.rays:
        cast_bundle(call, scratch, chunk, at)
        at += room.BUNDLE
    drain(call.surfaces, scratch, call.cull_backfaces)
    at = int(write_plain_packets(call, scratch, chunk))
    while at < chunk.rays:
        write_packet(call, scratch, chunk, at)
        at += PACKET


@wp.kernel
def work(call: Call) -> None:
    scratch = part(call.scratch, take_ticket(call.tickets, 1) * call.scratch.env_stride, call.scratch.env_stride)
    chunks = (call.rays + call.chunk - 1) // call.chunk
    shared = call.origins.env_stride == 0 and call.directions.env_stride == 0
    casts = call.tasks // chunks
    # A pattern too long to keep is cast a piece at a time, in every environment.
    by_chunks = shared and call.rays > room.MAX_CHUNK
    chunk = Chunk(-1, 0, -1, 0, True, False, shared, False)
    task = int(-1)
    while True:
        task += 1
        if task % call.batch == 0:
            task = take_ticket(call.tickets, 0) * call.batch
        if task >= call.tasks:
            break
        cast = wp.where(by_chunks, task % casts, task // chunks)
        start = wp.where(by_chunks, task // casts, task % chunks) * call.chunk
        env = cast // call.frames
        if present(call.active) and not flag(call.active, env * call.active.env_stride):
            continue
        if env != chunk.env:
            put_word(scratch, room.GROUP_COUNT, -1)
        chunk.known = chunk.shared and chunk.start == start
        chunk.env = env
        chunk.frame = cast % call.frames
        chunk.start = start
        chunk.rays = wp.min(call.chunk, call.rays - chunk.start)
        if not chunk.known:
            chunk.sorted = is_unordered(call, scratch, chunk)
            if chunk.sorted:
                sort_rays(call, scratch, chunk)
        cast_chunk(call, scratch, chunk)
