import copy
import io
import pickle

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch._dynamo.testing import CompileCounterWithBackend

import torchray
from tests.helpers import FLOOR, close, on_carrier, posed, run, wall
from torchray import DepthCamera, Mount, Pinhole, Pipeline, TorchrayError, nn

ENVS = 4
LENS = Pinhole.from_fov(width=16, height=12, horizontal_deg=90)


def camera(**options):
    scene = on_carrier(FLOOR + '<geom size="0.5" pos="1.5 0.3 1"/>')
    return DepthCamera(scene, Mount("carrier"), LENS, max_distance=3, **options)


def parkour(**options):
    stages = (
        nn.Crop(top=2, left=3),
        nn.GaussianBlur(3, sigma=1),
        nn.Resize(5, 6),
        nn.Normalize(0, 3),
        nn.History(3, stride=2, delay=1),
    )
    return Pipeline(camera(**options), *stages, num_envs=ENVS)


def random_state(device="cpu"):
    state = posed(torch.rand(ENVS, 3) + torch.tensor([-0.5, -0.5, 0.5]), torch.eye(4)[0] + 0.2 * torch.randn(ENVS, 4))
    return state.set("reset", torch.rand(ENVS) < 0.1).to(device)


class Agent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.perception = parkour()
        self.policy = torch.nn.Sequential(
            torch.nn.Conv2d(3, 2, 3), torch.nn.ELU(), torch.nn.Flatten(), torch.nn.Linear(24, 5)
        )

    def forward(self, state):
        return self.policy(self.perception(state)["depth"])


@pytest.mark.parametrize(
    "reused", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["fresh states", "one state"]
)
def test_pipeline_and_policy_compile_once(device, reused):
    agent, counter = Agent().to(device), CompileCounterWithBackend("inductor")
    compiled, state = torch.compile(copy.deepcopy(agent), fullgraph=True, backend=counter), random_state(device)
    with torch.no_grad(), torch.backends.cudnn.flags(allow_tf32=False):
        # Writing its outputs changes a TensorDict's keys, which are guarded, so a state to be reused gets them first.
        copy.deepcopy(agent)(state)
        for _ in range(100):
            state = state.update_(random_state(device)) if reused else random_state(device)
            close(compiled(state), agent(state.clone()), 1e-4)
    assert counter.frame_count == 1


def test_a_compiled_policy_trains_through_its_pipeline():
    agent = Agent()
    twin, state = copy.deepcopy(agent), random_state()
    torch.compile(agent, fullgraph=True, backend="aot_eager")(state.clone()).sum().backward()
    twin(state).sum().backward()
    close(agent.policy[0].weight.grad, twin.policy[0].weight.grad)


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module)), saved_and_loaded]
)
@pytest.mark.parametrize("options", [{}, {"num_envs": ENVS, "period": 2}])
def test_copies_carry_on_from_the_same_history_and_then_part(duplicate, options):
    pipeline = parkour(**options)
    for _ in range(3):
        pipeline(random_state())
    with torch.inference_mode():
        twin = duplicate(pipeline)
    states = [random_state() for _ in range(4)]
    expected = [run(pipeline, state)["depth"] for state in states]
    assert all(torch.equal(run(twin, state)["depth"], depth) for state, depth in zip(states, expected, strict=True))


def test_inference_mode_may_come_and_go():
    with torch.inference_mode():
        pipeline = parkour(num_envs=ENVS)
    twin = parkour()
    for step in range(6):
        state = random_state()
        with torch.inference_mode(step % 2 == 0):
            depth = run(pipeline, state)["depth"]
        assert torch.equal(depth, run(twin, state)["depth"])
        pipeline.reset([step % ENVS])
        twin.reset([step % ENVS])


def test_a_state_dict_holds_the_policy_and_the_settings_alone():
    agent = Agent()
    assert [key for key in agent.state_dict() if not key.startswith("policy.")] == ["perception._extra_state"]
    assert not list(agent.buffers())


def test_half_precision_and_autocast_leave_perception_in_float32():
    pipeline, state = parkour(), random_state()
    expected = run(copy.deepcopy(pipeline), state)["depth"]
    with torch.autocast("cpu"):
        assert torch.equal(run(pipeline.half(), state)["depth"], expected)


def test_two_cameras_share_a_tensordict():
    scene = on_carrier(wall(2))
    front, back = (
        DepthCamera(
            scene,
            Mount(1, pos=(x, 0, 0)),
            LENS,
            max_distance=9,
            keys={"depth": (name, "depth"), "valid": (name, "valid"), "body_pos": "xpos"},
        )
        for name, x in (("front", 1), ("back", -1))
    )
    mean = TensorDictModule(lambda a, b: (a + b) / 2, [("front", "depth"), ("back", "depth")], ["mean"])
    both = TensorDictSequential(front, Pipeline(back, nn.Normalize(0, 6), num_envs=1), mean)
    assert both.in_keys[:2] == ["xpos", "body_quat"]
    close(both(posed([(0, 0, 0)]).rename_key_("body_pos", "xpos"))["mean"], 0.75)


def test_keys_can_be_renamed_after_construction():
    sensor = camera()
    sensor.out_keys = ["image", "mask"]
    assert torch.equal(sensor(state := random_state())["image"], run(camera(), state)["depth"])


def test_any_module_is_a_stage_and_construction_leaves_it_untouched():
    norm, encoder = torch.nn.BatchNorm2d(1), torch.nn.Conv2d(1, 2, 5)
    state, seed = random_state(), torch.get_rng_state()
    pipeline = Pipeline(camera(), nn.RangeNoise(0), norm, torch.nn.Sequential(encoder, nn.History(2)), num_envs=ENVS)
    assert norm.num_batches_tracked == 0
    assert torch.equal(torch.get_rng_state(), seed)
    output = run(pipeline, state)
    assert output["depth"].shape == output["valid"].shape == (ENVS, *pipeline.shape) == (ENVS, 4, 8, 12)
    close(output["depth"][:, 2:], encoder(norm(run(camera(), state)["depth"])))
    output["depth"].sum().backward()
    assert encoder.weight.grad.abs().sum() > 0


@pytest.mark.parametrize("options", [{}, {"limit": "depth"}, {"num_envs": ENVS, "period": 2}, {"outputs": ["normal"]}])
@pytest.mark.parametrize("before", [(), (nn.Normalize(0, 2),)])
def test_a_crop_is_cast_and_gives_the_same_result(options, before, monkeypatch):
    crop = nn.Crop(top=5, bottom=1, left=2, right=4)
    folded, whole = (
        Pipeline(camera(**options), *before, *barrier, crop, num_envs=ENVS) for barrier in ((), (torch.nn.Identity(),))
    )
    for _ in range(3):
        state = random_state()
        assert (run(folded, state) == run(whole, state)).all()
    with torch.profiler.profile(record_shapes=True) as profile:
        folded(random_state())
    (call,) = (event for event in profile.events() if event.name.startswith("torchray::cast"))
    assert [1, 6 * 10, 3] in call.input_shapes


def test_a_crop_takes_the_same_pixels_of_every_image():
    output = run(Pipeline(camera(outputs=["depth", "geom_id"]), nn.Crop(top=5), num_envs=ENVS), state := random_state())
    whole = run(camera(outputs=["depth", "geom_id"]), state)
    assert torch.equal(output["geom_id"], whole["geom_id"][..., 5:, :])
    assert torch.equal(output["valid"], whole["valid"][..., 5:, :])


def test_outputs_are_not_overwritten_by_the_next_step():
    for module in (camera(num_envs=ENVS, outputs=["range", "geom_id", "normal"], frame="world"), parkour()):
        output = run(module, random_state())
        kept = output.clone()
        module(random_state())
        assert (output == kept).all()


def test_each_environment_has_its_own_delay_drawn_at_reset():
    envs, history = 600, nn.History(1, delay=(1, 3))

    def delays():
        frames = [history(torch.full((envs, 1), float(step)), torch.full((envs,), step == 0)) for step in range(6)]
        assert torch.equal(frames[5], frames[4] + 1)
        return 5 - frames[5].flatten().long()

    first, second = delays(), delays()
    close(np.bincount(first) / envs, [0, 1 / 3, 1 / 3, 1 / 3], 0.07)
    close((first == second).float().mean(), 1 / 3, 0.07)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Pipeline(camera(), nn.Crop(top=12), num_envs=1), "top=12 .* 12 rows"),
        (lambda: Pipeline(camera(), nn.Resize(4, 4), nn.Crop(left=4), num_envs=1), "left=4 .* 4 columns"),
        (lambda: Pipeline(camera(flat=True), nn.Crop(top=1), num_envs=1), "flatten after it"),
        (
            lambda: Pipeline(camera(), torch.nn.Linear(3, 3), num_envs=1),
            r"Linear cannot take torch.float32 \[envs, 1, 12, 16\]",
        ),
        (lambda: Pipeline(camera(), nn.Flatten, num_envs=1), "instance of torch.nn.Module"),
        (lambda: Pipeline(camera(), torch.nn.ModuleList([nn.History(2)]), num_envs=1), "History inside ModuleList"),
        (lambda: Pipeline(camera(num_envs=2), num_envs=1), "num_envs=2, and the pipeline 1"),
        (lambda: Pipeline(torchray.RayCast(on_carrier(), max_distance=1), num_envs=1), "got RayCast"),
        (lambda: parkour()(random_state()[:2]), "4 environments, but got 2"),
        (lambda: parkour()(random_state().set("due", torch.ones(ENVS, dtype=torch.bool))), "give the sensor num_envs"),
        (lambda: parkour()(random_state().to_dict()), "TensorDict"),
        (lambda: Pipeline(camera(), nn.Normalize(0, 1), nn.d435(), num_envs=1), "before Normalize"),
        (lambda: parkour().reset([4]), "no row 4"),
    ],
)
def test_bad_pipelines_name_the_cause(make, message):
    with pytest.raises(TorchrayError, match=message):
        make()
