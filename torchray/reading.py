"""A frame on its way from a sensor to the policy, and what it knows of itself."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchray.errors import TorchrayError
from torchray.rotations import Pose as Pose

IDS = ("geom_id", "body_id", "face_id")
# Outputs that are whole numbers, and -1 where invalid; and those that are fractions, and 0 there.
NUMBERS, FRACTIONS = (*IDS, "label", "ring"), ("intensity", "time")
VECTORS = ("point", "normal")
IMAGE = ("channel", "row", "column")
# What a reading carries of each frame as a whole, which is no output.
POSE, SERIAL = "pose", "serial"
# A cloud's axes, and the name of each of its points' source.
CLOUD, SOURCE = ("point", "xyz"), "source"


class Optics(NamedTuple):
    """Of the rows of a pinhole's image, in its present pixels."""

    focal_length: float
    left: float  # what has been cropped from that side


class Description(NamedTuple):
    """What a reading's `value` is. A stage's `bind` is given it, and returns that of its own result."""

    quantity: str  # "depth", "range" or "height"; another output, if that is what the stages act on; or "unknown"
    unit: str | None  # "m", or None once it has been rescaled
    axes: tuple[str, ...]  # a name for each of `shape`
    shape: tuple[int, ...]  # less the environments
    miss: float | None  # what stands where there is no return; None if that is no one value
    frame: str = "sensor"  # of points and normals
    outputs: tuple[str, ...] = ("unknown",)
    reach: float = 0.0  # where a miss puts its point
    fill: float = 0.0  # a miss of the outputs that are in metres
    sectors: tuple[int, ...] = ()
    optics: Optics | None = None
    parallel: bool = False  # the rays of an orthographic camera
    flat: bool = False  # it is yet to be flattened, as its sensor was asked to
    # From then on `value` is the first output, the others have their last form, and only time can still change them.
    settled: bool = False
    images: tuple[str, ...] = ()  # those of the others that were settled as images
    sources: int = 0  # of a cloud: the sensors' frames that its points come from

    def replace(self, **changes: Any) -> "Description":
        return self._replace(**changes)

    @property
    def is_cloud(self) -> bool:
        """Then the mask and the other outputs have one element for each point."""
        return self.sources > 0 and self.axes == CLOUD

    def settle(self) -> "Description":
        first, axes = self.outputs[0], self.axes
        if self.settled:
            return self
        settled = self._replace(settled=True, images=self.outputs[1:] if axes == IMAGE else ())
        if first == self.quantity:
            return settled
        if first == "sectors":
            axes = axes[:-2] + ("band", "slice")[-len(self.sectors) :]
        elif first in VECTORS and axes[0] != "channel":
            axes += ("xyz",)
        unit = None if first in (*NUMBERS, *FRACTIONS, "normal") else "m"
        miss = -1.0 if first in NUMBERS else 0.0 if unit is None else None if first == "point" else self.fill
        return settled._replace(quantity=first, unit=unit, axes=axes, miss=miss)


class Reading(NamedTuple):
    """`value` and `valid` are [envs, *description.shape]. Every other output is worked out from those two and from
    `pixels`, so whatever a stage does to the measurement or to the mask shows in all of them.
    """

    value: Tensor
    valid: Tensor
    description: Description
    # A value or a vector for each element of `value`: ids, normals, and the rays that turn a measurement into a point.
    pixels: Mapping[str, Tensor]
    # Tensors of any shape that belong to the frame: its pose and number, and the outputs that are settled.
    frame: Mapping[str, Tensor]
    tick: Any = None  # for the next stage

    def replace(self, **changes: Any) -> "Reading":
        return self._replace(**changes)

    def map(self, move: Callable[[Tensor], Tensor]) -> "Reading":
        """Move the elements of the value, the mask and every other output alike, with a function of `value`'s shape."""
        if self.description.is_cloud:
            own = {name: self.each_axis(move, self.frame[name]) for name in (*self.description.outputs[1:], SOURCE)}
            value = self.each_axis(move, self.value)
            return self._replace(value=value, valid=move(self.valid), frame={**self.frame, **own})
        pixels = {name: self.each_axis(move, part) for name, part in self.pixels.items()}
        return self._replace(value=move(self.value), valid=move(self.valid), pixels=pixels)

    def each_axis(self, function: Callable[[Tensor], Tensor], part: Tensor) -> Tensor:
        """Of one of `pixels`, which may be a vector."""
        if part.dim() == (2 if self.description.is_cloud else self.value.dim()):
            return function(part)
        return torch.stack([function(axis) for axis in part.unbind(-1)], -1)

    def lose(self, lost: Tensor, fill: float | None = None) -> "Reading":
        """These elements become invalid, and read as `fill` or as a miss."""
        miss: Any = self.description.miss if fill is None else fill
        value = self.value.masked_fill(lost[..., None] if self.description.is_cloud else lost, miss)
        return self._replace(value=value, valid=self.valid & ~lost)

    def rescaled(self, value: Tensor) -> "Reading":
        """With a value in another unit. The other outputs stay in metres."""
        pixels = {"metres": self.value, **self.pixels} if self.pixels else self.pixels
        return self._replace(value=value, pixels=pixels)

    @property
    def pose(self) -> Pose:
        """In the world when the frame was taken, as the robot believes it: without the mount's random errors."""
        if POSE not in self.frame:
            raise TorchrayError("this reading has no pose; it has one in a pipeline, and with on_robot(pose=True)")
        return Pose(self.frame[POSE][..., :3], self.frame[POSE][..., 3:])

    def output(self, name: str) -> Tensor:
        """One of the sensor's outputs. Until they are settled, points and normals have a last axis of 3."""
        described, pixels, valid = self.description, self.pixels, self.valid
        if name == described.quantity:
            return self.value
        if name in self.frame:
            return self.frame[name]
        if described.settled or not (name in described.outputs or (name == "depth" and "cosine" in pixels)):
            raise TorchrayError(f"this reading has no {name!r}; it has {described.outputs}. Add it to the outputs")
        if name in NUMBERS or name in FRACTIONS:
            return torch.where(valid, pixels[name], -1 if name in NUMBERS else 0)
        if name == "normal":
            return torch.where(valid[..., None], pixels[name], 0)
        if name == "point":
            return pixels[name] if name in pixels else self._points()
        if name == "sectors":
            nearest = self._nearest()
            return torch.where(nearest < math.inf, nearest, described.fill)
        metres, cosine = self._metres(), torch.where(valid, pixels["cosine"], 1)
        return torch.where(valid, metres * cosine if name == "depth" else metres / cosine, described.fill)

    def settle(self) -> "Reading":
        described = self.description
        if described.settled:
            return self
        first, outputs = described.outputs[0], {name: self._arranged(name) for name in described.outputs}
        valid = self._nearest() < math.inf if first == "sectors" else self.valid
        value = outputs.pop(first)
        return Reading(value, valid, described.settle(), {}, {**self.frame, **outputs}, self.tick)

    def _arranged(self, name: str) -> Tensor:
        output = self.output(name)
        return output.movedim(-1, 2).flatten(1, 2) if name in VECTORS and self.description.axes == IMAGE else output

    def _metres(self) -> Tensor:
        return torch.where(self.valid, self.pixels.get("metres", self.value), 0)

    def _points(self) -> Tensor:
        """A point is origin + measurement * step."""
        origin, step, described = self.pixels["origin"], self.pixels["step"], self.description
        per_metre = step.square().sum(-1).clamp(min=1e-30).rsqrt()
        # Between two rays, a resized step is shorter than they are.
        steps = self._metres() * per_metre if described.quantity == "range" else self._metres()
        far = described.reach if described.quantity == "height" else described.reach * per_metre
        return origin + torch.where(self.valid, steps, far)[..., None] * step

    def _nearest(self) -> Tensor:
        sectors, ranges = self.description.sectors, torch.where(self.valid, self._metres(), math.inf).flatten(-2)
        nearest = ranges.new_full((*ranges.shape[:-1], math.prod(sectors)), math.inf)
        sector = self.pixels["sector"].flatten(-2).long()
        return torch.unflatten(nearest.scatter_reduce(-1, sector, ranges, "amin"), -1, sectors)


def axes_of(shape: tuple[int, ...]) -> tuple[str, ...]:
    """For a tensor that comes with no description, whose last axes are taken for an image's."""
    return ("feature",) if len(shape) == 1 else ("axis",) * (len(shape) - 3) + IMAGE[max(3 - len(shape), 0) :]


def plain_reading(value: Tensor) -> Reading:
    """A tensor on its own: every finite value is a return, and 0 will mark a lost one."""
    shape = tuple(value.shape[1:])
    return Reading(value, value.isfinite(), Description("unknown", "m", axes_of(shape), shape, 0.0), {}, {})
