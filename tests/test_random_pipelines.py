"""Seeded pipelines of every kind of sensor, output, stage, branch and clock, with every step's outputs kept."""

import copy
import json
import pickle
import random

import numpy as np
import pytest
import torch
import yaml

import torchray
from tests.helpers import close, free_body, posed, scene_of
from tests.test_readings import Flip
from torchray import DepthCamera, HeightScan, Lidar, Mount, Pinhole, Pipeline, Randomization, nn, patterns

ENVS, STEPS, SLAB = 3, 14, 2
# A floor, and over half of it a slab whose height tells the step. Each environment's sensors are far above both.
SCENE = scene_of(
    '<geom type="plane" size="3 9 1"/>'
    + free_body("carrier")
    + free_body("slab", '<geom type="box" size="9 4 0.01" pos="0 4.2 -0.01"/>')
)
SCENE = SCENE.select(exclude_bodies=["carrier"])
RISE, TOP = 0.1, 4.0


def slab_height(step):
    return 0.2 + RISE * step


def random_sensor(rng, name, shaky):
    kind = rng.choice(["depth", "range", "height"])
    others = ["point", "body_id", *rng.sample(["normal", "geom_id"], rng.randint(0, 2))]
    outputs = [kind, *others] if rng.random() < 0.7 else [*others, kind]
    options = {"max_distance": 9, "outputs": [*outputs, "fresh"], "keys": {key: (name, key) for key in outputs}}
    if rng.random() < 0.8 or shaky:
        options |= {"num_envs": ENVS, "period": rng.choice([1, 2, 50 / 30]), "phase": rng.choice([0, "random"])}
    if shaky:
        options["randomize"] = Randomization(pos=0.01, rpy_deg=2, origin_jitter=0.001 * rng.randint(0, 1))
    down = Mount("carrier", rpy_deg=(0, 90, 0))
    if kind == "depth":
        return DepthCamera(
            SCENE, down, Pinhole.from_fov(width=9, height=8, horizontal_deg=100), frame="world", **options
        )
    if kind == "range":
        beams = patterns.spinning(elevations_deg=np.linspace(45, -45, 8), columns=9, horizontal_deg=90)
        return Lidar(SCENE, down, beams, frame="world", **options)
    mounts = [Mount("carrier", pos=(x, 0, 0)) for x in np.linspace(-4, 4, 8)]
    return HeightScan(SCENE, mounts, patterns.grid(size=(0, 4), resolution=0.5), **options)


def random_stages(rng, noisy, count):
    choices = [
        lambda: nn.Crop(top=1),
        lambda: nn.Crop(left=1),
        lambda: nn.Resize(7, 8, mode="nearest"),
        Flip,
        lambda: nn.Dropout(0.2),
        lambda: nn.Patches(1, height=2, width=(1, 3)),
        lambda: nn.EdgeHoles(0.1, probability=0.3),
        lambda: nn.Latency((0, 2), redraw=0.3),
        lambda: nn.Latency(steps=(0, 3)),
        lambda: nn.Freeze(0.3, frames=(1, 2)),
        lambda: nn.History(2, stride=rng.randint(1, 2), delay=(0, 1)),
        *[lambda: nn.RangeNoise(0.002), lambda: nn.Quantize(0.002)] * noisy,
    ]
    return [rng.choice(choices)() for _ in range(count)]


def random_pipeline(seed):
    rng = random.Random(seed)
    shaky = seed % 3 == 0
    sensors = [random_sensor(rng, name, shaky) for name in "ab"[: rng.randint(1, 2)]]
    stages = random_stages(rng, True, rng.randint(1, 3))
    if rng.random() < 0.5:
        stages += [nn.Branch(actor=random_stages(rng, True, 2), critic=random_stages(rng, False, rng.randint(0, 1)))]
    return Pipeline(sensors, *stages, num_envs=ENVS), shaky


def random_cloud_pipeline(seed):
    """Its branches have a cloud, and what the stages on clouds make of it."""
    rng = random.Random(seed)
    sensors = [random_sensor(rng, name, seed % 3 == 0) for name in "abc"[: rng.randint(1, 3)]]
    own = nn.PerSensor(*(random_stages(rng, True, rng.randint(0, 2)) for _ in sensors))
    frame = rng.choice(["world", "carrier"])
    points = nn.Points(frame, heading=frame != "world" and rng.random() < 0.5, frames=rng.randint(1, 2), moved=True)
    low, high = (-4, -4, -5), (4, 4, 3)
    on_clouds = [
        lambda: nn.CropBox(low, (2, 3, 3)),
        lambda: nn.SamplePoints(40, rng.choice(["farthest", "voxel", "random"])),
        lambda: nn.Latency(steps=(0, 2)),
        lambda: nn.Freeze(0.3, frames=(1, 2)),
    ]
    ends = nn.Branch(
        cloud=[nn.History(rng.randint(1, 2))],
        grid=[nn.Voxels(low, high, size=1.0, dropout=0.2), nn.History(2)],
        map=[
            nn.ElevationMap(
                patterns.grid(size=(2, 2), resolution=0.5), frame="carrier", max_distance=9, size=0.5, drift=0.01
            )
        ],
    )
    stages = [rng.choice(on_clouds)() for _ in range(rng.randint(0, 2))]
    return Pipeline(sensors, own, points, *stages, ends, num_envs=ENVS), TOP * (frame != "world")


def states_of(seed):
    resets = torch.rand(STEPS, ENVS, generator=torch.Generator().manual_seed(seed)) < 0.15
    return [
        posed([[(0, 0, TOP), (0, 0, slab_height(step))]] * ENVS).set("reset", resets[step]) for step in range(STEPS)
    ]


def rollout(module, states, first=0):
    kept = []
    for step, state in enumerate(states, first):
        torch.manual_seed(step)
        with torch.no_grad():
            kept.append(module(state.clone()).exclude(*state.keys()))
    return torch.stack(kept)


def assert_agree(found, expected, tolerance=0.0):
    for key, values in expected.items(True, True):
        # With a tolerance, rounding may tip a quantised value.
        assert ((found[key].float() - values.float()).abs() <= tolerance).float().mean() >= 1 - 50 * tolerance, key


def assert_whole(outputs, resets, shaky):
    """Points say when and where they were taken, and all else must say the same."""
    valid, ids = outputs["valid"], outputs["body_id"]
    points = outputs["point"].unflatten(2, (-1, 3)).movedim(3, -1) if "depth" in outputs else outputs["point"]
    z, on_slab, slack = points[..., 2], ids == SLAB, 0.012
    assert valid.any()
    assert torch.equal(ids >= 0, valid)
    assert (z[valid & ~on_slab].abs() < slack).all()
    assert (points[..., 1][on_slab] > 0.2 - slack).all()
    if "geom_id" in outputs:
        assert torch.equal(outputs["geom_id"], torch.where(on_slab, 1, ids))
    if "normal" in outputs:
        up = outputs["normal"][:, :, 2::3] if "depth" in outputs else outputs["normal"][..., 2]
        close(up, valid)
    measure = next(outputs[name] for name in ("depth", "range", "height") if name in outputs)
    close(measure[~valid], 9)
    if not shaky:
        expected = (points - torch.tensor([0, 0, TOP])).norm(dim=-1) if "range" in outputs else TOP - z
        close(measure[valid], expected[valid], 1e-4)
    taken = ((z - slab_height(0)) / RISE).round()
    assert ((z - slab_height(taken))[on_slab].abs() < slack).all()
    now = torch.arange(STEPS)[:, None].expand(-1, ENVS)
    started = (now * resets).cummax(0).values
    for frames, low, high, seen in zip(*(x.flatten(0, 1) for x in (taken, started, now, on_slab)), strict=True):
        for frame, mask in zip(
            frames.reshape(-1, *frames.shape[-2:]), seen.reshape(-1, *frames.shape[-2:]), strict=True
        ):
            assert len(frame[mask].unique()) <= 1
            assert ((frame[mask] >= low) & (frame[mask] <= high)).all()
    assert outputs["fresh"][resets].all()


def agreed_rollout(pipeline, states):
    config = yaml.safe_load(yaml.safe_dump(json.loads(json.dumps(pipeline.config(), allow_nan=False))))
    start = rollout(pipeline, states[:6])
    twins = copy.deepcopy(pipeline), pickle.loads(pickle.dumps(pipeline))
    rest = rollout(pipeline, states[6:], 6)
    for twin in twins:
        assert_agree(rollout(twin, states[6:], 6), rest)
    expected = torch.cat([start, rest])
    assert_agree(rollout(torchray.from_config(config, SCENE), states), expected)
    for key, spec in pipeline.specs.items():
        assert (expected[key].shape[2:], expected[key].dtype) == spec
    return expected


@pytest.mark.parametrize("seed", [*range(20), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(20, 40))])
def test_every_output_is_whole_and_copies_agree(seed):
    (pipeline, shaky), states = random_pipeline(seed), states_of(seed)
    expected = agreed_rollout(pipeline, states)
    for nest in {key[:-1] for key in pipeline.out_keys}:
        assert_whole(expected[nest], torch.stack(states)["reset"], shaky)


@pytest.mark.parametrize("seed", [1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 16))])
def test_joined_sensors_show_their_own_episode_and_copies_agree(seed):
    (pipeline, origin), states = random_cloud_pipeline(seed), states_of(seed)
    ring, outputs = torchray.FrameRing(copy.deepcopy(pipeline)), agreed_rollout(pipeline, states)
    for step, state in enumerate(states):
        torch.manual_seed(step)
        with ring.produce(state) as frame:
            assert all(torch.equal(frame[key], outputs[step][key]) for key in pipeline.out_keys)
    points, ids, valid = (outputs["cloud", name].flatten(2, 3) for name in ("point", "body_id", "valid"))
    assert torch.equal(ids >= 0, valid)
    assert not points[~valid].any()
    assert outputs["grid", "occupancy"].any()
    if seed % 3 == 0:  # the mounts' errors tilt the cloud
        return
    z, on_slab, now = points[..., 2] + origin, ids == SLAB, torch.arange(STEPS)[:, None, None]
    started = (now * torch.stack(states)["reset"][..., None]).cummax(0).values
    taken = ((z - slab_height(0)) / RISE).round()
    assert on_slab.any()
    close(z[valid], (slab_height(taken) * on_slab)[valid], 0.012)
    assert ((taken >= started) & (taken <= now))[on_slab].all()
    ground = TOP - outputs["map", "height"]
    of_episode = (ground > slab_height(started) - 0.1) & (ground < slab_height(now) + 0.02)
    assert (of_episode | (ground.abs() < 0.02))[outputs["map", "valid"]].all()


@pytest.mark.slow
def test_joined_sensors_compile():
    (pipeline, _), states = random_cloud_pipeline(5), states_of(5)
    compiled = torch.compile(copy.deepcopy(pipeline), fullgraph=True, backend="aot_eager")
    assert_agree(rollout(compiled, states), rollout(pipeline, states), 1e-4)


@pytest.mark.parametrize(
    ("seed", "backend"),
    [
        (2, "aot_eager"),
        *(pytest.param(seed, "aot_eager", marks=pytest.mark.slow) for seed in (0, 1, 3)),
        *(pytest.param(seed, "inductor", marks=pytest.mark.slow) for seed in (3, 4)),
    ],
)
def test_compiled_agrees_with_eager(seed, backend):
    (pipeline, _), states = random_pipeline(seed), states_of(seed)
    compiled = torch.compile(copy.deepcopy(pipeline), fullgraph=True, backend=backend)
    assert_agree(rollout(compiled, states), rollout(pipeline, states), 1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_a_ring_holds_what_a_call_returns(seed):
    (pipeline, _), states = random_pipeline(seed), states_of(seed)
    ring, expected = torchray.FrameRing(copy.deepcopy(pipeline)), rollout(pipeline, states)
    for step, state in enumerate(states):
        torch.manual_seed(step)
        with ring.produce(state) as frame:
            assert all(torch.equal(frame[key], expected[step][key]) for key in pipeline.out_keys)


@pytest.mark.parametrize("backend", [None, "eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_blocks_of_environments_give_what_the_whole_batch_does(backend, monkeypatch):
    camera = DepthCamera(
        SCENE, Mount(1, rpy_deg=(0, 90, 0)), Pinhole.from_fov(width=9, height=8, horizontal_deg=100), max_distance=9
    )
    stages = (
        nn.d435(),
        nn.Patches(1, height=2, width=2),
        nn.Latency((0, 1)),
        nn.RangeNoise(0.1),
        nn.Normalize(0, 9),
        nn.Flatten(),
    )
    pipeline, states = Pipeline(camera, *stages, num_envs=ENVS), states_of(0)
    expected = rollout(copy.deepcopy(pipeline), states)
    for module in (nn.blocks, torchray.ledger):
        monkeypatch.setattr(module, "BLOCK", 72)
    monkeypatch.setattr(nn.blocks, "COMPILED_BLOCK", 72)
    module = pipeline if backend is None else torch.compile(pipeline, fullgraph=True, backend=backend)
    assert_agree(rollout(module, states), expected, *[1e-4] * (backend == "inductor"))
