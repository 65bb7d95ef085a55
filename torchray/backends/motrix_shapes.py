"""Motrix's geoms, as its renderer shows them or as its physics touches them."""

from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchray import rotations
from torchray.assets import mesh_files
from torchray.assets.triangles import Triangles, joined, transformed, triangulate
from torchray.backends.parts import FROM_XYZW, Body, Geom, Shape
from torchray.checks import Array
from torchray.errors import TorchrayError
from torchray.extras import optional
from torchray.scene import HeightField, Mesh

PRIMITIVES = {
    "Sphere": "sphere",
    "Capsule": "capsule",
    "Ellipsoid": "ellipsoid",
    "Cylinder": "cylinder",
    "Cuboid": "box",
}
# Motrix drops the base of an MJCF height field, and torchray's must have one.
FIELD_BASE = 1e-3


def body_id(link: Any) -> int:
    return 0 if link is None else int(link.index) + 1


def is_welded(link: Any) -> bool:
    """To its parent, or to the world."""
    return not link.num_joints and (
        link.parent is not None or not (link.body.is_mocap or link.body.floatingbase is not None)
    )


def _collider_frame(link: Any, bodies: list[Body]) -> Tensor:
    """In the link. Motrix merges welded links, and places their colliders in the one that carries them all."""
    carrier = link
    while carrier is not None and is_welded(carrier):
        carrier = carrier.parent
    own, carrying = (torch.tensor(bodies[body_id(each)].pose, dtype=torch.float64) for each in (link, carrier))
    back = rotations.conjugate(rotations.normalise(own[3:]))
    return torch.cat([rotations.rotate(back, carrying[:3] - own[:3]), rotations.multiply(back, carrying[3:])])


def describe_geoms(
    model: Any, world: Any, bodies: list[Body], *, visual: bool
) -> tuple[list[Geom], dict[int, list[Shape]]]:
    """The geoms; and for those with a set of mesh variants, its meshes."""
    geoms, shapes = model.geoms, _Shapes(model, world)
    specs: list[Any] = [None] * len(geoms) if world is None else list(_specs(world))
    if world is not None and [spec.name for spec in specs] != model.geom_names:
        raise TorchrayError("world and model have different geoms; pass the world whose build() gave the model")
    described: list[Geom] = []
    variants = {}
    for geom, spec in zip(geoms, specs, strict=True):
        visible = _is_shown(spec, world) if visual else not geom.visual_only
        shape = shapes.of(geom, visual=visual) if visible else Shape("unseen")
        if shape.kind == "mesh" and geom.mesh_variant_set is not None:
            names = model.mesh_variant_sets[geom.mesh_variant_set]
            variants[len(described)] = [shapes.shown(geom, name) for name in names]
            shape = next((other for other in variants[len(described)] if other.kind != "mesh"), shape)
        is_hull = shape.kind == "mesh" and not visual
        pose = _collider_frame(geom.link, bodies).numpy() if is_hull else geom.local_pose[FROM_XYZW]
        group = 0 if spec is None else spec.visual.group
        described.append(Geom(geom.name or "", body_id(geom.link), pose, shape, group, visible))
    return described, variants


def _specs(world: Any) -> Iterator[Any]:
    """The world's geoms, in the order that building gives them."""
    yield from world.hierarchy.geoms
    pending = [body.link for body in reversed(world.hierarchy.bodies)]
    while pending:
        link = pending.pop()
        yield from link.geoms
        pending += reversed(link.children)


def _is_shown(spec: Any, world: Any) -> bool:
    material = world.assets.materials.get(spec.visual.material)
    colour = spec.visual.color if material is None else material.color
    return colour is None or bool(colour[3] != 0)


class _Shapes:
    """Geoms that show one asset share one surface."""

    def __init__(self, model: Any, world: Any) -> None:
        self._model, self._world = model, world
        self._field, self._asset, self._cooked = cache(self._read_field), cache(self._read_asset), cache(self._join)

    def of(self, geom: Any, *, visual: bool) -> Shape:
        kind = str(geom.shape).removeprefix("Shape.")
        if geom.mesh_variant_set is not None and not (visual and kind == "Mesh"):
            return Shape("mesh variant set")
        if kind in PRIMITIVES:
            return Shape(PRIMITIVES[kind], tuple(geom.size.tolist()))
        if kind in ("Plane", "InfinitePlane"):
            # Every plane collides as an endless one.
            return Shape("plane", (*geom.size[:2].tolist(), 0)) if visual and kind == "Plane" else Shape("plane")
        if kind == "HField":
            return self._field(geom.hfield.index)
        if kind != "Mesh":
            return Shape(kind.lower())
        if visual:
            return self.shown(geom, geom.mesh_name)
        colliders = [self._colliders[index] for index in self._model.low.get_collider_indices(geom.index)]
        if any(collider.shape != int(geom.shape) for collider in colliders):
            return Shape("sdf")
        return self._cooked(tuple(map(_placement, colliders)))

    def shown(self, geom: Any, mesh: str) -> Shape:
        linear = np.eye(3) if geom.mesh_transform is None else geom.mesh_transform
        return self._asset(mesh, tuple(linear.ravel().tolist()))

    @cached_property
    def _colliders(self) -> Any:
        return self._model.low.colliders

    @cached_property
    def _hulls(self) -> Any:
        return self._model.low.convex_hulls

    def _read_field(self, index: int) -> Shape:
        field = self._model.get_hfield(index)
        return Shape("hfield", surface=HeightField(field.height_matrix, half_size=field.bound[3:5], base=FIELD_BASE))

    def _join(self, placements: tuple[tuple[Any, ...], ...]) -> Shape:
        """A decomposed mesh has several hulls."""
        return Shape("mesh", surface=Mesh(*joined(_placed(self._hulls, *each) for each in placements)))

    def _read_asset(self, name: str, linear: tuple[float, ...]) -> Shape:
        asset = self._world.assets.meshes[name]
        source = asset.source.value
        if asset.source.variant == "buffer":
            vertices, faces = np.array(source["data"].vertices, float), source["data"].triangles
            triangles = _hull_of(vertices) if faces is None or not len(faces) else (vertices, np.array(faces))
        else:
            file = Path(self._world.source_path or "").parent / source["path"]
            if source["using_meshes"]:
                return Shape("part of a mesh file")
            if file.suffix.lower() not in (".obj", ".stl"):
                return Shape(f"{file.suffix.lower()} mesh")
            triangles = mesh_files.read_triangles(file)
        offset = asset.transform.translation
        triangles = transformed(*triangles, _matrix(asset.transform.linear), 0.0 if offset is None else offset)
        return Shape("mesh", surface=Mesh(*transformed(*triangles, np.reshape(linear, (3, 3)))))


def _matrix(linear: Any) -> Array:
    if linear is None:
        return np.eye(3)
    return np.diag(linear.value) if linear.variant == "scale" else np.array(linear.value)


def _placement(collider: Any) -> tuple[Any, ...]:
    return collider.asset_index, *map(tuple, (collider.mesh_scale, collider.translation, collider.rotation))


def _placed(hulls: Any, index: int, scale: Any, pos: Any, xyzw: Any) -> Triangles:
    hull, turn = hulls[index], rotations.matrix(torch.from_numpy(np.roll(xyzw, 1))).numpy()
    vertices, polygons = np.array(hull.points), np.split(hull.face_vertex_indices, hull.face_indices_start[1:])
    return transformed(vertices, triangulate(vertices, polygons), turn * scale, pos)


def _hull_of(points: Array) -> Triangles:
    """Motrix builds hulls only for colliders, so the points become one."""
    listed = " ".join(map(str, points.ravel().tolist()))
    geom = '<worldbody><geom type="mesh" mesh="m"/></worldbody>'
    xml = f'<mujoco><asset><mesh name="m" vertex="{listed}"/></asset>{geom}</mujoco>'
    low = optional("motrixsim").msd.from_str(xml).build().low
    return _placed(low.convex_hulls, *_placement(low.colliders[0]))
