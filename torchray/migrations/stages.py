"""Clocks, stages and the frames that they held, from pickles of format 1."""

import copy
import inspect
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

from torchray.clock import Clock
from torchray.migrations.building import Old, become, fresh_keys, our_class
from torchray.nn.flow import Flow
from torchray.nn.stage import Stage
from torchray.nn.timing import Freeze, History, Hold, Latency
from torchray.reading import IDS, IMAGE, Reading

TIMED = History, Latency, Freeze
# "value" and "valid" as [envs, slots, ...], with frame f in slot f % slots, and the stage's "delays" or "left".
Frames = dict[str, Tensor]
# What a stage held for its pipeline, which is unpickled after it.
_WAITING: WeakKeyDictionary[Module, Frames] = WeakKeyDictionary()


def open_clock(clock: Clock, old: Old) -> None:
    phase = "random" if old["random_phase"] else old["phase"].tolist()
    become(clock, old, {"num_envs": old["num_envs"], "period": old["period"], "phase": phase})
    for name in "pending", "taken", "frame", "wait":
        getattr(clock, name).copy_(old[name])
    clock.counter.copy_(old["step"])
    # Steps were not counted within an episode, but follow from its frames.
    clock.step.copy_(((old["frame"] + 1) * old["period"] - old["phase"] - old["wait"]).clamp(min=0))
    fresh_keys(clock.key, clock.step)


def open_stage(stage: Stage, old: Old) -> None:
    known = {**old, "to": old.get("onto")}
    become(stage, old, {name: known[name] for name in inspect.signature(our_class(stage)).parameters if name in known})
    if "delays" in old:
        # The last slot was a spare.
        value, valid = (old[name].unflatten(0, (len(old["delays"]), -1))[:, :-1] for name in ("values", "masks"))
        frames = {"value": value, "valid": valid, "delays": old["delays"]}
    elif isinstance(stage, Freeze) and "left" in old:
        frames = {"value": old["value"][:, None], "valid": old["valid"][:, None], "left": old["left"]}
    else:
        return
    clock = old["clock"]
    if clock is None or clock.num_envs != len(frames["value"]):
        _WAITING[stage] = frames
        return
    stage.forward(frames["value"][:, 0])
    for name in clock.held:
        getattr(stage.get_submodule("_alone"), name).copy_(getattr(clock, name))
    _put(stage, frames, clock.frame)


def _stores(stage: Any) -> Frames:
    """Views of what it holds, in the form of `Frames`."""
    held = {name: getattr(stage, name) for name in stage.held}
    return {
        name.removeprefix("past_").removeprefix("last_"): part[:, None] if name.startswith("last_") else part
        for name, part in held.items()
    }


def _reslot(target: Tensor, source: Tensor, frame: Tensor) -> None:
    recent = frame[:, None] - torch.arange(min(target.shape[1], source.shape[1]), device=frame.device)
    rows = torch.arange(len(frame), device=frame.device)[:, None]
    if source.shape[2:].numel() != target.shape[2:].numel():
        # The mask after a module that mixes elements now says only whether there was any return.
        source = source.flatten(2).any(2, keepdim=True).expand(-1, -1, target.shape[2:].numel())
    frames = source[rows, recent % source.shape[1]].reshape(*recent.shape, *target.shape[2:])
    target[rows, recent % target.shape[1]] = frames.to(target.dtype)


def _put(stage: Module, frames: Frames, frame: Tensor) -> None:
    stores = _stores(stage)
    for name, part in frames.items():
        if name in ("delays", "left"):
            stores[name].copy_(part)
        else:
            _reslot(stores[name], part, frame)


def _taken_from(stage: Module) -> Frames:
    if stage in _WAITING:
        return _WAITING.pop(stage)
    # It had been called alone before it joined the pipeline, and so was taken for a stage on its own.
    frames, clock = _stores(stage), stage.get_submodule("_alone")
    for name in ("value", "valid") * (not isinstance(stage, Freeze)):
        shorter = frames[name][:, 1:].clone()
        _reslot(shorter, frames[name], vars(clock)["frame"])
        frames[name] = shorter
    return frames


def lacks_frames(flow: Flow) -> bool:
    """Whether it holds more than was stored: other outputs, or the results of a module that draws random numbers."""
    holding = (stage for stage in flow.modules() if isinstance(stage, (*TIMED, Hold)))
    return any(type(stage) is Hold or len(_stores(stage)) > 3 for stage in holding)


def carry_frames(flow: Flow, stages: Iterable[Module], frame: Tensor, latest: Reading | None) -> None:
    """Gives the flow's copies what `stages` held. The `latest` reading stands in for all that they did not."""
    stored = (_taken_from(stage) for stage in stages if isinstance(stage, TIMED))
    for at, bound in enumerate(flow.stages.values()):
        stage: Any = getattr(bound, "module", bound)
        if latest is not None and isinstance(stage, (*TIMED, Hold)):
            stores = _stores(stage)
            for name, part in {"value": latest.value, "valid": latest.valid, **latest.pixels, **latest.frame}.items():
                stores[name].copy_(part[:, None])
        if isinstance(stage, TIMED):
            _put(stage, next(stored) if latest is None else _as_parts(next(stored), latest), frame)
        if latest is not None:
            # A copy, since a user's module may learn from what it sees.
            runner: Any = bound if isinstance(stage, TIMED) else copy.deepcopy(bound)
            latest = runner.step(latest, latest.tick).replace(description=flow.descriptions[at + 1])


def _as_parts(frames: Frames, like: Reading) -> Frames:
    """The first output was stored. A reading that is not settled gets parts from which that comes out again."""
    described, parts = like.description, dict(frames)
    first, rows = described.outputs[0], frames["value"].shape[:2]
    if described.settled or first == described.quantity:
        return frames
    if first == "sectors":
        sector = like.pixels["sector"].flatten(1)[:, None].expand(*rows, -1).long()
        return parts | {name: parts[name].flatten(2).gather(2, sector) for name in ("value", "valid")}
    value = parts.pop("value")
    if first not in IDS and described.axes == IMAGE:
        value = value.reshape(*rows, 3, -1).mT
    return parts | ({"origin": value, "step": torch.zeros_like(value)} if first == "point" else {first: value})
