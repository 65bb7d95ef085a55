"""Stages: what becomes of a reading on its way to the policy. They know no scene."""

from torchray.clock import State, Tick
from torchray.nn.branch import Branch, PerSensor
from torchray.nn.elevation import ElevationMap
from torchray.nn.holes import BlindMargins, Dropout, EdgeHoles, Patches, WeakReturns
from torchray.nn.image import Crop, GaussianBlur, Resize
from torchray.nn.join import Join
from torchray.nn.noise import DriftingBias, Quantize, RangeNoise, StereoNoise
from torchray.nn.points import CropBox, Points
from torchray.nn.presets import d435
from torchray.nn.sampling import SamplePoints, Voxels
from torchray.nn.stage import Stage
from torchray.nn.stereo import LateralJitter, StereoShadows
from torchray.nn.timing import Freeze, History, Latency
from torchray.nn.values import Flatten, Normalize
from torchray.reading import Description, Reading

__all__ = [
    "BlindMargins",
    "Branch",
    "Crop",
    "CropBox",
    "Description",
    "DriftingBias",
    "Dropout",
    "EdgeHoles",
    "ElevationMap",
    "Flatten",
    "Freeze",
    "GaussianBlur",
    "History",
    "Join",
    "Latency",
    "LateralJitter",
    "Normalize",
    "Patches",
    "PerSensor",
    "Points",
    "Quantize",
    "RangeNoise",
    "Reading",
    "Resize",
    "SamplePoints",
    "Stage",
    "State",
    "StereoNoise",
    "StereoShadows",
    "Tick",
    "Voxels",
    "WeakReturns",
    "d435",
]
