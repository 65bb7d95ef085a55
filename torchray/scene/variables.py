"""The part of a scene that can change: a record per environment for some geoms, and some height fields' data."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchray import checks, rotations
from torchray.errors import TorchrayError
from torchray.module import DeviceModule
from torchray.rows import Rows, fit_rows, resolve_rows, write_rows
from torchray.scene.arrays import MIN_SIZE
from torchray.scene.encoding import Encoding, half_extents
from torchray.scene.surfaces import HeightField
from torchray_kernels import build, layout

_SHAPES = {"size": (3,), "pos": (3,), "quat": (4,), "mesh": (), "visible": ()}


class Variables(DeviceModule):
    """Shared by a scene's selections and their sensors. It lives on the device that a sensor last moved to."""

    def __init__(self, encoding: Encoding, envs: int, geoms: list[int], fields: list[int]) -> None:
        super().__init__()
        self.encoding, self.num_envs, self.geoms, self.fields = encoding, envs, tuple(geoms), tuple(fields)
        scene = encoding.description
        for geom in fields:
            if scene.kind[geom] != "hfield":
                raise TorchrayError(
                    f"geom {scene.label(geom)} is a {scene.kind[geom]}; only a height field has heights"
                )
        # New heights move the box of every geom that shows them.
        changed = [scene.surface[geom] for geom in fields]
        self.ids = tuple(sorted({*geoms, *(geom for geom, surface in enumerate(scene.surface) if surface in changed)}))
        ids = list(self.ids)
        defaults = {"size": scene.size[ids], "pos": scene.pos[ids], "quat": scene.quat[ids]}
        for name, values in defaults.items():
            setattr(self, name, self._own(torch.from_numpy(values).float().expand(envs, -1, -1)))
        meshes = [
            scene.meshes.index(surface) if surface in scene.meshes else 0 for surface in (scene.surface[i] for i in ids)
        ]
        self.mesh = self._own(torch.tensor(meshes, dtype=torch.int64).expand(envs, -1))
        self.visible = self._own(torch.ones(envs, len(ids), dtype=torch.bool))
        self.heights: dict[int, HeightField] = {}
        self._encode()

    def _encode(self) -> None:
        """Everything in the kernels' layout, from the values above. None of it is pickled."""
        scene, ids = self.encoding.description, list(self.ids)
        records, pool = self.encoding.tables
        self.variants = self._own(torch.from_numpy(records[ids]).expand(self.num_envs, -1, -1))
        self.surfaces = self._own(torch.from_numpy(pool.lines)) if self.fields else None
        anchor = np.where(scene.body_static[scene.body], scene.body, 0)[ids]
        self.anchors = self._own(torch.from_numpy(np.c_[scene.body_pos[anchor], scene.body_quat[anchor]]).float())
        self.mesh_boxes = self._own(torch.from_numpy(np.c_[pool.high - pool.low, pool.high + pool.low] / 2).float())
        self.mesh_roots = self._own(torch.from_numpy(pool.roots).int())
        for geom in self.geoms:
            self._update(geom)
        for geom, field in self.heights.items():
            self._write_heights(geom, field)

    def set_geom(self, geom: int, selected: Rows, values: dict[str, Any]) -> None:
        scene, chosen = self.encoding.description, resolve_rows(selected, self.num_envs, self.device)
        kind, given = scene.kind[geom], {}
        if ("size" in values and kind in ("mesh", "hfield")) or ("mesh" in values and kind != "mesh"):
            wrong = "mesh" if "mesh" in values and kind != "mesh" else "size"
            raise TorchrayError(f"geom {scene.label(geom)} is a {kind}, which has no {wrong} to set")
        for name, value in values.items():
            store, tensor = getattr(self, name), torch.as_tensor(value)
            if tensor.is_floating_point() > store.is_floating_point() or (name == "visible") != (
                tensor.dtype == torch.bool
            ):
                raise TorchrayError(f"{name} must be {store.dtype}; got {tensor.dtype}")
            given[name] = fit_rows(name, tensor.to(self.device, store.dtype), chosen, _SHAPES[name])
            if self.device.type == "cpu":
                used = given[name][chosen] if chosen.dtype == torch.bool else given[name]
                bad = used[~self._usable(name, kind, used)]
                if len(bad):
                    raise TorchrayError(
                        f"the {kind} {scene.label(geom)} cannot take {name}={bad[0].tolist()}; {self._rule(name)}"
                    )
        for name, tensor in given.items():
            write_rows(getattr(self, name)[:, self.ids.index(geom)], chosen, tensor)
        self._update(geom)

    def _rule(self, name: str) -> str:
        count = len(self.encoding.description.meshes)
        rules = {
            "size": "sizes are positive",
            "quat": "a quaternion is not zero",
            "mesh": f"the scene has {count} meshes",
        }
        return rules.get(name, "positions are metres") + ", and all values finite"

    def _usable(self, name: str, kind: str, values: Tensor) -> Tensor:
        if name == "size":
            half = half_extents(kind, values)
            sized = values[:, :2] >= 0 if kind == "plane" else (half >= MIN_SIZE) & (half <= layout.MAX_LENGTH)
            return sized.all(-1) & (values[:, 1] >= 0)
        if name == "mesh":
            return (values >= 0) & (values < len(self.encoding.description.meshes))
        if name == "quat":
            return rotations.normalise(values).isfinite().all(-1)
        return (values.abs() <= layout.MAX_LENGTH).all(-1) if name == "pos" else torch.ones_like(values)

    def _update(self, geom: int) -> None:
        """Rewrite a geom's records. Where a value is unusable, as can go unnoticed on a GPU, the geom is hidden."""
        slot, kind = self.ids.index(geom), self.encoding.description.kind[geom]
        words, (anchor_pos, anchor_quat) = self.variants[:, slot], self.anchors[slot].split([3, 4])
        reals, values = words.view(torch.float32), {name: getattr(self, name)[:, slot] for name in _SHAPES}
        quat = rotations.normalise(rotations.multiply(anchor_quat, values["quat"]))
        reals[:, layout.GEOM_ROTATION : layout.GEOM_POSITION] = rotations.matrix(quat).flatten(1)
        reals[:, layout.GEOM_POSITION : layout.GEOM_HALF] = anchor_pos + rotations.rotate(anchor_quat, values["pos"])
        shown = (
            values["visible"] & self._usable("pos", kind, values["pos"]) & self._usable("quat", kind, values["quat"])
        )
        if kind == "mesh":
            usable = self._usable("mesh", kind, values["mesh"])
            mesh, shown = values["mesh"] * usable, shown & usable
            reals[:, layout.GEOM_HALF : layout.GEOM_KIND] = self.mesh_boxes[mesh]
            words[:, layout.GEOM_ROOT] = self.mesh_roots[mesh]
        elif kind != "hfield":
            reals[:, layout.GEOM_HALF : layout.GEOM_CENTRE] = half_extents(kind, values["size"])
            shown = shown & self._usable("size", kind, values["size"])
        words[:, layout.GEOM_HIDDEN] = ~shown

    def set_heights(self, geom: int, heights: Any) -> None:
        old: Any = self.encoding.description.surface[geom]
        field = HeightField(
            checks.array("heights", heights, old._heights.shape), half_size=old.half_size, base=old.base
        )
        self._write_heights(geom, field)
        self.heights.pop(geom, None)
        self.heights[geom] = field

    def _write_heights(self, geom: int, field: HeightField) -> None:
        scene, surfaces = self.encoding.description, self.surfaces
        start = int(self.encoding.tables[1].starts[self.encoding.surface_index[scene.surface[geom]]])
        encoded = build.encode_field(field._heights, field._extent, start)
        box = torch.from_numpy(np.c_[encoded.high - encoded.low, encoded.high + encoded.low] / 2).float()
        if surfaces is not None:
            surfaces[start : start + len(encoded.lines)] = torch.from_numpy(encoded.lines)
        for slot, other in enumerate(self.ids):
            if scene.surface[other] is scene.surface[geom]:
                self.variants[:, slot].view(torch.float32)[:, layout.GEOM_HALF : layout.GEOM_KIND] = box.to(self.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Variables":
        return self

    def __getstate__(self) -> dict[str, Any]:
        encoded = ("variants", "surfaces", "anchors", "mesh_boxes", "mesh_roots")
        return {name: value for name, value in vars(self).items() if name not in encoded}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._encode()
