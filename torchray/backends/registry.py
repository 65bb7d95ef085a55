"""Backends by name. Other packages join through the entry point group "torchray.backends"."""

import inspect
from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from torchray import checks
from torchray.backends.base import Backend
from torchray.errors import TorchrayError

GROUP = "torchray.backends"
_BUILT_IN = {
    "mujoco": "mujoco:MujocoBackend",
    "mjbatch": "mjbatch:MjbatchBackend",
    "mujoco_warp": "mujoco_warp:MujocoWarpBackend",
    "mujoco_warp_native": "mujoco_warp_native:NativeBackend",
    "motrix": "motrix:MotrixBackend",
    "drake": "drake:DrakeBackend",
    "tensors": "tensors:TensorBackend",
    "static_map": "static_map:StaticMapBackend",
}


def _entries() -> dict[str, EntryPoint]:
    ours = {name: EntryPoint(name, f"{GROUP}.{place}", GROUP) for name, place in _BUILT_IN.items()}
    return ours | {entry.name: entry for entry in entry_points(group=GROUP) if entry.name not in ours}


def names() -> tuple[str, ...]:
    """Of all backends, whether or not their simulators are installed."""
    return tuple(_entries())


def create(backend: str | Mapping[str, Any], /, **options: Any) -> Backend:
    """From a name, or from a configuration with the name under "backend". `options` add to the configuration's."""
    if isinstance(backend, Mapping):
        options = {**backend, **options}
        if "backend" not in options:
            raise TorchrayError(f"a configuration needs the key 'backend'; it has {list(options)}")
        backend = options.pop("backend")
    entries = _entries()
    if str(backend) not in entries and str(backend).lower().startswith(("newton", "isaac")):
        raise TorchrayError(f"for {backend}, use the backend 'tensors', which reads any engine's pose tensors")
    factory = entries[checks.choice("backend", backend, entries)].load()
    signature = inspect.signature(factory)
    try:
        signature.bind(**options)
    except TypeError as error:
        raise TorchrayError(f"the backend {backend!r} takes {', '.join(signature.parameters)}; {error}") from None
    made = factory(**options)
    if not isinstance(made, Backend):
        raise TorchrayError(f"the entry point {backend!r} gave a {type(made).__name__}, not a torchray Backend")
    return made
