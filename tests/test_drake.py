"""Drake's geometry and poses, against mj_ray on the same MJCF, Drake's own distance queries and closed forms."""

import mujoco
import numpy as np
import pytest

import torchray
from tests import changes, zoo
from tests.helpers import CUBE_FACES, CUBE_VERTICES, DOWN, X, close
from torchray import TorchrayError, UnsupportedError

drake = pytest.importorskip("pydrake.all", reason="drake is not installed")


class Rig:
    def __init__(self):
        self.builder = drake.DiagramBuilder()
        self.plant, self.graph = drake.AddMultibodyPlantSceneGraph(self.builder, 0.002)

    def body(self, name, *instance):
        return self.plant.AddRigidBody(name, *instance, drake.SpatialInertia.SolidSphereWithMass(1, 0.1))

    def show(self, name, shape, body=None, pos=(0, 0, 0)):
        owner = body or self.plant.world_body()
        return self.plant.RegisterVisualGeometry(owner, drake.RigidTransform(np.array(pos)), shape, name, np.ones(4))

    def finish(self, envs=1, **options):
        self.plant.Finalize()
        self.diagram = self.builder.Build()
        self.roots = [self.diagram.CreateDefaultContext() for _ in range(envs)]
        self.contexts = [self.plant.GetMyMutableContextFromRoot(root) for root in self.roots]
        return self.backend(**options)

    def backend(self, **options):
        return torchray.backends.create("drake", **{"plant": self.plant, "context": self.roots} | options)

    def change(self, env, geometry, shape, *pose):
        context = self.graph.GetMyMutableContextFromRoot(self.roots[env])
        self.graph.ChangeShape(context, self.plant.get_source_id(), geometry, shape, *pose)


def distances(backend, origins, direction):
    return zoo.seen(backend.scene, backend.poses(), origins, direction)["distance"]


def zoo_in_postures(folder, **options):
    rig, path = Rig(), zoo.write(folder)
    drake.Parser(rig.plant).AddModels(path)
    backend, reference = rig.finish(2, **options), mujoco.MjModel.from_xml_path(path)
    datas = zoo.postures(reference, 2)
    for context, data in zip(rig.contexts, datas, strict=True):
        rig.plant.GetJointByName("shoulder").set_angle(context, data.qpos[0])
        rig.plant.GetJointByName("reach").set_translation(context, data.qpos[1])
        pose = drake.RigidTransform(drake.Quaternion(data.qpos[5:]), data.qpos[2:5])
        rig.plant.SetFreeBodyPose(context, rig.plant.GetBodyByName("crate"), pose)
    return rig, backend, reference, datas


@pytest.mark.parametrize("role", ["perception", "illustration", "proximity"])
def test_geometry_agrees_with_mj_ray(tmp_path, role):
    _, backend, reference, datas = zoo_in_postures(tmp_path, role=role)
    scene = backend.scene
    assert len(zoo.agrees_with_mujoco(scene, backend.poses(), reference, datas)) == reference.ngeom
    fixed = {name for name, static in zip(scene.geom_names, scene.static, strict=True) if static}
    assert fixed == {"floor", "rock", "post", "fixed_ell"}
    assert len(scene.meshes) == 1


def test_drake_finds_every_hit_on_the_surface_of_that_geom(tmp_path):
    rig, backend, _, _ = zoo_in_postures(tmp_path, role="proximity")
    hits = zoo.seen(backend.scene, backend.poses(), *zoo.rays(500))
    query = rig.plant.get_geometry_query_input_port().Eval(rig.contexts[1])
    assert len(set(hits["geom_id"][1])) > 7
    for point, geom in zip(hits["point"][1][hits["hit"][1]], hits["geom_id"][1][hits["hit"][1]], strict=True):
        near = [each for each in query.ComputeSignedDistanceToPoint(point, 1e-3) if abs(each.distance) < 1e-4]
        assert backend.scene.geom_names[geom] in [query.inspector().GetName(each.id_G).split("::")[-1] for each in near]


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize(("kind", "notch"), [("Mesh", 20), ("Convex", 2)])
def test_a_convex_fills_the_notch_that_a_mesh_keeps_and_a_mirror_keeps_the_outside(tmp_path, kind, notch, in_memory):
    rig, text = Rig(), zoo.obj_text(zoo.ELL_VERTICES, zoo.ELL_FACES)
    (tmp_path / "ell.obj").write_text(text)
    source = drake.InMemoryMesh(mesh_file=drake.MemoryFile(text, ".obj", "ell")) if in_memory else tmp_path / "ell.obj"
    rig.show("ell", getattr(drake, kind)(source, np.array([-1.0, 2, 3])))
    backend = rig.finish()
    origins = [(-0.5, 3.5, 5), (-1.2, 2.4, 5), (-1.8, 3.6, 5), (0.5, 0.5, 5)]
    hits = zoo.seen(backend.scene, backend.poses(), origins, DOWN, cull_backfaces=True)
    close(hits["distance"], [2, notch, 20, 20])


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_gltf_mesh_stands_as_drakes_own_hull_of_it_does(tmp_path, in_memory):
    trimesh = pytest.importorskip("trimesh", reason="trimesh is not installed")
    scene = trimesh.Scene()
    placed = trimesh.transformations.compose_matrix(angles=(0.3, 0.5, 0.1), translate=(0.3, 0.2, -0.4))
    scene.add_geometry(trimesh.creation.box((1, 0.5, 0.8)), transform=placed)
    scene.export(tmp_path / "box.gltf")
    source, backends = tmp_path / "box.gltf", []
    if in_memory:
        buffers = {file.name: drake.MemoryFile.Make(file) for file in tmp_path.glob("*.bin")}
        source = drake.InMemoryMesh(mesh_file=drake.MemoryFile.Make(source), supporting_files=buffers)
    for kind in (drake.Mesh, drake.Convex):
        rig = Rig()
        rig.show("box", kind(source, np.array([1.0, 2, 3])))
        backends.append(rig.finish())
    mesh, hull = (distances(backend, *zoo.rays()) for backend in backends)
    assert (hull < 20).sum() > 200
    close(mesh, hull, 1e-4)


def test_roles_choose_between_visual_and_collision_geometry():
    rig = Rig()
    rig.show("skin", drake.Sphere(1))
    friction = drake.CoulombFriction(1, 1)
    rig.plant.RegisterCollisionGeometry(
        rig.plant.world_body(), drake.RigidTransform(), drake.Box(1, 1, 3), "b", friction
    )
    close(distances(rig.finish(), (0, 0, 5), DOWN), 4)
    close(distances(rig.backend(role="proximity"), (0, 0, 5), DOWN), 3.5)


def test_children_added_before_their_parents_and_repeated_names():
    rig = Rig()
    for side, y in (("left", 2), ("right", -2)):
        instance = rig.plant.AddModelInstance(side)
        hand, arm = rig.body("hand", instance), rig.body(f"{side}_arm", instance)
        rig.show("shell", drake.Sphere(0.5), hand)
        rig.show("shell", drake.Sphere(0.1), arm)
        rig.plant.WeldFrames(arm.body_frame(), hand.body_frame(), drake.RigidTransform([0, y, 0]))
        rig.plant.AddJoint(drake.PrismaticJoint("rail", rig.plant.world_frame(), arm.body_frame(), [0, 0, 1]))
    backend = rig.finish()
    assert backend.scene.body_names == ("world", "left_arm", "right_arm", "left::hand", "right::hand")
    left = backend.scene.select(subtrees="left_arm")
    names = {name for name, chosen in zip(left.geom_names, left.selected, strict=True) if chosen}
    assert names == {"left_arm::shell", "left::hand::shell"}
    rig.plant.SetPositions(rig.contexts[0], rig.plant.GetModelInstanceByName("right"), [1.0])
    close(distances(backend, [(0, 2, 5), (0, -2, 5)], DOWN), [4.5, 3.5])


def test_a_plants_context_serves_as_the_diagrams_does():
    rig = Rig()
    ball = rig.body("ball")
    rig.show("skin", drake.Sphere(0.5), ball)
    rig.finish()
    backend = rig.backend(context=rig.contexts[0])
    rig.plant.SetFreeBodyPose(rig.contexts[0], ball, drake.RigidTransform([3, 0, 0]))
    close(distances(backend, (0, 0, 0), X), 2.5)


def cube(half):
    text = zoo.obj_text(CUBE_VERTICES * half, CUBE_FACES)
    return drake.Mesh(drake.InMemoryMesh(mesh_file=drake.MemoryFile(text, ".obj", "cube")))


class Table(Rig):
    """A ball and a mesh, both 1 high, on a welded body in each of three environments."""

    def __init__(self):
        super().__init__()
        table = self.body("table")
        self.ball, self.rock = self.show("ball", drake.Sphere(1), table), self.show("rock", cube(1), table, (5, 0, 0))
        self.show("far", drake.Sphere(1), pos=(0, 9, 0))
        self.at = self.plant.AddFrame(drake.FixedOffsetFrame("at", self.plant.world_frame(), drake.RigidTransform()))
        self.plant.WeldFrames(self.at, table.body_frame())
        self.finish(3)
        self.change(2, self.rock, cube(2))
        self.source, self.geometry = self.plant.get_source_id(), self.graph.GetMyMutableContextFromRoot(self.roots[1])

    def add(self):
        new = drake.GeometryInstance(drake.RigidTransform(), drake.Sphere(2), "ball2")
        new.set_perception_properties(drake.PerceptionProperties())
        return self.graph.RegisterGeometry(self.geometry, self.source, self.graph.world_frame_id(), new)


UP = drake.RigidTransform([0, 0, 1])
# What is done in environment 1, and then the distances down to the ball and the mesh there.
TRIALS = {
    "`ChangeShape` to another size": (lambda rig: rig.change(1, rig.ball, drake.Sphere(2)), [3, 4]),
    "`ChangeShape` to another pose": (lambda rig: rig.change(1, rig.ball, drake.Sphere(1), UP), [3, 4]),
    "`ChangeShape` to a known mesh": (lambda rig: rig.change(1, rig.rock, cube(2)), [4, 3]),
    "`ChangeShape` to a new mesh": (lambda rig: rig.change(1, rig.rock, cube(3)), [4, 2]),
    "`ChangeShape` to another kind": (lambda rig: rig.change(1, rig.ball, drake.Box(1, 1, 1)), None),
    "`RemoveGeometry`, `RemoveRole`": (
        lambda rig: (
            rig.graph.RemoveGeometry(rig.geometry, rig.source, rig.ball),
            rig.graph.RemoveRole(rig.geometry, rig.source, rig.rock, drake.Role.kPerception),
        ),
        [20, 20],
    ),
    "`RegisterGeometry`, `AssignRole` before the backend is made": (Table.add, [3, 4]),
    "`RegisterGeometry`, `AssignRole` afterwards": (Table.add, [3, 4]),
    "`SetPoseInParentFrame` of a weld's frame": (lambda rig: rig.at.SetPoseInParentFrame(rig.contexts[1], UP), [3, 3]),
}


@pytest.mark.parametrize("row", changes.rows("backends.drake"), ids=lambda row: row.what)
def test_each_change_is_as_listed_and_all_but_a_new_kind_are_followed_from_the_start(row):
    rig, (change, expected) = Table(), TRIALS[row.what]

    def check(backend):
        close(distances(backend, [(0, 0, 5), (5, 0, 5)], DOWN), [[4, 4], expected, [4, 3]])
        assert backend.scene.geom_names.index("far") not in backend.scene.variables.geoms

    early = rig.backend()
    change(rig)
    with changes.as_listed(row, "'(ball|ball2|rock)'"):
        check(rig.backend() if "before" in row.what else early)
    if expected:
        check(rig.backend())


def test_geometry_with_the_perception_role_alone_is_followed():
    rig = Table()
    ball, backend = rig.add(), rig.backend()
    rig.change(1, ball, drake.Sphere(3))
    close(distances(backend, (0, 0, 5), DOWN)[:, 0], [4, 2, 4])


def test_a_sensor_goes_with_a_welded_body():
    rig = Table()
    backend, beam = rig.backend(), torchray.patterns.Beams([[np.pi / 2]], [[0.0]])
    lidar = torchray.Lidar(backend.scene.select(geoms="far"), torchray.Mount("table"), beam, max_distance=20)
    for y in (2, 0):
        rig.at.SetPoseInParentFrame(rig.contexts[1], drake.RigidTransform([0, y, 0]))
        close(lidar(backend.poses())["range"].flatten(), [8, 8 - y, 8])


def test_what_cannot_be_cast_is_refused_until_excluded(tmp_path):
    rig = Rig()
    rig.show("floor", drake.HalfSpace())
    rig.show("cone", drake.MeshcatCone(1, 1, 1))
    rig.show("collada", drake.Mesh(tmp_path / "part.dae"))
    source = rig.graph.RegisterSource("other")
    frame = rig.graph.RegisterFrame(source, drake.GeometryFrame("drone"))
    drone = rig.graph.RegisterGeometry(
        source, frame, drake.GeometryInstance(drake.RigidTransform(), drake.Sphere(1), "drone")
    )
    rig.graph.AssignRole(source, drone, drake.IllustrationProperties())
    backend = rig.finish(role="illustration")
    scene = backend.scene
    for name, kind in (("cone", "MeshcatCone"), ("collada", ".dae mesh"), ("drone", "moved by another system")):
        with pytest.raises(UnsupportedError, match=f"'{name}' is of kind '{kind}'"):
            torchray.RayCast(scene, max_distance=1)
        scene = scene.select(exclude_geoms=name)
    close(zoo.seen(scene, backend.poses(), (90, 0, 5), DOWN)["distance"], 5)


def test_a_deformable_body_is_refused():
    rig = Rig()
    jelly, properties = (
        drake.GeometryInstance(drake.RigidTransform(), drake.Sphere(1), "jelly"),
        drake.ProximityProperties(),
    )
    drake.AddContactMaterial(friction=drake.CoulombFriction(1, 1), properties=properties)
    jelly.set_proximity_properties(properties)
    rig.plant.mutable_deformable_model().RegisterDeformableBody(jelly, drake.DeformableBodyConfig(), 2.0)
    with pytest.raises(UnsupportedError, match="'jelly' is of kind 'deformable'"):
        torchray.RayCast(rig.finish(2, role="proximity").scene, max_distance=1)


def test_wrong_arguments_are_named(tmp_path):
    rig, other = Rig(), Rig()
    rig.show("skin", drake.Sphere(1))
    with pytest.raises(TorchrayError, match="finalized"):
        torchray.backends.create("drake", plant=rig.plant, context=[])
    rig.finish()
    other.show("lost", drake.Mesh(tmp_path / "lost.obj"))
    with pytest.raises(TorchrayError, match=r"lost\.obj: no file has"):
        other.finish()
    for options, message in (
        ({"plant": rig.diagram}, "plant must be a MultibodyPlant"),
        ({"context": []}, "empty list"),
        ({"context": rig.diagram}, "context must be a Context"),
        ({"context": other.roots}, "must come from the diagram"),
        ({"context": rig.plant.CreateDefaultContext()}, "must come from the diagram"),
        ({"role": "visual"}, "'perception', 'illustration', 'proximity'"),
        ({"role": "proximity"}, "no geometry has the role 'proximity'"),
    ):
        with pytest.raises(TorchrayError, match=message):
            rig.backend(**options)
