"""Seeing what a sensor does: a check of its mount, a picture of it in its scene, plots of readings, and PLY files."""

from torchray.viz.mount_check import MountWarning, check_mount
from torchray.viz.plots import plot_depth, plot_heights, plot_points, plot_range
from torchray.viz.ply import save_ply
from torchray.viz.sheet import snapshot

__all__ = [
    "MountWarning",
    "check_mount",
    "plot_depth",
    "plot_heights",
    "plot_points",
    "plot_range",
    "save_ply",
    "snapshot",
]
