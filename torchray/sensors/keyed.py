"""Modules that read and write a TensorDict under keys that can be renamed."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from torchray import checks
from torchray.clock import TIME_KEYS
from torchray.contract.protocols import Key as Key
from torchray.errors import TorchrayError
from torchray.settings import Configured
from torchray.world import joining

Tensors = dict[str, Tensor]
MASKS = ("fresh", "valid")


def checked_key(key: Any) -> Key:
    if isinstance(key, tuple | list) and key:
        parts = [part for item in map(checked_key, key) for part in as_tuple(item)]
        return tuple(parts) if len(parts) > 1 else parts[0]
    if not isinstance(key, str):
        raise TorchrayError(f"a key is a string, or a tuple of strings for a nested one; got {key!r:.200}")
    return key


def as_tuple(key: Key) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else key


def checked_keys(keys: Mapping[str, Key] | None) -> dict[str, Key]:
    """Renames, as a user gave them."""
    if not isinstance(keys, Mapping | None):
        raise TorchrayError(f"keys must map names to keys, such as {{'depth': 'front'}}; got {keys!r:.200}")
    return {name: checked_key(key) for name, key in (keys or {}).items()}


def check_known(keys: Mapping[str, Key], names: Iterable[str]) -> None:
    known = dict.fromkeys([*names, "body_pos", "body_quat"])
    for name in keys:
        checks.choice("a key to rename", name, known)


def renamed(names: Sequence[str], keys: Mapping[str, Key]) -> dict[str, Key]:
    """The key of each name. Unless they are renamed themselves, the masks follow the first."""
    if names and names[0] in keys:
        *nest, last = as_tuple(keys[names[0]])
        keys = {
            **{mask: checked_key([*nest, mask if last == names[0] else f"{last}_{mask}"]) for mask in MASKS},
            **keys,
        }
    return {name: keys.get(name, name) for name in names}


def _entries(state: TensorDictBase) -> Any:
    """Those at its top, as a dict if it holds them ready: making that costs less than two of its own `get`s."""
    return dict(state.items()) if type(state) is TensorDict and not torch.compiler.is_compiling() else state


class KeyedModule(Configured, TensorDictModuleBase):
    """The work is done on plain tensors under their standard names; `in_keys` and `out_keys` say where they live."""

    def declare(self, reads: Sequence[Mapping[str, Key]], writes: Mapping[Any, Key]) -> None:
        """`reads` has the keys of each of its sources."""
        self.in_keys = list(dict.fromkeys(key for keys in reads for key in keys.values()))
        self._reads = tuple({name: self.in_keys.index(key) for name, key in keys.items()} for keys in reads)
        self._writes, taken = tuple(writes), [as_tuple(key) for key in self.in_keys]
        for key in map(as_tuple, writes.values()):
            for other in taken:
                if key[: len(other)] == other[: len(key)]:
                    raise TorchrayError(
                        f"two things would be kept under the key {checked_key(min(key, other, key=len))!r}; "
                        "give a sensor's first output another key, as keys={'depth': ('front', 'depth')}, "
                        "and its mask follows"
                    )
            taken.append(key)
        self.out_keys = list(writes.values())

    def declare_names(self, reads: Sequence[str], writes: Sequence[str], keys: Mapping[str, Key] | None) -> None:
        """For a module of one source, whose keys are these names unless they are renamed."""
        self._asked = checked_keys(keys)
        check_known(self._asked, (*reads, *writes))
        self.declare([renamed(reads, self._asked)], renamed(writes, self._asked))
        self._declared = self.reads() | self.writes

    def renames(self) -> dict[str, Key]:
        """Those that were asked for, at construction or since."""
        now = self.reads() | self.writes
        return self._asked | {name: key for name, key in now.items() if key != self._declared[name]}

    def reads(self, source: int = 0) -> dict[str, Key]:
        return {name: self.in_keys[index] for name, index in self._reads[source].items()}

    @property
    def writes(self) -> dict[Any, Key]:
        return dict(zip(self._writes, self.out_keys_source, strict=True))

    def keys_of(self, name: str) -> list[Key]:
        """Wherever it looks for this input."""
        return list(dict.fromkeys(self.in_keys[reads[name]] for reads in self._reads if name in reads))

    def inputs(self, state: TensorDictBase, source: int = 0, only: Sequence[str] | None = None) -> Tensors:
        if not isinstance(state, TensorDictBase):
            raise TorchrayError(f"expected a TensorDict with the keys {self.in_keys}; got {type(state).__name__}")
        if len(state.batch_size) != 1:
            raise TorchrayError(f"the state needs batch_size=[envs]; got {list(state.batch_size)}")
        inputs, keys, reads, entries = {}, self.in_keys, self._reads[source], _entries(state)
        for name, index in reads.items():
            if only is not None and name not in only:
                continue
            key = keys[index]
            value = entries.get(key, None) if isinstance(key, str) else state.get(key, None)
            if value is not None:
                inputs[name] = value
            # A key of time may be left out, unless it was asked for by name.
            elif name not in TIME_KEYS or key != name:
                raise TorchrayError(
                    f"the state has no {key!r}; add it, or name another key with keys={{{name!r}: ...}}"
                )
        if only is None or "body_pos" in only:
            key = keys[reads["body_pos"]] if "body_pos" in reads else "body_pos"
            inputs |= joining.marks(entries if isinstance(key, str) or len(key) == 1 else _entries(state.get(key[:-1])))
        return inputs

    def store(self, state: TensorDictBase, outputs: Mapping[Any, Tensor]) -> TensorDictBase:
        for name, key in zip(self._writes, self.out_keys_source, strict=True):
            if name in outputs:
                state.set(key, outputs[name])
        return state

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"keys": (self.in_keys, self.out_keys_source, self.out_keys)}

    def restore(self, stored: Mapping[str, Any]) -> None:
        super().restore(stored)
        self.in_keys, self.out_keys, selected = stored["keys"]
        if selected != self.out_keys:
            self.select_out_keys(*selected)
