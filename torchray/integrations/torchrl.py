"""Observations from rays, for TorchRL."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchray.clock import TIME_KEYS
from torchray.errors import TorchrayError, UnsupportedError
from torchray.extras import optional
from torchray.integrations.sources import Poses, Source, pipelines_of, pose_reader, producers
from torchray.sensors.sensor import Sensor
from torchray.settings import UPGRADES

if TYPE_CHECKING:
    from torchrl.data import Binary, Unbounded
    from torchrl.envs import Transform
else:
    Binary, Unbounded = optional("torchrl.data").Binary, optional("torchrl.data").Unbounded
    Transform = optional("torchrl.envs").Transform

__all__ = ["RayTransform"]


class RayTransform(Transform):
    """Adds the outputs of `sources`, which are sensors, pipelines or arenas, to an environment's observations.

    `poses` is a backend, or a function that gives a state. Without it, poses are read from the observations.
    Every sensor needs `num_envs`, so that it can keep the frames of some rows while others reset.
    """

    producers: Any  # a ModuleList

    def __init__(self, *sources: Source, poses: Poses | None = None) -> None:
        envs = [_num_envs(sensor) for source in sources for sensor in _sensors(source)]
        self.num_envs = envs[0] if envs else 0
        made = producers(sources, self.num_envs)
        out_keys = [key for producer in made for key in producer.specs]
        for key, count in Counter(out_keys).items():
            if count > 1:
                raise TorchrayError(
                    f"two sources write {key!r}; rename one's output with keys=, or an arena's with key="
                )
        super().__init__(in_keys=[], out_keys=out_keys)
        self.producers = torch.nn.ModuleList(made)
        self._specs = [producer.specs for producer in made]
        self._leases = [producer.lease(self) for producer in made]
        self._steps: Tensor | int = 0
        self._state = None if poses is None else pose_reader(poses, made, self.num_envs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        UPGRADES["transform"](self)

    def transform_observation_spec(self, observation_spec: Any) -> Any:
        batch, device = observation_spec.shape, observation_spec.device
        if batch.numel() != self.num_envs:
            raise TorchrayError(
                f"the environment has batch_size={list(batch)}, so the sensors need num_envs={batch.numel()}; "
                f"they have {self.num_envs}"
            )
        for pipeline in pipelines_of([self]) if self._state is None else ():
            for key in (key for key in pipeline.keys_of("body_pos") if key not in observation_spec.keys(True)):
                raise TorchrayError(
                    f"the environment does not observe {key!r}; give the transform poses=backend, "
                    "or name the observation with the sensor's keys="
                )
        for producer, specs in zip(self.producers, self._specs, strict=True):
            if device is not None and torch.empty(0, device=device).device != producer.device:
                raise TorchrayError(
                    f"the environment is on {device} and a sensor on {producer.device}; move it with .to()"
                )
            for key, (shape, dtype) in specs.items():
                if key in observation_spec.keys(True):
                    raise TorchrayError(f"the environment already observes {key!r}; rename the sensor's with keys=")
                kind = Binary if dtype == torch.bool else Unbounded
                observation_spec[key] = kind(shape=(*batch, *shape), dtype=dtype, device=producer.device)
        return observation_spec

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        # TorchRL would leave the last episode's observations at the root.
        if "_reset" not in self.container.reset_keys:
            raise UnsupportedError('the environment resets only in nested groups; give it a "done" at its root')
        rows = self._rows(tensordict.get("_reset", None))
        return self._sense(tensordict_reset, restarting=rows, stepped=torch.zeros_like(rows))

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        stepped = self._rows(tensordict.get("_step", None))
        restarting = torch.zeros_like(stepped)
        # Such an environment has reset its finished rows within the step, and TorchRL will not call _reset for them.
        if vars(self.container).get("_torchrl_native_autoreset"):
            restarting = self._rows(next_tensordict.get("done"))
        return self._sense(next_tensordict, restarting=restarting, stepped=stepped)

    def _rows(self, mask: Tensor | None) -> Tensor:
        """TorchRL leaves a mask out when it means every row."""
        if mask is None:
            return torch.ones(self.num_envs, dtype=torch.bool, device=self.producers[0].device)
        return mask.reshape(self.num_envs, -1).any(1)

    def _sense(self, observed: TensorDictBase, *, restarting: Tensor, stepped: Tensor) -> TensorDictBase:
        """Rows that neither restart nor have stepped are not cast, and their time stands still."""
        poses = observed.reshape(-1) if self._state is None else self._state()
        self._steps = self._steps + stepped.long()
        for producer, lease, specs in zip(self.producers, self._leases, self._specs, strict=True):
            time = zip(TIME_KEYS, (restarting, self._steps, restarting | stepped), strict=True)
            state = poses.copy().update(
                {key: x.to(producer.device) for name, x in time for key in producer.keys_of(name)}
            )
            # New memory, because a rollout keeps every step's tensors.
            readings = {
                key: torch.empty(self.num_envs, *shape, dtype=dtype, device=producer.device)
                for key, (shape, dtype) in specs.items()
            }
            producer(state, readings, lease=lease)
            for key, reading in readings.items():
                observed.set(key, reading.view((*observed.batch_size, *reading.shape[1:])))
        return observed

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        raise UnsupportedError(
            "a RayTransform follows a live environment, so put it in a TransformedEnv; "
            "to cast from stored poses, call a sensor on them"
        )


def _sensors(source: Any) -> list[Sensor]:
    return [part for part in source.modules() if isinstance(part, Sensor)] if hasattr(source, "modules") else []


def _num_envs(sensor: Sensor) -> int:
    if sensor.num_envs is None:
        raise TorchrayError(
            "TorchRL resets some rows while the others keep their frames, which needs state for each environment; "
            f"give the {type(sensor).__name__} itself num_envs"
        )
    return sensor.num_envs
