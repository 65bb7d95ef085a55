"""Sensors and backends that were copied, loaded or built apart see one world, or say that they cannot."""

import copy
import pickle

import mujoco
import pytest
import torch

import torchray
from tests import changes
from tests.helpers import close, free_body, model_of, scene_of
from torchray import TorchrayError, UnsupportedError, backends
from torchray.runtime.graphs import CapturedStep

WORLD = '<body name="shelf" pos="3 0 0"><geom name="crate" type="box" size="0.5 1 1"/></body>'
BEAM = torchray.patterns.Beams([[0.0]], [[0.0]])


def scene():
    return scene_of(WORLD + free_body("cart", '<geom size="0.1" pos="0 0 9"/>'))


def lidar(seen, body="cart", **options):
    return torchray.Lidar(seen, torchray.Mount(body), BEAM, max_distance=9, **options)


class Simulator:
    """Its backend reads a view of `rows`: the shelf and the cart of two environments."""

    def __init__(self):
        self.rows = torch.tensor([[3.0, 0, 0, 1, 0, 0, 0, 0], [0, 0, 0, 1, 0, 0, 0, 0]]).repeat(2, 1, 1)
        self.backend = self.backend_on(self.rows[..., :7])

    def backend_on(self, source):
        return backends.create("tensors", scene=scene(), source=source, bodies=["shelf", "cart"], quat_order="wxyz")

    def shelve(self, x):
        self.rows[1, 0, 0] = x
        return self.backend.poses()


def ranges(sensor, state):
    return sensor(state)["range"].flatten()


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("changed", [False, True])
def test_a_copied_simulator_has_a_world_of_its_own(duplicate, order, changed):
    first = Simulator()
    seen = first.backend.scene.select(geoms="crate")
    sensor = torchray.Pipeline(lidar(seen), num_envs=2)
    first.shelve(4 if changed else 3)
    second, its_sensor, its_scene = duplicate([first, sensor, seen][::order])[::order]
    close(ranges(its_sensor, second.backend.poses()), [2.5, 3.5 if changed else 2.5])
    # Without the key that would let a sensor find the backend.
    ours, theirs = (each.shelve(x).select("body_pos", "body_quat") for each, x in ((first, 5), (second, 6)))
    for reader in (sensor, copy.deepcopy(sensor)):
        close(ranges(reader, ours), [2.5, 4.5])
    for reader in (its_sensor, lidar(its_scene)):
        close(ranges(reader, theirs), [2.5, 5.5])


def test_a_copy_whose_source_would_read_the_original_says_so():
    simulator = Simulator()
    for source in (lambda: simulator.rows[..., :7], torch.from_numpy(simulator.rows.numpy()[..., :7])):
        twin = copy.deepcopy(simulator.backend_on(source))
        with pytest.raises(UnsupportedError, match="is a copy"):
            twin.poses()


@pytest.mark.parametrize("origin", ["plain", "loaded", "loaded after a change"])
@pytest.mark.parametrize("holder", ["sensor", "pipeline", "arena", "ring"])
def test_a_sensor_from_a_copy_of_the_scene_sees_the_changed_world(origin, holder):
    simulator = Simulator()
    simulator.shelve(7 if origin == "loaded after a change" else 3)
    module = lidar(scene()) if origin == "plain" else lidar(simulator.backend.scene)
    module = module if holder == "sensor" else torchray.Pipeline(module, num_envs=2)
    module = pickled(torchray.Arena({"range": module}, num_envs=2) if holder == "arena" else module)
    ring = torchray.FrameRing(module) if holder == "ring" else None
    for x in (4, 5):
        state = simulator.shelve(x).clone()
        if ring:
            with ring.produce(state) as frame:
                close(frame["range"].flatten(), [2.5, x - 0.5])
        else:
            for reader in (module, pickled(module), copy.deepcopy(module)):
                close(reader(state.copy())["observation" if holder == "arena" else "range"].flatten(), [2.5, x - 0.5])


def test_nested_poses_name_their_world_too():
    simulator = Simulator()
    state = simulator.shelve(4)
    sensor = lidar(scene(), keys={name: ("sim", name) for name in ("body_pos", "body_quat")})
    close(ranges(sensor, state.empty().set("sim", state)), [2.5, 3.5])


def test_an_unchanged_world_gives_poses_alone_and_binds_no_sensor():
    simulator, sensor = Simulator(), lidar(scene())
    states = torch.cat([simulator.backend.poses(sensor) for _ in range(3)])
    assert set(states.keys()) == {"body_pos", "body_quat"}
    simulator.shelve(4)
    close(ranges(sensor, states), 2.5)


def test_states_of_a_changed_world_stack():
    simulator = Simulator()
    states = torch.stack([simulator.shelve(x) for x in (4, 5)])
    close(ranges(lidar(scene()), states[0]), [2.5, 4.5])


def test_a_sensor_that_cannot_join_refuses_a_changed_world():
    simulator = Simulator()
    wider = scene_of(WORLD.replace("0.5 1 1", "0.5 2 1") + free_body("cart", '<geom size="0.1" pos="0 0 9"/>'))
    sensors = [lidar(wider), lidar(scene().with_variables(num_envs=2, geoms="crate"))]
    simulator.backend.scene.variables.widen([0])
    for sensor in sensors:
        close(ranges(sensor, simulator.backend.poses(sensor)), 2.5)
    state = simulator.shelve(4)
    for sensor in sensors:
        with pytest.raises(TorchrayError, match=r"Build it on backend\.scene"):
            sensor(state)
        close(ranges(sensor, state.select("body_pos", "body_quat")), 2.5)


def test_a_sensor_does_not_take_one_backends_world_to_another():
    changed, unchanged, sensor = Simulator(), Simulator(), lidar(scene())
    close(ranges(sensor, changed.shelve(4)), [2.5, 3.5])
    with pytest.raises(TorchrayError, match="not from it"):
        sensor(unchanged.backend.poses().clone())
    close(ranges(sensor, unchanged.backend.poses()), 2.5)


def test_a_cloned_state_for_one_sensor_serves_another():
    simulator = Simulator()
    seeing = lidar(simulator.backend.scene, "world")
    narrow = lidar(simulator.backend.scene.select(geoms="crate"), "world")
    simulator.rows[:, 1, :3] = torch.tensor([1.0, 0, -9])
    close(ranges(seeing, simulator.backend.poses(narrow).clone()), 0.9)


@pytest.mark.slow
def test_a_compiled_sensor_joins_or_refuses():
    simulator = Simulator()
    own, loaded = (
        torch.compile(each, backend="aot_eager", fullgraph=True)
        for each in (lidar(simulator.backend.scene), pickled(lidar(simulator.backend.scene)))
    )
    for sensor in (own, loaded):
        close(ranges(sensor, simulator.backend.poses()), 2.5)
    close(ranges(own, simulator.shelve(4).clone()), [2.5, 3.5])
    with pytest.raises(Exception, match="not the one that this module sees"):
        loaded(simulator.backend.poses())
    close(ranges(loaded, simulator.backend.poses(loaded)), [2.5, 3.5])
    close(ranges(loaded, simulator.shelve(5)), [2.5, 4.5])


@pytest.mark.parametrize("module", changes.PAGES)
def test_the_tables_of_changes_in_the_docs_are_current(module):
    path, package = changes.PAGES[module]
    pytest.importorskip(package, reason=f"{package} is not installed")
    assert changes.page(module) == (changes.DOCS / path).read_text(), "run python -m tests.changes"


def test_a_captured_step_refuses_a_world_that_it_was_not_captured_with():
    simulator = Simulator()
    step = CapturedStep(lidar(scene()), simulator.backend.poses(), lambda run: run)
    with pytest.raises(TorchrayError, match="would ignore 'world_"):
        step(simulator.shelve(4))
    step = CapturedStep(lidar(scene()), simulator.shelve(4), lambda run: run)
    close(ranges(step, simulator.shelve(5)), [2.5, 4.5])


WALL = """<site name="eye" pos="0 0.1 0"/>
  <body name="wall" pos="2 0 0"><geom name="wall" type="box" size="0.1 1 1"/></body>
  <geom name="hills" type="hfield" hfield="hills" pos="0 0 -9"/>"""


def walls(**options):
    model = model_of(WALL, '<asset><hfield name="hills" nrow="2" ncol="2" size="1 1 1 1"/></asset>')
    datas = [mujoco.MjData(copy.copy(model)) for _ in range(2)]
    backend = backends.create("mujoco", data=datas, **options)
    return datas, backend, eye(backend.scene)


def eye(seen):
    return torchray.Lidar(seen, torchray.Mount.from_site("eye"), BEAM, max_distance=9)


@pytest.mark.parametrize("duplicate", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_sensor_from_a_randomised_world_sees_a_fresh_one_or_refuses(duplicate):
    (datas, training, sensor), fresh = walls(), walls()[1]
    datas[1].model.body("wall").pos[0] = 5
    close(sensor(training.poses())["range"].flatten(), [1.9, 4.9], 1e-5)
    sensor = duplicate(sensor)
    with pytest.raises(Exception, match="not the one that this module sees"):
        torch.compile(sensor, fullgraph=True, backend="eager")(fresh.poses())
    close(sensor(fresh.poses())["range"].flatten(), 1.9, 1e-5)


def test_a_saved_world_keeps_its_mounts_and_joins_its_backend_again(tmp_path):
    datas, backend, _ = walls()
    datas[1].model.site("eye").pos[0], datas[1].model.geom("wall").size[0] = 1, 0.5
    poses = backend.poses().select("body_pos", "body_quat")
    backend.scene.save(tmp_path / "world.npz")
    sensor = eye(torchray.Scene.load(tmp_path / "world.npz"))
    close(sensor(poses)["range"].flatten(), [1.9, 0.5], 1e-5)
    datas[0].model.geom("wall").size[0] = 1
    close(sensor(backend.poses())["range"].flatten(), [1, 0.5], 1e-5)


@pytest.mark.parametrize("written_first", [True, False])
def test_a_geom_cannot_be_placed_on_a_static_body_that_the_simulator_moves(written_first):
    datas, backend, _ = walls(variable_geoms=["wall"])
    steps = [lambda: backend.scene.set_geom("wall", pos=(0.5, 0, 0)), backend.poses][:: 1 if written_first else -1]
    datas[1].model.body("wall").pos[0] = 5
    steps[0]()
    with pytest.raises(UnsupportedError, match="moves the static body of geom 'wall'"):
        steps[1]()


def test_another_mjdata_in_the_list_is_refused():
    datas, backend, _ = walls()
    datas[1] = mujoco.MjData(datas[0].model)
    with pytest.raises(UnsupportedError, match="list of MjData has changed"):
        backend.poses()


def test_following_does_not_use_up_the_limit_on_recompiles():
    datas, backend, sensor = walls()
    model, compiled = datas[1].model, torch.compile(sensor, fullgraph=True, backend="eager")
    with torch._dynamo.config.patch(recompile_limit=1):
        compiled(backend.poses())
        for values in (model.geom("wall").size, model.site("eye").pos, model.hfield_data):
            values[0] += 0.25
            ranges = compiled(backend.poses())["range"]
    close(ranges.flatten(), [1.9, 1.4], 1e-5)


def test_labels_last_through_a_copy_and_into_a_backends_world():
    datas, backend, _ = walls()
    labelled = torchray.Scene.from_mujoco(datas[0].model).with_labels({"wall": 7})
    sensor = torchray.Lidar(labelled, torchray.Mount.from_site("eye"), BEAM, max_distance=9, outputs=["label"])
    datas[1].model.body("wall").pos[0] = 5
    close(sensor(backend.poses())["label"], 7)
    close(copy.deepcopy(sensor.world.scene).labels, labelled.labels)


def test_a_cloud_follows_the_simulators_lens_mount_and_static_frame():
    model = model_of(
        """<geom type="plane" size="0 0 1"/><body name="table" pos="0.5 0 0.3" euler="0 0 30"/>
        <camera name="top" pos="0.1 0 2" euler="10 0 0" resolution="8 6" fovy="40"/>"""
    )
    datas = [mujoco.MjData(copy.copy(model)) for _ in range(2)]
    backend = backends.create("mujoco", data=datas)
    parts = backend.scene, torchray.Mount.from_camera("top"), torchray.Pinhole.from_camera(backend.scene, "top")
    cloud = torchray.Pipeline(torchray.DepthCamera(*parts, max_distance=9), torchray.nn.Points("table"), num_envs=2)
    cloud(backend.poses())
    own = datas[1].model
    own.cam_fovy[0], own.cam_pos[0, 2], own.body("table").pos[2] = 70, 3, 0.8
    close(cloud(backend.poses())["point"][..., 2], [[-0.3], [-0.8]], 1e-5)
