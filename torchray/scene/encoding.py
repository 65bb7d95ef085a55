"""A description as the tensors that the kernels read: built on first use, and kept once per device."""

import os
import threading
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from torchray import rotations
from torchray.checks import Array
from torchray.errors import UnsupportedError
from torchray.module import pin_address
from torchray.scene.consistency import check_description
from torchray.scene.description import KINDS, Description
from torchray.scene.surfaces import HeightField, Mesh
from torchray_kernels import build, layout
from torchray_kernels.query import Geometry

T = TypeVar("T")

# A float32 pose errs in proportion to its position. That may be this much, plus twice the distance to its geom.
NEAR_ENOUGH = 16.0
# Triangles and heights, of all the copies that are made for geoms whose position lies further.
MAX_COPIED = 4_000_000
# The axes along which a primitive is straight. Its position slides along them, if that is by more than this.
STRAIGHT = {"plane": (1, 1, 0), "capsule": (0, 0, 1), "cylinder": (0, 0, 1), "box": (1, 1, 1)}
LEAST_SLIDE = 2.0

KERNEL_KINDS = {
    "plane": layout.PLANE,
    "sphere": layout.ELLIPSOID,
    "capsule": layout.CAPSULE,
    "ellipsoid": layout.ELLIPSOID,
    "cylinder": layout.CYLINDER,
    "box": layout.BOX,
    "mesh": layout.SURFACE,
    "hfield": layout.SURFACE,
}


class Slots(NamedTuple):
    """The variants of an environment."""

    geoms: Array  # of each slot
    leaves: int  # how many of the first hang in its tree
    first_row: int


NO_SLOTS = Slots(np.empty(0, int), 0, 0)


def half_extents(kind: str, size: Tensor) -> Tensor:
    """Of a primitive's box, from MuJoCo's sizes [n, 3]."""
    x, y, z = (torch.where(size > 0, size, layout.HUGE) if kind == "plane" else size).unbind(-1)
    by_kind = {"plane": (x, y, 0 * z), "sphere": (x, x, x), "capsule": (x, x, x + y), "cylinder": (x, x, y)}
    return torch.stack(by_kind.get(kind, (x, y, z)), -1)


def _once(make: Callable[["Encoding"], T]) -> Callable[["Encoding"], T]:
    """Not `cached_property`: in Python 3.11 that has a lock of its own, which a fork can inherit held."""

    @wraps(make)
    def kept(encoding: "Encoding") -> T:
        with encoding._lock:
            if make not in encoding._built:
                encoding._built[make] = make(encoding)
            result: T = encoding._built[make]
            return result

    return kept


class Encoding:
    """Shared by every selection of a scene, and so by every sensor on it."""

    def __init__(self, description: Description) -> None:
        check_description(description)
        self.description = description
        self._tensors: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()
        self._built: dict[Hashable, Any] = {}
        self._locks: dict[int, threading.RLock] = {}

    @property
    def _lock(self) -> threading.RLock:
        """One for each process, because the thread that holds a lock does not survive a fork."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def __reduce__(self) -> tuple[type, tuple[Description]]:
        """Trees are rebuilt rather than stored, so their layout is free to change."""
        return Encoding, (self.description,)

    def _kept(self, key: Hashable, device: torch.device, make: Callable[[], Array]) -> Tensor:
        with self._lock, torch.inference_mode(False):
            tensor = self._tensors.get((key, device))
            if tensor is None:
                tensor = self._tensors[key, device] = pin_address(_aligned(make()).to(device))
            return tensor

    def pool(self, device: torch.device) -> Tensor:
        return self._kept("surfaces", device, lambda: self.tables[1].lines)

    def geometry(
        self, selected: Array, device: torch.device, slots: Slots = NO_SLOTS, surfaces: Tensor | None = None
    ) -> Geometry:
        """`surfaces` stands in for the shared pool."""
        scene, shared = self.description, selected.copy()
        shared[slots.geoms] = False
        for geom in np.flatnonzero(shared).tolist():
            if scene.kind[geom] not in KINDS:
                raise UnsupportedError(scene.refusal(geom))
        geoms, is_static = self.tables[0], scene.body_static[scene.body]
        static, moving = np.flatnonzero(shared & is_static), np.flatnonzero(shared & ~is_static)
        hung, own = np.split(np.flatnonzero(selected[slots.geoms]), [selected[slots.geoms[: slots.leaves]].sum()])
        listed = moving, slots.first_row + own, slots.geoms[own]

        def table() -> Array:
            marked = geoms.copy() if len(hung) else geoms
            marked[slots.geoms[hung], layout.GEOM_VARIES] = 1
            return marked

        return Geometry(
            self._kept(("geoms", slots.geoms[hung].tobytes()), device, table),
            self.pool(device) if surfaces is None else surfaces,
            self._kept(("static", static.tobytes()), device, lambda: build.static_tree(geoms, static)),
            self._kept(("moving", *(x.tobytes() for x in listed)), device, lambda: build.moving_list(geoms, *listed)),
        )

    @property
    @_once
    def surface_index(self) -> dict[Any, int]:
        return {surface: i for i, surface in enumerate([*self.description.meshes, *self.description.fields])}

    def anchors(self, geoms: Array) -> tuple[Array, Array]:
        """The positions and rotations that these geoms' own are within: a static body's, and else none."""
        scene = self.description
        body = scene.body[geoms] * scene.body_static[scene.body[geoms]]
        return scene.body_pos[body], _matrices(scene.body_quat[body])

    @property
    @_once
    def poses(self) -> tuple[Array, Array]:
        """Positions and rotations. Static geoms are placed in the world once; the others stay in their bodies."""
        scene = self.description
        position, rotation = self.anchors(np.arange(len(scene.kind)))
        return position + np.einsum("nij,nj->ni", rotation, scene.pos), rotation @ _matrices(scene.quat)

    @property
    @_once
    def turns(self) -> Array:
        """The rotation that each surface has in its tree.

        MuJoCo turns a mesh to its principal axes, where a terrain's boxes are loose. Its first geom turns it back.
        """
        turns = np.tile(np.eye(3), (len(self.surface_index), 1, 1))
        rotation = self.poses[1]
        first_geom = {surface: geom for geom, surface in reversed(list(enumerate(self.description.surface)))}
        for i, mesh in enumerate(self.description.meshes):
            if mesh in first_geom:
                turns[i] = build.tighter_turn(mesh._vertices, mesh._faces, rotation[first_geom[mesh]])
        return turns

    @property
    @_once
    def shifts(self) -> dict[int, Array]:
        """The geoms whose surface passes near the origin while their position is far, and that position in their axes.

        Each gets a copy of its surface with the position built in. For a geom that moves, the origin is its body's.
        """
        scene, (position, rotation) = self.description, self.poses
        reach, local = np.linalg.norm(position, axis=1), np.einsum("nji,nj->ni", rotation, position)
        far = [geom for geom in np.flatnonzero(reach > NEAR_ENOUGH).tolist() if scene.surface[geom] is not None]
        bounds = {surface: _bounds(surface) for surface in {scene.surface[geom] for geom in far}}
        low, high, size = np.split(np.reshape([bounds[scene.surface[geom]] for geom in far], (-1, 7)), [3, 6], 1)
        gap = np.linalg.norm(local[far] + np.clip(-local[far], low, high), axis=1)
        chosen = np.flatnonzero(reach[far] > NEAR_ENOUGH + 2 * gap)
        chosen = chosen[np.argsort(gap[chosen], kind="stable")]
        return {far[i]: local[far[i]] for i in chosen[size[chosen, 0].cumsum() <= MAX_COPIED]}

    def _surfaces(self) -> build.Surfaces:
        """The meshes, the height fields, and then the copy for each of `shifts`."""
        scene, index = self.description, self.surface_index
        shown = [(surface, np.zeros(3)) for surface in index]
        shown += [(scene.surface[geom], shift) for geom, shift in self.shifts.items()]
        meshes = [(one, shift) for one, shift in shown if isinstance(one, Mesh)]
        pool = build.encode_surfaces(
            [((one._vertices + shift) @ self.turns[index[one]].T, one._faces) for one, shift in meshes],
            [build.Field(one._heights, one._extent, shift) for one, shift in shown if isinstance(one, HeightField)],
        )
        rank = np.argsort(np.argsort([isinstance(one, HeightField) for one, _ in shown], kind="stable"))
        return build.Surfaces(pool.lines, pool.roots[rank], pool.low[rank], pool.high[rank])

    def _ovals(self, pool: build.Surfaces) -> dict[Any, float]:
        meshes = enumerate(self.description.meshes)
        return {mesh: build.oval(mesh._vertices @ self.turns[i].T, pool.low[i], pool.high[i]) for i, mesh in meshes}

    @property
    @_once
    def tables(self) -> tuple[Array, build.Surfaces]:
        scene, index, turns, pool = self.description, self.surface_index, self.turns, self._surfaces()
        position, rotation = self.poses[0].copy(), self.poses[1].copy()
        copies = {geom: row for row, geom in enumerate(self.shifts, len(index))}
        position[list(copies)] = 0
        half, kinds = np.zeros_like(scene.size), np.array(scene.kind, str)
        for kind in set(scene.kind):
            half[kinds == kind] = half_extents(kind, torch.from_numpy(scene.size[kinds == kind])).numpy()
        position, centre = _slid(kinds, position, rotation, half)
        root, cells = np.zeros(len(half), int), np.zeros((len(half), 2), int)
        for geom, surface in enumerate(scene.surface):
            if surface is not None:
                row = copies.get(geom, index[surface])
                low, high, root[geom] = pool.low[row], pool.high[row], pool.roots[row]
                centre[geom], half[geom] = (low + high) / 2, (high - low) / 2
                rotation[geom] = rotation[geom] @ turns[index[surface]].T
            if isinstance(surface, HeightField):
                cells[geom] = np.subtract(surface._heights.shape[::-1], 1)
        geoms = build.encode_geoms(
            kind=np.array([KERNEL_KINDS.get(kind, layout.ABSENT) for kind in scene.kind]),
            rotation=rotation,
            position=position,
            half=half,
            centre=centre,
            body=scene.body,
            root=root,
            cells=cells,
            fixed=scene.body_static[scene.body],
        )
        ovals = self._ovals(pool)
        geoms.view(np.float32)[:, layout.GEOM_OVAL] = [
            0 if geom in copies else ovals.get(surface, 0) for geom, surface in enumerate(scene.surface)
        ]
        return _aligned(geoms).numpy(), build.Surfaces(
            _aligned(pool.lines).numpy(), *(x[: len(index)] for x in pool[1:])
        )

    @property
    @_once
    def bank(self) -> Array:
        """A record for each mesh and then each height field."""
        scene, pool = self.description, self.tables[1]
        zero = np.zeros(len(pool.roots), int)
        cells = [(0, 0)] * len(scene.meshes) + [(x - 1, y - 1) for y, x in (one._heights.shape for one in scene.fields)]
        bank = build.encode_geoms(
            kind=zero,
            rotation=self.turns,
            position=np.zeros_like(pool.low),
            half=(pool.high - pool.low) / 2,
            centre=(pool.high + pool.low) / 2,
            body=zero,
            root=pool.roots,
            cells=np.reshape(cells, (-1, 2)),
            fixed=zero,
        )
        bank.view(np.float32)[: len(scene.meshes), layout.GEOM_OVAL] = list(self._ovals(pool).values())
        return bank


def _slid(kinds: Array, position: Array, rotation: Array, half: Array) -> tuple[Array, Array]:
    """Positions and centres, such that a long primitive that passes near the origin has its position near it too."""
    origin = -np.einsum("nji,nj->ni", rotation, position)
    nearest, slides = np.clip(origin, -half, half), np.zeros(half.shape, bool)
    for kind, axes in STRAIGHT.items():
        slides[kinds == kind] = axes
    slides &= np.abs(nearest) > LEAST_SLIDE
    slides &= (np.linalg.norm(origin, axis=1) > 2 * np.linalg.norm(origin - nearest, axis=1))[:, None]
    centre = np.where(slides, -nearest, 0).astype(np.float32).astype(float)
    # The position takes up the rounding of the size, so that the nearer end lies where it should.
    lost = np.where(slides & (half <= layout.MAX_LENGTH), np.sign(origin) * (half - half.astype(np.float32)), 0)
    return position + np.einsum("nij,nj->ni", rotation, lost - centre), centre


def _bounds(surface: Mesh | HeightField | None) -> Array:
    """The low and the high corner of its box, and how many triangles or heights it has."""
    if isinstance(surface, Mesh):
        return np.array([*surface._vertices.min(0), *surface._vertices.max(0), len(surface._faces)], float)
    assert surface is not None
    (x, y, base), heights = surface._extent, surface._heights
    return np.array([-x, -y, min(heights.min(), 0) - base, x, y, heights.max(), heights.size], float)


def _matrices(quat: Array) -> Array:
    return rotations.matrix(rotations.normalise(torch.from_numpy(quat))).numpy()


def _aligned(words: Array) -> Tensor:
    """As a tensor that starts on a cache line. NumPy holds it, because NumPy asks for huge pages."""
    if words.ctypes.data % (4 * layout.LINE):
        room = np.empty(words.size + layout.LINE, words.dtype)
        moved = room[-room.ctypes.data // 4 % layout.LINE :][: words.size].reshape(words.shape)
        moved[...], words = words, moved
    return torch.from_numpy(words)
