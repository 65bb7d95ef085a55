"""glTF and GLB. trimesh decodes the triangles; its scene graph would drop what hangs on a camera."""

import io
import json
import re
import struct
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np

from torchray import limits
from torchray.assets.graph import Document, Node, Options, Shape, affine, mesh, turn
from torchray.assets.triangles import joined
from torchray.checks import Array
from torchray.errors import TorchrayError, UnsupportedError
from torchray.extras import optional
from torchray.files import progress, reading

# trimesh leaves these out or reads zeros, and raises no error.
_GEOMETRY_EXTENSIONS = re.compile("draco|meshopt|mesh_quantization|gpu_instancing")
_TRIANGLES, _STRIP, _FAN = 4, 5, 6


def read(file: Path, options: Options) -> Document:
    text, embedded = file.read_bytes(), b""
    if file.suffix.lower() == ".glb":
        # After the header come two chunks, each behind its length and its type.
        end = 20 + struct.unpack_from("<I", text, 12)[0]
        text, embedded = text[20:end], text[end + 8 :]
    tree = json.loads(text)
    if str(tree.get("asset", {}).get("version", "2")).startswith("1"):
        raise UnsupportedError("it is glTF 1; export it as glTF 2")
    for used in filter(
        _GEOMETRY_EXTENSIONS.search, tree.get("extensionsRequired", []) + tree.get("extensionsUsed", [])
    ):
        raise UnsupportedError(f"it uses {used}; export it as plain, uncompressed triangles")
    shapes, entries = _shapes(file, tree, embedded), tree.get("nodes", [])
    nodes = {index: Node(entry.get("name") or "", _matrix(entry)) for index, entry in enumerate(entries)}
    for entry, node in zip(entries, nodes.values(), strict=True):
        node.children = [nodes[child] for child in entry.get("children", ())]
        if "mesh" in entry:
            node.shape, shown = shapes[entry["mesh"]], tree["meshes"][entry["mesh"]]
            node.name = node.name or shown.get("name") or ""
            if "skin" in entry:
                node.shape = Shape("skinned mesh")
            elif any(entry.get("weights", shown.get("weights", ()))):
                node.shape = Shape("morphed mesh")
    roots = tree["scenes"][tree.get("scene", 0)].get("nodes", ()) if tree.get("scenes") else ()
    return Document(Node(children=[nodes[root] for root in roots]), 1.0, "y")


def _matrix(entry: dict[str, Any]) -> Array:
    if "matrix" in entry:
        return np.array(entry["matrix"], float).reshape(4, 4).T
    linear = turn(np.roll(entry["rotation"], 1)) if "rotation" in entry else np.eye(3)
    return affine(linear * entry.get("scale", 1), entry.get("translation", 0))


def _shapes(file: Path, tree: dict[str, Any], embedded: bytes) -> dict[int, Shape | None]:
    """trimesh is given the positions and indices alone, as a mesh for each primitive."""
    shapes: dict[int, Shape | None] = {}
    accessors, meshes, parts, counts = list[Any](), list[Any](), dict[int, list[str]](), [0, 0]
    for index, entry in enumerate(tree.get("meshes", ())):
        parts[index] = []
        for primitive in entry["primitives"]:
            mode = primitive.get("mode", _TRIANGLES)
            if mode < _TRIANGLES:  # no ray hits a point or a line
                continue
            given = primitive["attributes"]["POSITION"], primitive.get("indices")
            used = [tree["accessors"][each] for each in given if each is not None]
            if mode == _FAN or any("sparse" in each or "bufferView" not in each for each in used):
                shapes[index] = Shape("triangle fans" if mode == _FAN else "sparse or empty accessors")
                continue
            counts[0] += abs(used[0]["count"])
            counts[1] += abs(used[-1]["count"]) // (1 if mode == _STRIP else 3)
            plain = {"mode": mode, "attributes": {"POSITION": len(accessors)}}
            plain |= {"indices": len(accessors) + 1} if len(used) > 1 else {}
            parts[index].append(str(len(meshes)))
            meshes.append({"name": parts[index][-1], "primitives": [plain]})
            accessors += used
    limits.check("it", counts[1], "triangles")
    limits.check("it", counts[0], "vertices")
    buffers = {"": embedded}
    for uri in {buffer.setdefault("uri", "") for buffer in tree.get("buffers", ())}:
        if uri and not uri.startswith("data:"):
            buffers[uri] = _buffer(file, uri)
            limits.check_bytes("with its buffers it", sum(map(len, buffers.values())), limits.LIMITS["bytes of a file"])
    bare = {key: tree.get(key, []) for key in ("buffers", "bufferViews")} | {"accessors": accessors, "meshes": meshes}
    decoded = optional("trimesh").exchange.gltf.load_gltf(io.BytesIO(json.dumps(bare).encode()), buffers)["geometry"]
    for index, names in progress(parts.items(), f"meshes of {file.name}"):
        whole = joined((decoded[name]["vertices"], decoded[name]["faces"].astype(np.int64)) for name in names)
        shapes.setdefault(index, mesh(tree["meshes"][index].get("name") or f"mesh_{index}", *whole))
    return shapes


def _buffer(gltf: Path, uri: str) -> bytes:
    relative = Path(unquote(uri))
    if urlsplit(uri).scheme or relative.is_absolute() or ".." in relative.parts:
        raise TorchrayError(f"its buffer {uri!r:.200} is not in its folder, and nothing is fetched; export it as GLB")
    with reading(gltf.parent / relative) as file:
        return file.read_bytes()
