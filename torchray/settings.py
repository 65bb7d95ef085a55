"""Modules that are made of their settings: the arguments of their constructor, fixed from then on.

A config, a checkpoint's spec and a pickle are written from those, so none depends on how a class works inside.
"""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import wraps
from typing import Any, NoReturn, Self, SupportsIndex

import numpy as np
import torch
from torch import Tensor

from torchray.checks import Array
from torchray.errors import MountWarning, TorchrayError, UnsupportedError
from torchray.module import DeviceModule

PICKLE_VERSION = 2
# By kind of stored thing, what brings an older format up to date. `torchray.migrations` fills it.
UPGRADES: dict[str, Callable[..., Any]] = {}


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("torchray.")


def plain(value: Any) -> Any:
    """A copy in Python's own containers, whether it came in Hydra's, as a set or from a generator."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Sequence | Set | Iterator) and not isinstance(value, str | bytes):
        return value if hasattr(value, "_fields") else tuple(map(plain, value))
    return value


def _recording(init: Callable[..., None]) -> Callable[..., None]:
    @wraps(init)
    def record(self: "Configured", *args: Any, **kwargs: Any) -> None:
        outermost = type(self).__init__ is record
        if init.__module__.startswith("torchray."):
            args, kwargs = plain(args), plain(kwargs)
        init(self, *args, **kwargs)
        if outermost:
            given = inspect.signature(init).bind(self, *args, **kwargs).arguments
            vars(self)["_given"] = {name: _kept(value) for name, value in list(given.items())[1:]}

    return record


def _kept(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray | list) else value


def _as_bytes(tensor: Tensor) -> Array | None:
    if tensor.is_meta or not tensor.numel():
        return None
    return tensor.detach().to("cpu", copy=True).contiguous().view(-1).view(torch.uint8).numpy()


def arguments(kind: Callable[..., Any], settings: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Settings by name, as a call to the constructor."""
    named, parameters = dict(settings), inspect.signature(kind).parameters.values()
    rest = next((part.name for part in parameters if part.kind is part.VAR_POSITIONAL and part.name in named), None)
    if rest is None:
        return [], named
    leading = (part for part in parameters if part.kind is part.POSITIONAL_OR_KEYWORD)
    return [*(named.pop(part.name, part.default) for part in leading), *named.pop(rest)], named


class Configured(DeviceModule):
    _given: dict[str, Any]
    _fixed: frozenset[str] = frozenset()

    def __init_subclass__(cls) -> None:
        if "__init__" in vars(cls):
            cls.__init__ = _recording(cls.__init__)  # type: ignore[method-assign]
            cls._fixed |= set(inspect.signature(cls.__init__).parameters)

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that were given, by name."""
        settings, parameters = dict(self._given), inspect.signature(type(self)).parameters.values()
        for options in (part.name for part in parameters if part.kind is part.VAR_KEYWORD):
            settings |= settings.pop(options, {})
        return settings

    def __setattr__(self, name: str, value: Any) -> None:
        # `stage.level += 1` changes a tensor in place, and then assigns it to itself.
        if (
            name in self._fixed
            and "_given" in vars(self)
            and not (torch.is_tensor(value) and value is getattr(self, name, None))
        ):
            raise TorchrayError(
                f"{name} is a setting of this {type(self).__name__}, fixed when it was built; "
                f"build another with {name}={value!r:.60}"
            )
        super().__setattr__(name, value)

    def __prepare_scriptable__(self) -> NoReturn:
        raise UnsupportedError("torch.jit.script cannot take torchray's modules; use torch.export or torch.compile")

    def stored(self) -> dict[str, Any]:
        """All that the settings do not say. State is given as bytes, since a spawned process would share tensors."""
        parts = (part for part in self.modules() if isinstance(part, DeviceModule) and part.held)
        return {
            "held": [{name: _as_bytes(getattr(part, name)) for name in part.held} for part in parts],
            "weights": [tensor.detach() for tensor in (*self.parameters(), *self.buffers())],
            "training": [part.training for part in self.modules()],
        }

    def restore(self, stored: Mapping[str, Any]) -> None:
        parts = (part for part in self.modules() if isinstance(part, DeviceModule) and part.held)
        with torch.no_grad():
            for part, held in zip(parts, stored["held"], strict=True):
                for name, values in held.items():
                    own = getattr(part, name)
                    if values is not None:
                        own.copy_(torch.tensor(values, device="cpu").view(own.dtype).view(own.shape))
            for tensor, values in zip((*self.parameters(), *self.buffers()), stored["weights"], strict=True):
                tensor.copy_(values)
        for module, training in zip(self.modules(), stored["training"], strict=True):
            module.training = training

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return rebuild, (PICKLE_VERSION, type(self), self.settings, torch.empty(0, device=self.device), self.stored())

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(self.__getstate__())  # type: ignore[no-untyped-call]
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        with torch.inference_mode(False):
            DeviceModule.__setstate__(twin, copy.deepcopy(self.__getstate__(), memo))  # type: ignore[no-untyped-call]
        return twin


def rebuild(version: int, kind: type[Configured], settings: dict[str, Any], place: Tensor, stored: Any) -> Configured:
    """What pickles call, so it keeps this name and this module."""
    if version > PICKLE_VERSION:
        raise UnsupportedError(f"this module was pickled in format {version}; upgrade torchray to load it")
    args, kwargs = arguments(kind, settings)
    with torch.inference_mode(False), warnings.catch_warnings(action="ignore", category=MountWarning):
        module = kind(*args, **kwargs).to(place.device)
        module.restore(stored)
    return module
