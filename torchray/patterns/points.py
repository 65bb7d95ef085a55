"""Points [n, 2] for height scans: x forward, y left."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchray import checks, limits
from torchray.errors import TorchrayError


def grid(*, size: tuple[float, float], resolution: float) -> Tensor:
    """A centred grid that includes its edges. Point i * columns + j has the i-th y and the j-th x, both rising."""
    resolution = checks.positive("resolution", resolution)
    extents = [checks.number("size", extent, least=0) for extent in checks.array("size", size, (2,)).tolist()]
    limits.check("the grid", math.prod(extent / resolution + 1 for extent in extents), "rays")
    axes = []
    for extent in extents:
        steps = extent / resolution
        if abs(steps - round(steps)) > 1e-4:
            nearest = f"{math.floor(steps) * resolution:g} or {math.ceil(steps) * resolution:g}"
            raise TorchrayError(f"a size of {extent:g} is no multiple of the resolution {resolution:g}; use {nearest}")
        axes.append((np.arange(round(steps) + 1) - round(steps) / 2) * resolution)
    return torch.tensor(np.stack(np.meshgrid(*axes), -1).reshape(-1, 2), dtype=torch.float32)


def rings(radii: Sequence[float], *, points: int | Sequence[int], centre: bool = True) -> Tensor:
    """The centre, then each ring from +x anticlockwise. `points` is one count for all rings, or one for each."""
    sizes = checks.array("radii", radii, ("rings",))
    counts = checks.array(
        "points", [points] * len(sizes) if isinstance(points, int) else points, sizes.shape, integer=True
    )
    limits.check("the pattern", sum(map(abs, counts.tolist())) + centre, "rays")
    parts = [np.zeros((int(centre), 2))]
    for radius, count in zip(sizes.tolist(), counts.tolist(), strict=True):
        angles = np.arange(checks.whole("points", count, least=1)) * 2 * np.pi / count
        parts.append(checks.positive("a radius", radius) * np.c_[np.cos(angles), np.sin(angles)])
    return torch.tensor(np.concatenate(parts), dtype=torch.float32)
