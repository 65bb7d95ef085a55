"""The ops' schemas, implementations, fakes and rule for vmap."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchray.errors import TorchrayError, UnsupportedError
from torchray.ops.arguments import Arguments, Form
from torchray.ops.kernels import load_kernel
from torchray_kernels.query import Geometry, Hits, common_size
from torchray_kernels.verify import Inconsistent, verify

_QUERY = (
    "Tensor geoms, Tensor surfaces, Tensor static_tree, Tensor moving, Tensor? body_pos, Tensor? body_quat, "
    "Tensor origins, Tensor directions, float min_distance, float max_distance, str outputs='distance hit', "
    "bool cull_backfaces=False, Tensor? frame_pos=None, Tensor? frame_quat=None, Tensor? near=None, Tensor? far=None, "
    "Tensor? passed=None, Tensor? variants=None, str kernel_name='auto', bool heading=False, int columns=0, "
    "Tensor? gain=None, Tensor? offset=None, float? fill=None"
)
_library = torch.library.Library("torchray", "DEF")
_library.define(f"cast({_QUERY}) -> Tensor[]")
_library.define(f"cast_into(Tensor(a!)[] results, Tensor? active, {_QUERY}) -> ()")

# Checking a layout costs as much as casting a few thousand rays, and a training run has few layouts.
_KEPT_FORMS = 256
_forms: dict[tuple[Any, ...], Form] = {}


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


def _checked(given: Arguments) -> Form:
    # Less the fill, which needs no check and may be NaN.
    key = tuple([(a.shape, a.stride(), a.dtype, a.device) if isinstance(a, Tensor) else a for a in given[:-1]])
    form = _forms.get(key)
    if form is None:
        form = Form(given)
        form.check_size(given)
        if len(_forms) >= _KEPT_FORMS:
            _forms.clear()
        _forms[key] = form
    bodies = check_geometry(given.geometry, given.variants)
    if bodies > form.bodies:
        raise TorchrayError(f"the scene has moving geoms, so body_pos and body_quat need {bodies} bodies or more")
    return form


def _run(form: Form, given: Arguments, results: Sequence[Tensor]) -> None:
    hits = Hits(**dict(zip(form.outputs, results, strict=True)))
    load_kernel(given.kernel_name, form.device.type)(given.geometry, given.rays, given.poses, hits)


def _cast(*arguments: Any) -> list[Tensor]:
    given = Arguments(None, *arguments)
    form = _checked(given)
    results = form.allocate()
    _run(form, given, results)
    return results


def _cast_into(results: list[Tensor], *arguments: Any) -> None:
    given = Arguments(*arguments)
    form = _checked(given)
    form.check_results(results)
    read = {tensor.untyped_storage().data_ptr() for tensor in (*given.geometry, given.variants) if tensor is not None}
    if any(result.numel() and result.untyped_storage().data_ptr() in read for result in results):
        raise TorchrayError("results must not share memory with the geometry")
    _run(form, given, results)


def _cast_batches(info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple[list[Tensor], list[int]]:
    """vmap: the batch folds into the environments."""
    if any(axis is not None for axis in axes[:4]):
        raise UnsupportedError("vmap over geometry is not supported; all environments share one scene")
    batched = {
        i: value.expand(info.batch_size, *value.shape) if axis is None else value.movedim(axis, 0)
        for i, (value, axis) in enumerate(zip(arguments, axes, strict=True))
        if i >= 4 and isinstance(value, Tensor)
    }
    envs = common_size(1, *batched.values())
    folded = {i: value.expand(-1, envs, *value.shape[2:]).flatten(0, 1) for i, value in batched.items()}
    results = torch.ops.torchray.cast(*(folded.get(i, value) for i, value in enumerate(arguments)))
    return [result.unflatten(0, (info.batch_size, envs)) for result in results], [0] * len(results)


_library.impl("cast", _cast, "CompositeExplicitAutograd")
_library.impl("cast_into", _cast_into, "CompositeExplicitAutograd")
torch.library.register_fake(
    "torchray::cast", lambda *arguments: Form(Arguments(None, *arguments)).allocate(), lib=_library
)
torch.library.register_fake(
    "torchray::cast_into", lambda results, *arguments: Form(Arguments(*arguments)).check_results(results), lib=_library
)
torch.library.register_vmap("torchray::cast", _cast_batches, lib=_library)
