"""Pose sync from simulators whose state is in host memory."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn import Module

from torchray.backends.base import Backend
from torchray.checks import Array
from torchray.errors import TorchrayError
from torchray.scene import Scene

POSE = 7


class HostBackend(Backend):
    """A subclass writes the poses of the moving bodies into an array, which is uploaded once a step.

    It follows the sizes of `scene`'s variable geoms too, if it overrides `read_sizes`.
    """

    def __init__(self, scene: Scene, *, num_envs: int, device: torch.device | str = "cpu") -> None:
        super().__init__(scene, num_envs=num_envs, device=device)
        self.upload = Upload(scene, self.num_envs, self.device)

    @abstractmethod
    def read_poses(self, bodies: Array, out: Array) -> None:
        """Fill `out` [envs, len(bodies), 7] with these bodies' current positions and wxyz quaternions."""

    def read_sizes(self, geoms: Array, out: Array) -> None:
        """Fill `out` [envs, len(geoms), 3] with these geoms' sizes, in MuJoCo's terms."""
        raise NotImplementedError

    def poses(self, *modules: Module) -> TensorDict:
        returned: list[object] = [self.read_poses(self.upload.bodies, self.upload.begin())]
        variables = self.scene.variables
        if variables is not None and variables.geoms and type(self).read_sizes is not HostBackend.read_sizes:
            sizes = np.zeros((self.num_envs, len(variables.geoms), 3), np.float32)
            returned.append(self.read_sizes(np.array(variables.geoms), sizes))  # type: ignore[func-returns-value]
            variables.follow(variables.geoms, {"size": torch.from_numpy(sizes)})
        if any(value is not None for value in returned):
            raise TorchrayError("read_poses and read_sizes must fill `out` in place, and return nothing")
        pos, quat = self.upload.finish().split([3, 4], -1)
        return self._state(pos, quat, *modules)


class Upload:
    """The buffers for the moving `bodies`. `rest` [envs, all bodies, 7] has the poses of the static ones."""

    def __init__(self, scene: Scene, envs: int, device: torch.device) -> None:
        described = scene.description
        self.bodies = np.flatnonzero(~described.body_static)
        with torch.inference_mode(False):
            self._rows = torch.from_numpy(self.bodies).to(device)
            rest = torch.from_numpy(np.c_[described.body_pos, described.body_quat])
            self.rest = rest.to(device, torch.float32).repeat(envs, 1, 1)
        self._allocate()

    def _allocate(self) -> None:
        shape, pinned = (len(self.rest), len(self.bodies), POSE), self.rest.is_cuda
        with torch.inference_mode(False):
            self._staged = torch.zeros(shape, device="cpu", pin_memory=pinned)
            self._landed = self._staged.to(self.rest.device)
        self._sent = torch.cuda.Event() if pinned else None

    def begin(self) -> Array:
        """The array to fill, once the last upload has left it."""
        if self._sent is not None:
            self._sent.synchronize()
        return self._staged.numpy()

    def finish(self) -> Tensor:
        """A new tensor of all bodies' poses, on the device."""
        if self._sent is not None:
            self._landed.copy_(self._staged, non_blocking=True)
            self._sent.record(torch.cuda.current_stream(self._landed.device))
        return self.rest.index_copy(1, self._rows, self._landed)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("bodies", "_rows", "rest")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._allocate()
