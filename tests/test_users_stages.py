"""Users' stages and modules, written in the ways that come naturally, give the right result or an error."""

import json
import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
import yaml

import torchray
from tests.helpers import FLOOR, close, on_carrier, posed, run
from torchray import DepthCamera, HeightScan, Mount, Pinhole, Pipeline, TorchrayError, UnsupportedError, nn

SCENE, ENVS = on_carrier(FLOOR), 2


def scan(**options):
    return HeightScan(SCENE, Mount(1), [(0, 0), (1, 0)], max_distance=50, num_envs=ENVS, **options)


def at(height, **more):
    return posed([(0, 0, height)] * ENVS).update({key: torch.tensor(value) for key, value in more.items()})


def by_first(old, new, tick):
    return torch.where(tick.frame[:, None] == 0, new, (old + new) / 2)


def by_reset(old, new, tick):
    return torch.where(tick.reset[:, None], new, (old + new) / 2)


def by_due(old, new, tick):
    return torch.where(tick.due[:, None], by_reset(old, new, tick), old)


def by_indexing(old, new, tick):
    mean = old.clone()
    mean[tick.due] = by_reset(old, new, tick)[tick.due]
    return mean


class Mean(nn.Stage):
    def __init__(self, update):
        super().__init__()
        self.update = update

    def bind(self, description):
        self.mean = nn.State(description.shape)
        return description

    def step(self, reading, tick):
        return reading.replace(value=tick.keep(self.mean, self.update(tick.recall(self.mean), reading.value, tick)))


class JoinedMean(nn.Join):
    def __init__(self, update):
        super().__init__()
        self.update, self.mean = update, nn.State([2])

    def join(self, readings, tick):
        return Mean.step(self, readings[0], tick)


@pytest.mark.parametrize("kind", [Mean, JoinedMean])
@pytest.mark.parametrize("update", [by_first, by_reset, by_due, by_indexing])
def test_held_frames_and_repeated_reads_count_once_whichever_mask_a_stage_uses(kind, update):
    pipeline, means = Pipeline(scan(period=3), kind(update), num_envs=ENVS), [0.0, 0.0]
    for step in range(11):
        for row, age in enumerate([step, step % 7]):
            if age % 3 == 0:
                means[row] = (means[row] + 1 + step) / 2 if age else 1 + step
        for read in range(2):
            state = at(1 + step, step=[step] * ENVS, reset=[False, step == 7 and not read])
            close(run(pipeline, state)["height"][:, 0], means)


@pytest.mark.parametrize("update", [by_reset, by_due])
def test_the_robot_and_a_compiled_step_hold_them_alike(update):
    pipeline = Pipeline(scan(period=3), Mean(update), num_envs=ENVS)
    robot, compiled = pipeline.on_robot(fresh=True), torch.compile(pipeline, fullgraph=True, backend="aot_eager")
    memory = robot.example_inputs()[-1]
    for step, mean in enumerate([1, 1, 1, 2.5, 2.5, 2.5, 4.75]):
        observation, memory = robot(torch.full((1, 2), 1.0 + step), torch.tensor([step % 3 == 0]), memory)
        close(observation, mean)
        close(run(compiled, at(1 + step))["height"], mean)


class Shake(torch.nn.Module):
    def forward(self, x):
        return x + 0.01 * torch.randn_like(x)


class SimulatedShake(Shake):
    simulated = True


def test_a_late_frame_keeps_a_plain_modules_noise_until_the_next_arrives():
    sensor = HeightScan(SCENE, Mount(1), [(0, 0)], max_distance=50)
    pipeline = Pipeline(sensor, nn.Latency(steps=2), nn.Branch(a=[Shake()]), num_envs=ENVS)
    first, second, third, fourth = (run(pipeline, at(1))["a", "height"] for _ in range(4))
    assert torch.equal(first, second)
    assert torch.equal(first, third)
    assert not torch.equal(first, fourth)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: torch.nn.Sequential(x, torch.nn.ReLU())])
def test_no_noise_reaches_the_robot(wrap):
    with pytest.raises(UnsupportedError, match="simulated = True"):
        Pipeline(scan(), wrap(Shake()), num_envs=ENVS).on_robot()
    pipeline = Pipeline(scan(), wrap(SimulatedShake()), torch.nn.Dropout(0.0), num_envs=ENVS)
    assert run(pipeline, at(1))["height"].std() > 0
    robot = pipeline.on_robot()
    assert robot(torch.ones(1, 2), robot.example_inputs()[-1])[0].tolist() == [[1, 1]]


class InAttribute(nn.Stage):
    mean = None

    def step(self, reading, tick):
        old = reading.value if self.mean is None else self.mean
        self.mean = torch.where(tick.reset.view(-1, 1, 1, 1), reading.value, (old + reading.value) / 2)
        return reading.replace(value=self.mean)


class Halve(nn.Stage):
    simulated = True

    def step(self, reading, tick):
        return reading.map(lambda x: x[..., ::2])


class RandomFlip(nn.Stage):
    def __init__(self, moves):
        super().__init__()
        self.moves = moves

    def step(self, reading, tick):
        flips = tick.chance(0.5, 1, 1, 1)
        moved = reading.map(lambda x: torch.where(flips, x.flip(-2), x))
        return moved if self.moves is None else reading.replace(**{name: getattr(moved, name) for name in self.moves})


def camera():
    lens = Pinhole.from_fov(width=6, height=8, horizontal_deg=60)
    return DepthCamera(SCENE, Mount(1), lens, max_distance=9, outputs=["depth", "geom_id"])


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (InAttribute(), "changes at each call"),
        (Halve(), "changes the shape"),
        (RandomFlip(["value"]), "with reading.map"),
        (RandomFlip(["value", "valid"]), "with reading.map"),
    ],
)
def test_stages_that_would_be_silently_wrong_are_refused(stage, message):
    with pytest.raises(TorchrayError, match=message):
        Pipeline(camera(), stage, num_envs=ENVS)


def test_a_random_flip_of_the_whole_reading_keeps_it_whole():
    torch.manual_seed(0)
    out = run(Pipeline(camera(), RandomFlip(None), num_envs=16), posed([(0, 0, 1)] * 16))
    assert 0 < out["valid"][:, 0, 0, 0].sum() < 16
    assert torch.equal(out["valid"], out["depth"] < 9)
    assert torch.equal(out["valid"], out["geom_id"] >= 0)


def gain(value):
    layer = torch.nn.Linear(2, 2, bias=False)
    layer.weight.data = value * torch.eye(2)
    return layer


def through_yaml(pipeline):
    return torchray.from_config(yaml.safe_load(yaml.safe_dump(json.loads(json.dumps(pipeline.config())))), SCENE)


def test_weights_stay_with_their_branches_in_any_order():
    trained = Pipeline(scan(), nn.Branch(**{"student.1": gain(2), "critic": gain(5)}), num_envs=ENVS)
    reordered = Pipeline(scan(), nn.Branch(**{"critic": gain(1), "student.1": gain(1)}), num_envs=ENVS)
    assert through_yaml(trained).out_keys == trained.out_keys
    for pipeline in through_yaml(trained), reordered:
        pipeline.load_state_dict(trained.state_dict())
        out = run(pipeline, at(1))
        close(out["student.1", "height"], 2)
        close(out["critic", "height"], 5)


def test_a_config_keeps_weights_tied():
    tied = gain(2)
    pipeline = Pipeline(scan(), nn.Branch(a=[tied], b=[gain(1), tied]), num_envs=ENVS)
    assert len(list(through_yaml(pipeline).parameters())) == 2
    config = pipeline.config()
    config["stages"][0]["a"][0]["bias"] = True
    with pytest.raises(TorchrayError, match="are one, but differ"):
        torchray.from_config(config, SCENE)


class Offset(nn.Stage):
    def __init__(self, offset, order, gains):
        super().__init__()
        self.offset, self.order, self.gains = offset, order, gains

    def step(self, reading, tick):
        value = reading.value + self.offset.gather(0, torch.from_numpy(self.order))
        return reading.replace(value=value * next(iter(self.gains.values())))


def test_a_config_keeps_the_kinds_of_a_stages_arguments():
    stage = Offset(torch.tensor([0.1, 0.2]), np.array([1, 0]), {"near": 2, "far": 3})
    close(run(through_yaml(Pipeline(scan(), stage, num_envs=ENVS)), at(1))["height"], [[2.4, 2.2]] * ENVS)


def test_a_robot_whose_weights_are_out_of_date_is_not_saved(tmp_path):
    pipeline = Pipeline(scan(), gain(1), num_envs=ENVS)
    robot = pipeline.on_robot()
    pipeline.load_state_dict(Pipeline(scan(), gain(3), num_envs=ENVS).state_dict())
    with pytest.raises(TorchrayError, match=r"call on_robot\(\) again"):
        robot.save_onnx(tmp_path / "robot.onnx")
    assert not list(tmp_path.iterdir())


def test_a_policys_inputs_go_by_their_names(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime", reason="the onnx extra is not installed")
    robot, path = Pipeline(scan(), num_envs=ENVS).on_robot(), tmp_path / "robot.onnx"
    examples = {"command": torch.zeros(1, 2), "proprio": torch.zeros(1, 2)}
    with pytest.raises(TorchrayError, match="use its names, or its order"):
        robot.save_onnx(path, lambda height, proprio, goal: proprio - goal, inputs=examples)
    robot.save_onnx(path, lambda height, proprio, command: height * proprio - command, inputs=examples)
    given = {"reading": [1, 1], "memory": [0], "proprio": [5, 5], "command": [1, 2]}
    (action,) = onnxruntime.InferenceSession(path).run(["action"], {k: np.float32([x]) for k, x in given.items()})
    assert action.tolist() == [[4, 3]]


class Mirror(torch.nn.Module):
    def __init__(self, probability, draw):
        super().__init__()
        self.probability, self.draw = probability, draw

    def forward(self, x):
        return x.flip(-2) if self.training and self.draw() < self.probability else x


@pytest.mark.parametrize("probability", [0.02, 0.5, 1])
@pytest.mark.parametrize(
    "draw",
    [lambda: torch.rand(()), lambda: random.random(), lambda: np.random.rand()],  # noqa: NPY002
    ids=["torch", "python", "numpy"],
)
def test_an_augmentation_for_training_leaves_no_mask_on_the_wrong_pixels(probability, draw):
    before = random.getstate()
    pipeline = Pipeline(camera(), Mirror(probability, draw), num_envs=ENVS)
    assert random.getstate() == before
    assert run(pipeline, at(1))["valid"].all()
    with pytest.raises(TorchrayError, match=r"before .* modules that rescale or mix"):
        Pipeline(camera(), Mirror(probability, draw), nn.Points(), num_envs=ENVS)


class PlainCurriculum(torch.nn.Module):
    strength = 0.0

    def forward(self, x):
        return x + self.strength * torch.randn_like(x)


def test_noise_that_starts_at_nothing_is_held_once_it_has_grown():
    pipeline = Pipeline(scan(period=2), noise := PlainCurriculum(), num_envs=ENVS)
    noise.strength = 0.2
    first, held, second = (run(pipeline, at(1))["height"] for _ in range(3))
    assert torch.equal(held, first)
    assert not torch.equal(second, first)


class Curriculum(nn.Stage):
    simulated = True

    def __init__(self, level):
        super().__init__()
        self.register_buffer("level", torch.tensor(level))
        self.gain = 1.0

    def step(self, reading, tick):
        return reading.replace(value=reading.value * self.gain + self.level)


def test_a_change_to_a_stage_reaches_the_pipeline_or_is_refused():
    pipeline = Pipeline(scan(), stage := Curriculum(0.0), num_envs=ENVS)
    stage.level += 0.1
    close(run(pipeline, at(1))["height"], 1.1)
    with pytest.raises(TorchrayError, match="keep that in a buffer"):
        stage.gain = 2.0


def test_a_checkpoint_outlasts_a_simulated_stage_that_has_buffers():
    noisy, clean = (Pipeline(scan(), *own, num_envs=ENVS) for own in ([Curriculum(0.5), gain(2)], [gain(1)]))
    clean.load_state_dict(noisy.state_dict())
    close(run(clean, at(1))["height"], 2)
    noisy.load_state_dict(Pipeline(scan(), gain(3), num_envs=ENVS).state_dict())
    close(run(noisy, at(1))["height"], 4.5)


class Less(torch.nn.Module):
    def __init__(self, mean):
        super().__init__()
        self.mean = mean

    def forward(self, x):
        return x - self.mean


class Hidden(torch.nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self._gain = gain

    def forward(self, x):
        return x * self._gain


def test_a_plain_modules_tensors_and_names_are_in_its_config_and_its_spec():
    def less(*mean):
        layers = torch.nn.Sequential(OrderedDict(less=Less(torch.tensor(mean)), fc=gain(2)))
        return Pipeline(scan(), layers, num_envs=ENVS)

    again = through_yaml(less(0.25, 0.5))
    again.load_state_dict(less(0.25, 0.5).state_dict())
    close(run(again, at(1))["height"], [[1.5, 1]] * ENVS)
    with pytest.raises(TorchrayError, match=r"tensors\.mean"):
        again.load_state_dict(less(0.5, 0.25).state_dict())
    with pytest.raises(UnsupportedError, match="cannot tell how Hidden was built"):
        Pipeline(scan(), Hidden(2.0), num_envs=ENVS).config()


def test_a_module_that_cannot_be_copied_is_named():
    module = Less(2 * torch.ones(2, requires_grad=True))
    with pytest.raises(TorchrayError, match="Less is tried on copies"):
        Pipeline(scan(), module, num_envs=ENVS)


class RandomCrop(nn.Stage):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def step(self, reading, tick):
        lower = tick.chance(0.5, 1, 1, 1)
        cropped = reading.map(lambda x: torch.where(lower, x[..., 2:, :], x[..., :-2, :]))
        return cropped.replace(value=self.gain * cropped.value)


class SometimesFlip(nn.Stage):
    gain = 1

    def step(self, reading, tick):
        return reading.map(lambda x: x.flip(-2)) if random.random() < 0.3 else reading


@pytest.mark.parametrize("stage", [RandomCrop(1), RandomCrop(3), SometimesFlip()])
def test_points_follow_a_stage_that_moves_the_reading_at_random(stage):
    torch.manual_seed(0)
    random.seed(1)
    sensor = DepthCamera(SCENE, Mount(1), camera().lens, max_distance=9, outputs=["depth", "point"])
    out = run(Pipeline(sensor, stage, num_envs=8), posed([(0, 0, 1)] * 8))
    valid = out["valid"][:, 0]
    assert 0 < valid.sum() < valid.numel()
    close(stage.gain * out["point"][:, 0][valid], out["depth"][:, 0][valid], 1e-4)
    close(out["point"][:, 2][valid], -1, 1e-4)
