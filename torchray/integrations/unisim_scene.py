"""UniSim's descriptions of geometry as a `Scene`, for its ray caster and for UniLab's term."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from torchray.checks import Array
from torchray.errors import TorchrayError, UnsupportedError
from torchray.scene import Scene
from torchray.scene.description import Attachment
from torchray.scene.encoding import Encoding
from torchray.scene.selection import Names, matching
from torchray.scene.surfaces import Mesh

# Each value of a variable geom: UniSim's field, and its shape and dtype for one geom.
GEOMETRY: dict[str, tuple[str, tuple[int, ...], torch.dtype]] = {
    "size": ("geom_sizes", (3,), torch.float32),
    "pos": ("geom_local_pos", (3,), torch.float32),
    "quat": ("geom_local_quat", (4,), torch.float32),
    "mesh": ("geom_mesh_ids", (), torch.int32),
    "visible": ("geom_enabled", (), torch.bool),
}
_GROUP_TAG = "mujoco:geom_group:"


def scene_from_collision(collision: Any, static_bodies: Names | None = None, sites: Iterable[Any] = ()) -> Scene:
    """With UniSim's geom and body ids. Static bodies are at the identity pose; by default only "world" is."""
    source, parents = collision.scene, collision.body_parent_ids
    names = tuple(source.body_names)
    meshes = [Mesh(mesh.points, mesh.indices.reshape(-1, 3)) for mesh in collision.meshes]
    kinds = [kind.value for kind in source.geom_types]
    described = Scene.from_arrays(
        [kind if mesh < 0 else meshes[mesh] for kind, mesh in zip(kinds, collision.geom_mesh_ids, strict=True)],
        size=np.where(np.isin(kinds, "plane")[:, None], 0, source.geom_sizes),
        pos=source.geom_local_pos,
        quat=source.geom_local_quat,
        body=source.geom_body_ids,
        group=[_group(tags) for tags in collision.geom_tags],
        geom_names=collision.geom_names,
        body_parent=np.zeros(len(names), int) if parents is None else parents.clip(min=0),
        meshes=meshes,
    ).description
    # UniSim's first body need not be the world, and may move.
    described = replace(
        described,
        body_names=names,
        body_static=np.isin(names, "world") if static_bodies is None else matching("body", static_bodies, names),
        sites={
            site.site_name: Attachment(names.index(site.body_name), tuple(site.pos.tolist()), tuple(site.quat.tolist()))
            for site in sites
        },
    )
    return Scene(Encoding(described), np.ones(len(kinds), bool))


def _group(tags: Iterable[str]) -> int:
    group = next((int(tag.removeprefix(_GROUP_TAG)) for tag in tags if tag.startswith(_GROUP_TAG)), 0)
    return min(max(group, 0), 5)


def follow_state(scene: Scene, collision: Any, state: Any, rows: Array) -> None:
    """Write these rows of a `RayGeometryState`, which has every environment, into the scene's variable geoms."""
    variables: Any = scene.variables
    if tuple(state.geom_names) != scene.geom_names or state.num_envs != variables.num_envs:
        raise TorchrayError(
            f"the geometry must have {variables.num_envs} rows and the scene's geoms, {scene.geom_names!r:.200}; "
            f"got {state.num_envs} rows of {state.geom_names!r:.200}"
        )
    if (last := state.geom_mesh_ids.max()) >= collision.num_meshes:
        raise TorchrayError(f"geom_mesh_ids reaches {last}; there are {collision.num_meshes} meshes")
    source, followed = collision.scene, list(variables.geoms)
    shared = source.geom_sizes, source.geom_local_pos, source.geom_local_quat, collision.geom_mesh_ids, True
    values, index = {}, torch.from_numpy(rows).to(variables.device)
    for (name, (field, tail, _)), described in zip(GEOMETRY.items(), shared, strict=True):
        given, current = getattr(state, field)[rows], getattr(variables, name)
        differs = ~np.isclose(given, described, atol=1e-6).all((0, 2) if tail else 0)
        differs[followed] = False
        if differs.any():
            raise UnsupportedError(
                f"geom {scene.geom_names[differs.argmax()]!r} has other {field} than the scene; "
                "name it in variable_geoms"
            )
        if name == "mesh":
            given = _mesh_ids(scene, collision)[given]
        values[name] = current.index_copy(0, index, torch.from_numpy(given[:, followed]).to(current))
    follow(scene, values)


def _mesh_ids(scene: Scene, collision: Any) -> Array:
    """The scene's id for each of UniSim's meshes, and last for -1. A scene from MuJoCo has another order."""
    ids = np.r_[np.arange(collision.num_meshes), -1]
    for mesh, surface in zip(collision.geom_mesh_ids, scene.surface, strict=True):
        if isinstance(surface, Mesh):
            ids[mesh] = scene.meshes.index(surface)
    table: Array = ids
    return table


def follow(scene: Scene, values: dict[str, torch.Tensor]) -> None:
    """Values [envs, variable geoms, ...]. In UniSim a plane's size means nothing."""
    variables: Any = scene.variables
    variables.follow(values | {"size": torch.where(variables.is_plane[:, None], variables.size, values["size"])})
