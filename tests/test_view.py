"""`torchray view`: the Python that it prints and the hits that it saves, against MuJoCo's."""

import shlex
from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

import torchray
import torchray_cli as cli
from tests.helpers import close, data_at, floats, menagerie, mj_rays, state_from
from tests.test_cli import status
from torchray.commands.view import live, recipe, setting
from torchray.commands.view.triangles import triangles
from torchray.viz import colours
from torchray.viz.probe import probe

trimesh = pytest.importorskip("trimesh", reason="trimesh is not installed")

ROBOT = """<body name="base" pos="0 0 1"><freejoint/><geom name="hull" size="0.1"/>
  <geom name="bumper" size="0.5" group="3"/><site name="mast" pos="0.1 0 0.3" euler="0 20 10"/>
  <camera name="eye" pos="0.2 0 0" xyaxes="0 -1 0 0.5 0 1" fovy="50" resolution="12 8"/></body>"""
WORLD = """<geom name="floor" type="plane" size="0 0 1"/><geom name="crate" type="box" size="1 1 1" pos="3 0.5 1"/>"""
KEY = '<keyframe><key name="turned" qpos="0.2 0.1 0.8 0.98 0 0.1 0.17"/></keyframe>'
URDF = """<robot name="cart"><link name="base"><collision><geometry><box size="0.4 0.2 0.6"/></geometry></collision>
</link><link name="optical"/><joint name="j" type="fixed"><parent link="base"/><child link="optical"/>
<origin xyz="0.3 0 0.2" rpy="3.14159265 0 -1.57079633"/></joint></robot>"""


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("world.xml").write_text(f"<mujoco><worldbody>{WORLD}{ROBOT}</worldbody>{KEY}</mujoco>")
    Path("robot.xml").write_text(f"<mujoco><worldbody>{ROBOT}</worldbody></mujoco>")
    Path("cart.urdf").write_text(URDF)
    Path("my beams.csv").write_text("azimuth_deg,elevation_deg\n0,-5\n20,-30\n-90,-40\n170,-20\n")


@pytest.fixture
def view(capsys):
    """The variables of the printed Python, the saved hits, and the messages."""

    def run(line):
        assert status(["view", *shlex.split(line), "--ply", "hits.ply"]) == 0
        said = capsys.readouterr()
        exec(said.out, names := {})
        return names, np.asarray(getattr(trimesh.load("hits.ply"), "vertices", [])), said.err

    return run


def same_points(actual, expected):
    gaps = np.linalg.norm(actual[:, None] - expected, axis=-1)
    assert len(actual) == len(expected) > 0
    assert max(gaps.min(0).max(), gaps.min(1).max()) < 1e-4


def pixels(width, height, focal_x, focal_y):
    """Directions with x right, y down and z forward."""
    x, y = np.meshgrid(np.arange(width) + 0.5 - width / 2, np.arange(height) + 0.5 - height / 2)
    return np.stack([x / focal_x, y / focal_y, np.ones_like(x)], -1).reshape(-1, 3)


def turned(*degrees):
    return Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()


ROS_PIXELS = pixels(8, 6, 4, 3 / np.tan(np.radians(30)))
GL_PIXELS = pixels(12, 8, *[4 / np.tan(np.radians(25))] * 2) * (1, -1, -1)
BEAMS = np.array([turned(0, -up, around)[:, 0] for around, up in ((0, -5), (20, -30), (-90, -40), (170, -20))])


@pytest.mark.parametrize(
    ("line", "frame", "pos", "directions"),
    [
        (
            "--body base --pos 0.2, -5e-2, 0.1 --rpy-deg -110 5 -90 --convention ros --size 8 6 --fov-deg 90 60",
            "body",
            (0.2, -0.05, 0.1),
            ROS_PIXELS @ turned(-110, 5, -90).T,
        ),
        ("--camera eye", "camera", (0, 0, 0), GL_PIXELS),
        (
            "--site mast --sensor lidar --pattern 'my beams.csv' --quat 1 0 0 1",
            "site",
            (0, 0, 0),
            BEAMS @ turned(0, 0, 90).T,
        ),
    ],
)
def test_the_printed_sensor_and_the_saved_hits_are_mujocos(view, line, frame, pos, directions):
    names, hits, _ = view(f"world.xml {line} --keyframe turned --max-distance 6 --exclude-bodies base")
    model = mujoco.MjModel.from_xml_path("world.xml")
    data = data_at(model, model.key("turned").qpos)
    mujoco.mj_camlight(model, data)
    place = {"body": data.body("base"), "site": data.site("mast"), "camera": data.camera("eye")}[frame]
    rotation = place.xmat.reshape(3, 3)
    origin, rays = place.xpos + rotation @ pos, directions @ rotation.T
    distance, geom, _ = mj_rays(model, data, origin, rays, max_distance=6, exclude=1)
    lengths = np.linalg.norm(rays, axis=1)
    same_points(hits, (origin + (distance / lengths)[:, None] * rays)[geom >= 0])
    sensor = names["sensor"]
    close(sensor(state_from([data]))[sensor.out_keys[0]].flatten(), np.where(geom >= 0, distance / lengths, 6), 1e-4)


def test_a_scan_takes_its_options(view):
    line = "--sensor scan --pos 1.6 0 0 --grid 1 0.5 --resolution 0.25 --lift 2 --alignment world --groups 0"
    names, hits, _ = view(f"world.xml --body base {line}")
    x, y = (axis.ravel() for axis in np.meshgrid(np.linspace(1.1, 2.1, 5), [-0.25, 0, 0.25]))
    same_points(hits, np.c_[x, y, 2 * (x > 2)])
    assert names["sensor"].alignment == "world"


def test_the_picture_shows_the_reading_the_right_way_up(view):
    view("world.xml --body base --pos 0.2 -1 0 --max-distance 50 --output seen.png")
    reading = np.array(Image.open("seen.png"))[24:294, 10:490]
    sky = (reading == colours.NO_RETURN).all(-1)
    # The crate is on the left, and the horizon half way up.
    assert (sky[:130, 240:].all(), sky[:130, :150].any(), sky[150:].any()) == (True, False, False)


def test_a_robot_alone_gets_a_room_that_shifts_no_id(view):
    Path("robot.xml").write_text(Path("robot.xml").read_text().replace('name="hull"', ""))
    assert "inside geom 0 (sphere, on body 'base')" in view("robot.xml --body base")[2]
    names, hits, said = view("robot.xml --body base --exclude-geoms 0 --sensor lidar")
    assert "warning" not in said
    assert len(hits) == 16 * 1800
    assert len(names["scene"].geom_names) == 2
    assert "100% of the rays hit nothing" in view("robot.xml --body base --pos 0.2 0 0 --no-room")[2]
    assert "room" not in view("world.xml --body base --size 4 4")[2]


def test_a_urdf_keeps_its_fixed_links_and_stands_on_the_floor(view):
    names, hits, _ = view("cart.urdf --body optical --convention ros --size 1 1")
    close(hits, [(0.3, 0, 0)])
    assert not names["scene"].static.any()


def test_groups_choose_what_is_in_the_way(view):
    assert "warning" not in view("world.xml --body base --pos 0.2 0 0 --size 8 8")[2]
    assert "inside geom 'bumper'" in view("world.xml --body base --pos 0.2 0 0 --size 8 8 --groups 0 3")[2]


@pytest.mark.parametrize(("pattern", "rings"), [("rings.csv", 2), ("vlp16", 16)])
def test_a_lidar_takes_its_columns(view, pattern, rings):
    Path("rings.csv").write_text("-25,8\n-10,-8\n")
    names, _, _ = view(f"world.xml --body base --sensor lidar --pattern {pattern} --columns 12 --exclude-bodies base")
    assert names["pattern"].shape == (1, rings, 12)


def test_the_built_in_robot_takes_a_pattern_that_moves_on(view):
    names, hits, said = view("--body trunk --pos 0 0 0.15 --sensor lidar --pattern mid360")
    assert isinstance(names["sensor"], torchray.Lidar)
    assert len(hits) > 10_000
    assert "warning" not in said
    assert all(isinstance(getattr(torchray.patterns, name)(), torchray.patterns.Beams) for name in recipe.PRESETS)


def test_the_g1s_head_camera_is_sound_and_one_in_its_chest_is_not(view, g1):
    line = f"{shlex.quote(g1)} --body torso_link --size 64 36 --min-distance 0.1"
    assert "warning" not in view(f"{line} --pos 0.0488 0.01 0.4378 --quat 0.9135 0.0044 0.4067 0")[2]
    assert "sits inside" in view(f"{line} --pos -0.03 0 0.2")[2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "the bodies are 'world', 'base'"),
        ("--body mast", "It is a site"),
        ("--site mats", "nearest are 'mast'"),
        ("--camera iris", "nearest are 'eye'"),
        ("--camera eye --pos 0 0 0", "--camera fixes the pose"),
        ("--body base --quat 0 0 0 0", "zero quaternion"),
        ("--body base --rpy-deg 0 inf 0", "must be finite"),
        ("--body base --pos 0,1 0 0", "parted by spaces"),
        ("--body base --keyframe turn", "nearest are 'turned'"),
        ("--body base --keyframe 1", "from 0 to 0"),
        ("--body base --groups 4", "no geom is in groups"),
        ("--body base --exclude-geoms 'hul('", "nearest are 'hull'"),
        ("--body base --pattern os1", "--pattern is for --sensor lidar"),
        ("--body base --fov-deg 200", "at most 179"),
        ("--body base --fov-deg 1 2 3", "takes the horizontal angle"),
        ("--body base --size 8000 8000", "number of pixels"),
        ("--body base --min-distance 3 --max-distance 2", "min_distance"),
        ("--body base --sensor lidar --pattern vlp17", "neither a file nor one of vlp16"),
        ("--body base --sensor lidar --pattern cart.urdf", "no line names an azimuth"),
        ("--body base --sensor lidar --unit deg", "for a table of angles"),
        ("--body base --sensor scan --grid 1e4 1e4", "number of points"),
    ],
)
def test_bad_options_are_explained(line, message, capsys):
    assert status(["view", "world.xml", *shlex.split(line)]) == 2
    said = capsys.readouterr()
    assert message in said.err
    assert not said.out


@pytest.mark.parametrize("line", ["--camera eye", "--site mast --pos 0.1 0.2 0 --rpy-deg 10 20 30", "--body base"])
def test_the_pages_handle_starts_at_the_mount(line):
    options = cli._parser().parse_args(["view", "world.xml", "--keyframe", "turned", *line.split()])
    posed = setting.load(options)
    calls = recipe.recipe(options, posed.scene, posed.selection)
    mount, base_pos, base_quat = live._movable(posed, calls["mount"])
    given, movable = (recipe.build(each, posed.scene) for each in (calls, calls | {"mount": mount}))
    seen = probe(given["sensor"], posed.state)
    close(probe(movable["sensor"], posed.state).directions, seen.directions)
    offset = Rotation.from_quat(base_quat, scalar_first=True).apply(movable["mount"].pos.numpy())
    close(seen.frame_pos, base_pos + offset)


def test_the_pages_triangles_lie_on_the_geoms():
    model = menagerie()
    data, scene = data_at(model, model.qpos0), torchray.Scene.from_mujoco(model)
    for geom in range(model.ngeom):
        vertices, faces = triangles(scene.kind[geom], model.geom_size[geom], scene.surface[geom])
        mesh = trimesh.Trimesh(vertices @ data.geom_xmat[geom].reshape(3, 3).T + data.geom_xpos[geom], faces)
        normals, state = mesh.face_normals[mesh.area_faces > 1e-9], state_from([data])
        state["origins"] = floats(mesh.triangles_center[mesh.area_faces > 1e-9] + 0.05 * normals)[None]
        state["directions"] = floats(-normals)[None]
        cast = torchray.RayCast(scene.select(geoms=[geom]), max_distance=1, cull_backfaces=True)
        assert torch.allclose(cast(state)["distance"], torch.tensor(0.05), atol=0.005), scene.kind[geom]


def test_a_room_that_is_asked_for_surrounds_the_robot_and_not_its_world(view):
    Path("world.xml").write_text(Path("world.xml").read_text().replace('pos="0 0 1"', 'pos="100 50 1"'))
    hits = view("world.xml --room --body base --pos 0 0 0.2 --sensor lidar")[1]
    close([hits.min(0)[:2], hits.max(0)[:2]], [(97, 47), (103, 53)], 1e-3)
