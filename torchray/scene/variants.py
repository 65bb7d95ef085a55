"""Variable geoms and shapes as the kernels read them. A write refits its own rows, and reads nothing from a GPU."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchray import limits
from torchray.checks import Array
from torchray.kernels import load_kernel
from torchray.module import DeviceModule, pin_address
from torchray.rows import write_rows
from torchray.scene.encoding import KERNEL_KINDS, Encoding, Slots, half_extents
from torchray.scene.shapes import Shape
from torchray.scene.surfaces import HeightField, Rope
from torchray_kernels import build, layout
from torchray_kernels.query import GeomRefit, SurfaceRefit
from torchray_kernels.verify import vouch


@cache
def _terms(kind: str) -> list[int]:
    """For each half extent, a bit for each size that adds to it."""
    if kind in ("plane", "mesh", "hfield"):
        return [0, 0, 0]
    return half_extents(kind, torch.tensor([1, 2, 4], device="cpu")).tolist()


@cache
def _has_warp() -> bool:
    return find_spec("warp") is not None


class Variants(DeviceModule):
    """A slot for each variable geom, and for each edge of a rope. Nothing here changes its shape.

    Static geoms hang in a tree, which is refitted when they are written. Those that change at every step do not.
    """

    simulated: Any  # a tensor, once it follows a simulator

    def __init__(
        self,
        encoding: Encoding,
        envs: int,
        geoms: Sequence[int],
        shapes: Sequence[Shape],
        deformed: Mapping[int, Shape],
        device: torch.device,
    ) -> None:
        super().__init__()
        self.to(device)
        scene, self.encoding, self.shapes = encoding.description, encoding, torch.nn.ModuleList(shapes)
        edges = {geom: len(one.surface.edges) for geom, one in deformed.items() if isinstance(one.surface, Rope)}
        ids = np.repeat(np.array(geoms, int), [edges.get(geom, 1) for geom in geoms])
        limits.check("the scene", envs * len(ids), "variable geoms over all environments")
        limits.check("the scene", len(ids), "geoms")
        hangs = scene.body_static[scene.body[ids]] & ~np.isin(ids, list(deformed))
        hangs &= np.array([scene.kind[geom] != "plane" for geom in ids], bool)
        ids, leaves = ids[np.argsort(~hangs, kind="stable")], int(hangs.sum())
        tree, levels = build.own_tree(leaves)
        self.layout, self.slot_of = Slots(ids, leaves, len(tree)), np.full(len(scene.kind), -1)
        self.slot_of[ids[::-1]] = np.arange(len(ids))[::-1]
        slots, values = self._described(ids, deformed)
        records = np.zeros_like(slots)
        for words in (slice(layout.GEOM_KIND, layout.GEOM_ROOT), layout.GEOM_FIXED):
            records[:, words] = slots[:, words]
        records[:leaves, layout.GEOM_PLACE] = np.arange(leaves)
        self.slots, self.levels = self.own(torch.from_numpy(slots)), self.own(torch.from_numpy(levels))
        self.every_slot = self.own(torch.arange(len(ids), dtype=torch.int32))
        self.values, self.words = (
            self.own(torch.from_numpy(row).to(device).expand(envs, -1, -1)) for row in (values, np.r_[tree, records])
        )
        self.described, self.simulated = self.own(torch.from_numpy(values)), None
        self._lay_out_surfaces(shapes, deformed)
        self._vouch()

    def start_following(self) -> None:
        """The simulator's last values are kept apart, so that a user's write lasts until it changes that value."""
        self.simulated = self.own(self.described.expand_as(self.values))

    def _described(self, ids: Array, deformed: Mapping[int, Shape]) -> tuple[Array, Array]:
        """The slots, and their values as the scene has them."""
        scene, index = self.encoding.description, self.encoding.surface_index
        kinds = [scene.kind[geom] for geom in ids]
        kinds = [
            ("capsule" if isinstance(deformed[geom].surface, Rope) else "mesh") if geom in deformed else kind
            for geom, kind in zip(ids.tolist(), kinds, strict=True)
        ]
        choices = {"mesh": (0, len(scene.meshes)), "hfield": (len(scene.meshes), len(index))}
        bounds = np.array([choices.get(kind, (0, 0)) for kind in kinds], int).reshape(-1, 2)
        surface = np.array([index.get(scene.surface[geom], 0) for geom in ids], int)
        for geom, shape in deformed.items():
            if shape.lines:
                bounds[self.slot_of[geom]], surface[self.slot_of[geom]] = (shape.index, shape.index + 1), shape.index
        position, rotation = self.encoding.anchors(ids)
        slots = build.encode_geoms(
            kind=np.array([KERNEL_KINDS[kind] for kind in kinds], int),
            rotation=rotation,
            position=position,
            half=np.zeros_like(position),
            centre=np.zeros_like(position),
            body=scene.body[ids],
            root=bounds[:, 0],
            cells=np.c_[bounds[:, 1], np.zeros(len(ids), int)],
            fixed=scene.body_static[scene.body[ids]],
        )
        slots[:, layout.GEOM_ID] = ids
        slots[:, layout.SLOT_TERMS : layout.GEOM_CENTRE] = np.reshape([_terms(kind) for kind in kinds], (-1, 3))
        values = np.c_[scene.size[ids], scene.pos[ids], scene.quat[ids], surface, np.ones((len(ids), 2))]
        return slots, values.astype(np.float32)

    def _lay_out_surfaces(self, shapes: Sequence[Shape], deformed: Mapping[int, Shape]) -> None:
        """The shapes' copies follow those of the shared surfaces, in the pool and in the bank."""
        pool, shared = self.encoding.tables[1].lines, self.encoding.bank
        own = [shape for shape in shapes if shape.lines]
        rows = max([len(shared), 1, *(shape.index + 1 for shape in own)])
        bank = [np.pad(shared, [(0, rows - len(shared)), (0, 0)])]
        self.places: dict[int, tuple[int, int]] = {}  # of each shape: its first line, and its first row
        line = len(pool)
        for shape in own:
            copies = np.zeros((len(shape.values), layout.GEOM_WORDS), np.int32)
            copies.view(np.float32)[:, : layout.GEOM_POSITION] = np.eye(3).ravel()
            assert shape.template is not None
            roots = line + shape.lines * np.arange(len(copies)) + shape.template.levels[0]
            copies[:, layout.GEOM_ROOT] = roots << layout.TAG_BITS | layout.NODE
            copies[:, layout.GEOM_CELLS : layout.GEOM_END] = bank[0][shape.index, layout.GEOM_CELLS : layout.GEOM_END]
            if len(copies) == 1:
                bank[0][shape.index], self.places[shape.index] = copies[0], (line, shape.index)
            else:
                bank[0][shape.index, layout.BANK_COPIES], self.places[shape.index] = rows, (line, rows)
                bank, rows = [*bank, copies], rows + len(copies)
            line += shape.lines * len(copies)
        self.bank, self.surfaces = self.own(torch.from_numpy(np.concatenate(bank))), None
        if own:
            limits.check("the scene", 4 * layout.LINE * line, "bytes of surfaces")
            with torch.inference_mode(False):
                parts = (shape.copies_at(self.places[shape.index][0]) for shape in own)
                self.surfaces = pin_address(torch.cat([torch.from_numpy(pool).to(self.device), *parts]))
        self._first_edge = {shape.index: int(self.slot_of[geom]) for geom, shape in deformed.items()}
        self.showing = {
            shape.index: self.own(torch.from_numpy(np.flatnonzero(self._may_show(shape, deformed))).int())
            for shape in shapes
        }

    def _may_show(self, shape: Shape, deformed: Mapping[int, Shape]) -> Array:
        kinds = self.encoding.description.kind
        if isinstance(shape.surface, HeightField):
            return np.array([kinds[geom] == "hfield" for geom in self.layout.geoms], bool)
        return np.isin(self.layout.geoms, [geom for geom, one in deformed.items() if one is shape])

    def _vouch(self) -> None:
        if self.device.type != "meta":
            self.pool = self.encoding.pool(self.device) if self.surfaces is None else self.surfaces
            vouch(self.words, self.pool, len(self.encoding.description.kind))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        vars(self).pop("pool", None)
        super()._apply(fn, recurse)
        if "showing" in vars(self):
            with torch.inference_mode(False):
                self.showing = {index: slots.to(self.device) for index, slots in self.showing.items()}
            self._vouch()
        return self

    def _kernel(self, name: str) -> Any:
        # A scene is made on the CPU before it moves to a GPU, and a machine for that needs no Warp.
        return load_kernel(
            "reference" if name == "auto" and self.words.is_cpu and not _has_warp() else name, self.device.type
        )

    def refit(self, slots: Tensor, rows: Tensor, kernel: str) -> None:
        """After a write to the `values` of these slots, int32, in the rows of this mask."""
        if self.device.type != "meta" and len(slots) and len(rows):
            call = GeomRefit(
                self.words, self.values, self.slots, self.bank, self.levels, slots, rows, self.layout.leaves
            )
            self._kernel(kernel).refit_geoms(call)
            self._vouch()

    def reshape(self, shape: Shape, rows: Tensor, kernel: str) -> None:
        """After a write to the copies of this mask. `refit` comes next, for the slots that are `showing` it."""
        if self.device.type == "meta" or not len(rows):
            return
        chosen = rows.nonzero()[:, 0] if rows.is_cpu else rows
        read = chosen if rows.is_cpu else slice(None)
        if isinstance(shape.surface, Rope):
            first = self._first_edge[shape.index]
            write_rows(
                self.values[:, first : first + len(shape.edges), : layout.VALUE_SURFACE], chosen, shape.capsules(read)
            )
            return
        assert self.surfaces is not None
        (line, row), (boxes, usable) = self.places[shape.index], shape.boxes(read)
        entries = self.bank[row : row + len(rows)]
        write_rows(entries.view(torch.float32)[:, layout.GEOM_HALF : layout.GEOM_KIND], chosen, boxes)
        write_rows(entries[:, layout.GEOM_HIDDEN], chosen, (~usable).int())
        self._kernel(kernel).refit_surface(
            SurfaceRefit(self.surfaces, shape.values, shape.sources, shape.levels, rows, line)
        )
