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
from torchray.module import by_rows
from torchray.ops import rays as in_torch
from torchray.patterns import Beams
from torchray.scene import Scene
from torchray.sensors.divergence import Cones
from torchray.sensors.mount import Mount
from torchray.sensors.reader import Aim
from torchray.sensors.rig import Placement
from torchray.sensors.sensor import Sensor, SensorOptions, fingerprint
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
        self.directions = self.constant(beams.directions).flatten(1, 2)
        self.origins = self.constant(np.zeros(3) if beams.origins is None else beams.origins).view(1, -1, 3)
        if not np.array_equiv(divergence_deg, 0) or (rays_per_beam, returns) != (7, "first"):
            self.cones = Cones(beams, divergence_deg, rays_per_beam, returns)
        if (sectors is not None) != ("sectors" in self.outputs):
            raise TorchrayError("give both sectors=, their number, and 'sectors' among the outputs, or neither")
        counts: tuple[int, ...] = ()
        if sectors is not None:
            given = sectors if isinstance(sectors, tuple | list) and len(sectors) == 2 else (sectors,)
            counts = tuple(checks.whole("sectors", count, least=1) for count in given)
            limits.check("sectors", math.prod(counts), "rays")
            self.sector_of = self.own(torch.from_numpy(_sector_of(beams, *(1, *counts)[-2:])).flatten(1))
        if self.scans > 1:
            self.first_scan = self.hold("first_scan", [self.num_envs or 0], torch.int64)
        moments, firing = np.unique(beams.firing.ravel(), return_inverse=True)
        self.moments = self.constant(1 - self.sweep * (1 - (moments[:, None] + 1) / (moments[-1] + 1)))
        if self.sweep:
            self.firing = self.own(torch.from_numpy(np.tile(firing, 1 if self.cones is None else self.cones.count)))
            # The sensor's pose at the frame before this one, and at this one.
            self.sweep_start = self.hold("sweep_start", (self.num_envs or 0, 1, 7))
            self.sweep_end = self.hold("sweep_end", (self.num_envs or 0, 1, 7))
        if "time" in self.outputs:
            self.time = self.own(self.moments[firing].T)
        if "ring" in self.outputs:
            self.ring = self.own(torch.from_numpy(np.indices(beams.shape[1:], np.int32)[0].reshape(1, -1)))
        self.casts_points = (frame == "world" or not self.sweep) and self.cones is None
        self._describe("range", ("ring", "column"), beams.shape[1:], frame, sectors=counts)

    def spec(self) -> dict[str, Any]:
        pattern = {"shape": (self.scans, *self.shape), "fingerprint": fingerprint(self.directions + self.origins)}
        wide = {} if self.cones is None else {"divergence_deg": self.cones.angles, "returns": self.cones.returns}
        return super().spec() | {"pattern": pattern} | wide

    def aim(self, placed: Placement, tick: Tick | None) -> Aim:
        scan = None
        if self.scans > 1 and tick is not None:
            first = tick.ledger.update(self.first_scan, tick.reset, tick.whole(0, self.scans - 1))
            scan = (first + tick.frame) % self.scans

        def now(table: torch.Tensor) -> torch.Tensor:
            return table if self.scans == 1 else table[:1] if scan is None else table.index_select(0, scan)

        pixels: dict[str, torch.Tensor] = {
            name: getattr(self, name) for name in ("ring", "time") if name in self.outputs
        }
        pixels |= {"sector": now(self.sector_of)} if self.description.sectors else {}
        directions = now(self.directions if self.cones is None else self.cones.directions)
        rays = self._rays(placed, tick, directions, columns=self.shape[-1])
        rays = rays if self.cones is None else rays._replace(origins=self.cones.origins)
        rays = self._swept(rays, tick) if self.sweep and tick is not None else rays
        if self.cones is None:
            return Aim(rays, directions, pixels)
        beams = self.directions.shape[1]
        centres = rays._replace(origins=rays.origins[:, :beams], directions=rays.directions[:, :beams])
        return Aim(centres, directions[:, :beams], pixels, rays)

    def _swept(self, rays: Rays, tick: Tick) -> Rays:
        """In the world, each from the pose at its own moment."""
        ledger = tick.ledger
        now = ledger.update(self.sweep_end, tick.due, torch.cat(in_torch.frames(rays), -1))
        start = ledger.update(self.sweep_start, tick.advance, by_rows(tick.reset, now, self.sweep_end))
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
