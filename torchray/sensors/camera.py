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
from torchray.sensors.frames import followed, is_followed
from torchray.sensors.lens import Pinhole
from torchray.sensors.mount import Mount
from torchray.sensors.orthographic import Orthographic
from torchray.sensors.rig import Placement
from torchray.sensors.sensor import Aim, Sensor, SensorOptions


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
        self.nominal_axis, parallel = bool(nominal_axis), isinstance(lens, Orthographic)
        self.limit = checks.choice("limit", limit, ("range", "depth"))
        self._set_pixels(lens.pixels())
        cameras = list(scene.description.cameras)
        self.camera = None
        if isinstance(lens, Pinhole) and lens.camera is not None and lens.camera in cameras:
            self.camera = cameras.index(lens.camera)
            self.world.frames_read |= {("lens", self.camera)}
            self.unchanged = self.own(torch.tensor([[1, 1, 0, 0]], dtype=torch.float32))
            self.focal = self.own(torch.tensor([lens.fx, lens.fy], dtype=torch.float32))
        self.has_depth = not ((self.directions[..., 0] <= 0) & self.directions.any(-1)).any()
        if ("depth" in self.outputs or limit == "depth") and not self.has_depth:
            raise TorchrayError("this lens sees 180 degrees or more, where depth has no meaning; use outputs=['range']")
        errors, self.distorts = (
            self.randomize,
            isinstance(lens, Pinhole) and bool(lens.radial_tangential or lens.fisheye),
        )
        self.varies = bool(errors.focal_length or errors.principal_point)
        if parallel and (self.varies or nominal_axis):
            raise TorchrayError(
                "an orthographic lens has no focal_length, principal_point or nominal_axis; leave them out"
            )
        if self.varies and self.num_envs is not None:
            bounds = errors.focal_length, errors.principal_point, errors.principal_point
            self.lens_bounds = self.own(torch.tensor(bounds, dtype=torch.float32))
            self.lens_errors = self.hold("lens_errors", (self.num_envs, 1, 3))
        self.casts_points = frame == "world" or not (self.varies and self.distorts)
        self.unbent, self.axis = (self.own(torch.tensor([[[1, 0, 0]]], dtype=torch.float32)) for _ in range(2))
        measures = (
            *(name for name in self.outputs if name in ("depth", "range")),
            "depth" if self.has_depth else "range",
        )
        optics = Optics(lens.fx, 0.0) if isinstance(lens, Pinhole) and not lens.fisheye else None
        self._finish(measures[0], IMAGE, (1, lens.height, lens.width), frame, optics=optics, parallel=parallel)

    def _set_pixels(self, pixels: Tensor) -> None:
        self.pixels = self.own(pixels.reshape(1, -1, 2).float())
        self.directions = self.own(self.lens.unproject(pixels).reshape(1, -1, 3).float())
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

    def _now(self, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        """Pixels, their directions and their cosines, with the intrinsics that the simulator's camera has now."""
        if self.camera is None or not is_followed(self.world, "lens"):
            return self.pixels, self.directions, self.cosines
        zoom, shift = followed(self.world, "lens", self.camera, self.unchanged)[:rows, None].chunk(2, -1)
        pixels = (self.pixels + shift * self.focal) / zoom
        directions = self.lens.unproject(pixels)
        return pixels, directions, directions[..., 0]

    def aim(self, placed: Placement, tick: Tick | None) -> Aim:
        pixels, nominal, cosines = self._now(placed.body_pos.shape[0])
        directions, bend, axis = nominal, self.unbent, self.axis
        varies, turns = self.varies and tick is not None, self.nominal_axis and placed.turn is not None
        if self.varies and tick is not None:
            errors = tick.ledger.update(self.lens_errors, tick.reset, (2 * tick.uniform(1, 3) - 1) * self.lens_bounds)
            zoom = 1 / (1 + errors[..., :1])
            if self.distorts:
                directions = self.lens.unproject((pixels - errors[..., 1:]) * zoom)
            else:
                bend = torch.cat(
                    [zoom, errors[..., 1:2] * zoom / self.lens.fx, errors[..., 2:] * zoom / self.lens.fy], -1
                )
        if self.nominal_axis and placed.turn is not None:
            axis = rotations.rotate(rotations.conjugate(placed.turn), axis)
        is_depth = self.description.quantity == "depth"
        optics: dict[str, Any] = {}
        if varies or turns or self.limit == "depth":
            lens = torch.cat(torch.broadcast_tensors(bend, axis), -1)
            optics = {"lens": lens, "depth": is_depth, "depth_limits": self.limit == "depth"}
        elif is_depth:
            optics = {"gain": cosines}
        rays = self._rays(placed, tick, directions, columns=self.shape[-1], **optics)
        # The other of depth and range comes from these, and so does the depth that noise may need.
        needed = "range" in self.outputs if is_depth else self.has_depth and (self._spoilt or "depth" in self.outputs)
        return Aim(rays, nominal, {"cosine": in_torch.cosines(rays)} if needed else {})
