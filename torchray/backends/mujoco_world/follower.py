"""Finds what differs from the baseline, makes that alone variable, and refuses what it cannot follow."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from torchray.backends.mujoco_world import writing
from torchray.backends.mujoco_world.baseline import NO_GEOM, Baseline, Read
from torchray.backends.mujoco_world.fields import FIELDS, REFUSED, verdict
from torchray.checks import Array
from torchray.errors import UnsupportedError
from torchray.scene import Scene
from torchray.scene.description import KINDS
from torchray.scene.encoding import Encoding
from torchray.scene.selection import Names, matching
from torchray.scene.variables import Variables

FRAMES = ("body", "site", "camera", "lens")


class Follower:
    """Makes a backend's `scene`. Show it the arrays with `look` or `notice`, and then `write` them into the scene."""

    def __init__(self, baseline: Baseline, read: Read, envs: int, hints: Names) -> None:
        self.baseline, scene = baseline, baseline.description
        spans = {name: span.numpy(force=True) for name, span in baseline.spans(read, baseline.ids).items()}
        hinted, geoms = matching("geom", hints, scene.geom_names), len(baseline.kinds)
        selected = baseline.visible | hinted
        selected[:geoms] |= baseline.alphas(spans)[1]
        variables = Variables(Encoding(scene), selected, envs)
        variables.followed, self.scene = True, Scene(variables.encoding, selected, variables)
        # A native backend's rays read the geoms for themselves.
        self._castable = np.isin(scene.kind, KINDS) & selected & (scene.native is None)
        if scene.native is None:
            variables.widen(np.flatnonzero(hinted & self._castable), deformed=scene.flexes)
        self._shown_by = {i: scene.surface.index(x) for i, x in enumerate(scene.fields) if x in scene.surface}
        self._spans: dict[str, Array] = {}
        self._refused: dict[str, Array] = {}
        self.followed: dict[str, Array] = dict.fromkeys((*FRAMES, "hfield"), np.zeros(0, int))
        self._writer = writing.Writer(baseline)
        self.notice(spans)

    @property
    def variables(self) -> Variables:
        assert self.scene.variables is not None
        return self.scene.variables

    def look(self, read: Read, names: Iterable[str]) -> None:
        """Compare these fields now, which waits for their device."""
        self.notice({name: span.numpy(force=True) for name, span in self.baseline.spans(read, names).items()})

    def notice(self, spans: Mapping[str, Array], late: str = "") -> None:
        """Take up what differs in these `Baseline.spans`. `late` says why readings have been taken since."""
        baseline, changed = self.baseline, {}
        for name, whole in spans.items():
            span = baseline.narrowed(name, whole)
            if name not in self._spans or span.tobytes() != self._spans[name].tobytes():
                changed[name] = span.copy()
        found: list[tuple[str, str, Array]] = []
        for name, span in changed.items():
            found += self._sort(name, span) if FIELDS[name].owner != "alpha" else []
        if alphas := [name for name in changed if FIELDS[name].owner == "alpha"]:
            hides, shows = baseline.alphas(self._spans | changed)
            visible, selected = baseline.visible[: len(hides)], self.scene.selection[: len(hides)]
            found.append((alphas[0], "geom", np.flatnonzero(np.where(visible, hides, shows))))
            self._refused["geom_rgba"] = np.flatnonzero(shows & ~selected)
        new = self._take_up(found)
        self._spans |= changed
        self._refused = {name: ids for name, ids in self._refused.items() if len(ids)}
        for name, owner, ids in new if late else ():
            for index in ids[self._in_use(owner, ids)][:1].tolist():
                raise UnsupportedError(
                    f"{name} of {self._label(owner, index)} has changed, and readings since then missed it, because "
                    f"{late}. It is followed from now on. To miss none, make such a change before the first step"
                    + (", or name the geom in variable_geoms" if owner == "geom" else "")
                )

    def _sort(self, name: str, span: Array) -> list[tuple[str, str, Array]]:
        """Keeps what is refused of one field. Returns what is to be followed, as the field, an owner and ids."""
        baseline, owner = self.baseline, FIELDS[name].owner
        ids = baseline.differing(name, span)
        if verdict(name, baseline.backend) == REFUSED:
            self._refused[name] = ids
            return [(name, "geom", np.flatnonzero(span[-1] == NO_GEOM))] if name == "geom_type" else []
        if owner == "hfield":
            self._refused[name] = np.setdiff1d(ids, list(self._shown_by))
            return [(name, owner, np.setdiff1d(ids, self._refused[name]))]
        if owner == "body" and not baseline.places_once:
            return [(name, owner, ids), (name, "geom", np.flatnonzero(np.isin(baseline.description.body, ids)))]
        return [(name, owner, ids)]

    def _take_up(self, found: list[tuple[str, str, Array]]) -> list[tuple[str, str, Array]]:
        """Returns those that are new."""
        new, variables = [], self.variables
        for name, owner, ids in found:
            known = variables.geoms if owner == "geom" else self.followed[owner]
            if len(ids) and len(more := np.setdiff1d(ids[self._castable[ids]] if owner == "geom" else ids, known)):
                new.append((name, owner, more))
        for name, owner, ids in new:
            variables.refuse_if_captured(f"{name} of {self._label(owner, ids[0])} now varies")
        if new:
            geoms = [geom for _, owner, ids in new if owner == "geom" for geom in ids]
            variables.widen(geoms, [self._shown_by[i] for _, owner, ids in new if owner == "hfield" for i in ids])
        for _, owner, ids in new:
            if owner != "geom":
                self.followed[owner] = np.union1d(self.followed[owner], ids)
        return new

    def expect(self, names: Iterable[str]) -> None:
        """Follow what commonly varies in these fields before it does: geoms that move, and the sensors' frames."""
        baseline, found = self.baseline, []
        for name in names:
            owner, ids = FIELDS[name].owner, baseline.ids[name]
            if verdict(name, baseline.backend) != REFUSED and owner in ("geom", "alpha"):
                ids = np.flatnonzero(~baseline.static) if owner == "alpha" else ids[~baseline.static[ids]]
                found.append((name, "geom", ids))
            elif verdict(name, baseline.backend) != REFUSED and owner in FRAMES:
                found.append((name, owner, ids[self._in_use(owner, ids)]))
        self._take_up(found)

    def check(self) -> None:
        """Raises for a change that is not followed, if a sensor that exists could tell."""
        for name, ids in self._refused.items():
            owner = FIELDS[name].owner
            anywhere = name in ("geom_group", "geom_rgba", "flex_group") or owner == "tree"
            for index in ids[np.full(len(ids), bool(self.variables.worlds)) if anywhere else self._in_use(owner, ids)]:
                self._refuse(name, owner, int(index))

    def _refuse(self, name: str, owner: str, index: int) -> NoReturn:
        if owner == "alpha":
            hint = "name it in variable_geoms" if self.baseline.description.native is None else "let it start visible"
            raise UnsupportedError(
                f"{self._label('geom', index)} had an alpha of 0 when the backend was created, so it is in no "
                f"selection, and geom_rgba, geom_matid or mat_rgba now shows it; {hint}"
            )
        if name == "hfield_data" and verdict(name, self.baseline.backend) != REFUSED:
            raise UnsupportedError(
                "hfield_data has changed for a height field that no geom of the first model showed when the backend "
                "was created; only those take new heights. Add a field for each terrain, and choose with geom_dataid"
            )
        raise UnsupportedError(
            f"{name} of {self._label(owner, index)} differs from that of the model that the scene was made from, and "
            f"the backend {self.baseline.backend!r} cannot follow {name}; have it alike in all environments, and "
            "create the backend and its sensors after changing it"
        )

    def _in_use(self, owner: str, ids: Array) -> Array:
        """Whether a sensor that exists sees each of these, or is mounted on it."""
        baseline, worlds = self.baseline, list(self.variables.worlds)
        if owner in FRAMES:
            used = [index for world in worlds for kind, index in world.frames_read if kind == owner]
            return np.isin(ids, writing.frame_ids(baseline, owner)[np.array(used, int)])
        seen = np.logical_or.reduce([np.zeros_like(self.scene.selection), *(w.scene.selection for w in worlds)])
        if owner == "geom":
            return np.isin(ids, np.flatnonzero(seen))
        if owner == "flex":
            return np.full(len(ids), seen[len(baseline.kinds) :].any())
        showing = baseline.ids.get("geom_dataid", np.zeros(0, int))
        low, high = self._spans.get("geom_dataid", np.zeros((1, 0, 1)))[[0, -1]][
            :, seen[showing] & (baseline.kinds[showing] == owner)
        ]
        used_assets: Array = ((low <= ids) & (ids <= high)).any(0)
        return used_assets

    def _label(self, owner: str, index: int) -> str:
        scene = self.baseline.description
        if owner == "geom":
            return f"geom {scene.label(index)}"
        if owner in ("body", "tree"):
            return f"body {scene.body_names[index] or int(index)!r}"
        if owner in FRAMES:
            names = list(scene.sites if owner == "site" else scene.cameras)
            name = names[np.searchsorted(writing.frame_ids(self.baseline, owner), index)]
            return f"{'site' if owner == 'site' else 'camera'} {name!r}"
        if owner == "flex":
            return f"a flex ({', '.join(map(scene.label, scene.flexes))})"
        surface = (scene.meshes if owner == "mesh" else scene.fields)[index]
        shown = f", which geom {scene.label(scene.surface.index(surface))} shows," if surface in scene.surface else ""
        return f"{owner} {index}{shown}"

    def write(self, read: Read, rest: Tensor | None = None) -> None:
        """Geoms and frames. `rest` [envs, bodies, 7] gets the poses of the static bodies that have moved."""
        self._writer.geoms(self.variables, read)
        for owner in FRAMES:
            if len(self.followed[owner]):
                poses = self._writer.frames(self.variables, read, owner, self.followed[owner])
                if owner == "body" and rest is not None:
                    rest[:, torch.from_numpy(self.followed[owner])] = poses.to(rest.device)

    def write_heights(self, field: int, rows: Any, heights: Any) -> None:
        """For one of `followed["hfield"]`."""
        self.variables.set_shape(self._shown_by[field], rows, heights, by_user=False)

    def write_flexes(self, vertices: Tensor) -> None:
        """From flexvert_xpos, [envs, vertices, 3]."""
        variables, start = self.variables, 0
        for geom in variables.deformed:
            count = variables.shape_of[geom].size[0]
            variables.set_shape(geom, None, vertices[:, start : start + count], by_user=False)
            start += count
