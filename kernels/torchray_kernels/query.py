"""The signatures that every kernel has: `trace`, `refit_geoms` and `refit_surface`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class Geometry(NamedTuple):
    """What can be hit, encoded as `layout` describes."""

    geoms: Tensor  # [geoms, GEOM_WORDS]: every geom of the scene
    surfaces: Tensor  # [lines, LINE]: the trees of all meshes and height fields
    static: Tensor  # [lines, LINE]: a tree over the selected static geoms, its root first
    moving: Tensor  # [n, MOVING_WORDS]: the selected geoms to place in each call


class Rays(NamedTuple):
    """What to cast. Tensors may have any strides, and either of their first two axes a length of 1, which is shared.

    Without frames the rays are in the world. With them, the same rays are cast from each frame in turn.
    """

    origins: Tensor  # [envs, rays, 3]
    directions: Tensor  # [envs, rays, 3]
    min_distance: float
    max_distance: float
    cull_backfaces: bool = False
    frame_pos: Tensor | None = None  # [envs, frames, 3]
    frame_quat: Tensor | None = None  # [envs, frames, 4]
    near: Tensor | None = None  # [envs, rays]: raises `min_distance` ray by ray
    far: Tensor | None = None  # [envs, rays]: lowers `max_distance` ray by ray
    # [envs, rays]: the id, as a float, of the geom last hit at `near`. Of geoms there, only higher ids can be hit.
    passed: Tensor | None = None
    active: Tensor | None = None  # [envs] bool: other rows are neither traced nor written
    heading: bool = False  # of each frame's rotation, only the turn about the vertical counts
    columns: int = 0  # a hint, which changes no result: the rays are the rows of an image this wide
    # The distance is written times `gain`, plus `offset`, both [envs, rays]; a miss's as `miss`.
    gain: Tensor | None = None
    offset: Tensor | None = None
    fill: float | None = None
    # [envs, frames, 10]: a position and a unit quaternion within each frame, then a shift along the world's axes.
    # The rays are cast from that pose, and `heading` applies to it.
    mount: Tensor | None = None
    # [envs, 1, 6]: (zoom, left, up) bend each direction to (x, zoom y + left x, zoom z + up x). Then comes an axis of
    # unit length. A ray's cosine is that of its bent direction with the axis.
    lens: Tensor | None = None
    depth: bool = False  # with a lens, the distance is written times the cosine
    depth_limits: bool = False  # with a lens, `min_distance` and `max_distance` bound the distance times the cosine
    # int32 [envs, 1, 2]. After the lens, a ray's origin and its unit direction get Gaussian errors of these deviations:
    # elements 6 n to 6 n + 5 of `hashing`, for ray n of the environment's frames * rays. A zero direction stays zero.
    key: Tensor | None = None
    origin_jitter: float = 0.0
    direction_jitter: float = 0.0
    # [envs, 1, 7]: points lie on the rays as given, before lens and jitter, and are then moved by this position and
    # unit quaternion. A hit's is as far along as the hit; with `depth`, so far that its x is the depth.
    point_frame: Tensor | None = None
    planar: bool = False  # points and normals are written as [envs, 3, frames * rays]

    @property
    def frames(self) -> int:
        return common_size(1, self.frame_pos, self.frame_quat, self.mount)

    @property
    def miss(self) -> float:
        return self.max_distance if self.fill is None else self.fill


class Poses(NamedTuple):
    """What differs between environments. Each may be absent if no selected geom needs it."""

    pos: Tensor | None = None  # [envs, bodies, 3]
    quat: Tensor | None = None  # [envs, bodies, 4]
    variants: Tensor | None = None  # [envs, rows, GEOM_WORDS], contiguous within an environment

    @property
    def bodies(self) -> int:
        return 0 if self.pos is None else common_size(1, self.pos, self.quat)


class Hits(NamedTuple):
    """Contiguous tensors [envs, frames * rays] to fill; `point` and `normal` have a last axis of 3."""

    distance: Tensor | None = None
    hit: Tensor | None = None
    point: Tensor | None = None
    normal: Tensor | None = None
    geom_id: Tensor | None = None
    body_id: Tensor | None = None
    face_id: Tensor | None = None

    @property
    def envs(self) -> int:
        return next(output for output in self if output is not None).shape[0]


class GeomRefit(NamedTuple):
    """Makes variants from their values, and refits or rebuilds the trees over them. Tensors are contiguous."""

    variants: Tensor  # [envs, rows, GEOM_WORDS]
    values: Tensor  # [envs, slots, VALUE_WORDS]. A variant whose values are unusable is hidden.
    slots: Tensor  # [slots, GEOM_WORDS]
    bank: Tensor  # [surfaces, GEOM_WORDS], at least one
    levels: Tensor  # the first line of each level of the tree, and its end
    changed: Tensor  # the slots to make, each once
    rows: Tensor  # [envs] bool: others are neither read nor written
    leaves: int

    @property
    def first_record(self) -> int:
        return self.variants.shape[1] - len(self.slots)


class SurfaceRefit(NamedTuple):
    """Writes coordinates into copies of a surface that lie one after another, and refits their trees."""

    surfaces: Tensor
    values: Tensor  # [copies, n] floats
    sources: Tensor  # for each word of a copy's leaves, which value it holds; -1 leaves it as it is
    levels: Tensor  # the first line of each level of a copy's tree, and its end, counted within the copy
    rows: Tensor  # [copies] bool
    first_line: int


def common_size(axis: int, *tensors: Tensor | None) -> int:
    for tensor in tensors:
        if tensor is not None and tensor.dim() > axis and tensor.shape[axis] != 1:
            return tensor.shape[axis]
    return 1


def spread(rays: Rays, poses: Poses, envs: int) -> tuple[Rays, Poses]:
    """Views in which every shared axis has its full length."""

    def full(part: Any, *items: int) -> Any:
        if not isinstance(part, Tensor):
            return part
        shape = (envs, *items, *part.shape[1 + len(items) :])
        return part if part.shape == shape else part.expand(shape)

    count, fields = common_size(1, rays.origins, rays.directions), rays._asdict()
    axes: dict[str, tuple[int, ...]] = dict.fromkeys(("frame_pos", "frame_quat", "mount"), (rays.frames,))
    axes |= dict.fromkeys(("active", "lens", "key", "point_frame"), ())
    return (
        Rays(*(full(part, *axes.get(name, (count,))) for name, part in fields.items())),
        Poses(full(poses.pos, poses.bodies), full(poses.quat, poses.bodies), full(poses.variants)),
    )


Kernel = Callable[[Geometry, Rays, Poses, Hits], None]
