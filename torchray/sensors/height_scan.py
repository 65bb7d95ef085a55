"""`HeightScan`."""

from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from torchray import checks, limits
from torchray.checks import Array
from torchray.errors import TorchrayError
from torchray.nn.clock import Tick
from torchray.scene import Scene
from torchray.scene.surfaces import lengths
from torchray.sensors.aim import Aim
from torchray.sensors.mount import Mount
from torchray.sensors.rays import Frames, Rays
from torchray.sensors.sensor import Sensor, SensorOptions, fingerprint
from torchray_kernels import layout


def _row_length(points: Array) -> int:
    """Of a grid that is listed row by row, which the kernels then cast in tiles. Other patterns give 0."""
    for axis in (0, 1):
        length = int((points[:, axis] != points[0, axis]).argmax())
        if length > 1 and len(points) % length == 0 and not np.ptp(points[:, axis].reshape(-1, length), axis=1).any():
            return length
    return 0


class HeightScan(Sensor):
    """Writes "height" [envs, points]: how far the mount is above the surface under each point. With a list of mounts
    it is [envs, mounts, points]. Where nothing lies within `max_distance` below, it reads that, the largest drop.

    `points` are [n, 2] or [n, 3] around the mount. `alignment` says what they turn with: its "heading", its "full"
    rotation, or nothing ("world"). Rays start `lift` higher, along the world's vertical, so that they see ground
    above the mount. They go straight down, unless `tilt_rays` turns them with a fully aligned mount.
    "point" and "normal" are in the world frame.
    """

    _measure = "height"

    def __init__(
        self,
        scene: Scene,
        mount: Mount | Sequence[Mount],
        points: Any,
        *,
        max_distance: float,
        alignment: str = "heading",
        lift: float = 0.0,
        tilt_rays: bool = False,
        outputs: Iterable[str] = ("height",),
        **options: Unpack[SensorOptions],
    ) -> None:
        mounts: Any = mount if isinstance(mount, list | tuple) else [mount]
        super().__init__(scene, mounts, max_distance, outputs, ("height",), **options)
        self.alignment, self.tilt_rays = (
            checks.choice("alignment", alignment, ("heading", "full", "world")),
            bool(tilt_rays),
        )
        if tilt_rays and alignment != "full":
            raise TorchrayError(f"tilt_rays needs alignment='full'; got {alignment!r}")
        self.lift = checks.number("lift", lift, least=0, most=layout.MAX_LENGTH - self.max_distance)
        self.caster.max_distance += self.lift
        limits.check("the scan", limits.elements(points) // 3 * len(mounts), "rays")
        offsets = lengths("points", points, ("n", "2 or 3"))
        if not len(offsets) or offsets.shape[1] not in (2, 3):
            raise TorchrayError(
                f"points must have the shape [n, 2] or [n, 3], with n at least 1; got {list(offsets.shape)}"
            )
        limits.check("the scan", len(offsets) * len(mounts), "rays")
        offsets = np.pad(offsets, [(0, 0), (0, 3 - offsets.shape[1])])
        self.shape = (len(offsets),) if isinstance(mount, Mount) else (len(mounts), len(offsets))
        self.points, self.down = (
            self._own(torch.from_numpy(offsets).float()[None]),
            self._own(torch.tensor([[[0.0, 0, -1]]], dtype=torch.float32)),
        )
        self.columns = _row_length(offsets)
        self.level = self._own(torch.tensor([[[1.0, 0, 0, 0]]], dtype=torch.float32))
        self.level_offset = self._own(-(self.lift + self.points[..., 2]).repeat(1, len(mounts)))
        self._allocate()

    def _settings(self) -> dict[str, Any]:
        own = {"alignment": self.alignment, "lift": self.lift, "tilt_rays": self.tilt_rays}
        return super()._settings() | own | {"pattern": {"shape": self.shape, "fingerprint": fingerprint(self.points)}}

    def _rigid(self) -> bool:
        pos, quat = self.rig.nominal()
        return self.alignment == "heading" and not pos.any() and not quat[..., 1:].any()

    def _aim(self, frames: Frames, tick: Tick | None) -> Aim:
        nominal = Rays(self.points, self.down)
        origins, directions = self._jittered(nominal, tick)
        pos = frames.pos - self.lift * self.down if self.lift else frames.pos
        if self.alignment != "full":
            heading = self.alignment == "heading"
            rays = Rays(
                origins, directions, pos, frames.quat if heading else self.level, heading=heading, columns=self.columns
            )
            return Aim(rays, nominal, None, self.level_offset)
        offsets, tilted = Rays(self.points, self.down, torch.zeros_like(pos), frames.quat).in_world()
        offset = -(self.lift + offsets[..., 2])
        rays = Rays(origins, directions, pos, frames.quat, columns=self.columns)
        if self.tilt_rays:
            return Aim(rays, nominal, -tilted[..., 2], offset)
        repeats = pos.shape[1] if directions.shape[1] > 1 else 1
        return Aim(Rays(rays.in_world()[0], directions.repeat(1, repeats, 1)), nominal, None, offset)

    @property
    def _reach(self) -> float:
        return self.caster.max_distance

    def _limits(self) -> tuple[Tensor, Tensor]:
        return torch.tensor(-layout.MAX_LENGTH, device=self.device, dtype=torch.float32), super()._limits()[1]
