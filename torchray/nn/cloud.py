"""What a cloud is, for the stages that take one.

`value` is [envs, n, 3], and zero where `valid` [envs, n] is not. Its other outputs are in `frame`, as [envs, n, ...].
Each point comes from a source: one frame of one sensor.
"""

import torch
from torch import Tensor

from torchray.clock import State, Tick
from torchray.errors import TorchrayError
from torchray.module import BLOCK, empty
from torchray.nn.placing import by_hand
from torchray.nn.stage import Stage
from torchray.reading import CLOUD as CLOUD
from torchray.reading import SOURCE as SOURCE
from torchray.reading import Description, Reading

# In a cloud's `frame`: each point's SOURCE, int32 [envs, n]; where the sources were, in the cloud's frame,
# [envs, sources, 3]; and the numbers of their frames, [envs, sources], or -1 for one that a later frame has followed.
ORIGINS, NUMBERS = "origins", "numbers"
# Ends the name of a cloud's frame if each source's points are in the body's frame of their own moment.
AT_CAPTURE = " at capture"


def need_cloud(stage: Stage, description: Description, *, placed: bool = False) -> int:
    """Returns its number of points. `placed` asks that `reading.pose` take all of them to the world."""
    name = type(stage).__name__
    if description.axes != CLOUD or description.unit != "m":
        made = description.sources or description.quantity == "point"
        remedy = "put nn.Points before it" + ", and History, Normalize, Flatten and learned modules after it" * bool(
            made
        )
        raise TorchrayError(
            f"{name} needs a cloud [envs, n, 3] in metres, but got {description.quantity!r} "
            f"[envs, {', '.join(map(str, description.shape))}]; {remedy}"
        )
    if not description.sources:
        raise TorchrayError(f"{name} needs a cloud; put nn.Points before it")
    if placed and description.frame.endswith(AT_CAPTURE):
        raise TorchrayError(
            f"{name} must know where the points are in the world; give Points moved=True, or frame='world'"
        )
    return description.shape[0]


def _per_point(reading: Reading) -> tuple[str, ...]:
    return (*reading.description.outputs[1:], SOURCE)


def miss_of(part: Tensor) -> int:
    """What an output reads at an invalid point."""
    return 0 if part.is_floating_point() or part.dtype in (torch.bool, torch.uint8) else -1


def masked(part: Tensor, valid: Tensor) -> Tensor:
    """An output [envs, n] or [envs, n, k], with misses where it is not valid."""
    if not (by_hand(part) and part.itemsize == 4 and part.numel() >= BLOCK):
        return torch.where(valid if part.dim() == 2 else valid[..., None], part, miss_of(part))
    # On the CPU, torch has vector code for bits, and none for `where`.
    planes = part.view(torch.int32).reshape(*valid.shape, -1).mT
    result, step = empty(planes.shape, torch.int32, part.device), max(BLOCK // planes[0].numel(), 1)
    for out, given, kept in zip(result.split(step), planes.split(step), valid.split(step), strict=True):
        ones = kept.view(torch.uint8).int()[:, None]
        if part.is_floating_point():
            torch.bitwise_and(given, ones.neg_(), out=out)
        else:
            torch.bitwise_or(given, ones.sub_(1), out=out)
    return (result[:, 0] if part.dim() == 2 else result.mT).view(part.dtype)


def gathered(part: Tensor, index: Tensor) -> Tensor:
    """From [envs, n] or [envs, n, k], by an int64 index [envs, m]."""
    return part.gather(1, index if part.dim() == 2 else index[..., None].expand(-1, -1, part.shape[2]))


def keep(reading: Reading, kept: Tensor) -> Reading:
    """Only these points, bool [envs, n], stay valid."""
    valid = reading.valid & kept
    others = {name: masked(reading.frame[name], valid) for name in reading.description.outputs[1:]}
    return reading.replace(value=masked(reading.value, valid), valid=valid, frame={**reading.frame, **others})


def take(reading: Reading, index: Tensor, kept: Tensor) -> Reading:
    """The points at `index`, int64 [envs, m] from 0 to n - 1, with all their outputs. Only those `kept` are valid."""
    frame = {**reading.frame, **{name: gathered(reading.frame[name], index) for name in _per_point(reading)}}
    value, valid = gathered(reading.value, index), gathered(reading.valid, index)
    return keep(reading.replace(value=value, valid=valid, frame=frame), kept)


def of_points(reading: Reading, of_sources: Tensor) -> Tensor:
    """From [envs, sources, ...], such as `reading.frame[ORIGINS]`, to [envs, n, ...]."""
    return gathered(of_sources, reading.frame[SOURCE].long())


def arrivals(description: Description) -> State:
    """The state that `arrived` needs. Make it in `bind`."""
    return State([description.sources], torch.int64)


def arrived(reading: Reading, tick: Tick, seen: State) -> Tensor:
    """bool [envs, sources]: true in one frame of the stage for each frame of a sensor. Call it once a step."""
    numbers = reading.frame[NUMBERS]
    return tick.recall(seen, -1) != tick.keep(seen, numbers)


def without_points(reading: Reading, value: Tensor, valid: Tensor, **outputs: Tensor) -> Reading:
    """For a stage that makes something else of a cloud, so that later ones do not carry its points' outputs."""
    gone = (*_per_point(reading), ORIGINS, NUMBERS)
    frame = {name: part for name, part in reading.frame.items() if name not in gone}
    return reading.replace(value=value, valid=valid, frame=frame | outputs)
