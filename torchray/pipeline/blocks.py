"""On the CPU, a cloud that is only sampled or put in a grid is made for a few environments at a time.

Whole, that of two LiDARs in 4,096 environments is 1.7 GB of new memory a step, which can cost more than the cast.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torchray.clock import Tick
from torchray.module import empty
from torchray.nn.placing import by_hand
from torchray.nn.points import CropBox, Points
from torchray.nn.sampling import SamplePoints, Voxels
from torchray.reading import Reading

# Their 25 MB are below the size from which memory is mapped afresh.
POINTS = 2**21


def reducing(join: Any, stages: Sequence[Any]) -> int:
    """How many of the stages after `join` it takes to make the cloud small, if all treat each environment alone."""
    for at, stage in enumerate(stages if type(join) is Points else ()):
        if type(stage) is not CropBox:
            return at + 1 if type(stage) in (SamplePoints, Voxels) else 0
    return 0


def rows_at_once(readings: Sequence[Reading], tick: Tick) -> int:
    """0 if all are taken at once."""
    envs, points = len(tick.frame), sum(reading.value.numel() for reading in readings)
    parts = [x for own in readings for x in (own.value, *own.pixels.values(), *own.frame.values())]
    if not (by_hand(*parts, *(tick.poses or {}).values()) and tick.ledger.simulated and points > 2 * POINTS):
        return 0
    return max(envs * POINTS // points, 2)


def in_blocks(
    step: Callable[[Sequence[Reading], Tick], Reading], readings: Sequence[Reading], tick: Tick, size: int, draws: bool
) -> Reading:
    """What `step` gives for all rows, from `size` at a time."""
    envs, wholes = len(tick.frame), dict[str, Tensor]()
    for first in range(0, envs, size):
        rows = slice(first, first + size)
        dice = tick.dice.of_rows(rows) if draws else tick.dice
        own = tick._replace(frame=tick.frame[rows], dice=dice, poses=_of_rows(tick.poses or {}, rows))
        block = step([_reading_of(reading, rows) for reading in readings], own)
        # A grid is its own mask.
        parts = {"value": block.value, **({} if block.valid is block.value else {"valid": block.valid}), **block.frame}
        wholes = wholes or {name: empty((envs, *x.shape[1:]), x.dtype, x.device) for name, x in parts.items()}
        for name, part in parts.items():
            wholes[name][rows] = part
    tick.dice.used, value = dice.used, wholes.pop("value")
    return block.replace(value=value, valid=wholes.pop("valid", value), frame=wholes, tick=tick)


def _of_rows(parts: Any, rows: slice) -> dict[Any, Tensor]:
    return {name: part if len(part) == 1 else part[rows] for name, part in parts.items()}


def _reading_of(reading: Reading, rows: slice) -> Reading:
    pixels, frame = _of_rows(reading.pixels, rows), _of_rows(reading.frame, rows)
    return reading.replace(value=reading.value[rows], valid=reading.valid[rows], pixels=pixels, frame=frame)
