"""Seeded random scenes of every shape, ray by ray against mj_ray."""

import mujoco
import numpy as np
import pytest

import torchray
from tests.conftest import Kernel
from tests.helpers import cast, close, mj_rays, state_from
from torchray.commands.demo.robot import rounded_box

KINDS = ("plane", "sphere", "capsule", "ellipsoid", "cylinder", "box", "mesh", "hfield")
ENVS, RAYS = 2, 1000


def random_world(kinds, rng):
    """Half of the geoms move. They hang on mocap bodies, the only moving ones that MuJoCo lets hold a plane."""
    spec = mujoco.MjSpec()
    for i, kind in enumerate(kinds):
        options = {"size": rng.uniform(0.2, 0.9, 3), "pos": rng.uniform(-1, 1, 3), "quat": rng.normal(size=4)}
        if kind == "mesh":
            vertices, faces = rounded_box(tuple(options.pop("size")), 5)
            vertices *= rng.uniform(0.7, 1.3, (len(vertices), 1))
            spec.add_mesh(name=f"m{i}", uservert=vertices.ravel(), userface=faces.ravel())
            options["meshname"] = f"m{i}"
        if kind == "hfield":
            rows, columns = rng.integers(2, 12, 2)
            size = [*options.pop("size") + 0.3, 0.2]
            spec.add_hfield(name=f"h{i}", nrow=rows, ncol=columns, size=size, userdata=rng.random(rows * columns))
            options["hfieldname"] = f"h{i}"
        body = spec.worldbody.add_body(pos=rng.uniform(-1.5, 1.5, 3), quat=rng.normal(size=4), mocap=i % 2 == 1)
        body.add_geom(type=getattr(mujoco.mjtGeom, f"mjGEOM_{kind.upper()}"), group=rng.integers(3), **options)
    model = spec.compile()
    datas = [mujoco.MjData(model) for _ in range(ENVS)]
    for data in datas:
        data.mocap_pos, data.mocap_quat = rng.uniform(-1.5, 1.5, (model.nmocap, 3)), rng.normal(size=(model.nmocap, 4))
        mujoco.mj_kinematics(model, data)
    origins = rng.uniform(-2.5, 2.5, (ENVS, RAYS, 3))
    targets = np.stack([data.geom_xpos[rng.integers(len(kinds), size=RAYS)] for data in datas])
    directions = targets + rng.normal(0, 0.4, origins.shape) - origins
    return model, datas, origins.astype(np.float32), directions.astype(np.float32)


def check_against_mujoco(kernel, kinds, seed, *, groups=None, **limits):
    model, datas, origins, directions = random_world(kinds, np.random.default_rng(seed))
    scene = torchray.Scene.from_mujoco(model).select(groups=groups)
    hits = cast(kernel, scene, origins, directions, state_from(datas), **limits)
    answers = (mj_rays(model, *env, groups=groups, **limits) for env in zip(datas, origins, directions, strict=True))
    distance, geom_id, normal = map(np.stack, zip(*answers, strict=True))
    assert 0.15 < (geom_id >= 0).mean() < 1
    close(hits["distance"], distance, 1e-3)
    close(hits["geom_id"], geom_id)
    close(hits["hit"], geom_id >= 0)
    close(hits["body_id"], np.where(geom_id >= 0, model.geom_bodyid[geom_id], -1))
    close(hits["normal"], normal, 5e-3)
    unit = directions / np.linalg.norm(directions, axis=-1, keepdims=True)
    close(hits["point"], origins + distance[..., None] * unit, 1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_each_shape_agrees_with_mujoco(kernel, kind):
    check_against_mujoco(kernel, [kind] * 4, KINDS.index(kind))


@pytest.mark.parametrize("seed", range(2))
def test_mixed_scenes_agree_with_mujoco_under_filters_and_limits(kernel, seed):
    kinds = np.random.default_rng(seed).permutation(KINDS * 3)
    check_against_mujoco(kernel, kinds, seed, groups=(0, 2), min_distance=0.6, max_distance=3.0)


@pytest.mark.parametrize("seed", range(100, 120))
def test_large_scenes_agree_with_mujoco(device, seed):
    check_against_mujoco(Kernel("auto", device), np.random.default_rng(seed).choice(KINDS, 150), seed, max_distance=1.0)


def test_culling_and_faces_agree_with_the_reference(kernel):
    if kernel.name == "reference":
        pytest.skip("this compares the other kernels with the reference")
    model, datas, origins, directions = random_world(KINDS + KINDS[::-1], np.random.default_rng(7))
    query = torchray.Scene.from_mujoco(model), origins, directions, state_from(datas)
    hits, expected = (cast(one, *query, cull_backfaces=True) for one in (kernel, Kernel("reference", "cpu")))
    assert (expected["face_id"] > 0).mean() > 0.05
    for name in hits:
        close(hits[name], expected[name], 2e-3)


def test_a_mesh_hit_lies_on_the_face_that_it_names(kernel):
    rng = np.random.default_rng(3)
    corners = rng.uniform(-1, 1, (300, 1, 3)) + rng.normal(0, 0.15, (300, 3, 3))
    scene = torchray.Scene.from_arrays([torchray.Mesh(corners.reshape(-1, 3), np.arange(900).reshape(-1, 3))])
    hits = cast(kernel, scene, (0, 0, 0), rng.normal(size=(500, 3)))
    assert hits["hit"].sum() > 200
    weights = np.linalg.solve(corners[hits["face_id"]].transpose(0, 2, 1), hits["point"][..., None])[hits["hit"], :, 0]
    assert weights.min() > -1e-3
    close(weights.sum(1), 1, 1e-3)
