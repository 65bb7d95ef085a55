"""Rays as sensors hand them to the op."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchray import rotations
from torchray_kernels import layout


def measure(distance: Tensor, gain: Tensor | None, offset: Tensor | None) -> Tensor:
    value = distance if gain is None else distance * gain
    return value if offset is None else value + offset


class Frames(NamedTuple):
    pos: Tensor  # [envs, frames, 3]
    quat: Tensor  # [envs, frames, 4], of unit length


class Rays(NamedTuple):
    """In the order of the op's arguments. Axes of length 1 broadcast."""

    origins: Tensor  # [envs, rays, 3]
    directions: Tensor
    frame_pos: Tensor | None = None
    frame_quat: Tensor | None = None
    near: Tensor | None = None
    far: Tensor | None = None
    passed: Tensor | None = None
    heading: bool = False
    columns: int = 0
    gain: Tensor | None = None
    offset: Tensor | None = None
    fill: float | None = None

    def differentiable(self) -> tuple[Tensor | None, ...]:
        return self.origins, self.directions, self.frame_pos, self.frame_quat

    def measured(self, hits: dict[str, Tensor]) -> dict[str, Tensor]:
        """What the op makes of one frame's distances, for those that come from elsewhere."""
        if self.fill is None:
            return hits
        return hits | {
            "distance": torch.where(hits["hit"], measure(hits["distance"], self.gain, self.offset), self.fill)
        }

    def limits(self, min_distance: float, max_distance: float) -> tuple[Tensor, Tensor]:
        """Near and far, for a caster that cannot tell which geom a ray has passed and so steps clear of it."""
        near, far = (self.origins.new_full((1, 1), limit) for limit in (min_distance, max_distance))
        if self.near is not None:
            near = torch.maximum(near, self.near if self.passed is None else self.near + layout.HOP_GAP)
        return near, far if self.far is None else torch.minimum(far, self.far)

    def in_world(self) -> tuple[Tensor, Tensor]:
        """Origins and directions [envs, frames * rays, 3]."""
        origins, directions = torch.broadcast_tensors(self.origins, self.directions)
        if self.frame_pos is None or self.frame_quat is None:
            return origins, directions
        quat = rotations.normalise(self.frame_quat)
        quat = (rotations.heading(quat) if self.heading else quat)[:, :, None]
        origins = self.frame_pos[:, :, None] + rotations.rotate(quat, origins[:, None])
        return origins.flatten(1, 2), rotations.rotate(quat, directions[:, None]).flatten(1, 2)
