"""Observation groups from rays, for rsl_rl."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict
from torch import Tensor

from torchray import checks
from torchray.contract.protocols import Key
from torchray.errors import TorchrayError
from torchray.extras import optional
from torchray.integrations.sources import Poses, Source, pose_reader, producers
from torchray.pipeline.pipeline import Output, Pipeline, only_output

if TYPE_CHECKING:
    from rsl_rl.env import VecEnv
else:
    VecEnv = optional("rsl_rl.env").VecEnv

__all__ = ["RayObservations"]


class RayObservations(VecEnv):
    """Adds a group [envs, n] to `env`'s observations for each of `groups`: a sensor, a pipeline, an arena, or one
    output of a pipeline, such as `pipeline["critic"]`. A pipeline runs once, however many groups it has.

    `poses` is a backend, or a function that gives a state. Groups named in `keep_shape` are not flattened.
    Every other attribute is read from, and written to, `env`.
    """

    def __init__(
        self, env: VecEnv, groups: Mapping[str, Source], *, poses: Poses, keep_shape: Iterable[str] = ()
    ) -> None:
        if not all(hasattr(env, name) for name in ("num_envs", "get_observations", "step")):
            raise TorchrayError(
                f"env must be an rsl_rl VecEnv; got {type(env).__name__}. Apply your simulator's rsl_rl wrapper first"
            )
        if not isinstance(groups, Mapping) or not all(isinstance(name, str) for name in groups):
            raise TorchrayError(f"groups must map names to sensors, such as {{'rays': lidar}}; got {groups!r:.200}")
        pipelines = [group.pipeline for group in groups.values() if isinstance(group, Output)]
        whole = {name: group for name, group in groups.items() if not isinstance(group, Output)}
        made = producers([*whole.values(), *dict.fromkeys(pipelines)], env.num_envs)
        sources = {name: made[list(whole).index(name)] if name in whole else groups[name] for name in groups}
        outputs = {name: _output(source, f"group {name!r}") for name, source in sources.items()}
        if not isinstance(keep_shape, Iterable):
            raise TorchrayError(f"keep_shape must list the names of groups, such as {list(groups)}; got {keep_shape!r}")
        shaped = [keep_shape] if isinstance(keep_shape, str) else keep_shape
        self.__dict__.update(
            _env=env,
            _leases={producer: producer.lease(self) for producer in made},
            _outputs=outputs,
            _shaped={checks.choice("a group in keep_shape", name, groups) for name in shaped},
            _state=pose_reader(poses, made, env.num_envs),
            _latest={},
        )

    def __getattr__(self, name: str) -> Any:
        if "_env" not in vars(self):  # while being copied or unpickled
            raise AttributeError(name)
        return getattr(self._env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # The runner assigns episode_length_buf, to spread the episodes' ends.
        setattr(self._env, name, value)

    def get_observations(self) -> TensorDict:
        """The rays are those of the last step, however often this is called."""
        observations = self._env.get_observations()
        if not self._latest:
            self._sense(None)
        return self._joined(observations)

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        """The environment has already reset the rows that are done, so their reading starts a new history."""
        if not self._latest:
            self.get_observations()
        observations, rewards, dones, extras = self._env.step(actions)
        if extras.get("final_obs") is not None:
            # The poses at which an episode ended are gone, so its last reading stands in for the one there.
            final = {**extras["final_obs"], **self._latest}
            extras = {**extras, "final_obs": TensorDict(final, batch_size=[self._env.num_envs])}
        self._sense(dones.bool())
        return self._joined(observations), rewards, dones, extras

    def reset(self, *args: Any, **kwargs: Any) -> tuple[TensorDict, dict[str, Any]]:
        """For environments with a `reset` of all rows, which gives observations and extras."""
        observations, extras = self._env.reset(*args, **kwargs)
        self._sense(None)
        return self._joined(observations), extras

    def _sense(self, restarting: Tensor | None) -> None:
        state = self._state()
        for producer, lease in self._leases.items():
            keys = {name: key for name, (of, key) in self._outputs.items() if of is producer}
            specs, envs, device = producer.specs, producer.num_envs, producer.device
            # New memory, because the runner stores an observation only after the next step.
            with torch.inference_mode(False):
                readings = {
                    key: torch.empty(envs, *specs[key].shape, dtype=torch.float32, device=device)
                    for key in keys.values()
                }
                groups = {
                    name: readings[key] if name in self._shaped else readings[key].view(envs, -1)
                    for name, key in keys.items()
                }
            reset = torch.ones(envs, dtype=torch.bool, device=device) if restarting is None else restarting.to(device)
            producer(state.copy().update(dict.fromkeys(producer.keys_of("reset"), reset)), readings, lease=lease)
            self._latest.update(groups)

    def _joined(self, observations: TensorDict) -> TensorDict:
        if not isinstance(observations, TensorDict):
            raise TorchrayError(
                f"the environment must give its observations as a TensorDict; got {type(observations).__name__}"
            )
        for name in self._latest.keys() & observations.keys():
            raise TorchrayError(f"the environment already has a group {name!r}; give the sensor's another name")
        # With no device of its own, a TensorDict leaves each group where it is.
        return TensorDict({**observations, **self._latest}, batch_size=observations.batch_size)


def _output(source: Any, what: str) -> tuple[Any, Key]:
    """The producer, compiled or not, and the key."""
    if isinstance(source, Output):
        return source
    plain = getattr(source, "_orig_mod", source)
    return source, only_output(plain, what).key if isinstance(plain, Pipeline) else next(iter(plain.specs))
