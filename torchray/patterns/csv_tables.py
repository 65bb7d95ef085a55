"""Finds the columns of angles in a CSV file, as makers, people and spreadsheets write one."""

import csv
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torchray import limits
from torchray.checks import Array
from torchray.errors import TorchrayError
from torchray.text import read_text

_SEPARATORS = ("\t", ";", ",", "|", " ")
_TITLES = {
    "azimuth": re.compile(r"azimuth|(?<![a-z])azi?m?(?![a-z])|horizontal"),
    "elevation": re.compile(r"elevation|(?<![a-z])el(ev)?(?![a-z])|vertical|altitude"),
    "zenith": re.compile(r"zenith"),
    "channel": re.compile(r"(?<![a-z])(ch(an(nel)?)?|laser|ring)s?(id|no|num)?(?![a-z])"),
}
# Hesai's newer files begin with a mark and a version, and end with a hash.
_MARK, _CHECKSUM = re.compile(r'"?(0x)?eeff(?![a-z])', re.I), re.compile(r"[0-9a-f]{32,}", re.I)
# Not a spreadsheet's error, such as #DIV/0!, whose row would be lost unnoticed.
_COMMENT = re.compile(r"#(?![A-Z¡¿/0]+[!?]|N/?[ADV]\b|##+\s*[,;\t])")
_HEADER = "a header, in the columns' own order, such as 'elevation_deg,azimuth_deg' or 'Time/s,Azimuth/deg,Zenith/deg'"


class Table(NamedTuple):
    # Rows of an azimuth and a vertical angle, or of the second alone. Without titles, in the file's order.
    angles: Array
    titles: list[str] | None
    # Whether a column numbers the lasers, each once.
    by_channel: bool = False
    # Whether each row could also be one number with a decimal comma.
    has_bare_commas: bool = False


class _Header(NamedTuple):
    separator: str
    # The places of the columns in `Table.angles`, and of the channel.
    places: list[int]
    width: int
    titles: list[str] | None = None
    channel: int | None = None
    first_row: int = 0


def read_csv(file: Path) -> Table:
    text = read_text(file)
    limits.check("with one to a line, it", text.count("\n") - 1, "rays")
    numbered = enumerate(text.split("\n"), 1)
    lines = [(number, line.lstrip(" ").rstrip()) for number, line in numbered if line.strip(' \t;,|"')]
    header = _find_header(lines)
    rows = [(number, line) for number, line in lines[header.first_row :] if not _COMMENT.match(line)]
    if rows and _is_checksum(_cells(rows[-1][1], header.separator), header.places):
        rows.pop()
    titles = header.titles or [f"column {place + 1}" for place in header.places]
    angles, channels = [], set()
    for number, line in rows:
        cells = _cells(line, header.separator)
        if any(cell.strip() for cell in cells[header.width :]):
            raise TorchrayError(
                f"line {number} has more than {header.width} value{'s' * (header.width > 1)}: {line!r:.80}. "
                f"Give every column a name in {_HEADER}, and write decimals with a point if commas part the values"
            )
        angles.append([_angle(cells, place, number, title) for place, title in zip(header.places, titles, strict=True)])
        if header.channel is not None:
            channels.update(cells[header.channel : header.channel + 1])
    has_bare_commas = all(re.fullmatch(r"\D?\d+,\d+", line) for _, line in rows)
    return Table(np.array(angles), header.titles, len(channels) == len(rows), has_bare_commas)


def _is_checksum(cells: list[str], places: list[int]) -> bool:
    hashes = [place for place, cell in enumerate(cells) if _CHECKSUM.fullmatch(cell.strip())]
    return bool(hashes) and not any(cell.strip() for i, cell in enumerate(cells) if i in places and i not in hashes)


def _cells(line: str, separator: str) -> list[str]:
    if separator == " " and ("(" in line or "[" in line):
        line = re.sub(r"(?<! ) +(?=[(\[])", "", line)
    if '"' not in line:
        return line.split(None if separator == " " else separator)
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise TorchrayError(f"the line {line!r:.80} is not CSV: {error}") from None


def _find_header(lines: list[tuple[int, str]]) -> _Header:
    """The last line above the numbers that names the angles."""
    found = None
    for index, (number, line) in enumerate(lines):
        separator, cells, numbers = _survey(line)
        if numbers >= 2 and 2 * numbers >= sum(map(bool, cells)) and not (_COMMENT.match(line) or _MARK.match(line)):
            if found is None and index:
                break
            return found or _Header(separator, [0, 1], 2)
        places = {
            name: [i for i, cell in enumerate(cells) if pattern.search(cell)] for name, pattern in _TITLES.items()
        }
        horizontal, vertical = places["azimuth"], places["elevation"] + places["zenith"]
        angles = horizontal + vertical
        channel = next((place for place in places["channel"] if place not in angles), None)
        if horizontal and vertical and horizontal != vertical:
            if len(angles) > 2:
                raise TorchrayError(
                    f"line {number} names more than two columns of angles: {line!r:.80}; keep one of each"
                )
        # Elevations stand alone only where no other column could be an azimuth.
        elif horizontal or len(vertical) != 1 or sum(map(bool, cells)) != 1 + (channel is not None):
            continue
        if found is None or len(angles) >= len(found.places):
            found = _Header(separator, angles, len(cells), [cells[place] for place in angles], channel, index + 1)
    return found or _untitled(lines[0][1] if lines else "")


def _survey(line: str) -> tuple[str, list[str], int]:
    """Its separator, its cells in lower case, and how many of those are numbers."""
    separator = next((mark for mark in _SEPARATORS if mark in line), ",")
    cells = [cell.strip().lower() for cell in _cells(line.lstrip("# "), separator)]
    return separator, cells, sum(math.isfinite(_number(cell)) for cell in cells)


def _untitled(line: str) -> _Header:
    """From a first line that is neither a header nor two numbers."""
    if "," not in (alone := line.strip('",')) and math.isfinite(_number(alone)):
        return _Header(",", [0], 1)
    separator, cells, numbers = _survey(line)
    if len(cells) == 2 and numbers == 1 and cells[1] and not _COMMENT.match(line):
        # Reading it as a row will name its bad value.
        return _Header(separator, [0, 1], 2)
    first = repr(line)[:80] if line else "empty"
    raise TorchrayError(f"no line names an azimuth and an elevation or zenith (the first is {first}); add {_HEADER}")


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
