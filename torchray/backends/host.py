"""Pose sync from simulators whose state is in host memory."""

from abc import abstractmethod
from weakref import WeakKeyDictionary

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn import Module

from torchray.backends.base import Backend
from torchray.checks import Array
from torchray.errors import TorchrayError
from torchray.scene import Scene
from torchray.world.world import World, leave_out

POSE = 7


class HostBackend(Backend):
    """A subclass writes poses into an array, which is uploaded once a step.

    It follows the sizes of `scene`'s variable geoms too, if it overrides `read_sizes`.
    """

    def __init__(self, scene: Scene, *, num_envs: int, device: torch.device | str = "cpu") -> None:
        super().__init__(scene, num_envs=num_envs, device=device)
        follows = scene.variables is not None and type(self).read_sizes is not HostBackend.read_sizes
        self._variables = scene.variables if follows else None
        self._sized = np.array(self._variables.geoms if self._variables else (), int)
        self._moving = frozenset(np.flatnonzero(~scene.description.body_static).tolist())
        self._bodies_of: WeakKeyDictionary[Module, frozenset[int]] = WeakKeyDictionary()
        self._uploads: dict[frozenset[int], _Upload] = {}

    @abstractmethod
    def read_poses(self, bodies: Array, out: Array) -> None:
        """Fill `out` [envs, len(bodies), 7] with these bodies' current positions and wxyz quaternions."""

    def read_sizes(self, geoms: Array, out: Array) -> None:
        """Fill `out` [envs, len(geoms), 3] with these geoms' sizes, in MuJoCo's terms."""
        raise NotImplementedError

    def upload(self, *modules: Module) -> "_Upload":
        """The buffers for the bodies that these modules read."""
        bodies = frozenset[int]().union(*map(self._bodies_read, modules)) if modules else self._moving
        if bodies not in self._uploads:
            self._uploads[bodies] = _Upload(self, sorted(bodies), len(self._sized))
        return self._uploads[bodies]

    def poses(self, *modules: Module) -> TensorDict:
        upload = self.upload(*modules)
        poses, sizes = upload.begin()
        returned: list[object] = [self.read_poses(upload.bodies, poses)]
        if self._variables is not None:
            returned.append(self.read_sizes(self._sized, sizes))  # type: ignore[func-returns-value]
        if any(value is not None for value in returned):
            raise TorchrayError("read_poses and read_sizes must fill `out` in place, and return nothing")
        uploaded, uploaded_sizes = upload.finish()
        if self._variables is not None:
            self._variables.follow(self._variables.geoms, {"size": uploaded_sizes})
        pos, quat = uploaded.split([3, 4], -1)
        leave_out(pos, upload.left_out)
        return self._state(pos, quat)

    def _bodies_read(self, module: Module) -> frozenset[int]:
        if not isinstance(module, Module):
            raise TorchrayError(f"poses takes the modules that will read them; got {type(module).__name__}")
        if module not in self._bodies_of:
            readers = [part for part in module.modules() if isinstance(part, World)]
            if not readers:
                raise TorchrayError(f"{type(module).__name__} holds no sensor; call poses() to get every body")
            self._bodies_of[module] = self._moving & {body for part in readers for body in part.bodies_read}
        return self._bodies_of[module]


class _Upload:
    """The buffers for one set of bodies. Moving bodies outside it read NaN, and static ones their fixed pose."""

    def __init__(self, backend: Backend, bodies: list[int], geoms: int) -> None:
        scene, envs, device = backend.scene.description, backend.num_envs, backend.device
        self.bodies = np.array(bodies, int)
        self.left_out = frozenset(np.flatnonzero(~scene.body_static).tolist()).difference(bodies)
        self._shapes = (envs, len(bodies), POSE), (envs, geoms, 3)
        self._lengths = [int(np.prod(shape)) for shape in self._shapes]
        rest = np.where(scene.body_static[:, None], np.c_[scene.body_pos, scene.body_quat], np.nan)
        with torch.inference_mode(False):
            self._staged = torch.zeros(sum(self._lengths), device="cpu", pin_memory=device.type == "cuda")
            self._landed = self._staged.to(device)
            self._rows = torch.from_numpy(self.bodies).to(device)
            self._rest = torch.from_numpy(rest).to(device, torch.float32).repeat(envs, 1, 1)
            self._arrays = tuple(part.numpy() for part in self._parts(self._staged))
            self._landed_poses, self._landed_sizes = self._parts(self._landed)
        self._sent = torch.cuda.Event() if device.type == "cuda" else None

    def _parts(self, buffer: Tensor) -> list[Tensor]:
        return [part.view(shape) for part, shape in zip(buffer.split(self._lengths), self._shapes, strict=True)]

    def begin(self) -> tuple[Array, ...]:
        """Arrays for poses and sizes, once the last upload has left them."""
        if self._sent is not None:
            self._sent.synchronize()
        return self._arrays

    def finish(self) -> tuple[Tensor, Tensor]:
        """A new tensor of all bodies' poses, and the sizes, on the device."""
        if self._sent is not None:
            self._landed.copy_(self._staged, non_blocking=True)
            self._sent.record(torch.cuda.current_stream(self._landed.device))
        return self._rest.index_copy(1, self._rows, self._landed_poses), self._landed_sizes
