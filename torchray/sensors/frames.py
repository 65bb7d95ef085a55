"""What a backend has found to differ between environments in the frames that sensors use."""

import torch
from torch import Tensor

from torchray.world.world import World


def is_followed(world: World, kind: str) -> bool:
    return world.variables is not None and kind in world.variables.frames


def followed(world: World, kind: str, index: int, described: Tensor) -> Tensor:
    """[envs or 1, numbers] for one "body", "site", "camera", "lens" or "origin", by its place among the scene's."""
    if not is_followed(world, kind):
        return described
    table, slot = world.variables.frames[kind], world.variables.frames[f"{kind} slots"][index : index + 1]
    own = table.index_select(1, slot.clamp(min=0))[:, 0]
    return torch.where(slot.to(described.device) >= 0, own.to(described.device), described)
