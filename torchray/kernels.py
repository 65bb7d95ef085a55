"""The choice of kernel. Each is imported when it first runs."""

import importlib
from functools import cache
from typing import Any

from torchray import checks
from torchray.errors import UnsupportedError

KERNELS = ("auto", "warp", "triton", "reference")
KERNEL_DEVICES = {"warp": ("cpu",), "triton": ("cpu", "cuda"), "reference": ("cpu", "cuda")}


def kernel_for(name: str, device: str) -> str:
    return name if name != "auto" else "triton" if device == "cuda" else "warp"


@cache
def load_kernel(name: str, device: str) -> Any:
    """The module that has its `trace`, `refit_geoms` and `refit_surface`."""
    name = kernel_for(checks.choice("kernel", name, KERNELS), device)
    if device not in KERNEL_DEVICES[name]:
        raise UnsupportedError(f"the {name} kernel does not run on {device}; torchray casts on cpu and cuda")
    try:
        module = importlib.import_module(f"torchray_kernels.{name}")
    except ModuleNotFoundError as error:
        package = "warp-lang" if error.name == "warp" else error.name
        raise UnsupportedError(f"casting on {device} needs {error.name}: pip install {package}") from error
    if name == "triton" and device == "cpu" and not module.INTERPRETED:
        raise UnsupportedError(
            "the triton kernel runs on the cpu only if TRITON_INTERPRET=1 is set before Python starts"
        )
    return module
