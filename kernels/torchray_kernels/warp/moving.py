"""The geoms that move. Each body is first only a box around its origin, and is placed once a bundle comes near it."""

from typing import Any

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp import room
from torchray_kernels.warp.beams import beams_at, touches
from torchray_kernels.warp.call import Call
from torchray_kernels.warp.lanes import PACKET, compress, count, lanes
from torchray_kernels.warp.memory import (
    Memory,
    load_slots,
    load_vec3,
    part,
    place_of,
    prefetch,
    put_lanes,
    put_real,
    put_slots,
    put_vec3,
    put_word,
    real,
    word,
)
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401
from torchray_kernels.warp.poses import Pose, load_pose
from torchray_kernels.warp.rays import Triple, load_fields, shift, triple_of
from torchray_kernels.warp.room import groups_start, near_groups_start, placed_nodes_start

# A centre, a reach, a shell and a first geom.
WAITING_WORDS = 6
# The top bits of the square of 128 m. Each shell is 9% nearer than the one before.
FARTHEST_SHELL = (127 + 14) << 2


@wp.func
def source_of(call: Call, env: int, index: int) -> Memory:
    row = word(call.moving, index * layout.MOVING_WORDS + layout.MOVING_SOURCE)
    if row < 0:
        return part(call.variants, env * call.variants.env_stride + ~row * layout.GEOM_WORDS, layout.GEOM_WORDS)
    return part(call.geoms, row * layout.GEOM_WORDS, layout.GEOM_WORDS)


@wp.func
def bound_groups(call: Call, scratch: Memory, env: int, eye: wp.vec3) -> None:
    """From far to near, roughly, so that what is hidden is met last. They wait where their records will lie."""
    for line in range(room.SHELLS // PACKET):
        put_lanes(scratch, room.SHELL_COUNTS + PACKET * line, lanes(0.0))
    end = int(room.PLACED)
    index = int(0)
    while index < call.moving.size // layout.MOVING_WORDS:
        entry = index * layout.MOVING_WORDS
        body = word(call.moving, entry + layout.MOVING_BODY)
        radius = float(real(call.moving, entry + layout.MOVING_RADIUS))
        if word(call.moving, entry + layout.MOVING_SOURCE) < 0:
            radius = real(source_of(call, env, index), layout.GEOM_RADIUS)
        if body < 0:
            centre = load_vec3(source_of(call, env, index), layout.GEOM_POSITION, 1)
        else:
            centre = load_vec3(call.body_pos, place_of(call.body_pos, env, body, 0), call.body_pos.axis_stride)
            # Bodies are placed in no order, which the processor could not foresee.
            prefetch(call.body_quat, place_of(call.body_quat, env, body, 0), 1)
        size = wp.abs(centre[0]) + wp.abs(centre[1]) + wp.abs(centre[2])
        put_vec3(scratch, end, 1, centre)
        put_real(scratch, end + 3, radius + 4.0 * layout.PADDING * (radius + size))
        # The top bits of a float are its logarithm.
        put_real(scratch, end + 4, wp.length_sq(centre - eye))
        shell = room.SHELL_COUNTS + wp.clamp(FARTHEST_SHELL - (word(scratch, end + 4) >> 21), 0, room.SHELLS - 1)
        put_word(scratch, shell, word(scratch, shell) + 1)
        put_word(scratch, end + 4, shell)
        put_word(scratch, end + 5, ~index)
        end += WAITING_WORDS
        index = word(call.moving, entry + layout.MOVING_END)
    groups = int(0)
    at = int(room.SHELL_COUNTS)
    while at < room.SHELL_COUNTS + room.SHELLS:
        inside = word(scratch, at)
        put_word(scratch, at, groups)
        groups += inside
        at += 1
    put_word(scratch, room.GROUP_COUNT, groups)
    at = int(room.PLACED)
    while at < end:
        place = word(scratch, word(scratch, at + 4))
        put_word(scratch, word(scratch, at + 4), place + 1)
        group = groups_start(call) + (place >> 4) * room.GROUP_WORDS + (place & 15)
        for axis in range(3):
            put_real(scratch, group + room.GROUP_LOW + PACKET * axis, real(scratch, at + axis) - real(scratch, at + 3))
            put_real(scratch, group + room.GROUP_HIGH + PACKET * axis, real(scratch, at + axis) + real(scratch, at + 3))
        put_word(scratch, group + room.GROUP_FIRST, word(scratch, at + 5))
        put_word(scratch, group + room.GROUP_AT, group)
        at += WAITING_WORDS


@wp.func
def slot_of(index: int) -> int:
    return (index >> 3) * layout.NODE_WORDS + (index & 7)


# Three lanes of four hold a column. In scalars, placing takes twice as long.
_PLACE = f"""typedef float F __attribute__((ext_vector_type(4)));
assert(source.size >= {layout.GEOM_WORDS} && record + {layout.GEOM_WORDS} <= scratch.size);
const float* s = (const float*)source.address; float* out = (float*)scratch.address;
F body[3], turn[3], position = {{shift[0], shift[1], shift[2], 0}};
for (int k = 0; k < 3; ++k) body[k] = F{{rotation.data[0][k], rotation.data[1][k], rotation.data[2][k], 0}};
for (int k = 0; k < 3; ++k) turn[k] = body[0] * s[k] + body[1] * s[3 + k] + body[2] * s[6 + k];
#define MIX(m, at) (m[0] * s[at] + m[1] * s[at + 1] + m[2] * s[at + 2])
position += MIX(body, {layout.GEOM_POSITION});
F sizes[3], words[3] = {{
    {{turn[0].x, turn[1].x, turn[2].x, turn[0].y}}, {{turn[1].y, turn[2].y, turn[0].z, turn[1].z}},
    {{turn[2].z, position.x, position.y, position.z}}}};
for (int k = 0; k < 3; ++k) sizes[k] = __builtin_elementwise_abs(turn[k]);
F centre = position + MIX(turn, {layout.GEOM_CENTRE}), half = MIX(sizes, {layout.GEOM_HALF});
F far = __builtin_elementwise_abs(centre) + half;
half += {layout.PADDING}f * (far + far.yzxw + far.zxyw);
__builtin_memcpy(out + record, words, 48); __builtin_memcpy(out + record + 12, s + 12, 4 * {layout.GEOM_WORDS - 12});
wp::mat_t<2, 3, float> box; for (int k = 0; k < 3; ++k) box.data[0][k] = centre[k], box.data[1][k] = half[k];
return box;"""
Box: Any = wp.types.matrix((2, 3), wp.float32)


@wp.func_native(_PLACE)
def place_record(source: Memory, rotation: wp.mat33, shift: wp.vec3, scratch: Memory, record: int) -> Box:
    """Write a record in the world frame. Returns the centre and the padded half extents of its box."""


@wp.func
def place_group(call: Call, scratch: Memory, env: int, start: int, group: int) -> None:
    """Write its geoms' records and boxes, and draw its own box in around those."""
    carrier = word(call.moving, start * layout.MOVING_WORDS + layout.MOVING_BODY)
    body = Pose(wp.identity(3, float), wp.vec3(), True)
    if carrier >= 0:
        body = load_pose(call.body_pos, call.body_quat, env, carrier, 0)
    low = wp.vec3(layout.HUGE)
    high = wp.vec3(-layout.HUGE)
    index = int(start)
    while index < word(call.moving, start * layout.MOVING_WORDS + layout.MOVING_END):
        source = source_of(call, env, index)
        slot = placed_nodes_start(call) + slot_of(index)
        put_word(scratch, slot + layout.NODE_LINKS, layout.EMPTY)
        if body.valid and word(source, layout.GEOM_HIDDEN) == 0:
            box = place_record(source, body.rotation, body.position, scratch, room.PLACED + index * layout.GEOM_WORDS)
            put_vec3(scratch, slot + layout.NODE_CENTRE, layout.WIDTH, box[0])
            put_vec3(scratch, slot + layout.NODE_HALF, layout.WIDTH, box[1])
            put_word(scratch, slot + layout.NODE_LINKS, index << layout.TAG_BITS | layout.GEOM)
            low = wp.min(low, box[0] - box[1])
            high = wp.max(high, box[0] + box[1])
        index += 1
    put_vec3(scratch, group + room.GROUP_LOW, PACKET, low)
    put_vec3(scratch, group + room.GROUP_HIGH, PACKET, high)
    put_word(scratch, group + room.GROUP_FIRST, start)


@wp.func
def list_near_groups(call: Call, scratch: Memory, near: int) -> int:
    """Those that the bundle's one beam touches, from `near` on. Returns the end."""
    beam = beams_at(scratch, room.BUNDLE_BEAM)
    end = int(near)
    left = int(word(scratch, room.GROUP_COUNT))
    block = int(groups_start(call))
    while left > 0:
        low = load_fields(scratch, block + room.GROUP_LOW)
        mask = touches(beam, low, load_fields(scratch, block + room.GROUP_HIGH)) & (1 << wp.min(left, PACKET)) - 1
        for half in range(2):
            some = mask >> layout.WIDTH * half & 255
            groups = load_slots(scratch, block + room.GROUP_AT + layout.WIDTH * half)
            put_slots(scratch, end, compress(groups, some, word(scratch, room.SET_SLOTS + some)))
            end += count(some)
        left -= PACKET
        block += room.GROUP_WORDS
    return end


@wp.func
def place_new_groups(call: Call, scratch: Memory, env: int, near: int, end: int, waiting: int) -> None:
    """They are listed first, so that no branch lies between them and their long sums overlap."""
    last = int(waiting)
    at = int(near)
    while at < end:
        put_word(scratch, last, word(scratch, at))
        last -= word(scratch, word(scratch, at) + room.GROUP_FIRST) >> 31
        at += 1
    at = int(waiting)
    while at < last:
        group = word(scratch, at)
        place_group(call, scratch, env, ~word(scratch, group + room.GROUP_FIRST), group)
        at += 1


@wp.func
def push_moving(call: Call, scratch: Memory, env: int, packets: int, stack: int) -> int:
    """As `push_touched`, for all moving geoms."""
    if word(scratch, room.GROUP_COUNT) < 0:
        bound_groups(call, scratch, env, load_vec3(scratch, room.PACKETS + room.ORIGIN, PACKET))
    at = int(near_groups_start(call))
    end = list_near_groups(call, scratch, at)
    place_new_groups(call, scratch, env, at, end, stack)
    beams = beams_at(scratch, room.WORLD_BEAMS)
    top = int(stack)
    while at < end:
        index = int(word(scratch, word(scratch, at) + room.GROUP_FIRST))
        last = word(call.moving, index * layout.MOVING_WORDS + layout.MOVING_END)
        while index < last:
            box = placed_nodes_start(call) + slot_of(index)
            centre = triple_of(scratch, box + layout.NODE_CENTRE, layout.WIDTH)
            half = triple_of(scratch, box + layout.NODE_HALF, layout.WIDTH)
            low = Triple(centre.x - half.x, centre.y - half.y, centre.z - half.z)
            touching = packets & touches(beams, low, shift(centre, half))
            put_word(scratch, top, slot_of(index))
            put_word(scratch, top + 1, touching)
            top += 2 & (-touching >> 31)
            index += 1
        at += 1
    return top
