"""One sensor of a pipeline, as far as its outputs or a joining stage."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchray import ops
from torchray.clock import Clock, Tick
from torchray.errors import TorchrayError
from torchray.module import DeviceModule
from torchray.nn.flow import Flow, is_passive, is_simulated, leaves
from torchray.nn.image import Crop
from torchray.nn.join import BODY, NUMBER, START, STRIDE
from torchray.nn.stage import Stage
from torchray.pipeline.joint import Body, captured, joins
from torchray.reading import Reading
from torchray.sensors.camera import DepthCamera
from torchray.sensors.mount import Mount
from torchray.sensors.randomization import Randomization
from torchray.sensors.rig import Rig
from torchray.sensors.sensor import Sensor
from torchray.settings import is_ours
from torchray.world.world import World
from torchray_kernels.query import Poses


class Bodies(DeviceModule):
    """The bodies that stages name, found in a sensor's scene."""

    def __init__(self, world: World, names: Sequence[Body]) -> None:
        super().__init__()
        self.names, self.rig = tuple(names), Rig(world, [Mount(name) for name in names], None, Randomization())

    def forward(self, poses: Poses, envs: int) -> Tensor:
        """[envs, bodies, 7]."""
        return self.rig.place(poses, envs, None).believed()


class Lane(Module):
    """One sensor, its clock, and its own copy of the stages, which are spelt out."""

    def __init__(self, sensor: Sensor, stages: Sequence[Module], envs: int, followed: Sequence[Body] = ()) -> None:
        super().__init__()
        if sensor.num_envs not in (None, envs):
            raise TorchrayError(f"the sensor has num_envs={sensor.num_envs}, and the pipeline {envs}; make them equal")
        sensor.world.check_envs(envs)
        self.sensor, clock = sensor.source(), sensor.clock
        self.clock = (Clock(envs) if clock is None else clock.restarted()).to(sensor.device)
        sensor.followers.clocks.add(self.clock)
        stages = self._cast_only_the_crop(stages)
        every = [stage for _, own in leaves(stages) for stage in own]
        leading = {path: before for path, (before, _) in joins(stages).items()}
        self.joined, self.captured, self.bodies = bool(leading), captured(stages), None
        if names := tuple(dict.fromkeys([*self.captured, *followed])):
            self.bodies = Bodies(self.sensor.world, names).to(sensor.device)
            self.sensor.world.bodies_read |= frozenset(self.bodies.rig.ids)
            if self.captured:
                self.bodies.hold("last", (envs, len(self.captured), 7))
        posed = self.joined or any(isinstance(stage, Stage) and not is_ours(type(stage)) for stage in every)
        options: dict[str, Any] = {"spoilt": not all(map(is_passive, every)), "posed": posed, "joined": self.joined}
        options["needs"] = [name for stage in every if isinstance(stage, Stage) for name in stage.needs]
        # Rays that never change, and that only our stages move, are moved once and for all, and no ring stores them.
        fixed = sensor.has_fixed_rays and all(is_ours(type(stage)) for own in leading.values() for stage in own)
        # A simulator may yet change the intrinsics of its camera.
        simulated = sensor.world.variables is not None and sensor.world.variables.followed
        fixed &= not (simulated and any(kind == "lens" for kind, _ in sensor.world.frames_read))
        self.sensor.prepare(**options, lined=self.joined)
        self.rays = {path: self._rays_after(own) if fixed else {} for path, own in leading.items()}
        if self.joined and fixed:
            self.sensor.prepare(**options)
        ops.check_call(envs, self.sensor.num_rays)
        self.flow = Flow(stages, self.blank(), envs, flat=sensor.flat, holds=sensor.num_envs is not None)

    def _cast_only_the_crop(self, stages: Sequence[Module]) -> Sequence[Module]:
        at = len(list(takewhile(lambda stage: isinstance(stage, Stage) and stage.pointwise, stages)))
        crop, camera = next(iter(stages[at:]), None), self.sensor
        if type(crop) is not Crop or not isinstance(camera, DepthCamera) or camera.flat:
            return stages
        crop.bind(camera.description)
        camera.narrow(crop.within)
        return (*stages[:at], *stages[at + 1 :])

    def _rays_after(self, stages: Sequence[Module]) -> dict[str, Tensor]:
        pixels = Flow([stage for stage in stages if not is_simulated(stage)], self.blank(), 1, ends=False).end.pixels
        return {name: pixels[name] for name in (START, STRIDE) if name in pixels and pixels[name].any()}

    @property
    def needs_poses(self) -> bool:
        return self.bodies is not None and not all(self.bodies.rig.static)

    def blank(self) -> Reading:
        reading = self.sensor.blank()
        if not self.joined:
            return reading
        rest = torch.eye(7, dtype=torch.float32, device=self.sensor.device)[3:4]
        frame = {f"{BODY}{at}": rest for at in range(len(self.captured))}
        return reading.replace(frame={**reading.frame, **frame, NUMBER: rest[:, 0].long()})

    def read(self, poses: Poses, envs: int, tick: Tick) -> tuple[Reading, dict[Body, Tensor]]:
        """Also the poses of its bodies now."""
        reading, now = self.sensor.read(poses, envs, tick), {}
        if not self.joined:
            return reading, {}
        frame = {**reading.frame, NUMBER: tick.frame}
        if self.bodies is not None:
            every = self.bodies(poses, envs)
            now = dict(zip(self.bodies.names, every.unbind(1), strict=True))
            if self.captured:
                then = tick.ledger.update(self.bodies.last, tick.due, every[:, : len(self.captured)])  # type: ignore[arg-type]
                frame.update({f"{BODY}{at}": pose for at, pose in enumerate(then.unbind(1))})
        return reading.replace(frame=frame), now
