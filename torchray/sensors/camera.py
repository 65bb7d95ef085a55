"""`DepthCamera`."""

from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any, Unpack

import torch
from torch import Tensor

from torchray import checks, rotations
from torchray.clock import Tick
from torchray.errors import TorchrayError
from torchray.ops import rays as in_torch
from torchray.reading import IMAGE, Optics
from torchray.scene import Scene
from torchray.sensors.frames import FollowedLens, is_followed
from torchray.sensors.lens import Pinhole
from torchray.sensors.mount import Mount
from torchray.sensors.orthographic import Orthographic
from torchray.sensors.reader import Aim
from torchray.sensors.rig import Placement
from torchray.sensors.sensor import Sensor, SensorOptions


class DepthCamera(Sensor):
    """Writes images [envs, channels, H, W], row 0 at the top: each of `outputs`, and "valid".

    "depth" is measured along the optical axis and "range" along the ray; `limit` says which of them `min_distance`,
    `blind_distance` and `max_distance` bound.
    "point" and "normal" have three channels, in `frame`. "geom_id", "body_id" and "face_id" are -1 where invalid.
    With `nominal_axis`, depth is measured along the axis that the camera would have without its randomization.
    """

    def __init__(
        self,
        scene: Scene,
        mount: Mount,
        lens: Pinhole | Orthographic,
        *,
        max_distance: float,
        outputs: Iterable[str] = ("depth",),
        limit: str = "range",
        frame: str = "sensor",
        nominal_axis: bool = False,
        **options: Unpack[SensorOptions],
    ) -> None:
        super().__init__(scene, [mount], max_distance, outputs, ("depth", "range"), **options)
        if not isinstance(lens, Pinhole | Orthographic):
            raise TorchrayError(
                f"lens must be a Pinhole, such as Pinhole.from_fov(...), or an Orthographic; got {type(lens).__name__}"
            )
        self.lens: Any = lens
        self.nominal_axis, self.limit = bool(nominal_axis), checks.choice("limit", limit, ("range", "depth"))
        self._set_pixels(lens.pixels())
        self.has_depth = not ((self.directions[..., 0] <= 0) & self.directions.any(-1)).any()
        if ("depth" in self.outputs or limit == "depth") and not self.has_depth:
            raise TorchrayError("this lens sees 180 degrees or more, where depth has no meaning; use outputs=['range']")
        bounds = self.randomize.focal_length, self.randomize.principal_point, self.randomize.principal_point
        self.varies, parallel = any(bounds), isinstance(lens, Orthographic)
        if parallel and (self.varies or nominal_axis):
            raise TorchrayError("an orthographic lens has no focal_length, principal_point or nominal_axis to set")
        if self.varies:
            self.lens_bounds = self.constant(bounds)
            self.lens_errors = self.hold("lens_errors", (self.num_envs or 0, 1, 3))
        self.distorts = isinstance(lens, Pinhole) and bool(lens.radial_tangential or lens.fisheye)
        self.casts_points = frame == "world" or not (self.varies and self.distorts)
        self.ahead = self.constant([[[1, 0, 0]]])
        named = lens if isinstance(lens, Pinhole) and lens.camera in list(scene.description.cameras) else None
        self.followed = None if named is None else FollowedLens(self.world, named)
        measured = (name for name in self.outputs if name in ("depth", "range"))
        quantity = next(measured, "depth" if self.has_depth else "range")
        optics = Optics(lens.fx, 0.0) if isinstance(lens, Pinhole) and not lens.fisheye else None
        self._describe(quantity, IMAGE, (1, lens.height, lens.width), frame, optics=optics, parallel=parallel)

    def _set_pixels(self, pixels: Tensor) -> None:
        self.pixels = self.constant(pixels.reshape(1, -1, 2))
        self.directions = self.constant(self.lens.unproject(pixels).reshape(1, -1, 3))
        self.cosines = self.own(self.directions[..., 0])
        starts = -self.pixels if isinstance(self.lens, Orthographic) else self.pixels.new_zeros(1, 1, 2)
        self.origins = self.own(torch.nn.functional.pad(starts, (1, 0)))

    def narrow(self, window: Callable[[Tensor], Tensor]) -> None:
        """Cast only the pixels that `window` keeps of an image. For a pipeline's source, before it is prepared."""
        pixels = window(self.lens.pixels().movedim(-1, 0)).movedim(0, -1)
        self._set_pixels(pixels)
        optics = self.description.optics
        optics = optics and Optics(optics.focal_length, round(float(pixels[0, 0, 0]) + self.lens.cx - 0.5))
        self.description = self.description.replace(shape=(1, *pixels.shape[:2]), optics=optics)

    def spec(self) -> dict[str, Any]:
        lens = {name: value for name, value in asdict(self.lens).items() if name != "camera"}
        return super().spec() | {"lens": lens, "limit": self.limit}

    def limits(self) -> tuple[Tensor, Tensor]:
        (least, most), cosines = super().limits(), self.cosines.reshape(self.shape).clamp(min=1e-9)
        if self.limit == self.description.quantity:
            return least, most
        return (least * cosines, most * cosines) if self.limit == "range" else (least / cosines, most / cosines)

    def aim(self, placed: Placement, tick: Tick | None) -> Aim:
        pixels, nominal, cosines = self.pixels, self.directions, self.cosines
        if self.followed is not None and is_followed(self.world, [self.followed.frame]):
            pixels = self.followed(self.world, pixels, placed.body_pos.shape[0])
            nominal = self.lens.unproject(pixels)
            cosines = nominal[..., 0]
        directions, bend, axis, is_depth = nominal, self.ahead, self.ahead, self.description.quantity == "depth"
        if self.varies and tick is not None:
            errors = tick.ledger.update(self.lens_errors, tick.reset, (2 * tick.uniform(1, 3) - 1) * self.lens_bounds)
            zoom, (right, down) = 1 / (1 + errors[..., :1]), errors[..., 1:].chunk(2, -1)
            if self.distorts:
                directions = self.lens.unproject((pixels - errors[..., 1:]) * zoom)
            else:
                bend = torch.cat([zoom, right * zoom / self.lens.fx, down * zoom / self.lens.fy], -1)
        if self.nominal_axis and placed.turn is not None:
            axis = rotations.rotate(rotations.conjugate(placed.turn), axis)
        optics: dict[str, Any] = {"gain": cosines} if is_depth else {}
        if (self.varies and tick is not None) or axis is not self.ahead or self.limit == "depth":
            lens = torch.cat(torch.broadcast_tensors(bend, axis), -1)
            optics = {"lens": lens, "depth": is_depth, "depth_limits": self.limit == "depth"}
        rays = self._rays(placed, tick, directions, columns=self.shape[-1], **optics)
        # The other of depth and range comes from these, and so does the depth that noise may need.
        other = "range" if is_depth else "depth"
        needed = other in self.outputs or (not is_depth and self.has_depth and self.reader.spoilt)
        return Aim(rays, nominal, {"cosine": in_torch.cosines(rays)} if needed else {})
