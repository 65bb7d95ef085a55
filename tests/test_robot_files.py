"""URDF and SDF files as their makers write them."""

import mujoco
import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

import torchray
from tests import zoo
from tests.helpers import CUBE_FACES, CUBE_VERTICES, DOWN, close, data_at, floats, mj_rays
from tests.scene_files import OBJ, POLYGONS, RAYS, Y_UP, assert_shows, at, hits, saved, words
from tests.test_mesh_files import dae
from tests.test_static_map import ascii_stl, binary_stl, mutated, ply
from torchray import Scene, TorchrayError, UnsupportedError

trimesh = pytest.importorskip("trimesh", reason="trimesh is not installed")
LOADERS = {"from_file": Scene.from_file, "from_mujoco": lambda file: Scene.from_mujoco(file, floating_base=True)}
loaders = pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)


def robot(*links, rest=""):
    joints = (f'<joint name="j{i}" type="continuous"><parent link="l0"/><child link="l{i}"/></joint>' for i in range(9))
    body = "".join(f'<link name="l{i}">{link}</link>' for i, link in enumerate(links))
    return f'<robot name="r">{rest}{body}{"".join(list(joints)[1 : len(links)])}</robot>'


def shape(geometry, name="it", xyz="0 0 0", tag="collision", rest=""):
    return f'<{tag} name="{name}"><origin xyz="{xyz}"/><geometry>{geometry}</geometry>{rest}</{tag}>'


ARM = f"""<?xml version="1.0"?>
<robot name="arm">
  <link name="hand"><collision name="ball"><origin xyz="0.3 0 0"/><geometry><sphere radius="0.4"/></geometry>
  </collision></link>
  <link name="base">{shape('<box size="1 0.6 0.4"/>', "foot", "0 0 -0.5")}</link>
  <link name="épaule"><collision name="bone"><origin xyz="0 0.2 0" rpy="0.3 0.9 -0.4"/>
    <geometry><cylinder radius="0.3" length="1.2"/></geometry></collision></link>
  <link name="tool">{shape('<mesh filename="pièce 1.obj" scale="-0.4 0.5 0.3"/>', "ell")}</link>
  <joint name="a" type="revolute"><parent link="base"/><child link="épaule"/><origin xyz="1 0 0.5" rpy="0.2 0.4 1"/>
    <limit lower="-1" upper="1" effort="1" velocity="1"/></joint>
  <joint name="b" type="fixed"><parent link="base"/><child link="tool"/><origin xyz="-1 0 0"/></joint>
  <joint name="c" type="prismatic"><parent link="épaule"/><child link="hand"/><origin xyz="0 1.5 0" rpy="1 0 0"/>
  </joint>
</robot>
"""
SHOULDER = at((1, 0, 0.5), (0.2, 0.4, 1))
ARM_SHAPES = {
    "foot": (at((0, 0, -0.5)), "box", (0.5, 0.3, 0.2)),
    "bone": (SHOULDER @ at((0, 0.2, 0), (0.3, 0.9, -0.4)), "cylinder", (0.3, 0.6)),
    "ball": (SHOULDER @ at((0, 1.5, 0), (1, 0, 0)) @ at((0.3, 0, 0)), "sphere", 0.4),
    "ell": (at((-1, 0, 0), scale=(-0.4, 0.5, 0.3)), "ell"),
}
SPELLINGS = {
    "plain": ARM.encode(),
    "BOM and CRLF": ARM.replace("\n", "\r\n").encode("utf-8-sig"),
    "Latin-1": ARM.replace('"1.0"', '"1.0" encoding="ISO-8859-1"').encode("latin-1"),
    "UTF-16": ARM.encode("utf-16"),
    "a title": f"\n<!-- my arm -- v2 -->\n{ARM}".encode(),
    "tabs and prefixes": ARM.replace(" 0 ", "\t0\n ").replace("</robot>", "<gazebo><a:b/></gazebo></robot>").encode(),
}


@pytest.fixture
def folder(tmp_path):
    return saved(tmp_path / "mes modèles/pièce 1.obj", OBJ).parent


@loaders
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_urdfs_tree_and_shapes(folder, load, spelling):
    scene = load(saved(folder / "Bras.URDF", SPELLINGS[spelling]))
    assert_shows(scene, ARM_SHAPES)
    assert_shows(scene.select(subtrees=["épaule"]), {name: ARM_SHAPES[name] for name in ("bone", "ball")})


def test_from_mujoco_keeps_the_ids_that_mujoco_gives_a_urdf(folder):
    saved(folder / "pièce 1.obj", zoo.obj_text(zoo.ELL_VERTICES, zoo.ELL_FACES))
    file = saved(folder / "arm.urdf", ARM)
    model, scene = mujoco.MjModel.from_xml_path(str(file)), Scene.from_mujoco(file)
    theirs, data = Scene.from_mujoco(model), data_at(model, (0.7, 0.3))
    assert (scene.body_names, scene.geom_names) == (theirs.body_names, theirs.geom_names)
    found, (distance, geom, _) = hits(scene, np.c_[data.xpos, data.xquat]), mj_rays(model, data, *RAYS, max_distance=20)
    close(found["distance"], distance, 1e-4)
    assert found["geom_id"].tolist() == geom.tolist()


@loaders
@pytest.mark.parametrize("name", ["a.stl", "b.STL", "a.ply", "a.dae", "a.glb"])
def test_a_link_may_show_any_mesh_format(folder, load, name):
    if name == "a.dae":
        pytest.importorskip("collada", reason="pycollada is not installed")
    glb = trimesh.Trimesh(zoo.ELL_VERTICES, zoo.ELL_FACES).export(file_type="glb")
    contents = {"a.stl": ascii_stl(), "b.STL": binary_stl(), "a.ply": ply(POLYGONS), "a.dae": dae(), "a.glb": glb}
    saved(folder / name, contents[name])
    scene = load(saved(folder / "r.urdf", robot(shape(f'<mesh filename="{name}"/>'))))
    assert_shows(scene, {"it": ({"a.dae": at(scale=0.5), "a.glb": Y_UP}.get(name, at()), "ell")})
    assert scene.select(meshes=[name[0]]).selected.all()


INERTIA = '<inertial><mass value="{}"/><inertia ixx="{}" iyy="1" izz="1" ixy="0" ixz="0" iyz="0"/></inertial>'
MATERIALS = '<material name="a"><color rgba="1 0 0 1"/></material><material><color rgba="red"/></material>'
MESH = '<mesh filename="meshes/c.obj"/>'
COMPILER = '<mujoco><compiler meshdir="meshes" discardvisual="false"/></mujoco>'


@loaders
@pytest.mark.parametrize(
    "link",
    [
        shape(MESH, tag="visual", rest=MATERIALS),
        *(INERTIA.format(*values) + shape(MESH) for values in ((1, 9), (0, 0), (1, -1), ("", "nan"))),
        shape('<mesh filename="c.obj"/>'),
        shape(r'<mesh filename="meshes\c.obj" scale="1"/>'),
        shape('<mesh filename="package://mes modèles/meshes/c.obj"/>'),
        shape('<mesh filename="file://FOLDER/meshes/c.obj"/>'),
    ],
    ids=range(9),
)
def test_what_mujoco_alone_would_refuse(folder, load, link):
    saved(folder / "meshes/c.obj", OBJ)
    file = saved(folder / "r.urdf", robot("", link.replace("FOLDER", str(folder)), rest=COMPILER))
    assert_shows(load(file), {"it": (at(), "ell")})


@loaders
def test_flat_meshes_several_objects_and_files_of_one_name(folder, load):
    def cube(top, first=0):
        return f"o top_{top}\n" + zoo.obj_text(CUBE_VERTICES * 0.05 + (0, 0, top - 0.05), CUBE_FACES + first)

    texts = {"two.obj": cube(0.5) + cube(2.5, 8), "left/part.obj": cube(0.1), "right/part.obj": cube(0.5)}
    texts["flat.obj"] = zoo.obj_text([(-0.4, -0.4, 0.3), (0.4, -0.4, 0.3), (0, 0.4, 0.3)], [(0, 1, 2)])
    files = [saved(folder / name, text).relative_to(folder) for name, text in texts.items()]
    links = (shape(f'<mesh filename="{file}"/>', xyz=f"{x} 0 0") for x, file in enumerate(files))
    scene = load(saved(folder / "r.urdf", robot(*links)))
    rays = {"origins": [[(x, 0.01, 5.0) for x in range(4)]], "directions": [[DOWN] * 4]}
    source = scene.rest_poses[None]
    backend = torchray.backends.create(
        "tensors", scene=scene, source=source, bodies=scene.body_names, quat_order="wxyz"
    )
    state = backend.poses().update({name: floats(values) for name, values in rays.items()})
    close(5 - torchray.RayCast(scene, max_distance=9)(state)["distance"], [2.5, 0.1, 0.5, 0.3])


def test_visual_or_collision_shapes_and_packages_elsewhere(folder, tmp_path):
    saved(tmp_path / "far/away/parts/meshes/c.obj", OBJ)
    seen = shape('<mesh filename="package://parts/meshes/c.obj"/>', "seen", tag="visual")
    file = saved(folder / "r.urdf", robot(seen + shape('<sphere radius="1"/>', "felt")))
    with pytest.raises(TorchrayError, match=r"'meshes/c.obj' of the package 'parts'.*folders=.*shapes='collision'"):
        Scene.from_file(file)
    assert_shows(Scene.from_file(file, shapes="collision"), {"felt": (at(), "sphere", 1)})
    assert_shows(Scene.from_file(file, folders=tmp_path / "far/away"), {"seen": (at(), "ell")})
    saved(file, robot(seen.replace("visual", "collision")))
    assert_shows(Scene.from_mujoco(file, folders=[tmp_path / "far/away"]), {"seen": (at(), "ell")})


@loaders
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.3 0 0", "0,3 0 0", "3 numbers parted by spaces, with decimal points; got '0,3 0 0'"),
        ('radius="0.4"', "", "the radius of a <sphere> must be a number"),
        ('<child link="tool"/>', '<child link="Tool"/>', "Tool|joint"),
        ("pièce 1.obj", "lost.obj", "needs 'lost.obj'"),
        ("pièce 1.obj", "r.urdf", "kind '.urdf mesh'"),
        ("</robot>", "", "not XML"),
        ('<origin xyz="0.3 0 0"', '<origin pos="0.3 0 0"', "has the attribute pos.*is it the attribute xyz"),
        ('rpy="1 0 0"', 'quat_xyzw="1 0 0 0"', "has the attribute quat_xyzw.*is it the attribute rpy"),
        ('<origin xyz="-1 0 0"', '<orgin xyz="-1 0 0"', "<joint> 'b' has <orgin>.*is it <origin>"),
        ('<origin xyz="0.3 0 0"/>', "<pose>0.3 0 0 0 0 0</pose>", "'ball' has <pose>.*is it <origin>"),
        ("geometry", "Geometry", "has <Geometry>.*is it <geometry>"),
        ("collision", "colision", "has <colision>"),
        ("scale=", "scales=", "has the attribute scales"),
        ("-0.4 0.5 0.3", "1,1,1", "3 numbers parted by spaces.*got '1,1,1'"),
    ],
)
def test_a_urdf_that_cannot_be_used_says_why(folder, load, old, new, message):
    with pytest.raises(TorchrayError, match=message):
        load(saved(folder / "r.urdf", ARM.replace(old, new))).geometry()


@loaders
def test_paths_in_another_letter_case_are_found_unless_two_files_fit(folder, load):
    saved(folder / "Meshes/C.OBJ", OBJ)
    for address in ("meshes/c.obj", "package://parts/meshes/c.obj"):
        file = saved(folder / "r.urdf", robot(shape(f'<mesh filename="{address}"/>')))
        assert_shows(load(file), {"it": (at(), "ell")})
    if not (folder / "Meshes/c.OBJ").exists():
        saved(folder / "Meshes/c.OBJ", OBJ)
        with pytest.raises(TorchrayError, match="it needs"):
            load(file)


@pytest.mark.parametrize("own", ["arm", "arm-main"])
def test_one_package_does_not_stand_in_for_another(tmp_path, own):
    saved(tmp_path / own / "base.obj", OBJ)
    links = [shape(f'<mesh filename="package://{name}/base.obj"/>', name) for name in ("arm", "hand")]
    with pytest.raises(TorchrayError, match="of the package"):
        Scene.from_file(file := saved(tmp_path / own / "r.urdf", robot(*links)))
    saved(tmp_path / "far/hand/base.obj", zoo.obj_text(CUBE_VERTICES, CUBE_FACES))
    assert len(Scene.from_file(file, folders=tmp_path / "far").meshes) == 2

    saved(tmp_path / own / "package.xml", "<package><name>arm</name></package>")
    with pytest.raises(TorchrayError, match="of the package 'hand'"):
        Scene.from_file(saved(file, robot(links[1])))


def test_a_pointer_of_git_lfs_is_named(folder):
    saved(folder / "pièce 1.obj", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(TorchrayError, match="git lfs pull"):
        Scene.from_file(saved(folder / "r.urdf", ARM))


def test_a_loop_of_joints_is_refused(folder):
    with pytest.raises(TorchrayError, match="its joints form a loop"):
        Scene.from_file(saved(folder / "r.urdf", ARM.replace('<parent link="base"/>', '<parent link="hand"/>')))


def visual(geometry, pose="", name="v", tag="visual"):
    return f'<{tag} name="{name}">{pose}<geometry>{geometry}</geometry></{tag}>'


def sdf(content):
    return f'<?xml version="1.0"?>\n<sdf version="1.9">{content}</sdf>'


BOX = "<box><size>0.6 0.4 0.8</size></box>"
TABLE = sdf(f"""<model name="table"><static>true</static><pose>0 1.5 0 0 0 1</pose>
  <link name="top"><pose>0 0 0.3 0.2 0 0</pose>{visual(BOX, tag="collision")}
  {visual("<mesh><uri>model://table/meshes/pièce 1.obj</uri><scale>0.3 0.4 0.5</scale></mesh>")}</link></model>""")
QUAT = words(Rotation.from_euler("xyz", (0.3, 0.2, 0.1)).as_quat())
WORLD = sdf(f"""<world name="w"><light name="sun"/>
  <include><uri>model://table</uri></include>
  <include><uri>model://table/</uri><name>desk</name><static>false</static><placement_frame>top</placement_frame>
    <pose relative_to="corner">0 0 0.2 0 0.3 0</pose></include>
  <frame name="corner"><pose degrees="true">-1.5 -1 0 0 0 90</pose></frame>
  <model name="bot"><pose>1 -1 0 0 0 0.5</pose>
    <link name="arm"><pose relative_to="hinge">0 0 0.8 0 0 0</pose>
      {visual("<capsule><radius>0.2</radius><length>0.6</length></capsule>", "<pose>0 0 0 1 0 0</pose>")}</link>
    <link name="base"><pose rotation_format="quat_xyzw">0 0 -0.3 {QUAT}</pose>{visual(BOX)}</link>
    <joint name="hinge" type="revolute"><pose relative_to="base">0.2 0 0 0 0 0</pose>
      <parent>base</parent><child>arm</child></joint>
    <model name="head"><pose relative_to="arm">0 1 0 0 0 0</pose>
      <link name="eye">{visual("<ellipsoid><radii>0.2 0.3 0.4</radii></ellipsoid>")}</link></model>
    <link name="hat"><pose relative_to="head::eye">-1 0 0 0 0 0</pose>
      {visual("<cylinder><radius>0.3</radius><length>0.2</length></cylinder>")}</link></model>
  <model name="ground"><static>1</static><link name="link"><pose>0 0 -1 0 0 0</pose>
    {visual("<plane><normal>0 0.2 2</normal><size>5 4</size></plane>")}</link></model></world>""")


@pytest.fixture
def models(tmp_path):
    saved(tmp_path / "my models/table/meshes/pièce 1.obj", OBJ)
    saved(tmp_path / "my models/table/new.sdf", TABLE)
    config = '<model><sdf version="1.10">new.sdf</sdf><sdf version="1.4">old.sdf</sdf></model>'
    return saved(tmp_path / "my models/table/model.config", config).parents[1]


def test_an_sdf_world_with_includes_frames_and_nested_models(tmp_path, models):
    file, ell = saved(tmp_path / "worlds/été.world", WORLD.replace("\n", "\r\n")), at(scale=(0.3, 0.4, 0.5))
    with pytest.raises(TorchrayError, match="needs the model 'table'; name the folder that holds it in folders="):
        Scene.from_file(file)
    scene, base = (
        Scene.from_file(file, folders=[models]),
        at((1, -1, 0), (0, 0, 0.5)) @ at((0, 0, -0.3), (0.3, 0.2, 0.1)),
    )
    arm, top = base @ at((0.2, 0, 0.8)), at((0, 1.5, 0), (0, 0, 1)) @ at((0, 0, 0.3), (0.2, 0, 0))
    expected = {
        "table::top::v": (top @ ell, "ell"),
        "desk::top::v": (at((-1.5, -1, 0), (0, 0, np.pi / 2)) @ at((0, 0, 0.2), (0, 0.3, 0)) @ ell, "ell"),
        "bot::arm::v": (arm @ at(rpy=(1, 0, 0)), "capsule", (0.2, 0.3)),
        "bot::base::v": (base, "box", (0.3, 0.2, 0.4)),
        "bot::head::eye::v": (arm @ at((0, 1, 0)), "ellipsoid", (0.2, 0.3, 0.4)),
        "bot::hat::v": (arm @ at((-1, 1, 0)), "cylinder", (0.3, 0.1)),
        "ground::link::v": (at((0, 0, -1), (-np.arctan(0.1), 0, 0)), "plane", (2.5, 2)),
    }
    assert_shows(scene, expected)
    assert (scene.static.tolist(), len(scene.meshes)) == ([True, *[False] * 5, True], 1)
    assert set(scene.body_names) == {"world", "table::top", "desk::top", "arm", "base", "eye", "hat", "link"}
    assert scene.select(subtrees=["base"]).selected.nonzero().flatten().tolist() == [2, 3]
    felt = Scene.from_file(models / "table/new.sdf", shapes="collision")
    assert_shows(felt, {"table::top::v": (top, "box", (0.3, 0.2, 0.4))})


def one_link(*visuals, rest=""):
    return sdf(f'<world name="w"><model name="m"><link name="l">{"".join(visuals)}</link></model>{rest}</world>')


def test_a_saved_state_a_submesh_and_a_merged_model(tmp_path, models):
    saved(tmp_path / "two.obj", "o other\nv 0 0 0\nv 9 0 0\nv 0 9 0\nf 1 2 3\no ell\n" + _shifted_obj(3))
    part = "<mesh><uri>two.obj</uri><submesh><name>ell</name><center>true</center></submesh></mesh>"
    state = '<state><model name="m"><pose>9 9 9 0 0 0</pose><scale>1 0.5 1</scale>'
    state += '<link name="l"><pose>0 -1 0 0 0 0.4</pose></link></model></state>'
    merged = '<model name="n"><include merge="true"><uri>my models/table</uri></include></model>'
    scene = Scene.from_file(saved(tmp_path / "a.sdf", one_link(visual(part), rest=merged + state)))
    top = at((0, 1.5, 0), (0, 0, 1)) @ at((0, 0, 0.3), (0.2, 0, 0), (0.3, 0.4, 0.5))
    centred = at((0, -1, 0), (0, 0, 0.4), (1, 0.5, 1)) @ at((-1, -1, -0.5))
    assert_shows(scene, {"m::l::v": (centred, "ell"), "n::top::v": (top, "ell")})


def _shifted_obj(first):
    return zoo.obj_text(zoo.ELL_VERTICES, zoo.ELL_FACES + first)


def test_an_sdf_height_map(tmp_path):
    Image.fromarray(np.array([[0, 0, 200], [0, 100, 0], [50, 0, 0]], np.uint8)).save(tmp_path / "h.png")
    terrain = "<heightmap><uri>h.png</uri><size>4 2 1</size><pos>0 0 -1</pos></heightmap>"
    scene = Scene.from_file(saved(tmp_path / "a.sdf", one_link(visual(terrain))), static=True)
    close(scene.fields[0].heights, [[0.25, 0, 0], [0, 0.5, 0], [0, 0, 1]])
    close([*scene.fields[0].half_size, *scene.pos[0]], [2, 1, 0, 0, -1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (one_link(visual("<cone/>")), "'m::l::v' is of kind '<cone>'"),
        (one_link(visual(BOX), rest='<actor name="walker"/>'), "'walker' is of kind 'actor'"),
        (one_link(visual(BOX), rest="<include><uri>a.sdf</uri></include>"), "a.sdf includes itself"),
        (one_link(visual(BOX, '<pose relative_to="k"/>')), "no frame matches 'k'"),
        (one_link('<pose relative_to="l"/>'), "'l' is relative to itself"),
        (one_link(visual(BOX, "<pose>1, 0, 0, 0, 0, 0</pose>")), "a pose must be 6 numbers parted by spaces"),
        (one_link(visual(BOX, tag="collision")), "no visual shapes; try shapes='collision'"),
        (one_link(visual("<mesh><uri>ftp://127.0.0.1:1/a.stl</uri></mesh>")), "nothing is fetched"),
        (ARM, "starts with <robot>, and not with <sdf>"),
        (one_link(visual(BOX, '<pose degrees="yes">0 0 0 0 0 90</pose>')), "degrees must be true or false; got 'yes'"),
        (sdf('<model name="m"><static>ture</static></model>'), "static must be true or false; got 'ture'"),
    ],
    ids=range(11),
)
def test_an_sdf_that_cannot_be_used_says_why(tmp_path, text, message):
    with pytest.raises(TorchrayError, match=message):
        Scene.from_file(saved(tmp_path / "a.sdf", text)).geometry()


@pytest.mark.parametrize(
    ("geometry", "pose", "message"),
    [
        ('<box size="1 2 3"/>', "", "has the attribute size.*is it <size>"),
        ("<sphere><size>0.2</size></sphere>", "", "has <size>.*is it <radius>"),
        ("<cylinder><radius>1</radius><lenght>2</lenght></cylinder>", "", "has <lenght>.*is it <length>"),
        ("<mesh><uri>a.obj</uri><Scale>2 2 2</Scale></mesh>", "", "has <Scale>"),
        (BOX, '<origin xyz="0 0 1"/>', "has <origin>.*is it <pose>"),
        (BOX, "<pos>0 0 1</pos>", "has <pos>.*is it <pose>"),
        (BOX, '<pose xyz="0 0 1"/>', "numbers as text"),
        (BOX, '<pose degree="true">0 0 0 0 0 90</pose>', "is it the attribute degrees"),
    ],
)
def test_a_slip_in_an_sdf_does_not_give_the_default(tmp_path, geometry, pose, message):
    with pytest.raises(TorchrayError, match=message):
        Scene.from_file(
            saved(tmp_path / "m.sdf", sdf(f'<model name="m"><link name="l">{visual(geometry, pose)}</link></model>'))
        )


def test_includes_that_double_are_counted_before_they_are_made(tmp_path):
    for level in range(40):
        inner = f"<include><uri>{level + 1}.sdf</uri></include>" * 2 if level < 39 else ""
        saved(tmp_path / f"{level}.sdf", sdf(f'<model name="m"><link name="l">{visual(BOX)}</link>{inner}</model>'))
    with pytest.raises(UnsupportedError, match="geoms, and the limit is 1,000,000"):
        Scene.from_file(tmp_path / "0.sdf")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a.urdf", "mujoco.urdf", "a.sdf"])
def test_a_mutated_file_gives_a_scene_or_names_itself(folder, models, name):
    whole, random, refusals = (WORLD if "sdf" in name else ARM).encode(), np.random.default_rng(0), []
    for _ in range(150):
        file = saved(folder / name, mutated(whole, random))
        try:
            scene = Scene.from_mujoco(file) if "mujoco" in name else Scene.from_file(file, folders=[models])
        except TorchrayError as error:
            refusals.append(str(error))
        else:
            assert scene.pos.isfinite().all()
    assert 0 < len(refusals) < 150
    assert [message for message in refusals if name not in message and "mujoco" not in name] == []
