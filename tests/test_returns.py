"""Weak returns, a drifting bias, and beams that have a width."""

import copy
import json
import math
import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import torchray
from torchray import DepthCamera, Lidar, Mount, Pinhole, Pipeline, Scene, TorchrayError, nn, patterns

HERE, AHEAD = Mount("world"), patterns.Beams(0.0, 0.0)
BODIES = {"body_names": ["world", "base"]}
# The near box covers y > 0.05 at x = 2, before a wall at x = 5.
EDGE = Scene.from_arrays(["box"] * 2, size=[(0.1, 1, 9), (0.1, 9, 9)], pos=[(2.1, 1.05, 0), (5.1, 0, 0)], **BODIES)


def run(module, envs=1):
    return module(TensorDict(batch_size=[envs]))


def at(x, envs=2, **more):
    pos, quat = torch.tensor([x, 0.0, 0]).repeat(envs, 2, 1), torch.tensor([1.0, 0, 0, 0]).repeat(envs, 2, 1)
    return TensorDict(body_pos=pos, body_quat=quat, batch_size=[envs], **more)


@pytest.mark.parametrize(
    ("stages", "options"), [([nn.WeakReturns(2)], {}), ([], {"divergence_deg": 40, "returns": "strongest"})]
)
def test_a_held_frame_keeps_its_brightness_while_the_body_turns(stages, options):
    beams = patterns.spinning(elevations_deg=[-20, 0, 20], columns=30, horizontal_deg=150)
    lidar = Lidar(EDGE, Mount("base"), beams, max_distance=20, num_envs=2, period=2, **options)
    pipeline, turned = Pipeline(lidar, *stages, num_envs=2), at(0)
    turned["body_quat"][:, 1] = torch.tensor([math.cos(0.6), 0, 0, math.sin(0.6)])
    first, held, second = (pipeline(state)["range"] for state in (at(0), turned.clone(), turned))
    assert torch.equal(held, first)
    assert not torch.equal(second, first)


@pytest.mark.parametrize("reflectivity", [None, 0.1, 0.9])
@pytest.mark.parametrize("kind", ["lidar", "camera"])
def test_returns_end_where_the_datasheet_s_law_says(kind, reflectivity):
    floor = Scene.from_arrays(["plane"], pos=[(0, 0, -1)])
    floor = floor if reflectivity is None else floor.with_reflectivity({0: reflectivity})
    if kind == "lidar":
        beams = patterns.spinning(elevations_deg=-np.arange(3, 60), columns=3)
        sensor, down = Lidar(floor, HERE, beams, max_distance=99), -beams.directions[..., 2]
    else:
        lens = Pinhole.from_fov(width=31, height=30, horizontal_deg=100)
        sensor, down = DepthCamera(floor, HERE, lens, max_distance=99), -lens.directions()[..., 2].numpy()
    expected = 1 / down.clip(1e-9) <= 4 * np.sqrt((reflectivity or 0.5) * down.clip(0) / 0.1)
    # Noise before it changes nothing, and what it needs is no output.
    out = run(Pipeline(sensor, nn.RangeNoise(0.3), nn.Latency(1), nn.WeakReturns(4), num_envs=1))
    assert out["valid"].flatten().tolist() == expected.ravel().tolist()
    assert 0 < expected.sum() < (down > 0).sum()
    assert len(out.keys()) == 2


def test_a_spread_thins_returns_around_the_limit():
    torch.manual_seed(0)
    lidar = Lidar(EDGE, HERE, patterns.Beams(np.zeros(5000), 0.0), max_distance=9)
    out = run(Pipeline(lidar, nn.WeakReturns(5 * math.exp(0.2), at=0.5, spread=0.2), num_envs=4), 4)
    assert out["valid"].float().mean() == pytest.approx(0.8413, abs=0.01)


def test_a_bias_wanders_at_its_rate_and_is_drawn_anew_at_a_reset():
    torch.manual_seed(0)
    stage, x = nn.DriftingBias(0.03, linear=0.01, frames=5), torch.tensor([0.0, 4, math.inf]).expand(8000, 3)
    frames = torch.stack([stage(x) for _ in range(6)] + [stage(x, torch.arange(8000) < 4000)])
    offsets, gains = frames[..., 0], (frames[..., 1] - frames[..., 0]) / 4 - 1
    for errors, deviation in ((offsets, 0.03), (gains, 0.01)):
        np.testing.assert_allclose(errors.std(1), deviation, rtol=0.04)
        assert np.corrcoef(errors[0], errors[5])[0, 1] == pytest.approx(1 / math.e, abs=0.04)
        assert np.corrcoef(errors[5:, :4000])[0, 1] == pytest.approx(0, abs=0.05)
        assert np.corrcoef(errors[5:, 4000:])[0, 1] == pytest.approx(math.exp(-0.2), abs=0.02)
    fixed = nn.DriftingBias(0.03, frames=math.inf)
    assert torch.equal(fixed(x), fixed(x))


@pytest.mark.parametrize(
    ("returns", "near", "geom", "tangent"),
    [("first", 0.01, 0, 0.05), ("last", 0.5, 1, 0.05), ("strongest", 0.5, 0, 0.05), ("strongest", 0.01, 1, 0)],
)
def test_a_beam_across_an_edge_gives_the_return_asked_for(returns, near, geom, tangent):
    scene, outputs = EDGE.with_reflectivity({0: near}), ["range", "point", "geom_id", "intensity", "normal"]
    cone = {"divergence_deg": 2 * math.degrees(math.atan(0.05)), "returns": returns}
    out = run(Lidar(scene, HERE, AHEAD, max_distance=9, outputs=outputs, frame="world", **cone))[0]
    secant = math.hypot(1, tangent)
    assert out["geom_id"].item() == geom
    assert out["point"].flatten().tolist() == pytest.approx([(2, 5)[geom] * secant, 0, 0], abs=1e-5)
    assert out["range"].item() == pytest.approx((2, 5)[geom] * secant)
    assert out["intensity"].item() == pytest.approx((near, 0.5)[geom] / secant)
    assert out["normal"].flatten().tolist() == [-1, 0, 0]


@pytest.mark.parametrize(("angles", "expected"), [((6, 0), 2), ((0, 6), 5), (2, 5)])
def test_a_pair_of_angles_is_across_and_up(angles, expected):
    assert run(Lidar(EDGE, HERE, AHEAD, max_distance=9, divergence_deg=angles))["range"].round() == expected


def test_a_narrow_cone_is_the_thin_beam_under_sweeps_scans_and_offsets():
    rng = np.random.default_rng(0)
    beams = patterns.Beams(*rng.uniform(-0.7, 0.7, (2, 3, 2, 5)), origins=rng.uniform(-0.1, 0.1, (2, 5, 3)))
    options = {"max_distance": 6, "num_envs": 2, "sweep": 0.8, "sectors": 8, "frame": "world", "period": 2}
    options |= {"outputs": ["range", "point", "sectors", "ring", "time"], "randomize": torchray.Randomization(pos=0.1)}
    results = []
    for angle in (0, 1e-5):
        torch.manual_seed(0)
        lidar = Lidar(EDGE, Mount("base"), beams, divergence_deg=angle, **options)
        results.append([lidar(at(0.2 * step)).to_dict() for step in range(5)])
    torch.testing.assert_close(*results)


def test_a_point_s_time_says_where_the_sensor_was_and_its_ring_which_row():
    beams = patterns.spinning(elevations_deg=[5, 0, -5], columns=8, horizontal_deg=40)
    outputs = ["point", "ring", "time"]
    lidar = Lidar(EDGE.select(geoms=[1]), Mount("base"), beams, max_distance=9, num_envs=2, sweep=0.5, outputs=outputs)
    lidar(at(0))
    out = lidar(at(1))
    torch.testing.assert_close(out["point"][..., 0] + out["time"], torch.full((2, 3, 8), 5.0))
    assert out["time"][0, 0].tolist() == [0.5 + n / 16 for n in range(1, 9)]
    assert out["ring"][0].tolist() == [[ring] * 8 for ring in range(3)]


@pytest.mark.parametrize(("degrees", "seen"), [(0, True), (7, True), (-7, True), (9, False)])
def test_an_ultrasonic_ranger_sees_a_post_within_its_cone(degrees, seen):
    place = 2 * np.cos(np.radians(degrees)), 2 * np.sin(np.radians(degrees)), 0
    out = run(torchray.hc_sr04(Scene.from_arrays(["cylinder"], size=[(0.04, 1)], pos=[place]), HERE))
    assert out["range"].item() == pytest.approx(1.98 if seen else 4, abs=0.021)


def test_a_time_of_flight_sensor_s_zones_span_its_field():
    ranges = run(torchray.vl53l8cx(EDGE, HERE))["range"][0].numpy()
    cosines = np.cos(np.radians(np.linspace(-22.5, 22.5, 17)[1::2]))
    np.testing.assert_allclose(ranges[:, :4], 2 / np.outer(cosines, cosines[:4]), rtol=0.03)
    assert (ranges[:, 4:] == 4).all()


def test_rings_and_labels_follow_their_points_into_a_cloud_with_parallel_rays():
    scene = EDGE.with_labels({0: 3, 1: 4}).with_reflectivity({1: 0.01})
    zones = torchray.vl53l8cx(scene, HERE, max_distance=9, outputs=["range", "label", "ring"])
    lens = torchray.Orthographic(width=2, height=1, horizontal=2)
    camera = DepthCamera(scene, HERE, lens, max_distance=9, outputs=["depth", "label"])
    out = run(Pipeline([zones, camera], nn.WeakReturns(5), nn.Points(), num_envs=1))[0]
    assert out["ring"].tolist() == [ring if column < 4 else -1 for ring in range(8) for column in range(8)] + [-1, -1]
    assert torch.equal(out["label"], torch.where(out["valid"], 3, -1).int())
    assert out["point"][-2].tolist() == pytest.approx([2, 0.5, 0])


def faulty():
    scene, base = EDGE.with_labels({0: 3}).with_reflectivity({1: 0.05}), Mount("base")
    options = {"num_envs": 2, "period": 2, "max_distance": 9}
    zones = torchray.vl53l8cx(scene, base, outputs=["range", "label", "ring", "time", "intensity"], **options)
    camera = DepthCamera(scene, base, Pinhole.from_fov(width=32, height=6, horizontal_deg=60), **options)
    faults = nn.WeakReturns(7.5, spread=0.1), nn.DriftingBias(0.02, frames=3), nn.d435()
    return Pipeline([zones, camera], *faults, nn.History(2), num_envs=2, keys={"depth": "image"})


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_all_of_it_is_stored_holds_between_frames_and_compiles(compiles):
    def episode(pipeline):
        torch.manual_seed(0)
        resets = (torch.tensor([False, step == 3]) for step in range(5))
        return [pipeline(at(0.1 * i, reset=reset)).select(*written).to_dict() for i, reset in enumerate(resets)]

    pipeline = faulty()
    written, config = pipeline.out_keys, json.loads(json.dumps(pipeline.config()))
    twins = [torchray.from_config(config, EDGE), pickle.loads(pickle.dumps(pipeline)), copy.deepcopy(pipeline)]
    expected = episode(pipeline)
    torch.testing.assert_close(expected[0], expected[1])
    for twin in twins:
        torch.testing.assert_close(episode(twin), expected)
    if compiles:
        torch.testing.assert_close(episode(torch.compile(faulty(), fullgraph=True)), expected, atol=2e-3, rtol=0)


def test_a_checkpoint_knows_the_width_of_the_beams():
    wide, thin = (Pipeline(Lidar(EDGE, HERE, AHEAD, max_distance=9, divergence_deg=x), num_envs=1) for x in (5, 0))
    with pytest.raises(TorchrayError, match="divergence_deg"):
        thin.check_spec(wide.spec)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Lidar(EDGE, HERE, AHEAD, max_distance=9, returns="last"), "give divergence_deg"),
        (lambda: Lidar(EDGE, HERE, AHEAD, max_distance=9, divergence_deg=-1), "divergence_deg"),
        (lambda: torchray.vl53l8cx(EDGE, HERE, zones=64), "4 or 8"),
        (lambda: nn.WeakReturns(30)(torch.ones(2, 3)), "in a Pipeline"),
        (lambda: nn.WeakReturns(30, at=10), "at must"),
        (lambda: Pipeline(torchray.hc_sr04(EDGE, HERE), nn.Flatten(), nn.WeakReturns(3), num_envs=1), "before Flatten"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(TorchrayError, match=message):
        call()
