"""One case of the benchmark: a step from poses to actions, whole and in segments."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchray import nn, patterns
from torchray.commands.bench.world import StoredPoses, World
from torchray.errors import UnsupportedError
from torchray.runtime.arena import Arena
from torchray.runtime.graphs import capture
from torchray.runtime.pipeline import Pipeline, apply_stage
from torchray.scene import Scene
from torchray.scene.selection import with_descendants
from torchray.sensors.camera import DepthCamera
from torchray.sensors.caster import Held, SceneCaster, keep_hits
from torchray.sensors.height_scan import HeightScan
from torchray.sensors.keyed import Tensors
from torchray.sensors.lens import Pinhole
from torchray.sensors.lidar import Lidar
from torchray.sensors.mount import Mount
from torchray.sensors.multihop import MultiHop
from torchray.sensors.rays import Rays
from torchray.sensors.sensor import Sensor
from torchray_kernels.query import Poses

MAST, PITCH = (0.1, 0.0, 0.3), math.radians(45)
RINGS = 16
# Enough to pass both sides of three limbs.
HOPS = 7
FRAMES, HIDDEN, ACTIONS = 4, 64, 12
Run = Callable[[], Any]


@dataclass(frozen=True)
class Case:
    terrain: str
    sensor: str
    envs: int
    rays: int
    period: int
    filter: str  # what becomes of the robot's own geoms
    mode: str
    path: str


class _HoppingCaster(SceneCaster):
    """Passes the robot's geoms by casting again."""

    def __init__(self, plain: SceneCaster, robot: int) -> None:
        scene, limits = plain.scene, {"min_distance": plain.min_distance, "max_distance": plain.max_distance}
        super().__init__(scene, plain.min_distance, plain.max_distance, False, plain.kernel, ())
        self.bodies_read = plain.bodies_read
        ours = with_descendants(np.arange(self.num_bodies) == robot, scene.description.body_parent)
        self.is_other = self._own(torch.from_numpy(~ours))
        self.hops = MultiHop(scene, self._accept, hops=HOPS, reads=["body_id"], **limits)  # type: ignore[arg-type]

    def _accept(self, hits: Tensors) -> Tensor:
        return self.is_other[hits["body_id"]]

    def cast(self, outputs: Sequence[str], poses: Poses, rays: Rays, into: Held | None = None) -> Tensors:
        origins, directions = rays.in_world()
        inputs: Any = {"origins": origins, "directions": directions, "body_pos": poses.pos, "body_quat": poses.quat}
        return keep_hits(outputs, rays.measured(self.hops._compute(inputs, origins.shape[0])), into)


def make_sensor(case: Case, scene: Scene, body: int, pos: Sequence[float] | None) -> Sensor:
    """With about `case.rays` rays. Staggered phases make every step cost the same."""
    options: Any = {}
    if case.period > 1:
        options = {"num_envs": case.envs, "period": case.period, "phase": np.arange(case.envs) % case.period}
    if case.sensor == "lidar":
        beams = patterns.spinning(elevations_deg=np.linspace(15, -15, RINGS), columns=max(case.rays // RINGS, 1))
        return Lidar(scene, Mount(body, pos=pos or MAST), beams, min_distance=0.1, max_distance=30, **options)
    rows = max(round(math.sqrt(case.rays * 9 / 16)), 1)
    columns = max(round(case.rays / rows), 1)
    if case.sensor == "scan":
        grid = patterns.grid(size=(0.1 * (columns - 1), 0.1 * (rows - 1)), resolution=0.1)
        return HeightScan(scene, Mount(body, pos=pos or (0, 0, 0)), grid, lift=1, max_distance=4, **options)
    mount = Mount(body, pos=pos or MAST, quat=(math.cos(PITCH / 2), 0, math.sin(PITCH / 2), 0))
    lens = Pinhole.from_fov(width=columns, height=rows, horizontal_deg=90)
    return DepthCamera(scene, mount, lens, min_distance=0.1, max_distance=2.5, **options)


class _Agent(torch.nn.Module):
    def __init__(self, arena: Arena, policy: torch.nn.Module) -> None:
        super().__init__()
        self.arena, self.policy = arena, policy

    def forward(self, state: TensorDictBase) -> Any:
        return self.policy(self.arena(state)["observation"])


class Step:
    def __init__(self, world: World, case: Case, pos: Sequence[float] | None, device: str) -> None:
        if case.mode == "graph" and device != "cuda":
            raise UnsupportedError("a CUDA graph needs --device cuda")
        if case.filter != "none" and not world.root:
            raise UnsupportedError("a filter passes the robot's geoms, and the sensor is on no robot")
        scene = world.scene.select(exclude_subtrees=[world.root]) if case.filter == "kernel" else world.scene
        sensor = make_sensor(case, scene, world.body, pos)
        if case.filter == "multihop":
            sensor.caster = _HoppingCaster(sensor.caster, world.root)
        stages = nn.Normalize(0, sensor.max_distance), nn.History(FRAMES)
        blur = [nn.GaussianBlur(3, sigma=1.0)] if case.sensor == "camera" and min(sensor.shape[1:]) > 1 else []
        self.pipeline = Pipeline(sensor, *blur, *stages, num_envs=case.envs)
        self.arena = Arena({"rays": self.pipeline}, num_envs=case.envs).to(device)
        torch.manual_seed(world.seed)
        first, last = torch.nn.Linear(self.arena.tensor.shape[1], HIDDEN), torch.nn.Linear(HIDDEN, ACTIONS)
        self.policy = torch.nn.Sequential(first, torch.nn.ELU(), last).to(device)
        self.case, self.device, self.rays = case, device, math.prod(sensor.shape)
        self.backend = StoredPoses(world, case.envs, device)

    def _state(self) -> TensorDictBase:
        return self.backend.poses(self.arena)

    def _round_trip(self, observation: Tensor) -> Tensor:
        return torch.from_numpy(observation.cpu().numpy().copy()).to(self.device)

    def _in_mode(self, module: torch.nn.Module) -> Any:
        if self.case.mode == "graph":
            return capture(module, self._state())
        return torch.compile(module, fullgraph=True) if self.case.mode == "compiled" else module

    def hit_share(self) -> float:
        return float(self.pipeline(self._state())["valid"].float().mean())

    def whole(self) -> Run:
        """Returns the actions."""
        torch.compiler.reset()
        if self.case.path == "zero-copy":
            agent = self._in_mode(_Agent(self.arena, self.policy))
            return lambda: agent(self._state())
        arena = self._in_mode(self.arena)
        return lambda: self.policy(self._round_trip(arena(self._state())["observation"]))

    def segments(self) -> dict[str, Run]:
        """Each runs eagerly, on what the one before it gave."""
        pipeline, envs, state = self.pipeline, self.case.envs, self._state()
        sensor, inputs, clock = pipeline.sensor, pipeline._inputs(state), pipeline._clock
        (upload,) = self.backend._uploads.values()
        tick = clock(envs)
        scan, reading = sensor._scan(inputs, envs, tick if sensor.clock else None)
        rays, poses, caster = scan.aim.rays, sensor.caster.poses(inputs, envs), sensor.caster
        limits = caster.min_distance, caster.max_distance, False, caster.kernel, ()
        plain, empty = (
            SceneCaster(seen, *limits).to(self.device) for seen in (caster.scene, caster.scene.select(geoms=[]))
        )
        # A ray of no length is dropped before it meets anything.
        no_ray = Rays(rays.origins[:, :1], 0 * rays.directions[:, :1], rays.frame_pos, rays.frame_quat)

        def through_stages() -> Tensor:
            passed = reading
            for stage in pipeline.stages:
                passed = apply_stage(stage, passed, tick)
            return passed.value

        stacked = through_stages()
        segments: dict[str, Run] = {
            "pose assembly": lambda: self.backend.read_poses(upload.bodies, upload.begin()[0]),
            "pose upload": upload.finish,
            "bounds update": lambda: plain.cast(["distance"], poses, no_ray),
            "ray generation": lambda: empty.cast(["distance", "hit"], poses, rays),
            "intersection": lambda: sensor._scan(inputs, envs, clock(envs) if sensor.clock else None),
            "stages": through_stages,
            "arena write": lambda: self.arena["rays"].copy_(stacked),
            "policy": lambda: self.policy(self.arena.tensor),
        }
        if self.case.path == "numpy":
            segments["download"] = lambda: self._round_trip(self.arena.tensor)
        return segments
