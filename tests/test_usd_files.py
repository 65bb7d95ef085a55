"""USD stages that usd-core writes, placed as its own caches place them."""

import os

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import torchray
from tests import zoo
from tests.helpers import close
from tests.scene_files import POLYGONS, Y_UP, assert_shows, at, hits, saved
from torchray import Scene, TorchrayError, UnsupportedError, limits

pytest.importorskip("pxr", reason="usd-core is not installed")
from pxr import Gf, Sdf, Usd, UsdGeom, UsdPhysics, UsdUtils


def new_stage(file, unit=1.0, up="Z"):
    stage = Usd.Stage.CreateNew(str(file))
    UsdGeom.SetStageMetersPerUnit(stage, unit)
    UsdGeom.SetStageUpAxis(stage, up)
    return stage


def define(stage, path, kind="Xform", pos=(0, 0, 0), degrees=(0, 0, 0), scale=(1, 1, 1), **values):
    prim = stage.DefinePrim(path, kind)
    common = UsdGeom.XformCommonAPI(prim)
    common.SetTranslate(pos), common.SetRotate(degrees), common.SetScale(scale)
    if kind == "Mesh":
        corners = [polygon[:: -1 if "orientation" in values else 1] for polygon in POLYGONS]
        values |= {"points": zoo.ELL_VERTICES, "faceVertexCounts": [len(polygon) for polygon in corners]}
        values |= {"faceVertexIndices": [index for polygon in corners for index in polygon]}
    for name, value in values.items():
        prim.GetAttribute(name).Set(value)
    return prim


def world(stage, path):
    return np.array(UsdGeom.XformCache().GetLocalToWorldTransform(stage.GetPrimAtPath(path))).T


def read(stage, **options):
    stage.Save()
    return Scene.from_file(stage.GetRootLayer().realPath, **options)


@pytest.mark.parametrize(
    ("name", "unit", "up"), [("a.usda", 1, "Z"), ("salle d'été.usdc", 0.01, "Y"), ("a.usd", 2, "Z")]
)
def test_meshes_and_primitives_under_nested_uneven_transforms(tmp_path, name, unit, up):
    stage = new_stage(tmp_path / name, unit, up)
    define(stage, "/W", scale=(1 / unit,) * 3, degrees=(-90 * (up == "Y"), 0, 20))
    define(stage, "/W/s", pos=(0, 0, -0.5), degrees=(10, 0, 30), scale=(1, 0.5, 0.7))
    shapes = {
        "/W/s/ell": ("Mesh", {"degrees": (0, 20, 40), "scale": (-0.5, 1, 0.6)}, ("ell",)),
        "/W/s/cube": ("Cube", {"pos": (1.2, 1, 0), "degrees": (0, 0, 35), "size": 0.8}, ("box", 0.4)),
        "/W/s/ball": ("Sphere", {"pos": (1, -2, 1), "degrees": (5, 50, 0), "radius": 0.6}, ("sphere", 0.6)),
        "/W/left": ("Mesh", {"pos": (-2, -2, 0), "scale": (0.4,) * 3, "orientation": "leftHanded"}, ("ell",)),
        "/W/box": ("Cube", {"pos": (-1.5, 1, 0), "degrees": (9, 9, 9), "scale": (0.2, -0.5, 0.3)}, ("box", 1)),
        "/W/can": ("Cylinder", {"pos": (0, 1.5, 1), "scale": (0.3, 0.3, 0.4)}, ("cylinder", 1)),
        "/W/pill": ("Capsule", {"pos": (0, -1, 1), "axis": "X", "radius": 0.25}, ("capsule", (0.25, 0.5))),
        "/W/floor": ("Plane", {"pos": (0, 0, -1), "width": 5, "length": 3}, ("plane", (2.5, 1.5))),
    }
    for path, (kind, values, _) in shapes.items():
        define(stage, path, kind, **values)
    upright = (Y_UP if up == "Y" else np.eye(4)) @ at(scale=unit)
    turned = {path: at(rpy=(0, np.pi / 2 * ("pill" in path), 0)) for path in shapes}
    expected = {path: (upright @ world(stage, path) @ turned[path], *shape[2]) for path, shape in shapes.items()}
    scene = read(stage)
    assert scene.kind == ("mesh", "mesh", "ellipsoid", "mesh", "box", "cylinder", "capsule", "plane")
    assert_shows(scene, expected)


def test_references_instances_and_point_instancers_share_their_mesh(tmp_path):
    part = new_stage(tmp_path / "pièce détachée.usda")
    part.SetDefaultPrim(define(part, "/Part"))
    define(part, "/Part/ell", "Mesh", pos=(0, 0, 0.2), scale=(0.4,) * 3)
    part.Save()
    stage, paths = new_stage(tmp_path / "house.usda"), ["/plain", "/first", "/second", "/Kit/part"]
    stage.OverridePrim("/Kit")
    for x, path in enumerate(paths):
        prim = define(stage, path, pos=(x - 2, -1.5, 0) if x < 3 else (0, 0, 0.3), degrees=(0, 10, 25 * x))
        prim.GetReferences().AddReference("./pièce détachée.usda")
        prim.SetInstanceable(x > 0)
    stage.GetPrimAtPath("/Kit").SetSpecifier(Sdf.SpecifierOver)
    quats = [Gf.Quatf(*quat) for quat in Rotation.random(4, 0).as_quat(scalar_first=True).tolist()]
    values = {"protoIndices": [0] * 4, "positions": [(x - 1.5, 1, 0) for x in range(4)], "invisibleIds": [1]}
    values |= {"orientationsf": quats, "scales": [(1, 1, 1)] * 3 + [(1, 0.5, 2)]}
    instancer = UsdGeom.PointInstancer(define(stage, "/rocks", "PointInstancer", pos=(0, 0, 0.1), **values))
    instancer.CreatePrototypesRel().AddTarget("/Kit/part")
    expected = {f"{path}/ell": (world(stage, f"{path}/ell"), "ell") for path in paths[:3]}
    now = Usd.TimeCode.Default()
    for i, matrix in zip((0, 2, 3), instancer.ComputeInstanceTransformsAtTime(now, now), strict=True):
        expected[f"/rocks/{i}/part/ell"] = world(stage, "/rocks") @ np.array(matrix).T @ world(part, "/Part/ell"), "ell"
    scene = read(stage)
    assert_shows(scene, expected)
    assert [mesh.name for mesh in scene.meshes] == ["ell", "ell"]
    UsdUtils.CreateNewUsdzPackage(str(tmp_path / "house.usda"), str(tmp_path / "house.usdz"))
    assert_shows(Scene.from_file(tmp_path / "house.usdz"), expected)


def test_visibility_purpose_and_colliders(tmp_path):
    stage = new_stage(tmp_path / "a.usda")
    define(stage, "/hidden", visibility="invisible"), define(stage, "/guides", purpose="guide")
    for path in ("/hidden/a", "/guides/a", "/plain", "/off"):
        define(stage, path, "Cube")
    define(stage, "/proxy", "Cube", purpose="proxy"), define(stage, "/render", "Cube", purpose="render")
    stage.GetPrimAtPath("/off").SetActive(False)
    UsdPhysics.CollisionAPI.Apply(stage.GetPrimAtPath("/guides/a"))
    assert read(stage).geom_names == ("/plain", "/render")
    assert read(stage, shapes="collision").geom_names == ("/guides/a",)


def test_the_first_time_code_holes_and_a_reset_stack(tmp_path):
    stage = new_stage(tmp_path / "a.usda")
    slide = UsdGeom.Xform.Define(stage, "/a").AddTranslateOp()
    slide.Set((1, 0, 0), 5), slide.Set((9, 0, 0), 6)
    define(stage, "/a/open", "Mesh", holeIndices=[0, 1])
    UsdGeom.Xformable(define(stage, "/a/fixed", "Cube", pos=(0, 2, 0))).SetResetXformStack(True)
    scene = read(stage)
    close(scene.pos, [(1, 0, 0), (0, 2, 0)])
    assert (scene.geom_names, len(scene.meshes[0].faces)) == (("/a/open", "/a/fixed"), 12)


def test_rigid_bodies_are_driven_by_name(tmp_path):
    stage = new_stage(tmp_path / "a.usda", 0.5)
    for path, x in (("/robot/arm", 2), ("/robot/base", 0), ("/one/lid", -2), ("/two/lid", -4)):
        UsdPhysics.RigidBodyAPI.Apply(define(stage, path, pos=(x, 0, 0), degrees=(0, 0, 40), scale=(1, 2, 1)))
        define(stage, f"{path}/box", "Cube", pos=(0, 0.5, 0), size=1)
    joint = UsdPhysics.RevoluteJoint.Define(stage, "/robot/joint")
    joint.CreateBody0Rel().AddTarget("/robot/base"), joint.CreateBody1Rel().AddTarget("/robot/arm")
    scene = read(stage)
    assert scene.body_names == ("world", "base", "arm", "/one/lid", "/two/lid")
    assert_shows(scene, {name: (at(scale=0.5) @ world(stage, name), "box", 0.5) for name in scene.geom_names})
    poses = scene.rest_poses.numpy().copy()
    poses[1:3] = (0, -1, 1, 1, 0, 0, 0), (1, 1, 0, 0, 0, 0, 1)
    size = 0.25, 0.5, 0.25
    moved = {"/robot/base/box": (at((0, -0.5, 1)), "box", size), "/robot/arm/box": (at((1, 0.5, 0)), "box", size)}
    assert_shows(scene.select(subtrees=["base"]), moved, poses)
    close(hits(read(stage, static=True))["distance"], hits(scene)["distance"])


@pytest.mark.parametrize(
    ("kind", "scale", "named"),
    [("Cone", 1, "Cone"), ("BasisCurves", 1, "BasisCurves"), ("Points", 1, "Points"), ("Cylinder", 2, "stretched cyl")],
)
def test_what_cannot_be_cast_is_named(tmp_path, kind, scale, named):
    stage = new_stage(tmp_path / "a.usda")
    define(stage, "/odd", kind, scale=(scale, 1, 1)), define(stage, "/box", "Cube")
    with pytest.raises(UnsupportedError, match=f"'/odd' is of kind '{named}"):
        torchray.RayCast(read(stage), max_distance=1)
    assert_shows(read(stage).select(exclude_geoms=["/odd"]), {"/box": (at(), "box", 1)})


HEADER = '#usda 1.0\n(\nmetersPerUnit = 1\nupAxis = "Z"\n)\n'
POINTS = "int[] protoIndices = [0, 0]\npoint3f[] positions = [(0, 0, 0), (1, 0, 0)]"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('#usda 1.0\ndef Cube "a" {}', "give scale=.*and up="),
        (HEADER + 'def "a" (references = @lost.usda@) {}', "lost.usda"),
        (HEADER + 'def "a" (references = @./a.usda@</a>) {}', "(?i:cycle)"),
        (HEADER.replace("(", "(\nsubLayers = [@./a.usda@]") + 'def Cube "a" {}', "(?i:cycle)"),
        (HEADER + f'def PointInstancer "a" {{\n{POINTS}\nrel prototypes = </a>\n}}', "in its own prototype"),
        (HEADER + f'def PointInstancer "a" {{\n{POINTS}\n}}', "lacks a prototype"),
        (HEADER + 'def Mesh "a" {\nint[] faceVertexCounts = [3]\n}', "/a do not fit"),
        (HEADER + "def Cube {", "USD cannot open it"),
        (HEADER, "no visual shapes"),
    ],
    ids=range(9),
)
def test_a_stage_that_cannot_be_used_says_why(tmp_path, text, message):
    with pytest.raises(TorchrayError, match=f"a.usda: .*{message}"):
        Scene.from_file(saved(tmp_path / "a.usda", text))


def test_a_material_need_not_open_and_a_file_is_read_anew(tmp_path):
    text = HEADER + 'def "looks" (references = @a.mtlx@) {}\ndef Cube "NAME" {}'
    held = Usd.Stage.Open(str(saved(tmp_path / "a.usda", text)))
    os.utime(saved(tmp_path / "a.usda", text.replace("NAME", "new")), (0, 0))
    assert Scene.from_file(held.GetRootLayer().realPath).geom_names == ("/new",)


def test_references_that_double_are_counted_before_they_are_composed(tmp_path):
    for level in range(40):
        inner = "".join(f'def "{name}" (references = @{level + 1}.usda@</a>) {{}}\n' for name in "bc" * (level < 39))
        saved(tmp_path / f"{level}.usda", f'{HEADER}def Cube "a" {{\n{inner}}}')
    assert len(Scene.from_file(tmp_path / "37.usda").kind) == 7
    with pytest.raises(UnsupportedError, match="nodes of a file, and the limit is 10,000,000"):
        Scene.from_file(tmp_path / "0.usda")


def test_limits_count_every_instance_and_every_scale(tmp_path, monkeypatch):
    stage = new_stage(tmp_path / "a.usda")
    for path in ("/a", "/a/b", "/a/b/c"):
        many = define(stage, path, "PointInstancer", protoIndices=[0] * 1000, positions=np.zeros((1000, 3)))
        many.GetRelationship("prototypes").AddTarget({"/a": "/a/b", "/a/b": "/a/b/c"}.get(path, "/a/b/c/ell"))
    define(stage, "/a/b/c/ell", "Mesh")
    with pytest.raises(UnsupportedError, match="1,000,000,000 geoms, and the limit is 1,000,000"):
        read(stage)
    stage = new_stage(tmp_path / "b.usda")
    many = define(stage, "/a", "PointInstancer", protoIndices=[0] * 3, positions=np.eye(3))
    many.GetRelationship("prototypes").AddTarget(define(stage, "/a/ell", "Mesh").GetPath())
    monkeypatch.setitem(limits.LIMITS, "triangles", 20)
    assert len(read(stage).meshes) == 1
    many.GetAttribute("scales").Set(1 + np.eye(3))
    with pytest.raises(UnsupportedError, match="60 triangles, and the limit is 20"):
        read(stage)
