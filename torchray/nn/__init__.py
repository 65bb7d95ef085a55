"""Stages: modules on plain tensors, environments first. They know no scene."""

from torchray.nn.holes import BlindMargins, Dropout, EdgeHoles, Patches
from torchray.nn.image import Crop, GaussianBlur, Resize
from torchray.nn.noise import Quantize, RangeNoise, StereoNoise
from torchray.nn.presets import d435
from torchray.nn.timing import Freeze, History, Latency
from torchray.nn.values import Flatten, Normalize

__all__ = [
    "BlindMargins",
    "Crop",
    "Dropout",
    "EdgeHoles",
    "Flatten",
    "Freeze",
    "GaussianBlur",
    "History",
    "Latency",
    "Normalize",
    "Patches",
    "Quantize",
    "RangeNoise",
    "Resize",
    "StereoNoise",
    "d435",
]
