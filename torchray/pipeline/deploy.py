"""Works out what a pipeline's stages need from a real robot."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module

from torchray import checks
from torchray.contract.protocols import Spec
from torchray.errors import TorchrayError, UnsupportedError
from torchray.nn.flow import Flow
from torchray.nn.foreign import Foreign
from torchray.nn.join import START, STRIDE
from torchray.nn.noise import Noise
from torchray.nn.points import MEASUREMENTS, Points
from torchray.nn.stage import is_simulated
from torchray.nn.timing import History
from torchray.pipeline import drivers
from torchray.pipeline.feed import IDENTITY, Feed, Place
from torchray.pipeline.joint import Body, followed
from torchray.pipeline.lane import prepare
from torchray.pipeline.on_robot import OnRobot
from torchray.pipeline.plan import JOINT, Plan
from torchray.pipeline.snapshot import SNAPSHOTS, Snapshot
from torchray.scene import Scene
from torchray.sensors.camera import DepthCamera
from torchray.sensors.keyed import Key, as_tuple, checked_key
from torchray.sensors.lidar import Lidar
from torchray.sensors.sensor import Sensor
from torchray.settings import is_ours


def for_robot(
    sensors: Sequence[Sensor],
    plan: Plan,
    branch: Key | None,
    chosen: int | None,
    formats: Mapping[str, Any],
    holes: float | None,
    fresh: bool | None,
    pose: bool,
    outputs: Sequence[str] | str | None,
) -> OnRobot:
    """`formats` has "image", "scale" and "points"."""
    numbers, path = _chosen(plan, branch, chosen)
    joined, wanted = _real(plan.route(JOINT, path)), [outputs] if isinstance(outputs, str) else list(outputs or ())
    given = {name: _by_sensor(name, value, sensors, numbers) for name, value in formats.items() if value is not None}
    follows, feeds, kept = followed(joined), [], [_real(plan.route(at, path)) for at in numbers]
    # Points in a body's frame at capture need no odometry, unless something else asks where that body was.
    first = joined[0] if joined else None
    relative = isinstance(first, Points) and first.body is not None and not (first.heading or pose or follows)
    relative = relative and all(is_ours(type(stage)) for own in kept for stage in own)
    for at, own in zip(numbers, kept, strict=True):
        sensor, described = sensors[at], {name: values[at] for name, values in given.items() if at in values}
        driver = _driver(sensor, own if joined else None, **described)
        if not joined:
            _check_first(sensor)
            _check_holes(sensor, plan.route(at, path), checks.fill(holes))
        settings = {name: getattr(sensor.description, name) for name in ("quantity", "axes", "shape", "fill", "flat")}
        settings |= dict(zip(("least", "most"), sensor.limits(), strict=True))
        settings |= _places(sensor, getattr(first, "body", None), relative) if joined or pose else {}
        settings |= _rays(sensor, driver) if joined else {}
        others = _others(sensor, wanted) if wanted else {}
        feeds.append(Feed(**settings, holes=checks.fill(holes), driver=driver, others=others))
    scene = sensors[0].world.scene
    bodies = [(body, _place(scene, body, f"pose_{body}" if len(follows) > 1 else "pose")) for body in follows]
    slow = any(clock is not None and clock.period != 1 for clock in (sensors[at].clock for at in numbers))
    every_step = bool(follows) or len(numbers) > 1 if fresh is None else bool(fresh)
    options = {"posed": not relative, "fresh": every_step, "slow": slow and fresh is None and not every_step}
    robot = OnRobot(feeds=feeds, stages=kept, joined=joined, bodies=bodies, wanted=wanted, **options)
    for stage in robot.modules():
        if isinstance(stage, Foreign) and stage.draws:
            raise UnsupportedError(
                f"{type(stage.module).__name__} draws random numbers on the robot; mark it with simulated = True"
            )
    real = [stage for at in (*numbers, JOINT) for stage in plan.route(at, path) if not is_simulated(stage)]
    mounts = [mount for at in numbers for mount in sensors[at].rig.live_mounts or () if joined or pose]
    SNAPSHOTS[robot] = Snapshot([*real, *mounts])
    return robot


def _chosen(plan: Plan, branch: Key | None, sensor: int | None) -> tuple[Sequence[int], tuple[str, ...]]:
    """The sensors' numbers, and the branch's path."""
    if sensor is not None and (isinstance(sensor, bool) or sensor not in range(plan.sensors)):
        raise TorchrayError(f"sensor must be the number of one of the {plan.sensors} sensors; got {sensor!r}")
    numbers = range(plan.sensors) if sensor is None else [sensor]
    path = () if branch is None else as_tuple(checked_key(branch))
    for at in numbers:
        if path not in (paths := [end.path for end in plan.ends if end.sensor in (at, JOINT)]):
            raise TorchrayError(
                f"branch must be one of {[checked_key(p) if p else None for p in paths]}; got {branch!r}"
            )
    if sensor is not None and (joined := plan.route(JOINT, path)):
        raise TorchrayError(f"{type(joined[0]).__name__} joins all the sensors, so leave out sensor=")
    return numbers, path


def _real(stages: Sequence[Module]) -> list[Module]:
    return [copy.deepcopy(stage) for stage in stages if not is_simulated(stage)]


def _by_sensor(name: str, value: Any, sensors: Sequence[Sensor], numbers: Sequence[int]) -> dict[int, Any]:
    """One value for all sensors of its kind, or a dict by their numbers."""
    kind = Lidar if name == "points" else DepthCamera
    fitting = [at for at in numbers if isinstance(sensors[at], kind)]
    if not fitting or (isinstance(value, Mapping) and not set(value) <= set(fitting)):
        raise TorchrayError(
            f"{name}= is for a {kind.__name__}, and those are the sensors {fitting}; got {value!r:.200}"
        )
    return dict(value) if isinstance(value, Mapping) else dict.fromkeys(fitting, value)


def _driver(
    sensor: Any, before_join: Sequence[Module] | None, image: Any = None, scale: Any = None, points: Any = None
) -> Module | None:
    if points is None:
        return None if image is None and scale is None else drivers.image_of(sensor, image, scale)
    driver = drivers.points_of(sensor, points)
    if type(driver) is drivers.Scatter and (before_join is None or set(map(type, before_join)) - {History}):
        raise UnsupportedError(
            "this LiDAR's beams lie on no fixed rings, so its points make no range image; "
            "with points=, no stage but noise, Latency and History may come before nn.Points"
        )
    return driver


def _others(sensor: Sensor, wanted: Sequence[str]) -> dict[str, Spec]:
    """The outputs that are no function of the measurement, so that the robot has to supply them."""
    names = [name for name in sensor.outputs if name in wanted and name not in (*MEASUREMENTS, "point", "sectors")]
    blank = sensor.blank()
    parts = {name: blank.output(name) for name in names}
    return {name: Spec(tuple(x.shape[blank.value.dim() :]), x.dtype) for name, x in parts.items()}


def _place(scene: Scene, body: Body, name: str) -> Place:
    tables, number = scene.description, scene.body_id(body)
    return (
        (*tables.body_pos[number].tolist(), *tables.body_quat[number].tolist()) if tables.body_static[number] else name
    )


def _places(sensor: Sensor, frame: Body | None, relative: bool) -> dict[str, Any]:
    scene, mounts, own = sensor.world.scene, sensor.rig.nominal().detach(), sensor.rig.ids[0]
    if sensor.description.quantity == "height":
        raise UnsupportedError("no real sensor gives a HeightScan's points; on the robot, use nn.ElevationMap")
    if (mounts != mounts[:1]).any():
        raise UnsupportedError(
            "the sensor's mount differs between environments, and the robot has one; "
            "build the pipeline again with the robot's own, and simulate errors with randomize="
        )
    shared = frame is not None and scene.body_id(frame) == own
    body = IDENTITY if shared and relative else _place(scene, own, "mount_pose")
    place = None if frame is None else body if shared else _place(scene, frame, "frame_pose")
    return {"mount": mounts[0, 0].tolist(), "body": body, "frame": place}


def _rays(sensor: Sensor, driver: Module | None) -> dict[str, torch.Tensor | None]:
    if driver is None and not sensor.has_fixed_rays:
        raise TorchrayError("this LiDAR's beams move on, so its ranges do not say where they were; give points=")
    source = sensor.source()
    source.prepare([STRIDE], spoilt=True)
    pixels = source.blank().pixels
    offset = pixels[START].any() and type(driver) is not drivers.Scatter
    return {"stride": pixels[STRIDE].clone(), "start": pixels[START].clone() if offset else None}


def _check_first(sensor: Sensor) -> None:
    first, quantity = sensor.description.outputs[0], sensor.description.quantity
    if first != quantity:
        hint = ". For a cloud, use nn.Points" * (first == "point")
        raise UnsupportedError(f"the stages act on {first!r}; only those on {quantity!r} take real readings{hint}")


def _check_holes(sensor: Sensor, stages: Sequence[Module], holes: float | None) -> None:
    """A real reading's holes must be able to read what lost returns did in training."""
    source = sensor.source()
    prepare(source, stages)
    flow = Flow(copy.deepcopy(stages), source.blank(), 1)
    for stage, given in zip(flow.stages.values(), flow.descriptions, strict=False):
        noise = getattr(stage, "module", stage)
        if not isinstance(noise, Noise) or noise.fill is None or _same(noise.fill, given.miss):
            continue
        if given.unit != "m":
            raise TorchrayError(
                f"in training, {type(noise).__name__} writes fill={noise.fill:g} after the reading has been rescaled, "
                "which no real hole would become; put it before Normalize, with its fill in metres"
            )
        if holes is None:
            raise TorchrayError(
                f"in training, misses read {sensor.fill} and lost returns {noise.fill}; "
                "say what a real reading's holes should read, in metres, with on_robot(holes=...)"
            )


def _same(value: float, other: float | None) -> bool:
    return other is not None and (value == other or (math.isnan(value) and math.isnan(other)))
