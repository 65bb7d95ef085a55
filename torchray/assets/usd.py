"""USD stages, through usd-core, as they are at their first time code."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchray import limits
from torchray.assets.graph import IDENTITY, UPRIGHT, Document, Node, Options, Shape, affine, mesh, turn
from torchray.assets.triangles import split
from torchray.errors import TorchrayError, UnsupportedError
from torchray.extras import optional
from torchray.files import progress

_AXIAL = ("Cylinder", "Cylinder_1", "Capsule", "Capsule_1")
_MATERIAL = re.compile(r"(?i)\.(mtlx|mdl)@")
_TOPOLOGY = ("points", "faceVertexCounts", "faceVertexIndices", "holeIndices")


def read(file: Path, options: Options) -> Document:
    usd, geom = optional("pxr.Usd"), optional("pxr.UsdGeom")
    try:
        counted: dict[Any, int] = {}  # it keeps the layers open for the stage
        _count_prims(optional("pxr.Sdf").Layer.FindOrOpen(str(file)), "/", counted)
        stage = usd.Stage.Open(str(file))
        # USD keeps a layer while anything refers to it, as a traceback may. Unsaved edits are the user's to keep.
        for layer in stage.GetUsedLayers():
            if layer and not layer.dirty and not layer.anonymous:
                layer.Reload()
    except optional("pxr.Tf").ErrorException as error:
        raise TorchrayError(f"USD cannot open it: {error.args[0].commentary.strip():.300}") from None
    for fault in map(str, stage.GetCompositionErrors()):
        if not _MATERIAL.search(fault):
            remote = " Nothing is fetched from a network." * ("://" in fault)
            raise TorchrayError(f"{' '.join(fault.split()):.600}{remote}")
    reader = _Reader(stage, options.shapes == "collision")
    root = Node(children=reader.children(stage.GetPseudoRoot(), _Inherited()), joints=reader.joints)
    for node in root.children:
        node.name = f"/{node.name}"
    root.children += reader.detached
    scale = geom.GetStageMetersPerUnit(stage) if stage.HasAuthoredMetadata("metersPerUnit") else None
    up = geom.GetStageUpAxis(stage).lower() if stage.HasAuthoredMetadata("upAxis") else None
    return Document(root, scale, up, "/")


def _count_prims(layer: Any, path: str, counted: dict[Any, int]) -> int:
    """Of a prim, with what it refers to. A few references can stand for more prims than USD could ever compose."""
    spec, sdf = layer and layer.GetPrimAtPath(path), optional("pxr.Sdf")
    if not spec or (path != "/" and not spec.active):
        return 0
    if (key := (layer, path)) not in counted:
        counted[key] = 0  # USD reports a cycle itself
        arcs, parts = [], [(layer, str(child.path)) for child in spec.nameChildren]
        if path == "/":
            arcs = [(asset, "/") for asset in layer.subLayerPaths]
        elif spec.hasReferences or spec.hasPayloads:
            listed = *spec.referenceList.GetAddedOrExplicitItems(), *spec.payloadList.GetAddedOrExplicitItems()
            arcs = [(arc.assetPath, str(arc.primPath)) for arc in listed]
        for asset, target in arcs:
            with suppress(optional("pxr.Tf").ErrorException):  # and a layer that it cannot open
                if other := sdf.Layer.FindOrOpenRelativeToLayer(layer, asset) if asset else layer:
                    parts.append((other, target or "/" + other.defaultPrim.lstrip("/")))
        counted[key] = 1 + sum(_count_prims(*part, counted) for part in parts)
        limits.check("with every reference it", counted[key], "nodes of a file")
    return counted[key]


class _Inherited(NamedTuple):
    visible: bool = True
    purpose: str = "default"
    collides: bool = False
    skinned: bool = False


class _Reader:
    def __init__(self, stage: Any, collision: bool) -> None:
        self.usd, self.geom, self.physics = (optional(f"pxr.{name}") for name in ("Usd", "UsdGeom", "UsdPhysics"))
        self.stage, self.collision, self.defined = stage, collision, optional("pxr.Sdf").SpecifierDef
        starts = stage.HasAuthoredTimeCodeRange()
        self.time = self.usd.TimeCode(stage.GetStartTimeCode()) if starts else self.usd.TimeCode.EarliestTime()
        self.joints: list[tuple[str, str]] = []
        self.detached: list[Node] = []  # those that reset the stack of transforms
        self._meshes: dict[Any, Shape | None] = {}
        self._prototypes: dict[Any, list[Node]] = {}
        self._instancers: list[Any] = []

    def value(self, prim: Any, name: str, default: Any = None) -> Any:
        attribute = prim.GetAttribute(name)
        found = attribute.Get(self.time) if attribute else None
        return default if found is None else found

    def children(self, prim: Any, above: _Inherited) -> list[Node]:
        # Not the default predicate, since an instancer's prototypes are often under an "over" or a class.
        prims = prim.GetFilteredChildren(self.usd.TraverseInstanceProxies(self.usd.PrimIsActive))
        nodes = []
        for child in progress(prims, f"prims of {prim.GetPath()}"):
            if child.GetSpecifier() == self.defined:
                node = self.node(child, above)
                if child.IsA(self.geom.Xformable) and self.geom.Xformable(child).GetResetXformStack():
                    if child.IsInstanceProxy() or self._instancers:
                        raise UnsupportedError(f"{child.GetPath()} resets the stack of transforms inside an instance")
                    node.name = str(child.GetPath())
                    self.detached.append(node)
                else:
                    nodes.append(node)
        return nodes

    def node(self, prim: Any, above: _Inherited) -> Node:
        node, purpose, schemas = Node(prim.GetName()), prim.GetAttribute("purpose"), prim.GetAppliedSchemas()
        state = _Inherited(
            above.visible and self.value(prim, "visibility") != "invisible",
            purpose.Get() if purpose and purpose.HasAuthoredValue() else above.purpose,
            self.value(prim, "physics:collisionEnabled") if "PhysicsCollisionAPI" in schemas else above.collides,
            above.skinned or prim.GetTypeName() == "SkelRoot",
        )
        node.is_body = "PhysicsRigidBodyAPI" in schemas and self.value(prim, "physics:rigidBodyEnabled")
        if prim.IsA(self.geom.Xformable):
            node.matrix = np.array(self.geom.Xformable(prim).GetLocalTransformation(self.time)).T
        is_shown = state.collides if self.collision else state.visible and state.purpose in ("default", "render")
        if prim.IsA(self.geom.Gprim) and is_shown:
            node.children.append(self._shape(prim, state))
        elif prim.IsA(self.physics.Joint):
            ends = [prim.GetRelationship(f"physics:body{end}").GetTargets() for end in "01"]
            self.joints += [(str(ends[0][0]), str(ends[1][0]))] if all(ends) else []
        if prim.IsA(self.geom.PointInstancer):
            node.children += self._instances(prim, state)
        elif prim.IsInstance():
            key = prim.GetPrototype().GetPath(), state
            if key not in self._prototypes:
                self._prototypes[key] = self.children(prim, state)
            node.children += self._prototypes[key]
        else:
            node.children += self.children(prim, state)
        return node

    def _instances(self, prim: Any, state: _Inherited) -> list[Node]:
        if prim in self._instancers:
            raise TorchrayError(f"the point instancer {prim.GetPath()} is in its own prototype")
        instancer, chosen = self.geom.PointInstancer(prim), self.value(prim, "protoIndices", ())
        limits.check(f"the point instancer {prim.GetPath()}", len(chosen), "geoms")
        if not len(chosen):
            return []
        targets = [self.stage.GetPrimAtPath(path) for path in instancer.GetPrototypesRel().GetTargets()]
        positions, scales = (np.array(self.value(prim, name, ()), float) for name in ("positions", "scales"))
        # USD's own matrices keep the error of half-precision quaternions, which would stretch each copy differently.
        quats = np.array(self.value(prim, "orientationsf") or self.value(prim, "orientations", ()), float)
        fits = len(positions) == len(chosen) and {len(scales), len(quats)} <= {0, len(chosen)}
        if not fits or not all(targets) or not 0 <= min(chosen) <= max(chosen) < len(targets):
            raise TorchrayError(f"the point instancer {prim.GetPath()} lacks a prototype, or values for an instance")
        self._instancers.append(prim)
        prototypes = [[self.node(target, state)] for target in targets]
        self._instancers.pop()
        matrices = np.tile(IDENTITY, (len(chosen), 1, 1))
        matrices[:, :3, :3] = turn(np.roll(quats, 1, 1)) if len(quats) else np.eye(3)
        matrices[:, :3, :3] *= scales[:, None] if len(scales) else 1
        matrices[:, :3, 3] = positions
        shown = instancer.ComputeMaskAtTime(self.time) or [True] * len(chosen)
        return [Node(str(i), matrices[i], children=prototypes[index]) for i, index in enumerate(chosen) if shown[i]]

    def _shape(self, prim: Any, state: _Inherited) -> Node:
        kind = prim.GetTypeName()
        if state.skinned and any(self.value(prim, name) for name in ("primvars:skel:jointIndices", "skel:blendShapes")):
            return Node(shape=Shape("skinned mesh"))
        if kind == "Mesh":
            return Node(shape=self._mesh(prim))
        if kind == "Cube":
            return Node(shape=Shape("box", [self.value(prim, "size") / 2] * 3))
        if kind == "Sphere":
            return Node(shape=Shape("sphere", [self.value(prim, "radius")] * 3))
        if kind not in (*_AXIAL, "Plane"):
            return Node(shape=Shape(kind))
        axis = self.value(prim, "axis").lower()
        # A plane across x has its width along z.
        along = affine([[0, 0, 1], [0, 1, 0], [-1, 0, 0]] if axis == "x" else UPRIGHT[axis].T)
        if kind == "Plane":
            sides = (0, 0) if self.collision else (self.value(prim, "width") / 2, self.value(prim, "length") / 2)
            return Node(matrix=along, shape=Shape("plane", (*sides, 0)))
        radii = {self.value(prim, name) for name in (("radiusTop", "radiusBottom") if "_" in kind else ("radius",))}
        kind = "tapered " * (len(radii) > 1) + kind.removesuffix("_1").lower()
        return Node(matrix=along, shape=Shape(kind, (radii.pop(), self.value(prim, "height") / 2, 0)))

    def _mesh(self, prim: Any) -> Shape | None:
        """Prims share a mesh if their values come from the same place, as those of references do."""
        stacks = [prim.GetAttribute(name).GetPropertyStack(self.time) for name in _TOPOLOGY]
        is_left = self.value(prim, "orientation") == "leftHanded"
        key = is_left, *(tuple((spec.layer.identifier, spec.path) for spec in stack) for stack in stacks)
        if key not in self._meshes:
            values = [self.value(prim, name, ()) for name in _TOPOLOGY]
            limits.check(str(prim.GetPath()), len(values[0]), "vertices")
            limits.check(str(prim.GetPath()), len(values[1]), "triangles")
            points, (counts, corners, holes) = np.array(values[0], float), (np.array(x, np.int64) for x in values[1:])
            if counts.sum() != len(corners) or counts.min(initial=0) < 0:
                raise TorchrayError(f"the faceVertexCounts of {prim.GetPath()} do not fit its faceVertexIndices")
            kept = (counts > 2) & ~np.isin(np.arange(len(counts)), holes)
            faces = split(points.reshape(-1, 3), counts[kept], corners[np.repeat(kept, counts)])
            name = stacks[0][0].path.GetPrimPath().name if stacks[0] else ""
            self._meshes[key] = mesh(name, points, faces[:, ::-1] if is_left else faces)
        return self._meshes[key]
