"""Gradients of distance and point.

The kernels' results are constants. The hit is solved again in torch, against the surface's tangent plane
carried by its body, which has the same first derivatives. Unlike a registered backward, that also works in
forward mode and under `torch.func`.
"""

import torch
from torch import Tensor

from torchray import rotations
from torchray_kernels.query import Poses

NEEDS = ("distance", "hit", "normal", "body_id")
# Nearer to tangent than this, a ray has no gradient.
MIN_COSINE = 1e-6


def attach(
    hits: dict[str, Tensor], origins: Tensor, directions: Tensor, poses: Poses, body_moves: Tensor
) -> dict[str, Tensor]:
    """The same values, with gradients."""
    distance, normal = hits["distance"], hits["normal"]
    # Bad rays are replaced before any arithmetic, or their NaNs would reach the gradients of shared inputs.
    size = directions.detach().abs().amax(-1, keepdim=True)
    good = (size > 0) & size.isfinite() & origins.isfinite().all(-1, keepdim=True)
    origins, directions = torch.where(good, origins, 0), torch.where(good, directions, 1) / torch.where(good, size, 1)
    directions = directions / directions.square().sum(-1, keepdim=True).sqrt()
    # Everything is relative to where the ray started, which keeps float32 exact far from the world's origin.
    moved = origins - origins.detach()
    point = distance[..., None] * directions.detach()
    if poses.pos is not None and poses.quat is not None:
        body = hits["body_id"].clamp(min=0).long()
        follows = (hits["hit"] & body_moves[body])[..., None]
        pos, quat = (part.gather(1, body[..., None].expand(-1, -1, part.shape[-1])) for part in (poses.pos, poses.quat))
        pos, quat = torch.where(follows, pos, 0), rotations.normalise(torch.where(follows, quat, 1))
        turn = rotations.multiply(quat, rotations.conjugate(quat.detach()))
        arm = point + (origins.detach() - pos.detach())
        point, normal = (
            point + (pos - pos.detach()) + (rotations.rotate(turn, arm) - arm),
            rotations.rotate(turn, normal),
        )
    cosine = (normal * directions).sum(-1)
    solid = cosine.abs() > MIN_COSINE
    solved = torch.where(solid, (normal * (point - moved)).sum(-1) / torch.where(solid, cosine, 1), 0)
    results = {**hits, "distance": distance + (solved - solved.detach())}
    if "point" in hits:
        travel = moved + results["distance"][..., None] * directions
        results["point"] = hits["point"] + (travel - travel.detach())
    return results
