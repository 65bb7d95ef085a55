"""A description as the tensors that the kernels read: built on first use, and kept once per device."""

import threading
from collections.abc import Callable, Hashable
from functools import cached_property
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from torchray import rotations
from torchray.checks import Array
from torchray.errors import UnsupportedError
from torchray.scene.description import KINDS, Description
from torchray.scene.surfaces import HeightField, Mesh
from torchray_kernels import build, layout
from torchray_kernels.query import Geometry

_KERNEL_KINDS = {
    "plane": layout.PLANE,
    "sphere": layout.ELLIPSOID,
    "capsule": layout.CAPSULE,
    "ellipsoid": layout.ELLIPSOID,
    "cylinder": layout.CYLINDER,
    "box": layout.BOX,
    "mesh": layout.SURFACE,
    "hfield": layout.SURFACE,
}


def half_extents(kind: Array, size: Array) -> Array:
    """Of each primitive's box, from MuJoCo's sizes."""
    radius, length = size[..., :1], size[..., 1:2]
    by_kind = {
        "plane": np.where(size > 0, size, layout.HUGE) * [1, 1, 0],
        "sphere": radius * [1, 1, 1],
        "capsule": radius + length * [0, 0, 1],
        "cylinder": radius * [1, 1, 0] + length * [0, 0, 1],
    }
    return np.select([(kind == name)[..., None] for name in by_kind], list(by_kind.values()), size)


class Encoding:
    """Shared by every selection of a scene, and so by every sensor on it."""

    def __init__(self, description: Description) -> None:
        self.description = description
        self._tensors: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[Description]]:
        """Trees are rebuilt rather than stored, so their layout is free to change."""
        return Encoding, (self.description,)

    def geometry(self, selected: Array, device: torch.device) -> Geometry:
        scene = self.description
        for geom in np.flatnonzero(selected).tolist():
            if scene.kind[geom] not in KINDS:
                raise UnsupportedError(
                    f"geom {scene.label(geom)} is of kind {scene.kind[geom]!r}, which torchray cannot cast exactly; "
                    f"leave it out with scene.select(exclude_geoms=[{scene.geom_names[geom] or geom!r}])"
                )
        is_static = scene.body_static[scene.body]
        static, moving = np.flatnonzero(selected & is_static), np.flatnonzero(selected & ~is_static)

        def kept(key: Hashable, make: Callable[[], Array]) -> Tensor:
            tensor = self._tensors.get((key, device))
            if tensor is None:
                tensor = self._tensors[key, device] = _aligned(make()).to(device)
            return tensor

        with self._lock, torch.inference_mode(False):
            geoms, surfaces = self._tables
            return Geometry(
                kept("geoms", lambda: geoms),
                kept("surfaces", lambda: surfaces),
                kept(("static", static.tobytes()), lambda: build.static_tree(geoms, static)),
                kept(("moving", moving.tobytes()), lambda: moving.astype(np.int32)),
            )

    @cached_property
    def _tables(self) -> tuple[Array, Array]:
        scene = self.description
        meshes = [surface for surface in dict.fromkeys(scene.surface) if isinstance(surface, Mesh)]
        fields = [surface for surface in dict.fromkeys(scene.surface) if isinstance(surface, HeightField)]
        pool = build.encode_surfaces(
            [(mesh._vertices, mesh._faces) for mesh in meshes], [(field._heights, field._extent) for field in fields]
        )
        index = {surface: i for i, surface in enumerate([*meshes, *fields])}
        half = half_extents(np.array(scene.kind, str), scene.size)
        centre, root, cells = np.zeros_like(half), np.zeros(len(half), int), np.zeros((len(half), 2), int)
        for geom, surface in enumerate(scene.surface):
            if surface is not None:
                low, high, root[geom] = pool.low[index[surface]], pool.high[index[surface]], pool.roots[index[surface]]
                centre[geom], half[geom] = (low + high) / 2, (high - low) / 2
            if isinstance(surface, HeightField):
                cells[geom] = np.subtract(surface._heights.shape[::-1], 1)
        # Static geoms are placed in the world once; the others stay in their bodies.
        anchor = np.where(scene.body_static[scene.body], scene.body, 0)
        body_pos, body_quat, pos, quat = map(
            torch.from_numpy, (scene.body_pos[anchor], scene.body_quat[anchor], scene.pos, scene.quat)
        )
        geoms = build.encode_geoms(
            kind=np.array([_KERNEL_KINDS.get(kind, layout.ABSENT) for kind in scene.kind]),
            rotation=rotations.matrix(rotations.normalise(rotations.multiply(body_quat, quat))).numpy(),
            position=(body_pos + rotations.rotate(body_quat, pos)).numpy(),
            half=half,
            centre=centre,
            body=scene.body,
            root=root,
            cells=cells,
        )
        return _aligned(geoms).numpy(), _aligned(pool.lines).numpy()


def _aligned(words: Array) -> Tensor:
    """As a tensor that starts on a cache line, which torch's allocations do and NumPy's may not."""
    tensor = torch.from_numpy(words)
    return tensor.clone() if tensor.data_ptr() % (4 * layout.LINE) else tensor
