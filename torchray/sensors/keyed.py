"""Modules that read and write a TensorDict under keys that can be renamed."""

from collections.abc import Mapping, Sequence

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from torchray import checks
from torchray.contract.protocols import Key as Key
from torchray.errors import TorchrayError
from torchray.module import DeviceModule

Tensors = dict[str, Tensor]
# Keys that a state may leave out.
OPTIONAL = ("reset", "step", "due")


class KeyedModule(DeviceModule, TensorDictModuleBase):
    """`_compute` sees plain tensors under their standard names; `in_keys` and `out_keys` say where they live."""

    def _declare(self, reads: Sequence[str], writes: Sequence[str], keys: Mapping[str, Key] | None) -> None:
        renamed = dict(keys or {})
        for name in renamed:
            checks.choice("a key to rename", name, dict.fromkeys([*reads, *writes, "body_pos", "body_quat"]))
        self._reads, self._writes = tuple(reads), tuple(writes)
        self.in_keys = [renamed.get(name, name) for name in reads]
        self.out_keys = [renamed.get(name, name) for name in writes]
        if len(set(self.out_keys)) < len(writes):
            raise TorchrayError(f"keys sends two outputs to one key: {self.out_keys}")

    def _renames(self) -> dict[str, Key]:
        return dict(zip(self._reads + self._writes, self.in_keys + self.out_keys_source, strict=True))

    def _compute(self, inputs: Tensors, envs: int) -> Tensors:
        raise NotImplementedError

    def _inputs(self, state: TensorDictBase) -> Tensors:
        if not isinstance(state, TensorDictBase):
            raise TorchrayError(f"expected a TensorDict with the keys {self.in_keys}; got {type(state).__name__}")
        batch = state.batch_size
        if len(batch) != 1:
            raise TorchrayError(f"the state needs batch_size=[envs]; got {list(batch)}")
        inputs = {}
        for name, key in zip(self._reads, self.in_keys, strict=True):
            value = state.get(key, None)
            if value is not None:
                inputs[name] = value
            elif name not in OPTIONAL:
                raise TorchrayError(
                    f"the state has no {key!r}; add it, or name another key with keys={{{name!r}: ...}}"
                )
        return inputs

    def forward(self, state: TensorDictBase) -> TensorDictBase:
        """Write the outputs into `state`, and return it."""
        return self._store(state, self._compute(self._inputs(state), state.batch_size[0]))

    def _store(self, state: TensorDictBase, outputs: Tensors) -> TensorDictBase:
        for name, key in zip(self._writes, self.out_keys_source, strict=True):
            if name in outputs:
                state.set(key, outputs[name])
        return state
