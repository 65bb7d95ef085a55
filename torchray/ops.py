"""`torch.ops.torchray.cast` and `cast_into`: schemas, checks, fakes, vmap, and the choice of kernel."""

import importlib
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchray import checks
from torchray.errors import TorchrayError, UnsupportedError
from torchray_kernels import layout
from torchray_kernels.query import Geometry, Hits, Kernel, Poses, Rays
from torchray_kernels.verify import Inconsistent, verify

OUTPUTS = {
    "distance": (torch.float32, ()),
    "hit": (torch.bool, ()),
    "point": (torch.float32, (3,)),
    "normal": (torch.float32, (3,)),
    "geom_id": (torch.int32, ()),
    "body_id": (torch.int32, ()),
    "face_id": (torch.int32, ()),
}
KERNELS = ("auto", "warp", "triton", "reference")
KERNEL_DEVICES = {"warp": ("cpu",), "triton": ("cpu", "cuda"), "reference": ("cpu", "cuda")}
# The kernels index with 32 bits.
MAX_ELEMENTS = 2**31 - 2**16

_QUERY = (
    "Tensor geoms, Tensor surfaces, Tensor static_tree, Tensor moving, Tensor? body_pos, Tensor? body_quat, "
    "Tensor origins, Tensor directions, float min_distance, float max_distance, str outputs='distance hit', "
    "bool cull_backfaces=False, Tensor? frame_pos=None, Tensor? frame_quat=None, Tensor? near=None, Tensor? far=None, "
    "Tensor? passed=None, Tensor? variants=None, str kernel_name='auto', bool heading=False, int columns=0"
)
_library = torch.library.Library("torchray", "DEF")
_library.define(f"cast({_QUERY}) -> Tensor[]")
_library.define(f"cast_into(Tensor(a!)[] results, Tensor? active, {_QUERY}) -> ()")


class _Query:
    """The ops' arguments, checked, with every leading axis of 1 spread over the environments."""

    def __init__(
        self,
        active: Tensor | None,
        geoms: Tensor,
        surfaces: Tensor,
        static_tree: Tensor,
        moving: Tensor,
        body_pos: Tensor | None,
        body_quat: Tensor | None,
        origins: Tensor,
        directions: Tensor,
        min_distance: float,
        max_distance: float,
        outputs: str = "distance hit",
        cull_backfaces: bool = False,
        frame_pos: Tensor | None = None,
        frame_quat: Tensor | None = None,
        near: Tensor | None = None,
        far: Tensor | None = None,
        passed: Tensor | None = None,
        variants: Tensor | None = None,
        kernel_name: str = "auto",
        heading: bool = False,
        columns: int = 0,
    ) -> None:
        self.device, self.kernel, self.outputs = geoms.device, kernel_name, _output_names(outputs)
        self.geometry, self.variants = Geometry(geoms, surfaces, static_tree, moving), variants
        self._check_geometry()
        check_range(min_distance, max_distance)
        if (frame_pos is None) != (frame_quat is None) or (body_pos is None) != (body_quat is None):
            raise TorchrayError("positions and quaternions must be given together")
        if body_pos is None and variants is None and moving.shape[0]:
            raise TorchrayError("the scene has moving geoms, so body_pos and body_quat are needed")
        envs = _common_size(
            0, active, body_pos, body_quat, origins, directions, frame_pos, frame_quat, near, far, passed, variants
        )
        rays, frames = _common_size(1, origins, directions), _common_size(1, frame_pos, frame_quat)
        if variants is not None and not variants[:1].is_contiguous():
            raise TorchrayError("variants must be scene.variants, unchanged")
        bodies = _common_size(1, body_pos, body_quat)
        self.shape = (envs, frames * rays)
        self.poses = Poses(
            self._spread("body_pos", body_pos, "envs, bodies, 3", (envs, bodies, 3)),
            self._spread("body_quat", body_quat, "envs, bodies, 4", (envs, bodies, 4)),
            self._spread(
                "variants",
                variants,
                "envs, geoms, words",
                (envs, _common_size(1, variants), layout.GEOM_WORDS),
                torch.int32,
            ),
        )
        self.rays = Rays(
            self._spread("origins", origins, "envs, rays, 3", (envs, rays, 3)),
            self._spread("directions", directions, "envs, rays, 3", (envs, rays, 3)),
            min_distance,
            max_distance,
            cull_backfaces,
            self._spread("frame_pos", frame_pos, "envs, frames, 3", (envs, frames, 3)),
            self._spread("frame_quat", frame_quat, "envs, frames, 4", (envs, frames, 4)),
            self._spread("near", near, "envs, rays", (envs, rays)),
            self._spread("far", far, "envs, rays", (envs, rays)),
            self._spread("passed", passed, "envs, rays", (envs, rays)),
            self._spread("active", active, "envs", (envs,), torch.bool),
            heading,
            columns,
        )

    def _check_geometry(self) -> None:
        for tensor, row in zip(self.geometry, ((layout.GEOM_WORDS,), (layout.LINE,), (layout.LINE,), ()), strict=True):
            fits = tensor.dtype == torch.int32 and tensor.dim() == len(row) + 1 and tensor.is_contiguous()
            if not fits or (row and tensor.shape[1] != row[0]) or tensor.device != self.device:
                raise TorchrayError("the first four tensors must be those of scene.geometry(device), unchanged")

    def _spread(
        self, name: str, tensor: Any, axes: str, shape: tuple[int, ...], dtype: torch.dtype = torch.float32
    ) -> Any:
        if tensor is None:
            return None
        if tensor.dtype != dtype:
            raise TorchrayError(f"{name} must be {dtype}; got {tensor.dtype}. Convert it with .to({dtype})")
        if tensor.device != self.device:
            raise TorchrayError(f"{name} is on {tensor.device} and the scene on {self.device}; move one with .to()")
        actual = tensor.shape
        if actual == shape:
            return tensor
        spreads = (size in (1, wanted) for size, wanted in zip(actual[:2], shape, strict=False))
        if len(actual) != len(shape) or actual[2:] != shape[2:] or not all(spreads):
            raise TorchrayError(f"{name} must have the shape [{axes}], here {list(shape)}; got {list(actual)}")
        return tensor.expand(shape)

    def allocate(self) -> list[Tensor]:
        kinds = (OUTPUTS[name] for name in self.outputs)
        return [torch.empty(self.shape + tail, dtype=dtype, device=self.device) for dtype, tail in kinds]

    def check_results(self, results: Sequence[Tensor]) -> None:
        if len(results) != len(self.outputs):
            raise TorchrayError(f"results must hold one tensor for each of {self.outputs}; got {len(results)}")
        for name, result in zip(self.outputs, results, strict=True):
            dtype, tail = OUTPUTS[name]
            found = result.dtype, tuple(result.shape), result.device
            if found != (dtype, self.shape + tail, self.device) or not result.is_contiguous():
                raise TorchrayError(
                    f"{name} needs a contiguous tensor {dtype, self.shape + tail, self.device}; got {found}"
                )

    def check_size(self) -> None:
        if 3 * self.shape[0] * self.shape[1] > MAX_ELEMENTS:
            raise UnsupportedError(
                f"{self.shape[0]} environments of {self.shape[1]} rays are more than the "
                f"{MAX_ELEMENTS // 3:,} rays of one call; cast them in batches"
            )
        for tensor in (*self.poses, *self.rays):
            if isinstance(tensor, Tensor) and tensor.untyped_storage().nbytes() > MAX_ELEMENTS:
                span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
                if span >= MAX_ELEMENTS:
                    raise UnsupportedError(
                        f"an input of shape {list(tensor.shape)} spans more than {MAX_ELEMENTS:,} elements; "
                        "make it contiguous, or cast in batches"
                    )

    def check_contents(self) -> None:
        bodies, given = check_geometry(self.geometry, self.variants), self.poses.pos
        if bodies > (0 if given is None else given.shape[1]):
            raise TorchrayError(f"the scene has moving geoms, so body_pos and body_quat need {bodies} bodies or more")

    def run(self, results: Sequence[Tensor]) -> None:
        hits = Hits(**dict(zip(self.outputs, results, strict=True)))
        _load_kernel(self.kernel, self.device.type)(self.geometry, self.rays, self.poses, hits)


def check_geometry(geometry: Geometry, variants: Tensor | None) -> int:
    """Returns how many bodies need poses."""
    # A graph cannot read from the device while it is captured, but its warm-up has been through here.
    if geometry.geoms.is_cuda and torch.cuda.is_current_stream_capturing():
        return 0
    try:
        return verify(geometry, variants)
    except Inconsistent as error:
        raise TorchrayError(
            f"{error}; pass scene.geometry(device) and scene.variants of one scene, unchanged"
        ) from None


def check_range(min_distance: float, max_distance: float) -> None:
    if not 0 <= min_distance <= max_distance <= layout.MAX_LENGTH:
        raise TorchrayError(
            f"the range must satisfy 0 <= min_distance <= max_distance <= {layout.MAX_LENGTH:g}; "
            f"got {min_distance} and {max_distance}"
        )


def _common_size(axis: int, *tensors: Tensor | None) -> int:
    for tensor in tensors:
        if tensor is not None and tensor.dim() > axis and tensor.shape[axis] != 1:
            return tensor.shape[axis]
    return 1


@cache
def _output_names(outputs: str) -> tuple[str, ...]:
    return checks.choices("outputs", outputs.split(), OUTPUTS)


def kernel_for(name: str, device: str) -> str:
    return name if name != "auto" else "triton" if device == "cuda" else "warp"


@cache
def _load_kernel(name: str, device: str) -> Kernel:
    name = kernel_for(checks.choice("kernel", name, KERNELS), device)
    if device not in KERNEL_DEVICES[name]:
        raise UnsupportedError(f"the {name} kernel does not run on {device}; torchray casts on cpu and cuda")
    try:
        module = importlib.import_module(f"torchray_kernels.{name}")
    except ModuleNotFoundError as error:
        package = "warp-lang" if error.name == "warp" else error.name
        raise UnsupportedError(f"casting on {device} needs {error.name}: pip install {package}") from error
    if name == "triton" and device == "cpu" and not module.INTERPRETED:
        raise UnsupportedError(
            "the triton kernel runs on the cpu only if TRITON_INTERPRET=1 is set before Python starts"
        )
    kernel: Kernel = module.trace
    return kernel


def _cast(*arguments: Any) -> list[Tensor]:
    query = _Query(None, *arguments)
    query.check_size()
    query.check_contents()
    results = query.allocate()
    query.run(results)
    return results


def _cast_into(results: list[Tensor], *arguments: Any) -> None:
    query = _Query(*arguments)
    query.check_size()
    query.check_contents()
    query.check_results(results)
    read = {tensor.untyped_storage().data_ptr() for tensor in (*query.geometry, query.variants) if tensor is not None}
    if any(result.numel() and result.untyped_storage().data_ptr() in read for result in results):
        raise TorchrayError("results must not share memory with the geometry")
    query.run(results)


def _cast_batches(info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple[list[Tensor], list[int]]:
    """vmap: the batch folds into the environments."""
    if any(axis is not None for axis in axes[:4]):
        raise UnsupportedError("vmap over geometry is not supported; all environments share one scene")
    batched = {
        i: value.expand(info.batch_size, *value.shape) if axis is None else value.movedim(axis, 0)
        for i, (value, axis) in enumerate(zip(arguments, axes, strict=True))
        if i >= 4 and isinstance(value, Tensor)
    }
    envs = _common_size(1, *batched.values())
    folded = {i: value.expand(-1, envs, *value.shape[2:]).flatten(0, 1) for i, value in batched.items()}
    results = torch.ops.torchray.cast(*(folded.get(i, value) for i, value in enumerate(arguments)))
    return [result.unflatten(0, (info.batch_size, envs)) for result in results], [0] * len(results)


_library.impl("cast", _cast, "CompositeExplicitAutograd")
_library.impl("cast_into", _cast_into, "CompositeExplicitAutograd")
torch.library.register_fake("torchray::cast", lambda *arguments: _Query(None, *arguments).allocate(), lib=_library)
torch.library.register_fake(
    "torchray::cast_into", lambda results, *arguments: _Query(*arguments).check_results(results), lib=_library
)
torch.library.register_vmap("torchray::cast", _cast_batches, lib=_library)
