"""The registry, and pose sync from the host."""

import copy
import importlib
import pickle
import subprocess
import sys

import mujoco
import numpy as np
import pytest
import torch

import torchray
from tests.helpers import assert_sees_as_mujoco, close, data_at, menagerie, scattered_qpos
from tests.simulators.mujoco import Engine
from torchray import TorchrayError, UnsupportedError, backends
from torchray.backends import conformance


def stepped(model, envs=3):
    datas = [data_at(model, qpos) for qpos in scattered_qpos(model, envs)]
    for env, data in enumerate(datas):
        data.qvel[:], data.mocap_pos[:, 0] = 3, 2 - env
        mujoco.mj_step(model, data, 5)
    return datas


def hide(package, monkeypatch):
    for name in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, name, None)


def test_mujoco_gives_the_poses_of_this_step(device):
    model = menagerie()
    datas = stepped(model)
    expected = [copy.copy(data) for data in datas]
    for data in expected:
        mujoco.mj_kinematics(model, data)
    assert_sees_as_mujoco(backends.create("mujoco", data=datas, device=device), expected)


def test_one_mjdata_is_one_environment():
    (data,) = stepped(menagerie(), 1)
    assert_sees_as_mujoco(backends.create("mujoco", data=data), [data])


def test_mjbatch_gives_the_poses_of_this_step_and_leaves_the_physics_alone():
    mjbatch = pytest.importorskip("mjbatch", reason="mjbatch is not installed")
    model = menagerie()
    watched, alone = (mjbatch.Batch(model, 3, num_threads=1) for _ in range(2))
    backend = backends.create("mjbatch", batch=watched)
    for batch in (watched, alone):
        batch.bind("qpos")[:], batch.bind("qvel")[:] = scattered_qpos(model, 3), 3
    for _ in range(3):
        watched.step(nstep=2), alone.step(nstep=2)
        assert_sees_as_mujoco(backend, [data_at(model, qpos) for qpos in alone.bind("qpos")])
    assert np.array_equal(watched.bind("qpos"), alone.bind("qpos"))


def test_a_state_is_the_callers_to_keep_or_to_change():
    simulator, states = Engine(1), []
    for height in (1, 2, 3):
        simulator.place(0, "probe", (0, 0, height))
        states.append(simulator.backend.poses())
    close(torch.stack(states)["body_pos"][:, 0, simulator.backend.scene.body_id("probe"), 2], [1, 2, 3])
    states[-1].zero_()
    close(simulator.backend.poses()["body_quat"], (1, 0, 0, 0))


def test_poses_must_be_written_and_not_returned():
    backend = backends.create("mujoco", data=stepped(menagerie()))
    backend.read_poses = lambda bodies, out: np.ones_like(out)
    with pytest.raises(TorchrayError, match="must fill `out`"):
        backend.poses()


@pytest.mark.cuda
def test_a_step_uploads_once_from_pinned_memory():
    backend = backends.create("mujoco", data=stepped(menagerie()), device="cuda")
    backend.poses()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        backend.poses()
        torch.cuda.synchronize()
    uploads = [event.name for event in profile.events() if "HtoD" in event.name]
    assert len(uploads) == 1
    assert "Pinned" in uploads[0]


def test_sizes_follow_each_environments_model():
    datas = [data_at(model, model.qpos0) for model in (menagerie(), menagerie())]
    backend = backends.create("mujoco", data=datas, variable_geoms=["fixed4"])
    for name in ("held0", "held1", "held2", "held3", "held4", "fixed4"):
        datas[1].model.geom(name).size *= 0.6
    assert_sees_as_mujoco(backend, datas)
    assert_sees_as_mujoco(backends.create("mujoco", data=datas), datas)


def test_a_subclass_follows_sizes_and_keeps_a_users_until_they_change():
    class Lift(backends.HostBackend):
        radius = 1

        def read_poses(self, bodies, out):
            out[:] = 0, 0, 5, 1, 0, 0, 0

        def read_sizes(self, geoms, out):
            out[:] = self.radius, 0, 0

    scene = torchray.Scene.from_arrays(["sphere"], size=[(0.5, 0, 0)], body_names=["world", "cabin"])
    backend = Lift(scene.with_variables(num_envs=2, geoms=[0]), num_envs=2)
    scan = torchray.HeightScan(backend.scene, torchray.Mount("cabin"), [(0, 0)], max_distance=9)
    close(scan(backend.poses())["height"], 4)
    backend.scene.set_geom(0, rows=[1], size=(2, 0, 0))
    close(scan(backend.poses())["height"][:, 0], [4, 3])
    backend.radius = 3
    close(scan(backend.poses())["height"], 2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copied_mujoco_simulator_and_its_sensor_follow_the_copy(duplicate):
    first = Engine(1)
    seen = first.backend.scene.select(bodies=["block"])
    scan = torchray.HeightScan(seen, torchray.Mount("world", pos=(-5, 5, 3)), [(0, 0)], max_distance=5)
    its_scan, second = duplicate((scan, first))
    second.place(0, "block", (-5, 5, 1))
    second.resize(0, "block_geom", (1, 1, 1))
    close(its_scan(second.backend.poses())["height"], 1)
    close(scan(first.backend.poses())["height"], 2.5)


def test_a_change_that_a_plain_scenes_sensor_would_miss_is_refused():
    simulator = Engine(1)
    model, backend = simulator.datas[0].model, backends.create("mujoco", data=simulator.datas)
    scan = torchray.HeightScan(torchray.Scene.from_mujoco(model), torchray.Mount("probe"), [(0, 0)], max_distance=5)
    backend.poses(scan)
    model.geom("floor").type = mujoco.mjtGeom.mjGEOM_ELLIPSOID
    with pytest.raises(UnsupportedError, match="geom_type"):
        backend.poses(scan)


def test_a_simulator_without_the_optional_hooks_skips_their_scenarios():
    class Plain(Engine):
        copied = conformance.Simulator.copied

        def __init__(self, num_envs, *, origins=None):
            super().__init__(num_envs)

    assert all("the Simulator" in conformance.check(Plain, name) for name in list(conformance.SCENARIOS)[-4:])


def test_a_configuration_names_its_backend():
    backend = backends.create({"backend": "mujoco", "variable_geoms": ["tip"]}, data=stepped(menagerie()))
    assert backend.num_envs == 3
    assert backend.capabilities["raycast.per_env_geometry_size"].support == "exact"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mujoko", {}, "must be one of 'mujoco'"),
        ({"name": "mujoco"}, {}, "needs the key 'backend'"),
        ("Newton", {}, "use the backend 'tensors'"),
        ("mujoco", {"model": None, "data": None}, "takes data, variable_geoms, device"),
        ("mujoco", {"data": []}, "data must be an MjData"),
    ],
)
def test_mistakes_are_named(name, options, message):
    with pytest.raises(TorchrayError, match=message):
        backends.create(name, **options)


def test_another_package_joins_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "lift_sim.py").write_text(
        "import torchray\n"
        "class Lift(torchray.backends.HostBackend):\n"
        "    def __init__(self, *, height):\n"
        "        scene = torchray.Scene.from_arrays(['plane'], body_names=['world', 'cabin'])\n"
        "        super().__init__(scene, num_envs=2)\n"
        "        self.height = height\n"
        "    def read_poses(self, bodies, out):\n"
        "        out[:] = 0, 0, self.height, 1, 0, 0, 0\n"
    )
    info = tmp_path / "lift_sim-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: lift-sim\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[torchray.backends]\nlift = lift_sim:Lift\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "lift" in backends.names()
    backend = backends.create("lift", height=1.5)
    scan = torchray.HeightScan(backend.scene, torchray.Mount("cabin"), [(0, 0)], max_distance=5)
    close(scan(backend.poses(scan))["height"], 1.5)


@pytest.mark.parametrize(
    ("name", "options", "module", "command"),
    [
        ("mjbatch", ["batch"], "mjbatch", "pip install mjbatch-uni"),
        ("mujoco_warp", ["mj_model", "model", "data"], "mujoco_warp", "pip install mujoco-warp"),
        ("motrix", ["model", "data"], "motrixsim", "pip install motrixsim"),
        ("drake", ["plant", "context"], "pydrake", "pip install drake"),
    ],
)
def test_a_missing_simulator_gives_its_command(name, options, module, command, monkeypatch):
    hide(module, monkeypatch)
    with pytest.raises(UnsupportedError, match=command):
        backends.create(name, **dict.fromkeys(options))


@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("mjlab", "mjlab"),
        ("unisim", "unisim-core"),
        ("unilab", "unilab"),
        ("rsl_rl", "rsl-rl-lib"),
        ("torchrl", "torchrl"),
    ],
)
def test_a_missing_framework_gives_its_command(name, package, monkeypatch):
    hide(name, monkeypatch)
    monkeypatch.delitem(sys.modules, f"torchray.integrations.{name}", raising=False)
    with pytest.raises(UnsupportedError, match=f"pip install {package}$"):
        importlib.import_module(f"torchray.integrations.{name}")


@pytest.mark.slow
def test_no_simulator_or_framework_is_imported_with_torchray():
    names = (
        "mujoco warp mujoco_warp mjbatch motrixsim pydrake trimesh mjlab unisim unilab rsl_rl torchrl viser matplotlib"
    )
    code = f"import sys, torchray; torchray.backends.names(); print(set(sys.modules) & set({names.split()}))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("fault", "caught_by"),
    [
        ("stale", "freshness"),
        ("stale", "reset"),
        ("xyzw", "sweep"),
        ("inverted", "tilt"),
        ("rolled", "tilt"),
        ("swapped", "tilt"),
        ("first row", "independence"),
        ("resize", "size"),
        ("one buffer", "ownership"),
        ("move_body", "moved static body"),
        ("swap_mesh", "swapped mesh"),
        ("move_site", "moved mount"),
        ("not copied", "copied simulator"),
    ],
)
def test_the_scenarios_catch_a_faulty_adapter(fault, caught_by):
    class Faulty(Engine):
        def __init__(self, num_envs, world=conformance.WORLD):
            super().__init__(num_envs, world=world)
            read = self.backend.read_poses

            def misread(bodies, out):
                read(bodies, out)
                out[:] = {
                    "xyzw": out[..., [0, 1, 2, 4, 5, 6, 3]],
                    "inverted": out * (1, 1, 1, 1, -1, -1, -1),
                    "rolled": out * (1, 1, 1, 1, -1, 1, 1),
                    "swapped": out[..., [0, 1, 2, 3, 5, 4, 6]],
                    "first row": out[:1],
                }.get(fault, out)

            self.backend.read_poses = misread
            if fault == "stale":
                self.backend._kinematics = lambda: np.array(
                    [[*data.xpos.flat, *data.xquat.flat] for data in self.datas]
                )
            if fault == "one buffer":
                poses, state = self.backend.poses, self.backend.poses()
                self.backend.poses = lambda *modules: state.update_(poses()).copy()
            if fault in ("resize", "move_body", "swap_mesh", "move_site"):
                setattr(self, fault, lambda *arguments: None)
            if fault == "not copied":
                self.copied = lambda: copy.deepcopy(self, {id(self.backend): self.backend})

    with pytest.raises(AssertionError, match="expected"):
        conformance.check(Faulty, caught_by)
