"""Noise stages, by their distributions."""

import numpy as np
import pytest
import torch
from scipy import ndimage, stats

from tests.helpers import FLOOR, about, close, on_carrier, posed, run, stepped
from torchray import DepthCamera, Mount, Pinhole, Pipeline, nn

MISS = 9.0
RANDOM = {
    "range": lambda: nn.RangeNoise(0.1, linear=0.1),
    "dropout": lambda: nn.Dropout(0.3),
    "edges": lambda: nn.EdgeHoles(0.01, probability=0.5),
    "patches": lambda: nn.Patches(2, height=(1, 4), width=(2, 5), on="all", fill=1.0),
    "stereo": lambda: nn.StereoNoise(focal_length=50, baseline=0.05, sigma=0.5),
    "d435": nn.d435,
    "latency": lambda: nn.Latency((0, 3), redraw=0.5),
    "freeze": lambda: nn.Freeze(0.4, frames=(1, 2)),
}


def spoil(stage, value, valid=None):
    valid = torch.ones_like(value, dtype=torch.bool) if valid is None else valid
    return stepped(stage, value.where(valid, MISS), valid, MISS)


def through_a_pipeline(stage, envs, device="cpu", **options):
    """Six frames of a camera that rises and sees floor and sky, alike in every environment."""
    camera = DepthCamera(
        on_carrier(FLOOR),
        Mount(1, quat=about("y", 20)),
        Pinhole.from_fov(width=8, height=8, horizontal_deg=90),
        max_distance=MISS,
        **options,
    )
    pipeline = Pipeline(camera, stage, num_envs=envs).to(device)
    return torch.stack([run(pipeline, posed([(0, 0, 1 + 0.01 * step)] * envs)) for step in range(6)])


@pytest.mark.parametrize("name", RANDOM)
def test_noise_repeats_under_a_seed_and_only_then(device, name):
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(through_a_pipeline(RANDOM[name](), 16, device)["depth"])
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2])


@pytest.mark.parametrize("name", RANDOM)
def test_environments_are_independent(name):
    totals = through_a_pipeline(RANDOM[name](), 4000)["depth"][-1].flatten(1).double().sum(1)
    assert totals.std() > 0
    for distance in (1, 2, 2000):
        assert abs(np.corrcoef(totals[:-distance], totals[distance:])[0, 1]) < 0.08


@pytest.mark.parametrize("name", [*RANDOM, "quantize", "margins"])
@pytest.mark.parametrize("fill", [MISS, 0.0, float("nan")])
def test_noise_never_turns_a_miss_into_a_return(name, fill):
    stage = (RANDOM | {"quantize": lambda: nn.Quantize(0.7), "margins": lambda: nn.BlindMargins(top=5)})[name]()
    noisy, sky = through_a_pipeline(stage, 32, fill=fill), ~through_a_pipeline(torch.nn.Identity(), 32)["valid"]
    assert sky.any()
    assert not noisy["valid"][sky].any()
    assert noisy["depth"][noisy["valid"]].isfinite().all()
    if name != "patches":
        close(noisy["depth"][~noisy["valid"]], fill)


def test_range_noise_grows_with_range_within_its_band():
    ranges = torch.tensor([0.5, 1, 2, 4, 5]).expand(20000, 5)
    errors = spoil(nn.RangeNoise(0.01, linear=0.02, quadratic=0.005, band=(1, 4)), ranges).value - ranges
    assert not errors[:, [0, 4]].any()
    for column, sigma in ((1, 0.035), (2, 0.07), (3, 0.17)):
        assert stats.kstest(errors[:, column], "norm", (0, sigma)).pvalue > 1e-3


def test_dropout_rate():
    reading = spoil(nn.Dropout(0.2, band=(2, float("inf")), fill=0), torch.tensor([1.0, 3]).expand(20000, 2))
    close((~reading.valid).float().mean(0), [0, 0.2], 0.01)
    assert torch.equal(reading.value == 0, ~reading.valid)


def test_quantize():
    close(nn.Quantize(0.25)(torch.tensor([[0.1, 0.13, 1.9, -0.4]])), [0, 0.25, 2, -0.5])


@pytest.mark.parametrize(("width", "row"), [(1, [1, 1, 0, 0, 1, 1, 1, 0, 0]), (2, [1, 0, 0, 0, 0, 1, 0, 0, 0])])
def test_holes_lie_beside_steps_and_misses(width, row):
    image = torch.tensor([1, 1.05, 1.1, 2, 2, 2, 2, 2, 0]).expand(1, 1, 4, 9)
    stage = nn.EdgeHoles(0.1, width=width)
    close(spoil(stage, image, image > 0).valid, row)
    close(spoil(stage, image.mT, image.mT > 0).valid.mT, row)


def test_edge_hole_rate():
    image = torch.tensor([1.0, 1, 2, 2]).expand(5000, 1, 2, 4)
    close((~spoil(nn.EdgeHoles(0.1, probability=0.3), image).valid).float().mean((0, 1, 2)), [0, 0.3, 0.3, 0], 0.015)


def test_patches_are_rectangles_of_uniform_size_and_place():
    lost = ~spoil(nn.Patches(1, height=(2, 4), width=3, probability=0.8), torch.ones(4000, 1, 8, 7)).valid[:, 0].numpy()
    boxes = [box for image in lost for box in ndimage.find_objects(image.astype(int))]
    tops, heights, lefts, widths = np.array(
        [(r.start, r.stop - r.start, c.start, c.stop - c.start) for r, c in boxes]
    ).T
    assert lost.sum() == (heights * widths).sum()
    close(len(boxes) / 4000, 0.8, 0.025)
    assert set(widths) == {3}
    for values, count in ((heights - 2, 3), (lefts, 5), (tops[heights == 4], 5)):
        close(np.bincount(values) / len(values), [1 / count] * count, 0.045)


@pytest.mark.parametrize(
    ("options", "row"),
    [
        ({}, [5, 5, MISS]),
        ({"band": (0, 0.5)}, [5, 2, MISS]),
        ({"on": "misses"}, [0.2, 2, 5]),
        ({"on": "all"}, [5, 5, 5]),
    ],
)
def test_patches_cover_what_they_are_told_to(options, row):
    image = torch.tensor([[[0.2, 2, 0]]])
    close(spoil(nn.Patches(1, height=9, width=9, fill=5, **options), image, image > 0).value, row)


def test_blind_margins():
    close(nn.BlindMargins(top=1, right=2)(torch.ones(1, 3, 4))[0], [[0, 0, 0, 0], [1, 1, 0, 0], [1, 1, 0, 0]])


def test_stereo_error_is_gaussian_in_disparity_and_quantised():
    stage = nn.StereoNoise(focal_length=400, baseline=0.05, sigma=0.25, resolution=1 / 32, max_disparity=100)
    reading = spoil(stage, torch.tensor([0.1, 1, 4]).expand(20000, 3))
    close(reading.valid, [False, True, True])
    disparity = 20 / reading.value[:, 1:].double()
    close(disparity * 32, (disparity * 32).round(), 1e-3)
    dithered = disparity - torch.tensor([20, 5]) + (torch.rand_like(disparity) - 0.5) / 32
    assert stats.kstest(dithered.flatten(), "norm", (0, 0.25)).pvalue > 1e-3


@pytest.mark.parametrize("depth", [1.0, 3.0])
def test_the_d435_has_its_published_error(depth):
    noisy = nn.d435()(torch.full((50, 1, 30, 30), depth))
    close((noisy == 0).float().mean(), 0.005, 0.002)
    close(noisy[noisy > 0].std() / (depth**2 * 0.08 / (447 * 0.05)), 1, 0.03)


def ages(stage, steps, envs=3000, reset_at=()):
    frames = [stage(torch.full((envs, 1), float(step)), torch.full((envs,), step in reset_at)) for step in range(steps)]
    return (torch.arange(steps) - torch.cat(frames, 1)).long()


def test_a_fixed_latency():
    close(ages(nn.Latency(2), 7, reset_at=[4]), [0, 1, 2, 2, 0, 1, 2])


@pytest.mark.parametrize("redraw", [0.0, 0.4])
def test_a_drawn_latency_is_uniform_and_changes_at_its_rate(redraw):
    delays = ages(nn.Latency((1, 4), redraw=redraw), 12)[:, 4:]
    close(delays[:, -1].bincount() / len(delays), [0, 0.25, 0.25, 0.25, 0.25], 0.03)
    close((delays.diff() != 0).float().mean(), redraw * 0.75, 0.015)


def test_a_freeze_repeats_a_frame_and_ends_at_reset():
    stale = ages(nn.Freeze(0.02, frames=3), 60, reset_at=[59])
    assert not stale[:, [0, 59]].any()
    close((stale[:, 1:-1][stale[:, :-2] == 0] == 1).float().mean(), 0.02, 0.002)
    ended = stale[:, :-2][stale[:, 1:-1] == 0]
    assert set((ended % 3).tolist()) == {0}
