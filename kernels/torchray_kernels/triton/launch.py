"""From tensors to launches on torch's current stream. Nothing here reads a value from the device."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from torchray_kernels import layout
from torchray_kernels.query import Geometry, Hits, Poses, Rays
from torchray_kernels.triton.constants import FINGERPRINT
from torchray_kernels.triton.kernel import cast
from torchray_kernels.triton.placing import WORDS_PER_NODE, place

INTERPRETED = not isinstance(cast, triton.JITFunction)
WARP = 32
# Left to itself, ptxas spills to reach a rounder number. This many still lets 12 warps share a multiprocessor.
MAX_REGISTERS = 168
# The interpreter's time goes by programs, not by rays.
MAX_INTERPRETED_BLOCK = 4096


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    options: dict[str, Any]


def trace(geometry: Geometry, rays: Rays, poses: Poses, hits: Hits) -> None:
    # The interpreter runs on NumPy, which would warn about the lanes that are masked off.
    with np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(geometry.geoms.device):
        for launch in launches(geometry, rays, poses, hits):
            launch.kernel[(launch.programs,)](*launch.arguments, **launch.options)


def launches(geometry: Geometry, rays: Rays, poses: Poses, hits: Hits) -> Iterator[Launch]:
    envs, per_frame, _ = rays.directions.shape
    frames = 1 if rays.frame_pos is None else rays.frame_pos.shape[1]
    if not envs * frames * per_frame:
        return
    count, bodies = geometry.moving.shape[0], 0 if poses.pos is None else poses.pos.shape[1]
    nodes = triton.cdiv(count, layout.WIDTH)
    placed = geometry.geoms.new_empty(envs * nodes * WORDS_PER_NODE.value)
    if nodes:
        slots = envs * nodes * layout.WIDTH
        options = _options(slots, warps=4)
        sizes = envs, bodies, count, nodes
        sources = poses if bodies else Poses(variants=poses.variants)
        arguments = placed, geometry.geoms, geometry.moving, *map(_strided, sources), *sizes
        yield Launch(place, triton.cdiv(slots, options["BLOCK"]), arguments, options)
    options = _options(per_frame, warps=1) | {"CULL": rays.cull_backfaces, "maxnreg": MAX_REGISTERS}
    inputs = (
        rays.origins,
        rays.directions,
        rays.frame_pos,
        rays.frame_quat,
        rays.near,
        rays.far,
        rays.passed,
        rays.active,
    )
    limits = float(rays.min_distance), float(rays.max_distance)
    sizes = per_frame, frames, min(geometry.static.shape[0], 1), nodes
    arguments = *geometry[:3], placed, *map(_strided, inputs), *hits, *limits, *sizes
    yield Launch(cast, envs * frames * triton.cdiv(per_frame, options["BLOCK"]), arguments, options)


def _options(items: int, warps: int) -> dict[str, Any]:
    block = min(max(triton.next_power_of_2(items), WARP), MAX_INTERPRETED_BLOCK) if INTERPRETED else WARP * warps
    # The triangle test depends on how each product is rounded, so products are fused only where the code says so.
    return {"LAYOUT": FINGERPRINT, "BLOCK": block, "num_warps": warps, "enable_fp_fusion": False}


def _strided(tensor: Tensor | None) -> tuple[Any, ...] | None:
    return None if tensor is None else (tensor, *tensor.stride())
