"""The ops behind the stages on clouds. `torchray_kernels.clouds` and `torchray_kernels.elevation` describe them.

They are private, and trust their arguments. The kernel "reference" is plain torch, and is called as such, so that an
export holds no op of ours.
"""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchray.kernels import load_kernel
from torchray_kernels.clouds import Grid
from torchray_kernels.elevation import Frame, Rules
from torchray_kernels.reference import clouds as twins

_library = torch.library.Library("torchray", "FRAGMENT")


def _define(schema: str, run: Any, fake: Any) -> Any:
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"torchray::{name}", fake, lib=_library)
    return getattr(torch.ops.torchray, name).default


def _module(kernel: str, like: Tensor, name: str = "clouds") -> Any:
    return importlib.import_module(f"{load_kernel(kernel, like.device.type).__name__}.{name}")


def _grid(numbers: Sequence[float], cells: Sequence[int], kept_from: int) -> Any:
    return Grid(tuple(numbers[:3]), tuple(numbers[3:]), tuple(cells), kept_from)  # type: ignore[arg-type]


_thin = _define(
    "_thin(Tensor points, Tensor valid, Tensor salt, float scale, int count, str kernel) -> Tensor",
    lambda points, valid, salt, scale, count, kernel: _module(kernel, points).thin(points, valid, salt, scale, count),
    lambda points, valid, salt, scale, count, kernel: points.new_empty(len(points), count, dtype=torch.int64),
)
_farthest = _define(
    "_farthest(Tensor points, Tensor candidates, int count, str kernel) -> Tensor",
    lambda points, candidates, count, kernel: _module(kernel, points).farthest(points, candidates, count),
    lambda points, candidates, count, kernel: candidates.new_empty(len(points), count),
)
_occupy = _define(
    "_occupy(Tensor points, Tensor valid, Tensor? key, Tensor? elements, float[] numbers, int[] cells, int kept_from, "
    "str kernel) -> Tensor",
    lambda points, valid, key, elements, *grid: _module(grid[3], points).occupy(
        points, valid, _grid(*grid[:3]), key, elements
    ),
    lambda points, valid, key, elements, *grid: valid.new_empty(len(valid), *grid[1][::-1]),
)
_fuse = _define(
    "_fuse(Tensor(a!) maps, Tensor slots, Tensor[] frame, float[] rules, str kernel) -> ()",
    lambda maps, slots, frame, rules, kernel: _module(kernel, maps, "elevation").fuse(
        maps, slots, Frame(*frame), Rules(*rules)
    ),
    lambda *arguments: None,
)


def thin(points: Tensor, valid: Tensor, salt: Tensor, scale: float, count: int, kernel: str) -> Tensor:
    given = points.detach().float(), valid, salt.int(), scale, count
    return twins.thin(*given) if kernel == "reference" else _thin(*given, kernel)


def farthest(points: Tensor, candidates: Tensor, count: int, kernel: str) -> Tensor:
    given = points.detach().float(), candidates, count
    return twins.farthest(*given) if kernel == "reference" else _farthest(*given, kernel)


def occupy(points: Tensor, valid: Tensor, grid: Grid, dice: tuple[Tensor, Tensor] | None, kernel: str) -> Tensor:
    points, (key, elements) = points.detach().float(), dice or (None, None)
    if kernel == "reference":
        return twins.occupy(points, valid, grid, key, elements)
    numbers = [*grid.low, *grid.scale]
    return _occupy(points, valid, key, elements, numbers, grid.cells, grid.kept_from, kernel)  # type: ignore[no-any-return]


def fuse(maps: Tensor, slots: Tensor, frame: Frame, rules: Rules, kernel: str) -> None:
    _fuse(maps, slots, list(frame), list(rules), kernel)


def place_on_cpu(planes: Tensor, *given: Tensor | None) -> None:
    """For eager steps alone, which would pass over the points seven times. It is no op: a compiler fuses those."""
    _module("warp", planes, "placing").place(planes, *given)
