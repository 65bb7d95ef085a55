"""From tensors to launches on torch's current stream. Nothing here reads a value from the device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from torchray_kernels import layout
from torchray_kernels.query import Geometry, GeomRefit, Hits, Poses, Rays, SurfaceRefit, spread
from torchray_kernels.triton import culling, refit, sorting
from torchray_kernels.triton.arguments import aligned, null, strided
from torchray_kernels.triton.constants import FINGERPRINT
from torchray_kernels.triton.kernel import cast
from torchray_kernels.triton.packets import WARP
from torchray_kernels.triton.placing import GROUP, GROUP_WORDS, POSE_WORDS, place, place_mounts
from torchray_kernels.triton.plan import Plan, current

INTERPRETED = not isinstance(cast, triton.JITFunction)
# The interpreter's time goes by programs, not by rays.
MAX_INTERPRETED_BLOCK = 4096
# Sorting takes a launch of some tens of microseconds. It pays in a call that is much longer than that.
MIN_SORTED_RAYS = 2**20
# Culling reads each ray once more, which costs a warp about as much as testing its beam against this many boxes.
MIN_CULLED_GEOMS = 128
OUTPUT_TYPES = (torch.float32, torch.bool, torch.float32, torch.float32, torch.int32, torch.int32, torch.int32)


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    options: dict[str, Any]


Launcher = Callable[[Launch], None]


def run(launch: Launch) -> None:
    # The interpreter runs on NumPy, which would warn about the lanes that are masked off.
    with np.errstate(all="ignore") if INTERPRETED else torch.cuda.device_of(launch.arguments[0]):
        launch.kernel[(launch.programs,)](*launch.arguments, **launch.options)


def trace(geometry: Geometry, rays: Rays, poses: Poses, hits: Hits, launcher: Launcher = run) -> None:
    plan, (rays, poses) = current.get(), spread(rays, poses, hits.envs)
    envs, per_frame, _ = rays.directions.shape
    frames = rays.frames
    if not envs * frames * per_frame:
        return
    geometry, poses = Geometry(*map(aligned, geometry)), poses._replace(variants=aligned(poses.variants))
    has_lens = rays.lens is not None
    rays = _mounted(rays, launcher)._replace(depth=rays.depth and has_lens, depth_limits=rays.depth_limits and has_lens)
    placed, room = _placed(geometry, rays, poses, launcher)
    columns = rays.columns if plan.order == "auto" and 0 < 2 * rays.columns <= per_frame else 0
    order = None if columns else ray_order(rays, envs * frames, plan, launcher)
    inputs = rays.origins, rays.directions, rays.frame_pos, rays.frame_quat, rays.near, rays.far, rays.passed
    tensors = (
        *geometry[:3],
        placed,
        poses.variants,
        _rows_of(poses.variants),
        strided(order, torch.int32),
        *map(strided, (*inputs, rays.gain, rays.offset, rays.lens, rays.point_frame)),
        strided(rays.active, torch.bool),
        _jitter(rays),
        *(null(dtype) if output is None else output for output, dtype in zip(hits, OUTPUT_TYPES, strict=True)),
    )
    named = any(part is not None for part in (hits.normal, hits.geom_id, hits.body_id, hits.face_id, rays.passed))
    # The fewest that spill nothing, on sm_80 and sm_90 with Triton 3.6 and 3.8.
    registers = (72, 88, 96)[named + (rays.key is not None)]
    options = _options(per_frame, warps=1) | {"NAMED": named, "maxnreg": plan.registers or registers}
    limits = float(rays.min_distance), float(rays.max_distance), float(rays.miss)
    programs = triton.cdiv(per_frame, options["BLOCK"])
    sizes = per_frame, frames, programs, len(geometry.static), room, columns, plan.tile_rows, plan.patience
    modes = map(int, (rays.heading, rays.cull_backfaces, rays.depth, rays.depth_limits))
    plane = frames * per_frame if rays.planar else 0
    launcher(Launch(cast, envs * frames * programs, (*tensors, *limits, *sizes, *modes, plane), options))


def ray_order(rays: Rays, rows: int, plan: Plan, launcher: Launcher = run) -> Tensor | None:
    """int32 [envs, rays]: which ray each lane takes. None leaves them as they are."""
    envs, count, _ = rays.directions.shape
    large = plan.order == "auto" and rows * count >= MIN_SORTED_RAYS
    if count <= WARP.value or not (large or plan.order == "sorted"):
        return None
    shared = rays.origins.stride(0) == rays.directions.stride(0) == 0
    order, tickets = (rays.directions.new_empty(1 if shared else envs, count, dtype=torch.int32) for _ in range(2))
    programs = len(order) * triton.cdiv(count, sorting.RUN.value)
    bins = order.new_empty(programs, 4**sorting.LEVELS.value)
    given = strided(rays.origins), strided(rays.directions), strided(None if shared else rays.active, torch.bool)
    arguments = order, tickets, bins, *given, count, float(rays.max_distance)
    launcher(Launch(sorting.sort_rays, programs, arguments, _options(count, warps=16)))
    return order.expand(envs, -1)


def refit_geoms(call: GeomRefit, launcher: Launcher = run) -> None:
    scratch = call.variants.new_empty(len(call.rows), max(5 * call.leaves, 1))
    sizes = len(call.slots), len(call.levels) - 1, len(call.changed), call.leaves
    options = _options(len(call.slots), warps=4)
    launcher(Launch(refit.refit_geoms, len(call.rows), (*call[:-1], scratch, *sizes), options))


def refit_surface(call: SurfaceRefit, launcher: Launcher = run) -> None:
    sizes = call.values.shape[1], len(call.sources), len(call.levels) - 1, call.first_line
    options = _options(len(call.sources) // layout.LINE, warps=4)
    launcher(Launch(refit.refit_surface, len(call.rows), (*call[:-1], *sizes), options))


def _placed(geometry: Geometry, rays: Rays, poses: Poses, launcher: Launcher) -> tuple[Tensor, int]:
    """Also how many geoms an environment has room for."""
    (envs, per_frame, _), count = rays.directions.shape, len(geometry.moving)
    groups, kept = triton.cdiv(count, GROUP.value), null(torch.int32)
    placed, room = geometry.geoms.new_empty(envs * groups * GROUP_WORDS.value), groups * GROUP.value
    pos, quat = (strided(part if poses.bodies else None) for part in poses[:2])
    variants = null(torch.int32) if poses.variants is None else poses.variants, _rows_of(poses.variants)
    if count >= MIN_CULLED_GEOMS:
        kept, scratch = placed.new_empty(envs, count + 1), placed.new_empty(envs, 4**culling.LEVELS.value + 2 * count)
        inputs = map(strided, (rays.origins, rays.directions, rays.frame_pos, rays.frame_quat, rays.far, rays.lens))
        tensors = kept, scratch, geometry.moving, *variants, pos, *inputs, strided(rays.active, torch.bool)
        numbers = float(rays.max_distance), per_frame, rays.frames, count, int(rays.heading), int(rays.depth_limits)
        launcher(Launch(culling.cull, envs, (*tensors, _jitter(rays), *numbers), _options(per_frame, warps=4)))
    if count:
        options = _options(envs * room, warps=4)
        arguments = placed, geometry.geoms, geometry.moving, *variants, pos, quat, kept, envs, count, room
        launcher(Launch(place, triton.cdiv(envs * room, options["BLOCK"]), arguments, options))
    return placed, room


def _rows_of(variants: Tensor | None) -> int:
    """From one environment's to the next's."""
    return 0 if variants is None else variants.stride(0) // layout.GEOM_WORDS


def _jitter(rays: Rays) -> tuple[Any, ...] | None:
    return None if rays.key is None else (*strided(rays.key), float(rays.origin_jitter), float(rays.direction_jitter))


def _mounted(rays: Rays, launcher: Launcher) -> Rays:
    """The same rays, from frames that are the mounts. The cast would compose them again in each warp."""
    if rays.mount is None:
        return rays
    envs, frames, _ = rays.mount.shape
    poses, options = rays.mount.new_empty(envs, frames, POSE_WORDS.value), _options(envs * frames, warps=4)
    arguments = poses, *map(strided, (rays.frame_pos, rays.frame_quat, rays.mount)), envs, frames
    launcher(Launch(place_mounts, triton.cdiv(envs * frames, options["BLOCK"]), arguments, options))
    return rays._replace(frame_pos=poses[..., :3], frame_quat=poses[..., 3:], mount=None)


def _options(items: int, warps: int) -> dict[str, Any]:
    block = WARP.value * warps
    if INTERPRETED:
        block = min(max(triton.next_power_of_2(items), WARP.value), MAX_INTERPRETED_BLOCK)
    # The triangle test depends on how each product is rounded, so products are fused only where the code says so.
    return {
        "LAYOUT": FINGERPRINT,
        "BLOCK": block,
        "num_warps": warps,
        "enable_fp_fusion": False,
        "sanitize_overflow": False,
    }
