"""What cameras, LiDARs and height scans share: their options, their keys, and their step when called alone."""

import copy
import math
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self, TypedDict

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchray import checks
from torchray.clock import TIME_KEYS, Clock, Tick
from torchray.errors import TorchrayError
from torchray.ledger import Ledger
from torchray.nn.flow import Flow
from torchray.reading import IDS, VECTORS, Description, Reading
from torchray.rows import Rows
from torchray.scene import Scene
from torchray.sensors.enclosure import warn_if_enclosed
from torchray.sensors.keyed import MASKS, Key, KeyedModule
from torchray.sensors.mount import Mount
from torchray.sensors.randomization import Randomization
from torchray.sensors.raycast import Caster
from torchray.sensors.reader import Aim, Reader
from torchray.sensors.rig import Placement, Rig
from torchray.world.world import POSE_KEYS
from torchray_kernels.query import Poses, Rays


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


class Followers:
    """The clocks of the pipelines that were built on a sensor. A copy follows those that are copied along with it."""

    def __init__(self, clocks: Iterable[Clock] = ()) -> None:
        self.clocks = weakref.WeakSet(clocks)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Followers":
        return Followers(copy.deepcopy(clock, memo) for clock in self.clocks)


def fingerprint(table: Tensor) -> float:
    """A number that differs between patterns, and that rounding hardly moves."""
    values = table.detach().cpu().double().flatten()
    return float((values * torch.arange(1, len(values) + 1).double().square().sin()).sum() / len(values) ** 0.5)


class Sensor(Caster, KeyedModule):
    """A source of readings: `read` takes poses and a tick. Called on its own, it is a pipeline with no stages.

    With `num_envs` it holds its random errors and its hits, so a row that is not due is not traced and reads the same.
    """

    origins: Tensor  # of its rays, in its own frame
    headroom = 0.0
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
        super().__init__(scene, min_distance, max_distance, cull_backfaces, kernel, allow_approximate)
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
        self.rig, self.followers = Rig(self.world, mounts, self.num_envs, errors), Followers()
        self.cones: Any = None  # if its beams have a width
        self._jitter = errors.origin_jitter, math.radians(errors.direction_jitter_deg)
        if any(self._jitter):
            self.jitter_key = self.hold("jitter_key", (self.num_envs or 0, 1, 2), torch.int32)
        allowed = *own_outputs, *VECTORS, *IDS, "label", "intensity"
        wanted = checks.choices("outputs", outputs, (*allowed, *MASKS))
        self.outputs = checks.choices("outputs", [name for name in wanted if name not in MASKS], allowed)
        self.marks_fresh = "fresh" in wanted
        self.world.require(*self.outputs, *("selected_rows", "per_env_rays") * (num_envs is not None), envs=num_envs)
        reads = POSE_KEYS * (self.world.needs_poses or not all(self.rig.static)) + TIME_KEYS * (num_envs is not None)
        self.declare_names(reads, (*self.outputs, *MASKS[not self.marks_fresh :]), keys)

    def _describe(self, quantity: str, axes: tuple[str, ...], shape: tuple[int, ...], frame: str, **more: Any) -> None:
        """The last step of construction."""
        frame, fill = checks.choice("frame", frame, ("sensor", "body", "world")), self.fill
        described = Description(quantity, "m", axes, shape, fill, frame, self.outputs, self.max_distance, fill)
        self.description = described.replace(flat=self.flat, **more)
        self.prepare()
        self.flow: Any = Flow([], self.blank(), self.num_envs or 0)
        warn_if_enclosed(self)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the measurement, less the environments."""
        return self.description.shape

    @property
    def num_rays(self) -> int:
        return math.prod(self.shape) * (1 if self.cones is None else self.cones.count)

    def needs_state(self, what: str, needed: bool) -> None:
        if needed and self.num_envs is None:
            raise TorchrayError(f"{what} needs state for each environment; give the sensor num_envs")

    def source(self) -> Self:
        """A copy for a pipeline, which has the clock and the stages. Mounts that are tensors stay shared."""
        shared = {id(part): part for part in (*(self.rig.live_mounts or ()), self._given)}
        return copy.deepcopy(self, shared | dict.fromkeys(map(id, (self.clock, self.flow, self.followers))))

    def prepare(self, needs: Collection[str] = (), *, spoilt: bool = False) -> None:
        """Say what stages read beyond the outputs, and whether they change the measurement or move its elements."""
        self.reader = Reader(self, needs, spoilt)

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
        return self.constant(max(self.min_distance, self.blind_distance, 1e-9)), self.constant(self.max_distance)

    def reset(self, rows: Rows = None) -> None:
        """Restart these rows at the next call, here and in the pipelines built on it: a mask, ids or a slice."""
        for clock in filter(None, [*self.followers.clocks, self.clock]):
            clock.reset(rows)

    def forward(self, state: TensorDictBase) -> TensorDictBase:
        """Write the outputs into `state`, and return it."""
        clock, ledger = self.clock, Ledger()
        if clock is not None:
            clock.note(self.inputs(state, only=["reset"]).get("reset"))
        inputs, envs = self.inputs(state), state.batch_size[0]
        tick = None if clock is None else clock(envs, inputs, ledger)
        outputs = self.flow.outputs(self.read(self.world.poses(inputs, envs), envs, tick))
        self.store(state, outputs)
        ledger.commit(outputs.values())
        return state

    def read(self, poses: Poses, envs: int, tick: Tick | None) -> Reading:
        return self.reader.read(self, poses, envs, tick)

    def blank(self) -> Reading:
        """A frame of one environment, of the shapes that `read` gives."""
        return self.reader.blank(self)

    def aim(self, placed: Placement, tick: Tick | None) -> Aim:
        raise NotImplementedError

    def _rays(self, placed: Placement, tick: Tick | None, directions: Tensor, **more: Any) -> Rays:
        """A pattern, cast from the mounts with the jitter."""
        if any(self._jitter):
            more["origin_jitter"], more["direction_jitter"] = self._jitter
            if tick is not None:
                more["key"] = tick.ledger.update(self.jitter_key, tick.reset, tick.dice.bits((1, 2)))
        pos, quat, _, mount, _ = placed
        return self.rays(self.origins, directions, frame_pos=pos, frame_quat=quat, fill=self.fill, mount=mount, **more)
