"""Small rangers, as `Lidar`s with a few wide beams. Options replace their datasheets' figures."""

from typing import Any

import numpy as np

from torchray.errors import TorchrayError
from torchray.patterns import Beams
from torchray.scene import Scene
from torchray.sensors.lidar import Lidar
from torchray.sensors.mount import Mount


def vl53l8cx(scene: Scene, mount: Mount, *, zones: int = 8, **options: Any) -> Lidar:
    """ST's time-of-flight sensor: 4 x 4 or 8 x 8 zones over 45 x 45 degrees, to 4 m. The top left zone is first."""
    if zones not in (4, 8):
        raise TorchrayError(f"a VL53L8CX has 4 or 8 zones a side; got {zones!r}")
    pitch = 45 / zones
    angles = np.radians(pitch * ((zones - 1) / 2 - np.arange(zones)))
    figures = {"max_distance": 4.0, "divergence_deg": pitch, "returns": "strongest"}
    return Lidar(scene, mount, Beams(angles, angles[:, None]), **{**figures, **options})


def hc_sr04(scene: Scene, mount: Mount, **options: Any) -> Lidar:
    """The ultrasonic ranger: the first echo within a cone of 15 degrees, from 2 cm to 4 m."""
    figures = {"max_distance": 4.0, "blind_distance": 0.02, "divergence_deg": 15.0, "rays_per_beam": 37}
    return Lidar(scene, mount, Beams(0.0, 0.0), **{**figures, **options})
