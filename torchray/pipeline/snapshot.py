"""Tells whether a robot's copies of a pipeline's weights are out of date."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from torch.nn import Module

from torchray.errors import TorchrayError
from torchray.sensors.sensor import fingerprint


class Snapshot:
    """The weights of a pipeline's modules, as they were when a robot took its copies of them."""

    def __init__(self, modules: Sequence[Module]) -> None:
        self._modules = modules
        self._taken = self._now()

    def _now(self) -> list[float]:
        weights = (x for module in self._modules for x in (*module.parameters(), *module.buffers()))
        return [fingerprint(x.nan_to_num()) for x in weights if x.numel() and not x.is_meta]

    def check(self) -> None:
        if self._now() != self._taken:
            raise TorchrayError(
                "the pipeline's weights have changed since on_robot() copied them, and the file would have the old "
                "ones; call on_robot() again, after training or loading"
            )


# Apart from the robots, so that a copy or a pickle of one stands on its own.
SNAPSHOTS: WeakKeyDictionary[Module, Snapshot] = WeakKeyDictionary()
