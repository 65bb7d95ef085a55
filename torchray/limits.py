"""The largest inputs that torchray takes. docs/limits.md lists them."""

import math
from typing import Any

from torchray import checks
from torchray.errors import UnsupportedError

LIMITS = {
    "geoms": 1_000_000,
    "bodies": 1_000_000,
    "meshes": 1_000_000,
    "height fields": 10_000,
    "triangles": 20_000_000,
    "vertices": 60_000_000,
    "heights": 40_000_000,
    "environments": 2**22,
    # Of 32 words each, which the kernels index with 32 bits.
    "variable geoms over all environments": 50_000_000,
    # The trees of meshes and height fields, with a copy for each environment of those that differ.
    "bytes of surfaces": 2**32,
    "rays": 2**24,
    "frames": 2**16,
    "stored values": 2**34,
    # Each is a pass over the data, and is unrolled by the compiler.
    "passes": 1024,
    "bytes of a file": 2**29,
    "bytes of a table": 2**28,
    "bytes of Ouster metadata": 2**24,
    # A calibration has some kilobytes, or some hundreds with the corners that it was made from.
    "bytes of YAML": 2**20,
    "rings": 1024,
    "columns of an Ouster": 2**14,
    "nodes of a file": 10_000_000,
    # A scene at every limit at once fits.
    "bytes of a saved scene": 2**32,
    "bytes of names": 2**27,
}


def check(subject: str, count: float, unit: str) -> None:
    """Call it before anything of that size is made."""
    if count > LIMITS[unit]:
        raise UnsupportedError(f"{subject} has {count:,.0f} {unit}, and the limit is {LIMITS[unit]:,}; use fewer")


def check_bytes(subject: str, count: int, most: int) -> None:
    if count > most:
        raise UnsupportedError(f"{subject} has {count:,} bytes, and the limit is {most:,}")


def elements(value: Any) -> int:
    """Of an array or a tensor, which may be a view that takes no memory yet. A list takes its own, and counts as 1."""
    return int(math.prod(getattr(value, "shape", ())))


def environments(num_envs: Any) -> int:
    envs = checks.whole("num_envs", num_envs)
    check("num_envs", envs, "environments")
    return envs


def passes(name: str, value: Any, *, least: int = 1) -> int:
    return checks.whole(name, checks.whole(name, value, least=least), least=least, most=LIMITS["passes"])
