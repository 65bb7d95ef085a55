"""Geoms and height fields that change."""

import copy
import pickle

import mujoco
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from tensordict import TensorDict

import torchray
from benchmarks.workloads import mj_ray_geom
from tests.conftest import Kernel
from tests.helpers import CUBE_FACES, CUBE_VERTICES, DOWN, X, cast, close, floats, grid_mesh, posed, run, state_from
from tests.test_random_scenes import KINDS, random_world
from torchray import HeightField, Mesh, Scene, TorchrayError, UnsupportedError

ENVS = 4
CUBES = [Mesh(CUBE_VERTICES * size, CUBE_FACES) for size in (1, 0.5, 2)]


def course():
    shapes = ["sphere", CUBES[0], "box", HeightField(np.zeros((5, 6)), half_size=(1, 1))]
    pos, names = [(3, 0, 0), (3, 9, 0), (8, 0, 0), (0, -9, 0)], ["ball", "crate", "wall", "ground"]
    scene = Scene.from_arrays(shapes, size=[1, None, (1, 20, 20), None], pos=pos, geom_names=names, meshes=CUBES)
    return scene.with_variables(num_envs=ENVS, geoms=["ball", "crate"], heights=["ground"])


def distances(sensor, origin=(0, 0, 0), direction=X):
    rays = {"origins": floats([[origin]] * ENVS), "directions": floats([[direction]] * ENVS)}
    return run(sensor, TensorDict(rays, batch_size=[ENVS]))["distance"][:, 0]


def test_sizes_and_poses_per_environment_agree_with_mujoco(kernel):
    rng = np.random.default_rng(4)
    model, datas, origins, directions = random_world([*KINDS, *KINDS[5::-1]], rng)
    scene = Scene.from_mujoco(model).with_variables(num_envs=2, geoms=range(1, model.ngeom))
    models = [copy.copy(model), copy.copy(model)]
    for geom in range(1, model.ngeom):
        values = {"pos": rng.uniform(-1, 1, (2, 3)), "quat": rng.normal(size=(2, 4))}
        values["quat"] /= np.linalg.norm(values["quat"], axis=1, keepdims=True)
        if scene.kind[geom] not in ("mesh", "hfield"):
            values["size"] = rng.uniform(0.2, 1, (2, 3))
        scene.set_geom(geom, **values)
        for env, own in enumerate(models):
            own.geom_sameframe[geom] = 0
            for name, value in values.items():
                getattr(own, f"geom_{name}")[geom] = value[env]
    hits = cast(kernel, scene, origins[:, :400], directions[:, :400], state_from(datas))
    for env, (own, data) in enumerate(zip(models, datas, strict=True)):
        mujoco.mj_kinematics(own, data)
        # Geom by geom, because mj_ray's bounds are those of the model as it was compiled.
        rays = list(zip(origins[env, :400], directions[env, :400], strict=True))
        each = np.array([[mj_ray_geom(own, data, geom, *ray) for geom in range(own.ngeom)] for ray in rays])
        geom_id = np.where(np.isfinite(each.min(1)), each.argmin(1), -1)
        assert len(set(geom_id)) > 10
        close(hits["distance"][env], each.min(1).clip(max=100), 1e-3)
        close(hits["geom_id"][env], geom_id)


def test_writes_reach_existing_sensors_in_the_chosen_rows_only(kernel):
    scene = course()
    sensor = torchray.RayCast(scene.select(exclude_geoms="ground"), max_distance=20, kernel=kernel.name).to(
        kernel.device
    )
    scene.set_geom("ball", rows=[2, 0], size=[(2, 0, 0), (0.5, 0, 0)])
    close(distances(sensor), [2.5, 2, 1, 2])
    scene.set_geom("ball", rows=torch.tensor([False, True, False, False]), visible=False)
    scene.set_geom("ball", rows=slice(3, 4), pos=(4, 0, 0))
    close(distances(copy.deepcopy(sensor)), [2.5, 7, 1, 3])
    scene.set_geom("crate", mesh=[0, 1, 2, 1])
    close(distances(sensor, (0, 9, 0)), [2, 2.5, 1, 2.5])


def test_new_heights_equal_a_scene_built_with_them(kernel):
    scene, heights = course(), np.random.default_rng(0).uniform(-1, 3, (5, 6))
    sensor = torchray.RayCast(scene, max_distance=20, kernel=kernel.name).to(kernel.device)
    address = scene.geometry(kernel.device).surfaces.data_ptr()
    scene.set_heights("ground", heights)
    assert scene.geometry(kernel.device).surfaces.data_ptr() == address
    close(distances(sensor, (1, -8, 5), DOWN), 5 - heights[-1, -1])
    rays = np.random.default_rng(1).normal((0, -9, 1), 1.5, (200, 3)), np.random.default_rng(2).normal(size=(200, 3))
    fresh = Scene.from_arrays([HeightField(heights, half_size=(1, 1))], pos=[(0, -9, 0)])
    hits, expected = (
        cast(kernel, scene.select(geoms="ground"), *rays, posed(np.zeros((ENVS, 0, 3)))),
        cast(kernel, fresh, *rays),
    )
    assert expected["hit"].sum() > 30
    for name in ("distance", "normal", "face_id"):
        close(hits[name], expected[name])


def test_a_compiled_sensor_follows_writes_and_a_pickle_keeps_them():
    scene = course()
    sensor = torch.compile(torchray.RayCast(scene, max_distance=20), fullgraph=True, backend="aot_eager")
    close(distances(sensor), 2)
    scene.set_geom("ball", rows=1, size=(2, 0, 0))
    scene.set_heights("ground", np.ones((5, 6)))
    for module in (sensor, pickle.loads(pickle.dumps(torchray.RayCast(scene, max_distance=20)))):
        close(distances(module), [2, 1, 2, 2])
        close(distances(module, (0, -9, 5), DOWN), 4)


def test_the_rest_stays_shared_and_the_source_unchanged():
    plain = Scene.from_arrays([CUBES[0], "sphere"], size=[None, 1], pos=[(0, 9, 0), (3, 0, 0)])
    varied = plain.with_variables(num_envs=ENVS, geoms=[1])
    varied.set_geom(1, visible=False)
    assert varied.geometry().surfaces is plain.geometry().surfaces
    assert varied.variants.shape[:2] == (ENVS, 3)  # a node, and a record
    close(distances(torchray.RayCast(plain, max_distance=20)), 2)


def test_writing_reads_nothing_from_the_device():
    scene = course()
    sensor = torchray.RayCast(scene, max_distance=20).to("meta")
    for rows in (torch.ones(ENVS, dtype=torch.bool, device="meta"), torch.arange(ENVS, device="meta")):
        scene.set_geom("crate", rows=rows, mesh=torch.zeros(ENVS, dtype=torch.int64, device="meta"), pos=(1, 2, 3))
    assert sensor.world.variants.device.type == "meta"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda s: s.set_geom("wall", size=(1, 1, 1)), UnsupportedError, r"with_variables\(geoms=\['wall'\]"),
        (lambda s: s.set_geom("ground", visible=False), UnsupportedError, "with_variables"),
        (lambda s: s.set_heights("ball", np.eye(2)), UnsupportedError, r"with_variables\(heights="),
        (lambda s: s.set_heights("ground", np.eye(5)), TorchrayError, r"\[5, 6\] for all alike; got \[5, 5\]"),
        (lambda s: s.set_geom("crate", size=(1, 1, 1)), TorchrayError, "mesh, which has no size"),
        (lambda s: s.set_geom("ball", mesh=0), TorchrayError, "sphere, which has no mesh"),
        (lambda s: s.set_geom("crate", mesh=3), TorchrayError, "mesh=3; the scene has 3 meshes"),
        (lambda s: s.set_geom("ball", pos=(9, 0, 0), size=(-1, 0, 0)), TorchrayError, r"size=\[-1"),
        (lambda s: s.set_geom("ball", pos=(np.nan, 0, 0)), TorchrayError, "finite"),
        (lambda s: s.set_geom("ball", rows=[0, 1], pos=np.ones((4, 3))), TorchrayError, r"\[2, 3\].*each selected id"),
        (lambda s: s.set_geom("ball", rows=[1, 1], visible=False), TorchrayError, "row 1 is given more than once"),
        (lambda s: s.with_variables(num_envs=1), TorchrayError, "already"),
        (lambda s: cast(Kernel("warp", "cpu"), s, (0, 0, 0), X), TorchrayError, "for 4 environments, not 1"),
    ],
)
def test_anything_else_is_refused_and_changes_nothing(change, error, message):
    scene = course()
    with pytest.raises(error, match=message):
        change(scene)
    close(distances(torchray.RayCast(scene, max_distance=20)), 2)


def test_changes_that_would_be_lost_or_misread_are_refused():
    model = mujoco.MjModel.from_xml_string(
        '<mujoco><worldbody><geom name="ball" size="1"/>'
        '<geom name="ghost" size="1" rgba="1 1 1 0"/></worldbody></mujoco>'
    )
    scene = torchray.Scene.from_mujoco(model).with_variables(num_envs=3, geoms=["ball", "ghost"])
    with pytest.raises(torchray.UnsupportedError, match="its alpha is 0"):
        scene.set_geom("ghost", visible=True)
    with pytest.raises(torchray.TorchrayError, match="a radius per row"):
        scene.set_geom("ball", size=torch.tensor([0.1, 0.2, 0.3]))
    with pytest.raises(torchray.TorchrayError, match="make a mask bool"):
        scene.set_geom("ball", rows=[0, 1, 1], visible=False)


def test_a_mesh_that_is_turned_in_its_tree_keeps_its_place_in_every_geom(kernel):
    x = np.linspace(-1, 1, 9)
    level = grid_mesh(x, x, 0.02 * np.sin(5 * x))
    askew = Rotation.from_rotvec([0.5, 0.7, 0.2])
    mesh, upright = Mesh(askew.apply(level.vertices), level.faces), askew.inv().as_quat(scalar_first=True)
    shapes = {"pos": [(0, 0, 0), (3, 0, 0), (6, 0, 0)], "quat": [upright, (1, 0, 0, 0), upright]}
    scene = Scene.from_arrays([mesh, mesh, level], **shapes).with_variables(num_envs=1, geoms=[2])
    scene.set_geom(2, mesh=0)
    assert np.ptp(scene.geometry().geoms[0].view(torch.float32)[:9].numpy() - np.eye(3).ravel()) < 1e-6
    points = np.c_[x[1:-1], np.full(7, 0.1), 0.02 * np.sin(5 * x[1:-1])]
    targets = np.r_[points, askew.apply(points) + np.array([3, 0, 0]), points + np.array([6, 0, 0])]
    close(cast(kernel, scene, targets + np.array([0, 0, 2]), DOWN)["distance"], 2)
