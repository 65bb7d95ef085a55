"""Ray casting for robot learning, as torch ops and modules."""

from torchray import nn, patterns
from torchray.errors import TorchrayError, UnsupportedError
from torchray.runtime.pipeline import Pipeline
from torchray.scene import HeightField, Mesh, Scene
from torchray.sensors.camera import DepthCamera
from torchray.sensors.height_scan import HeightScan
from torchray.sensors.lens import Pinhole
from torchray.sensors.lidar import Lidar
from torchray.sensors.mount import Mount
from torchray.sensors.multihop import MultiHop, MultiReturn
from torchray.sensors.randomization import Randomization
from torchray.sensors.raycast import RayCast

__all__ = [
    "DepthCamera",
    "HeightField",
    "HeightScan",
    "Lidar",
    "Mesh",
    "Mount",
    "MultiHop",
    "MultiReturn",
    "Pinhole",
    "Pipeline",
    "Randomization",
    "RayCast",
    "Scene",
    "TorchrayError",
    "UnsupportedError",
    "nn",
    "patterns",
]
