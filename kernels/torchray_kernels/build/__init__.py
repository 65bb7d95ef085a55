"""Builds the tensors that `layout` describes. It needs NumPy alone."""

from torchray_kernels.build.geoms import encode_geoms, static_tree
from torchray_kernels.build.surfaces import Surfaces, encode_field, encode_surfaces, tighter_turn

__all__ = ["Surfaces", "encode_field", "encode_geoms", "encode_surfaces", "static_tree", "tighter_turn"]
