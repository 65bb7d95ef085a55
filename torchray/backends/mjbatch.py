"""mjbatch: many MuJoCo worlds on a thread pool."""

from typing import Any

import torch

from torchray.backends.host import HostBackend
from torchray.backends.parts import varied
from torchray.checks import Array
from torchray.errors import TorchrayError
from torchray.extras import optional
from torchray.scene import Scene
from torchray.scene.selection import Names


class MjbatchBackend(HostBackend):
    """The sizes of `variable_geoms` follow `batch.expand("geom_size")`.

    `kinematics=False` saves a `batch.forward()` a step, if the batch's poses are current without it.
    """

    def __init__(
        self, *, batch: Any, variable_geoms: Names = (), kinematics: bool = True, device: torch.device | str = "cpu"
    ) -> None:
        if not isinstance(batch, optional("mjbatch").Batch):
            raise TorchrayError(f"batch must be an mjbatch.Batch; got {type(batch).__name__}")
        scene = varied(Scene.from_mujoco(batch.model), batch.num_sims, variable_geoms)
        super().__init__(scene, num_envs=batch.num_sims, device=device)
        self._batch, self._kinematics = batch, bool(kinematics)
        self._pos, self._quat = batch.bind("xpos"), batch.bind("xquat")
        self._size = batch.expand("geom_size") if len(self._sized) else None
        # A view that was bound just now is empty until the next call.
        batch.forward()

    def read_poses(self, bodies: Array, out: Array) -> None:
        if self._kinematics:
            self._batch.forward()
        out[..., :3], out[..., 3:] = self._pos[:, bodies], self._quat[:, bodies]

    def read_sizes(self, geoms: Array, out: Array) -> None:
        if self._size is not None:
            out[:] = self._size[:, geoms]
