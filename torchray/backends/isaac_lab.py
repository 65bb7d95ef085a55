"""The two mistakes that Isaac Lab's pose tensors invite."""

import sys
from typing import Any

import torch

from torchray.errors import TorchrayError

_MATH = ("isaaclab.utils.math", "omni.isaac.lab.utils.math")


def check_source(source: Any, quat_order: str, width: int) -> None:
    """Its tensors bear no mark, so this holds wherever it has been imported."""
    math = next((sys.modules[name] for name in _MATH if name in sys.modules), None)
    if math is None:
        return
    if not callable(source):
        raise TorchrayError(
            "Isaac Lab refreshes its poses only when they are asked for, so this tensor would stand still; "
            "give source a function, such as lambda: robot.data.body_state_w"
        )
    zero = torch.zeros(1, device="cpu")
    order = "wxyz" if math.quat_from_euler_xyz(zero, zero, zero)[0, 0] else "xyzw"
    # Under a wxyz version, PhysX's own views are still xyzw. They are 7 wide.
    if quat_order != order and (order == "xyzw" or width == 13):
        raise TorchrayError(
            f"this Isaac Lab's quaternions are {order}; give them as they are, with quat_order={order!r}"
        )
