"""`Pinhole`: a camera's intrinsics."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchray import checks, limits
from torchray.errors import TorchrayError, UnsupportedError
from torchray.scene import Scene
from torchray.scene.scene import require_scene
from torchray.sensors.distortion import undo_fisheye, undo_radial_tangential
from torchray.sensors.mount import find_camera

MAX_SIDE = 8192


def _sides(width: Any, height: Any) -> tuple[int, int]:
    columns = checks.whole("width", width, least=1, most=MAX_SIDE)
    rows = checks.whole("height", height, least=1, most=MAX_SIDE)
    limits.check(f"a lens of {columns} x {rows} pixels", columns * rows, "rays")
    return columns, rows


@dataclass(frozen=True, kw_only=True)
class Pinhole:
    """In pixels, with (0, 0) at the image's top left corner: pixel (row i, column j) is sampled at (j + 0.5, i + 0.5).

    `radial_tangential` is OpenCV's (k1, k2, p1, p2[, k3[, k4, k5, k6]]), and `fisheye` its (k1, k2, k3, k4).
    """

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    radial_tangential: tuple[float, ...] | None = None
    fisheye: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        checked: dict[str, Any] = dict(zip(("width", "height"), _sides(self.width, self.height), strict=True))
        checked |= {name: checks.positive(name, getattr(self, name)) for name in ("fx", "fy")}
        checked |= {name: checks.number(name, getattr(self, name)) for name in ("cx", "cy")}
        if self.radial_tangential is not None and self.fisheye is not None:
            raise TorchrayError("a lens has one model of distortion; give radial_tangential or fisheye, not both")
        for name, counts in (("radial_tangential", (4, 5, 8)), ("fisheye", (4,))):
            if getattr(self, name) is not None:
                checked[name] = tuple(checks.array(name, np.ravel(getattr(self, name)), ("n",)).tolist())
                if len(checked[name]) not in counts:
                    raise TorchrayError(
                        f"{name} takes {' or '.join(map(str, counts))} coefficients; got {len(checked[name])}"
                    )
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.radial_tangential and not self.directions().any(-1).all():
            raise TorchrayError(
                f"radial_tangential={self.radial_tangential} folds over inside the image, so some pixels have no ray; "
                "check the order (k1, k2, p1, p2, k3), or calibrate with points near the corners"
            )

    @classmethod
    def from_fov(
        cls, *, width: int, height: int, horizontal_deg: float | None = None, vertical_deg: float | None = None
    ) -> "Pinhole":
        """From edge to edge of the image. With one angle alone, pixels are square."""
        sides = zip(
            ("horizontal_deg", "vertical_deg"), (horizontal_deg, vertical_deg), _sides(width, height), strict=True
        )
        focal = [
            side / 2 / math.tan(math.radians(checks.positive(name, angle, most=179)) / 2)
            for name, angle, side in sides
            if angle is not None
        ]
        if not focal:
            raise TorchrayError("give horizontal_deg, vertical_deg or both")
        return cls(width=width, height=height, fx=focal[0], fy=focal[-1], cx=width / 2, cy=height / 2)

    @classmethod
    def from_aperture(
        cls,
        *,
        width: int,
        height: int,
        focal_length: float,
        horizontal_aperture: float,
        vertical_aperture: float | None = None,
    ) -> "Pinhole":
        """All three lengths in one unit. Without a vertical aperture, pixels are square."""
        width, height = _sides(width, height)
        fx = (
            width
            * checks.positive("focal_length", focal_length)
            / checks.positive("horizontal_aperture", horizontal_aperture)
        )
        fy = (
            fx
            if vertical_aperture is None
            else height * focal_length / checks.positive("vertical_aperture", vertical_aperture)
        )
        return cls(width=width, height=height, fx=fx, fy=fy, cx=width / 2, cy=height / 2)

    @classmethod
    def from_matrix(
        cls, matrix: Any, *, width: int, height: int, opencv: bool, radial_tangential: Any = None, fisheye: Any = None
    ) -> "Pinhole":
        """From K, 3 x 3 or nine numbers. `opencv` puts the first pixel's centre at (0, 0), as OpenCV and ROS do."""
        fx, skew, cx, zero, fy, cy, *last = checks.array("matrix", np.ravel(matrix), (9,)).tolist()
        if [skew, zero, *last] != [0, 0, 0, 0, 1]:
            raise TorchrayError(
                f"matrix must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], by rows; got {np.ravel(matrix).tolist()}"
            )
        if cx > width or cy > height:
            raise TorchrayError(
                f"the principal point ({cx:g}, {cy:g}) is outside {width} x {height} pixels; give the size that was "
                "calibrated, then call .resized(width=, height=)"
            )
        cx, cy = (cx + 0.5, cy + 0.5) if opencv else (cx, cy)
        return cls(
            width=width, height=height, fx=fx, fy=fy, cx=cx, cy=cy, radial_tangential=radial_tangential, fisheye=fisheye
        )

    @classmethod
    def from_camera(cls, scene: Scene, name: str, *, width: int | None = None, height: int | None = None) -> "Pinhole":
        """An MJCF camera's view, at its own resolution unless both sides are given."""
        camera = find_camera(require_scene(scene), name)
        if camera.orthographic:
            raise UnsupportedError(f"camera {name!r} is orthographic; cast its parallel rays with RayCast")
        if width is None and height is None and camera.resolution == (1, 1):
            raise TorchrayError(f"camera {name!r} has no resolution; give width and height")
        width, height = _sides(*(camera.resolution if width is None and height is None else (width, height)))
        if not camera.sensor_size[1]:
            return cls.from_fov(width=width, height=height, vertical_deg=camera.fovy_deg)
        fx, fy, cx, cy = np.array(camera.intrinsic) * np.tile(np.divide((width, height), camera.sensor_size), 2)
        return cls(width=width, height=height, fx=fx, fy=fy, cx=width / 2 - cx, cy=height / 2 - cy)

    def resized(self, *, width: int, height: int) -> "Pinhole":
        """The same view with another number of pixels."""
        width, height = _sides(width, height)
        x, y = width / self.width, height / self.height
        return replace(self, width=width, height=height, fx=self.fx * x, fy=self.fy * y, cx=self.cx * x, cy=self.cy * y)

    def directions(self) -> Tensor:
        """Unit vectors [height, width, 3] in the sensor frame; zero for a pixel outside a fisheye's circle."""
        return self._unproject(self._pixels()).float()

    def _pixels(self) -> Tensor:
        """Each pixel's centre [height, width, 2], relative to the principal point."""
        columns, rows = (
            torch.arange(side, dtype=torch.float64, device="cpu") + 0.5 for side in (self.width, self.height)
        )
        return torch.stack(torch.meshgrid(columns - self.cx, rows - self.cy, indexing="xy"), -1)

    def _unproject(self, pixels: Tensor) -> Tensor:
        right, down = pixels[..., 0] / self.fx, pixels[..., 1] / self.fy
        if self.fisheye is not None:
            directions, solved = undo_fisheye(right, down, self.fisheye)
        elif self.radial_tangential is not None:
            directions, solved = undo_radial_tangential(right, down, self.radial_tangential)
        else:
            directions, solved = torch.stack([torch.ones_like(right), -right, -down], -1), None
        unit = directions / directions.square().sum(-1, keepdim=True).sqrt()
        return unit if solved is None else torch.where(solved[..., None], unit, 0)
