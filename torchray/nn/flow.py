"""Stages in order, and in branches, bound to the reading that they will get."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleDict, ModuleList

from torchray.clock import State, Tick
from torchray.contract.protocols import Spec
from torchray.errors import TorchrayError
from torchray.ledger import commit, compiles_for_cpu, empty_rows, stored_mask
from torchray.module import BLOCK, DeviceModule, differentiated
from torchray.nn.cloud import SOURCE
from torchray.nn.foreign import Foreign
from torchray.nn.join import Join, PerSensor
from torchray.nn.stage import Stage
from torchray.nn.timing import EveryStep, History, Hold
from torchray.nn.trials import trial
from torchray.nn.values import Flatten
from torchray.reading import SERIAL, Description, Reading
from torchray.settings import Configured, is_ours

# The branches that lead to an output, and then its name.
Path = tuple[str, ...]
# Each block is compiled for itself, so they are larger than eager ones, and grow fourfold before there are more.
COMPILED_BLOCK, COMPILED_BLOCKS = 2**20, 8


class Branch(Configured):
    """Gives one reading to several lists of stages. Each one's outputs go under its name: out["actor", "depth"].

    Stages that follow it are added to every branch.
    """

    def __init__(self, *unnamed: Any, **branches: Module | Sequence[Module]) -> None:
        super().__init__()
        if unnamed or not branches:
            raise TorchrayError("give Branch its lists of stages by name, such as Branch(actor=[nn.d435()], critic=[])")
        self.branches = {name: unnested([stages]) for name, stages in branches.items()}

    def forward(self, *arguments: Any) -> Any:
        raise TorchrayError("a Branch works only in a Pipeline")


def unnested(stages: Iterable[Any]) -> tuple[Module, ...]:
    """Lists, and sequences that hold stages, are opened."""
    found: list[Module] = []
    for stage in stages:
        if isinstance(stage, Module) and "_modules" not in vars(stage):
            raise TorchrayError(f"{type(stage).__name__}.__init__ must start with super().__init__()")
        inner = list(stage.modules())[1:] if isinstance(stage, Module) else []
        ours = [part for part in inner if isinstance(part, Stage | Branch | PerSensor)]
        if isinstance(stage, list | tuple) or (type(stage) is torch.nn.Sequential and ours):
            found += unnested(stage)
        elif not isinstance(stage, Module):
            raise TorchrayError(f"a stage must be an instance of torch.nn.Module; got {stage!r:.200}")
        else:
            for part in ours:
                plain = isinstance(part, Stage) and part.stateless
                if not plain or (is_simulated(part) and not isinstance(stage, Stage)):
                    raise TorchrayError(
                        f"{type(part).__name__} inside {type(stage).__name__} would get neither resets nor the valid "
                        "mask; give it to the pipeline directly"
                    )
            found.append(stage)
    return tuple(found)


def leaves(stages: Sequence[Module], path: Path = ()) -> Iterator[tuple[Path, tuple[Module, ...]]]:
    """Each branch's names, and all the stages from the sensor to its end."""
    for at, stage in enumerate(stages):
        if isinstance(stage, Branch):
            for name, own in stage.branches.items():
                yield from leaves((*stages[:at], *own, *stages[at + 1 :]), (*path, name))
            return
    yield path, tuple(stages)


def is_simulated(stage: Module) -> bool:
    return isinstance(stage, Stage) and stage.simulated


def is_passive(stage: Module) -> bool:
    return isinstance(stage, Stage) and stage.passive


class Settle(Stage):
    """Works out the other outputs, so that later stages carry those and not what they are made from."""

    stateless = passive = True

    def bind(self, description: Description) -> Description:
        return description.settle()

    def step(self, reading: Reading, tick: Tick) -> Reading:
        return reading.settle()


class Flow(DeviceModule):
    """`flat` and sectors as a first output are shorthand for stages, which come after the leading faults."""

    def __init__(
        self,
        stages: Sequence[Module],
        example: Reading,
        envs: int,
        *,
        flat: bool = False,
        holds: bool = False,
        ends: bool = True,
    ) -> None:
        """`example` is a blank frame of one environment. `holds` says that some rows will take no frame.

        At a joining stage, or unless it `ends`, it stops with a reading and has no outputs.
        """
        super().__init__()
        self.to(example.value.device)
        self.stages, self.branches = ModuleDict(), ModuleList()
        self.names: tuple[str, ...] = ()
        self.descriptions: list[Description] = [example.description]
        joined = not ends or all(any(isinstance(stage, Join) for stage in own) for _, own in leaves(stages))
        with torch.no_grad(), torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            for at, stage in enumerate([*stages, None]):
                if isinstance(stage, Branch):
                    self.names, rest = tuple(stage.branches), stages[at + 1 :]
                    for own in stage.branches.values():
                        self.branches.append(Flow((*own, *rest), example, envs, flat=flat, holds=holds))
                    break
                if isinstance(stage, Join) or (stage is None and not ends):
                    break
                shapes = not joined and (stage is None or not is_simulated(stage))
                sectors = shapes and example.description.outputs[0] == "sectors"
                described = example.description
                derived = example.pixels or described.outputs != (described.quantity,)
                if derived and not joined and not described.settled and (sectors or all(map(is_passive, stages[at:]))):
                    example = self._add(Settle(), example, envs)
                if flat and shapes:
                    example, flat = self._add(Flatten(), example, envs), False
                if isinstance(stage, Stage) and stage.follows is not None:
                    example = self._add(EveryStep(), example, envs)
                if stage is not None:
                    example = self._add(stage, example, envs)
                    if holds and getattr([*self.stages.values()][-1], "random", False):
                        example = self._add(Hold(), example, envs)
        self.joined = joined and not self.names
        self.end: Any = example if self.joined else None
        outputs = {} if joined else self._outputs(example)
        self._specs = {name: Spec(tuple(x.shape[1:]), x.dtype) for name, x in outputs.items()}
        if SERIAL in example.frame and not self.names and not joined:
            self.serial = State((), torch.int64).to(self.device)
            self.serial.allocate(envs)
        kinds = [type(stage) for stage in self.stages.values()]
        while kinds and kinds[-1] is Flatten:
            kinds.pop()
        # A final history gathers straight into its destination.
        self._direct = len(kinds) - 1 if kinds[-1:] == [History] and not self.names and not joined else None
        self._runs = _runs([*self.stages.values()])

    def _add(self, module: Module, example: Reading, envs: int) -> Reading:
        if isinstance(module, Stage) and is_ours(type(module)):
            stage = module.unbound()
            described = stage.bind(example.description)
        else:
            stage = Foreign(module)
            described = stage.examine(example)
        stage.to(self.device)
        run = trial(stage, example)
        stage.allocate(envs, example)
        result = run(example)
        # Those with weights are numbered apart, so that a checkpoint's keys outlast a change of noise.
        learned = sum(name.startswith("learned") for name in self.stages)
        self.stages[f"learned{learned}" if stage.state_dict() else f"stage{len(self.stages)}"] = stage
        self.descriptions.append(described.replace(shape=tuple(result.value.shape[1:])))
        return result.replace(description=self.descriptions[-1], tick=None)

    @property
    def specs(self) -> dict[Path, Spec]:
        if not self.names:
            return {(name,): spec for name, spec in self._specs.items()}
        pairs = zip(self.names, self.branches, strict=True)
        return {(name, *path): spec for name, branch in pairs for path, spec in branch.specs.items()}  # type: ignore[operator,union-attr]

    def ends(self) -> dict[Path, Reading]:
        """A blank reading, as each joining stage gets it."""
        pairs = zip(self.names, self.branches, strict=True)
        found = {(name, *path): end for name, branch in pairs for path, end in branch.ends().items()}  # type: ignore[operator]
        return {(): self.end} if self.joined else found

    def forward(self, reading: Reading, into: Mapping[Path, Tensor] | None = None, done: int = 0) -> dict[Path, Any]:
        """With `into`, only the outputs that it has a tensor for are made, and in those.

        A branch that stops at a joining stage gives its reading. `done` stages are behind the reading already.
        """
        stages: list[Any] = list(self.stages.values()) if self._runs else []
        first = self.descriptions[-1].outputs[0]
        for start, stop in self._runs:
            if start < done:
                continue
            if start == self._direct and into is not None:
                targets = {"value" if name == first else name: target for (name,), target in into.items()}
                reading = self._through(stages, start, stop, reading.replace(tick=reading.tick._replace(into=targets)))
            elif stages[start].stateless and _blocks(reading) > 1:
                reading = self._by_blocks(stages, start, stop, reading)
            else:
                reading = self._through(stages, start, stop, reading)
        if self.names:
            outputs = {}
            for name, branch in zip(self.names, self.branches, strict=True):
                own = None if into is None else {path[1:]: x for path, x in into.items() if path[0] == name}
                outputs.update({(name, *path): x for path, x in branch(reading, own).items()})
            return outputs
        if self.joined:
            return {(): reading}
        named = self._outputs(reading)
        if into is None:
            return {(name,): output for name, output in named.items()}
        for (name,), target in into.items():
            if self._direct is None or name == "fresh":
                target.copy_(named[name])
        return dict(into)

    def through_first(self, count: int, reading: Reading) -> Reading:
        stages: list[Any] = list(self.stages.values())
        return self._through(stages, 0, count, reading)

    def _through(self, stages: Sequence[Stage], start: int, stop: int, reading: Reading) -> Reading:
        for at in range(start, stop):
            result = stages[at].step(reading, reading.tick)
            stored = stages[at].passive or stages[at].stores_mask or result.valid is reading.valid
            valid = result.valid if stored else stored_mask(result.valid)
            reading = result.replace(valid=valid, description=self.descriptions[at + 1])
        return reading

    def _by_blocks(self, stages: Sequence[Stage], start: int, stop: int, reading: Reading) -> Reading:
        """The same result, from a few environments at a time."""
        if all(type(stage) in (Settle, Flatten) for stage in stages[start:stop]):
            return self._through(stages, start, stop, reading)
        envs, tick = len(reading.value), reading.tick
        wholes: list[Tensor] = []
        size, draws = -(-envs // _blocks(reading)), any(s.simulated for s in stages[start:stop])
        for first in range(0, envs, size):
            rows = slice(first, first + size)
            own = tick._replace(dice=tick.dice.of_rows(rows)) if draws else tick
            block = reading.replace(value=reading.value[rows], valid=reading.valid[rows], tick=own)
            block = self._through(stages, start, stop, block)
            wholes = wholes or [empty_rows(x, envs) for x in block[:2]]
            if compiles_for_cpu(block.value) and not differentiated(block.value):
                # Inductor would make an assignment into a buffer of its own.
                commit([whole[rows] for whole in wholes], [block.value, block.valid], [])
            else:
                wholes[0][rows], wholes[1][rows] = block.value, block.valid
        tick.dice.used = own.dice.used
        return block.replace(value=wholes[0], valid=wholes[1], tick=tick)

    def _outputs(self, reading: Reading) -> dict[str, Tensor]:
        first, *others = reading.description.outputs
        outputs = {first: reading.value, **{name: reading.frame[name] for name in others if name in reading.frame}}
        if reading.description.sources:
            # Until here, a cloud's coordinates lie in three planes.
            outputs = {name: x.contiguous() for name, x in outputs.items()}
        if SERIAL in reading.frame:
            outputs["fresh"] = self._fresh(reading.frame[SERIAL], reading.tick)
        return outputs | {"valid": reading.valid}

    def _fresh(self, serial: Tensor, tick: Tick | None) -> Tensor:
        """Whether the newest frame is another than at the step before."""
        if tick is None:
            return torch.ones_like(serial, dtype=torch.bool)
        steps = tick.by_steps()
        return steps.recall(self.serial, -1) != steps.keep(self.serial, serial)


def _runs(stages: Sequence[Any]) -> tuple[tuple[int, int], ...]:
    """Where each stateful stage, and each run of stateless ones, starts and stops."""
    starts = [at for at, stage in enumerate(stages) if not (at and stage.stateless and stages[at - 1].stateless)]
    return tuple(zip(starts, [*starts[1:], len(stages)], strict=False))


def _blocks(reading: Reading) -> int:
    """In how many parts stateless stages take the environments.

    Eagerly, their temporaries then stay in the cache. Compiled, they stay too small to be mapped afresh at each step.
    """
    value, alone = reading.value, len(reading.description.outputs) == 1 and not reading.pixels
    if reading.tick is None or not alone or SOURCE in reading.frame:
        return 1
    if not value.is_cpu or not reading.tick.ledger.simulated or differentiated(value):
        return 1
    if not torch.compiler.is_compiling():
        return value.numel() // BLOCK
    small = value.numel() // COMPILED_BLOCK
    return min(small, max(COMPILED_BLOCKS, small // 4)) if compiles_for_cpu(value) else 1
