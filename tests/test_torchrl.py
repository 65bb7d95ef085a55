import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

import torchray
from tests.corridor import REACH, Carts, lidar, stacked
from tests.helpers import close, posed
from torchray import TorchrayError, UnsupportedError, backends, nn

pytest.importorskip("torchrl", reason="torchrl is not installed")

from torchrl.collectors import Collector
from torchrl.data import Binary, Bounded, Composite, Unbounded
from torchrl.envs import (
    Compose,
    EnvBase,
    ObservationNorm,
    ParallelEnv,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    check_env_specs,
)

from torchray.integrations.torchrl import RayTransform

LENGTHS = (3, 5, 100)


class Corridor(EnvBase):
    """It also observes its poses. With `autoreset` it resets rows within a step, as TorchRL's mjlab wrapper can."""

    def __init__(self, lengths=LENGTHS, batch=None, *, seed=0, autoreset=False, group=()):
        batch = (len(lengths),) if batch is None else batch
        super().__init__(batch_size=batch, device="cpu")
        self.carts, self.group, self._torchrl_native_autoreset = Carts(lengths, seed), group, autoreset
        poses = {"body_pos": Unbounded((*batch, 2, 3)), "body_quat": Unbounded((*batch, 2, 4))}
        self.observation_spec = Composite(poses, shape=batch)
        self.action_spec, self.reward_spec = Bounded(-1, 1, (*batch, 1)), Unbounded((*batch, 1))
        self.done_spec = Composite({(*group, "done"): Binary(shape=(*batch, 1), dtype=torch.bool)}, shape=batch)

    def _observed(self):
        return self.full_done_spec.zero().update(posed(self.carts.x * [1, 0, 0]).reshape(self.batch_size))

    def _rows(self, tensordict, key):
        mask = None if tensordict is None else tensordict.get(key, None)
        return np.ones(len(self.carts.datas), bool) if mask is None else mask.flatten().numpy()

    def _reset(self, tensordict):
        self.carts.restart(self._rows(tensordict, (*self.group, "_reset")))
        return self._observed()

    def _step(self, tensordict):
        done = self.carts.step(tensordict["action"].flatten(), self._rows(tensordict, "_step"))
        if self._torchrl_native_autoreset:
            self.carts.restart(done)
        done = torch.from_numpy(done).reshape(*self.batch_size, 1)
        return self._observed().update({(*self.group, "done"): done, "reward": done.float()})

    def _set_seed(self, seed):
        self.carts.random = np.random.default_rng(seed)


def backend_of(env):
    return backends.create("mujoco", data=env.carts.datas)


def remembering(scene, *noise, envs=3, **options):
    return torchray.Pipeline(lidar(scene, num_envs=envs, **options), *noise, nn.History(3), num_envs=envs)


def test_a_sensor_on_a_plain_scene_sees_a_changed_world_and_adds_no_other_key():
    env = Corridor()
    scene, backend = torchray.Scene.from_mujoco(env.carts.model), backend_of(env)
    sensed = TransformedEnv(env, RayTransform(lidar(scene, num_envs=3), poses=backend))
    before = sensed.reset()
    env.carts.model.geom_pos[0, 0] += 1
    after = sensed.reset()
    close(after["range"][:, 0, 0], 5 - env.carts.x[:, 0])
    assert set(after.keys()) == set(before.keys())


def sensing(env, *noise, **options):
    backend = backend_of(env)
    pipeline = remembering(backend.scene, *noise, envs=backend.num_envs, **options)
    return TransformedEnv(env, RayTransform(pipeline, poses=backend))


def assert_follows_mj_ray(data, episodes, *, key="range", period=1):
    """`data` is [rows, steps]."""
    steps = data.shape[1]
    for row, runs in zip(data, episodes, strict=True):
        moves = [run[: age + 1] for run in runs for age in range(1, len(run))]
        before, after = (np.array([stacked(move[:end], 3, period) for move in moves[:steps]]) for end in (-1, None))
        close(row[key].reshape(steps, 3, -1), before)
        close(row["next", key].reshape(steps, 3, -1), after)


@pytest.mark.parametrize("batch", [(), (4,), (2, 2)])
def test_the_specs_hold_for_every_kind_of_output(batch):
    env = Corridor([2] * int(np.prod(batch)), batch)
    backend = backend_of(env)
    scene, envs = backend.scene, backend.num_envs
    sensor = lidar(scene, num_envs=envs, outputs=["range", "point", "geom_id"], keys={"valid": ("lidar", "valid")})
    arena = torchray.Arena({"mine": 2, "scan": remembering(scene, envs=envs)}, num_envs=envs)
    env = TransformedEnv(env, RayTransform(sensor, arena, poses=backend))
    check_env_specs(env, break_when_any_done="both")
    seen = env.reset()
    assert (seen["observation"].shape, seen["point"].shape) == ((*batch, 14), (*batch, 1, 4, 3))
    assert torch.equal(seen["lidar", "valid"], seen["range"] < REACH)
    assert torch.equal(seen["lidar", "valid"], seen["geom_id"] >= 0)


@pytest.mark.parametrize("period", [1, 2])
@pytest.mark.parametrize("batch", [(4,), (2, 2)])
def test_a_rollout_with_partial_resets_follows_mj_ray(period, batch):
    env = sensing(Corridor((2, *LENGTHS), batch), period=period)
    with torch.inference_mode():
        data = env.rollout(12, break_when_any_done=False).reshape(4, 12)
    assert data["next", "done"].sum((1, 2)).tolist() == [6, 4, 2, 0]
    assert_follows_mj_ray(data, env.carts.episodes, period=period)


def test_a_collector_follows_mj_ray_across_batches():
    env = sensing(Corridor()).append_transform(StepCounter())
    policy = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 1), torch.nn.Tanh())
    policy = TensorDictModule(policy, ["range"], ["action"])
    collector = Collector(env, policy, frames_per_batch=12, total_frames=36, auto_register_policy_transforms=False)
    data = torch.cat([batch.clone() for batch in collector], 1)
    collector.load_state_dict(collector.state_dict())
    collector.shutdown()
    assert data["next", "done"].sum((1, 2)).tolist() == [4, 2, 0]
    assert_follows_mj_ray(data, env.carts.episodes)


def test_a_partial_reset_leaves_the_noisy_history_of_other_rows_as_it_was():
    env = sensing(Corridor([100] * 3), nn.RangeNoise(0.1))
    before = env.rollout(3)[:, -1]["next"]
    restarted = env.reset(TensorDict(_reset=torch.tensor([[False], [True], [False]]), batch_size=[3]))
    after = env.rand_step(restarted)["next", "range"]
    assert torch.equal(after[[0, 2], :2], before["range"][[0, 2], 1:])
    assert torch.equal(after[1, :2], restarted["range"][1, 1:])
    assert torch.equal(after[1, 0], after[1, 1])
    assert not torch.equal(after[0, 0], after[0, 1])


def test_rows_that_sit_a_step_out_do_not_advance():
    env = sensing(Corridor([100] * 3), period=2)
    state = env.reset()
    for rows in ([1, 1, 1], [1, 0, 1], [0, 0, 1], [0, 0, 0], [1, 1, 1], [1, 1, 0]):
        state = env.step_mdp(env.rand_step(state.set("_step", torch.tensor(rows).bool()))).exclude("_step")
        close(state["range"][:, :, 0], env.carts.history(3, period=2))
    assert env.carts.ages.tolist() == [4, 3, 4]


def test_an_environment_that_resets_within_its_step_restarts_histories():
    env = sensing(Corridor(autoreset=True)).append_transform(ObservationNorm(0.0, 2.0, in_keys=["range"]))
    state = env.reset()
    for _ in range(7):
        _, state = env.step_and_maybe_reset(env.rand_action(state))
        close(state["range"][:, :, 0] / 2, env.carts.history(3))
    assert [len(episodes) for episodes in env.carts.episodes] == [3, 2, 1]


def test_one_pipeline_serves_separate_environments_from_their_observed_poses():
    singles = [Corridor([length], (), seed=length) for length in LENGTHS]
    scene = torchray.Scene.from_mujoco(singles[0].carts.model)
    serial = SerialEnv(3, [lambda single=single: single for single in singles])
    env = TransformedEnv(serial, RayTransform(remembering(scene)))
    check_env_specs(env)
    for single in singles:
        single.carts.episodes[0].clear()
    data = env.rollout(8, break_when_any_done=False)
    assert_follows_mj_ray(data, [single.carts.episodes[0] for single in singles])


def test_a_compiled_arena_with_renamed_time_keys():
    env = Corridor()
    backend = backend_of(env)
    pipeline = remembering(backend.scene, keys={"reset": "restart", "step": "count", "due": ("rows", "due")})
    arena = torch.compile(torchray.Arena({"scan": pipeline}, num_envs=3), backend="aot_eager", fullgraph=True)
    data = TransformedEnv(env, Compose(RayTransform(arena, poses=backend))).rollout(7, break_when_any_done=False)
    assert_follows_mj_ray(data, env.carts.episodes, key="observation")


def test_an_environment_with_no_done_at_its_root_is_refused():
    with pytest.raises(UnsupportedError, match="resets only in nested groups"):
        sensing(Corridor(group=("team",))).reset()


def test_bad_input_names_its_cause():
    scene = backend_of(Corridor()).scene
    for message, sources in {
        "nothing to observe": [],
        "expected a sensor.*got str": ["lidar"],
        "give the Lidar itself num_envs": [torchray.Pipeline(lidar(scene), num_envs=3)],
        r"batch_size=\[3\], so the sensors need num_envs=3": [lidar(scene, num_envs=2)],
        "two sources write 'valid'": [lidar(scene, num_envs=3), lidar(scene, num_envs=3, outputs=["point"])],
        "already observes 'body_pos'": [lidar(scene, num_envs=3, keys={"range": "body_pos", "body_pos": "body_quat"})],
        "does not observe 'xpos'; give the transform poses=": [lidar(scene, num_envs=3, keys={"body_pos": "xpos"})],
    }.items():
        with pytest.raises(TorchrayError, match=message):
            check_env_specs(TransformedEnv(Corridor(), RayTransform(*sources)))
    with pytest.raises(UnsupportedError, match="put it in a TransformedEnv"):
        RayTransform(lidar(scene, num_envs=3))(posed(np.zeros((3, 3))))


def test_each_worker_of_a_parallel_environment_may_have_its_own_transform():
    env = ParallelEnv(1, lambda: sensing(Corridor([3], ())), mp_start_method="spawn")
    try:
        data = env.rollout(5, break_when_any_done=False)
    finally:
        env.close()
    close(data["range"][:, :, -1, 0, 0], 4 - data["body_pos"][:, :, 1, 0])
    close(data["range"][:, 2, :, 0, 0], 4 - data["body_pos"][:, :3, 1, 0])
    close(data["range"][:, 3, :, 0, 0], 4 - data["body_pos"][:, 3:4, 1, 0])


def test_branches_are_nested_observations():
    base = Corridor()
    backend, stages = backend_of(base), nn.Branch(actor=[nn.History(3)], critic=[])
    env = TransformedEnv(
        base, RayTransform(torchray.Pipeline(lidar(backend.scene, num_envs=3), stages, num_envs=3), poses=backend)
    )
    data = env.rollout(8, break_when_any_done=False)
    assert_follows_mj_ray(data, base.carts.episodes, key=("actor", "range"))
    assert torch.equal(data["actor", "range"][:, :, -1], data["critic", "range"])
    check_env_specs(env)


def test_an_unbatched_environment_observes_fresh():
    base = Corridor([100], batch=())
    sensor = lidar(backend_of(base).scene, num_envs=1, period=2, outputs=["range", "fresh"])
    data = TransformedEnv(base, RayTransform(sensor)).rollout(4)
    assert data["fresh"].tolist() == [True, False, True, False]
