"""A sensor's rays as lines: an element's point is origin + measurement * step."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from torchray import rotations
from torchray.ops import rays as in_torch
from torchray.sensors.rig import Placement
from torchray_kernels.query import Rays

if TYPE_CHECKING:
    from torchray.sensors.reader import Aim
    from torchray.sensors.sensor import Sensor

Lines = tuple[Tensor, Tensor]


def frame_of_points(sensor: "Sensor", placed: Placement) -> Tensor | None:
    """The sensor's pose in the frame asked for, unless that is the world."""
    if sensor.description.frame == "sensor":
        return rotations.identity(sensor.device)[None]
    return placed.nominal if sensor.description.frame == "body" else None


def of_points(sensor: "Sensor", placed: Placement, aim: "Aim") -> Lines:
    """In the frame asked for. The sensor does not know its errors, but the world does."""
    frame = frame_of_points(sensor, placed)
    if frame is None:
        return _in_world(aim.rays)
    (origins, steps), (pos, quat) = believed(sensor, placed, aim), frame.split([3, 4], -1)
    return pos + rotations.rotate(quat, origins), rotations.rotate(quat, steps)


def believed(sensor: "Sensor", placed: Placement, aim: "Aim") -> Lines:
    """Without its errors, in the frame of its first mount, since stages may move elements between mounts."""
    if sensor.description.quantity == "height":
        ideal = sensor.aim(placed._replace(mount=pad(placed.nominal, (0, 3))), None)
        (origins, steps), (pos, quat) = _in_world(ideal.rays), placed.believed()[:, :1].split([3, 4], -1)
        back = rotations.conjugate(quat)
        return rotations.rotate(back, origins - pos), rotations.rotate(back, steps)
    is_depth = sensor.description.quantity == "depth"
    return sensor.origins, _per_unit(aim.nominal, aim.nominal[..., 0]) if is_depth else aim.nominal


def _in_world(rays: Rays) -> Lines:
    (origins, directions), (gain, offset) = in_torch.in_world(rays), in_torch.scale(rays)
    # A bad ray puts its point at zero, as in the op.
    good = (origins + directions).isfinite().all(-1) & directions.any(-1)
    origins, directions = (torch.where(good[..., None], part, 0) for part in (origins, directions))
    steps = normalize(directions, dim=-1)
    steps = _per_unit(steps, gain) if isinstance(gain, Tensor) else steps
    return origins - torch.where(good, offset, 0)[..., None] * steps if isinstance(offset, Tensor) else origins, steps


def _per_unit(directions: Tensor, gain: Tensor) -> Tensor:
    return directions / torch.where(gain.abs() > 1e-9, gain, 1)[..., None]
