"""`Pipeline`: sensors and their stages."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensordict import TensorDictBase
from torch import Tensor, no_grad, stack
from torch.nn import Module, ModuleList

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
from torchray.sensors.keyed import MASKS, Key, Tensors, as_tuple, checked_key, checked_keys, renamed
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
    """Where a leg's reading comes from, and where it goes."""

    source: int | None  # among the lanes and the meetings
    parent: int | None  # or else among the legs
    ends: bool  # in outputs, and not in further legs


class Pipeline(Producer):
    """Gives each sensor's reading to the stages, and writes the results under the sensor's keys.

    It works on its own copies of the sensors and the stages. Parameters, and mounts that are tensors, stay shared.
    `stages=` is for configuration systems, which give arguments by name.
    """

    # ModuleLists: one for each sensor, for each join, and for each leg of the plan.
    lanes: Any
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
        self.meetings, self.flows = ModuleList(), ModuleList()
        self._wiring = [self._wire(leg) for leg in plan.legs]
        self._declare(keys)

    def _wire(self, leg: Leg) -> Wire:
        """Adds its flow, and its meeting if it starts with a join."""
        plan, source, parent = self._plan, None, None
        if leg.parent() in plan.legs:
            parent = list(plan.legs).index(leg.parent())  # type: ignore[arg-type]
            stages, example = plan.legs[leg], self.flows[parent].end
        else:
            if leg.sensor == JOINT:
                self.meetings.append(Meeting(leg, plan, self.lanes, self.flows, self.num_envs))
            source = len(self._sources()) - 1 if leg.sensor == JOINT else leg.sensor
            stages, example = self._sources()[source].stages, self._sources()[source].blank()
        holds = leg.sensor == JOINT or self._sensors[leg.sensor].num_envs is not None
        self.flows.append(Flow(stages, example, self.num_envs, holds, plan.leads_to(leg)))
        return Wire(source, parent, leg in plan.ends)

    def _sources(self) -> list[Any]:
        return [*self.lanes, *self.meetings]

    def _declare(self, keys: Mapping[str, Key] | None) -> None:
        """An output is known by the number of its leg and its name."""
        asked, reads, writes = checked_keys(keys), [], {}
        for one, lane in zip(self._sensors, self.lanes, strict=True):
            reads.append(renamed([*one.reads(), *POSE_KEYS * lane.needs_poses, *TIME_KEYS], one.renames() | asked))
        for at, leg in enumerate(self._plan.legs):
            own = asked if leg.sensor == JOINT else self._sensors[leg.sensor].renames() | asked
            for name, key in renamed([*self.flows[at].specs] * (leg in self._plan.ends), own).items():
                writes[at, name] = checked_key([*leg.path, key])
        checked_keys(keys, [*(name for _, name in writes), *(name for own in reads for name in own)])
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
        return {key: self.flows[at].specs[name] for (at, name), key in self.writes.items()}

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
        parts, legs = {}, list(self._plan.legs)
        for leg in self._plan.ends:
            sensor = [f"sensor{leg.sensor}"] * (len(self.lanes) > 1 and leg.sensor != JOINT)
            parts["/".join([*sensor, *leg.path]) or "output"] = self._spec(legs.index(leg))
        return specs.plain({"version": specs.VERSION, "parts": parts})

    def spec_of(self, key: Key) -> dict[str, Any]:
        """Of the sensor and the branch that write this key."""
        at, name = self._writes[self.out_keys_source.index(key)]
        return self._spec(at) | ({} if name == next(iter(self.flows[at].specs)) else {"output": name})

    def _spec(self, at: int) -> dict[str, Any]:
        (sensor, path), shape = list(self._plan.legs)[at], next(iter(self.flows[at].specs.values())).shape
        parts = [
            {"sensor": lane.sensor.spec() | {"period": lane.clock.period}, "stages": self._plan.spec(lane.number, path)}
            for lane in self.lanes
        ]
        joint = {"sensors": parts, "stages": self._plan.spec(JOINT, path)}
        return {"shape": shape, **(joint if sensor == JOINT else parts[sensor])}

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
            for source in self._sources():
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
        readings: dict[Any, Reading] = {}
        given, outputs, sources = self.accept(state), {}, self._sources()
        step = Step(state.batch_size[0], given, readings, ledger)
        for at, (flow, (source, parent, ends)) in enumerate(zip(self.flows, self._wiring, strict=True)):
            reading = readings[parent] if source is None else sources[source].read(step)
            if ends:
                own = None if into is None else {name: x for (of, name), x in into.items() if of == at}
                outputs.update({(at, name): x for name, x in flow.outputs(reading, own).items()})
            else:
                readings[at] = flow(reading)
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
