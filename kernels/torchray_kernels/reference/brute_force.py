"""Poses the rays and geoms, and keeps each ray's nearest crossing."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchray_kernels import hashing, layout
from torchray_kernels.query import Geometry, Hits, Poses, Rays, spread
from torchray_kernels.reference import contents, shapes

# Bounds the memory of one batch of triangles.
MAX_PAIRS = 2**21


def trace(geometry: Geometry, rays: Rays, poses: Poses, hits: Hits) -> None:
    rays, poses = spread(rays, poses, hits.envs)
    static: Any = contents.leaves(geometry.static, layout.NODE) >> layout.TAG_BITS if len(geometry.static) else []
    sources = geometry.moving[:, layout.MOVING_SOURCE].long()
    shared = torch.cat([geometry.geoms[static], geometry.geoms[sources[sources >= 0]]])
    if poses.variants is None:
        _trace_records(geometry, shared, rays, poses, hits)
        return

    def row_of(parts: tuple[Any, ...], env: int) -> list[Any]:
        return [part[env : env + 1] if isinstance(part, Tensor) else part for part in parts]

    for env, variants in enumerate(poses.variants):
        has_tree = variants.flatten()[layout.ROOT_LEAVES] != 0
        hung = variants[contents.leaves(variants, layout.NODE) >> layout.TAG_BITS if has_tree else []]
        selected = geometry.geoms[hung[:, layout.GEOM_ID].long(), layout.GEOM_VARIES] != 0
        records = torch.cat([shared, hung[selected], variants[~sources[sources < 0]]])
        _trace_records(
            geometry, records, Rays(*row_of(rays, env)), Poses(*row_of(poses, env)), Hits(*row_of(hits, env))
        )


def _trace_records(geometry: Geometry, records: Tensor, rays: Rays, poses: Poses, hits: Hits) -> None:
    origin, direction, cosine, near, far = _world_rays(rays)
    shape = near.shape
    best = torch.full_like(near, torch.inf).flatten()
    normal = torch.zeros_like(origin).flatten(0, 1)
    geom_id, body_id, face_id = (torch.full_like(best, -1, dtype=torch.int32) for _ in range(3))
    records = records[records[:, layout.GEOM_HIDDEN] == 0]
    # In order of id, and replaced only by what is strictly nearer: ties go to the lower id.
    for record in records[records[:, layout.GEOM_ID].argsort()] if best.numel() else ():
        geom = int(record[layout.GEOM_ID])
        rotation, position = _placed(record, poses, shape[0])
        local_origin = ((origin - position[:, None]) @ rotation).flatten(0, 1)
        local_direction = (direction @ rotation).flatten(0, 1)
        slack = (layout.ROUNDING * position.abs().amax(-1)).repeat_interleave(shape[1])
        for (t, outward), faces in _crossings(geometry, record, local_origin, local_direction, slack):
            # Rounded as the results are, so that a limit taken from one of them means the same.
            t = t.float().double()
            allowed = (t >= _near_for(geom, near, rays.passed).reshape(-1, 1)) & (t <= far.reshape(-1, 1))
            if rays.cull_backfaces:
                allowed &= (outward * local_direction[:, None]).sum(-1) < 0
            t, which = t.where(allowed, torch.inf).min(1)
            nearer = t < best
            chosen = outward[torch.arange(len(t), device=t.device), which].reshape(*shape, 3) @ rotation.mT
            best[nearer], normal[nearer] = t[nearer], chosen.flatten(0, 1)[nearer]
            geom_id[nearer], body_id[nearer] = geom, record[layout.GEOM_BODY]
            point = local_origin + t[:, None] * local_direction
            face_id[nearer] = -1 if faces is None else _face_ids(record, faces[which[nearer]], point[nearer])

    hit = best.isfinite().reshape(shape)
    distance = best.reshape(shape).where(hit, rays.max_distance)
    normal = torch.nn.functional.normalize(normal, dim=-1, eps=1e-300).reshape(*shape, 3)
    normal = normal.where((normal * direction).sum(-1, keepdim=True) <= 0, -normal)
    point = origin + distance[..., None] * direction
    if rays.point_frame is not None:
        point = _points_in_frame(rays, rays.point_frame.double(), distance, cosine, hit)
    if rays.planar:
        point, normal = point.mT, normal.mT
    if rays.depth:
        distance = distance * cosine
    if rays.gain is not None:
        distance = distance * rays.gain.repeat(1, rays.frames)
    if rays.offset is not None:
        distance = distance + rays.offset.repeat(1, rays.frames)
    distance = distance.where(hit, rays.miss)
    rows = slice(None) if rays.active is None else rays.active
    for output, value in zip(hits, (distance, hit, point, normal, geom_id, body_id, face_id), strict=True):
        if output is not None:
            output[rows] = value.reshape(output.shape).to(output.dtype)[rows]


def rotation_of(pos: Tensor, quat: Tensor) -> Tensor:
    """Rodrigues' formula; NaN for a bad pose."""
    square = quat.double().square().sum(-1)
    w, x, y, z = (quat.double() / square.sqrt()[..., None]).unbind(-1)
    cross = torch.stack([0 * w, -z, y, z, 0 * w, -x, -y, x, 0 * w], -1).unflatten(-1, (3, 3))
    rotation: Tensor = torch.eye(3, device=quat.device) + 2 * w[..., None, None] * cross + 2 * cross @ cross
    good = (pos.abs().sum(-1) <= layout.MAX_LENGTH) & (square > layout.TINY) & (square < layout.HUGE)
    return rotation.where(good[..., None, None], torch.nan)


def _heading(rotation: Tensor) -> Tensor:
    up = rotation.new_tensor([0, 0, 1]).expand_as(rotation[..., 0])
    forward = rotation[..., 0] * (1 - up)
    upright = forward.square().sum(-1, keepdim=True) < layout.UPRIGHT
    forward = torch.where(upright, torch.linalg.cross(rotation[..., 1], up), forward)
    forward = forward / forward.norm(dim=-1, keepdim=True)
    return torch.stack([forward, torch.linalg.cross(up, forward), up], -1)


def _unit(vector: Tensor) -> Tensor:
    unit: Tensor = vector / vector.norm(dim=-1, keepdim=True)
    return unit


def _frames(rays: Rays, pos: Tensor, quat: Tensor) -> tuple[Tensor, Tensor]:
    """The rotations and positions that the rays are cast from."""
    turn = rotation_of(pos, quat)
    if rays.mount is not None:
        within, quat, shift = rays.mount.double().split([3, 4, 3], -1)
        turn, pos = turn @ rotation_of(within, quat), pos + (turn @ within[..., None])[..., 0] + shift
    return _heading(turn) if rays.heading else turn, pos


def _world_rays(rays: Rays) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Origins, unit directions, cosines and both limits. A bad ray is zero, with an empty range."""
    origin, direction = rays.origins.double(), _unit(rays.directions.double())
    cosine = torch.ones_like(origin[..., 0])
    if rays.lens is not None:
        lens, (x, y, z) = rays.lens.double(), direction.unbind(-1)
        zoom, left, up = lens[..., :3].unbind(-1)
        direction = _unit(torch.stack([x, zoom * y + left * x, zoom * z + up * x], -1))
        cosine = (direction * lens[..., 3:]).sum(-1)
    near, far = (torch.full_like(cosine, limit).float().double() for limit in (rays.min_distance, rays.max_distance))
    if rays.depth_limits:
        near, far = near / cosine, (far / cosine).clamp(max=layout.MAX_LENGTH).where(cosine > 0, -torch.inf)
    near = near if rays.near is None else near.maximum(rays.near)
    far = far if rays.far is None else far.minimum(rays.far)
    origin, direction = (part[:, None].expand(-1, rays.frames, -1, -1) for part in (origin, direction))
    if rays.key is not None:
        elements = hashing.scattered(0, 6 * rays.frames * origin.shape[2], origin.device)
        errors = hashing.normal(hashing.bits(rays.key[:, 0], elements)).double().reshape(*origin.shape[:3], 6)
        origin = origin + rays.origin_jitter * errors[..., :3]
        direction = _unit(direction + rays.direction_jitter * errors[..., 3:])
    if rays.frame_pos is not None and rays.frame_quat is not None:
        turn, position = _frames(rays, rays.frame_pos, rays.frame_quat)
        origin, direction = origin @ turn.mT + position[:, :, None], direction @ turn.mT
    origin, direction = origin.flatten(1, 2), direction.flatten(1, 2)
    cosine, near, far = (part.repeat(1, rays.frames) for part in (cosine, near, far))
    good = direction.isfinite().all(-1) & (origin.abs().sum(-1) <= layout.MAX_LENGTH)
    return origin.where(good[..., None], 0), direction.where(good[..., None], 0), cosine, near, far.where(good, -1)


def _points_in_frame(rays: Rays, frame: Tensor, distance: Tensor, cosine: Tensor, hit: Tensor) -> Tensor:
    origin, direction = rays.origins.double(), _unit(rays.directions.double())
    origin = origin.where(origin.abs().sum(-1, keepdim=True) <= layout.MAX_LENGTH, 0)
    direction = direction.where(direction.isfinite().all(-1, keepdim=True), 0)
    if rays.depth and rays.lens is not None:
        forward = direction[..., 0].where(direction[..., 0].abs() >= layout.TINY, layout.TINY)
        distance = (distance * cosine / forward).where(hit, distance)
    turn = rotation_of(frame[:, 0, :3], frame[:, 0, 3:])
    return (origin + distance[..., None] * direction) @ turn.mT + frame[..., :3]


def _near_for(geom: int, near: Tensor, passed: Tensor | None) -> Tensor:
    if passed is None:
        return near
    passed = passed.repeat(1, near.shape[1] // passed.shape[1])
    gap = (near * layout.PADDING).clamp(min=layout.HOP_GAP) * (passed == geom)
    return (near + gap).where(geom >= passed, near.nextafter(near + 1))


def _placed(record: Tensor, poses: Poses, envs: int) -> tuple[Tensor, Tensor]:
    reals = record.view(torch.float32).double()
    rotation = reals[layout.GEOM_ROTATION :][:9].reshape(3, 3)
    position = reals[layout.GEOM_POSITION :][:3]
    body = int(record[layout.GEOM_BODY])
    if record[layout.GEOM_FIXED]:
        return rotation.expand(envs, 3, 3), position.expand(envs, 3)
    if poses.pos is None or poses.quat is None or body >= poses.pos.shape[1]:
        return rotation.expand(envs, 3, 3) * torch.nan, position.expand(envs, 3)
    turn = rotation_of(poses.pos[:, body], poses.quat[:, body])
    return turn @ rotation, poses.pos[:, body] + turn @ position


def _face_ids(record: Tensor, stored: Tensor, point: Tensor) -> Tensor:
    cells = record[layout.GEOM_CELLS : layout.GEOM_END]
    if not cells.any():
        return stored
    half, centre = (record.view(torch.float32)[at : at + 2] for at in (layout.GEOM_HALF, layout.GEOM_CENTRE))
    across = ((point[:, :2] - centre) / half + 1) / 2 * cells
    cell = across.floor().clamp(min=0).minimum(cells - 1)
    x, y = (across - cell).unbind(1)
    return (2 * (cell[:, 1] * cells[0] + cell[:, 0]) + (y > x)).int().where(stored >= 0, -1)


def _crossings(
    geometry: Geometry, record: Tensor, origin: Tensor, direction: Tensor, slack: Tensor
) -> Iterator[tuple[shapes.Crossings, Tensor | None]]:
    kind = int(record[layout.GEOM_KIND])
    if kind != layout.SURFACE:
        half, centre = record.view(torch.float32)[layout.GEOM_HALF : layout.GEOM_KIND].double().view(2, 3)
        yield shapes.primitive(kind, origin - centre, direction, half, slack), None
        return
    corners, faces = contents.triangles(geometry.surfaces, int(record[layout.GEOM_ROOT]))
    batch = max(MAX_PAIRS // len(origin), 1)
    for some_corners, some_faces in zip(corners.split(batch), faces.split(batch), strict=True):
        yield shapes.triangles(origin, direction, some_corners), some_faces
