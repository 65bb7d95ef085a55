"""`read_angles`: what a table of angles means."""

import re
from pathlib import Path

import numpy as np

from torchray import checks, limits
from torchray.checks import Array
from torchray.errors import TorchrayError, UnsupportedError
from torchray.files import FilePath, reading
from torchray.limits import LIMITS
from torchray.patterns.beams import Beams, full_turn, in_frames
from torchray.patterns.csv_tables import Table, read_csv
from torchray.patterns.velodyne import read_lasers

# Where no column numbers the lasers, a table is taken for a scan beyond these rows and offsets.
LIKELY_RINGS, LIKELY_OFFSET_DEG = 256, 20
_UNITS = {"deg": re.compile(r"deg|°"), "rad": re.compile(r"(?<![a-z])rad|(?<=muth)rad|(?<=tion)rad")}
_TITLES = ["azimuth", "elevation"]
_COLUMNS = "pass columns=, the firings in a turn, such as columns=1800"


def read_angles(
    path: FilePath, *, columns: int | None = None, unit: str | None = None, points_per_frame: int | None = None
) -> Beams:
    """A table of rings, turned through `columns`; or else a scan of one beam a row, as one ring.

    Rings come from Velodyne's YAML, or a CSV file of elevations and clockwise offsets, in that order if it has no
    header. They are sorted from the top and shifted into line, so that the range image reads as a panorama.

    A scan's CSV file names its azimuth column, and its elevation or zenith column. A .npy file, or a CSV file with no
    header, has the two columns azimuth and elevation. With `points_per_frame`, it moves on frame by frame.

    `unit`, "deg" or "rad", is needed unless the header or the size of the values tells it.
    """
    if unit is not None:
        checks.choice("unit", unit, _UNITS)
    if columns is not None:
        columns = checks.whole("columns", columns, least=1)
        if points_per_frame is not None:
            raise TorchrayError("give columns= for a table of rings or points_per_frame= for a scan, not both")
    suffix = checks.path(path).suffix.lower()
    if suffix in (".yaml", ".yml"):
        with reading(path, LIMITS["bytes of YAML"]) as file:
            if unit == "deg":
                raise TorchrayError("Velodyne's YAML is in radians; leave out `unit`")
            return read_lasers(file, columns)
    with reading(path, LIMITS["bytes of a table"]) as file:
        with file.open("rb") as stream:
            if stream.read(2) == b"\xee\xff":
                raise UnsupportedError("it is Hesai's binary correction; only the CSV of a unit that spins can be read")
        if suffix == ".json":
            raise TorchrayError("it is no table of angles; Ouster's metadata is for read_ouster")
        if suffix == ".npy" and columns is not None:
            raise TorchrayError("a .npy file has one beam a row; leave out `columns`, or save the rings as CSV")
        table = _read_npy(file) if suffix == ".npy" else read_csv(file)
        rows = len(table.angles)
        if not rows:
            raise TorchrayError("it has no rows of angles; give one beam a row")
        if columns is not None:
            return _rings(table, unit, columns)
        if table.angles.shape[1] == 1:
            raise TorchrayError(f"it has no azimuth, so it lists {rows} rings; {_COLUMNS}")
        if points_per_frame is None and suffix != ".npy" and _may_be_rings(table, unit):
            raise TorchrayError(
                f"its {rows} rows could be the rings of a spinning LiDAR; {_COLUMNS}. "
                f"If they are single beams, pass points_per_frame={rows}"
            )
        azimuth, elevation = _radians(table.angles, table.titles or _TITLES, unit)
        return in_frames(azimuth, elevation, rows if points_per_frame is None else points_per_frame)


def _may_be_rings(table: Table, unit: str | None) -> bool:
    if table.by_channel:
        return len(table.angles) <= LIMITS["rings"]
    offset, elevation = table.angles.T if table.titles else table.angles.T[::-1]
    # A grid or a level fan repeats its elevations.
    if not 1 < len(elevation) <= LIKELY_RINGS or 2 * len(np.unique(elevation)) <= len(elevation):
        return False
    in_radians = unit == "rad" or bool(table.titles and _UNITS["rad"].search(table.titles[0]))
    angles, most = (offset, LIKELY_OFFSET_DEG) if table.titles else (elevation, 90)
    return bool(np.abs(angles).max() <= (np.radians(most) if in_radians else most))


def _rings(table: Table, unit: str | None, columns: int) -> Beams:
    angles, titles = (table.angles, table.titles) if table.titles else (table.angles[:, ::-1], _TITLES)
    if len(angles) > LIMITS["rings"]:
        raise TorchrayError(
            f"it has {len(angles):,} rings, and the limit is {LIMITS['rings']}; for single beams, leave out `columns`"
        )
    if angles.shape[1] == 1:
        angles, titles = np.c_[np.zeros(len(angles)), angles], [_TITLES[0], titles[-1]]
    if np.abs(angles).max() > 360:
        raise TorchrayError(f"an angle of {np.abs(angles).max():g} is over a turn; write degrees, with a decimal point")
    if not table.titles and np.ptp(angles[:, 0]) > max(np.ptp(angles[:, 1]), LIKELY_OFFSET_DEG):
        raise TorchrayError(
            "its first column spans less than its second, so it may not be the elevation; "
            "add the header 'elevation,azimuth' or 'azimuth,elevation'"
        )
    if not table.titles and table.angles.shape[1] == 2:
        _check_pairs(table)
    if len(angles) > LIKELY_RINGS and table.angles.shape[1] == 2 and not table.by_channel:
        raise TorchrayError(
            f"its {len(angles)} rows are likely a scan; leave out `columns`, or number the rings in a column 'channel'"
        )
    offset, elevation = _radians(angles, titles, unit)
    return full_turn(elevation, offset, columns)


def _check_pairs(table: Table) -> None:
    """Two untitled values need not be an elevation and an offset."""
    first, second = table.angles.T
    if not second.any():
        return
    if len(first) > 1 and first[0] in (0, 1) and (np.diff(first) == 1).all():
        raise TorchrayError(
            "its first column may number the rings; add the header 'channel,elevation' or 'elevation,azimuth'"
        )
    if table.has_bare_commas:
        raise TorchrayError(
            "each row may be one elevation with a decimal comma; write points, or add the header 'elevation,azimuth'"
        )


def _radians(angles: Array, titles: list[str], unit: str | None) -> tuple[Array, Array]:
    """Azimuth and elevation."""
    in_degrees = np.abs(angles[:, 1]).max() > np.pi + 1e-3
    units = [_unit(title, unit, titles, in_degrees) for title in titles]
    azimuth, vertical = (
        np.radians(column) if unit == "deg" else column for column, unit in zip(angles.T, units, strict=True)
    )
    elevation = np.pi / 2 - vertical if "zenith" in titles[1] else vertical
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
    return azimuth, elevation


def _unit(title: str, given: str | None, titles: list[str], in_degrees: bool) -> str:
    if re.search(r"mrad|milli|centi|[mc]deg", title):
        raise TorchrayError(f"{title!r} is in neither degrees nor radians; convert the column")
    stated = [unit for text in (title, *titles) for unit, pattern in _UNITS.items() if pattern.search(text)]
    if given and stated and given != stated[0]:
        raise TorchrayError(f"its header says {stated[0]!r} and the call says unit={given!r}; leave out `unit`")
    if not (given or stated or in_degrees):
        raise TorchrayError("its angles could be degrees or radians; pass unit='deg' or unit='rad'")
    return given or (stated[0] if stated else "deg")


def _read_npy(file: Path) -> Table:
    try:
        table = np.lib.format.open_memmap(file, mode="r")
    except Exception as error:  # NumPy meets a damaged header with errors of many types
        raise TorchrayError(f"it is no .npy array of numbers ({error}); write it with numpy.save") from None
    limits.check("it", table.size // 2, "rays")
    return Table(checks.array("the table of azimuth and elevation", table, ("beams", 2)), _TITLES)
