"""Where the files that a URDF or an SDF names are, on this machine."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from pathlib import Path
from urllib.parse import unquote

from torchray import checks
from torchray.assets import markup
from torchray.errors import TorchrayError
from torchray.files import FilePath, reading

Folders = FilePath | Iterable[FilePath]
_PACKAGE = re.compile(r"(?:(package|model):/+|\$\(find )([^/)]+)\)?/*(.*)")
_FUEL = re.compile(r"https?://.*?/models/([^/]+)(?:/(?:\d+|tip))?(?:/files)?/*(.*)")


def checked_folders(folders: Folders) -> tuple[Path, ...]:
    places = tuple(map(checks.path, [folders] if isinstance(folders, str | os.PathLike) else folders))
    for folder in places:
        if not os.path.isdir(folder):
            raise TorchrayError(f"folders has {str(folder)!r:.300}, which is not a folder")
    return places


def packages_in(addresses: Iterable[str]) -> set[str]:
    found = (_PACKAGE.fullmatch(address.strip().replace("\\", "/")) for address in addresses)
    return {package[2] for package in found if package and package[1] != "model"}


def locate(address: str, file: Path, folders: Sequence[Path], packages: Collection[str] = ()) -> Path:
    """A package or a model is looked for in `folders`, then in and beside the folders that hold `file`.

    `packages` are all that the file names.
    """
    address, around = address.strip().replace("\\", "/"), [*folders, *Path(os.path.abspath(file)).parents]
    if package := _PACKAGE.fullmatch(address):
        scheme, name, inside = package.groups()
        places = [folder / name / inside for folder in around]
        places += [folder / inside for folder in around if folder.name == name]
        # Models' files are too much alike for a folder of another name to stand in.
        if scheme != "model" and not any(map(os.path.exists, places)):
            others = set(packages) - {name}
            is_last = all(any(os.path.isdir(folder / other) for folder in around) for other in others)
            holders = (folder for folder in around if _spelt(folder / inside) and folder.name not in others)
            places += [folder / inside for folder in holders if _may_be(folder, name, folder in folders, is_last)]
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
        missing = f"{address!r}, which is not at {places[0]}" + ", nor at that path in any of folders=" * bool(folders)
    found = next(chain(filter(os.path.exists, places), filter(None, map(_spelt, places))), None) if address else None
    if found is None:
        raise TorchrayError(f"it needs {missing:.900}")
    return Path(os.path.normpath(found)) if os.path.exists(os.path.normpath(found)) else found


def _may_be(folder: Path, package: str, is_given: bool, is_last: bool) -> bool:
    """A checkout's folder need not have its package's name. It may then be the last package that is not found."""
    if not os.path.isfile(folder / "package.xml"):
        return is_last
    with reading(folder / "package.xml") as manifest:
        return (markup.parse(manifest, "package").findtext("name") or "").strip() == package or (is_given and is_last)


def _spelt(path: Path) -> Path | None:
    """The one file that has this path but for its letter case, which Windows and macOS ignore."""
    found = Path(path.anchor)
    for part in path.parts[bool(path.anchor) :]:
        if not os.path.exists(found / part):
            alike = [entry for entry in glob.glob("*", root_dir=found) if entry.casefold() == part.casefold()]
            if len(alike) != 1:
                return None
            part = alike[0]
        found /= part
    return found
