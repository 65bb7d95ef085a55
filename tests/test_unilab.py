"""The observation term inside a real UniLab environment, against mj_ray."""

import re
from functools import partial

import mujoco
import numpy as np
import pytest
import torch

import torchray
from tests import changes
from tests.helpers import about, close, mj_rays
from torchray import TorchrayError, nn, patterns

pytest.importorskip("unilab", reason="UniLab is not installed")

from unilab.base.entity import EntityCfg
from unilab.base.scene import SceneCfg
from unilab.base.variants import FixedModelVariantCatalogCfg, FixedModelVariantCfg
from unilab.envs import mdp
from unilab.envs.manager_based_rl_env import ManagerBasedRlEnvCfg, make_manager_based_rl_env
from unilab.managers import EventTermCfg, ManagerTermBase, ObservationGroupCfg, ObservationTermCfg, TerminationTermCfg

from torchray.integrations.unilab import Observation

ENVS, REACH, FRAMES = 3, 8.0, 3
MODEL = """<mujoco>
  <asset><hfield name="hill" nrow="3" ncol="3" size="1.5 1.5 1 0.1" elevation="0 .2 .1 .3 1 .4 .1 .5 .2"/></asset>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1"/>
    <geom name="hill" type="hfield" hfield="hill" pos="-2.5 0 0.1"/>
    <geom name="wall" type="box" size="0.5 4 3" pos="3.5 0 3"/>
    <body name="base" pos="0 0 2"><freejoint/>
      <geom name="shell" size="0.1" group="2"/>
      <site name="eye" pos="0.05 0 0.2" euler="0 0 30"/>
      <body name="arm"><joint name="swing" axis="0 0 1" damping="0.1"/>
        <geom name="paddle" type="box" size="0.1 0.3 0.3" pos="0.6 0 0" density="10"/>
      </body>
    </body>
  </worldbody>
  <actuator><motor name="swing" joint="swing"/></actuator>
</mujoco>"""
AZIMUTH, ELEVATION = np.meshgrid(np.linspace(-3, 3, 24), [-0.1, -0.5])
DIRECTIONS = np.stack(
    [np.cos(ELEVATION) * np.cos(AZIMUTH), np.cos(ELEVATION) * np.sin(AZIMUTH), np.sin(ELEVATION)], -1
).reshape(-1, 3)


def lidar(scene, num_envs, /, mount=None, **options):
    beams = patterns.Beams(AZIMUTH, ELEVATION)
    return torchray.Lidar(
        scene.select(groups=[0]), mount or torchray.Mount.from_site("eye"), beams, max_distance=REACH, **options
    )


def stacked(scene, num_envs):
    return torchray.Pipeline(lidar(scene, num_envs), nn.History(FRAMES), num_envs=num_envs)


def stacked_with_state(scene, num_envs):
    return torchray.Pipeline(lidar(scene, num_envs, num_envs=num_envs), nn.History(FRAMES), num_envs=num_envs)


@pytest.fixture
def make_env(tmp_path):
    made = []

    def make_env(params, *, bodies=("base", "arm"), events=(), model=MODEL, backend="mujoco", variants=()):
        for index, xml in enumerate(variants):
            (tmp_path / f"{index}.xml").write_text(xml)
        named = tuple(FixedModelVariantCfg(str(i), str(tmp_path / f"{i}.xml")) for i in range(len(variants)))
        (tmp_path / "model.xml").write_text(model)
        robot = EntityCfg("base", ("swing",), bodies, ("paddle",), ("eye",), ("swing",))
        terms = {
            "joint": ObservationTermCfg(func=mdp.joint_vel_rel),
            "rays": ObservationTermCfg(func=Observation, params=params),
        }
        ranges = {
            "pose_range": {"x": (-0.5, 0.5), "yaw": (-3, 3), "roll": (-0.2, 0.2)},
            "velocity_range": {"x": (-2, 2)},
        }
        cfg = ManagerBasedRlEnvCfg(
            scene=SceneCfg(model_file=str(tmp_path / "model.xml"), entities={"robot": robot}),
            sim_dt=0.01,
            ctrl_dt=0.04,
            max_episode_seconds=0.24,
            seed=0,
            fixed_model_variants=FixedModelVariantCatalogCfg(named) if named else None,
            observations={"policy": ObservationGroupCfg(terms=terms)},
            actions={"swing": mdp.JointEffortActionCfg(entity_name="robot", actuator_names=("swing",))},
            events={
                "place": EventTermCfg(func=mdp.reset_root_state_uniform, mode="reset", params=ranges),
                **dict(events),
            },
            terminations={"time_out": TerminationTermCfg(func=mdp.time_out, time_out=True)},
        )
        made.append(make_manager_based_rl_env(cfg, ENVS, backend))
        return made[-1]

    yield make_env
    for env in made:
        env.close()


def coordinates(env, name):
    return env.backend.get_state_views((name,), device=env.device)[name].numpy()


def ranges(env, paddles=None, xml=MODEL):
    """From the generalised coordinates, so that poses a substep old would show."""
    rows, seen = [], set()
    for row, qpos in enumerate(coordinates(env, "qpos")):
        size = "0.1 0.3 0.3" if paddles is None else " ".join(map(str, paddles[row].tolist()))
        model = mujoco.MjModel.from_xml_string((xml if isinstance(xml, str) else xml[row]).replace("0.1 0.3 0.3", size))
        data = mujoco.MjData(model)
        data.qpos[:] = qpos
        mujoco.mj_forward(model, data)
        eye = data.site("eye")
        directions = DIRECTIONS @ eye.xmat.reshape(3, 3).T
        distance, geoms, _ = mj_rays(model, data, eye.xpos, directions, max_distance=REACH, groups=[0])
        rows.append(distance)
        seen.update(model.geom(geom).name for geom in geoms if geom >= 0)
    assert seen == {"floor", "hill", "wall", "paddle"}
    return np.array(rows)


@pytest.mark.parametrize("make", [stacked, stacked_with_state, f"{__name__}:stacked"])
def test_a_history_of_ranges_follows_steps_and_resets(make_env, make):
    env = make_env({"make": make})
    observed = env.reset()[0]["obs"]
    history, partial_resets = np.repeat(ranges(env)[:, None], FRAMES, 1), 0
    for step in range(14):
        close(observed[:, 1:], history.reshape(ENVS, -1), 2e-4)
        close(observed[:, 0], coordinates(env, "qvel")[:, 6])
        if step == 4:
            observed, done = env.reset(torch.tensor([1]))[0]["obs"], np.arange(ENVS) == 1
        else:
            with torch.inference_mode(step > 4):
                state = env.step(torch.randn(ENVS, 1))
            observed, done = state.obs["obs"], (state.terminated | state.truncated).numpy()
            history = np.concatenate([history[:, 1:], ranges(env)[:, None]], 1)
            partial_resets += 0 < done.sum() < ENVS
        history[done] = ranges(env)[done, None]
    assert partial_resets >= 2


def test_sizes_drawn_at_reset_are_followed(make_env):
    paddles = torch.zeros(ENVS, 3)

    class Resize(ManagerTermBase):
        def __init__(self, cfg, env):
            super().__init__(env)
            env.scene["robot"].bind_geom_size_write(term_name="geom_size")

        def __call__(self, env, env_ids):
            paddles[env_ids] = 0.1 + 0.3 * torch.rand(len(env_ids), 3)
            env.scene["robot"].write_geom_size_to_sim(paddles[env_ids, None], env_ids=env_ids)

    events = {"resize": EventTermCfg(func=Resize, mode="reset")}
    env = make_env({"make": lidar}, events=events)
    close(env.reset()[0]["obs"][:, 1:], ranges(env, paddles), 2e-4)
    first = paddles.clone()
    for _ in range(7):
        close(env.step(torch.zeros(ENVS, 1)).obs["obs"][:, 1:], ranges(env, paddles), 2e-4)
    assert (paddles != first).all()


def with_hill(asset, geom):
    return re.sub("<hfield .*?/>", asset, MODEL).replace('type="hfield" hfield="hill"', geom)


MESHES = with_hill(
    '<mesh name="other" vertex="0 0 0 1 0 0 0 1 0 0 0 1"/><mesh name="hill" vertex="-1 -2 0 -1 2 0 1 0 0 0 0 3"/>',
    'type="mesh" mesh="hill"',
)
PRIMITIVES = with_hill("", 'type="box" size="1 1 1"')


def test_a_model_with_several_meshes_keeps_their_faces(make_env):
    env = make_env({"make": lidar}, model=MESHES)
    close(env.reset()[0]["obs"][:, 1:], ranges(env, xml=MESHES), 2e-4)
    close(env.step(torch.randn(ENVS, 1)).obs["obs"][:, 1:], ranges(env, xml=MESHES), 2e-4)


def test_model_variants_are_as_listed(make_env):
    _, followed, transparent = changes.rows("integrations.unilab")
    variants = [
        MESHES,
        MESHES.replace("0.1 0.3 0.3", "0.2 0.1 0.4").replace('pos="3.5 0 3"', 'pos="3 0 3" euler="0 0 10"'),
        MESHES.replace("1 0 0 0 0 3", "1 0 0 0 0 4").replace('name="wall"', 'name="wall" rgba="0 0 0 0"'),
    ]
    with changes.as_listed(followed, ""):
        env = make_env({"make": lidar}, model=MESHES, variants=variants)
        close(env.reset()[0]["obs"][:, 1:], ranges(env, xml=variants), 2e-4)
    with changes.as_listed(transparent, "'wall' is transparent"):
        make_env({"make": lidar}, model=variants[2], variants=variants[::-1])


def test_another_engine_is_served_from_unisims_description(make_env):
    """At resets only: after a step, UniSim's poses on Motrix trail its coordinates."""
    pytest.importorskip("motrixsim", reason="Motrix is not installed")
    mount = torchray.Mount("base", pos=(0.05, 0, 0.2), quat=about("z", 30))
    env = make_env({"make": partial(lidar, mount=mount)}, model=PRIMITIVES, backend="motrix")
    for _ in range(3):
        close(env.reset()[0]["obs"][:, 1:], ranges(env, xml=PRIMITIVES), 2e-4)
        env.step(torch.randn(ENVS, 1))


def test_another_output_can_be_observed(make_env):
    env = make_env({"make": lidar, "key": "valid"})
    close(env.reset()[0]["obs"][:, 1:], ranges(env) < REACH)


@pytest.mark.parametrize(
    ("params", "bodies", "message"),
    [
        ({"make": lidar}, ("base",), r"no pose for the bodies \['arm'\]"),
        ({"make": lidar, "key": "depth"}, ("base", "arm"), "no output or branch 'depth'"),
        ({"sensor": lidar}, ("base", "arm"), "params takes 'make'"),
        ({"make": lambda scene, num_envs: stacked(scene, 7)}, ("base", "arm"), "num_envs=7"),
        ({"make": lambda scene, num_envs: scene}, ("base", "arm"), "must return a sensor or a Pipeline"),
    ],
)
def test_mistakes_show_when_the_environment_is_built(make_env, params, bodies, message):
    with pytest.raises(TorchrayError, match=message):
        make_env(params, bodies=bodies)
