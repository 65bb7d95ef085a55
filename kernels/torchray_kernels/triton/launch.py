"""From tensors to launches on torch's current stream. Nothing here reads a value from the device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from torchray_kernels import layout
from torchray_kernels.query import Geometry, GeomRefit, Hits, Poses, Rays, SurfaceRefit, spread
from torchray_kernels.triton import refit
from torchray_kernels.triton.constants import FINGERPRINT
from torchray_kernels.triton.culling import cull
from torchray_kernels.triton.kernel import cast
from torchray_kernels.triton.packets import WARP
from torchray_kernels.triton.placing import PLACED_WORDS, POSE_WORDS, place, place_mounts
from torchray_kernels.triton.plan import Plan, current
from torchray_kernels.triton.sorting import curve_keys, tighter_order, tiled_order

INTERPRETED = not isinstance(cast, triton.JITFunction)
# The interpreter's time goes by programs, not by rays.
MAX_INTERPRETED_BLOCK = 4096
# Sorting takes a few small launches, some tens of microseconds. It pays in a call that is much longer than that,
# and in which many rows share the order.
MIN_SORTED_RAYS = 2**20
MIN_SORTED_ROWS = 16
# Culling reads each ray once more, which costs a warp about as much as testing its beam against this many boxes.
MIN_CULLED_GEOMS = 128


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    options: dict[str, Any]


Launcher = Callable[[Launch], None]


def run(launch: Launch) -> None:
    # The interpreter runs on NumPy, which would warn about the lanes that are masked off.
    with np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(launch.arguments[0].device):
        launch.kernel[(launch.programs,)](*launch.arguments, **launch.options)


def trace(geometry: Geometry, rays: Rays, poses: Poses, hits: Hits, launcher: Launcher = run) -> None:
    plan, (rays, poses) = current.get(), spread(rays, poses, hits.envs)
    envs, per_frame, _ = rays.directions.shape
    frames = rays.frames
    rows = envs * frames
    if not rows * per_frame:
        return
    rays = _mounted(rays, launcher)
    placed = _placed(geometry, rays, poses, launcher)
    order = ray_order(rays, rows, plan, launcher)
    options = _options(per_frame, plan.warps) | _variant(plan, rays, poses, hits)
    inputs = rays.origins, rays.directions, rays.frame_pos, rays.frame_quat, rays.near, rays.far, rays.passed
    tensors = (
        *geometry[:3],
        placed,
        order,
        *map(_strided, (poses.variants, *inputs, rays.gain, rays.offset, rays.active, rays.lens)),
        None if hits.point is None else _strided(rays.point_frame),
        _jitter(rays),
        *hits,
        plan.counts,
    )
    limits = float(rays.min_distance), float(rays.max_distance), float(rays.miss)
    share = options["BLOCK"] * plan.packets
    programs = triton.cdiv(per_frame, share)
    sizes = per_frame, frames, min(geometry.static.shape[0], 1), geometry.moving.shape[0], programs, share
    # These are numbers and not constants, so that they need no variants of the kernel.
    modes = int(rays.depth and rays.lens is not None), int(rays.depth_limits), frames * per_frame if rays.planar else 0
    launcher(Launch(cast, rows * programs, (*tensors, *limits, *sizes, plan.patience, layout.WIDTH, *modes), options))


def ray_order(rays: Rays, rows: int, plan: Plan, launcher: Launcher = run) -> Tensor | None:
    """int32 [rays]: which ray each lane takes. None leaves them as they are."""
    envs, count, _ = rays.directions.shape
    tiled = plan.order == "auto" and 0 < 2 * rays.columns <= count
    large = rows >= MIN_SORTED_ROWS and rows * count >= MIN_SORTED_RAYS
    if plan.order == "given" or count <= WARP.value or not (tiled or large or plan.order == "sorted"):
        return None
    order, options = rays.directions.new_empty(count, dtype=torch.int32), _options(count, warps=4)
    programs = triton.cdiv(count, options["BLOCK"])
    if tiled:
        launcher(Launch(tiled_order, programs, (order, count, rays.columns, plan.tile_rows), options))
        return order
    keys, reach = torch.empty_like(order), float(rays.max_distance)
    pattern = _strided(rays.origins), _strided(rays.directions)
    launcher(Launch(curve_keys, programs, (keys, *pattern, count, reach), options))
    launcher(Launch(tighter_order, programs, (order, keys.argsort(stable=True), *pattern, envs, count, reach), options))
    return order


def refit_geoms(call: GeomRefit, launcher: Launcher = run) -> None:
    scratch = call.variants.new_empty(len(call.rows), max(5 * call.leaves, 1))
    sizes = len(call.slots), len(call.levels) - 1, len(call.changed), call.leaves
    options = _options(len(call.slots), warps=4)
    launcher(Launch(refit.refit_geoms, len(call.rows), (*call[:-1], scratch, *sizes), options))


def refit_surface(call: SurfaceRefit, launcher: Launcher = run) -> None:
    sizes = call.values.shape[1], len(call.sources), len(call.levels) - 1, call.first_line
    options = _options(len(call.sources) // layout.LINE, warps=4)
    launcher(Launch(refit.refit_surface, len(call.rows), (*call[:-1], *sizes), options))


def _placed(geometry: Geometry, rays: Rays, poses: Poses, launcher: Launcher) -> Tensor:
    (envs, per_frame, _), count = rays.directions.shape, geometry.moving.shape[0]
    placed, kept = geometry.geoms.new_empty(envs * count * PLACED_WORDS.value), None
    pos, quat, variants = map(_strided, poses if poses.bodies else Poses(variants=poses.variants))
    if count >= MIN_CULLED_GEOMS:
        kept = geometry.geoms.new_empty(envs, count + 1)
        inputs = rays.origins, rays.directions, rays.frame_pos, rays.frame_quat, rays.far, rays.active, rays.lens
        tensors = kept, geometry.moving, pos, variants, *map(_strided, inputs), _jitter(rays)
        numbers = float(rays.max_distance), per_frame, rays.frames, count, int(rays.depth_limits)
        launcher(Launch(cull, envs, (*tensors, *numbers), _options(per_frame, warps=4) | {"HEADING": rays.heading}))
    if count:
        options = _options(envs * count, warps=4)
        arguments = placed, geometry.geoms, geometry.moving, pos, quat, variants, kept, envs, count
        launcher(Launch(place, triton.cdiv(envs * count, options["BLOCK"]), arguments, options))
    return placed


def _jitter(rays: Rays) -> tuple[Any, ...] | None:
    return _strided(rays.key, float(rays.origin_jitter), float(rays.direction_jitter))


def _mounted(rays: Rays, launcher: Launcher) -> Rays:
    """The same rays, from frames that are the mounts. The cast would compose them again in each turn of each warp."""
    if rays.mount is None:
        return rays
    envs, frames, _ = rays.mount.shape
    poses, options = rays.mount.new_empty(envs, frames, POSE_WORDS.value), _options(envs * frames, warps=4)
    arguments = poses, *map(_strided, (rays.frame_pos, rays.frame_quat, rays.mount)), envs, frames
    launcher(Launch(place_mounts, triton.cdiv(envs * frames, options["BLOCK"]), arguments, options))
    return rays._replace(frame_pos=poses[..., :3], frame_quat=poses[..., 3:], mount=None)


def _variant(plan: Plan, rays: Rays, poses: Poses, hits: Hits) -> dict[str, Any]:
    named = any(output is not None for output in (hits.normal, hits.geom_id, hits.body_id, hits.face_id))
    return {
        "GEOMS": plan.geoms,
        "SURFACES": plan.surfaces,
        "SPAN": plan.span,
        "HEADING": rays.heading,
        "CULL": rays.cull_backfaces,
        "NAMED": named,
        "maxnreg": plan.registers or _registers(rays, poses.variants, named),
    }


def _registers(rays: Rays, variants: Tensor | None, named: bool) -> int:
    """The fewest that spill nothing, in Triton 3.6 and 3.8. With 64, a multiprocessor holds all of its 32 programs."""
    if named:
        return 88
    if rays.heading or any(
        part is not None for part in (variants, rays.near, rays.far, rays.lens, rays.key, rays.point_frame)
    ):
        return 80
    return 64 if not INTERPRETED and triton.runtime.driver.active.get_current_target().arch == 90 else 72


def _options(items: int, warps: int) -> dict[str, Any]:
    block = WARP.value * warps
    if INTERPRETED:
        block = min(max(triton.next_power_of_2(items), WARP.value), MAX_INTERPRETED_BLOCK)
    # The triangle test depends on how each product is rounded, so products are fused only where the code says so.
    return {"LAYOUT": FINGERPRINT, "BLOCK": block, "num_warps": warps, "enable_fp_fusion": False}


def _strided(tensor: Tensor | None, *after: float) -> tuple[Any, ...] | None:
    return None if tensor is None else (tensor, *tensor.stride(), *after)
