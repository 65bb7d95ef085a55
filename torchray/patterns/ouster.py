"""Reads an Ouster's metadata."""

import json
from typing import Any

import numpy as np

from torchray import checks
from torchray.errors import TorchrayError
from torchray.patterns.beams import Beams
from torchray.patterns.files import FilePath, reading

# A unit's metadata has about 10 kB.
MAX_BYTES = 16 * 2**20
MAX_COLUMNS = 16384
# Metadata without the transform means a half turn and this many millimetres up.
_LIDAR_TO_SENSOR = [-1, 0, 0, 0, 0, -1, 0, 0, 0, 0, 1, 36.18, 0, 0, 0, 1]


def read_ouster(path: FilePath, *, columns: int | None = None) -> Beams:
    """A unit's beams in its sensor frame, from its metadata JSON, flat or nested. `columns` overrides its mode.

    Rings are shifted into line, as in Ouster's destaggered images. Beams start where the unit's do, so a range is
    shorter than the unit's own by the distance from its axis to the beam's origin.
    """
    with reading(path, MAX_BYTES) as file:
        try:
            document = json.loads(file.read_bytes())
        except (ValueError, RecursionError) as error:
            raise TorchrayError(f"it is not JSON ({error}); save the sensor's metadata again") from None
        fields = _fields(document)
        return _beams(fields, _columns(fields) if columns is None else columns, own_mode=columns is None)


def _fields(document: Any) -> dict[str, Any]:
    """Newer firmware groups the same fields into sections."""
    top = document if isinstance(document, dict) else {}
    sections = [section for section in top.values() if isinstance(section, dict)]
    fields = {name: value for section in (*sections, top) for name, value in section.items() if value is not None}
    for name in ("beam_altitude_angles", "beam_azimuth_angles"):
        if name not in fields:
            raise TorchrayError(f"it has no {name!r}; give the metadata JSON that the sensor or ouster-cli saves")
    return fields


def _columns(fields: dict[str, Any]) -> Any:
    if "columns_per_frame" in fields:
        return fields["columns_per_frame"]
    count = str(fields.get("lidar_mode")).lower().partition("x")[0]
    if not count.isdecimal() or len(count) > 9:
        raise TorchrayError(f"its lidar_mode is {fields.get('lidar_mode')!r}, not one like '1024x10'; pass columns=")
    return int(count)


def _beams(fields: dict[str, Any], columns: Any, own_mode: bool) -> Beams:
    columns = checks.whole("columns", columns, least=1, most=MAX_COLUMNS)
    altitude = checks.array("beam_altitude_angles", fields["beam_altitude_angles"], ("beams",))
    checks.whole("the number of beams", len(altitude), least=1, most=1024)
    checks.number("the steepest of beam_altitude_angles", float(np.abs(altitude).max()), most=90)
    offset = checks.array("beam_azimuth_angles", fields["beam_azimuth_angles"], altitude.shape)
    checks.number("the widest of beam_azimuth_angles", float(np.abs(offset).max()), most=360)
    to_sensor = checks.array(
        "lidar_to_sensor_transform", fields.get("lidar_to_sensor_transform", _LIDAR_TO_SENSOR), (16,)
    )
    outward, upward = (
        checks.number("lidar_origin_to_beam_origin_mm", fields.get("lidar_origin_to_beam_origin_mm", 0)),
        0.0,
    )
    if "beam_to_lidar_transform" in fields:
        outward, upward = checks.array("beam_to_lidar_transform", fields["beam_to_lidar_transform"], (16,))[[3, 11]]
    shift = np.rint(offset / 360 * columns).astype(int)
    if own_mode and "pixel_shift_by_row" in fields:
        shift = checks.array("pixel_shift_by_row", fields["pixel_shift_by_row"], altitude.shape, integer=True)

    if np.abs(np.r_[to_sensor, outward, upward]).max() > 1e6:
        raise TorchrayError("its transforms or lidar_origin_to_beam_origin_mm reach past 1e6; they are millimetres")

    firing = (np.arange(columns) - shift[:, None]) % columns
    encoder = -2 * np.pi * firing / columns
    rotation, translation = to_sensor.reshape(4, 4)[:3, :3], to_sensor[[3, 7, 11]]
    if not np.allclose(rotation @ rotation.T, np.eye(3), atol=1e-2):
        raise TorchrayError(f"lidar_to_sensor_transform must hold a rotation, by rows; got {to_sensor.tolist()}")
    x, y, z = np.moveaxis(
        Beams(encoder - np.radians(offset)[:, None], np.radians(altitude)[:, None]).directions @ rotation.T, -1, 0
    )
    origins = np.stack([outward * np.cos(encoder), outward * np.sin(encoder), np.full_like(encoder, upward)], -1)
    return Beams(
        np.arctan2(y, x),
        np.arctan2(z, np.hypot(x, y)),
        origins=(origins @ rotation.T + translation) / 1000,
        firing=firing,
    )
