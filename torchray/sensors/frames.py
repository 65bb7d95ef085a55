"""What a backend has found to differ between environments in the frames that sensors use."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchray.module import DeviceModule
from torchray.sensors.lens import Pinhole
from torchray.sensors.mount import Frame
from torchray.world.world import World


def is_followed(world: World, frames: Sequence[Frame]) -> bool:
    """Whether the simulator has changed any frame of these kinds."""
    return world.variables is not None and any(kind in world.variables.frames for kind, _ in frames)


def followed(world: World, frames: Sequence[Frame], described: Tensor) -> Tensor:
    """[envs or 1, frames, numbers]: `described` itself, unless they are followed."""
    if not is_followed(world, frames):
        return described
    parts = [_now(world, *frame, part) for frame, part in zip(frames, described.unbind(1), strict=True)]
    return torch.stack(torch.broadcast_tensors(*parts), 1)


def _now(world: World, kind: str, index: int, described: Tensor) -> Tensor:
    if kind not in world.variables.frames:
        return described
    table, slot = world.variables.frames[kind], world.variables.frames[f"{kind} slots"][index : index + 1]
    own = table.index_select(1, slot.clamp(min=0))[:, 0]
    return torch.where(slot.to(described.device) >= 0, own.to(described.device), described)


class FollowedLens(DeviceModule):
    """The intrinsics of an MJCF camera, which its simulator may change."""

    def __init__(self, world: World, lens: Pinhole) -> None:
        super().__init__()
        self.frame = "lens", list(world.scene.description.cameras).index(str(lens.camera))
        world.frames_read |= {self.frame}
        self.unchanged, self.focal = self.constant([[[1, 1, 0, 0]]]), self.constant([lens.fx, lens.fy])

    def forward(self, world: World, pixels: Tensor, envs: int) -> Tensor:
        """The points of the described lens that `pixels` now look through."""
        zoom, shift = followed(world, [self.frame], self.unchanged)[:envs].chunk(2, -1)
        return (pixels + shift * self.focal) / zoom
