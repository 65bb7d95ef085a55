"""Every entry of the report is exercised where it is exact, and refused where it is not."""

import numpy as np
import pytest

import torchray
from tests.conftest import Kernel
from tests.helpers import CUBE_FACES, CUBE_VERTICES, DOWN, FLOOR, X, cast, close, floats, posed, scene_of
from tests.test_channel import relay_heights
from tests.test_frames import at_height, pipeline_of
from tests.test_processes import python
from torchray import HeightField, Mesh, Scene, UnsupportedError
from torchray.commands import doctor
from torchray.contract import CAPABILITIES, Capabilities, Capability, Support
from torchray_cli import main

SDF = '<geom name="blob" type="sdf" mesh="m"/>', '<asset><mesh name="m" vertex="0 0 0 1 0 0 0 1 0 0 0 1"/></asset>'
CLOTH = """<flexcomp name="cloth" type="grid" dim="2" count="2 2 1" spacing="1 1 1" pos="0 0 1">
  <edge equality="true"/></flexcomp>"""


def world(**options):
    shapes = ["sphere", Mesh(CUBE_VERTICES, CUBE_FACES), HeightField(np.ones((2, 2)), half_size=(1, 1)), "box"]
    pos = [(3, 0, 0), (0, 4, 0), (0, 0, -6), (0, 0, 7)]
    return Scene.from_arrays(shapes, size=[1, None, None, (1, 1, 1)], pos=pos, body=[1, 0, 0, 0], **options)


def probe(kernel, scene, direction, output="distance"):
    """Body 1 is a metre further on in the second environment."""
    return cast(kernel, scene, (0, 0, 0), direction, posed([(0, 0, 0), X]))[output][:, 0]


def with_new_heights(kernel, scene):
    scene.set_heights(2, np.full((2, 2), 3))
    return probe(kernel, scene, DOWN)


def with_new_sizes(kernel, scene):
    scene.set_geom(3, size=[(1, 1, 2), (1, 1, 3)])
    return probe(kernel, scene, (0, 0, 1))


def with_own_heights(kernel, scene):
    scene.set_heights(2, np.full((2, 2), 3), rows=[1])
    return probe(kernel, scene, DOWN)


def with_own_vertices(kernel, scene):
    scene.set_vertices(1, np.stack([2 * CUBE_VERTICES, CUBE_VERTICES]))
    return probe(kernel, scene, (0, 1, 0))


def with_a_cloth(kernel, scene):
    cloth = scene_of(CLOTH).with_variables(num_envs=2, vertices="cloth")
    return cast(kernel, cloth, (0.1, 0, 3), DOWN, posed(np.zeros((2, 4, 3))))["distance"]


def in_one_row(kernel, scene):
    tracer = torchray.Tracer(scene, num_envs=2, num_rays=1, max_distance=9).to(kernel.device)
    return tracer.trace(*floats([[(0, 0, 0)], [DOWN]]).to(kernel.device), rows=[1])["distance"][:, 0]


def frames_lie_in_their_slot(kernel, scene):
    ring = torchray.FrameRing(pipeline_of().to(kernel.device), slots=1)
    with ring.produce(at_height(1, kernel.device)) as frame:
        first = frame["height"]
    ring.produce(at_height(2, kernel.device))
    assert first.device.type == kernel.device
    return first


EXERCISES = {
    "native_geometry": (lambda k, s: probe(k, s, (3, 0.6, 0))[0], 2.1330),
    "pose_sync": (lambda k, s: probe(k, s, X), [2, 3]),
    "static_map": (lambda k, s: probe(k, s, (0, 1, 0)), 3),
    "per_env_rays": (lambda k, s: probe(k, s, [[X], [DOWN]]), [2, 5]),
    "rigid_mesh": (lambda k, s: probe(k, s, (0.1, 1, 0)), 3 * 1.01**0.5),
    "hfield": (lambda k, s: probe(k, s, DOWN), 5),
    "dynamic_hfield": (with_new_heights, 3),
    "geom_id": (lambda k, s: probe(k, s, DOWN, "geom_id"), 2),
    "body_id": (lambda k, s: probe(k, s, X, "body_id"), 1),
    "normal": (lambda k, s: probe(k, s, X, "normal"), (-1, 0, 0)),
    "selected_rows": (in_one_row, [9, 5]),
    "device_output": (frames_lie_in_their_slot, 2),
    "same_process_zero_copy": (frames_lie_in_their_slot, 2),
    "cuda_ipc": (lambda k, s: relay_heights(k.device), [1, 2, 3, 4, 5]),
    "per_env_geometry_size": (with_new_sizes, [5, 4]),
    "per_env_hfield": (with_own_heights, [5, 3]),
    "deformable_mesh": (with_own_vertices, [2, 3]),
    "flex": (with_a_cloth, 2),
}


@pytest.mark.parametrize("name", CAPABILITIES)
def test_what_is_exact_works(device, name):
    scene = world().with_variables(num_envs=2, geoms=[3], heights=[2], vertices=[1])
    report = torchray.capabilities(scene, device=device)
    if (name, device) == ("raycast.cuda_ipc", "cpu"):
        with pytest.raises(UnsupportedError, match="cuda_ipc is unsupported: it needs a CUDA device"):
            report.require(name)
        return
    assert report[name].support is Support.EXACT
    exercise, expected = EXERCISES[name.removeprefix("raycast.")]
    close(exercise(Kernel("auto", device), scene), expected, 1e-3)


def on_a_proxy(*outputs):
    return torchray.RayCast(world(proxy=True), max_distance=9, outputs=outputs, allow_approximate=CAPABILITIES)


@pytest.mark.parametrize(
    ("name", "scene", "attempt"),
    [
        ("native_geometry", lambda: scene_of(FLOOR + SDF[0], SDF[1]), lambda s: torchray.RayCast(s, max_distance=1)),
        ("geom_id", lambda: world(proxy=True), lambda s: on_a_proxy("geom_id")),
        ("body_id", lambda: world(proxy=True), lambda s: on_a_proxy("body_id")),
        ("dynamic_hfield", world, lambda s: s.set_heights(2, np.eye(2))),
        ("per_env_hfield", world, lambda s: s.set_heights(2, np.eye(2), rows=[0])),
        ("deformable_mesh", world, lambda s: s.set_vertices(1, CUBE_VERTICES)),
        ("flex", lambda: scene_of(CLOTH), lambda s: torchray.RayCast(s, max_distance=1)),
        ("per_env_geometry_size", world, lambda s: s.set_geom(0, size=(1, 1, 1))),
    ],
)
def test_what_is_unsupported_is_refused(name, scene, attempt):
    assert torchray.capabilities(scene())[f"raycast.{name}"].support is Support.UNSUPPORTED
    with pytest.raises(UnsupportedError):
        attempt(scene())


@pytest.mark.parametrize(("kernel_name", "support"), [("auto", "unsupported"), ("reference", "unknown")])
@pytest.mark.parametrize("name", CAPABILITIES)
def test_another_device_passes_nothing(name, kernel_name, support):
    with pytest.raises(UnsupportedError, match=f"on mps, {name} is {support}"):
        torchray.capabilities(world(), device="mps", kernel=kernel_name).require(name, allow_approximate=CAPABILITIES)


def test_an_approximation_passes_only_by_name():
    allowed = ["raycast.native_geometry"]
    with pytest.raises(UnsupportedError, match=r"native_geometry is approximate.*allow_approximate"):
        torchray.HeightScan(world(proxy=True), torchray.Mount(1), [(0, 0)], max_distance=9)
    with pytest.raises(UnsupportedError, match="normal is approximate"):
        torchray.RayCast(world(proxy=True), max_distance=9, outputs=["normal"], allow_approximate=allowed)
    scan = torchray.HeightScan(
        world(proxy=True), torchray.Mount(1), [(0, 0)], max_distance=9, allow_approximate=allowed
    )
    close(scan(posed([(0, 0, 0)]))["height"], 5)


def test_what_a_backend_leaves_out_is_unknown():
    report = Capabilities({"raycast.hfield": Capability(Support.EXACT, "tested")}, backend="mine", device="cpu")
    report.require("raycast.hfield")
    assert [entry.support for entry in report.values()].count(Support.UNKNOWN) == len(CAPABILITIES) - 1
    with pytest.raises(torchray.TorchrayError, match="got 'hfield'"):
        report.require("hfield")


@pytest.mark.slow
def test_the_contract_needs_no_backend():
    script = """
import sys
sys.modules.update(dict.fromkeys(["warp", "triton", "mujoco"]))
from torchray.contract import Capabilities, Caster, Frame
print(len(Capabilities({}, backend="none", device="cpu")))"""
    assert python("-c", script).stdout == f"{len(CAPABILITIES)}\n"


def test_the_doctor_passes_a_sound_kernel_and_fails_a_wrong_one(capsys, monkeypatch):
    assert main(["doctor"]) == 0
    assert "raycast.cuda_ipc" in capsys.readouterr().out
    sound = doctor._cast

    def off_by_a_centimetre(scene, state, device, kernel):
        hits = sound(scene, state, device, kernel)
        return hits.set("distance", hits["distance"] + 0.01 * (kernel == "auto") * (hits["geom_id"] == 3))

    monkeypatch.setattr(doctor, "_cast", off_by_a_centimetre)
    assert main(["doctor"]) == 1
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize("absent", ["compiler", "headers"])
def test_the_doctor_names_what_triton_needs_and_cannot_find(absent, tmp_path, capsys, monkeypatch):
    if absent == "compiler":
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
    else:
        monkeypatch.setattr(doctor.sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    assert not doctor.check("cpu", "triton")
    said = capsys.readouterr().out
    assert ("no gcc or clang" in said, "Python.h" in said) == (absent == "compiler", absent == "headers")
