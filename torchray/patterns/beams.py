"""A LiDAR's table of angles."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import numpy as np

from torchray import checks, limits
from torchray.checks import Array
from torchray.errors import TorchrayError

Arguments = ParamSpec("Arguments")


class Beams:
    """Angles in radians that broadcast to [rings, columns], or to [frames, rings, columns] for a scan that moves on.

    Azimuth runs anticlockwise from +x, and elevation upward. `origins` [rings, columns, 3] start each beam off
    centre. `firing` [rings, columns] numbers the moments of a sweep from 0; by default each column is one.
    """

    # The preset that made it, and that one's arguments.
    recipe: tuple[str, dict[str, Any]] | None = None

    def __init__(self, azimuth: Any, elevation: Any, *, origins: Any = None, firing: Any = None) -> None:
        limits.check("the pattern", max(map(limits.elements, (azimuth, elevation))), "rays")
        angles = [
            checks.array(name, values, ("frames", "rings", "columns")[max(3 - _axes(values), 0) :])
            for name, values in (("azimuth", azimuth), ("elevation", elevation))
        ]
        try:
            shape = np.broadcast_shapes((1, 1, 1), *(values.shape for values in angles))
        except ValueError:
            raise TorchrayError(
                f"azimuth {list(angles[0].shape)} and elevation {list(angles[1].shape)} do not broadcast; "
                "give one pair per beam, or elevation[:, None] for rings"
            ) from None
        if 0 in shape:
            raise TorchrayError("a pattern needs at least one beam")
        limits.check("the pattern", math.prod(shape), "rays")
        steepest = np.abs(angles[1]).max()
        if steepest > np.pi / 2 + 1e-6:
            raise TorchrayError(
                f"an elevation of {steepest:g} is past the vertical; angles are radians, so convert degrees"
            )
        self.azimuth, self.elevation = (np.broadcast_to(values, shape) for values in angles)
        self.origins = None if origins is None else checks.array("origins", origins, (*shape[1:], 3))
        self.firing = np.broadcast_to(np.arange(shape[2]), shape[1:])
        if firing is not None:
            self.firing = checks.array("firing", firing, shape[1:], integer=True)
            checks.whole("the first firing", int(self.firing.min()))

    @property
    def shape(self) -> tuple[int, ...]:
        """Frames, rings, columns."""
        return tuple(self.azimuth.shape)

    @property
    def settings(self) -> dict[str, Array]:
        """Arguments that build it again, with each axis along which a table repeats taken once."""
        tables = {"azimuth": self.azimuth, "elevation": self.elevation}
        for name, table in tables.items():
            for axis in range(3):
                first = table.take([0], axis)
                other = self.elevation if name == "azimuth" else tables["azimuth"]
                # One of the two must keep the axis.
                table = first if (table == first).all() and other.shape[axis] == self.shape[axis] else table
            tables[name] = table
        by_column = (self.firing == np.arange(self.shape[2])).all()
        return (
            tables
            | ({} if self.origins is None else {"origins": self.origins})
            | ({} if by_column else {"firing": self.firing})
        )

    @property
    def directions(self) -> Array:
        level = np.cos(self.elevation)
        return np.stack([level * np.cos(self.azimuth), level * np.sin(self.azimuth), np.sin(self.elevation)], -1)

    def __repr__(self) -> str:
        return "Beams(frames={}, rings={}, columns={})".format(*self.shape)


def _axes(values: Any) -> int:
    """`np.ndim`, but also of a ragged list, for `checks.array` to explain."""
    if isinstance(values, list | tuple):
        return 1 + (_axes(values[0]) if values else 0)
    return np.ndim(values)


def preset(make: Callable[Arguments, Beams]) -> Callable[Arguments, Beams]:
    """A config then holds the call, and not a table of every beam."""

    @wraps(make)
    def recorded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Beams:
        beams = make(*args, **kwargs)
        beams.recipe = make.__name__, {name: np.array(value).tolist() for name, value in kwargs.items()}
        return beams

    return recorded


@preset
def spinning(*, elevations_deg: Any, columns: int, horizontal_deg: float = 360.0) -> Beams:
    """Rings in the order given, and columns clockwise, so that the range image reads as a panorama.

    A full turn starts straight behind and has no column twice. A narrower fan is centred on +x and includes both edges.
    """
    columns, span = (
        checks.whole("columns", columns, least=1),
        checks.positive("horizontal_deg", horizontal_deg, most=360),
    )
    elevations = checks.array("elevations_deg", elevations_deg, ("rings",))
    checks.number("an elevation in degrees", float(np.abs(elevations).max(initial=0)), most=90)
    limits.check("the pattern", columns * max(len(elevations), 1), "rays")
    edge = span / 2 if columns > 1 else 0
    return Beams(np.radians(np.linspace(edge, -edge, columns, endpoint=span < 360)), np.radians(elevations)[:, None])


def full_turn(elevation: Array, clockwise: Array, columns: int, *, left: Any = 0.0, up: Any = 0.0) -> Beams:
    """Lasers that fire together, each `clockwise` of the rotor, as an image like that of `spinning`, top ring first.

    Each ring is shifted by whole columns into line. A beam starts `left` and `up` of the centre, square to itself.
    """
    limits.check("the pattern", columns * len(elevation), "rays")
    lasers = np.stack(np.broadcast_arrays(elevation, clockwise, left, up))
    elevation, clockwise, left, up = lasers[:, np.argsort(-elevation, kind="stable"), None]
    step = 2 * np.pi / columns
    shift = np.rint(clockwise / step).astype(int)
    azimuth = np.pi - step * (np.arange(columns) - shift) - clockwise
    back, cos, sin = up * np.sin(elevation), np.cos(azimuth), np.sin(azimuth)
    starts = np.broadcast_arrays(-left * sin - back * cos, left * cos - back * sin, up * np.cos(elevation))
    origins = np.stack(starts, -1) if left.any() or up.any() else None
    return Beams(azimuth, elevation, origins=origins, firing=(np.arange(columns) - shift) % columns)


def in_frames(azimuth: Array, elevation: Array, points_per_frame: int) -> Beams:
    """A sequence of beams cut into frames. A last frame that falls short continues from the start."""
    points = checks.whole("points_per_frame", points_per_frame, least=1, most=len(azimuth))
    shape = -(-len(azimuth) // points), 1, points
    return Beams(np.resize(azimuth, shape), np.resize(elevation, shape))
