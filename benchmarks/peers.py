"""Other ray casters, each on its fastest public path. Each function gives a `Caster`, or raises `Unsuited`."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor

import mujoco
import numpy as np
import torch

from benchmarks.casters import Caster, state_of
from benchmarks.embree import embree_native
from benchmarks.workloads import CAMERA, Workload

UNSEEN_GROUP = 5


class Unsuited(Exception):
    """This caster cannot do this workload."""


def _seen(w: Workload) -> np.ndarray:
    own = w.model.body(w.sensor.body).id
    return np.flatnonzero(np.isin(w.model.geom_group, w.sensor.groups) & (w.model.geom_bodyid != own))


def _within_range(w: Workload, distance: np.ndarray, start: float) -> np.ndarray:
    """For peers that report a miss as a negative number, and begin `start` along each ray."""
    return np.where((distance >= 0) & (distance + start <= w.sensor.max_distance), distance + start, np.inf)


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
    if "EMBREE_PEER" not in os.environ:
        raise Unsuited("it is not at hand: run this command under benchmarks/with-embree")
    peer = embree_native(w) if device == "cpu" else None
    if peer is None:
        raise Unsuited("it has no curved shapes, and runs on the CPU")
    step, distances = peer
    return Caster(step, lambda: distances(step()))


def with_renderer(w: Workload, device: str) -> Caster:
    if not w.sensor.fov_deg:
        raise Unsuited("it renders cameras only")
    import mujoco_warp as mjw
    import warp as wp

    envs, source, cosines = len(w.qpos), copy.copy(w.model), w.sensor.cosines
    source.geom_group[source.geom_bodyid == source.body(w.sensor.body).id] = UNSEEN_GROUP
    # It clips by depth, so these planes enclose the range.
    source.vis.map.znear = w.sensor.min_distance * cosines.min() / source.stat.extent
    source.vis.map.zfar = w.sensor.max_distance / source.stat.extent
    wp.set_device(device)
    model, data = mjw.put_model(source), mjw.make_data(source, nworld=envs, nconmax=1, njmax=1)
    data.qpos.assign(w.qpos.astype(np.float32))
    for stage in (mjw.kinematics, mjw.com_pos, mjw.camlight):
        stage(model, data)
    context = mjw.create_render_context(
        source,
        nworld=envs,
        cam_active=[source.camera(camera).name == CAMERA for camera in range(source.ncam)],
        render_rgb=False,
        render_depth=True,
        use_textures=False,
        enabled_geom_groups=list(w.sensor.groups),
        enable_backface_culling=False,
    )

    def step() -> None:
        mjw.refit_bvh(model, data, context)
        mjw.render(model, data, context)

    def distance() -> np.ndarray:
        depth = context.depth_data.numpy()
        return _within_range(w, np.where(depth > 0, depth / cosines, -1), 0.0)

    return Caster(step, distance)


def with_mujoco_lidar(w: Workload, device: str) -> Caster:
    """Its batched Warp backend. Its CPU backend is mj_multiRay, which is timed directly."""
    if np.ptp(w.sensor.origins, axis=0).any():
        raise Unsuited("it casts from one point")
    from mujoco_lidar.core_warp import MjLidarWarp

    source, own = copy.copy(w.model), w.model.body(w.sensor.body).id
    # It takes a plane's size for its bounds, even where zero means infinite.
    source.geom_size[source.geom_type == mujoco.mjtGeom.mjGEOM_PLANE.value, :2] = 100
    lidar = MjLidarWarp(source, w.sensor.max_distance, np.isin(np.arange(6), w.sensor.groups), own, device)
    datas = (w.kinematics(env) for env in range(len(w.qpos)))
    rows = [[part.astype(np.float32) for part in (data.geom_xpos, data.geom_xmat, data.xmat[own])] for data in datas]
    geom_pos, geom_turn, turn = map(np.stack, zip(*rows, strict=True))
    (x, y, z), latest = w.sensor.directions.T, {}
    query = geom_pos, geom_turn, w.origins[:, 0], turn.reshape(-1, 3, 3), np.arctan2(y, x), np.arcsin(z)

    def step() -> None:
        latest["t"] = lidar.trace_rays_batch(*query)[0]

    return Caster(step, lambda: _within_range(w, np.where(latest["t"] > 0, latest["t"], -1), 0.0))


PEERS = {
    "MuJoCo Warp rays": with_mujoco_warp,
    "MuJoCo Warp depth": with_renderer,
    "MuJoCo-LiDAR": with_mujoco_lidar,
    "uniray": with_uniray,
    "mj_multiRay": with_multiray,
    "Embree": with_embree,
}
# Those that come with a simulator, which users would switch from.
SHIPPED = ("MuJoCo Warp rays", "MuJoCo Warp depth", "mj_multiRay")
