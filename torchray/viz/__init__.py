"""Seeing what a sensor does: a check of its mount, a picture of it in its scene, plots of readings, and PLY files."""

from torchray.viz.mount_check import MountWarning, check_mount
from torchray.viz.plots import plot_depth, plot_elevation, plot_heights, plot_points, plot_range, plot_voxels
from torchray.viz.ply import save_ply
from torchray.viz.sheet import snapshot

__all__ = [
    "MountWarning",
    "check_mount",
    "plot_depth",
    "plot_elevation",
    "plot_heights",
    "plot_points",
    "plot_range",
    "plot_voxels",
    "save_ply",
    "snapshot",
]
