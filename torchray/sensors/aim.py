"""What a sensor casts in one frame, and how distances become its measurement."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchray.module import DeviceModule
from torchray.sensors.rays import Rays


class Aim(NamedTuple):
    """The measurement is distance * gain + offset."""

    rays: Rays
    nominal: Rays  # in the sensor's frame, as it believes them to be
    gain: Tensor | None = None
    offset: Tensor | None = None
    cosines: Any = None  # of a camera's rays with its axis
    misses_filled: bool = False  # whether a miss already measures the sensor's fill


class FixedAim(DeviceModule):
    """An aim that never changes in its body's frame. The op reads that body's pose, and a step composes nothing."""

    def __init__(self, aim: Aim, body: int, reach: float, fill: float) -> None:
        super().__init__()
        self.to(aim.rays.origins.device)
        self.body, self.heading, self.columns = body, aim.rays.heading, aim.rays.columns
        origins, directions = aim.rays.in_world()
        self.origins = self._own(origins[:, : aim.rays.origins.shape[1]])
        self.directions = self._own(directions[:, : aim.rays.directions.shape[1]])
        offset = aim.offset if aim.offset is not None and aim.offset.any() else None
        self.far, self.gain, self.offset, self.cosines = (
            None if part is None else self._own(part) for part in (aim.rays.far, aim.gain, offset, aim.cosines)
        )
        self.misses_filled = bool((measure(self.origins.new_tensor(reach), aim) == fill).all())

    def on(self, body_pos: Tensor, body_quat: Tensor) -> Aim:
        frame = body_pos.narrow(1, self.body, 1), body_quat.narrow(1, self.body, 1)
        rays = Rays(self.origins, self.directions, *frame, None, self.far, None, self.heading, self.columns)
        return Aim(rays, rays, self.gain, self.offset, self.cosines, self.misses_filled)


def measure(distance: Tensor, aim: Aim, in_place: bool = False) -> Tensor:
    if aim.gain is not None:
        distance = distance.mul_(aim.gain) if in_place else distance * aim.gain
    if aim.offset is not None:
        distance = distance.add_(aim.offset) if in_place else distance + aim.offset
    return distance


def filled(valid: Tensor, value: Tensor, fill: float, in_place: bool) -> Tensor:
    """`torch.where` for finite values. On the CPU that is not vectorised, and costs a tenth of casting."""
    if torch.compiler.is_compiling() or not value.is_cpu or not math.isfinite(fill):
        return torch.where(valid, value, fill)
    return (value.lerp_ if in_place else value.lerp)(value.new_full((), fill), (~valid).view(torch.uint8).float())
