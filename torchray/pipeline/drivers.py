"""From what a real sensor's driver gives to the elements of the simulated one.

Each of these has `inputs`, and returns a measurement of every element, with 0 for a hole; a function that takes any
other of the driver's arrays to those elements; and the rays that it measured along, if they are not the sensor's own.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchray import checks, limits
from torchray.contract.protocols import Spec
from torchray.errors import TorchrayError, UnsupportedError
from torchray.nn.cloud import gathered
from torchray.sensors.camera import DepthCamera
from torchray.sensors.lens import Pinhole
from torchray.sensors.lidar import Lidar
from torchray.settings import Configured

Taken = tuple[Tensor, Callable[[Tensor], Tensor], Tensor | None]

# Four pixels are one surface if their depths differ by less than this fraction. For a camera of 450 pixels' focal
# length, that holds on level ground out to nine times its height.
SMOOTH = 0.02
# By how much an image's proportions may differ from the lens's. 848 x 480 is 0.6% from 16 : 9.
PROPORTIONS = 0.03
# How far from a beam a point may lie and stand for it: over half the 2 degrees between a VLP-16's rings.
NEAR_BEAM = math.radians(1.5)
# Beams are one ring if their elevations are this close. A pattern of more rings than this is taken to have none.
SAME_RING, MAX_RINGS = math.radians(0.01), 512
MAX_SLICES = 2**14


class Image(Configured):
    """A simulated pixel is one ray, so it takes the real depth at that ray, and not a mean over its area.

    That keeps the share of holes that training simulates, and puts nothing between a surface and a hole or another.
    """

    def __init__(self, *, size: tuple[int, int], scale: float | None, places: Tensor, gain: Tensor) -> None:
        """`places` [n, 2] are x and y in the image, in pixels from its corner. `gain` makes a depth a measurement."""
        super().__init__()
        self.size, self.gain = size, self.own(gain.float() * (scale or 1))
        self.inputs = {"reading": Spec((1, *size), torch.float32 if scale is None else torch.uint16)}
        last = places.new_tensor(size[::-1]) - 1
        centred = torch.minimum((places - 0.5).clamp(min=0), last)
        first, part = centred.floor(), centred - centred.floor()
        corners = places.new_tensor([[0, 0], [1, 0], [0, 1], [1, 1]])[:, None]
        x, y = torch.minimum(first + corners * (part > 1e-6), last).long().unbind(-1)
        weights = torch.where(corners > 0, part, 1 - part).prod(-1)
        self.corners, self.weights = self.own(y * size[1] + x), self.own(weights.float())
        self.nearest = self.own(self.corners.gather(0, weights.to(self.device).argmax(0)[None])[0])

    def forward(self, given: Mapping[str, Tensor]) -> Taken:
        image = given["reading"].float().flatten(1)
        around = image.index_select(1, self.corners.flatten()).reshape(len(image), 4, -1)
        around = torch.where(around > 0, around, 0)
        least = around.amin(1)
        smooth = (least > 0) & (around.amax(1) <= least * (1 + SMOOTH))
        # On a plane, the reciprocal of the depth is linear in the image.
        between = 1 / (self.weights / around.clamp(min=1e-9)).sum(1)
        depth = torch.where(smooth, between, image.index_select(1, self.nearest))
        return depth * self.gain, lambda x: x.flatten(1, 3).index_select(1, self.nearest), None


def image_of(camera: DepthCamera, image: Any, scale: float | None) -> Image:
    lens, directions = camera.lens, camera.directions[0].cpu().double()
    if not camera.has_depth:
        raise UnsupportedError("this lens sees 180 degrees or more, so no depth image fits it; give ranges in metres")
    seen = directions.any(-1)
    if isinstance(image, Pinhole):
        if image.radial_tangential or image.fisheye or not isinstance(lens, Pinhole):
            raise UnsupportedError(
                "image= takes the lens of a rectified image, for a camera with a Pinhole; "
                "for an image through the simulated lens itself, give its (height, width)"
            )
        size, slopes = (image.height, image.width), -directions[:, 1:] / directions[:, :1].clamp(min=1e-9)
        places = slopes * slopes.new_tensor([image.fx, image.fy]) + slopes.new_tensor([image.cx, image.cy])
        inside = ((places >= 0) & (places <= places.new_tensor(size[::-1]))).all(1)
        if (seen & ~inside).sum() > seen.sum() / 4:
            raise TorchrayError(
                f"the lens given as image= sees only {inside[seen].double().mean():.0%} of the simulated camera's "
                "pixels; train with a lens like the real one"
            )
        seen = seen & inside
    else:
        size = _size(lens, (lens.height, lens.width) if image is None else image)
        across, down = (
            (torch.arange(count, dtype=torch.float64, device="cpu") + 0.5) * (side / count)
            for count, side in ((lens.width, size[1]), (lens.height, size[0]))
        )
        places = torch.stack(torch.meshgrid(across, down, indexing="xy"), -1).flatten(0, 1)
    gain = seen / directions[:, 0].clamp(min=1e-9) if camera.description.quantity == "range" else seen.double()
    return Image(size=size, scale=None if scale is None else checks.positive("scale", scale), places=places, gain=gain)


def _size(lens: Any, image: Any) -> tuple[int, int]:
    if not isinstance(image, tuple | list) or len(image) != 2:
        raise TorchrayError(f"image must be the real image's (height, width), or its Pinhole; got {image!r:.200}")
    height, width = (checks.whole("a side of image", side, least=1) for side in image)
    limits.check(f"an image of {height} x {width} pixels", height * width, "rays")
    # Of the simulated image, and of its view if its pixels are not square.
    pixel = lens.fy / lens.fx if isinstance(lens, Pinhole) else 1
    shapes = lens.width / lens.height, lens.width / lens.height * pixel
    if all(abs(width / height / shape - 1) > PROPORTIONS for shape in shapes):
        raise TorchrayError(
            f"an image {height} high and {width} wide cannot show the view of a lens {lens.height} high and "
            f"{lens.width} wide; give image=(height, width), or the real camera's Pinhole if its view is another"
        )
    return height, width


class Scatter(Configured):
    """A LiDAR's points, in its own frame and in any order. Those from `count` on are padding.

    Of a pattern that has no rings, or that moves on, as many points are kept as it has beams, evenly from the list.
    """

    def __init__(self, *, points: int, beams: int) -> None:
        super().__init__()
        self.points, self.beams = points, beams
        self.inputs = {"reading": Spec((points, 3), torch.float32), "count": Spec((), torch.int64)}

    def returns(self, given: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The points and their mask. A driver may give a miss as zero, NaN or infinity."""
        points = given["reading"]
        size = points.abs().sum(-1)
        valid = (torch.arange(self.points, device=points.device) < given["count"][:, None]) & (size > 0) & (size < 1e9)
        return torch.where(valid[..., None], points, 0), valid

    def forward(self, given: Mapping[str, Tensor]) -> Taken:
        points, valid = self.returns(given)
        count, numbers = given["count"][:, None].clamp(0, self.points), torch.arange(self.beams, device=points.device)
        chosen = torch.where(count > self.beams, numbers * count // self.beams, numbers)
        index = chosen.clamp(max=self.points - 1)
        return _along(gathered(points, index), gathered(valid, index) & (chosen < count), index)


class Rings(Scatter):
    """Each simulated beam takes the point nearest to it, so the robot's cloud is as dense as training's."""

    def __init__(self, *, points: int, directions: Tensor, origins: Tensor) -> None:
        """`directions` are [beams, 3], and `origins` [beams or 1, 3]."""
        super().__init__(points=points, beams=len(directions))
        levels, table = _rings(directions)
        self.levels, self.table = self.own(torch.from_numpy(levels).float()), self.own(torch.from_numpy(table))
        self.directions, self.origins = self.own(directions), self.own(origins.expand_as(directions))
        # Where beams start apart, a point's direction depends on its beam, which is found by iteration.
        self.passes = 3 if (origins != origins[0]).any() else 1

    def forward(self, given: Mapping[str, Tensor]) -> Taken:
        points, valid = self.returns(given)
        origin, slices = self.origins.mean(0), self.table.shape[1]
        for _ in range(self.passes):
            x, y, z = (points - origin).unbind(-1)
            ring = (torch.atan2(z, (x * x + y * y).sqrt())[..., None] - self.levels).abs().nan_to_num().argmin(-1)
            around = ((torch.atan2(y, x).nan_to_num() / (2 * math.pi) + 0.5) * slices).long().clamp(0, slices - 1)
            beam = self.table.flatten()[ring * slices + around]
            origin = self.origins[beam]
        ranges = (points - origin).square().sum(-1).sqrt()
        apart = ((points - origin) / ranges.clamp(min=1e-9)[..., None] - self.directions[beam]).square().sum(-1).sqrt()
        beam = torch.where(valid & (apart <= NEAR_BEAM), beam, self.beams)
        # Of a beam's two returns, the first.
        score, none = apart + 1e-5 * ranges, points.new_full((len(points), self.beams + 1), -1)
        best = (-none).scatter_reduce(1, beam, score, "amin").gather(1, beam)
        numbers = torch.where(score <= best, torch.arange(self.points, device=points.device).float(), -1)
        chosen = none.scatter_reduce(1, beam, numbers, "amax")[:, :-1].long()
        return _along(gathered(points, chosen.clamp(min=0)) - self.origins, chosen >= 0, chosen.clamp(min=0))


def _along(offsets: Tensor, valid: Tensor, index: Tensor) -> Taken:
    ranges = offsets.square().sum(-1).sqrt()
    return torch.where(valid, ranges, 0), lambda x: gathered(x, index), offsets / ranges.clamp(min=1e-9)[..., None]


def _angles(directions: Tensor) -> tuple[checks.Array, checks.Array, checks.Array]:
    """Each beam's azimuth, elevation and ring."""
    x, y, z = directions.cpu().double().numpy().T
    elevation = np.arctan2(z, np.hypot(x, y))
    ordered = np.sort(elevation)
    starts = ordered[np.r_[True, np.diff(ordered) > SAME_RING]]
    return np.arctan2(y, x), elevation, np.digitize(elevation, starts) - 1


def _rings(directions: Tensor) -> tuple[checks.Array, checks.Array]:
    """Each ring's elevation, and its nearest beam in each slice of the turn."""
    azimuth, elevation, ring = _angles(directions)
    rings = [np.flatnonzero(ring == number) for number in range(ring.max() + 1)]
    rings = [beams[np.argsort(azimuth[beams])] for beams in rings]
    gap = min(np.diff(np.r_[azimuth[beams], azimuth[beams[0]] + 2 * np.pi]).min() for beams in rings)
    slices = int(np.clip(3 * 2 * np.pi / max(gap, 1e-9), 360, MAX_SLICES))
    middles, table = ((np.arange(slices) + 0.5) / slices - 0.5) * 2 * np.pi, []
    for beams in rings:
        turns = np.r_[azimuth[beams[-1]] - 2 * np.pi, azimuth[beams], azimuth[beams[0]] + 2 * np.pi]
        table.append(beams[(np.searchsorted((turns[1:] + turns[:-1]) / 2, middles) - 1) % len(beams)])
    return np.array([elevation[beams].mean() for beams in rings]), np.stack(table)


def points_of(lidar: Lidar, points: Any) -> Scatter:
    points, directions = checks.whole("points", points, least=1, most=2**24), lidar.directions[0]
    _, elevation, ring = _angles(directions)
    # Elevations that are all different but close would chain into one thick ring.
    thin = all(np.ptp(elevation[ring == number]) <= 2 * SAME_RING for number in range(min(ring.max() + 1, MAX_RINGS)))
    if lidar.has_fixed_rays and ring.max() < MAX_RINGS and thin:
        return Rings(points=points, directions=directions.cpu(), origins=lidar.origins[0].cpu())
    return Scatter(points=points, beams=len(directions))
