"""Reads an Ouster's metadata, with ouster-sdk's defaults for what older firmware leaves out."""

import json
import re
from typing import Any

import numpy as np

from torchray import checks
from torchray.checks import Array
from torchray.errors import TorchrayError
from torchray.files import FilePath, reading
from torchray.limits import LIMITS
from torchray.patterns.beams import Beams

# Metadata without the transform means a half turn and this many millimetres up.
_LIDAR_TO_SENSOR = [-1, 0, 0, 0, 0, -1, 0, 0, 0, 0, 1, 36.18, 0, 0, 0, 1]
# Millimetres from the axis to the beams, by the start of prod_line.
_BEAM_ORIGIN = {"OS-0-": 27.67, "OS-1-": 15.806, "OS-2-": 13.762, "": 12.163}
# The first units' 64 rings, in 512 columns.
_FIRST_SHIFTS = np.tile([9, 6, 3, 0], 16)


def read_ouster(path: FilePath, *, columns: int | None = None) -> Beams:
    """A unit's beams in its sensor frame, from its metadata JSON, flat or nested. `columns` overrides its mode.

    It has the rings and the window of columns that fire, shifted into line as in Ouster's destaggered images. Beams
    start where the unit's do, so a range is shorter than the unit's own by the distance from its axis to there.
    """
    with reading(path, LIMITS["bytes of Ouster metadata"]) as file:
        try:
            document = json.loads(file.read_bytes(), parse_float=_whole_if_so)
        except (ValueError, RecursionError) as error:
            raise TorchrayError(f"it is not JSON ({error}); save the sensor's metadata again") from None
        fields = _fields(document)
        altitude, offset = _angles(fields)
        if altitude.ndim == 2:
            if columns not in (None, altitude.shape[1]):
                raise TorchrayError(f"it has angles for each of {altitude.shape[1]} columns; leave out `columns`")
            return _beams(fields, np.zeros_like(altitude), offset, altitude, None)
        firing, encoder = _firings(fields, offset, columns)
        used = _rows_in_use(fields, (altitude != 0) | (offset != 0))
        return _beams(fields, encoder[used], -offset[used, None], altitude[used, None], firing[used])


def _whole_if_so(text: str) -> float:
    """Tools that rewrite JSON turn 1024 into 1024.0."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _fields(document: Any) -> dict[str, Any]:
    """Newer firmware groups the same fields into sections."""
    top = document if isinstance(document, dict) else {}
    sections = [section for section in top.values() if isinstance(section, dict)]
    fields = {name: value for section in (*sections, top) for name, value in section.items() if value is not None}
    for name in ("beam_altitude_angles", "beam_azimuth_angles"):
        if name not in fields:
            raise TorchrayError(f"it has no {name!r}; give the metadata JSON that the sensor or ouster-cli saves")
    return fields


def _angles(fields: dict[str, Any]) -> tuple[Array, Array]:
    """Altitude and azimuth in radians, of each ring or, in a unit that does not spin, of each pixel."""
    rows = fields["beam_altitude_angles"]
    by_pixel = isinstance(rows, list) and bool(rows) and isinstance(rows[0], list)
    altitude = checks.array("beam_altitude_angles", rows, ("beams", "columns")[: 1 + by_pixel])
    checks.whole("the number of beams", len(altitude), least=1, most=LIMITS["rings"])
    checks.number("the steepest of beam_altitude_angles", float(np.abs(altitude).max(initial=0)), most=90)
    offset = checks.array("beam_azimuth_angles", fields["beam_azimuth_angles"], altitude.shape)
    checks.number("the widest of beam_azimuth_angles", float(np.abs(offset).max(initial=0)), most=360)
    return np.radians(altitude), np.radians(offset)


def _rows_in_use(fields: dict[str, Any], nonzero: Array) -> Array:
    """A unit with fewer lasers than its packets have rows fills the rest with zeros. A single such row is a beam."""
    used = nonzero if 0 < nonzero.sum() < len(nonzero) - 1 else np.ones_like(nonzero)
    line = re.match(r"OS-\w+-(\d{1,4})\b", str(fields.get("prod_line")), re.I)
    if line and "pixels_per_column" not in fields and int(line[1]) < used.sum():
        raise TorchrayError(
            f"an {line[0]} has {line[1]} beams, and it has angles for {used.sum()} without saying which fire; "
            "save the metadata with newer firmware, or set both angles of the others to 0"
        )
    return used


def _own_columns(fields: dict[str, Any]) -> int | None:
    if "columns_per_frame" in fields:
        return checks.whole(
            "columns_per_frame", fields["columns_per_frame"], least=1, most=LIMITS["columns of an Ouster"]
        )
    count = str(fields.get("lidar_mode")).lower().partition("x")[0]
    if not count.isdecimal() or len(count) > 9:
        return None
    return checks.whole("the columns of lidar_mode", int(count), least=1, most=LIMITS["columns of an Ouster"])


def _firings(fields: dict[str, Any], offset: Array, columns: int | None) -> tuple[Array, Array]:
    """Each pixel's moment, and the encoder's angle then."""
    own = _own_columns(fields)
    if own is None and columns is None:
        raise TorchrayError(
            f"its lidar_mode is {fields.get('lidar_mode')!r:.80}, not one like '1024x10'; pass columns="
        )
    columns = checks.whole("columns", own if columns is None else columns, least=1, most=LIMITS["columns of an Ouster"])
    shift = _shifts(fields, len(offset), columns) if columns == own else np.rint(offset / (2 * np.pi) * columns)
    window = _window(fields, own or columns, columns)
    column = window[(np.arange(len(window)) - shift.astype(int)[:, None]) % len(window)]
    # A sweep ends with its last firing, and its moments stay a turn's columns apart.
    return column + columns - 1 - window.max(), -2 * np.pi * column / columns


def _shifts(fields: dict[str, Any], rings: int, columns: int) -> Array:
    shifts = _FIRST_SHIFTS * columns // 512 * ("lidar_mode" in fields)
    if fields.get("pixel_shift_by_row"):
        shifts = checks.array("pixel_shift_by_row", fields["pixel_shift_by_row"], ("beams",), integer=True)
    return np.pad(shifts[:rings], (0, max(rings - len(shifts), 0)))


def _window(fields: dict[str, Any], own: int, columns: int) -> Array:
    """Those of `columns` that fire, from the window's start. The file counts it in `own` columns."""
    ends = checks.array("column_window", fields.get("column_window", [0, own - 1]), (2,), integer=True).tolist()
    first, last = (checks.whole("each end of column_window", end, most=own - 1) for end in ends)
    count = (last - first) % own + 1
    if count == own:
        return np.arange(columns)
    return (first * columns // own + np.arange(max(count * columns // own, 1))) % columns


def _beams(fields: dict[str, Any], encoder: Array, azimuth: Array, altitude: Array, firing: Array | None) -> Beams:
    """`azimuth` is anticlockwise of the encoder."""
    to_sensor = checks.array(
        "lidar_to_sensor_transform", fields.get("lidar_to_sensor_transform", _LIDAR_TO_SENSOR), (16,)
    )
    usual = next(mm for line, mm in _BEAM_ORIGIN.items() if str(fields.get("prod_line")).upper().startswith(line))
    outward = checks.number("lidar_origin_to_beam_origin_mm", fields.get("lidar_origin_to_beam_origin_mm", usual))
    upward = 0.0
    if "beam_to_lidar_transform" in fields:
        outward, upward = checks.array("beam_to_lidar_transform", fields["beam_to_lidar_transform"], (16,))[[3, 11]]
    if np.abs(np.r_[to_sensor, outward, upward]).max() > 1e6:
        raise TorchrayError("its transforms or lidar_origin_to_beam_origin_mm reach past 1e6; they are millimetres")
    rotation, translation = to_sensor.reshape(4, 4)[:3, :3], to_sensor[[3, 7, 11]]
    if not np.allclose(rotation @ rotation.T, np.eye(3), atol=1e-2):
        raise TorchrayError(f"lidar_to_sensor_transform must hold a rotation, by rows; got {to_sensor.tolist()}")

    x, y, z = np.moveaxis(Beams(encoder + azimuth, altitude).directions @ rotation.T, -1, 0)
    origins = np.stack([outward * np.cos(encoder), outward * np.sin(encoder), np.full_like(encoder, upward)], -1)
    return Beams(
        np.arctan2(y, x),
        np.arctan2(z, np.hypot(x, y)),
        origins=(origins @ rotation.T + translation) / 1000,
        firing=firing,
    )
