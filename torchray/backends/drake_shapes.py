"""Drake's shapes in MuJoCo's terms."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from torchray.assets import mesh_files
from torchray.assets.graph import UPRIGHT
from torchray.assets.triangles import Triangles, transformed, triangulate
from torchray.backends.parts import Shape
from torchray.errors import TorchrayError
from torchray.extras import optional
from torchray.files import reading
from torchray.scene import Mesh

_PRIMITIVES: dict[str, Callable[[Any], Shape]] = {
    "HalfSpace": lambda _: Shape("plane"),
    "Sphere": lambda shape: Shape("sphere", (shape.radius(), 0, 0)),
    "Capsule": lambda shape: Shape("capsule", (shape.radius(), shape.length() / 2, 0)),
    "Ellipsoid": lambda shape: Shape("ellipsoid", (shape.a(), shape.b(), shape.c())),
    "Cylinder": lambda shape: Shape("cylinder", (shape.radius(), shape.length() / 2, 0)),
    "Box": lambda shape: Shape("box", tuple(shape.size() / 2)),
}


class Shapes:
    """Geoms that show one file at one scale share one surface."""

    def __init__(self) -> None:
        self._surfaces: dict[tuple[Any, ...], Shape] = {}

    def of(self, shape: Any) -> Shape:
        kind = type(shape).__name__
        if kind not in ("Mesh", "Convex"):
            return _PRIMITIVES[kind](shape) if kind in _PRIMITIVES else Shape(kind)
        if kind == "Mesh" and shape.extension() not in (".obj", ".gltf", ".stl"):
            return Shape(f"{shape.extension()} mesh")
        source = shape.source()
        key = (kind, source.path() if source.is_path() else _contents(source.in_memory()), *shape.scale3())
        if key not in self._surfaces:
            self._surfaces[key] = Shape("mesh", surface=Mesh(*(_hull if kind == "Convex" else _triangles)(shape)))
        return self._surfaces[key]


def _contents(memory: Any) -> tuple[str, ...]:
    """The text of a glTF file does not tell its buffers apart."""
    files = memory.mesh_file, *memory.supporting_files.values()
    return tuple(file.sha256().to_string() if hasattr(file, "sha256") else str(file) for file in files)


def _hull(shape: Any) -> Triangles:
    try:
        hull = shape.GetConvexHull()
    except RuntimeError as error:
        raise TorchrayError(f"Drake cannot make the hull of {shape.source().description()}: {error}") from None
    vertices = np.array([hull.vertex(index) for index in range(hull.num_vertices())])
    faces = map(hull.element, range(hull.num_elements()))
    polygons = ([face.vertex(corner) for corner in range(face.num_vertices())] for face in faces)
    return vertices, triangulate(vertices, polygons)


def _triangles(shape: Any) -> Triangles:
    source = shape.source()
    if source.is_path():
        return _read(Path(source.path()), shape.scale3())
    memory = source.in_memory()
    with TemporaryDirectory() as folder:
        file = Path(folder, f"in_memory{shape.extension()}")
        for name, content in memory.supporting_files.items():
            target = (file.parent / name).resolve()
            if target.is_relative_to(file.parent.resolve()):
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(content.contents() if hasattr(content, "contents") else Path(content).read_bytes())
        file.write_bytes(memory.mesh_file.contents())
        return _read(file, shape.scale3())


def _read(file: Path, scale: Any) -> Triangles:
    if file.suffix.lower() == ".obj":
        # Drake's own reader, so that polygons are split as Drake splits them.
        with reading(file):
            mesh = optional("pydrake.geometry").ReadObjToTriangleSurfaceMesh(file, scale)
        faces = [[triangle.vertex(corner) for corner in range(3)] for triangle in mesh.triangles()]
        return np.array(mesh.vertices()), np.array(faces)
    upright = UPRIGHT["y" if file.suffix.lower() == ".gltf" else "z"]
    return transformed(*mesh_files.read_triangles(file), np.diag(scale) @ upright)
