"""Where a pipeline's sensors meet: a joining stage, and the stages after it."""

import copy
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import Module

from torchray.clock import Clock, Tick
from torchray.errors import TorchrayError
from torchray.ledger import Ledger
from torchray.module import DeviceModule
from torchray.nn import cloud
from torchray.nn.flow import Branch, Flow, Path, leaves, unnested
from torchray.nn.join import BODY, Join, PerSensor
from torchray.nn.stage import Stage
from torchray.pipeline import blocks
from torchray.reading import POSE, SERIAL, Reading

Body = str | int


def spelt_out(stages: Sequence[Module], sensor: int, sensors: int, joined: bool = False) -> tuple[Module, ...]:
    """One sensor's: with its part of each `PerSensor`, and with the stages that others imply."""
    found: list[Module] = []
    for at, stage in enumerate(stages):
        name, rest = type(stage).__name__, stages[at + 1 :]
        if isinstance(stage, Branch):
            branches = {key: spelt_out((*own, *rest), sensor, sensors, joined) for key, own in stage.branches.items()}
            return (*found, Branch(**branches))
        if joined and isinstance(stage, Join | PerSensor):
            raise TorchrayError(f"{name} takes each sensor's reading, but an earlier stage has joined them")
        if isinstance(stage, PerSensor):
            return (*found, *spelt_out((*_part_of(stage, sensor, sensors), *rest), sensor, sensors))
        if isinstance(stage, Stage) and not joined:
            found += spelt_out(unnested(stage.preceded_by()), sensor, sensors)
            joined = any(isinstance(part, Join) for part in (*found, stage))
            if stage.follows is not None and not joined:
                raise TorchrayError(f"{name} follows a body, so it must come after a joining stage such as nn.Points")
        found.append(stage)
    return tuple(found)


def _part_of(stage: PerSensor, sensor: int, sensors: int) -> tuple[Module, ...]:
    if len(stage.lists) != sensors:
        raise TorchrayError(
            f"PerSensor has {len(stage.lists)} arguments, and the pipeline {sensors} sensors; "
            "give it a list of stages for each, such as PerSensor([nn.d435(), nn.Latency(1)], [])"
        )
    own = unnested([stage.lists[sensor]])
    if any(isinstance(part, Join) for _, every in leaves(spelt_out(own, sensor, sensors)) for part in every):
        raise TorchrayError("a stage that joins the sensors is for all of them; put it after the PerSensor")
    return own


def joins(stages: Sequence[Module], path: Path = ()) -> dict[Path, tuple[Sequence[Module], Sequence[Module]]]:
    """Of stages that are spelt out: by branch, those before each joining stage, and those from it on."""
    for at, stage in enumerate(stages):
        if isinstance(stage, Join):
            return {path: (stages[:at], stages[at:])}
        if isinstance(stage, Branch):
            found = (joins((*stages[:at], *own), (*path, name)) for name, own in stage.branches.items())
            return {key: parts for branch in found for key, parts in branch.items()}
    return {}


def captured(stages: Sequence[Module]) -> tuple[Body, ...]:
    """The bodies whose poses travel with each sensor's frames."""
    bodies = (stage.body for _, own in leaves(stages) for stage in own if isinstance(stage, Join))
    return tuple(dict.fromkeys(body for body in bodies if body is not None))


def followed(stages: Sequence[Module]) -> tuple[Body, ...]:
    bodies = (stage.follows for _, own in leaves(stages) for stage in own if isinstance(stage, Stage))
    return tuple(dict.fromkeys(body for body in bodies if body is not None))


class Joint(DeviceModule):
    def __init__(
        self,
        stages: Sequence[Module],
        examples: Sequence[Reading],
        rays: Sequence[Mapping[str, Tensor]],
        bodies: Sequence[Body],
        envs: int,
        *,
        posed: bool = True,
    ) -> None:
        """For each sensor, a blank reading and those of its rays that never change. `bodies` are the `captured`.

        Unless `posed`, the sensors' poses are not in the world, and the result has none.
        """
        super().__init__()
        self._posed = posed
        self.to(examples[0].value.device)
        first, *rest = stages
        assert isinstance(first, Join)
        self.stage, name = first.unbound().to(self.device), type(first).__name__
        self._body = None if first.body is None else f"{BODY}{list(bodies).index(first.body)}"
        self._rays = tuple(tuple(own) for own in rays)
        vars(self).update({f"{key}{at}": self.own(x) for at, own in enumerate(rays) for key, x in own.items()})
        described = self.stage.bind_all([example.description for example in examples])
        twin = copy.deepcopy(self.stage)
        twin.allocate(1, examples[0])
        with torch.no_grad(), torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            example = self._joined(twin, examples, Clock(1).to(self.device)(1, {}, Ledger()))
        if missing := [output for output in described.outputs[1:] if output not in example.frame]:
            raise TorchrayError(f"{name}.bind_all names the outputs {missing}, which its reading's frame lacks")
        sources = example.frame[cloud.NUMBERS].shape[1] if cloud.NUMBERS in example.frame else 0
        self.description = described.replace(shape=tuple(example.value.shape[1:]), sources=sources)
        self.stage.allocate(envs, examples[0])
        self.flow = Flow(rest, example.replace(description=self.description, tick=None), envs, holds=True)
        self._reducing = blocks.reducing(self.stage, list(self.flow.stages.values()))

    def _joined(self, stage: Join, readings: Sequence[Reading], tick: Tick) -> Reading:
        given = []
        for at, reading in enumerate(readings):
            pixels = {**reading.pixels, **{key: getattr(self, f"{key}{at}") for key in self._rays[at]}}
            frame = reading.frame if self._body is None else {**reading.frame, BODY: reading.frame[self._body]}
            given.append(reading.replace(pixels=pixels, frame=frame))
        result = stage.join(given, tick)
        if not isinstance(result, Reading):
            raise TorchrayError(f"{type(stage).__name__}.join must return a reading, such as readings[0].replace(...)")
        serials = [reading.frame[SERIAL] for reading in readings if SERIAL in reading.frame]
        frame = {name: x for name, x in result.frame.items() if name != POSE or self._posed}
        if serials:
            frame[SERIAL] = torch.stack(serials).sum(0)
        return result.replace(pixels={}, frame=frame, tick=tick)

    def _reduced(self, readings: Sequence[Reading], tick: Tick) -> Reading:
        joined = self._joined(self.stage, readings, tick).replace(description=self.description)
        return self.flow.through_first(self._reducing, joined)

    def forward(
        self, readings: Sequence[Reading], tick: Tick, into: Mapping[Path, Tensor] | None = None
    ) -> dict[Path, Tensor]:
        if self._reducing and (size := blocks.rows_at_once(readings, tick)):
            draws = bool(getattr(list(self.flow.stages.values())[self._reducing - 1], "dropout", 0))
            reduced = blocks.in_blocks(self._reduced, readings, tick, size, draws)
            return self.flow(reduced, into, done=self._reducing)  # type: ignore[no-any-return]
        joined = self._joined(self.stage, readings, tick).replace(description=self.description)
        return self.flow(joined, into)  # type: ignore[no-any-return]
