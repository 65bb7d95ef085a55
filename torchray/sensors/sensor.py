"""What cameras, LiDARs and height scans share: they make their own rays, from a mount, and give a `Reading`."""

import copy
import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypedDict

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.functional import normalize

from torchray import checks, ops, rotations
from torchray.clock import TIME_KEYS, Clock, Tick
from torchray.contract import Capabilities
from torchray.errors import TorchrayError
from torchray.ledger import Ledger, copy_of
from torchray.nn.flow import Flow
from torchray.nn.join import NORMAL_TURN, START, STRIDE
from torchray.ops import rays as in_torch
from torchray.reading import IDS, IMAGE, POSE, SERIAL, VECTORS, Description, Reading
from torchray.rows import Rows
from torchray.scene import Scene
from torchray.scene.appearance import DEFAULTS
from torchray.sensors.divergence import choose
from torchray.sensors.enclosure import warn_if_enclosed
from torchray.sensors.keyed import MASKS, Key, KeyedModule, Tensors, renamed
from torchray.sensors.mount import Mount
from torchray.sensors.randomization import Randomization
from torchray.sensors.raycast import checked_range
from torchray.sensors.rig import Placement, Rig
from torchray.world.world import POSE_KEYS, Held, world_of
from torchray_kernels.query import Poses, Rays

FRAMES = ("sensor", "body", "world")
REFLECTIVITY = float(DEFAULTS["reflectivity"])


class SensorOptions(TypedDict, total=False):
    """The options of every sensor. docs/sensors.md describes them."""

    min_distance: float
    blind_distance: float
    fill: float | None
    flat: bool
    cull_backfaces: bool
    num_envs: int | None
    period: float
    phase: Any
    randomize: Randomization | None
    kernel: str
    allow_approximate: Iterable[str]
    keys: Mapping[str, Key] | None


class Aim(NamedTuple):
    rays: Rays  # what is cast
    nominal: Tensor  # the directions in the sensor's frame, as it believes them
    pixels: Mapping[str, Tensor] = {}  # further ones for the reading, [envs or 1, rays]
    cones: Rays | None = None  # cast in place of `rays` if beams have a width: those, and then the rays around them


class Followers:
    """The clocks of the pipelines that were built on a sensor. A copy follows those that are copied along with it."""

    def __init__(self) -> None:
        self.clocks: weakref.WeakSet[Clock] = weakref.WeakSet()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Followers":
        twin = Followers()
        twin.clocks.update(copy.deepcopy(clock, memo) for clock in self.clocks)
        return twin


def fingerprint(table: Tensor) -> float:
    """A number that differs between patterns, and that rounding hardly moves."""
    values = table.detach().cpu().double().flatten()
    return float((values * torch.arange(1, len(values) + 1).double().square().sin()).sum() / len(values) ** 0.5)


def _of_geoms(table: Tensor, geoms: Tensor) -> Tensor:
    """A miss takes any value, since the mask hides it."""
    if not len(table):
        return table.new_zeros(geoms.shape)
    return table.index_select(0, geoms.flatten().clamp(0, len(table) - 1)).view(geoms.shape)


class Sensor(KeyedModule):
    """A source of readings: `read` takes poses and a tick. Called on its own, it is a pipeline with no stages.

    With `num_envs` it holds its random errors and its hits, so a row that is not due is not traced and reads the same.
    """

    description: Description
    origins: Tensor  # of its rays, in its own frame
    headroom = 0.0
    rays_per_beam, returns = 1, "first"
    # Whether the op can write its points, as `Reading` would work them out.
    casts_points = True
    # Whether its rays, as it believes them, are the same in its own frame at every frame.
    has_fixed_rays = True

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
        period: float = 1,
        phase: Any = 0,
        randomize: Randomization | None = None,
        kernel: str = "auto",
        allow_approximate: Iterable[str] = (),
        keys: Mapping[str, Key] | None = None,
    ) -> None:
        super().__init__()
        self.min_distance, self.max_distance = checked_range(min_distance, max_distance)
        self.world, self.cull_backfaces = world_of(scene, kernel, allow_approximate), bool(cull_backfaces)
        self.blind_distance = checks.number("blind_distance", blind_distance, least=0, most=self.max_distance)
        fill = checks.fill(fill)
        self.fill, self.flat = self.max_distance if fill is None else fill, bool(flat)
        self.randomize = errors = Randomization() if randomize is None else randomize
        if not isinstance(errors, Randomization):
            raise TorchrayError(f"randomize must be a torchray.Randomization; got {randomize!r}")
        if "depth" not in own_outputs and (errors.focal_length or errors.principal_point):
            raise TorchrayError("only a camera has a focal_length or principal_point to randomize; leave them out")
        self.clock = None if num_envs is None else Clock(num_envs, period, phase)
        self.num_envs = None if self.clock is None else self.clock.num_envs
        self.needs_state("a period", period != 1 or not isinstance(phase, int | float) or phase != 0)
        self.needs_state("randomize", errors != Randomization())
        self.rig = Rig(self.world, mounts, self.num_envs, errors)
        self.world.bodies_read |= frozenset(self.rig.ids)
        wanted = [outputs] if isinstance(outputs, str) else list(outputs)
        self.marks_fresh, allowed = "fresh" in wanted, (*own_outputs, *VECTORS, *IDS, "label", "intensity")
        named = [checks.choice("outputs", name, (*allowed, *MASKS)) for name in wanted]
        self.outputs = checks.choices("outputs", [name for name in named if name not in MASKS], allowed)
        self.world.require(*self.outputs, *("selected_rows", "per_env_rays") * (num_envs is not None), envs=num_envs)
        needs_poses = self.world.needs_poses or not all(self.rig.static)
        reads, writes = POSE_KEYS * needs_poses + TIME_KEYS * (num_envs is not None), self.output_names
        where = renamed((*reads, *writes), keys, self.outputs[0])
        self.declare([{name: where[name] for name in reads}], {(name,): where[name] for name in writes})
        self._declared_keys, self.followers = where, Followers()

    @property
    def output_names(self) -> tuple[str, ...]:
        return (*self.outputs, *MASKS[not self.marks_fresh :])

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the measurement, less the environments."""
        return self.description.shape

    @property
    def num_rays(self) -> int:
        return math.prod(self.shape) * self.rays_per_beam

    @property
    def capabilities(self) -> Capabilities:
        return self.world.capabilities

    def needs_state(self, what: str, needed: bool) -> None:
        if needed and self.num_envs is None:
            raise TorchrayError(f"{what} needs state for each environment; give the sensor num_envs")

    def _finish(self, quantity: str, axes: tuple[str, ...], shape: tuple[int, ...], frame: str, **more: Any) -> None:
        """The last step of construction."""
        frame = checks.choice("frame", frame, FRAMES)
        described = Description(
            quantity, "m", axes, shape, self.fill, frame, self.outputs, self.max_distance, self.fill
        )
        self.description = described.replace(**more)
        self.prepare(spoilt=False, posed=False)
        self.flow: Flow | None = Flow([], self.blank(), self.num_envs or 0, flat=self.flat)
        warn_if_enclosed(self)

    def prepare(
        self, *, spoilt: bool, posed: bool, joined: bool = False, lined: bool = False, needs: Iterable[str] = ()
    ) -> None:
        """Say whether stages will change the measurement or its pixels, need the pose, join it, and need its rays.

        `needs` names what they read from a reading's `pixels`, beyond the outputs.
        """
        envs, rays, self._spoilt, self._posed = self.num_envs, self.num_rays, spoilt, posed
        self._joined, self._lined = joined, lined
        self._points_in_op = "point" in self.outputs and self.casts_points and not (spoilt or self.blind_distance)
        extra = (*IDS, "normal", *["point"] * self._points_in_op)
        self._shown = tuple(dict.fromkeys([*self.outputs, *needs]))
        traced = [name for name in self._shown if name in extra] + self._prepare_surfaces()
        self._traced = ("distance", "hit", *dict.fromkeys(traced))
        self._planar = self.description.axes == IMAGE
        adds = (
            traced,
            posed,
            lined,
            self.marks_fresh,
            self.blind_distance,
            self.rays_per_beam > 1,
            "point" in self.outputs,
        )
        # Then a reading is the op's distance and mask, as they are.
        self._bare = not any(adds)
        self.held = tuple(name for name in self.held if not name.startswith("last_"))
        vars(self).pop("last_point", None)
        self.last_pose: Tensor | None = None
        if envs is None:
            return
        ops.check_call(envs, rays)
        for name in self._traced:
            self.hold(f"last_{name}", *ops.result_kind(name, envs, rays, self._planar))
        if posed or len(self.outputs) > 1 or self.outputs[0] != self.description.quantity or self.blind_distance:
            self.hold("last_pose", (envs, len(self.rig.ids), 14))
        if self.randomize.origin_jitter or self.randomize.direction_jitter_deg:
            self.jitter_key = self.hold("jitter_key", (envs, 1, 2), torch.int32)

    def _prepare_surfaces(self) -> list[str]:
        """Returns what must be traced to know the label and the brightness of a hit."""
        scene = self.world.scene
        self._shades = "intensity" in self._shown or "signal" in self._shown or self.returns == "strongest"
        self.labels = self.own(scene.labels) if "label" in self._shown else None
        self.reflectivity = self.own(scene.reflectivity) if self._shades and scene.appearance.reflectivity else None
        traced = ["normal"] * self._shades + ["geom_id"] * (self.labels is not None or self.reflectivity is not None)
        self.world.require(*traced)
        return traced

    def source(self) -> Self:
        """A copy for a pipeline, which has the clock and the stages. Mounts that are tensors stay shared."""
        shared = {id(part): part for part in (*(self.rig.live_mounts or ()), self._given)}
        return copy.deepcopy(self, shared | dict.fromkeys(map(id, (self.clock, self.flow, self.followers))))

    def renames(self) -> dict[str, Key]:
        """Those that were asked for, at construction or since."""
        now = self.reads() | {name: key for (name,), key in self.writes.items()}
        changed = {name: key for name, key in now.items() if key != self._declared_keys[name]}
        return dict(self.settings.get("keys") or {}) | changed

    def spec(self) -> dict[str, Any]:
        """What gives the outputs their meaning. The scene and the simulated errors are free to change."""
        names = "min_distance", "cull_backfaces", "max_distance", "blind_distance", "fill"
        return {
            "type": type(self).__name__,
            "outputs": self.outputs,
            "bodies": [self.world.scene.body_names[body] or body for body in self.rig.ids],
            "mounts": self.rig.spec(),
            "frame": self.description.frame,
            **{name: getattr(self, name) for name in names},
            **({"labels": dict(self.world.scene.appearance.labels)} if "label" in self.outputs else {}),
        }

    def limits(self) -> tuple[Tensor, Tensor]:
        """The least and greatest measurement that is a return, for judging a real sensor's."""
        ends = max(self.min_distance, self.blind_distance, 1e-9), self.max_distance
        least, most = (torch.tensor(end, dtype=torch.float32, device=self.device) for end in ends)
        return least, most

    def reset(self, rows: Rows = None) -> None:
        """Restart these rows at the next call, here and in the pipelines built on it: a mask, ids or a slice."""
        for clock in [*self.followers.clocks, *[self.clock] * (self.clock is not None)]:
            clock.reset(rows)  # type: ignore[union-attr]

    def forward(self, state: TensorDictBase) -> TensorDictBase:
        """Write the outputs into `state`, and return it."""
        flow: Any = self.flow
        if self.clock is None:
            inputs, envs = self.inputs(state), state.batch_size[0]
            return self.store(state, flow.forward(self.read(self.world.poses(inputs, envs), envs, None)))
        self.clock.note(self.inputs(state, only=["reset"]).get("reset"))
        inputs, envs, ledger = self.inputs(state), state.batch_size[0], Ledger()
        tick = self.clock(envs, inputs, ledger)
        outputs = flow.forward(self.read(self.world.poses(inputs, envs), envs, tick))
        self.store(state, outputs)
        ledger.commit(outputs.values())
        return state

    def aim(self, placed: Placement, tick: Tick | None) -> Aim:
        raise NotImplementedError

    def _rays(
        self, placed: Placement, tick: Tick | None, directions: Tensor, reach: float | None = None, **more: Any
    ) -> Rays:
        """A pattern, cast from the mounts with the jitter. `reach` takes the place of `max_distance`."""
        errors = self.randomize
        if errors.origin_jitter or errors.direction_jitter_deg:
            more.update(origin_jitter=errors.origin_jitter, direction_jitter=math.radians(errors.direction_jitter_deg))
            if tick is not None:
                more["key"] = tick.ledger.update(self.jitter_key, tick.reset, tick.dice.bits((1, 2)))
        limits = self.min_distance, self.max_distance if reach is None else reach, self.cull_backfaces
        pos, quat, _, mount, _ = placed
        return Rays(self.origins, directions, *limits, pos, quat, fill=self.fill, mount=mount, **more)

    def read(self, poses: Poses, envs: int, tick: Tick | None) -> Reading:
        own = None if self.num_envs is None else tick
        placed = self.rig.place(poses, envs, own, self.last_pose)
        aim = self.aim(placed, own)
        rays = aim.rays if aim.cones is None else aim.cones
        if len(self._traced) > 2:
            frame = self._frame_of_points(placed) if self._points_in_op else None
            rays = rays._replace(planar=self._planar, point_frame=frame)
        into = None if own is None else Held({name: getattr(self, f"last_{name}") for name in self._traced}, own.due)
        hits = self.world.cast(self._traced, poses, rays, into, self.headroom)
        if into is not None:
            hits = {name: copy_of(x) if x is into.results[name] else x for name, x in hits.items()}
        return self._reading(hits, placed, aim, tick)

    def blank(self) -> Reading:
        """A frame of one environment, of the shapes that `read` gives."""
        rays, rig = self.num_rays, self.rig
        kinds = {name: ops.result_kind(name, 1, rays, self._planar) for name in self._traced}
        hits = {name: torch.ones(shape, dtype=dtype, device=self.device) for name, (shape, dtype) in kinds.items()}
        nominal = rig.nominal()[:1].detach().to(self.device)
        placed = Placement(rig.rest_pos, rig.rest_quat, nominal, torch.nn.functional.pad(nominal, (0, 3)), None)
        return self._reading(hits, placed, self.aim(placed, None), None)

    def _reading(self, hits: Tensors, placed: Placement, aim: Aim, tick: Tick | None) -> Reading:
        value, valid, rays = hits.pop("distance"), hits.pop("hit"), aim.rays if aim.cones is None else aim.cones
        if self._bare and not aim.pixels:
            return self._shaped(value, valid, {}, {}, tick)
        envs, pixels = value.shape[0], {name: x.mT if self._planar and x.dim() == 3 else x for name, x in hits.items()}
        if self.blind_distance:
            along = self._along(value, rays) * (in_torch.cosines(rays) if rays.depth_limits else 1)
            valid = valid & (along >= self.blind_distance)
            value = torch.where(valid, value, self.fill)
        pixels |= self._surfaces(value, valid, pixels, rays)
        chosen = None if aim.cones is None else choose(self.returns, self.rays_per_beam, value, valid, pixels)
        pixels = {name: x for name, x in pixels.items() if name in self._shown}
        if chosen is not None:
            value, valid = value.gather(1, chosen), valid.gather(1, chosen)
            pixels = {
                name: x.gather(1, chosen[..., None].expand(-1, -1, 3) if x.dim() == 3 else chosen)
                for name, x in pixels.items()
            }
        if "normal" in pixels and self.description.frame != "world":
            turn = rotations.conjugate(self._rotation(placed))
            turn = rotations.multiply(placed.nominal[..., 3:], turn) if self.description.frame == "body" else turn
            pixels["normal"] = rotations.rotate(turn, pixels["normal"])
        if "point" in self.outputs and not self._points_in_op:
            pixels["origin"], pixels["step"] = self._lines(placed, aim)
        if self._lined:
            pixels[START], pixels[STRIDE] = self._believed_lines(placed, aim)
        pixels.update(aim.pixels)
        shaped = {
            name: x.expand(envs, value.shape[1], *x.shape[2:]).unflatten(1, self.shape) for name, x in pixels.items()
        }
        frame = {}
        if self._posed:
            pose = placed.believed().expand(envs, -1, -1)
            frame[POSE] = pose if self.description.axes[0] == "mount" else pose[:, 0]
        if self._joined and "normal" in pixels and self.description.frame != "sensor":
            outer = placed.nominal if self.description.frame == "body" else placed.believed()
            frame[NORMAL_TURN] = rotations.conjugate(outer[:, :1, 3:]).expand(envs, -1, -1)
        if self.marks_fresh:
            frame[SERIAL] = value.new_zeros(envs, dtype=torch.int64) if tick is None else tick.frame
        return self._shaped(value, valid, shaped, frame, tick)

    def _shaped(self, value: Tensor, valid: Tensor, pixels: Tensors, frame: Tensors, tick: Tick | None) -> Reading:
        if len(self.description.shape) > 1:
            shape = value.shape[0], *self.description.shape
            value, valid = value.view(*shape), valid.view(*shape)
        return Reading(value, valid, self.description, pixels, frame, tick)

    def _along(self, value: Tensor, rays: Rays) -> Tensor:
        """From measurements to distances along the rays."""
        gain, offset = in_torch.scale(rays)
        return (value - offset) / gain - self.headroom

    def _surfaces(self, value: Tensor, valid: Tensor, hits: Tensors, rays: Rays) -> Tensors:
        """The "label" and "intensity" of each hit, and its "signal": the intensity over the square of the distance."""
        found = {} if self.labels is None else {"label": _of_geoms(self.labels, hits["geom_id"])}
        if self._shades:
            facing = (hits["normal"] * normalize(in_torch.in_world(rays)[1], dim=-1)).sum(-1).abs().clamp(max=1)
            share = REFLECTIVITY if self.reflectivity is None else _of_geoms(self.reflectivity, hits["geom_id"])
            found["intensity"] = intensity = torch.where(valid, share * facing, 0)
            along = torch.where(valid, self._along(value, rays), 1).detach()
            found["signal"] = intensity / along.square().clamp(min=1e-12)
        return found

    def _believed_lines(self, placed: Placement, aim: Aim) -> tuple[Tensor, Tensor]:
        """Without its errors, in the frame of its first mount, since stages may move elements between mounts."""
        if self.description.quantity == "height":
            ideal = placed._replace(mount=torch.nn.functional.pad(placed.nominal, (0, 3)))
            pos, quat = placed.believed()[:, :1].split([3, 4], -1)
            start, stride = self._lines(ideal, self.aim(ideal, None))
            back = rotations.conjugate(quat)
            return rotations.rotate(back, start - pos), rotations.rotate(back, stride)
        along = aim.nominal[..., :1] if self.description.quantity == "depth" else torch.ones_like(aim.nominal)
        return self.origins, aim.nominal / torch.where(along.abs() > 1e-9, along, 1)

    def _rotation(self, placed: Placement) -> Tensor:
        return rotations.multiply(rotations.normalise(placed.body_quat), placed.mount[..., 3:7])

    def _frame_of_points(self, placed: Placement) -> Tensor | None:
        """The sensor's pose in the frame asked for, unless that is the world."""
        if self.description.frame == "sensor":
            return torch.eye(7, dtype=torch.float32, device=self.device)[None, 3:4]
        return placed.nominal if self.description.frame == "body" else None

    def _lines(self, placed: Placement, aim: Aim) -> tuple[Tensor, Tensor]:
        """Each ray's point is origin + measurement * step. The sensor does not know its errors, but the world does."""
        frame = self._frame_of_points(placed)
        if frame is None:
            (origins, directions), (gain, offset) = in_torch.in_world(aim.rays), in_torch.scale(aim.rays)
            # A bad ray puts its point at zero, as in the op.
            good = (origins + directions).isfinite().all(-1) & directions.any(-1)
            origins, directions = (torch.where(good[..., None], part, 0) for part in (origins, directions))
            gain, offset = (torch.where(good, part, 0) if isinstance(part, Tensor) else part for part in (gain, offset))
            directions = normalize(directions, dim=-1)
        else:
            origins = frame[..., :3] + rotations.rotate(frame[..., 3:], self.origins)
            directions, offset = rotations.rotate(frame[..., 3:], aim.nominal), 0.0
            gain = aim.nominal[..., 0] if self.description.quantity == "depth" else 1.0
        if isinstance(gain, Tensor):
            directions = directions / torch.where(gain.abs() > 1e-9, gain, 1)[..., None]
        return origins - offset[..., None] * directions if isinstance(offset, Tensor) else origins, directions
