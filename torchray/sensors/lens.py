"""`Pinhole`: a camera's intrinsics."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchray import checks, limits
from torchray.errors import TorchrayError, UnsupportedError
from torchray.files import FilePath, reading
from torchray.limits import LIMITS
from torchray.scene import Scene
from torchray.scene.description import Camera
from torchray.scene.scene import require_scene
from torchray.sensors import distortion
from torchray.sensors.calibration import read_calibration
from torchray.sensors.mount import find_camera

MAX_SIDE = 8192
# A circular fisheye leaves most of a wide image dark, and is told from a wrong one by seeing this far from its axis.
CIRCULAR_FISHEYE_REACH = math.radians(60)
# Pixels a side that are tried, to tell whether most of an image has rays.
SAMPLES = 64


def checked_sides(width: Any, height: Any) -> tuple[int, int]:
    columns = checks.whole("width", width, least=1, most=MAX_SIDE)
    rows = checks.whole("height", height, least=1, most=MAX_SIDE)
    limits.check(f"a lens of {columns} x {rows} pixels", columns * rows, "rays")
    return columns, rows


def sides_of(camera: Camera, name: str, width: int | None, height: int | None) -> tuple[int, int]:
    """An MJCF camera's own, unless they are given."""
    if width is None and height is None and camera.resolution == (1, 1):
        raise TorchrayError(f"camera {name!r} has no resolution; give width and height")
    return checked_sides(*(camera.resolution if width is None and height is None else (width, height)))


def _distortion_of(camera: Camera, name: str) -> dict[str, Sequence[float]]:
    """As `Pinhole`'s arguments. MuJoCo's coefficients are OpenCV's, padded with zeros."""
    if camera.projection == "orthographic":
        raise UnsupportedError(f"camera {name!r} is orthographic; use Orthographic.from_camera")
    models = {"perspective": ("radial_tangential", 8), "fisheye": ("fisheye", 4)}
    if camera.projection not in models:
        raise UnsupportedError(f"camera {name!r} has the projection {camera.projection!r}, for which there is no lens")
    model, count = models[camera.projection]
    if any(camera.distortion[count:]):
        raise UnsupportedError(
            f"camera {name!r} has distortion={camera.distortion}, but a {camera.projection} takes {count} coefficients"
        )
    if camera.projection == "perspective" and not any(camera.distortion):
        return {}
    return {model: (*camera.distortion, *[0.0] * count)[:count]}


@dataclass(frozen=True, kw_only=True)
class Pinhole:
    """In pixels, with (0, 0) at the image's top left corner: pixel (row i, column j) is sampled at (j + 0.5, i + 0.5).

    `radial_tangential` is OpenCV's (k1, k2, p1, p2[, k3[, k4, k5, k6]]), and `fisheye` its (k1, k2, k3, k4).
    Any sequence will do, and is kept as a tuple. A pixel past the fold of its model has no ray.
    `camera` names the MJCF camera that it came from, whose changes in a simulator it then follows.
    """

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    radial_tangential: Sequence[float] | None = None
    fisheye: Sequence[float] | None = None
    camera: str | None = field(default=None, compare=False)
    _reach = math.pi / 2  # radians from the axis; no field, since it follows from them

    def __post_init__(self) -> None:
        checked: dict[str, Any] = dict(zip(("width", "height"), checked_sides(self.width, self.height), strict=True))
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
        if self.fisheye is not None:
            self._limit_to(distortion.fisheye_reach(self.fisheye))
        elif self.radial_tangential is not None:
            self._limit_to(distortion.radial_tangential_reach(self.radial_tangential))

    def _limit_to(self, reach: float) -> None:
        # Found now, because a compiled step that calls `unproject` cannot look for roots.
        object.__setattr__(self, "_reach", reach)
        if self.fisheye is not None and reach >= CIRCULAR_FISHEYE_REACH:
            return
        sampled = self._grid(min(self.width, SAMPLES), min(self.height, SAMPLES))
        if self.unproject(sampled).any(-1).double().mean() < 0.5:
            name, order = ("fisheye", "k1, k2, k3, k4") if self.fisheye else ("radial_tangential", "k1, k2, p1, p2, k3")
            raise TorchrayError(
                f"{name}={getattr(self, name)} folds over so near the axis that most pixels have no ray; "
                f"check the order ({order}), and that the focal lengths are in pixels of this image"
            )

    def __getstate__(self) -> dict[str, Any]:
        return asdict(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @classmethod
    def from_fov(
        cls, *, width: int, height: int, horizontal_deg: float | None = None, vertical_deg: float | None = None
    ) -> "Pinhole":
        """From edge to edge of the image. With one angle alone, pixels are square."""
        sides = zip(
            ("horizontal_deg", "vertical_deg"),
            (horizontal_deg, vertical_deg),
            checked_sides(width, height),
            strict=True,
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
        width, height = checked_sides(width, height)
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
    def from_file(
        cls,
        path: FilePath,
        *,
        width: int | None = None,
        height: int | None = None,
        fisheye: bool | None = None,
        camera: int | None = None,
        rectified: bool = False,
    ) -> "Pinhole":
        """From the YAML of ROS's camera_info or of OpenCV: the lens of the raw image, or of the `rectified` one.

        `width` and `height` are the size that was calibrated, and `fisheye` the model, where the file does not say.
        `camera` is the number of one of a stereo pair.
        """
        size = None if width is None and height is None else checked_sides(width, height)
        with reading(path, LIMITS["bytes of YAML"]) as file:
            found = read_calibration(file, size, fisheye, rectified, camera)
            lens = cls.from_matrix(found.matrix, width=found.width, height=found.height, opencv=True, **found.model)
            (left, top, across, down), (x, y) = found.window, found.binning
            cx, cy = (lens.cx - left) / x, (lens.cy - top) / y
            return replace(lens, width=across // x, height=down // y, fx=lens.fx / x, fy=lens.fy / y, cx=cx, cy=cy)

    @classmethod
    def from_camera(cls, scene: Scene, name: str, *, width: int | None = None, height: int | None = None) -> "Pinhole":
        """An MJCF camera's view, at its own resolution unless both sides are given.

        A `sensorsize` of another shape than the image is cropped about its centre, as MuJoCo Warp does.
        """
        camera = find_camera(require_scene(scene), name)
        model = _distortion_of(camera, name)
        width, height = sides_of(camera, name, width, height)
        if camera.sensor_size[1]:
            across, down = (checks.positive(f"the sensorsize of camera {name!r}", side) for side in camera.sensor_size)
            fx, fy, left, up = (length * max(width / across, height / down) for length in camera.intrinsic)
        else:
            # With distortion too, fovy gives the focal length of a pinhole, and not the angle that is seen.
            fovy = checks.positive(f"the fovy of camera {name!r}", camera.fovy_deg, most=180)
            fx = fy = height / 2 / math.tan(math.radians(fovy) / 2)
            left = up = 0.0
        return cls(
            width=width, height=height, fx=fx, fy=fy, cx=width / 2 - left, cy=height / 2 - up, camera=name, **model
        )

    def resized(self, *, width: int, height: int) -> "Pinhole":
        """The same view with another number of pixels."""
        width, height = checked_sides(width, height)
        x, y = width / self.width, height / self.height
        return replace(self, width=width, height=height, fx=self.fx * x, fy=self.fy * y, cx=self.cx * x, cy=self.cy * y)

    def directions(self) -> Tensor:
        """Unit vectors [height, width, 3] in the sensor frame; zero for a pixel that has no ray."""
        return self.unproject(self.pixels()).float()

    def pixels(self) -> Tensor:
        """Each pixel's centre [height, width, 2], relative to the principal point."""
        return self._grid(self.width, self.height)

    def _grid(self, columns: int, rows: int) -> Tensor:
        right, down = (
            (torch.arange(count, dtype=torch.float64, device="cpu") + 0.5) * (side / count)
            for count, side in ((columns, self.width), (rows, self.height))
        )
        return torch.stack(torch.meshgrid(right - self.cx, down - self.cy, indexing="xy"), -1)

    def unproject(self, pixels: Tensor) -> Tensor:
        """Unit vectors [..., 3] through points [..., 2] like those of `pixels`; zero where there is no ray."""
        right, down = pixels[..., 0] / self.fx, pixels[..., 1] / self.fy
        if self.fisheye is not None:
            directions, solved = distortion.undo_fisheye(right, down, self.fisheye, self._reach)
        elif self.radial_tangential is not None:
            directions, solved = distortion.undo_radial_tangential(right, down, self.radial_tangential, self._reach)
        else:
            directions, solved = torch.stack([torch.ones_like(right), -right, -down], -1), None
        unit = directions / directions.square().sum(-1, keepdim=True).sqrt()
        return unit if solved is None else torch.where(solved[..., None], unit, 0)
