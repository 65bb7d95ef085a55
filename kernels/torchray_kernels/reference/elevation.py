"""An elevation map's update in plain torch. It is what is exported, so it uses only what ONNX Runtime has."""

import math

import torch
from torch import Tensor

from torchray_kernels.elevation import LEAST_VARIANCE, PARTS, RAY_MARGIN, WALL_STEPS, Frame, Rules


def _placed(points: Tensor, placing: Tensor) -> list[Tensor]:
    (x, y, z), m = points.unbind(-1), placing[:, :, None].unbind(1)
    return [x * m[at] + y * m[at + 1] + z * m[at + 2] + m[at + 3] for at in (0, 4, 8)]


def _cells(x: Tensor, y: Tensor, wanted: Tensor, side: int) -> Tensor:
    """One past the last, for those that are outside or not wanted."""
    inside = wanted & (x >= 0) & (x < side) & (y >= 0) & (y < side)
    return torch.where(inside, y.floor() * side + x.floor(), side * side).long()


def _scrolled(before: Tensor, shift: Tensor) -> Tensor:
    """[envs, 3, cells + 1]."""
    side = before.shape[-1]
    x, y = (torch.arange(side, device=shift.device) + shift[:, axis, None] for axis in (0, 1))
    cells = _cells(x[:, None].float(), y[:, :, None].float(), shift.new_ones((), dtype=torch.bool), side).flatten(1)
    cells = torch.nn.functional.pad(cells, (0, 1), value=side * side)
    return torch.nn.functional.pad(before.flatten(2), (0, 1)).gather(2, cells[:, None].expand(-1, 3, -1))


def _of(values: Tensor, numbers: Tensor) -> Tensor:
    return values.gather(1, numbers[..., None].expand(-1, -1, values.shape[2]))


def _worn(height: Tensor, frame: Frame, side: int, rules: Rules) -> Tensor:
    """A ray is sampled once in each column or row of cells that it crosses, for half the map's side."""
    numbers = frame.rays.clamp(min=0)
    sources = _of(frame.sources, frame.source.gather(1, numbers).long())
    start, end = _placed(sources[..., :3], frame.placing), _placed(_of(frame.points, numbers), frame.placing)
    spans = [(to - since)[..., None] for since, to in zip(start, end, strict=True)]
    length, steps = torch.maximum(spans[0].abs(), spans[1].abs()), torch.arange(1, side // 2 + 1, device=height.device)
    x, y, z = (since[..., None] + span / length * steps for since, span in zip(start, spans, strict=True))
    cast = ((frame.rays >= 0) & (sources[..., 3] > 0))[..., None] & (steps < length - RAY_MARGIN)
    cells = _cells(x, y, cast, side).flatten(1)
    under = z.flatten(1) < height.gather(1, cells) - rules.step
    return torch.zeros_like(height).scatter(1, torch.where(under, cells, side * side), 1.0) > 0


def fused(before: Tensor, frame: Frame, rules: Rules) -> Tensor:
    """The next maps [envs, 3, side, side]."""
    side = before.shape[-1]
    height, variance, footprint = _scrolled(before, frame.shift).unbind(1)
    (x, y, z), sources = _placed(frame.points, frame.placing), _of(frame.sources, frame.source.long())
    cells = _cells(x, y, frame.valid & (sources[..., 3] > 0) & (z <= frame.placing[:, 12:]), side)

    def reduced(values: Tensor, how: str, first: float) -> Tensor:
        return torch.full_like(height, first).scatter_reduce(1, cells, values, how)

    # Where a cell holds a wall or the edge of a step, only its top counts.
    below = reduced(z, "amax", -math.inf).gather(1, cells) - z
    wall = reduced((below > WALL_STEPS * rules.step).float(), "sum", 0) > 0
    cells = torch.where(below <= rules.step, cells, side * side)
    count = reduced(torch.ones_like(z), "sum", 0)
    squares = (frame.points - sources[..., :3]).square().sum(-1)
    hit, count = count > 0, count.clamp(min=1)
    level, error = reduced(z, "sum", 0) / count, reduced(squares, "sum", 0) / count * rules.noise + LEAST_VARIANCE

    seen, rise = variance > 0, level - height
    variance = torch.where(seen, variance + rules.ageing, 0)
    tells = hit & ~(wall & (rise < -rules.step))
    agrees = tells & seen & (rise * rise <= rules.gate * (variance + error))
    doubted = seen & ~agrees & (tells | _worn(height, frame, side, rules))
    gain = variance / (variance + error)
    variance = torch.where(agrees, gain * error, torch.where(doubted, variance + rules.doubt, variance))
    variance = torch.where(variance > rules.max_variance, 0, variance)
    starts = hit & (variance == 0) & (error <= rules.max_variance)

    widens, own = agrees & ~starts & (rise.abs() <= rules.step), torch.zeros_like(footprint)
    for digit, (along, how) in enumerate([(x, "amin"), (x, "amax"), (y, "amin"), (y, "amax")]):
        end = reduced(((along - along.floor()) * PARTS).floor(), how, PARTS - 1 if how == "amin" else 0)
        old = (footprint / PARTS**digit).floor() % PARTS
        wider = torch.minimum(end, old) if how == "amin" else torch.maximum(end, old)
        own = own + torch.where(widens, wider, end) * PARTS**digit
    layers = [
        torch.where(starts, level, torch.where(agrees, height + gain * rise, height)),
        torch.where(starts, error, variance),
        torch.where(starts | agrees, own, footprint),
    ]
    return torch.stack(layers, 1)[..., :-1].reshape(before.shape)


def fuse(maps: Tensor, slots: Tensor, frame: Frame, rules: Rules) -> None:
    rows = torch.arange(len(maps), device=maps.device)
    maps[rows, slots] = fused(maps[rows, 1 - slots], frame, rules)
