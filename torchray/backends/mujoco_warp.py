"""MuJoCo Warp, whose poses stay on its device."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn import Module

from torchray.backends.base import Backend
from torchray.backends.parts import varied
from torchray.errors import TorchrayError, UnsupportedError
from torchray.extras import optional
from torchray.scene import Scene
from torchray.scene.selection import Names

# The model's array for each value of a variable geom.
_FIELDS = {"size": "geom_size", "pos": "geom_pos", "quat": "geom_quat", "mesh": "geom_dataid"}


class WarpSimulation(Backend):
    """What pose sync and native casting share."""

    def __init__(self, *, mj_model: Any, model: Any, data: Any, kinematics: bool = True) -> None:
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
        self._pos, self._quat = self._view(data.xpos), self._view(data.xquat)
        super().__init__(self._describe(), num_envs=data.nworld, device=self._pos.device)

    @abstractmethod
    def _describe(self) -> Scene: ...

    def _view(self, array: Any) -> Tensor:
        with torch.inference_mode(False):
            view: Tensor = self.wp.to_torch(array, requires_grad=False)
        return view

    @contextmanager
    def in_order(self) -> Iterator[None]:
        """Warp's launches in here go on torch's stream, after those that Warp has queued on its own."""
        stream = self.wp.stream_from_torch(self._pos.device) if self._pos.is_cuda else None
        with self.wp.ScopedDevice(self.data.xpos.device), self.wp.ScopedStream(stream, sync_exit=True):
            yield

    def poses(self, *modules: Module) -> TensorDict:
        with self.in_order():
            if self._kinematics:
                self.mjw.kinematics(self.model, self.data)
            # In here, so that Warp's next step waits for the copy.
            pos, quat = torch.cat([self._pos, self._quat], -1).split([3, 4], -1)
        return self._state(pos, quat)


class MujocoWarpBackend(WarpSimulation):
    """`mj_model` is the `MjModel` that `model` and `data` were made from.

    `variable_geoms` follow the model's sizes, local poses and meshes, world by world. By default they are all geoms
    if any of those arrays has a row per world. `kinematics=False` is for callers who know the poses to be current.
    """

    def __init__(
        self, *, mj_model: Any, model: Any, data: Any, variable_geoms: Names | None = None, kinematics: bool = True
    ) -> None:
        self._declared = variable_geoms
        super().__init__(mj_model=mj_model, model=model, data=data, kinematics=kinematics)
        variables = self.scene.variables
        followed = () if variables is None else variables.geoms
        self._check_shared(list(followed))
        with torch.inference_mode(False):
            self._followed = torch.tensor(followed, dtype=torch.int64, device=self.device)

    def _per_world(self) -> list[str]:
        return [field for field in _FIELDS.values() if getattr(self.model, field).shape[0] > 1]

    def _describe(self) -> Scene:
        everything = range(self.mj_model.ngeom) if self._per_world() else ()
        geoms = everything if self._declared is None else self._declared
        return varied(Scene.from_mujoco(self.mj_model), self.data.nworld, geoms)

    def _check_shared(self, followed: list[int]) -> None:
        """All that is not followed must be as in `mj_model`."""
        scene = self.scene.description
        checked = [(field, followed) for field in _FIELDS.values()]
        checked += [(field, np.flatnonzero(~scene.body_static).tolist()) for field in ("body_pos", "body_quat")]
        for field, free in checked:
            actual = self._view(getattr(self.model, field))
            differs = ~torch.isclose(actual, actual.new_tensor(getattr(self.mj_model, field)), atol=1e-6)
            differs = differs.any(0).reshape(actual.shape[1], -1).any(1) if actual.numel() else differs.flatten()
            differs[free] = False
            for index in differs.nonzero()[:1, 0].tolist():
                if field.startswith("body"):
                    raise UnsupportedError(
                        f"the static body {scene.body_names[index] or index!r} has another {field} in model than in "
                        "mj_model; make it a mocap body to place it per world"
                    )
                raise UnsupportedError(
                    f"geom {scene.label(index)} has another {field} in model than in mj_model; "
                    "name it in variable_geoms"
                )

    def poses(self, *modules: Module) -> TensorDict:
        state, variables = super().poses(), self.scene.variables
        if variables is not None:
            # Frameworks reallocate these arrays to give them a row per world.
            arrays = {name: self._view(getattr(self.model, field)) for name, field in _FIELDS.items()}
            rows = {name: array.index_select(1, self._followed) for name, array in arrays.items()}
            variables.follow({name: _by_world(values, self.num_envs) for name, values in rows.items()})
        elif self._declared is None and self._per_world():
            raise UnsupportedError(
                f"model.{self._per_world()[0]} has been given a row per world; "
                "create the backend after that, or name the geoms that vary in variable_geoms"
            )
        return state


def _by_world(values: Tensor, worlds: int) -> Tensor:
    """MuJoCo Warp cycles through an array that has fewer rows than there are worlds."""
    return values if len(values) in (1, worlds) else values[torch.arange(worlds, device=values.device) % len(values)]
