"""A LiDAR's pattern, of which pickles of format 1 kept only the float32 tables that it cast from."""

import numpy as np

from torchray.checks import Array
from torchray.migrations.building import Old
from torchray.patterns import Beams

# Angles that differ by less than this differ by the rounding of their directions.
ROUNDING = 2e-7
# How far before its boundary a sector starts, as a fraction of it.
EARLY = 1e-6


def beams_of(old: Old) -> Beams:
    shape = old["scans"], *old["shape"]
    x, y, z = np.moveaxis(old["directions"].double().numpy(force=True).reshape(*shape, 3), -1, 0)
    azimuth, elevation = _evened(np.arctan2(y, x)), _evened(np.arctan2(z, np.hypot(x, y)))
    if "sectors" in old:
        sector = old["sector_of"].numpy(force=True).reshape(shape)
        azimuth, elevation = _in_sectors(azimuth, elevation, sector, *(1, *old["sectors"])[-2:])
    origins = old["origins"].numpy(force=True)
    return Beams(
        azimuth,
        elevation,
        origins=origins.reshape(*shape[1:], 3) if origins.any() else None,
        firing=_firing(old).reshape(shape[1:]) if old["sweep"] else None,
    )


def _evened(angles: Array) -> Array:
    """Rings and columns get one angle again, so that a config lists it once."""
    for axis in range(3):
        if np.ptp(angles, axis=axis).max() < ROUNDING:
            angles = np.broadcast_to(angles.mean(axis, keepdims=True), angles.shape)
    return angles


def _in_sectors(azimuth: Array, elevation: Array, sector: Array, bands: int, slices: int) -> tuple[Array, Array]:
    """Moves back the beams that rounding has taken across a boundary."""

    def back(past_start: Array) -> Array:
        return np.where(np.floor(past_start + EARLY) == 0, 0, np.clip(past_start, 0, 1 - 2 * EARLY) - past_start)

    if slices > 1:
        past_middle = (np.pi - azimuth) / (2 * np.pi) * slices - sector % slices - 0.5
        azimuth = azimuth - back((past_middle + slices / 2) % slices - slices / 2 + 0.5) * 2 * np.pi / slices
    if span := np.ptp(elevation):
        # The last band includes its end.
        below = np.minimum((elevation.max() - elevation) / span * bands, bands - 0.5)
        elevation = elevation - back(below - sector // slices) * span / bands
    return azimuth, elevation


def _firing(old: Old) -> Array:
    """Numbers that give the same moments: 0, 1, 2, ... if those are evenly spaced."""
    ranks: Array = old["firing"].numpy(force=True)
    done = 1 - (1 - old["moments"].double().numpy(force=True).ravel()) / old["sweep"]
    if np.allclose(done, np.arange(1, len(done) + 1) / len(done), rtol=0, atol=ROUNDING / old["sweep"]):
        return ranks
    numbers: Array = np.maximum(np.round(done * 2**24).astype(np.int64) - 1, 0)[ranks]
    return numbers
