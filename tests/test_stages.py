"""The deterministic stages, on plain tensors."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from tests.helpers import close, stepped
from torchray import TorchrayError, nn


def test_crop_then_resize():
    image = (10 * torch.arange(4.0)[:, None] + torch.arange(6.0))[None, None]
    close(nn.Resize(2, 2)(nn.Crop(top=1, left=2, right=1)(image))[0, 0], [[14.75, 16.25], [29.75, 31.25]])


def test_nearest_resize_takes_the_pixel_under_each_centre():
    image = torch.arange(35, dtype=torch.int32).reshape(1, 5, 7)
    expected = torch.nn.functional.interpolate(image[None].float(), (3, 9), mode="nearest-exact")[0]
    assert torch.equal(nn.Resize(3, 9, mode="nearest")(image), expected.int())


@pytest.mark.parametrize(("size", "sigma"), [(1, 1.0), (3, 1.0), (7, 0.8)])
def test_blur_equals_scipys(size, sigma):
    image = torch.rand(2, 3, 6, 9)
    expected = ndimage.gaussian_filter(image.numpy(), sigma, radius=size // 2, mode="mirror", axes=(2, 3))
    close(nn.GaussianBlur(size, sigma=sigma)(image), expected, 1e-6)


def test_normalize_clamps_then_maps():
    values = torch.tensor([[0.0, 1, 1.5, 3, 9]])
    close(nn.Normalize(1, 3)(values), [0, 0, 0.25, 1, 1])
    close(nn.Normalize(1, 3, to=(1, -1))(values), [1, 1, 0.5, -1, -1])


def test_the_mask_follows_crops_and_resizes():
    valid = torch.ones(1, 1, 5, 6, dtype=torch.bool)
    valid[0, 0, 1, 3] = False
    cropped = stepped(nn.Crop(top=1, left=2), valid.float(), valid)
    assert (~cropped.valid).nonzero().tolist() == [[0, 0, 0, 1]]
    for size in ((2, 2), (4, 4), (7, 9)):
        for mode in ("bilinear", "nearest"):
            resized = stepped(nn.Resize(*size, mode=mode), cropped.value, cropped.valid)
            assert torch.equal(resized.valid, resized.value > 1 - 1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_history_equals_a_list_per_environment(seed):
    rng = np.random.default_rng(seed)
    frames, stride, delay = rng.integers([1, 1, 0], 5).tolist()
    history, episodes = nn.History(frames, stride=stride, delay=delay), [[], [], []]
    for _ in range(50):
        x, reset = torch.rand(3, 2, 1, 2), torch.rand(3) < 0.08
        output = history(x, reset)
        for env in range(3):
            episodes[env] = [x[env]] if reset[env] else [*episodes[env], x[env]]
            ages = [delay + stride * k for k in reversed(range(frames))]
            assert torch.equal(
                output[env], torch.cat([episodes[env][max(len(episodes[env]) - 1 - age, 0)] for age in ages])
            )


def test_history_stacks_what_is_no_image_on_a_new_axis():
    assert nn.History(3)(torch.zeros(2, 5)).shape == (2, 3, 5)
    assert nn.History(3)(torch.zeros(2, 16, 5)).shape == (2, 3, 16, 5)


def test_only_the_current_frame_of_a_history_has_a_gradient():
    history, x = nn.History(3), torch.ones(1, 1, requires_grad=True)
    gradients = [torch.autograd.grad(history(x).sum(), x)[0].item() for _ in range(3)]
    assert gradients == [3, 1, 1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Crop(top=3, bottom=1)(torch.zeros(1, 4, 6)), "top=3 and bottom=1 .* 4 rows.* less than 4"),
        (lambda: nn.Crop(left=-1), "left .* at least 0; got -1"),
        (lambda: nn.Crop(left=1)(torch.zeros(1, 6)), r"images .* got \[envs, 6\]"),
        (lambda: nn.Resize(0, 4), "height .* got 0"),
        (lambda: nn.GaussianBlur(4, sigma=1), "odd.* got 4"),
        (lambda: nn.GaussianBlur(3, sigma=-1), "sigma must be above 0; got -1"),
        (lambda: nn.GaussianBlur(9, sigma=1)(torch.zeros(1, 4, 6)), "size 9 .* 4 x 6"),
        (lambda: nn.Normalize(2, 2), "low < high; got 2 and 2"),
        (lambda: nn.History(0), "frames .* got 0"),
        (lambda: nn.History(2, delay=(3, 1)), "delay .* at least 3; got 1"),
        (lambda: nn.History(2)(torch.zeros(2, 1), torch.zeros(2)), "reset must be torch.bool"),
        (lambda: nn.RangeNoise(-0.1), "sigma .* at least 0; got -0.1"),
        (lambda: nn.RangeNoise(1, band=(2, 1)), r"got \(2, 1\)"),
        (lambda: nn.StereoNoise(focal_length=400, baseline=0.05, sigma=-1), "sigma .* got -1"),
        (lambda: nn.Dropout(5), "from 0 to 1; got 5"),
        (lambda: nn.Patches(1, height=1, width=1, on="sky"), "'misses'.* got 'sky'"),
    ],
)
def test_bad_stages_name_the_value_and_the_remedy(make, message):
    with pytest.raises(TorchrayError, match=message):
        make()
