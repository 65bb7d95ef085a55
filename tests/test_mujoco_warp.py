"""MuJoCo Warp as a source of poses, and as the caster."""

import copy
import pickle
from importlib import metadata

import numpy as np
import pytest
import torch

import torchray
from tests.helpers import (
    DOWN,
    X,
    assert_sees_as_mujoco,
    close,
    data_at,
    floats,
    free_body,
    menagerie,
    model_of,
    scattered_qpos,
    wall,
)
from torchray import UnsupportedError

mjw = pytest.importorskip("mujoco_warp", reason="mujoco-warp is not installed")
wp = pytest.importorskip("warp", reason="Warp is not installed")

HAS_SIDES = not metadata.version("mujoco-warp").startswith("3.")
DIFFERENCES = ["raycast.native_geometry", "raycast.rigid_mesh", "raycast.hfield"]


def simulation(mj_model, envs=3, device="cpu"):
    qpos = scattered_qpos(mj_model, envs)
    with wp.ScopedDevice(device):
        model = mjw.put_model(mj_model)
        data = mjw.make_data(mj_model, nworld=envs)
    data.qpos.assign(qpos.astype(np.float32))
    return {"mj_model": mj_model, "model": model, "data": data}, [data_at(copy.copy(mj_model), row) for row in qpos]


def test_poses_are_a_copy_of_the_simulators(device):
    parts, datas = simulation(menagerie(), device=device)
    backend = torchray.backends.create("mujoco_warp", **parts)
    assert_sees_as_mujoco(backend, datas)
    backend.poses().zero_()
    close(parts["data"].xpos.numpy(), np.stack([data.xpos for data in datas]))


@pytest.mark.parametrize("declared", [None, ["held[0-4]"]])
def test_sizes_and_places_are_followed_per_world_after_the_arrays_are_replaced(declared):
    parts, datas = simulation(menagerie())
    backend = torchray.backends.create("mujoco_warp", **parts, variable_geoms=declared)
    for env, data in enumerate(datas):
        for name in ("held0", "held1", "held2", "held3", "held4"):
            data.model.geom(name).size *= 1 - 0.2 * env
            data.model.geom(name).pos += 0.1 * env
    for field in ("geom_size", "geom_pos"):
        setattr(parts["model"], field, wp.array([getattr(data.model, field) for data in datas], dtype=wp.vec3))
    assert_sees_as_mujoco(backend, [data_at(data.model, data.qpos) for data in datas])


def test_native_rays_agree_with_mujoco_on_any_selection(device):
    parts, datas = simulation(menagerie(), device=device)
    backend = torchray.backends.create("mujoco_warp_native", **parts)
    # Its height fields may have no sides.
    for data in datas:
        data.model.geom("hills").rgba[3] = data.model.geom("held2").rgba[3] = 0
    seen = backend.scene.select(exclude_bodies=["tip"], exclude_geoms=["hills", "held2"])
    options = {"exclude": parts["mj_model"].body("tip").id, "min_distance": 0.5, "allow_approximate": DIFFERENCES}
    assert_sees_as_mujoco(backend, datas, scene=seen, **options)
    assert backend.capabilities.backend == "MuJoCo Warp"


def test_a_compiled_native_pipeline_gives_what_our_kernels_do():
    parts, _ = simulation(menagerie())
    steps = []
    for name, compiler in (("mujoco_warp_native", "aot_eager"), ("mujoco_warp", "eager")):
        backend = torchray.backends.create(name, **parts)
        scan = torchray.HeightScan(
            backend.scene.select(exclude_bodies=["base"]),
            torchray.Mount("base"),
            torchray.patterns.grid(size=(5.92, 5.92), resolution=0.37),
            max_distance=8,
            lift=3,
            outputs=("height", "point", "body_id"),
            num_envs=3,
            period=2,
            allow_approximate=DIFFERENCES,
        )
        pipeline = torchray.Pipeline(scan, torchray.nn.History(2), num_envs=3)
        steps.append((backend, torch.compile(pipeline, fullgraph=True, backend=compiler)))
    for _ in range(3):
        wp.to_torch(parts["data"].qpos)[:, :3] += 0.1
        native, ours = (step(backend.poses()) for backend, step in steps)
        for key in ("height", "point", "body_id", "valid"):
            close(native[key].float(), ours[key].float(), 1e-4)


def native_range(world, origin, direction, assets="", module=torchray.RayCast, **options):
    parts, _ = simulation(model_of(world + free_body("spare"), f"<asset>{assets}</asset>"), envs=1)
    backend = torchray.backends.create("mujoco_warp_native", **parts)
    cast = module(backend.scene, max_distance=10, allow_approximate=DIFFERENCES, **options)
    return cast(backend.poses().update({"origins": floats([[origin]]), "directions": floats([[direction]])}))[
        "distance"
    ]


def test_the_declared_differences_are_real():
    cube = '<mesh name="cube" vertex="-1 -1 -1 -1 -1 1 -1 1 -1 -1 1 1 1 -1 -1 1 -1 1 1 1 -1 1 1 1"/>'
    field = '<hfield name="flat" nrow="2" ncol="2" size="1 1 1 0.5" elevation="0 1 0 1"/>'
    close(native_range('<geom type="mesh" mesh="cube"/>' + wall(3), (0, 0.1, 0.2), X, cube), 3)
    close(native_range('<geom type="hfield" hfield="flat"/>' + wall(3), (-2, 0, -0.2), X, field), 1 if HAS_SIDES else 5)
    close(native_range('<geom type="plane" size="0 0 1"/>', (5000, 0, 1), DOWN), 10)


def test_native_limits_culling_hops_and_bad_rays():
    world = '<geom size="1"/><geom size="1.5"/>' + wall(3)
    close(native_range(world, (0, 0, 0), (2, 0, 0)), 1)
    close(native_range(world, (0, 0, 0), X, min_distance=1.2), 1.5)
    close(native_range(world, (0, 0, 0), X, cull_backfaces=True), 3)
    close(native_range(world, (0, 0, 0), X, module=torchray.MultiReturn, returns=3), [1, 1.5, 3], 1e-4)
    close(native_range(world, (0, 0, 0), (0, 0, 0)), 10)
    close(native_range(world, (np.nan, 0, 0), X), 10)


def test_what_native_casting_cannot_do_is_refused():
    scene = torchray.backends.create("mujoco_warp_native", **simulation(menagerie())[0]).scene
    options = {"max_distance": 1, "allow_approximate": DIFFERENCES}
    for attempt, message in (
        (lambda: torchray.RayCast(scene, max_distance=1), "back faces are never hit"),
        (lambda: torchray.RayCast(scene, outputs=["face_id"], **options), "gives no face_id"),
        (lambda: torchray.Tracer(scene, num_envs=3, num_rays=1, **options), "poses of its own"),
        (lambda: scene.with_variables(num_envs=3, geoms=["tip"]), "change that model"),
        (lambda: pickle.dumps(scene), "cannot be pickled"),
    ):
        with pytest.raises(UnsupportedError, match=message):
            attempt()
