"""Plain MuJoCo: one `MjData` per environment."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchray.backends.host import HostBackend
from torchray.backends.parts import varied
from torchray.checks import Array
from torchray.errors import TorchrayError
from torchray.extras import optional
from torchray.scene import Scene
from torchray.scene.selection import Names

# What must agree between the environments' models, unless it is the size of a variable geom.
_GEOMETRY = ("geom_type", "geom_bodyid", "geom_pos", "geom_quat", "geom_size", "mesh_vert", "hfield_data")


class MujocoBackend(HostBackend):
    """`data` is an `MjData` or a list of them. The sizes of `variable_geoms` follow each one's own model."""

    def __init__(
        self, *, data: Any | Sequence[Any], variable_geoms: Names = (), device: torch.device | str = "cpu"
    ) -> None:
        mujoco = optional("mujoco")
        self._datas = list(data) if isinstance(data, Sequence) else [data]
        if not self._datas or not all(isinstance(each, mujoco.MjData) for each in self._datas):
            raise TorchrayError(f"data must be an MjData or a list of them; got {data!r:.200}")
        self._models, self._kinematics = [each.model for each in self._datas], mujoco.mj_kinematics
        scene = varied(Scene.from_mujoco(self._models[0]), len(self._datas), variable_geoms)
        super().__init__(scene, num_envs=len(self._datas), device=device)
        self._views = [[getattr(each, name) for each in self._datas] for name in ("xpos", "xquat")]
        for env, model in enumerate(self._models):
            if model is not self._models[0]:
                self._check_alike(env, model)

    def _check_alike(self, env: int, model: Any) -> None:
        for field in _GEOMETRY:
            first, other = getattr(self._models[0], field), getattr(model, field)
            if field == "geom_size" and first.shape == other.shape:
                first, other = np.delete(first, self._sized, 0), np.delete(other, self._sized, 0)
            if not np.array_equal(first, other):
                raise TorchrayError(
                    f"the models of environments 0 and {env} differ in {field}; "
                    "only the sizes of the geoms named in variable_geoms may differ"
                )

    def read_poses(self, bodies: Array, out: Array) -> None:
        for model, data in zip(self._models, self._datas, strict=True):
            # mj_step leaves the poses of the step before.
            self._kinematics(model, data)
        out[..., :3], out[..., 3:] = (np.array(views)[:, bodies] for views in self._views)

    def read_sizes(self, geoms: Array, out: Array) -> None:
        out[:] = [model.geom_size[geoms] for model in self._models]
