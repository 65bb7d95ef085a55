"""`DepthCamera`."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, Unpack

import torch
from torch import Tensor

from torchray import checks, rotations
from torchray.errors import TorchrayError
from torchray.module import update_rows
from torchray.nn.clock import Tick
from torchray.nn.image import Crop
from torchray.nn.stage import Reading
from torchray.scene import Scene
from torchray.sensors.aim import Aim
from torchray.sensors.keyed import Tensors
from torchray.sensors.lens import Pinhole
from torchray.sensors.mount import Mount
from torchray.sensors.rays import Frames, Rays
from torchray.sensors.sensor import FRAMES, Scan, Sensor, SensorOptions
from torchray_kernels import layout


class DepthCamera(Sensor):
    """Writes images [envs, channels, H, W], row 0 at the top: each of `outputs`, and "valid".

    "depth" is measured along the optical axis and "range" along the ray; `limit` says which `max_distance` bounds.
    "point" and "normal" have three channels, in `frame`. "geom_id", "body_id" and "face_id" are -1 where invalid.
    With `nominal_axis`, depth is measured along the axis that the camera would have without its randomization.
    """

    def __init__(
        self,
        scene: Scene,
        mount: Mount,
        lens: Pinhole,
        *,
        max_distance: float,
        outputs: Iterable[str] = ("depth",),
        limit: str = "range",
        frame: str = "sensor",
        nominal_axis: bool = False,
        **options: Unpack[SensorOptions],
    ) -> None:
        super().__init__(scene, [mount], max_distance, outputs, ("depth", "range"), **options)
        if not isinstance(lens, Pinhole):
            raise TorchrayError(f"lens must be a Pinhole, such as Pinhole.from_fov(...); got {type(lens).__name__}")
        self.lens, self.nominal_axis = lens, bool(nominal_axis)
        self.limit, self.frame = (
            checks.choice("limit", limit, ("range", "depth")),
            checks.choice("frame", frame, FRAMES),
        )
        self._measure = next((name for name in self.outputs if name in ("depth", "range")), "range")
        if limit == "depth":
            self.caster.max_distance = layout.MAX_LENGTH
        errors = self.randomize
        self.varies = bool(errors.focal_length or errors.principal_point)
        if self.varies and self.clock is not None:
            self.lens_bounds = self._own(
                torch.tensor([errors.focal_length, errors.principal_point, errors.principal_point], dtype=torch.float32)
            )
            self.lens_errors = self._own(torch.zeros(self.clock.num_envs, 1, 3, dtype=torch.float32))
        self._set_pixels(lens.pixels())
        if ("depth" in self.outputs or limit == "depth") and ((self.cosines <= 0) & self.directions.any(-1)).any():
            raise TorchrayError("this lens sees 180 degrees or more, where depth has no meaning; use outputs=['range']")

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"lens": asdict(self.lens), "limit": self.limit}

    def _set_pixels(self, pixels: Tensor) -> None:
        self.shape = (1, *pixels.shape[:2])
        directions = self.lens.unproject(pixels).reshape(1, -1, 3).float()
        self.pixels, self.directions = self._own(pixels.reshape(1, -1, 2).float()), self._own(directions)
        self.cosines, self.origin = self._own(directions[..., 0]), self._own(torch.zeros(1, 1, 3, dtype=torch.float32))
        self._allocate()

    def _crop(self, crop: Crop) -> None:
        """From now on, cast only the pixels that this crop keeps."""
        self._set_pixels(self.lens.pixels()[crop._window(self._blank("valid", 0))])

    def _aim(self, frames: Frames, tick: Tick | None) -> Aim:
        directions, cosines = self.directions, self.cosines
        if self.varies and tick is not None:
            errors = update_rows(
                self.lens_errors, tick.reset, (2 * torch.rand_like(self.lens_errors) - 1) * self.lens_bounds
            )
            directions = self.lens.unproject((self.pixels - errors[..., 1:]) / (1 + errors[..., :1]))
            cosines = directions[..., 0]
        if self.nominal_axis and self.rig.randomized:
            cosines = rotations.rotate(rotations.from_rpy(self.rig.errors[:, :, 1]), directions)[..., 0]
        far = self.max_distance / cosines.clamp(min=1e-9) if self.limit == "depth" else None
        rays = Rays(*self._jittered(Rays(self.origin, directions), tick), *frames, far=far, columns=self.shape[-1])
        return Aim(
            rays, Rays(self.origin, self.directions), cosines if self._measure == "depth" else None, cosines=cosines
        )

    def _output(self, name: str, scan: Scan, reading: Reading, outputs: Tensors) -> Tensor:
        if name not in ("depth", "range"):
            return super()._output(name, scan, reading, outputs)
        distance = self._distance(scan, reading)
        value = distance * scan.aim.cosines if name == "depth" else distance
        return torch.where(reading.valid, value.reshape(reading.value.shape), self.fill)

    def _arrange_vectors(self, vectors: Tensor) -> Tensor:
        return vectors.mT.reshape(vectors.shape[0], 3, *self.shape[1:])

    def _limits(self) -> tuple[Tensor, Tensor]:
        least, most = super()._limits()
        cosines = self.cosines.reshape(self.shape)
        most = most / cosines.clamp(min=1e-9) if self.limit == "depth" else most
        return (least * cosines, most * cosines) if self._measure == "depth" else (least, most)
