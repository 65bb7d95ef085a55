"""Descriptions from plain arrays."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchray import checks, limits
from torchray.checks import Array
from torchray.errors import TorchrayError
from torchray.scene.description import KINDS, SIZES, Description
from torchray.scene.surfaces import HeightField, Mesh, lengths
from torchray_kernels.layout import MIN_SIZE


def describe_arrays(
    shapes: Sequence[str | Mesh | HeightField],
    size: Any,
    pos: Any,
    quat: Any,
    body: Any,
    group: Any,
    geom_names: Sequence[str] | None,
    body_names: Sequence[str] | None,
    body_parent: Any,
    meshes: Sequence[Mesh],
    fields: Sequence[HeightField],
    proxy: bool,
) -> Description:
    if isinstance(shapes, str | Mesh | HeightField):
        raise TorchrayError("shapes must be a list with one entry per geom; put a single shape in a list")
    if not all(isinstance(mesh, Mesh) for mesh in meshes):
        raise TorchrayError("meshes must be a list of torchray.Mesh; height fields go in fields=")
    if not all(isinstance(field, HeightField) for field in fields):
        raise TorchrayError("fields must be a list of torchray.HeightField; meshes go in meshes=")
    for name, bank in (("meshes", meshes), ("fields", fields)):
        if len(set(bank)) < len(bank):
            raise TorchrayError(f"{name} lists one object twice, which would shift the indices after it")
    n = len(shapes)
    limits.check("the scene", n, "geoms")
    kind = tuple(_kind_of(shape) for shape in shapes)
    owner = np.zeros(n, int) if body is None else checks.array("body", body, (n,), integer=True)
    if body_names is not None:
        bodies = len(body_names)
        if bodies and body_names[0] != "world":
            raise TorchrayError(f"body 0 never moves, so body_names must start with 'world'; got {body_names[0]!r}")
    else:
        bodies = int(owner.max(initial=0)) + 1 if body_parent is None else len(body_parent)
    limits.check("the scene", bodies, "bodies")
    if not bodies or ((owner < 0) | (owner >= bodies)).any():
        raise TorchrayError(
            f"body must index the {bodies} bodies, with the world at 0; got {np.unique(owner).tolist()}"
        )
    parent = np.zeros(bodies, int)
    if body_parent is not None:
        parent[1:] = checks.array("body_parent", body_parent, (bodies,), integer=True)[1:]
    if ((parent < 0) | (parent >= np.arange(bodies)))[1:].any():
        raise TorchrayError(f"body_parent must list every parent before its children; got {parent.tolist()}")
    identity = np.array([[1.0, 0, 0, 0]])
    return Description(
        kind=kind,
        size=_sizes(kind, size),
        pos=np.zeros((n, 3)) if pos is None else lengths("pos", pos, (n, 3)),
        quat=identity.repeat(n, 0) if quat is None else checks.unit_quaternions("quat", quat, (n, 4)),
        body=owner,
        group=np.zeros(n, int) if group is None else checks.array("group", group, (n,), integer=True),
        surface=tuple(None if isinstance(shape, str) else shape for shape in shapes),
        geom_names=_names("geom_names", [""] * n if geom_names is None else geom_names, n),
        body_names=_names("body_names", ["world"] + [""] * (bodies - 1) if body_names is None else body_names, bodies),
        body_parent=parent,
        body_static=np.arange(bodies) == 0,
        body_pos=np.zeros((bodies, 3)),
        body_quat=identity.repeat(bodies, 0),
        meshes=tuple(dict.fromkeys([*meshes, *(shape for shape in shapes if isinstance(shape, Mesh))])),
        fields=tuple(fields),
        proxy=bool(proxy),
    )


def _kind_of(shape: Any) -> str:
    if isinstance(shape, Mesh | HeightField):
        return "mesh" if isinstance(shape, Mesh) else "hfield"
    if isinstance(shape, str) and shape in set(KINDS) - set(SIZES):
        raise TorchrayError(f"in place of the word {shape!r}, put the torchray.Mesh or torchray.HeightField itself")
    return checks.choice("a shape that is no Mesh or HeightField", shape, SIZES)


def _sizes(kinds: tuple[str, ...], size: Any) -> Array:
    """Rows may be ragged: each needs only as many numbers as its shape reads."""
    rows = [None] * len(kinds) if size is None else size
    if len(rows) != len(kinds):
        raise TorchrayError(f"size must have one row for each of the {len(kinds)} geoms; got {len(rows)}")
    sizes = np.zeros((len(kinds), 3))
    for geom, (kind, row) in enumerate(zip(kinds, rows, strict=True)):
        if kind not in SIZES or (kind == "plane" and row is None):
            continue
        needed = len(SIZES[kind])
        given = lengths(f"size[{geom}]", [] if row is None else [row] if np.ndim(row) == 0 else row, ("n",))
        if len(given) < needed or (given[:needed] < (0 if kind == "plane" else MIN_SIZE)).any():
            raise TorchrayError(
                f"size[{geom}] must be the {kind}'s positive ({', '.join(SIZES[kind])}); got {given.tolist()}"
            )
        sizes[geom, :needed] = given[:needed]
    return sizes


def _names(argument: str, names: Sequence[str], count: int) -> tuple[str, ...]:
    if isinstance(names, str) or len(names) != count or not all(isinstance(name, str) for name in names):
        raise TorchrayError(f"{argument} must be a list of {count} strings; got {names!r:.200}")
    repeated = [name for name, times in Counter(names).items() if name and times > 1]
    if repeated:
        raise TorchrayError(f"{argument} has {repeated[0]!r} more than once; names must be unique or empty")
    return tuple(map(str, names))
