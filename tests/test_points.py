"""Joined sensors and their cloud, against mj_ray and NumPy."""

import copy
import json
import pickle

import mujoco
import numpy as np
import pytest
import torch

import torchray
from tests.helpers import FLOOR, about, close, data_at, free_body, mj_rays, model_of, posed, run, state_from
from tests.watching import HostReads, Ops
from torchray import DepthCamera, HeightScan, Lidar, Mount, Pipeline, TorchrayError, nn, patterns
from torchray.nn import cloud

THINGS = '<geom name="ball" size="0.4" pos="1.2 0.2 0.3"/><geom name="wall" type="box" size="0.1 4 2" pos="2.6 0 0"/>'
MODEL = model_of(
    free_body("base") + free_body("hand") + '<body name="post" pos="0 1 1.5" euler="0 20 -30"/>' + FLOOR + THINGS
)
SCENE = torchray.Scene.from_mujoco(MODEL)
LENS = torchray.Pinhole.from_fov(width=8, height=6, horizontal_deg=80)
BEAMS = patterns.spinning(elevations_deg=[-5, -25, -50], columns=12)
HEAD, WRIST = Mount("base", pos=(0.1, 0, 0.2), rpy_deg=(5, 30, 0)), Mount("hand", pos=(0, 0.1, 0), rpy_deg=(0, 10, 40))
ENVS = 3


def camera(mount=HEAD, **options):
    return DepthCamera(SCENE, mount, LENS, max_distance=4, **options)


def lidar(beams=BEAMS, **options):
    return Lidar(SCENE, WRIST, beams, max_distance=4, **options)


def datas_at(seed, envs=ENVS):
    rng = np.random.default_rng(seed)
    return [data_at(MODEL, np.tile([0, 0, 1.2, 1, 0, 0, 0], 2) + rng.normal(0, 0.12, 14)) for _ in range(envs)]


def matrix(quat):
    result = np.zeros(9)
    mujoco.mju_quat2Mat(result, np.asarray(quat, float))
    return result.reshape(3, 3)


def frame_of(data, body, heading=False):
    pos, turn = data.body(body).xpos, data.body(body).xmat.reshape(3, 3)
    return pos, matrix(about("z", np.degrees(np.arctan2(turn[1, 0], turn[0, 0])))) if heading else turn


def hits_of(data, mount, directions):
    """Points, normals and geoms in the world."""
    pos, turn = frame_of(data, mount.body)
    origin, rays = pos + turn @ mount.pos.numpy(), np.asarray(directions).reshape(-1, 3) @ (turn @ matrix(mount.quat)).T
    distance, geom, normal = mj_rays(MODEL, data, origin, rays, max_distance=4)
    return origin + distance[:, None] * rays, normal, geom


def expected_cloud(captures, frames):
    """Each capture is its data, a mount and directions; each frame is a position and a rotation."""
    parts = []
    for capture, (pos, turn) in zip(captures, frames, strict=True):
        points, normals, geom = hits_of(*capture)
        parts.append(((points - pos) @ turn * (geom >= 0)[:, None], normals @ turn, geom))
    return [np.concatenate(part) for part in zip(*parts, strict=True)]


@pytest.mark.parametrize(("frame", "heading"), [("world", False), ("base", False), ("hand", True), ("post", False)])
@pytest.mark.parametrize("gradients", [False, True], ids=["by hand", "plain"])
def test_cameras_and_lidars_give_mj_rays_points_normals_and_geoms(frame, heading, gradients, device):
    outputs, post = ["normal", "geom_id"], Mount("post")
    sensors = [
        camera(outputs=["range", *outputs], frame="body", fill=float("nan")),
        lidar(outputs=["point", *outputs], frame="world"),
        camera(post, outputs=["depth", *outputs]),
    ]
    pipeline, datas = Pipeline(sensors, nn.Points(frame, heading=heading), num_envs=ENVS).to(device), datas_at(0)
    state = state_from(datas)
    state["body_pos"].requires_grad_(gradients)
    out = run(pipeline, state)
    assert pipeline.out_keys == ["point", "normal", "geom_id", "valid"]
    assert out["point"].is_contiguous()
    for env, data in enumerate(datas):
        captures = [(data, HEAD, LENS.directions()), (data, WRIST, BEAMS.directions), (data, post, LENS.directions())]
        expected = expected_cloud(captures, [frame_of(data, frame, heading)] * 3)
        for name, values in zip(("point", "normal", "geom_id"), expected, strict=True):
            close(out[name][env], values, 2e-4)
        assert out["valid"][env].tolist() == (expected[2] >= 0).tolist()
    assert 0.5 < out["valid"].float().mean() < 1


@pytest.mark.parametrize("moved", [False, True])
def test_each_sensor_is_placed_by_its_pose_at_capture(moved):
    sensors = [camera(num_envs=ENVS, period=3), lidar(num_envs=ENVS, period=2)]
    late = nn.PerSensor(nn.Latency(steps=1), [nn.Latency(1)])
    pipeline, history = Pipeline(sensors, late, nn.Points("base", moved=moved), num_envs=ENVS), []
    for step in range(9):
        history.append(datas_at(step))
        out, now = run(pipeline, state_from(history[-1])), history[-1][1]
        first, second = history[max(step - 1, 0) // 3 * 3][1], history[max(step // 2 - 1, 0) * 2][1]
        frames = [frame_of(now if moved else then, "base") for then in (first, second)]
        captures = [(first, HEAD, LENS.directions()), (second, WRIST, BEAMS.directions)]
        close(out["point"][1], expected_cloud(captures, frames)[0], 2e-4)


def test_accumulated_frames_move_with_the_robot_and_end_with_the_episode():
    pipeline = Pipeline(lidar(num_envs=ENVS, period=2), nn.Points("base", heading=True, frames=3), num_envs=ENVS)
    taken = []
    for step, age in enumerate([0, 1, 2, 3, 4, 5, 6, 0, 1, 2]):
        datas = datas_at(step)
        taken = [*taken * bool(age), *[datas[0]] * (age % 2 == 0)][-3:]
        out = run(pipeline, state_from(datas).set("reset", torch.tensor([age == 0, False, False])))
        frames = [frame_of(datas[0], "base", True)] * len(taken)
        points, _, geom = expected_cloud([(data, WRIST, BEAMS.directions) for data in taken], frames)
        close(out["point"][0][out["valid"][0]], points[geom >= 0], 2e-4)
        assert not out["point"][0][~out["valid"][0]].any()


def test_errors_of_calibration_show_and_a_missing_output_is_a_miss():
    errors = torchray.Randomization(rpy_deg=3, pos=0.02, focal_length=0.05)
    wrong = camera(num_envs=ENVS, randomize=errors, outputs=["depth", "geom_id"])
    pipeline = Pipeline(
        [wrong, lidar()], nn.Branch(own=[nn.PerSensor([], nn.Branch(lidar=[]))], cloud=[nn.Points()]), num_envs=ENVS
    )
    datas = datas_at(0)
    out = run(pipeline, state_from(datas))
    for env, data in enumerate(datas):
        (pos, turn), rays = frame_of(data, "base"), LENS.directions().reshape(-1, 3).numpy()
        local = rays / rays[:, :1] * out["own", "depth"][env].reshape(-1, 1).numpy()
        believed = pos + (HEAD.pos.numpy() + local @ matrix(HEAD.quat).T) @ turn.T
        close(out["cloud", "point"][env, :48], believed * out["own", "valid"][env].reshape(-1, 1).numpy(), 1e-4)
    assert out["cloud", "point"][out["cloud", "geom_id"] == 0][:, 2].abs().max() > 0.01
    assert (out["cloud", "geom_id"][:, 48:] == -1).all()


class Flip(nn.Stage):
    def step(self, reading, tick):
        return reading.replace(value=reading.value.flip(-2), valid=reading.valid.flip(-2))


def test_rays_follow_crops_and_users_stages():
    state = state_from(datas_at(0))
    whole = run(Pipeline(camera(), nn.Points(), num_envs=ENVS), state)["point"].view(ENVS, 6, 8, 3)
    for stages, expected in (
        ([nn.Crop(top=2, left=1)], whole[:, 2:, 1:]),
        ([nn.Latency(1), nn.Crop(right=3), nn.Resize(2, 5, mode="nearest")], whole[:, 1::3, :5]),
        ([Flip(), nn.Latency(1)], whole.flip(1)),
    ):
        close(run(Pipeline(camera(), *stages, nn.Points(), num_envs=ENVS), state)["point"], expected.flatten(1, 2))


def test_scans_and_moving_patterns_give_their_own_points():
    rng = np.random.default_rng(0)
    beams = patterns.Beams(rng.uniform(-3, 3, (4, 1, 9)), rng.uniform(-1, -0.4, (4, 1, 9)))
    options = {"outputs": ["point"], "num_envs": ENVS, "period": 2}
    scan = HeightScan(SCENE, [HEAD, WRIST], [(0, 0), (1, 0.2), (0.5, -1)], max_distance=3, **options)
    for sensor in (scan, lidar(beams, frame="world", **options)):
        pipeline = Pipeline(sensor, nn.Latency(1), Flip(), nn.Branch(own=[], cloud=[nn.Points()]), num_envs=ENVS)
        for step in range(5):
            out = run(pipeline, state_from(datas_at(step)))
            close(
                out["cloud", "point"], (out["own", "point"] * out["own", "valid"][..., None]).reshape(ENVS, -1, 3), 1e-4
            )
            assert out["cloud", "valid"].float().mean() > 0.7


@pytest.mark.parametrize("envs", [2, 100], ids=["small", "in blocks"])
@pytest.mark.parametrize("invert", [False, True])
def test_a_box_keeps_its_points_with_their_outputs(envs, invert):
    lens = LENS.resized(width=64, height=48)
    sensor = DepthCamera(SCENE, HEAD, lens, max_distance=4, outputs=["depth", "normal", "geom_id"])
    low, high = (0.9, -0.5, -0.1), (2.7, 0.6, 0.5)
    pipeline = Pipeline(
        sensor, nn.Points(), nn.Branch(all=[], box=[nn.CropBox(low, high, invert=invert)]), num_envs=envs
    )
    out = run(pipeline, state_from(datas_at(1, envs)))
    points = out["all", "point"].numpy()
    kept = out["all", "valid"].numpy() & (
        ((points >= np.float32(low)) & (points <= np.float32(high))).all(-1) != invert
    )
    assert 0.05 < kept.mean() < 0.9
    assert np.array_equal(out["box", "valid"], kept)
    assert np.array_equal(out["box", "geom_id"], np.where(kept, out["all", "geom_id"], -1))
    for name in ("point", "normal"):
        assert np.array_equal(out["box", name], np.where(kept[..., None], out["all", name], 0))
    close(out["all", "point"][out["all", "geom_id"] == 0][:, 2], 0, 1e-4)


class Tally(nn.Stage):
    """Its frames, and how many of each sensor's have arrived."""

    def __init__(self, follows=None):
        super().__init__()
        self.follows = follows

    def bind(self, description):
        self.seen, self.count = cloud.arrivals(description), nn.State([2])
        return description.replace(quantity="tally", unit=None, axes=("feature",), outputs=("tally",), sources=0)

    def step(self, reading, tick):
        count = tick.keep(self.count, tick.recall(self.count) + cloud.arrived(reading, tick, self.seen))
        value = torch.cat([count, tick.frame[:, None] + 1], 1)
        return cloud.without_points(reading, value, value > 0)


def test_the_joint_clock_counts_each_frame_once_and_restarts_with_any_sensor():
    slow, slower = camera(num_envs=ENVS, period=2, outputs=["depth"]), lidar(num_envs=ENVS, period=3)
    pipeline = Pipeline([slow, slower], nn.Points(), nn.Branch(frames=[Tally()], steps=[Tally("base")]), num_envs=ENVS)
    for step in range(12):
        if step == 7:
            slower.reset([1])
        for _ in range(2):
            out = run(pipeline, state_from(datas_at(step)).set("step", torch.full([ENVS], step)))
        for env, age in enumerate([step, step % 7]):
            frames = sum(at % 2 == 0 or at % 3 == 0 for at in range(age + 1))
            close(out["frames", "tally"][env], [age // 2 + 1, age // 3 + 1, frames])
            close(out["steps", "tally"][env], [age // 2 + 1, age // 3 + 1, age + 1])


class SideBySide(nn.Join):
    def join(self, readings, tick):
        value, valid = (torch.cat([reading[part] for reading in readings], -1) for part in (0, 1))
        return readings[0].replace(value=value, valid=valid)


def test_a_users_join_and_stages_on_a_cloud():
    state, sensors = state_from(datas_at(0)), [camera(), camera(WRIST)]
    out = run(Pipeline(sensors, SideBySide(), nn.Crop(left=1), nn.History(2), num_envs=ENVS), state)
    close(out["depth"], torch.cat([run(sensor, state)["depth"] for sensor in sensors], -1)[..., 1:])

    class Low(nn.Stage):
        def step(self, reading, tick):
            return reading.lose(reading.value[..., 2] > 0.2)

    class Reversed(nn.Stage):
        def step(self, reading, tick):
            return reading.map(lambda x: x.flip(1))

    branches = nn.Branch(
        all=[], low=[Low(), nn.CropBox([-9] * 3, [9] * 3)], back=[Reversed()], net=[torch.nn.Linear(3, 5)]
    )
    out = run(Pipeline(camera(outputs=["depth", "geom_id"]), nn.Points(), branches, num_envs=ENVS), state)
    kept = out["all", "valid"] & (out["all", "point"][..., 2] <= 0.2)
    assert torch.equal(out["low", "valid"], kept)
    assert torch.equal(out["low", "geom_id"], out["all", "geom_id"].where(kept, -1))
    for name in ("point", "geom_id", "valid"):
        assert torch.equal(out["back", name], out["all", name].flip(1))
    assert out["net", "point"].shape == (ENVS, 48, 5)


class Forgetful(nn.Stage):
    def step(self, reading, tick):
        return reading.replace(value=reading.value.flip(1), valid=reading.valid.flip(1))


def fused(frame="base", **options):
    sensors = [camera(num_envs=ENVS, period=50 / 30, outputs=["depth", "normal", "fresh"]), lidar()]
    faults = nn.PerSensor([nn.d435(), nn.Latency(steps=(0, 2))], [nn.RangeNoise(0.01)])
    box = nn.CropBox((-2, -2, -2), (2, 2, 1))
    views = nn.Branch(actor=[faults, nn.Points(frame, frames=2), box, nn.History(2)], critic=[nn.Points("hand")])
    return Pipeline(sensors, views, num_envs=ENVS, **options)


@pytest.mark.slow
def test_inductor_gives_the_same_cloud():
    pipeline = Pipeline(camera(), nn.Points("base"), nn.CropBox((0, -1, -2), (2, 1, 0)), num_envs=ENVS)
    state, compiled = state_from(datas_at(0)), torch.compile(copy.deepcopy(pipeline), fullgraph=True)
    close(compiled(state.copy())["point"], run(pipeline, state)["point"], 1e-4)


def test_copies_agree_and_fill_an_arena():
    pipeline = fused(keys={"point": "cloud"})
    assert ("actor", "cloud_valid") in pipeline.out_keys
    again = torchray.from_config(json.loads(json.dumps(pipeline.config())), SCENE)
    again.load_state_dict(pipeline.state_dict())
    inner = copy.deepcopy(pipeline)
    arena = torchray.Arena({"a": inner["actor"], "c": inner["critic", "normal"]}, num_envs=ENVS)
    twins = [again, copy.deepcopy(pipeline), arena]
    for step in range(6):
        state, results = state_from(datas_at(step)).set("reset", torch.tensor([step == 4, False, False])), []
        if step == 3:
            twins.append(pickle.loads(pickle.dumps(pipeline)))
        for module in (pipeline, *twins):
            torch.manual_seed(step)
            results.append(module(state.copy()))
        del results[3]
        for result in results[1:]:
            for key in pipeline.out_keys:
                close(result[key].float(), results[0][key].float(), 2e-3)
        close(arena["a"], results[0]["actor", "cloud"])
    with pytest.raises(TorchrayError, match=r"actor.stages\[0\].frame: saved base, here hand"):
        fused("hand").load_state_dict(pipeline.state_dict())


def test_a_step_reads_nothing_from_the_device_and_an_interrupted_one_leaves_no_trace(monkeypatch):
    pipeline = fused()
    twin = copy.deepcopy(pipeline)
    for step in range(6):
        state = state_from(datas_at(step)).set("reset", torch.tensor([step == 3, False, False]))
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
            patch.setattr([*twin.flows.values()][-1], "forward", lambda *arguments: 1 / 0)
            twin(state_from(datas_at(99)).set("reset", state["reset"]))
        torch.manual_seed(step)
        with Ops() as ops, HostReads() as reads:
            expected = pipeline(state.copy())
        assert ops.data_dependent() == reads.seen == []
        torch.manual_seed(step)
        found = twin(state.exclude("reset"))
        assert all(torch.equal(found[key], expected[key]) for key in pipeline.out_keys)


def test_the_frames_body_is_read_though_no_sensor_needs_it():
    datas = datas_at(0)
    backend = torchray.backends.create("mujoco", data=datas)
    fixed = DepthCamera(backend.scene, Mount("post"), LENS, max_distance=4)
    pipeline = Pipeline(fixed, nn.Points("hand"), num_envs=ENVS)
    expected = expected_cloud([(datas[2], Mount("post"), LENS.directions())], [frame_of(datas[2], "hand")])
    close(pipeline(backend.poses(pipeline))["point"][2], expected[0], 2e-4)
    state = posed(np.full((ENVS, 3, 3), np.nan))
    assert not run(pipeline, state)["valid"].any()
    assert not run(pipeline, state)["point"].any()


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (lambda: [nn.Points("torso")], "no body matches 'torso'"),
        (lambda: [nn.Points(heading=True)], "needs the body"),
        (lambda: [nn.Normalize(0, 4), nn.Points()], "put Points before Normalize"),
        (lambda: [nn.CropBox((0, 0, 0), (1, 1, 1))], "put nn.Points before it"),
        (
            lambda: [nn.Points(), nn.History(2), nn.CropBox((0, 0, 0), (1, 1, 1))],
            "History, Normalize, Flatten and learned modules after it",
        ),
        (lambda: [nn.Points(), nn.CropBox((0, 0, 0), (1, 0, 1))], "low < high"),
        (lambda: [nn.Points(), nn.RangeNoise(0.1)], "before nn.Points"),
        (lambda: [nn.Points(), nn.Dropout(0.1)], "before nn.Points"),
        (lambda: [nn.Points(), nn.Crop(top=1)], "before nn.Points"),
        (lambda: [nn.Points(), nn.Points()], "has joined them"),
        (lambda: [nn.Points(), nn.PerSensor([], [])], "has joined them"),
        (lambda: [nn.PerSensor([[], []]), nn.Points()], "1 arguments, and the pipeline 2 sensors"),
        (lambda: [nn.PerSensor([nn.Points()], [nn.Points()])], "after the PerSensor"),
        (lambda: [nn.PerSensor(nn.Branch(a=[]), []), nn.Points()], "same branches"),
        (lambda: [Tally("base")], "after a joining stage"),
        (lambda: [nn.Points(), Forgetful()], "with reading.map"),
        (lambda: [nn.Points(), torch.nn.Linear(3, 3), nn.CropBox((0, 0, 0), (1, 1, 1))], "needs a cloud"),
        (lambda: [nn.Join()], "needs a method join"),
    ],
)
def test_mistakes_are_named(stages, message):
    with pytest.raises(TorchrayError, match=message):
        Pipeline([camera(), lidar()], *stages(), num_envs=ENVS)
