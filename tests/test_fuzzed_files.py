"""Damaged bytes give a `TorchrayError` or a usable result, from every reader of patterns, scenes and recordings."""

import json
from contextlib import suppress

import numpy as np
import pytest
import torch

import torchray
from tests.helpers import FLOOR, on_carrier
from tests.test_pattern_files import INTRINSICS, LIVOX
from tests.test_saved_scenes import FORMAT_1, spoiled_json
from torchray import TorchrayError, patterns

pytestmark = pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")
TOKENS = [b"\0", b"\xff", b"\n", b"\r", b'"', b",", b";", b" ", b"#", b"(", b"[", b"-", b"e308", b"9" * 30, b"nan"]
METADATA = INTRINSICS | {
    "lidar_mode": "16x10",
    "data_format": {"pixel_shift_by_row": [1, 0, -1]},
    "beam_to_lidar_transform": np.eye(4).ravel().tolist(),
    "lidar_to_sensor_transform": np.eye(4).ravel().tolist(),
}


def damaged(whole, count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        data = bytearray(whole)
        for _ in range(rng.integers(1, 4)):
            at, token = rng.integers(len(data) + 1), TOKENS[rng.integers(len(TOKENS))]
            edits = [(1, rng.bytes(1)), (len(token), token), (0, token), (rng.integers(9), b""), (len(data), b"")]
            length, new = edits[rng.choice(5, p=[0.4, 0.25, 0.15, 0.15, 0.05])]
            data[at : at + length] = new
        yield bytes(data)


def survivors(file, contents, read):
    results = []
    for content in contents:
        file.write_bytes(content)
        with suppress(TorchrayError):
            results.append(read(file))
    return results


@pytest.mark.parametrize("kind", ["csv", "npy", "json", "json values"])
def test_patterns(tmp_path, kind):
    np.save(tmp_path / "whole.npy", [[0.5, -7], [120.25, 0], [359, 51.5]])
    whole = {"csv": LIVOX.encode(), "npy": (tmp_path / "whole.npy").read_bytes()}
    contents, rng = damaged(whole.get(kind, json.dumps(METADATA).encode()), 400), np.random.default_rng(0)
    if kind == "json values":
        contents = (json.dumps(spoiled_json(METADATA, rng)).encode() for _ in range(400))
    read = patterns.read_ouster if "json" in kind else patterns.read_angles
    results = survivors(tmp_path / f"scan.{kind}", contents, read)
    assert 0 < len(results) < 400
    assert all(np.allclose(np.linalg.norm(beams.directions, axis=-1), 1) for beams in results)


def test_scenes(tmp_path):
    whole = torchray.Scene.load(FORMAT_1)
    results = survivors(tmp_path / "s.npz", damaged(FORMAT_1.read_bytes(), 300), torchray.Scene.load)
    assert 0 < len(results) < 300
    assert all(torch.equal(scene.variants, whole.variants) for scene in results)


def test_recordings(tmp_path):
    np.savez(file := tmp_path / "frame-0.npz", version=1, frame_id=3, **{"outputs/depth": np.arange(5.0)})
    results = survivors(file, damaged(file.read_bytes(), 400), lambda _: next(torchray.Recorder.read(tmp_path)))
    assert 0 < len(results) < 400
    assert all(frame_id == 3 and arrays["depth"].tolist() == [0, 1, 2, 3, 4] for frame_id, arrays in results)


def test_an_arenas_spec(tmp_path):
    scan = torchray.HeightScan(on_carrier(FLOOR), torchray.Mount("carrier"), [(0, 0)], max_distance=1)
    arena, rng = torchray.Arena({"scan": scan}, num_envs=1), np.random.default_rng(0)
    contents = [*damaged(json.dumps(arena.spec).encode(), 200), b"[" * 10**5]
    contents += [json.dumps(spoiled_json(arena.spec, rng)).encode() for _ in range(200)]

    def load(file):
        return arena.load_state_dict({"_extra_state": torch.tensor(list(file.read_bytes()), dtype=torch.uint8)})

    assert 0 < len(survivors(tmp_path / "spec", contents, load)) < 40
