"""The ops' arguments, and all that can be checked without reading a tensor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchray import checks
from torchray.errors import TorchrayError, UnsupportedError
from torchray_kernels import layout
from torchray_kernels.query import Geometry, Poses, Rays, common_size

OUTPUTS = {
    "distance": (torch.float32, ()),
    "hit": (torch.bool, ()),
    "point": (torch.float32, (3,)),
    "normal": (torch.float32, (3,)),
    "geom_id": (torch.int32, ()),
    "body_id": (torch.int32, ()),
    "face_id": (torch.int32, ()),
}
# The dtype and the axes of each.
_PER_ENVIRONMENT: dict[str, tuple[Any, ...]] = {
    "active": (torch.bool, "envs"),
    "body_pos": (torch.float32, "envs", "bodies", 3),
    "body_quat": (torch.float32, "envs", "bodies", 4),
    "origins": (torch.float32, "envs", "rays", 3),
    "directions": (torch.float32, "envs", "rays", 3),
    "frame_pos": (torch.float32, "envs", "frames", 3),
    "frame_quat": (torch.float32, "envs", "frames", 4),
    "near": (torch.float32, "envs", "rays"),
    "far": (torch.float32, "envs", "rays"),
    "passed": (torch.float32, "envs", "rays"),
    "gain": (torch.float32, "envs", "rays"),
    "offset": (torch.float32, "envs", "rays"),
    "variants": (torch.int32, "envs", "geoms", layout.GEOM_WORDS),
}
# The kernels index with 32 bits.
MAX_ELEMENTS = 2**31 - 2**16


class Arguments(NamedTuple):
    """`active`, and then those of `cast` in its order."""

    active: Tensor | None
    geoms: Tensor
    surfaces: Tensor
    static_tree: Tensor
    moving: Tensor
    body_pos: Tensor | None
    body_quat: Tensor | None
    origins: Tensor
    directions: Tensor
    min_distance: float
    max_distance: float
    outputs: str = "distance hit"
    cull_backfaces: bool = False
    frame_pos: Tensor | None = None
    frame_quat: Tensor | None = None
    near: Tensor | None = None
    far: Tensor | None = None
    passed: Tensor | None = None
    variants: Tensor | None = None
    kernel_name: str = "auto"
    heading: bool = False
    columns: int = 0
    gain: Tensor | None = None
    offset: Tensor | None = None
    fill: float | None = None

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.geoms, self.surfaces, self.static_tree, self.moving)

    @property
    def poses(self) -> Poses:
        return Poses(self.body_pos, self.body_quat, self.variants)

    @property
    def rays(self) -> Rays:
        limits = self.min_distance, self.max_distance, self.cull_backfaces
        optional = self.frame_pos, self.frame_quat, self.near, self.far, self.passed, self.active
        measure = self.gain, self.offset, self.fill
        return Rays(self.origins, self.directions, *limits, *optional, self.heading, self.columns, *measure)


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
        if given.variants is not None and not given.variants[:1].is_contiguous():
            raise TorchrayError("variants must be scene.variants, unchanged")
        sizes = {
            "envs": common_size(0, *(getattr(given, name) for name in _PER_ENVIRONMENT)),
            "rays": common_size(1, given.origins, given.directions),
            "frames": common_size(1, *frame),
            "bodies": common_size(1, *body),
            "geoms": common_size(1, given.variants),
        }
        self.shape = (sizes["envs"], sizes["frames"] * sizes["rays"])
        self.bodies = given.poses.bodies
        for name, (dtype, *axes) in _PER_ENVIRONMENT.items():
            if (tensor := getattr(given, name)) is not None:
                self._check_tensor(name, tensor, dtype, axes, tuple(sizes.get(axis, axis) for axis in axes))

    def _check_geometry(self, geometry: Geometry) -> None:
        for tensor, row in zip(geometry, ((layout.GEOM_WORDS,), (layout.LINE,), (layout.LINE,), ()), strict=True):
            fits = tensor.dtype == torch.int32 and tensor.dim() == len(row) + 1 and tensor.is_contiguous()
            if not fits or (row and tensor.shape[1] != row[0]) or tensor.device != self.device:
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

    def allocate(self) -> list[Tensor]:
        kinds = (OUTPUTS[name] for name in self.outputs)
        return [torch.empty(self.shape + tail, dtype=dtype, device=self.device) for dtype, tail in kinds]

    def check_results(self, results: Sequence[Tensor]) -> None:
        if len(results) != len(self.outputs):
            raise TorchrayError(f"results must hold one tensor for each of {self.outputs}; got {len(results)}")
        for name, result in zip(self.outputs, results, strict=True):
            dtype, tail = OUTPUTS[name]
            found = result.dtype, tuple(result.shape), result.device
            if found != (dtype, self.shape + tail, self.device):
                raise TorchrayError(f"{name} needs a tensor {dtype, self.shape + tail, self.device}; got {found}")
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
