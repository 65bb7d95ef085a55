"""`HeightScan`."""

from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchray import checks, limits, rotations
from torchray.checks import Array
from torchray.clock import Tick
from torchray.errors import TorchrayError
from torchray.ops import rays as in_torch
from torchray.scene import Scene
from torchray.scene.surfaces import lengths
from torchray.sensors.mount import Mount
from torchray.sensors.reader import Aim
from torchray.sensors.rig import Placement
from torchray.sensors.sensor import Sensor, SensorOptions, fingerprint
from torchray_kernels import layout
from torchray_kernels.query import Rays

# How far above a ray's start the surface is sought. It follows the scene's height, since it costs precision.
HEADROOM = (8.0, 100.0)
# The least of it over geoms that are declared to vary, whose height is not known.
VARIABLE_HEADROOM = 32.0
# The sine of the steepest x axis, at rest, that a mount takes its heading from.
STEEP = 0.95


def _row_length(points: Array) -> int:
    """Of a grid that is listed row by row, which the kernels then cast in tiles. Other patterns give 0."""
    for axis in (0, 1):
        length = int((points[:, axis] != points[0, axis]).argmax())
        if length > 1 and len(points) % length == 0 and not np.ptp(points[:, axis].reshape(-1, length), axis=1).any():
            return length
    return 0


def _height_of(scene: Scene) -> float:
    """From the lowest of its static geoms to the highest, or across its largest moving one."""
    records = scene.geometry().geoms.view(torch.float32).numpy()[scene.selection].astype(float)
    up, half, centre = (
        records[:, at : at + 3] for at in (layout.GEOM_ROTATION + 6, layout.GEOM_HALF, layout.GEOM_CENTRE)
    )
    half = half * (np.array(scene.kind)[scene.selection] != "plane")[:, None]
    middle, reach = records[:, layout.GEOM_POSITION + 2] + (up * centre).sum(1), (np.abs(up) * half).sum(1)
    static = scene.static.numpy()[scene.selection]
    span = np.ptp(np.r_[(middle + reach)[static], (middle - reach)[static]]) if static.any() else 0.0
    height = float(max(span, 2 * np.linalg.norm(half[~static], axis=1).max(initial=0)))
    own = None if scene.variables is None else scene.variables.encoded
    if own is None or not scene.selection[own.layout.geoms].any():
        return height
    # Any surface of the banks may come to stand on the rest.
    pool = scene.encoding.tables[1]
    return max(height + float((pool.high - pool.low)[:, 2].max(initial=0)), VARIABLE_HEADROOM - 1)


class HeightScan(Sensor):
    """Writes "height" [envs, points]: how far the mount is above the surface under each point. With a list of mounts
    it is [envs, mounts, points]. Where nothing lies within `max_distance` below the mount, it reads that, the largest
    drop. A point that starts in the ground reads the surface above it.

    `points` are [n, 2] or [n, 3] around the mount. `alignment` says what they turn with: its "heading", its "full"
    rotation, or nothing ("world"). Rays go straight down, unless `tilt_rays` turns them with a fully aligned mount.
    They start `lift` further back, so that they see what stands above the mount.
    "point" and "normal" are in the world frame.
    """

    casts_points = has_fixed_rays = False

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
        self.alignment = checks.choice("alignment", alignment, ("heading", "full", "world"))
        self.tilt_rays = bool(tilt_rays)
        if tilt_rays and alignment != "full":
            raise TorchrayError(f"tilt_rays needs alignment='full'; got {alignment!r}")
        self.lift = checks.number("lift", lift, least=0, most=layout.MAX_LENGTH - self.max_distance)
        limits.check("the scan", limits.elements(points) // 3 * len(mounts), "rays")
        offsets = lengths("points", points, ("n", "2 or 3"))
        if not len(offsets) or offsets.shape[1] not in (2, 3):
            raise TorchrayError(
                f"points must have the shape [n, 2] or [n, 3], with n at least 1; got {list(offsets.shape)}"
            )
        limits.check("the scan", len(offsets) * len(mounts), "rays")
        offsets = np.pad(offsets, [(0, 0), (0, 3 - offsets.shape[1])])
        if scene.description.native is None:
            self.headroom = float(np.clip(_height_of(scene) + 1, *HEADROOM) - min(offsets[:, 2].min(), 0))
        self.columns, self.level = _row_length(offsets), not np.ptp(offsets[:, 2])
        self.points, self.down = self.constant(offsets[None]), self.constant([[[0, 0, -1]]])
        self.origins = self.own(self.points - (self.lift + self.headroom) * self.down)
        self.offset = self.own(-self.origins[:, : 1 if self.level else None, 2])
        self.reach = min(max(self.max_distance - float(self.offset.min()), 0), layout.MAX_LENGTH)
        self.steep = self.rig.live_mounts is None and bool(self._is_steep(self.rig.nominal())[1].any())
        several = not isinstance(mount, Mount)
        self._describe("height", ("mount",) * several + ("point",), (len(mounts),) * several + (len(offsets),), "world")

    def spec(self) -> dict[str, Any]:
        own = {"alignment": self.alignment, "lift": self.lift, "tilt_rays": self.tilt_rays}
        return super().spec() | own | {"pattern": {"shape": self.shape, "fingerprint": fingerprint(self.points)}}

    def limits(self) -> tuple[Tensor, Tensor]:
        least, most = super().limits()
        return torch.full_like(least, -layout.MAX_LENGTH), most

    def _is_steep(self, nominal: Tensor) -> tuple[Tensor, Tensor]:
        """The mounts' rotations with their bodies at rest, and whether their x axes then point up or down."""
        at_rest = rotations.multiply(self.rig.rest[..., 3:], nominal[..., 3:])
        return at_rest, rotations.rotate(at_rest, self.down.flip(-1))[..., 2:].abs() > STEEP

    def _levelled(self, placed: Placement) -> Tensor:
        """A steep x axis swings right round when its body nods, so such a mount is turned up about its y axis."""
        at_rest, steep = self._is_steep(placed.nominal)
        level = rotations.multiply(rotations.conjugate(at_rest), rotations.heading(at_rest, by_y=True))
        pos, quat, drift = placed.mount.expand(max(len(level), len(placed.mount)), -1, -1).split([3, 4, 3], -1)
        return torch.cat([pos, torch.where(steep, rotations.multiply(quat, level), quat), drift], -1)

    def aim(self, placed: Placement, tick: Tick | None) -> Aim:
        heading = self.alignment == "heading"
        if heading and (self.steep or self.rig.may_move(self.world)):
            placed = placed._replace(mount=self._levelled(placed))
        rays = self._rays(placed, tick, self.down, columns=self.columns, heading=heading, offset=self.offset)
        if not heading or self.randomize.direction_jitter_deg:
            return Aim(self._one_by_one(rays), self.down)
        far = None if self.level else self.max_distance - self.offset
        return Aim(rays._replace(max_distance=max(self.reach, self.min_distance), far=far), self.down)

    def _one_by_one(self, rays: Rays) -> Rays:
        """In the world, for what the op's frames cannot say."""
        pos, quat = (part[:, :, None] for part in in_torch.frames(rays))
        upright = rotations.heading(quat) if rays.heading else rotations.identity(self.device)[:, 3:].expand_as(quat)
        turn = quat if self.alignment == "full" else upright
        origins, directions = in_torch.in_frames(rays._replace(origins=self.points))
        axis = rotations.rotate(turn, self.down) if self.tilt_rays else self.down
        directions = normalize(rotations.rotate(turn, directions) if self.tilt_rays else directions, dim=-1)
        origins = pos + rotations.rotate(turn, origins) - self.lift * axis - self.headroom * directions
        offset = ((self.lift + self.headroom) * axis - rotations.rotate(turn, self.points))[..., 2]
        gain = -axis[..., 2].expand_as(offset)
        # A ray that does not descend has no height to end at.
        far = torch.where(gain > 1e-6, (self.max_distance - offset) / gain.clamp(min=1e-6), self.reach).detach()
        far, gain, offset = (part.flatten(1) for part in (far, gain, offset))
        origins, directions = origins.flatten(1, 2), directions.expand_as(origins).flatten(1, 2)
        limits = self.min_distance, layout.MAX_LENGTH, self.cull_backfaces
        return Rays(
            origins, directions, *limits, far=far, columns=self.columns, gain=gain, offset=offset, fill=self.fill
        )
