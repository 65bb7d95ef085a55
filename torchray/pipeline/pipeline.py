"""`Pipeline`: sensors and their stages."""

import math
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from tensordict import TensorDictBase
from torch import Tensor, no_grad, stack
from torch.nn import Module, ModuleList

from torchray import limits, ops
from torchray.clock import TIME_KEYS, Clock, State
from torchray.contract import Capabilities
from torchray.contract.protocols import Spec
from torchray.errors import TorchrayError
from torchray.ledger import Ledger
from torchray.nn.flow import Flow, Path, is_passive, is_simulated, leaves, unnested
from torchray.nn.image import Crop
from torchray.nn.stage import Stage, plain_attributes
from torchray.pipeline import config, specs
from torchray.pipeline.on_robot import OnRobot, for_robot
from torchray.pipeline.producer import Lease, Producer
from torchray.rows import Rows
from torchray.sensors.camera import DepthCamera
from torchray.sensors.keyed import MASKS, Key, KeyedModule, Tensors, as_tuple, checked_key, renamed
from torchray.sensors.sensor import Sensor
from torchray.settings import is_ours


class Output(NamedTuple):
    """One of a pipeline's outputs, for an arena or a framework that takes several from one run."""

    pipeline: "Pipeline"
    key: Key

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pipeline.specs[self.key].shape


class Lane(Module):
    """One sensor, its clock, and its own copy of the stages."""

    def __init__(self, sensor: Sensor, stages: Sequence[Module], envs: int) -> None:
        super().__init__()
        if sensor.num_envs not in (None, envs):
            raise TorchrayError(f"the sensor has num_envs={sensor.num_envs}, and the pipeline {envs}; make them equal")
        sensor.world.check_envs(envs)
        self.sensor, clock = sensor.source(), sensor.clock
        self.clock = (Clock(envs) if clock is None else clock.restarted()).to(sensor.device)
        sensor.followers.clocks.add(self.clock)
        stages = self._cast_only_the_crop(stages)
        every = [stage for _, own in leaves(stages) for stage in own]
        posed = any(isinstance(stage, Stage) and not is_ours(type(stage)) for stage in every)
        needs = [name for stage in every if isinstance(stage, Stage) for name in stage.needs]
        self.sensor.prepare(spoilt=not all(map(is_passive, every)), posed=posed, needs=needs)
        ops.check_call(envs, math.prod(self.sensor.shape))
        self.flow = Flow(stages, self.sensor.blank(), envs, flat=sensor.flat, holds=sensor.num_envs is not None)

    def _cast_only_the_crop(self, stages: Sequence[Module]) -> Sequence[Module]:
        at = len(list(takewhile(lambda stage: isinstance(stage, Stage) and stage.pointwise, stages)))
        crop, camera = next(iter(stages[at:]), None), self.sensor
        if type(crop) is not Crop or not isinstance(camera, DepthCamera) or camera.flat:
            return stages
        crop.bind(camera.description)
        camera.narrow(crop.within)
        return (*stages[:at], *stages[at + 1 :])


class Pipeline(Producer):
    """Gives each sensor's reading to the stages, and writes the results under the sensor's keys.

    It works on its own copies of the sensors and the stages. Parameters, and mounts that are tensors, stay shared.
    `stages=` is for configuration systems, which give arguments by name.
    """

    lanes: Any  # a ModuleList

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
        self.lanes = ModuleList(Lane(one, self._stages, self.num_envs) for one in sensors)
        reads, usable = [], {"body_pos", "body_quat"}
        writes: dict[tuple[int, Path], Key] = {}
        for index, (one, lane) in enumerate(zip(sensors, self.lanes, strict=True)):
            inputs = tuple(dict.fromkeys([*one.reads(), *TIME_KEYS]))
            names = (*inputs, *one.output_names)
            own = {name: key for name, key in dict(keys or {}).items() if name in names or len(sensors) == 1}
            where = renamed(names, one.renames() | own, one.outputs[0])
            reads.append({name: where[name] for name in inputs})
            writes |= {(index, path): checked_key([*path[:-1], where[path[-1]]]) for path in lane.flow.specs}
            usable.update(names)
        renamed(sorted(usable), keys)
        self.declare(reads, writes)
        self._specs = [spec for lane in self.lanes for spec in lane.flow.specs.values()]

    @property
    def sensor(self) -> Sensor:
        """Its copy of the first sensor."""
        return self.lanes[0].sensor  # type: ignore[no-any-return]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the first output after the stages, less the environments."""
        return self._specs[0].shape  # type: ignore[no-any-return]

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
        lanes = range(len(self.lanes))
        outputs = {
            "/".join((f"sensor{i}",) * (len(lanes) > 1) + path) or "output": self._spec(i, path)
            for i in lanes
            for path, _ in leaves(self._stages)
        }
        return specs.plain({"version": specs.VERSION, "parts": outputs})

    def spec_of(self, key: Key) -> dict[str, Any]:
        """Of the sensor and the branch that write this key."""
        index, path = self._writes[self.out_keys_source.index(key)]
        return self._spec(index, path[:-1]) | (
            {} if path[-1] == self._sensors[index].outputs[0] else {"output": path[-1]}
        )

    def _spec(self, index: int, branch: Path) -> dict[str, Any]:
        lane = self.lanes[index]
        stages = [_spec_of(stage) for stage in dict(leaves(self._stages))[branch] if not is_simulated(stage)]
        shape = lane.flow.specs[(*branch, lane.sensor.outputs[0])].shape
        return {"shape": shape, "sensor": lane.sensor.spec() | {"period": lane.clock.period}, "stages": stages}

    def config(self) -> dict[str, Any]:
        """Its settings as plain JSON values, from which `torchray.from_config` or Hydra builds it on a scene."""
        sensor = self._sensors if len(self._sensors) > 1 else self._sensors[0]
        settings = {"sensor": sensor, "stages": self._stages, "num_envs": self.num_envs}
        return config.document(Pipeline, settings | {name: x for name, x in self.settings.items() if name == "keys"})

    def on_robot(self, *, holes: float | None = None, branch: Key | None = None, sensor: int | None = None) -> OnRobot:
        """The stages, less those that simulate the sensor's faults, as a module for real readings and for export.

        `holes` is what a real reading's zeros and NaNs become; by default the sensor's `fill`.
        Where there are several, `branch` names a branch and `sensor` numbers a sensor.
        """
        branches, path = dict(leaves(self._stages)), () if branch is None else as_tuple(checked_key(branch))
        if path not in branches:
            raise TorchrayError(
                f"branch must be one of {[checked_key(p) if p else None for p in branches]}; got {branch!r}"
            )
        if sensor not in range(len(self.lanes)) and (sensor is not None or len(self.lanes) > 1):
            raise TorchrayError(f"sensor must be the number of one of the {len(self.lanes)} sensors; got {sensor!r}")
        return for_robot(self._sensors[sensor or 0], branches[path], holes).to(self.device)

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
        outputs = {}
        for index, (inputs, poses) in enumerate(self.accept(state)):
            lane, envs = self.lanes[index], state.batch_size[0]
            reading = lane.sensor.read(poses, envs, lane.clock(envs, inputs, ledger))
            own = None if into is None else {path: x for (of, path), x in into.items() if of == index}
            outputs.update({(index, path): x for path, x in lane.flow(reading, own).items()})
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
    if not pipeline.specs[keys[0]].dtype.is_floating_point and not isinstance(source, Output):
        raise TorchrayError(f"{what} must have one float32 output; {keys[0]!r} is {pipeline.specs[keys[0]].dtype}")
    return Output(pipeline, keys[0])
