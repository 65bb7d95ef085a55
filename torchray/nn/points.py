"""Sensors' readings as one cloud, and its cropping."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import pad

from torchray import checks, limits, rotations
from torchray.clock import Tick
from torchray.errors import TorchrayError
from torchray.module import BLOCK, empty
from torchray.nn import cloud
from torchray.nn.join import BODY, NORMAL_TURN, NUMBER, START, STRIDE, Join
from torchray.nn.placing import Lines, by_hand, placed
from torchray.nn.stage import Stage
from torchray.nn.timing import History
from torchray.reading import POSE, Description, Reading
from torchray_kernels import layout

MEASUREMENTS = ("depth", "range", "height")


class Points(Join):
    """All sensors' returns as "point" [envs, n, 3], each placed by the mount, lens and pose that the robot believes in.

    `frame` is a body, or "world". With `heading`, only the body's position and its turn about the vertical count.
    A point is in that frame as it was at capture. With `moved`, it is in the frame as it is now, at every control step.
    `frames` accumulates that many of each sensor's frames, and implies `moved`.
    """

    def __init__(
        self, frame: str | int = "world", *, heading: bool = False, frames: int = 1, moved: bool | None = None
    ) -> None:
        super().__init__()
        self.frame = frame if isinstance(frame, str) else checks.whole("frame, if it is no body's name,", frame)
        self.heading, self.frames = bool(heading), checks.whole("frames", frames, least=1)
        self.body = None if frame == "world" else self.frame
        if self.body is None and heading:
            raise TorchrayError("heading=True needs the body whose heading it is, such as Points(frame='torso', ...)")
        self.moved = self.body is not None and (self.frames > 1 if moved is None else bool(moved))
        if self.moved:
            self.follows, self.body = self.body, None

    def spec(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("frame", "heading", "frames", "moved")}

    def preceded_by(self) -> Sequence[Module]:
        return [History(self.frames)] if self.frames > 1 else []

    def bind_all(self, descriptions: Sequence[Description]) -> Description:
        for described in descriptions:
            if described.settled or described.unit != "m" or described.quantity not in MEASUREMENTS:
                raise TorchrayError(
                    "Points needs each sensor's measurement in metres, on its own rays, but an earlier stage has "
                    "changed it; put Points before Normalize, Flatten, and modules that rescale or mix elements"
                )
        count = sum(math.prod(described.shape) for described in descriptions)
        limits.check("the cloud", count, "rays")
        named = (name for described in descriptions for name in described.outputs)
        self._others = tuple(dict.fromkeys(name for name in named if name not in (*MEASUREMENTS, "point", "sectors")))
        frame = "world" if self.frame == "world" else "heading" if self.heading else "body"
        frame += cloud.AT_CAPTURE * (self.body is not None)
        reach, outputs = max(described.reach for described in descriptions), ("point", *self._others)
        return Description("point", "m", cloud.CLOUD, (count, 3), 0.0, frame, outputs, reach, settled=True)

    def join(self, readings: Sequence[Reading], tick: Tick) -> Reading:
        envs = len(readings[0].value)
        now = None if self.follows is None else self._levelled(torch.cat(tick.pose(self.follows), -1))[:, None]
        lines: list[Lines] = []
        numbers, sources = [], []
        for reading in readings:
            count = reading.frame[NUMBER].shape[1:].numel()
            number, pose = reading.frame[NUMBER].reshape(envs, count), _split(reading.frame[POSE], count, 7)[:, :, 0]
            if self.body is not None:
                pose = rotations.relative(self._levelled(reading.frame[BODY].reshape(envs, count, 7)), pose)
            elif now is not None:
                pose = rotations.relative(now, pose)
            value, valid = _split(reading.value, count), _split(reading.valid, count)
            if count > 1:
                # An episode's first frame fills a history, and counts once.
                differs = torch.cat([number[:, :-1] != number[:, 1:], number[:, -1:] >= 0], 1)
                valid = valid & differs[..., None]
                number = torch.cat([torch.full_like(number[:, :-1], -1), number[:, -1:]], 1)
            start, stride = (
                _split(reading.pixels[START], count, 3) if START in reading.pixels else None,
                _split(reading.pixels[STRIDE], count, 3),
            )
            first = sum(part.pose.shape[1] for part in lines)
            own = torch.arange(first, first + count, dtype=torch.int32, device=value.device)
            sources.append(own[:, None].expand(value.shape[1:]).flatten())
            lines.append(Lines(value, valid, pose, stride, start))
            numbers.append(number)
        points, valid = placed(lines)
        frame = {
            name: _normals(readings, lines, valid) if name == "normal" else _side_by_side(name, readings, valid)
            for name in self._others
        }
        frame[cloud.SOURCE] = torch.cat(sources).expand(envs, -1)
        frame[cloud.ORIGINS] = torch.cat([part.pose[..., :3] for part in lines], 1)
        frame[cloud.NUMBERS] = torch.cat(numbers, 1)
        if self.body is not None:
            frame[POSE] = self._levelled(_split(readings[0].frame[BODY], 1, 7)[:, 0, -1])
        else:
            frame[POSE] = rotations.identity(points.device).expand(envs, 7) if now is None else now[:, 0]
        return Reading(points, valid, readings[0].description, {}, frame, tick)

    def _levelled(self, pose: Tensor) -> Tensor:
        return torch.cat([pose[..., :3], rotations.heading(pose[..., 3:])], -1) if self.heading else pose


def _split(x: Tensor, sources: int, *last: int) -> Tensor:
    """To [envs, sources, n, *last]. There may be no environments, so `reshape` cannot work out n."""
    return x.reshape(len(x), sources, x.shape[1:].numel() // sources // math.prod(last), *last)


def _normals(readings: Sequence[Reading], lines: Sequence[Lines], valid: Tensor) -> Tensor:
    """They are placed as points are, a metre along themselves and with no translation."""
    turned = []
    for reading, own in zip(readings, lines, strict=True):
        turn = own.pose[..., 3:]
        if NORMAL_TURN in reading.frame:
            turn = rotations.multiply(turn, reading.frame[NORMAL_TURN].reshape(turn.shape))
        ones = own.value.new_ones(()).expand(own.value.shape)
        normals = reading.pixels.get("normal", own.value.new_zeros(()).expand(*own.value.shape, 3))
        turned.append(Lines(ones, own.valid, pad(turn, (3, 0)), normals.reshape(*own.value.shape, 3), None))
    return cloud.masked(placed(turned)[0], valid)


def _side_by_side(name: str, readings: Sequence[Reading], valid: Tensor) -> Tensor:
    """A sensor that lacks the output gives misses."""
    parts = {}
    for at, reading in enumerate(readings):
        if name in reading.description.outputs:
            part = reading.pixels[name] if name in reading.pixels else reading.output(name)
            parts[at] = part.flatten(1, reading.value.dim() - 1)
    like = parts[min(parts)]
    miss = like.new_full((), cloud.miss_of(like))
    shapes = [(len(like), reading.value.shape[1:].numel(), *like.shape[2:]) for reading in readings]
    return cloud.masked(torch.cat([parts.get(at, miss.expand(shape)) for at, shape in enumerate(shapes)], 1), valid)


def _corner(name: str, value: Any) -> tuple[float, ...]:
    """An infinite end leaves that side open."""
    if isinstance(value, tuple | list):
        value = [math.copysign(layout.HUGE, x) if isinstance(x, float) and math.isinf(x) else x for x in value]
    return tuple(checks.array(name, value, (3,)).tolist())


class CropBox(Stage):
    """Keeps a cloud's points from `low` to `high`, both included; or, with `invert`, all others."""

    stateless = True

    def __init__(self, low: Sequence[float], high: Sequence[float], *, invert: bool = False) -> None:
        super().__init__()
        self.low, self.high = (_corner(*given) for given in (("low", low), ("high", high)))
        if any(least >= most for least, most in zip(self.low, self.high, strict=True)):
            raise TorchrayError(f"CropBox needs low < high on each axis; got {self.low} and {self.high}")
        self.invert = bool(invert)

    def bind(self, description: Description) -> Description:
        cloud.need_cloud(self, description)
        return description

    def step(self, reading: Reading, tick: Tick) -> Reading:
        points = reading.value.detach()
        if by_hand(points) and points.numel() >= BLOCK:
            inside = self._inside_by_blocks(points)
        else:
            inside = reading.valid
            for axis, low, high in zip(points.unbind(-1), self.low, self.high, strict=True):
                inside = inside & (axis >= low) & (axis <= high)
        return cloud.keep(reading, ~inside if self.invert else inside)

    def _inside_by_blocks(self, points: Tensor) -> Tensor:
        """On the CPU, torch has vector code for a comparison only if it gives floats."""
        inside, step = empty(points.shape[:2], torch.uint8, points.device), max(BLOCK // points[0].numel(), 1)
        for out, block in zip(inside.split(step), points.split(step), strict=True):
            x, y, z = (a.clamp(*ends).eq_(a) for a, *ends in zip(block.unbind(-1), self.low, self.high, strict=True))
            out.copy_(x.mul_(y).mul_(z).int())
        return inside.view(torch.bool)
