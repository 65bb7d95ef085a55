import contextlib
import copy

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import torchray
from tests.corridor import Carts, lidar
from tests.helpers import close, posed
from torchray import TorchrayError, backends, nn

pytest.importorskip("rsl_rl", reason="rsl-rl-lib is not installed")

from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner

from torchray.integrations.rsl_rl import RayObservations

ENVS, PUSH = 3, torch.ones(3, 1)


class Corridor(VecEnv):
    """Like some real ones, it hands out the same TensorDict at every step, and its dones are integers."""

    num_envs, num_actions, max_episode_length, device = ENVS, 1, 100, "cpu"

    def __init__(self):
        self.cfg, self.carts, self.histories = {}, Carts([3, 5, 100]), []
        self.episode_length_buf = torch.zeros(ENVS, dtype=torch.long)
        self.observations = TensorDict(batch_size=[ENVS], device="cpu")
        self.reset()

    def reset(self):
        self.carts.restart([True] * ENVS)
        return self.get_observations(), {"reset": True}

    def get_observations(self):
        return self.observations.set("x", torch.from_numpy(self.carts.x))

    def step(self, actions):
        self.histories.append(self.carts.history(3))
        dones = self.carts.step(actions[:, 0])
        self.carts.restart(dones)
        return self.get_observations(), actions[:, 0].clone(), torch.from_numpy(dones).long(), {"log": {"mark": 1}}


@pytest.fixture
def env():
    return Corridor()


@pytest.fixture
def backend(env):
    return backends.create("mujoco", data=env.carts.datas)


def remembering(backend, *noise, **options):
    return torchray.Pipeline(lidar(backend.scene, **options), *noise, nn.History(3), num_envs=ENVS)


def settings(groups, **actor):
    network = {"class_name": "MLPModel", "hidden_dims": [8]}
    return {
        "num_steps_per_env": 6,
        "obs_groups": {"actor": groups, "critic": ["x"]},
        "actor": {**network, "distribution_cfg": {"class_name": "GaussianDistribution"}, **actor},
        "critic": network,
        "algorithm": {"class_name": "PPO", "num_learning_epochs": 1, "num_mini_batches": 1},
    }


@pytest.mark.parametrize("kind", ["pipeline", "arena", "compiled"])
def test_the_runner_stores_what_mj_ray_saw_before_each_action(env, backend, kind):
    source = remembering(backend)
    source = torchray.Arena({"scan": source}, num_envs=ENVS) if kind == "arena" else source
    source = torch.compile(source, backend="aot_eager", fullgraph=True) if kind == "compiled" else source
    runner = OnPolicyRunner(RayObservations(env, {"rays": source}, poses=backend), settings(["x", "rays"]))
    before = runner.alg.actor.mlp[0].weight.clone()
    for _ in range(2):
        runner.learn(1)
        assert runner.alg.storage.dones.any()
        close(runner.alg.storage.observations["rays"], np.reshape(env.histories[-6:], (6, ENVS, 12)))
    assert (runner.alg.actor.mlp[0].weight != before)[:, 1:].any()


def test_an_image_that_keeps_its_shape_feeds_the_cnn_model(env, backend):
    lens = torchray.Pinhole.from_fov(width=8, height=6, horizontal_deg=10)
    camera = torchray.DepthCamera(backend.scene, torchray.Mount("cart"), lens, max_distance=9)
    wrapped = RayObservations(env, {"image": camera, "flat": camera}, poses=backend, keep_shape=["image"])
    actor = {"class_name": "CNNModel", "cnn_cfg": {"output_channels": [2], "kernel_size": 3}}
    runner = OnPolicyRunner(wrapped, settings(["x", "image"], **actor))
    runner.learn(1)
    stored = runner.alg.storage.observations
    assert (stored["image"].shape, stored["flat"].shape) == ((6, ENVS, 1, 6, 8), (6, ENVS, 48))
    close(stored["image"].flatten(2), 4 - stored["x"])


@pytest.mark.parametrize("period", [1, 2])
def test_dones_restart_only_their_rows_in_and_out_of_inference_mode(env, backend, period):
    with torch.inference_mode():
        wrapped = RayObservations(env, {"rays": remembering(backend, num_envs=ENVS, period=period)}, poses=backend)
    for step in range(11):
        with torch.inference_mode() if step % 3 else contextlib.nullcontext():
            observations, rewards, dones, extras = wrapped.step(PUSH)
        close(observations["rays"], env.carts.history(3, period).reshape(ENVS, -1))
        assert dones.tolist() == [step % 3 == 2, step % 5 == 4, False]
        assert (rewards.tolist(), extras) == ([1, 1, 1], {"log": {"mark": 1}})
        assert not observations["rays"].is_inference()


def test_looking_again_neither_advances_history_nor_draws_noise():
    def last_rays(looks):
        torch.manual_seed(1)
        env = Corridor()
        backend = backends.create("mujoco", data=env.carts.datas)
        wrapped = RayObservations(env, {"rays": remembering(backend, nn.RangeNoise(0.1))}, poses=backend)
        for _ in range(2):
            rays = wrapped.step(PUSH)[0]["rays"].clone()
            for _ in range(looks):
                assert torch.equal(wrapped.get_observations()["rays"], rays)
        return rays

    assert torch.equal(last_rays(0), last_rays(2))


def test_kept_observations_are_not_overwritten(env, backend):
    arena = torchray.Arena({"mine": 1, "scan": lidar(backend.scene)}, num_envs=ENVS)
    wrapped, kept, expected = RayObservations(env, {"all": arena}, poses=backend), [], []
    for step in range(4):
        arena.write("mine", [step])
        kept.append(wrapped.step(PUSH)[0])
        expected.append(np.c_[env.carts.x, [step] * ENVS, env.carts.history(1)[:, 0]])
    close(torch.stack([torch.cat([each["x"], each["all"]], 1) for each in kept]), expected)
    assert list(env.observations.keys()) == ["x"]


def test_poses_may_come_from_a_function(env):
    scene = torchray.Scene.from_mujoco(env.carts.model)
    wrapped = RayObservations(env, {"rays": lidar(scene)}, poses=lambda: posed(env.carts.x * [1, 0, 0]))
    for _ in range(4):
        close(wrapped.step(PUSH)[0]["rays"], env.carts.history(1)[:, 0])


def test_reset_restarts_every_history(env, backend):
    wrapped = RayObservations(env, {"rays": remembering(backend)}, poses=backend)
    wrapped.step(PUSH)
    observations, extras = wrapped.reset()
    close(observations["rays"], np.tile(env.carts.history(1)[:, 0], 3))
    assert extras == {"reset": True}


def test_attributes_are_the_environments(env, backend):
    wrapped = RayObservations(env, {"rays": lidar(backend.scene)}, poses=backend)
    assert isinstance(wrapped, VecEnv)
    assert copy.copy(wrapped).carts is env.carts
    OnPolicyRunner(wrapped, settings(["rays"])).learn(1, init_at_random_ep_len=True)
    assert env.episode_length_buf.any()
    assert wrapped.episode_length_buf is env.episode_length_buf


def test_bad_input_names_its_cause(env, backend):
    sensor, pipeline = lidar(backend.scene), remembering(backend)
    arena = torchray.Arena({"scan": pipeline}, num_envs=ENVS)
    fewer = backends.create("mujoco", data=env.carts.datas[:2])
    for message, change in {
        "must be an rsl_rl VecEnv": {"env": env.carts},
        "groups must map names": {"groups": sensor},
        "nothing to observe": {"groups": {}},
        "expected a sensor.*got Flatten": {"groups": {"rays": nn.Flatten()}},
        "num_envs=2, and the environment 3": {"groups": {"rays": torchray.Pipeline(sensor, num_envs=2)}},
        "given twice": {"groups": {"alone": pipeline, "within": arena}},
        "one float32 output": {"groups": {"rays": lidar(backend.scene, outputs=["range", "point"])}},
        "already has a group 'x'": {"groups": {"x": sensor}},
        "keep_shape": {"keep_shape": ["ray"]},
        "the backend has 2 environments": {"poses": fewer},
        "a backend, or a function": {"poses": backend.poses()},
        r"batch_size=\[3\]; got \[2\]": {"poses": fewer.poses},
    }.items():
        with pytest.raises(TorchrayError, match=message):
            RayObservations(**{"env": env, "groups": {"rays": sensor}, "poses": backend} | change).get_observations()


def test_branches_are_groups_of_one_run(env, backend):
    views = torchray.Pipeline(lidar(backend.scene), nn.Branch(actor=[nn.History(3)], critic=[]), num_envs=ENVS)
    with pytest.raises(TorchrayError, match="choose one"):
        RayObservations(env, {"both": views}, poses=backend)
    wrapped = RayObservations(env, {"past": views["actor"], "now": views["critic"]}, poses=backend)
    for _ in range(7):
        observations, expected = wrapped.step(PUSH)[0], np.array(env.carts.history(3))
        close(observations["past"], expected.reshape(ENVS, -1), 1e-4)
        close(observations["now"], expected[:, -1].reshape(ENVS, -1), 1e-4)
    with pytest.raises(TorchrayError, match="run by the RayObservations"):
        views(backend.poses())


class TimingOut(Corridor):
    def step(self, actions):
        observations, rewards, dones, _ = super().step(actions)
        self.extras = {"time_outs": dones.bool(), "final_obs": observations.clone()}
        return observations.clone(), rewards, dones, self.extras


def test_the_final_observation_of_an_episode_has_its_last_reading():
    env = TimingOut()
    backend = backends.create("mujoco", data=env.carts.datas)
    wrapped = RayObservations(env, {"rays": remembering(backend)}, poses=backend)
    for _ in range(3):
        observations, _, dones, extras = wrapped.step(PUSH)
    assert dones[0]
    close(extras["final_obs"]["rays"][0], env.histories[-1][0].ravel())
    assert not torch.equal(extras["final_obs"]["rays"][0], observations["rays"][0])
    assert "rays" not in env.extras["final_obs"]


def test_sac_trains_through_time_outs():
    runners = pytest.importorskip("rsl_rl.runners.off_policy_runner", reason="this rsl_rl has no SAC")
    env = TimingOut()
    backend = backends.create("mujoco", data=env.carts.datas)
    config = settings(["x", "rays"], distribution_cfg={"class_name": "SquashedGaussianDistribution"})
    config["critic"] = {"class_name": "QMLPModel", "hidden_dims": [8]}
    sizes = {"num_updates": 2, "batch_size": 8, "num_warmup_transitions": 9, "replay_buffer_capacity": 99}
    config["algorithm"] = {"class_name": "SAC", **sizes}
    runner = runners.OffPolicyRunner(RayObservations(env, {"rays": remembering(backend)}, poses=backend), config)
    before = runner.alg.actor.mlp[0].weight.clone()
    runner.learn(3)
    assert (runner.alg.actor.mlp[0].weight != before)[:, 1:].any()
