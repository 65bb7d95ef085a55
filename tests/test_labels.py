"""Labels and reflectivity, against mj_ray."""

import copy
import json
import pickle
import re

import mujoco
import numpy as np
import pytest
import torch
from tensordict import TensorDict

import torchray
from torchray import DepthCamera, HeightScan, Lidar, Mount, Pinhole, Pipeline, Scene, TorchrayError, nn, patterns

XML = """<mujoco><worldbody>
  <geom name="floor" type="plane" size="0 0 1"/>
  <geom name="crate_a" type="box" size=".3 .3 .3" pos="2 .5 .3" euler="0 0 25"/>
  <geom name="crate_b" type="sphere" size=".4" pos="1.5 -.6 .4"/>
  <body name="pane" pos="3 0 1"><geom type="box" size=".05 .6 1"/></body>
</worldbody></mujoco>"""
LABELS, SHARES = [0, 1, 2, 5], [0.5, 0.9, 0.9, 0.02]
EYE, LENS = Mount("world", pos=(0, 0, 1), rpy_deg=(0, 15, 0)), Pinhole.from_fov(width=16, height=12, horizontal_deg=70)
FAN = patterns.spinning(elevations_deg=[10, 0, -10], columns=31, horizontal_deg=70)
STATE = TensorDict(batch_size=[2])


def marked():
    scene = Scene.from_mujoco(mujoco.MjModel.from_xml_string(XML))
    scene = scene.with_labels({"crate_b": 9, "crate.*": 1, scene.select(bodies="pane"): 5}).with_labels({"crate_b": 2})
    return scene.with_reflectivity({re.compile("CRATE.*", re.IGNORECASE): 0.9, 3: 0.02})


@pytest.mark.parametrize("kind", ["camera", "lidar", "scan"])
def test_labels_and_intensity_are_those_of_the_geom_that_mj_ray_hits(kind):
    options = {"max_distance": 6, "outputs": ["point", "label", "intensity"]}
    if kind == "scan":
        sensor = HeightScan(
            marked(), Mount("world", pos=(2.01, 0, 3)), patterns.grid(size=(2.07, 2.07), resolution=0.23), **options
        )
    else:
        make, pattern = (DepthCamera, LENS) if kind == "camera" else (Lidar, FAN)
        sensor = make(marked(), EYE, pattern, frame="world", **options)
    out, model = sensor(STATE.copy())[0], mujoco.MjModel.from_xml_string(XML)
    mujoco.mj_forward(model, data := mujoco.MjData(model))
    points = (out["point"].movedim(0, -1) if kind == "camera" else out["point"]).reshape(-1, 3).double().numpy()
    labels, intensity = [], []
    for point in points:
        start = np.array([*point[:2], 3] if kind == "scan" else [0, 0, 1.0])
        way, geom, normal = (point - start) / np.linalg.norm(point - start), np.zeros(1, np.int32), np.zeros(3)
        hit = 0 <= mujoco.mj_ray(model, data, start, way, None, True, -1, geom, normal) <= 6
        labels.append(LABELS[geom[0]] if hit else -1)
        intensity.append(SHARES[geom[0]] * abs(normal @ way) * hit)
    assert out["label"].dtype == torch.int32
    assert out["label"].flatten().tolist() == labels
    assert {0, 1, 2} < set(labels)
    np.testing.assert_allclose(out["intensity"].flatten(), intensity, atol=1e-3)


def test_they_last_and_share_the_trees_and_variables(tmp_path):
    world = marked().select(exclude_geoms="floor").with_variables(num_envs=2, geoms="crate_a")
    world.save(tmp_path / "scene.npz")
    for scene in (world, Scene.load(tmp_path / "scene.npz"), pickle.loads(pickle.dumps(world))):
        assert scene.labels.tolist() == LABELS
        assert scene.reflectivity.tolist() == pytest.approx(SHARES)
    again = world.with_labels({"crate_a": 8})
    assert all(ours is theirs for ours, theirs in zip(again.geometry(), world.geometry(), strict=True))
    world.set_geom("crate_a", rows=[1], visible=False)
    labels = DepthCamera(again, EYE, LENS, max_distance=6, outputs="label")(STATE.copy())["label"]
    assert [8 in row for row in labels] == [True, False]
    assert world.labels.tolist() == LABELS


def test_a_config_carries_them_to_a_scene_with_other_ids():
    scene = Scene.from_mujoco(mujoco.MjModel.from_xml_string(XML))
    scene = scene.with_labels({"crate.*": 1}).with_reflectivity({"floor": 0.1})
    camera = DepthCamera(scene, EYE, LENS, max_distance=6, outputs=["depth", "label", "intensity"])
    pipeline = Pipeline(camera, nn.Resize(6, 8), nn.History(2), num_envs=2)
    other = Scene.from_mujoco(
        mujoco.MjModel.from_xml_string(XML.replace("<geom", '<geom size="1" pos="-5 0 0"/><geom', 1))
    )
    config = json.loads(json.dumps(pipeline.config()))
    twins = [torchray.from_config(config, other), pickle.loads(pickle.dumps(pipeline)), copy.deepcopy(pipeline)]
    config["sensor"]["scene"]["labels"] = {"crate.*": 1}
    expected = pipeline(STATE.copy())
    assert 1 in expected["label"]
    for twin in [*twins, torchray.from_config(config, other)]:
        torch.testing.assert_close(twin(STATE.copy()).to_dict(), expected.to_dict())


def test_a_flex_takes_a_label():
    cloth = """<flexcomp name="cloth" type="grid" count="4 4 1" spacing=".2 .2 .2" pos="0 0 .5" dim="2">
      <edge equality="true"/></flexcomp>"""
    model = mujoco.MjModel.from_xml_string(XML.replace("</worldbody>", f"{cloth}</worldbody>"))
    mujoco.mj_forward(model, data := mujoco.MjData(model))
    scene = Scene.from_mujoco(model).with_variables(num_envs=2, vertices="cloth").with_labels({"cloth": 4})
    scene.set_vertices("cloth", torch.tensor(data.flexvert_xpos + np.array([[[0, 0, 0]], [[0.9, 0, 0]]])).float())
    scan = HeightScan(scene, Mount("world", pos=(0, 0, 2)), [(0.03, 0.05), (0.9, 0)], max_distance=3, outputs="label")
    assert scan(STATE.copy())["label"].tolist() == [[4, 0], [0, 4]]


def test_a_backend_s_scene_still_follows_its_simulator():
    datas = [mujoco.MjData(mujoco.MjModel.from_xml_string(XML)) for _ in range(2)]
    backend = torchray.backends.create("mujoco", data=datas, variable_geoms=["crate_b"])
    scene, above = backend.scene.with_labels({"crate_b": 4}), Mount("world", pos=(1.5, -0.6, 2))
    scan = HeightScan(scene, above, [(0, -0.5)], max_distance=3, outputs="label")
    datas[1].model.geom("crate_b").size[0] = 0.6
    for data in datas:
        mujoco.mj_forward(data.model, data)
    assert scan(backend.poses(scan))["label"].tolist() == [[0], [4]]


@pytest.mark.parametrize(
    ("method", "values", "message"),
    [
        ("with_labels", {"barrel": 1}, "barrel"),
        ("with_labels", {"floor": -1}, "label of 'floor'"),
        ("with_labels", {"floor": 0.5}, "label of 'floor'"),
        ("with_labels", [1, 2], "must map"),
        ("with_reflectivity", {"floor": 80}, "reflectivity of 'floor'"),
        ("with_labels", {Scene.from_arrays(["plane"]): 1}, "another scene"),
    ],
)
def test_mistakes_are_named(method, values, message):
    with pytest.raises(TorchrayError, match=message):
        getattr(marked(), method)(values)


def test_a_checkpoint_refuses_labels_that_mean_something_else():
    def labelled(labels):
        camera = DepthCamera(marked().with_labels(labels), EYE, LENS, max_distance=9, outputs=["depth", "label"])
        return Pipeline(camera, num_envs=2)

    saved = labelled({"floor": 3}).state_dict()
    labelled({"floor": 3, "crate_.*": 8}).load_state_dict(saved)
    with pytest.raises(TorchrayError, match="floor: saved 3, here 4"):
        labelled({"floor": 4}).load_state_dict(saved)


def test_a_box_with_open_sides_crops_labelled_points_by_height_alone():
    camera = DepthCamera(marked(), EYE, LENS, max_distance=9, outputs=["depth", "label"])
    above = nn.CropBox((-np.inf, -np.inf, 0.01), (np.inf, np.inf, np.inf))
    every, kept = (Pipeline(camera, nn.Points(), *crop, num_envs=2)(STATE.copy()) for crop in ([], [above]))
    assert torch.equal(kept["valid"], every["valid"] & (every["point"][..., 2] >= 0.01))
    assert 0 < kept["valid"].sum() < every["valid"].sum()
