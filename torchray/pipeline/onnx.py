"""The stages and a policy as one ONNX file."""

import copy
import inspect
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from torchray.errors import TorchrayError

Policy = Callable[..., Any]


class _WithPolicy(Module):
    def __init__(self, stages: Any, policy: Policy, own: int, further: Sequence[str]) -> None:
        super().__init__()
        self.stages, self.own, self.further = stages, own, further
        self.by_name = _takes_by_name(policy, len(stages.outputs) - 1, further)
        self.policy = copy.deepcopy(policy).eval() if isinstance(policy, Module) else policy

    def named(self, *tensors: Tensor) -> tuple[dict[str, Tensor], tuple[Tensor, ...]]:
        """The policy's results, and those of the stages."""
        *observations, memory = self.stages(*tensors[: self.own])
        if self.by_name:
            result = self.policy(*observations, **dict(zip(self.further, tensors[self.own :], strict=True)))
        else:
            result = self.policy(*observations, *tensors[self.own :])
        if not isinstance(result, Mapping):
            parts = result if isinstance(result, tuple | list) else [result]
            result = {f"action_{at}" if at else "action": part for at, part in enumerate(parts)}
        if not result or not all(isinstance(part, Tensor) for part in result.values()):
            raise TorchrayError(f"the policy must return a tensor, or a tuple or a dict of them; got {result!r:.200}")
        return dict(result), (*observations, memory)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        actions, rest = self.named(*tensors)
        # An output that is also an input, or another output, would lose its name.
        return (*(action.clone() for action in actions.values()), *rest)


def _takes_by_name(policy: Policy, observations: int, further: Sequence[str]) -> bool:
    """Inputs that are not all named as the policy's parameters go by their order, which no name may contradict."""
    try:
        parameters = inspect.signature(policy.forward if isinstance(policy, Module) else policy).parameters
    except ValueError:  # a function that is built in has none
        return False
    names = list(parameters)[observations:]
    if all(name in names and parameters[name].kind is not inspect.Parameter.POSITIONAL_ONLY for name in further):
        return True
    if any(name in names and names.index(name) != at for at, name in enumerate(further)):
        raise TorchrayError(f"inputs has {list(further)}, and the policy takes {names}; use its names, or its order")
    return False


def save(stages: Any, path: Path, policy: Policy | None, inputs: Mapping[str, Any] | None) -> None:
    module, examples = stages, dict(zip(stages.inputs, stages.example_inputs(), strict=True))
    names = [*stages.inputs, *stages.outputs]
    if policy is None and inputs:
        raise TorchrayError("inputs are a policy's further inputs; give the policy too")
    if policy is not None:
        if not callable(policy):
            raise TorchrayError(f"policy must be a module or a function; got {type(policy).__name__}")
        if not isinstance(inputs, Mapping | None):
            raise TorchrayError("inputs must give an example by name, such as {'proprio': torch.zeros(1, 48)}")
        module = _WithPolicy(stages, policy, len(examples), list(inputs or ())).eval()
        further = {name: _example(name, x, stages.device) for name, x in (inputs or {}).items()}
        try:
            with torch.no_grad():
                actions = module.named(*examples.values(), *further.values())[0]
        except (RuntimeError, TypeError, IndexError) as error:
            call = ", ".join([*stages.outputs[:-1], *further])
            found = [f"{x.dtype} {list(x.shape)}" for x in (*stages(*examples.values())[:-1], *further.values())]
            raise TorchrayError(f"the call policy({call}) fails on {', '.join(found)}: {error}") from error
        names = [*examples, *further, *actions, *stages.outputs]
        if twice := [name for name in names if names.count(name) > 1]:
            raise TorchrayError(f"the file would have two inputs or outputs named {twice[0]!r}; rename the policy's")
        examples |= further
    named = {"input_names": names[: len(examples)], "output_names": names[len(examples) :]}
    with torch.no_grad(), _quiet():
        torch.onnx.export(module, tuple(examples.values()), path, external_data=False, verbose=False, **named)  # type: ignore[arg-type]


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports each constant that it does not fold, and torch's own deprecations."""
    logger = logging.getLogger("onnxscript")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)


def _example(name: str, value: Any, device: torch.device) -> Tensor:
    if not isinstance(value, Tensor | np.ndarray) or not value.ndim or not len(value):
        raise TorchrayError(f"inputs[{name!r}] must be an example of it, such as torch.zeros(1, 48); got {value!r:.60}")
    if value.ndim == 1 and len(value) > 1:
        raise TorchrayError(f"inputs[{name!r}] needs a batch axis first, as [1, {len(value)}]; got [{len(value)}]")
    # One row, so that a batch from training will do.
    return torch.as_tensor(value)[:1].detach().to(device).clone()
