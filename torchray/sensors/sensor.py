"""What cameras, LiDARs and height scans share: they make their own rays, from a mount, in their own time."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from torchray import checks, ops, rotations
from torchray.contract import Capabilities
from torchray.errors import TorchrayError
from torchray.module import update_rows
from torchray.nn.clock import Clock, Tick
from torchray.nn.stage import Reading
from torchray.rows import Rows
from torchray.scene import Scene
from torchray.sensors.aim import Aim, FixedAim
from torchray.sensors.caster import POSE_KEYS, Held, SceneCaster
from torchray.sensors.keyed import Key, KeyedModule, Tensors
from torchray.sensors.mount import Mount
from torchray.sensors.randomization import Randomization
from torchray.sensors.rays import Frames, Rays, measure
from torchray.sensors.rig import Rig

TIME_KEYS = ("reset", "step", "due")
IDS = ("geom_id", "body_id", "face_id")
VECTORS = ("point", "normal")
FRAMES = ("sensor", "body", "world")


class SensorOptions(TypedDict, total=False):
    """The options of every sensor. docs/sensors.md describes them."""

    min_distance: float
    blind_distance: float
    fill: float | None
    flat: bool
    cull_backfaces: bool
    num_envs: int | None
    period: int
    phase: Any
    randomize: Randomization | None
    kernel: str
    allow_approximate: Iterable[str]
    keys: Mapping[str, Key] | None


class Scan(NamedTuple):
    aim: Aim
    frames: Any  # the mounts in the world, unless the aim is fixed
    hits: Tensors  # ids and normals
    tick: Tick | None


def fingerprint(table: Tensor) -> float:
    """A number that differs between patterns, and that rounding hardly moves."""
    values = table.detach().cpu().double().flatten()
    return float((values * torch.arange(1, len(values) + 1).double().square().sin()).sum() / len(values) ** 0.5)


class Sensor(KeyedModule):
    """With `num_envs` it keeps state: its clock, its random draws, and the hits of rows that are not due.

    All outputs are functions of that state, so a row that is not due gives the same ones again.
    """

    # The name and shape, less the environments, of what noise acts on.
    _measure: str
    shape: tuple[int, ...]

    def __init__(
        self,
        scene: Scene,
        mounts: Sequence[Mount],
        max_distance: float,
        outputs: Iterable[str],
        own_outputs: Sequence[str],
        *,
        min_distance: float = 0.0,
        blind_distance: float = 0.0,
        fill: float | None = None,
        flat: bool = False,
        cull_backfaces: bool = False,
        num_envs: int | None = None,
        period: int = 1,
        phase: Any = 0,
        randomize: Randomization | None = None,
        kernel: str = "auto",
        allow_approximate: Iterable[str] = (),
        keys: Mapping[str, Key] | None = None,
    ) -> None:
        super().__init__()
        self.caster = SceneCaster(scene, min_distance, max_distance, cull_backfaces, kernel, allow_approximate)
        self.max_distance, self.frame = self.caster.max_distance, "world"
        self.blind_distance = checks.number("blind_distance", blind_distance, least=0, most=self.max_distance)
        fill = checks.fill(fill)
        self.fill, self.flat = self.max_distance if fill is None else fill, bool(flat)
        self.randomize = Randomization() if randomize is None else randomize
        if not isinstance(self.randomize, Randomization):
            raise TorchrayError(f"randomize must be a torchray.Randomization; got {randomize!r}")
        if "depth" not in own_outputs and (self.randomize.focal_length or self.randomize.principal_point):
            raise TorchrayError("only a camera has a focal_length or principal_point to randomize; leave them out")
        self.clock = None if num_envs is None else Clock(num_envs, period, phase)
        self._needs_state("a period", period != 1 or not isinstance(phase, int) or phase != 0)
        self._needs_state("randomize", self.randomize != Randomization())
        self.rig = Rig(scene, mounts, num_envs, self.randomize)
        self.caster.bodies_read |= frozenset(self.rig.bodies.tolist())
        wanted = [outputs] if isinstance(outputs, str) else [name for name in outputs if name != "valid"]
        self.outputs = checks.choices("outputs", wanted, (*own_outputs, *VECTORS, *IDS))
        self._traced = ("distance", "hit", *(name for name in self.outputs if name in (*IDS, "normal")))
        self.caster.require(
            *self.outputs, *(() if num_envs is None else ("selected_rows", "per_env_rays")), envs=num_envs
        )
        needs_poses = self.caster.needs_poses or not all(self.rig.static)
        self._declare(POSE_KEYS * needs_poses + TIME_KEYS * (self.clock is not None), (*self.outputs, "valid"), keys)

    @property
    def capabilities(self) -> Capabilities:
        return self.caster.capabilities

    def _settings(self) -> dict[str, Any]:
        """What gives the outputs their meaning. The scene and the simulated errors are free to change."""
        caster, names = self.caster, self.caster.scene.body_names
        mounts: Any = "live" if self.rig.live_mounts is not None else torch.cat(self.rig.nominal(), -1)[0].tolist()
        return {
            "type": type(self).__name__,
            "outputs": self.outputs,
            "bodies": [names[body] or body for body in self.rig.bodies.tolist()],
            "mounts": mounts,
            "min_distance": caster.min_distance,
            "cull_backfaces": caster.cull_backfaces,
            "period": 1 if self.clock is None else self.clock.period,
            **{name: getattr(self, name) for name in ("max_distance", "blind_distance", "fill", "frame")},
        }

    def _needs_state(self, what: str, needed: bool) -> None:
        if needed and self.clock is None:
            raise TorchrayError(f"{what} needs state for each environment; give the sensor num_envs")

    def _allocate(self) -> None:
        """The last step of construction, once `shape` is known."""
        self.fixed_aim = self._fixed_aim()
        if self.clock is None:
            return
        envs, rays, mounts = self.clock.num_envs, math.prod(self.shape), len(self.rig.static)
        ops.check_call(envs, rays)
        for name in self._traced:
            dtype, tail = ops.OUTPUTS[name]
            setattr(self, f"held_{name}", self._own(torch.zeros(envs, rays, *tail, dtype=dtype)))
        self.held_frames = self._own(torch.zeros(envs, mounts, 7, dtype=torch.float32))
        for name, deviation in self._jitters().items():
            if deviation:
                setattr(self, name, self._own(torch.zeros(envs, rays // mounts, 3, dtype=torch.float32)))

    def _fixed_aim(self) -> FixedAim | None:
        rig = self.rig
        plain = rig.static == (False,) and rig.live_mounts is None and self.randomize == Randomization()
        if not plain or set(self.outputs) & set(VECTORS) or not self._rigid():
            return None
        return FixedAim(self._aim(rig.nominal(), None), int(rig.bodies), None if self.blind_distance else self.fill)

    def _rigid(self) -> bool:
        """Whether the rays stay put in the mount's body, or in that body's heading."""
        return True

    def _jitters(self) -> dict[str, float]:
        errors = self.randomize
        return {"origin_errors": errors.origin_jitter, "direction_errors": math.radians(errors.direction_jitter_deg)}

    def reset(self, rows: Rows = None) -> None:
        """Restart these rows at the next call: a mask, ids or a slice; by default all."""
        if self.clock is not None:
            self.clock.reset(rows)

    def _compute(self, inputs: Tensors, envs: int) -> Tensors:
        tick = None if self.clock is None else self.clock(envs, *(inputs.get(name) for name in TIME_KEYS))
        scan, reading = self._scan(inputs, envs, tick)
        return self._describe(scan, reading)

    def _aim(self, frames: Frames, tick: Tick | None) -> Aim:
        raise NotImplementedError

    def _jittered(self, rays: Rays, tick: Tick | None) -> tuple[Tensor, Tensor]:
        parts = [rays.origins, rays.directions]
        for i, (name, deviation) in enumerate(self._jitters().items()):
            if deviation and tick is not None:
                held = getattr(self, name)
                # A zero direction marks a pixel that has no ray, and stays zero.
                error = update_rows(held, tick.reset, deviation * torch.randn_like(held))
                parts[i] = parts[i] + (error * parts[i].square().sum(-1, keepdim=True) if i else error)
        return parts[0], parts[1]

    def _scan(self, inputs: Tensors, envs: int, tick: Tick | None) -> tuple[Scan, Reading]:
        """Cast. `tick` is the sensor's own, or None if it has no state."""
        caster, fixed = self.caster, self.fixed_aim
        poses, frames, into = caster.poses(inputs, envs), None, None
        if tick is not None:
            into = Held({name: getattr(self, f"held_{name}") for name in self._traced}, tick.due)
        if fixed is not None:
            aim = fixed.on(inputs["body_pos"], inputs["body_quat"])
        else:
            frames = self.rig(poses, envs, tick)
            if tick is not None:
                frames = Frames(*update_rows(self.held_frames, tick.due, torch.cat(frames, -1)).split([3, 4], -1))
            aim = self._aim(frames, tick)
        hits = dict(caster.cast(self._traced, poses, aim.rays, into))
        value, valid = hits.pop("distance"), hits.pop("hit")
        if self.blind_distance:
            valid = valid & (value >= self.blind_distance)
        elif into is not None:
            valid = valid.clone()
        as_cast = aim.gain is None and aim.offset is None and not self.blind_distance
        if aim.rays.fill is None and not (as_cast and self.fill == caster.max_distance):
            value = torch.where(valid, measure(value, aim.gain, aim.offset), self.fill)
        elif into is not None:
            value = value.clone()
        if len(self.shape) > 1:
            value, valid = value.reshape(envs, *self.shape), valid.reshape(envs, *self.shape)
        return Scan(aim, frames, hits, tick), Reading(value, valid, self.fill)

    def _describe(self, scan: Scan, reading: Reading) -> Tensors:
        """Every output, from a reading that noise may have changed. "valid" goes with the first."""
        outputs = {"valid": reading.valid}
        for name in self.outputs:
            outputs[name] = reading.value if name == self._measure else self._output(name, scan, reading, outputs)
        return {name: output.flatten(1) for name, output in outputs.items()} if self.flat else outputs

    def _output(self, name: str, scan: Scan, reading: Reading, outputs: Tensors) -> Tensor:
        valid = reading.valid.flatten(1)
        if name in IDS:
            return torch.where(valid, scan.hits[name], -1).reshape(reading.valid.shape)
        if name == "point":
            origins, directions = (scan.aim.rays if self.frame == "world" else scan.aim.nominal).in_world()
            unit = torch.nn.functional.normalize(directions, dim=-1)
            vectors = origins + self._distance(scan, reading)[..., None] * unit
            if self.frame == "world":  # a bad pose puts its points at zero, as the op does
                vectors = torch.where(vectors.isfinite().all(-1, keepdim=True), vectors, 0)
        else:
            vectors = scan.hits[name]
            if self.frame != "world":
                vectors = rotations.rotate(rotations.conjugate(scan.frames.quat), vectors)
            vectors = torch.where(valid[..., None], vectors, 0)
        if self.frame == "body":
            pos, quat = self.rig.nominal()
            vectors = rotations.rotate(quat, vectors) + (pos if name == "point" else 0)
        return self._arrange_vectors(vectors)

    def _arrange_vectors(self, vectors: Tensor) -> Tensor:
        return vectors.reshape(vectors.shape[0], *self.shape, 3)

    def _distance(self, scan: Scan, reading: Reading) -> Tensor:
        """Along each ray [envs, rays], as the reading has it."""
        value, valid = reading.value.flatten(1), reading.valid.flatten(1)
        if scan.aim.offset is not None:
            value = value - scan.aim.offset
        if scan.aim.gain is not None:
            value = torch.where(valid, value, 0) / torch.where(valid, scan.aim.gain, 1)
        return torch.where(valid, value, self._reach)

    @property
    def _reach(self) -> float:
        """How far along its ray a miss puts its point."""
        return self.max_distance

    def _blank(self, name: str, envs: int) -> Tensor:
        """Zeros of an output's shape and dtype, before `flat`."""
        dtype = torch.bool if name == "valid" else torch.int32 if name in IDS else torch.float32
        if name in VECTORS:
            return self._arrange_vectors(torch.zeros(envs, math.prod(self.shape), 3, dtype=dtype, device=self.device))
        return torch.zeros(envs, *self.shape, dtype=dtype, device=self.device)

    def _first_output(self, envs: int) -> Reading:
        """A blank of what a pipeline's stages act on."""
        name = self.outputs[0]
        value = self._blank(name, envs)
        valid = self._blank("valid", envs) if name in VECTORS else value.bool()
        miss = -1.0 if name in IDS else 0.0 if name in VECTORS else self.fill
        return Reading(value.flatten(1), valid.flatten(1), miss) if self.flat else Reading(value, valid, miss)

    def _limits(self) -> tuple[Tensor, Tensor]:
        """The least and greatest measurement that is a return, for judging a real sensor's."""
        least = max(self.caster.min_distance, self.blind_distance, 1e-9)
        limits = torch.tensor([least, self.max_distance], dtype=torch.float32, device=self.device)
        return limits[0].clone(), limits[1].clone()
