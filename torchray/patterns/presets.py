"""Nominal beams of real LiDARs at 10 Hz, top ring first. A real unit's calibration differs a little."""

import numpy as np

from torchray import checks, limits
from torchray.errors import TorchrayError
from torchray.patterns.beams import Beams, in_frames, preset, spinning


@preset
def vlp16(*, columns: int = 1800) -> Beams:
    """Velodyne VLP-16."""
    return spinning(elevations_deg=np.linspace(15, -15, 16), columns=columns)


@preset
def hdl64e(*, columns: int = 2083) -> Beams:
    """Velodyne HDL-64E: a block of 32 beams a third of a degree apart, over one of 32 half a degree apart."""
    upper = 2 - np.arange(32) / 3
    return spinning(elevations_deg=np.r_[upper, upper[-1] - np.arange(1, 33) / 2], columns=columns)


def _ouster(vertical_deg: float, beams: int, columns: int) -> Beams:
    if beams not in (32, 64, 128) or columns not in (512, 1024, 2048):
        raise TorchrayError(
            f"an Ouster has 32, 64 or 128 beams and 512, 1024 or 2048 columns; got {beams} and {columns}. "
            "For other sizes use patterns.spinning"
        )
    return spinning(elevations_deg=np.linspace(vertical_deg / 2, -vertical_deg / 2, beams), columns=columns)


@preset
def os0(*, beams: int = 64, columns: int = 1024) -> Beams:
    """Ouster OS0, evenly spaced over 90 degrees. `read_ouster` gives a unit's true angles."""
    return _ouster(90, beams, columns)


@preset
def os1(*, beams: int = 64, columns: int = 1024) -> Beams:
    """Ouster OS1, evenly spaced over 45 degrees. `read_ouster` gives a unit's true angles."""
    return _ouster(45, beams, columns)


@preset
def airy(*, columns: int = 900) -> Beams:
    """RoboSense Airy, as 96 beams evenly spaced over the upper hemisphere."""
    return spinning(elevations_deg=np.linspace(90, 0, 96), columns=columns)


@preset
def mid360(*, points_per_frame: int = 20_000, frames: int = 40) -> Beams:
    """An approximation of the Livox Mid-360: its field of view and rate, and a scan that does not repeat for `frames`.

    The points cover 360 x (-7 to 52) degrees evenly, and do not follow the real sensor's path.
    For that, give Livox's table to `read_angles`.
    """
    points, frames = (
        checks.whole("points_per_frame", points_per_frame, least=1),
        checks.whole("frames", frames, least=1),
    )
    limits.check("the pattern", points * frames, "rays")
    beam = np.arange(points * frames)
    # One turn a frame. Irrational steps make each frame fall between those before it.
    golden = (5**0.5 - 1) / 2
    turn = (beam % points + beam // points * 2**0.5 % 1) / points
    return in_frames(np.pi - 2 * np.pi * turn, np.radians(-7 + 59 * (beam * golden % 1)), points)
