"""A sensor's rays at one moment. Nothing else in the pictures or the check knows a sensor's insides."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchray import checks
from torchray.clock import Clock
from torchray.errors import TorchrayError
from torchray.ledger import Ledger
from torchray.ops import rays as in_torch
from torchray.pipeline.pipeline import Pipeline
from torchray.scene import Scene
from torchray.sensors.sensor import Sensor
from torchray.world.world import POSE_KEYS
from torchray_kernels import layout
from torchray_kernels.query import Poses, Rays

# Enough to judge and to draw by, whatever the size of the batch.
MAX_RAYS = 2**19
MIN_RAYS_PER_ENV = 64


class Hits(NamedTuple):
    distance: Tensor
    hit: Tensor
    geom_id: Tensor
    point: Tensor
    normal: Tensor


@dataclass(frozen=True)
class World:
    """The poses of some environments. Rays and hits are on the CPU, wherever the poses are."""

    body_pos: Tensor | None
    body_quat: Tensor | None
    variants: Tensor | None
    device: torch.device

    def cast(
        self,
        scene: Scene,
        origins: Tensor,
        directions: Tensor,
        *,
        min_distance: float = 0.0,
        cull_backfaces: bool = False,
    ) -> Hits:
        """With no far limit."""
        if self.body_pos is None and (scene.selected & ~scene.static).any():
            raise TorchrayError('the scene has moving geoms, so the state needs "body_pos" and "body_quat"')
        rays = (part.to(self.device, torch.float32) for part in (origins, directions))
        options = min_distance, layout.MAX_LENGTH, " ".join(Hits._fields), cull_backfaces
        hits = torch.ops.torchray.cast(
            *scene.geometry(self.device), self.body_pos, self.body_quat, *rays, *options, variants=self.variants
        )
        return Hits(*(part.cpu() for part in hits))


@dataclass(frozen=True)
class Probe:
    """Tensors are on the CPU, with the environments first. The rays are a sample, in no particular order."""

    scene: Scene
    world: World
    bodies: list[int]  # that carry the mounts
    carriers: Tensor  # [envs, mounts, 3]: where those bodies are, or for a static one, where its mount is
    frame_pos: Tensor
    frame_quat: Tensor
    origins: Tensor  # [envs, rays, 3]
    directions: Tensor  # of unit length, or zero for a pixel that has no ray
    min_distance: float
    blind_distance: float
    far: Tensor  # [envs, rays]
    hits: Hits  # as the sensor casts, but with no far limit
    measure: str
    reading: Tensor  # the sensor's measurement, in its own shape
    valid: Tensor

    @property
    def in_range(self) -> Tensor:
        return self.hits.hit & (self.hits.distance <= self.far)

    @property
    def returned(self) -> Tensor:
        return self.in_range & (self.hits.distance >= self.blind_distance)


def probe(module: Sensor | Pipeline, state: TensorDictBase, env: int | None = None) -> Probe:
    """Of its first sensor."""
    return next(probes(module, state, env))


def probes(module: Sensor | Pipeline, state: TensorDictBase, env: int | None = None) -> Iterator[Probe]:
    """Of all environments or of one, as at the start of an episode. Module, state and random numbers are untouched."""
    if not isinstance(module, Sensor | Pipeline):
        raise TorchrayError(f"expected a DepthCamera, Lidar, HeightScan or Pipeline; got {type(module).__name__}")
    for index, sensor in enumerate([module] if isinstance(module, Sensor) else [lane.sensor for lane in module.lanes]):
        inputs, envs = module.inputs(state, index, only=POSE_KEYS), state.batch_size[0]
        if not envs:
            raise TorchrayError("the state has no environments; give at least one")
        # A sensor that reads no poses may still be drawn among moving bodies.
        inputs = {key: state[key] for key in POSE_KEYS if _both_poses(state, sensor)} | inputs
        rows = slice(None) if env is None else slice(checks.whole("env", env, most=envs - 1), env + 1)
        yield _probe(sensor.source(), sensor.world.poses(inputs, envs), envs, rows)


@torch.no_grad()
def _probe(sensor: Sensor, poses: Poses, envs: int, rows: slice) -> Probe:
    device, scene = sensor.device, sensor.world.scene
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        tick = None if sensor.num_envs is None else Clock(sensor.num_envs).to(device)(envs, {}, Ledger())
        if tick is not None:
            tick.dice.drawn()
        # With a copy of the dice, the reading gets the errors that the rays have.
        reading = sensor.read(poses, envs, tick and tick._replace(dice=copy.copy(tick.dice)))
        placed = sensor.rig.place(sensor.world, poses, envs, tick)
        rays = sensor.aim(placed, tick).rays

    def in_rows(tensor: Tensor) -> Tensor:
        return tensor.detach().expand(envs, *tensor.shape[1:])[rows]

    count = math.prod(sensor.shape)
    mounts, wanted = len(sensor.rig.ids), max(MAX_RAYS // len(range(envs)[rows]), MIN_RAYS_PER_ENV)
    kept = torch.randperm(count // mounts, generator=torch.Generator().manual_seed(0))[:wanted].sort().values
    kept = (torch.arange(0, count, count // mounts)[:, None] + kept).flatten().to(device)
    # A few environments at a time, since all rays of all would not fit.
    chosen = Rays._make(in_rows(part) if isinstance(part, Tensor) else part for part in rays)
    sampled = []
    for first in range(0, len(chosen.origins), step := max(MAX_RAYS // count, 1)):
        few = Rays._make(part[first : first + step] if isinstance(part, Tensor) else part for part in chosen)
        parts = (*in_torch.in_world(few), in_torch.limits(few)[1])
        sampled.append([x.expand(len(few.origins), count, *x.shape[2:])[:, kept].cpu() for x in parts])
    origins, directions, far = map(torch.cat, zip(*sampled, strict=True))
    directions = torch.nn.functional.normalize(directions, dim=-1)
    origins = origins + sensor.headroom * directions
    body_pos, body_quat, variants = (None if part is None else in_rows(part) for part in poses)
    world, bodies = World(body_pos, body_quat, variants, device), list(sensor.rig.ids)
    mounted = rays._replace(frame_pos=placed.body_pos, frame_quat=placed.body_quat, mount=placed.mount)
    frame_pos, frame_quat = (in_rows(part).cpu() for part in in_torch.frames(mounted))
    carriers = frame_pos if body_pos is None else body_pos[:, bodies].cpu()
    return Probe(
        scene=scene,
        world=world,
        bodies=bodies,
        carriers=torch.where(torch.tensor(sensor.rig.static)[:, None], frame_pos, carriers),
        frame_pos=frame_pos,
        frame_quat=frame_quat,
        origins=origins,
        directions=directions,
        min_distance=sensor.min_distance,
        blind_distance=sensor.blind_distance,
        far=far - sensor.headroom,
        hits=world.cast(
            scene, origins, directions, min_distance=sensor.min_distance, cull_backfaces=sensor.cull_backfaces
        ),
        measure=sensor.description.quantity,
        reading=in_rows(reading.value).cpu(),
        valid=in_rows(reading.valid).cpu(),
    )


def _both_poses(state: TensorDictBase, sensor: Sensor) -> bool:
    bodies = len(sensor.world.scene.body_names)
    poses = ((state.get(key, None), width) for key, width in (("body_pos", 3), ("body_quat", 4)))
    return all(
        isinstance(pose, Tensor)
        and (pose.shape[1:], pose.dtype, pose.device) == ((bodies, width), torch.float32, sensor.device)
        for pose, width in poses
    )
