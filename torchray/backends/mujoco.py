"""Plain MuJoCo: one `MjData` per environment."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchray.backends.host import HostBackend
from torchray.backends.mujoco_world.follower import Follower
from torchray.checks import Array
from torchray.errors import TorchrayError, UnsupportedError
from torchray.extras import optional
from torchray.scene.selection import Names


class MujocoBackend(HostBackend):
    """`data` is an `MjData` or a list of them. Each environment follows its own model.

    `variable_geoms` vary from the start, so that `set_geom` takes them.
    """

    def __init__(
        self, *, data: Any | Sequence[Any], variable_geoms: Names = (), device: torch.device | str = "cpu"
    ) -> None:
        mujoco = optional("mujoco")
        from torchray.backends.mujoco_world.models import Models

        self._given = data if isinstance(data, Sequence) else [data]
        self._datas = list(self._given)
        if not self._datas or not all(isinstance(each, mujoco.MjData) for each in self._datas):
            raise TorchrayError(f"data must be an MjData or a list of them; got {data!r:.200}")
        self._models = Models(self._datas)
        self._kinematics()
        self._models.refresh()
        self._follower = Follower(self._models.baseline, self._models.read, len(self._datas), variable_geoms)
        super().__init__(self._follower.scene, num_envs=len(self._datas), device=device)
        self._follower.write(self._models.read, self.upload.rest)
        self._pending: set[str] = set()

    def _kinematics(self) -> Array:
        """mj_step leaves the poses of the step before. Returns [envs, xpos and then xquat]."""
        mujoco = optional("mujoco")
        # An environment that was given another MjData would go on showing its old one.
        if len(self._given) != len(self._datas) or any(map(operator.is_not, self._given, self._datas)):
            raise UnsupportedError(
                "the list of MjData has changed since the backend was created; "
                "create it again, or edit each model in place"
            )
        steps = [mujoco.mj_kinematics, *[mujoco.mj_comPos, mujoco.mj_flex] * (self._datas[0].model.nflex > 0)]
        poses = bytearray()
        for data in self._datas:
            for step in steps:
                step(data.model, data)
            # At once, while they are in the cache.
            poses += data.xpos.tobytes() + data.xquat.tobytes()
        return np.frombuffer(poses, self._datas[0].xpos.dtype).reshape(len(self._datas), -1)

    def read_poses(self, bodies: Array, out: Array) -> None:
        pos, quat = np.hsplit(self._kinematics(), [3 * len(self.scene.body_names)])
        out[..., :3] = pos.reshape(len(out), -1, 3)[:, bodies]
        out[..., 3:] = quat.reshape(len(out), -1, 4)[:, bodies]
        self._follow()

    def _follow(self) -> None:
        follower, models = self._follower, self._models
        # Kept until they are written, so that a call that raises loses none.
        self._pending |= models.refresh()
        if self._pending:
            follower.look(models.read, self._pending)
            follower.write(models.read, self.upload.rest)
            for edit in models.heights:
                follower.write_heights(*edit)
            self._pending, models.heights = set(), []
        follower.check()
        if follower.variables.deformed:
            follower.write_flexes(torch.from_numpy(np.array([data.flexvert_xpos for data in self._datas])))
