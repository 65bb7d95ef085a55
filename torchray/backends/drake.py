"""Drake: a `MultibodyPlant`, the geometry in its `SceneGraph`, and one `Context` per environment."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDict
from torch.nn import Module

from torchray import checks
from torchray.backends.differences import Differences, composed, displaced, relative
from torchray.backends.drake_shapes import Shapes
from torchray.backends.host import HostBackend
from torchray.backends.parts import IDENTITY, Body, Change, Geom, Shape, assemble, place_mounts
from torchray.checks import Array
from torchray.errors import TorchrayError, UnsupportedError
from torchray.extras import optional
from torchray.scene.description import KINDS
from torchray.scene.selection import Names

_ROLES = {"perception": "kPerception", "illustration": "kIllustration", "proximity": "kProximity"}
CHANGES = (
    Change("`ChangeShape` to another size", True, ""),
    Change("`ChangeShape` to another pose", True, ""),
    Change("`ChangeShape` to a known mesh", True, "one that some context showed when the backend was made"),
    Change("`ChangeShape` to a new mesh", False, "make the backend afterwards"),
    Change("`ChangeShape` to another kind", False, "a geom has one kind in all environments"),
    Change("`RemoveGeometry`, `RemoveRole`", True, "the geom is hidden there"),
    Change("`RegisterGeometry`, `AssignRole` before the backend is made", True, "it is hidden in the other contexts"),
    Change("`RegisterGeometry`, `AssignRole` afterwards", False, "make the backend afterwards"),
    Change("`SetPoseInParentFrame` of a weld's frame", True, "with the sensors on that body"),
)


class DrakeBackend(HostBackend):
    """`context` is the diagram's or the plant's, or a list of them. The scene is the geometry that has `role`.

    Each context's own shapes and welds are followed. `variable_geoms` vary from the start.
    """

    def __init__(
        self,
        *,
        plant: Any,
        context: Any | Sequence[Any],
        role: str = "perception",
        variable_geoms: Names = (),
        device: torch.device | str = "cpu",
    ) -> None:
        if not isinstance(plant, optional("pydrake.multibody.plant").MultibodyPlant):
            raise TorchrayError(f"plant must be a MultibodyPlant of floats; got {type(plant).__name__}")
        if not plant.is_finalized() or not plant.geometry_source_is_registered():
            raise TorchrayError("plant must have a SceneGraph, as from AddMultibodyPlantSceneGraph, and be finalized")
        self._roles = {name: getattr(optional("pydrake.geometry").Role, word) for name, word in _ROLES.items()}
        self._role = self._roles[checks.choice("role", role, _ROLES)]
        # The given ones own the plant's, so they are kept too.
        self._plant, self._given = plant, list(context) if isinstance(context, Sequence) else [context]
        if not self._given:
            raise TorchrayError("context is an empty list; give one Context per environment")
        self._contexts = [_plant_context(plant, each) for each in self._given]
        self._bodies, parents = _parents_first(plant)
        inspectors = [plant.EvalSceneGraphInspector(each) for each in self._contexts]
        # Each geometry is described as the first context that has it does.
        owners: dict[Any, Any] = {}
        self._shapes, spares = Shapes(), []
        for inspector in inspectors:
            for each in self._geometries(inspector):
                if owners.setdefault(each, inspector) is not inspector and not inspector.IsDeformableGeometry(each):
                    spares.append(self._shapes.of(inspector.GetShape(each)))
        self._ids = {each: geom for geom, each in enumerate(owners)}
        if not self._ids and inspectors[0].num_geometries():
            others = [name for name in _ROLES if name != role]
            raise TorchrayError(f"no geometry has the role {role!r}; pass role={others[0]!r} or {others[1]!r}")
        names = _unique([body.name() for body in self._bodies], [str(body.scoped_name()) for body in self._bodies])
        bodies = [
            Body(name, parent, plant.IsAnchored(body), _pose(plant.EvalBodyPoseInWorld(self._contexts[0], body)))
            for name, parent, body in zip(["world", *names[1:]], parents, self._bodies, strict=True)
        ]
        envs = len(self._contexts)
        scene = assemble(
            bodies, self._geoms(owners, names), envs=envs, variable=variable_geoms, sites={}, spares=spares
        )
        super().__init__(scene, num_envs=envs, device=device)
        self._differences = Differences(scene, np.arange(len(owners)))
        self._values = {name: np.stack([x.numpy()] * envs) for name, x in self._differences.described.items()}
        self._welded = np.flatnonzero(scene.description.body_static)[1:]
        self._welds = np.zeros((envs, len(self._welded), 7))
        # For each context: its geometry's version, its count and the geometries that no version covers.
        self._seen: list[tuple[Any, int, list[Any]] | None] = [None] * envs
        self._transforms: list[list[Any]] = [[None] * len(self._welded) for _ in range(envs)]
        self._stale = True
        self._follow()

    def _geometries(self, inspector: Any) -> list[Any]:
        return [each for each in inspector.GetAllGeometryIds() if inspector.GetProperties(each, self._role) is not None]

    def _geoms(self, owners: dict[Any, Any], body_names: list[str]) -> list[Geom]:
        frames = {self._plant.GetBodyFrameIdIfExists(body.index()): i for i, body in enumerate(self._bodies)}
        geoms = []
        for each, inspector in owners.items():
            name, body = inspector.GetName(each).rpartition("::")[2], frames.get(inspector.GetFrameId(each))
            if inspector.IsDeformableGeometry(each):
                geoms.append(Geom(name, 0, IDENTITY, Shape("deformable")))
            elif body is None:
                geoms.append(Geom(name, 0, IDENTITY, Shape("moved by another system")))
            else:
                pose = _pose(inspector.GetPoseInFrame(each))
                geoms.append(Geom(name, body, pose, self._shapes.of(inspector.GetShape(each))))
        names = _unique([geom.name for geom in geoms], [f"{body_names[geom.body]}::{geom.name}" for geom in geoms])
        return [geom._replace(name=name) for geom, name in zip(geoms, names, strict=True)]

    def _watch_geometry(self, env: int) -> None:
        inspector, seen = self._plant.EvalSceneGraphInspector(self._contexts[env]), self._seen[env]
        version, count = inspector.geometry_version(), inspector.NumGeometriesWithRole(self._role)
        if seen and seen[1] == count and all(version.IsSameAs(seen[0], role) for role in self._roles.values()):
            if not seen[2]:
                return
            if all(map(inspector.GetAllGeometryIds(self._role).__contains__, seen[2])):
                for each in seen[2]:
                    self._read_geometry(env, inspector, each)
                return
        present, self._stale = self._geometries(inspector), True
        self._values["shown"][env] = 0
        for each in present:
            self._read_geometry(env, inspector, each)
        # Without a renderer, Drake does not count changes to geometry that only has the perception role.
        counted = {*inspector.GetAllGeometryIds(self._roles["illustration"])}
        counted.update(inspector.GetAllGeometryIds(self._roles["proximity"]))
        self._seen[env] = copy.copy(version), count, [each for each in present if each not in counted]

    def _read_geometry(self, env: int, inspector: Any, each: Any) -> None:
        scene, geom = self.scene.description, self._ids.get(each)
        if geom is None:
            raise UnsupportedError(
                f"environment {env} has a new geometry, {inspector.GetName(each)!r}; make the backend after adding it"
            )
        if scene.kind[geom] not in KINDS:
            return
        shape, known = self._shapes.of(inspector.GetShape(each)), self.scene.encoding.surface_index
        if shape.kind != scene.kind[geom]:
            raise UnsupportedError(
                f"geom {scene.label(geom)} is no longer a {scene.kind[geom]} in environment {env}; "
                "keep its kind, or give each kind a geometry of its own"
            )
        if shape.surface is not None and shape.surface not in known:
            raise UnsupportedError(
                f"geom {scene.label(geom)} has a new mesh in environment {env}; make the backend after that change"
            )
        pose, surface = _pose(inspector.GetPoseInFrame(each)), 0 if shape.surface is None else known[shape.surface]
        for name, value in {
            "size": shape.size,
            "pos": pose[:3],
            "quat": pose[3:],
            "surface": surface,
            "shown": 1,
        }.items():
            if (self._values[name][env, geom] != np.array(value, np.float32)).any():
                self._values[name][env, geom], self._stale = value, True

    def _watch_welds(self, env: int) -> None:
        for slot, last in enumerate(self._transforms[env]):
            now = self._plant.EvalBodyPoseInWorld(self._contexts[env], self._bodies[self._welded[slot]])
            if last is None or not now.IsExactlyEqualTo(last):
                self._transforms[env][slot], self._welds[env, slot], self._stale = copy.copy(now), _pose(now), True

    def _follow(self) -> None:
        for env in range(self.num_envs):
            self._watch_geometry(env)
            self._watch_welds(env)
        if not self._stale:
            return
        scene, values = self.scene.description, {name: torch.from_numpy(x) for name, x in self._values.items()}
        rest = torch.from_numpy(np.c_[scene.body_pos, scene.body_quat])
        now = rest.repeat(self.num_envs, 1, 1)
        now[:, self._welded] = welds = torch.from_numpy(self._welds)
        self.upload.rest.copy_(now)
        moved = displaced(now, rest)
        if moved.any() or self.scene.variables.frames:  # type: ignore[union-attr]
            place_mounts(self.scene, self._welded, welds)
            local = torch.cat([values["pos"], values["quat"]], -1).double()
            local = torch.where(moved[:, scene.body, None], composed(relative(rest, now)[:, scene.body], local), local)
            values["pos"], values["quat"] = local.split([3, 4], -1)
        self._differences.follow(values)
        self._stale = False

    def poses(self, *modules: Module) -> TensorDict:
        self._follow()
        return super().poses(*modules)

    def read_poses(self, bodies: Array, out: Array) -> None:
        wanted, evaluate = [self._bodies[body] for body in bodies], self._plant.EvalBodyPoseInWorld
        for context, poses in zip(self._contexts, out, strict=True):
            for body, pose in zip(wanted, poses, strict=True):
                placed = evaluate(context, body)
                pose[:3], pose[3:] = placed.translation(), placed.rotation().ToQuaternion().wxyz()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """In Drake all that changes is in a context, so the copy has the same plant, and copies of the contexts."""
        shared = self._plant, self._bodies, self._ids, self._shapes, self._contexts, self._seen
        memo.update({id(part): part for part in shared})
        twin = super().__deepcopy__(memo)
        contexts = [_plant_context(self._plant, each) for each in vars(twin)["_given"]]
        vars(twin).update(_seen=[None] * self.num_envs, _contexts=contexts)
        return twin


def _plant_context(plant: Any, context: Any) -> Any:
    if not isinstance(context, optional("pydrake.systems.framework").Context):
        raise TorchrayError(f"context must be a Context or a list of them; got {type(context).__name__}")
    try:
        try:
            plant.ValidateContext(context)
        except RuntimeError:
            context = plant.GetMyContextFromRoot(context)
        plant.EvalSceneGraphInspector(context)
    except RuntimeError:
        raise TorchrayError(
            "context must come from the diagram that holds the plant and its SceneGraph, "
            "as diagram.CreateDefaultContext() and simulator.get_context() do"
        ) from None
    return context


def _parents_first(plant: Any) -> tuple[list[Any], list[int]]:
    """The bodies and their parents. Drake numbers bodies as they were added, and a joint may point at the world."""
    bodies, parents, placed = [plant.world_body()], [0], {plant.world_body().index()}
    joined: dict[Any, list[Any]] = {}
    for joint in map(plant.get_joint, plant.GetJointIndices()):
        joined.setdefault(joint.parent_body().index(), []).append(joint.child_body())
        joined.setdefault(joint.child_body().index(), []).append(joint.parent_body())
    for parent, body in enumerate(bodies):
        for other in joined.get(body.index(), ()):
            if other.index() not in placed:
                placed.add(other.index())
                bodies.append(other)
                parents.append(parent)
    return bodies, parents


def _unique(short: list[str], long: list[str]) -> list[str]:
    """Short names where they are unambiguous, and else long ones. Where those are not either, none."""
    shorts, longs = Counter(short), Counter(long)
    return [a if shorts[a] == 1 else b if longs[b] == 1 else "" for a, b in zip(short, long, strict=True)]


def _pose(transform: Any) -> Array:
    return np.concatenate([transform.translation(), transform.rotation().ToQuaternion().wxyz()])
