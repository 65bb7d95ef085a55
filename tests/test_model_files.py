"""MJCF and URDF files as people save them."""

import pytest

from tests.helpers import close
from torchray import Scene, TorchrayError

MJCF = """<?xml version="1.0"?>
<mujoco><asset><mesh name="m" file="pièce.obj"/></asset>
<worldbody><body name="épaule"><freejoint/><geom type="mesh" mesh="m"/><geom size="0.25"/></body></worldbody></mujoco>
"""
OBJ = "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
URDF = """<?xml version="1.0"?><!-- exported -->
<robot name="r"><link name="base"><collision><geometry><sphere radius="0.25"/></geometry></collision></link></robot>
"""


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "mes modèles").mkdir()
    (folder / "pièce.obj").write_text(OBJ)
    return folder


@pytest.mark.parametrize("name", ["bras droit.xml", "BRAS.XML", "bras.mjcf", "bras"])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_an_mjcf_file_finds_its_assets_under_any_name(folder, name, encoding, newline):
    (folder / name).write_text(MJCF, encoding, newline=newline)
    scene = Scene.from_mujoco(folder / name)
    assert (scene.body_names, scene.kind) == (("world", "épaule"), ("mesh", "sphere"))
    assert len(scene.meshes[0].faces) == 4


@pytest.mark.parametrize("name", ["r.urdf", "R.URDF", "r.xml"])
def test_a_urdf_file_is_known_under_any_name(folder, name):
    (folder / name).write_text(URDF)
    scene = Scene.from_mujoco(folder / name, floating_base=True)
    assert (scene.body_names, scene.static.tolist()) == (("world", "base"), [False])
    close(scene.size[0, 0], 0.25)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_as_the_cause(folder, encoding):
    (folder / "bras.xml").write_text(MJCF.replace("pièce", "piece"), encoding)
    (folder / "piece.obj").write_text(OBJ)
    with pytest.raises(TorchrayError, match="UTF-8"):
        Scene.from_mujoco(folder / "bras.xml")


def test_the_home_of_an_unknown_user_is_a_missing_file():
    for read in (Scene.from_mujoco, Scene.load):
        with pytest.raises(TorchrayError, match="~nobody-here"):
            read("~nobody-here/robot.xml")


@pytest.mark.parametrize("package", ["arm", "arm_description"])
def test_a_ros_package_is_found_around_the_file(folder, package):
    for name in ("urdf", "meshes"):
        (folder / "arm" / name).mkdir(parents=True)
    file, mesh = folder / "arm/urdf/r.urdf", f'<mesh filename="package://{package}/meshes/link.obj"/>'
    file.write_text(URDF.replace('<sphere radius="0.25"/>', mesh))
    with pytest.raises(TorchrayError, match=f"needs 'meshes/link.obj' of the package '{package}'"):
        Scene.from_mujoco(file)
    (folder / "arm/meshes/link.obj").write_text(OBJ)
    assert len(Scene.from_mujoco(file).meshes[0].faces) == 4


@pytest.mark.parametrize(
    ("old", "new"), [("0.25", "${radius}"), ('"r">', '"r" xmlns:xacro="http://www.ros.org/wiki/xacro"><xacro:leg/>')]
)
def test_xacro_is_refused_with_its_command(folder, old, new):
    (folder / "r.urdf").write_text(URDF.replace(old, new))
    with pytest.raises(TorchrayError, match="xacro IN > OUT"):
        Scene.from_mujoco(folder / "r.urdf")


def test_a_urdf_of_visual_shapes_alone_warns(folder):
    (folder / "r.urdf").write_text(URDF.replace("collision", "visual"))
    with pytest.warns(UserWarning, match="discardvisual"):
        assert Scene.from_mujoco(folder / "r.urdf").kind == ()
