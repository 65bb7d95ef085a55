"""torchray and its peers behind one interface: a function of a workload returns a `Caster`, or raises `Unsuited`.

Each peer gets its fastest public path. `step` updates the poses and traces; it is all that is timed.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import mujoco
import numpy as np
import torch
from tensordict import TensorDict

import torchray
from benchmarks.workloads import Workload


class Unsuited(Exception):
    """This caster cannot do this workload."""


class Caster(NamedTuple):
    step: Callable[[], object]
    distance: Callable[[], np.ndarray]  # [envs, rays] from the last step, inf on a miss


def _seen(w: Workload) -> np.ndarray:
    own = w.model.body(w.sensor.body).id
    return np.flatnonzero(np.isin(w.model.geom_group, w.sensor.groups) & (w.model.geom_bodyid != own))


def _within_range(w: Workload, distance: np.ndarray, start: float) -> np.ndarray:
    """For peers that report a miss as a negative number, and begin `start` along each ray."""
    return np.where((distance >= 0) & (distance + start <= w.sensor.max_distance), distance + start, np.inf)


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
    half_pitch = np.radians(s.pitch_deg) / 2
    mount = torchray.Mount(s.body, pos=s.origins[0], quat=(np.cos(half_pitch), 0, np.sin(half_pitch), 0))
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
        value = value / (s.directions @ [np.cos(np.radians(s.pitch_deg)), 0, -np.sin(np.radians(s.pitch_deg))])
    return np.where(valid, value + s.yaw_only * s.origins[0, 2], np.inf)


def with_torchray(w: Workload, device: str) -> Caster:
    cast, state = raycast_of(w).to(device), state_of(w, device)
    return Caster(lambda: cast(state), lambda: state["distance"].where(state["hit"], torch.inf).cpu().numpy())


def with_mujoco_warp(w: Workload, device: str) -> Caster:
    import mujoco_warp as mjw
    import warp as wp
    from mujoco_warp._src.types import vec6

    envs, rays, _ = w.origins.shape
    wp.set_device(device)
    model, data = mjw.put_model(w.model), mjw.make_data(w.model, nworld=envs, nconmax=1, njmax=1)
    data.qpos.assign(w.qpos.astype(np.float32))
    mjw.kinematics(model, data)
    context = mjw.create_render_context(
        w.model,
        nworld=envs,
        use_textures=False,
        enabled_geom_groups=list(w.sensor.groups),
        enable_backface_culling=False,
    )
    starts = wp.array(w.origins + w.sensor.min_distance * w.directions, dtype=wp.vec3)
    directions = wp.array(w.directions, dtype=wp.vec3)
    groups = vec6(*np.isin(np.arange(6), w.sensor.groups).astype(float))
    own = wp.full(rays, w.model.body(w.sensor.body).id, dtype=int)
    results = [wp.zeros((envs, rays), dtype=dtype) for dtype in (float, int, wp.vec3)]

    def step() -> None:
        mjw.refit_bvh(model, data, context)
        mjw.rays(model, data, starts, directions, groups, True, own, *results, context)

    return Caster(step, lambda: _within_range(w, results[0].numpy(), w.sensor.min_distance))


def with_uniray(w: Workload, device: str) -> Caster:
    import uni_ray
    from uni_ray.mjbatch import build_collision_description
    from unisim.ray_query import RayPoseTensorView, RayTraceFilter

    envs, rays, _ = w.origins.shape
    collision = build_collision_description(w.model)
    caster = uni_ray.create_ray_caster(envs, rays, collision=collision, device=device)
    caster.materialize(collision.scene)
    names = tuple(f"body_{body}" for body in range(w.model.nbody))
    caster.bind_pose_layout(names)
    state, seen = state_of(w, device), RayTraceFilter(allowed_geom_ids=_seen(w).tolist())
    poses, latest = RayPoseTensorView(names, state["body_pos"], state["body_quat"]), {}

    def step() -> None:
        caster.update_pose_tensor(poses)
        latest["result"] = caster.trace_tensor(
            state["origins"],
            state["directions"],
            w.sensor.max_distance,
            min_distance=w.sensor.min_distance,
            ray_filter=seen,
        )

    return Caster(step, lambda: latest["result"].distance.where(latest["result"].hit.bool(), torch.inf).cpu().numpy())


def with_multiray(w: Workload, device: str) -> Caster:
    if device != "cpu" or np.ptp(w.sensor.origins, axis=0).any():
        raise Unsuited("it casts from one point, on the CPU")
    envs, rays, _ = w.origins.shape
    datas, own = [w.kinematics(env) for env in range(envs)], w.model.body(w.sensor.body).id
    groups = np.isin(np.arange(6), w.sensor.groups).astype(np.uint8)
    origins, directions = w.origins[:, 0].astype(float), w.directions.reshape(envs, -1).astype(float)
    distance, geom = np.empty((envs, rays)), np.empty((envs, rays), np.int32)
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(threads)

    def cast_share(first: int) -> None:
        for env in range(first, envs, threads):
            query = origins[env], directions[env], groups, True, own
            mujoco.mj_multiRay(w.model, datas[env], *query, geom[env], distance[env], None, rays, w.sensor.max_distance)

    return Caster(lambda: list(pool.map(cast_share, range(threads))), lambda: _within_range(w, distance, 0.0))


def with_embree(w: Workload, device: str) -> Caster:
    model, seen = w.model, _seen(w)
    if device != "cpu" or (model.geom_type[seen] != mujoco.mjtGeom.mjGEOM_MESH).any() or model.geom_bodyid[seen].any():
        raise Unsuited("embreex takes static meshes only, on the CPU")
    from embreex import mesh_construction, rtcore_scene

    scene, data = rtcore_scene.EmbreeScene(), w.kinematics(0)
    for geom in seen:
        mesh = model.geom_dataid[geom]
        vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        vertices = vertices @ data.geom_xmat[geom].reshape(3, 3).T + data.geom_xpos[geom]
        faces = model.mesh_face[model.mesh_faceadr[mesh] :][: model.mesh_facenum[mesh]]
        mesh_construction.TriangleMesh(scene, vertices.astype(np.float32), faces.copy())
    starts = (w.origins + w.sensor.min_distance * w.directions).reshape(-1, 3)
    directions, latest = w.directions.reshape(-1, 3), {}
    reach = w.sensor.max_distance - w.sensor.min_distance

    def step() -> None:
        latest["t"] = scene.run(starts, directions, dists=np.full(len(starts), reach, np.float32), query="DISTANCE")

    def distance() -> np.ndarray:
        t = latest["t"].reshape(w.origins.shape[:2])
        return np.where(t < np.float32(reach), t + w.sensor.min_distance, np.inf)

    return Caster(step, distance)


PEERS = {"MuJoCo Warp": with_mujoco_warp, "uniray": with_uniray, "mj_multiRay": with_multiray, "Embree": with_embree}
