"""A file as one mesh, as a robot's link or a map shows it. Materials and textures are never opened."""

from pathlib import Path

from torchray import checks, limits
from torchray.assets import dae, gltf, obj, ply, stl
from torchray.assets.graph import UPRIGHT, Geom, Options, Shape, affine, flatten
from torchray.assets.triangles import Triangles, joined, transformed
from torchray.errors import TorchrayError, UnsupportedError
from torchray.files import reading

READERS = {
    ".obj": obj.read,
    ".stl": stl.read,
    ".ply": ply.read,
    ".gltf": gltf.read,
    ".glb": gltf.read,
    ".dae": dae.read,
}
NO_SURFACE = "it holds no surface that a ray could hit; it may be cut short, or of another format"


def merged(geoms: list[Geom]) -> Triangles:
    """Float64 vertices and faces of them all."""
    parts = []
    for geom in geoms:
        if geom.shape.triangles is None:
            raise UnsupportedError(f"{geom.name!r:.200} is of kind {geom.shape.kind!r}; export it as plain triangles")
        parts.append((*geom.shape.triangles, geom.matrix[:3, :3], geom.matrix[:3, 3]))
    if not parts:
        raise TorchrayError(NO_SURFACE)
    limits.check("it", sum(len(part[1]) for part in parts), "triangles")
    limits.check("it", sum(len(part[0]) for part in parts), "vertices")
    return joined(transformed(*part) for part in parts)


def read_triangles(file: Path) -> Triangles:
    """In the file's own units and axes."""
    with reading(file):
        return merged(flatten(READERS[file.suffix.lower()](file, Options()).root)[0])


class MeshFiles:
    """The meshes of a robot or a world, each read once, in metres. ROS and Gazebo ignore a DAE file's up axis."""

    def __init__(self, *, turn_gltf: bool) -> None:
        self._turn_gltf = turn_gltf
        self._geoms: dict[Path, list[Geom]] = {}
        self._shapes: dict[tuple[Path, str], Shape] = {}

    def shape(self, file: Path, part: str = "") -> Shape:
        """All of its objects, or those with the name `part`."""
        suffix = file.suffix.lower()
        if suffix not in READERS:
            return Shape(f"{suffix} mesh", name=file.stem)
        if (file, part) not in self._shapes:
            with reading(file):
                if file not in self._geoms:
                    document = READERS[suffix](file, Options())
                    upright = UPRIGHT["y" if self._turn_gltf and READERS[suffix] is gltf.read else "z"]
                    self._geoms[file] = flatten(document.root, affine(upright * (document.scale or 1)))[0]
                geoms = [geom for geom in self._geoms[file] if part in ("", geom.name)]
                geoms = geoms or [geom for geom in self._geoms[file] if part == geom.shape.name]
                if part and not geoms:
                    raise checks.unknown_name("object", part, {geom.name for geom in self._geoms[file]})
                others = [geom.shape for geom in geoms if geom.shape.triangles is None]
                name = part or file.stem
                self._shapes[file, part] = others[0] if others else Shape("mesh", name=name, triangles=merged(geoms))
            kept = [shape.triangles for shape in self._shapes.values() if shape.triangles]
            limits.check("with its meshes it", sum(len(faces) for _, faces in kept), "triangles")
        return self._shapes[file, part]
