"""`torch.ops.torchray.cast` and `cast_into`. Importing this registers them."""

from torchray.ops.arguments import OUTPUTS, Arguments, check_call, check_range, result_kind
from torchray.ops.kernels import KERNEL_DEVICES, KERNELS, kernel_for
from torchray.ops.library import check_geometry

__all__ = [
    "KERNELS",
    "KERNEL_DEVICES",
    "OUTPUTS",
    "Arguments",
    "check_call",
    "check_geometry",
    "check_range",
    "kernel_for",
    "result_kind",
]
