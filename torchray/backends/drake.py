"""Drake: a `MultibodyPlant`, the geometry in its `SceneGraph`, and one `Context` per environment."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchray import checks
from torchray.backends.drake_shapes import Shapes, primitive
from torchray.backends.host import HostBackend
from torchray.backends.parts import IDENTITY, Body, Geom, Shape, assemble
from torchray.checks import Array
from torchray.errors import TorchrayError, UnsupportedError
from torchray.extras import optional
from torchray.scene.selection import Names

_ROLES = {"perception": "kPerception", "illustration": "kIllustration", "proximity": "kProximity"}


class DrakeBackend(HostBackend):
    """`context` is the diagram's or the plant's, or a list of them. The scene is the geometry that has `role`.

    The sizes of `variable_geoms` follow each context's own shapes.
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
        self._role = getattr(optional("pydrake.geometry").Role, _ROLES[checks.choice("role", role, _ROLES)])
        # The given ones own the plant's, so they are kept too.
        self._plant, self._given = plant, list(context) if isinstance(context, Sequence) else [context]
        if not self._given:
            raise TorchrayError("context is an empty list; give one Context per environment")
        self._contexts = [_plant_context(plant, each) for each in self._given]
        self._bodies, parents = _parents_first(plant)
        inspector = plant.EvalSceneGraphInspector(self._contexts[0])
        self._ids = self._geometries(inspector)
        if not self._ids and inspector.num_geometries():
            others = [name for name in _ROLES if name != role]
            raise TorchrayError(f"no geometry has the role {role!r}; pass role={others[0]!r} or {others[1]!r}")
        names = _unique([body.name() for body in self._bodies], [str(body.scoped_name()) for body in self._bodies])
        bodies = [
            Body(name, parent, plant.IsAnchored(body), _pose(plant.EvalBodyPoseInWorld(self._contexts[0], body)))
            for name, parent, body in zip(["world", *names[1:]], parents, self._bodies, strict=True)
        ]
        envs = len(self._contexts)
        scene = assemble(bodies, self._geoms(inspector, names), envs=envs, variable=variable_geoms, sites={})
        super().__init__(scene, num_envs=envs, device=device)
        for env in range(1, envs):
            self._check_alike(env)

    def _geometries(self, inspector: Any) -> list[Any]:
        return [each for each in inspector.GetAllGeometryIds() if inspector.GetProperties(each, self._role) is not None]

    def _geoms(self, inspector: Any, body_names: list[str]) -> list[Geom]:
        frames = {self._plant.GetBodyFrameIdIfExists(body.index()): i for i, body in enumerate(self._bodies)}
        shapes, geoms = Shapes(), []
        for each in self._ids:
            name, body = inspector.GetName(each).rpartition("::")[2], frames.get(inspector.GetFrameId(each))
            if inspector.IsDeformableGeometry(each):
                geoms.append(Geom(name, 0, IDENTITY, Shape("deformable")))
            elif body is None:
                geoms.append(Geom(name, 0, IDENTITY, Shape("moved by another system")))
            else:
                pose = _pose(inspector.GetPoseInFrame(each))
                geoms.append(Geom(name, body, pose, shapes.of(inspector.GetShape(each))))
        names = _unique([geom.name for geom in geoms], [f"{body_names[geom.body]}::{geom.name}" for geom in geoms])
        return [geom._replace(name=name) for geom, name in zip(geoms, names, strict=True)]

    def _check_alike(self, env: int) -> None:
        scene, contexts = self.scene.description, (self._contexts[0], self._contexts[env])
        first, other = map(self._plant.EvalSceneGraphInspector, contexts)

        def refuse(what: str) -> TorchrayError:
            return TorchrayError(
                f"the contexts of environments 0 and {env} differ in {what}; "
                "only the sizes of the geoms named in variable_geoms may differ"
            )

        if self._geometries(other) != self._ids:
            raise refuse("which geometries they have")
        for geom, each in enumerate(self._ids):
            sized = geom in self._sized and primitive(first.GetShape(each)) is not None
            if not sized and repr(first.GetShape(each)) != repr(other.GetShape(each)):
                raise refuse(f"the shape of {scene.label(geom)}")
            rigid = not first.IsDeformableGeometry(each)
            if rigid and not first.GetPoseInFrame(each).IsExactlyEqualTo(other.GetPoseInFrame(each)):
                raise refuse(f"the pose of {scene.label(geom)}")
        for body in np.flatnonzero(scene.body_static):
            here, there = (self._plant.EvalBodyPoseInWorld(context, self._bodies[body]) for context in contexts)
            if not here.IsExactlyEqualTo(there):
                raise refuse(f"where {scene.body_names[body]!r} is welded")

    def read_poses(self, bodies: Array, out: Array) -> None:
        wanted, evaluate = [self._bodies[body] for body in bodies], self._plant.EvalBodyPoseInWorld
        for context, poses in zip(self._contexts, out, strict=True):
            for body, pose in zip(wanted, poses, strict=True):
                placed = evaluate(context, body)
                pose[:3], pose[3:] = placed.translation(), placed.rotation().ToQuaternion().wxyz()

    def read_sizes(self, geoms: Array, out: Array) -> None:
        scene = self.scene.description
        for env, context in enumerate(self._contexts):
            inspector = self._plant.EvalSceneGraphInspector(context)
            for slot, geom in enumerate(geoms):
                shape = primitive(inspector.GetShape(self._ids[geom]))
                if (shape.kind if shape else "mesh") != scene.kind[geom]:
                    raise UnsupportedError(
                        f"geom {scene.label(geom)} is no longer a {scene.kind[geom]} in environment {env}; "
                        "only sizes are followed, so keep its kind"
                    )
                out[env, slot] = shape.size if shape else 0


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
