"""Ray casting for robot learning, as torch ops and modules."""

from torchray import backends, contract, migrations, nn, patterns  # noqa: F401
from torchray.errors import FrameError, PeerError, TorchrayError, UnsupportedError
from torchray.pipeline.config import from_config
from torchray.pipeline.pipeline import Pipeline
from torchray.runtime.arena import Arena
from torchray.runtime.channel import frame_channel
from torchray.runtime.graphs import capture
from torchray.runtime.hooks import Event, Hooks
from torchray.runtime.recorder import Recorder
from torchray.runtime.ring import FrameRing
from torchray.scene import HeightField, Mesh, Scene
from torchray.sensors.camera import DepthCamera
from torchray.sensors.height_scan import HeightScan
from torchray.sensors.lens import Pinhole
from torchray.sensors.lidar import Lidar
from torchray.sensors.mount import Mount
from torchray.sensors.multihop import MultiHop, MultiReturn
from torchray.sensors.orthographic import Orthographic
from torchray.sensors.randomization import Randomization
from torchray.sensors.rangers import hc_sr04, vl53l8cx
from torchray.sensors.raycast import RayCast
from torchray.sensors.tracer import Tracer
from torchray.world.support import capabilities

__all__ = [
    "Arena",
    "DepthCamera",
    "Event",
    "FrameError",
    "FrameRing",
    "HeightField",
    "HeightScan",
    "Hooks",
    "Lidar",
    "Mesh",
    "Mount",
    "MultiHop",
    "MultiReturn",
    "Orthographic",
    "PeerError",
    "Pinhole",
    "Pipeline",
    "Randomization",
    "RayCast",
    "Recorder",
    "Scene",
    "TorchrayError",
    "Tracer",
    "UnsupportedError",
    "backends",
    "capabilities",
    "capture",
    "contract",
    "frame_channel",
    "from_config",
    "hc_sr04",
    "nn",
    "patterns",
    "vl53l8cx",
]
