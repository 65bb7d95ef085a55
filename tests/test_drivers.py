"""The robot's stages, given what drivers give, against the pipeline that trained."""

import copy
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import torchray
from tests.helpers import FLOOR, about, close, free_body, posed, run, scene_of
from torchray import DepthCamera, Lidar, Mount, Pinhole, Pipeline, TorchrayError, nn, patterns

STEPS = "".join(
    f'<geom name="step{i}" type="box" size="0.6 1.5 {0.11 * i + 0.1}" pos="{1.51 + 0.3 * i} 0 0"/>' for i in range(3)
)
WORLD = free_body("base") + free_body("hand") + FLOOR + STEPS + '<geom name="ball" size="0.3" pos="0.7 0.6 0.3"/>'
SCENE = scene_of(WORLD).with_labels({"step.*": 1, "ball": 2})
HEAD, WRIST = Mount("base", pos=(0.1, 0, 0.2), rpy_deg=(3, 40, 5)), Mount("hand", pos=(0, 0.1, 0), rpy_deg=(10, 10, 0))
LENS = Pinhole.from_fov(width=16, height=9, horizontal_deg=87)
BEAMS = patterns.spinning(elevations_deg=[-10, -25, -40, -55], columns=24)
SIZE, POINTS, LENGTH, RESET = (45, 80), 120, 14, 9


def camera(lens=LENS, **options):
    return DepthCamera(SCENE, HEAD, lens, **{"max_distance": 3, "num_envs": 1, "period": 50 / 30} | options)


def lidar(beams=BEAMS, mount=WRIST, **options):
    return Lidar(SCENE, mount, beams, **{"max_distance": 3, "num_envs": 1, "period": 3} | options)


def state_at(step):
    base, hand = (0.043 * step, 0.011 * step, 0.9), (0.037 * step + 0.1, -0.2, 0.8 + 0.013 * step)
    state = posed([[base, hand]], [[about("z", 2.3 * step), about("y", 1.7 * step)]])
    return state.set("reset", torch.tensor([step == RESET]))


def pose_of(state, body):
    return torch.cat([state["body_pos"][:, body], state["body_quat"][:, body]], 1)


def image_at(state, size=SIZE):
    """uint16 millimetres. The real camera sees further, and gives 0 for nothing."""
    real = DepthCamera(
        SCENE, HEAD, LENS.resized(width=size[1], height=size[0]), max_distance=20, fill=0, outputs=["depth", "label"]
    )
    out = run(real, state)
    return {"reading": (1000 * out["depth"]).round().int().to(torch.uint16), "label": out["label"]}


def points_at(state, beams=BEAMS, size=POINTS, mount=WRIST):
    """The returns alone, shuffled, and then rubbish."""
    out = run(Lidar(SCENE, mount, beams, max_distance=20, outputs=["point", "label"]), state)
    order = torch.randperm(int(out["valid"].sum()))
    points, labels = torch.rand(1, size, 3), torch.full((1, size), 7, dtype=out["label"].dtype)
    points[0, : len(order)], labels[0, : len(order)] = (out[name][out["valid"]][order] for name in ("point", "label"))
    return {"reading": points, "count": torch.tensor([len(order)]), "label": labels}


class Millimetres(nn.Stage):
    """Training's camera rounds as the real one does, so that no point falls in another cell."""

    simulated = True

    def step(self, reading, tick):
        return reading.replace(value=(1000 * reading.value).round() * torch.tensor(0.001))


def episode(robot, sensors, late=0):
    """The inputs at each control step but the memory. Between frames, a driver's buffer holds anything."""
    ages = [step if step < RESET else step - RESET for step in range(LENGTH)]
    for step, age in enumerate(ages):
        given = {"pose": pose_of(state_at(step), 1)}
        for sensor, ending in zip(sensors, robot.endings, strict=True):
            due = [int(np.ceil(frame * sensor.clock.period - 1e-9)) for frame in range(LENGTH)]
            fresh = age == 0 or (age > late and age - late in due)
            then = state_at(step - min(age, late) if fresh else 50)
            own = image_at(then) if isinstance(sensor, DepthCamera) else points_at(then)
            own |= {"mount_pose": pose_of(then, sensor.rig.ids[0]), "frame_pose": pose_of(then, 1)}
            given |= {name + ending: x for name, x in (own | {"fresh": torch.tensor([fresh])}).items()}
        yield {name: given[name] for name in robot.inputs if name != "memory"}


BOX = (-0.5, -1.0, -1.2), (1.5, 1.0, 0.0)
CASES = {
    "depth": lambda: ([nn.Crop(top=1), nn.GaussianBlur(3, sigma=1), nn.Normalize(0, 3), nn.History(3, stride=2)], None),
    "cloud": lambda: (
        [nn.Points("base"), nn.CropBox(*BOX), nn.SamplePoints(24), nn.History(2)],
        ["point", "label", "valid"],
    ),
    "accumulated": lambda: ([nn.Points("base", heading=True, frames=3), nn.SamplePoints(200, "random")], None),
    "thinned": lambda: ([nn.Points(), nn.SamplePoints(40, "voxel", size=0.1)], None),
    "voxels": lambda: ([nn.Points("base"), nn.Voxels(*BOX, size=0.1), nn.History(2)], None),
    "map": lambda: (
        [nn.ElevationMap(patterns.grid(size=(2.4, 1.0), resolution=0.1), frame="base", size=0.1), nn.History(2)],
        ["height", "variance", "valid"],
    ),
}


def built(name, late):
    stages, outputs = CASES[name]()
    sensors = [camera(outputs=["depth", "label"]), *[lidar(outputs=["range", "label"])] * (name != "depth")]
    faults = nn.PerSensor(*[[Millimetres()], []][: len(sensors)])
    pipeline = Pipeline(
        sensors, nn.Branch(actor=[faults, nn.Latency(steps=late), *stages], critic=[nn.Points()]), num_envs=1
    )
    formats = {"points": POINTS} if len(sensors) > 1 else {"fresh": True}
    robot = pipeline.on_robot(branch="actor", image=SIZE, scale=0.001, outputs=outputs, **formats)
    keys = [pipeline["actor"].key] if outputs is None else [("actor", output) for output in outputs]
    trained = [[out[key] for key in keys] for out in (run(pipeline, state_at(step)) for step in range(LENGTH))]
    assert (trained[-1][0] != trained[-4][0]).float().mean() > 0.002, "the observation changes"
    return robot, list(episode(robot, sensors, late)), trained


@pytest.mark.parametrize("name", CASES)
def test_an_episode_in_the_drivers_formats_gives_trainings_observations(name):
    robot, inputs, trained = built(name, late=1)
    robot = pickle.loads(pickle.dumps(copy.deepcopy(robot)))
    memory = robot.example_inputs()[-1]
    for step, given in enumerate(inputs):
        *observed, memory = robot(**given, memory=memory * (step != RESET))
        for ours, theirs in zip(observed, trained[step], strict=True):
            assert ours.dtype == theirs.dtype
            close(ours.float(), theirs.float(), 1e-4)


WITHOUT_TORCH = """
import json, sys
sys.modules["torch"] = sys.modules["torchray"] = None
import numpy as np, onnxruntime
folder, reset = sys.argv[1], int(sys.argv[2])
session, steps = onnxruntime.InferenceSession(folder + "/robot.onnx"), np.load(folder + "/inputs.npz")
memory = np.zeros(next(x.shape for x in session.get_inputs() if x.name == "memory"), np.float32)
names, results = [x.name for x in session.get_outputs()], []
for step in range(len(steps["proprio"])):
    given = {name: steps[name][step] for name in steps}
    results.append(session.run(None, given | {"memory": memory * (step != reset)}))
    memory = results[-1][names.index("next_memory")]
np.savez(folder + "/outputs.npz", **dict(zip(names, map(np.stack, zip(*results)))))
print(json.dumps(names))
"""


class Policy(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(size + 5, 4), torch.nn.Dropout(0.5), torch.nn.Tanh())

    def forward(self, observation, *others):
        return self.layers(torch.cat([observation.flatten(1).float(), others[-1]], 1))


@pytest.mark.parametrize(
    "name", [name if name == "depth" else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_one_file_has_the_stages_and_the_policy_and_needs_no_torch(name, tmp_path):
    pytest.importorskip("onnxruntime", reason="the onnx extra is not installed")
    robot, inputs, trained = built(name, late=int(name == "map"))
    policy, proprio = Policy(trained[0][0].numel()), torch.randn(LENGTH, 1, 5)
    robot.save_onnx(tmp_path / "robot.onnx", policy, inputs={"proprio": torch.zeros(64, 5)})
    assert policy.training
    assert [file.name for file in tmp_path.iterdir()] == ["robot.onnx"]
    np.savez(
        tmp_path / "inputs.npz", proprio=proprio, **{key: np.stack([step[key] for step in inputs]) for key in inputs[0]}
    )
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, tmp_path, str(RESET)])
    assert json.loads(printed) == ["action", *robot.outputs]
    outputs = np.load(tmp_path / "outputs.npz")
    for step, expected in enumerate(trained):
        close(outputs["action"][step], policy.eval()(*expected, proprio[step]), 1e-4)
        for output, theirs in zip(robot.outputs, expected, strict=False):
            close(outputs[output][step].astype(float), theirs.float(), 1e-4)


def observed(robot, **given):
    return robot(**dict(zip(robot.inputs, robot.example_inputs(), strict=True)) | given)[0]


@pytest.mark.parametrize("output", ["depth", "range"])
def test_holes_in_a_full_image_become_no_obstacles(output):
    sensor = camera(LENS.resized(width=64, height=36), outputs=[output])
    state, pipeline = state_at(3), Pipeline(sensor, num_envs=1)
    robot, truth = pipeline.on_robot(image=(480, 848), scale=0.001), run(pipeline, state)
    image = image_at(state, (480, 848))["reading"].int()
    error = (observed(robot, reading=image.to(torch.uint16)) - truth[output]).abs()
    assert (error < 0.002).float().mean() > 0.99
    holes = torch.rand(image.shape) < 0.05
    seen = observed(robot, reading=(image * ~holes).to(torch.uint16))
    assert (seen < truth[output] - 0.1).float().mean() < 0.003
    assert 0.03 < (seen == 3)[truth["valid"]].float().mean() < 0.07
    resized = torch.nn.functional.interpolate(0.001 * image * ~holes, (36, 64), mode="bilinear")
    assert output == "range" or (resized < truth[output] - 0.1).float().mean() > 0.1


def test_a_real_lens_with_another_view_is_sampled_along_the_simulated_rays():
    wider = Pinhole(width=640, height=480, fx=300, fy=304, cx=330, cy=220)
    pipeline, state = Pipeline(camera(), num_envs=1), state_at(2)
    image = run(camera(wider, max_distance=20, fill=float("nan")), state)["depth"]
    error = observed(pipeline.on_robot(image=wider), reading=image) - run(pipeline, state)["depth"]
    assert (error.abs() < 1e-3).float().mean() > 0.97


def test_a_denser_lidars_points_make_the_range_image_also_from_offset_beams():
    def beams(columns, rings):
        azimuth = np.linspace(np.pi, -np.pi, columns, endpoint=False) + 0.03 * rings[:, None] % 0.05
        origins = np.stack([0.03 * np.cos(azimuth), 0.03 * np.sin(azimuth), 0.04 + 0 * azimuth], -1)
        return patterns.Beams(azimuth, np.radians(10 - 4.0 * rings)[:, None], origins=origins)

    pipeline, state = Pipeline(lidar(beams(30, np.arange(0, 16, 2))), nn.Crop(left=2), num_envs=1), state_at(4)
    given = points_at(state, beams(300, np.arange(16)), 5000)
    given["reading"][0, int(given["count"]) :][:3] = torch.tensor([np.nan, np.inf, 0])[:, None]
    given["count"] += 3
    del given["label"]
    close(observed(pipeline.on_robot(points=5000), **given), run(pipeline, state)["range"], 1e-4)


@pytest.mark.parametrize("beams", [40, 400])
def test_a_moving_patterns_points_are_thinned_to_its_number_of_beams(beams):
    rng = np.random.default_rng(0)
    moving = patterns.Beams(rng.uniform(-3, 3, (3, 1, beams)), rng.uniform(-1, 0, (3, 1, beams)))
    pipeline = Pipeline(lidar(moving, Mount("base", pos=(0, 0, 1))), nn.Points("base"), num_envs=1)
    robot, points = pipeline.on_robot(points=POINTS), torch.rand(1, POINTS, 3)
    assert list(robot.inputs) == ["reading", "count", "memory"], "a sensor on the frame's body needs no pose"
    cloud = observed(robot, reading=points, count=torch.tensor([80]))[0]
    close(cloud[cloud.any(1)], points[0, : 80 : 2 if beams == 40 else 1] + torch.tensor([0, 0, 1]))
    with pytest.raises(TorchrayError, match="give points="):
        pipeline.on_robot()
    with pytest.raises(TorchrayError, match="no fixed rings"):
        Pipeline(lidar(moving), num_envs=1).on_robot(points=POINTS)


def test_sensors_that_are_not_joined_keep_their_own_time():
    sensors = [camera(), lidar(keys={"range": "scan"})]
    pipeline = Pipeline(sensors, nn.History(2), num_envs=1)
    robot = pipeline.on_robot(image={0: SIZE}, scale=0.001, points={1: POINTS})
    assert robot.outputs == ["observation_0", "observation_1", "next_memory"]
    memory = robot.example_inputs()[-1]
    for step, given in enumerate(episode(robot, sensors)):
        depth, scan, memory = robot(*given.values(), memory * (step != RESET))
        trained = run(pipeline, state_at(step))
        close(depth, trained["depth"], 6e-4)
        close(scan, trained["scan"], 1e-4)


class Raised(nn.Stage):
    def step(self, reading, tick):
        return reading.replace(value=reading.value + reading.pose.pos[:, None])


def test_a_users_stage_gets_a_pose_only_if_the_robot_gives_one():
    pipeline, state = Pipeline(lidar(), nn.Points("hand"), Raised(), num_envs=1), state_at(5)
    with pytest.raises(TorchrayError, match="pose=True"):
        pipeline.on_robot(points=POINTS)
    given = {name: points_at(state.copy())[name] for name in ("reading", "count")}
    seen = observed(pipeline.on_robot(points=POINTS, pose=True), **given, mount_pose=pose_of(state, 2))
    close(seen, run(pipeline, state)["point"], 1e-4)


def test_wide_beams_and_parallel_rays_reach_the_robot():
    flat = DepthCamera(
        SCENE, HEAD, torchray.Orthographic(width=8, height=6, horizontal=1.0), max_distance=3, outputs=["depth"]
    )
    ranger = torchray.vl53l8cx(SCENE, WRIST)
    pipeline, state = Pipeline([flat, ranger], nn.Points("base"), num_envs=1), state_at(2)
    readings = {f"reading_{at}": run(sensor, state)[sensor.out_keys[0]] for at, sensor in enumerate([flat, ranger])}
    seen = observed(pipeline.on_robot(), **readings, mount_pose_1=pose_of(state, 2), frame_pose_1=pose_of(state, 1))
    trained = run(pipeline, state)
    close(seen, trained["point"], 1e-4)
    truth = run(DepthCamera(SCENE, HEAD, flat.lens, max_distance=3, outputs=["point"], frame="body"), state)
    close(seen[0, :48], (truth["point"] * truth["valid"])[0].flatten(1).T, 1e-4)


def plain(**options):
    return Pipeline(camera(), nn.History(2), num_envs=1).on_robot(**options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plain(image=(848, 480)), r"give image=\(height, width\)"),
        (lambda: plain(image=(480, 640)), "the real camera's Pinhole"),
        (lambda: plain(image=Pinhole.from_fov(width=64, height=48, horizontal_deg=40)), "sees only"),
        (lambda: plain(points=100), "is for a Lidar"),
        (lambda: plain(scale={1: 0.001}), r"the sensors \[0\]"),
        (lambda: plain(outputs=["label"]), "must be one of 'depth', 'valid'"),
        (lambda: observed(plain(image=SIZE), reading=image_at(state_at(0))["reading"]), "scale="),
        (lambda: observed(plain(scale=0.001), reading=torch.zeros(1, 1, 9, 16)), "must be torch.uint16"),
        (lambda: plain(fresh=True)(*plain().example_inputs()), "expected the inputs reading, fresh, memory"),
        (lambda: observed(plain(), reading=torch.zeros(2, 1, 9, 16)), "batches differ"),
        (lambda: plain().save_onnx("unused.onnx", torch.nn.Flatten()), "fresh=True"),
        (lambda: plain(fresh=True).save_onnx("unused.onnx", Policy(288)), r"policy\(observation\) fails"),
        (lambda: plain(fresh=True).save_onnx("unused.onnx", Policy(288), inputs={"a": torch.zeros(5)}), "batch axis"),
        (lambda: plain(fresh=True).save_onnx("unused.onnx", Policy(288), inputs={"fresh": torch.zeros(1, 5)}), "two"),
        (lambda: Pipeline([camera(), lidar()], nn.Points(), num_envs=1).on_robot(sensor=0), "leave out sensor="),
        (
            lambda: Pipeline(
                torchray.HeightScan(SCENE, HEAD, [(0, 0)], max_distance=2), nn.Points(), num_envs=1
            ).on_robot(),
            "ElevationMap",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(TorchrayError, match=message):
        call()
