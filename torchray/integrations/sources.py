"""What an environment wrapper is given: sensors that keep a row per environment, and where their poses come from."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from tensordict import TensorDictBase

from torchray.backends import Backend
from torchray.errors import TorchrayError
from torchray.pipeline.pipeline import Output, Pipeline
from torchray.runtime.arena import Arena
from torchray.sensors.sensor import Sensor

Source = Sensor | Pipeline | Output | Arena
Poses = Backend | Callable[[], TensorDictBase]


def producers(sources: Iterable[Any], envs: int) -> list[Pipeline | Arena]:
    """Pipelines and arenas, compiled or not, as they are; a bare sensor in a pipeline of its own."""
    made = [Pipeline(source, num_envs=envs) if isinstance(source, Sensor) else source for source in sources]
    if not made:
        raise TorchrayError("there is nothing to observe; give one or more sensors, pipelines or arenas")
    for producer in made:
        if not isinstance(getattr(producer, "_orig_mod", producer), Pipeline | Arena):
            raise TorchrayError(f"expected a sensor, a Pipeline or an Arena; got {type(producer).__name__}")
        if producer.num_envs != envs:
            raise TorchrayError(
                f"a pipeline or arena has num_envs={producer.num_envs}, and the environment {envs}; make them equal"
            )
    run = pipelines_of(made)
    if len(set(run)) < len(run):
        raise TorchrayError("a pipeline is given twice, and would advance twice a step; build a second one")
    return made


def pipelines_of(producers: Iterable[Pipeline | Arena]) -> list[Pipeline]:
    return [part for producer in producers for part in producer.modules() if isinstance(part, Pipeline)]


def pose_reader(poses: Poses, producers: Iterable[Pipeline | Arena], envs: int) -> Callable[[], TensorDictBase]:
    """A function that gives the current state."""
    if isinstance(poses, Backend):
        if poses.num_envs != envs:
            raise TorchrayError(
                f"the backend has {poses.num_envs} environments, and the sensors {envs}; "
                "build it on the simulator that the environment steps, and give the sensors its num_envs"
            )
        return partial(poses.poses, *producers)
    if isinstance(poses, TensorDictBase) or not callable(poses):
        raise TorchrayError(f"poses must be a backend, or a function that gives a state; got {type(poses).__name__}")
    return partial(_checked_state, poses, envs)


def _checked_state(poses: Callable[[], TensorDictBase], envs: int) -> TensorDictBase:
    state = poses()
    if not isinstance(state, TensorDictBase) or state.batch_size != (envs,):
        found = list(state.batch_size) if isinstance(state, TensorDictBase) else type(state).__name__
        raise TorchrayError(f"poses must give a TensorDict with batch_size=[{envs}]; got {found}")
    return state
