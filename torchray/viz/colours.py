"""One colour scale for every picture: near is bright, far is dark, and no return is grey."""

import numpy as np

from torchray.checks import Array

SCALE = np.array([(252, 246, 177), (248, 160, 60), (205, 62, 76), (110, 30, 110), (25, 14, 66)])
NO_RETURN = (190, 196, 204)
AXES = ((225, 30, 30), (20, 160, 50), (30, 90, 240))
# A flat reading is shown as flat, and not as its rounding errors.
MIN_SPAN = 0.05


def limits(values: Array) -> tuple[float, float]:
    """Of the values that are not NaN."""
    known = values[~np.isnan(values)]
    low, high = (float(known.min()), float(known.max())) if known.size else (0.0, 1.0)
    return low, max(high, low + MIN_SPAN)


def coloured(values: Array, low: float, high: float) -> Array:
    """Bytes [..., 3]. NaN is no return."""
    stops = np.linspace(low, high, len(SCALE))
    colours = np.stack([np.interp(values, stops, channel) for channel in SCALE.T], -1)
    return np.where(np.isnan(values)[..., None], NO_RETURN, colours).astype(np.uint8)
