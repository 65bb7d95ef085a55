"""Builds the tensors that `layout` describes. It needs NumPy alone."""

from torchray_kernels.build.geoms import encode_geoms, moving_list, oval, static_tree
from torchray_kernels.build.surfaces import Field, Surfaces, encode_surfaces, tighter_turn
from torchray_kernels.build.variants import Template, field_template, mesh_template, own_tree

__all__ = [
    "Field",
    "Surfaces",
    "Template",
    "encode_geoms",
    "encode_surfaces",
    "field_template",
    "mesh_template",
    "moving_list",
    "oval",
    "own_tree",
    "static_tree",
    "tighter_turn",
]
