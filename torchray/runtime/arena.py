"""`Arena`: one observation tensor for several sensors."""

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
from torchray.ledger import Ledger, copy_of
from torchray.module import differentiated
from torchray.pipeline import specs
from torchray.pipeline.pipeline import Output, Pipeline, only_output
from torchray.pipeline.producer import Lease, Producer
from torchray.rows import Rows, fit_rows, resolve_rows, write_rows
from torchray.sensors.keyed import checked_key
from torchray.sensors.sensor import Sensor


class Arena(Producer):
    """One float32 tensor [envs, n], allocated once, whose columns are `parts` in order.

    A part is a sensor or pipeline, which every call runs; one output of a pipeline, as `pipeline["actor"]`; or the
    shape of something that you `write`. Its layout goes into a `state_dict`, and loading one with another fails.
    """

    pipelines: Any  # a ModuleList

    def __init__(
        self,
        parts: Mapping[str, Pipeline | Output | Sensor | int | tuple[int, ...]],
        *,
        num_envs: int,
        key: Key = "observation",
    ) -> None:
        super().__init__()
        self.num_envs = limits.environments(num_envs)
        self.pipelines = torch.nn.ModuleList()
        self._shapes: dict[str, tuple[int, ...]] = {}
        # Of each part that a sensor fills, its pipeline's number and its key.
        self._sensed: dict[str, tuple[int, Key]] = {}
        for name, part in parts.items():
            if isinstance(part, Pipeline | Output | Sensor):
                self._add(name, Pipeline(part, num_envs=self.num_envs) if isinstance(part, Sensor) else part)
            else:
                sizes = part if isinstance(part, tuple) else (part,)
                self._shapes[name] = tuple(
                    checks.whole(f"part {name!r}, if no sensor or pipeline,", size, least=1) for size in sizes
                )
        devices = {pipeline.device for pipeline in self.pipelines}
        if len(devices) != 1:
            raise TorchrayError(
                f"an arena needs one or more sensors, all on one device; got {sorted(map(str, devices))}"
            )
        self.to(devices.pop())
        self._columns, width = {}, 0
        for name, shape in self._shapes.items():
            self._columns[name], width = (width, math.prod(shape)), width + math.prod(shape)
        limits.check("the arena", self.num_envs * width, "stored values")
        self.tensor = self.hold("tensor", (num_envs, width))
        reads = [pipeline.reads(lane) for pipeline in self.pipelines for lane in range(len(pipeline.lanes))]
        self.declare(reads, {"observation": checked_key(key)})
        self._leases = [pipeline.lease(self) for pipeline in self.pipelines]

    def _add(self, name: str, part: Pipeline | Output) -> None:
        pipeline, key = only_output(part, f"part {name!r}")
        if pipeline.num_envs != self.num_envs:
            raise TorchrayError(
                f"part {name!r} has num_envs={pipeline.num_envs}, and the arena {self.num_envs}; make them equal"
            )
        if pipeline not in self.pipelines:
            self.pipelines.append(pipeline)
        source = list(self.pipelines).index(pipeline), key
        if source in self._sensed.values():
            raise TorchrayError(f"part {name!r} is an output that the arena already has")
        self._sensed[name], self._shapes[name] = source, pipeline.specs[key].shape

    def flat(self, name: str) -> Tensor:
        """A part's columns [envs, n], as a view."""
        return self.tensor.narrow(1, *self._columns[checks.choice("the part", name, self._columns)])

    def __getitem__(self, name: str) -> Tensor:
        """A part in its own shape, as a view."""
        return self.flat(name).view(self.num_envs, *self._shapes[name])

    def write(self, name: str, values: Any, *, rows: Rows = None) -> None:
        """Copy a tensor or a NumPy array into a part that is no sensor, uploading and converting it if need be."""
        if name in self._sensed:
            raise TorchrayError(f"part {name!r} belongs to its sensor; give the arena a part of your own, as a shape")
        target, chosen = self[name], resolve_rows(rows, self.num_envs, self.device)
        values = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
        write_rows(target, chosen, fit_rows(name, values.to(self.device, torch.float32), chosen, self._shapes[name]))

    def reset(self, rows: Rows = None) -> None:
        """Restart these rows of every pipeline at the next call. Parts that you write keep their values."""
        for pipeline in self.pipelines:
            pipeline.reset(rows)

    def restarting(self, state: TensorDictBase) -> Tensor:
        self.note_resets(state)
        return torch.stack([pipeline.restarting(state) for pipeline in self.pipelines]).any(0)

    def note_resets(self, state: TensorDictBase) -> None:
        for pipeline in self.pipelines:
            pipeline.note_resets(state)

    def forward(
        self, state: TensorDictBase, into: Mapping[Key, Tensor] | None = None, *, lease: Lease | None = None
    ) -> TensorDictBase:
        """Fills the arena's tensor, and puts a copy in `state`: in `into`'s tensor, or one with the gradients."""
        self.check_caller(lease)
        self.note_resets(state)
        learned, ledger, made = into is None and self._differentiated(state), Ledger(), {}
        for index, (pipeline, own) in enumerate(zip(self.pipelines, self._leases, strict=True)):
            parts = {key: name for name, (of, key) in self._sensed.items() if of == index}
            targets = None if learned else {key: self[name] for key, name in parts.items()}
            outputs = pipeline(state.copy(), targets, lease=own, ledger=ledger)
            made.update(
                {name: outputs[key].reshape(self.num_envs, -1).float() for key, name in parts.items() if learned}
            )
        if learned:
            observation = torch.cat([made[name] if name in made else self.flat(name) for name in self._shapes], 1)
            ledger.put(self.tensor, observation)
        else:
            observation = copy_of(self.tensor) if into is None else into[self.out_keys_source[0]].copy_(self.tensor)
        self.store(state, {"observation": observation})
        ledger.commit([observation])
        return state

    def _differentiated(self, state: TensorDictBase) -> bool:
        mounts = (
            mount
            for pipeline in self.pipelines
            for lane in pipeline.lanes
            for mount in lane.sensor.rig.live_mounts or ()
        )
        live = (tensor for mount in mounts for tensor in (mount.pos, mount.quat))
        return differentiated(*self.parameters(), *live, *(state.get(key, None) for key in self.in_keys))

    @property
    def specs(self) -> dict[Key, Spec]:
        return {self.out_keys_source[0]: Spec((self.tensor.shape[1],), torch.float32)}

    @property
    def capabilities(self) -> Capabilities:
        return self.pipelines[0].capabilities  # type: ignore[no-any-return]

    @property
    def spec(self) -> dict[str, Any]:
        """The layout as plain values: each part's name, shape, dtype and settings, in order."""
        settings = {name: self.pipelines[index].spec_of(key) for name, (index, key) in self._sensed.items()}
        parts = {
            name: settings.get(name, {}) | {"shape": shape, "dtype": "float32"} for name, shape in self._shapes.items()
        }
        return specs.plain({"version": specs.VERSION, "order": list(parts), "parts": parts})
