"""`check_mount`, on mounts whose faults are known from their geometry."""

import copy
import re
import warnings

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import torchray
from tests.helpers import CUBE_FACES, CUBE_VERTICES, FLOOR, about, free_body, posed, scene_of, wall
from torchray import Mount, TorchrayError, patterns
from torchray.viz import MountWarning, check_mount, snapshot

LENS = torchray.Pinhole.from_fov(width=16, height=12, horizontal_deg=60)
DOWN = about("y", 90)
HULL = '<geom name="hull" type="box" size="0.3 0.1 0.1"/>'
STANDING = posed([(0, 0, 1)])


def camera(scene, mount=None, **options):
    return torchray.DepthCamera(scene, mount or Mount("robot"), LENS, **{"max_distance": 20} | options)


def looking_down(kind, scene, pos=(0, 0, 0), **options):
    options = {"max_distance": 20} | options
    if kind == "scan":
        return torchray.HeightScan(scene, Mount("robot", pos=pos), patterns.rings([0.02], points=8), **options)
    mount = Mount("robot", pos=pos, quat=DOWN)
    if kind == "lidar":
        beams = patterns.spinning(elevations_deg=[10, 0, -10], columns=20, horizontal_deg=40)
        return torchray.Lidar(scene, mount, beams, **options)
    sensor = camera(scene, mount, **options)
    stages = torchray.nn.Crop(top=2), torchray.nn.Normalize(0, 1), torchray.nn.History(2)
    return torchray.Pipeline(sensor, *stages, num_envs=1) if kind == "pipeline" else sensor


def faults(sensor, state=STANDING, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        messages = check_mount(sensor, state, **options)
    assert [(str(each.message), each.filename) for each in caught if each.category is MountWarning] == [
        (message, __file__) for message in messages
    ]
    return "\n".join(messages)


@pytest.mark.parametrize("kind", ["camera", "lidar", "scan", "pipeline"])
def test_every_kind_of_sensor_is_judged(kind, device):
    scene = scene_of(FLOOR + free_body("robot", HULL))

    def judged(**options):
        return faults(looking_down(kind, scene, **options).to(device), STANDING.to(device))

    assert judged(pos=(0, 0, -0.11)) == judged(pos=(0, 0, 0.16)) == ""
    assert "100% of the rays are stopped within 5 cm, most of them by geom 'hull'" in judged(pos=(0, 0, 0.13))
    assert "sits inside geom 'hull' (box, on body 'robot'), and 100%" in judged()
    assert "would meet geom 'floor'" in judged(pos=(0, 0, -0.2), max_distance=0.5)
    assert "within 20 cm, most of them by geom 'hull'" in judged(pos=(0, 0, 0.2), blind_distance=0.2)
    # The clip ends in the hull, so the rays see its far side.
    assert "stopped within 5 cm, most of them by geom 'hull'" in judged(pos=(0, 0, 0.13), min_distance=0.1)
    assert judged(min_distance=0.15) == judged(cull_backfaces=True) == ""
    assert "pass geom 'floor'" in judged(pos=(0, 0, -0.2), min_distance=2)


def test_a_geom_that_the_near_clip_hides_in_part_is_found_among_others():
    scene = scene_of(wall(2) + free_body("robot", '<geom size="0.05"/>' + HULL))
    ring = patterns.spinning(elevations_deg=[0], columns=720)
    message = faults(torchray.Lidar(scene, Mount("robot"), ring, min_distance=0.25, max_distance=60), share=1)
    assert "inside geom 'hull'" in message
    # The hull's sides are further than 0.25 m within this angle of either end.
    assert f"and {4 * np.arcsin(0.1 / 0.25) / (2 * np.pi):.0%} of its rays" in message


def test_most_means_more_than_the_share():
    def shutter(edge):
        return f'<geom name="shutter" type="box" size="0.001 1 1" pos="0.031 {1 - edge} 0"/>'

    # A column is 2.2 mm wide there.
    half, more = (camera(scene_of(wall(2) + free_body("robot", shutter(edge)))) for edge in (0, 0.002))
    assert faults(half) == faults(more, near=0.02) == ""
    assert faults(more).startswith("56% of the rays are stopped")
    assert faults(half, share=0.4).startswith("50% of the rays are stopped")


def test_misses_are_explained():
    scene = scene_of(FLOOR + free_body("robot"))
    assert re.search(
        r"100% of the rays hit nothing.*69 degrees above", faults(camera(scene, Mount("robot", convention="ros")))
    )
    assert "is 500 m from its body" in faults(looking_down("camera", scene, pos=(300, 0, 400)))
    assert "No geom is selected" in faults(camera(scene.select(geoms=[])))
    assert "give the scan a lift" in faults(looking_down("scan", scene, pos=(0, 0, -2)))
    assert faults(looking_down("scan", scene, pos=(0, 0, -2), lift=2)) == ""
    assert faults(camera(scene), posed([(0, np.nan, 1)])) == "The sensor's pose is NaN or infinite, so it sees nothing."


def test_the_cameras_own_limits_count():
    scene = scene_of(wall(1) + free_body("robot"))
    assert "hit nothing" in faults(camera(scene, max_distance=1.01))
    assert faults(camera(scene, max_distance=1.01, limit="depth")) == ""
    fisheye = torchray.Pinhole(width=40, height=40, fx=10, fy=10, cx=20, cy=20, fisheye=(-0.3, 0, 0, 0))
    assert fisheye.directions().any(-1).float().mean() < 0.4
    assert faults(torchray.DepthCamera(scene, Mount("robot"), fisheye, max_distance=20, outputs=["range"])) == ""


@pytest.mark.parametrize(("inward", "body", "is_fault"), [(True, 0, False), (False, 0, True), (True, 1, True)])
def test_a_room_is_no_fault_but_a_solid_or_a_robots_shell_is(inward, body, is_fault):
    mesh = torchray.Mesh(3 * CUBE_VERTICES, CUBE_FACES[:, ::-1] if inward else CUBE_FACES)
    scene = torchray.Scene.from_arrays([mesh], body=[body], body_names=["world", "robot"])
    assert ("inside geom 0 (mesh" in faults(camera(scene))) == is_fault


def test_one_faulty_environment_in_a_large_batch_is_named():
    scene = scene_of(FLOOR + free_body("robot") + '<geom name="crate" size="0.2" pos="5 0 1"/>')
    scene = scene.with_variables(num_envs=4000, geoms=["crate"])
    scene.set_geom("crate", rows=[3210], pos=(0, 0, 1))
    message = faults(looking_down("camera", scene), posed([(0, 0, 1)] * 4000))
    assert message.startswith("In 1 of 4000 environments, such as number 3210: the sensor sits inside geom 'crate'")


def test_a_scan_with_several_mounts_and_renamed_keys_is_judged():
    scene = scene_of(FLOOR + free_body("robot", HULL))
    mounts = [Mount("robot", pos=(1, 0, 0)), Mount("robot")]
    scan = torchray.HeightScan(scene, mounts, [(0, 0), (0.1, 0)], max_distance=5)
    pipeline = torchray.Pipeline(scan, num_envs=1, keys={"body_pos": "xpos"})
    assert "and 50% of its rays" in faults(pipeline, STANDING.clone().rename_key_("body_pos", "xpos"))


@pytest.mark.parametrize("look", [faults, snapshot])
@pytest.mark.parametrize("in_pipeline", [False, True])
def test_looking_changes_nothing(look, in_pipeline):
    scene, errors = scene_of(FLOOR + wall(2) + free_body("robot")), torchray.Randomization(pos=0.1)
    options = {"num_envs": 2, "period": 2, "phase": "random", "randomize": errors, "sweep": 1.0, "max_distance": 9}
    mount = Mount("robot", pos=torch.nn.Parameter(torch.zeros(3)))
    sensor = torchray.Lidar(scene, mount, patterns.mid360(points_per_frame=50, frames=5), **options)
    if in_pipeline:
        sensor = torchray.Pipeline(sensor, torchray.nn.RangeNoise(0.1), torchray.nn.History(3), num_envs=2)
    readings = []
    for looking in (False, True):
        torch.manual_seed(1)
        module = copy.deepcopy(sensor)
        for step in range(3):
            state = posed([(0.1 * step, 0, 1)] * 2)
            if looking and step == 1:
                look(module, state)
                assert set(state.keys()) == {"body_pos", "body_quat"}
            readings.append(module(state)["range"].detach().clone())
    assert torch.equal(torch.stack(readings[:3]), torch.stack(readings[3:]))


def test_bad_arguments_are_refused():
    scene = scene_of(FLOOR + free_body("robot"))
    for arguments, message in [
        ((torchray.RayCast(scene, max_distance=1), STANDING), "expected a DepthCamera"),
        ((camera(scene), {}), "expected a TensorDict"),
        ((camera(scene), TensorDict(batch_size=[1])), "no 'body_pos'"),
        ((camera(scene), STANDING[:0]), "no environments"),
    ]:
        with pytest.raises(TorchrayError, match=message):
            check_mount(*arguments)


@pytest.mark.parametrize("shape", ["box", "mesh"])
def test_a_sensor_inside_its_own_body_warns_as_it_is_built(shape):
    hull = torchray.Mesh(CUBE_VERTICES / 10, CUBE_FACES) if shape == "mesh" else shape
    size = [None if shape == "mesh" else (0.1, 0.1, 0.1)]
    scene = torchray.Scene.from_arrays([hull], size=size, pos=[(0.3, 0, 0)], body=[1], geom_names=["hull"])

    def build(x=0.3, seen=scene, **options):
        lens = torchray.Pinhole.from_fov(width=4, height=4, horizontal_deg=60)
        return torchray.DepthCamera(seen, torchray.Mount(1, pos=(x, 0, 0)), lens, max_distance=5, **options)

    with pytest.warns(MountWarning, match="sits inside geom 'hull'") as caught:
        build()
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        build(0.41), build(min_distance=0.2), build(cull_backfaces=True), build(seen=scene.select(exclude_bodies=[1]))
