"""A reading is whole, and knows what it is, after our stages, users' stages and plain modules."""

import copy

import numpy as np
import pytest
import torch
from scipy import ndimage

from tests.helpers import FLOOR, about, close, free_body, moving, on_carrier, posed, run, scene_of, wall
from torchray import (
    DepthCamera,
    HeightScan,
    Lidar,
    Mount,
    Pinhole,
    Pipeline,
    Randomization,
    TorchrayError,
    UnsupportedError,
    nn,
    patterns,
)

LENS = Pinhole.from_fov(width=16, height=12, horizontal_deg=90)
ROOM = FLOOR + '<geom type="box" size="0.1 0.4 0.3" pos="1.1 0.2 1.1"/>'
LEVEL = posed([(0, 0, 1)] * 2)


def camera(world=ROOM, lens=LENS, mount=None, **options):
    return DepthCamera(on_carrier(world), mount or Mount(1), lens, **{"max_distance": 10} | options)


def lidar(**options):
    beams = patterns.spinning(elevations_deg=[10, 0, -10, -20, -40, -60], columns=24)
    return Lidar(on_carrier(ROOM), Mount(1), beams, max_distance=10, **options)


def through(sensor, *stages, state=LEVEL):
    return run(Pipeline(sensor, *stages, num_envs=len(state)), state)


class Plain(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class WhileTraining(torch.nn.Module):
    def forward(self, x):
        return x + torch.rand_like(x) if self.training else x


class Flip(nn.Stage):
    def step(self, reading, tick):
        return reading.replace(value=reading.value.flip(-2), valid=reading.valid.flip(-2))


class Smooth(nn.Stage):
    def __init__(self, weight=0.5):
        super().__init__()
        self.weight = weight

    def bind(self, description):
        self.mean = nn.State(description.shape)
        return description

    def step(self, reading, tick):
        before = tick.recall(self.mean, first=reading.value)
        return reading.replace(value=tick.keep(self.mean, before.lerp(reading.value, self.weight)))


@pytest.mark.parametrize("late", [nn.Latency(1), nn.Latency(steps=1), nn.Freeze(1, frames=5), nn.History(3)])
def test_delayed_points_keep_their_own_ids(late):
    scene = scene_of(FLOOR + free_body("carrier") + free_body("box", '<geom type="box" size="0.3 0.3 0.3"/>'))
    sensor = DepthCamera(scene, Mount("carrier"), LENS, max_distance=9, outputs=["point", "body_id"], frame="world")
    pipeline = Pipeline(sensor, late, num_envs=1)
    for y in (-1, 0, 1):
        out = run(pipeline, posed([[(0, 0, 1), (2, y, 1)]]))
        z, ids = out["point"][0, 2::3], out["body_id"][0]
        assert (ids == 2).sum() > 3
        assert z[ids == 2].min() > 0.69
        close(z[ids == 0], 0)
        assert torch.equal(ids >= 0, out["valid"][0])


@pytest.mark.parametrize(
    "before", [nn.Crop(top=2), nn.History(2), nn.Resize(5, 7), nn.GaussianBlur(3, sigma=1), Flip()]
)
@pytest.mark.parametrize("errors", [None, Randomization(rpy_deg=3, focal_length=0.1, principal_point=1)])
def test_noise_anywhere_shows_in_every_output(before, errors):
    sensor = camera(outputs=["depth", "point", "range", "geom_id", "normal"], num_envs=2, randomize=errors)
    out = through(sensor, before, nn.RangeNoise(0.05), nn.Dropout(0.2))
    valid, points = out["valid"], out["point"].unflatten(1, (-1, 3))
    assert 0.1 < valid.float().mean() < 0.6
    close(points[:, :, 0][valid], out["depth"][valid])
    close(points.norm(dim=2)[~valid], 10, 1e-4)
    assert torch.equal(out["geom_id"] >= 0, valid)
    close(out["normal"].unflatten(1, (-1, 3)).norm(dim=2), valid)
    close(out["range"][~valid], 10)
    if errors is None:
        close(
            points.norm(dim=2)[valid],
            out["range"][valid],
            0.03 * out["range"][valid].max() * isinstance(before, nn.Resize) + 1e-4,
        )


def test_a_loss_after_normalize_shows_in_outputs_that_stay_in_metres():
    out = through(camera(outputs=["depth", "point", "geom_id"]), nn.Normalize(0, 10), nn.Crop(left=3), nn.Dropout(0.5))
    valid = out["valid"]
    close(out["point"][:, :1][valid], 10 * out["depth"][valid])
    close(out["depth"][~valid], 1)
    assert torch.equal(out["geom_id"] >= 0, valid)


def test_stages_take_a_lidars_points_by_ring_and_column():
    whole = run(lidar(outputs=["range", "point"]), LEVEL)
    cropped, stacked, blurred = (
        through(lidar(outputs=["point"]), stage)
        for stage in (nn.Crop(top=2), nn.History(2), nn.GaussianBlur(3, sigma=1))
    )
    close(cropped["point"], whole["point"][:, 2:])
    assert torch.equal(cropped["valid"], whole["valid"][:, 2:])
    assert (stacked["point"].shape, stacked["valid"].shape) == ((2, 2, 6, 24, 3), (2, 2, 6, 24))
    expected = ndimage.gaussian_filter(whole["range"].numpy(), 1, radius=1, mode="mirror", axes=(1, 2))
    close(blurred["point"].norm(dim=-1)[blurred["valid"]], expected[blurred["valid"]], 1e-4)


def test_sectors_follow_a_crop_and_a_history():
    out = through(lidar(outputs=["range", "sectors"], sectors=4), nn.History(2), nn.Crop(bottom=2), nn.Normalize(0, 10))
    close(out["sectors"], 10 * out["range"].reshape(2, 2, 4, 4, 6).amin((2, 4)), 1e-4)


@pytest.mark.parametrize(
    "stage",
    [nn.EdgeHoles(0.3), nn.StereoNoise(focal_length=50, baseline=0.05, sigma=0, resolution=0.25, max_disparity=2.3)],
)
@pytest.mark.parametrize("outputs", [["point"], ["range"], ["geom_id", "range", "depth"]])
def test_stereo_faults_act_on_depth_whatever_the_outputs(stage, outputs):
    expected, out = through(camera(outputs=["depth", "range", "point"]), stage), through(camera(outputs=outputs), stage)
    assert not torch.equal(expected["valid"], run(camera(), LEVEL)["valid"])
    assert torch.equal(out["valid"], expected["valid"])
    close(out[outputs[-1]], expected[outputs[-1]], 1e-4)


@pytest.mark.parametrize("roll", [0, 30, 90])
def test_a_floor_at_a_low_angle_has_no_edges(roll):
    lens, mount = Pinhole.from_fov(width=64, height=36, horizontal_deg=87), Mount(1, rpy_deg=(roll, 10, 0))
    sensor = camera(FLOOR, lens, mount, max_distance=30)
    clean, noisy = run(sensor, LEVEL), through(sensor, nn.d435(edge_holes=1, dropout=0, shadows=False, jitter=0))
    inner = torch.from_numpy(ndimage.binary_erosion(clean["valid"][0, 0], border_value=1))
    assert clean["depth"][0, 0][inner].max() > 10
    assert noisy["valid"][0, 0][inner].all()


def test_a_ramp_has_no_edges_in_a_scan_and_a_step_has():
    ramp = '<geom type="plane" size="0 0 1" zaxis="-1 0 1"/><geom type="box" size="1 1 1" pos="-1.25 0 -0.5"/>'
    scan = HeightScan(on_carrier(ramp), [Mount(1)] * 2, patterns.grid(size=(1, 0), resolution=0.1), max_distance=5)
    close(through(scan, nn.EdgeHoles(0.05))["valid"], [1, 1, 0, 0, 1, 1, 1, 1, 1, 1, 1])


@pytest.mark.parametrize(
    "move",
    [lambda x: x.flip(-2), lambda x: x.mT, lambda x: x[..., ::2, 1:], lambda x: x.roll(3, -1)],
    ids=["flip", "transpose", "slice", "roll"],
)
@pytest.mark.parametrize("then", [lambda x: x, lambda x: 1 / (1 + x)])
def test_the_mask_and_the_ids_follow_a_plain_module_that_moves_pixels(move, then):
    sensor = camera(outputs=["depth", "geom_id", "point"])
    whole, out = run(sensor, LEVEL), through(sensor, Plain(lambda x: then(move(x))))
    for key in ("valid", "geom_id", "point"):
        close(out[key], move(whole[key]))


@pytest.mark.parametrize(
    "function", [lambda x: x.flip(-1) if torch.rand(()) < 0.3 else x, lambda x: x - x.mean((2, 3), True)]
)
def test_a_mask_that_cannot_be_followed_stands_on_no_pixel(function):
    state = posed([(0, 0, 1), (0, 0, 50)])
    close(through(camera(), Plain(function), state=state)["valid"].flatten(1).float().mean(1), [1, 0])


@pytest.mark.parametrize(
    "function", [lambda x: x + 0.01 * torch.randn_like(x), lambda x: x.clamp(0.3, 2), torch.nan_to_num]
)
def test_a_plain_module_that_stays_in_metres_keeps_the_mask_and_takes_noise(function):
    assert torch.equal(through(camera(), Plain(function), nn.RangeNoise(0.01))["valid"], run(camera(), LEVEL)["valid"])


class Nearness(nn.Stage):
    def step(self, reading, tick):
        return reading.replace(value=1 / (1 + reading.value))


@pytest.mark.parametrize("stage", [Plain(lambda x: 1 / (1 + x)), Nearness()])
def test_a_miss_has_one_value_after_a_module_of_ones_own(stage):
    out = through(camera(outputs=["depth", "range"]), stage, nn.Dropout(0.5))
    close(out["depth"][~out["valid"]], 1 / 11)
    close(out["range"][out["valid"]], run(camera(outputs=["range"]), LEVEL)["range"][out["valid"]])


def test_a_module_that_works_in_place_spoils_no_other_branch():
    out = through(camera(), nn.Branch(a=[Plain(lambda x: x.mul_(2))], b=[]))
    close(out["a", "depth"], 2 * out["b", "depth"])


def test_a_blurred_pixel_is_valid_only_if_made_of_returns():
    sensor = camera(ROOM.removeprefix(FLOOR))
    whole, out = run(sensor, LEVEL), through(sensor, nn.GaussianBlur(3, sigma=1))
    close(out["depth"], nn.GaussianBlur(3, sigma=1)(whole["depth"]))
    close(out["valid"][0, 0], ndimage.binary_erosion(whole["valid"][0, 0], np.ones((3, 3)), border_value=1))
    close(out["depth"][out["valid"]], 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: through(camera(), nn.Normalize(0, 10), nn.RangeNoise(0.01)), "RangeNoise needs .* metres"),
        (lambda: through(camera(), nn.Normalize(0, 10), nn.Quantize(0.01)), "metres"),
        (lambda: through(camera(), nn.Normalize(0, 10), nn.Dropout(0.1, band=(0, 1))), "metres"),
        (lambda: through(camera(), Plain(lambda x: x / 10), nn.EdgeHoles(0.1)), "metres"),
        (lambda: through(camera(), torch.nn.BatchNorm2d(1), nn.Dropout(0.1)), "give it a fill"),
        (lambda: through(camera(), torch.nn.Conv2d(1, 1, 3, padding=1), nn.Dropout(0.1)), "give it a fill"),
        (
            lambda: through(camera(outputs=["depth", "geom_id"]), nn.Flatten(), nn.Dropout(0.1)),
            "and not \\['geom_id'\\]",
        ),
        (lambda: through(lidar(outputs=["point"]), nn.Normalize(-1, 1), nn.Crop(top=1)), "before Normalize"),
        (
            lambda: through(
                HeightScan(on_carrier(), Mount(1), [(0, 0)] * 5, max_distance=1), nn.History(3), nn.Crop(top=1)
            ),
            "frame, point",
        ),
        (lambda: through(camera(), nn.Stage()), "needs a method step"),
        (
            lambda: Pipeline(
                camera(fill=0), nn.Normalize(0, 5, to=(-1, 1)), nn.Dropout(0.1, fill=0), num_envs=1
            ).on_robot(),
            "before Normalize",
        ),
    ],
)
def test_a_stage_that_cannot_take_a_reading_says_so_at_construction(make, message):
    with pytest.raises(TorchrayError, match=message):
        make()


def heights(pipeline, values, **keys):
    states = (
        posed([(0, 0, z)]).update({key: torch.tensor([x[i]]) for key, x in keys.items()}) for i, z in enumerate(values)
    )
    return [float(pipeline(state)["height"].flatten()[-1]) for state in states]


def scan(**options):
    return HeightScan(on_carrier(FLOOR), Mount(1), [(0, 0)], max_distance=99, **options)


@pytest.mark.parametrize(
    "way", [lambda module: module, lambda module: torch.compile(module, fullgraph=True, backend="aot_eager")]
)
def test_a_users_state_counts_each_frame_once_and_restarts(way):
    pipeline = way(Pipeline(scan(num_envs=1, period=2), Smooth(), num_envs=1))
    found = heights(
        pipeline,
        [2, 9, 50, 4, 9, 7, 20, 9, 10],
        step=[0, 1, 2, 2, 3, 4, 5, 6, 7],
        reset=[False] * 6 + [True, False, False],
    )
    close(np.array(found), [2, 2, 26, 3, 3, 5, 20, 20, 15])


def test_a_users_stage_gets_the_pose_at_capture_and_the_other_outputs():
    class WorldHeight(nn.Stage):
        def step(self, reading, tick):
            return reading.replace(value=reading.pose.pos[:, 2:] + 100 * reading.output("geom_id") - reading.value)

    sensor = scan(num_envs=1, period=2, outputs=["height", "geom_id"])
    close(np.array(heights(Pipeline(sensor, nn.Latency(1), WorldHeight(), num_envs=1), [1, 2, 3, 4, 5, 6])), 0)


@pytest.mark.parametrize("exported", [False, True])
def test_a_users_state_runs_on_the_robot(exported, tmp_path):
    from tests.test_on_robot import in_onnx_runtime

    pipeline = Pipeline(camera(), Flip(), Smooth(0.3), nn.History(2), num_envs=1)
    robot = pipeline.on_robot()
    step, (_, memory) = in_onnx_runtime(robot, tmp_path) if exported else robot, robot.example_inputs()
    for frame in range(8):
        state = moving(1).set("reset", torch.tensor([frame == 5]))
        observation, memory = step(run(camera(fill=0), state)["depth"], memory * (frame != 5))
        close(observation, run(pipeline, state)["depth"])


def test_state_that_an_export_would_freeze_is_refused():
    class Counter(nn.Stage):
        def bind(self, description):
            self.count = torch.zeros(())
            return description

        def step(self, reading, tick):
            return reading.replace(value=reading.value + (self.count.add_(1) > 100))

    with pytest.raises(UnsupportedError, match=r"'count'.*nn\.State"):
        Pipeline(camera(), Counter(), num_envs=1).on_robot()


def test_one_stage_in_two_pipelines_has_two_states():
    stage = Smooth()
    first, second = (Pipeline(scan(), stage, num_envs=1) for _ in range(2))
    assert heights(first, [2]) + heights(second, [10]) + heights(copy.deepcopy(first), [4]) == pytest.approx(
        [2, 10, 3], abs=1e-4
    )


@pytest.mark.parametrize(
    "module",
    [Plain(lambda x: x + torch.rand_like(x)), Plain(lambda x: x + np.random.default_rng().random()), WhileTraining()],
)
def test_a_held_frame_keeps_the_noise_of_a_plain_module(module):
    found = heights(Pipeline(scan(num_envs=1, period=2), module, num_envs=1), [1] * 4)
    assert found[0] == found[1] != found[2] == found[3]


@pytest.mark.parametrize("limit", [{"blind_distance": 0.3}, {"min_distance": 0.3}])
@pytest.mark.parametrize("errors", [None, Randomization(focal_length=0.1)])
def test_a_depth_limit_bounds_the_near_end_too(kernel, limit, errors):
    for distance, valid in ((0.25, False), (0.31, True)):
        plate = f'<geom type="box" size="0.001 5 5" pos="{distance + 0.001} 0 1"/>'
        sensor = camera(plate, limit="depth", kernel=kernel.name, num_envs=2, randomize=errors, **limit)
        close(run(sensor.to(kernel.device), LEVEL)["valid"], valid)


@pytest.mark.parametrize("frame", ["sensor", "body", "world"])
@pytest.mark.parametrize("distortion", [None, (-0.1, 0.01, 0, 0)])
def test_the_op_writes_the_points_that_a_reading_would_work_out(kernel, frame, distortion):
    errors = Randomization(
        pos=0.02, rpy_deg=3, drift=0.1, focal_length=0.05, principal_point=1, origin_jitter=0.01, direction_jitter_deg=1
    )
    lens = Pinhole(width=8, height=6, fx=7, fy=6, cx=4, cy=3, radial_tangential=distortion)
    options = {"outputs": ["point", "depth"], "frame": frame, "num_envs": 2, "randomize": errors, "kernel": kernel.name}
    sensor, state = (
        camera(ROOM + wall(4), lens, Mount(1, pos=(0.1, 0, 0), quat=about("y", 20)), **options),
        moving(2, 0.1),
    )
    found = []
    for stages in ((), (nn.Dropout(0),)):
        torch.manual_seed(3)
        found.append(run(Pipeline(sensor, *stages, num_envs=2).to(kernel.device), state))
    close(found[0]["point"], found[1]["point"], 1e-4)


class Step(nn.Stage):
    def __init__(self, function):
        super().__init__()
        self.function, self.last = function, None

    def bind(self, description):
        self.seen = nn.State(description.shape, torch.bool)
        return description

    def step(self, reading, tick):
        return self.function(self, reading, tick)


def leak(self, reading, tick):
    self.last = reading.value if self.last is None else (self.last + reading.value) / 2
    return reading.replace(value=self.last)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, r, t: r.lose(t.chance(0.5, 12, 16)), "Step gives .* broadcasts"),
        (lambda _, r, t: r.lose(t.chance(0.5)), "Step cannot take"),
        (lambda _, r, t: r.replace(value=torch.where(t.reset, 0, r.value)), "Step cannot take"),
        (leak, "one episode's frames in the next"),
        (lambda _, r, t: r.replace(value=t.recall(nn.State([1, 12, 16]))), "attribute of its stage"),
        (lambda _, r, t: setattr(r, "value", 0), r"reading\.replace"),
        (lambda _, r, t: r.map(lambda x: 2 * x), "torch.int64"),
    ],
)
def test_a_careless_stage_is_refused_at_construction(function, message):
    with pytest.raises(TorchrayError, match=message):
        Pipeline(camera(), Step(function), num_envs=16)


def test_what_a_stage_only_loses_stays_in_metres_and_what_it_rescales_does_not():
    sensor = camera(outputs=["depth", "geom_id", "point"])
    out = through(sensor, Step(lambda _, r, t: r.lose(r.output("geom_id") == 1)), nn.RangeNoise(0.01))
    assert out["geom_id"].unique().tolist() == [-1, 0]
    out = through(sensor, Step(lambda _, r, t: r.replace(value=r.value / 10)), nn.Dropout(0.5))
    close(out["depth"][~out["valid"]], 1)
    close(out["point"][:, :1][out["valid"]], 10 * out["depth"][out["valid"]])


def test_a_state_of_bools_exports(tmp_path):
    from tests.test_on_robot import in_onnx_runtime

    def ever_seen(self, reading, tick):
        return reading.replace(value=tick.keep(self.seen, tick.recall(self.seen) | reading.valid).float())

    robot = Pipeline(scan(), Step(ever_seen), num_envs=1).on_robot()
    step, memory, seen = in_onnx_runtime(robot, tmp_path), robot.example_inputs()[1], []
    for height in (torch.nan, 1, torch.nan):
        observation, memory = step(torch.tensor([[float(height)]]), memory)
        seen.append(observation.item())
    assert seen == [0, 1, 1]


def test_a_stage_that_asks_for_a_pose_without_following_its_body_is_refused():
    class Above(nn.Stage):
        def step(self, reading, tick):
            return reading.replace(value=reading.value + tick.pose("carrier").pos[:, 2, None, None, None])

    with pytest.raises(TorchrayError, match="follows = 'carrier'"):
        through(camera(), Above())
