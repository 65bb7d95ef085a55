"""What needs a process of its own: imports, other compile targets, and the command line."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SLOW = pytest.mark.slow
CAST = """
import torch, torchray
from tensordict import TensorDict
scene = torchray.Scene.from_arrays([torchray.HeightField(torch.zeros(3, 3), half_size=(1, 1))], pos=[(0, 0, -2)])
def distance(rays=1, **options):
    state = TensorDict(origins=torch.zeros(1, rays, 3), directions=-torch.eye(3)[2].expand(1, rays, 3), batch_size=[1])
    return torchray.RayCast(scene, max_distance=9, **options)(state)["distance"][0, 0].item()
"""


def python(*arguments, timeout=400, **environment):
    kept = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment = kept | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels"), *sys.path])} | environment
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


@pytest.mark.slow
def test_importing_and_casting_print_nothing_and_a_fork_can_cast():
    script = """
import os, sys
assert not {"warp", "mujoco"} & set(sys.modules)
torch.set_num_threads(2)
assert distance(5000) == 2
if hasattr(os, "fork"):
    if not os.fork():
        os._exit(int(distance(5000) != 2))
    assert os.wait()[1] == 0
"""
    done = python("-W", "ignore:This process:DeprecationWarning", "-c", CAST + script)
    assert done.stdout + done.stderr == ""


@pytest.mark.slow
def test_the_triton_path_needs_neither_warp_nor_mujoco():
    pytest.importorskip("triton", reason="Triton is not installed on this platform")
    blocked = "import sys; sys.modules['warp'] = sys.modules['mujoco'] = None"
    assert python("-c", blocked + CAST + "print(distance(kernel='triton'))", TRITON_INTERPRET="1").stdout == "2.0\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "option", ["--cpu-flags=-target-cpu haswell", "--cpu-flags=", "--bounds-checks"], ids=["avx2", "sse2", "debug"]
)
def test_the_cpu_kernel_is_right_when_built_another_way(option):
    if "haswell" in option and platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("AVX2 needs an x86 processor")
    names = (
        "geometry_cases precision random_scenes build ops variables multihop ray_order inconsistent_tensors odd_batches"
        " sensor_inputs worlds shortcuts"
    )
    files = [f"tests/test_{name}.py" for name in names.split()]
    chosen = "(warp and not opcheck) or threads or unordered or crowded or (large_scenes and cpu-10)"
    chosen += " or each_environments_own_heights or (shared_pattern and 187)"
    assert " passed" in python("-m", "pytest", "-qx", "-p", "no:cacheprovider", option, "-k", chosen, *files).stdout


@pytest.mark.parametrize(
    ("capability", "names"),
    [
        ("90", ["place", "mounts", "sort", "cast"]),
        pytest.param("90", ["cast ids", "cast jitter", "cast variables"], marks=SLOW),
        pytest.param("90", ["cast jitter variables", "cast ids jitter variables"], marks=SLOW),
        pytest.param("80", ["cast", "cast jitter variables", "cast ids variables"], marks=SLOW),
        pytest.param("90", ["cull", "refit geoms", "refit surface"], marks=SLOW),
        pytest.param(
            "80", ["thin", "farthest", "voxels, dropout", "map tops", "map sums", "map rays", "map cells"], marks=SLOW
        ),
    ],
)
def test_triton_compiles_for_ampere_and_hopper_without_spills(capability, names):
    pytest.importorskip("triton", reason="Triton is not installed on this platform")
    kernels = json.loads(python("-m", "tests.compile_triton", capability, "--only", *names).stdout)
    for name, usage in zip(names, kernels.values(), strict=True):
        assert (usage["stack"], usage["local"]) == (0, 0), name
        if name.startswith("cast"):
            assert usage["reg"] <= (72, 88, 96)[("ids" in name) + ("jitter" in name)], name
            # More would mean that a lane's words are spread over other lanes.
            assert (usage["shared"], usage["shuffles"]) == (0, 1), name
            assert usage["wide_loads"] >= 25, name


@pytest.mark.slow
def test_a_compile_is_announced_and_a_cached_kernel_is_not(tmp_path):
    pytest.importorskip("triton", reason="Triton is not installed on this platform")
    said = [python("-m", "tests.compile_triton", "90", "--only", "cast", TRITON_CACHE_DIR=tmp_path) for _ in range(2)]
    assert [done.stderr.count("torchray is compiling") for done in said] == [1, 0]
