"""Mounts, sensors and ray casters from pickles of format 1."""

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from torchray import rotations
from torchray.clock import Clock
from torchray.migrations.beams import beams_of
from torchray.migrations.building import Old, adopt, become, fresh_keys, keys_of, still
from torchray.ops import rays as in_torch
from torchray.reading import IDS, Reading
from torchray.sensors.camera import DepthCamera
from torchray.sensors.height_scan import HeightScan
from torchray.sensors.lens import Pinhole
from torchray.sensors.lidar import Lidar
from torchray.sensors.mount import Mount
from torchray.sensors.multihop import MultiHop, MultiReturn
from torchray.sensors.raycast import RayCast
from torchray.sensors.sensor import Sensor
from torchray.sensors.tracer import Tracer
from torchray_kernels.query import Poses

# Of each camera that its pipeline had cropped, the lens that it was built with.
WHOLE_LENSES: WeakKeyDictionary[Sensor, Pinhole] = WeakKeyDictionary()


def open_mount(mount: Mount, old: Old) -> None:
    pose = {name: old[name] if old["live"] else old[name].tolist() for name in ("pos", "quat")}
    become(mount, old, _named(old, "body", "convention", "kind") | pose)


def open_ray_cast(module: RayCast, old: Old) -> None:
    settings = _casting(old) | {"outputs": old["_writes"], "keys": keys_of(old)}
    if isinstance(module, MultiHop):
        settings |= _named(old, "accept", "hops") | {"reads": old["_shown"]}
    if isinstance(module, MultiReturn):
        settings |= _named(old, "returns")
    become(module, old, settings)


def open_tracer(tracer: Tracer, old: Old) -> None:
    become(tracer, old, _casting(old) | _named(old, "num_envs", "num_rays", "outputs"))
    adopt(tracer, old)


def open_camera(camera: DepthCamera, old: Old) -> None:
    lens, (_, height, width) = old["lens"], old["shape"]
    if (height, width) != (lens.height, lens.width):
        WHOLE_LENSES[camera] = lens
        left, top = (old["pixels"][0, 0].cpu() - lens.pixels()[0, 0]).round().tolist()
        lens = replace(lens, width=width, height=height, cx=lens.cx - left, cy=lens.cy - top)
    _open(camera, old, _named(old, "limit", "frame", "nominal_axis") | {"mount": _mounts(old)[0], "lens": lens})


def open_lidar(lidar: Lidar, old: Old) -> None:
    counts = old.get("sectors", (None,))
    own = {"mount": _mounts(old)[0], "beams": beams_of(old), "sectors": counts if len(counts) > 1 else counts[0]}
    _open(lidar, old, own | _named(old, "frame", "sweep"))


def open_height_scan(scan: HeightScan, old: Old) -> None:
    mounts = _mounts(old)
    own = {"mount": mounts if len(old["shape"]) > 1 else mounts[0], "points": old["points"][0].numpy(force=True)}
    _open(scan, old, own | _named(old, "alignment", "lift", "tilt_rays"))


def _named(old: Old, *names: str) -> dict[str, Any]:
    return {name: old[name] for name in names}


def _casting(old: Old) -> dict[str, Any]:
    caster = vars(old["caster"])
    settings = _named(caster, "scene", "min_distance", "max_distance", "cull_backfaces", "kernel")
    return settings | {"allow_approximate": sorted(caster["allowed"])}


def _mounts(old: Old) -> list[Mount]:
    """Of those that were not live, only the pose in the body was kept, with any site and convention folded in."""
    rig, names = old["rig"], old["caster"].scene.body_names
    if rig.live_mounts is not None:
        return list(rig.live_mounts)
    return [
        Mount(names[body] if names[body] and names.count(names[body]) == 1 else body, pos=pos, quat=quat)
        for body, pos, quat in zip(rig.bodies.tolist(), rig.pos[0].tolist(), rig.quat[0].tolist(), strict=True)
    ]


def _open(sensor: Sensor, old: Old, own: dict[str, Any]) -> None:
    clock = old["clock"]
    settings = _casting(old) | own | _named(old, "max_distance", "outputs", "blind_distance", "flat", "randomize")
    settings |= {"fill": None if old["fill"] == old["max_distance"] else old["fill"], "keys": keys_of(old)}
    if clock is not None:
        phases = clock.phase.tolist()
        phase = "random" if clock.random_phase else phases[0] if len(set(phases)) == 1 else phases
        settings |= {"num_envs": clock.num_envs, "period": clock.period, "phase": phase}
    become(sensor, old, settings)
    if sensor.clock is not None:
        for name in clock.held:
            getattr(sensor.clock, name).copy_(getattr(clock, name))
        _carry_state(sensor, sensor.clock, old)


def _carry_state(sensor: Sensor, clock: Clock, old: Old) -> None:
    held = {name: getattr(part, name) for part in (sensor, sensor.reader) for name in part.held}
    for name in held.keys() & {"lens_errors", "first_scan", "sweep_start", "sweep_end"}:
        held[name].copy_(old[name])
    if "jitter_key" in held:
        fresh_keys(held["jitter_key"], old.get("origin_errors", old.get("direction_errors")))
    if sensor.rig.randomized:
        sensor.rig.errors.copy_(old["rig"].errors)
    if "last_pose" in held:
        held["last_pose"].copy_(_last_pose(sensor, old["held_frames"]))
    planar = isinstance(sensor, DepthCamera)
    for name in {"hit", "normal", *IDS} & {*old["_traced"]}:
        hits = old[f"held_{name}"]
        held[f"last_{name}"].copy_(hits.mT if planar and name == "normal" else hits)
    held["last_distance"].copy_(torch.where(old["held_hit"], _measured(sensor, clock, old), sensor.fill))
    if "last_point" in held:
        # Points were not held. A sensor whose readings may be spoilt still works them out from the distances.
        twin = sensor.source()
        twin.prepare(spoilt=True)
        for name in twin.reader.held:
            getattr(twin.reader, name).copy_(held[name])
        points = last_reading(twin, clock).output("point").flatten(1, -2)
        held["last_point"].copy_(points.mT if planar else points)


def _last_pose(sensor: Sensor, frames: Tensor) -> Tensor:
    """The bodies' poses and the mounts, from where the sensor truly was. One with a fixed aim kept only zeros."""
    nominal, (pos, quat) = sensor.rig.nominal().expand_as(frames), frames.split([3, 4], -1)
    quat = torch.where(quat.any(-1, keepdim=True), quat, quat.new_tensor([1, 0, 0, 0]))
    errors = sensor.rig.errors if sensor.rig.randomized else frames.new_zeros(1, 1, 3, 3)
    shift, angles, drift = errors.unbind(2)
    turn = rotations.multiply(nominal[..., 3:], rotations.from_rpy(angles))
    body_quat = rotations.multiply(quat, rotations.conjugate(turn))
    body_pos = pos - drift[:, :1] - rotations.rotate(body_quat, nominal[..., :3] + shift)
    return torch.cat([body_pos, body_quat, nominal], -1)


def _measured(sensor: Sensor, clock: Clock, old: Old) -> Tensor:
    """Distances along the rays were held, unless the op measured for a fixed aim."""
    distance: Tensor = old["held_distance"]
    quantity, fixed = sensor.description.quantity, old["fixed_aim"]
    if quantity == "range" or (
        fixed is not None and fixed.fill is not None and old.get("_measure", quantity) != "range"
    ):
        return distance
    if quantity == "depth":
        tick = still(clock)
        placed = sensor.rig.place(sensor.world, _any_poses(sensor, clock.num_envs), clock.num_envs, tick)
        return distance * in_torch.scale(sensor.aim(placed, tick).rays)[0]
    quat, points = old["held_frames"][:, :, None, 3:], old["points"]
    if old["alignment"] != "full":
        return distance.add(old["level_offset"])
    gain = -rotations.rotate(quat, old["down"])[..., 2] if old["tilt_rays"] else 1
    drop: Tensor = distance.unflatten(1, (quat.shape[1], -1)) * gain - rotations.rotate(quat, points)[..., 2]
    return drop.flatten(1).sub(old["lift"])


def _any_poses(sensor: Sensor, envs: int) -> Poses:
    rest = rotations.identity(sensor.device).repeat(envs, sensor.world.num_bodies, 1)
    return Poses(rest[..., :3], rest[..., 3:], sensor.world.variants)


def last_reading(sensor: Sensor, clock: Clock) -> Reading:
    """What each row last saw. For a sensor that holds nothing, that is all misses."""
    envs, tick = clock.num_envs, still(clock)
    if sensor.num_envs is not None:
        return sensor.read(_any_poses(sensor, envs), envs, tick)
    blank = sensor.blank().map(lambda part: part.expand(envs, *part.shape[1:]))
    misses = dict.fromkeys(IDS, -1) | {"normal": 0, "point": 0}
    pixels = {name: torch.full_like(x, misses[name]) if name in misses else x for name, x in blank.pixels.items()}
    return blank.lose(blank.valid).replace(pixels=pixels, tick=tick)
