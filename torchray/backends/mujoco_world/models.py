"""The `MjModel` of each environment, read as if they were one model with a row per world."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchray.backends.mujoco_world.baseline import IN_WORLD, Baseline, Sampler
from torchray.backends.mujoco_world.fields import ASSETS, FIELDS
from torchray.checks import Array
from torchray.errors import UnsupportedError
from torchray.scene.mujoco_model import describe_model, surface_of, visible_geoms
from torchray.scene.surfaces import HeightField

# Ids mean the same in all models only if these agree.
COUNTS = ("nbody", "ngeom", "nsite", "ncam", "nflex", "nflexvert", "nflexelemdata", "nflexshelldata")
_MESH, _HFIELD = 7, 1  # of mjtGeom
_MESH_ARRAYS = ("mesh_vert", "mesh_face")


class _Meshes:
    """The meshes of one or more models, as they were, and their `ids` in the scene's bank."""

    def __init__(self, model: Any, ids: Array) -> None:
        self.ids, self.arrays = ids, [getattr(model, name).copy() for name in _MESH_ARRAYS]
        self.samplers = [Sampler(getattr(model, f"{x}adr"), getattr(model, f"{x}num")) for x in _MESH_ARRAYS]
        self._call = -1

    def edited(self, model: Any, call: int) -> Iterator[tuple[str, Array]]:
        if call != self._call:
            self._call, self._rows = call, [sampler.rows(call) for sampler in self.samplers]
            self._expected = [
                array.take(rows, 0).tobytes() for array, rows in zip(self.arrays, self._rows, strict=True)
            ]
        for name, array, rows, expected in zip(_MESH_ARRAYS, self.arrays, self._rows, self._expected, strict=True):
            if (now := getattr(model, name).take(rows, 0)).tobytes() != expected:
                yield name, self.ids[(now != array[rows]).any((1, 2))]


class _Assets(NamedTuple):
    meshes: _Meshes
    field_ids: tuple[int, ...]  # in the scene's bank
    fields: tuple[HeightField, ...]  # as they were last read


class _Watch:
    """One model, and the environments that share it. To compare bytes is the quickest way to see no change."""

    def __init__(self, data: Any) -> None:
        self.data, self.model, self.envs, self.last = data, data.model, list[int](), b""
        arrays = (getattr(self.model, name, None) for name in FIELDS if name not in _MESH_ARRAYS)
        self.arrays = [array.data for array in arrays if array is not None and array.size]
        self.has_meshes = self.model.nmesh > 0


class Models:
    """`heights` lists the edits to height fields that `refresh` has found: an id, environments and heights."""

    def __init__(self, datas: Sequence[Any]) -> None:
        self._datas, self._calls, first = datas, 0, datas[0].model
        self._watches: list[_Watch] = []
        self.heights: list[tuple[int, list[int] | None, Array]] = []
        description, visible = describe_model(first)
        banks = _Bank(description.meshes), _Bank(description.fields)
        known: dict[tuple[bytes, ...], _Meshes] = {}
        self._assets: dict[int, _Assets] = {}
        for watch in self._watching():
            model = watch.model
            for count in (count for count in COUNTS if getattr(model, count) != getattr(first, count)):
                raise UnsupportedError(
                    f"the models of environments 0 and {watch.envs[0]} differ in {count}; give all the same bodies, "
                    "geoms, sites, cameras and flexes, and hide a spare geom with an alpha of 0"
                )
            key = tuple(getattr(model, name).tobytes() for name in (*_MESH_ARRAYS, "mesh_vertadr", "mesh_faceadr"))
            if key not in known:
                ids = [banks[0].id_of(surface_of(model, "mesh", i), i) for i in range(model.nmesh)]
                known[key] = _Meshes(model, np.array(ids, int))
            field_ids = tuple(banks[1].id_of(surface_of(model, "hfield", i), i) for i in range(model.nhfield))
            fields = tuple(banks[1].surfaces[i] for i in field_ids)
            self._assets |= dict.fromkeys(watch.envs, _Assets(known[key], field_ids, fields))
        description = replace(description, meshes=tuple(banks[0].surfaces), fields=tuple(banks[1].surfaces))
        self.baseline = Baseline(first, "mujoco", description, visible)
        # Materials differ between models, so each model's are resolved into its geoms' alphas.
        self.baseline.ids.pop("mat_rgba", None)
        self._arrays = {name: values[None].copy() for name, values in self.baseline.values.items()}

    def _watching(self) -> list[_Watch]:
        if not self._watches:
            by_model: dict[int, _Watch] = {}
            for env, data in enumerate(self._datas):
                by_model[id(data.model)] = watch = by_model.get(id(data.model)) or _Watch(data)
                watch.envs.append(env)
            self._watches = list(by_model.values())
        return self._watches

    def __getstate__(self) -> dict[str, Any]:
        # A copied MjData has a model of its own.
        return vars(self) | {"_watches": []}

    def read(self, name: str) -> Tensor:
        return torch.from_numpy(self._arrays[name])

    def refresh(self) -> set[str]:
        """The fields that have changed since the last call. Kinematics must be current."""
        changed, self._calls = set[str](), self._calls + 1
        for watch in self._watching():
            if (now := b"".join(watch.arrays)) != watch.last:
                changed |= self._read_heights(watch) | self._read_arrays(watch)
                watch.last = now
            if watch.has_meshes:
                for name, ids in self._assets[watch.envs[0]].meshes.edited(watch.model, self._calls):
                    self._arrays[name][0, ids] = 1
                    changed.add(name)
        return changed.intersection(self.baseline.ids)

    def _rows(self, watch: _Watch) -> list[int] | None:
        return None if len(watch.envs) == len(self._datas) else watch.envs

    def _read_heights(self, watch: _Watch) -> set[str]:
        assets, scene, changed = self._assets[watch.envs[0]], self.baseline.description, set()
        ids, fields = (
            list(assets.field_ids),
            tuple(surface_of(watch.model, "hfield", i) for i in range(len(assets.fields))),
        )
        for i, (old, new) in enumerate(zip(assets.fields, fields, strict=True)):
            if _content(old) != _content(new):
                # New heights go into the first model's field of this id, so they need its grid.
                fits = (
                    i < len(scene.fields) and scene.fields[i] in scene.surface and _grid(scene.fields[i]) == _grid(new)
                )
                if fits:
                    ids[i] = i
                    self.heights.append((i, self._rows(watch), new._heights))
                name = "hfield_data" if fits or _grid(old) == _grid(new) else "hfield_size"
                self._arrays[name][0, ids[i]] = 1
                changed.add(name)
        if changed:
            self._assets |= dict.fromkeys(watch.envs, _Assets(assets.meshes, tuple(ids), fields))
        return changed

    def _read_arrays(self, watch: _Watch) -> set[str]:
        worked_out, rows, changed = self._worked_out(watch), self._rows(watch), set()
        for name, array in self._arrays.items():
            if name in ASSETS or name == "mat_rgba":
                continue
            values = worked_out[name] if name in worked_out else getattr(watch.model, name)
            values = values.reshape(array.shape[1:]).astype(np.float32)
            if values.tobytes() != array[watch.envs[0] % len(array)].tobytes():
                if rows is not None and len(array) == 1:
                    array = self._arrays[name] = array.repeat(len(self._datas), 0)
                array[slice(None) if rows is None else rows] = values
                changed.add(name)
        return changed

    def _worked_out(self, watch: _Watch) -> dict[str, Array]:
        """The fields that are not taken as they stand."""
        model, assets, scene = watch.model, self._assets[watch.envs[0]], self.baseline.description
        arrays = {"geom_matid": np.full(model.ngeom, -1), "geom_dataid": model.geom_dataid.copy()}
        arrays["geom_rgba"] = visible_geoms(model)[:, None].repeat(4, 1)
        for kind, ids in ((_MESH, assets.meshes.ids), (_HFIELD, assets.field_ids)):
            geoms = (model.geom_type == kind) & (model.geom_dataid >= 0)
            arrays["geom_dataid"][geoms] = np.array([*ids, -1]).take(model.geom_dataid[geoms], mode="clip")
        for name, source in IN_WORLD.items():
            arrays[name] = np.where(scene.body_static[:, None], getattr(watch.data, source), getattr(scene, name))
        inertial = _in_body(model.body_sameframe, model.body_ipos, model.body_iquat, model.body_ipos, model.body_iquat)
        for part in ("geom", "site"):
            same, pos, quat, body = (getattr(model, f"{part}_{x}") for x in ("sameframe", "pos", "quat", "bodyid"))
            arrays[f"{part}_pos"], arrays[f"{part}_quat"] = _in_body(same, pos, quat, *(x[body] for x in inertial))
        return arrays


def _in_body(same: Array, pos: Array, quat: Array, inertial_pos: Array, inertial_quat: Array) -> tuple[Array, Array]:
    """By mjtSameFrame: 1 and 2 take the pose of the body and of its inertia, and 3 and 4 their rotations alone."""
    same = same[:, None]
    pos = np.where(same == 1, 0, np.where(same == 2, inertial_pos, pos))
    return pos, np.where(same == 0, quat, np.where(same % 2, (1, 0, 0, 0), inertial_quat))


def _grid(field: HeightField) -> tuple[Any, ...]:
    return field._heights.shape, field._extent.tobytes()


def _content(surface: Any) -> tuple[Any, ...]:
    if isinstance(surface, HeightField):
        return *_grid(surface), surface._heights.tobytes()
    return surface._vertices.tobytes(), surface._faces.tobytes()


class _Bank:
    """The first model's surfaces under their own ids, and then each other one once."""

    def __init__(self, first: Sequence[Any]) -> None:
        self.surfaces, self._first = list(first), len(first)
        self._others: dict[tuple[Any, ...], int] = {}

    def id_of(self, surface: Any, index: int) -> int:
        content = _content(surface)
        if index < self._first and content == _content(self.surfaces[index]):
            return index
        if content not in self._others:
            self._others[content] = len(self.surfaces)
            self.surfaces.append(surface)
        return self._others[content]
