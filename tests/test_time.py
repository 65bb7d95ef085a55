"""Resets, periods, masks and repeated reads, for every sensor."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.helpers import FLOOR, about, close, moving, on_carrier, posed, run
from torchray import DepthCamera, HeightScan, Lidar, Mount, Pinhole, Pipeline, Randomization, nn, patterns

ERRORS = Randomization(pos=0.05, rpy_deg=3, drift=0.02, origin_jitter=0.01, direction_jitter_deg=1)
DOWNWARD = Mount("carrier", quat=about("y", 90))
LENS = Pinhole.from_fov(width=8, height=6, horizontal_deg=30)


def sensor_of(kind, **options):
    """Each reads its carrier's height, in its first element if not in all."""
    scene, options = on_carrier(FLOOR), {"max_distance": 99} | options
    if kind == "depth":
        return DepthCamera(scene, DOWNWARD, LENS, **options)
    if kind == "range":
        return Lidar(scene, Mount("carrier"), patterns.spinning(elevations_deg=[-90, -60], columns=5), **options)
    return HeightScan(scene, Mount("carrier"), patterns.rings([0.2], points=4), **options)


def at_heights(heights, **keys):
    return posed([(0, 0, z) for z in heights]).update({key: torch.tensor(value) for key, value in keys.items()})


def heights(module, state, kind):
    return run(module, state)[kind].flatten(1)[:, 0]


each_sensor = pytest.mark.parametrize("kind", ["depth", "range", "height"])


@each_sensor
def test_only_rows_that_are_due_change(kernel, kind):
    sensor = sensor_of(kind, num_envs=10, kernel=kernel.name, outputs=[kind, "point", "normal", "geom_id"]).to(
        kernel.device
    )
    first = run(sensor, moving(10, 0.1))
    second = run(sensor, at_heights([7] * 10, due=[env == 3 for env in range(10)]))
    others = torch.arange(10) != 3
    assert (second[others] == first[others]).all()
    close(second[kind][3].flatten()[0], 7)
    assert (run(sensor, at_heights([8] * 10, due=[False] * 10)) == second).all()


@each_sensor
def test_a_period_has_a_phase_per_environment_and_restarts_at_reset(device, kind):
    sensor = sensor_of(kind, num_envs=3, period=3, phase=[0, 1, 2]).to(device)
    seen = [heights(sensor, at_heights([step] * 3, reset=[step == 6, False, False]), kind) for step in range(1, 10)]
    close(torch.stack(seen).T, [[1, 1, 1, 4, 4, 6, 6, 6, 9], [1, 1, 3, 3, 3, 6, 6, 6, 9], [1, 2, 2, 2, 5, 5, 5, 8, 8]])


def test_random_phases_spread_the_load():
    sensor = sensor_of("height", num_envs=800, period=4, phase="random")
    fresh = [(heights(sensor, at_heights([step] * 800), "height") - step).abs() < 1e-4 for step in range(1, 10)]
    close(torch.stack(fresh).float().mean(1), [1] + [0.25] * 8, 0.06)
    assert all(torch.equal(fresh[step], fresh[step + 4]) for step in range(1, 5))


def test_a_row_that_is_masked_when_due_reads_at_the_next_chance():
    sensor = sensor_of("height", num_envs=1, period=2)
    close(
        torch.cat([heights(sensor, at_heights([step], due=[step != 3]), "height") for step in range(1, 7)]),
        [1, 1, 1, 4, 4, 6],
    )


@each_sensor
@pytest.mark.parametrize("options", [{}, {"num_envs": 2, "period": 3}])
def test_a_reset_shows_at_once_in_every_history_slot(device, kind, options):
    pipeline = Pipeline(sensor_of(kind, **options), nn.Latency(1), nn.History(4, stride=2), num_envs=2).to(device)
    for _ in range(4):
        before = run(pipeline, at_heights([1, 1]))[kind]
    after = run(pipeline, at_heights([1, 2], reset=[False, True]))[kind]
    close(after[1].flatten(1)[:, 0], [2] * 4)
    assert torch.equal(after[0], before[0])


@each_sensor
@pytest.mark.parametrize(
    "rows", [torch.tensor([False, True, True, False]), torch.tensor([2, 1]), [1, 2, 2], slice(1, 3), np.array([1, 2])]
)
def test_exactly_the_rows_reset_draw_again(device, kind, rows):
    sensor, state = sensor_of(kind, num_envs=4, randomize=ERRORS).to(device), at_heights([1] * 4)
    before = run(sensor, state)[kind]
    sensor.reset(rows.to(device) if isinstance(rows, torch.Tensor) else rows)
    assert (run(sensor, state)[kind] != before).flatten(1).any(1).tolist() == [False, True, True, False]


@each_sensor
@pytest.mark.parametrize("options", [{}, {"num_envs": 2, "period": 5}])
def test_construct_reset_and_read_before_any_step(kind, options):
    for module in (
        sensor_of(kind, **options),
        Pipeline(sensor_of(kind, **options), nn.History(2, delay=3), num_envs=2),
    ):
        module.reset()
        module.reset([])
        close(heights(module, at_heights([1, 2]), kind), [1, 2])


@each_sensor
@pytest.mark.parametrize("options", [{}, {"num_envs": 1}])
def test_reading_twice_in_a_step_advances_once_and_stays_fresh(kind, options):
    pipeline = Pipeline(sensor_of(kind, **options), nn.History(3), num_envs=1)
    for step in range(1, 5):
        run(pipeline, at_heights([50], step=[step]))
        history = run(pipeline, at_heights([step], step=[step]))[kind]
    close(history[0].flatten(1)[:, 0], [2, 3, 4])


def test_reading_twice_does_not_hasten_a_period():
    sensor = sensor_of("height", num_envs=1, period=2)
    seen = [heights(sensor, at_heights([z], step=[int(z)]), "height") for z in (1, 1.5, 2, 2.5, 3, 3.5, 4)]
    close(torch.cat(seen), [1, 1.5, 1.5, 1.5, 3, 3.5, 3.5])


def test_a_history_counts_frames_and_rows_that_are_not_due_keep_their_noise():
    sensor = sensor_of("depth", num_envs=1, period=2)
    pipeline = Pipeline(sensor, nn.RangeNoise(0.01), nn.History(3), nn.RangeNoise(0.01), num_envs=1)
    outputs = [run(pipeline, at_heights([step]))["depth"] for step in range(1, 7)]
    close(outputs[-1].mean((0, 2, 3)), [1, 3, 5], 0.01)
    assert [torch.equal(a, b) for a, b in pairwise(outputs)] == [True, False, True, False, True]


def everything(kind, envs):
    options = {"num_envs": envs, "period": 2, "phase": "random", "randomize": ERRORS, "blind_distance": 0.1}
    scene = on_carrier(FLOOR + '<geom size="0.5" pos="1 0 0"/>')
    timing = (
        nn.Latency((0, 2), redraw=0.2),
        nn.Freeze(0.2, frames=(1, 3)),
        nn.Normalize(0, 5),
        nn.History(2, delay=(0, 1)),
        nn.Flatten(),
    )
    if kind == "depth":
        lens = Pinhole(width=12, height=10, fx=9, fy=9, cx=6, cy=5, radial_tangential=(0.05, 0, 0.001, 0))
        options["randomize"] = Randomization(**vars(ERRORS) | {"focal_length": 0.05, "principal_point": 1})
        sensor = DepthCamera(scene, DOWNWARD, lens, max_distance=5, limit="depth", nominal_axis=True, **options)
        noise = (
            nn.d435(),
            nn.Patches(2, height=(1, 3), width=2),
            nn.BlindMargins(left=1),
            nn.Resize(4, 4, mode="nearest"),
        )
        return Pipeline(sensor, nn.Crop(top=1), *noise, *timing, num_envs=envs)
    if kind == "sectors":
        beams, outputs = patterns.mid360(points_per_frame=64, frames=3), ["sectors", "point", "normal"]
        sensor = Lidar(
            scene, DOWNWARD, beams, max_distance=5, outputs=outputs, sectors=8, sweep=1, frame="body", **options
        )
    else:
        sensor = HeightScan(
            scene,
            [Mount(1), Mount(1, pos=(1, 0, 0))],
            patterns.rings([0.2], points=4),
            max_distance=5,
            lift=1,
            **options,
        )
    return Pipeline(sensor, nn.RangeNoise(0.01, quadratic=0.01), nn.Dropout(0.1), *timing, num_envs=envs)


def full_state(step, envs, device="cpu"):
    time = {"reset": torch.rand(envs) < 0.2, "due": torch.rand(envs) < 0.8, "step": torch.full((envs,), step // 2)}
    return moving(envs, 0.1).update(time).to(device)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "kind", ["depth", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("sectors", "height"))]
)
def test_every_option_compiles_to_one_graph_that_equals_eager(device, kind, backend):
    states, counter, results = (
        [full_state(step, 5, device) for step in range(12)],
        CompileCounterWithBackend(backend),
        [],
    )
    for module in (
        everything(kind, 5).to(device),
        torch.compile(everything(kind, 5).to(device), fullgraph=True, backend=counter),
    ):
        torch.manual_seed(1)
        results.append(torch.stack([module(state.clone())[kind] for state in states]))
    assert counter.frame_count == 1
    assert results[0].std() > 0.01
    # Rounding can tip a quantised pixel.
    assert ((results[0] - results[1]).abs() < 1e-4).float().mean() > 0.995


@pytest.mark.parametrize("kind", ["depth", "sectors", "height"])
def test_a_step_reads_no_value_on_the_host(kind):
    """Meta tensors have no values, so any read of one, or any shape that depends on one, raises."""
    pipeline = everything(kind, 5).to("meta")
    assert pipeline(full_state(0, 5, "meta"))[kind].shape == (5, *pipeline.shape)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["depth", "sectors", "height"])
def test_a_step_never_synchronises(kind):
    pipeline, state, rows = everything(kind, 5).cuda(), full_state(0, 5, "cuda"), torch.tensor([1], device="cuda")
    pipeline(state)
    torch.cuda.set_sync_debug_mode("error")
    try:
        pipeline.reset(rows)
        assert pipeline(state)[kind].is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")
