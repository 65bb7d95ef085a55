"""Descriptions from the geoms and bodies of a file. A geom has no scale, so each stretch of a mesh is a copy."""

from typing import Any

import numpy as np
import torch

from torchray import limits, rotations
from torchray.assets.graph import Body, Geom, Shape, unique
from torchray.assets.triangles import transformed
from torchray.checks import Array
from torchray.errors import TorchrayError
from torchray.files import progress
from torchray.scene.description import SIZES, Description
from torchray.scene.surfaces import HeightField, Mesh
from torchray_kernels.layout import MIN_SIZE

# Files round their rotations. Stretches that agree to this many digits, which is the kernels' precision, are one.
DIGITS = 6
# A mesh that lies further from its origin than this, and than it is wide, is centred before it becomes float32.
FAR = 100.0
_CORNERS = np.array([[x, y, z] for x in (-1, 1) for y in (-1, 1) for z in (-1, 1)], float)
_SIDES = np.array([[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]])
_CUBE = Shape("mesh", triangles=(_CORNERS, _SIDES[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)))


def describe_file(geoms: list[Geom], bodies: list[Body], *, static: bool = False) -> Description:
    """If `static`, all geoms are the world's."""
    bodies, owner = bodies[: 1 if static else None], np.array([0 if static else geom.body for geom in geoms])
    placed, body_placed = (np.array([part.matrix for part in parts]) for parts in (geoms, bodies))
    for parts, matrices in ((geoms, placed), (bodies, body_placed)):
        for bad in np.flatnonzero(~np.isfinite(matrices).all((1, 2))):
            raise TorchrayError(f"the transform of {parts[bad].name!r:.200} is not finite, or has a zero quaternion")
    body_turn, body_pos = _polar(body_placed[:, :3, :3])[0], body_placed[:, :3, 3]
    back = body_turn[owner].swapaxes(1, 2)
    turns, stretches = _polar(back @ placed[:, :3, :3])
    pos = np.einsum("nij,nj->ni", back, placed[:, :3, 3] - body_pos[owner])
    kinds, sizes = [geom.shape.kind for geom in geoms], np.zeros((len(geoms), 3))
    surfaces: list[Mesh | HeightField | None] = [None] * len(geoms)
    copies: dict[tuple[Shape, bytes], tuple[Array, list[int]]] = {}
    for index, geom in enumerate(progress(geoms, "geoms")):
        shape, stretch = geom.shape, stretches[index]
        if shape.kind == "box" and not _is_diagonal(stretch):
            shape, stretch, kinds[index] = _CUBE, stretch * shape.size, "mesh"
        if shape.triangles is not None:
            copies.setdefault((shape, _rounded(stretch)), (stretch, []))[1].append(index)
        elif shape.heights is not None:
            x, y, z = stretch.diagonal()
            surfaces[index] = HeightField(shape.heights * z, half_size=(shape.size[0] * x, shape.size[1] * y))
        elif shape.kind in SIZES:
            if min(shape.size) < 0:
                raise TorchrayError(f"the size of {geom.name!r:.200} is negative")
            kinds[index], sizes[index], axes = _primitive(shape, stretch)
            turns[index] = turns[index] @ axes
    shown: list[Any] = [shape.triangles for shape, _ in copies]
    limits.check("with a copy of a mesh for each of its scales, it", sum(len(part[1]) for part in shown), "triangles")
    limits.check("with a copy of a mesh for each of its scales, it", sum(len(part[0]) for part in shown), "vertices")
    for ((shape, _), (stretch, users)), part in progress(list(zip(copies.items(), shown, strict=True)), "meshes"):
        vertices, faces = transformed(part[0], part[1], stretch)
        low, high = vertices.min(0), vertices.max(0)
        centre = (low + high) / 2 * (np.abs(low + high).max() / 2 > max(FAR, (high - low).max()))
        mesh = Mesh(vertices - centre, faces, name=shape.name)
        pos[users] += turns[users] @ centre
        for index in users:
            surfaces[index] = mesh
    return Description(
        kind=tuple(kinds),
        size=sizes,
        pos=pos,
        quat=_quaternions(turns),
        body=owner,
        group=np.zeros(len(geoms), int),
        surface=tuple(surfaces),
        geom_names=tuple(unique(geom.name for geom in geoms)),
        body_names=tuple(body.name for body in bodies),
        body_parent=np.array([body.parent for body in bodies]),
        body_static=np.array([body.static for body in bodies]),
        body_pos=body_pos.copy(),
        body_quat=_quaternions(body_turn),
        meshes=tuple(dict.fromkeys(surface for surface in surfaces if isinstance(surface, Mesh))),
    )


def _polar(linear: Array) -> tuple[Array, Array]:
    """Rotations, and the stretches that come before them. A mirror is in the stretch, along x."""
    unmirrored = linear.copy()
    unmirrored[np.linalg.det(linear) < 0, :, 0] *= -1
    left, _, right = np.linalg.svd(unmirrored)
    # Only a matrix that flattens can still give a mirror.
    left[np.linalg.det(left @ right) < 0, :, 2] *= -1
    return left @ right, (left @ right).swapaxes(1, 2) @ linear


def _rounded(stretch: Array) -> bytes:
    exponent = round(float(np.log10(np.abs(stretch).max() or 1)))
    return bytes((np.round(stretch, DIGITS - exponent) + 0.0).tobytes())


def _is_diagonal(stretch: Array) -> bool:
    return bool(np.abs(stretch - np.diag(stretch.diagonal())).max() <= 10.0**-DIGITS * np.abs(stretch).max())


def _primitive(shape: Shape, stretch: Array) -> tuple[str, Array, Array]:
    """Its kind and size once stretched, and the turn that takes it to its new axes."""
    kind, axes, factors = shape.kind, np.eye(3), np.abs(stretch.diagonal())
    if kind in ("sphere", "ellipsoid"):
        radii = factors * shape.size
        if not _is_diagonal(stretch):
            axes, radii, _ = np.linalg.svd(stretch * shape.size)
            axes = axes * np.sign(np.linalg.det(axes))
        is_round = np.ptp(radii) <= 2 * 10.0**-DIGITS * radii.max()
        size = radii.clip(MIN_SIZE) * ((1, 0, 0) if is_round else 1)
        return "sphere" if is_round else "ellipsoid", size, axes
    equal = factors[: {"cylinder": 2, "capsule": 3}.get(kind, 1)]
    if not _is_diagonal(stretch) or np.ptp(equal) > 2 * 10.0**-DIGITS * equal.max():
        return f"stretched {kind}", np.zeros(3), axes
    if kind in ("box", "plane"):
        return kind, (factors * shape.size).clip(MIN_SIZE * (kind == "box")), axes
    return kind, (factors[[0, 2, 2]] * shape.size).clip(MIN_SIZE) * (1, 1, 0), axes


def _quaternions(turns: Array) -> Array:
    return rotations.from_matrix(torch.from_numpy(turns)).numpy()
