"""From a simulator's arrays to the values of a scene's variable geoms and frames, on the simulator's device."""

import math

import numpy as np
import torch
from torch import Tensor

from torchray import rotations
from torchray.backends.mujoco_world.baseline import NO_GEOM, Baseline, Read
from torchray.checks import Array
from torchray.scene.variables import Variables

_PREFIX = {"body": "body", "site": "site", "camera": "cam", "lens": "cam"}


def frame_ids(baseline: Baseline, owner: str) -> Array:
    """The model's id of each of the scene's bodies, sites or cameras."""
    if owner == "body":
        return np.arange(len(baseline.description.body_names))
    return baseline.ids.get(f"{_PREFIX[owner]}_pos", np.zeros(0, int))


class Writer:
    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline
        self._geoms: tuple[int, ...] = ()
        self._groups: dict[bool, Array] = {}
        self._sent: dict[tuple[str, bytes], Tensor] = {}

    def _on(self, like: Tensor, values: Array) -> Tensor:
        """Kept, since sending them to a GPU would make it wait."""
        key = values.dtype.str, values.tobytes()
        if key not in self._sent:
            with torch.inference_mode(False):
                self._sent[key] = torch.tensor(values.ravel(), device=like.device)
        return self._sent[key].view(values.shape)

    def _rows(self, array: Tensor, ids: Array, envs: int) -> Tensor:
        return _by_world(array.index_select(1, self._on(array, ids)), envs)

    def geoms(self, variables: Variables, read: Read) -> None:
        if variables.geoms is not self._geoms:
            self._geoms, ids = variables.geoms, np.array(variables.geoms, int)
            self._groups = {static: ids[self._baseline.static[ids] == static] for static in (False, True)}
        for static, ids in self._groups.items():
            if len(ids):
                values = self._looks(read, ids, variables.num_envs) | self._poses(read, ids, variables.num_envs, static)
                variables.follow(ids.tolist(), values, in_world=static)

    def _looks(self, read: Read, ids: Array, envs: int) -> dict[str, Tensor]:
        names = "geom_size", "geom_rgba", "geom_matid", "geom_type", "geom_dataid"
        size, rgba, material, kind, asset = (self._rows(read(name), ids, envs) for name in names)
        alpha, material, kinds = rgba[..., 3], material[..., 0].long(), self._baseline.kinds[ids]
        if "mat_rgba" in self._baseline.ids:
            table = _by_world(read("mat_rgba")[..., 3], envs)
            rows = max(len(table), len(material))
            chosen = material.clamp(0, table.shape[1] - 1).expand(rows, -1)
            alpha = torch.where(material < 0, alpha, table.expand(rows, -1).gather(1, chosen))
        asset = asset[..., 0] * self._on(asset, (kinds == "mesh") | (kinds == "hfield"))
        first = self._on(asset, len(self._baseline.description.meshes) * (kinds == "hfield"))
        return {
            "size": size,
            "surface": first + asset,
            "shown": (alpha != 0) & (kind[..., 0] != NO_GEOM) & (asset >= 0),
        }

    def _poses(self, read: Read, ids: Array, envs: int, static: bool) -> dict[str, Tensor]:
        """Static geoms in the world, and others in their bodies."""
        baseline = self._baseline
        if static and baseline.places_once:
            name = "geom_xquat" if "geom_xquat" in baseline.ids else "geom_xmat"
            pos, turn = (self._rows(read(each), ids, envs) for each in ("geom_xpos", name))
            return {
                "pos": pos,
                "quat": turn if name == "geom_xquat" else rotations.from_matrix(turn.unflatten(2, (3, 3))),
            }
        pos, quat = (self._rows(read(name), ids, envs).float() for name in ("geom_pos", "geom_quat"))
        if static and (bodies := baseline.description.body[ids]).any():
            origin, turn = (self._rows(read(name), bodies, envs).float() for name in ("body_pos", "body_quat"))
            pos, quat = origin + rotations.rotate(turn, pos), rotations.multiply(turn, quat)
        return {"pos": pos, "quat": quat}

    def frames(self, variables: Variables, read: Read, owner: str, ids: Array) -> Tensor:
        """Writes the table that `sensors.frames.followed` reads, and returns it."""
        envs, frames = variables.num_envs, variables.frames
        if owner == "lens":
            parts = self._lenses(read, ids, envs)
        else:
            pos, quat = (self._rows(read(f"{_PREFIX[owner]}_{name}"), ids, envs) for name in ("pos", "quat"))
            parts = pos, rotations.normalise(quat)
        values = torch.cat([part.expand(envs, -1, -1) for part in parts], -1).float()
        if owner in frames and frames[owner].shape == values.shape:
            return frames[owner].copy_(values)
        every = frame_ids(self._baseline, owner)
        slots = np.where(np.isin(every, ids), np.searchsorted(ids, every), -1)
        return variables.add_frames(owner, slots, values)

    def _lenses(self, read: Read, ids: Array, envs: int) -> tuple[Tensor, Tensor]:
        """Focal lengths as multiples of the model's, and how far the principal point has moved, in the model's."""
        fovy, intrinsic = (self._rows(read(name), ids, envs) for name in ("cam_fovy", "cam_intrinsic"))
        was = {name: self._baseline.values[f"cam_{name}"][ids] for name in ("fovy", "intrinsic", "sensorsize")}
        has_sensor, first = self._on(fovy, was["sensorsize"][:, 1:] != 0), self._on(fovy, was["intrinsic"])
        zoom = (self._on(fovy, was["fovy"]) * (math.pi / 360)).tan() / (fovy * (math.pi / 360)).tan()
        shift = (intrinsic[..., 2:] - first[:, 2:]) / first[:, :2]
        return torch.where(has_sensor, intrinsic[..., :2] / first[:, :2], zoom), torch.where(has_sensor, shift, 0)


def _by_world(values: Tensor, worlds: int) -> Tensor:
    """MuJoCo Warp cycles through an array that has fewer rows than there are worlds."""
    return values if len(values) in (1, worlds) else values[torch.arange(worlds, device=values.device) % len(values)]
