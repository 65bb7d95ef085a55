"""Pickles of format 1, which name the classes of their day and hand each its old `__dict__`, innermost first."""

import copyreg
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from torchray.clock import Clock
from torchray.errors import TorchrayError
from torchray.migrations import pipelines, sensors, stages
from torchray.migrations.building import Gone, Old
from torchray.module import DeviceModule
from torchray.nn.stage import Stage
from torchray.pipeline.on_robot import OnRobot
from torchray.pipeline.pipeline import Pipeline
from torchray.runtime.arena import Arena
from torchray.runtime.hooks import Hooks
from torchray.sensors.camera import DepthCamera
from torchray.sensors.height_scan import HeightScan
from torchray.sensors.lens import Pinhole
from torchray.sensors.lidar import Lidar
from torchray.sensors.mount import Mount
from torchray.sensors.raycast import RayCast
from torchray.sensors.sensor import Followers
from torchray.sensors.tracer import Tracer

MOVED: dict[str, dict[str, type]] = {
    "torchray.nn.clock": {"Clock": Clock},
    "torchray.nn.stage": {"Hold": Gone},
    "torchray.runtime.on_robot": {"OnRobot": OnRobot, "_Shift": Gone},
    "torchray.runtime.pipeline": {"Pipeline": Pipeline},
    "torchray.sensors.aim": {"FixedAim": Gone},
    "torchray.sensors.caster": {"SceneCaster": Gone},
}
OPENERS: dict[type[DeviceModule], Callable[[Any, Old], None]] = {
    Arena: pipelines.open_arena,
    Clock: stages.open_clock,
    DepthCamera: sensors.open_camera,
    HeightScan: sensors.open_height_scan,
    Lidar: sensors.open_lidar,
    Mount: sensors.open_mount,
    OnRobot: pipelines.open_on_robot,
    Pipeline: pipelines.open_pipeline,
    RayCast: sensors.open_ray_cast,
    Stage: stages.open_stage,
    Tracer: sensors.open_tracer,
}


def install() -> None:
    for name, classes in MOVED.items():
        vars(sys.modules.setdefault(name, ModuleType(name))).update(classes)
    for kind, opener in OPENERS.items():
        _intercept(kind, _opening(opener))
    _intercept(Hooks, lambda hooks, state, usual: vars(hooks).update({"_closed": False, **state}))
    _intercept(Pinhole, _open_lens)
    # For the sensors that `become` leaves to be pickled as any module is.
    copyreg.pickle(Followers, lambda followers: (Followers, ()))


def _intercept(kind: Any, hook: Callable[[Any, dict[str, Any], Any], None]) -> None:
    usual = getattr(kind, "__setstate__", None)
    kind.__setstate__ = lambda self, state: hook(self, state, usual)


def _opening(opener: Callable[[Any, Old], None]) -> Callable[[Any, dict[str, Any], Any], None]:
    def hook(module: DeviceModule, state: dict[str, Any], usual: Any) -> None:
        # Copies, and users' own stages, come this way in today's format too.
        if "held" in state:
            usual(module, state)
            return
        device = state["_anchor"].device
        same_draws = torch.random.fork_rng([device] if device.type == "cuda" else [])
        with torch.inference_mode(False), torch.no_grad(), same_draws, warnings.catch_warnings():
            # A constructor's advice is for whoever chooses its arguments.
            warnings.simplefilter("ignore", UserWarning)
            opener(module, {**state, **state["_parameters"], **state["_modules"]})

    return hook


def _open_lens(lens: Pinhole, state: dict[str, Any], usual: Any) -> None:
    """A fisheye that leaves most pixels without a ray was not refused."""
    try:
        usual(lens, state)
    except TorchrayError:
        # Its reach is worked out once every other check has passed.
        if lens.fisheye is None or "_reach" not in vars(lens):
            raise
