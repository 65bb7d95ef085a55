"""Triangles from OBJ, STL, PLY and glTF files. Materials and textures are never opened."""

import io
import json
import re
import struct
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np

from torchray import checks
from torchray.assets.files import check_file, check_limit, reading
from torchray.assets.triangles import Triangles, joined, transformed, triangulate
from torchray.errors import TorchrayError, UnsupportedError
from torchray.extras import optional

# A quarter turn about x, which takes glTF's up to ours.
Y_UP = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])
# trimesh leaves these out or reads zeros, and raises no error.
_GEOMETRY_EXTENSIONS = re.compile("draco|meshopt|mesh_quantization|gpu_instancing")
_TRIANGLES, _STRIP, _FAN = 4, 5, 6
_UNEVEN_PLY = "it is cut short, or is binary with faces of mixed sizes; export it triangulated, or as ASCII"


def read_triangles(file: Path) -> Triangles:
    """Float64 vertices and faces, in the file's own units and axes. Its suffix must be one of `SUFFIXES`."""
    with reading(file):
        vertices, faces = _READERS[file.suffix.lower()](file)
        check_limit(len(faces), "triangles")
        if not len(faces):
            raise TorchrayError(
                "it holds points but no faces, and rays need a surface; mesh the point cloud, or export it again"
                if len(vertices)
                else "it holds no triangles; it may be cut short, of another format, or text that is not UTF-8"
            )
        return checks.array("vertices", vertices, ("n", 3)), faces


def _obj(file: Path) -> Triangles:
    """trimesh misplaces faces after a BOM, a tab or an indent, and those with relative indices."""
    points: list[tuple[float, float, float]] = []
    polygons = []
    text = file.read_text("utf-8-sig", errors="replace").replace("\\\n", " ")
    check_limit(text.count("\nf "), "triangles")
    check_limit(text.count("\nv "), "vertices")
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
    check_limit(facets, "triangles")
    vertices, faces = _flattened(data, "stl", {})
    if len(faces) != facets:
        raise TorchrayError(f"only {len(faces)} of its {facets} triangles are whole; it is damaged or cut short")
    return vertices, faces


def _ply(file: Path) -> Triangles:
    header, end, body = file.read_bytes().partition(b"end_header")
    text = header.decode("utf-8-sig", "replace")
    for element, count in re.findall(r"\belement\s+(vertex|face)\s+(\d+)", text):
        check_limit(int(count), "vertices" if element == "vertex" else "triangles")
    is_ascii = re.search(r"format\s+ascii", text) is not None
    header = text.encode() + end
    stream = io.BytesIO(_tidy(header + body) if is_ascii else _tidy(header) + body)
    try:
        loaded = optional("trimesh.exchange.ply").load_ply(stream, fix_texture=False, skip_materials=True)
    except ValueError as error:
        if "unexpected length" not in str(error):
            raise
        raise TorchrayError(_UNEVEN_PLY) from None
    vertices, polygons = np.asarray(loaded.get("vertices", np.zeros((0, 3))), float), []
    elements = loaded["metadata"]["_ply_raw"]
    if elements.get("face", {}).get("length"):
        # The polygons as they were saved, since trimesh fans them from their first corner.
        face = elements["face"]
        polygons = face["data"][next(name for name in face["properties"] if name.startswith("vertex_ind"))]
        if polygons.dtype.names:
            # trimesh takes every face to be as long as the first, and notices only if the total is off.
            if np.ptp(polygons["f0"]):
                raise TorchrayError(_UNEVEN_PLY)
            polygons = polygons["f1"]
        polygons = polygons[None] if polygons.ndim == 1 and polygons.dtype != object else polygons
    for name, found in (("vertex", len(vertices)), ("face", len(polygons))):
        if name in elements and found != elements[name]["length"]:
            raise TorchrayError(f"it has {found} of its {elements[name]['length']} {name} lines; it is cut short")
    if is_ascii and len(polygons) and list(elements)[-1] == "face" and len(elements["face"]["properties"]) == 1:
        corners = int(stream.getvalue().rpartition(b"\n")[2].split()[0])
        if len(polygons[-1]) < corners:
            raise TorchrayError(f"its last face has {len(polygons[-1])} of its {corners} corners; it is cut short")
    return vertices, triangulate(vertices, polygons)


def _tidy(text: bytes) -> bytes:
    """trimesh takes a blank line for a row, and knows no CR line ends."""
    return b"\n".join(line for line in text.splitlines() if line.strip())


def _gltf(file: Path) -> Triangles:
    text, embedded = file.read_bytes(), b""
    if file.suffix.lower() == ".glb":
        # After the header come two chunks, each behind its length and its type.
        end = 20 + struct.unpack_from("<I", text, 12)[0]
        text, embedded = text[20:end], text[end + 8 :]
    tree = json.loads(text)
    unreadable = next(_unreadable(tree), None)
    if unreadable:
        raise UnsupportedError(f"it uses {unreadable}; export it as plain, uncompressed triangles")
    _check_nodes(tree)
    for node in tree.get("nodes", ()):
        # trimesh drops the mesh and the place of a node that has a camera.
        node.pop("camera", None)
    buffers = {"": embedded}
    for uri in {buffer.setdefault("uri", "") for buffer in tree.get("buffers", ())}:
        if uri and not uri.startswith("data:"):
            buffers[uri] = _buffer(file, uri)
            check_limit(sum(map(len, buffers.values())), "bytes", "with its buffers it")
    return _flattened(json.dumps(tree).encode(), "gltf", buffers)


def _check_nodes(tree: dict[str, Any]) -> None:
    """They must form trees, and their meshes be within the limits when every instance is counted."""
    nodes, counts = tree.get("nodes", ()), [abs(accessor["count"]) for accessor in tree.get("accessors", ())]
    roots = {root for scene in tree.get("scenes", ()) for root in scene.get("nodes", ())}
    listed = [*roots, *(child for node in nodes for child in node.get("children", ()))]
    if len(set(listed)) < len(listed) or min(listed, default=0) < 0:
        raise TorchrayError("a node has two parents or is its own ancestor; the file is damaged")
    instances, triangles, vertices = Counter(node.get("mesh") for node in nodes), 0, 0
    for index, mesh in enumerate(tree.get("meshes", ())):
        for primitive in mesh["primitives"]:
            copies, points = max(instances[index], 1), primitive["attributes"]["POSITION"]
            corners = counts[primitive.get("indices", points)]
            triangles += copies * {_TRIANGLES: corners // 3, _STRIP: corners - 2}.get(
                primitive.get("mode", _TRIANGLES), 0
            )
            vertices += copies * counts[points]
    check_limit(triangles, "triangles")
    check_limit(vertices, "vertices")


def _unreadable(tree: dict[str, Any]) -> Iterator[str]:
    used = (*tree.get("extensionsRequired", ()), *tree.get("extensionsUsed", ()))
    yield from filter(_GEOMETRY_EXTENSIONS.search, used)
    if any("skin" in node for node in tree.get("nodes", ())):
        yield "a skin"
    if any(any(part.get("weights", ())) for part in (*tree.get("meshes", ()), *tree.get("nodes", ()))):
        yield "morph targets"
    for primitive in (each for mesh in tree.get("meshes", ()) for each in mesh["primitives"]):
        if primitive.get("mode") == _FAN:
            yield "triangle fans"
        accessors = (primitive["attributes"].get("POSITION"), primitive.get("indices"))
        for accessor in (tree["accessors"][index] for index in accessors if index is not None):
            if "sparse" in accessor or "bufferView" not in accessor:
                yield "sparse or empty accessors"


def _buffer(gltf: Path, uri: str) -> bytes:
    relative = Path(unquote(uri))
    if urlsplit(uri).scheme or relative.is_absolute() or ".." in relative.parts:
        raise TorchrayError(f"its buffer {uri!r:.200} is not in its folder, and nothing is fetched; export it as GLB")
    check_file(gltf.parent / relative, f"its buffer {relative}")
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


_READERS = {".obj": _obj, ".stl": _stl, ".ply": _ply, ".gltf": _gltf, ".glb": _gltf}
SUFFIXES = tuple(_READERS)
