"""`Pipeline`: a sensor and its stages."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import dropwhile, takewhile
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn import Module, ModuleList

from torchray import checks, limits, ops
from torchray.contract import Capabilities
from torchray.contract.protocols import Spec
from torchray.errors import TorchrayError
from torchray.nn.clock import Clock, Tick
from torchray.nn.image import Crop
from torchray.nn.noise import StereoNoise
from torchray.nn.stage import Hold, Noise, Reading, Stage, Timed, plain_attributes
from torchray.nn.timing import History
from torchray.nn.values import Flatten, Normalize
from torchray.rows import Rows
from torchray.runtime.on_robot import OnRobot
from torchray.sensors.camera import DepthCamera
from torchray.sensors.keyed import Key, KeyedModule, Tensors
from torchray.sensors.sensor import TIME_KEYS, Sensor


class Pipeline(KeyedModule):
    """Reads and writes its sensor's keys, with the stages applied to the first output and to "valid".

    Noise that comes directly after the sensor acts on its measurement, so points and sectors show it too.
    The pipeline works on its own copies of the sensor and of stages that keep frames; parameters stay shared.
    """

    def __init__(self, sensor: Sensor, *stages: Module, num_envs: int, keys: Mapping[str, Key] | None = None) -> None:
        super().__init__()
        if not isinstance(sensor, Sensor):
            raise TorchrayError(
                f"a pipeline starts with a DepthCamera, Lidar or HeightScan; got {type(sensor).__name__}"
            )
        self.num_envs = limits.environments(num_envs)
        if sensor.clock is not None and sensor.clock.num_envs != num_envs:
            raise TorchrayError(
                f"the sensor has num_envs={sensor.clock.num_envs}, and the pipeline {num_envs}; make them equal"
            )
        sensor.caster.check_envs(num_envs)
        self.to(sensor.device)
        self.sensor = copy.deepcopy(sensor, {id(mount): mount for mount in sensor.rig.live_mounts or ()})
        self.sensor.reset()
        self.own_clock = Clock(num_envs).to(self.device) if sensor.clock is None else None
        chain = [copy.deepcopy(stage) if isinstance(stage, Timed) else stage for stage in _unnested(stages)]
        if any(
            isinstance(stage, StereoNoise) for stage in dropwhile(lambda stage: type(stage) is not Normalize, chain)
        ):
            raise TorchrayError("StereoNoise and d435 need depth in metres; put them before Normalize")
        self._stage_settings = [
            {
                "type": type(stage).__name__,
                **(stage._settings() if isinstance(stage, Stage) else plain_attributes(stage)),
            }
            for stage in chain
            if not (isinstance(stage, Stage) and stage._simulated)
        ]
        self.folded_crop = self._fold_crop(chain)
        ops.check_call(self.num_envs, math.prod(self.sensor.shape))
        if sensor.clock is not None:
            chain = list(_holding_noise(chain))
        leading = len(list(takewhile(lambda stage: isinstance(stage, Noise) or type(stage) is Hold, chain)))
        self.noise, self.stages = ModuleList(chain[:leading]), ModuleList(chain[leading:])
        self._allocate(
            self.noise, Reading(self.sensor._blank("range", 1), self.sensor._blank("valid", 1), self.sensor.fill)
        )
        example = self.sensor._first_output(1)
        self._miss = example.miss
        self._example = self._allocate(self.stages, example)
        shaping = [i for i, stage in enumerate(self.stages) if type(stage) is not Flatten]
        self._last_history = shaping[-1] if shaping and type(self.stages[shaping[-1]]) is History else None
        reads = dict.fromkeys([*sensor._reads, *TIME_KEYS])
        self._declare(list(reads), sensor._writes, sensor._renames() | dict(keys or {}))

    def _fold_crop(self, chain: list[Module]) -> Crop | None:
        """Move a crop from the chain into the camera, if that gives the same result."""
        at = len(list(takewhile(lambda stage: isinstance(stage, Stage) and stage._pointwise, chain)))
        crop, camera = next(iter(chain[at:]), None), self.sensor
        if type(crop) is not Crop or not isinstance(camera, DepthCamera) or len(camera.outputs) > 1 or camera.flat:
            return None
        camera._crop(crop)
        del chain[at]
        return crop

    def _allocate(self, stages: Iterable[Module], example: Reading) -> list[Spec]:
        """Try each stage on a blank frame, to size the next and to fail early. Returns the last shapes and dtypes."""
        tick = Clock(1).to(self.device)(1)
        with torch.no_grad(), torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            for stage in stages:
                trial = copy.deepcopy(stage).eval()
                if isinstance(stage, Timed) and isinstance(trial, Timed):
                    stage.to(self.device)._allocate(self.num_envs, example)
                    trial.to(self.device)._allocate(1, example)
                try:
                    example = apply_stage(trial, example, tick)
                except (RuntimeError, TypeError, IndexError) as error:
                    found = f"{example.value.dtype} [envs, {', '.join(map(str, example.value.shape[1:]))}]"
                    raise TorchrayError(f"the stage {type(stage).__name__} cannot take {found}: {error}") from error
        return [_spec_of(part) for part in example[:2]]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the first output after the stages, less the environments."""
        return self._example[0].shape

    @property
    def specs(self) -> dict[Key, Spec]:
        """The shape and dtype under each output key."""
        blanks = (self.sensor._blank(name, 1) for name in self.sensor.outputs[1:])
        others = (_spec_of(blank.flatten(1) if self.sensor.flat else blank) for blank in blanks)
        return dict(zip(self.out_keys_source, (self._example[0], *others, self._example[1]), strict=True))

    @property
    def capabilities(self) -> Capabilities:
        return self.sensor.capabilities

    def _settings(self) -> dict[str, Any]:
        return {"sensor": self.sensor._settings(), "stages": self._stage_settings}

    def restarting(self, state: TensorDictBase) -> Tensor:
        """The rows that start an episode if this state comes next."""
        inputs = self._inputs(state)
        self.sensor.caster.poses(inputs, state.batch_size[0])
        return self._clock.restarting(inputs.get("reset"))

    @property
    def _clock(self) -> Clock:
        return self.sensor.clock or self.own_clock  # type: ignore[return-value]

    def reset(self, rows: Rows = None) -> None:
        """Restart these rows at the next call: a mask, ids or a slice; by default all."""
        self._clock.reset(rows)

    def on_robot(self, *, holes: float | None = None) -> OnRobot:
        """The stages, less those that simulate the sensor's faults, as a module for real readings and for export.

        `holes` is what a real reading's zeros and NaNs become; by default the sensor's `fill`.
        """
        fills = {getattr(stage, "fill", None) for stage in (*self.noise, *self.stages) if isinstance(stage, Noise)}
        if holes is None and fills - {None, self.sensor.fill}:
            raise TorchrayError(
                f"in training, misses read {self.sensor.fill} and lost returns {fills - {None}}; "
                "say what a real reading's holes should read, in metres, with on_robot(holes=...)"
            )
        return OnRobot(self.sensor, self.folded_crop, self.stages, checks.fill(holes))

    def forward(self, state: TensorDictBase, into: Mapping[Key, Tensor] | None = None) -> TensorDictBase:
        """With `into`, only the outputs under its keys are made, in its tensors, and without gradients."""
        if into is None:
            return super().forward(state)
        targets = {name: into[key] for name, key in zip(self._writes, self.out_keys_source, strict=True) if key in into}
        with torch.no_grad():
            outputs = self._compute(self._inputs(state), state.batch_size[0], targets)
            for name, target in targets.items():
                if name in outputs:
                    target.copy_(outputs[name])
        return self._store(state, targets)

    def _compute(self, inputs: Tensors, envs: int, targets: Tensors | None = None) -> Tensors:
        """An output that went straight to its target is left out."""
        self.sensor._needs_state("keeping the frames of rows that are not due", "due" in inputs)
        tick = self._clock(envs, *(inputs.get(name) for name in TIME_KEYS))
        scan, reading = self.sensor._scan(inputs, envs, tick if self.own_clock is None else None)
        for stage in self.noise:
            reading = apply_stage(stage, reading, tick)
        outputs, first = self.sensor._describe(scan, reading), self.sensor.outputs[0]
        reading = Reading(outputs[first], outputs["valid"], self._miss)
        for index, stage in enumerate(self.stages):
            # The compiler does this by itself.
            if targets is not None and index == self._last_history and not torch.compiler.is_compiling():
                stage._step_into(reading, tick, targets.get(first), targets.get("valid"))  # type: ignore[operator]
                return {name: outputs[name] for name in self.sensor.outputs[1:]}
            reading = apply_stage(stage, reading, tick)
        return {**outputs, first: reading.value, "valid": reading.valid}


def _spec_of(tensor: Tensor) -> Spec:
    return Spec(tuple(tensor.shape[1:]), tensor.dtype)


def apply_stage(stage: Module, reading: Reading, tick: Tick) -> Reading:
    if isinstance(stage, Stage):
        return stage._step(reading, tick)
    value = stage(reading.value)
    if not isinstance(value, Tensor) or value.shape[:1] != reading.value.shape[:1]:
        raise TorchrayError(f"the stage {type(stage).__name__} must return one tensor, with the environments first")
    if value.shape == reading.value.shape:
        return Reading(value, reading.valid, reading.miss)
    # How another module moves elements about is unknown, so the mask can only say whether it saw any return.
    seen = reading.valid.flatten(1).any(1)
    return Reading(value, seen.reshape(-1, *[1] * (value.dim() - 1)).expand(value.shape), reading.miss)


def _unnested(stages: Iterable[object]) -> Iterator[Module]:
    for stage in stages:
        if not isinstance(stage, Module):
            raise TorchrayError(f"a stage must be an instance of torch.nn.Module; got {stage!r:.200}")
        ours = [type(part).__name__ for part in stage.modules() if isinstance(part, Noise | Timed)]
        if type(stage) is torch.nn.Sequential and any(isinstance(part, Stage) for part in stage.modules()):
            yield from _unnested(stage)
        elif ours and not isinstance(stage, Stage):
            raise TorchrayError(
                f"{ours[0]} inside {type(stage).__name__} would get neither resets nor the valid mask; "
                "give it to the pipeline directly"
            )
        else:
            yield stage


def _holding_noise(chain: list[Module]) -> Iterator[Module]:
    for stage, following in zip(chain, [*chain[1:], None], strict=False):
        yield stage
        if isinstance(stage, Noise) and not isinstance(following, Noise):
            yield Hold()
