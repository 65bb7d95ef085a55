"""Each error is read back from what the sensor reports."""

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.spatial.transform import Rotation

from tests.helpers import FLOOR, about, close, on_carrier, posed, run, wall
from torchray import DepthCamera, HeightScan, Lidar, Mount, Pinhole, Randomization, TorchrayError, patterns

ENVS = 2000
AXES = patterns.Beams([0, np.pi / 2, 0], [0, 0, np.pi / 2])
LENS = Pinhole.from_fov(width=2, height=2, horizontal_deg=90)


def assert_uniform(samples, bounds):
    for column, bound in zip(np.asarray(samples).T, bounds, strict=True):
        assert stats.kstest(column, "uniform", (-bound, 2 * bound)).pvalue > 1e-3
    close(np.corrcoef(np.asarray(samples).T), np.eye(len(bounds)), 0.1)


def far_points(errors, quat=(1, 0, 0, 0)):
    """Where rays along the sensor's three axes end, a metre out."""
    lidar = Lidar(
        on_carrier(), Mount(1), AXES, max_distance=1, outputs=["point"], frame="world", num_envs=ENVS, randomize=errors
    )
    return run(lidar, posed(np.zeros((ENVS, 3)), [quat] * ENVS))["point"][:, 0].numpy()


def test_mount_errors_turn_with_the_body_and_drift_does_not():
    turned = about("z", 90)
    for errors, bounds in (
        (Randomization(pos=(0.1, 0.2, 0.3)), (0.2, 0.1, 0.3)),
        (Randomization(drift=(0.1, 0.2, 0.3)), (0.1, 0.2, 0.3)),
    ):
        assert_uniform(far_points(errors, turned)[:, 2] - (0, 0, 1), bounds)


def test_angles():
    frames = Rotation.from_matrix(far_points(Randomization(rpy_deg=(2, 10, 5))).transpose(0, 2, 1))
    assert_uniform(frames.as_euler("xyz", degrees=True), (2, 10, 5))


@pytest.mark.parametrize(
    ("errors", "sigma"),
    [(Randomization(origin_jitter=0.02), 0.02), (Randomization(direction_jitter_deg=1), np.radians(1))],
)
def test_jitter_is_gaussian_and_apart_for_each_ray(errors, sigma):
    sideways = (far_points(errors) - np.eye(3))[:, ~np.eye(3, dtype=bool)]
    assert stats.kstest(sideways.ravel(), "norm", (0, sigma)).pvalue > 1e-3
    close(np.corrcoef(sideways.T), np.eye(6), 0.1)


def test_intrinsics_vary_and_depth_stays_along_the_axis():
    errors = Randomization(focal_length=0.1, principal_point=0.25)
    camera = DepthCamera(
        on_carrier(wall(1)),
        Mount(1),
        LENS,
        max_distance=9,
        outputs=["depth", "point"],
        frame="world",
        num_envs=ENVS,
        randomize=errors,
    )
    image = run(camera, posed(np.zeros((ENVS, 3))))
    close(image["depth"], 1)
    focal = 1 / (image["point"][:, 1, 0, 0] - image["point"][:, 1, 0, 1])
    assert_uniform(
        torch.cat([focal[:, None] - 1, image["point"][:, 1:].mean((2, 3)) * focal[:, None]], 1), (0.1, 0.25, 0.25)
    )


@pytest.mark.parametrize("nominal_axis", [False, True])
def test_depth_along_the_nominal_axis_hides_a_turned_mount_from_a_wall(nominal_axis):
    errors = Randomization(rpy_deg=(2, 10, 2))
    camera = DepthCamera(
        on_carrier(wall(2)), Mount(1), LENS, max_distance=9, nominal_axis=nominal_axis, num_envs=50, randomize=errors
    )
    assert ((run(camera, posed(np.zeros((50, 3))))["depth"] - 2).abs().max() < 1e-5) == nominal_axis


def test_each_foot_has_its_own_error_and_all_share_the_drift():
    for errors, shared in ((Randomization(pos=0.1), False), (Randomization(drift=0.1), True)):
        scan = HeightScan(
            on_carrier(FLOOR), [Mount(1), Mount(1)], [(0, 0)], max_distance=9, num_envs=ENVS, randomize=errors
        )
        close(np.corrcoef(run(scan, posed([(0, 0, 1)] * ENVS))["height"][..., 0].T)[0, 1], shared, 0.1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Randomization(origin_jitter=-0.1), "origin_jitter .* at least 0; got -0.1"),
        (lambda: Randomization(pos=(-0.1, 0.1)), r"pos .* \[3\]; got \[2\]"),
        (lambda: Lidar(on_carrier(), Mount(1), AXES, max_distance=1, randomize=Randomization(pos=1)), "num_envs"),
        (
            lambda: Lidar(
                on_carrier(), Mount(1), AXES, max_distance=1, num_envs=1, randomize=Randomization(focal_length=0.1)
            ),
            "only a camera",
        ),
    ],
)
def test_bad_randomization_names_the_cause(make, message):
    with pytest.raises(TorchrayError, match=message):
        make()
