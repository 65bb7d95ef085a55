"""Compares the layout that a checkpoint was trained on with the one at hand."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from torchray.errors import TorchrayError, UnsupportedError
from torchray.settings import UPGRADES

VERSION = 2
# Above the rounding of float32 settings on another platform, and below any change that a user would mean.
TOLERANCE = 1e-6


def plain(layout: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON would give it back, so that any store keeps it and `weights_only` loads it."""
    result: dict[str, Any] = json.loads(json.dumps(layout), parse_constant=str)
    return result


def check(saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    if not isinstance(saved, Mapping) or not isinstance(saved.get("version"), int):
        raise TorchrayError(f"expected a spec, a dict with a version; got {saved!r:.200}")
    if saved["version"] > VERSION:
        raise UnsupportedError(f"this spec is in format {saved['version']}; upgrade torchray to load it")
    lines = list(_differences("", UPGRADES["spec"](saved, current), current))
    if lines:
        raise TorchrayError("\n  ".join(["the checkpoint was made for other observations:", *lines]))


def _differences(path: str, saved: Any, current: Any) -> Iterator[str]:
    if path.endswith(".sensor.mounts") and any(isinstance(mounts, Mapping) for mounts in (saved, current)):
        if not _overlap(saved, current):
            yield _line(path, saved, current)
    elif isinstance(saved, Mapping) and isinstance(current, Mapping):
        # Another terrain has other geoms to label.
        shared = [key for key in saved if key in current]
        for key in shared if path.endswith(".sensor.labels") else dict.fromkeys([*saved, *current]):
            yield from _differences(f"{path}.{key}", saved.get(key, "absent"), current.get(key, "absent"))
    elif isinstance(saved, list) and isinstance(current, list) and len(saved) == len(current) and saved:
        inner = [
            line
            for i, pair in enumerate(zip(saved, current, strict=True))
            for line in _differences(f"{path}[{i}]", *pair)
        ]
        if inner:
            yield from inner if isinstance(saved[0], Mapping) else [_line(path, saved, current)]
    elif isinstance(saved, float) and isinstance(current, float):
        if not math.isclose(saved, current, rel_tol=TOLERANCE, abs_tol=TOLERANCE):
            yield _line(path, saved, current)
    elif saved != current:
        yield _line(path, saved, current)


def _overlap(*mounts: Any) -> bool:
    """Mounts that differ between environments are ranges, and evaluation may use other values within them."""
    try:
        ends = np.array(
            [(part["low"], part["high"]) if isinstance(part, Mapping) else (part, part) for part in mounts], float
        )
    except (KeyError, ValueError, TypeError):
        return False
    return bool((ends[:, 0].max(0) <= ends[:, 1].min(0) + TOLERANCE).all())


def _line(path: str, saved: Any, current: Any) -> str:
    return f"{path.removeprefix('.').removeprefix('parts.')}: saved {saved!s:.300}, here {current!s:.300}"
