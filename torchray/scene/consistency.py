"""What must hold of a description, however it came: from arrays, a simulator, a file or a pickle."""

from typing import Any

import numpy as np

from torchray import checks, limits
from torchray.checks import Array
from torchray.errors import TorchrayError
from torchray.scene.description import SIZES, Attachment, Camera, Description
from torchray.scene.surfaces import HeightField, Mesh, Rope, lengths
from torchray_kernels import layout

# Of a rotation that is used as it is, and may have been normalised in float32.
UNIT_TOLERANCE = 1e-3


def check_table(name: str, values: Any, shape: tuple[int | str, ...], dtype: Any) -> Array:
    """The array itself. An axis given as a word may have any length."""
    fits = isinstance(values, np.ndarray) and np.issubdtype(values.dtype, dtype) and values.dtype.isnative
    fits = fits and values.ndim == len(shape)
    if not fits or any(size != found for size, found in zip(shape, values.shape, strict=True) if type(size) is int):
        found = f"{values.dtype} {list(values.shape)}" if isinstance(values, np.ndarray) else type(values).__name__
        raise TorchrayError(f"{name} must be {dtype.__name__} [{', '.join(map(str, shape))}]; got {found}")
    table: Array = values
    return table


def check_ids(name: str, ids: Array, count: int) -> None:
    if ids.size and not 0 <= ids.min() <= ids.max() < count:
        raise TorchrayError(f"{name} must be from 0 to {count - 1}; got {ids.min()} to {ids.max()}")


def check_description(scene: Description) -> None:
    geoms, bodies = len(scene.kind), len(scene.body_names)
    limits.check("the scene", geoms, "geoms")
    limits.check("the scene", bodies, "bodies")
    for name, count in (("kind", geoms), ("geom_names", geoms), ("body_names", max(bodies, 1))):
        _check_words(name, getattr(scene, name), count)
    for name, shape, dtype in (
        ("size", (geoms, 3), np.float64),
        ("pos", (geoms, 3), np.float64),
        ("quat", (geoms, 4), np.float64),
        ("body", (geoms,), np.signedinteger),
        ("group", (geoms,), np.signedinteger),
        ("body_parent", (bodies,), np.signedinteger),
        ("body_static", (bodies,), np.bool_),
        ("body_pos", (bodies, 3), np.float64),
        ("body_quat", (bodies, 4), np.float64),
    ):
        check_table(name, getattr(scene, name), shape, dtype)
    check_ids("each geom's body", scene.body, bodies)
    if ((scene.body_parent < 0) | (scene.body_parent >= np.arange(bodies)))[1:].any():
        raise TorchrayError("body_parent must list every parent before its children")
    _check_placement(scene)
    _check_surfaces(scene)
    if not isinstance(scene.note, str) or not isinstance(scene.proxy, bool):
        raise TorchrayError("note must be a string, and proxy true or false")
    for name, site in scene.sites.items():
        _check_attachment(f"site {name!r:.80}", site, bodies)
    for name, camera in scene.cameras.items():
        _check_camera(f"camera {name!r:.80}", camera, bodies)


def _check_words(name: str, words: tuple[str, ...], count: int) -> None:
    if len(words) != count or not all(isinstance(word, str) for word in words):
        raise TorchrayError(f"{name} must be {count} strings; got {words[:8]!r:.200}")


def _check_placement(scene: Description) -> None:
    def require(holds: Any, rule: str, values: Array, *, of_geom: bool = True) -> None:
        if not holds.all():
            row = int(holds.argmin())
            label = f"geom {scene.label(row)}" if of_geom else f"body {scene.body_names[row] or row!r}"
            raise TorchrayError(f"{label} has {values[row].tolist()}, but {rule}")

    in_range = f"is finite, in metres, and at most {layout.MAX_LENGTH:g}"
    require((np.abs(scene.size) <= layout.MAX_LENGTH).all(1), f"a size {in_range}", scene.size)
    read = np.array([0 if kind == "plane" else len(SIZES.get(kind, ())) for kind in scene.kind], int)
    require(((scene.size >= 0) | (np.arange(3) >= read[:, None])).all(1), "a size is not negative", scene.size)
    require((np.abs(scene.pos) <= layout.MAX_LENGTH).all(1), f"a position {in_range}", scene.pos)
    with np.errstate(over="ignore", invalid="ignore"):
        square, body_square = (np.square(quat).sum(1) for quat in (scene.quat, scene.body_quat))
    require((square > layout.TINY) & (square < layout.HUGE), "a quaternion is finite and not zero", scene.quat)
    unread = ~scene.body_static & (np.arange(len(body_square)) > 0)
    placed = (np.abs(scene.body_pos) <= layout.MAX_LENGTH).all(1)
    require(unread | placed, f"a position {in_range}", scene.body_pos, of_geom=False)
    unit = np.abs(body_square - 1) < UNIT_TOLERANCE
    require(unread | unit, "its quaternion must be of unit length", scene.body_quat, of_geom=False)


def _check_surfaces(scene: Description) -> None:
    meshes = set(scene.meshes)
    if len(meshes) < len(scene.meshes) or not all(isinstance(mesh, Mesh) for mesh in meshes):
        raise TorchrayError("meshes must list each Mesh once")
    _check_words("the meshes' names", tuple(mesh.name for mesh in scene.meshes), len(meshes))
    if len(scene.surface) != len(scene.kind):
        raise TorchrayError(f"there are {len(scene.surface)} surfaces for {len(scene.kind)} geoms")
    for geom, (kind, surface) in enumerate(zip(scene.kind, scene.surface, strict=True)):
        found = "mesh" if surface in meshes else "hfield" if isinstance(surface, HeightField) else surface
        if found != (kind if kind in ("mesh", "hfield") else None):
            raise TorchrayError(f"geom {scene.label(geom)} is of kind {kind!r:.80}, which its surface is not")
    fields = set(scene.fields)
    if not all(isinstance(field, HeightField) for field in fields):
        raise TorchrayError("fields must list height fields")
    for geom, flex in scene.flexes.items():
        if geom not in range(len(scene.kind)) or scene.kind[geom] != "flex" or not isinstance(flex, Mesh | Rope):
            raise TorchrayError(f"geom {geom!r:.80} has the shape of a flex, and is none")
        if isinstance(flex, Rope):
            _check_lengths("vertices", check_table("vertices", flex.vertices, ("n", 3), np.float32))
            check_ids("an edge's vertices", check_table("edges", flex.edges, ("m", 2), np.int32), len(flex.vertices))
            checks.number("a rope's radius", flex.radius, least=0, most=layout.MAX_LENGTH)
    meshes |= {flex for flex in scene.flexes.values() if isinstance(flex, Mesh)}
    limits.check("the scene", len(meshes), "meshes")
    limits.check("the scene", len(fields), "height fields")
    limits.check("the scene", sum(limits.elements(mesh._faces) for mesh in meshes) // 3, "triangles")
    limits.check("the scene", sum(limits.elements(mesh._vertices) for mesh in meshes) // 3, "vertices")
    limits.check("the scene", sum(limits.elements(field._heights) for field in fields), "heights")
    for mesh in meshes:
        _check_lengths("vertices", check_table("vertices", mesh._vertices, ("n", 3), np.float32))
        if not len(check_table("faces", mesh._faces, ("m", 3), np.int32)):
            raise TorchrayError("a mesh needs at least one face")
        check_ids("a face's vertices", mesh._faces, len(mesh._vertices))
    for field in fields:
        _check_lengths("heights", check_table("heights", field._heights, ("rows", "columns"), np.float32))
        _check_lengths("a height field's extent", check_table("its extent", field._extent, (3,), np.float64))
        if min(field._heights.shape) < 2 or field._extent.min() <= 0:
            raise TorchrayError("a height field needs at least 2 rows and 2 columns, and an extent above 0")


def _check_lengths(name: str, values: Array) -> None:
    if values.size and not -layout.MAX_LENGTH <= values.min() <= values.max() <= layout.MAX_LENGTH:
        raise TorchrayError(f"{name} must be finite, in metres, and at most {layout.MAX_LENGTH:g}")


def _check_attachment(label: str, attachment: Attachment, bodies: int) -> None:
    checks.whole(f"the body of {label}", attachment.body, most=bodies - 1)
    lengths(f"the position of {label}", attachment.pos, (3,))
    checks.unit_quaternions(f"the quaternion of {label}", attachment.quat, (4,))


def _check_camera(label: str, camera: Camera, bodies: int) -> None:
    _check_attachment(label, camera.attachment, bodies)
    if not isinstance(camera.mode, str) or not isinstance(camera.projection, str):
        raise TorchrayError(f"the mode and the projection of {label} must be strings")
    checks.array(f"the resolution of {label}", camera.resolution, (2,), integer=True)
    checks.number(f"the field of view of {label}", camera.fovy_deg)
    checks.array(f"the sensor size of {label}", camera.sensor_size, (2,))
    checks.array(f"the intrinsics of {label}", camera.intrinsic, (4,))
    checks.array(f"the distortion of {label}", camera.distortion, ("n",))
