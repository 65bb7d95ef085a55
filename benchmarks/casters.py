"""torchray on a workload, through `RayCast` and through the sensors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

import torchray
from benchmarks.workloads import Workload


class Caster(NamedTuple):
    step: Callable[[], object]  # updates the poses and traces; it is all that is timed
    distance: Callable[[], np.ndarray]  # [envs, rays] from the last step, inf on a miss


def state_of(w: Workload, device: str = "cpu") -> TensorDict:
    tensors = {key: torch.from_numpy(getattr(w, key)) for key in ("body_pos", "body_quat", "origins", "directions")}
    return TensorDict(tensors, batch_size=[len(w.qpos)]).to(device)


def scene_of(w: Workload) -> torchray.Scene:
    return torchray.Scene.from_mujoco(w.model).select(groups=w.sensor.groups, exclude_bodies=[w.sensor.body])


def raycast_of(w: Workload, scene: torchray.Scene | None = None, **options) -> torchray.RayCast:
    limits = {"min_distance": w.sensor.min_distance, "max_distance": w.sensor.max_distance}
    return torchray.RayCast(scene or scene_of(w), **limits, **options)


def sensor_of(w: Workload, scene: torchray.Scene | None = None, **options):
    """The camera, height scan or LiDAR that casts the workload's own rays."""
    s, scene = w.sensor, scene or scene_of(w)
    options = {"min_distance": s.min_distance, "max_distance": s.max_distance} | options
    if s.yaw_only:
        lift = s.origins[0, 2]
        options |= {"lift": lift, "max_distance": s.max_distance - lift}
        return torchray.HeightScan(scene, torchray.Mount(s.body), s.origins[:, :2], **options)
    mount = torchray.Mount(s.body, pos=s.origins[0], rpy_deg=(0, s.pitch_deg, 180 * s.backwards))
    if s.fov_deg:
        (height, width), (across, down) = s.image, s.fov_deg
        lens = torchray.Pinhole.from_fov(width=width, height=height, horizontal_deg=across, vertical_deg=down)
        return torchray.DepthCamera(scene, mount, lens, **options)
    x, y, z = s.directions.T.reshape(3, *s.image)
    return torchray.Lidar(scene, mount, torchray.patterns.Beams(np.arctan2(y, x), np.arcsin(z)), **options)


def distance_from(w: Workload, reading: TensorDict) -> np.ndarray:
    """What `sensor_of` read, as distances [envs, rays] along the rays, inf on a miss."""
    s, valid = w.sensor, reading["valid"].flatten(1).cpu().numpy()
    value = reading["height" if s.yaw_only else "depth" if s.fov_deg else "range"].flatten(1).cpu().numpy()
    if s.fov_deg:
        value = value / s.cosines
    return np.where(valid, value + s.yaw_only * s.origins[0, 2], np.inf)


def with_torchray(w: Workload, device: str, scene: torchray.Scene | None = None) -> Caster:
    cast, state = raycast_of(w, scene).to(device), state_of(w, device)
    return Caster(lambda: cast(state), lambda: state["distance"].where(state["hit"], torch.inf).cpu().numpy())


def with_sensor(w: Workload, device: str, scene: torchray.Scene | None = None) -> Caster:
    sensor, state = sensor_of(w, scene).to(device), state_of(w, device)
    return Caster(lambda: sensor(state), lambda: distance_from(w, state))
