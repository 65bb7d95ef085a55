"""What a call returns is the caller's, and a step happens or it does not."""

import copy
import gc
import io
import pickle

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import torchray
from tests.helpers import FLOOR, close, on_carrier, posed, run, wall
from tests.test_readings import LENS, Smooth, scan
from torchray import Arena, DepthCamera, Mount, Pipeline, TorchrayError, nn

COMPILED = pytest.mark.parametrize(
    "way", [lambda module: module, lambda module: torch.compile(module, fullgraph=True)], ids=["eager", "compiled"]
)

TRACED = pytest.mark.parametrize(
    "way",
    [
        lambda module: module,
        lambda module: torch.compile(module, fullgraph=True, backend="aot_eager"),
        pytest.param(lambda module: torch.compile(module, fullgraph=True), marks=pytest.mark.slow),
    ],
    ids=["eager", "traced", "compiled"],
)


def at(*heights, **keys):
    return posed([(0, 0, z) for z in heights]).update({key: torch.tensor(value) for key, value in keys.items()})


def history(frames=3, envs=1, **options):
    return Pipeline(scan(**options), nn.History(frames), num_envs=envs)


def last(module, *heights):
    return [module(at(z)) for z in heights][-1]["height"].flatten()


@COMPILED
@pytest.mark.parametrize(
    "make",
    [
        lambda: scan(num_envs=1, outputs=["height", "point", "geom_id"]),
        lambda: Pipeline(scan(num_envs=1), nn.Freeze(0, frames=1), Smooth(1.0), num_envs=1),
        lambda: Arena({"scan": scan()}, num_envs=1, key="height"),
    ],
)
@pytest.mark.slow
def test_kept_outputs_stay_as_they_were(way, make):
    module = way(make())
    with torch.no_grad():
        kept = [module(at(z)) for z in (1, 2, 200)]
    close(torch.stack(kept)["height"].flatten(), [1, 2, 99])
    if "valid" in kept[0]:
        close(torch.stack(kept)["valid"].flatten(), [True, True, False])


def step_at_seven(pipeline):
    last(pipeline, 7, 7)


@pytest.mark.slow
def test_a_spawned_process_steps_its_own_copy():
    pipeline = history()
    last(pipeline, 1)
    child = torch.multiprocessing.get_context("spawn").Process(target=step_at_seven, args=(pipeline,))
    child.start()
    child.join()
    assert child.exitcode == 0
    close(last(pipeline, 1), 1)


@pytest.mark.parametrize("by_key", [False, True])
@pytest.mark.parametrize(
    "wrap", [lambda p: p, lambda p: Arena({"first": history(), "scan": p}, num_envs=1, key="height")]
)
@pytest.mark.parametrize(
    "spoil", [lambda state: state.update(state.select("body_pos").double()), lambda state: state.exclude("body_quat")]
)
def test_a_refused_call_loses_no_reset(by_key, wrap, spoil):
    module = wrap(history())
    last(module, 5, 6)
    if not by_key:
        module.reset()
    with pytest.raises(TorchrayError):
        module(spoil(at(1, reset=[by_key])))
    close(last(module, 2), 2)


def test_a_full_ring_loses_no_reset():
    ring = torchray.FrameRing(history(), slots=1)
    frame = ring.produce(at(5))
    with pytest.raises(torchray.FrameError):
        ring.produce(at(1, reset=[True]))
    frame.release()
    close(ring.produce(at(2))["height"], 2)


class Interrupt(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self, after):
        super().__init__()
        self.left = after

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.left -= 1
        if self.left < 0:
            raise KeyboardInterrupt
        return op(*args, **(kwargs or {}))


def test_a_step_that_is_interrupted_at_any_op_has_not_happened():
    stages = Smooth(), nn.Latency(steps=1), nn.History(4)
    arena = Arena({name: Pipeline(scan(num_envs=1), *stages, num_envs=1) for name in "ab"}, num_envs=1, key="height")
    last(arena, 50, 51, 52, 53)
    arena.reset()
    last(arena, 1, 3)
    expected, interrupted = last(copy.deepcopy(arena), 6, 8), 0
    close(expected, [1, 1, 2, 4] * 2)
    for after in range(0, 10_000, 3):
        twin = copy.deepcopy(arena)
        try:
            with Interrupt(after):
                twin(at(40))
        except KeyboardInterrupt:
            interrupted += 1
            assert torch.equal(last(twin, 6, 8), expected)
        else:
            break
    assert interrupted > 50


def test_a_compiled_step_that_is_interrupted_in_its_cast_has_not_happened(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    compiled = torch.compile(history(4), fullgraph=True)
    last(compiled, 50, 51, 52, 53)
    compiled.reset()
    last(compiled, 1, 2)
    with monkeypatch.context() as patch:
        patch.setattr(torchray.ops.library, "load_kernel", interrupt)
        with pytest.raises(KeyboardInterrupt):
            compiled(at(9))
    close(last(compiled, 3), [1, 1, 2, 3])


@pytest.mark.parametrize("options", [{}, {"num_envs": 1}])
@pytest.mark.parametrize("duplicate", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_resetting_a_sensor_restarts_the_pipelines_built_on_it(options, duplicate):
    sensor = scan(**options)
    original = Pipeline(sensor, nn.History(2), num_envs=1)
    last(original, 5)
    own_sensor, pipeline = duplicate((sensor, original))
    own_sensor.reset()
    close(last(pipeline, 1), 1)
    assert pipeline is original or last(original, 1)[0] == pytest.approx(5)


@pytest.mark.parametrize("name", ["reset", "step", "due"])
def test_a_key_that_was_asked_for_must_be_there(name):
    for module in (scan(num_envs=1, keys={name: "done"}), Pipeline(scan(num_envs=1), num_envs=1, keys={name: "done"})):
        with pytest.raises(TorchrayError, match="no 'done'"):
            module(at(1))


@pytest.mark.parametrize("flags", [[0, 0], [1, 1], [0, 1, 0]])
def test_whole_numbers_that_look_like_flags_are_refused(flags):
    with pytest.raises(TorchrayError, match="make a mask bool"):
        history(envs=len(flags)).reset(torch.tensor(flags))


def test_only_the_last_taker_of_a_pipeline_steps_it():
    pipeline = history()
    first, second = (Arena({"scan": pipeline}, num_envs=1, key="height") for _ in range(2))
    for other, message in ((first, "another Arena"), (pipeline, "run by the Arena")):
        with pytest.raises(TorchrayError, match=message):
            other(at(9))
    with pytest.raises(TorchrayError, match="run by the Arena"):
        torchray.FrameRing(pipeline).produce(at(9))
    close(last(second, 1, 2, 3), [1, 2, 3])
    close(last(copy.deepcopy(pipeline), 4), [2, 3, 4])
    del second
    gc.collect()
    close(last(pipeline, 5), [2, 3, 5])


@pytest.mark.parametrize(
    ("key", "mask"),
    [("left", "left_valid"), (("left", "height"), ("left", "valid")), (["obs", "left"], ("obs", "left_valid"))],
)
def test_a_mask_follows_its_renamed_measurement(key, mask):
    short = torchray.HeightScan(on_carrier(FLOOR), Mount(1), [(0, 0)], max_distance=1, keys={"height": key})
    for module in (short, Pipeline(short, num_envs=1)):
        state = scan(keys={"height": "right"})(module(at(2)))
        assert (state[mask].item(), state["right_valid"].item()) == (False, True)
    assert Pipeline(scan(), num_envs=1, keys={"height": key}).out_keys[-1] == mask
    assert scan(keys={"height": key, "valid": "valid"}).out_keys[-1] == "valid"


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (scan, "max_distance"),
        (scan, "period"),
        (scan, "lift"),
        (history, "num_envs"),
        (Smooth, "weight"),
        (lambda: nn.Normalize(0, 1), "high"),
        (lambda: nn.BlindMargins(top=1), "top"),
        (lambda: Mount(1), "pos"),
        (lambda: torchray.RayCast(on_carrier(), max_distance=1), "max_distance"),
    ],
)
def test_a_setting_cannot_be_assigned(module, name):
    with pytest.raises(TorchrayError, match=f"{name} is a setting"):
        setattr(module(), name, 4)


def facing_wall(mount, *stages):
    return Pipeline(DepthCamera(on_carrier(wall(2)), mount, LENS, max_distance=9), *stages, num_envs=1)


@TRACED
def test_an_arena_passes_gradients(way):
    mount, layer = Mount(1, pos=torch.nn.Parameter(torch.zeros(3))), torch.nn.Linear(16, 1)
    arena = Arena({"a": facing_wall(mount, nn.History(2)), "own": 2, "b": facing_wall(Mount(1), layer)}, num_envs=1)
    observation = way(arena)(at(0))["observation"]
    observation.sum().backward()
    close(mount.pos.grad, (-2 * 16 * 12, 0, 0), 1e-2)
    close(layer.weight.grad, 2 * 12, 1e-3)
    assert torch.equal(arena.tensor, observation)


@pytest.mark.parametrize(
    "stages",
    [[nn.Quantize(0.01)], [nn.History(2)], [nn.d435(dropout=0), nn.Latency(0), nn.Freeze(0, frames=1), Smooth()]],
)
def test_every_mode_of_differentiation_agrees_with_backward(stages):
    def depth(pos):
        torch.manual_seed(0)
        return facing_wall_copy.pop()(at(0).set("body_pos", pos))["depth"].mean()

    facing_wall_copy, pos = [facing_wall(Mount(1), *stages) for _ in range(4)], torch.zeros(1, 2, 3)
    (expected,) = torch.autograd.grad(depth(leaf := pos.clone().requires_grad_()), leaf)
    close(expected[0, 1], (-1, 0, 0), 0.02)
    close(torch.func.jacrev(depth)(pos), expected)
    close(torch.func.jacfwd(depth, randomness="same")(pos), expected)
    with forward_ad.dual_level():
        close(forward_ad.unpack_dual(depth(forward_ad.make_dual(pos, torch.ones_like(pos)))).tangent, expected.sum())


def saved(module):
    torch.save(module.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("wrap", [torch.nn.Sequential, lambda pipeline: Arena({"depth": pipeline}, num_envs=1)])
@pytest.mark.parametrize("rows", [(), (1,)])
def test_a_checkpoint_refuses_a_tensor_mount_that_is_turned(wrap, rows):
    ahead, back = (wrap(facing_wall(Mount(1, quat=torch.eye(4)[i].repeat(*rows, 1)))) for i in (0, 3))
    ahead.load_state_dict(saved(ahead))
    with pytest.raises(TorchrayError, match=r"sensor\.mounts"):
        back.load_state_dict(saved(ahead))


def test_mounts_that_differ_between_environments_are_a_range():
    def pipeline(*xs):
        mount = Mount(1, pos=torch.tensor([(x, 0.0, 0) for x in xs]))
        return Pipeline(torchray.HeightScan(on_carrier(), mount, [(0, 0)], max_distance=1), num_envs=len(xs))

    pipeline(0.1).load_state_dict(saved(pipeline(0, 0.2, 0.15)))
    with pytest.raises(TorchrayError, match="mounts"):
        pipeline(0.3, 0.4).load_state_dict(saved(pipeline(0, 0.2)))


def test_a_policys_checkpoint_knows_its_pipeline_and_outlasts_other_noise():
    def policy(*stages, frames=2):
        mount = Mount(1, pos=torch.nn.Parameter(torch.rand(3)))
        return torch.nn.Sequential(facing_wall(mount, *stages, torch.nn.Linear(16, 2), nn.History(frames)))

    trained, other = policy(nn.d435(), nn.Latency(1)), policy()
    other.load_state_dict(saved(trained))
    assert all(torch.equal(a, b) for a, b in zip(trained.parameters(), other.parameters(), strict=True))
    with pytest.raises(TorchrayError, match="frames: saved 2, here 3"):
        policy(frames=3).load_state_dict(saved(trained))


def test_a_pickle_of_a_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torchray.settings, "PICKLE_VERSION", 99)
        data = pickle.dumps(nn.Flatten())
    with pytest.raises(torchray.UnsupportedError, match="format 99"):
        pickle.loads(data)


def test_a_stage_on_its_own_is_pickled_with_its_frames():
    stage = nn.History(2)
    stage(torch.ones(1, 1))
    close(pickle.loads(pickle.dumps(stage))(torch.zeros(1, 1)).flatten(), [1, 0])


@pytest.mark.parametrize(
    ("period", "phase"), [(50 / 30, 0), (2.5, 0.5), (3, 1.5), (50 / 30, 0.5), (0.1 / 0.02, 0), (1 / 0.3, 3), (1.0, 0)]
)
def test_a_period_need_not_be_whole_and_fresh_marks_each_frame(period, phase):
    sensor, steps = scan(num_envs=1, period=period, phase=phase, outputs=["height", "fresh"]), np.arange(90)
    outputs = torch.stack([run(sensor, at(step + 1)) for step in steps])
    taken = np.r_[0, np.ceil(np.round(np.arange(1, 99) * period - phase, 6))]
    close(outputs["fresh"][:, 0], np.isin(steps, taken))
    close(outputs["height"].flatten() - 1, taken[np.searchsorted(taken, steps, "right") - 1], 1e-4)


@pytest.mark.parametrize(("period", "message"), [(1 / 30, "counts control steps"), ("2", "finite number")])
def test_a_period_in_seconds_is_refused(period, message):
    with pytest.raises(TorchrayError, match=message):
        scan(num_envs=1, period=period)


def test_a_latency_in_steps_delays_frames_and_their_arrival():
    envs, sensor = 60, scan(num_envs=60, period=50 / 30, outputs=["height", "fresh"])
    pipeline = Pipeline(
        sensor, nn.Branch(now=[], late=[nn.Latency(steps=(1, 3)), nn.History(2), nn.RangeNoise(1e-3)]), num_envs=envs
    )
    outputs = torch.stack([run(pipeline, at(*[step + 1] * envs)) for step in range(20)])
    now, late, delays = outputs["now", "height"][:, 0, 0].round(), outputs["late", "height"][..., 0], set()
    for env in range(envs):
        (delay,) = (d for d in (1, 2, 3) if torch.equal(late[d:, env, 1].round(), now[:-d]))
        delays.add(delay)
        changed = late[1:, env, 1] != late[:-1, env, 1]
        assert torch.equal(outputs["late", "fresh"][1:, env], changed)
        assert torch.equal(changed[delay:], outputs["now", "fresh"][1:-delay, 0])
        close(late[1:, env, 0][changed], late[:-1, env, 1][changed], 0.02)
    assert delays == {1, 2, 3}


def test_frames_that_are_late_by_steps_keep_their_order():
    pipeline = Pipeline(scan(), nn.Latency(steps=(0, 4), redraw=0.5), num_envs=50)
    seen = torch.stack([pipeline(at(*[step + 1] * 50))["height"][:, 0] for step in range(30)]).round()
    assert set(seen.diff(dim=0).unique().tolist()) == {0, 1, 2, 3, 4, 5}


def test_branches_share_one_cast_and_one_draw_of_the_mount():
    sensor = scan(num_envs=3, randomize=torchray.Randomization(pos=0.3))
    pipeline = Pipeline(
        sensor, nn.Branch(actor=[nn.RangeNoise(0.001), nn.History(2)], critic=[]), nn.Flatten(), num_envs=3
    )
    with torch.profiler.profile() as profile:
        out = pipeline(at(1, 1, 1))
    assert [event.name for event in profile.events()].count("torchray::cast_into") == 1
    assert out["critic", "height"].std() > 0.02
    assert 0 < (out["actor", "height"] - out["critic", "height"]).abs().max() < 0.01


@TRACED
def test_branches_and_sensors_reach_an_arena_and_a_ring(way):
    def views():
        sensors = scan(keys={"height": "fast"}), scan(num_envs=1, period=2, keys={"height": "slow"})
        return Pipeline(sensors, nn.Branch(actor=[nn.History(2)], critic=[]), num_envs=1)

    pipeline, ring = views(), torchray.FrameRing(way(views()))
    parts = {
        "a": pipeline["actor"],
        "b": pipeline["actor", "slow"],
        "c": pipeline["critic", "slow"],
        "d": pipeline["actor", "fast_valid"],
    }
    arena = way(Arena(parts, num_envs=1))
    for z in (1, 2, 3, 4):
        with torch.no_grad(), ring.produce(at(z)) as frame:
            observation, host = arena(at(z))["observation"], frame.to_host()
    close(observation, [3, 4, 1, 3, 3, 1, 1])
    close(np.concatenate([host[key].ravel() for _, key in parts.values()]), observation[0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Pipeline([scan(), scan()], num_envs=1), "key 'height'"),
        (lambda: Pipeline([scan(), scan(outputs=["point"])], num_envs=1), "key 'valid'"),
        (lambda: Pipeline([scan(keys={"height": "a"}), scan(keys={"height": ("a", "b")})], num_envs=1), "key 'a'"),
        (lambda: scan(keys={"height": "body_pos"}), "key 'body_pos'"),
        (lambda: Pipeline(scan(), scan(), num_envs=1), r"Pipeline\(\[a, b\]"),
        (lambda: nn.Branch([], []), "by name"),
        (lambda: Pipeline([], num_envs=1), "starts with"),
        (
            lambda: Arena({"both": Pipeline(scan(), nn.Branch(a=[], b=[]), num_envs=1)}, num_envs=1),
            r"pipeline\[\('a', 'height'\)\]",
        ),
        (lambda: Pipeline(scan(), nn.Branch(a=[], b=[]), num_envs=1).on_robot(), r"\['a', 'b'\]"),
        (lambda: history()["actor"], "no output or branch 'actor'"),
        (lambda: nn.Latency(1, steps=1), "either"),
        (lambda: Mount(1, quat=(1, 0, 0, 0), rpy_deg=(0, 0, 0)), "once"),
    ],
)
def test_what_cannot_work_is_refused_at_construction(make, message):
    with pytest.raises(TorchrayError, match=message):
        make()
