"""examples/reach_goals.py, for a few iterations. Its full run is in docs/frameworks/rsl_rl.md."""

import importlib

import mujoco
import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import close, mj_rays
from tests.test_processes import ROOT

for package in ("rsl_rl", "mjbatch", "matplotlib"):
    pytest.importorskip(package, reason=f"{package} is not installed")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    threads = torch.get_num_threads()
    yield importlib.import_module("reach_goals")
    torch.set_num_threads(threads)


def test_the_command_trains_both_conditions_and_draws_them(example, monkeypatch, capsys, tmp_path):
    options = ["--seeds=4", "--iterations=3", "--envs=16", "--episodes=10", f"--plot={tmp_path / 'curves.png'}"]
    monkeypatch.setattr("sys.argv", ["reach_goals.py", *options])
    example.main()
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[:2] for row in rows] == [["LiDAR", "4"], ["blanked", "4"]]
    assert [sum(float(share[:-1]) for share in row[2:5]) for row in rows] == [100, 100]
    assert Image.open(tmp_path / "curves.png").size == (640, 340)


def test_the_rays_are_mj_rays_and_blanking_changes_nothing_else(example):
    seeing, blind = (example.with_lidar(example.ObstacleCourse(6, seed=0), blanked=blank) for blank in (False, True))
    model, beams = seeing.batch.model, example.patterns.spinning(elevations_deg=[0], columns=32)
    data, azimuths = mujoco.MjData(model), np.ravel(beams.azimuth)
    for _ in range(30):
        actions = torch.rand(6, 2) - torch.tensor([0, 0.5])
        seen, blanked = seeing.step(actions)[0], blind.step(actions)[0]
        assert torch.equal(seen["proprio"], blanked["proprio"])
        assert torch.equal(blanked["rays"], torch.zeros(6, 32))
        for env, (x, y, yaw) in enumerate(seeing.qpos):
            data.mocap_pos, data.mocap_quat = seeing.obstacle_pos[env], seeing.obstacle_quat[env]
            mujoco.mj_kinematics(model, data)
            directions = np.c_[np.cos(yaw + azimuths), np.sin(yaw + azimuths), 0 * azimuths]
            ranges = mj_rays(model, data, [x, y, 0], directions, max_distance=2, exclude=model.body("robot").id)[0]
            close(seen["rays"][env], 1 - ranges / 2, 1e-4)
    assert np.max(seeing.endings) >= 0, "some rows have been reset"
    assert len(np.unique(seeing.obstacle_pos[:, 0, 0])) == 6


def test_episodes_end_at_the_goal_at_a_contact_and_in_time(example):
    course = example.ObstacleCourse(3, seed=0)
    course.qpos[:], course.goals[:], course.obstacle_pos[..., 2] = 0, (2, 0), 5
    course.obstacle_pos[1, 0] = (1, 0, 0)
    drive = torch.tensor([[1.0, 0], [1, 0], [0, 0]])
    close(example.first_endings(lambda _: drive, course), 1 / 3)
    endings = np.array(course.endings)
    assert [column[column >= 0][0] for column in endings.T] == [0, 1, 2]
