"""What the kernels make of `Rays`, in torch: for gradients, for native casters, and for whoever needs the rays."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchray import ledger, rotations
from torchray_kernels.query import Rays, common_size


def frames(rays: Rays) -> tuple[Tensor, Tensor]:
    """The poses [envs, frames, ...] that the pattern is cast from, before `heading`."""
    if rays.frame_pos is None or rays.frame_quat is None:
        return rays.origins.new_zeros(1, 1, 3), torch.eye(4, dtype=torch.float32, device=rays.origins.device)[None, :1]
    pos, quat = rays.frame_pos, rotations.normalise(rays.frame_quat)
    if rays.mount is None:
        return pos, quat
    offset, turn, drift = rays.mount.split([3, 4, 3], -1)
    return pos + rotations.rotate(quat, offset) + drift, rotations.multiply(quat, turn)


def bent(rays: Rays) -> Tensor:
    """Directions, after the lens."""
    if rays.lens is None:
        return rays.directions
    (x, y, z), (zoom, left, up) = rays.directions.unbind(-1), rays.lens[..., :3].unbind(-1)
    return normalize(torch.stack(torch.broadcast_tensors(x, zoom * y + left * x, zoom * z + up * x), -1), dim=-1)


def cosines(rays: Rays) -> Tensor:
    """Of a camera's rays with its axis, [envs, rays]."""
    return rays.directions[..., 0] if rays.lens is None else (bent(rays) * rays.lens[..., 3:]).sum(-1)


def in_frames(rays: Rays) -> tuple[Tensor, Tensor]:
    """Origins and directions [envs, frames or 1, rays, 3], after the lens and the jitter."""
    origins, directions = torch.broadcast_tensors(rays.origins[:, None], bent(rays)[:, None])
    if rays.key is None:
        return origins, directions
    shape = rays.frames, common_size(1, rays.origins, rays.directions), 6
    errors = ledger.gaussian(rays.key[:, 0], 0, shape[0] * shape[1] * 6).unflatten(1, shape)
    # A zero direction marks a pixel that has no ray, and stays zero.
    spread = rays.direction_jitter * directions.square().sum(-1, keepdim=True)
    return origins + rays.origin_jitter * errors[..., :3], directions + spread * errors[..., 3:]


def in_world(rays: Rays) -> tuple[Tensor, Tensor]:
    """Origins and directions [envs, frames * rays, 3]. The directions need not be of unit length."""
    origins, directions = in_frames(rays)
    if rays.frame_pos is not None:
        pos, quat = frames(rays)
        quat = (rotations.heading(quat) if rays.heading else quat)[:, :, None]
        origins, directions = pos[:, :, None] + rotations.rotate(quat, origins), rotations.rotate(quat, directions)
    return origins.flatten(1, 2), directions.flatten(1, 2)


def per_ray(rays: Rays, values: Tensor) -> Tensor:
    """From [envs, rays or 1] to what broadcasts against [envs, frames * rays]."""
    return values if values.shape[1] == 1 or rays.frames == 1 else values.repeat(1, rays.frames)


def scale(rays: Rays) -> tuple[Tensor | float, Tensor | float]:
    """The measurement is distance * gain + offset."""
    gain: Tensor | float = 1.0 if rays.gain is None else per_ray(rays, rays.gain)
    return gain * cosines(rays) if rays.depth else gain, 0.0 if rays.offset is None else per_ray(rays, rays.offset)


def distances(rays: Rays, measured: Tensor) -> Tensor:
    """Along the rays, from measurements."""
    gain, offset = scale(rays)
    return (measured - offset) / gain


def limits(rays: Rays) -> tuple[Tensor, Tensor]:
    """Near and far, as distances along the rays."""
    near, far = (rays.origins.new_full((1, 1), limit) for limit in (rays.min_distance, rays.max_distance))
    if rays.depth_limits:
        near, far = (limit / cosines(rays).clamp(min=1e-9) for limit in (near, far))
    near = near if rays.near is None else torch.maximum(near, per_ray(rays, rays.near))
    return near, far if rays.far is None else torch.minimum(far, per_ray(rays, rays.far))


def unmeasured(rays: Rays) -> Rays:
    """The same rays, with results as plain distances and as points in the world."""
    return rays._replace(gain=None, offset=None, fill=None, depth=False, point_frame=None, planar=False)


def measured(rays: Rays, hits: dict[str, Tensor]) -> dict[str, Tensor]:
    """From the results of `unmeasured(rays)` to those of `rays`."""
    (gain, offset), distance, hit = scale(rays), hits["distance"], hits["hit"]
    results = {**hits, "distance": torch.where(hit, distance * gain + offset, rays.miss)}
    if "point" in hits and rays.point_frame is not None:
        along = distance * cosines(rays) / rays.directions[..., 0].clamp(min=1e-9) if rays.depth else distance
        point = rays.origins + torch.where(hit, along, rays.max_distance)[..., None] * rays.directions
        results["point"] = rays.point_frame[..., :3] + rotations.rotate(rays.point_frame[..., 3:], point)
    return {name: x.mT.contiguous() if rays.planar and x.dim() == 3 else x for name, x in results.items()}
