import copy
import gc
import pickle
import re
import weakref

import mujoco
import numpy as np
import pytest
import torch

import torchray
from tests.conftest import Kernel
from tests.helpers import CUBE_FACES, CUBE_VERTICES, FLOOR, X, cast, close, posed, scene_of, wall
from torchray import HeightField, Mesh, Scene, TorchrayError
from torchray_cli import main

ROBOT = f"""{FLOOR}
<body name="torso"><freejoint/><geom name="chest" size="1" group="2"/><geom name="chest[1]" size="1" group="3"/>
  <body name="left_thigh"><joint/><geom name="left_thigh" size="1" group="2"/>
    <body name="left_foot"><geom name="left_foot" size="1" group="9"/></body></body>
  <body name="right_thigh"><joint/><geom size="1" group="2"/></body></body>"""
URDF = """<robot name="arm"><link name="base"/>
<joint name="j" type="continuous"><parent link="base"/><child link="tip"/></joint>
<link name="tip"><collision><origin xyz="3 0 0"/><geometry><box size="2 2 2"/></geometry></collision></link></robot>"""


@pytest.mark.parametrize(
    ("filters", "ids"),
    [
        ({}, [0, 1, 2, 3, 4, 5]),
        ({"groups": (0, 2)}, [0, 1, 3, 5]),
        ({"groups": 5}, [4]),
        ({"groups": ()}, []),
        ({"geoms": torch.arange(6) > 3}, [4, 5]),
        ({"geoms": "chest"}, [1]),
        ({"geoms": "chest[1]"}, [2]),
        ({"geoms": ["left_.*", 0]}, [0, 3, 4]),
        ({"geoms": torch.tensor([5])}, [5]),
        ({"bodies": re.compile(".*THIGH", re.IGNORECASE)}, [3, 5]),
        ({"subtrees": "left_thigh", "geoms": "floor"}, [0, 3, 4]),
        ({"subtrees": "torso", "groups": [2], "exclude_bodies": "torso"}, [3, 5]),
        ({"exclude_subtrees": ["left_thigh"], "exclude_geoms": "chest.*"}, [0, 5]),
    ],
)
def test_select(filters, ids):
    assert scene_of(ROBOT).select(**filters).selected.nonzero()[:, 0].tolist() == ids


def test_selections_narrow_and_leave_their_source_alone():
    scene = scene_of(ROBOT)
    assert scene.select(groups=2).select(bodies="torso").selected.nonzero().tolist() == [[1]]
    assert scene.selected.all()


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"exclude_bodies": ["torzo"]}, "no body matches 'torzo'; the nearest are 'torso'"),
        ({"subtrees": "foot"}, "nearest are 'left_foot'"),
        ({"geoms": "Chest"}, "nearest are 'chest'"),
        ({"geoms": "*_foot"}, "nearest are 'left_foot'.*regular expression"),
        ({"bodies": [7]}, "body id .* 0 to 4; got 7"),
        ({"groups": [1, 0, 1, 0, 0, 0]}, "not a mask"),
        ({"groups": [4]}, r"has groups \[0, 2, 3, 5\]"),
        ({"groups": "visual"}, "group .* got 'visual'"),
    ],
)
def test_a_name_that_matches_nothing_is_an_error(filters, message):
    with pytest.raises(TorchrayError, match=message):
        scene_of(ROBOT).select(**filters)


SPARSE = f"""{FLOOR}<geom name="ghost" size="1" rgba="1 1 1 0" group="4"/>
<body name="base"><body name="arm"><joint/><geom name="arm" size="1" group="2"/></body></body>"""


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"bodies": "base"}, r"select\(bodies=\['base'\]\) .* no geoms of their own; subtrees="),
        ({"bodies": iter(["base"]), "geoms": []}, "no geoms of their own"),
        ({"subtrees": "base", "groups": 0}, r"are in the groups \[2\]"),
        ({"geoms": "floor", "groups": 2}, r"are in the groups \[0\]"),
        ({"geoms": "ghost"}, "alpha of 0"),
        ({"groups": 4}, "alpha of 0"),
        ({"groups": 2, "exclude_subtrees": "base"}, "exclusions remove all"),
        ({"bodies": "arm", "exclude_subtrees": "world"}, "exclusions remove all"),
    ],
)
def test_filters_that_together_hold_no_geom_are_an_error(filters, message):
    with pytest.raises(TorchrayError, match=message):
        scene_of(SPARSE).select(**filters)


def test_selections_in_turn_that_hold_no_geom_are_an_error():
    with pytest.raises(TorchrayError, match="earlier select"):
        scene_of(SPARSE).select(groups=0).select(bodies="arm")


@pytest.mark.parametrize(
    "filters",
    [
        {"geoms": []},
        {"groups": [], "bodies": "arm"},
        {"geoms": np.zeros(3, bool)},
        {"geoms": torch.tensor([False, True, False])},
        {"exclude_bodies": ["world", "arm"]},
        {"groups": (0, 2), "exclude_bodies": ["world", "arm"]},
    ],
)
def test_an_empty_selection_can_be_asked_for(filters):
    assert not scene_of(SPARSE).select(**filters).selected.any()


def test_a_robot_alone_can_be_excluded_from_the_groups_that_are_drawn():
    scene = scene_of(ROBOT.removeprefix(FLOOR))
    assert not scene.select(groups=(0, 1, 2), exclude_bodies=".*_thigh", exclude_geoms="chest").selected.any()


def test_every_source_gives_the_same_scene(tmp_path):
    path = tmp_path / "my robot é.xml"
    path.write_text(f"<mujoco><worldbody>{ROBOT}</worldbody></mujoco>")
    expected = scene_of(ROBOT)
    for source in (path, str(path), mujoco.MjSpec.from_file(str(path))):
        scene = Scene.from_mujoco(source)
        assert (scene.geom_names, scene.body_names, scene.kind) == (
            expected.geom_names,
            expected.body_names,
            expected.kind,
        )
        assert torch.equal(scene.geometry().geoms, expected.geometry().geoms)


def test_urdf(tmp_path):
    (tmp_path / "arm.urdf").write_text(URDF)
    scene = Scene.from_mujoco(tmp_path / "arm.urdf")
    assert (scene.kind, scene.static.tolist(), scene.body_names[scene.body[0]]) == (("box",), [False], "tip")
    close(torch.cat([scene.size, scene.pos]), [(1, 1, 1), (3, 0, 0)])


def test_bad_sources_name_the_cause(tmp_path):
    (tmp_path / "broken.xml").write_text("<mujoco><worldbody><geom typo='1'/></worldbody></mujoco>")
    for source, message in [
        (tmp_path / "absent.xml", "no model file .*absent.xml"),
        (tmp_path / "broken.xml", "(?s)broken.xml.*typo"),
        ("<mujoco/>", "MjSpec.from_string"),
        (3, "got int"),
    ]:
        with pytest.raises(TorchrayError, match=message):
            Scene.from_mujoco(source)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Scene.from_arrays(["cone"], size=[1]), "'plane', 'sphere'.*got 'cone'"),
        (lambda: Scene.from_arrays(["mesh"]), "torchray.Mesh"),
        (lambda: Scene.from_arrays([], body_names=["torso"]), "start with 'world'"),
        (lambda: Scene.from_arrays("box"), "list"),
        (lambda: Scene.from_arrays(["box"], size=[(1, 1)]), r"size\[0\].*half z"),
        (lambda: Scene.from_arrays(["sphere"], size=[-1]), r"positive \(radius\); got \[-1"),
        (lambda: Scene.from_arrays(["sphere"]), "radius"),
        (lambda: Scene.from_arrays(["plane"], pos=[(0, np.nan, 0)]), r"pos\[0, 1\] is nan"),
        (lambda: Scene.from_arrays(["plane"], pos=(0, 0, 0)), r"\[1, 3\]; got \[3\]"),
        (lambda: Scene.from_arrays(["plane"], quat=[(0, 0, 0, 0)]), "zero quaternion"),
        (lambda: Scene.from_arrays(["plane"], body=[2], body_names=["world", "a"]), "2 bodies"),
        (lambda: Scene.from_arrays(["plane"], body_parent=[0, 2, 0]), "parent before"),
        (lambda: Scene.from_arrays(["plane"] * 2, geom_names=["a", "a"]), "'a' more than once"),
        (lambda: Mesh(CUBE_VERTICES, CUBE_FACES + 1), "vertex 8, but there are 8"),
        (lambda: Mesh(CUBE_VERTICES, CUBE_FACES * 1.0), "whole numbers"),
        (lambda: HeightField([[0, 1]], half_size=(1, 1)), "2 rows"),
        (lambda: HeightField(np.eye(2), half_size=(1, 0)), "half_size"),
    ],
)
def test_bad_arrays_name_the_cause(make, message):
    with pytest.raises(TorchrayError, match=message):
        make()


def test_a_scene_cannot_be_changed():
    size = np.ones((1, 3))
    scene = Scene.from_arrays(["box"], size=size, pos=[(3, 0, 0)])
    size *= 2
    with pytest.raises(RuntimeError, match="Inplace update"):
        scene.size.mul_(2)
    with pytest.raises(AttributeError):
        scene.size = size
    close(cast(Kernel("warp", "cpu"), scene, (0, 0, 0), X)["distance"], 2)


def test_a_mesh_is_stored_once_however_many_geoms_use_it():
    cube = Mesh(CUBE_VERTICES, CUBE_FACES)
    assert (
        Scene.from_arrays([cube] * 50).geometry().surfaces.shape == Scene.from_arrays([cube]).geometry().surfaces.shape
    )


@pytest.mark.parametrize("target", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_sensors_share_geometry_on_every_device(target):
    scene = Scene.from_arrays(
        [Mesh(CUBE_VERTICES, CUBE_FACES), "plane", "sphere"], size=[None, None, 1], body=[0, 0, 1]
    )
    lens, mount = torchray.Pinhole.from_fov(width=2, height=2, horizontal_deg=90), torchray.Mount(1)
    one, many = (torchray.DepthCamera(scene.select(), mount, lens, max_distance=1, num_envs=n) for n in (1, 4096))
    narrower = torchray.RayCast(scene.select(exclude_geoms=[1]), max_distance=1)
    first, *same, other = (module.to(target).world.geometry for module in (one, many, copy.deepcopy(one), narrower))
    assert all(tensor.device.type == target for tensor in first)
    assert all(a is b for geometry in same for a, b in zip(first, geometry, strict=True))
    assert other[0] is first[0]
    assert other[1] is first[1]


def test_a_device_copy_is_freed_with_its_last_sensor():
    scene = scene_of(FLOOR)
    copy_on_device = weakref.ref(torchray.RayCast(scene, max_distance=1).to("meta").world.geometry[0])
    gc.collect()
    assert copy_on_device() is None


def test_pickles_keep_selections_shared_and_refuse_a_newer_format(monkeypatch):
    scene = scene_of(wall(1, "near") + wall(3, "far"))
    whole, part = pickle.loads(pickle.dumps([scene, scene.select(geoms="far")]))
    assert whole.geometry().geoms is part.geometry().geoms
    close(cast(Kernel("warp", "cpu"), part, (0, 0, 0), X)["distance"], 3)
    with monkeypatch.context() as patch:
        patch.setattr("torchray.scene.scene.PICKLE_VERSION", 99)
        future = pickle.dumps(scene)
    with pytest.raises(torchray.UnsupportedError, match="format 99"):
        pickle.loads(future)


def move_the_wall(scene, pipe):
    pipe.recv()
    pipe.send(scene.variables.stored()["pos"][0, 0, 0].item())
    scene.set_geom("wall", pos=(7, 0, 0))


@pytest.mark.slow
def test_a_spawned_process_has_its_own_variables():
    scene = Scene.from_arrays(["box"], size=[(1, 1, 1)], geom_names=["wall"]).with_variables(num_envs=1, geoms="wall")
    scene.set_geom("wall", pos=(2, 0, 0))
    context = torch.multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    child = context.Process(target=move_the_wall, args=(scene, far), daemon=True)
    child.start()
    far.close()
    scene.set_geom("wall", pos=(3, 0, 0))
    near.send("go")
    seen_there = near.recv()
    child.join(120)
    # Any write encodes the geom anew from all its values.
    scene.set_geom("wall", visible=True)
    assert (child.exitcode, seen_there) == (0, 2)
    close(cast(Kernel("warp", "cpu"), scene, (0, 0, 0), X)["distance"], 2)


def test_a_urdfs_base_can_float(tmp_path):
    (path := tmp_path / "arm.urdf").write_text(URDF)
    with pytest.raises(TorchrayError, match=r"'base'.*floating_base=True"):
        Scene.from_mujoco(path).body_id("base")
    with pytest.warns(UserWarning, match="ignores poses"):
        torchray.HeightScan(Scene.from_mujoco(path), torchray.Mount(0), [(0, 0)], max_distance=9)
    scan = torchray.HeightScan(
        Scene.from_mujoco(path, floating_base=True), torchray.Mount("base"), [(3, 0)], max_distance=9
    )
    close(scan(posed([[(0, 0, z), (0, 0, 0)] for z in (2, 3)]))["height"][:, 0], [1, 2])
    assert (
        main(
            [
                "demo",
                "--eager",
                "--model",
                str(path),
                "--body",
                "base",
                "--steps",
                "2",
                "--output",
                str(tmp_path / "a.png"),
            ]
        )
        == 0
    )
