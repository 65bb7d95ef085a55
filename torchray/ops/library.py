"""The ops' schemas, implementations, fakes and rule for vmap."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchray import refusals
from torchray.errors import TorchrayError, UnsupportedError
from torchray.kernels import load_kernel
from torchray.ops import ground
from torchray.ops.arguments import PUBLIC, Arguments, Form, checked_of, schema
from torchray_kernels.query import Geometry, Hits, Poses, Rays, common_size
from torchray_kernels.verify import Inconsistent, verify

# The default overloads are documented. The sensors' have all arguments, and are free to change.
_OVERLOADS = {"": Arguments._fields[1:PUBLIC], ".sensor": Arguments._fields[1:]}
_AFTER_POSES = Arguments._fields[Arguments._fields.index("origins") :]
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


def _layout(geometry: Geometry, poses: Poses, rays: Rays, outputs: str) -> tuple[Any, ...]:
    """All that a `Form` depends on. A subclass of Tensor stands for itself."""
    parts = *geometry, *poses, *checked_of(rays)
    return outputs, *[(a.shape, a.stride(), a.dtype, a.device) if type(a) is Tensor else a for a in parts]


def _form_of(given: Arguments) -> Form:
    key = _layout(given.geometry, given.poses, given.rays, given.outputs)
    form = _forms.get(key)
    if form is None:
        form = Form(given)
        form.check_size(given)
        if len(_forms) >= _KEPT_FORMS:
            _forms.clear()
        if not any(isinstance(part, Tensor) for part in key):
            _forms[key] = form
    return form


def _run(
    form: Form, geometry: Geometry, poses: Poses, rays: Rays, kernel: str, headroom: float, into: list[Tensor] | None
) -> list[Tensor]:
    refusals.raise_any()
    bodies = check_geometry(geometry, poses.variants)
    if bodies > form.bodies:
        raise TorchrayError(f"the scene has moving geoms, so body_pos and body_quat need {bodies} bodies or more")
    if into is not None:
        form.check_results(into)
        read = {tensor.untyped_storage().data_ptr() for tensor in (*geometry, poses.variants) if tensor is not None}
        if (read - {0}).intersection(result.untyped_storage().data_ptr() for result in into if result.numel()):
            raise TorchrayError("results must not share memory with the geometry")
    results = form.allocate() if into is None else into
    hits, trace = Hits._make(form.as_hits([*results, None])), load_kernel(kernel, form.device_type).trace
    if headroom:
        ground.trace(trace, geometry, rays, poses, hits, headroom)
    else:
        trace(geometry, rays, poses, hits)
    return results


def _run_given(given: Arguments, into: list[Tensor] | None) -> list[Tensor]:
    return _run(_form_of(given), given.geometry, given.poses, given.rays, given.kernel_name, given.headroom, into)


def _cast(*arguments: Any) -> list[Tensor]:
    return _run_given(Arguments(None, *arguments), None)


def _cast_into(results: list[Tensor], *arguments: Any) -> None:
    _run_given(Arguments(*arguments), results)


def _is_watched() -> bool:
    """Whether anything traces, transforms or records torch's ops."""
    core = torch._C  # noqa: SLF001
    return (
        torch.compiler.is_compiling()
        or core._is_torch_function_mode_enabled()  # noqa: SLF001
        or core._len_torch_dispatch_stack() > 0  # noqa: SLF001
        or core._are_functorch_transforms_active()  # noqa: SLF001
        or core._is_tracing()  # noqa: SLF001
        or core._autograd._profiler_enabled()  # noqa: SLF001
    )


def cast(
    geometry: Geometry, poses: Poses, rays: Rays, outputs: str, kernel: str, headroom: float, into: list[Tensor] | None
) -> list[Tensor]:
    """The sensors' op, or with `into` its twin. The tensors must need no gradient.

    Torch's dispatcher costs as much as thousands of rays. A layout that it has let through before goes round it.
    """
    if not _is_watched() and (form := _forms.get(_layout(geometry, poses, rays, outputs))):
        return _run(form, geometry, poses, rays, kernel, headroom, into)
    given: dict[str, Any] = dict(zip(Rays._fields, rays, strict=True))
    given.update(outputs=outputs, variants=poses.variants, kernel_name=kernel, headroom=headroom)
    query = (*geometry, poses.pos, poses.quat, *[given[name] for name in _AFTER_POSES])
    if into is None:
        return torch.ops.torchray.cast.sensor(*query)  # type: ignore[no-any-return]
    torch.ops.torchray.cast_into.sensor(into, rays.active, *query)
    return into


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
