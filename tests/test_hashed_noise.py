"""The numbers that stages draw, by their distributions and their correlations."""

import numpy as np
import pytest
import torch
from scipy import stats

from torchray.clock import Clock
from torchray.ledger import Ledger

FRAMES, ENVS, SIDE = 24, 24, 40


def draws(kind):
    """[frames, envs, two draws, rows, columns]."""
    clock, frames = Clock(ENVS), []
    for _ in range(FRAMES):
        tick = clock(ENVS, {}, ledger := Ledger())
        frames.append(torch.stack([getattr(tick, kind)(SIDE, SIDE) for _ in range(2)], 1))
        ledger.commit([])
    return torch.stack(frames).double().numpy()


@pytest.mark.parametrize(("kind", "law"), [("uniform", stats.uniform), ("normal", stats.norm)])
def test_the_distribution_holds_overall_within_a_frame_and_at_a_pixel(kind, law):
    x = draws(kind)
    assert stats.kstest(x.ravel(), law.cdf).pvalue > 1e-3
    for samples in (x[:, :, 0].reshape(FRAMES * ENVS, -1), x[:, :, 0, :8].reshape(FRAMES * ENVS, -1).T):
        assert stats.kstest(stats.kstest(samples, law.cdf, axis=1).pvalue, "uniform").pvalue > 1e-3


def test_the_gaussians_tails_and_rare_chances():
    x = draws("normal")
    for limit in (3, 4):
        assert stats.binomtest(int((abs(x) > limit).sum()), x.size, 2 * stats.norm.sf(limit)).pvalue > 1e-3
    tick = Clock(100)(100, {}, Ledger())
    assert stats.binomtest(int(tick.chance(1e-4, 20_000).sum()), 2_000_000, 1e-4).pvalue > 1e-3
    assert tick.chance(1, 9999).all()
    assert not tick.chance(0, 9999).any()


@pytest.mark.parametrize("axis", range(5), ids=["frames", "environments", "draws", "rows", "columns"])
def test_neighbours_are_independent(axis):
    x = np.moveaxis(draws("uniform"), axis, 0)
    for lag in range(1, min(len(x), 4)):
        a, b = x[:-lag].ravel(), x[lag:].ravel()
        assert abs(np.corrcoef(a, b)[0, 1]) < 4 / len(a) ** 0.5
        # Pairs fill the square evenly, which a dependence with no correlation would not.
        assert stats.chisquare(np.histogram2d(a, b, 16, [(0, 1)] * 2)[0].ravel()).pvalue > 1e-4


def test_no_two_frames_or_pixels_are_alike():
    images = draws("normal")[:, :, 0].reshape(FRAMES * ENVS, -1)
    for samples in (images, images.T):
        pairs = np.corrcoef(samples)[np.triu_indices(len(samples), 1)] * samples.shape[1] ** 0.5
        assert abs(pairs).max() < 6.5
        assert pairs.std() == pytest.approx(1, abs=0.02)
