"""Parallel rays, against mj_ray."""

import json
import pickle

import mujoco
import numpy as np
import pytest
import torch
from tensordict import TensorDict

import torchray
from torchray import DepthCamera, Mount, Orthographic, Pipeline, Randomization, Scene, TorchrayError, nn

MODEL = mujoco.MjModel.from_xml_string("""<mujoco><worldbody>
  <geom type="plane" size="0 0 1"/><geom type="box" size=".3 .2 .3" pos=".4 .8 .3" euler="0 0 25"/>
  <geom size=".3" pos="-.5 .3 .3"/><camera name="eye"/>
  <camera name="top" pos="0 0 2" euler="20 5 10" projection="orthographic" fovy="1.5" resolution="24 16"/>
</worldbody></mujoco>""")
SCENE, TOP = Scene.from_mujoco(MODEL), Mount.from_camera("top")
LENS = Orthographic.from_camera(SCENE, "top")


def camera(scene=SCENE, **options):
    return DepthCamera(scene, TOP, LENS, max_distance=5, **{"outputs": ["depth", "point", "range"], **options})


def run(module, envs=1):
    return module(TensorDict(batch_size=[envs]))


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("options", [{}, {"frame": "world"}, {"limit": "depth"}])
def test_depth_and_points_are_mj_ray_s(options, staged, kernel):
    mujoco.mj_forward(MODEL, data := mujoco.MjData(MODEL))
    (right, up, back), geom = data.cam_xmat[1].reshape(3, 3).T, np.zeros(1, np.int32)
    x, y = np.meshgrid((np.arange(24) - 11.5) * 1.5 / 16, (7.5 - np.arange(16)) * 1.5 / 16)
    starts = data.cam_xpos[1] + x[..., None] * right + y[..., None] * up
    depth = np.array([[mujoco.mj_ray(MODEL, data, at, -back, None, True, -1, geom) for at in row] for row in starts])
    points = (starts - depth[..., None] * back).transpose(2, 0, 1) if "frame" in options else np.stack([depth, -x, y])
    sensor, kept = camera(kernel=kernel.name, **options), np.s_[..., 3 * staged :, 5 * staged :]
    sensor = Pipeline(sensor, nn.Crop(top=3, left=5), nn.Dropout(0), num_envs=1) if staged else sensor
    out = sensor.to(kernel.device)(TensorDict(batch_size=[1], device=kernel.device))[0].cpu()
    for name, expected in (("depth", depth[None]), ("range", depth[None]), ("point", points)):
        np.testing.assert_allclose(out[name], expected[kept], atol=1e-4)


def test_errors_move_the_hits_and_not_the_rays_that_it_believes_in():
    floor, errors = (
        SCENE.select(geoms=[0]),
        Randomization(pos=0.1, rpy_deg=3, origin_jitter=0.01, direction_jitter_deg=1),
    )
    clean, out = run(camera(floor), 2), run(camera(floor, num_envs=2, randomize=errors), 2)
    assert not torch.allclose(out["depth"], clean["depth"], atol=0.01)
    torch.testing.assert_close(out["point"], torch.cat([out["depth"], clean["point"][:, 1:]], 1))
    world = run(camera(floor, num_envs=2, randomize=errors, frame="world"), 2)
    assert world["point"][:, 2].abs().max() < 1e-4


def test_a_slope_has_no_edges_and_a_box_has():
    holes = [
        run(Pipeline(camera(x), nn.EdgeHoles(2e-4), num_envs=1))["valid"] for x in (SCENE.select(geoms=[0]), SCENE)
    ]
    assert [bool(valid.all()) for valid in holes] == [True, False]


def test_it_is_stored():
    pipeline = Pipeline(camera(), num_envs=1)
    config = json.loads(json.dumps(pipeline.config()))
    for twin in (torchray.from_config(config, SCENE), pickle.loads(pickle.dumps(pipeline))):
        twin.check_spec(pipeline.spec)
        assert torch.equal(run(twin)["point"], run(pipeline)["point"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: camera(num_envs=1, randomize=Randomization(focal_length=0.1)), "no focal_length"),
        (lambda: camera(nominal_axis=True), "nominal_axis"),
        (lambda: Orthographic(width=4, height=4), "in metres"),
        (lambda: Orthographic.from_camera(SCENE, "eye"), "Pinhole.from_camera"),
        (lambda: torchray.Pinhole.from_camera(SCENE, "top"), "Orthographic.from_camera"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(TorchrayError, match=message):
        call()
