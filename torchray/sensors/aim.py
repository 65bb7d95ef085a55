"""What a sensor casts in one frame, and how distances become its measurement."""

from typing import Any, NamedTuple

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


class FixedAim(DeviceModule):
    """An aim that never changes in its body's frame. The op reads that body's pose, and a step composes nothing.

    With a `fill`, the op also turns distances into the measurement.
    """

    def __init__(self, aim: Aim, body: int, fill: float | None) -> None:
        super().__init__()
        self.to(aim.rays.origins.device)
        self.body, self.heading, self.columns, self.fill = body, aim.rays.heading, aim.rays.columns, fill
        origins, directions = aim.rays.in_world()
        self.origins = self._own(origins[:, : aim.rays.origins.shape[1]])
        self.directions = self._own(directions[:, : aim.rays.directions.shape[1]])
        offset = aim.offset
        if offset is not None and (offset == offset[:, :1]).all():
            offset = offset[:, :1] if offset.any() else None
        self.far, self.gain, self.offset, self.cosines = (
            None if part is None else self._own(part) for part in (aim.rays.far, aim.gain, offset, aim.cosines)
        )

    def on(self, body_pos: Tensor, body_quat: Tensor) -> Aim:
        frame = body_pos.narrow(1, self.body, 1), body_quat.narrow(1, self.body, 1)
        measure = (None, None, None) if self.fill is None else (self.gain, self.offset, self.fill)
        rays = Rays(self.origins, self.directions, *frame, None, self.far, None, self.heading, self.columns, *measure)
        return Aim(rays, rays, self.gain, self.offset, self.cosines)
