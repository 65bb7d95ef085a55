"""The part of a scene that can change, and the writes to it."""

import math
import uuid
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchray import limits, refusals, rotations
from torchray.checks import Array
from torchray.errors import TorchrayError, UnsupportedError
from torchray.module import DeviceModule, by_row
from torchray.rows import Rows, fit_rows, mask_of, resolve_rows
from torchray.scene import values as given_values
from torchray.scene.consistency import check_ids, check_table
from torchray.scene.description import KINDS
from torchray.scene.encoding import Encoding
from torchray.scene.shapes import Shape
from torchray.scene.values import COLUMNS
from torchray.scene.variants import Variants
from torchray_kernels import layout

# What a stored scene has for each declared geom.
STORED = {
    "size": (np.float32, (3,)),
    "pos": (np.float32, (3,)),
    "quat": (np.float32, (4,)),
    "surface": (np.int64, ()),
    "visible": (np.bool_, ()),
}
# The kinds of `frames`: what the description has of each, and how many numbers one takes.
FRAMES = {
    "body": ("body_names", 7),
    "site": ("sites", 7),
    "camera": ("cameras", 7),
    "lens": ("cameras", 4),
    "origin": ("", 7),
}
_KEPT_LISTS = 4096


class Variables(DeviceModule):
    """Shared by a scene's selections and their sensors. It lives on the device that a sensor last moved to.

    `geoms` have their own size, pose, surface and visibility in each environment; `fields` their own heights, and
    `deformed` their own vertices. Each is a tuple of geom ids. `frames` are what a backend keeps for mounts.
    """

    def __init__(self, encoding: Encoding, selected: Array, envs: int) -> None:
        super().__init__()
        check_table("the variables' selection", selected, (len(encoding.description.kind),), np.bool_)
        self.encoding, self.selected, self.num_envs = encoding, selected, limits.environments(envs)
        self.geoms: tuple[int, ...] = ()
        self.fields: tuple[int, ...] = ()
        self.deformed: tuple[int, ...] = ()
        self.shape_of: dict[int, Shape] = {}
        self.encoded: Variants | None = None
        self.frames: dict[str, Tensor] = {}
        self._placed: set[int] = set()  # the geoms on static bodies to which a user has given a pose
        # Whether a backend writes them; what tells them from any other; and which kernel refits.
        self.followed, self.token, self.kernel = False, uuid.uuid4().hex, "auto"
        self.worlds: weakref.WeakSet[Any] = weakref.WeakSet()
        self.lists: dict[tuple[Any, ...], Any] = {}

    @property
    def variants(self) -> Tensor | None:
        return None if self.encoded is None else self.encoded.words

    def widen(self, geoms: Iterable[int] = (), fields: Iterable[int] = (), deformed: Iterable[int] = ()) -> None:
        """Declare these too. Values are kept, and the worlds that are built on them take the new tensors."""
        scene, before = self.encoding.description, (self.geoms, self.fields, self.deformed)
        after = [
            tuple(dict.fromkeys([*old, *map(int, new)]))
            for old, new in zip(before, (geoms, fields, deformed), strict=True)
        ]
        added = [new[len(old) :] for old, new in zip(before, after, strict=True)]
        if not any(added):
            return
        check_ids("variable geoms", np.array(sum(added, ()), int), len(scene.kind))
        self.refuse_if_captured(f"geom {scene.label(sum(added, ())[0])} now varies")
        shapes = dict(self.shape_of)
        for geom in added[1]:
            field = given_values.surface_of(scene, geom, "heights")
            same = (shape for shape in shapes.values() if shape.surface is field)
            shapes[geom] = next(same, None) or Shape(field, self.encoding.surface_index[field], 1).to(self.device)
        for geom in added[2]:
            index = len(self.encoding.surface_index) + after[2].index(geom)
            shapes[geom] = Shape(given_values.surface_of(scene, geom, "vertices"), index, self.num_envs).to(self.device)
        self._encode(after, shapes)

    def refuse_if_captured(self, change: str) -> None:
        if any(world.is_captured for world in self.worlds):
            raise UnsupportedError(
                f"{change}, which takes new tensors, and a CUDA graph has been captured with the old ones. "
                "Make that change once before the capture, or name the geom in the backend's variable_geoms"
            )

    def _encode(self, declared: Sequence[tuple[int, ...]], shape_of: dict[int, Shape]) -> None:
        scene, shapes, old = self.encoding.description, list(dict.fromkeys(shape_of.values())), self.encoded
        # New heights move the box of every geom that shows them.
        fields = {shape_of[geom].surface for geom in declared[1]}
        showing = [geom for geom, surface in enumerate(scene.surface) if surface in fields] if fields else []
        geoms = dict.fromkeys([*(geom for geom in declared[0] if scene.kind[geom] in KINDS), *showing, *declared[2]])
        deformed = {geom: shape_of[geom] for geom in declared[2]}
        new = Variants(self.encoding, self.num_envs, list(geoms), shapes, deformed, self.device)
        new.train(self.training)
        if old is not None:
            to, source = (
                torch.from_numpy(part.slot_of[np.unique(old.layout.geoms)]).to(self.device) for part in (new, old)
            )
            new.values[:, to] = old.values[:, source]
            if old.simulated is not None:
                new.start_following()
                new.simulated[:, to] = old.simulated[:, source]
        for geom, shape in deformed.items():
            new.values[:, new.slot_of[geom], layout.VALUE_SURFACE] = shape.index
        for shape in shapes:
            new.reshape(shape, torch.ones(len(shape.values), dtype=torch.bool, device=self.device), self.kernel)
        new.refit(new.every_slot, self._every_row(), self.kernel)
        (self.geoms, self.fields, self.deformed), self.shape_of, self.encoded, self.lists = declared, shape_of, new, {}
        self.rebind()

    def rebind(self) -> None:
        for world in list(self.worlds):
            world.bind()
        self.allow_recompile()

    def allow_recompile(self) -> None:
        """New tensors outdate a sensor's graphs, with and without gradients, and torch would count those against it."""
        if self.worlds:
            torch._dynamo.config.recompile_limit += 2  # noqa: SLF001

    def add_frames(self, kind: str, slots: Array, values: Tensor) -> Tensor:
        """A table [envs, n, numbers], and for each of the scene's frames of that kind its place there, or -1."""
        self.frames |= {f"{kind} slots": self.own(torch.from_numpy(slots)), kind: self.own(values.float())}
        self.allow_recompile()
        return self.frames[kind]

    def _every_row(self) -> Tensor:
        return torch.ones(self.num_envs, dtype=torch.bool, device=self.device)

    def keep(self, key: tuple[Any, ...], value: Any) -> None:
        """What was worked out for a list of geoms, which a training run names again at each reset."""
        # A captured graph may read what is kept.
        if len(self.lists) >= _KEPT_LISTS and not any(world.is_captured for world in self.worlds):
            self.lists.clear()
        self.lists[key] = value

    def _slots(self, geoms: tuple[int, ...]) -> tuple[Variants, Tensor, Tensor]:
        """As int64 and as int32. They are kept, since sending them to a GPU would make it wait."""
        assert self.encoded is not None
        key = self.device, geoms
        if key not in self.lists:
            slots = self.own(torch.from_numpy(self.encoded.slot_of[list(geoms)]))
            self.keep(key, (slots, self.own(slots.int())))
        slots, words = self.lists[key]
        return self.encoded, slots, words

    def _chosen(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """As given, and as a mask."""
        chosen = resolve_rows(rows, self.num_envs, self.device)
        return chosen, mask_of(chosen, self.num_envs)

    def _checks_at_once(self, mask: Tensor, *write: Any) -> bool:
        """A GPU is waited for in the first write of each kind, where a mistake in a program shows."""
        if refusals.can_ask(mask):
            return True
        refusals.raise_any()
        key = "written", self.device, *write
        first = key not in self.lists
        if first:
            self.keep(key, True)
        return first and not mask.is_meta and not (mask.is_cuda and torch.cuda.is_current_stream_capturing())

    def set_geom(self, geoms: tuple[int, ...], rows: Rows, values: Mapping[str, Any]) -> None:
        (encoded, slots, words), (chosen, mask) = self._slots(geoms), self._chosen(rows)
        scene = self.encoding.description
        if self.followed and not values.keys().isdisjoint(("pos", "quat")):
            placed = {geom for geom in geoms if scene.body[geom] and scene.body_static[scene.body[geom]]}
            self.check_placed(placed)
            self._placed |= placed
        fitted = {name: given_values.fit(name, value, chosen, scene, geoms) for name, value in values.items()}
        at_once = self._checks_at_once(mask, geoms, *values)
        if at_once and chosen.dtype == torch.bool:
            chosen = mask.nonzero()[:, 0]
            fitted = {name: value[chosen] if len(value) > 1 else value[: len(chosen)] for name, value in fitted.items()}
        for name, value in fitted.items():
            if name != "visible":
                records = encoded.slots[slots]
                usable, rule = given_values.judge(name, value, scene, records)
                if at_once:
                    given_values.check(name, value, scene, geoms, usable, rule)
                else:
                    usable = usable | ~mask[:, None] if chosen.dtype == torch.bool else usable
                    refusals.send(name, rule, usable, records[:, layout.GEOM_ID], value)
        for name, value in fitted.items():
            store = encoded.values[..., COLUMNS[name]]
            value = value + len(scene.meshes) if name == "field" else value
            if chosen.dtype == torch.bool:
                store[:, slots] = torch.where(by_row(mask, value), value, store[:, slots])
            else:
                store[chosen[:, None], slots] = value
        encoded.refit(words, mask, self.kernel)

    def check_placed(self, geoms: Iterable[int] | None = None) -> None:
        """A static geom is followed by its pose in the world, which cannot also keep a user's pose in its body."""
        scene, slots = self.encoding.description, self.frames.get("body slots")
        for geom in () if slots is None else self._placed if geoms is None else geoms:
            if self.lists.get(("moved",), [None])[0] is not slots:
                self.keep(("moved",), (slots, self.frames["body slots"].tolist()))
            if self.lists["moved",][1][scene.body[geom]] >= 0:
                raise UnsupportedError(
                    f"the simulator moves the static body of geom {scene.label(geom)}, so set_geom cannot place that "
                    "geom too; set its pose in the simulator's model"
                )

    def set_shape(self, geom: int, rows: Rows, numbers: Any, *, by_user: bool = True) -> None:
        """Heights or vertices. A user's are checked, and shown; a simulator's unusable ones hide the geom."""
        shape, name = self.shape_of[geom], "vertices" if geom in self.deformed else "heights"
        chosen, mask = self._chosen(rows)
        given = given_values.tensor(name, numbers, torch.float32).to(self.device)
        fitted = fit_rows(name, given, chosen, shape.size)
        if mask.is_cpu and chosen.dtype == torch.bool and rows is not None:
            chosen, fitted = mask.nonzero()[:, 0], fitted[mask]
        alike = rows is None and given.numel() == math.prod(shape.size)
        if by_user and self._checks_at_once(mask, geom):
            given_values.check_lengths(
                name, given if rows is None else fitted[mask] if chosen.dtype == torch.bool else fitted
            )
        elif by_user:
            largest = given.reshape(-1, math.prod(shape.size)).abs().amax(1, keepdim=True)
            usable = largest <= layout.MAX_LENGTH
            usable = usable | ~mask[:, None] if chosen.dtype == torch.bool else usable
            refusals.send(
                name,
                f"they {given_values.LENGTHS}",
                usable,
                chosen.new_full((1,), geom, dtype=torch.int32),
                largest[..., None],
            )
        if len(shape.values) < self.num_envs and not alike:
            self._spread(geom)
        assert self.encoded is not None
        if len(shape.values) < self.num_envs:
            chosen, fitted = chosen[:1], fitted[:1]
        shape.write(chosen, fitted)
        self.encoded.reshape(shape, mask[: len(shape.values)], self.kernel)
        if name == "heights" and geom in self.geoms and by_user:
            choice = self.encoded.values[:, self.encoded.slot_of[geom], layout.VALUE_SURFACE]
            choice.masked_fill_(mask, shape.index)
        self.encoded.refit(self.encoded.showing[shape.index], mask, self.kernel)

    def _spread(self, geom: int) -> None:
        """A height field is kept once until environments differ, since a large one would not fit for each."""
        self.refuse_if_captured(f"each environment now has its own heights of {self.encoding.description.label(geom)}")
        shape = self.shape_of[geom]
        shared = shape.values
        shape.spread(self.num_envs)
        try:
            self._encode((self.geoms, self.fields, self.deformed), self.shape_of)
        except BaseException:
            shape.values = shared
            raise

    def follow(self, geoms: Sequence[int], values: Mapping[str, Tensor], *, in_world: bool = False) -> None:
        """Take a simulator's values [envs or 1, geoms, ...], and write those that it has changed.

        They are "size", "pos", "quat", "shown", and "surface": an index into the meshes followed by the fields.
        With `in_world`, poses are given together, and those of static geoms are in the world.
        """
        geoms = tuple(geoms)
        if (self.device, geoms) not in self.lists:
            self.widen(geoms)
            for geom in geoms:
                if self.encoding.description.kind[geom] not in KINDS:
                    raise UnsupportedError(self.encoding.description.refusal(geom))
        if not geoms:
            return
        encoded, slots, words = self._slots(geoms)
        given = {name: value.detach().to(self.device, torch.float32) for name, value in values.items()}
        if in_world and (anchors := self._anchors(geoms)) is not None:
            pos, back = anchors.split([3, 4], -1)
            given |= {
                "pos": rotations.rotate(back, given["pos"] - pos),
                "quat": rotations.multiply(back, given["quat"]),
            }
        if encoded.simulated is None:
            encoded.start_following()
        last, new = encoded.simulated.index_select(1, slots), {}
        rows = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        for name, value in given.items():
            value = value if value.dim() == 3 else value[..., None]
            differs = value.view(torch.int32) != last[..., COLUMNS[name]].view(torch.int32)
            if not rows.is_cpu or differs.any():
                new[name], rows = (value, differs.any(2, keepdim=True)), rows | differs.flatten(1).any(1)
        for name, (value, differs) in new.items():
            store = encoded.values[..., COLUMNS[name]]
            store[:, slots] = torch.where(differs, value, store[:, slots])
            encoded.simulated[..., COLUMNS[name]][:, slots] = value
        if new:
            encoded.refit(words, rows, self.kernel)

    def _anchors(self, geoms: tuple[int, ...]) -> Tensor | None:
        """Their static bodies' positions and inverse rotations, unless all are the world's."""
        key = self.device, geoms, "anchors"
        if key not in self.lists:
            scene = self.encoding.description
            body = scene.body[list(geoms)] * scene.body_static[scene.body[list(geoms)]]
            poses = np.c_[scene.body_pos[body], scene.body_quat[body] * (1, -1, -1, -1)]
            moved = (poses != (0, 0, 0, 1, 0, 0, 0)).any()
            self.keep(key, self.own(torch.from_numpy(poses).float()) if moved else None)
        anchors: Tensor | None = self.lists[key]
        return anchors

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self.frames = {name: self.own(x) if x.device != self.device else x for name, x in self.frames.items()}
        return self

    def stored(self) -> dict[str, Array]:
        """All that `restore` needs."""
        ids = {"geoms": self.geoms, "fields": self.fields, "deformed": self.deformed}
        arrays = {"selected": self.selected} | {name: np.array(geoms, np.int64) for name, geoms in ids.items()}
        if self.device.type == "meta":
            return arrays
        values = np.zeros((self.num_envs, len(self.geoms), layout.VALUE_WORDS), np.float32)
        if self.encoded is not None:
            slots = self.encoded.slot_of[list(self.geoms)]
            values[:, slots >= 0] = self.encoded.values.numpy(force=True)[:, slots[slots >= 0]]
        values[..., layout.VALUE_VISIBLE] *= values[..., layout.VALUE_SHOWN]
        for name, (dtype, tail) in STORED.items():
            arrays[name] = values[..., COLUMNS[name]].astype(dtype).reshape(*values.shape[:2], *tail)
        first = {shape: geom for geom, shape in reversed(self.shape_of.items())}
        arrays |= {f"frame/{name}": table.numpy(force=True).copy() for name, table in self.frames.items()}
        return arrays | {f"shape/{geom}": shape.numbers.numpy(force=True).copy() for shape, geom in first.items()}

    def restore(self, arrays: Mapping[str, Array]) -> None:
        """Shapes and dtypes are checked. An unusable value hides its geom, as it did when it was stored."""
        declared = [
            check_table(f"variables/{name}", arrays[name], ("n",), np.int64) for name in ("geoms", "fields", "deformed")
        ]
        if any(len(np.unique(geoms)) < len(geoms) for geoms in declared):
            raise TorchrayError("a geom is declared variable more than once")
        shown = self.device.type != "meta"
        for name, (dtype, tail) in STORED.items() if shown else ():
            check_table(f"variables/{name}", arrays[name], (self.num_envs, len(declared[0]), *tail), dtype)
        self.widen(*declared)
        scene = self.encoding.description
        for kind, (names, width) in FRAMES.items():
            if f"frame/{kind}" in arrays:
                table = check_table(
                    f"the {kind} frames", arrays[f"frame/{kind}"], (self.num_envs, "n", width), np.float32
                )
                count = len(getattr(scene, names)) if names else 1
                places = check_table(f"the {kind} slots", arrays[f"frame/{kind} slots"], (count,), np.int64)
                check_ids(f"one more than the {kind} slots", places + 1, table.shape[1] + 1)
                self.add_frames(kind, places, torch.tensor(table, device="cpu"))
        if self.encoded is None or not shown:
            return
        for key, numbers in arrays.items():
            if key.startswith("shape/"):
                geom = int(key.removeprefix("shape/"))
                if geom not in self.shape_of:
                    raise TorchrayError(f"geom {geom} has new heights or vertices, and is not declared to")
                table = check_table(f"variables/{key}", numbers, ("rows", *self.shape_of[geom].size), np.float32)
                self.set_shape(geom, None, torch.tensor(table, device="cpu"), by_user=False)
        known = self.encoded.slot_of[declared[0]] >= 0
        encoded, slots, words = self._slots(tuple(declared[0][known].tolist()))
        for name in STORED:
            column = torch.tensor(arrays[name][:, known], dtype=torch.float32, device=self.device)
            encoded.values[..., COLUMNS[name]][:, slots] = column if column.dim() == 3 else column[..., None]
        encoded.refit(words, self._every_row(), self.kernel)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Variables":
        return self

    def __getstate__(self) -> dict[str, Any]:
        # As arrays, because torch.multiprocessing would share tensors with the process that it sends them to.
        own, plain = self.encoded, ("encoding", "num_envs", "followed", "training", "_anchor")
        follows = own is not None and own.simulated is not None and self.device.type != "meta"
        kept = [x.numpy(force=True) for x in (own.values, own.simulated)] if own is not None and follows else None
        return {name: vars(self)[name] for name in plain} | {"arrays": self.stored(), "kept": kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Variables.__init__(self, state["encoding"], state["arrays"]["selected"], state["num_envs"])
        self.to(state["_anchor"].device).train(state["training"]).restore(state["arrays"])
        self.followed = state["followed"]
        if self.encoded is not None and state["kept"]:
            self.encoded.values, self.encoded.simulated = (
                self.own(torch.tensor(x, device="cpu")) for x in state["kept"]
            )
