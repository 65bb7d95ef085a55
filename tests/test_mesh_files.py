"""Mesh files as scenes of named objects; combining scenes, selecting by mesh, and the commands on such files."""

import json
import pickle
import struct
import sys

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation
from tensordict import TensorDict

import torchray
from tests import zoo
from tests.helpers import CUBE_FACES, CUBE_VERTICES, about, close, data_at, menagerie, mj_rays, scene_of
from tests.scene_files import OBJ, POLYGONS, RAYS, Y_UP, assert_shows, at, hits, saved, words
from tests.test_cli import status
from tests.test_static_map import APPROXIMATE, ascii_stl, gltf, load, mutated, ply
from torchray import Scene, TorchrayError, UnsupportedError, files

trimesh = pytest.importorskip("trimesh", reason="trimesh is not installed")
METRES = {"scale": 1, "up": "z"}


@pytest.fixture
def collada():
    return pytest.importorskip("collada", reason="pycollada is not installed")


def dae(nodes='<node name="ell"><instance_geometry url="#g"/></node>', library=""):
    """Its normals and its material are broken."""
    indices = words([(0, index) for polygon in POLYGONS for index in polygon])
    return f"""<?xml version="1.0"?><COLLADA xmlns="http://www.collada.org/2005/11/COLLADASchema" version="1.4.1">
    <asset><unit meter="0.5"/><up_axis>Y_UP</up_axis></asset>
    <library_materials><material id="m"><instance_effect url="#lost"/></material></library_materials>
    <library_geometries><geometry id="g" name="prism"><mesh><source id="s">
      <float_array id="f" count="36">{words(zoo.ELL_VERTICES)}</float_array><technique_common>
      <accessor source="#f" count="12" stride="3"><param name="X"/><param name="Y"/><param name="Z"/></accessor>
      </technique_common></source><vertices id="v"><input semantic="POSITION" source="#s"/></vertices>
      <polylist count="8" material="m"><input semantic="NORMAL" source="#lost" offset="0"/>
      <input semantic="VERTEX" source="#v" offset="1"/><vcount>6 6 4 4 4 4 4 4</vcount><p>{indices}</p></polylist>
    </mesh></geometry></library_geometries><library_nodes>{library}</library_nodes>
    <library_visual_scenes><visual_scene id="all">{nodes}</visual_scene></library_visual_scenes>
    <scene><instance_visual_scene url="#all"/></scene></COLLADA>"""


def test_a_dae_files_nodes_units_and_instances(tmp_path, collada):
    library = '<node id="kit"><translate>0 0 1</translate><instance_geometry url="#g"/></node>'
    nodes = f"""<node name="a" id="all"><translate>1 0 0</translate><rotate>0 0 1 30</rotate><instance_node url="#kit"/>
      <node name="b"><scale>-1 0.5 2</scale><translate>2 0 0</translate><instance_geometry url="#g"/></node></node>
      <node><matrix>{words(at((0, 0, -3), (1, 2, 3)))}</matrix><instance_node url="#kit"/></node>"""
    scene, upright = Scene.from_file(saved(tmp_path / "été 1.DAE", dae(nodes, library))), Y_UP @ at(scale=0.5)
    first = upright @ at((1, 0, 0), (0, 0, np.pi / 6))
    expected = {"kit": first @ at((0, 0, 1)), "b": first @ at(scale=(-1, 0.5, 2)) @ at((2, 0, 0))}
    expected["kit_2"] = upright @ at((0, 0, -3), (1, 2, 3)) @ at((0, 0, 1))
    assert_shows(scene, {name: (matrix, "ell") for name, matrix in expected.items()})
    assert [mesh.name for mesh in scene.meshes] == ["prism", "prism"]


def test_a_dae_file_that_cannot_be_used_says_why(tmp_path, collada):
    doubling = "".join(f'<node id="n{i}">' + f'<instance_node url="#n{i + 1}"/>' * 2 + "</node>" for i in range(60))
    for nodes, library, message in (
        ('<node id="n"><instance_node url="#n"/></node>', "", "'n' is its own ancestor"),
        ('<node><instance_node url="#n0"/></node>', doubling + '<node id="n60"/>', "and the limit is 10,000,000"),
        ('<node><instance_geometry url="other.dae#g"/></node>', "", "refers to 'other.dae#g'"),
        ('<node name="man"><instance_controller url="#c"/></node>', "", "'man' is of kind 'skinned"),
    ):
        with pytest.raises(TorchrayError, match=message):
            Scene.from_file(saved(tmp_path / "a.dae", dae(nodes, library))).geometry()


@pytest.mark.filterwarnings("ignore")
def test_a_mutated_dae_file_gives_a_scene_or_names_itself(tmp_path, collada):
    random, refusals = np.random.default_rng(0), []
    for _ in range(150):
        try:
            assert Scene.from_file(saved(tmp_path / "a.dae", mutated(dae().encode(), random))).pos.isfinite().all()
        except TorchrayError as error:
            refusals.append(str(error))
    assert 0 < len(refusals) < 150
    assert all("a.dae" in message for message in refusals)


def test_a_gltf_house_has_a_named_geom_for_each_object_and_one_mesh(tmp_path):
    turns, places = Rotation.random(85, 0), np.random.default_rng(0).uniform(-1.8, 1.8, (85, 3))
    matrices = [at(pos, rpy, 0.3).astype(np.float32) for pos, rpy in zip(places, turns.as_euler("xyz"), strict=True)]
    nodes = [{"name": f"chair {i}", "mesh": 0, "matrix": m.T.ravel().tolist()} for i, m in enumerate(matrices)]
    scene = Scene.from_file(saved(tmp_path / "house.gltf", json.dumps(gltf(tmp_path, nodes))))
    assert (scene.geom_names, len(scene.meshes)) == (tuple(node["name"] for node in nodes), 1)
    seen = set(hits(scene)["geom_id"].tolist()) - {-1}
    assert len(seen) > 40
    assert_shows(scene.select(geoms=seen), {f"chair {i}": (Y_UP @ matrices[i], "ell") for i in seen})


@pytest.mark.parametrize("form", ["o", "g", "solid"])
def test_objects_groups_and_solids_are_named_geoms(tmp_path, form):
    if form == "solid":
        file = saved(
            tmp_path / "a.stl", ascii_stl(name="Mur é") + ascii_stl(name="toit").replace("vertex ", "vertex -")
        )
        assert Scene.from_file(file, **METRES).geom_names == ("Mur é", "toit")
        return
    text = f"{form} Mur é\n{OBJ}{form} toit\n" + "g part\n" * (form == "o")
    text += zoo.obj_text(CUBE_VERTICES / 2 - 1, CUBE_FACES + 12)
    scene = Scene.from_file(saved(tmp_path / "a.obj", text), scale=0.5, up="y")
    upright = Y_UP @ at(scale=0.5)
    assert_shows(scene, {"Mur é": (upright, "ell"), "toit": (upright @ at((-1, -1, -1)), "box", 0.5)})


@pytest.mark.parametrize("form", ["ascii", "little", "big"])
def test_ply_polygons_of_mixed_sizes(tmp_path, form):
    content = ply(POLYGONS, binary=form != "ascii")
    if form == "big":
        content = content.partition(b"end_header\n")[0].replace(b"little", b"big") + b"end_header\n"
        content += zoo.ELL_VERTICES.astype(">f4").tobytes()
        content += b"".join(struct.pack(f">B{len(face)}i", len(face), *face) for face in POLYGONS)
    assert_shows(Scene.from_file(saved(tmp_path / "a.ply", content), **METRES), {"a": (at(), "ell")})


@pytest.mark.parametrize("seed", range(6))
def test_a_concave_face_keeps_its_area_and_its_side(tmp_path, seed):
    outline = np.array([(0, 0), (3, 0), (3, 3), (2, 3), (2, 1), (1, 1), (1, 3), (0, 3)])
    turn = Rotation.random(None, seed).as_matrix()
    file = saved(tmp_path / "u.obj", zoo.obj_text(outline @ turn[:, :2].T, [np.roll(range(8), seed)]))
    (mesh,) = Scene.from_file(file, **METRES).meshes
    a, b, c = np.moveaxis(mesh.vertices.numpy()[mesh.faces], 1, 0)
    areas = np.cross(b - a, c - a) @ turn[:, 2] / 2
    assert (len(areas), areas.min() > -1e-6) == (6, True)
    close(areas.sum(), 7)


def test_a_surveyed_map_keeps_its_detail(tmp_path):
    far = Scene.from_file(saved(tmp_path / "a.obj", zoo.obj_text(zoo.ELL_VERTICES + 5e6 + 0.123, POLYGONS)), **METRES)
    assert_shows(Scene.from_arrays([]).with_scene(far, pos=[-5e6 - 0.123] * 3), {"a": (at(), "ell")})


def test_wrong_arguments_and_missing_libraries_are_named(tmp_path, monkeypatch):
    for module in ("pxr", "pxr.Usd", "collada"):
        monkeypatch.setitem(sys.modules, module, None)
    for name, options, message in (
        ("a.obj", {}, "give scale=.*and up="),
        ("a.obj", {"scale": 1}, "give up="),
        ("a.obj", {"scale": -1}, "scale must be above 0"),
        ("a.obj", {"shapes": "visuals"}, "'visual', 'collision'"),
        ("a.obj", {"folders": "lost"}, "'lost', which is not a folder"),
        ("a.xml", {}, "for MJCF use Scene.from_mujoco"),
        ("a.usd", {}, "pip install usd-core"),
        ("a.dae", {}, "pip install pycollada"),
    ):
        with pytest.raises(TorchrayError, match=message):
            Scene.from_file(saved(tmp_path / name, dae() if "dae" in name else OBJ), **options)


def test_only_a_long_load_shows_progress(tmp_path, monkeypatch, capsys):
    Scene.from_file(saved(tmp_path / "a.obj", OBJ), **METRES)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(files, "QUIET_SECONDS", 0)
    Scene.from_file(tmp_path / "a.obj", **METRES)
    assert "5 of 21 lines of a.obj" in capsys.readouterr().err


def test_two_scenes_as_one_agree_with_mujoco():
    model, pos, quat = menagerie(), (0.3, -0.2, -0.6), about("z", 40)
    data, turn = data_at(model, model.qpos0), Rotation.from_quat(quat, scalar_first=True)
    first = scene_of('<body name="base" pos="0 0 40"><freejoint/><geom name="hull" size="1"/></body>')
    second = Scene.from_mujoco(model).with_labels({"h.*": 3}).select(exclude_geoms=["tip"])
    with pytest.raises(TorchrayError, match=r"both scenes have the geom 'hull'.*prefix="):
        first.with_scene(second)
    both = first.with_labels({".*": 7}).with_scene(second, pos=pos, quat=quat, prefix="b/")
    assert both.labels.tolist() == [7, *second.labels.tolist()]
    assert both.select(subtrees=["b/arm"]).selected[1:].equal(second.select(subtrees=["arm"]).selected)
    model.geom("tip").rgba[3] = 0
    rays = turn.inv().apply(RAYS[0] - pos), turn.inv().apply(RAYS[1])
    found, (distance, geom, _) = hits(both), mj_rays(model, data, *rays, max_distance=20)
    close(found["distance"], distance, 2e-4)
    assert found["geom_id"].tolist() == (geom + (geom >= 0)).tolist()
    with pytest.raises(UnsupportedError, match="variables"):
        first.with_variables(num_envs=2).with_scene(second, prefix="b/")


def test_sites_and_cameras_come_along():
    other = scene_of('<site name="s" pos="1 0 0"/><body name="b"><camera name="c"/></body>')
    both = scene_of('<body name="a"/>').with_scene(other, pos=(0, 0, 2), quat=about("z", 90), prefix="x/").description
    close(both.sites["x/s"].pos, (0, 1, 2))
    assert both.body_names[both.cameras["x/c"].attachment.body] == "x/b"


def cubes(before=""):
    assets = "".join(f'<mesh name="{name}" vertex="{words(CUBE_VERTICES / 9)}"/>' for name in ("head", "shin"))
    geoms = "".join(f'<geom type="mesh" mesh="{name}"/>' for name in ("shin", "head", "shin"))
    return f'{before}<body name="base" pos="0 0 1"><freejoint/>{geoms}</body>', f"<asset>{assets}</asset>"


def test_geoms_are_selected_by_their_meshes_name(tmp_path):
    scene_of(*cubes()).save(tmp_path / "a.npz")
    for scene in (scene_of(*cubes()), Scene.load(tmp_path / "a.npz"), pickle.loads(pickle.dumps(scene_of(*cubes())))):
        assert scene.select(meshes="sh.*").selected.tolist() == [True, False, True]
        assert scene.select(exclude_meshes=["shin"]).selected.tolist() == [False, True, False]
    with pytest.raises(TorchrayError, match="no mesh matches 'hed'; the nearest are 'head'"):
        scene.select(meshes=["hed"])


@pytest.mark.filterwarnings("ignore::torchray.errors.MountWarning")
def test_a_printed_or_stored_selection_outlasts_a_new_floor(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "r.xml", "<mujoco>{1}<worldbody>{0}</worldbody></mujoco>".format(*cubes()))
    assert status(["view", "r.xml", "--body", "base", "--size", "4", "4", "--exclude-geoms", "1"]) == 0
    said, floored = capsys.readouterr(), cubes('<geom type="plane" size="0 0 1"/>')
    assert "(mesh 'shin', on body 'base')" in said.err
    exec(said.out, before := {})
    saved(tmp_path / "r.xml", "<mujoco>{1}<worldbody>{0}</worldbody></mujoco>".format(*floored))
    exec(said.out, after := {})
    rebuilt = torchray.from_config(torchray.Pipeline(before["sensor"], num_envs=1).config(), after["scene"])
    assert after["seen"].selected.tolist() == [True, True, False, True]
    assert rebuilt.config() == torchray.Pipeline(after["sensor"], num_envs=1).config()


YARD = """<sdf version="1.9"><world name="w"><model name="yard"><static>1</static><link name="ground">
  <visual name="ell"><pose>2 -1 0 0 0 0.2</pose><geometry><mesh><uri>ell.obj</uri></mesh></geometry></visual>
  <visual name="hill"><geometry><heightmap><uri>h.png</uri><size>9 9 0.2</size><pos>0 0 -0.2</pos></heightmap>
  </geometry></visual>CONE</link></model>
  <model name="cart"><pose>0 1 1 0 0.3 0</pose><link name="base"/><link name="top">
  <pose>1.5 0 0 0 0 1</pose><visual name="v"><geometry><box/></geometry></visual></link>
  <joint name="j"><parent>base</parent><child>top</child></joint></model></world></sdf>"""


@pytest.fixture
def yard(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "ell.obj", OBJ)
    robot = '<body name="base" pos="0 0 1"><freejoint/><geom size="0.1" pos="-1 0 0"/>'
    robot += '<geom size="0.2" pos="0.5 0 0" contype="0" conaffinity="0"/></body>'
    saved(tmp_path / "r.xml", f'<mujoco><compiler discardvisual="true"/><worldbody>{robot}</worldbody></mujoco>')
    shown = '<visual><origin xyz="2 0 1"/><geometry><box size="1 2 2"/></geometry></visual>'
    saved(tmp_path / "shown.urdf", f'<robot name="r"><link name="base">{shown}</link></robot>')
    Image.fromarray(np.array([[100, 200], [150, 50]], np.uint8)).save("h.png")
    saved(tmp_path / "odd.sdf", YARD.replace("CONE", '<visual name="cone"><geometry><cone/></geometry></visual>'))
    return saved(tmp_path / "yard.sdf", YARD.replace("CONE", ""))


@pytest.mark.parametrize(
    "line",
    [
        "odd.sdf --body base",
        "r.xml --body base --scene odd.sdf",
        "--body trunk --pos 0.4 0 0 --scene odd.sdf",
        "ell.obj --body world --pos -1 0 0.5",
        "ell.obj --body world --pos -1 0 0.5 --scene yard.sdf",
        "shown.urdf --body base --no-room",
    ],
)
def test_view_sees_what_its_printed_python_does(yard, capsys, line):
    more = ["--scale", "1", "--up", "z"] * ("obj" in line)
    assert status(["view", *line.split(), *more, "--size", "16", "12", "--ply", "hits.ply"]) == 0
    said = capsys.readouterr()
    assert ("'yard::ground::cone' (<cone>)" in said.err) == ("odd" in line)
    exec(said.out, names := {})
    poses = names["scene"].rest_poses[None]
    state = TensorDict(body_pos=poses[..., :3], body_quat=poses[..., 3:], batch_size=[1])
    options = {"max_distance": 10, "outputs": ["point"], "frame": "world"}
    out = torchray.DepthCamera(names["seen"], names["mount"], names["lens"], **options)(state)
    assert out["valid"].sum() > 20
    close(out["point"].movedim(1, -1)[out["valid"][:, 0]], trimesh.load("hits.ply").vertices, 1e-3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("r.xml --body base --scene ell.obj", "give --scale, the metres in its unit"),
        ("yard.sdf --body base --shapes collision", "try --shapes 'visual'"),
        ("--folders . yard.sdf --body base", "'yard.sdf' is not a folder"),
        ("yard.sdf --body base --folders ~nobody-here", "'~nobody-here' is not a folder"),
    ],
)
def test_a_command_asks_for_flags(yard, capsys, line, message):
    assert status(["view", *line.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("files", ["--model yard.sdf --body base", "--scene yard.sdf"])
@pytest.mark.parametrize("command", ["demo --eager --envs 2 --steps 2", "bench --envs 2 --rays 16 --rounds 1"])
def test_the_demo_and_the_bench_take_them(yard, capsys, command, files):
    assert status([*command.split(), *files.split()]) == 0
    assert ("million rays" if "demo" in command else "Mrays/s") in capsys.readouterr().out


def test_a_static_map_takes_a_world(yard):
    backend = load(yard, scale=None, up=None, pos=(0.1, 0, -0.5), quat=about("z", 30))
    assert backend.scene.geom_names[0] == "map/yard::ground::ell"
    expected = Scene.from_arrays([]).with_scene(Scene.from_file(yard), pos=(0.1, 0, -0.5), quat=about("z", 30))
    close(hits(backend.scene, allow_approximate=APPROXIMATE)["distance"], hits(expected)["distance"], 1e-4)
