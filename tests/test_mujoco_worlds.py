"""MuJoCo's family: what the simulator changes is followed or refused, as the table of fields says."""

import copy
import pickle
from functools import cache

import mujoco
import numpy as np
import pytest
import torch

import torchray
from tests import followed
from tests.helpers import CUBE_VERTICES, about, assert_sees_as_mujoco, close, data_at, menagerie, model_of, state_from
from tests.mujoco_family import APPROXIMATE, simulate
from tests.watching import HostReads, Ops
from torchray import Mount, UnsupportedError, rotations
from torchray.backends.mujoco_world import warp_arrays
from torchray.backends.mujoco_world.fields import BACKENDS, FIELDS, FIXED, FOLLOWED, REFUSED, verdict

TURN = about("z", 20)
CORNERS = " ".join(map(str, (CUBE_VERTICES * (0.2, 0.3, 0.4)).ravel()))
ASSETS = f"""<option><flag contact="disable" multiccd="disable"/></option><asset>
  <mesh name="small" vertex="{CORNERS}"/><mesh name="large" vertex="{CORNERS}" scale="2 2 2"/>
  <hfield name="hills" nrow="3" ncol="3" size="1 1 0.5 0.1" elevation="0 1 0 2 3 1 0 1 2"/>
  <material name="paint"/><material name="air" rgba="1 1 1 0"/></asset>"""
ROOM = """<geom name="wall" type="box" size="0.5 3 3" pos="4.5 0.1 0.2" euler="3 0 0"/>
  <geom name="rock" type="mesh" mesh="small" pos="2 -1 1" material="paint"/>
  <geom name="hills" type="hfield" hfield="hills" pos="2 0 -0.6"/>
  <geom name="ghost" size="0.3" pos="1.5 0 1.6" rgba="1 1 1 0"/>
  <body name="post" pos="0 0.3 1.2"/>
  <body name="crate" pos="2 1 1"><freejoint/><geom name="core" size="0.01"/>
    <geom name="crate" type="box" size="0.2 0.4 0.3" pos="0.1 0 0.1" euler="0 5 0"/></body>
  <body name="head" pos="0 0 1"><freejoint/><inertial pos="0 0 0" mass="1" diaginertia="1 1 1"/>
    <site name="spare" pos="1 1 1"/><site name="eye" pos="0.1 0 0" euler="0 3 0"/>
    <camera name="wide" pos="0 0.013 0.117" xyaxes="0 -1 0 0 0 1" fovy="70" resolution="12 10"/>
    <camera name="real" xyaxes="0 -1 0 0 0 1" sensorsize="0.012 0.01" focal="0.007 0.007" resolution="12 10"/></body>"""
SOLID = """<flexcomp name="jelly" type="grid" dim="3" count="2 2 2" spacing="1 1 1" pos="2 0 1.5">
  <edge equality="true"/></flexcomp>"""
# For each field: whose row to change, and how.
EDITS = {
    "geom_size": ("wall", lambda x: x * 1.5),
    "geom_pos": ("crate", lambda x: x - 0.2),
    "geom_quat": ("crate", lambda x: TURN),
    "geom_dataid": ("rock", lambda x: 1),
    "geom_rgba": ("crate", lambda x: 0),
    "geom_matid": ("wall", lambda x: 1),
    "mat_rgba": (0, lambda x: 0),
    "geom_type": ("crate", lambda x: 4),
    "geom_bodyid": ("crate", lambda x: 3),
    "geom_group": ("crate", lambda x: 3),
    "body_pos": ("post", lambda x: x + 0.2),
    "body_quat": ("post", lambda x: TURN),
    "body_parentid": ("head", lambda x: 1),
    "body_mocapid": ("head", lambda x: -2),
    "body_jntnum": ("head", lambda x: 0),
    "site_pos": ("eye", lambda x: x + 0.2),
    "site_quat": ("eye", lambda x: TURN),
    "site_bodyid": ("eye", lambda x: 2),
    "cam_pos": ("real", lambda x: x + 0.2),
    "cam_quat": ("real", lambda x: rotations.multiply(torch.tensor(TURN), torch.tensor(x)).numpy()),
    "cam_bodyid": ("real", lambda x: 2),
    "cam_mode": ("real", lambda x: 1),
    "cam_fovy": ("wide", lambda x: 50),
    "cam_intrinsic": ("real", lambda x: (0.008, 0.006, 0.001, -0.0005)),
    "cam_sensorsize": ("real", lambda x: 2 * x),
    "cam_resolution": ("real", lambda x: 2 * x),
    "cam_projection": ("real", lambda x: 1),
    "cam_distortion": ("real", lambda x: 0.1),
    "hfield_data": (slice(None), lambda x: 1 - x),
    "hfield_size": (0, lambda x: x * (2, 1, 1, 1)),
    "mesh_vert": (3, lambda x: 2 * x),
    "mesh_face": (3, lambda x: x[::-1]),
    "flex_radius": (0, lambda x: 2 * x),
    "flex_group": (0, lambda x: 3),
    "flex_elem": (slice(None), lambda x: x[::-1]),
    "flex_shell": (slice(None), lambda x: x[::-1]),
}
# Those have tests of their own.
SAME_FRAME = [name for name, field in FIELDS.items() if not field.owner and name != "flexvert_xpos"]
PLACED_ONCE = ["geom_xpos", "geom_xmat", "geom_xquat"]


@cache
def room(extra=""):
    # MuJoCo Warp takes no flex beside a height field.
    return model_of(ROOM.replace('type="hfield" hfield="hills"', 'size="0.1"') + extra if extra else ROOM, ASSETS)


def edited(name, model=None):
    model, (row, change) = copy.copy(model or room()), EDITS[name]
    if isinstance(row, str):
        row = getattr(model, name.partition("_")[0].replace("cam", "camera"))(row).id
    getattr(model, name)[row] = change(getattr(model, name)[row].copy())
    return model


def sensors(scene):
    options = {"max_distance": 9, "allow_approximate": APPROXIMATE, "outputs": ["range"]}
    lens = torchray.Pinhole.from_fov(width=12, height=10, horizontal_deg=80)
    eyes = [(Mount.from_site("eye", pos=(0, 0.1, 0)), lens), (Mount("post"), lens)]
    eyes += [(Mount.from_camera(name), torchray.Pinhole.from_camera(scene, name)) for name in ("wide", "real")]
    return [torchray.DepthCamera(scene, *eye, **options) for eye in eyes]


def readings(cameras, state):
    return torch.cat([camera(state.copy())["range"] for camera in cameras], 1)


def afresh(model):
    return readings(sensors(torchray.Scene.from_mujoco(model)), state_from([data_at(model, model.qpos0)]))[0]


@cache
def expected(name=None):
    return afresh(edited(name) if name else room())


def assert_reads(actual, wanted, backend):
    # Its height fields may have no sides.
    assert ((actual - wanted).abs() > 1e-4).float().mean() <= (0.01 if backend.endswith("native") else 0)


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.parametrize("backend", [*BACKENDS[:3], pytest.param(BACKENDS[3], marks=pytest.mark.slow)])
def test_each_field_is_as_the_table_says(backend, name):
    model = room(SOLID if name.startswith("flex") else "")
    if not hasattr(model, name):
        pytest.skip("this MuJoCo has no such field")
    simulator, values = simulate(backend, model), getattr(edited(name, model), name)
    if verdict(name, backend) == FIXED:
        with pytest.raises(ValueError, match=r"asset data|read-only"):
            simulator.write(name, 1, values)
        return
    source = simulator.create()
    if name.startswith("flex") and backend.endswith("native"):
        with pytest.raises(UnsupportedError, match="'jelly' is a flex"):
            sensors(source.scene)
        return
    cameras = sensors(source.scene)
    source.poses()
    if (envs := simulator.write(name, 1, values)) is None:
        pytest.skip("this MuJoCo Warp has no such field")
    if verdict(name, backend) == REFUSED:
        for _ in range(2):
            with pytest.raises(UnsupportedError, match=f"^{name} of "):
                source.poses()
        return
    assert verdict(name, backend) == FOLLOWED
    assert ((expected(name) - expected()).abs() > 1e-3).float().mean() > 0.01
    for env, actual in enumerate(readings(cameras, source.poses())):
        assert_reads(actual, expected(name) if env in envs else expected(), backend)
    assert len(source.scene.variables.geoms) <= 1


def test_every_field_is_classified_tested_and_documented():
    assert [
        name for name in dir(room()) if name.startswith(followed.GEOMETRIC) and not followed.is_classified(name)
    ] == []
    assert set(FIELDS) == {*EDITS, *SAME_FRAME, *PLACED_ONCE, "flexvert_xpos"}
    assert followed.split("fields")[1] == followed.fields_table(), "run python -m tests.followed"


@pytest.mark.parametrize("backend", BACKENDS[:3])
def test_static_geoms_are_where_the_simulator_places_them(backend):
    simulator, moved = simulate(backend, room()), copy.copy(room())
    source = simulator.create()
    cameras = sensors(source.scene)
    moved.geom("wall").pos[0], moved.geom("wall").quat = 4, about("z", 170)
    data = data_at(moved, moved.qpos0)
    for name in ("geom_pos", "geom_quat"):
        simulator.write(name, 1, getattr(moved, name))
    for name in (name for name in PLACED_ONCE if hasattr(data, name)):
        simulator.write(name, 2, getattr(data, name))
    changed = 2 if verdict("geom_xpos", backend) == FOLLOWED else 1
    for env, actual in enumerate(readings(cameras, source.poses())):
        close(actual, afresh(moved) if env == changed else expected(), 1e-4)


def test_a_geom_in_its_bodys_own_or_inertial_frame_stays_there():
    extra = (
        '<body name="lump" pos="1 1 2"><freejoint/><geom name="lump" type="box" size=".3 .2 .1" pos="0 0 .1"/></body>'
    )
    datas = simulate("mujoco", menagerie(extra), 4).datas
    backend = torchray.backends.create("mujoco", data=datas)
    datas[0].model.geom("marker").pos[0] = 0.5
    datas[1].model.body("lump").ipos[0], datas[1].model.body("lump").iquat = 0.4, TURN
    datas[2].model.geom("marker").pos[0], datas[2].model.geom("marker").sameframe = 0.5, 0
    datas[3].model.body("lump").sameframe = 1
    assert_sees_as_mujoco(backend, datas)


def test_models_that_differ_from_the_start_share_a_bank():
    def variant(scale, peak):
        assets = ASSETS.replace('name="small"', f'name="small" scale="{scale} 1 1"').replace("2 3 1", f"2 {peak} 1")
        return model_of(ROOM + f'<body name="pole" pos="3 {scale - 1} 1"><geom size="0.4"/></body>', assets)

    models = [variant(*each) for each in ((1, 3), (2, 3), (1, 9), (2, 9))]
    models[3].geom("ghost").rgba[3] = 1
    datas = [mujoco.MjData(model) for model in models]
    backend = torchray.backends.create("mujoco", data=datas)
    cameras, scene = sensors(backend.scene), backend.scene
    assert (len(scene.meshes), len(scene.fields), len(scene.variables.geoms)) == (3, 2, 4)
    for _ in range(2):
        state = backend.poses()
        close(readings(cameras, state), torch.stack([afresh(model) for model in models]), 1e-4)
        close(state["body_pos"], np.stack([data.xpos for data in datas]))
        models[2].hfield_size[0, 2] = 1.2
    with pytest.raises(UnsupportedError, match="environments 0 and 4 differ in nbody"):
        torchray.backends.create("mujoco", data=[*datas, mujoco.MjData(room())])


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_edits_to_a_shared_model_are_followed_again_and_again(compiled):
    model = copy.copy(room())
    backend = torchray.backends.create("mujoco", data=[mujoco.MjData(model) for _ in range(2)])
    steps = [
        torch.compile(camera, backend="aot_eager", fullgraph=True) if compiled else camera
        for camera in sensors(backend.scene)[::3]
    ]
    close(readings(steps, backend.poses()), expected()[::3], 1e-4)
    for _ in range(2):
        for name in ("geom_size", "site_pos", "cam_pos", "cam_intrinsic", "hfield_data"):
            getattr(model, name)[:] = getattr(edited(name, model), name)
        close(readings(steps, backend.poses()), afresh(model)[::3], 1e-4)


@pytest.mark.parametrize("backend", BACKENDS[:3])
def test_what_no_sensor_can_tell_stops_nothing_and_makes_nothing_variable(backend):
    simulator = simulate(backend, room())
    source = simulator.create()
    lidar = torchray.Lidar(
        source.scene.select(geoms=["wall"]), Mount("head"), torchray.patterns.Beams(0.0, 0.0), max_distance=9
    )
    for name in ("geom_type", "cam_mode", "cam_sensorsize", "mesh_vert", "hfield_size"):
        if verdict(name, backend) != FIXED:
            simulator.write(name, 1, getattr(edited(name), name))
    simulator.write("geom_rgba", 1, room().geom_rgba * (0.1, 0.2, 0.3, 0.5))
    simulator.write("geom_matid", 1, [0, 0, 0, -1, 0, 0])
    close(lidar(source.poses())["range"], 4)
    assert source.scene.variables.geoms == ()
    cameras = sensors(source.scene)
    with pytest.raises(UnsupportedError, match="differs from that of the model"):
        source.poses(*cameras)


@pytest.mark.parametrize("backend", BACKENDS[:3])
def test_a_hidden_geom_that_shows_is_refused_unless_it_was_named(backend):
    simulator, shown = simulate(backend, room()), copy.copy(room())
    plain, told = simulator.create(), simulator.create(variable_geoms=["ghost"])
    cameras = [sensors(source.scene) for source in (plain, told)]
    shown.geom("ghost").rgba[3] = 1
    simulator.write("geom_rgba", 1, shown.geom_rgba)
    close(readings(cameras[1], told.poses()), torch.stack([expected(), afresh(shown), expected()]), 1e-4)
    with pytest.raises(UnsupportedError, match=r"geom 'ghost' had an alpha of 0.*variable_geoms"):
        plain.poses()


def test_a_variants_empty_slot_is_hidden():
    simulator, kinds = simulate("mjbatch", room()), room().geom_type.copy()
    source = simulator.create()
    cameras, kinds[room().geom("crate").id] = sensors(source.scene), mujoco.mjtGeom.mjGEOM_NONE
    simulator.write("geom_type", 1, kinds)
    close(readings(cameras, source.poses())[:2], torch.stack([expected(), expected("geom_rgba")]), 1e-4)


def test_a_field_that_mjbatch_holds_in_single_precision_is_followed():
    simulator = simulate("mjbatch", room())
    simulator.batch.expand("geom_size", np.float32)[1] = edited("geom_size").geom_size
    source = simulator.create()
    close(readings(sensors(source.scene), source.poses())[1], expected("geom_size"), 1e-4)


def test_one_vertex_of_a_large_mesh_is_noticed_in_turn():
    model = model_of(
        '<geom type="mesh" mesh="ball"/>', '<asset><mesh name="ball" builtin="sphere" params="2"/></asset>'
    )
    backend = torchray.backends.create("mujoco", data=mujoco.MjData(model))
    cast = torchray.RayCast(backend.scene, max_distance=1)
    model.mesh_vert[-1] *= 2
    with pytest.raises(UnsupportedError, match="mesh_vert of mesh 0"):
        [backend.poses(cast) for _ in range(model.nmeshvert // 16 + 1)]


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda parts: pickle.loads(pickle.dumps(parts))])
def test_a_copy_follows_the_copied_models(twin_of):
    model = edited("site_pos")
    datas = [mujoco.MjData(model), mujoco.MjData(model), mujoco.MjData(copy.copy(room()))]
    backend = torchray.backends.create("mujoco", data=datas)
    cameras = sensors(backend.scene)
    before = readings(cameras, backend.poses())
    twin_datas, twin, twin_cameras = twin_of((datas, backend, cameras))
    twin_datas[2].model.geom("wall").size[0], twin_datas[2].model.site("eye").pos[0] = 1, 0.7
    close(readings(twin_cameras, twin.poses()), torch.stack([afresh(data.model) for data in twin_datas]), 1e-4)
    close(readings(cameras, backend.poses()), before, 0)


def unwaiting(*per_world):
    """A backend that treats the CPU as it does a GPU, after the calls that wait."""
    simulator = simulate("mujoco_warp", room())
    for name in per_world:
        simulator.expand(name)
    source = simulator.create()
    source.watcher.waits, cameras = False, sensors(source.scene)
    for _ in range(warp_arrays.WAITED_CALLS):
        source.poses()
    return simulator, source, cameras


@pytest.mark.parametrize("name", ["geom_pos", "geom_rgba", "site_pos", "cam_fovy", "body_pos"])
@pytest.mark.parametrize("expanded", [True, False])
def test_without_waiting_what_commonly_varies_is_never_late(name, expanded):
    simulator, source, cameras = unwaiting(*[name] * expanded)
    simulator.write(name, 1, getattr(edited(name), name))
    for _ in range(2):
        close(readings(cameras, source.poses())[1], expected(name), 1e-4)
    assert not source.scene.static[list(source.scene.variables.geoms)].any()


def test_without_waiting_a_change_that_is_noticed_late_is_named():
    simulator, source, cameras = unwaiting("geom_size")
    simulator.write("geom_size", 1, edited("geom_size").geom_size)
    source.poses()
    with pytest.raises(UnsupportedError, match=r"geom_size of geom 'wall' has changed.*does not wait"):
        source.poses()
    close(readings(cameras, source.poses())[1], expected("geom_size"), 1e-4)


def test_comparing_reads_nothing_from_the_device_and_copies_no_array():
    simulator = simulate("mujoco_warp", room(), envs=200)
    simulator.expand("geom_size")
    watcher = simulator.create().watcher
    baseline = watcher.follower.baseline
    with HostReads() as reads, Ops() as ops:
        baseline.spans(watcher.read, baseline.ids.keys() - {"hfield_data"})
    assert not reads.seen
    assert not ops.data_dependent()
    assert max(ops.allocated) < simulator.expand("geom_size").nbytes / 10


def test_rotations_from_matrices():
    quat = torch.cat([torch.eye(4), rotations.normalise(torch.randn(50, 4))])
    close((rotations.from_matrix(rotations.matrix(quat)) * quat).sum(-1).abs(), 1)


def test_the_elevation_of_a_height_field_is_followed_in_mujoco_warp():
    simulator, raised = simulate("mujoco_warp", room()), copy.copy(room())
    source = simulator.create()
    raised.hfield_size[0, 2] = 1.3
    simulator.write("hfield_size", 0, raised.hfield_size)
    state = source.poses()
    close(readings(sensors(source.scene), state), afresh(raised), 1e-4)
