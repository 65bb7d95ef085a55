import os
from typing import NamedTuple

import pytest
import torch

from benchmarks.gpu import stand_in_for_warp
from tests import interpreter

# With and without ids, variable geoms and jitter.
MOST_VARIANTS = 8


def pytest_addoption(parser):
    parser.addoption("--ptx", action="store_true", help="in place of Triton's interpreter, run what it compiles")
    parser.addoption("--cpu-flags", help="compile the CPU kernel with these flags in place of -march=native")
    parser.addoption("--bounds-checks", action="store_true", help="compile the CPU kernel in Warp's debug mode")


def pytest_configure(config):
    # Before anything imports Triton.
    if config.getoption("ptx"):
        from tests.ptx import emulator

        emulator.install()
    elif not torch.cuda.is_available():
        interpreter.install()
    stand_in_for_warp()
    if config.getoption("cpu_flags") is not None or config.getoption("bounds_checks"):
        import warp

        warp.config.cpu_compiler_flags = config.getoption("cpu_flags")
        warp.config.mode = "debug" if config.getoption("bounds_checks") else "release"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Triton's interpreter takes seconds a cast, so by default it runs only two files of tests."""
    for item in items:
        if getattr(item, "callspec", None) and item.callspec.params.get("kernel") == "interpreter":
            item.add_marker(pytest.mark.triton)
        quick = config.getoption("ptx") or item.path.stem in ("test_geometry_cases", "test_sensor_inputs")
        if item.get_closest_marker("triton") and not quick:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def few_variants(request):
    """Each variant of the cast takes a GPU's user, or its tests, many seconds to compile."""
    yield
    if request.config.getoption("ptx"):
        from tests.ptx import emulator

        assert len(emulator.variants["cast"]) <= MOST_VARIANTS


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


class Kernel(NamedTuple):
    name: str
    device: str


@pytest.fixture(params=["warp", "reference", "interpreter", pytest.param("cuda", marks=pytest.mark.cuda)])
def kernel(request):
    if request.param == "interpreter":
        pytest.importorskip("triton", reason="Triton is not installed on this platform")
        if torch.cuda.is_available() and not request.config.getoption("ptx"):
            pytest.skip("Triton compiles for the GPU here, so its interpreter is off")
        return Kernel("triton", "cpu")
    return Kernel("auto", "cuda") if request.param == "cuda" else Kernel(request.param, "cpu")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def g1():
    if not os.environ.get("TORCHRAY_G1"):
        pytest.skip("set TORCHRAY_G1 to the path of the Unitree G1's MJCF file")
    return os.environ["TORCHRAY_G1"]


@pytest.fixture(autouse=True)
def fresh_seed_and_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()
