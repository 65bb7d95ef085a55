"""From a sensor's aim to its `Reading`: what is traced and held, and what is made of the hits."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchray import ops, rotations
from torchray.clock import Tick
from torchray.ledger import copy_of
from torchray.module import DeviceModule
from torchray.nn.join import NORMAL_TURN, START, STRIDE
from torchray.ops import rays as in_torch
from torchray.reading import IDS, IMAGE, POSE, SERIAL, Reading
from torchray.sensors import lines
from torchray.sensors.keyed import Tensors
from torchray.sensors.rig import Placement
from torchray.sensors.surfaces import OF_SURFACES, Surfaces
from torchray.world.world import Held
from torchray_kernels.query import Poses, Rays

if TYPE_CHECKING:
    from torchray.sensors.sensor import Sensor


class Aim(NamedTuple):
    rays: Rays  # one for each element
    nominal: Tensor  # their directions in the sensor's frame, as it believes them
    pixels: Mapping[str, Tensor] = {}  # further ones for the reading, [envs or 1, rays]
    cones: Rays | None = None  # if beams have a width: `rays`, and then the rays around them

    @property
    def cast(self) -> Rays:
        return self.rays if self.cones is None else self.cones


class Reader(DeviceModule):
    """It is handed its sensor at each call, since it is a submodule of that."""

    def __init__(self, sensor: "Sensor", needs: Collection[str], spoilt: bool) -> None:
        super().__init__()
        self.to(sensor.device)
        self.spoilt, self.shown = spoilt, tuple(dict.fromkeys([*sensor.outputs, *needs]))
        judged = {*self.shown, *(() if sensor.cones is None else sensor.cones.needs)}
        self.surfaces = Surfaces(sensor.world, judged).to(self.device) if judged & OF_SURFACES else None
        in_op = ("normal", *IDS, *["point"] * (sensor.casts_points and not spoilt and not sensor.blind_distance))
        wanted = *self.shown, *(() if self.surfaces is None else self.surfaces.traced)
        self.traced = ("distance", "hit", *dict.fromkeys(name for name in wanted if name in in_op))
        self._planar = sensor.description.axes == IMAGE
        # Then a reading is the op's distance and mask, as they are.
        self._bare = self.shown == (sensor.description.quantity,) and not (sensor.blind_distance or sensor.cones)
        self.last_pose: Tensor | None = None
        if (envs := sensor.num_envs) is not None:
            ops.check_call(envs, sensor.num_rays)
            for name in self.traced:
                self.hold(f"last_{name}", *ops.result_kind(name, envs, sensor.num_rays, self._planar))
            if not self._bare:
                self.hold("last_pose", (envs, len(sensor.rig.ids), 14))

    def read(self, sensor: "Sensor", poses: Poses, envs: int, tick: Tick | None) -> Reading:
        own, world = None if sensor.num_envs is None else tick, sensor.world
        placed = sensor.rig.place(world, poses, envs, own, self.last_pose)
        aim = sensor.aim(placed, own)
        rays = aim.cast
        if len(self.traced) > 2:
            frame = lines.frame_of_points(sensor, placed) if "point" in self.traced else None
            rays = rays._replace(planar=self._planar, point_frame=frame)
        into = None if own is None else Held({name: getattr(self, f"last_{name}") for name in self.traced}, own.due)
        hits = world.cast(self.traced, poses, rays, into, sensor.headroom)
        if into is not None:
            hits = {name: copy_of(x) if x is into.results[name] else x for name, x in hits.items()}
        return self._reading(sensor, hits, placed, aim, tick)

    def blank(self, sensor: "Sensor") -> Reading:
        kinds = {name: ops.result_kind(name, 1, sensor.num_rays, self._planar) for name in self.traced}
        hits = {name: torch.ones(shape, dtype=dtype, device=self.device) for name, (shape, dtype) in kinds.items()}
        nominal, rest = sensor.rig.nominal()[:1].detach().to(self.device), sensor.rig.rest
        placed = Placement(rest[..., :3], rest[..., 3:], nominal, pad(nominal, (0, 3)), None)
        return self._reading(sensor, hits, placed, sensor.aim(placed, None), None)

    def _reading(self, sensor: "Sensor", hits: Tensors, placed: Placement, aim: Aim, tick: Tick | None) -> Reading:
        hits = hits if self._bare else self._judged(sensor, hits, aim.cast)
        value, valid, described = hits["distance"], hits["hit"], sensor.description
        envs, shape = value.shape[0], described.shape
        pixels, frame = (aim.pixels, {}) if self._bare else self._extras(sensor, hits, placed, aim)
        pixels = {name: x.expand(*value.shape, *x.shape[2:]).unflatten(1, shape) for name, x in pixels.items()}
        if sensor.marks_fresh:
            frame[SERIAL] = value.new_zeros(envs, dtype=torch.int64) if tick is None else tick.frame
        if len(shape) > 1:
            value, valid = value.view(envs, *shape), valid.view(envs, *shape)
        return Reading(value, valid, described, pixels, frame, tick)

    def _judged(self, sensor: "Sensor", hits: Tensors, rays: Rays) -> Tensors:
        """A hit for each element, after the blind zone and with what its surface adds."""
        hits = {name: x.mT if self._planar and x.dim() == 3 else x for name, x in hits.items()}
        if sensor.blind_distance:
            along = in_torch.distances(rays, hits["distance"]) - sensor.headroom
            along = along * in_torch.cosines(rays) if rays.depth_limits else along
            hits["hit"] = hits["hit"] & (along >= sensor.blind_distance)
            hits["distance"] = torch.where(hits["hit"], hits["distance"], sensor.fill)
        if self.surfaces is not None:
            hits |= self.surfaces(hits, rays, sensor.headroom)
        return hits if sensor.cones is None else sensor.cones.choose(hits, self.shown)

    def _extras(self, sensor: "Sensor", hits: Tensors, placed: Placement, aim: Aim) -> tuple[Tensors, Tensors]:
        """The reading's `pixels` and its `frame`."""
        pixels, frame, described = {name: hits[name] for name in hits if name in self.shown}, {}, sensor.description
        if "normal" in pixels and described.frame != "world":
            turn = rotations.conjugate(
                rotations.multiply(rotations.normalise(placed.body_quat), placed.mount[..., 3:7])
            )
            turn = rotations.multiply(placed.nominal[..., 3:], turn) if described.frame == "body" else turn
            pixels["normal"] = rotations.rotate(turn, pixels["normal"])
        if "point" in self.shown and "point" not in pixels:
            pixels["origin"], pixels["step"] = lines.of_points(sensor, placed, aim)
        if STRIDE in self.shown:
            pixels[START], pixels[STRIDE] = lines.believed(sensor, placed, aim)
        if POSE in self.shown:
            pose = placed.believed().expand(len(hits["hit"]), -1, -1)
            frame[POSE] = pose if described.axes[0] == "mount" else pose[:, 0]
        if NORMAL_TURN in self.shown and "normal" in pixels and described.frame != "sensor":
            outer = placed.nominal if described.frame == "body" else placed.believed()
            frame[NORMAL_TURN] = rotations.conjugate(outer[:, :1, 3:]).expand(len(hits["hit"]), -1, -1)
        return {**pixels, **aim.pixels}, frame
