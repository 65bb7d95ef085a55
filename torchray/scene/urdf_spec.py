"""A URDF as a MuJoCo spec. MuJoCo reads the tree, so that ids are its own, and is handed the meshes as arrays."""

import warnings
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import mujoco
import numpy as np

from torchray.assets import markup
from torchray.assets.graph import Shape, unique
from torchray.assets.triangles import transformed
from torchray.assets.urdf import Robot, origin
from torchray.checks import Array
from torchray.errors import TorchrayError, UnsupportedError
from torchray.files import progress, reading
from torchray_kernels.layout import MIN_SIZE

_MOMENTS = ("ixx", "ixy", "ixz", "ixy", "iyy", "iyz", "ixz", "iyz", "izz")
# In kg per square metre, for a link that has no usable inertia.
_SHELL_DENSITY = 5.0


def urdf_spec(path: Path, folders: tuple[Path, ...]) -> Any:
    with reading(path) as file:
        robot = Robot(file, folders)
        meshes = _cleaned(robot)
        try:
            spec = mujoco.MjSpec.from_string(ElementTree.tostring(robot.root, "unicode"))
        except ValueError as error:
            raise TorchrayError(f"MuJoCo refuses it: {str(error).strip()}") from None
    if not spec.geoms:
        remedy = 'use Scene.from_file, or add <mujoco><compiler discardvisual="false"/></mujoco>'
        warnings.warn(f"{path} has no collision shapes; for its visual ones, {remedy}", stacklevel=5)
    spec.compiler.discardvisual, spec.compiler.balanceinertia = False, True
    # Links that only mark a frame have no mass.
    spec.compiler.boundmass, spec.compiler.boundinertia = 1e-3, 1e-6
    flat = set()
    for mesh in spec.meshes:
        vertices, faces = meshes[mesh.name]
        fill_mesh(mesh, vertices, faces)
        spread = np.linalg.svd(vertices - vertices.mean(0), compute_uv=False)
        if spread[-1] <= 1e-5 * spread[0]:
            flat.add(mesh.name)
    for geom in spec.geoms:
        if geom.meshname:
            geom.density = min(geom.density, _SHELL_DENSITY)
        if geom.meshname in flat:  # it has no hull to collide with
            geom.contype = geom.conaffinity = 0
    return spec


def fill_mesh(mesh: Any, vertices: Array, faces: Array) -> None:
    """As a shell, which need not be closed or have a volume. MuJoCo wants four vertices."""
    padded = np.concatenate([vertices, vertices.mean(0, keepdims=True)]) if len(vertices) < 4 else vertices
    mesh.file, mesh.inertia = "", mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL
    mesh.uservert, mesh.userface = padded.ravel(), faces.ravel()


def _cleaned(robot: Robot) -> dict[str, tuple[Array, Array]]:
    """Takes out what MuJoCo would refuse and rays do not need. Gives the meshes, by the names that it leaves."""
    root, users, named = robot.root, dict[tuple[Shape, tuple[float, ...]], list[Element]](), set()
    tags = ("collision", "visual") if robot.compiler.get("discardvisual") == "false" else ("collision",)
    clear = {material.get("name") for material in root.iter("material") if _is_clear(material)}
    root[:] = [part for part in root if part.tag in ("mujoco", "link", "joint")]
    for link in progress(root.findall("link"), f"links of {robot.file.name}"):
        kept = [inertial for inertial in link.findall("inertial")[:1] if _is_usable(inertial)]
        for element in link:
            if element.tag not in tags or (found := robot.shape(element)) is None:
                continue
            is_clear = any(material.get("name") in clear for material in element.findall("material")[:1])
            element[:] = element.findall("origin")[:1]
            shape, geometry = found[0], SubElement(SubElement(element, "geometry"), found[0].kind)
            if shape.triangles is None:
                geometry.attrib = _sizes(shape, link)
            else:
                users.setdefault((shape, tuple(found[1])), []).append(geometry)
            if is_clear:
                SubElement(SubElement(element, "material", name="clear"), "color", rgba="0 0 0 0")
            if element.get("name") in named:
                element.attrib.pop("name", None)
            named.add(element.get("name"))
            kept.append(element)
        link[:] = kept
    for joint in root.findall("joint"):
        for limit in joint.findall("limit"):
            lower, upper = (markup.numbers(limit.get(end), [0], "a joint's limit")[0] for end in ("lower", "upper"))
            limit.attrib = {"lower": str(lower), "upper": str(upper)} if lower < upper else {}
    for element in root.iterfind(".//origin/.."):
        origin(element)  # for its error, which says more than MuJoCo's
    meshes = {}
    for name, ((shape, scale), elements) in zip(unique(shape.name for shape, _ in users), users.items(), strict=True):
        assert shape.triangles is not None
        meshes[name] = transformed(*shape.triangles, np.diag(scale))
        for element in elements:
            element.set("filename", f"{name}.stl")
    return meshes


def _sizes(shape: Shape, link: Element) -> dict[str, str]:
    if shape.kind not in ("box", "sphere", "cylinder", "capsule"):
        raise UnsupportedError(
            f"the link {link.get('name')!r:.100} has a shape of kind {shape.kind!r}, which MuJoCo does not take from a "
            "URDF; Scene.from_file reads the rest"
        )
    x, y, z = (size or MIN_SIZE for size in shape.size)
    return {"size": f"{2 * x} {2 * y} {2 * z}", "radius": str(x), "length": str(2 * y)}


def _is_clear(material: Element) -> bool:
    alphas = (color.get("rgba", "").split()[3:] for color in material.findall("color"))
    return any(alpha and not alpha[0].strip("0.") for alpha in alphas)


def _is_usable(inertial: Element) -> bool:
    try:
        (mass,), (inertia,) = inertial.findall("mass"), inertial.findall("inertia")
        values = np.array([float(mass.get("value", "")), *(float(inertia.get(name, "")) for name in _MOMENTS)])
    except ValueError:
        return False
    return bool(np.isfinite(values).all() and min(values[0], *np.linalg.eigvalsh(values[1:].reshape(3, 3))) > 1e-14)
