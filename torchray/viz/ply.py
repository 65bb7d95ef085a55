"""Writes points as PLY."""

import os
from typing import Any

from torchray import checks
from torchray.viz.arrays import cloud


def save_ply(path: str | os.PathLike[str], points: Any, *, valid: Any = None) -> None:
    """Save a sensor's "point" output, or any [..., 3], as binary PLY. Invalid and non-finite points are left out."""
    kept = cloud(points, valid)
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(kept)}"]
    header += [*(f"property float {axis}" for axis in "xyz"), "end_header\n"]
    checks.path(path).write_bytes("\n".join(header).encode() + kept.astype("<f4").tobytes())
