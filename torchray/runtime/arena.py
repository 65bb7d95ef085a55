"""`Arena`: one observation tensor for several sensors."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchray import checks, limits
from torchray.contract import Capabilities
from torchray.contract.protocols import Key, Spec
from torchray.errors import TorchrayError
from torchray.rows import Rows, fit_rows, resolve_rows, write_rows
from torchray.runtime import layouts
from torchray.runtime.pipeline import Pipeline
from torchray.sensors.keyed import KeyedModule
from torchray.sensors.sensor import Sensor


class Arena(KeyedModule):
    """One float32 tensor [envs, n], allocated once, whose columns are `parts` in order.

    A part is a sensor or pipeline, which every call runs, or the shape of something that you `write`.
    Its layout goes into a `state_dict`, and loading one with another layout fails.
    """

    def __init__(
        self, parts: Mapping[str, Pipeline | Sensor | int | tuple[int, ...]], *, num_envs: int, key: Key = "observation"
    ) -> None:
        super().__init__()
        self.num_envs, self.pipelines = limits.environments(num_envs), torch.nn.ModuleList()
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._sensed: tuple[str, ...] = ()
        for name, part in parts.items():
            if isinstance(part, Pipeline | Sensor):
                self.pipelines.append(self._pipeline(name, part))
                self._shapes[name], self._sensed = self._pipelines()[-1].shape, (*self._sensed, name)
            else:
                sizes = part if isinstance(part, tuple) else (part,)
                self._shapes[name] = tuple(
                    checks.whole(f"part {name!r}, if no sensor or pipeline,", size, least=1) for size in sizes
                )
        devices = {pipeline.device for pipeline in self._pipelines()}
        if len(devices) != 1:
            raise TorchrayError(
                f"an arena needs one or more sensors, all on one device; got {sorted(map(str, devices))}"
            )
        self.to(devices.pop())
        self._columns, width = {}, 0
        for name, shape in self._shapes.items():
            self._columns[name], width = (width, math.prod(shape)), width + math.prod(shape)
        limits.check("the arena", self.num_envs * width, "stored values")
        self.tensor = self._own(torch.zeros(num_envs, width, dtype=torch.float32))
        self._reads, self._writes = (), ("observation",)
        self.in_keys = list(dict.fromkeys(read for pipeline in self._pipelines() for read in pipeline.in_keys))
        self.out_keys = [key]

    def _pipeline(self, name: str, part: Pipeline | Sensor) -> Pipeline:
        pipeline = part if isinstance(part, Pipeline) else Pipeline(part, num_envs=self.num_envs)
        *outputs, _ = pipeline.specs.values()
        if pipeline.num_envs != self.num_envs:
            raise TorchrayError(
                f"part {name!r} has num_envs={pipeline.num_envs}, and the arena {self.num_envs}; make them equal"
            )
        if [output.dtype for output in outputs] != [torch.float32]:
            raise TorchrayError(f"part {name!r} must have one float32 output; it has {pipeline.sensor.outputs}")
        if pipeline in self._pipelines():
            raise TorchrayError(f"part {name!r} is a pipeline that the arena already has; each would advance it")
        return pipeline

    def _pipelines(self) -> list[Pipeline]:
        return list(self.pipelines)  # type: ignore[arg-type]

    def flat(self, name: str) -> Tensor:
        """A part's columns [envs, n], as a view."""
        return self.tensor.narrow(1, *self._columns[checks.choice("the part", name, self._columns)])

    def __getitem__(self, name: str) -> Tensor:
        """A part in its own shape, as a view."""
        return torch.unflatten(self.flat(name), 1, self._shapes[name])

    def write(self, name: str, values: Any, *, rows: Rows = None) -> None:
        """Copy a tensor or a NumPy array into a part that is no sensor, uploading and converting it if need be."""
        if name in self._sensed:
            raise TorchrayError(f"part {name!r} belongs to its sensor; give the arena a part of your own, as a shape")
        target, chosen = self[name], resolve_rows(rows, self.num_envs, self.device)
        values = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
        write_rows(target, chosen, fit_rows(name, values.to(self.device, torch.float32), chosen, self._shapes[name]))

    def reset(self, rows: Rows = None) -> None:
        """Restart these rows of every pipeline at the next call. Parts that you write keep their values."""
        for pipeline in self._pipelines():
            pipeline.reset(rows)

    def restarting(self, state: TensorDictBase) -> Tensor:
        return torch.stack([pipeline.restarting(state) for pipeline in self._pipelines()]).any(0)

    def forward(self, state: TensorDictBase, into: Mapping[Key, Tensor] | None = None) -> TensorDictBase:
        """Puts the arena's tensor itself in `state`; the next call overwrites it. `into` takes a copy."""
        # All inputs are checked before any pipeline advances.
        for pipeline in self._pipelines():
            pipeline._inputs(state)
        for name, pipeline in zip(self._sensed, self._pipelines(), strict=True):
            pipeline(state.copy(), {pipeline.out_keys_source[0]: self[name]})
        return self._store(
            state, {"observation": self.tensor if into is None else into[self.out_keys[0]].copy_(self.tensor)}
        )

    @property
    def specs(self) -> dict[Key, Spec]:
        return {self.out_keys[0]: Spec((self.tensor.shape[1],), torch.float32)}

    @property
    def capabilities(self) -> Capabilities:
        return self._pipelines()[0].capabilities

    @property
    def spec(self) -> dict[str, Any]:
        """The layout as plain values: each part's name, shape, dtype and settings, in order."""
        settings = {name: pipeline._settings() for name, pipeline in zip(self._sensed, self._pipelines(), strict=True)}
        parts = {
            name: {"shape": shape, "dtype": "float32", **settings.get(name, {})} for name, shape in self._shapes.items()
        }
        return layouts.plain({"version": layouts.VERSION, "order": list(parts), "parts": parts})

    def check_spec(self, spec: Mapping[str, Any]) -> None:
        """Raise, with every difference, unless a saved `spec` is this arena's."""
        layouts.check(spec, self.spec)

    def get_extra_state(self) -> Tensor:
        """As the bytes of JSON, because code that handles checkpoints expects tensors."""
        return torch.tensor(list(json.dumps(self.spec).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        try:
            spec = json.loads(bytes(state.byte().tolist()))
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise TorchrayError(f"the arena's spec in this checkpoint is damaged ({error!r:.200})") from None
        self.check_spec(spec)
