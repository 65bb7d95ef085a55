"""`Scene`: a description, and which of its geoms rays can hit."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchray import checks
from torchray.checks import Array
from torchray.errors import TorchrayError, UnsupportedError
from torchray.scene.arrays import describe_arrays
from torchray.scene.description import Description
from torchray.scene.encoding import Encoding
from torchray.scene.selection import Names, listed, matching, with_descendants
from torchray.scene.surfaces import HeightField, Mesh, read_only
from torchray_kernels.query import Geometry

PICKLE_VERSION = 1


class Scene:
    """Geoms on bodies. Immutable; make one with `from_mujoco` or `from_arrays`.

    Geom ids index the per-geom properties, and body ids the body axis of poses. Selecting keeps both.
    """

    __slots__ = ("_encoding", "_selected")

    def __init__(self, encoding: Encoding, selected: Array) -> None:
        self._encoding, self._selected = encoding, selected

    @classmethod
    def from_mujoco(cls, model: Any) -> "Scene":
        """From an `MjModel`, an `MjSpec`, or the path of an MJCF or URDF file. Ids are MuJoCo's."""
        from torchray.scene import mujoco_model

        description, visible = mujoco_model.describe_model(mujoco_model.compile_model(model))
        return cls(Encoding(description), visible)

    @classmethod
    def from_arrays(
        cls,
        shapes: Sequence[str | Mesh | HeightField],
        *,
        size: Any = None,
        pos: Any = None,
        quat: Any = None,
        body: Any = None,
        group: Any = None,
        geom_names: Sequence[str] | None = None,
        body_names: Sequence[str] | None = None,
        body_parent: Any = None,
    ) -> "Scene":
        """From one entry per geom, with no need for MuJoCo. Body 0 is the world; every other body moves.

        A shape is "plane", "sphere", "capsule", "ellipsoid", "cylinder", "box", a `Mesh` or a `HeightField`.
        Sizes are MuJoCo's half extents and radii. `pos` and `quat` place each geom in its `body`.
        """
        description = describe_arrays(shapes, size, pos, quat, body, group, geom_names, body_names, body_parent)
        return cls(Encoding(description), np.ones(len(shapes), bool))

    def select(
        self,
        *,
        groups: int | Iterable[int] | None = None,
        geoms: Names | None = None,
        bodies: Names | None = None,
        subtrees: Names | None = None,
        exclude_geoms: Names = (),
        exclude_bodies: Names = (),
        exclude_subtrees: Names = (),
    ) -> "Scene":
        """Narrow to the geoms that are in `groups`, are named by any of the next three, and are not excluded.

        Geoms and bodies are given by name, regular expression or id. A subtree is a body and its descendants.
        """
        scene = self._description

        def named(geoms: Names | None, bodies: Names | None, subtrees: Names | None) -> Array:
            geom, body, root = (
                matching(kind, () if wanted is None else wanted, names)
                for kind, wanted, names in (
                    ("geom", geoms, scene.geom_names),
                    ("body", bodies, scene.body_names),
                    ("body", subtrees, scene.body_names),
                )
            )
            mask: Array = geom | (body | with_descendants(root, scene.body_parent))[scene.body]
            return mask

        selected = self._selected & ~named(exclude_geoms, exclude_bodies, exclude_subtrees)
        if groups is not None:
            selected &= np.isin(scene.group, [checks.whole("a group", group) for group in listed(groups)])
        if any(wanted is not None for wanted in (geoms, bodies, subtrees)):
            selected &= named(geoms, bodies, subtrees)
        return Scene(self._encoding, selected)

    def geometry(self, device: torch.device | str = "cpu") -> Geometry:
        """The four tensors that `torch.ops.torchray` takes. They are shared, so do not change them."""
        return self._encoding.geometry(self._selected, torch.empty(0, device=device).device)

    def body_id(self, body: str | int) -> int:
        names = self.body_names
        if not isinstance(body, str):
            return checks.whole("a body id", body, most=len(names) - 1)
        if not body or body not in names:
            raise checks.unknown_name("body", body, names)
        return names.index(body)

    @property
    def _description(self) -> Description:
        return self._encoding.description

    @property
    def geom_names(self) -> tuple[str, ...]:
        return self._description.geom_names

    @property
    def body_names(self) -> tuple[str, ...]:
        return self._description.body_names

    @property
    def kind(self) -> tuple[str, ...]:
        return self._description.kind

    @property
    def surface(self) -> tuple[Mesh | HeightField | None, ...]:
        return self._description.surface

    @property
    def size(self) -> Tensor:
        return read_only(self._description.size)

    @property
    def pos(self) -> Tensor:
        return read_only(self._description.pos)

    @property
    def quat(self) -> Tensor:
        return read_only(self._description.quat)

    @property
    def body(self) -> Tensor:
        return read_only(self._description.body.astype(np.int64))

    @property
    def group(self) -> Tensor:
        return read_only(self._description.group.astype(np.int64))

    @property
    def static(self) -> Tensor:
        return read_only(self._description.body_static[self._description.body])

    @property
    def selected(self) -> Tensor:
        return read_only(self._selected)

    def __repr__(self) -> str:
        return f"Scene({self._selected.sum()} of {len(self._selected)} geoms, {len(self.body_names)} bodies)"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Scene":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"version": PICKLE_VERSION, "encoding": self._encoding, "selected": self._selected}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > PICKLE_VERSION:
            raise UnsupportedError(f"this scene was pickled in format {state['version']}; upgrade torchray to load it")
        self._encoding, self._selected = state["encoding"], state["selected"]


def require_scene(scene: Any) -> Scene:
    if not isinstance(scene, Scene):
        raise TorchrayError(f"expected a Scene, such as Scene.from_mujoco(model); got {type(scene).__name__}")
    return scene
