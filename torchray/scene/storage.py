"""A scene as an .npz file: its tables as arrays, and its words as the JSON in "header". Trees are not stored."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from torchray import archives, checks, limits
from torchray.checks import Array
from torchray.errors import TorchrayError, UnsupportedError
from torchray.scene.appearance import Appearance
from torchray.scene.consistency import check_ids, check_table
from torchray.scene.description import Attachment, Camera, Description
from torchray.scene.encoding import Encoding
from torchray.scene.surfaces import HeightField, Mesh, Rope
from torchray.scene.variables import Variables
from torchray.settings import UPGRADES

VERSION = 2
_MAX_HEADER_BYTES = limits.LIMITS["bytes of names"]

_TABLES = ("size", "pos", "quat", "body", "group", "body_parent", "body_static", "body_pos", "body_quat")
_WORDS = ("kind", "geom_names", "body_names")

Parts = tuple[Encoding, Array, Variables | None, Appearance]


def save(
    path: str | os.PathLike[str],
    scene: Description,
    selected: Array,
    variables: Variables | None,
    appearance: Appearance,
) -> None:
    if scene.native is not None:
        raise UnsupportedError("a native scene belongs to its running simulator, and cannot be saved")
    index: dict[Any, int] = {surface: i for i, surface in enumerate([None, *scene.meshes, *scene.fields])}
    header: dict[str, Any] = {name: getattr(scene, name) for name in (*_WORDS, "proxy", "note", "sites", "cameras")}
    header |= appearance.plain() | {"mesh_names": [mesh.name for mesh in scene.meshes]}
    arrays = {name: getattr(scene, name) for name in _TABLES}
    arrays |= {"selected": selected, "surface": np.array([index[surface] for surface in scene.surface], np.int64)}
    if variables is not None:
        header |= {"num_envs": variables.num_envs, "followed": variables.followed}
        arrays |= {f"variables/{name}": values for name, values in variables.stored().items()}
    ropes = {geom: flex for geom, flex in scene.flexes.items() if isinstance(flex, Rope)}
    sheets = {geom: flex for geom, flex in scene.flexes.items() if isinstance(flex, Mesh)}
    header |= {"sheets": list(sheets), "ropes": [(geom, rope.radius) for geom, rope in ropes.items()]}
    meshes = *scene.meshes, *sheets.values()
    arrays |= joined("vertices", [mesh._vertices for mesh in meshes], np.float32)
    arrays |= joined("faces", [mesh._faces for mesh in meshes], np.int32)
    arrays |= joined("rope_vertices", [rope.vertices for rope in ropes.values()], np.float32)
    arrays |= joined("edges", [rope.edges for rope in ropes.values()], np.int32)
    arrays |= joined("heights", [field._heights for field in scene.fields], np.float32)
    arrays["extents"] = np.array([field._extent for field in scene.fields], np.float64).reshape(-1, 3)
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    limits.check_bytes("the scene's list of names", arrays["header"].nbytes, _MAX_HEADER_BYTES)
    archives.write(checks.path(path), {"version": VERSION, **arrays}, durable=True)


def load(path: str | os.PathLike[str]) -> Parts:
    file = checks.path(path)
    try:
        if os.path.isfile(file):
            limits.check_bytes("it", file.stat().st_size, limits.LIMITS["bytes of a saved scene"])
        return _parts(archives.read(file))
    except TorchrayError as error:
        hint = "; for a model use Scene.from_mujoco" if file.suffix.lower() in (".xml", ".urdf", ".mjcf") else ""
        raise type(error)(f"cannot load a scene from {file}: {error}{hint}") from None
    except KeyError as error:
        raise TorchrayError(f"{file} has no {error}; it is damaged, or not from Scene.save") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise TorchrayError(f"the header of {file} is not as Scene.save writes it ({error!r:.200})") from None


def joined(name: str, tables: Sequence[Array], dtype: Any) -> dict[str, Array]:
    return {
        name: np.concatenate([np.empty(0, dtype), *(table.ravel() for table in tables)]),
        f"{name}/shapes": np.array([table.shape for table in tables], np.int64).reshape(-1, 2),
    }


def split(arrays: dict[str, Array], name: str, dtype: Any, count: int | str) -> Iterator[Array]:
    values = check_table(name, arrays[name], ("n",), dtype)
    shapes = check_table(f"{name}/shapes", arrays[f"{name}/shapes"], (count, 2), np.int64).tolist()
    if any(min(shape) < 1 for shape in shapes) or sum(rows * columns for rows, columns in shapes) != len(values):
        raise TorchrayError(f"{name}/shapes does not add up to the {len(values):,} values in {name}")
    start = 0
    for rows, columns in shapes:
        yield values[start : (start := start + rows * columns)].reshape(rows, columns)


def _surfaces(arrays: dict[str, Array]) -> tuple[list[Mesh], list[HeightField]]:
    meshes, extents = len(arrays["faces/shapes"]), check_table("extents", arrays["extents"], ("n", 3), np.float64)
    limits.check("it", meshes, "meshes")
    limits.check("it", len(extents), "height fields")
    pairs = zip(split(arrays, "vertices", np.float32, meshes), split(arrays, "faces", np.int32, meshes), strict=True)
    grids = zip(split(arrays, "heights", np.float32, len(extents)), extents.tolist(), strict=True)
    return [Mesh(*pair) for pair in pairs], [HeightField(z, half_size=(x, y), base=base) for z, (x, y, base) in grids]


def _parts(arrays: dict[str, Array]) -> Parts:
    version = int(check_table("version", arrays["version"], (), np.integer))
    if checks.whole("version", version, least=1) > VERSION:
        raise UnsupportedError(f"it is in format {version}; upgrade torchray to load it")
    limits.check_bytes("its list of names", arrays["header"].nbytes, _MAX_HEADER_BYTES)
    header = json.loads(arrays["header"].tobytes())
    if version < VERSION:
        UPGRADES["scene"](header, arrays)
    meshes, fields = _surfaces(arrays)
    plain_meshes, count = len(meshes) - len(header["sheets"]), len(header["ropes"])
    for mesh, name in zip(meshes, header.get("mesh_names", ()), strict=False):
        mesh.name = name
    flexes: dict[int, Mesh | Rope] = dict(zip(header["sheets"], meshes[plain_meshes:], strict=True))
    parts = split(arrays, "rope_vertices", np.float32, count), split(arrays, "edges", np.int32, count)
    flexes |= {
        geom: Rope(vertices, edges, radius)
        for (geom, radius), vertices, edges in zip(header["ropes"], *parts, strict=True)
    }
    surfaces = [None, *meshes[:plain_meshes], *fields]
    check_ids("surface", check_table("surface", arrays["surface"], (len(header["kind"]),), np.int64), len(surfaces))
    plain: dict[str, Any] = {name: arrays[name] for name in _TABLES} | {name: tuple(header[name]) for name in _WORDS}
    encoding = Encoding(
        Description(
            **plain,
            surface=tuple(surfaces[index] for index in arrays["surface"].tolist()),
            meshes=tuple(meshes[:plain_meshes]),
            fields=tuple(fields),
            flexes=flexes,
            proxy=header["proxy"],
            note=header["note"],
            sites={name: Attachment(*_tuples(site)) for name, site in header["sites"].items()},
            cameras={
                name: Camera(Attachment(*_tuples(attachment)), *_tuples(rest))
                for name, (attachment, *rest) in header["cameras"].items()
            },
        )
    )
    selected = check_table("selected", arrays["selected"], (len(header["kind"]),), np.bool_)
    appearance = Appearance().with_plain(header, encoding.description.geom_names)
    if "num_envs" not in header:
        return encoding, selected, None, appearance
    variables = Variables(encoding, arrays["variables/selected"], header["num_envs"])
    variables.restore({key.removeprefix("variables/"): x for key, x in arrays.items() if key.startswith("variables/")})
    variables.followed = bool(header["followed"])
    return encoding, selected, variables, appearance


def _tuples(values: list[Any]) -> list[Any]:
    return [tuple(value) if isinstance(value, list) else value for value in values]
