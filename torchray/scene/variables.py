"""The part of a scene that can change: a record per environment for some geoms, and some height fields' data."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchray import checks, limits, rotations
from torchray.checks import Array
from torchray.errors import TorchrayError
from torchray.module import DeviceModule
from torchray.rows import Rows, fit_rows, resolve_rows, write_rows
from torchray.scene.arrays import MIN_SIZE
from torchray.scene.consistency import check_fields, check_ids, check_table
from torchray.scene.encoding import Encoding, half_extents
from torchray.scene.surfaces import HeightField
from torchray_kernels import build, layout

SHAPES = {"size": (3,), "pos": (3,), "quat": (4,), "mesh": (), "visible": ()}
_ENCODED = (
    "variants",
    "surfaces",
    "anchors",
    "mesh_boxes",
    "mesh_roots",
    "mesh_turns",
    "is_plane",
    "is_mesh",
    "size_terms",
)


@cache
def _size_terms(kind: str) -> Any:
    """Which of a geom's sizes add up to each of its half extents."""
    if kind in ("mesh", "hfield"):
        return np.zeros((3, 3))
    return half_extents("box" if kind == "plane" else kind, torch.eye(3, device="cpu")).T.numpy()


class Variables(DeviceModule):
    """Shared by a scene's selections and their sensors. It lives on the device that a sensor last moved to."""

    def __init__(
        self,
        encoding: Encoding,
        selected: Array,
        envs: int,
        geoms: list[int],
        fields: list[int],
        *,
        values: dict[str, Tensor] | None = None,
        heights: dict[int, HeightField] | None = None,
    ) -> None:
        """`values` and `heights` are those of a saved scene."""
        super().__init__()
        self.encoding, self.num_envs, self.geoms, self.fields = encoding, envs, tuple(geoms), tuple(fields)
        self.selected, self.heights = selected, heights or {}
        self.ids = self._checked_ids()
        for name, tensor in (values or self._defaults()).items():
            setattr(self, name, self.own(tensor))
        self._check_values()
        self._encode()

    def _checked_ids(self) -> tuple[int, ...]:
        """The geoms that have a record per environment."""
        scene = self.encoding.description
        check_table("the variables' selection", self.selected, (len(scene.kind),), np.bool_)
        for declared in (self.geoms, self.fields):
            check_ids("variable geoms", np.array(declared, int), len(scene.kind))
            if len(set(declared)) < len(declared):
                raise TorchrayError("a geom is declared variable more than once")
        for geom in self.fields:
            if scene.kind[geom] != "hfield":
                raise TorchrayError(
                    f"geom {scene.label(geom)} is a {scene.kind[geom]}; only a height field has heights"
                )
        # New heights move the box of every geom that shows them.
        changed = {scene.surface[geom] for geom in self.fields}
        ids = tuple(dict.fromkeys([*self.geoms, *(i for i, surface in enumerate(scene.surface) if surface in changed)]))
        limits.check("the scene", limits.environments(self.num_envs) * len(ids), "variable geoms over all environments")
        return ids

    def _defaults(self) -> dict[str, Tensor]:
        scene, ids = self.encoding.description, list(self.ids)
        values = {name: torch.from_numpy(getattr(scene, name)[ids]).float() for name in ("size", "pos", "quat")}
        index: dict[Any, int] = {mesh: i for i, mesh in enumerate(scene.meshes)}
        values["mesh"] = torch.tensor([index.get(scene.surface[geom], 0) for geom in ids], dtype=torch.int64)
        values["visible"] = torch.ones(len(ids), dtype=torch.bool)
        return {name: row.expand(self.num_envs, *row.shape) for name, row in values.items()}

    def _check_values(self) -> None:
        """Their shapes alone: an unusable value hides its geom."""
        for name, default in self._defaults().items():
            tensor = getattr(self, name)
            if not isinstance(tensor, Tensor) or (tensor.dtype, tensor.shape) != (default.dtype, default.shape):
                raise TorchrayError(f"the variables' {name} must be {default.dtype} {list(default.shape)}")
        check_fields(self.heights.values())
        for geom, field in self.heights.items():
            old: Any = self.encoding.description.surface[geom] if geom in self.fields else None
            if old is None or old._heights.shape != field._heights.shape:
                raise TorchrayError(f"the new heights of geom {geom} fit no variable height field")

    def _encode(self) -> None:
        """Everything in the kernels' layout, from the values above. None of it is pickled."""
        scene, ids = self.encoding.description, list(self.ids)
        records, pool = self.encoding.tables
        self.variants = self.own(torch.from_numpy(records[ids]).expand(self.num_envs, -1, -1))
        self.surfaces = self.own(torch.from_numpy(pool.lines)) if self.fields else None
        anchor = np.where(scene.body_static[scene.body], scene.body, 0)[ids]
        self.anchors = self.own(torch.from_numpy(np.c_[scene.body_pos[anchor], scene.body_quat[anchor]]).float())
        self.mesh_boxes = self.own(torch.from_numpy(np.c_[pool.high - pool.low, pool.high + pool.low] / 2).float())
        self.mesh_roots = self.own(torch.from_numpy(pool.roots).int())
        self.mesh_turns = self.own(torch.from_numpy(self.encoding.turns).float())
        kinds = [scene.kind[geom] for geom in ids]
        self.is_plane, self.is_mesh = (self.own(torch.from_numpy(np.isin(kinds, kind))) for kind in ("plane", "mesh"))
        self.size_terms = self.own(
            torch.from_numpy(np.array([_size_terms(kind) for kind in kinds], bool)).view(-1, 3, 3)
        )
        self._update(slice(0, len(self.geoms)))
        for geom, field in self.heights.items():
            self._write_heights(geom, field)

    def set_geom(self, geom: int, selected: Rows, values: dict[str, Any]) -> None:
        scene, chosen = self.encoding.description, resolve_rows(selected, self.num_envs, self.device)
        kind, slot, given = scene.kind[geom], self.ids.index(geom), {}
        if ("size" in values and kind in ("mesh", "hfield")) or ("mesh" in values and kind != "mesh"):
            wrong = "mesh" if "mesh" in values and kind != "mesh" else "size"
            raise TorchrayError(f"geom {scene.label(geom)} is a {kind}, which has no {wrong} to set")
        for name, value in values.items():
            if isinstance(value, str):
                raise TorchrayError(f"{name} must hold numbers, such as an index into scene.meshes; got {value!r}")
            store, tensor = getattr(self, name), torch.as_tensor(value)
            if tensor.is_floating_point() > store.is_floating_point() or (name == "visible") != (
                tensor.dtype == torch.bool
            ):
                raise TorchrayError(f"{name} must be {store.dtype}; got {tensor.dtype}")
            if (name, kind, tensor.shape) == ("size", "sphere", (3,)) and len(set(tensor.tolist()) - {0}) > 1:
                raise TorchrayError("a sphere's size is (radius, 0, 0); for a radius per row give the shape [rows, 3]")
            given[name] = fit_rows(name, tensor.to(self.device, store.dtype), chosen, SHAPES[name])
            if self.device.type == "cpu":
                used = given[name][chosen] if chosen.dtype == torch.bool else given[name]
                bad = used[~self._usable(name, used[:, None], slice(slot, slot + 1))[:, 0]]
                if len(bad):
                    raise TorchrayError(
                        f"the {kind} {scene.label(geom)} cannot take {name}={bad[0].tolist()}; {self._rule(name)}"
                    )
        for name, tensor in given.items():
            write_rows(getattr(self, name)[:, slot], chosen, tensor)
        self._update(slice(slot, slot + 1))

    def _rule(self, name: str) -> str:
        count = len(self.encoding.description.meshes)
        return {
            "size": "sizes are finite and positive",
            "pos": "positions are finite, in metres",
            "quat": "a quaternion is finite and not zero",
            "mesh": f"the scene has {count} meshes",
        }[name]

    def _usable(self, name: str, values: Tensor, slots: slice) -> Tensor:
        """For values [rows, slots, ...]."""
        if name == "size":
            half = self._half_extents(values, slots)
            sized = ((half >= MIN_SIZE) & (half <= layout.MAX_LENGTH)).all(-1)
            return torch.where(self.is_plane[slots], values[..., 0] >= 0, sized) & (values[..., 1] >= 0)
        if name == "mesh":
            return (values >= 0) & (values < len(self.encoding.description.meshes))
        if name == "quat":
            return rotations.normalise(values).isfinite().all(-1)
        return (values.abs() <= layout.MAX_LENGTH).all(-1) if name == "pos" else torch.ones_like(values)

    def _half_extents(self, size: Tensor, slots: slice) -> Tensor:
        terms = torch.where(self.size_terms[slots], size[..., None, :], 0)
        return torch.where(self.is_plane[slots, None], half_extents("plane", size), terms.sum(-1))

    def follow(self, values: dict[str, Tensor]) -> None:
        """Take a simulator's values [envs or 1, geoms, ...] for all variable geoms at once."""
        for name, value in values.items():
            if value.device != self.device:
                raise TorchrayError(f"the backend is on {value.device}; move its sensors there with .to()")
            getattr(self, name)[:, : len(self.geoms)] = value
        self._update(slice(0, len(self.geoms)))

    def _update(self, slots: slice) -> None:
        """Rewrite records. Where a value is unusable, as can go unnoticed on a GPU, the geom is hidden."""
        words, (anchor_pos, anchor_quat) = self.variants[:, slots], self.anchors[slots].split([3, 4], -1)
        reals, values = words.view(torch.float32), {name: getattr(self, name)[:, slots] for name in SHAPES}
        usable = {name: self._usable(name, value, slots) for name, value in values.items()}
        quat = rotations.normalise(rotations.multiply(anchor_quat, values["quat"]))
        rotation = rotations.matrix(quat)
        reals[..., layout.GEOM_POSITION : layout.GEOM_HALF] = anchor_pos + rotations.rotate(anchor_quat, values["pos"])
        is_primitive, is_mesh = self.size_terms[slots].flatten(1).any(1), self.is_mesh[slots]
        half = reals[..., layout.GEOM_HALF : layout.GEOM_CENTRE]
        half.copy_(torch.where(is_primitive[:, None], self._half_extents(values["size"], slots), half))
        if self.encoding.description.meshes:
            mesh, box = values["mesh"] * usable["mesh"], reals[..., layout.GEOM_HALF : layout.GEOM_KIND]
            box.copy_(torch.where(is_mesh[:, None], self.mesh_boxes[mesh], box))
            words[..., layout.GEOM_ROOT] = torch.where(is_mesh, self.mesh_roots[mesh], words[..., layout.GEOM_ROOT])
            # Not matmul, which autocast and TF32 would round.
            unturned = (rotation[..., None, :] * self.mesh_turns[mesh][..., None, :, :]).sum(-1)
            rotation = torch.where(is_mesh[:, None, None], unturned, rotation)
        reals[..., layout.GEOM_ROTATION : layout.GEOM_POSITION] = rotation.flatten(2)
        shaped = (usable["size"] | ~is_primitive) & (usable["mesh"] | ~is_mesh)
        words[..., layout.GEOM_HIDDEN] = ~(values["visible"] & usable["pos"] & usable["quat"] & shaped)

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
        state = {name: value for name, value in vars(self).items() if name not in _ENCODED}
        if self.device.type == "meta":
            return state
        # As arrays, because torch.multiprocessing would share tensors with the process that it sends them to.
        return state | {name: state[name].numpy(force=True) for name in SHAPES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in SHAPES:
            if isinstance(state[name], np.ndarray):
                setattr(self, name, self.own(torch.tensor(state[name], device="cpu")))
        if self.ids != self._checked_ids():
            raise TorchrayError("the variables' records are not those of their geoms")
        self._check_values()
        self._encode()
