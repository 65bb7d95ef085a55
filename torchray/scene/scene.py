"""`Scene`: a description, and which of its geoms rays can hit."""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchray import checks
from torchray.assets import formats
from torchray.assets.addresses import Folders
from torchray.checks import Array
from torchray.errors import TorchrayError, UnsupportedError
from torchray.files import FilePath, reading
from torchray.rows import Rows
from torchray.scene import storage
from torchray.scene.appearance import Appearance
from torchray.scene.arrays import describe_arrays
from torchray.scene.combining import combined
from torchray.scene.consistency import check_table
from torchray.scene.description import KINDS, Description
from torchray.scene.encoding import Encoding
from torchray.scene.file_model import describe_file
from torchray.scene.selection import Names, in_groups, in_order, is_mask, listed, matching, showing, with_descendants
from torchray.scene.surfaces import HeightField, Mesh, lengths, read_only
from torchray.scene.values import KINDS_WITH
from torchray.scene.variables import Variables
from torchray_kernels.query import Geometry

PICKLE_VERSION = 2
_ROLES = {"geoms": "geoms", "heights": "fields", "vertices": "deformed"}


class Scene:
    """Geoms on bodies, immutable but for what `with_variables` declares. Its `from_` methods make one.

    Geom ids index the per-geom properties, and body ids the body axis of poses. Selecting keeps both.
    """

    __slots__ = ("appearance", "encoding", "selection", "variables")

    def __init__(
        self,
        encoding: Encoding,
        selected: Array,
        variables: Variables | None = None,
        appearance: Appearance | None = None,
    ) -> None:
        self.encoding, self.selection, self.variables = encoding, selected, variables
        self.appearance = appearance or Appearance()

    @classmethod
    def from_mujoco(cls, model: Any, *, floating_base: bool = False, folders: Folders = ()) -> "Scene":
        """From an `MjModel`, an `MjSpec`, or the path of an MJCF or URDF file. Ids are MuJoCo's.

        `floating_base` is for a robot's file with no free joint, as URDFs are: every link is kept, and moves.
        `folders` hold a URDF's packages.
        """
        from torchray.scene import model_files, mujoco_model

        compiled = mujoco_model.compile_model(model, keep_links=floating_base, folders=folders)
        description, visible = mujoco_model.describe_model(compiled)
        if floating_base:
            description = replace(description, body_static=np.arange(len(description.body_names)) == 0)
        elif model_files.is_urdf(model):
            description = replace(description, note=mujoco_model.URDF_NOTE)
        return cls(Encoding(description), visible)

    @classmethod
    def from_file(
        cls,
        path: FilePath,
        *,
        scale: float | None = None,
        up: str | None = None,
        shapes: str | None = None,
        folders: Folders = (),
        static: bool = False,
    ) -> "Scene":
        """From USD, URDF, SDF, glTF, DAE, OBJ, STL or PLY, in metres and with z up.

        `scale` is metres per unit and `up` the file's axis, "z" or "y"; both are needed if the file does not say.
        `shapes` is "visual" or "collision". `folders` hold what `package://` and `model://` name.
        With `static` there are no bodies: all stays where the file has it.
        """
        geoms, bodies = formats.read(path, scale=scale, up=up, shapes=shapes, folders=folders)
        with reading(path):
            return cls(Encoding(describe_file(geoms, bodies, static=static)), np.ones(len(geoms), bool))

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
        meshes: Sequence[Mesh] = (),
        fields: Sequence[HeightField] = (),
        proxy: bool = False,
    ) -> "Scene":
        """From one entry per geom, with no need for MuJoCo. Body 0 is the world; every other body moves.

        A shape is "plane", "sphere", "capsule", "ellipsoid", "cylinder", "box", a `Mesh` or a `HeightField`.
        Sizes are MuJoCo's half extents and radii. `pos` and `quat` place each geom in its `body`.
        `meshes` and `fields` are banks for variable geoms to choose from. A `proxy` only stands in for a simulator's
        geometry.
        """
        description = describe_arrays(
            shapes, size, pos, quat, body, group, geom_names, body_names, body_parent, meshes, fields, proxy
        )
        return cls(Encoding(description), np.ones(len(shapes), bool))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Scene":
        """From a file that `save` wrote. Every array is checked, and nothing is unpickled."""
        return cls(*storage.load(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the scene, with its selection and variables, as an .npz file. A failure leaves an old file as it is."""
        storage.save(path, self.description, self.selection, self.variables, self.appearance)

    def with_scene(
        self, other: "Scene", *, pos: Any = (0, 0, 0), quat: Any = (1, 0, 0, 0), prefix: str = ""
    ) -> "Scene":
        """Both as one. This one keeps its ids; the other's follow, with `prefix` before their names.

        The other's world lies at `pos` and `quat`. Each keeps its selection, labels and reflectivity.
        """
        scenes = self, require_scene(other)
        if any(scene.description.native is not None for scene in scenes):
            raise UnsupportedError("a native scene shows its simulator's model; add the geoms to that model instead")
        if any(scene.variables is not None for scene in scenes):
            raise UnsupportedError(
                "a scene with variables, as a backend's is, cannot be combined; combine the plain scenes, and then "
                "declare the variables or give the result to the 'tensors' backend"
            )
        if not isinstance(prefix, str):
            raise TorchrayError(f"prefix must be a string; got {prefix!r:.200}")
        place = lengths("pos", pos, (3,)), checks.unit_quaternions("quat", quat, (4,))
        both = combined(self.description, other.description, prefix, *place)
        # A pattern of one scene must not reach the other's geoms.
        tables = {
            what: np.concatenate([scene.appearance.table(what, scene.geom_names) for scene in scenes])
            for what in Appearance._fields
        }
        appearance = Appearance.from_tables(tables, both.geom_names)
        return Scene(Encoding(both), np.concatenate([self.selection, other.selection]), None, appearance)

    def select(
        self,
        *,
        groups: int | Iterable[int] | None = None,
        geoms: Names | None = None,
        bodies: Names | None = None,
        subtrees: Names | None = None,
        meshes: Names | None = None,
        exclude_geoms: Names = (),
        exclude_bodies: Names = (),
        exclude_subtrees: Names = (),
        exclude_meshes: Names = (),
    ) -> "Scene":
        """Narrow to the geoms that are in `groups`, are named by any of the next four, and are not excluded.

        All are given by name, regular expression or id. A subtree is a body and its descendants.
        To be left with no geom is an error, unless an empty list, a mask or the exclusions alone say so.
        """
        scene = self.description

        def named(geoms: Names | None, bodies: Names | None, subtrees: Names | None, meshes: Names | None) -> Array:
            geom, body, root = (
                matching(kind, () if wanted is None else wanted, names)
                for kind, wanted, names in (
                    ("geom", geoms, scene.geom_names),
                    ("body", bodies, scene.body_names),
                    ("body", subtrees, scene.body_names),
                )
            )
            mask: Array = geom | (body | with_descendants(root, scene.body_parent))[scene.body]
            if meshes := listed(() if meshes is None else meshes):
                mask |= showing(meshes, scene.meshes, scene.surface)
            return mask

        given = {"groups": groups, "geoms": geoms, "bodies": bodies, "subtrees": subtrees, "meshes": meshes}
        asked = {name: listed(wanted) for name, wanted in given.items() if wanted is not None}
        names = [asked[name] for name in asked if name != "groups"]
        by_name = named(asked.get("geoms"), asked.get("bodies"), asked.get("subtrees"), asked.get("meshes"))
        held = np.ones_like(self.selection)
        if groups is not None:
            held &= in_groups(asked["groups"], scene.group)
        if names:
            held &= by_name
        kept = self.selection & ~named(exclude_geoms, exclude_bodies, exclude_subtrees, exclude_meshes)
        # A program that works out a mask or a list may well get an empty one.
        may_be_empty = not asked or asked.get("groups") == [] or (all(map(is_mask, names)) if names else not len(held))
        # Nor is it a mistake to exclude the robot from a file that has nothing else.
        robot_alone = not names and (held & self.selection).any() and not scene.body_static[scene.body[kept]].any()
        if not (held & kept).any() and not may_be_empty and not robot_alone:
            call = ", ".join(f"{name}={items!r:.200}" for name, items in asked.items())
            raise TorchrayError(f"select({call}) leaves no geom to hit: {self._why_none(by_name, held)}")
        return Scene(self.encoding, held & kept, self.variables, self.appearance)

    def _why_none(self, by_name: Array, held: Array) -> str:
        if (held & self.selection).any():
            return "the exclusions remove all that it names"
        if held.any():
            return "all that it names have an alpha of 0, or were left out by an earlier select"
        if by_name.any():
            return f"the geoms that it names are in the groups {np.unique(self.description.group[by_name]).tolist()}"
        return "those bodies have no geoms of their own; subtrees= takes in their descendants' too"

    def with_labels(self, labels: Mapping[Any, int]) -> "Scene":
        """A scene whose geoms give these whole numbers as the output "label". Others keep theirs, at first 0.

        A key names geoms as `select` does, or is a selection of this scene. Of two that name a geom, the later holds.
        """
        return self._with("labels", labels)

    def with_reflectivity(self, reflectivity: Mapping[Any, float]) -> "Scene":
        """As `with_labels`, for the share of light from 0 to 1 that a geom gives back. At first it is 0.5."""
        return self._with("reflectivity", reflectivity)

    def _with(self, what: str, values: Mapping[Any, Any]) -> "Scene":
        if not isinstance(values, Mapping):
            raise TorchrayError(
                f"{what} must map geoms' names to values, such as {{'crate.*': 1}}; got {values!r:.200}"
            )
        if any(isinstance(key, Scene) and key.encoding is not self.encoding for key in values):
            raise TorchrayError(f"a key of the {what} is a selection of another scene; select from this one")
        pairs = ((key.selection if isinstance(key, Scene) else key, value) for key, value in values.items())
        return Scene(
            self.encoding, self.selection, self.variables, self.appearance.extended(what, pairs, self.geom_names)
        )

    def with_variables(self, *, num_envs: int, geoms: Names = (), heights: Names = (), vertices: Names = ()) -> "Scene":
        """A scene in which each environment can have its own `geoms`, `heights` of fields and `vertices` of meshes.

        Its selections, and all their sensors, share those values.
        """
        if self.description.native is not None:
            raise UnsupportedError("a native scene shows its simulator's model; change that model instead")
        if self.variants is not None:
            raise TorchrayError("this scene already has variables; declare them all in one call")
        variables = Variables(self.encoding, self.selection, num_envs)
        variables.widen(
            *(matching("geom", names, self.geom_names).nonzero()[0] for names in (geoms, heights, vertices))
        )
        return Scene(self.encoding, self.selection, variables, self.appearance)

    def followed(self, num_envs: int) -> "Scene":
        """For a backend: a scene whose variables it widens and writes, as it finds its simulator's world to differ."""
        scene = self.with_variables(num_envs=num_envs)
        assert scene.variables is not None
        scene.variables.followed = True
        return scene

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def set_geom(
        self,
        geom: Names,
        *,
        rows: Rows = None,
        size: Any = None,
        pos: Any = None,
        quat: Any = None,
        mesh: Any = None,
        field: Any = None,
        visible: Any = None,
    ) -> None:
        """Change variable geoms in some environments. `size` is MuJoCo's three numbers; `mesh` and `field` are indices.

        A value is [rows, geoms, ...], with a row for every environment (with a mask) or for each id, or [geoms, ...]
        for all rows. Geoms are in the order given, and those of a pattern in the order of their ids.
        """
        given = {"size": size, "pos": pos, "quat": quat, "mesh": mesh, "field": field, "visible": visible}
        values = {name: value for name, value in given.items() if value is not None}
        variables, geoms = self._declared(geom, "geoms", tuple(values))
        variables.set_geom(geoms, rows, values)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def set_heights(self, geom: str | int, heights: Any, *, rows: Rows = None) -> None:
        """Replace a variable height field's data, in metres and of its shape: for all rows alike, or for each."""
        variables, (index,) = self._declared(_id_of("geom", geom, self.geom_names), "heights", ("heights",))
        variables.set_shape(index, rows, heights)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def set_vertices(self, geom: str | int, vertices: Any, *, rows: Rows = None) -> None:
        """Move the vertices of a variable mesh or flex, [rows, vertices, 3] in the geom's frame."""
        variables, (index,) = self._declared(_id_of("geom", geom, self.geom_names), "vertices", ("vertices",))
        variables.set_shape(index, rows, vertices)

    def _declared(self, wanted: Names, role: str, names: tuple[str, ...]) -> tuple[Variables, tuple[int, ...]]:
        """The geoms, which can take these values. Checking thousands takes longer than writing a row of them."""
        if isinstance(wanted, set | frozenset):
            raise TorchrayError("a set has no order for the values to follow; give the geoms as a list")
        variables, key = self.variables, (role, names, *((type(item), item) for item in listed(wanted)))
        if variables is not None and all(isinstance(item, Hashable) for _, item in key[2:]) and key in variables.lists:
            return variables, variables.lists[key]
        scene, geoms = self.description, tuple(in_order("geom", wanted, self.geom_names))
        declared = () if variables is None else getattr(variables, _ROLES[role])
        for geom in set(geoms).difference(declared) if declared else geoms:
            name = self.geom_names[geom] or geom
            how = f"scene.with_variables({role}=[{name!r}], ...), and build the sensors on the scene that returns"
            how = f"the backend's variable_geoms=[{name!r}]" if variables is not None and variables.followed else how
            raise UnsupportedError(f"geom {scene.label(geom)} cannot change: declare it with {how}")
        if variables is None or len(set(geoms)) < len(geoms) or not geoms:
            raise TorchrayError(f"name each geom once, and at least one; got {wanted!r:.200}")
        for geom in geoms if role == "geoms" else ():
            _check_takes(scene, variables, geom, names)
        variables.keep(key, geoms)
        return variables, geoms

    def geometry(self, device: torch.device | str = "cpu") -> Geometry:
        """The four tensors that `torch.ops.torchray` takes. They are shared, so do not change them."""
        place, own = torch.empty(0, device=device).device, None if self.variables is None else self.variables.encoded
        if own is None:
            return self.encoding.geometry(self.selection, place)
        return self.encoding.geometry(self.selection, place, own.layout, own.surfaces)

    def body_id(self, body: str | int) -> int:
        try:
            return _id_of("body", body, self.body_names)
        except TorchrayError as error:
            scene = self.description
            named = (kind for kind, names in (("site", scene.sites), ("camera", scene.cameras)) if body in names)
            hint = next((f"It is a {kind}: use Mount.from_{kind}" for kind in named), scene.note)
            raise TorchrayError(f"{error}. {hint}" if hint else str(error)) from None

    @property
    def description(self) -> Description:
        return self.encoding.description

    @property
    def geom_names(self) -> tuple[str, ...]:
        return self.description.geom_names

    @property
    def body_names(self) -> tuple[str, ...]:
        return self.description.body_names

    @property
    def kind(self) -> tuple[str, ...]:
        return self.description.kind

    @property
    def surface(self) -> tuple[Mesh | HeightField | None, ...]:
        return self.description.surface

    @property
    def meshes(self) -> tuple[Mesh, ...]:
        return self.description.meshes

    @property
    def fields(self) -> tuple[HeightField, ...]:
        return self.description.fields

    @property
    def variants(self) -> Tensor | None:
        """The ops' argument of that name."""
        return None if self.variables is None else self.variables.variants

    @property
    def size(self) -> Tensor:
        return read_only(self.description.size)

    @property
    def pos(self) -> Tensor:
        return read_only(self.description.pos)

    @property
    def quat(self) -> Tensor:
        return read_only(self.description.quat)

    @property
    def body(self) -> Tensor:
        return read_only(self.description.body.astype(np.int64))

    @property
    def group(self) -> Tensor:
        return read_only(self.description.group.astype(np.int64))

    @property
    def labels(self) -> Tensor:
        return read_only(self.appearance.table("labels", self.geom_names))

    @property
    def reflectivity(self) -> Tensor:
        return read_only(self.appearance.table("reflectivity", self.geom_names))

    @property
    def static(self) -> Tensor:
        return read_only(self.description.body_static[self.description.body])

    @property
    def rest_poses(self) -> Tensor:
        """[bodies, 7]: each body's position and wxyz quaternion in the world, as its file has it."""
        return read_only(np.c_[self.description.body_pos, self.description.body_quat])

    @property
    def selected(self) -> Tensor:
        return read_only(self.selection)

    def __repr__(self) -> str:
        return f"Scene({self.selection.sum()} of {len(self.selection)} geoms, {len(self.body_names)} bodies)"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Scene":
        """It shares the variables, unless their backend is copied too."""
        if self.variables is None:
            return self
        return Scene(self.encoding, self.selection, memo.get(id(self.variables), self.variables), self.appearance)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": PICKLE_VERSION,
            "encoding": self.encoding,
            "selected": self.selection,
            "variables": self.variables,
            **self.appearance.plain(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > PICKLE_VERSION:
            raise UnsupportedError(f"this scene was pickled in format {state['version']}; upgrade torchray to load it")
        self.encoding, self.selection, self.variables = state["encoding"], state["selected"], state["variables"]
        check_table("selected", self.selection, (len(self.kind),), np.bool_)
        self.appearance = Appearance().with_plain(state, self.geom_names)
        if self.variables is not None and self.variables.encoding is not self.encoding:
            raise TorchrayError("the scene's variables belong to another scene")


def _check_takes(scene: Description, variables: Variables, geom: int, names: tuple[str, ...]) -> None:
    kind = scene.kind[geom]
    if kind not in KINDS:
        raise UnsupportedError(
            scene.refusal(geom) if geom not in variables.deformed else "a flex takes set_vertices alone"
        )
    if not variables.selected[geom]:
        raise UnsupportedError(
            f"no ray can hit geom {scene.label(geom)}: its alpha is 0, or it was not selected when "
            "the variables were declared. To hide a geom for a time, use set_geom(visible=False)"
        )
    for name in names:
        if kind not in KINDS_WITH.get(name, KINDS) or (name == "mesh" and geom in variables.deformed):
            own = " with its own vertices" * (geom in variables.deformed)
            raise TorchrayError(f"geom {scene.label(geom)} is a {kind}{own}, which has no {name} to set")


def _id_of(kind: str, name: str | int, names: tuple[str, ...]) -> int:
    if not isinstance(name, str):
        return checks.whole(f"a {kind} id", name, most=len(names) - 1)
    if not name or name not in names:
        raise checks.unknown_name(kind, name, names)
    return names.index(name)


def require_scene(scene: Any) -> Scene:
    if not isinstance(scene, Scene):
        raise TorchrayError(f"expected a Scene, such as Scene.from_mujoco(model); got {type(scene).__name__}")
    return scene
