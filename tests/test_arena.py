import io
import json

import numpy as np
import pytest
import torch

import torchray
from tests.helpers import FLOOR, close, moving, on_carrier, run, wall
from torchray import Arena, DepthCamera, HeightScan, Lidar, Mount, Pinhole, Pipeline, TorchrayError, nn, patterns


def parts_of(envs=3, fov=90, stride=1, pos=0.1, spacing=0.5, top=10, world=FLOOR, noise=()):
    scene = on_carrier(world)
    camera = DepthCamera(
        scene, Mount(1, pos=(pos, 0, 0)), Pinhole.from_fov(width=6, height=5, horizontal_deg=fov), max_distance=5
    )
    return {
        "proprio": 4,
        "depth": Pipeline(camera, nn.Crop(top=1), *noise, nn.History(2, stride=stride), num_envs=envs),
        "scan": HeightScan(scene, Mount(1), patterns.grid(size=(2 * spacing, 0), resolution=spacing), max_distance=5),
        "lidar": Lidar(
            scene, Mount(1), patterns.spinning(elevations_deg=[top, -40], columns=3), max_distance=5, fill=float("inf")
        ),
    }


def arena_of(envs=3, **options):
    return Arena(parts_of(envs, **options), num_envs=envs)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_parts_lie_in_order_in_one_tensor_through_resets(device, compiled):
    arena, alone, proprio = arena_of().to(device), parts_of(), np.arange(12.0).reshape(3, 4)
    step, view = torch.compile(arena, fullgraph=True) if compiled else arena, arena["depth"]
    arena.write("proprio", proprio)
    for time in range(5):
        if time == 3:
            arena.reset([1])
            alone["depth"].reset([1])
        state = moving(3)
        expected = [
            run(alone[name], state)[key] for name, key in (("depth", "depth"), ("scan", "height"), ("lidar", "range"))
        ]
        assert step(state.to(device))["observation"].equal(arena.tensor)
        close(arena.tensor, np.concatenate([proprio, *(part.flatten(1) for part in expected)], 1), 1e-4)
        close(view, expected[0], 1e-4)
    assert (view.shape, arena.flat("depth").shape) == ((3, 2, 4, 6), (3, 48))


def test_writing_some_rows_leaves_the_others():
    arena = arena_of()
    arena.write("proprio", torch.ones(4))
    arena.write("proprio", [[5, 6, 7, 8]], rows=[2])
    close(arena["proprio"][:, 0], [1, 1, 5])


def test_a_ring_keeps_an_arenas_frames_apart():
    arena = arena_of()
    ring = torchray.FrameRing(arena)
    first, kept = ring.produce(moving(3)), arena.tensor.clone()
    assert torch.equal(ring.produce(moving(3))["observation"], arena.tensor)
    assert torch.equal(first["observation"], kept)


def checkpoint_of(arena):
    torch.save(torch.nn.ModuleDict({"arena": arena}).state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_a_checkpoint_loads_with_other_terrain_noise_and_environments():
    other = arena_of(7, world=wall(2), noise=[nn.Dropout(0.1), nn.Latency(1)])
    assert not any(torch.nn.ModuleDict({"arena": other}).load_state_dict(checkpoint_of(arena_of())))
    other.check_spec(json.loads(json.dumps(arena_of().spec, allow_nan=False)))


@pytest.mark.parametrize(
    ("make", "difference"),
    [
        (lambda: arena_of(fov=87), r"depth.sensor.lens.fx: saved 3.0\d*, here 3.16"),
        (lambda: arena_of(stride=2), r"depth.stages\[1\].stride: saved 1, here 2"),
        (lambda: arena_of(pos=0.101), "depth.sensor.mounts"),
        (lambda: arena_of(spacing=0.49), "scan.sensor.pattern.fingerprint"),
        (lambda: arena_of(top=10.1), "lidar.sensor.pattern.fingerprint"),
        (lambda: Arena(parts_of() | {"proprio": 5}, num_envs=3), r"proprio.shape: saved \[4\], here \[5\]"),
        (lambda: Arena(parts_of() | {"goal": 2}, num_envs=3), "goal: saved absent"),
        (lambda: Arena(dict(reversed(parts_of().items())), num_envs=3), r"order: saved \['proprio'.* here \['lidar'"),
    ],
)
def test_another_layout_fails_and_shows_the_difference(make, difference):
    with pytest.raises(TorchrayError, match=difference):
        torch.nn.ModuleDict({"arena": make()}).load_state_dict(checkpoint_of(arena_of()))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: arena_of().check_spec(arena_of().spec | {"version": 3}), "format 3"),
        (lambda: arena_of().write("depth", np.zeros(48)), "belongs to its sensor"),
        (lambda: arena_of().write("proprio", np.zeros((3, 5))), r"\[3, 4\].*got \[3, 5\]"),
        (lambda: arena_of()["prop"], "'proprio'.*got 'prop'"),
        (lambda: Arena(parts_of(2), num_envs=3), "num_envs=2"),
        (lambda: Arena({"a": 3}, num_envs=3), "one or more sensors"),
        (lambda: Arena(dict.fromkeys("ab", parts_of()["depth"]), num_envs=3), "already has"),
        (
            lambda: Arena(
                {"a": HeightScan(on_carrier(), Mount(1), [(0, 0)], max_distance=1, outputs=["geom_id"])}, num_envs=1
            ),
            "float32",
        ),
    ],
)
def test_bad_arenas_name_the_cause(make, message):
    with pytest.raises(TorchrayError, match=message):
        make()


def test_a_checkpoint_holds_tensors_and_knows_the_settings_of_a_users_stage():
    class Scale(torch.nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def forward(self, x):
            return self.factor * x

    scan = torchray.HeightScan(torchray.Scene.from_arrays(["plane"]), torchray.Mount(0), [(0, 0)], max_distance=1)
    one, nine = (torchray.Arena({"scan": torchray.Pipeline(scan, Scale(k), num_envs=2)}, num_envs=2) for k in (1, 9))
    saved = {name: tensor.cpu() for name, tensor in one.state_dict().items()}
    one.load_state_dict(saved)
    with pytest.raises(torchray.TorchrayError, match="factor: saved 1, here 9"):
        nine.load_state_dict(saved)
