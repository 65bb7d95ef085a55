"""Lenses that fold, and those of MJCF cameras."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch

from tests.helpers import close, on_carrier, posed
from torchray import DepthCamera, Mount, Pinhole, Randomization, TorchrayError

MODELS = ["radial_tangential", "fisheye"]


def centred(width, height, focal, **distortion):
    return Pinhole(width=width, height=height, fx=focal, fy=focal, cx=width / 2, cy=height / 2, **distortion)


def off_axis(lens):
    """Each pixel's angle from the axis, or NaN."""
    rays = lens.unproject(lens.pixels()).numpy()
    return np.where(rays.any(-1), np.arctan2(np.hypot(rays[..., 1], rays[..., 2]), rays[..., 0]), np.nan)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("width", "height", "focal", "k1", "k2"),
    [
        (1280, 800, 415, -0.018, -0.007),
        (64, 48, 45, -0.35, 0.045),  # rises again after its fold
        (64, 48, 18, 0.6, -0.25),  # images its fold further out than it is
    ],
)
def test_pixels_past_the_fold_have_no_ray_and_all_others_their_first(model, width, height, focal, k1, k2):
    lens = centred(width, height, focal, **{model: (k1, k2, 0, 0)})
    true = np.linspace(0, 3, 300_000)
    imaged = true * (1 + k1 * true**2 + k2 * true**4)
    fold, radius = np.argmax(np.diff(imaged) < 0), lens.pixels().norm(dim=-1).numpy() / focal
    expected = np.interp(radius, imaged[:fold], true[:fold], right=np.nan)
    clear = abs(radius - imaged[fold]) > 1e-4
    assert np.isnan(expected[0, 0])
    close(off_axis(lens)[clear], (expected if model == "fisheye" else np.arctan(expected))[clear], 1e-4)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_camera_misses_past_the_fold_also_with_a_random_lens(compiled):
    for k1 in (-0.35, -0.36):
        lens = centred(16, 12, 11, radial_tangential=(k1, 0.045, 0.001, 0))
        options = {"max_distance": 9, "num_envs": 1, "randomize": Randomization(focal_length=1e-4)}
        camera = DepthCamera(on_carrier('<geom size="3"/>'), Mount("carrier"), lens, **options)
        step = torch.compile(camera, backend="eager", fullgraph=True) if compiled else camera
        valid = step(posed([(0, 0, 0)]))["valid"][0, 0]
        assert torch.equal(valid, lens.directions().any(-1))
        assert (valid[0, 0], valid[6, 8]) == (False, True)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("k1", [-2, -1e300])
def test_a_lens_that_folds_near_its_axis_is_refused(model, k1):
    with pytest.raises(TorchrayError, match=f"{model}=.*most pixels have no ray"):
        centred(64, 40, 50, **{model: (k1, 0, 0, 0)})


def test_a_circular_fisheye_may_leave_most_of_its_image_dark():
    angles = off_axis(centred(64, 32, 12, fisheye=(-0.1, 0, 0, 0)))
    assert np.isnan(angles).mean() > 0.6
    assert np.nanmax(angles) > np.pi / 2


@pytest.mark.parametrize("model", MODELS)
def test_a_lens_is_a_plain_value_whatever_held_its_coefficients(model):
    omegaconf = pytest.importorskip("omegaconf", reason="Hydra is not installed")
    values = (-0.25, 0.0, 0.0, 0.0)
    lens = centred(8, 6, 5, **{model: values})
    for given in (list(values), omegaconf.ListConfig(values), np.array([values]), torch.tensor(values)):
        other = centred(8, 6, 5, **{model: given})
        assert {other, pickle.loads(pickle.dumps(other)), Pinhole(**dataclasses.asdict(other))} == {lens}
        assert [type(value) for value in getattr(other, model)] == [float] * 4
    assert torch.equal(pickle.loads(pickle.dumps(lens)).directions(), lens.directions())
