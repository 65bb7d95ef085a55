"""What users give `set_geom`, `set_heights` and `set_vertices`: its shapes, and the values that are usable."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchray.errors import TorchrayError
from torchray.scene.description import SIZES, Description
from torchray_kernels import layout

_ONE = slice(layout.VALUE_SURFACE, layout.VALUE_VISIBLE)
COLUMNS = {
    "size": slice(layout.VALUE_SIZE, layout.VALUE_POS),
    "pos": slice(layout.VALUE_POS, layout.VALUE_QUAT),
    "quat": slice(layout.VALUE_QUAT, layout.VALUE_SURFACE),
    "surface": _ONE,
    "mesh": _ONE,
    "field": _ONE,
    "visible": slice(layout.VALUE_VISIBLE, layout.VALUE_SHOWN),
    "shown": slice(layout.VALUE_SHOWN, layout.VALUE_WORDS),
}
_DTYPES = {"mesh": torch.int64, "field": torch.int64, "visible": torch.bool}
LENGTHS = f"must be finite, in metres, and at most {layout.MAX_LENGTH:g}"
KINDS_WITH = {"size": tuple(SIZES), "mesh": ("mesh",), "field": ("hfield",)}


def surface_of(scene: Description, geom: int, numbers: str) -> Any:
    """The surface whose "heights" or "vertices" are to change."""
    surface = scene.flexes.get(geom, scene.surface[geom])
    if surface is None or (scene.kind[geom] == "hfield") != (numbers == "heights"):
        owners = "a height field has" if numbers == "heights" else "a mesh or a flex has"
        raise TorchrayError(f"geom {scene.label(geom)} is a {scene.kind[geom]}; only {owners} {numbers}")
    return surface


def tensor(name: str, value: Any, dtype: torch.dtype) -> Tensor:
    try:
        # torch takes no array that runs backwards, and warns of one that is read-only.
        given = torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value).detach()
    except (TypeError, ValueError, RuntimeError):
        example = ", such as an index into scene.meshes or scene.fields" * (dtype == torch.int64)
        if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
            example = " in one tensor, as torch.stack makes"
        raise TorchrayError(f"{name} must hold numbers{example}; got {value!r:.200}") from None
    wrong = given.is_complex() or given.is_floating_point() > dtype.is_floating_point
    if wrong or (dtype == torch.bool) != (given.dtype == torch.bool):
        raise TorchrayError(f"{name} must be {dtype}; got {given.dtype}")
    return given.to(dtype)


def fit(name: str, value: Any, rows: Tensor, scene: Description, geoms: tuple[int, ...]) -> Tensor:
    """As floats [rows or 1, geoms or 1, columns], on the device of `rows`."""
    given, count = tensor(name, value, _DTYPES.get(name, torch.float32)), len(geoms)
    width = COLUMNS[name].stop - COLUMNS[name].start
    tail = (width,) if width > 1 else ()
    lead, fits = given.shape[: given.dim() - len(tail)], given.shape[given.dim() - len(tail) :] == tail
    uneven = name == "size" and given.shape == (3,) and given.is_cpu and len(set(given.tolist()) - {0}) > 1
    if uneven and any(scene.kind[geom] == "sphere" for geom in geoms):
        raise TorchrayError("a sphere's size is (radius, 0, 0); for a radius per row give the shape [rows, 3]")
    # A single axis is that of the geoms, unless there is one geom.
    shape = (1, 1) if not lead else tuple(lead) if len(lead) > 1 else (1, lead[0]) if count > 1 else (lead[0], 1)
    if not fits or len(shape) > 2 or shape[0] not in (1, len(rows)) or shape[1] not in (1, count):
        each = "every environment" if rows.dtype == torch.bool else "each selected id"
        geoms_axis = [count] * (count > 1)
        raise TorchrayError(
            f"{name} must have the shape {[len(rows), *geoms_axis, *tail]}, a row for {each}, or "
            f"{[*geoms_axis, *tail]} for all rows alike; got {list(given.shape)}"
        )
    return given.to(rows.device, torch.float32).reshape(*shape, width)


def judge(name: str, values: Tensor, scene: Description, slots: Tensor) -> tuple[Tensor, str]:
    """Where the kernels would not hide the geom, and the rule."""
    if name == "size":
        usable, rule = _usable_sizes(values, slots), "sizes are finite and positive"
    elif name == "pos":
        usable, rule = (
            _sum(values.abs()) <= layout.MAX_LENGTH,
            f"positions are finite, in metres, up to {layout.MAX_LENGTH:g}",
        )
    elif name == "quat":
        square = _sum(values.square())
        usable, rule = (square > layout.TINY) & (square < layout.HUGE), "a quaternion is finite and not zero"
    else:
        count, what = (len(scene.meshes), "meshes") if name == "mesh" else (len(scene.fields), "fields")
        usable, rule = (values[..., 0] >= 0) & (values[..., 0] < count), f"the scene has {count} {what}"
    return usable, rule


def check(name: str, values: Tensor, scene: Description, geoms: tuple[int, ...], usable: Tensor, rule: str) -> None:
    if not usable.all():
        row, column = (~usable).nonzero()[0].tolist()
        bad, geom = values.expand(*usable.shape, -1)[row, column].tolist(), geoms[column]
        shown = bad if len(bad) > 1 else int(bad[0])
        raise TorchrayError(f"the {scene.kind[geom]} {scene.label(geom)} cannot take {name}={shown}; {rule}")


def _sum(values: Tensor) -> Tensor:
    """`sum` is slow along a short last axis."""
    first, *rest = values.unbind(-1)
    return sum(rest, first)


def _usable_sizes(size: Tensor, slots: Tensor) -> Tensor:
    kind, terms = slots[:, layout.GEOM_KIND], slots[:, layout.SLOT_TERMS : layout.GEOM_CENTRE]
    x, y, z = size.unbind(-1)
    usable = (kind != layout.CAPSULE) | (y >= 0)
    for bits in terms.unbind(1):
        half = x.where(bits & 1 != 0, 0) + y.where(bits & 2 != 0, 0) + z.where(bits & 4 != 0, 0)
        usable &= (half >= layout.MIN_SIZE) & (half <= layout.MAX_LENGTH)
    return torch.where(kind == layout.PLANE, (x >= 0) & (y >= 0), usable)


def check_lengths(name: str, values: Tensor) -> None:
    if values.numel() and not all(abs(end) <= layout.MAX_LENGTH for end in values.aminmax()):
        raise TorchrayError(f"{name} {LENGTHS}")
