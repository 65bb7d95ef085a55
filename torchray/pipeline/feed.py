"""One real sensor's inputs, as the reading that the simulated one gave in training."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchray import rotations
from torchray.contract.protocols import Spec
from torchray.nn.join import BODY, NUMBER, START, STRIDE
from torchray.reading import POSE, Description, Reading
from torchray.settings import Configured

# A body's pose in the world: seven numbers, or the name of the input that has them.
Place = Sequence[float] | str
POSE_SPEC = Spec((7,), torch.float32)
IDENTITY = (0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0)


def pose_of(place: Place, given: Mapping[str, Tensor], like: Tensor) -> Tensor:
    """[batch, 7]."""
    if not isinstance(place, str):
        return torch.tensor(place, dtype=torch.float32, device=like.device).expand(len(like), 7)
    return torch.cat([given[place][:, :3], rotations.normalise(given[place][:, 3:])], 1)


class Feed(Configured):
    """Values that are zero, not finite or outside the sensor's range become its value for a miss."""

    def __init__(
        self,
        *,
        quantity: str,
        axes: Sequence[str],
        shape: Sequence[int],
        fill: float,
        least: Tensor,
        most: Tensor,
        holes: float | None,
        flat: bool,
        driver: Any = None,
        others: Mapping[str, Spec] | None = None,
        stride: Tensor | None = None,
        start: Tensor | None = None,
        mount: Sequence[float] | None = None,
        body: Place = IDENTITY,
        frame: Place | None = None,
    ) -> None:
        """`others` are further outputs that the robot supplies, by what one element has.

        A reading that will be joined needs its rays, its `mount` in its `body`, and the join's body as `frame`.
        """
        super().__init__()
        self.to(most.device)
        self.shape, self.fill, self.holes, self.least, self.most = tuple(shape), fill, holes, least, most
        self.driver, self.others, self.stride, self.start = driver, dict(others or {}), stride, start
        self.mount, self.body, self.frame = mount, body, frame
        self.description = Description(
            quantity, "m", tuple(axes), self.shape, fill, "sensor", (quantity, *self.others), float(most.max()), fill
        ).replace(flat=flat)
        self.inputs = {"reading": Spec(self.shape, torch.float32)} if driver is None else dict(driver.inputs)
        elements = self.inputs["reading"].shape[: 1 if "count" in self.inputs else None]
        self.inputs |= {name: Spec((*elements, *one.shape), one.dtype) for name, one in self.others.items()}
        self.inputs |= {place: POSE_SPEC for place in (body, frame) if isinstance(place, str)}

    def forward(self, given: Mapping[str, Tensor], number: Tensor | None = None) -> Reading:
        """`number` is that of the frame, for a join."""
        measured, pixels = given["reading"], {name: given[name] for name in self.others}
        batch, stride = len(measured), self.stride
        if self.driver is not None:
            measured, moved, along = self.driver(given)
            measured, stride = measured.reshape(batch, *self.shape), stride if along is None else along
            pixels = {
                name: moved(x).reshape(batch, *self.shape, *self.others[name].shape) for name, x in pixels.items()
            }
        valid = (measured >= self.least) & (measured <= self.most)
        # A driver may give a miss as the greatest range, as the simulated sensor does.
        valid = valid & (measured != self.fill) if self.fill >= self.description.reach * (1 - 1e-6) else valid
        hole = (measured == 0) | measured.isnan()
        missed = self.fill if self.holes is None else torch.where(hole, self.holes, self.fill)
        frame = {} if number is None else {NUMBER: number}
        if self.mount is not None:
            for name, rays in ((STRIDE, stride), (START, self.start)):
                if rays is not None:
                    pixels[name] = rays.reshape(-1, *self.shape, 3).expand(batch, *self.shape, 3)
            frame[POSE] = rotations.compose(*(pose_of(place, given, measured) for place in (self.body, self.mount)))
            if self.frame is not None:
                frame[f"{BODY}0"] = pose_of(self.frame, given, measured)
        return Reading(torch.where(valid, measured, missed), valid, self.description, pixels, frame)
