"""Checks of arguments, with errors that quote the bad value."""

import difflib
import math
import operator
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchray.errors import TorchrayError, UnsupportedError

Array = NDArray[Any]


def whole(name: str, value: Any, *, least: int = 0, most: float = math.inf) -> int:
    try:
        result = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        result = None
    if result is None or not least <= result <= most:
        raise TorchrayError(f"{name} must be a whole number{_bounds(least, most)}; got {value!r:.200}")
    if result >= 2**63:
        raise TorchrayError(f"{name} must fit in 64 bits; got {value!r:.200}")
    return result


def number(name: str, value: Any, *, least: float = -math.inf, most: float = math.inf) -> float:
    try:
        result = math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result) or not least <= result <= most:
        text = "the text " * isinstance(value, str)
        raise TorchrayError(f"{name} must be a finite number{_bounds(least, most)}; got {text}{value!r:.200}")
    return result


def positive(name: str, value: Any, *, most: float = math.inf) -> float:
    if number(name, value, most=most) <= 0:
        raise TorchrayError(f"{name} must be above 0; got {value!r}")
    return float(value)


def probability(name: str, value: Any) -> float:
    return number(name, value, least=0, most=1)


def fill(value: Any) -> float | None:
    """NaN and infinity are allowed."""
    if value is not None and not isinstance(value, int | float):
        raise TorchrayError(f"fill must be a number, such as 0.0 or float('nan'); got {value!r}")
    return None if value is None else float(value)


def device(value: Any) -> torch.device:
    """With its index, as tensors report theirs."""
    try:
        place = torch.device(value)
    except (RuntimeError, TypeError):
        raise TorchrayError(f"device must be 'cpu', 'cuda' or a torch.device; got {value!r}") from None
    if place.type == "cuda" and not torch.cuda.is_available():
        raise UnsupportedError("torch finds no CUDA device; use the device 'cpu'")
    return torch.empty(0, device=place).device


def _bounds(least: float, most: float) -> str:
    if most == math.inf:
        return "" if least == -math.inf else f" of at least {least:g}"
    return f" of at most {most:g}" if least == -math.inf else f" from {least:g} to {most:g}"


def array(name: str, value: Any, shape: tuple[int | str, ...], *, integer: bool = False) -> Array:
    """A finite float64 or int64 copy. An axis of `shape` given as a word may have any length."""
    wanted = f"[{', '.join(map(str, shape))}]"
    if isinstance(value, Tensor):  # NumPy has no bfloat16, which autocast makes
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    kind = "whole numbers" if integer else "numbers"
    if (text := _text_in(value)) is not None:
        raise TorchrayError(f"{name} must hold {kind}; got text, such as {text:.60}")
    try:
        result = np.array(value)
    except ValueError:
        raise TorchrayError(f"{name} must have the shape {wanted}; its rows differ in length") from None
    if result.size and result.dtype.kind not in ("iu" if integer else "iuf"):
        raise TorchrayError(f"{name} must hold {kind}; got {result.dtype.name}, such as {result.flat[0]!s:.60}")
    if not result.size and 0 in shape:
        result = result.reshape([0 if isinstance(size, str) else size for size in shape])
    fits = (isinstance(size, str) or size == actual for size, actual in zip(shape, result.shape, strict=False))
    if result.ndim != len(shape) or not all(fits):
        raise TorchrayError(f"{name} must have the shape {wanted}; got {list(result.shape)}")
    if not np.isfinite(result).all():
        where = np.argwhere(~np.isfinite(result))[0]
        raise TorchrayError(f"{name} must be finite; {name}{where.tolist()} is {result[tuple(where)]}")
    return result.astype(np.int64 if integer else np.float64)


def _text_in(value: Any) -> str | None:
    """NumPy would give every element the room of the longest string, which a small file can make terabytes."""
    level = [value]
    for _ in range(64):  # the most that NumPy nests
        level = [item for part in level if isinstance(part, list | tuple) for item in part]
        types = set(map(type, level))
        if str in types:
            return next(item for item in level if isinstance(item, str))
        if not types & {list, tuple}:
            break
    return None


def path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TorchrayError(f"expected a path; got {type(value).__name__}")
    # Not Path.expanduser, which raises for a name such as "~draft.xml".
    return Path(os.path.expanduser(value))


def unit_quaternions(name: str, value: Any, shape: tuple[int | str, ...]) -> Array:
    quat = array(name, value, shape)
    largest = np.abs(quat).max(-1, keepdims=True)
    if (largest < 1e-9).any():
        raise TorchrayError(f"{name} holds a zero quaternion; the identity is (1, 0, 0, 0), in the order wxyz")
    # The square of a huge one would overflow.
    quat = np.where(largest > 1e9, quat / largest, quat)
    unit: Array = quat / np.linalg.norm(quat, axis=-1, keepdims=True)
    return unit


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise TorchrayError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return value


def choices(name: str, values: str | Iterable[str], allowed: Collection[str]) -> tuple[str, ...]:
    chosen = [choice(name, value, allowed) for value in ([values] if isinstance(values, str) else values)]
    if not chosen:
        raise TorchrayError(f"{name} is empty; choose from {', '.join(map(repr, allowed))}")
    return tuple(dict.fromkeys(chosen))


def unknown_name(kind: str, name: str, known: Iterable[str]) -> TorchrayError:
    """The error for a name that matches nothing, with the nearest that exist."""
    names = [candidate for candidate in known if candidate]
    if not names:
        return TorchrayError(f"no {kind} matches {name!r}: none has a name")

    def likeness(candidate: str) -> tuple[bool, float]:
        matcher = difflib.SequenceMatcher(None, name.lower(), candidate.lower())
        return name.lower() in candidate.lower(), matcher.ratio()

    nearest = sorted(names, key=likeness, reverse=True)[:4]
    return TorchrayError(f"no {kind} matches {name!r}; the nearest are {', '.join(map(repr, nearest))}")
