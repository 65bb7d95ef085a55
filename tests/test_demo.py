"""`torchray demo`."""

import numpy as np
import pytest
from PIL import Image

from tests.test_cli import status
from torchray.commands.demo.picture import READING_HEIGHT, WIDTH


@pytest.mark.slow
@pytest.mark.parametrize("robot", ["built-in", "g1"])
def test_the_demo_reports_its_rate_and_draws_the_terrain(robot, request, tmp_path, capsys):
    own = ["--model", request.getfixturevalue("g1"), "--body", "torso_link"] if robot == "g1" else []
    assert status(["demo", "--envs", "3", "--steps", "5", "--output", tmp_path / "depth.png", *own]) == 0
    said = capsys.readouterr()
    assert "million rays a second" in said.out
    assert "in one compiled graph" in said.out
    assert "warning" not in said.err
    depth = np.array(Image.open(tmp_path / "depth.png").convert("L"), float)[-READING_HEIGHT:]
    lanes = [lane[:, 4 : WIDTH - 4] for lane in np.array_split(depth, 3, axis=1)]
    assert all(len(np.unique(lane)) > 30 for lane in lanes)
    assert abs(lanes[0] - lanes[1]).mean() > 1


def test_the_demo_warns_of_a_camera_inside_a_leg(tmp_path, capsys):
    inside_a_hip = ["--pos", "0.2", "0.08", "0"]
    assert (
        status(["demo", "--envs", "2", "--steps", "1", "--eager", *inside_a_hip, "--output", tmp_path / "depth.png"])
        == 0
    )
    warning = capsys.readouterr().err
    assert warning.startswith("torchray: warning: In 2 of 2 environments")
    assert "inside geom 'front_left_hip_shell'" in warning


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--body", "trunc"], "nearest are 'trunk'"),
        (["--pos", "0", "nan", "0"], "pos must be finite"),
        (["--envs", "1000000"], "from 1 to 4,096"),
        (["--steps", "0"], "from 1 to"),
    ],
)
def test_the_demo_explains_bad_arguments(arguments, message, capsys):
    assert status(["demo", *arguments]) == 2
    assert message in capsys.readouterr().err
