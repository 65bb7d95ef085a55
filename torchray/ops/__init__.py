"""`torch.ops.torchray.cast` and `cast_into`. Importing this registers them."""

from torchray.ops.arguments import OUTPUTS, Arguments, check_call, check_range, result_kind
from torchray.ops.library import CAPTURED, cast, check_geometry

__all__ = [
    "CAPTURED",
    "OUTPUTS",
    "Arguments",
    "cast",
    "check_call",
    "check_geometry",
    "check_range",
    "result_kind",
]
