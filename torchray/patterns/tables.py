"""Reads a table of beam angles from CSV or .npy."""

import csv
import math
import re
from pathlib import Path

import numpy as np

from torchray import checks, limits
from torchray.checks import Array
from torchray.errors import TorchrayError
from torchray.patterns.beams import Beams, in_frames
from torchray.patterns.files import FilePath, reading

# Livox's tables are about 20 MB.
MAX_BYTES = 256 * 2**20
_SEPARATORS = ("\t", ";", ",", "|", " ")
_TITLES = {
    "azimuth": re.compile(r"azimuth|(?<![a-z])azi?m?(?![a-z])|horizontal"),
    "elevation": re.compile(r"elevation|(?<![a-z])el(ev)?(?![a-z])|vertical|altitude"),
    "zenith": re.compile(r"zenith"),
}
_UNITS = {"deg": re.compile(r"deg|°"), "rad": re.compile(r"(?<![a-z])rad|(?<=muth)rad|(?<=tion)rad")}
# Not a spreadsheet's error, such as #DIV/0!, whose row would be lost unnoticed.
_COMMENT = re.compile(r"#(?![A-Z¡¿/0]+[!?]|N/?[ADV]\b|##+\s*[,;\t])")
_HEADER = "a header such as 'azimuth_deg,elevation_deg' or 'Time/s,Azimuth/deg,Zenith/deg'"


def read_angles(path: FilePath, *, unit: str | None = None, points_per_frame: int | None = None) -> Beams:
    """One beam a row, as one ring. With `points_per_frame`, the scan moves through the table frame by frame.

    A CSV file names its azimuth column, and its elevation or zenith column. A .npy file, or a CSV file with no
    header, has the two columns azimuth and elevation. `unit`, "deg" or "rad", is needed unless the header or the
    size of the values tells it.
    """
    if unit is not None:
        checks.choice("unit", unit, _UNITS)
    with reading(path, MAX_BYTES) as file:
        titles, angles = _read_npy(file) if file.suffix.lower() == ".npy" else _read_csv(file)
        if not len(angles):
            raise TorchrayError("it has no rows of angles; give one beam a row")
        in_degrees = np.abs(angles[:, 1]).max() > np.pi + 1e-3
        units = [_unit(title, unit, titles, in_degrees) for title in titles]
        azimuth, vertical = (
            np.radians(column) if unit == "deg" else column for column, unit in zip(angles.T, units, strict=True)
        )
        elevation = np.pi / 2 - vertical if _TITLES["zenith"].search(titles[1]) else vertical
        if units[0] == "rad" and np.abs(azimuth).max() > 4 * np.pi:
            raise TorchrayError(
                f"its azimuth reaches {np.abs(azimuth).max():g}, which is over two turns in radians; check the unit"
            )
        beam = int(np.abs(elevation).argmax())
        if abs(elevation[beam]) > np.pi / 2 + 1e-6:
            raise TorchrayError(
                f"beam {beam + 1} has {titles[1]} {angles[beam, 1]:g} {units[1]}, which is past the vertical; check "
                "the unit and the order of the columns, and call a column that counts down from straight up 'zenith'"
            )
        return in_frames(azimuth, elevation, len(azimuth) if points_per_frame is None else points_per_frame)


def _unit(title: str, given: str | None, titles: list[str], in_degrees: bool) -> str:
    if re.search(r"mrad|milli|centi|[mc]deg", title):
        raise TorchrayError(f"{title!r} is in neither degrees nor radians; convert the column")
    stated = [unit for text in (title, *titles) for unit, pattern in _UNITS.items() if pattern.search(text)]
    if given and stated and given != stated[0]:
        raise TorchrayError(f"its header says {stated[0]!r} and the call says unit={given!r}; leave out `unit`")
    if not (given or stated or in_degrees):
        raise TorchrayError("its angles could be degrees or radians; pass unit='deg' or unit='rad'")
    return given or (stated[0] if stated else "deg")


def _read_npy(file: Path) -> tuple[list[str], Array]:
    try:
        table = np.lib.format.open_memmap(file, mode="r")
    except Exception as error:  # NumPy meets a damaged header with errors of many types
        raise TorchrayError(f"it is no .npy array of numbers ({error}); write it with numpy.save") from None
    limits.check("it", table.size // 2, "rays")
    return ["azimuth", "elevation"], checks.array("the table of azimuth and elevation", table, ("beams", 2))


def _read_csv(file: Path) -> tuple[list[str], Array]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise TorchrayError(
            "it is neither a .npy file nor UTF-8 text; save it as 'CSV UTF-8' or with numpy.save"
        ) from None
    limits.check("with one to a line, it", text.count("\n") - 1, "rays")
    lines = [(number, line.strip(" ")) for number, line in enumerate(text.split("\n"), 1) if line.strip(' \t;,|"')]
    separator, titles, columns, start = _find_header(lines)
    width = len(_cells(lines[start - 1][1], separator)) if start else 2
    angles = []
    for number, line in lines[start:]:
        if _COMMENT.match(line):
            continue
        cells = _cells(line, separator)
        if any(cells[width:]):
            raise TorchrayError(
                f"line {number} has more than {width} values: {line!r:.80}. Give every column a name in {_HEADER}, "
                "and write decimals with a point if commas part the values"
            )
        angles.append([_angle(cells, column, number, title) for column, title in zip(columns, titles, strict=True)])
    return titles, np.array(angles)


def _cells(line: str, separator: str) -> list[str]:
    if separator == " " and ("(" in line or "[" in line):
        line = re.sub(r"(?<! ) +(?=[(\[])", "", line)
    if '"' not in line:
        return line.split(None if separator == " " else separator)
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise TorchrayError(f"the line {line!r:.80} is not CSV: {error}") from None


def _find_header(lines: list[tuple[int, str]]) -> tuple[str, list[str], list[int], int]:
    """The separator, the titles and places of both columns, and the first line of data."""
    found = None
    for index, (number, line) in enumerate(lines):
        separator = next((mark for mark in _SEPARATORS if mark in line), ",")
        cells = [cell.strip().lower() for cell in _cells(line.lstrip("# "), separator)]
        numbers = sum(math.isfinite(_number(cell)) for cell in cells)
        if numbers >= 2 and 2 * numbers >= sum(map(bool, cells)) and not _COMMENT.match(line):
            if found is None and index:
                break
            return found or (separator, ["azimuth", "elevation"], [0, 1], 0)
        places = {
            name: [i for i, cell in enumerate(cells) if pattern.search(cell)] for name, pattern in _TITLES.items()
        }
        horizontal, vertical = places["azimuth"], places["elevation"] + places["zenith"]
        if horizontal and vertical and horizontal != vertical:
            if len(horizontal + vertical) > 2:
                raise TorchrayError(
                    f"line {number} names more than two columns of angles: {line!r:.80}; keep one of each"
                )
            found = separator, [cells[horizontal[0]], cells[vertical[0]]], horizontal + vertical, index + 1
    if found is None:
        first = repr(lines[0][1])[:80] if lines else "empty"
        raise TorchrayError(
            f"no line names an azimuth and an elevation or zenith (the first is {first}); add {_HEADER}"
        )
    return found


def _number(cell: str) -> float:
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-").removesuffix("°"))
    except ValueError:
        return math.nan


def _angle(cells: list[str], column: int, line: int, title: str) -> float:
    cell = cells[column] if column < len(cells) else ""
    angle = _number(cell)
    if not math.isfinite(angle):
        raise TorchrayError(
            f"line {line} has {cell!r:.40} for {title!r}; put a finite number there, or remove the line"
        )
    return angle
