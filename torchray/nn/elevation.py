"""`ElevationMap`: a height scan as a robot can have it, from its own sensors and odometry."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from torchray import checks, cloud_ops, limits, rotations
from torchray.clock import State, Tick
from torchray.errors import TorchrayError
from torchray.module import by_rows
from torchray.nn import cloud
from torchray.nn.points import Points
from torchray.nn.sampling import CUBES, OnCloud
from torchray.reading import POSE, Description, Pose, Reading
from torchray_kernels import layout
from torchray_kernels.elevation import FOOTPRINT, HEIGHT, PARTS, VARIANCE, Frame, Rules
from torchray_kernels.reference.elevation import fused

# By default the map reaches this far beyond the scan, so that a cell has been seen a few times before it is read.
MARGIN = 0.3
MAX_SIDE = 2048
# In parts of a cell, how far a surface is taken to go on beyond its footprint, towards a cell that is unseen.
OVERHANG = PARTS / 4


class ElevationMap(OnCloud):
    """Fuses the sensors' returns into a map that scrolls with the body `frame`, and reads it at each control step.

    "height" [envs, points] is what `HeightScan(scene, Mount(frame), points)` gives; "variance" is in square metres; and
    "valid" says where the map has seen the ground. docs/observations.md describes the settings.
    """

    stores_frames = True

    def __init__(
        self,
        points: Any,
        *,
        frame: str | int,
        max_distance: float = 2.0,
        fill: float | None = None,
        alignment: str = "heading",
        outputs: Iterable[str] = ("height", "variance"),
        size: float = 0.04,
        extent: float | None = None,
        ceiling: float = 0.5,
        noise: float = 0.01,
        step_height: float = 0.03,
        outlier_sigmas: float = 3.0,
        outlier_variance: float = 0.01,
        ageing: float = 1e-6,
        max_variance: float = 0.05,
        rays: int = 128,
        drift: float | Sequence[float] = 0.0,
        yaw_drift_deg: float = 0.0,
        kernel: str = "auto",
    ) -> None:
        super().__init__(kernel)
        if frame == "world":
            raise TorchrayError("frame is the body that the map scrolls with and measures from, such as 'torso'")
        self.follows = self.frame = frame if isinstance(frame, str) else checks.whole("frame, if it is no name,", frame)
        self.max_distance, fill = checks.positive("max_distance", max_distance), checks.fill(fill)
        self.fill = self.max_distance if fill is None else fill
        self.alignment = checks.choice("alignment", alignment, ("heading", "full", "world"))
        named = checks.choices("outputs", outputs, ("height", "variance", "valid"))
        self.outputs = ("height", *["variance"] * ("variance" in named))
        self.size, self.ceiling = checks.positive("size", size), checks.number("ceiling", ceiling)
        offsets = _offsets(points)
        self.points = self.own(torch.from_numpy(offsets).float())
        radius = float(np.linalg.norm(offsets[:, : 3 if alignment == "full" else 2], axis=1).max())
        self.side = _side(radius, self.size, extent)
        self._rules = (
            checks.positive("noise", noise) ** 2,
            checks.positive("step_height", step_height),
            checks.positive("outlier_sigmas", outlier_sigmas) ** 2,
            checks.number("outlier_variance", outlier_variance, least=0),
            checks.number("ageing", ageing, least=0),
            checks.positive("max_variance", max_variance),
        )
        self.rays = checks.whole("rays", rays, most=2**16)
        along = [drift] * 3 if isinstance(drift, int | float) else checks.array("drift", drift, (3,)).tolist()
        turn = math.radians(checks.number("yaw_drift_deg", yaw_drift_deg, least=0))
        rates = [*(checks.number("drift", rate, least=0) for rate in along), turn]
        self._drifts, self.rates = any(rates), self.own(torch.tensor(rates, dtype=torch.float32))

    def spec(self) -> dict[str, Any]:
        names = "frame", "max_distance", "fill", "alignment", "size", "side", "ceiling", "rays"
        values = self.points.cpu().double().flatten()
        fingerprint = float((values * torch.arange(1, len(values) + 1).double().square().sin()).mean())
        pattern = {"shape": (len(self.points),), "fingerprint": fingerprint * len(values) ** 0.5}
        return {name: getattr(self, name) for name in names} | Rules(*self._rules)._asdict() | {"pattern": pattern}

    def preceded_by(self) -> Sequence[Module]:
        return [Points()]

    def bind(self, description: Description) -> Description:
        cloud.need_cloud(self, description, placed=True)
        self.seen, self.corner, self.last_pose = cloud.arrivals(description), State([2]), State([7])
        if self._drifts:
            # Where the body was, and the odometry's errors of position and heading.
            self.odometry = State([7])
        own = {"miss": self.fill, "fill": self.fill, "reach": self.max_distance, "outputs": self.outputs}
        return description.replace(quantity="height", axes=("point",), frame="world", sources=0, **own)

    def allocate(self, envs: int, example: Reading) -> None:
        super().allocate(envs, example)
        limits.check(f"an ElevationMap for {envs:,} environments", 6 * envs * self.side**2, "stored values")
        self.past_maps = self.hold("past_maps", (envs, 2, 3, self.side, self.side))

    def step(self, reading: Reading, tick: Tick) -> Reading:
        body = self._body(tick)
        believed, slip = self._odometry(body.pos, tick)
        corner = (believed[:, :2] * (1 / self.size)).floor() - self.side // 2
        # From here on, x and y count cells from the corner, so that they keep their precision far from the origin.
        centre = torch.cat([believed[:, :2] * (1 / self.size) - corner, believed[:, 2:]], 1)
        pos, quat = (part.detach() for part in reading.pose)
        turn = self._in_cells(rotations.matrix(_slipped(slip, quat)).mT).mT
        offset = pos - body.pos if slip is None else rotations.rotate(slip, pos - body.pos)
        placing = torch.cat([turn, (centre + self._in_cells(offset))[..., None]], 2).flatten(1)
        new = cloud.arrived(reading, tick, self.seen)
        frame = Frame(
            reading.value.detach().float(),
            reading.valid,
            reading.frame[cloud.SOURCE],
            torch.cat([reading.frame[cloud.ORIGINS].detach(), new[..., None].float()], 2),
            torch.cat([placing, believed[:, 2:] + self.ceiling], 1),
            self._shift(corner, tick),
            self._rays(reading, tick),
        )
        maps, first = self._fused(frame, tick)
        x, y = self._scan(centre, body.quat, slip)
        level, variance = _read(maps, first, x, y, self.side, Rules(*self._rules).step)
        height = believed[:, 2:] - level
        valid = (variance > 0) & (height <= self.max_distance)
        others = {POSE: torch.cat(body, 1)}
        if "variance" in self.outputs:
            others["variance"] = torch.where(valid, variance, Rules(*self._rules).max_variance)
        return cloud.without_points(reading, torch.where(valid, height, self.fill), valid, **others)

    def _body(self, tick: Tick) -> Pose:
        """Where the pose is no number, as when odometry drops out, the last one stands and the map is kept."""
        now = torch.cat(tick.pose(self.frame), 1).detach()
        # A sum of sizes is below this only if none is NaN.
        good = (now.abs().sum(1) < layout.MAX_LENGTH) & (now[:, 3:].abs().sum(1) > 0)
        pose = tick.keep(self.last_pose, by_rows(good, now, tick.recall(self.last_pose, now)))
        return Pose(pose[:, :3], pose[:, 3:])

    def _odometry(self, pos: Tensor, tick: Tick) -> tuple[Tensor, Tensor | None]:
        """Where the robot believes it is, and the error of its heading. Both walk at random as it travels."""
        if not (self._drifts and tick.ledger.simulated):
            return pos, None
        last, error, yaw = tick.recall(self.odometry).split([3, 3, 1], 1)
        moved = by_rows(tick.frame == 0, 0.0, (pos - last).nan_to_num(0, 0, 0))
        wander = tick.normal(4) * self.rates * moved.square().sum(1, keepdim=True).sqrt().sqrt()
        yaw = yaw + wander[:, 3:]
        slip = torch.cat([(yaw / 2).cos(), torch.zeros_like(yaw), torch.zeros_like(yaw), (yaw / 2).sin()], 1)
        error = error + wander[:, :3] + rotations.rotate(slip, moved) - moved
        tick.keep(self.odometry, torch.cat([pos, error, yaw], 1))
        return pos + error, slip

    def _in_cells(self, vectors: Tensor) -> Tensor:
        return torch.cat([vectors[..., :2] * (1 / self.size), vectors[..., 2:]], -1)

    def _shift(self, corner: Tensor, tick: Tick) -> Tensor:
        """A reset or a leap scrolls all of the map away."""
        shift = tick.keep(self.corner, corner) - tick.recall(self.corner)
        return torch.where((shift.abs() < self.side) & (tick.frame > 0)[:, None], shift, self.side).long()

    def _rays(self, reading: Reading, tick: Tick) -> Tensor:
        if not self.rays:
            return tick.frame.new_full((len(tick.frame), 1), -1)
        return cloud_ops.thin(
            reading.value, reading.valid, tick.frame, 1 / CUBES["voxel"], self.rays, self.kernel_at(tick)
        )

    def _fused(self, frame: Frame, tick: Tick) -> tuple[Tensor, Tensor]:
        """Maps as [envs, values], and where each row's newest starts."""
        slots, rules = tick.frame % 2, Rules(*self._rules)
        if self.kernel_at(tick) != "reference":
            # Like a history, it writes at once, to the slot that the last step has left free.
            cloud_ops.fuse(self.past_maps, slots, frame, rules, self.kernel)
            return self.past_maps.flatten(1), slots[:, None] * (3 * self.side**2)
        even, odd = tick.ledger.read(self.past_maps).unbind(1)
        after = fused(by_rows(slots == 0, odd, even), frame, rules)
        kept = by_rows(slots == 0, after, even), by_rows(slots == 0, odd, after)
        tick.ledger.put(self.past_maps, torch.stack(kept, 1))
        return after.flatten(1), torch.zeros_like(slots)[:, None]

    def _scan(self, centre: Tensor, quat: Tensor, slip: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.alignment != "full":
            quat = rotations.heading(quat) if self.alignment == "heading" else torch.eye(4).to(quat)[:1].expand_as(quat)
        turn = rotations.matrix(_slipped(slip, quat))[:, :2, :, None] * (1 / self.size)
        places = centre[:, :2, None] + turn[:, :, 0] * self.points[:, 0] + turn[:, :, 1] * self.points[:, 1]
        places = places + turn[:, :, 2] * self.points[:, 2] if self.alignment == "full" else places
        return places[:, 0], places[:, 1]


def _slipped(slip: Tensor | None, quat: Tensor) -> Tensor:
    return quat if slip is None else rotations.multiply(slip, quat)


def _read(maps: Tensor, first: Tensor, x: Tensor, y: Tensor, side: int, step: float) -> tuple[Tensor, Tensor]:
    """The height and variance under each place.

    The edge of a step cuts through cells, and each of those holds the upper tread. So a place outside a cell's
    footprint has the height of the next cell that way if that is a step lower, and is unseen if that one is.
    """
    # A place that is no number lies in a map that has just been cleared.
    x, y = (torch.where(along >= 1, along, 1).clamp(max=side - 1.001) for along in (x, y))
    column, row = x.floor(), y.floor()
    cell = (row * side + column).long() + first

    def layer(which: int, cells: Tensor) -> Tensor:
        return maps[:, which * side * side :].gather(1, cells)

    packed = layer(FOOTPRINT, cell)
    rests = [packed, *((packed * PARTS**-digit).floor() for digit in (1, 2, 3))]
    x0, x1, y0, y1 = (*(rests[digit] - PARTS * rests[digit + 1] for digit in range(3)), rests[3])
    # From the footprint's middle, and how far beyond its sides, in parts of a cell.
    dx, dy = (x - column) * PARTS - (x0 + x1 + 1) / 2, (y - row) * PARTS - (y0 + y1 + 1) / 2
    past_x, past_y = dx.abs() - (x1 - x0 + 1) / 2, dy.abs() - (y1 - y0 + 1) / 2
    beside = cell + torch.where(past_x >= past_y, dx.sign(), dy.sign() * side).long()
    past = torch.maximum(past_x, past_y)
    height, variance, other, others = (layer(which, cells) for cells in (cell, beside) for which in (HEIGHT, VARIANCE))
    lower = (past > 0) & (others > 0) & (height - other > step)
    seen = (variance > 0) & ((past <= OVERHANG) | (others > 0))
    return torch.where(lower, other, height), torch.where(seen, torch.where(lower, others, variance), 0)


def _offsets(points: Any) -> checks.Array:
    limits.check("the scan", limits.elements(points) // 3, "rays")
    offsets = checks.array("points", points, ("n", "2 or 3"))
    if not len(offsets) or offsets.shape[1] not in (2, 3):
        raise TorchrayError(f"points must have the shape [n, 2] or [n, 3], with n at least 1; got {[*offsets.shape]}")
    return np.pad(offsets, [(0, 0), (0, 3 - offsets.shape[1])])


def _side(radius: float, size: float, extent: float | None) -> int:
    """In cells, of which the kernels take 16 at a time."""
    least = 2 * (radius + 2 * size)
    extent = max(2 * (radius + MARGIN), least) if extent is None else checks.positive("extent", extent)
    if extent < least:
        raise TorchrayError(
            f"points reach {radius:.2f} m from the body, so extent must be at least {least + 0.005:.2f}"
        )
    if extent / size > MAX_SIDE:
        raise TorchrayError(f"a map of {extent:g} m has over {MAX_SIDE} cells of {size:g} m a side; raise size")
    return 16 * math.ceil(extent / size / 16 - 1e-9)
