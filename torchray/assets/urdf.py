"""URDF: links, their shapes, and their poses with every joint at zero. Inertias and materials are not read."""

import os
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from torchray.assets import markup
from torchray.assets.addresses import locate, packages_in
from torchray.assets.graph import IDENTITY, Document, Node, Options, Shape, affine, turn_by_rpy
from torchray.assets.mesh_files import MeshFiles
from torchray.checks import Array
from torchray.errors import TorchrayError
from torchray.files import progress


class Robot:
    def __init__(self, file: Path, folders: Sequence[Path] = ()) -> None:
        self.file, self.folders, self.meshes = file, folders, MeshFiles(turn_gltf=True)
        self.root = markup.parse(file, "robot")
        parts = (each for part in self.root if part.tag in ("link", "joint") for each in part.iter())
        has_values = any("${" in value for each in parts for value in each.attrib.values())
        if has_values or any(each.tag.startswith("xacro:") for each in self.root.iter()):
            raise TorchrayError("it has xacro macros; expand them first, with: xacro IN > OUT.urdf")
        compiler = self.root.find("mujoco/compiler")
        self.compiler = {} if compiler is None else dict(compiler.attrib)
        markup.check_spelling(self.root, "link", "joint")
        for link in self.root.findall("link"):
            markup.check_spelling(link, "visual", "collision")
        for joint in self.root.findall("joint"):
            _check_origin(joint)
        addresses = (mesh.get("filename", "") for mesh in self.root.iterfind("link/*/geometry/mesh"))
        self._packages = packages_in(addresses)

    def has(self, tag: str) -> bool:
        """Whether it has a "visual" or a "collision" shape."""
        return self.root.find(f"link/{tag}/geometry/*") is not None

    def shape(self, element: Element) -> tuple[Shape, Array] | None:
        """Of a <visual> or a <collision>, with its scale."""
        _check_origin(element, "geometry")
        geometry = element.find("geometry/*")
        if geometry is None:
            return None
        kind = geometry.tag.removeprefix("drake:")

        def read(name: str, count: int = 1) -> Array:
            return markup.numbers(geometry.get(name), [np.nan] * count, f"the {name} of a <{kind}>")

        if kind == "mesh":
            markup.check_spelling(geometry, "@filename", "@scale")
            # One number stands for three in many files.
            scale = geometry.get("scale", "")
            is_one = len(scale.split()) == 1 and scale.count(",") < 2
            factors = markup.numbers(scale, (1,) if is_one else (1, 1, 1), "a mesh's scale") * np.ones(3)
            return self.meshes.shape(self._mesh_file(geometry.get("filename", ""))), factors
        size = np.zeros(3)
        if kind == "box":
            size = read("size", 3) / 2
        elif kind == "sphere":
            size += read("radius")
        elif kind == "ellipsoid":
            size = np.concatenate([read(axis) for axis in "abc"])
        elif kind in ("cylinder", "capsule"):
            size[:2] = read("radius")[0], read("length")[0] / 2
        else:
            kind = f"<{kind}>"
        return Shape(kind, size.tolist()), np.ones(3)

    def _mesh_file(self, address: str) -> Path:
        """A file that was made for MuJoCo may have its meshes in `meshdir`, and name that folder again."""
        folder = self.file.parent / self.compiler.get("meshdir", self.compiler.get("assetdir", ""))
        stripped = folder / address.replace("\\", "/").rpartition("/")[2]
        for place in [stripped] * (self.compiler.get("strippath") == "true") + [folder / address]:
            if os.path.isfile(place):
                return place
        return locate(address, self.file, self.folders, self._packages)


def read(file: Path, options: Options) -> Document:
    robot, links = Robot(file, options.folders), dict[str, Node]()
    tag = options.shapes or ("visual" if robot.has("visual") else "collision")
    for link in progress(robot.root.findall("link"), f"links of {file.name}"):
        name = link.get("name", "")
        if not name or name in links:
            raise TorchrayError(f"each link needs a name of its own; got {name!r:.100} again or empty")
        links[name] = Node(name, is_body=name != "world")
        for element in link.findall(tag):
            try:
                found = robot.shape(element)
            except TorchrayError as error:
                other = "; or try shapes='collision'" * (
                    not options.shapes and tag == "visual" and robot.has("collision")
                )
                raise type(error)(f"for the link {name!r:.100}, {error}{other}") from None
            if found is not None:
                matrix = origin(element) @ affine(np.diag(found[1]))
                links[name].children.append(Node(element.get("name") or name, matrix, found[0]))
    roots = dict(links)
    for joint in robot.root.findall("joint"):
        parent, child = (next((each.get("link", "") for each in joint.findall(end)), "") for end in ("parent", "child"))
        if parent == "world" and parent not in links:
            roots[parent] = links[parent] = Node(parent)
        for name in {parent, child}.difference(links):
            raise TorchrayError(f"the joint {joint.get('name')!r:.100} names the link {name!r:.100}, which it lacks")
        if roots.pop(child, None) is None:
            raise TorchrayError(f"the link {child!r:.100} is the child of two joints")
        links[child].matrix = origin(joint)
        links[parent].children.append(links[child])
    reached = list(roots.values())
    for node in reached:
        reached += node.children
    for node in set(links.values()).difference(reached):
        raise TorchrayError(f"its joints form a loop, at or above the link {node.name!r:.100}")
    return Document(Node(children=list(roots.values())), 1.0, "z")


def _check_origin(element: Element, *others: str) -> None:
    markup.check_spelling(element, "origin", *others)
    for given in element.findall("origin"):
        markup.check_spelling(given, "@xyz", "@rpy", closed=True)


def origin(element: Element) -> Array:
    given = element.find("origin")
    if given is None:
        return IDENTITY
    xyz, rpy = (markup.numbers(given.get(name), (0, 0, 0), f"an origin's {name}") for name in ("xyz", "rpy"))
    return affine(turn_by_rpy(rpy), xyz)
