"""Files that the release a8f1302 wrote, with the scripts beside them, open and go on as they would have there."""

import copy
import importlib
import io
import json
import lzma
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import torchray
from torchray import nn
from torchray.migrations.building import Gone
from torchray.migrations.unchecked import Unchecked

DATA = Path(__file__).parent / "data" / "a8f1302"
KINDS, OTHERS = pickle.loads(lzma.decompress((DATA / "kinds.pickle.xz").read_bytes()))
# Other outputs are now cropped, delayed and stacked with the first, and points follow the lens that a camera believes.
OTHERS_OF_DEPTH = {"range", "point", "normal", "geom_id"}
CHANGED = {"several": OTHERS_OF_DEPTH, "several stateless": OTHERS_OF_DEPTH, "camera errors": {"point"}}
REFUSED = ("noise after normalize", "image of frames", "merged points", "robot scan")

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(DATA)
    program, kinds = map(importlib.import_module, ("program", "kinds"))


@pytest.fixture(autouse=True)
def scripts_as_main(monkeypatch):
    """The pickles name what the scripts define by the module that it was in."""
    for name in "Eye", "Nearness", "Policy", "Robot", "not_the_crate":
        monkeypatch.setattr(sys.modules["__main__"], name, getattr(kinds, name), raising=False)


def load(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def assert_goes_on(module, name):
    for step, expected in zip(kinds.AFTER, KINDS[name]["next"], strict=True):
        outputs = kinds.run(module, step)
        assert outputs.keys() == expected.keys()
        for key in expected.keys() - CHANGED.get(name, set()):
            np.testing.assert_allclose(outputs[key], expected[key], atol=2e-5, err_msg=f"{key} at step {step}")


def test_the_released_program_works_with_its_files():
    program.check(DATA)


@pytest.mark.parametrize("name", KINDS)
def test_a_module_goes_on_as_in_the_release(name):
    assert_goes_on(load(KINDS[name]["module"]), name)


@pytest.mark.filterwarnings("ignore::torchray.errors.MountWarning")
@pytest.mark.parametrize("name", KINDS)
def test_an_opened_module_is_pickled_in_the_new_format_copied_and_moved(name):
    module = load(KINDS[name]["module"])
    assert not any(isinstance(part, Gone) for part in module.modules())
    assert any(isinstance(part, Unchecked) for part in module.modules()) == (name in REFUSED)
    again = pickle.dumps(module)
    assert b"rebuild" in again
    assert b"migrations.building" not in again
    assert_goes_on(pickle.loads(again), name)
    assert_goes_on(copy.deepcopy(module).to("cpu"), name)


@pytest.mark.filterwarnings("error")
def test_opening_draws_no_random_numbers_and_warns_of_nothing():
    before = torch.get_rng_state()
    for entry in KINDS.values():
        load(entry["module"])
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("name", ["learned", "flat", "renamed", "cropped errors", "late sectors", *REFUSED[:3]])
def test_an_opened_pipeline_has_a_config(name):
    pipeline = load(KINDS[name]["module"])
    built = torchray.from_config(json.loads(json.dumps(pipeline.config())), program.world())
    assert built.specs == pipeline.specs
    built.check_spec(pipeline.spec)


@pytest.mark.parametrize("name", ["policy", "learned", "learned arena", "learned robot"])
def test_a_checkpoint_loads_into_a_module_built_today(name):
    module, stored = kinds.with_weights(program.world())[name], load(KINDS[name]["module"])
    module.load_state_dict(torch.load(io.BytesIO(KINDS[name]["checkpoint"])))
    torch.testing.assert_close(module.state_dict(), stored.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_of_other_observations_is_still_refused():
    arena = program.arena(program.world())
    spec = json.loads((DATA / "spec.json").read_text())
    spec["parts"]["depth"]["sensor"]["mounts"][0][0] += 0.1
    with pytest.raises(torchray.TorchrayError, match=r"depth\.sensor\.mounts"):
        arena.check_spec(spec)


def test_a_policy_keeps_what_it_shared():
    policy = load(KINDS["policy"]["module"])
    assert policy.arena.pipelines[0] is policy.depth
    assert policy.eye.rig.live_mounts[0] is policy.depth.sensor.rig.live_mounts[0] is policy.mount
    assert not any(part.training for part in policy.modules())
    policy.eye(kinds.state(5))["depth"].sum().backward()
    assert policy.mount.pos.grad.any()


def test_a_folded_crop_is_back_in_its_place():
    config = load(KINDS["learned"]["module"]).config()
    assert [stage["type"] for stage in config["stages"][:4]] == ["Quantize", "Normalize", "Crop", "Latency"]
    assert config["sensor"]["lens"]["width"] == kinds.LENS.width


def test_outputs_that_a_history_lacked_repeat_the_last_frame():
    outputs = kinds.run(load(KINDS["several"]["module"]), 5)
    last = KINDS["several"]["next"][0]["range"][0, 0, 2:]  # this row takes no frame at this step
    np.testing.assert_allclose(outputs["range"][0], [last, last], atol=2e-5)


def test_a_pending_reset_and_the_step_counter_carry_over():
    stored, expected = OTHERS["waiting"]
    depth = load(stored)(kinds.state(4).set("step", torch.full([3], 43)))["depth"]
    np.testing.assert_allclose(depth, expected, atol=2e-5)


def test_a_torchrl_transform_goes_on():
    pytest.importorskip("torchrl", reason="TorchRL is not installed")
    stored, expected = OTHERS["transform"]
    transform = load(stored)
    np.testing.assert_allclose([kinds.transformed(transform, step) for step in range(1, 5)], expected, atol=2e-5)


def test_jitter_gets_a_key_for_each_row():
    assert len(load(OTHERS["jittered"]).jitter_key.unique(dim=0)) == program.ENVS


def test_a_preset_keeps_its_settings():
    assert repr(load(OTHERS["d435"])) == repr(nn.d435(dropout=0.1, shadows=False, jitter=0))


def test_a_module_opened_in_inference_mode_runs_outside_it():
    with torch.inference_mode():
        modules = {name: load(KINDS[name]["module"]) for name in ("delays", "tracer", "history")}
    for name, module in modules.items():
        assert_goes_on(module, name)
