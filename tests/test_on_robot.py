import io

import pytest
import torch

import torchray
from tests.helpers import FLOOR, close, moving, on_carrier, run
from tests.test_instinctmj import camera_of, stages_of
from torchray import Pipeline, TorchrayError, nn

SCENE = on_carrier(FLOOR + '<geom size="0.4" pos="1.2 0.2 0.3"/>')


def exported(module, tmp_path):
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, module.example_inputs()), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def in_onnx_runtime(module, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime", reason="the onnx extra is not installed")
    module.save_onnx(tmp_path / "stages.onnx")
    (file,) = tmp_path.iterdir()
    session = onnxruntime.InferenceSession(file.read_bytes())
    return lambda reading, memory: map(
        torch.from_numpy, session.run(None, {"reading": reading.numpy(), "memory": memory.numpy()})
    )


@pytest.mark.parametrize("name", ["parkour", "shadowing"])
@pytest.mark.parametrize(
    "deploy", [lambda module, _: module, exported, in_onnx_runtime], ids=["eager", "export", "onnx"]
)
def test_the_robot_sees_what_training_did_less_the_noise(name, deploy, tmp_path):
    camera, stages = camera_of(name, SCENE, 1), (*stages_of(name), nn.Flatten(), torch.nn.Tanh())
    clean = Pipeline(camera, *stages, num_envs=1)
    noisy = Pipeline(camera, nn.d435(), nn.Latency(2), nn.Freeze(0.5, frames=2), *stages, num_envs=8).on_robot()
    assert clean.on_robot().shape == noisy.shape
    step, (_, memory) = deploy(noisy if name == "parkour" else clean.on_robot(), tmp_path), noisy.example_inputs()
    # A real camera reports 0 where it sees nothing, and knows nothing of the simulated one's far limit.
    real = torchray.DepthCamera(
        SCENE,
        torchray.Mount(1, pos=camera.settings["mount"].pos.tolist(), quat=camera.settings["mount"].quat.tolist()),
        camera.lens,
        max_distance=20,
        fill=0,
    )
    for frame in range(60):
        state = moving(1, 0.1).set("reset", torch.tensor([frame == 45]))
        observation, memory = step(run(real, state)["depth"], memory * (frame != 45))
        close(observation, run(clean, state)["depth"], 1e-5)


def test_two_histories_and_nan_readings():
    scan = torchray.HeightScan(SCENE, torchray.Mount(1), [(0, 0), (1, 0)], max_distance=5)
    module = Pipeline(scan, nn.History(2), nn.History(1, delay=(1, 3)), num_envs=1).on_robot()
    _, memory = module.example_inputs()
    for reading in ([-0.5, 0], [torch.nan, 2], [3, 3]):
        observation, memory = module(torch.tensor([reading], dtype=torch.float32), memory)
    close(observation[0, 0], [[-0.5, 0], [5, 2]])


def test_a_reading_of_the_wrong_kind_is_refused():
    module = Pipeline(camera_of("parkour", SCENE, 1), *stages_of("parkour"), num_envs=1).on_robot()
    reading, memory = module.example_inputs()
    for wrong in (reading[..., 1:], reading.to(torch.uint16)):
        with pytest.raises(TorchrayError, match=r"torch.float32 \[batch, 1, 36, 64\]"):
            module(wrong, memory)


def test_holes_that_differ_from_misses_in_training_must_be_named():
    lidar = torchray.Lidar(SCENE, torchray.Mount(1), torchray.patterns.Beams([0.0] * 4, 0.0), max_distance=5)
    pipeline = Pipeline(lidar, nn.Dropout(0.1, fill=0), num_envs=1)
    with pytest.raises(TorchrayError, match="holes="):
        pipeline.on_robot()
    close(pipeline.on_robot(holes=0)(torch.tensor([[[0, torch.nan, 7, 2]]]), torch.zeros(1, 1))[0], [0, 0, 5, 2])


def test_the_frame_count_passes_what_a_float_can_hold():
    scan = torchray.HeightScan(SCENE, torchray.Mount(1), [(0, 0)], max_distance=9)
    module = Pipeline(scan, nn.History(3), num_envs=1).on_robot()
    _, memory = module.example_inputs()
    memory[0, :2] = torch.tensor([2**20 - 2, 100])
    for reading in range(1, 7):
        observation, memory = module(torch.tensor([[float(reading)]]), memory)
    close(observation.flatten(), [4, 5, 6])


def test_a_branch_is_chosen_by_name_and_scripting_is_refused():
    scan = torchray.HeightScan(SCENE, torchray.Mount(1), [(0, 0)], max_distance=9)
    module = Pipeline(scan, nn.Branch(actor=[nn.Normalize(0, 4)], critic=[]), num_envs=1).on_robot(branch="actor")
    close(module(torch.ones(1, 1), module.example_inputs()[1])[0], 0.25)
    with pytest.raises(torchray.UnsupportedError, match=r"torch\.export"):
        torch.jit.script(module)


class Count(nn.Stage):
    def bind(self, description):
        self.count = nn.State((), torch.int64)
        return description.replace(unit=None)

    def step(self, reading, tick):
        count = tick.keep(self.count, tick.recall(self.count) - 2**40 - 1)
        return reading.replace(value=(count % 7).float()[:, None].expand_as(reading.value))


class Stack(nn.History):
    pass


@pytest.mark.parametrize("deploy", [lambda module, _: module, in_onnx_runtime], ids=["eager", "onnx"])
def test_a_users_history_and_large_counts_are_kept_in_the_memory(deploy, tmp_path):
    scene = torchray.Scene.from_arrays(["plane"], body_names=["world", "torso"])
    scan = torchray.HeightScan(scene, torchray.Mount("torso"), [(0, 0)], max_distance=5)
    robot = torchray.Pipeline(scan, Count(), Stack(2), num_envs=1).on_robot()
    call, (_, memory) = deploy(robot, tmp_path), robot.example_inputs()
    for step in range(1, 5):
        observation, memory = call(torch.ones(1, 1), memory)
        close(observation.flatten(), [-(2**40 + 1) * at % 7 for at in (max(step - 1, 1), step)])
