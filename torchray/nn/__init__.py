"""Stages: what becomes of a reading on its way to the policy. They know no scene."""

from torchray.clock import State, Tick
from torchray.nn.flow import Branch
from torchray.nn.holes import BlindMargins, Dropout, EdgeHoles, Patches, WeakReturns
from torchray.nn.image import Crop, GaussianBlur, Resize
from torchray.nn.noise import DriftingBias, Quantize, RangeNoise, StereoNoise
from torchray.nn.presets import d435
from torchray.nn.stage import Stage
from torchray.nn.stereo import LateralJitter, StereoShadows
from torchray.nn.timing import Freeze, History, Latency
from torchray.nn.values import Flatten, Normalize
from torchray.reading import Description, Reading

__all__ = [
    "BlindMargins",
    "Branch",
    "Crop",
    "Description",
    "DriftingBias",
    "Dropout",
    "EdgeHoles",
    "Flatten",
    "Freeze",
    "GaussianBlur",
    "History",
    "Latency",
    "LateralJitter",
    "Normalize",
    "Patches",
    "Quantize",
    "RangeNoise",
    "Reading",
    "Resize",
    "Stage",
    "State",
    "StereoNoise",
    "StereoShadows",
    "Tick",
    "WeakReturns",
    "d435",
]
