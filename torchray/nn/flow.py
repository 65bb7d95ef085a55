"""Stages in order, bound to the reading that they will get."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

from torch import Tensor
from torch.nn import Module, ModuleDict

from torchray.clock import Tick
from torchray.contract.protocols import Spec
from torchray.errors import TorchrayError
from torchray.ledger import stored_mask
from torchray.module import DeviceModule
from torchray.nn import blocks
from torchray.nn.foreign import Foreign
from torchray.nn.stage import Stage, is_passive, is_simulated
from torchray.nn.timing import EveryStep, Fresh, History, Hold, Latency
from torchray.nn.trials import trial, trying
from torchray.nn.values import Flatten, Settle
from torchray.reading import SERIAL, Reading
from torchray.settings import is_ours

LeadsTo = Literal["outputs", "branches", "join"]


class Flow(DeviceModule):
    """`example` is a blank frame of one environment, and `end` what the stages make of it.

    `holds` says that some rows will take no frame.
    """

    def __init__(
        self, stages: Sequence[Module], example: Reading, envs: int, holds: bool = False, leads_to: LeadsTo = "outputs"
    ) -> None:
        super().__init__()
        self.to(example.value.device)
        self.stages, self.end, self.descriptions, self.holds = ModuleDict(), example, [example.description], holds
        with trying(self.device):
            for at in range(len(stages) + (leads_to == "outputs")):
                for stage in (*self._implied(stages[at:], leads_to), *stages[at : at + 1]):
                    self.holds |= isinstance(stage, Latency) and stage.in_steps
                    if self._add(stage, envs).unsteady and self.holds:
                        self._add(Hold(), envs)
        self.specs = {name: Spec(tuple(x.shape[1:]), x.dtype) for name, x in _named(self.end).items()}
        bound: list[Any] = list(self.stages.values())
        costly = [at for at, stage in enumerate(bound) if type(stage) not in (Settle, Flatten, Fresh)]
        # A final history gathers straight into its destination.
        self._direct = costly[-1] if costly and type(bound[costly[-1]]) is History else None
        # Each stateful stage, and each run of stateless ones; and whether that is worth taking in blocks.
        starts = [at for at, stage in enumerate(bound) if not (at and stage.stateless and bound[at - 1].stateless)]
        runs = map(range, starts, [*starts[1:], len(bound)])
        self._runs = [(run.start, run.stop, bound[run.start].stateless and bool({*run} & {*costly})) for run in runs]

    def _implied(self, rest: Sequence[Module], leads_to: LeadsTo) -> list[Stage]:
        """What comes before the `rest`. Sectors and `flat` are shorthand for stages after the leading faults."""
        described, implied = self.end.description, list[Stage]()
        shaped = leads_to != "join" and not (rest and is_simulated(rest[0]))
        done = (leads_to == "outputs" and all(map(is_passive, rest))) or (shaped and described.outputs[0] == "sectors")
        if done and not described.settled and (self.end.pixels or described.outputs != (described.quantity,)):
            implied.append(Settle())
        if shaped and described.flat:
            implied.append(Flatten())
        if rest and isinstance(rest[0], Stage) and rest[0].follows is not None:
            implied.append(EveryStep())
        return implied if rest or SERIAL not in self.end.frame else [*implied, Fresh()]

    def _add(self, module: Module, envs: int) -> Stage:
        if isinstance(module, Stage) and is_ours(type(module)):
            stage = module.unbound()
            described = stage.bind(self.end.description)
        else:
            stage = Foreign(module)
            described = stage.examine(self.end)
        run = trial(stage.to(self.device), self.end)
        stage.allocate(envs, self.end)
        result = run(self.end)
        reshapes = is_simulated(module) and result.value.shape != self.end.value.shape
        # A plain module is given the first output, which may have another shape than the measurement.
        if reshapes and result.value.shape != self.end.settle().value.shape:
            raise TorchrayError(
                f"{type(module).__name__} is simulated, so the robot leaves it out, but it changes the shape "
                f"{list(self.end.value.shape[1:])} to {list(result.value.shape[1:])}; do that in a stage of its own"
            )
        # Those with weights are numbered apart, so that a checkpoint's keys outlast a change of noise.
        kind = "stage" if not stage.state_dict() else "simulated" if is_simulated(module) else "learned"
        self.stages[f"{kind}{sum(name.startswith(kind) for name in self.stages)}"] = stage
        self.descriptions.append(described.replace(shape=tuple(result.value.shape[1:])))
        self.end = result.replace(description=self.descriptions[-1], tick=None)
        return stage

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Simulated stages may come and go between training and evaluation."""
        own, simulated = self.state_dict(prefix=prefix), f"{prefix}stages.simulated"
        for key in [key for key in {*state_dict, *own} if key.startswith(simulated)]:
            if key in own:
                state_dict.setdefault(key, own[key])
            else:
                del state_dict[key]
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def forward(self, reading: Reading, into: Mapping[str, Tensor] | None = None) -> Reading:
        stages = list(self.stages.values()) if self._runs else []
        for start, stop, divisible in self._runs:
            tick = reading.tick._replace(into=into) if into is not None and start == self._direct else reading.tick
            if divisible and (size := blocks.rows_at_once(reading)):
                reading = blocks.in_blocks(partial(self._through, stages, start, stop), [reading], tick, size)
            else:
                reading = self._through(stages, start, stop, tick, reading)
        return reading

    def _through(self, stages: Sequence[Any], start: int, stop: int, tick: Tick, reading: Reading) -> Reading:
        reading = reading if tick is reading.tick else reading.replace(tick=tick)
        for at in range(start, stop):
            result = stages[at].step(reading, reading.tick)
            stored = stages[at].passive or stages[at].stores_mask or result.valid is reading.valid
            valid = result.valid if stored else stored_mask(result.valid)
            reading = result.replace(valid=valid, description=self.descriptions[at + 1])
        return reading

    def outputs(self, reading: Reading, into: Mapping[str, Tensor] | None = None) -> Mapping[str, Tensor]:
        """With `into`, only those that it has a tensor for are made, and in those."""
        if into is None:
            return _named(self.forward(reading))
        first = self.descriptions[-1].outputs[0]
        named = _named(self.forward(reading, {"value" if name == first else name: x for name, x in into.items()}))
        for name, target in into.items():
            if self._direct is None or name == "fresh":
                target.copy_(named[name])
        return into


def _named(reading: Reading) -> dict[str, Tensor]:
    first, *others = *reading.description.outputs, "fresh"
    named = {first: reading.value, **{name: reading.frame[name] for name in others if name in reading.frame}}
    if reading.description.sources:
        # Until here, a cloud's coordinates lie in three planes.
        named = {name: x.contiguous() for name, x in named.items()}
    return named | {"valid": reading.valid}
