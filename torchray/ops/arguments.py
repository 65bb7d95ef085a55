"""The ops' arguments, and all that can be checked without reading a tensor."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Annotated, Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from torchray import checks
from torchray.errors import TorchrayError, UnsupportedError
from torchray.module import empty
from torchray_kernels import layout
from torchray_kernels.query import Geometry, Hits, Poses, Rays, common_size

OUTPUTS = {
    "distance": (torch.float32, ()),
    "hit": (torch.bool, ()),
    "point": (torch.float32, (3,)),
    "normal": (torch.float32, (3,)),
    "geom_id": (torch.int32, ()),
    "body_id": (torch.int32, ()),
    "face_id": (torch.int32, ()),
}
# The kernels index with 32 bits.
MAX_ELEMENTS = 2**31 - 2**16
_REAL, _WORD = torch.float32, torch.int32


class Arguments(NamedTuple):
    """The one table of the ops' arguments. A tensor with a row per environment has its dtype and axes here.

    After `active` come those of `cast` in its order, then those that only the sensors' op has. `query.Rays` says
    what they mean.
    """

    active: Annotated[Tensor | None, torch.bool, "envs"]
    geoms: Tensor
    surfaces: Tensor
    static_tree: Tensor
    moving: Tensor
    body_pos: Annotated[Tensor | None, _REAL, "envs", "bodies", 3]
    body_quat: Annotated[Tensor | None, _REAL, "envs", "bodies", 4]
    origins: Annotated[Tensor, _REAL, "envs", "rays", 3]
    directions: Annotated[Tensor, _REAL, "envs", "rays", 3]
    min_distance: float
    max_distance: float
    outputs: str = "distance hit"
    cull_backfaces: bool = False
    frame_pos: Annotated[Tensor | None, _REAL, "envs", "frames", 3] = None
    frame_quat: Annotated[Tensor | None, _REAL, "envs", "frames", 4] = None
    near: Annotated[Tensor | None, _REAL, "envs", "rays"] = None
    far: Annotated[Tensor | None, _REAL, "envs", "rays"] = None
    passed: Annotated[Tensor | None, _REAL, "envs", "rays"] = None
    variants: Annotated[Tensor | None, _WORD, "envs", "geoms", layout.GEOM_WORDS] = None
    kernel_name: str = "auto"
    heading: bool = False
    columns: int = 0
    gain: Annotated[Tensor | None, _REAL, "envs", "rays"] = None
    offset: Annotated[Tensor | None, _REAL, "envs", "rays"] = None
    fill: float | None = None
    mount: Annotated[Tensor | None, _REAL, "envs", "frames", 10] = None
    lens: Annotated[Tensor | None, _REAL, "envs", 1, 6] = None
    depth: bool = False
    depth_limits: bool = False
    key: Annotated[Tensor | None, _WORD, "envs", 1, 2] = None
    origin_jitter: float = 0.0
    direction_jitter: float = 0.0
    point_frame: Annotated[Tensor | None, _REAL, "envs", 1, 7] = None
    planar: bool = False
    headroom: float = 0.0  # see `ground`

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.geoms, self.surfaces, self.static_tree, self.moving)

    @property
    def poses(self) -> Poses:
        return Poses(self.body_pos, self.body_quat, self.variants)

    @property
    def rays(self) -> Rays:
        return Rays(*_of_rays(self))


PUBLIC = Arguments._fields.index("mount")
_of_rays = itemgetter(*map(Arguments._fields.index, Rays._fields))
_PER_ENVIRONMENT: dict[str, tuple[Any, ...]] = {
    name: hint.__metadata__ for name, hint in Arguments.__annotations__.items() if hasattr(hint, "__metadata__")
}
_CHECKED = (*_PER_ENVIRONMENT, "min_distance", "max_distance", "planar")
# Of `Rays`, the fields that a `Form` looks at.
checked_of = itemgetter(*(at for at, name in enumerate(Rays._fields) if name in _CHECKED))


def schema(names: Sequence[str]) -> str:
    """These arguments, as torch.library wants them."""
    hints, defaults = get_type_hints(Arguments), Arguments._field_defaults
    types = {kind: kind.__name__ for kind in (Tensor, float, int, bool, str)}
    spelt: dict[Any, str] = types | {kind | None: f"{name}?" for kind, name in types.items()}
    return ", ".join(
        f"{spelt[hints[name]]} {name}" + (f"={defaults[name]!r}" if name in defaults else "") for name in names
    )


class Form:
    """The checked shapes of a call. It keeps no tensor, and holds for all arguments of the same layout."""

    def __init__(self, given: Arguments) -> None:
        self.device, self.outputs = given.geoms.device, checks.choices("outputs", given.outputs.split(), OUTPUTS)
        self._check_geometry(given.geometry)
        check_range(given.min_distance, given.max_distance)
        frame, body = (given.frame_pos, given.frame_quat), (given.body_pos, given.body_quat)
        if any((pos is None) != (quat is None) for pos, quat in (frame, body)):
            raise TorchrayError("positions and quaternions must be given together")
        if given.body_pos is None and given.variants is None and given.moving.shape[0]:
            raise TorchrayError("the scene has moving geoms, so body_pos and body_quat are needed")
        variants = given.variants
        if variants is not None and (variants.stride(0) % layout.GEOM_WORDS or not variants[:1].is_contiguous()):
            raise TorchrayError("variants must be scene.variants, unchanged")
        sizes = {
            "envs": common_size(0, *(getattr(given, name) for name in _PER_ENVIRONMENT)),
            "rays": common_size(1, given.origins, given.directions),
            "frames": common_size(1, *frame, given.mount),
            "bodies": common_size(1, *body),
            "geoms": common_size(1, given.variants),
        }
        self.shape = (sizes["envs"], sizes["frames"] * sizes["rays"])
        self.bodies, self.device_type = given.poses.bodies, self.device.type
        self.kinds = [result_kind(name, *self.shape, given.planar) for name in self.outputs]
        # From the results, followed by a None, to the fields of `Hits`.
        self.as_hits = itemgetter(*(self.outputs.index(name) if name in self.outputs else -1 for name in Hits._fields))
        for name, (dtype, *axes) in _PER_ENVIRONMENT.items():
            if (tensor := getattr(given, name)) is not None:
                self._check_tensor(name, tensor, dtype, axes, tuple(sizes.get(axis, axis) for axis in axes))

    def _check_geometry(self, geometry: Geometry) -> None:
        for tensor, row in zip(
            geometry, (layout.GEOM_WORDS, layout.LINE, layout.LINE, layout.MOVING_WORDS), strict=True
        ):
            fits = tensor.dtype == torch.int32 and tensor.dim() == 2 and tensor.is_contiguous()
            if not fits or tensor.shape[1] != row or tensor.device != self.device:
                raise TorchrayError("the first four tensors must be those of scene.geometry(device), unchanged")

    def _check_tensor(
        self, name: str, tensor: Tensor, dtype: torch.dtype, axes: Sequence[str | int], shape: tuple[int, ...]
    ) -> None:
        if tensor.dtype != dtype:
            raise TorchrayError(f"{name} must be {dtype}; got {tensor.dtype}. Convert it with .to({dtype})")
        if tensor.device != self.device:
            raise TorchrayError(f"{name} is on {tensor.device} and the scene on {self.device}; move one with .to()")
        actual = tensor.shape
        spreads = (size in (1, wanted) for size, wanted in zip(actual[:2], shape, strict=False))
        if len(actual) != len(shape) or actual[2:] != shape[2:] or not all(spreads):
            wanted, here = ", ".join(map(str, axes)), f", here {list(shape)}" * (len(actual) == len(shape))
            raise TorchrayError(f"{name} must have the shape [{wanted}]{here}; got {list(actual)}")

    def allocate(self, make: Callable[..., Tensor] = empty) -> list[Tensor]:
        return [make(shape, dtype=dtype, device=self.device) for shape, dtype in self.kinds]

    def check_results(self, results: Sequence[Tensor]) -> None:
        if len(results) != len(self.outputs):
            raise TorchrayError(f"results must hold one tensor for each of {self.outputs}; got {len(results)}")
        for name, result, (shape, dtype) in zip(self.outputs, results, self.kinds, strict=True):
            found = result.dtype, tuple(result.shape), result.device
            if found != (dtype, shape, self.device):
                raise TorchrayError(f"{name} needs a tensor {dtype, shape, self.device}; got {found}")
            if not result.is_contiguous():
                raise TorchrayError(f"{name} needs a contiguous tensor; got one with strides {result.stride()}")

    def check_size(self, given: Arguments) -> None:
        check_call(*self.shape)
        for tensor in (getattr(given, name) for name in _PER_ENVIRONMENT):
            if tensor is not None:
                span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
                if span >= MAX_ELEMENTS:
                    raise UnsupportedError(
                        f"an input of shape {list(tensor.shape)} spans more than {MAX_ELEMENTS:,} elements; "
                        "make it contiguous, or cast in batches"
                    )


def result_kind(name: str, envs: int, rays: int, planar: bool = False) -> tuple[tuple[int, ...], torch.dtype]:
    dtype, tail = OUTPUTS[name]
    return (envs, *tail, rays) if planar else (envs, rays, *tail), dtype


def check_call(envs: int, rays: int) -> None:
    """Modules call it too, before they allocate state of that size."""
    if 3 * envs * rays > MAX_ELEMENTS:
        raise UnsupportedError(
            f"{envs:,} environments of {rays:,} rays are more than the {MAX_ELEMENTS // 3:,} rays of one call; "
            "cast them in batches, or with several sensors"
        )


def check_range(min_distance: float, max_distance: float) -> None:
    if not 0 <= min_distance <= max_distance <= layout.MAX_LENGTH:
        raise TorchrayError(
            f"the range must satisfy 0 <= min_distance <= max_distance <= {layout.MAX_LENGTH:g}; "
            f"got {min_distance} and {max_distance}"
        )
