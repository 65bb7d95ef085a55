"""What divides a list of stages: by name, and by sensor."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch.nn import Module, Sequential

from torchray.errors import TorchrayError
from torchray.nn.stage import Stage, is_simulated
from torchray.settings import Configured


class _Divider(Configured):
    def forward(self, *arguments: Any) -> Any:
        raise TorchrayError(f"a {type(self).__name__} works only in a Pipeline")


class Branch(_Divider):
    """Gives one reading to several lists of stages. Each one's outputs go under its name: out["actor", "depth"].

    Stages that follow it are added to every branch.
    """

    def __init__(self, *unnamed: Any, **branches: Module | Sequence[Module]) -> None:
        super().__init__()
        if unnamed or not branches:
            raise TorchrayError("give Branch its lists of stages by name, such as Branch(actor=[nn.d435()], critic=[])")
        self.branches = {name: unnested([stages]) for name, stages in branches.items()}


class PerSensor(_Divider):
    """A stage or a list of stages for each of the pipeline's sensors, in their order."""

    def __init__(self, *stages: Module | Sequence[Module]) -> None:
        super().__init__()
        self.lists = stages


def unnested(stages: Iterable[Any]) -> tuple[Module, ...]:
    """Lists, and sequences that hold stages, are opened."""
    found: list[Module] = []
    for stage in stages:
        if not isinstance(stage, Module | list | tuple):
            raise TorchrayError(f"a stage must be an instance of torch.nn.Module; got {stage!r:.200}")
        if isinstance(stage, Module) and "_modules" not in vars(stage):
            raise TorchrayError(f"{type(stage).__name__}.__init__ must start with super().__init__()")
        inner = list(stage.modules())[1:] if isinstance(stage, Module) else []
        ours = [part for part in inner if isinstance(part, Stage | _Divider) or is_simulated(part)]
        if not isinstance(stage, Module) or (type(stage) is Sequential and ours):
            found += unnested(stage)
            continue
        for part in ours:
            if not (
                isinstance(part, Stage) and part.stateless and (isinstance(stage, Stage) or not is_simulated(part))
            ):
                raise TorchrayError(
                    f"{type(part).__name__} inside {type(stage).__name__} would get neither resets nor the valid "
                    "mask; give it to the pipeline directly"
                )
        found.append(stage)
    return tuple(found)
