"""MJCF and URDF files as MuJoCo specs."""

import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import mujoco

from torchray import checks, limits
from torchray.errors import TorchrayError

MAX_BYTES = 2**29
_OTHER_FORMATS = (".mjz", ".zip", ".usd", ".usda", ".usdc", ".usdz")


def load_spec(path: str | os.PathLike[str]) -> Any:
    file = checks.path(path)
    if not os.path.isfile(file):
        hint = "; for XML text pass mujoco.MjSpec.from_string(text)" if "<" in str(path) else ""
        raise TorchrayError(f"there is no model file {str(path)!r:.200}{hint}")
    limits.check_bytes(str(file), file.stat().st_size, MAX_BYTES)
    if file.suffix.lower() == ".mjb":
        raise TorchrayError(f"{file} is a compiled model; pass mujoco.MjModel.from_binary_path(path)")
    # MuJoCo would allocate them as it reads.
    limits.check(str(file), _declared_heights(file), "heights")
    if not is_urdf(file):
        return _parse(file)
    if any(_is_xacro(element) for element in _elements(file)):
        raise TorchrayError(f"{file} has xacro macros; expand them first, with: xacro IN > OUT.urdf")
    spec = _parse(file)
    if not spec.geoms:
        remedy = 'add <mujoco><compiler discardvisual="false"/></mujoco>'
        warnings.warn(f"{path} has no collision shapes; for its visual ones, {remedy}", stacklevel=4)
    for mesh in spec.meshes:
        mesh.file = _located(mesh.file, file)
    return spec


def _is_xacro(element: ElementTree.Element) -> bool:
    return "xacro}" in element.tag or any("${" in value for value in element.attrib.values())


def _located(address: str, urdf: Path) -> str:
    """A ROS package is looked for among the folders that hold the file, and beside them."""
    scheme, _, path = address.partition(":/")
    if scheme == "file":
        return "/" + path.lstrip("/")
    if scheme != "package":
        return address
    package, _, inside = path.lstrip("/").partition("/")
    # A checkout's folder need not have its package's name.
    for tail in (Path(package, inside), Path(inside)):
        for folder in urdf.absolute().parents:
            if os.path.isfile(folder / tail):
                return str(folder / tail)
    raise TorchrayError(
        f"{urdf} needs {inside!r} of the package {package!r}; put that package's folder beside the file"
    )


def _parse(file: Path) -> Any:
    try:
        if file.suffix.lower() in _OTHER_FORMATS or file.suffix in (".xml", ".urdf"):
            return mujoco.MjSpec.from_file(str(file))
        # MuJoCo takes XML by those two suffixes alone. Beside the file, the alias finds the same includes and assets.
        alias = f"{file}.xml"
        return mujoco.MjSpec.from_file(alias, include={alias: file.read_bytes()})
    except OSError as error:
        raise TorchrayError(f"cannot read {file}: {error.strerror}") from None
    except ValueError as error:
        raise TorchrayError(f"MuJoCo cannot read {file} as MJCF or URDF in UTF-8: {str(error).strip()}") from None


def _elements(file: Path) -> Iterator[ElementTree.Element]:
    """As far as the file is XML. MuJoCo's parser is more lenient, and reports what is wrong."""
    with suppress(OSError, ValueError, LookupError, ElementTree.ParseError), file.open("rb") as stream:
        yield from (element for _, element in ElementTree.iterparse(stream, ["start"]))


def _declared_heights(file: Path) -> float:
    fields = (element for element in _elements(file) if element.tag == "hfield")
    sides = ([field.get(side, "").strip() for side in ("nrow", "ncol")] for field in fields)
    return sum(float(rows) * float(columns) for rows, columns in sides if rows.isdecimal() and columns.isdecimal())


def is_urdf(source: Any) -> bool:
    """Also by its first element, since a URDF is often saved as .xml."""
    if not isinstance(source, str | os.PathLike):
        return False
    file = checks.path(source)
    return file.suffix.lower() == ".urdf" or any(element.tag == "robot" for element in islice(_elements(file), 1))
