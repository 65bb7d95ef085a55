"""The pipeline behind an observation term, for frameworks whose scene exists only after their configuration."""

import pkgutil
from collections.abc import Callable

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchray.contract.protocols import Key
from torchray.errors import TorchrayError
from torchray.pipeline.pipeline import Pipeline
from torchray.scene import Scene
from torchray.sensors.sensor import Sensor

# A function of the scene and the number of environments, or its name as "package.module:function".
Make = Callable[[Scene, int], Sensor | Pipeline] | str


def make_pipeline(make: Make, scene: Scene, envs: int, device: torch.device) -> Pipeline:
    """A bare sensor gets a pipeline of its own."""
    function = pkgutil.resolve_name(make) if isinstance(make, str) else make
    if isinstance(function, torch.nn.Module) or not callable(function):
        raise TorchrayError(
            f"make must be a function (scene, num_envs) that builds the sensor; got {type(function).__name__}"
        )
    made = function(scene, envs)
    pipeline = Pipeline(made, num_envs=envs) if isinstance(made, Sensor) else made
    if not isinstance(pipeline, Pipeline):
        raise TorchrayError(
            f"make must return a sensor or a Pipeline; got {type(made).__name__}. "
            "To compile a pipeline, call its compile() and return it"
        )
    if pipeline.num_envs != envs:
        raise TorchrayError(f"the pipeline has num_envs={pipeline.num_envs}; give it the {envs} that make receives")
    return pipeline.to(device)


def output_key(pipeline: Pipeline, key: Key | None) -> Key:
    """By default the first output; for a branch's name, its first."""
    return next(iter(pipeline.specs)) if key is None else pipeline[key].key


@torch.no_grad()
def read(pipeline: Pipeline, step: int, **inputs: Tensor) -> TensorDictBase:
    """The outputs alone. `inputs` have their standard names, whatever keys the pipeline gives them."""
    envs, device = pipeline.num_envs, pipeline.device
    state = TensorDict(batch_size=[envs])
    for name, value in (inputs | {"step": torch.full((envs,), step, device=device)}).items():
        state.update(dict.fromkeys(pipeline.keys_of(name), value))
    # Resets come through reset() here, so a key of another name for them has nothing to say.
    for key in pipeline.keys_of("reset"):
        if key != "reset" and "reset" not in inputs:
            state.set(key, torch.zeros(envs, dtype=torch.bool, device=device))
    outputs: TensorDictBase = pipeline(state).select(*pipeline.out_keys)
    return outputs
