"""The registry, and pose sync from the host."""

import copy
import importlib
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
    backend = backends.create("mujoco", data=datas, variable_geoms=["held[0-4]", "fixed4"])
    for name in ("held0", "held1", "held2", "held3", "held4", "fixed4"):
        datas[1].model.geom(name).size *= 0.6
    assert_sees_as_mujoco(backend, datas)
    with pytest.raises(TorchrayError, match="environments 0 and 1 differ in geom_size"):
        backends.create("mujoco", data=datas, variable_geoms=["fixed4"])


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
        ("sizes", "size"),
        ("one buffer", "ownership"),
    ],
)
def test_the_scenarios_catch_a_faulty_adapter(fault, caught_by):
    class Faulty(Engine):
        def __init__(self, num_envs):
            super().__init__(num_envs)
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
                self.backend._kinematics = lambda model, data: None
            if fault == "one buffer":
                poses, state = self.backend.poses, self.backend.poses()
                self.backend.poses = lambda *modules: state.update_(poses()).copy()
            if fault == "sizes":
                self.resize = lambda *arguments: None

    with pytest.raises(AssertionError, match="expected"):
        conformance.check(Faulty, caught_by)
