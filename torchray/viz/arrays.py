"""Sensors' outputs as the NumPy arrays that plots and files take."""

from typing import Any

import numpy as np
from torch import Tensor

from torchray.checks import Array
from torchray.errors import TorchrayError


def numbers(name: str, values: Any) -> Array:
    try:
        return np.array(values.detach().cpu().float().numpy() if isinstance(values, Tensor) else values, np.float32)
    except (TypeError, ValueError):
        raise TorchrayError(f"{name} must be a tensor or an array of numbers; got {values!r:.80}") from None


def measurements(name: str, values: Any, valid: Any, shapes: dict[int, str]) -> Array:
    """A copy with NaN where it is invalid. `shapes` describes each number of axes that is allowed."""
    array = numbers(name, values)
    if array.ndim not in shapes or not array.size:
        hint = "; pick one environment" if array.ndim > max(shapes) else ""
        raise TorchrayError(f"{name} must have the shape {' or '.join(shapes.values())}; got {list(array.shape)}{hint}")
    mask = np.isfinite(array) if valid is None else numbers("valid", valid) != 0
    if mask.shape != array.shape:
        raise TorchrayError(f"valid must have the shape of {name}, {list(array.shape)}; got {list(mask.shape)}")
    return np.where(mask & np.isfinite(array), array, np.nan)


def cloud(points: Any, valid: Any, labels: Any = None) -> Array:
    """The valid and finite points [n, 3], from a LiDAR's or scan's [..., 3] or a camera's [..., 3, H, W].

    Their labels, if given, are a fourth column.
    """
    array, mask = numbers("points", points), None if valid is None else numbers("valid", valid) != 0
    # A camera's mask has an axis of channels, so it tells an image three pixels wide from a list of points.
    is_image = array.shape[-1:] != (3,) if mask is None else mask.ndim == array.ndim
    if is_image and array.shape[-3:-2] == (3,):
        array = np.moveaxis(array, -3, -1)[..., None, :, :, :]
    if array.shape[-1:] != (3,):
        raise TorchrayError(f"points must have the shape [..., 3] or [..., 3, H, W]; got {list(array.shape)}")
    kept = np.isfinite(array).all(-1)
    if mask is not None and mask.shape != kept.shape:
        raise TorchrayError(f"valid must have the shape {list(kept.shape)}, to fit the points; got {list(mask.shape)}")
    if labels is not None:
        marks = numbers("labels", labels)
        if marks.shape != kept.shape:
            raise TorchrayError(
                f"labels must have the shape {list(kept.shape)}, as a mask has; got {list(marks.shape)}"
            )
        array = np.concatenate([array, marks[..., None]], -1)
    chosen: Array = array[kept if mask is None else kept & mask]
    return chosen
