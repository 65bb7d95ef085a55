"""What every backend is."""

import copy
from abc import ABC, abstractmethod
from typing import Any, Self

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn import Module

from torchray import checks
from torchray.contract import Capabilities
from torchray.errors import TorchrayError
from torchray.scene.scene import Scene, require_scene
from torchray.world import joining
from torchray.world.support import capabilities
from torchray.world.world import World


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

        Those of `modules` that were built on a copy of `scene` see the simulator's world from now on.
        """

    def _state(self, pos: Tensor, quat: Tensor, *modules: Module) -> TensorDict:
        entries, variables = {"body_pos": pos, "body_quat": quat}, self.scene.variables
        for module in modules:
            if not isinstance(module, Module):
                raise TorchrayError(f"poses takes the modules that will read them; got {type(module).__name__}")
            for world in [part for part in module.modules() if isinstance(part, World)]:
                world.meet(variables)
        if variables is not None and joining.varies(variables):
            entries[joining.key_of(variables)] = pos.new_empty(self.num_envs, 0)
            variables.check_placed()
        elif variables is not None:
            joining.mark(pos, variables)
        return TensorDict(entries, batch_size=[self.num_envs])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy follows another simulator, so it has variables of its own."""
        twin = memo[id(self)] = object.__new__(type(self))
        if self.scene.variables is not None:
            joining.fork(self.scene.variables, memo)
        with torch.inference_mode(False):
            state: Any = copy.deepcopy(self.__getstate__(), memo)
        getattr(twin, "__setstate__", vars(twin).update)(state)
        return twin
