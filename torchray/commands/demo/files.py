"""Users' files as MuJoCo specs, which is how the commands pose and step them."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
import torch

from torchray import rotations
from torchray.assets import formats
from torchray.assets.graph import turn, unique
from torchray.assets.urdf import Robot
from torchray.errors import TorchrayError
from torchray.files import reading
from torchray.scene import HeightField, Mesh, Scene
from torchray.scene.description import KINDS
from torchray.scene.model_files import is_urdf
from torchray.scene.urdf_spec import fill_mesh

SCENE_PREFIX = "scene/"
_OPTIONS = ("scale", "up", "shapes", "folders")
# Nothing that is added has a mass or collides, whatever the model's own defaults are.
_PLAIN = {"group": 0, "rgba": [0.5, 0.5, 0.5, 1], "material": "", "meshname": "", "contype": 0, "conaffinity": 0}


@dataclass
class Sources:
    """The command line's files, and how to read them."""

    model: Path | None = None
    scene: Path | None = None
    scale: float | None = None
    up: str | None = None
    shapes: str | None = None
    folders: list[str] | None = None
    left_out: dict[Path, list[str]] = field(default_factory=dict)  # the geoms that cannot be cast

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Sources":
        sources = cls(**{name: options[name] for name in ("model", "scene", *_OPTIONS)})
        if (
            sources.scene is None
            and not is_urdf(sources.model)
            and sources.is_for_mujoco
            and any(options[name] for name in _OPTIONS)
        ):
            raise TorchrayError("--scale, --up, --shapes and --folders are for --scene, or a model that is not MJCF")
        return sources

    def options(self, file: Path) -> dict[str, Any]:
        """For `Scene.from_file`. The unit and the axis are for the files that have none, or else for the scene."""
        bare = [each for each in (self.model, self.scene) if each and each.suffix.lower() in (".obj", ".stl", ".ply")]
        names = _OPTIONS if file in bare or (not bare and self.scene in (None, file)) else ("shapes", "folders")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def read(self, file: Path) -> Scene:
        scene = Scene.from_file(file, static=file is self.scene, **self.options(file))
        others = {name: kind for name, kind in zip(scene.geom_names, scene.kind, strict=True) if kind not in KINDS}
        if others:
            listed = ", ".join(f"{name!r} ({kind})" for name, kind in others.items())
            warnings.warn(f"left out of {file}, since torchray cannot cast them: {listed:.2000}", stacklevel=1)
        self.left_out[file] = list(others)
        return scene

    @property
    def is_for_mujoco(self) -> bool:
        if self.model is None or self.model.suffix.lower() not in formats.READERS:
            return True
        if not is_urdf(self.model) or set(self.options(self.model)) - {"folders"}:
            return False
        with reading(self.model) as file:
            robot = Robot(file)
        # MuJoCo would drop the only shapes that it has.
        return robot.has("collision") or not robot.has("visual") or robot.compiler.get("discardvisual") == "false"


def add_scene(spec: Any, scene: Scene, prefix: str = "", world: Any = None) -> None:
    """Each tree of moving bodies is rigid and weightless, on a free joint."""
    tables, bodies, assets = scene.description, [world or spec.worldbody], dict[Any, str]()
    places, turns = (torch.from_numpy(part) for part in (tables.body_pos, tables.body_quat))
    back = rotations.conjugate(turns[tables.body_parent])
    pos, quat = (
        rotations.rotate(back, places - places[tables.body_parent]).numpy(),
        rotations.multiply(back, turns).numpy(),
    )
    for body, parent in list(enumerate(tables.body_parent))[1:]:
        bodies.append(bodies[parent].add_body(name=tables.body_names[body], pos=pos[body], quat=quat[body]))
        if not parent and not tables.body_static[body]:
            bodies[-1].add_freejoint()
            bodies[-1].explicitinertial, bodies[-1].ipos, bodies[-1].gravcomp = True, (0, 0, 0), 1
            bodies[-1].mass, bodies[-1].inertia = 1, (1, 1, 1)
    taken = [mesh.name for mesh in spec.meshes]
    names = unique([*taken, *(mesh.name or "mesh" for mesh in scene.meshes)])[len(taken) :]
    for mesh, name in zip(scene.meshes, names, strict=True):
        fill_mesh(added := spec.add_mesh(name=name), mesh.vertices.numpy(), mesh.faces.numpy())
        added.scale, assets[mesh] = (1, 1, 1), name
    for geom, (kind, surface) in enumerate(zip(scene.kind, scene.surface, strict=True)):
        if kind not in KINDS:
            continue
        name, place = prefix + scene.geom_names[geom], tables.pos[geom]
        shape: dict[str, Any] = {"size": tables.size[geom] + (0, 0, kind == "plane")}
        if isinstance(surface, Mesh):
            shape = {"meshname": assets[surface]}
        elif isinstance(surface, HeightField):
            # MuJoCo scales heights to span from 0 to the elevation.
            heights, shape = surface.heights.numpy(), {"hfieldname": name}
            (rows, columns), low = heights.shape, float(heights.min())
            size = (*surface.half_size, float(np.ptp(heights)) or 1, surface.base + max(low, 0))
            spec.add_hfield(name=name, nrow=rows, ncol=columns, size=size, userdata=heights.ravel())
            place = place + low * turn(tables.quat[geom])[:, 2]
        own = {"name": name, "type": getattr(mujoco.mjtGeom, f"mjGEOM_{kind.upper()}"), "mass": 0}
        pose = {"pos": place, "quat": tables.quat[geom], "fromto": [np.nan] * 6}
        bodies[tables.body[geom]].add_geom(**_PLAIN | own | pose | shape)
