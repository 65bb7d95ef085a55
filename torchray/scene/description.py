"""The tables that all selections of a scene share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from torchray.checks import Array
from torchray.contract import Support
from torchray.scene.surfaces import HeightField, Mesh, Rope

KINDS = ("plane", "sphere", "capsule", "ellipsoid", "cylinder", "box", "mesh", "hfield")
# What each primitive reads from its size, as in MuJoCo.
SIZES = {
    "plane": ("half x", "half y"),
    "sphere": ("radius",),
    "capsule": ("radius", "half length"),
    "ellipsoid": ("x radius", "y radius", "z radius"),
    "cylinder": ("radius", "half height"),
    "box": ("half x", "half y", "half z"),
}


class Attachment(NamedTuple):
    """A named pose in a body."""

    body: int
    pos: tuple[float, ...]
    quat: tuple[float, ...]


class Camera(NamedTuple):
    """An MJCF camera, in MuJoCo's terms."""

    attachment: Attachment
    mode: str
    projection: str
    resolution: tuple[int, ...]
    fovy_deg: float
    sensor_size: tuple[float, ...]
    intrinsic: tuple[float, ...]
    distortion: tuple[float, ...] = ()


class Native(Protocol):
    """A simulator's own ray caster, which serves a scene in place of torchray's kernels."""

    @property
    def name(self) -> str: ...

    @property
    def differences(self) -> Mapping[str, tuple[Support, str]]:
        """The capabilities in which it is not as those kernels are."""

    def caster(self, selected: Array) -> Callable[[Tensor, Tensor, Tensor, Tensor, float, bool], dict[str, Tensor]]:
        """From world origins, directions, near and far limits, a miss's distance and culling, to all but face ids."""


@dataclass(frozen=True, eq=False)
class Description:
    """Arrays by geom, then by body. Sizes are MuJoCo's, and a geom's pose is in its body."""

    kind: tuple[str, ...]  # one of KINDS, or the name of something that cannot be cast
    size: Array
    pos: Array
    quat: Array
    body: Array
    group: Array
    surface: tuple[Mesh | HeightField | None, ...]
    geom_names: tuple[str, ...]
    body_names: tuple[str, ...]
    body_parent: Array  # below the body's own index; 0 for the world
    body_static: Array
    body_pos: Array  # in the world; read for static bodies only
    body_quat: Array
    meshes: tuple[Mesh, ...]  # also those that no geom shows yet
    fields: tuple[HeightField, ...] = ()  # as `meshes`; those that geoms show are added
    proxy: bool = False
    native: Native | None = None
    note: str = ""  # why a body may be missing or static
    sites: dict[str, Attachment] = field(default_factory=dict)
    cameras: dict[str, Camera] = field(default_factory=dict)
    # By geom: a cloth's triangles, a solid's shell or a rope, at rest in the world.
    flexes: dict[int, Mesh | Rope] = field(default_factory=dict)

    def __post_init__(self) -> None:
        shown = (surface for surface in self.surface if isinstance(surface, HeightField))
        object.__setattr__(self, "fields", tuple(dict.fromkeys([*self.fields, *shown])))

    def label(self, geom: int) -> str:
        return repr(self.geom_names[geom]) if self.geom_names[geom] else f"number {geom}"

    def refusal(self, geom: int) -> str:
        if geom in self.flexes:
            name = self.geom_names[geom] or geom
            return (
                f"geom {self.label(geom)} is a flex, whose vertices are not in the poses. Build the sensor on a MuJoCo "
                f"backend's scene, declare it with scene.with_variables(vertices=[{name!r}], ...) and call "
                f"set_vertices, or leave it out with scene.select(exclude_geoms=[{name!r}])"
            )
        return (
            f"geom {self.label(geom)} is of kind {self.kind[geom]!r}, which torchray cannot cast exactly; "
            f"leave it out with scene.select(exclude_geoms=[{self.geom_names[geom] or geom!r}])"
        )
