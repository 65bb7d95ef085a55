"""The ops' schemas, implementations, fakes and rule for vmap."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchray.errors import TorchrayError, UnsupportedError
from torchray.kernels import load_kernel
from torchray.ops import ground
from torchray.ops.arguments import PUBLIC, Arguments, Form, schema
from torchray_kernels.query import Geometry, Hits, common_size
from torchray_kernels.verify import Inconsistent, verify

# The default overloads are documented. The sensors' have all arguments, and are free to change.
_OVERLOADS = {"": Arguments._fields[1:PUBLIC], ".sensor": Arguments._fields[1:]}
_library = torch.library.Library("torchray", "DEF")

# Marks a list of moving geoms that a CUDA graph reads, and would go on reading if it were replaced.
CAPTURED = "_captured"
# Checking a layout costs as much as casting a few thousand rays, and a training run has few layouts.
_KEPT_FORMS = 256
_forms: dict[tuple[Any, ...], Form] = {}


def check_geometry(geometry: Geometry, variants: Tensor | None) -> int:
    """Returns how many bodies need poses."""
    # A graph cannot read from the device while it is captured, but its warm-up has been through here.
    if geometry.geoms.is_cuda and torch.cuda.is_current_stream_capturing():
        vars(geometry.moving)[CAPTURED] = True
        return 0
    try:
        return verify(geometry, variants)
    except Inconsistent as error:
        raise TorchrayError(
            f"{error}; pass scene.geometry(device) and scene.variants of one scene, unchanged"
        ) from None


def _checked(given: Arguments) -> Form:
    # A fill of NaN equals nothing, and needs no check.
    key = tuple([(a.shape, a.stride(), a.dtype, a.device) if isinstance(a, Tensor) else a == a and a for a in given])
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
    kernel = load_kernel(given.kernel_name, form.device.type).trace
    if given.headroom:
        ground.trace(kernel, given.geometry, given.rays, given.poses, hits, given.headroom)
    else:
        kernel(given.geometry, given.rays, given.poses, hits)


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


def _cast_batches(op: Any, info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple[list[Tensor], list[int]]:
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
    results = op(*(folded.get(i, value) for i, value in enumerate(arguments)))
    return [result.unflatten(0, (info.batch_size, envs)) for result in results], [0] * len(results)


def _fake(*arguments: Any) -> list[Tensor]:
    return Form(Arguments(None, *arguments)).allocate(torch.empty)


def _fake_into(results: list[Tensor], *arguments: Any) -> None:
    Form(Arguments(*arguments)).check_results(results)


for _overload, _query in _OVERLOADS.items():
    _library.define(f"cast{_overload}({schema(_query)}) -> Tensor[]")
    _library.define(f"cast_into{_overload}(Tensor(a!)[] results, Tensor? active, {schema(_query)}) -> ()")
    for _op, _real, _shapes in (("cast", _cast, _fake), ("cast_into", _cast_into, _fake_into)):
        _library.impl(_op + _overload, _real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"torchray::{_op}{_overload}", _shapes, lib=_library)
    _batches = partial(_cast_batches, getattr(torch.ops.torchray.cast, _overload[1:] or "default"))
    torch.library.register_vmap(f"torchray::cast{_overload}", _batches, lib=_library)
