import os
from typing import NamedTuple

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption("--cpu-flags", help="compile the CPU kernel with these flags in place of -march=native")
    parser.addoption("--bounds-checks", action="store_true", help="compile the CPU kernel in Warp's debug mode")


def pytest_configure(config):
    if config.getoption("cpu_flags") is not None or config.getoption("bounds_checks"):
        import warp

        warp.config.cpu_compiler_flags = config.getoption("cpu_flags")
        warp.config.mode = "debug" if config.getoption("bounds_checks") else "release"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Triton's interpreter takes seconds a cast, so by default it runs only the tests of the kernels themselves."""
    for item in items:
        on_interpreter = getattr(item, "callspec", None) and item.callspec.params.get("kernel") == "interpreter"
        if on_interpreter and item.path.stem not in ("test_geometry_cases", "test_sensor_inputs"):
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.interpreted)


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
        if torch.cuda.is_available():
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
