"""`Pipeline`: sensors and their stages."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensordict import TensorDictBase
from torch import Tensor, no_grad, stack
from torch.nn import Module, ModuleDict, ModuleList

from torchray import limits
from torchray.clock import TIME_KEYS
from torchray.contract import Capabilities
from torchray.contract.protocols import Spec
from torchray.errors import TorchrayError
from torchray.ledger import Ledger
from torchray.nn.branch import unnested
from torchray.nn.flow import Flow
from torchray.pipeline import config, deploy, specs
from torchray.pipeline.joint import JoinedLane, Meeting
from torchray.pipeline.lane import Lane, Step
from torchray.pipeline.on_robot import OnRobot
from torchray.pipeline.plan import JOINT, Leg, Plan
from torchray.pipeline.producer import Lease, Producer
from torchray.reading import Reading
from torchray.rows import Rows
from torchray.sensors.keyed import MASKS, Key, Tensors, as_tuple, check_known, checked_key, checked_keys, renamed
from torchray.sensors.sensor import Sensor
from torchray.world.world import POSE_KEYS
from torchray_kernels.query import Poses


class Output(NamedTuple):
    """One of a pipeline's outputs, for an arena or a framework that takes several from one run."""

    pipeline: "Pipeline"
    key: Key

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pipeline.specs[self.key].shape


class Wire(NamedTuple):
    """A leg, as a step needs it."""

    name: str
    sensor: int
    parent: str | None  # the leg that gives it its reading, unless a lane or a meeting does
    ends: bool  # in outputs, and not in further legs


class Pipeline(Producer):
    """Gives each sensor's reading to the stages, and writes the results under the sensor's keys.

    It works on its own copies of the sensors and the stages. Parameters, and mounts that are tensors, stay shared.
    `stages=` is for configuration systems, which give arguments by name.
    """

    lanes: Any  # a ModuleList
    # By the names of the legs that start with a join, and of all.
    meetings: Any
    flows: Any

    def __init__(
        self,
        sensor: Sensor | Sequence[Sensor],
        *modules: Module,
        num_envs: int,
        keys: Mapping[str, Key] | None = None,
        stages: Sequence[Module] = (),
    ) -> None:
        super().__init__()
        sensors = sensor if isinstance(sensor, tuple) else (sensor,)
        for one in sensors or [None]:
            if not isinstance(one, Sensor):
                raise TorchrayError(
                    f"a pipeline starts with a DepthCamera, Lidar or HeightScan; got {type(one).__name__}"
                )
        if len(devices := {one.device for one in sensors}) > 1:
            raise TorchrayError(f"a pipeline's sensors must be on one device; got {sorted(map(str, devices))}")
        self.to(devices.pop())
        self.num_envs, self._sensors = limits.environments(num_envs), sensors
        self._stages = unnested([*modules, stages])
        self._plan = plan = Plan(self._stages, len(sensors))
        kind = JoinedLane if plan.joins else Lane
        self.lanes = ModuleList(kind(one, at, plan, self.num_envs) for at, one in enumerate(sensors))
        self.meetings, self.flows = ModuleDict(), ModuleDict()
        self._wiring = [self._wire(leg) for leg in plan.legs]
        self._declare(keys)

    def _wire(self, leg: Leg) -> Wire:
        """Adds its flow, and its meeting if it starts with a join."""
        plan, parent = self._plan, leg.parent()
        wire = Wire(leg.name, leg.sensor, parent.name if parent and parent in plan.legs else None, leg in plan.ends)
        if wire.parent is not None:
            stages, example, holds = plan.legs[leg], self.flows[wire.parent].end, self.flows[wire.parent].holds
        else:
            if leg.sensor == JOINT:
                self.meetings[leg.name] = Meeting(leg, plan, self.lanes, self.flows, self.num_envs)
            stages, example = self._source(wire).stages, self._source(wire).blank()
            holds = leg.sensor == JOINT or self._sensors[leg.sensor].num_envs is not None
        self.flows[leg.name] = Flow(stages, example, self.num_envs, holds, plan.leads_to(leg))
        return wire

    def _source(self, wire: Wire) -> Any:
        return self.meetings[wire.name] if wire.sensor == JOINT else self.lanes[wire.sensor]

    def _declare(self, keys: Mapping[str, Key] | None) -> None:
        """An output is known by its leg's name and its own."""
        asked, reads, writes = checked_keys(keys), [], {}
        for one, lane in zip(self._sensors, self.lanes, strict=True):
            reads.append(renamed([*one.reads(), *POSE_KEYS * lane.needs_poses, *TIME_KEYS], one.renames() | asked))
        for leg in self._plan.ends:
            own = asked if leg.sensor == JOINT else self._sensors[leg.sensor].renames() | asked
            for name, key in renamed(list(self.flows[leg.name].specs), own).items():
                writes[leg.name, name] = checked_key([*leg.path, key])
        check_known(asked, [*(name for _, name in writes), *(name for own in reads for name in own)])
        self.declare(reads, writes)

    @property
    def sensor(self) -> Sensor:
        """Its copy of the first sensor."""
        return self.lanes[0].sensor  # type: ignore[no-any-return]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the first output after the stages, less the environments."""
        return next(iter(self.specs.values())).shape

    @property
    def specs(self) -> dict[Key, Spec]:
        """The shape and dtype under each output key."""
        return {key: self.flows[leg].specs[name] for (leg, name), key in self.writes.items()}

    @property
    def measurements(self) -> list[Key]:
        """The keys of its outputs, less the masks."""
        return [key for (_, name), key in self.writes.items() if name not in MASKS]

    @property
    def capabilities(self) -> Capabilities:
        return self.sensor.capabilities

    def __getitem__(self, key: Key) -> Output:
        """The output under this key; or, given a branch's name, its first."""
        wanted = as_tuple(checked_key(key))
        for own in self.out_keys_source:
            if as_tuple(own)[: len(wanted)] == wanted:
                return Output(self, own)
        raise TorchrayError(f"the pipeline has no output or branch {key!r}; it writes {self.out_keys_source}")

    @property
    def spec(self) -> dict[str, Any]:
        """What gives its outputs their meaning, as plain values. Noise, latency and randomisation are left out."""
        parts = {}
        for leg in self._plan.ends:
            sensor = [f"sensor{leg.sensor}"] * (len(self.lanes) > 1 and leg.sensor != JOINT)
            parts["/".join([*sensor, *leg.path]) or "output"] = self._spec(leg)
        return specs.plain({"version": specs.VERSION, "parts": parts})

    def spec_of(self, key: Key) -> dict[str, Any]:
        """Of the sensor and the branch that write this key."""
        of, name = self._writes[self.out_keys_source.index(key)]
        spec = self._spec(next(leg for leg in self._plan.ends if leg.name == of))
        return spec | ({} if name == next(iter(self.flows[of].specs)) else {"output": name})

    def _spec(self, leg: Leg) -> dict[str, Any]:
        def part(lane: Lane) -> dict[str, Any]:
            sensor = lane.sensor.spec() | {"period": lane.clock.period}
            return {"sensor": sensor, "stages": self._plan.spec(lane.number, leg.path)}

        shape = next(iter(self.flows[leg.name].specs.values())).shape
        if leg.sensor != JOINT:
            return {"shape": shape, **part(self.lanes[leg.sensor])}
        return {"shape": shape, "sensors": list(map(part, self.lanes)), "stages": self._plan.spec(JOINT, leg.path)}

    def config(self) -> dict[str, Any]:
        """Its settings as plain JSON values, from which `torchray.from_config` or Hydra builds it on a scene."""
        sensor = self._sensors if len(self._sensors) > 1 else self._sensors[0]
        settings = {"sensor": sensor, "stages": self._stages, "num_envs": self.num_envs}
        return config.document(Pipeline, settings | {name: x for name, x in self.settings.items() if name == "keys"})

    def on_robot(
        self,
        *,
        holes: float | None = None,
        branch: Key | None = None,
        sensor: int | None = None,
        image: Any = None,
        scale: float | Mapping[int, float] | None = None,
        points: int | Mapping[int, int] | None = None,
        fresh: bool | None = None,
        pose: bool = False,
        outputs: Sequence[str] | None = None,
    ) -> OnRobot:
        """The stages, less those that simulate the sensors' faults, as a module for real readings and for export.

        `image` is a camera's own (height, width), `scale` its metres a count, and `points` the most that a LiDAR gives
        in a frame; each may be a dict by the sensors' numbers. With `fresh`, it is called at every control step.
        `holes` is what a real reading's zeros and NaNs become; by default the sensor's `fill`.
        """
        formats, options = {"image": image, "scale": scale, "points": points}, (holes, fresh, pose, outputs)
        return deploy.for_robot(self._sensors, self._plan, branch, sensor, formats, *options).to(self.device)

    def restarting(self, state: TensorDictBase) -> Tensor:
        """The rows that start an episode if this state comes next."""
        self.accept(state)
        return stack([lane.clock.pending for lane in self.lanes]).any(0)

    def reset(self, rows: Rows = None) -> None:
        """Restart these rows at the next call: a mask, ids or a slice; by default all."""
        for lane in self.lanes:
            lane.clock.reset(rows)

    def note_resets(self, state: TensorDictBase) -> None:
        for index, lane in enumerate(self.lanes):
            lane.clock.note(self.inputs(state, index, only=["reset"]).get("reset"))
        if self.meetings:
            # An episode that restarts for one sensor does so for all that it is joined with.
            restarting = stack([lane.clock.pending for lane in self.lanes]).any(0)
            for source in (*self.lanes, *self.meetings.values()):
                source.clock.note(restarting)

    def accept(self, state: TensorDictBase) -> list[tuple[Tensors, Poses]]:
        """Each sensor's inputs and poses. The resets are noted first, so that a state that is refused loses none."""
        self.note_resets(state)
        given = []
        for lane in self.lanes:
            inputs = self.inputs(state, lane.number)
            lane.sensor.needs_state("keeping the frames of rows that are not due", "due" in inputs)
            given.append((inputs, lane.sensor.world.poses(inputs, state.batch_size[0])))
        return given

    def forward(
        self,
        state: TensorDictBase,
        into: Mapping[Key, Tensor] | None = None,
        *,
        lease: Lease | None = None,
        ledger: Ledger | None = None,
    ) -> TensorDictBase:
        """With `into`, only the outputs under its keys are made, in its tensors, and without gradients.

        Whatever runs it among others gives its `lease`, and may give a `ledger` to commit when all are done.
        """
        self.check_caller(lease)
        own = Ledger() if ledger is None else ledger
        if into is None:
            outputs = self._step(state, None, own)
        else:
            with no_grad():
                outputs = self._step(state, {name: into[key] for name, key in self.writes.items() if key in into}, own)
        self.store(state, outputs)
        if ledger is None:
            own.commit(outputs.values())
        return state

    def _step(self, state: TensorDictBase, into: Mapping[Any, Tensor] | None, ledger: Ledger) -> dict[Any, Tensor]:
        readings: dict[str, Reading] = {}
        given, outputs = self.accept(state), {}
        step = Step(state.batch_size[0], given, readings, ledger)
        for wire in self._wiring:
            reading = self._source(wire).read(step) if wire.parent is None else readings[wire.parent]
            if wire.ends:
                own = None if into is None else {name: x for (leg, name), x in into.items() if leg == wire.name}
                outputs.update(
                    {(wire.name, name): x for name, x in self.flows[wire.name].outputs(reading, own).items()}
                )
            else:
                readings[wire.name] = self.flows[wire.name](reading)
        return outputs


def only_output(source: Pipeline | Output, what: str) -> Output:
    """For what takes one float32 tensor."""
    pipeline = source.pipeline if isinstance(source, Output) else source
    keys = [source.key] if isinstance(source, Output) else pipeline.measurements
    if len(keys) > 1:
        raise TorchrayError(
            f"{what} must have one float32 output, and has {keys}; choose one of a pipeline's, as pipeline[{keys[0]!r}]"
        )
    # A grid's cells become 0 and 1. Ids are taken only if they are asked for.
    is_grid = pipeline.specs[keys[0]].dtype.itemsize == 1
    if not (pipeline.specs[keys[0]].dtype.is_floating_point or is_grid or isinstance(source, Output)):
        raise TorchrayError(f"{what} must have one float32 output; {keys[0]!r} is {pipeline.specs[keys[0]].dtype}")
    return Output(pipeline, keys[0])
