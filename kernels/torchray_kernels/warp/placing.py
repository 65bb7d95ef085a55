"""From one sensor's measurements to points, in one pass. It rounds as `torchray.nn.placing` does in plain torch."""

import warp as wp
from torch import Tensor

from torchray_kernels.warp.lanes import PACKET, RUN, Lanes, select, struct
from torchray_kernels.warp.memory import (
    Memory,
    present,
    put_first_lanes,
    put_flags,
    real,
    take_ticket,
)
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401
from torchray_kernels.warp.rows import Packet, load_flags, load_points, load_run, row_of, run_rows

wp.set_module_options({"enable_backward": False, "fuse_fp": False})


@struct
class Place:
    planes: Memory  # [envs, 3, points], as is written
    mask: Memory
    value: Memory  # [envs, points]
    valid: Memory
    poses: Memory  # [envs, sources, 13]: three rows of a rotation and a position, and 1 if they are numbers
    stride: Memory  # [envs, points, 3]
    start: Memory
    scratch: Memory
    tickets: Memory
    envs: int
    per_source: int


@wp.func
def coordinate(p: Packet, row: wp.vec4) -> Lanes:
    return select(p.valid, p.x * row[0] + row[3] + p.y * row[1] + p.z * row[2], 0.0)


@wp.func
def row_at(poses: Memory, at: int) -> wp.vec4:
    return wp.vec4(real(poses, at), real(poses, at + 1), real(poses, at + 2), real(poses, at + 3))


@wp.kernel
def place_rows(call: Place) -> None:
    while True:
        env = take_ticket(call.tickets, 0)
        if env >= call.envs:
            break
        planes = row_of(call.planes, env, 4)
        mask = row_of(call.mask, env, 1)
        value = row_of(call.value, env, 4)
        valid = row_of(call.valid, env, 1)
        poses = row_of(call.poses, env, 4)
        stride = row_of(call.stride, env, 4)
        start = row_of(call.start, env, 4)
        for source in range(valid.size // call.per_source):
            to_x = row_at(poses, 13 * source)
            to_y = row_at(poses, 13 * source + 4)
            to_z = row_at(poses, 13 * source + 8)
            known = wp.where(real(poses, 13 * source + 12) > 0.0, -1, 0)
            at = source * call.per_source
            end = at + call.per_source
            while at < end:
                n = wp.min(PACKET, end - at)
                along = load_run(value, at * value.item_stride, value.item_stride, n)
                ray = load_points(stride, at, n, load_flags(valid, at, n) & known)
                p = Packet(along * ray.x, along * ray.y, along * ray.z, ray.valid)
                if present(call.start):
                    own = load_points(start, at, n, p.valid)
                    p = Packet(p.x + own.x, p.y + own.y, p.z + own.z, p.valid)
                put_first_lanes(planes, at, RUN, coordinate(p, to_x), n)
                put_first_lanes(planes, at + planes.item_stride, RUN, coordinate(p, to_y), n)
                put_first_lanes(planes, at + 2 * planes.item_stride, RUN, coordinate(p, to_z), n)
                put_flags(mask, at, RUN, p.valid, n)
                at += PACKET


def place(
    planes: Tensor, mask: Tensor, value: Tensor, valid: Tensor, poses: Tensor, stride: Tensor, start: Tensor | None
) -> None:
    """Writes `planes` and `mask`, which may be columns of wider tensors."""
    tensors = [planes, mask, value, valid.contiguous(), poses.contiguous(), stride, start]
    run_rows(place_rows, Place, tensors, 0, valid.shape[1], valid.shape[1] // poses.shape[1])
