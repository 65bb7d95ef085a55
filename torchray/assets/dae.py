"""COLLADA, through pycollada."""

import io
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from torchray.assets import markup
from torchray.assets.graph import Document, Node, Options, Shape, mesh
from torchray.assets.triangles import indexing, split
from torchray.errors import TorchrayError, UnsupportedError
from torchray.extras import optional
from torchray.files import progress

_TRANSFORMS = {"matrix": "MatrixTransform", "translate": "TranslateTransform"}
_TRANSFORMS |= {"rotate": "RotateTransform", "scale": "ScaleTransform"}
_FACES = ("triangles", "tristrips", "trifans", "polylist", "polygons")


def read(file: Path, options: Options) -> Document:
    """pycollada gets the parts that have shape, one at a time: it refuses a whole file over a broken material."""
    root, collada = markup.parse(file, "COLLADA"), optional("collada")
    shapes = {
        entry.get("id"): _shape(entry) for entry in progress(root.findall("*/geometry"), f"meshes of {file.name}")
    }
    scenes = root.findall("*/visual_scene")
    nodes = {entry: Node(entry.get("name") or entry.get("id") or "") for entry in [*scenes, *root.iter("node")]}
    # Exporters give a scene the id of its first node.
    by_id, scene_by_id = ({entry.get("id"): nodes[entry] for entry in part} for part in (root.iter("node"), scenes))
    for entry, node in nodes.items():
        for part in entry:
            if part.tag in _TRANSFORMS:
                node.matrix = node.matrix @ getattr(collada.scene, _TRANSFORMS[part.tag]).load(None, part).matrix
            elif part.tag in ("lookat", "skew") and any(_has_shape(each) for each in entry.iter()):
                raise UnsupportedError(f"the node {node.name!r:.100} has a <{part.tag}>; export it with matrices")
            elif part.tag == "node":
                node.children.append(nodes[part])
            elif part.tag == "instance_node":
                node.children.append(_target(part, by_id))
            elif part.tag == "instance_geometry":
                node.children.append(Node(shape=_target(part, shapes)))
            elif part.tag == "instance_controller":
                node.children.append(Node(shape=Shape("skinned or morphed mesh")))
    shown, unit = root.find("scene/instance_visual_scene"), root.find("asset/unit")
    if not scenes:
        raise TorchrayError("it has no <visual_scene> that places its geometry")
    # Some exporters write this one number with their locale's comma.
    metres = markup.numbers(None if unit is None else unit.get("meter", "").replace(",", "."), [1], "its unit")
    up = (root.findtext("asset/up_axis") or "Y_UP").strip()[0].lower()
    return Document(nodes[scenes[0]] if shown is None else _target(shown, scene_by_id), metres[0], up)


def _has_shape(element: Element) -> bool:
    return element.tag in ("instance_geometry", "instance_node", "instance_controller")


def _target(instance: Element, by_id: dict[str | None, Any]) -> Any:
    url = instance.get("url", "")
    if url.removeprefix("#") not in by_id:
        raise TorchrayError(f"it refers to {url!r:.200}, which is not in it; export it as one file")
    return by_id[url.removeprefix("#")]


def _shape(geometry: Element) -> Shape | None:
    name, content = geometry.get("name") or geometry.get("id") or "", geometry.find("mesh")
    if content is None:
        return Shape(next((part.tag for part in geometry if part.tag in ("brep", "convex_mesh")), "spline"))
    if content.find("polygons/ph") is not None:
        return Shape("polygons with holes")
    faces = [part for part in content if part.tag in _FACES and (part.findtext("p") or "").strip()]
    if not faces:
        return None
    # Normals and texture coordinates are often broken. They are not needed.
    for part in faces:
        inputs = part.findall("input")
        (vertex,) = (each for each in inputs if each.get("semantic") == "VERTEX")
        stride, offset = 1 + max(int(each.get("offset", 0)) for each in inputs), int(vertex.get("offset", 0))
        for indices in part.findall("p"):
            indices.text = " ".join((indices.text or "").split()[offset::stride])
        vertex.set("offset", "0")
        part[:] = [vertex, *part.findall("vcount"), *part.findall("p")]
    (vertices,) = content.findall("vertices")
    vertices[:] = vertices.findall("input[@semantic='POSITION']")
    (source,) = (each for each in content.findall("source") if f"#{each.get('id')}" == vertices[0].get("source"))
    if "n" in (source.findtext("float_array") or "").lower():  # pycollada reads NaN as 0
        raise TorchrayError(f"the vertices of {name!r:.100} must be finite")
    content[:], geometry[:] = [source, vertices, *faces], [content]
    alone = Element("COLLADA", xmlns="http://www.collada.org/2005/11/COLLADASchema")
    ElementTree.SubElement(alone, "library_geometries").append(geometry)
    (loaded,) = optional("collada").Collada(io.BytesIO(ElementTree.tostring(alone))).geometries
    points = np.asarray(loaded.primitives[0].vertex, float)
    return mesh(name, points, np.concatenate([_faces(points, part) for part in loaded.primitives]))


def _faces(points: Any, part: Any) -> Any:
    corners = np.asarray(part.vertex_index, np.int64).ravel()
    if not hasattr(part, "vcounts"):
        return indexing(points, corners.reshape(-1, 3))
    counts = np.asarray(part.vcounts, np.int64)
    if counts.sum() != len(corners):
        raise TorchrayError(f"its faces have {counts.sum()} corners and {len(corners)} indices; the file is damaged")
    return split(points, counts[counts > 2], corners[np.repeat(counts > 2, counts)])
