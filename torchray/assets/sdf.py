"""Gazebo's worlds and models, with every joint at zero."""

from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from torchray import checks
from torchray.assets import height_files, markup
from torchray.assets.addresses import locate
from torchray.assets.graph import IDENTITY, Document, Node, Options, Shape, affine, turn, turn_by_rpy
from torchray.assets.mesh_files import MeshFiles
from torchray.checks import Array
from torchray.errors import TorchrayError, UnsupportedError
from torchray.files import progress, reading

# A shape has a default for each, which would hide a slip.
_PARTS = {
    "box": ("size",),
    "ellipsoid": ("radii",),
    "sphere": ("radius",),
    "cylinder": ("radius", "length"),
    "capsule": ("radius", "length"),
    "plane": ("normal", "size"),
    "mesh": ("uri", "scale", "submesh"),
    "heightmap": ("uri", "size", "pos"),
}


def read(file: Path, options: Options) -> Document:
    root = markup.parse(file, "sdf", "gazebo")
    worlds = root.findall("world")
    if len(worlds) > 1:
        raise UnsupportedError(f"it has {len(worlds)} worlds; put each in a file of its own")
    top = worlds[0] if worlds else root
    node = _Scope(top, file, _Library(options, file)).node
    for state in top.findall("state"):
        node = _restored(node, state, IDENTITY)
    return Document(node, 1.0, "z", "::")


class _Library:
    """The included files, each read once."""

    def __init__(self, options: Options, file: Path) -> None:
        self.tag, self.folders, self.meshes = options.shapes or "visual", options.folders, MeshFiles(turn_gltf=False)
        self._models: dict[Path, _Scope | None] = {file.resolve(): None}

    def model(self, address: str, within: Path) -> "_Scope":
        file = locate(address, within, self.folders)
        if file.is_dir():
            file = _model_file(file)
        if (key := file.resolve()) not in self._models:
            self._models[key] = None
            with reading(file):
                root = markup.parse(file, "sdf", "gazebo")
                model = root.find("model")
                self._models[key] = _Scope(root if model is None else model, file, self)
        scope = self._models[key]
        if scope is None:
            raise TorchrayError(f"{file.name} includes itself, as {address!r:.200}")
        return scope


def _model_file(folder: Path) -> Path:
    """Of the newest version that its model.config lists."""
    if not (folder / "model.config").is_file():
        return folder / "model.sdf"
    with reading(folder / "model.config") as config:
        listed = markup.parse(config, "model").findall("sdf")
        newest = max(listed, key=lambda each: list(map(int, each.get("version", "0").split("."))), default=None)
    return folder / ("model.sdf" if newest is None else (newest.text or "").strip())


class _Scope:
    """A world or a model, and the frames that have a name in it."""

    def __init__(self, element: Element, file: Path, library: _Library) -> None:
        self.element, self.file, self.library = element, file, library
        markup.check_spelling(element, "model", "include", "link", "static", "pose")
        self._inner: dict[Element, _Scope] = {}
        self._poses: dict[Element, Array | None] = {}
        for part in progress(list(element), f"parts of {file.name}"):
            if part.tag == "model":
                self._inner[part] = _Scope(part, file, library)
            elif part.tag == "include":
                self._inner[part] = library.model(_text(part, "uri"), file)
        # Before SDF 1.7, a joint could have its link's name.
        frames = (*element.findall("joint"), *element.findall("frame"), *self._inner, *element.findall("link"))
        self._frames = {self._name(part): part for part in frames}
        self._merged = [part for part in self._inner if _flag(part.get("merge"), "merge")]
        self.node = Node(static=_flag(element.findtext("static"), "static"))
        self.node.joints = [(_text(each, "parent"), _text(each, "child")) for each in element.findall("joint")]
        for part in element:
            if part in self._inner:
                inner, static = self._inner[part].node, part.findtext("static")
                name = self._name(part) * (part not in self._merged)
                is_static = _flag(static, "static") if static else inner.static
                self.node.children.append(replace(inner, name=name, matrix=self._pose(part), static=is_static))
            elif part.tag == "link":
                self.node.children.append(self._link(part))
            elif part.tag in ("actor", "population", "road"):
                self.node.children.append(Node(self._name(part), shape=Shape(part.tag)))

    def _name(self, part: Element) -> str:
        if part.tag == "include":
            return _text(part, "name") or self._inner[part].element.get("name", "")
        return part.get("name", "")

    def _frame(self, name: str) -> Array | None:
        if name in self._frames:
            return self._pose(self._frames[name])
        if name in ("", "__model__", "world"):
            return IDENTITY
        head, _, rest = name.partition("::")
        within = [(self._frames[head], rest)] if self._frames.get(head) in self._inner else []
        for part, inner_name in within + [(part, name) for part in self._merged]:
            if (found := self._inner[part]._frame(inner_name)) is not None:  # noqa: SLF001
                return np.asarray(self._pose(part) @ found)
        return None

    def frame(self, name: str) -> Array:
        found = self._frame(name)
        if found is None:
            raise checks.unknown_name("frame", name, self._frames)
        return found

    def _pose(self, part: Element) -> Array:
        """Of a link, joint, frame or model, in this scope."""
        if part not in self._poses:
            self._poses[part] = None
            markup.check_spelling(part, "pose")
            pose, placed = part.find("pose"), part.get("placement_frame") or _text(part, "placement_frame")
            base = {"frame": part.get("attached_to", ""), "joint": _text(part, "child")}.get(part.tag, "")
            if part.tag == "include":
                own = self._inner[part].element
                pose, placed = own.find("pose") if pose is None else pose, placed or own.get("placement_frame", "")
            matrix = self.frame(_relative_to(pose) or base) @ _matrix(pose)
            self._poses[part] = matrix @ np.linalg.inv(self._inner[part].frame(placed)) if placed else matrix
        found = self._poses[part]
        if found is None:
            raise TorchrayError(f"the pose of {self._name(part)!r:.100} is relative to itself")
        return found

    def _link(self, link: Element) -> Node:
        node = Node(self._name(link), self._pose(link), is_body=True)
        markup.check_spelling(link, "visual", "collision")
        for element in link.findall(self.library.tag):
            markup.check_spelling(element, "geometry", "pose")
            geometry, pose = element.find("geometry/*"), element.find("pose")
            if geometry is not None and geometry.tag != "empty":
                base = np.linalg.inv(node.matrix) @ self.frame(_relative_to(pose)) if _relative_to(pose) else IDENTITY
                name = element.get("name") or element.tag
                node.children.append(Node(name, base @ _matrix(pose), children=[self._shape(geometry)]))
        return node

    def _shape(self, geometry: Element) -> Node:
        kind = geometry.tag
        markup.check_spelling(geometry, *_PARTS.get(kind, ()), closed=kind not in ("mesh", "heightmap"))

        def read(name: str, *default: float) -> Array:
            return markup.numbers(geometry.findtext(name), default, f"the {name} of a <{kind}>")

        if kind in ("box", "ellipsoid"):
            size = read("size", 1, 1, 1) / 2 if kind == "box" else read("radii", 1, 1, 1)
            return Node(shape=Shape(kind, size.tolist()))
        if kind == "sphere":
            return Node(shape=Shape(kind, read("radius", 1).tolist() * 3))
        if kind in ("cylinder", "capsule"):
            radius = read("radius", 0.5 if kind == "capsule" else 1)[0]
            return Node(shape=Shape(kind, (radius, read("length", 1)[0] / 2, 0)))
        if kind == "plane":
            x, y, z = checks.array("a plane's normal", (n := read("normal", 0, 0, 1)) / np.linalg.norm(n), (3,))
            # To physics a plane has no end.
            sides = read("size", 1, 1) / 2 * (self.library.tag == "visual")
            tilt = turn((1 + z, -y, x, 0) if z > -1 else (0, 1, 0, 0))
            return Node(matrix=affine(tilt), shape=Shape(kind, (*sides, 0)))
        if kind not in ("mesh", "heightmap"):
            return Node(shape=Shape(f"<{kind}>"))
        file = locate(_text(geometry, "uri"), self.file, self.library.folders)
        if kind == "heightmap":
            return Node(matrix=affine(offset=read("pos", 0, 0, 0)), shape=_terrain(file, read("size", 1, 1, 1)))
        shape = self.library.meshes.shape(file, _text(geometry, "submesh/name"))
        matrix = affine(np.diag(read("scale", 1, 1, 1)))
        if shape.triangles and _flag(geometry.findtext("submesh/center"), "center"):
            matrix = matrix @ affine(offset=-(shape.triangles[0].min(0) + shape.triangles[0].max(0)) / 2)
        return Node(matrix=matrix, shape=shape)


def _terrain(file: Path, size: Array) -> Shape:
    """The brightest pixel is as high as the size says."""
    if file.suffix.lower() not in (".png", ".jpg", ".jpeg", ".bmp"):
        return Shape("digital elevation model")
    with reading(file):
        levels = height_files.read_heights(file)
    return Shape("hfield", (size[0] / 2, size[1] / 2, 0), heights=levels * size[2] / (levels.max() or 1))


def _restored(node: Node, state: Element, world: Array) -> Node:
    """Gazebo Classic saves where things were moved to apart from the models, as poses in the world."""
    saved, children = {(part.tag == "link", part.get("name")): part for part in state}, []
    scale = markup.numbers(state.findtext("scale"), (1, 1, 1), "a state's scale")
    for child in node.children:
        if (part := saved.get((child.is_body, child.name))) is not None:
            placed = world @ child.matrix if part.find("pose") is None else _matrix(part.find("pose"))
            child = replace(_restored(child, part, placed), matrix=np.linalg.inv(world) @ placed)
        if child.is_body:
            moved = [affine(each.matrix[:3, :3] * scale, each.matrix[:3, 3] * scale) for each in child.children]
            shapes = [replace(each, matrix=matrix) for each, matrix in zip(child.children, moved, strict=True)]
            child = replace(child, children=shapes)
        children.append(child)
    return replace(node, children=children)


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _flag(text: str | None, name: str) -> bool:
    word = (text or "").strip().lower()
    if word not in ("true", "1", "false", "0", ""):
        raise TorchrayError(f"{name} must be true or false; got {text!r:.100}")
    return word in ("true", "1")


def _relative_to(pose: Element | None) -> str:
    return "" if pose is None else pose.get("relative_to", "")


def _matrix(pose: Element | None) -> Array:
    if pose is None:
        return IDENTITY
    markup.check_spelling(pose, "@relative_to", "@degrees", "@rotation_format")
    if not (pose.text or "").strip() and (len(pose) or {"xyz", "rpy", "pos"} & set(pose.attrib)):
        raise TorchrayError("a pose has its numbers as text, as in <pose>0 0 1 0 0 0</pose>")
    if pose.get("rotation_format") == "quat_xyzw":
        values = markup.numbers(pose.text, (0, 0, 0, 0, 0, 0, 1), "a pose")
        return affine(turn(np.roll(values[3:], 1)), values[:3])
    values = markup.numbers(pose.text, (0,) * 6, "a pose")
    angles = np.radians(values[3:]) if _flag(pose.get("degrees"), "degrees") else values[3:]
    return affine(turn_by_rpy(angles), values[:3])
