"""Tight loops for the full packets of a shared pattern that uses few options, as most sensors' do.

They give what `loading` and `results` would, which take every other packet.
"""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp import room
from torchray_kernels.warp.call import Call
from torchray_kernels.warp.lanes import PACKET, at_most, lanes, less, select
from torchray_kernels.warp.loading import (
    EVERY_LANE,
    Chunk,
    first_output,
    given_at,
    put_bent,
    size_of,
    source_at,
    start_packet,
)
from torchray_kernels.warp.memory import (
    Memory,
    load_lanes,
    load_strided,
    place_of,
    present,
    put_first_lanes,
    put_flags,
    put_lanes,
    real,
    word,
)
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401
from torchray_kernels.warp.rays import load_ray, out_of_frame, put_ray


@wp.func
def load_plain_packets(call: Call, scratch: Memory, chunk: Chunk, start: int) -> int:
    """A bundle's first packets, up to one with a ray that is not a number. Returns how many."""
    options = call.depth_limits | call.key.size | call.near.size | call.far.size | call.passed.size | call.point.size
    if options | call.described != 0 or not (chunk.known and chunk.good_frame and present(call.frame_pos)):
        return 0
    loaded = int(0)
    while loaded < wp.min((chunk.rays - start) >> 4, PACKET):
        at = start + PACKET * loaded
        packet = room.PACKETS + loaded * room.PACKET_WORDS
        given = given_at(chunk, at)
        good = int(word(scratch, given + room.GIVEN_GOOD))
        if present(call.lens):
            good &= put_bent(call, scratch, chunk, at, packet)
            given = packet
        ray = out_of_frame(load_ray(scratch, given), scratch, room.FRAME)
        if good & at_most(size_of(ray.origin), layout.MAX_LENGTH) != EVERY_LANE:
            break
        start_packet(call, scratch, chunk, at, packet, ray)
        put_ray(scratch, packet, ray)
        put_lanes(scratch, packet + room.NEAR, lanes(call.min_distance))
        put_lanes(scratch, room.BEST_DISTANCE + at, lanes(call.max_distance))
        loaded += 1
    return loaded


@wp.func
def write_plain_packets(call: Call, scratch: Memory, chunk: Chunk) -> int:
    """Returns how many rays it wrote."""
    others = call.geom_id.size | call.point.size | call.described | call.offset.item_stride
    if others != 0 or chunk.sorted or not chunk.shared or call.gain.item_stride > 1:
        return 0
    if not present(call.distance) or not present(call.hit):
        return 0
    at = int(0)
    while at + PACKET <= chunk.rays:
        tile = source_at(scratch, chunk, at)
        out = first_output(call, chunk) + tile.first
        hit = less(load_lanes(scratch, room.BEST_GEOM + at), room.NO_GEOM)
        distance = load_lanes(scratch, room.BEST_DISTANCE + at)
        if call.depth != 0:
            distance = distance * load_lanes(scratch, room.COSINE + at)
        if present(call.gain):
            start = place_of(call.gain, chunk.env, chunk.start + tile.first, 0)
            distance = distance * load_strided(call.gain, start, tile.gap, call.gain.item_stride, PACKET)
        if present(call.offset):
            distance = distance + real(call.offset, place_of(call.offset, chunk.env, 0, 0))
        put_first_lanes(call.distance, out, tile.gap, select(hit, distance, call.miss), PACKET)
        put_flags(call.hit, out, tile.gap, hit, PACKET)
        at += PACKET
    return at
