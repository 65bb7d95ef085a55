"""Unusable values raise on a GPU too, though no later write waits for it. The CPU can be made to act the same."""

import numpy as np
import pytest
import torch

from tests.conftest import Kernel
from tests.helpers import DOWN, cast, close, posed
from torchray import HeightField, RayCast, Scene, TorchrayError, refusals


@pytest.fixture
def scene(device, monkeypatch):
    monkeypatch.setattr(refusals, "can_ask", lambda tensor: False)
    made = Scene.from_arrays(
        [HeightField(np.zeros((2, 2)), half_size=(1, 1)), "sphere"], size=[None, 1], pos=[(0, 0, 0)] * 2
    )
    made = made.with_variables(num_envs=3, geoms=[1], heights=[0])
    RayCast(made, max_distance=9).to(device)
    return made


def heights(scene, device):
    if device == "cuda":
        torch.cuda.synchronize()
    return (
        5 - cast(Kernel("auto", device), scene, [[(0, 0, 5)]] * 3, DOWN, posed(np.zeros((3, 0, 3))))["distance"][:, 0]
    )


def radii(*values, device):
    return torch.tensor([(value, 0, 0) for value in values], device=device)


def test_the_first_write_of_a_kind_raises_at_once_and_changes_nothing(scene, device):
    with pytest.raises(TorchrayError, match="cannot take size"):
        scene.set_geom(1, size=radii(2.0, -1, 2, device=device))
    close(heights(scene, device), 1)


@pytest.mark.parametrize("rows", [[False, True, True], [1, 2]])
def test_a_later_one_raises_once_at_the_next_cast(scene, device, rows):
    rows = torch.tensor(rows, device=device)
    scene.set_geom(1, size=radii(2.0, 2, 2, device=device))
    scene.set_geom(1, rows=rows, size=radii(-7.0, 3, -1, device=device)[-len(rows) :])
    with pytest.raises(TorchrayError, match=r"gave geom 1 size=\[-1.0, 0.0, 0.0\]; sizes are finite and positive"):
        heights(scene, device)
    close(heights(scene, device), [2, 3, 0])


def test_rows_that_a_mask_leaves_out_may_hold_anything(scene, device):
    mask = torch.tensor([True, False, True], device=device)
    for radius in (2.0, 3.0):
        scene.set_geom(1, rows=mask, size=radii(radius, np.nan, radius, device=device))
        scene.set_heights(0, torch.tensor([0, np.nan, 0], device=device)[:, None, None].expand(3, 2, 2), rows=mask)
    close(heights(scene, device), [3, 1, 3])


def test_heights_that_are_not_numbers_raise_at_the_next_write(scene, device):
    for _ in range(2):
        scene.set_heights(0, torch.ones(3, 2, 2, device=device))
    scene.set_heights(0, torch.full((3, 2, 2), np.inf, device=device))
    if device == "cuda":
        torch.cuda.synchronize()
    with pytest.raises(TorchrayError, match=r"gave geom 0 heights=\[inf\]; they must be finite"):
        scene.set_geom(1, visible=False)
