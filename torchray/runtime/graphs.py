"""`capture`: a whole step as one CUDA graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn import Module

from torchray import refusals
from torchray.errors import TorchrayError, UnsupportedError
from torchray.world import joining

Step = Callable[[], Any]
# Kernels compile and libraries pick their algorithms in these, which a capture does not allow.
WARM_UP_STEPS = 3


def capture(step: Module, state: TensorDictBase) -> "CapturedStep":
    """Record `step(state)`, a module that holds the sensors, the arena and the policy, to replay on new states.

    The example `state` fixes the keys and shapes, so give it "reset" if later ones will have it. Capturing advances
    no history. There are no gradients, and each replay overwrites the outputs of the last.
    """
    if not isinstance(step, Module) or not isinstance(state, TensorDictBase):
        raise TorchrayError(
            f"capture takes an nn.Module and a TensorDict; got {type(step).__name__} and {type(state).__name__}"
        )
    devices: set[Any] = {tensor.device for tensor in state.values(True, True)}
    if [device.type for device in devices] != ["cuda"]:
        raise UnsupportedError(
            f"a CUDA graph needs its whole state on one CUDA device, not on {sorted(map(str, devices))}; "
            "on the CPU use torch.compile"
        )
    with torch.cuda.device(*devices):
        return CapturedStep(step, state, _record_on_cuda)


def _record_on_cuda(run: Step) -> Step:
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(WARM_UP_STEPS):
            run()
    torch.cuda.current_stream().wait_stream(side)
    # Torch's own stream for captures is on whichever device the process first captured on.
    with torch.cuda.graph(graph, stream=side):
        outputs = run()

    def replay() -> Any:
        graph.replay()
        return outputs

    return replay


class CapturedStep:
    """Call it with a state like the example. It copies that into the graph's inputs, and replays."""

    def __init__(self, step: Module, state: TensorDictBase, record: Callable[[Step], Step]) -> None:
        with torch.inference_mode(False), torch.no_grad():
            inputs = state.clone()
            self._inputs = dict(inputs.items(True, True))
            with _undone(step):
                self._replay = record(lambda: step(inputs.copy()))
        # The graph holds bare addresses.
        self._kept = step, _tensors_of(step)
        self._reads = {key for module in step.modules() for key in getattr(module, "in_keys", ())}
        self._reads -= {key for module in step.modules() for key in getattr(module, "out_keys", ())}

    def __call__(self, state: TensorDictBase) -> Any:
        refusals.raise_any()
        worlds = {key for key in state.keys(True, True) if joining.is_key(key if isinstance(key, str) else key[-1])}
        for key in (self._reads | worlds) - self._inputs.keys():
            if state.get(key, None) is not None:
                raise TorchrayError(
                    f"the graph would ignore {key!r}, which the example lacked; capture with a state that has it"
                )
        values = [state.get(key, None) for key in self._inputs]
        for (key, recorded), value in zip(self._inputs.items(), values, strict=True):
            if _kind(value) != _kind(recorded):
                raise TorchrayError(f"the graph was captured with {key!r} as {_kind(recorded)}; got {_kind(value)}")
        with torch.no_grad():
            for recorded, value in zip(self._inputs.values(), values, strict=True):
                recorded.copy_(value)
        return self._replay()


def _kind(tensor: Any) -> str:
    return "nothing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"


def _tensors_of(step: Module) -> list[Tensor]:
    attributes = (value for module in step.modules() for value in vars(module).values() if isinstance(value, Tensor))
    return [*attributes, *step.buffers()]


@contextmanager
def _undone(step: Module) -> Iterator[None]:
    """Puts back whatever trial steps change: histories, clocks and running statistics."""
    before = [(tensor, tensor._version, tensor.clone()) for tensor in _tensors_of(step) if not tensor.is_inference()]  # noqa: SLF001
    try:
        yield
    finally:
        for tensor, version, values in before:
            if tensor._version != version or not torch.equal(tensor, values):  # noqa: SLF001
                tensor.copy_(values)
