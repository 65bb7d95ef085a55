"""What every backend is."""

from abc import ABC, abstractmethod

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn import Module

from torchray import checks
from torchray.contract import Capabilities
from torchray.scene.scene import Scene, require_scene
from torchray.world.support import capabilities


class Backend(ABC):
    """A simulator's geometry as `scene`, and its state as poses. Build sensors on that scene or on selections of it."""

    def __init__(self, scene: Scene, *, num_envs: int, device: torch.device | str) -> None:
        self.scene, self.num_envs = require_scene(scene), checks.whole("num_envs", num_envs, least=1)
        self.device = checks.device(device)

    @property
    def capabilities(self) -> Capabilities:
        return capabilities(self.scene, device=self.device)

    @abstractmethod
    def poses(self, *modules: Module) -> TensorDict:
        """A new state with "body_pos" and "body_quat" as they are now. It is the caller's: no later call changes it.

        Given the modules that will read it, a backend may leave out the bodies that they do not use.
        """

    def _state(self, pos: Tensor, quat: Tensor, *modules: Module) -> TensorDict:
        return TensorDict({"body_pos": pos, "body_quat": quat}, batch_size=[self.num_envs])
