"""mjbatch: many MuJoCo worlds on a thread pool."""

from typing import Any, NoReturn

import numpy as np
import torch

from torchray.backends.host import HostBackend
from torchray.backends.mujoco_world.baseline import IN_WORLD, Baseline
from torchray.backends.mujoco_world.follower import Follower
from torchray.checks import Array
from torchray.errors import TorchrayError, UnsupportedError
from torchray.extras import optional
from torchray.scene import Scene
from torchray.scene.selection import Names


class MjbatchBackend(HostBackend):
    """Follows the batch's expanded fields. `variable_geoms` vary from the start, so that `set_geom` takes them.

    `kinematics=False` saves a `batch.forward()` a step, if the batch's poses are current without it.
    """

    def __init__(
        self, *, batch: Any, variable_geoms: Names = (), kinematics: bool = True, device: torch.device | str = "cpu"
    ) -> None:
        if not isinstance(batch, optional("mjbatch").Batch):
            raise TorchrayError(f"batch must be an mjbatch.Batch; got {type(batch).__name__}")
        first = Scene.from_mujoco(batch.model)
        baseline = Baseline(batch.model, "mjbatch", first.description, first.selection)
        self._batch, self._kinematics = batch, bool(kinematics)
        self._pos, self._quat = batch.bind("xpos"), batch.bind("xquat")
        self._vertices = batch.bind("flexvert_xpos") if batch.model.nflex else None
        # mjbatch does not tell which fields are expanded, so all that matter are.
        with torch.inference_mode(False):
            self._arrays = {
                name: torch.from_numpy(_per_sim(batch, name)).view(batch.num_sims, *values.shape)
                for name, values in baseline.values.items()
            }
        # A view that was bound just now is empty until the next call.
        batch.forward()
        self._follower = Follower(baseline, self._arrays.__getitem__, batch.num_sims, variable_geoms)
        super().__init__(self._follower.scene, num_envs=batch.num_sims, device=device)
        self._follower.write(self._arrays.__getitem__, self.upload.rest)

    def __getstate__(self) -> NoReturn:
        raise UnsupportedError("an mjbatch.Batch cannot be copied or pickled, so neither can its backend")

    def read_poses(self, bodies: Array, out: Array) -> None:
        if self._kinematics:
            self._batch.forward()
        follower, read = self._follower, self._arrays.__getitem__
        follower.look(read, follower.baseline.ids)
        follower.check()
        follower.write(read, self.upload.rest)
        if self._vertices is not None:
            follower.write_flexes(torch.from_numpy(self._vertices))
        out[..., :3], out[..., 3:] = self._pos[:, bodies], self._quat[:, bodies]


def _per_sim(batch: Any, name: str) -> Any:
    if name in IN_WORLD:
        return batch.bind(IN_WORLD[name])
    try:
        return batch.expand(name)
    except ValueError:
        # It has been expanded in single precision.
        return batch.expand(name, np.float32)
