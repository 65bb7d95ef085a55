"""On the CPU, stages that treat each environment alone take a large batch a few environments at a time.

Eagerly, their temporaries then stay in the cache. Compiled, they stay too small to be mapped afresh at each step.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchray.clock import Tick
from torchray.ledger import commit, compiles_for_cpu, empty_rows
from torchray.module import BLOCK, differentiated
from torchray.reading import SOURCE, Reading

# Each block is compiled for itself, so they are larger than eager ones, and grow fourfold before there are more.
COMPILED_BLOCK, COMPILED_BLOCKS = 2**20, 8


def rows_at_once(reading: Reading) -> int:
    """0 if all are taken at once, as those of a reading with other outputs are."""
    value, alone = reading.value, len(reading.description.outputs) == 1 and not reading.pixels
    if reading.tick is None or not alone or SOURCE in reading.frame or not value.is_cpu or differentiated(value):
        return 0
    count = value.numel() // BLOCK
    if torch.compiler.is_compiling():
        small = value.numel() // COMPILED_BLOCK
        count = min(small, max(COMPILED_BLOCKS, small // 4)) if compiles_for_cpu(value) else 1
    return -(-len(value) // count) if count > 1 and reading.tick.ledger.simulated else 0


def in_blocks(step: Callable[..., Reading], readings: Sequence[Reading], tick: Tick, size: int) -> Reading:
    """What `step(tick, *readings)` gives for all rows, from `size` at a time. The result has no `pixels`."""
    envs = len(tick.frame)
    wholes: dict[str, Tensor] = {}
    for first in range(0, envs, size):
        rows = slice(first, first + size)
        own = tick._replace(frame=tick.frame[rows], dice=tick.dice.of_rows(rows), poses=_of_rows(tick.poses, rows))
        block = step(own, *(_reading_of(reading, rows) for reading in readings))
        # A grid is its own mask.
        parts = {"value": block.value, **({} if block.valid is block.value else {"valid": block.valid}), **block.frame}
        wholes = wholes or {name: empty_rows(part, envs) for name, part in parts.items()}
        if compiles_for_cpu(block.value) and not differentiated(*parts.values()):
            # Inductor would make an assignment into a buffer of its own.
            commit([whole[rows] for whole in wholes.values()], list(parts.values()), [])
        else:
            for name, part in parts.items():
                wholes[name][rows] = part
    tick.dice.used, value = own.dice.used, wholes.pop("value")
    return block.replace(value=value, valid=wholes.pop("valid", value), frame=wholes, tick=tick)


def _of_rows(parts: Mapping[Any, Tensor] | None, rows: slice) -> dict[Any, Tensor]:
    return {name: part if len(part) == 1 else part[rows] for name, part in (parts or {}).items()}


def _reading_of(reading: Reading, rows: slice) -> Reading:
    pixels, frame = _of_rows(reading.pixels, rows), _of_rows(reading.frame, rows)
    return reading.replace(value=reading.value[rows], valid=reading.valid[rows], pixels=pixels, frame=frame)
