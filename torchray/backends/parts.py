"""A scene from an engine's bodies and geoms, listed one by one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torchray.checks import Array
from torchray.scene import HeightField, Mesh, Scene
from torchray.scene.description import Attachment, Description
from torchray.scene.encoding import Encoding
from torchray.scene.selection import Names, matching

IDENTITY = (0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0)
# The columns of a pose whose quaternion is xyzw, in our order.
FROM_XYZW = [0, 1, 2, 6, 3, 4, 5]


class Change(NamedTuple):
    """A row of a backend's table of what may change in its simulator. The docs show that table."""

    what: str
    followed: bool
    how: str


class Body(NamedTuple):
    name: str
    parent: int
    static: bool
    pose: Any  # position and wxyz, in the world


class Shape(NamedTuple):
    kind: str  # or words for what cannot be cast
    size: tuple[float, ...] = (0.0, 0.0, 0.0)
    surface: Mesh | HeightField | None = None


class Geom(NamedTuple):
    name: str
    body: int
    pose: Any  # position and wxyz, in the body
    shape: Shape
    group: int = 0
    visible: bool = True


def assemble(
    bodies: Sequence[Body],
    geoms: Sequence[Geom],
    *,
    envs: int,
    variable: Names,
    sites: dict[str, Attachment],
    spares: Sequence[Shape] = (),
) -> Scene:
    """`bodies` start with the world, and list parents before their children. Geoms may come to show `spares`."""
    body_pose, geom_pose = (np.array([part.pose for part in parts], float).reshape(-1, 7) for parts in (bodies, geoms))
    surfaces = tuple(geom.shape.surface for geom in geoms)
    bank = (*surfaces, *(shape.surface for shape in spares))
    description = Description(
        kind=tuple(geom.shape.kind for geom in geoms),
        size=np.array([geom.shape.size for geom in geoms], float).reshape(-1, 3),
        pos=geom_pose[:, :3],
        quat=geom_pose[:, 3:],
        body=np.array([geom.body for geom in geoms], int),
        group=np.array([geom.group for geom in geoms], int),
        surface=surfaces,
        geom_names=tuple(geom.name for geom in geoms),
        body_names=tuple(body.name for body in bodies),
        body_parent=np.array([body.parent for body in bodies], int),
        body_static=np.array([body.static for body in bodies], bool),
        body_pos=body_pose[:, :3],
        body_quat=body_pose[:, 3:],
        meshes=tuple(dict.fromkeys(surface for surface in bank if isinstance(surface, Mesh))),
        sites=sites,
    )
    return varied(Scene(Encoding(description), np.array([geom.visible for geom in geoms], bool)), envs, variable)


def varied(scene: Scene, envs: int, geoms: Names) -> Scene:
    """A scene that a backend follows. `geoms` vary from the start, and others once they are found to differ."""
    followed = scene.followed(envs)
    assert followed.variables is not None
    followed.variables.widen(matching("geom", geoms, scene.geom_names).nonzero()[0])
    return followed


def place_mounts(scene: Scene, bodies: Array, poses: Tensor) -> None:
    """Sensors on these static bodies are at `poses` [envs, bodies, 7] from now on."""
    variables: Any = scene.variables
    if "body" in variables.frames:
        variables.frames["body"].copy_(poses)
        return
    variables.refuse_if_captured("a static body has moved")
    slots = np.full(len(scene.body_names), -1)
    slots[bodies] = np.arange(len(bodies))
    variables.add_frames("body", slots, poses)
