"""Where the files that a URDF or an SDF names are, on this machine."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

from torchray import checks
from torchray.errors import TorchrayError
from torchray.files import FilePath

Folders = FilePath | Iterable[FilePath]
_PACKAGE = re.compile(r"(?:(package|model):/+|\$\(find )([^/)]+)\)?/*(.*)")
_FUEL = re.compile(r"https?://.*?/models/([^/]+)(?:/(?:\d+|tip))?(?:/files)?/*(.*)")


def checked_folders(folders: Folders) -> tuple[Path, ...]:
    places = tuple(map(checks.path, [folders] if isinstance(folders, str | os.PathLike) else folders))
    for folder in places:
        if not os.path.isdir(folder):
            raise TorchrayError(f"folders has {str(folder)!r:.300}, which is not a folder")
    return places


def locate(address: str, file: Path, folders: Sequence[Path]) -> Path:
    """A package or a model is looked for in `folders`, then in and beside the folders that hold `file`."""
    address, around = address.strip().replace("\\", "/"), [*folders, *Path(os.path.abspath(file)).parents]
    if package := _PACKAGE.fullmatch(address):
        scheme, name, inside = package.groups()
        places = [folder / name / inside for folder in around]
        # A checkout's folder need not have its package's name. Models' files are too much alike for that.
        places += [folder / inside for folder in around if scheme != "model" or folder.name == name]
        kind = "model" if scheme == "model" else "package"
        missing = f"{f'{inside!r} of ' * bool(inside)}the {kind} {name!r}; name the folder that holds it in folders="
    elif re.match(r"(?!file:)\w\w+://", address):
        fuel = _FUEL.fullmatch(unquote(address))
        places = [folder / name / fuel[2] for folder in around for name in (fuel[1], fuel[1].lower())] if fuel else []
        missing = f"{address!r}, and nothing is fetched from a network; download it, and name its parent in folders="
    else:
        path = address.removeprefix("file://").removeprefix("file:")
        bases = [file.parent, *folders, file.parent / os.pardir]
        places = [base / spelling for spelling in (path, unquote(path)) for base in bases]
        places += [Path("/", path)] if address.startswith("file:") else []
        missing = f"{address!r}, which is not at {places[0]}"
    found = next((place for place in places if address and os.path.exists(place)), None)
    if found is None:
        raise TorchrayError(f"it needs {missing:.900}")
    return Path(os.path.normpath(found)) if os.path.exists(os.path.normpath(found)) else found
