"""Orders of stages that could be pickled in format 1, and are refused now."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.nn import Module

from torchray.clock import Tick
from torchray.errors import TorchrayError
from torchray.module import by_row
from torchray.nn.stage import Stage, is_simulated, plain_attributes
from torchray.nn.timing import History
from torchray.nn.values import Normalize
from torchray.reading import Description, Reading, axes_of


class Unchecked(Stage):
    """Applies `module` as it was then: to the first output and its mask alone, whatever their unit and their axes.

    `miss` is what a lost return reads. Pickles and configs name this class, so it keeps its name and its module.
    """

    def __init__(self, module: Module, *, miss: float) -> None:
        super().__init__()
        self.module, self.miss = module, miss
        vars(self)["simulated"] = is_simulated(module)

    def spec(self) -> dict[str, Any]:
        return {"type": type(self.module).__name__, **plain_attributes(self.module)}

    def bind(self, description: Description) -> Description:
        settled = description.settle()
        if isinstance(self.module, Stage):
            return settled
        # Only a trial tells how many axes a plain module leaves. Its errors are reported by the flow's own trial.
        with suppress(RuntimeError, TypeError, IndexError):
            blank = torch.zeros(1, *description.shape, device=self.device)
            settled = settled.replace(axes=axes_of(copy.deepcopy(self.module).eval()(blank).shape[1:]))
        return settled.replace(unit=None)

    def step(self, reading: Reading, tick: Tick) -> Reading:
        reading = reading.settle()
        if isinstance(self.module, Stage):
            return self.module.step(reading.replace(description=reading.description.replace(miss=self.miss)), tick)
        value, valid = self.module(reading.value.clone()), reading.valid
        if value.shape != reading.value.shape:
            valid = by_row(valid.flatten(1).any(1), value).expand(value.shape).clone()
        return reading.replace(value=value, valid=valid)


def admitted(stages: Sequence[Module], miss: float, build: Callable[[Sequence[Module]], object]) -> Sequence[Module]:
    """The stages, with each one that `build` refuses made `Unchecked`. `miss` is that of the first output."""
    kept: list[Module] = []
    for stage in stages:
        unchecked = Unchecked(stage, miss=miss)
        choices = [[*kept, stage], [*kept, unchecked]]
        # A history merged its frames with the first axis of anything that had three, and a module may rely on that.
        for at in (at + 1 for at, earlier in enumerate(kept) if isinstance(earlier, History)):
            merged = [*kept[:at], Unchecked(torch.nn.Flatten(1, 2), miss=miss), *kept[at:]]
            choices += [[*merged, stage], [*merged, unchecked]]
        kept = next((choice for choice in choices if _builds(build, choice)), choices[0])
        if isinstance(stage, Normalize):
            miss = float(stage.forward(torch.tensor([[miss]])))
    return kept


def _builds(build: Callable[[Sequence[Module]], object], stages: Sequence[Module]) -> bool:
    try:
        build(stages)
    except TorchrayError:
        return False
    return True
