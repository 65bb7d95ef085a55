"""Motrix's geometry and poses, against mj_ray on the same MJCF and against closed forms."""

import mujoco
import numpy as np
import pytest
from scipy.spatial import ConvexHull

import torchray
from tests import changes, zoo
from tests.helpers import DOWN, X, close
from torchray import TorchrayError, UnsupportedError

motrixsim = pytest.importorskip("motrixsim", reason="motrixsim is not installed")

ASSETS = """<mesh name="turned" file="ell.obj" scale="0.3 -0.2 0.4" refpos="0.5 0.2 0" refquat="0.8 0.36 0.48 0"/>
  <mesh name="points" vertex="0 0 0  1 0 0  0 1 0  0 0 1  1 1 0.8  0.2 0.2 0.2" scale="0.5 0.6 0.7"/>
  <mesh name="listed" vertex="0 0 0  1 0 0  0 1 0  0 0 1" face="0 2 1  0 1 3  0 3 2  1 2 3" scale="0.7 0.7 0.7"/>
  <hfield name="hills" nrow="3" ncol="4" size="0.8 0.5 0.4 0.001" elevation="1 5 2 0  3 9 1 4  0 2 7 3"/>
  <material name="clear" rgba="1 1 1 0"/>"""
WORLD = """<geom name="hills" type="hfield" hfield="hills" pos="1.2 -1.3 -0.8" euler="0.1 0 0.5"/>
  <geom name="tile" type="plane" size="0.3 0.6 1" pos="1.5 1.5 -0.5"/>
  <geom name="turned" type="mesh" mesh="turned" pos="-1.5 -0.3 1" euler="0 1 0"/>
  <geom name="points" type="mesh" mesh="points" pos="0 -1.8 0.8" contype="0" conaffinity="0" group="2"/>
  <geom name="unpainted" size="0.5" rgba="1 1 1 0"/><geom name="glass" size="0.5" pos="1 1 1" material="clear"/>
  <body name="marker" mocap="true" pos="1 1 1.2"><geom name="listed" type="mesh" mesh="listed" group="2"/></body>"""
CRATE = '<site name="eye" pos="0.1 0.2 0.9" euler="0.3 0.9 0.1"/>'


def built(source, batch=(2,), **options):
    world = motrixsim.msd.from_str(source) if source.startswith("<") else motrixsim.msd.from_file(source)
    model = world.build()
    data = motrixsim.SceneData(model, batch=list(batch))
    return model, data, torchray.backends.create("motrix", **{"model": model, "data": data, "world": world} | options)


def small(world, assets=""):
    return f"<mujoco><asset>{assets}</asset><worldbody>{world}</worldbody></mujoco>"


BALL = small('<body name="ball" pos="3 0 0"><freejoint/><geom name="skin" size="0.5"/></body>')


def in_postures(model, data, reference):
    datas = zoo.postures(reference, 2)
    dof_pos = np.array([each.qpos for each in datas], np.float32)
    dof_pos[:, -4:] = np.roll(dof_pos[:, -4:], -1, 1)
    data.set_dof_pos(dof_pos, model)
    return datas


def test_visual_geometry_agrees_with_mj_ray(tmp_path):
    path = zoo.write(tmp_path, ASSETS, WORLD, CRATE)
    (model, data, backend), reference = built(path), mujoco.MjModel.from_xml_path(path)
    datas = in_postures(model, data, reference)
    datas[1].mocap_pos, datas[1].mocap_quat = (1.3, 0.5, 1), (0.6, 0, 0.8, 0)
    mujoco.mj_kinematics(reference, datas[1])
    poses = np.array([np.r_[each.mocap_pos[0], np.roll(each.mocap_quat[0], -1)] for each in datas], np.float32)
    model.get_body("marker").mocap.set_pose(data, poses)
    scene = backend.scene
    assert zoo.agrees_with_mujoco(scene, backend.poses(), reference, datas) == set(model.geom_names) - {
        "unpainted",
        "glass",
    }
    in_group = zoo.agrees_with_mujoco(scene.select(groups=2), backend.poses(), reference, datas, groups=[2])
    assert in_group == {"points", "listed"}
    assert list(scene.geom_names) == model.geom_names
    assert list(scene.body_names) == ["world", *model.link_names]
    fixed = {name for name, static in zip(scene.geom_names, scene.static, strict=True) if static}
    assert {"post", "fixed_ell"} <= fixed
    assert not {"ball", "listed", "loose_ell"} & fixed
    assert scene.surface[model.get_geom_index("fixed_ell")] is scene.surface[model.get_geom_index("loose_ell")]


def test_collision_geometry_has_hulls_and_needs_no_world(tmp_path):
    decor = '<geom name="decor" size="1" contype="0" conaffinity="0" rgba="1 1 1 0"/>'
    welded = '<body name="lid" pos="0.8 0 0" euler="0.3 1 0"><geom name="lid" type="mesh" mesh="ell"/></body>'
    path = zoo.write(tmp_path, world=decor, crate=welded)
    model, data, backend = built(path, world=None, geometry="collision")
    hull = ConvexHull(zoo.ELL_VERTICES)
    a, b, c = zoo.ELL_VERTICES[hull.simplices].transpose(1, 0, 2)
    outward = (np.cross(b - a, c - a) * hull.equations[:, :3]).sum(1, keepdims=True) > 0
    faces = np.where(outward, hull.simplices, hull.simplices[:, ::-1])
    (tmp_path / "ell.obj").write_text(zoo.obj_text(zoo.ELL_VERTICES, faces))
    reference = mujoco.MjModel.from_xml_path(path)
    datas = in_postures(model, data, reference)
    assert zoo.agrees_with_mujoco(backend.scene, backend.poses(), reference, datas) == set(model.geom_names) - {"decor"}
    assert not backend.scene.selected[model.get_geom_index("decor")]


def test_a_sized_plane_is_endless_for_collision_as_it_is_in_the_physics():
    xml = small('<geom type="plane" size="1 1 1"/><body pos="9 0 0.2"><freejoint/><geom size="0.1"/></body>')
    for geometry, hit in (("visual", False), ("collision", True)):
        model, data, backend = built(xml, batch=(), geometry=geometry)
        assert zoo.seen(backend.scene, backend.poses(), (5, 0, 1), DOWN)["hit"].item() is hit
    model.step_n(data, 300)
    close(data.dof_pos[2], 0.1, 5e-3)


def test_a_height_field_is_split_along_the_diagonal_that_the_physics_uses():
    for elevation, height in (("0 1 0 0", 0.15), ("1 0 0 0", 0)):
        field = f'<hfield name="h" nrow="2" ncol="2" size="1 1 0.3 0.2" elevation="{elevation}"/>'
        ball = '<body pos="0 0 0.08"><freejoint/><geom size="0.01"/></body>'
        model, data, backend = built(small('<geom type="hfield" hfield="h"/>' + ball, field), batch=())
        close(zoo.seen(backend.scene.select(geoms=0), backend.poses(), (0, 0, 1), DOWN)["distance"], 1 - height)
        model.step(data)
        assert bool(data.low.get_contacts()) == (height > 0.08)


def test_an_stl_mesh_agrees_with_mj_ray(tmp_path):
    trimesh = pytest.importorskip("trimesh", reason="trimesh is not installed")
    trimesh.Trimesh(zoo.ELL_VERTICES, zoo.ELL_FACES).export(tmp_path / "part.STL")
    mesh, geom = '<mesh name="part" file="part.STL"/>', '<geom name="part" type="mesh" mesh="part" pos="0 -2 0"/>'
    path = zoo.write(tmp_path, mesh, geom)
    (model, data, backend), reference = built(path), mujoco.MjModel.from_xml_path(path)
    datas = in_postures(model, data, reference)
    assert "part" in zoo.agrees_with_mujoco(backend.scene, backend.poses(), reference, datas)


def test_a_sensor_mounts_on_a_site(tmp_path):
    path = zoo.write(tmp_path, crate=CRATE)
    (model, data, backend), reference = built(path), mujoco.MjModel.from_xml_path(path)
    datas, lens = in_postures(model, data, reference), torchray.Pinhole.from_fov(width=16, height=9, horizontal_deg=120)
    images = []
    for each in (backend, torchray.backends.create("mujoco", data=datas)):
        camera = torchray.DepthCamera(each.scene, torchray.Mount.from_site("eye"), lens, max_distance=9)
        images.append(camera(each.poses(camera))["depth"])
    assert images[1].std() > 0.5
    close(*images, 1e-3)


@pytest.mark.parametrize("batch", [(), (1,), (3,)])
def test_data_may_be_batched_or_not(batch):
    model, data, backend = built(BALL, batch)
    dof_pos, x = data.dof_pos, 3 + np.arange(np.prod(batch, dtype=int))
    dof_pos[..., 0] = x.reshape(batch)
    data.set_dof_pos(dof_pos, model)
    close(zoo.seen(backend.scene, backend.poses(), (0, 0, 0), X)["distance"][:, 0], x - 0.5)


def test_reading_poses_leaves_the_physics_as_it_is(tmp_path):
    (model, data, backend), (twin, untouched, _) = (built(zoo.write(tmp_path)) for _ in range(2))
    for _ in range(300):
        model.step(data)
        twin.step(untouched)
        backend.poses()
    np.testing.assert_array_equal(data.dof_pos, untouched.dof_pos)


@pytest.mark.parametrize(
    ("kind", "size", "reach"),
    [("sphere", [0.3], 0.3), ("capsule", [0.3, 0.6], 0.9), ("cylinder", [0.3, 0.6], 0.6), ("box", [1, 2, 0.7], 0.7)],
)
def test_size_overrides_are_followed(kind, size, reach):
    xml = small(f'<geom name="it" type="{kind}" size="{" ".join(["1"] * len(size))}"/>')
    model, data, backend = built(xml)
    model.get_geom("it").set_size_override(data, np.array([size, np.multiply(size, 2)], np.float32))
    close(zoo.seen(backend.scene, backend.poses(), (0, 0, 5), DOWN)["distance"][:, 0], [5 - reach, 5 - 2 * reach])
    later = torchray.backends.create("motrix", model=model, data=data, geometry="collision")
    close(zoo.seen(later.scene, later.poses(), (0, 0, 5), DOWN)["distance"][:, 0], [5 - reach, 5 - 2 * reach])


@pytest.mark.parametrize("row", changes.rows("backends.motrix"), ids=lambda row: row.what)
def test_each_change_is_as_listed(row):
    corners = " ".join(f"{x} {y} {z}" for x in (-1, 1) for y in (-1, 1) for z in (-1, 1))
    meshes = "".join(f'<mesh name="m{n}" vertex="{corners}" scale="{n} {n} {n}"/>' for n in (1, 2))
    geoms = '<geom name="rock" type="mesh" mesh="m1"/><geom name="ball" size="0.5"/><geom size="1" pos="9 0 0"/>'
    world = motrixsim.msd.from_str(small(f'<body name="it" mocap="true">{geoms}</body>', meshes))
    variants = motrixsim.msd.GeometryMeshVariantSet()
    variants.name, variants.meshes = "set", ["m1", "m2"]
    world.mesh_variant_sets["set"], world.hierarchy.bodies[0].link.geoms[0].mesh_variant_set = variants, "set"
    model = world.build()
    data, rock, ball = motrixsim.SceneData(model, batch=[2]), model.get_geom("rock"), model.get_geom("ball")
    backend = torchray.backends.create("motrix", model=model, data=data, world=world)

    def grow():
        ball.set_size_override(data, np.float32([[0.5], [2]]))

    def reset():
        grow()
        backend.poses()
        data.reset(model)

    raised = np.float32([[0, 0, z, 0, 0, 0, 1] for z in (0, 1)])
    shapes, boxes = rock.get_shape_override(data), np.full(2, int(motrixsim.Shape.Cuboid))
    change, top, variable = {
        "`Mocap.set_pose`": (lambda: model.get_body("it").mocap.set_pose(data, raised), 2, ()),
        "`set_size_override`": (grow, 2, (1,)),
        "`set_shape_override` to a mesh variant": (
            lambda: rock.set_shape_override(data, shapes, variant=np.arange(2)),
            2,
            (0,),
        ),
        "`set_shape_override` to another kind": (
            lambda: ball.set_shape_override(data, boxes, np.ones((2, 3), np.float32)),
            0,
            (),
        ),
        "`SceneData.reset`": (reset, 1, (1,)),
    }[row.what]
    change()
    with changes.as_listed(row, "'ball'"):
        close(zoo.seen(backend.scene, backend.poses(), (0, 0, 5), DOWN)["distance"][:, 0], [4, 5 - top])
    assert backend.scene.variables.geoms == variable


def test_a_users_size_is_kept_until_the_simulator_changes_it():
    model, data, backend = built(BALL, variable_geoms="skin")
    backend.scene.set_geom("skin", size=(1, 0, 0))
    close(zoo.seen(backend.scene, backend.poses(), (0, 0, 0), X)["distance"], 2)
    model.get_geom("skin").set_size_override(data, np.float32([[0.5], [2]]))
    close(zoo.seen(backend.scene, backend.poses(), (0, 0, 0), X)["distance"][:, 0], [2, 1])


def test_a_shape_override_is_refused():
    model, data, backend = built(BALL, variable_geoms="skin")
    shapes = np.array([int(motrixsim.Shape.Sphere), int(motrixsim.Shape.Cuboid)])
    model.get_geom("skin").set_shape_override(data, shapes, np.ones((2, 3), np.float32))
    with pytest.raises(UnsupportedError, match="'skin' has a shape override"):
        backend.poses()
    later = torchray.backends.create("motrix", model=model, data=data, geometry="collision")
    with pytest.raises(UnsupportedError, match="'skin' is of kind 'shape override'"):
        torchray.RayCast(later.scene, max_distance=1)


@pytest.mark.parametrize("geometry", ["visual", "collision"])
def test_sdf_geoms_and_the_hulls_of_mesh_variants_are_refused_until_excluded(tmp_path, geometry):
    geoms = '<geom name="field" type="mesh" mesh="ell"/><geom name="varied" type="mesh" mesh="ell"/>'
    world = motrixsim.msd.from_file(zoo.write(tmp_path, world=geoms))
    variants = motrixsim.msd.GeometryMeshVariantSet()
    variants.name, variants.meshes = "set", ["ell"]
    world.mesh_variant_sets["set"] = variants
    field, varied = world.hierarchy.geoms[-2:]
    field.shape, varied.mesh_variant_set = motrixsim.msd.ShapeType.Sdf, "set"
    model = world.build()
    options = {"model": model, "data": motrixsim.SceneData(model), "world": world, "geometry": geometry}
    scene = torchray.backends.create("motrix", **options).scene
    for name, kind in (("field", "sdf"), ("varied", "mesh variant set"))[: 1 + (geometry == "collision")]:
        with pytest.raises(UnsupportedError, match=f"'{name}' is of kind '{kind}'"):
            torchray.RayCast(scene, max_distance=1)
        scene = scene.select(exclude_geoms=name)
    torchray.RayCast(scene, max_distance=1)


def test_wrong_arguments_are_named():
    other = motrixsim.msd.from_str(small('<geom name="other" size="1"/>'))
    for options, message in (
        ({"world": None}, "pass world=.*or geometry='collision'"),
        ({"world": other}, "different geoms"),
        ({"data": motrixsim.SceneData(other.build())}, "data must be this model's"),
        ({"model": other}, "model must be a motrixsim.SceneModel; got World"),
        ({"geometry": "both"}, "'visual', 'collision'"),
        ({"variable_geoms": "skim"}, "nearest are 'skin'"),
    ):
        with pytest.raises(TorchrayError, match=message):
            built(BALL, **options)


def test_the_g1_looks_as_it_does_in_mujoco(g1):
    (_, _, backend), reference = built(g1, batch=(1,)), mujoco.MjModel.from_xml_path(g1)
    twin = torchray.backends.create("mujoco", data=mujoco.MjData(reference))
    origins, directions = zoo.rays()
    aimed = (origins + directions) * (0.1, 0.1, 0.5) + (0, 0, 0.6) - origins
    ours, theirs = (zoo.seen(each.scene, each.poses(), origins, aimed) for each in (backend, twin))
    assert (theirs["body_id"] > 0).sum() > 500
    close(ours["distance"], theirs["distance"], 2e-4)
