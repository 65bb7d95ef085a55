"""`Lidar`."""

import math
from collections.abc import Iterable
from typing import Any, Unpack

import numpy as np
import torch

from torchray import checks, limits, rotations
from torchray.checks import Array
from torchray.clock import Tick
from torchray.errors import TorchrayError
from torchray.ops import rays as in_torch
from torchray.patterns import Beams
from torchray.scene import Scene
from torchray.sensors.divergence import RETURNS, checked_divergence, cones
from torchray.sensors.mount import Mount
from torchray.sensors.rig import Placement
from torchray.sensors.sensor import Aim, Sensor, SensorOptions, fingerprint
from torchray_kernels.query import Rays


class Lidar(Sensor):
    """Writes each of `outputs`, and "valid". "range" and the ids are [envs, rings, columns]; "point" and "normal" add
    an axis of 3, in `frame`.

    "sectors" is the nearest return in each of `sectors` equal slices of the full turn, clockwise from straight
    behind; a pair (bands, slices) also divides the pattern's elevations, from the top.

    With `sweep` above 0, the beams fire over that fraction of the time since the last frame, ending now, each from
    the sensor's pose at its own moment. "time" is that moment, from 0 at the last frame to 1 at this one, and "ring"
    each beam's row.

    With `divergence_deg`, a beam is a cone of that full angle, or of a pair (across, up). Of its `rays_per_beam`, it
    `returns` the "first", the "last" or the "strongest" hit, placed on its centre.
    """

    def __init__(
        self,
        scene: Scene,
        mount: Mount,
        beams: Beams,
        *,
        max_distance: float,
        outputs: Iterable[str] = ("range",),
        frame: str = "sensor",
        sectors: int | tuple[int, int] | None = None,
        sweep: float = 0.0,
        divergence_deg: float | tuple[float, float] = 0.0,
        rays_per_beam: int = 7,
        returns: str = "first",
        **options: Unpack[SensorOptions],
    ) -> None:
        super().__init__(scene, [mount], max_distance, outputs, ("range", "sectors", "ring", "time"), **options)
        if not isinstance(beams, Beams):
            raise TorchrayError(
                f"beams must come from torchray.patterns, such as patterns.vlp16(); got {type(beams).__name__}"
            )
        self.sweep, self.scans = checks.probability("sweep", sweep), beams.shape[0]
        self.needs_state("a scan that moves on each frame", self.scans > 1)
        self.needs_state("sweep", self.sweep > 0)
        self.has_fixed_rays = self.scans == 1
        self.directions = self.own(torch.from_numpy(beams.directions).float().flatten(1, 2))
        origins = np.zeros((1, 1, 3)) if beams.origins is None else beams.origins
        self.origins = self.own(torch.from_numpy(origins).float().reshape(1, -1, 3))
        self._diverge(beams, checked_divergence(divergence_deg), rays_per_beam, returns)
        if (sectors is not None) != ("sectors" in self.outputs):
            raise TorchrayError("give both sectors=, their number, and 'sectors' among the outputs, or neither")
        counts: tuple[int, ...] = ()
        if sectors is not None:
            given = sectors if isinstance(sectors, tuple | list) and len(sectors) == 2 else (sectors,)
            counts = tuple(checks.whole("sectors", count, least=1) for count in given)
            limits.check("sectors", math.prod(counts), "rays")
            self.sector_of = self.own(torch.from_numpy(_sector_of(beams, *(1, *counts)[-2:])).flatten(1))
        if self.scans > 1 and self.num_envs is not None:
            self.first_scan = self.hold("first_scan", [self.num_envs], torch.int64)
        if self.sweep and self.num_envs is not None:
            # The sensor's pose at the frame before this one, and at this one.
            self.sweep_start, self.sweep_end = (
                self.hold(name, (self.num_envs, 1, 7)) for name in ("sweep_start", "sweep_end")
            )
        moments, firing = np.unique(beams.firing.ravel(), return_inverse=True)
        times = torch.from_numpy(1 - self.sweep * (1 - (moments + 1) / (moments[-1] + 1))).float()
        if self.sweep:
            self.firing = self.own(torch.from_numpy(np.tile(firing, self.rays_per_beam)))
            self.moments = self.own(times[:, None])
        if "time" in self.outputs:
            self.time = self.own(times[firing][None])
        if "ring" in self.outputs:
            self.ring = self.own(torch.from_numpy(np.indices(beams.shape[1:], np.int32)[0].reshape(1, -1)))
        self.casts_points = (frame == "world" or not self.sweep) and self.rays_per_beam == 1
        self._finish("range", ("ring", "column"), beams.shape[1:], frame, sectors=counts)

    def _diverge(self, beams: Beams, angles: tuple[float, float], count: int, returns: str) -> None:
        self.divergence_deg, self.returns = angles, checks.choice("returns", returns, RETURNS)
        if not any(angles):
            if (count, returns) != (7, "first"):
                raise TorchrayError("a beam with no width has one ray and one return; give divergence_deg too")
            return
        self.rays_per_beam = checks.whole("rays_per_beam", count, least=3)
        limits.check("the pattern, with its rays per beam,", math.prod(beams.shape) * self.rays_per_beam, "rays")
        self.cone_directions = self.own(
            torch.from_numpy(cones(beams, angles, self.rays_per_beam)).float().flatten(1, 3)
        )
        self.cone_origins = self.own(self.origins.repeat(1, 1 if beams.origins is None else self.rays_per_beam, 1))

    def spec(self) -> dict[str, Any]:
        pattern = {"shape": (self.scans, *self.shape), "fingerprint": fingerprint(self.directions + self.origins)}
        wide = {"divergence_deg": self.divergence_deg, "returns": self.returns} if self.rays_per_beam > 1 else {}
        return super().spec() | {"pattern": pattern} | wide

    def aim(self, placed: Placement, tick: Tick | None) -> Aim:
        wide = self.rays_per_beam > 1
        tables = [
            self.cone_directions if wide else self.directions,
            *([self.sector_of] if self.description.sectors else []),
        ]
        if self.scans > 1 and tick is not None:
            first = tick.ledger.update(self.first_scan, tick.reset, tick.whole(0, self.scans - 1))
            directions, *sector = (table.index_select(0, (first + tick.frame) % self.scans) for table in tables)
        else:
            directions, *sector = [table[:1] for table in tables] if self.scans > 1 else tables
        rays = self._rays(placed, tick, directions, columns=self.shape[-1])
        rays = rays._replace(origins=self.cone_origins) if wide else rays
        rays = self._swept(rays, tick) if self.sweep and tick is not None else rays
        pixels: dict[str, torch.Tensor] = {
            name: getattr(self, name) for name in ("ring", "time") if name in self.outputs
        }
        pixels |= {"sector": sector[0]} if sector else {}
        if not wide:
            return Aim(rays, directions, pixels)
        beams = self.directions.shape[1]
        centres = rays._replace(origins=rays.origins[:, :beams], directions=rays.directions[:, :beams])
        return Aim(centres, directions[:, :beams], pixels, rays)

    def _swept(self, rays: Rays, tick: Tick) -> Rays:
        """In the world, each from the pose at its own moment."""
        ledger = tick.ledger
        now = ledger.update(self.sweep_end, tick.due, torch.cat(in_torch.frames(rays), -1))
        start = ledger.update(
            self.sweep_start, tick.advance, torch.where(tick.reset[:, None, None], now, self.sweep_end)
        )
        pos = (start[..., :3] + self.moments * (now - start)[..., :3]).index_select(1, self.firing)
        quat = rotations.slerp(start[..., 3:], now[..., 3:], self.moments).index_select(1, self.firing)
        origins, directions = (rotations.rotate(quat, part[:, 0]) for part in in_torch.in_frames(rays))
        return rays._replace(
            origins=pos + origins, directions=directions, frame_pos=None, frame_quat=None, mount=None, key=None
        )


def _sector_of(beams: Beams, bands: int, slices: int) -> Array:
    # A beam on a boundary belongs to the sector that starts there, however its angle was rounded.
    around = np.floor((np.pi - beams.azimuth) / (2 * np.pi) * slices + 1e-6) % slices
    below = (beams.elevation.max() - beams.elevation) / max(np.ptp(beams.elevation), 1e-12)
    sector: Array = np.minimum(np.floor(below * bands + 1e-6), bands - 1) * slices + around
    return sector.astype(np.int32)
