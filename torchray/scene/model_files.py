"""MJCF and URDF files as MuJoCo specs."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import mujoco

from torchray import checks, limits
from torchray.assets.addresses import Folders, checked_folders
from torchray.errors import TorchrayError
from torchray.scene.urdf_spec import urdf_spec

_OTHER_FORMATS = (".mjz", ".zip", ".usd", ".usda", ".usdc", ".usdz")


def load_spec(path: str | os.PathLike[str], folders: Folders = ()) -> Any:
    file = checks.path(path)
    if not os.path.isfile(file):
        hint = "; for XML text pass mujoco.MjSpec.from_string(text)" if "<" in str(path) else ""
        raise TorchrayError(f"there is no model file {str(path)!r:.200}{hint}")
    limits.check_bytes(str(file), file.stat().st_size, limits.LIMITS["bytes of a file"])
    if file.suffix.lower() == ".mjb":
        raise TorchrayError(f"{file} is a compiled model; pass mujoco.MjModel.from_binary_path(path)")
    if is_urdf(file):
        return urdf_spec(file, checked_folders(folders))
    # MuJoCo would allocate them as it reads.
    limits.check(str(file), _declared_heights(file), "heights")
    return _parse(file)


def _parse(file: Path) -> Any:
    try:
        if file.suffix.lower() in _OTHER_FORMATS or file.suffix == ".xml":
            return mujoco.MjSpec.from_file(str(file))
        # MuJoCo takes XML by that suffix alone. Beside the file, the alias finds the same includes and assets.
        alias = f"{file}.xml"
        return mujoco.MjSpec.from_file(alias, include={alias: file.read_bytes()})
    except OSError as error:
        raise TorchrayError(f"cannot read {file}: {error.strerror}") from None
    except ValueError as error:
        raise TorchrayError(f"MuJoCo cannot read {file} as MJCF in UTF-8: {str(error).strip()}") from None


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
