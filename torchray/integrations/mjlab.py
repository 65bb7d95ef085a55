"""mjlab: any sensor or pipeline as one of its sensors, and its own ray sensors cast by torchray."""

# ruff: noqa: E402
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchray import ops
from torchray.backends import Backend
from torchray.backends.mujoco_warp import MujocoWarpBackend
from torchray.backends.mujoco_world.fields import FIELDS
from torchray.checks import Array
from torchray.contract.protocols import Key
from torchray.errors import TorchrayError, UnsupportedError
from torchray.extras import optional
from torchray.integrations.served import Make, make_pipeline, output_key, read
from torchray.pipeline.pipeline import Pipeline
from torchray.rows import Rows
from torchray.scene import Scene
from torchray.scene.selection import Names, matching
from torchray.sensors.raycast import checked_range
from torchray.sensors.rig import Rig
from torchray.world.world import Held, Tensors, World, world_of
from torchray_kernels import layout
from torchray_kernels.query import Rays

optional("mjlab")
import warp as wp
from mjlab.managers import EventTermCfg, SceneEntityCfg
from mjlab.sensor import RayCastSensor, RayCastSensorCfg, Sensor, SensorCfg, TerrainHeightSensorCfg
from mjlab.sensor.terrain_height_sensor import TerrainHeightSensor

from torchray.scene.mujoco_model import visible_geoms

__all__ = ["TorchraySensorCfg", "observation", "replace_ray_sensors"]

_SOLIDS = ("sphere", "capsule", "ellipsoid", "cylinder", "box")
_FACE = ("geom_id", "face_id")


def _backend(mj_model: Any, model: Any, data: Any, variable_geoms: Names | None, env: Any) -> Backend:
    """Call it no sooner than the first read: mjlab gives arrays a row per environment after `initialize`."""
    names = (*(mj_model.geom(i).name for i in range(mj_model.ngeom)),)
    hints = matching("geom", () if variable_geoms is None else variable_geoms, names)
    hints = hints if env is None else hints | _randomised(env)
    # Kinematics are left to mjlab, or a reward's read would change the poses that the next reward gets.
    backend = MujocoWarpBackend(
        mj_model=mj_model, model=model.struct, data=data.struct, variable_geoms=np.flatnonzero(hints), kinematics=False
    )

    def writes(name: str) -> Any:
        tensor = getattr(model if hasattr(model.struct, name) else data, name)
        return None if tensor.is_inference() else (id(tensor), tensor._version)  # noqa: SLF001

    backend.watcher.writes = writes
    return backend


def _has_rows(rig: Rig) -> bool:
    return any(mount.pos.dim() == 2 for mount in rig.live_mounts or ())


def _randomised(env: Any) -> Array:
    """The geoms that events resize, and the hidden ones that they may show. Others are found when they differ."""
    events, hidden = env.event_manager, ~visible_geoms(env.sim.mj_model)
    found = np.zeros_like(hidden)
    for term in (events.get_term_cfg(name) for names in events.active_terms.values() for name in names):
        written, chosen = set(getattr(term.func, "model_fields", ())), term.params.get("asset_cfg")
        recolours = any(FIELDS[name].owner == "alpha" for name in written & FIELDS.keys())
        if isinstance(chosen, SceneEntityCfg) and (recolours or "geom_size" in written):
            geoms = env.scene[chosen.name].indexing.geom_ids[chosen.geom_ids].tolist()
            found[geoms] |= hidden[geoms] | ("geom_size" in written)
    return found


@dataclass
class TorchraySensorCfg(SensorCfg):
    """`make(scene, num_envs)` builds a sensor or a `Pipeline`. The scene has mjlab's names, such as "robot/trunk".

    Domain randomisation is followed. `variable_geoms` vary from the start, and others once they differ.
    """

    make: Make
    _: KW_ONLY
    variable_geoms: Names | None = None

    def build(self) -> "TorchraySensor":
        return TorchraySensor(self)


class TorchraySensor(Sensor):
    """`data` is a TensorDict of the sensor's outputs. Observe it with `observation`, which is never stale."""

    def __init__(self, cfg: TorchraySensorCfg) -> None:
        super().__init__()
        self.cfg = cfg
        self._env: Any = None
        self._pipeline: Pipeline | None = None
        self._substeps, self._observed = 0, False

    def edit_spec(self, scene_spec: Any, entities: Any) -> None:
        self._terrain = entities.get("terrain")

    def initialize(self, mj_model: Any, model: Any, data: Any, device: str) -> None:
        self._simulation = mj_model, model, data

    @property
    def pipeline(self) -> Pipeline:
        """Built at its first use."""
        if self._pipeline is None:
            backend = self._backend = _backend(*self._simulation, self.cfg.variable_geoms, self._env)
            pipeline = make_pipeline(self.cfg.make, backend.scene, backend.num_envs, backend.device)
            if self._terrain is not None:
                self._mount_on_origins(pipeline)
            self._pipeline = pipeline
        return self._pipeline

    def _mount_on_origins(self, pipeline: Pipeline) -> None:
        rigs: list[Rig] = [lane.sensor.rig for lane in pipeline.lanes]
        if self._terrain.env_origins.any() and any(("body", 0) in rig.frames and not _has_rows(rig) for rig in rigs):
            raise TorchrayError(
                "mjlab's environments lie apart on one terrain, so a Mount on the world would see one of them. Use "
                "Mount.from_origin(pos=...); for one place in the whole world, give pos as a tensor [envs, 3]"
            )
        if any(("origin", 0) in rig.frames for rig in rigs):
            variables: Any = self._backend.scene.variables
            variables.add_frames("origin", np.zeros(1, np.int64), torch.eye(7)[3].expand(pipeline.num_envs, 1, 7))

    def update(self, dt: float) -> None:
        super().update(dt)
        self._substeps, self._observed = self._substeps + 1, False

    def reset(self, env_ids: Rows = None) -> None:
        super().reset(env_ids)
        self._observed = False
        if self._pipeline is not None:
            self._pipeline.reset(env_ids)

    def _compute_data(self) -> TensorDictBase:
        pipeline, state = self.pipeline, self._backend.poses()
        frames = self._backend.scene.variables.frames  # type: ignore[union-attr]
        if "origin" in frames:
            # A curriculum moves them.
            frames["origin"][:, 0, :3] = self._terrain.env_origins
        step = math.ceil(self._substeps / (1 if self._env is None else self._env.cfg.decimation))
        return read(pipeline, step, body_pos=state["body_pos"], body_quat=state["body_quat"])

    def observe(self, env: Any) -> TensorDictBase:
        """What rewards and events read came before mjlab's `forward`, so the first observation casts again."""
        if not self._observed:
            self._invalidate_cache()
        self._env, self._observed = env, True
        outputs: TensorDictBase = self.data
        return outputs


def observation(env: Any, *, sensor_name: str, key: Key | None = None, flatten: bool = True) -> Tensor:
    """An observation term: one output of a `TorchraySensor`, as float32. `key` may name a branch, such as "critic"."""
    sensor = env.scene[sensor_name]
    if not isinstance(sensor, TorchraySensor):
        raise TorchrayError(f"{sensor_name!r} is a {type(sensor).__name__}; add it as a TorchraySensorCfg")
    output: Tensor = sensor.observe(env)[output_key(sensor.pipeline, key)]
    return (output.flatten(1) if flatten else output).float()


def replace_ray_sensors(cfg: Any, *, variable_geoms: Names | None = None) -> None:
    """Have torchray cast for every `RayCastSensorCfg` and `TerrainHeightSensorCfg` of an environment's configuration.

    The sensors keep their types, data and timing, so the task's terms need no change. Call it after adding them all.
    """
    sensors = cfg.scene.sensors or ()
    if not any(isinstance(sensor, RayCastSensorCfg) for sensor in sensors):
        raise TorchrayError("the scene has no RayCastSensorCfg to replace; add a sensor with TorchraySensorCfg")
    cfg.scene.sensors = tuple(map(_replaced, sensors))
    cfg.events["torchray"] = EventTermCfg(mode="startup", func=_join_sense, params={"variable_geoms": variable_geoms})


def _replaced(cfg: Any) -> Any:
    if not isinstance(cfg, RayCastSensorCfg) or type(cfg) in _REPLACEMENTS.values():
        return cfg
    if type(cfg) not in _REPLACEMENTS:
        raise UnsupportedError(
            f"the sensor {cfg.name!r} is a {type(cfg).__name__}, which may cast in its own way; "
            "add it after replace_ray_sensors"
        )
    return _REPLACEMENTS[type(cfg)](**{field.name: getattr(cfg, field.name) for field in fields(cfg)})


def _join_sense(env: Any, env_ids: Any, variable_geoms: Names | None) -> None:
    """`sim.sense` calls only the sensors that need mjlab's tree, and has no hook for others, so it is wrapped."""
    sim, built_in = env.sim, env.sim.sense
    backend = _backend(sim.mj_model, sim.model, sim.data, variable_geoms, env)
    sensors = [sensor for sensor in env.scene.sensors.values() if isinstance(sensor, _RayCastSensor)]
    for sensor in sensors:
        sensor.bind(backend)

    def sense() -> None:
        built_in()
        poses: Any = dict(backend.poses().items())
        for sensor in sensors:
            sensor.sense(poses)

    sim.sense = sense


class _Caster:
    """Casts by MuJoCo Warp's rules, on which mjlab's sensors rely to tell that a foot is in the ground.

    Primitives are hit from inside too and meshes are not, a height field is its top alone, and normals point outward.
    Flexes are not hit.
    """

    def __init__(self, scene: Scene, max_distance: float, device: torch.device) -> None:
        def world(kinds: Iterable[str]) -> World | None:
            seen = scene.select(geoms=np.isin(scene.kind, list(kinds)))
            return world_of(seen).to(device) if seen.selected.any() else None

        kinds, self.max_distance = set(scene.kind) - {"flex"}, checked_range(0.0, max_distance)[1]
        self.fronts, self.insides, self.fields = world(kinds - {"hfield"}), world(_SOLIDS), world(["hfield"])
        # A GPU cannot be asked which environments need all of those.
        self.whole = self.bulk = None
        if device.type == "cpu":
            self.whole, self.bulk = world(kinds), world([*_SOLIDS, "hfield"])
            self.up = torch.tensor([[[0.0, 0.0, 1.0]]], dtype=torch.float32, device=device)
            # By geom id, plus one for a miss.
            self.is_field = torch.from_numpy(np.r_[False, np.array(scene.kind) == "hfield"])

    def __call__(self, poses: Tensors, origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """Distances, with -1 for a miss, and normals."""
        rays = Rays(origins, directions, 0.0, self.max_distance, cull_backfaces=True, fill=-1.0)
        if self.whole is None:
            return self._by_kinds(poses, rays, None)
        # The nearest front face is right, but for a ray that starts inside something or meets a height field's wall.
        hits = _cast(self.whole, ("distance", "normal", *_FACE * (self.fields is not None)), poses, rays)
        distance, normal = hits["distance"], hits["normal"]
        if self.bulk is None:
            return distance, normal
        # What has nothing above it is inside nothing.
        doubtful = _cast(self.bulk, ["hit"], poses, Rays(origins, self.up, 0.0, layout.MAX_LENGTH))["hit"]
        if self.fields is not None:
            on_field = self.is_field.index_select(0, hits["geom_id"].flatten() + 1).view_as(doubtful)
            doubtful |= on_field & (hits["face_id"] < 0)
        due = doubtful.view(torch.uint8).amax(1).bool()  # several times as fast as `any`
        if due.any():
            distance[due], normal[due] = self._by_kinds(poses, rays, due)
        return distance, normal

    def _by_kinds(self, poses: Tensors, rays: Rays, due: Tensor | None) -> tuple[Tensor, Tensor]:
        """For the environments that are `due`, or all."""
        rows = slice(None) if due is None else due.nonzero()[:, 0]
        normal = torch.zeros_like(rays.origins[rows])
        nearest = torch.full_like(normal[..., 0], math.inf)
        for hits, hit, sign in self._candidates(poses, rays, due):
            distance = hits["distance"][rows]
            nearer = hit[rows] & (distance < nearest)
            nearest = torch.where(nearer, distance, nearest)
            normal = torch.where(nearer[..., None], sign * hits["normal"][rows], normal)
        return nearest.nan_to_num(posinf=-1), normal

    def _candidates(self, poses: Tensors, rays: Rays, due: Tensor | None) -> Iterator[tuple[Tensors, Tensor, int]]:
        """Hits, which of them count, and the sign that turns their normals outward."""
        # What the second cast finds strictly nearer than the first is an inner face.
        for world, sign in ((self.fronts, 1), (self.insides, -1)):
            if world is not None:
                hits = _cast(world, ("distance", "hit", "normal"), poses, rays._replace(cull_backfaces=sign > 0), due)
                yield hits, hits["hit"], sign
        if self.fields is not None:
            hits = _cast(self.fields, ("distance", "normal", "point", *_FACE), poses, rays, due)
            # A ray that starts under the ground meets the top of the base, which has the face id of the ground over it.
            over = _cast(self.fields, _FACE, poses, Rays(hits["point"], hits["normal"], 1e-4, 1e3), due)
            buried = (over["geom_id"] == hits["geom_id"]) & (over["face_id"] == hits["face_id"])
            yield hits, (hits["face_id"] >= 0) & ~buried, 1


def _cast(world: World, outputs: Sequence[str], poses: Tensors, rays: Rays, due: Tensor | None = None) -> Tensors:
    """Rows that are not `due` hold anything."""
    shape, into = rays.origins.shape[:2], None
    if due is not None:
        kinds = {name: ops.result_kind(name, *shape) for name in outputs}
        into = Held({name: due.new_empty(size, dtype=dtype) for name, (size, dtype) in kinds.items()}, due)
    return world.cast(outputs, world.poses(poses, shape[0]), rays, into)


class _RayCastSensor(RayCastSensor):
    """mjlab still makes the rays and the data; only the cast between them is ours."""

    requires_sensor_context = False

    def initialize(self, mj_model: Any, model: Any, data: Any, device: str) -> None:
        super().initialize(mj_model, model, data, device)
        # The base class refuses to give data without a context, and has no other use for it.
        self.set_context(object())
        self._results = wp.to_torch(self._ray_dist), wp.to_torch(self._ray_normal)

    def bind(self, backend: Backend) -> None:
        scene, per_frame = backend.scene.select(groups=self.cfg.include_geom_groups), self.num_rays_per_frame
        parents = [body for _, _, body in self._frame_infos] if self.cfg.exclude_parent_body else []
        # Each frame passes its own body alone. Most often none of those is seen, and one cast serves them all.
        if not np.isin(scene.body[scene.selected], parents).any():
            parts = [(slice(None), scene)]
        else:
            parts = [
                (slice(frame * per_frame, (frame + 1) * per_frame), scene.select(exclude_bodies=[body]))
                for frame, body in enumerate(parents)
            ]
        self._casters = [(rays, _Caster(seen, self.cfg.max_distance, backend.device)) for rays, seen in parts]
        # The kernels do less for a direction that all rays share.
        first, alignment = self._local_directions[None, :1], self.cfg.ray_alignment
        stays = alignment == "world" or (alignment == "yaw" and not first[..., :2].any())
        self._direction = first if stays and (self._local_directions == first).all() else None

    def sense(self, poses: Tensors) -> None:
        self.prepare_rays()
        for rays, caster in self._casters:
            directions = self._cached_world_rays[:, rays] if self._direction is None else self._direction
            found = caster(poses, self._cached_world_origins[:, rays], directions)
            for target, values in zip(self._results, found, strict=True):
                target[:, rays] = values
        self.postprocess_rays()


class _TerrainHeightSensor(_RayCastSensor, TerrainHeightSensor):
    pass


@dataclass
class _RayCastSensorCfg(RayCastSensorCfg):
    def build(self) -> _RayCastSensor:
        return _RayCastSensor(self)


@dataclass
class _TerrainHeightSensorCfg(TerrainHeightSensorCfg):
    def build(self) -> _TerrainHeightSensor:
        return _TerrainHeightSensor(self)


_REPLACEMENTS = {RayCastSensorCfg: _RayCastSensorCfg, TerrainHeightSensorCfg: _TerrainHeightSensorCfg}
