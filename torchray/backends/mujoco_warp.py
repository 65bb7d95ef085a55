"""MuJoCo Warp, whose poses stay on its device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

import torch
from tensordict import TensorDict
from torch.nn import Module

from torchray.backends.base import Backend
from torchray.backends.mujoco_world.baseline import Baseline
from torchray.backends.mujoco_world.warp_arrays import WarpWatcher
from torchray.errors import TorchrayError, UnsupportedError
from torchray.extras import optional
from torchray.scene import Scene
from torchray.scene.description import Description
from torchray.scene.selection import Names


class MujocoWarpBackend(Backend):
    """`mj_model` is the `MjModel` that `model` and `data` were made from. Each world follows its rows of those two.

    `variable_geoms` vary from the start. `kinematics=False` is for callers who know the poses to be current.
    """

    NAME = "mujoco_warp"

    def __init__(
        self, *, mj_model: Any, model: Any, data: Any, variable_geoms: Names | None = None, kinematics: bool = True
    ) -> None:
        self.mjw, self.wp = optional("mujoco_warp"), optional("warp")
        kinds = {"mj_model": optional("mujoco").MjModel, "model": self.mjw.Model, "data": self.mjw.Data}
        for (name, kind), given in zip(kinds.items(), (mj_model, model, data), strict=True):
            if not isinstance(given, kind):
                raise TorchrayError(
                    f"{name} must be a {kind.__module__.partition('.')[0]}.{kind.__name__}; got {type(given).__name__}"
                )
        if (mj_model.nbody, mj_model.ngeom) != (data.xpos.shape[1], model.ngeom):
            raise TorchrayError("mj_model has other bodies or geoms than model and data; give the one they came from")
        self.mj_model, self.model, self.data, self._kinematics = mj_model, model, data, bool(kinematics)
        self.device, first = torch.device(self.wp.device_to_torch(data.xpos.device)), Scene.from_mujoco(mj_model)
        baseline = Baseline(mj_model, self.NAME, self._describe(first.description), first.selection)
        with self.in_order():
            self._place()
            self.watcher = WarpWatcher(
                baseline, mj_model, model, data, () if variable_geoms is None else variable_geoms
            )
        super().__init__(self.watcher.follower.scene, num_envs=data.nworld, device=self.device)

    def _describe(self, description: Description) -> Description:
        return description

    @contextmanager
    def in_order(self) -> Iterator[None]:
        """Warp's launches in here go on torch's stream, after those that Warp has queued on its own."""
        device, stream = self.data.xpos.device, None
        if device.is_cuda:
            if torch.cuda.is_current_stream_capturing():
                raise UnsupportedError(
                    f"the backend {self.NAME!r} cannot run inside a CUDA graph's capture; call poses() before it, and "
                    "capture sensors on the backend 'mujoco_warp'"
                )
            current = torch.cuda.current_stream(self.device)
            stream = None if current.cuda_stream == self.wp.get_stream(device).cuda_stream else _in_warp(current)
        with self.wp.ScopedDevice(device), self.wp.ScopedStream(stream, sync_exit=True):
            yield

    def _place(self) -> None:
        if self._kinematics:
            self.mjw.kinematics(self.model, self.data)
            if self.mj_model.nflex:
                self.mjw.flex(self.model, self.data)

    def poses(self, *modules: Module) -> TensorDict:
        # All in here, so that Warp's next step waits for the reads.
        with self.in_order():
            self._place()
            self.watcher.update()
            pos, quat = torch.cat([self.watcher.view("xpos"), self.watcher.view("xquat")], -1).split([3, 4], -1)
        return self._state(pos, quat, *modules)

    def __getstate__(self) -> NoReturn:
        raise UnsupportedError("MuJoCo Warp's arrays cannot be copied or pickled, so neither can its backend")


@cache
def _in_warp(stream: torch.cuda.Stream) -> Any:
    """Kept for good: when one is freed, Warp unregisters the stream for all who share it."""
    return optional("warp").stream_from_torch(stream)
