"""`Lidar`."""

import math
from collections.abc import Iterable
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from torchray import checks, limits, rotations
from torchray.checks import Array
from torchray.errors import TorchrayError
from torchray.module import update_rows
from torchray.nn.clock import Tick
from torchray.nn.stage import Reading
from torchray.patterns import Beams
from torchray.scene import Scene
from torchray.sensors.aim import Aim
from torchray.sensors.keyed import Tensors
from torchray.sensors.mount import Mount
from torchray.sensors.rays import Frames, Rays
from torchray.sensors.sensor import FRAMES, Scan, Sensor, SensorOptions, fingerprint


class Lidar(Sensor):
    """Writes each of `outputs`, and "valid". "range" and the ids are [envs, rings, columns]; "point" and "normal" add
    an axis of 3, in `frame`.

    "sectors" is the nearest return in each of `sectors` equal slices of the full turn, clockwise from straight
    behind; a pair (bands, slices) also divides the pattern's elevations, from the top.

    With `sweep` above 0, the beams fire over that fraction of the time since the last frame, ending now, each from
    the sensor's pose at its own moment.
    """

    _measure = "range"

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
        **options: Unpack[SensorOptions],
    ) -> None:
        super().__init__(scene, [mount], max_distance, outputs, ("range", "sectors"), **options)
        if not isinstance(beams, Beams):
            raise TorchrayError(
                f"beams must come from torchray.patterns, such as patterns.vlp16(); got {type(beams).__name__}"
            )
        self.frame, self.sweep = checks.choice("frame", frame, FRAMES), checks.probability("sweep", sweep)
        self.scans, self.shape = beams.shape[0], beams.shape[1:]
        self._needs_state("a scan that moves on each frame", self.scans > 1)
        self._needs_state("sweep", self.sweep > 0)
        self.directions = self._own(torch.from_numpy(beams.directions).float().flatten(1, 2))
        origins = np.zeros((1, 1, 3)) if beams.origins is None else beams.origins
        self.origins = self._own(torch.from_numpy(origins).float().reshape(1, -1, 3))
        if (sectors is not None) != ("sectors" in self.outputs):
            raise TorchrayError("give both sectors=, their number, and 'sectors' among the outputs, or neither")
        if sectors is not None:
            counts = sectors if isinstance(sectors, tuple | list) and len(sectors) == 2 else (sectors,)
            self.sectors = tuple(checks.whole("sectors", count, least=1) for count in counts)
            limits.check("sectors", math.prod(self.sectors), "rays")
            self.sector_of = self._own(torch.from_numpy(_sector_of(beams, *(1, *self.sectors)[-2:])).flatten(1))
        if self.clock is not None:
            self.first_scan = self._own(torch.zeros(self.clock.num_envs, dtype=torch.int64))
            self.sweep_start, self.sweep_end = (
                self._own(torch.zeros(self.clock.num_envs, 1, 7, dtype=torch.float32)) for _ in range(2)
            )
        if self.sweep:
            moments, firing = np.unique(beams.firing, return_inverse=True)
            self.firing = self._own(torch.from_numpy(firing.ravel()))
            self.moments = self._own(
                torch.from_numpy(1 - self.sweep * (1 - (moments + 1) / (moments[-1] + 1))).float()[:, None]
            )
        self._allocate()

    def _settings(self) -> dict[str, Any]:
        pattern = {"shape": (self.scans, *self.shape), "fingerprint": fingerprint(self.directions + self.origins)}
        return super()._settings() | {"pattern": pattern}

    def _rigid(self) -> bool:
        return self.scans == 1 and not self.sweep

    def _current(self, table: Tensor, tick: Tick | None) -> Tensor:
        """Each environment's row of a table by scan."""
        return (
            table
            if self.scans == 1 or tick is None
            else table.index_select(0, (self.first_scan + tick.frame) % self.scans)
        )

    def _aim(self, frames: Frames, tick: Tick | None) -> Aim:
        if self.scans > 1 and tick is not None:
            update_rows(self.first_scan, tick.reset, torch.randint_like(self.first_scan, self.scans))
        nominal = Rays(self.origins, self._current(self.directions, tick))
        origins, directions = self._jittered(nominal, tick)
        if not self.sweep or tick is None:
            return Aim(Rays(origins, directions, *frames, columns=self.shape[-1]), nominal)
        now = torch.cat(frames, -1)
        start = update_rows(self.sweep_start, tick.advance, torch.where(tick.reset[:, None, None], now, self.sweep_end))
        self.sweep_end.copy_(now.detach())
        pos = (start[..., :3] + self.moments * (frames.pos - start[..., :3])).index_select(1, self.firing)
        quat = rotations.slerp(start[..., 3:], frames.quat, self.moments).index_select(1, self.firing)
        swept = Rays(pos + rotations.rotate(quat, origins), rotations.rotate(quat, directions), columns=self.shape[-1])
        return Aim(swept, nominal)

    def _output(self, name: str, scan: Scan, reading: Reading, outputs: Tensors) -> Tensor:
        if name != "sectors":
            return super()._output(name, scan, reading, outputs)
        ranges = torch.where(reading.valid, reading.value, torch.inf).flatten(1)
        sector = self._current(self.sector_of, scan.tick).expand_as(ranges)
        nearest = ranges.new_full((ranges.shape[0], math.prod(self.sectors)), torch.inf).scatter_reduce(
            1, sector, ranges, "amin"
        )
        nearest = nearest.unflatten(1, self.sectors)
        if self.outputs[0] == name:
            outputs["valid"] = nearest < torch.inf
        return torch.where(nearest < torch.inf, nearest, self.fill)

    def _blank(self, name: str, envs: int) -> Tensor:
        return (
            torch.zeros(envs, *self.sectors, device=self.device, dtype=torch.float32)
            if name == "sectors"
            else super()._blank(name, envs)
        )


def _sector_of(beams: Beams, bands: int, slices: int) -> Array:
    # A beam on a boundary belongs to the sector that starts there, however its angle was rounded.
    around = np.floor((np.pi - beams.azimuth) / (2 * np.pi) * slices + 1e-6) % slices
    below = (beams.elevation.max() - beams.elevation) / max(np.ptp(beams.elevation), 1e-12)
    sector: Array = np.minimum(np.floor(below * bands + 1e-6), bands - 1) * slices + around
    return sector.astype(np.int64)
