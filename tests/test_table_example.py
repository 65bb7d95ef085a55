"""examples/table_cloud.py, for a few iterations."""

import importlib

import pytest
import torch
from PIL import Image
from tensordict import TensorDict

from tests.test_processes import ROOT


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("table_cloud")


@pytest.mark.slow
def test_the_command_learns_and_draws_its_cloud(example, monkeypatch, capsys, tmp_path):
    pytest.importorskip("matplotlib", reason="matplotlib is not installed")
    monkeypatch.setattr("sys.argv", ["table_cloud.py", "--envs=8", "--iterations=20", f"--plot={tmp_path / 'a.png'}"])
    example.main()
    errors = [float(line.split()[-2]) for line in capsys.readouterr().out.splitlines()]
    assert errors[-1] < 3 < 10 < errors[0]
    assert Image.open(tmp_path / "a.png").size == (900, 400)


def test_each_environments_labels_lie_on_its_own_objects(example):
    scene, mugs = example.build_table(4), torch.zeros(4, 3)
    cloud = example.build_cloud(scene, 4)
    example.lay_table(scene, torch.ones(4, dtype=torch.bool), mugs)
    example.flutter(scene, torch.arange(4.0))
    seen = cloud(TensorDict(batch_size=[4]))
    assert seen["point"].shape == (4, 512, 3)
    assert seen["valid"].all()
    for points, labels, mug in zip(seen["point"], seen["label"], mugs, strict=True):
        assert labels.unique().tolist() == [0, 1, 2, 3]
        assert points[labels == 0, 2].abs().max() < 0.015
        assert (points[labels == 1] - mug)[:, :2].norm(dim=1).max() < 0.045 + 0.015
        assert 0.01 < points[labels == 3, 2].std() < 0.02  # a wave of 2 cm
