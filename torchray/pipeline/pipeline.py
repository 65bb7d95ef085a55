"""`Pipeline`: sensors and their stages."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensordict import TensorDictBase
from torch import Tensor, no_grad, stack
from torch.nn import Module, ModuleList

from torchray import limits
from torchray.clock import TIME_KEYS, Clock, State, Tick
from torchray.contract import Capabilities
from torchray.contract.protocols import Spec
from torchray.errors import TorchrayError
from torchray.ledger import Ledger
from torchray.nn.flow import Path, is_simulated, leaves, unnested
from torchray.nn.stage import Stage, plain_attributes
from torchray.pipeline import config, specs
from torchray.pipeline.deploy import for_robot
from torchray.pipeline.joint import Joint, followed, joins, spelt_out
from torchray.pipeline.lane import Lane
from torchray.pipeline.on_robot import OnRobot
from torchray.pipeline.producer import Lease, Producer
from torchray.rows import Rows
from torchray.sensors.keyed import MASKS, Key, KeyedModule, Tensors, as_tuple, checked_key, renamed
from torchray.sensors.sensor import Sensor
from torchray.world.world import POSE_KEYS

# In place of a sensor's number, for what is made of all.
JOINT = -1


class Output(NamedTuple):
    """One of a pipeline's outputs, for an arena or a framework that takes several from one run."""

    pipeline: "Pipeline"
    key: Key

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pipeline.specs[self.key].shape


class Pipeline(Producer):
    """Gives each sensor's reading to the stages, and writes the results under the sensor's keys.

    It works on its own copies of the sensors and the stages. Parameters, and mounts that are tensors, stay shared.
    `stages=` is for configuration systems, which give arguments by name.
    """

    lanes: Any  # a ModuleList
    # For each joining stage, if there are any.
    joints: Any
    clocks: Any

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
        self.num_envs, self._sensors = limits.environments(num_envs), sensors
        self._stages = unnested([*modules, stages])
        for stage in self._stages:
            if isinstance(stage, KeyedModule):
                raise TorchrayError(
                    f"a {type(stage).__name__} is no stage; give several sensors as Pipeline([a, b], ...)"
                )
        self.to(devices.pop())
        self._spelt = [spelt_out(self._stages, index, len(sensors)) for index in range(len(sensors))]
        self.lanes = ModuleList(
            Lane(one, own, self.num_envs, () if index else followed(own))
            for index, (one, own) in enumerate(zip(sensors, self._spelt, strict=True))
        )
        self._join()
        reads, usable = [], {"body_pos", "body_quat"}
        writes: dict[tuple[int, Path], Key] = {}
        made: dict[tuple[int, Path], Spec] = {}
        alone = len(sensors) == 1 and not self._meetings
        for index, (one, lane) in enumerate(zip(sensors, self.lanes, strict=True)):
            inputs = tuple(dict.fromkeys([*one.reads(), *POSE_KEYS * lane.needs_poses, *TIME_KEYS]))
            names = (*inputs, *one.output_names)
            own = {name: key for name, key in dict(keys or {}).items() if name in names or alone}
            where = renamed(names, one.renames() | own, one.outputs[0])
            reads.append({name: where[name] for name in inputs})
            writes |= {(index, path): checked_key([*path[:-1], where[path[-1]]]) for path in lane.flow.specs}
            made |= {(index, path): spec for path, spec in lane.flow.specs.items()}
            usable.update(names if lane.flow.specs else inputs)
        for start, joint in zip(self._meetings, self.joints, strict=True):
            for path, spec in joint.flow.specs.items():
                names = tuple(other[-1] for other in joint.flow.specs if other[:-1] == path[:-1])
                own = {name: key for name, key in dict(keys or {}).items() if name in names}
                key = checked_key([*start, *path[:-1], renamed(names, own, names[0])[path[-1]]])
                writes[JOINT, (*start, *path)], made[JOINT, (*start, *path)] = key, spec
                usable.update(names)
        renamed(sorted(usable), keys)
        self.declare(reads, writes)
        self._specs = list(made.values())

    def _join(self) -> None:
        found, ends = joins(self._spelt[0]), [lane.flow.ends() for lane in self.lanes]
        if any(set(own) != set(found) for own in ends):
            raise TorchrayError("sensors that are joined need the same branches; put the PerSensor inside the Branch")
        self._meetings = tuple(found)
        joints = [
            Joint(
                stages,
                [own[path] for own in ends],
                [lane.rays[path] for lane in self.lanes],
                self.lanes[0].captured,
                self.num_envs,
            )
            for path, (_, stages) in found.items()
        ]
        self.joints = ModuleList(joints) if joints else ()
        self.clocks = ModuleList(Clock(self.num_envs).to(self.device) for _ in joints) if joints else ()

    @property
    def sensor(self) -> Sensor:
        """Its copy of the first sensor."""
        return self.lanes[0].sensor  # type: ignore[no-any-return]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the first output after the stages, less the environments."""
        return self._specs[0].shape

    @property
    def specs(self) -> dict[Key, Spec]:
        """The shape and dtype under each output key."""
        return dict(zip(self.out_keys_source, self._specs, strict=True))

    @property
    def measurements(self) -> list[Key]:
        """The keys of its outputs, less the masks."""
        return [key for (_, path), key in self.writes.items() if path[-1] not in MASKS]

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
        several = len(self.lanes) > 1
        outputs = {
            "/".join((f"sensor{i}",) * (several and i != JOINT) + path) or "output": self._spec(i, path)
            for i, path in dict.fromkeys((i, path[:-1]) for i, path in self._writes)
        }
        return specs.plain({"version": specs.VERSION, "parts": outputs})

    def spec_of(self, key: Key) -> dict[str, Any]:
        """Of the sensor and the branch that write this key."""
        index, path = self._writes[self.out_keys_source.index(key)]
        is_first = (index, path) == self._writes[self._first(index, path[:-1])]
        return self._spec(index, path[:-1]) | ({} if is_first else {"output": path[-1]})

    def _first(self, index: int, branch: Path) -> int:
        """The place of a branch's first output among all."""
        return [(of, path[:-1]) for of, path in self._writes].index((index, branch))

    def _spec(self, index: int, branch: Path) -> dict[str, Any]:
        def listed(stages: Sequence[Module]) -> list[dict[str, Any]]:
            return [_spec_of(stage) for stage in stages if not is_simulated(stage)]

        def part(index: int, stages: Sequence[Module]) -> dict[str, Any]:
            lane = self.lanes[index]
            return {"sensor": lane.sensor.spec() | {"period": lane.clock.period}, "stages": listed(stages)}

        shape = self._specs[self._first(index, branch)].shape
        if index != JOINT:
            return {"shape": shape, **part(index, dict(leaves(self._spelt[index]))[branch])}
        halves = [joins(dict(leaves(own))[branch])[()] for own in self._spelt]
        sensors = [part(at, before) for at, (before, _) in enumerate(halves)]
        return {"shape": shape, "sensors": sensors, "stages": listed(halves[0][1])}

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
        if sensor is not None and (isinstance(sensor, bool) or sensor not in range(len(self.lanes))):
            raise TorchrayError(f"sensor must be the number of one of the {len(self.lanes)} sensors; got {sensor!r}")
        branches, path = (
            [dict(leaves(own)) for own in self._spelt],
            () if branch is None else as_tuple(checked_key(branch)),
        )
        for own in branches if sensor is None else [branches[sensor]]:
            if path not in own:
                raise TorchrayError(
                    f"branch must be one of {[checked_key(p) if p else None for p in own]}; got {branch!r}"
                )
        stages, formats = [own.get(path, ()) for own in branches], {"image": image, "scale": scale, "points": points}
        robot = for_robot(
            self._sensors, stages, sensor, holes=holes, formats=formats, fresh=fresh, pose=pose, outputs=outputs
        )
        return robot.to(self.device)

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
        if self._meetings:
            # An episode that restarts for one sensor does so for all that it is joined with.
            restarting = stack([lane.clock.pending for lane in self.lanes]).any(0)
            for clock in [*(lane.clock for lane in self.lanes), *self.clocks]:
                clock.note(restarting)

    def accept(self, state: TensorDictBase) -> list[tuple[Tensors, Any]]:
        """Each sensor's inputs and poses. The resets are noted first, so that a state that is refused loses none."""
        self.note_resets(state)
        inputs = [self.inputs(state, index) for index in range(len(self.lanes))]
        for own, lane in zip(inputs, self.lanes, strict=True):
            lane.sensor.needs_state("keeping the frames of rows that are not due", "due" in own)
        return [
            (own, lane.sensor.world.poses(own, state.batch_size[0]))
            for own, lane in zip(inputs, self.lanes, strict=True)
        ]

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
        outputs: dict[Any, Any] = {}
        bodies, time = {}, {}
        for index, (inputs, poses) in enumerate(self.accept(state)):
            lane, envs = self.lanes[index], state.batch_size[0]
            reading, now = lane.read(poses, envs, lane.clock(envs, inputs, ledger))
            own = None if into is None else {path: x for (of, path), x in into.items() if of == index}
            outputs.update({(index, path): x for path, x in lane.flow(reading, own).items()})
            if not index:
                bodies, time = now, {name: x for name, x in inputs.items() if name == "step"}
        for start, joint, clock in zip(self._meetings, self.joints, self.clocks, strict=True):
            readings = [outputs.pop((index, start)) for index in range(len(self.lanes))]
            due = {"due": stack([reading.tick.due for reading in readings]).any(0)}
            tick: Tick = clock(envs, {**time, **due} if joint.stage.follows is None else time, ledger)
            own = None
            if into is not None:
                at = len(start)
                own = {path[at:]: x for (of, path), x in into.items() if of == JOINT and path[:at] == start}
            made = joint(readings, tick._replace(poses=bodies), own)
            outputs.update({(JOINT, (*start, *path)): x for path, x in made.items()})
        return outputs


def _spec_of(stage: Module) -> dict[str, Any]:
    own = stage.spec() if isinstance(stage, Stage) else plain_attributes(stage)
    inner = [_spec_of(part) for part in stage.children() if not isinstance(part, State | Clock)]
    return {"type": type(stage).__name__, **own, **({"modules": inner} if inner and "type" not in own else {})}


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
