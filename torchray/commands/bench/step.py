"""One case of the benchmark: a step from poses to actions, whole and in segments."""

import copy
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
from torchray.ledger import Ledger
from torchray.ops import rays as in_torch
from torchray.pipeline.pipeline import Pipeline
from torchray.reading import Reading
from torchray.runtime.arena import Arena
from torchray.runtime.graphs import capture
from torchray.scene import Scene
from torchray.scene.selection import with_descendants
from torchray.sensors.camera import DepthCamera
from torchray.sensors.height_scan import HeightScan
from torchray.sensors.keyed import Tensors
from torchray.sensors.lens import Pinhole
from torchray.sensors.lidar import Lidar
from torchray.sensors.mount import Mount
from torchray.sensors.multihop import MultiHop
from torchray.sensors.sensor import Sensor
from torchray.world.world import Held, kept, world_of
from torchray.world.world import World as SceneOnDevice
from torchray_kernels.query import Poses, Rays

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


class _HoppingWorld(SceneOnDevice):
    """Passes the robot's geoms by casting again."""

    def __init__(self, sensor: Sensor, robot: int) -> None:
        scene = sensor.world.scene
        super().__init__(scene, sensor.world.kernel, ())
        self.bodies_read = sensor.world.bodies_read
        ours = with_descendants(np.arange(self.num_bodies) == robot, scene.description.body_parent)
        self.is_other = self.own(torch.from_numpy(~ours))
        self.hops = MultiHop(scene, self._accept, hops=HOPS, reads=["body_id"], max_distance=sensor.max_distance)

    def _accept(self, hits: Tensors) -> Tensor:
        return self.is_other[hits["body_id"]]

    def cast(
        self, outputs: Sequence[str], poses: Poses, rays: Rays, into: Held | None = None, headroom: float = 0.0
    ) -> Tensors:
        plain = Rays(*in_torch.in_world(rays), rays.min_distance + headroom, rays.max_distance)
        return kept(outputs, in_torch.measured(rays, self.hops.cast(poses, plain)), into)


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
            sensor.world = _HoppingWorld(sensor, world.root)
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
        return float(copy.deepcopy(self.pipeline)(self._state())["valid"].float().mean())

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
        pipeline, envs, state = copy.deepcopy(self.pipeline), self.case.envs, self._state()
        ((inputs, poses),), (lane,), upload = pipeline.accept(state), pipeline.lanes, self.backend.upload
        sensor, scene = lane.sensor, lane.sensor.world.scene
        rays = sensor.aim(sensor.rig.place(sensor.world, poses, envs, None), None).rays
        plain, empty = (world_of(seen).to(self.device) for seen in (scene, scene.select(geoms=[])))
        # A ray of no length is dropped before it meets anything.
        no_ray = Rays(rays.origins[:, :1], 0 * rays.directions[:, :1], 0.0, 1.0, False, rays.frame_pos, rays.frame_quat)

        def read() -> Reading:
            ledger = Ledger()
            reading: Reading = sensor.read(poses, envs, lane.clock(envs, inputs, ledger))
            ledger.commit([])
            return reading

        reading = read()

        def through_stages() -> Tensor:
            return next(iter(pipeline.flows["0"].outputs(reading).values()))  # type: ignore[no-any-return]

        stacked = through_stages()
        segments: dict[str, Run] = {
            "pose assembly": lambda: self.backend.read_poses(upload.bodies, upload.begin()),
            "pose upload": upload.finish,
            "bounds update": lambda: plain.cast(["distance"], poses, no_ray),
            "ray generation": lambda: empty.cast(["distance", "hit"], poses, rays),
            "intersection": read,
            "stages": through_stages,
            "arena write": lambda: self.arena["rays"].copy_(stacked),
            "policy": lambda: self.policy(self.arena.tensor),
        }
        if self.case.path == "numpy":
            segments["download"] = lambda: self._round_trip(self.arena.tensor)
        return segments
