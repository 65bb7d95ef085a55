"""The noise of real sensors, as sequences of stages."""

import math

import torch

from torchray.nn.holes import Dropout, EdgeHoles
from torchray.nn.noise import Quantize, StereoNoise
from torchray.nn.stereo import LateralJitter, StereoShadows


def d435(
    *,
    edge_threshold: float = 0.15,
    edge_holes: float = 0.5,
    dropout: float = 0.005,
    shadows: bool = True,
    jitter: float = 0.25,
) -> torch.nn.Sequential:
    """A RealSense D435 matching at 848 x 480, for depth in metres at any resolution.

    The stereo error follows the camera's figures. How often returns are lost depends on light and surfaces, so
    the options are starting points, not measurements. `jitter` is in pixels of the image that it is given.
    """
    focal_length = 848 / 2 / math.tan(math.radians(87 / 2))
    return torch.nn.Sequential(
        # Shadows first, since a lost return casts none. Jitter after the holes, since it would make edges of a slope.
        *[StereoShadows(0.05, optional=True)] * bool(shadows),
        EdgeHoles(edge_threshold, probability=edge_holes),
        *[LateralJitter(jitter)] * bool(jitter),
        StereoNoise(focal_length=focal_length, baseline=0.05, sigma=0.08, max_disparity=126),
        Dropout(dropout),
        Quantize(0.001),
    )
