"""The model that a scene was made from, and how a simulator's arrays are compared with it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchray.backends.mujoco_world.fields import ASSETS, FIELDS, FOLLOWED, REFUSED, verdict
from torchray.checks import Array
from torchray.extras import optional
from torchray.scene.description import KINDS, SIZES, Description

# A field's array now, [worlds or fewer, rows, numbers]. For body_pos and body_quat, the poses in the world.
Read = Callable[[str], Tensor]
IN_WORLD = {"body_pos": "xpos", "body_quat": "xquat"}
NO_GEOM = 1001  # mjGEOM_NONE
# MuJoCo Warp works out poses in float32.
TOLERANCES = {"rtol": 2e-7, "atol": 1e-6}


class Baseline:
    """For each field that is watched: the `ids` of the rows that matter, and all its rows' `values` in the model."""

    def __init__(self, model: Any, backend: str, description: Description, visible: Array) -> None:
        mujoco = optional("mujoco")
        data = mujoco.MjData(model)
        mujoco.mj_kinematics(model, data)
        self.backend, self.description, self.visible = backend, description, visible
        self.places_once = verdict("geom_xpos", backend) == FOLLOWED
        self.kinds = np.array(description.kind[: model.ngeom], str)
        self.static = description.body_static[model.geom_bodyid]
        self.values: dict[str, Array] = {}
        self.ids: dict[str, Array] = {}
        cameras = [model.camera(name).id for name in description.cameras]
        named = {"site": [model.site(name).id for name in description.sites], "camera": cameras, "lens": cameras}
        for name, field in FIELDS.items():
            values: Any = getattr(data, IN_WORLD.get(name, name), getattr(model, name, None))
            if name in ASSETS:
                values = np.zeros(len(description.meshes if field.owner == "mesh" else description.fields))
            if not field.owner or verdict(name, backend) not in (FOLLOWED, REFUSED) or not np.size(values):
                continue
            # MuJoCo 4 has both, and its MuJoCo Warp the quaternion alone.
            if values is not None and not (name == "geom_xmat" and hasattr(data, "geom_xquat")):
                self.values[name] = values.reshape(len(values), -1).astype(np.float32)
                ids = np.array(named[field.owner], int) if field.owner in named else self._rows(name)
                if len(ids):
                    self.ids[name] = ids

    def _rows(self, name: str) -> Array:
        if name == "geom_size":
            return np.flatnonzero(np.isin(self.kinds, list(SIZES)))
        if name == "geom_dataid":
            return np.flatnonzero(np.isin(self.kinds, ["mesh", "hfield"]))
        if name in ("geom_pos", "geom_quat"):
            return np.flatnonzero(np.isin(self.kinds, KINDS) & ~(self.static & self.places_once))
        if name.startswith("geom_x"):
            return np.flatnonzero(self.static)
        if name in IN_WORLD:
            return np.flatnonzero(self.description.body_static)[1:]
        return np.arange(len(self.values[name]))

    def spans(self, read: Read, names: Iterable[str]) -> dict[str, Tensor]:
        """The least and the greatest over the worlds, or the one world. It copies no array, and waits for nothing."""
        spans = {}
        for name in names:
            part = read(name)[:, self.ids[name][0] : self.ids[name][-1] + 1]
            spans[name] = part if len(part) == 1 else torch.stack([part.amin(0), part.amax(0)])
        return spans

    def narrowed(self, name: str, span: Array) -> Array:
        """One of `spans`, on the host, for the `ids` alone."""
        ids = self.ids[name]
        return span if len(ids) == span.shape[1] else span.take(ids - ids[0], 1)

    def differing(self, name: str, span: Array) -> Array:
        """The ids whose values are not the model's in some world."""
        same = np.isclose(span, self.values[name][self.ids[name]], **TOLERANCES)  # type: ignore[call-overload]
        if name == "geom_type":
            same |= span == NO_GEOM
        ids: Array = self.ids[name][~same.all((0, 2))]
        return ids

    def alphas(self, spans: Mapping[str, Array]) -> tuple[Array, Array]:
        """For each geom, whether its alpha may be 0 in some world, and whether it may be more."""
        if "geom_rgba" not in spans:
            return np.zeros(0, bool), np.zeros(0, bool)
        low, high = spans["geom_matid"][[0, -1], :, 0].astype(int)
        materials = spans.get("mat_rgba", np.zeros((1, 0, 4)))[[0, -1], :, 3]

        def anywhere(own: Array, material: Array) -> Array:
            before = np.r_[0, material.cumsum()]
            found: Array = (low < 0) & own | (before.take(high + 1, mode="clip") > before.take(low, mode="clip"))
            return found

        least, most = spans["geom_rgba"][[0, -1], :, 3]
        return anywhere(least == 0, materials[0] == 0), anywhere(most != 0, materials[1] != 0)


class Sampler:
    """A few rows of each mesh, and others at each call: to compare a robot's meshes whole takes milliseconds."""

    ROWS = 16

    def __init__(self, starts: Any, counts: Any, convert: Callable[[Array], Any] = np.array) -> None:
        counts = np.maximum(counts, 1).astype(np.int64)[:, None]
        spread = np.arange(self.ROWS) * -(-counts // self.ROWS)
        self._starts, self._counts, self._spread = map(convert, (starts.astype(np.int64)[:, None], counts, spread))

    def rows(self, call: int) -> Any:
        """[meshes, ROWS]"""
        return self._starts + (self._spread + call) % self._counts
