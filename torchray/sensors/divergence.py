"""A beam that has a width: a cone of rays, of which one is chosen as its return."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchray import checks, limits
from torchray.checks import Array
from torchray.errors import TorchrayError
from torchray.module import DeviceModule
from torchray.nn.cloud import gathered
from torchray.patterns import Beams


class Cones(DeviceModule):
    """`count` rays for each beam: first all the beams' own, and then the others."""

    def __init__(self, beams: Beams, divergence_deg: Any, count: int, returns: str) -> None:
        super().__init__()
        pair = np.broadcast_to(checks.array("divergence_deg", divergence_deg, (2,) * bool(np.ndim(divergence_deg))), 2)
        self.angles = tuple(checks.number("divergence_deg", float(x), least=0, most=170) for x in pair)
        self.returns = checks.choice("returns", returns, ("first", "last", "strongest"))
        if not any(self.angles):
            raise TorchrayError("a beam with no width has one ray and one return; give divergence_deg too")
        self.count, self.needs = checks.whole("rays_per_beam", count, least=3), ("signal",) * (returns == "strongest")
        limits.check("the pattern, with its rays per beam,", math.prod(beams.shape) * self.count, "rays")
        centre, azimuth = beams.directions[:, None], beams.azimuth[:, None]
        left = np.stack([-np.sin(azimuth), np.cos(azimuth), np.zeros_like(azimuth)], -1)
        across, up = (_disc(self.count) * np.tan(np.radians(self.angles) / 2)).T[..., None, None, None]
        rays = centre + across * left + up * np.cross(centre, left)
        self.directions = self.constant(rays / np.linalg.norm(rays, axis=-1, keepdims=True)).flatten(1, 3)
        origins = np.zeros((1, 3)) if beams.origins is None else np.tile(beams.origins.reshape(-1, 3), (self.count, 1))
        self.origins = self.constant(origins[None])

    def choose(self, hits: Mapping[str, Tensor], wanted: Collection[str]) -> dict[str, Tensor]:
        """From hits [envs, count * beams, ...] to the one that each beam reports."""
        value = hits["distance"]
        score = hits["signal"] if self.returns == "strongest" else value if self.returns == "last" else -value
        best = torch.where(hits["hit"], score.detach(), -math.inf).unflatten(1, (self.count, -1)).max(1).indices
        chosen = torch.arange(best.shape[1], device=best.device).add(best, alpha=best.shape[1])
        return {name: gathered(x, chosen) for name, x in hits.items() if name in ("distance", "hit", *wanted)}


def _disc(count: int) -> Array:
    """Points [count, 2]: the centre, then evenly spaced circles out to the rim, as 1 + 6 + 12 + ... would fill them."""
    circles = max(round((math.sqrt(12 * count - 3) - 3) / 6), 1)
    radii = np.arange(circles + 1)
    counts = np.diff(np.round(radii.cumsum() / radii.sum() * (count - 1)).astype(int))
    points = np.concatenate(
        [[0], *(i / circles * np.exp(2j * np.pi * np.arange(n) / n) for i, n in enumerate(counts, 1))]
    )
    return np.stack([points.real, points.imag], -1)
