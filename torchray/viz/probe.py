"""A sensor's rays at one moment. Nothing else in the pictures or the check knows a sensor's insides."""

import copy
from dataclasses import dataclass
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchray import checks
from torchray.errors import TorchrayError
from torchray.runtime.pipeline import Pipeline
from torchray.scene import Scene
from torchray.sensors.sensor import Sensor
from torchray_kernels import layout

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
    """Of all environments or of one, as at the start of an episode. Module, state and random numbers are untouched."""
    sensor = module.sensor if isinstance(module, Pipeline) else module
    if not isinstance(sensor, Sensor):
        raise TorchrayError(f"expected a DepthCamera, Lidar, HeightScan or Pipeline; got {type(module).__name__}")
    inputs, envs, device = module._inputs(state), state.batch_size[0], sensor.device
    if not envs:
        raise TorchrayError("the state has no environments; give at least one")
    rows = slice(None) if env is None else slice(checks.whole("env", env, most=envs - 1), env + 1)
    # A sensor that reads no poses may still be drawn among moving bodies.
    inputs = {key: state[key] for key in ("body_pos", "body_quat") if _both_poses(state, sensor)} | inputs
    twin = copy.deepcopy(sensor, {id(mount): mount for mount in sensor.rig.live_mounts or ()})
    twin.reset()
    twin.fixed_aim = None  # which would leave out the mounts' frames
    with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        scan, reading = twin._scan(inputs, envs, None if twin.clock is None else twin.clock(envs))
    rays, caster = scan.aim.rays, sensor.caster

    def in_rows(tensor: Tensor) -> Tensor:
        return tensor.detach().expand(envs, *tensor.shape[1:])[rows]

    def if_any(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else in_rows(tensor)

    count = max(rays.origins.shape[1], rays.directions.shape[1])
    wanted = max(MAX_RAYS // len(range(envs)[rows]), MIN_RAYS_PER_ENV)
    kept = torch.randperm(count, generator=torch.Generator().manual_seed(0))[:wanted].sort().values.to(device)

    def sampled(tensor: Tensor) -> Tensor:
        return in_rows(tensor).expand(-1, count, *tensor.shape[2:])[:, kept]

    origins, directions = rays._replace(
        origins=sampled(rays.origins),
        directions=sampled(rays.directions),
        frame_pos=if_any(rays.frame_pos),
        frame_quat=if_any(rays.frame_quat),
    ).in_world()
    origins, directions = origins.cpu(), torch.nn.functional.normalize(directions, dim=-1).cpu()
    far = torch.tensor(caster.max_distance) if rays.far is None else sampled(rays.far).cpu()
    world = World(if_any(inputs.get("body_pos")), if_any(inputs.get("body_quat")), if_any(caster.variants), device)
    bodies, frame_pos = sensor.rig.bodies.tolist(), in_rows(scan.frames.pos).cpu()
    carriers = frame_pos if world.body_pos is None else world.body_pos[:, bodies].cpu()
    return Probe(
        scene=caster.scene,
        world=world,
        bodies=bodies,
        carriers=torch.where(torch.tensor(sensor.rig.static)[:, None], frame_pos, carriers),
        frame_pos=frame_pos,
        frame_quat=in_rows(scan.frames.quat).cpu(),
        origins=origins,
        directions=directions,
        min_distance=caster.min_distance,
        blind_distance=sensor.blind_distance,
        far=far.expand(origins.shape[:2]),
        hits=world.cast(
            caster.scene, origins, directions, min_distance=caster.min_distance, cull_backfaces=caster.cull_backfaces
        ),
        measure=sensor._measure,
        reading=in_rows(reading.value).cpu(),
        valid=in_rows(reading.valid).cpu(),
    )


def _both_poses(state: TensorDictBase, sensor: Sensor) -> bool:
    bodies = len(sensor.caster.scene.body_names)
    poses = ((state.get(key, None), width) for key, width in (("body_pos", 3), ("body_quat", 4)))
    return all(
        isinstance(pose, Tensor)
        and (pose.shape[1:], pose.dtype, pose.device) == ((bodies, width), torch.float32, sensor.device)
        for pose, width in poses
    )


def geom_label(scene: Scene, geom: int) -> str:
    """Most of a robot's geoms have no name, so this also says where to find it."""
    body, name, kind = int(scene.body[geom]), scene.geom_names[geom], scene.kind[geom]
    return f"geom {name or geom!r} ({kind}, on body {scene.body_names[body] or body!r})"
