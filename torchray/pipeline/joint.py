"""Where a pipeline's sensors meet: what each must bring, and the joining stage."""

import copy
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import Module

from torchray import rotations
from torchray.clock import Clock, Tick
from torchray.errors import TorchrayError
from torchray.module import DeviceModule
from torchray.nn import blocks, cloud
from torchray.nn.flow import Flow
from torchray.nn.join import BODY, NUMBER, START, STRIDE, Join
from torchray.nn.placing import by_hand
from torchray.nn.points import CropBox, Points
from torchray.nn.sampling import SamplePoints, Voxels
from torchray.nn.stage import Stage, is_simulated
from torchray.nn.timing import Hold
from torchray.nn.trials import first_tick, reads_due, trying
from torchray.pipeline.lane import Lane, Step, prepare
from torchray.pipeline.plan import JOINT, Leg, Plan
from torchray.reading import POSE, SERIAL, Reading
from torchray.sensors.mount import Mount
from torchray.sensors.randomization import Randomization
from torchray.sensors.rig import Rig
from torchray.sensors.sensor import Sensor
from torchray.settings import is_ours

Body = str | int
# On the CPU, a cloud that is only sampled or put in a grid is made this many points at a time. Their 25 MB are below
# the size from which memory is mapped afresh. Whole, two LiDARs' in 4,096 environments is 1.7 GB a step.
POINTS = 2**21


def captured(stages: Sequence[Module]) -> tuple[Body, ...]:
    """The bodies whose poses travel with each sensor's frames."""
    return tuple(dict.fromkeys(stage.body for stage in stages if isinstance(stage, Join) and stage.body is not None))


def followed(stages: Sequence[Module]) -> tuple[Body, ...]:
    bodies = (stage.follows for stage in stages if isinstance(stage, Stage))
    return tuple(dict.fromkeys(body for body in bodies if body is not None))


class JoinedLane(Lane):
    """Its frames bring their number, and the poses of the joins' bodies. The first also finds the followed bodies."""

    def __init__(self, sensor: Sensor, number: int, plan: Plan, envs: int) -> None:
        super().__init__(sensor, number, plan, envs)
        world, joined, skipped = self.sensor.world, plan.every(JOINT), len(plan.legs[Leg(number)])
        self.captured = captured(joined)
        self.bodies = tuple(dict.fromkeys([*self.captured, *(() if number else followed(joined))]))
        if self.bodies:
            self.rig = Rig(world, [Mount(body) for body in self.bodies], None, Randomization()).to(sensor.device)
            self.rig.hold("last", (envs, len(self.captured), 7))
            self.needs_poses = not all(self.rig.static)
        # Rays that never change, and that only our stages move, are moved once and for all, and no ring stores them.
        routes = {path: [*self.stages, *plan.route(number, path)[skipped:]] for path in plan.joins}
        fixed = sensor.has_fixed_rays and all(is_ours(type(stage)) for own in routes.values() for stage in own)
        # A simulator may yet change the intrinsics of its camera.
        if world.variables is not None and world.variables.followed:
            fixed &= all(kind != "lens" for kind, _ in world.frames_read)
        prepare(self.sensor, plan.every(number, JOINT), STRIDE)
        self.rays = {path: self._rays_after(stages) if fixed else {} for path, stages in routes.items()}
        if fixed:
            prepare(self.sensor, plan.every(number, JOINT))

    def _rays_after(self, stages: Sequence[Module]) -> dict[str, Tensor]:
        pixels = Flow(
            [stage for stage in stages if not is_simulated(stage)], self.blank(), 1, leads_to="join"
        ).end.pixels
        return {name: pixels[name] for name in (START, STRIDE) if name in pixels and pixels[name].any()}

    def blank(self) -> Reading:
        reading, rest = self.sensor.blank(), rotations.identity(self.sensor.device)
        return _stamped(reading, rest[:, 0].long(), [rest] * len(self.captured))

    def read(self, step: Step) -> Reading:
        reading = super().read(step)
        if not self.bodies:
            return _stamped(reading, reading.tick.frame, ())
        now = self.rig.place(self.sensor.world, step.given[self.number][1], step.envs, None).believed()
        tick = reading.tick._replace(poses=dict(zip(self.bodies, now.unbind(1), strict=True)))
        then = tick.ledger.update(self.rig.last, tick.due, now[:, : len(self.captured)]) if self.captured else None
        return _stamped(reading.replace(tick=tick), tick.frame, () if then is None else then.unbind(1))


def _stamped(reading: Reading, number: Tensor, poses: Sequence[Tensor]) -> Reading:
    bodies = {f"{BODY}{at}": pose for at, pose in enumerate(poses)}
    return reading.replace(frame={**reading.frame, **bodies, NUMBER: number})


class Joint(DeviceModule):
    """The join that starts a list of stages, with those that make its cloud small. `stages` are left to run."""

    def __init__(
        self,
        stages: Sequence[Module],
        examples: Sequence[Reading],
        rays: Sequence[Mapping[str, Tensor]],
        bodies: Sequence[Body],
        envs: int,
        *,
        posed: bool = True,
    ) -> None:
        """For each sensor, a blank reading and those of its rays that never change. `bodies` are the `captured`.

        Unless `posed`, the sensors' poses are not in the world, and the result has none.
        """
        super().__init__()
        self._posed = posed
        self.to(examples[0].value.device)
        first, *rest = stages
        assert isinstance(first, Join)
        self.stage, name = first.unbound().to(self.device), type(first).__name__
        self._replayed = not is_ours(type(first))
        self._body = None if first.body is None else f"{BODY}{list(bodies).index(first.body)}"
        self._rays = tuple(tuple(own) for own in rays)
        vars(self).update({f"{key}{at}": self.own(x) for at, own in enumerate(rays) for key, x in own.items()})
        described = self.stage.bind_all([example.description for example in examples])
        twin = copy.deepcopy(self.stage)
        twin.allocate(1, examples[0])
        with trying(self.device):
            example = self._joined(twin, examples, first_tick(self.device))
            if self._replayed and reads_due(lambda tick: twin.join(self._given(examples), tick), self.device):
                rest = [Hold(), *rest]
        if missing := [output for output in described.outputs[1:] if output not in example.frame]:
            raise TorchrayError(f"{name}.bind_all names the outputs {missing}, which its reading's frame lacks")
        sources = example.frame[cloud.NUMBERS].shape[1] if cloud.NUMBERS in example.frame else 0
        self.description = described.replace(shape=tuple(example.value.shape[1:]), sources=sources, flat=False)
        self.stage.allocate(envs, examples[0])
        count, example = _reducing(first, rest), example.replace(description=self.description, tick=None)
        self.reducing, self.stages = Flow(rest[:count], example, envs, leads_to="join"), rest[count:]

    def blank(self) -> Reading:
        return self.reducing.end

    def _given(self, readings: Sequence[Reading]) -> list[Reading]:
        given = []
        for at, reading in enumerate(readings):
            pixels = {**reading.pixels, **{key: getattr(self, f"{key}{at}") for key in self._rays[at]}}
            frame = reading.frame if self._body is None else {**reading.frame, BODY: reading.frame[self._body]}
            given.append(reading.replace(pixels=pixels, frame=frame))
        return given

    def _joined(self, stage: Join, readings: Sequence[Reading], tick: Tick) -> Reading:
        result = stage.join(self._given(readings), tick.replayed() if self._replayed else tick)
        if not isinstance(result, Reading):
            raise TorchrayError(f"{type(stage).__name__}.join must return a reading, such as readings[0].replace(...)")
        serials = [reading.frame[SERIAL] for reading in readings if SERIAL in reading.frame]
        frame = {name: x for name, x in result.frame.items() if name != POSE or self._posed}
        if serials:
            frame[SERIAL] = torch.stack(serials).sum(0)
        return result.replace(pixels={}, frame=frame, tick=tick)

    def _reduced(self, tick: Tick, *readings: Reading) -> Reading:
        return self.reducing.forward(self._joined(self.stage, readings, tick).replace(description=self.description))

    def forward(self, readings: Sequence[Reading], tick: Tick) -> Reading:
        if self.reducing.stages and (size := _rows_at_once(readings, tick)):
            return blocks.in_blocks(self._reduced, readings, tick, size)
        return self._reduced(tick, *readings)


def _reducing(join: Join, stages: Sequence[Module]) -> int:
    """How many of the stages after `join` it takes to make the cloud small, if all treat each environment alone."""
    for at, stage in enumerate(stages if type(join) is Points else ()):
        if type(stage) is not CropBox:
            return at + 1 if type(stage) in (SamplePoints, Voxels) else 0
    return 0


def _rows_at_once(readings: Sequence[Reading], tick: Tick) -> int:
    """0 if all are taken at once."""
    envs, points = len(tick.frame), sum(reading.value.numel() for reading in readings)
    parts = [x for own in readings for x in (own.value, *own.pixels.values(), *own.frame.values())]
    if not (by_hand(*parts, *(tick.poses or {}).values()) and tick.ledger.simulated and points > 2 * POINTS):
        return 0
    return max(envs * POINTS // points, 2)


class Meeting(Joint):
    """A pipeline's joint. Like a lane, it has a clock and gives the reading for a leg."""

    def __init__(self, leg: Leg, plan: Plan, lanes: Sequence[JoinedLane], flows: Mapping[str, Flow], envs: int) -> None:
        fed_by = [Leg(lane.number, leg.path).name for lane in lanes]
        rays = [lane.rays[leg.path] for lane in lanes]
        super().__init__(plan.legs[leg], [flows[name].end for name in fed_by], rays, lanes[0].captured, envs)
        self._fed_by, self.clock = fed_by, Clock(envs).to(self.device)

    def read(self, step: Step) -> Reading:
        """A row takes a frame when any sensor has a new one; or, if the join follows a body, at every control step."""
        readings = [step.readings[name] for name in self._fed_by]
        time = {name: x for name, x in step.given[0][0].items() if name == "step"}
        if self.stage.follows is None:
            time["due"] = torch.stack([reading.tick.due for reading in readings]).any(0)
        return self.forward(readings, self.clock(step.envs, time, step.ledger)._replace(poses=readings[0].tick.poses))
