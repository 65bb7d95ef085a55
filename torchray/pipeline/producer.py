"""What a pipeline and an arena share: one runner at a time, and settings that travel with checkpoints."""

import json
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchray.errors import TorchrayError
from torchray.pipeline import specs
from torchray.sensors.keyed import KeyedModule
from torchray.settings import UPGRADES


class Lease:
    """The right to step a producer. It ends with its holder, or when something else takes the producer."""

    def __init__(self, holder: object | None) -> None:
        self.name, self.held, self.superseded = type(holder).__name__, holder is not None, ""
        self._holder = id(holder)
        if holder is not None:
            weakref.finalize(holder, setattr, self, "held", False)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Lease":
        """A copy of the producer is free, unless its holder is copied with it."""
        return Lease(memo.get(self._holder) if self.held else None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, (None,)


class Producer(KeyedModule):
    def __init__(self) -> None:
        super().__init__()
        self._lease = Lease(None)

    def lease(self, holder: object) -> Lease:
        """From now on only the holder steps it, since a second caller would push frames into its history."""
        self._lease.superseded = type(holder).__name__
        self._lease = Lease(holder)
        return self._lease

    def check_caller(self, lease: Lease | None) -> None:
        if lease is not None and lease.superseded:
            raise TorchrayError(
                f"this {lease.name}'s {type(self).__name__} has since been given to another {lease.superseded}, "
                "and both would advance it; give each its own, or one of them both outputs"
            )
        if lease is None and self._lease.held:
            raise TorchrayError(
                f"this {type(self).__name__} is run by the {self._lease.name} that it was given to, and another call "
                "would advance it twice; call that, or use a copy.deepcopy of this"
            )

    @property
    def spec(self) -> dict[str, Any]:
        raise NotImplementedError

    def check_spec(self, spec: Mapping[str, Any]) -> None:
        """Raise, with every difference, unless a saved `spec` is this one's."""
        specs.check(spec, self.spec)

    def get_extra_state(self) -> Tensor:
        """As the bytes of JSON, because code that handles checkpoints expects tensors."""
        return torch.tensor(list(json.dumps(self.spec).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        try:
            spec = json.loads(bytes(state.byte().tolist()))
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise TorchrayError(f"the spec in this checkpoint is damaged ({error!r:.200})") from None
        self.check_spec(spec)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        UPGRADES["checkpoint"](self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *arguments)
