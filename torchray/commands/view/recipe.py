"""From the command's options to calls, which both build the sensor and print as the Python that does."""

import functools
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import torchray
from torchray import checks, rotations
from torchray.errors import TorchrayError
from torchray.sensors.mount import find_camera

PRESETS = ("vlp16", "hdl64e", "os0", "os1", "airy", "mid360")
MAX_DISTANCE = {"camera": 10.0, "lidar": 30.0, "scan": 5.0}
OPTIONS_OF = {
    "camera": ("size", "fov_deg"),
    "lidar": ("pattern", "columns", "unit", "points_per_frame"),
    "scan": ("grid", "resolution", "lift", "alignment"),
}
SIZE, HORIZONTAL_DEG = (160, 90), 87.0
GRID, RESOLUTION = (1.6, 1.0), 0.1
MAX_RAYS = 2**23


class Name(str):
    """A variable of the recipe, as an argument."""

    def __repr__(self) -> str:
        return str(self)


class Call:
    """Of a dotted name that starts at "torchray" or a variable. Options that are None are left out."""

    def __init__(self, function: str, *arguments: Any, **options: Any) -> None:
        self.function, self.arguments = function, arguments
        self.options = {name: value for name, value in options.items() if value is not None}

    def __call__(self, variables: dict[str, Any]) -> Any:
        root, *path = self.function.split(".")
        arguments = (variables[value] if isinstance(value, Name) else value for value in self.arguments)
        return functools.reduce(getattr, path, variables[root])(*arguments, **self.options)

    def __repr__(self) -> str:
        parts = [*map(repr, self.arguments), *(f"{name}={value!r}" for name, value in self.options.items())]
        return f"{self.function}({', '.join(parts)})"


Recipe = dict[str, Call]


def recipe(options: Namespace, scene: torchray.Scene, selection: Call) -> Recipe:
    """The variables "seen", "mount", "lens" or "pattern", and "sensor", each made from those before it."""
    for kind, names in OPTIONS_OF.items():
        for name in names:
            if kind != options.sensor and getattr(options, name) is not None:
                raise TorchrayError(f"--{name.replace('_', '-')} is for --sensor {kind}, not {options.sensor}")
    reach = MAX_DISTANCE[options.sensor] if options.max_distance is None else options.max_distance
    limits = {"min_distance": options.min_distance, "blind_distance": options.blind_distance, "max_distance": reach}
    if options.sensor == "camera":
        kind, part, rays = "DepthCamera", "lens", _lens(options, scene)
        if _sees_behind(rays({"torchray": torchray, "scene": scene})):
            limits["outputs"] = ["range"]
    elif options.sensor == "lidar":
        kind, part, rays = "Lidar", "pattern", _beams(options)
        if rays({"torchray": torchray}).shape[0] > 1:
            limits["num_envs"] = 1
    else:
        kind, part, rays = "HeightScan", "pattern", _grid(options)
        limits |= {"lift": options.lift, "alignment": options.alignment}
    sensor = Call(f"torchray.{kind}", Name("seen"), Name("mount"), Name(part), **limits)
    return {"seen": selection, "mount": _mount(options), part: rays, "sensor": sensor}


def build(calls: Recipe, scene: torchray.Scene) -> dict[str, Any]:
    variables = {"torchray": torchray, "scene": scene}
    for name, call in calls.items():
        variables[name] = call(variables)
    return variables


def source(calls: Recipe, preamble: str) -> str:
    return "\n".join([preamble, *(f"{name} = {call!r}" for name, call in calls.items())])


def rounded(values: Any) -> tuple[float, ...]:
    return tuple(round(float(value), 6) + 0.0 for value in values)


def from_rpy_deg(angles: Any) -> tuple[float, ...]:
    return rounded(rotations.from_rpy(torch.from_numpy(np.radians(checks.array("rpy_deg", angles, (3,))))))


def _mount(options: Namespace) -> Call:
    quat = options.quat if options.rpy_deg is None else from_rpy_deg(options.rpy_deg)
    pose = {"pos": options.pos and tuple(options.pos), "quat": quat and tuple(quat), "convention": options.convention}
    if options.camera is not None:
        if any(pose.values()):
            raise TorchrayError("--camera fixes the pose; for your own --pos, rotation or --convention, use --body")
        return Call("torchray.Mount.from_camera", options.camera)
    if options.site is not None:
        return Call("torchray.Mount.from_site", options.site, **pose)
    return Call("torchray.Mount", options.body, **pose)


def _lens(options: Namespace, scene: torchray.Scene) -> Call:
    width, height = options.size or SIZE
    checks.whole("the number of pixels", width * height, most=MAX_RAYS)
    if options.camera is None or options.fov_deg:
        if len(options.fov_deg or ()) > 2:
            raise TorchrayError(
                f"--fov-deg takes the horizontal angle, or that and the vertical; got {options.fov_deg}"
            )
        angles = dict(zip(("horizontal_deg", "vertical_deg"), options.fov_deg or [HORIZONTAL_DEG], strict=False))
        return Call("torchray.Pinhole.from_fov", width=width, height=height, **angles)
    camera, sides = find_camera(scene, options.camera), {"width": width, "height": height}
    if options.size is None and camera.resolution != (1, 1):
        sides = {}
    elif options.size is None and all(camera.sensor_size):
        # Any other shape would crop the sensor.
        sides["height"] = max(round(width * camera.sensor_size[1] / camera.sensor_size[0]), 1)
    kind = "Orthographic" if camera.projection == "orthographic" else "Pinhole"
    return Call(f"torchray.{kind}.from_camera", Name("scene"), options.camera, **sides)


def _sees_behind(lens: torchray.Pinhole | torchray.Orthographic) -> bool:
    """Such a lens has range, but no depth."""
    if isinstance(lens, torchray.Orthographic) or lens.fisheye is None:
        return False
    directions = lens.directions()
    return bool(((directions[..., 0] <= 0) & directions.any(-1)).any())


def _beams(options: Namespace) -> Call:
    pattern = options.pattern or PRESETS[0]
    table = {"unit": options.unit, "points_per_frame": options.points_per_frame}
    is_json = Path(pattern).suffix.lower() == ".json"
    if (pattern in PRESETS or is_json) and any(table.values()):
        raise TorchrayError("--unit and --points-per-frame are for a table of angles in a CSV or .npy file")
    if pattern == "mid360" and options.columns:
        raise TorchrayError("--columns is for a LiDAR that spins, which mid360 does not")
    if pattern in PRESETS:
        return Call(f"torchray.patterns.{pattern}", columns=options.columns)
    if not Path(pattern).is_file():
        raise TorchrayError(f"--pattern {pattern!r} is neither a file nor one of {', '.join(PRESETS)}")
    return Call(
        f"torchray.patterns.read_{'ouster' if is_json else 'angles'}", pattern, columns=options.columns, **table
    )


def _grid(options: Namespace) -> Call:
    size = tuple(options.grid or GRID)
    resolution = checks.positive("resolution", RESOLUTION if options.resolution is None else options.resolution)
    checks.number("the number of points", (size[0] / resolution + 1) * (size[1] / resolution + 1), most=MAX_RAYS)
    return Call("torchray.patterns.grid", size=size, resolution=resolution)
