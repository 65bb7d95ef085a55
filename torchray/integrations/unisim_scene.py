"""UniSim's descriptions of geometry as a `Scene`, for its ray caster and for UniLab's term."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchray.backends.differences import Differences
from torchray.errors import TorchrayError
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
    "surface": ("geom_mesh_ids", (), torch.int32),
    "shown": ("geom_enabled", (), torch.bool),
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


def geometry_of(state: Any, scene: Scene, envs: int, meshes: int) -> dict[str, Tensor]:
    """The values of a `RayGeometryState`."""
    if tuple(state.geom_names) != scene.geom_names or state.num_envs != envs:
        raise TorchrayError(
            f"the geometry must have {envs} rows and the scene's geoms, {scene.geom_names!r:.200}; "
            f"got {state.num_envs} rows of {state.geom_names!r:.200}"
        )
    if (last := state.geom_mesh_ids.max()) >= meshes:
        raise TorchrayError(f"geom_mesh_ids reaches {last}; there are {meshes} meshes")
    return {name: torch.tensor(getattr(state, field), dtype=dtype) for name, (field, _, dtype) in GEOMETRY.items()}


def differences_of(scene: Scene, device: torch.device | str = "cpu") -> Differences:
    """In UniSim a plane's size means nothing."""
    return Differences(scene, np.arange(len(scene.kind)), device, sizeless=("plane",))
