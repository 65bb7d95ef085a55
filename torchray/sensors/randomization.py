"""`Randomization`: how a sensor differs between episodes."""

from dataclasses import dataclass, fields

import numpy as np

from torchray import checks

PerAxis = float | tuple[float, float, float]


@dataclass(frozen=True, kw_only=True)
class Randomization:
    """Errors that the sensor does not know of, drawn per environment at each reset.

    The first five are uniform within plus or minus the value; a triple gives one per axis. The two jitters are
    Gaussian deviations, drawn for each ray.
    """

    pos: PerAxis = 0.0  # of the mount, along its body's axes
    rpy_deg: PerAxis = 0.0  # of the mount, about the sensor's axes
    drift: PerAxis = 0.0  # of the whole sensor, along the world's axes
    focal_length: float = 0.0  # of a camera, as a fraction
    principal_point: float = 0.0  # of a camera, in pixels
    origin_jitter: float = 0.0
    direction_jitter_deg: float = 0.0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is not float and np.ndim(value):
                value = tuple(checks.array(field.name, value, (3,)).tolist())
                object.__setattr__(self, field.name, value)
            for bound in value if field.type is not float and isinstance(value, tuple) else [value]:
                checks.number(field.name, bound, least=0)
        checks.number("focal_length, a fraction,", self.focal_length, most=0.9)
