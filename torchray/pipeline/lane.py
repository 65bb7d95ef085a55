"""One sensor of a pipeline, with its clock."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from torch.nn import Module

from torchray import ops
from torchray.clock import Clock
from torchray.errors import TorchrayError
from torchray.ledger import Ledger
from torchray.nn.image import Crop
from torchray.nn.stage import Stage, is_passive
from torchray.pipeline.plan import JOINT, Leg, Plan
from torchray.reading import POSE, Reading
from torchray.sensors.camera import DepthCamera
from torchray.sensors.keyed import Tensors
from torchray.sensors.sensor import Sensor
from torchray.settings import is_ours
from torchray_kernels.query import Poses


class Step(NamedTuple):
    """One call of a pipeline."""

    envs: int
    given: Sequence[tuple[Tensors, Poses]]  # each sensor's inputs and poses
    readings: Mapping[str, Reading]  # of the legs that have run and lead on, by their names
    ledger: Ledger


def prepare(sensor: Sensor, stages: Sequence[Module], *needs: str) -> None:
    """A user's stage may read the pose without saying so."""
    own = [stage for stage in stages if isinstance(stage, Stage)]
    needs += tuple(name for stage in own for name in (*stage.needs, *[POSE] * (not is_ours(type(stage)))))
    sensor.prepare(needs, spoilt=not all(map(is_passive, stages)))


class Lane(Module):
    """It gives the reading for a sensor's first leg, of which `stages` are left to run."""

    needs_poses = False  # beyond the sensor's own need

    def __init__(self, sensor: Sensor, number: int, plan: Plan, envs: int) -> None:
        super().__init__()
        if sensor.num_envs not in (None, envs):
            raise TorchrayError(f"the sensor has num_envs={sensor.num_envs}, and the pipeline {envs}; make them equal")
        sensor.world.check_envs(envs)
        self.sensor, self.number = sensor.source(), number
        self.clock = (Clock(envs) if sensor.clock is None else sensor.clock.restarted()).to(sensor.device)
        sensor.followers.clocks.add(self.clock)
        first = plan.legs[Leg(number)]
        self.stages = self._cast_only_the_crop(first)
        prepare(self.sensor, [*self.stages, *plan.every(number, JOINT)[len(first) :]])
        ops.check_call(envs, self.sensor.num_rays)

    def _cast_only_the_crop(self, stages: Sequence[Module]) -> Sequence[Module]:
        at = len(list(takewhile(lambda stage: isinstance(stage, Stage) and stage.pointwise, stages)))
        crop, camera = next(iter(stages[at:]), None), self.sensor
        if type(crop) is not Crop or not isinstance(camera, DepthCamera) or camera.flat:
            return stages
        crop.bind(camera.description)
        camera.narrow(crop.within)
        return (*stages[:at], *stages[at + 1 :])

    def blank(self) -> Reading:
        return self.sensor.blank()

    def read(self, step: Step) -> Reading:
        inputs, poses = step.given[self.number]
        return self.sensor.read(poses, step.envs, self.clock(step.envs, inputs, step.ledger))
