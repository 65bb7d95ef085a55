"""Reads a Velodyne's calibration, in the YAML of its ROS driver."""

from pathlib import Path

import numpy as np

from torchray.errors import TorchrayError
from torchray.limits import LIMITS
from torchray.patterns.beams import Beams, full_turn
from torchray.text import fields_of, number_in, read_yaml

# Each field with its default, and the most that it can be.
_FIELDS = {
    "vert_correction": (None, np.pi / 2, "radians"),
    "rot_correction": (None, 2 * np.pi, "radians"),
    "horiz_offset_correction": (0, 1, "metres"),
    "vert_offset_correction": (0, 1, "metres"),
}


def read_lasers(file: Path, columns: int | None) -> Beams:
    """Corrections of distance and intensity are left out: the driver's ranges have had them."""
    fields = read_yaml(file)
    lasers = fields.get("lasers")
    if not isinstance(lasers, list) or not lasers:
        raise TorchrayError("it has no list of 'lasers'; give the calibration that Velodyne's ROS driver reads")
    if len(lasers) > LIMITS["rings"]:
        raise TorchrayError(f"it has {len(lasers):,} lasers, and the limit is {LIMITS['rings']}")
    if number_in("num_lasers", fields.get("num_lasers", len(lasers))) != len(lasers):
        raise TorchrayError(f"its num_lasers is {fields['num_lasers']:.20}, but it lists {len(lasers)}")
    elevation, anticlockwise, left, up = np.array([_laser(*entry) for entry in enumerate(lasers, 1)]).T
    if columns is None:
        raise TorchrayError(f"it lists {len(lasers)} rings; pass columns=, the firings in a turn, such as columns=1800")
    return full_turn(elevation, -anticlockwise, columns, left=left, up=up)


def _laser(place: int, entry: object) -> list[float]:
    fields, values = fields_of(f"entry {place} of lasers", entry), []
    for name, (default, most, unit) in _FIELDS.items():
        subject = f"{name} in entry {place} of lasers"
        values.append(number_in(subject, fields.get(name, default)))
        if abs(values[-1]) > most + 1e-6:
            raise TorchrayError(f"{subject} is {values[-1]:g}, which is too much for {unit}; convert it")
    return values
