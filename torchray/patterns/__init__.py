"""Where a sensor's rays point: beams for `Lidar`, and points for `HeightScan`. They know no scene."""

from torchray.patterns.beams import Beams, spinning
from torchray.patterns.ouster import read_ouster
from torchray.patterns.points import grid, rings
from torchray.patterns.presets import airy, hdl64e, mid360, os0, os1, vlp16
from torchray.patterns.tables import read_angles

__all__ = [
    "Beams",
    "airy",
    "grid",
    "hdl64e",
    "mid360",
    "os0",
    "os1",
    "read_angles",
    "read_ouster",
    "rings",
    "spinning",
    "vlp16",
]
