"""examples/g1_depth.py, for a few iterations."""

import importlib

import numpy as np
import pytest
import torch
import yaml
from tensordict import TensorDict

import torchray
from tests.helpers import close
from tests.test_processes import ROOT

for package in ("mjlab", "rsl_rl", "tensorboard"):
    pytest.importorskip(package, reason=f"{package} is not installed")
onnxruntime = pytest.importorskip("onnxruntime", reason="the onnx extra is not installed")


@pytest.mark.slow
def test_it_trains_resumes_and_exports(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example, config = importlib.import_module("g1_depth"), tmp_path / "short.yaml"
    settings = yaml.safe_load((ROOT / "examples/g1_depth.yaml").read_text())
    settings["runner"]["num_steps_per_env"] = 4
    config.write_text(yaml.safe_dump(settings))
    first = example.main(
        [f"--config={config}", f"--folder={tmp_path}", "--iterations=2", "--envs=2", "--terrain-rows=1"]
    )
    env, actor = first.env, first.get_inference_policy()
    groups = env.get_observations()
    noisy, clean = groups["noisy_depth"].view(2, 3, 18, 32)[:, -1], groups["clean_depth"].view(2, 18, 32)
    assert (clean < 1).float().mean() > 0.5, "it sees the ground"
    assert 0 < (noisy - clean).abs().median() < 0.1

    # A wall a metre ahead, whose range is within the limit at every pixel.
    session = onnxruntime.InferenceSession(tmp_path / "robot.onnx")
    given = {"reading": np.full((1, 1, 480, 848), 1000, np.uint16), "fresh": np.ones(1, bool)}
    given |= {"memory": np.zeros(session.get_inputs()[2].shape, np.float32), "proprio": groups["actor"][:1].numpy()}
    seen = TensorDict(actor=groups["actor"][:1], noisy_depth=torch.full((1, 3 * 18 * 32), 1 / 3), batch_size=[1])
    close(session.run(["action"], given)[0], actor(seen), 1e-3)

    resumed = example.train(env, settings, tmp_path, 1)
    assert resumed.current_learning_iteration == 2
    assert resumed.get_inference_policy().obs_normalizer.count == 3 * 4 * 2, "it has all three iterations' steps"

    other = settings["perception"] | {"stages": [{"type": "Branch", "actor": [], "critic": []}]}
    head = env.unwrapped.scene["head"]
    monkeypatch.setattr(head, "_pipeline", torchray.from_config(other, head._backend.scene, num_envs=2))
    with pytest.raises(torchray.TorchrayError, match="other observations"):
        example.train(env, settings, tmp_path, 1)
