"""Stereo shadows against second rays cast to the other imager, and lateral jitter against its distribution."""

import mujoco
import numpy as np
import pytest
import torch
from scipy.stats import norm
from tensordict import TensorDict

from torchray import DepthCamera, Mount, Orthographic, Pinhole, Pipeline, Scene, TorchrayError, nn, stereo_ops

BASELINE, WIDTH, HEIGHT = 0.1, 96, 8
LENS, EYE = Pinhole(width=WIDTH, height=HEIGHT, fx=80, fy=20, cx=45, cy=4), Mount("world")
WALL = '<geom type="box" size=".1 20 20" pos="3 0 0" euler="0 0 20"/>'


def model_of(geoms):
    return mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{geoms}</worldbody></mujoco>")


def posts(seed):
    rng = np.random.default_rng(seed)
    places = zip(rng.uniform(0.7, 1.8, 3), rng.uniform(-0.05, 0.05, 3) + np.array([-0.3, 0, 0.3]), strict=True)
    return model_of(WALL + "".join(f'<geom type="box" size=".05 .08 2" pos="{x} {x * y} 0"/>' for x, y in places))


def seen(model, *stages, lens=LENS, envs=1, **options):
    camera = DepthCamera(Scene.from_mujoco(model), EYE, lens, max_distance=9, **options)
    return Pipeline(camera, *stages, num_envs=envs)(TensorDict(batch_size=[envs]))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("first", ["depth", "range"])
def test_shadows_are_what_the_other_imager_cannot_see(seed, first):
    model = posts(seed)
    mujoco.mj_forward(model, data := mujoco.MjData(model))
    points = seen(model, outputs=["point"])["point"][0].movedim(0, -1).double().numpy()
    imager, geom = np.array([0, -BASELINE, 0]), np.zeros(1, np.int32)
    ways = points - imager
    reached = np.array([[mujoco.mj_ray(model, data, imager, way, None, True, -1, geom) for way in row] for row in ways])
    hidden = (reached < 0.999) | (LENS.cx - LENS.fx * ways[..., 1] / ways[..., 0] < 0)
    lost = ~seen(model, nn.StereoShadows(BASELINE), outputs=[first], envs=2)["valid"][1, 0].numpy()
    assert not (lost & ~hidden).any()
    # An object's edge lies between two pixels, so a band may lack its leftmost.
    assert not (hidden & ~lost)[:, 1:][hidden[:, :-1]].any()
    assert lost[:, 10:].sum() >= 3 * HEIGHT


@pytest.mark.parametrize("left", [1, 20])
def test_a_crop_has_the_shadows_of_the_whole_image(left):
    shadows, crop = nn.StereoShadows(BASELINE), nn.Crop(left=left, top=1)
    expected = seen(posts(0), shadows, crop)["valid"]
    assert torch.equal(seen(posts(0), crop, shadows)["valid"], expected)
    assert torch.equal(seen(posts(0), nn.Dropout(0), crop, shadows)["valid"], expected)


def test_a_resize_has_the_shadows_of_a_smaller_camera():
    shadows, small = nn.StereoShadows(BASELINE), LENS.resized(width=WIDTH // 3, height=HEIGHT)
    resized = seen(posts(0), nn.Crop(left=3), nn.Resize(HEIGHT, WIDTH // 3 - 1, mode="nearest"), shadows)["valid"]
    assert torch.equal(resized, seen(posts(0), shadows, lens=small)["valid"][..., 1:])
    assert not resized.all()


def test_the_d435_loses_the_band_of_the_closed_form():
    wall = model_of('<geom type="box" size=".1 9 9" pos=".6 0 0"/>')
    valid = seen(wall, nn.d435(edge_holes=0, dropout=0, jitter=0))["valid"][0, 0]
    assert (valid == (torch.arange(WIDTH) >= 80 * 0.05 / 0.5)).all()
    alone = nn.StereoShadows(0.05, focal_length=80)(torch.full((1, 1, HEIGHT, WIDTH), 0.5))
    assert torch.equal(alone[0, 0] > 0, valid)


@pytest.mark.parametrize("shape", [(2, 2, 5, 37), (3, 1, 1), (2, 1, 70)])
def test_the_kernels_are_their_twins(shape, kernel):
    valid, bits = torch.rand(shape) < 0.8, torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)
    depth = torch.where(valid, 0.1 + torch.rand(shape[::-1]).permute(*range(len(shape))[::-1]), torch.nan)
    for op, given, numbers in (
        (stereo_ops.shadow, depth, (0.9, 2.5, 0.2, -1)),
        (stereo_ops.jitter, bits, ((9000, 25000), -1)),
    ):
        found = op(*(x.to(kernel.device) for x in (2 * depth, valid, given)), *numbers, kernel=kernel.name)
        expected = op(2 * depth, valid, given, *numbers, kernel="reference")
        torch.testing.assert_close(found, expected, equal_nan=True, check_device=False, rtol=0, atol=0)


class Flip(torch.nn.Module):
    def forward(self, x):
        return x.flip(-1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: seen(posts(0), Flip(), nn.StereoShadows(0.05)), "moves its pixels"),
        (lambda: seen(posts(0), nn.StereoShadows(0.05), lens=Orthographic(width=4, height=4, vertical=1)), "Pinhole"),
        (lambda: seen(posts(0), nn.StereoShadows(0.05, focal_length=447)), "leave focal_length out"),
        (lambda: nn.StereoShadows(0.05)(torch.ones(1, 1, 4, 4)), "give focal_length"),
        (lambda: nn.StereoShadows(50), "in metres"),
    ],
)
def test_shadows_refuse_what_they_cannot_work_out(call, message):
    with pytest.raises(TorchrayError, match=message):
        call()


@pytest.mark.parametrize("sigma", [0.25, 1.5])
def test_jitter_is_a_rounded_gaussian_along_each_axis(sigma):
    torch.manual_seed(0)
    places = torch.arange(40 * 50).view(40, 50)
    taken = nn.LateralJitter(sigma)(places.float().expand(200, 1, -1, -1)).long()
    down, right = (x[..., 8:-8, 8:-8].flatten().numpy() for x in (taken // 50 - places // 50, taken % 50 - places % 50))
    expected = np.diff(norm.cdf(np.arange(-8.5, 9), scale=sigma))
    found = np.histogram2d(down, right, np.arange(-8.5, 9))[0] / len(down)
    np.testing.assert_allclose(found, np.outer(expected, expected), atol=2e-3)


@pytest.mark.parametrize("first", ["depth", "range"])
def test_jitter_moves_the_surface_and_keeps_the_ray(first):
    torch.manual_seed(0)
    model = model_of('<geom type="box" size=".1 .2 9" pos="1.1 0 0"/><geom type="box" size=".1 1 9" pos="2.1 1 0"/>')
    outputs = dict.fromkeys([first, "depth", "geom_id", "point"])
    clean, out = (seen(model, *stages, outputs=list(outputs), envs=8) for stages in ([], [nn.LateralJitter(1)]))
    valid = out["valid"]
    assert not (valid & ~clean["valid"]).any()
    assert (clean["valid"] & ~valid).any()
    assert (out["geom_id"] != clean["geom_id"])[valid].any()
    torch.testing.assert_close(out["depth"], torch.where(valid, 1.0 + out["geom_id"], 9))
    torch.testing.assert_close(*(valid * x["point"] / x["depth"] for x in (out, clean)))
