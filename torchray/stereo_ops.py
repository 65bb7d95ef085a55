"""The private ops behind stereo shadows and jitter. `torchray_kernels.reference.stereo` describes them."""

import importlib
import importlib.util
from typing import Any

import torch
from torch import Tensor

from torchray.kernels import load_kernel
from torchray.module import differentiated
from torchray_kernels.reference import stereo as twins

_library = torch.library.Library("torchray", "FRAGMENT")
_PACKAGES = {"cpu": "warp", "cuda": "triton"}
_DEVICES = tuple(device for device, package in _PACKAGES.items() if importlib.util.find_spec(package))


def _define(name: str, numbers: str) -> Any:
    def run(value: Tensor, valid: Tensor, given: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        module = importlib.import_module(f"{load_kernel(rest[-1], value.device.type).__name__}.stereo")
        images = (x.contiguous().view(-1, *x.shape[-2:]) for x in (value, valid, given))
        return tuple(x.view(value.shape) for x in getattr(module, name)(*images, *rest[:-1]))

    def fake(value: Tensor, valid: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        return value.new_empty(value.shape), valid.new_empty(valid.shape)

    _library.define(f"_{name}(Tensor value, Tensor valid, Tensor given, {numbers}, str kernel) -> (Tensor, Tensor)")
    _library.impl(f"_{name}", run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"torchray::_{name}", fake, lib=_library)
    return getattr(torch.ops.torchray, f"_{name}").default


_shadow = _define("shadow", "float scale, float first, float nearest, float fill")
_jitter = _define("jitter", "int[] limits, float fill")


def _in_torch(value: Tensor, kernel: str) -> bool:
    """Also for one environment, so that a pipeline's trials at construction compile nothing."""
    if kernel != "auto":
        return kernel == "reference"
    return len(value) < 2 or value.dtype != torch.float32 or value.device.type not in _DEVICES or differentiated(value)


def shadow(value: Tensor, valid: Tensor, depth: Tensor, *numbers: float, kernel: str = "auto") -> Any:
    given: Any = value, valid, depth.detach(), *numbers
    return twins.shadow(*given) if _in_torch(value, kernel) else _shadow(*given, kernel)


def jitter(
    value: Tensor, valid: Tensor, bits: Tensor, limits: tuple[int, ...], fill: float, kernel: str = "auto"
) -> Any:
    given = value, valid, bits, limits, fill
    return twins.jitter(*given) if _in_torch(value, kernel) else _jitter(*given, kernel)
