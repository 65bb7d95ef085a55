"""A pipeline's stages, cut at each `Branch` and each join into legs that run straight."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

import torch
from numpy import ndarray
from torch import Tensor
from torch.nn import Module

from torchray.clock import Clock, State
from torchray.errors import TorchrayError
from torchray.nn.branch import Branch, PerSensor, unnested
from torchray.nn.flow import LeadsTo
from torchray.nn.join import Join
from torchray.nn.stage import Stage, is_simulated, plain_attributes
from torchray.sensors.keyed import KeyedModule
from torchray.sensors.sensor import fingerprint
from torchray.settings import is_ours

# In place of a sensor's number, for what is made of all.
JOINT = -1


class Leg(NamedTuple):
    sensor: int
    path: tuple[str, ...] = ()  # the branches that lead to it

    @property
    def name(self) -> str:
        """A checkpoint has its weights under this, so the order of branches is free to change."""
        owner = "joint" if self.sensor == JOINT else str(self.sensor)
        return "/".join([owner, *(quote(branch, safe="").replace(".", "%2E") for branch in self.path)])

    def parent(self) -> "Leg | None":
        return Leg(self.sensor, self.path[:-1]) if self.path else None


class Plan:
    """`legs` has the stages of each, in an order in which they can run. `ends` are those that give outputs."""

    def __init__(self, stages: Sequence[Module], sensors: int) -> None:
        self.sensors, self.legs = sensors, dict[Leg, list[Module]]()
        # By the path of each join, the sensors that come to it.
        self.joins: dict[tuple[str, ...], list[int]] = {}
        for sensor in range(sensors):
            self._lay(stages, self._start(Leg(sensor)))
        if any(len(met) < sensors for met in self.joins.values()):
            raise TorchrayError("sensors that are joined need the same branches; put the PerSensor inside the Branch")
        self.legs = dict(sorted(self.legs.items(), key=lambda item: item[0].sensor == JOINT))
        passed = {leg.parent() for leg in self.legs} | {Leg(at, path) for path in self.joins for at in range(sensors)}
        self.ends = [leg for leg in self.legs if leg not in passed]

    def _start(self, leg: Leg) -> Leg:
        self.legs[leg] = []
        return leg

    def _lay(self, stages: Sequence[Module], leg: Leg) -> Leg:
        """Returns the leg that they end on."""
        for at, stage in enumerate(stages):
            name, rest = type(stage).__name__, stages[at + 1 :]
            if isinstance(stage, KeyedModule):
                raise TorchrayError(f"a {name} is no stage; give several sensors as Pipeline([a, b], ...)")
            if isinstance(stage, Stage) and leg.sensor != JOINT:
                leg = self._lay(unnested(stage.preceded_by()), leg)
            if isinstance(stage, Branch):
                for key, own in stage.branches.items():
                    self._lay((*own, *rest), self._start(Leg(leg.sensor, (*leg.path, key))))
                break
            if isinstance(stage, Join | PerSensor):
                if leg.sensor == JOINT:
                    raise TorchrayError(f"{name} takes each sensor's reading, but an earlier stage has joined them")
                if isinstance(stage, PerSensor):
                    return self._lay((*self._part_of(stage, leg.sensor), *rest), leg)
                self.joins.setdefault(leg.path, []).append(leg.sensor)
                leg = self._start(Leg(JOINT, leg.path))
            if isinstance(stage, Stage) and stage.follows is not None and leg.sensor != JOINT:
                raise TorchrayError(f"{name} follows a body, so it must come after a joining stage such as nn.Points")
            self.legs[leg].append(stage)
        return leg

    def _part_of(self, stage: PerSensor, sensor: int) -> tuple[Module, ...]:
        if len(stage.lists) != self.sensors:
            raise TorchrayError(
                f"PerSensor has {len(stage.lists)} arguments, and the pipeline {self.sensors} sensors; "
                "give it a list of stages for each, such as PerSensor([nn.d435(), nn.Latency(1)], [])"
            )
        own = unnested([stage.lists[sensor]])
        if Plan(own, self.sensors).joins:
            raise TorchrayError("a stage that joins the sensors is for all of them; put it after the PerSensor")
        return own

    def leads_to(self, leg: Leg) -> LeadsTo:
        below = [end for end in self.ends if (end.sensor, end.path[: len(leg.path)]) == leg]
        return "outputs" if leg in below else "branches" if below else "join"

    def route(self, sensor: int, path: tuple[str, ...]) -> list[Module]:
        """One sensor's stages along a path, or those from the join on."""
        return [stage for n in range(len(path) + 1) for stage in self.legs.get(Leg(sensor, path[:n]), ())]

    def every(self, *sensors: int) -> list[Module]:
        return [stage for leg, stages in self.legs.items() if leg.sensor in sensors for stage in stages]

    def spec(self, sensor: int, path: tuple[str, ...]) -> list[dict[str, Any]]:
        """What a checkpoint records of a route."""
        return [_spec_of(stage) for stage in self.route(sensor, path) if not is_simulated(stage)]


def _spec_of(stage: Module) -> dict[str, Any]:
    own = stage.spec() if isinstance(stage, Stage) else plain_attributes(stage)
    own |= {"tensors": tensors} if (tensors := _tensor_settings(stage)) else {}
    inner = [_spec_of(part) for part in stage.children() if not isinstance(part, State | Clock)]
    return {"type": type(stage).__name__, **own, **({"modules": inner} if inner and "type" not in own else {})}


def _tensor_settings(stage: Module) -> dict[str, Any]:
    """A user's module's arguments that are arrays, and that its `state_dict` does not have."""
    names = () if is_ours(type(stage)) else inspect.signature(type(stage).__init__).parameters
    given = {name: x for name in names if isinstance(x := vars(stage).get(name), Tensor | ndarray)}
    arrays = {name: x if isinstance(x, Tensor) else torch.tensor(x.tolist()) for name, x in given.items()}
    return {name: {"shape": x.shape, "fingerprint": fingerprint(x)} for name, x in arrays.items() if x.numel()}
