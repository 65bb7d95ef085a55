"""A beam that has a width: a cone of rays, of which one is chosen as its return."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchray import checks
from torchray.checks import Array
from torchray.patterns import Beams

RETURNS = ("first", "last", "strongest")


def checked_divergence(degrees: Any) -> tuple[float, float]:
    """Across and up."""
    pair = checks.array("divergence_deg", degrees, (2,) * bool(np.ndim(degrees)))
    across, up = (checks.number("divergence_deg", float(x), least=0, most=170) for x in np.broadcast_to(pair, 2))
    return across, up


def _disc(count: int) -> Array:
    """Points [count, 2]: the centre, then evenly spaced circles out to the rim, as 1 + 6 + 12 + ... would fill them."""
    circles = max(round((math.sqrt(12 * count - 3) - 3) / 6), 1)
    radii = np.arange(circles + 1)
    counts = np.diff(np.round(radii.cumsum() / radii.sum() * (count - 1)).astype(int))
    points = np.concatenate(
        [[0], *(i / circles * np.exp(2j * np.pi * np.arange(n) / n) for i, n in enumerate(counts, 1))]
    )
    return np.stack([points.real, points.imag], -1)


def cones(beams: Beams, divergence_deg: tuple[float, float], count: int) -> Array:
    """Unit vectors [frames, count, rings, columns, 3]. The first of each `count` is the beam's own."""
    centre, azimuth = beams.directions[:, None], beams.azimuth[:, None]
    left = np.stack([-np.sin(azimuth), np.cos(azimuth), np.zeros_like(azimuth)], -1)
    across, up = (_disc(count) * np.tan(np.radians(divergence_deg) / 2)).T[..., None, None, None]
    rays: Array = centre + across * left + up * np.cross(centre, left)
    rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
    return rays


def choose(returns: str, count: int, value: Tensor, valid: Tensor, pixels: Mapping[str, Tensor]) -> Tensor:
    """Of rays [envs, count * beams], the one [envs, beams] that each beam reports."""
    score = pixels["signal"] if returns == "strongest" else value if returns == "last" else -value
    best: Tensor = torch.where(valid, score.detach(), -math.inf).unflatten(1, (count, -1)).max(1).indices
    return torch.arange(best.shape[1], device=best.device).add(best, alpha=best.shape[1])
