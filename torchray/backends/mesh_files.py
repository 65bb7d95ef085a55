"""Triangles from OBJ, STL, PLY and glTF files. Materials and textures are never opened."""

import io
import json
import os
import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np

from torchray import checks
from torchray.backends.parts import transformed
from torchray.checks import Array
from torchray.errors import TorchrayError, UnsupportedError
from torchray.extras import optional

MAX_BYTES = 2 * 2**30
# A quarter turn about x, which takes glTF's up to ours.
Y_UP = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])
# trimesh leaves these out or reads zeros, and raises no error.
_GEOMETRY_EXTENSIONS = re.compile("draco|meshopt|mesh_quantization|gpu_instancing")
_TRIANGLE_FAN = 6

Triangles = tuple[Array, Array]


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Names the file in whatever goes wrong. Parsers meet a damaged one with errors of every type."""
    try:
        _check_size(file)
        yield
    except TorchrayError as error:
        raise type(error)(f"cannot read {file}: {error}") from None
    except Exception as error:
        raise TorchrayError(
            f"cannot read {file}: it is damaged, cut short or of another format ({error!r:.200}); export it again"
        ) from error


def _check_size(file: Path, subject: str = "it") -> None:
    if not file.is_file():
        raise TorchrayError(f"{subject} is a folder" if file.is_dir() else f"{subject} does not exist")
    if not os.access(file, os.R_OK):
        raise TorchrayError(f"{subject} lacks the permission to be read")
    size = file.stat().st_size
    if not size:
        raise TorchrayError(f"{subject} is empty")
    if size > MAX_BYTES:
        raise TorchrayError(f"{subject} has {size:,} bytes, and the limit is {MAX_BYTES:,}; simplify or crop it")


def read_triangles(file: Path) -> Triangles:
    """Float64 vertices and faces, in the file's own units and axes. Its suffix must be one of `SUFFIXES`."""
    with reading(file):
        vertices, faces = _READERS[file.suffix.lower()](file)
        if not len(faces):
            raise TorchrayError(
                "it holds points but no faces, and rays need a surface; mesh the point cloud, or export it again"
                if len(vertices)
                else "it holds no triangles; it may be damaged, cut short or of another format"
            )
        return checks.array("vertices", vertices, ("n", 3)), faces


def triangulate(vertices: Array, polygons: Iterable[Sequence[int] | Array]) -> Array:
    by_corners = defaultdict(list)
    for polygon in polygons:
        by_corners[len(polygon)].append(polygon)
    if min(by_corners, default=3) < 3:
        raise TorchrayError("a face has fewer than 3 corners; the file is damaged or cut short")
    groups = [_indexing(vertices, np.array(group, np.int64)) for group in by_corners.values()]
    return np.concatenate([np.zeros((0, 3), np.int64), *(_fans(vertices, group) for group in groups)])


def _indexing(vertices: Array, faces: Array) -> Array:
    if faces.size and (faces.min() < 0 or faces.max() >= len(vertices)):
        raise TorchrayError(f"a face refers to a vertex that is not among the {len(vertices)}; the file is damaged")
    return faces


def _fans(vertices: Array, polygons: Array) -> Array:
    """Each polygon is fanned from a corner that sees all of it: from another, a concave one would gain area."""
    corners = polygons.shape[1]
    if corners == 3:
        return polygons
    fan, done = np.array([[0, i, i + 1] for i in range(1, corners - 1)]), []
    for _ in range(corners):
        a, b, c = np.moveaxis(vertices[polygons[:, fan]], 2, 0)
        areas = np.cross(b - a, c - a)
        total = areas.sum(1, keepdims=True)
        # The margin is for corners on a straight edge, whose coordinates were rounded.
        folds = ((areas * total).sum(-1) < -1e-4 * (total**2).sum(-1)).any(1)
        done.append(polygons[~folds])
        polygons = np.roll(polygons[folds], -1, 1)
        if not len(polygons):
            break
    # A quad that folds from every corner crosses itself, so no split is better than another.
    if len(polygons) and corners > 4:
        raise UnsupportedError(f"it has a concave face of {corners} corners; export it with its faces triangulated")
    return np.concatenate([*done, polygons])[:, fan].reshape(-1, 3)


def _obj(file: Path) -> Triangles:
    """trimesh misplaces faces after a BOM, a tab or an indent, and those with relative indices."""
    points: list[tuple[float, float, float]] = []
    polygons = []
    text = file.read_text("utf-8-sig", errors="replace").replace("\\\n", " ")
    for line in text.split("\n"):
        word, *values = line.partition("#")[0].split() or [""]
        try:
            if word == "v":
                points.append((float(values[0]), float(values[1]), float(values[2])))
            elif word == "f":
                indices = (int(value.partition("/")[0]) for value in values)
                polygons.append([index + len(points) if index < 0 else index - 1 for index in indices])
        except (ValueError, IndexError):
            wanted = "three numbers, with decimal points" if word == "v" else "vertex numbers"
            raise TorchrayError(f"the line {line.strip()!r:.100} must hold {wanted}") from None
        if word == "surf":
            raise UnsupportedError("it has free-form surfaces; export it as polygons")
    vertices = np.array(points).reshape(-1, 3)
    return vertices, triangulate(vertices, polygons)


def _stl(file: Path) -> Triangles:
    data = file.read_bytes()
    facets = int.from_bytes(data[80:84], "little")
    if len(data) != 84 + 50 * facets:
        text = file.read_text("utf-8-sig", errors="replace").lower()
        # A solid's name may hold the words that trimesh looks for.
        text = re.sub(r"(?m)^([ \t]*(?:end)?solid).*", r"\1", text)
        data, facets = text.encode(), text.count("loop") - text.count("endloop")
    vertices, faces = _flattened(data, "stl", {})
    if len(faces) != facets:
        raise TorchrayError(f"only {len(faces)} of its {facets} triangles are whole; it is damaged or cut short")
    return vertices, faces


def _ply(file: Path) -> Triangles:
    header, end, body = file.read_bytes().partition(b"end_header")
    stream = io.BytesIO(header.decode("utf-8-sig", "replace").encode() + end + body)
    try:
        loaded = optional("trimesh.exchange.ply").load_ply(stream, fix_texture=False, skip_materials=True)
    except ValueError as error:
        if "unexpected length" not in str(error):
            raise
        raise TorchrayError(
            "it is cut short, or is binary with faces of mixed sizes; export it triangulated, or as ASCII"
        ) from None
    vertices, polygons = np.asarray(loaded.get("vertices", np.zeros((0, 3))), float), []
    elements = loaded["metadata"]["_ply_raw"]
    if elements.get("face", {}).get("length"):
        # The polygons as they were saved, since trimesh fans them from their first corner.
        face = elements["face"]
        polygons = face["data"][next(name for name in face["properties"] if name.startswith("vertex_ind"))]
        polygons = polygons["f1"] if polygons.dtype.names else polygons
        polygons = polygons[None] if polygons.ndim == 1 and polygons.dtype != object else polygons
    for name, found in (("vertex", len(vertices)), ("face", len(polygons))):
        if name in elements and found != elements[name]["length"]:
            raise TorchrayError(f"it has {found} of its {elements[name]['length']} {name} lines; it is cut short")
    return vertices, triangulate(vertices, polygons)


def _gltf(file: Path) -> Triangles:
    data, kind = file.read_bytes(), file.suffix.lower()[1:]
    if kind == "glb":
        tree = json.loads(data[20 : 20 + struct.unpack_from("<I", data, 12)[0]])
    else:
        tree = json.loads(data)
        data = json.dumps(tree).encode()
    unreadable = next(_unreadable(tree), None)
    if unreadable:
        raise UnsupportedError(f"it uses {unreadable}; export it as plain, uncompressed triangles")
    uris = (buffer.get("uri", "data:") for buffer in tree.get("buffers", ()))
    return _flattened(data, kind, {uri: _buffer(file, uri) for uri in uris if not uri.startswith("data:")})


def _unreadable(tree: dict[str, Any]) -> Iterator[str]:
    used = (*tree.get("extensionsRequired", ()), *tree.get("extensionsUsed", ()))
    yield from filter(_GEOMETRY_EXTENSIONS.search, used)
    if any("skin" in node for node in tree.get("nodes", ())):
        yield "a skin"
    if any(any(part.get("weights", ())) for part in (*tree.get("meshes", ()), *tree.get("nodes", ()))):
        yield "morph targets"
    for primitive in (each for mesh in tree.get("meshes", ()) for each in mesh["primitives"]):
        if primitive.get("mode") == _TRIANGLE_FAN:
            yield "triangle fans"
        accessors = (primitive["attributes"].get("POSITION"), primitive.get("indices"))
        if any(index is not None and "sparse" in tree["accessors"][index] for index in accessors):
            yield "sparse accessors"


def _buffer(gltf: Path, uri: str) -> bytes:
    relative = Path(unquote(uri))
    if urlsplit(uri).scheme or relative.is_absolute() or ".." in relative.parts:
        raise TorchrayError(f"its buffer {uri!r:.200} is not in its folder, and nothing is fetched; export it as GLB")
    _check_size(gltf.parent / relative, f"its buffer {relative}")
    return (gltf.parent / relative).read_bytes()


def _flattened(data: bytes, kind: str, buffers: dict[str, bytes]) -> Triangles:
    """Every instance in the file's scene graph, where its nodes put it."""
    trimesh = optional("trimesh")
    scene = trimesh.load_scene(io.BytesIO(data), kind, resolver=buffers, process=False, skip_materials=True)
    instances = ((matrix, scene.geometry[name]) for matrix, name in map(scene.graph.get, scene.graph.nodes_geometry))
    return joined(
        transformed(np.asarray(part.vertices), np.asarray(part.faces), matrix[:3, :3], matrix[:3, 3])
        for matrix, part in instances
        if isinstance(part, trimesh.Trimesh)
    )


def joined(parts: Iterable[Triangles]) -> Triangles:
    vertices, faces, count = [np.zeros((0, 3))], [np.zeros((0, 3), np.int64)], 0
    for points, triangles in parts:
        vertices.append(points)
        faces.append(_indexing(points, triangles) + count)
        count += len(points)
    return np.concatenate(vertices), np.concatenate(faces)


_READERS = {".obj": _obj, ".stl": _stl, ".ply": _ply, ".gltf": _gltf, ".glb": _gltf}
SUFFIXES = tuple(_READERS)
