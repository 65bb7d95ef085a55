"""Inside real mjlab environments, against mjlab's own sensors and against mj_ray."""

import copy
from dataclasses import replace

import mujoco
import numpy as np
import pytest
import torch

import torchray
from tests import followed
from tests.helpers import close, mj_rays
from torchray import TorchrayError, UnsupportedError, nn, patterns

pytest.importorskip("mjlab", reason="mjlab is not installed")

import mujoco_warp
import warp as wp
from mjlab.entity import EntityCfg, VariantEntityCfg
from mjlab.envs import ManagerBasedRlEnv, ManagerBasedRlEnvCfg, mdp
from mjlab.managers import (
    EventTermCfg,
    MetricsTermCfg,
    ObservationGroupCfg,
    ObservationTermCfg,
    RewardTermCfg,
    SceneEntityCfg,
    TerminationTermCfg,
)
from mjlab.scene import SceneCfg
from mjlab.sensor import GridPatternCfg, ObjRef, RayCastSensorCfg
from mjlab.tasks.registry import load_env_cfg
from mjlab.terrains import TerrainEntityCfg

from torchray.backends.mujoco_world import warp_arrays
from torchray.integrations.mjlab import TorchraySensorCfg, observation, replace_ray_sensors

# Float32 positions, tens of metres from the origin.
TOLERANCE = 1e-4


def height_scan(scene, num_envs):
    grid = patterns.grid(size=(1.6, 1.0), resolution=0.1)
    scan = torchray.HeightScan(scene.select(groups=[0]), torchray.Mount("robot/trunk"), grid, max_distance=5)
    return torchray.Pipeline(scan, nn.Branch(actor=[nn.History(2)], critic=[]), num_envs=num_envs)


def go1(replaced):
    """The task as it ships, but for fewer and steeper rows of terrain, no noise, and starts off the flat centres."""
    cfg = load_env_cfg("Mjlab-Velocity-Rough-Unitree-Go1")
    cfg.seed, cfg.scene.num_envs, cfg.scene.terrain.terrain_generator.num_rows = 0, 7, 2
    cfg.scene.terrain.terrain_generator.seed = 0
    cfg.scene.terrain.terrain_generator.difficulty_range = (0.7, 1.0)
    cfg.events["reset_base"].params["pose_range"].update(x=(1.0, 1.6), y=(-1.0, 1.0))
    cfg.observations["actor"].enable_corruption = False
    if replaced:
        replace_ray_sensors(cfg)
        cfg.scene.sensors += (TorchraySensorCfg("scan", height_scan),)
        for group, branch in (("ours", "critic"), ("past", "actor")):
            term = ObservationTermCfg(func=observation, params={"sensor_name": "scan", "key": branch})
            cfg.observations[group] = ObservationGroupCfg({"scan": term})
    return ManagerBasedRlEnv(cfg, "cpu")


def go1_rollout(env):
    """Steps, time-outs, and a reset of one by hand."""
    actions, frames = torch.randn(8, 7, 12, generator=torch.Generator().manual_seed(0)), []

    def record(observations, *others):
        scan = mdp.height_scan(env, "terrain_scan")
        frames.append(copy.deepcopy({**observations, "scan": scan, "others": others[:3]}))

    record(env.reset(seed=1)[0])
    env.episode_length_buf[[1, 4]] = env.max_episode_length - 3
    for step, action in enumerate(actions):
        record(*env.step(action))
        if step == 4:
            record(env.reset(env_ids=torch.tensor([2]))[0])
    return frames


def test_the_go1_task_is_unchanged_and_mjlab_refits_no_tree(monkeypatch):
    refits, refit = [], mujoco_warp.refit_bvh
    monkeypatch.setattr(mujoco_warp, "refit_bvh", lambda *arguments: refits.append(1) or refit(*arguments))
    expected = go1_rollout(go1(replaced=False))
    assert len(refits) == len(expected)
    env = go1(replaced=True)
    actual = go1_rollout(env)
    assert len(refits) == len(expected)
    assert env.scene.sensor_context is None

    for ours, theirs in zip(actual, expected, strict=True):
        for group in ("actor", "critic", "scan"):
            close(ours[group], theirs[group], TOLERANCE)
        # A ray that starts under a height field or in a step reads the ground above it in a HeightScan alone.
        seen = (theirs["scan"] < 5) & (ours["ours"] >= 0)
        assert seen.float().mean() > 0.9
        close(ours["ours"][seen], theirs["scan"][seen], TOLERANCE)
        assert torch.equal(ours["past"][:, 187:], ours["ours"])
        torch.testing.assert_close(ours["others"], theirs["others"], rtol=0, atol=1e-5)
    assert any(frame["others"][2].any() for frame in expected if frame["others"]), "no episode timed out"
    assert (expected[-1]["scan"].std(1) > 0.005).sum() >= 4


ENVS, FRAMES, REACH = 3, 3, 6.0
LENS = torchray.Pinhole.from_fov(width=8, height=6, horizontal_deg=90, vertical_deg=60)
ROBOT = """<mujoco><worldbody><body name="base"><freejoint/>
  <geom name="shell" size="0.1"/><site name="eye" pos="0.03 0 0.02"/>
  <body name="arm"><geom name="paddle" type="box" size="0.1 0.2 0.2" pos="1 0.3 0"/>
    <site name="tip" pos="1 0.3 0"/></body>
</body></worldbody></mujoco>"""


def furnish(spec):
    world, kinds = spec.worldbody, mujoco.mjtGeom
    spec.add_hfield(
        name="hill", nrow=3, ncol=3, size=(1, 1, 3, 0.1), userdata=[0, 0.2, 0.1, 0.3, 1, 0.4, 0.1, 0.5, 0.2]
    )
    spec.add_mesh(name="tent", uservert=[-1, -1, 0, 1, -1, 0, 0, 1, 0, 0, 0, 3])
    world.add_geom(name="floor", type=kinds.mjGEOM_PLANE, size=(0, 0, 1))
    untouchable = {"contype": 0, "conaffinity": 0}
    world.add_geom(name="wall", type=kinds.mjGEOM_BOX, size=(0.5, 1, 3), pos=(3, -0.5, 3.1), **untouchable)
    world.add_geom(type=kinds.mjGEOM_HFIELD, hfieldname="hill", pos=(-2, 2, 0.5), **untouchable)
    world.add_geom(type=kinds.mjGEOM_MESH, meshname="tent", pos=(-2, -2, 0.5), **untouchable)


def small_task(sensor, term, envs=ENVS):
    """A tumbling body that is thrown anew every four steps."""
    robot = EntityCfg(
        spec_fn=lambda: mujoco.MjSpec.from_string(ROBOT), init_state=EntityCfg.InitialStateCfg(pos=(0, 0, 2))
    )
    ranges = {"pose_range": {"y": (-0.3, 0.3), "yaw": (-0.3, 0.3)}, "velocity_range": {"x": (1, 3), "pitch": (-1, 1)}}
    return ManagerBasedRlEnvCfg(
        seed=0,
        decimation=4,
        episode_length_s=0.031,
        scene=SceneCfg(num_envs=envs, entities={"robot": robot}, sensors=(sensor,), spec_fn=furnish),
        observations={name: ObservationGroupCfg({"rays": term}) for name in ("actor", "critic")},
        events={"throw": EventTermCfg(func=mdp.reset_root_state_uniform, mode="reset", params=ranges)},
        terminations={"time_out": TerminationTermCfg(func=mdp.time_out, time_out=True)},
    )


def camera(scene, num_envs):
    seen = scene.select(exclude_bodies=["robot/base"])
    return torchray.DepthCamera(seen, torchray.Mount.from_site("robot/eye"), LENS, max_distance=REACH)


def stacked(scene, num_envs):
    return torchray.Pipeline(camera(scene, num_envs), nn.History(FRAMES), num_envs=num_envs)


def camera_task(make=stacked, envs=ENVS, variable_geoms=None, **params):
    term = ObservationTermCfg(func=observation, params={"sensor_name": "camera", "flatten": False, **params})
    return small_task(TorchraySensorCfg("camera", make, variable_geoms=variable_geoms), term, envs)


def randomise_sizes(cfg):
    params = {"ranges": (0.5, 1.5), "asset_cfg": SceneEntityCfg("robot", geom_names=("paddle",))}
    cfg.events["resize"] = EventTermCfg(func=mdp.dr.geom_size, mode="reset", params=params)


def depths(env):
    """From the generalised coordinates, so that poses a substep old would show."""
    a, b = np.meshgrid((np.arange(8) - 3.5) / 4, (np.arange(6) - 2.5) / 3 * np.tan(np.pi / 6))
    rays, model, images = np.stack([np.ones_like(a), -a, -b], -1).reshape(-1, 3), copy.copy(env.sim.mj_model), []
    for row in range(env.num_envs):
        model.geom_size[:], model.geom_rbound[:] = env.sim.model.geom_size[row], env.sim.model.geom_rbound[row]
        data = mujoco.MjData(model)
        data.qpos[:] = env.sim.data.qpos[row]
        mujoco.mj_forward(model, data)
        eye, own = data.site("robot/eye"), model.body("robot/base").id
        directions = rays @ eye.xmat.reshape(3, 3).T
        distance, geoms, _ = mj_rays(model, data, eye.xpos, directions, max_distance=REACH, exclude=own)
        assert {model.geom(name).id for name in ("robot/paddle", "wall")} <= set(geoms)
        images.append(np.where(geoms < 0, REACH, distance / np.linalg.norm(rays, axis=1)).reshape(6, 8))
    return np.array(images)


def peek(env, env_ids=None):
    return env.scene["camera"].data["depth"].mean((1, 2, 3))


@pytest.mark.parametrize(("envs", "variable_geoms"), [(ENVS, None), (ENVS, ["robot/paddle"]), (1, None)])
def test_a_depth_history_is_fresh_whoever_reads_first(envs, variable_geoms):
    cfg = camera_task(envs=envs, variable_geoms=variable_geoms)
    cfg.rewards["peek"] = RewardTermCfg(func=peek, weight=1.0)
    cfg.metrics["peek"] = MetricsTermCfg(func=peek, per_substep=True)
    cfg.events = {"peek before the new pose": EventTermCfg(func=peek, mode="reset"), **cfg.events}
    randomise_sizes(cfg)
    env = ManagerBasedRlEnv(cfg, "cpu")
    observed, resets, sizes = env.reset()[0], 0, set()
    env.episode_length_buf[0] = 2
    history = np.repeat(depths(env)[:, None], FRAMES, 1)
    for step in range(9):
        close(observed["actor"], history, TOLERANCE)
        assert torch.equal(observed["actor"], observed["critic"])
        sizes.update(env.sim.model.geom_size[:, env.sim.mj_model.geom("robot/paddle").id, 0].tolist())
        if step == 4:
            observed, done = env.reset(env_ids=torch.tensor([envs - 1]))[0], np.arange(envs) == envs - 1
        else:
            observed, _, _, done, _ = env.step(torch.zeros(envs, 0))
            history, done = np.concatenate([history[:, 1:], depths(env)[:, None]], 1), done.numpy()
        history[done], resets = depths(env)[done, None], resets + done.sum()
    assert resets >= 2 * envs
    assert len(sizes) > 2 * envs


def test_the_actor_and_the_critic_share_one_cast_of_a_compiled_pipeline():
    def noisy(scene, num_envs):
        pipeline = torchray.Pipeline(camera(scene, num_envs), nn.RangeNoise(0.1), num_envs=num_envs)
        pipeline.compile(backend="eager", fullgraph=True)
        return pipeline

    env = ManagerBasedRlEnv(camera_task(noisy, flatten=True), "cpu")
    env.reset()
    with torch.inference_mode():
        observed = env.step(torch.zeros(ENVS, 0))[0]
    assert torch.equal(observed["actor"], observed["critic"])
    assert 0.05 < (observed["actor"].numpy() - depths(env).reshape(ENVS, -1)).std() < 0.15


def test_replaced_sensors_keep_mjlabs_rules_inside_things():
    """Rays start inside a box, a mesh, a height field and their own bodies, from two frames.

    Others start in the open, and meet the height field's wall.
    """
    frames = tuple(ObjRef("site", name, "robot") for name in ("eye", "tip"))
    pattern = GridPatternCfg(size=(7, 7), resolution=0.25)
    sensor = RayCastSensorCfg("scan", frames, pattern, ray_alignment="yaw", max_distance=2.5)
    slanted = GridPatternCfg(size=(0.6, 0.6), resolution=0.1, direction=(-1, 0.8, -1))
    results = []

    def record():
        data = {name: vars(env.scene[name].data) for name in ("scan", "slant")}
        results.append({(name, field): x.clone() for name, fields in data.items() for field, x in fields.items()})

    for replaced in (False, True):
        cfg = small_task(sensor, ObservationTermCfg(func=mdp.height_scan, params={"sensor_name": "scan"}))
        cfg.scene.sensors += (RayCastSensorCfg("slant", frames[0], slanted, ray_alignment="world"),)
        randomise_sizes(cfg)
        if replaced:
            replace_ray_sensors(cfg)
        env = ManagerBasedRlEnv(cfg, "cpu")
        env.reset(seed=0)
        env.step(torch.zeros(ENVS, 0))
        record()
    # And as on a GPU, where all environments take the long way.
    for _, caster in (*env.scene["scan"]._casters, *env.scene["slant"]._casters):
        caster.whole = None
    env.sim.sense()
    record()
    for ours in results[1:]:
        for key, expected in results[0].items():
            close(ours[key], expected, 1e-3 if "normals_w" in key else TOLERANCE)
    assert (results[0]["scan", "normals_w"][..., 2] < 0).any()
    ends = results[0]["slant", "hit_pos_w"]
    assert (((ends[..., :2] - torch.tensor([-2, 2])).abs() < 1).all(-1) & (ends[..., 2] < 0.01)).any()


def test_mistakes_show_when_the_environment_is_built():
    def unprefixed(scene, num_envs):
        return torchray.DepthCamera(scene, torchray.Mount("base"), LENS, max_distance=REACH)

    mistakes = {
        "the nearest are 'robot/base'": camera_task(unprefixed),
        "no output or branch 'range'": camera_task(key="range"),
        "add it as a TorchraySensorCfg": camera_task(sensor_name="robot"),
        "make must be a function": camera_task(make=nn.Flatten()),
    }
    for message, cfg in mistakes.items():
        with pytest.raises(TorchrayError, match=message):
            ManagerBasedRlEnv(cfg, "cpu")


def test_only_mjlabs_own_ray_sensors_are_replaced():
    class Custom(RayCastSensorCfg):
        pass

    cfg = camera_task()
    with pytest.raises(TorchrayError, match="no RayCastSensorCfg"):
        replace_ray_sensors(cfg)
    cfg.scene = replace(cfg.scene, sensors=(Custom("scan", ObjRef("body", "base", "robot")),))
    with pytest.raises(UnsupportedError, match="'scan' is a Custom"):
        replace_ray_sensors(cfg)


def test_each_randomisation_of_mjlab_is_classified_and_documented():
    written = {name for names in followed.mjlab_events().values() for name in names}
    assert {"geom_size", "cam_fovy"} < written
    assert [name for name in written if name.startswith(followed.GEOMETRIC) and not followed.is_classified(name)] == []
    assert followed.split("events")[1] == followed.events_table(), "run python -m tests.followed"


RIGGED = """<mujoco><asset><material name="paint"/><material name="air" rgba="1 1 1 0"/></asset>
  <worldbody><body name="base"><freejoint/><geom name="shell" size="0.1"/><site name="eye" pos="0.03 0 0.02"/>
  <camera name="wide" xyaxes="0 -1 0 0 0 1" fovy="70" resolution="16 12"/>
  <camera name="real" xyaxes="0 -1 0 0 0 1" sensorsize="0.016 0.012" focal="0.009 0.009" resolution="16 12"/>
  <body name="arm"><geom name="paddle" type="box" size="0.1 0.2 0.2" pos="1 0.3 0" material="paint"/>
    <geom name="ghost" type="capsule" size="0.1 0.2" pos="1 -0.3 0.2" rgba="1 1 1 0"/>
    <geom name="disc" type="cylinder" size="0.2 0.05" pos="0.7 0 -0.4" material="paint"/></body>
</body></worldbody></mujoco>"""


def rock(scale):
    # Symmetric, since MuJoCo Warp's tree clips a lopsided mesh.
    corners = f"-1 0 0 1 0 0 0 -1.2 0 0 1.2 0 0 0 -{scale} 0 0 {scale}"
    return lambda: mujoco.MjSpec.from_string(
        f"""<mujoco><asset><mesh name="rock" vertex="{corners}" scale=".3 .3 .3"/></asset><worldbody>
        <body name="rock"><freejoint/><geom name="rock" type="mesh" mesh="rock"/></body></worldbody></mujoco>"""
    )


def randomise_everything(cfg):
    """Returns the events, which are all those that the docs call followed."""
    cfg.scene.entities["robot"].spec_fn = lambda: mujoco.MjSpec.from_string(RIGGED)
    # With variants mjlab compiles a copy, and takes the ids of the geoms from the spec that it has not compiled.
    cfg.scene.spec_fn = lambda spec: furnish(spec) or spec.compile()
    place = EntityCfg.InitialStateCfg(pos=(1.5, -0.5, 1.2))
    cfg.scene.entities["rock"] = VariantEntityCfg(variants={"low": rock(0.7), "tall": rock(2)}, init_state=place)
    cfg.events = {"rest": EventTermCfg(func=mdp.reset_scene_to_default, mode="reset"), **cfg.events}
    shift, turn = {"ranges": (-0.1, 0.1), "operation": "add"}, {"yaw_range": (-0.3, 0.3), "pitch_range": (-0.3, 0.3)}
    coin = mdp.dr.Distribution("coin", lambda low, high, shape, device: torch.randint(2, shape, device=device).float())
    blink, geoms = {"ranges": (0, 1), "distribution": coin, "operation": "abs"}, {"geom_names": ("paddle", "ghost")}
    events = {
        "geom_size": ({"ranges": (0.5, 1.5)}, geoms),
        "geom_pos": (shift, geoms),
        "geom_quat": (turn, geoms),
        "geom_rgba": (blink, {"geom_names": ("ghost",)}),
        "geom_matid": ({}, {"geom_names": ("disc",), "material_names": ("paint", "air")}),
        "mat_rgba": (blink, {"material_names": ("paint",)}),
        "body_pos": (shift, {"body_names": ("arm",)}),
        "body_quat": (turn, {"body_names": ("arm",)}),
        "site_pos": (shift, {"site_names": ("eye",)}),
        "site_quat": (turn, {"site_names": ("eye",)}),
        "cam_pos": (shift, {"camera_names": ("wide", "real")}),
        "cam_quat": (turn, {"camera_names": ("wide", "real")}),
        "cam_fovy": ({"ranges": (50, 90), "operation": "abs"}, {"camera_names": ("wide",)}),
        "cam_intrinsic": ({"ranges": (-0.001, 0.001), "operation": "add"}, {"camera_names": ("real",)}),
    }
    for name, (params, names) in events.items():
        chosen = {"asset_cfg": SceneEntityCfg("robot", **names)}
        cfg.events[name] = EventTermCfg(func=getattr(mdp.dr, name), mode="reset", params=params | chosen)
    return events


def three_cameras(scene, num_envs):
    eyes = {"eye": (torchray.Mount.from_site("robot/eye"), LENS)}
    for name in ("robot/wide", "robot/real"):
        eyes[name] = torchray.Mount.from_camera(name), torchray.Pinhole.from_camera(scene, name)
    seen, options = scene.select(exclude_bodies=["robot/base"]), {"max_distance": REACH, "outputs": ["range"]}
    return {name: torchray.DepthCamera(seen, *eye, **options) for name, eye in eyes.items()}


def warp_ranges(env, name):
    """MuJoCo Warp's own rays, from where it has the site or the camera, through the pixels of its intrinsics."""
    sim, a, b = env.sim, *torch.meshgrid(torch.arange(16) - 7.5, torch.arange(12) - 5.5, indexing="xy")
    if name == "eye":
        i = sim.mj_model.site("robot/eye").id
        pos, turn, rays = sim.data.site_xpos[:, i], sim.data.site_xmat[:, i], LENS.directions().flatten(0, 1)[None]
    else:
        i = sim.mj_model.camera(name).id
        pos, turn, focal = (
            sim.data.cam_xpos[:, i],
            sim.data.cam_xmat[:, i],
            6 / (sim.model.cam_fovy[:, i] / 2).deg2rad().tan(),
        )
        lens = (
            1000 * sim.model.cam_intrinsic[:, i]
            if name == "robot/real"
            else focal[:, None] * torch.tensor([1, 1, 0, 0])
        )
        fx, fy, left, up = lens[:, :, None].unbind(1)
        right, down = (a.flatten() + left) / fx, (b.flatten() + up) / fy
        rays = torch.nn.functional.normalize(torch.stack([right, -down, -torch.ones_like(right)], -1), dim=-1)
    directions = (rays @ turn.mT).contiguous()
    origins, shape = pos[:, None].expand_as(directions).contiguous(), directions.shape[:2]
    found = wp.zeros(shape, dtype=float), wp.zeros(shape, dtype=int), wp.zeros(shape, dtype=wp.vec3)
    own, groups = wp.full(shape[1], sim.mj_model.body("robot/base").id, dtype=int), wp.types.vector(6, float)(-1.0)
    vectors = (wp.from_torch(part, dtype=wp.vec3) for part in (origins, directions))
    mujoco_warp.rays(sim.wp_model, sim.wp_data, *vectors, groups, True, own, *found)
    distance, geom = (wp.to_torch(part) for part in found[:2])
    return torch.where((distance < 0) | (distance > REACH), REACH, distance), geom


def test_with_every_geometric_randomisation_readings_are_mujoco_warps_own():
    names = "eye", "robot/wide", "robot/real"
    cfg = camera_task(envs=4)
    cfg.scene.sensors = tuple(
        TorchraySensorCfg(name, lambda *given, name=name: three_cameras(*given)[name]) for name in names
    )
    terms = {name: ObservationTermCfg(func=observation, params={"sensor_name": name}) for name in names}
    cfg.observations = {name: ObservationGroupCfg({"range": term}) for name, term in terms.items()}
    assert (
        f"| followed | {', '.join(f'`{name}`' for name in sorted(randomise_everything(cfg)))} |"
        in followed.events_table()
    )
    env, seen = ManagerBasedRlEnv(cfg, "cpu"), set()
    observed = env.reset()[0]
    env.episode_length_buf[0] = 2
    for _ in range(9):
        for name in names:
            ranges, geoms = warp_ranges(env, name)
            close(observed[name], ranges, 1e-3)
            seen.update(env.sim.mj_model.geom(geom).name for geom in geoms[geoms >= 0].tolist())
        observed = env.step(torch.zeros(4, 0))[0]
    assert {"robot/paddle", "robot/ghost", "robot/disc", "wall"} < seen
    assert any(name.startswith("rock/") for name in seen)
    scene = env.scene["eye"].pipeline.lanes[0].sensor.world.scene
    assert not scene.static[list(scene.variables.geoms)].any()


def test_with_every_geometric_randomisation_replaced_sensors_read_as_mjlabs():
    pattern = GridPatternCfg(size=(1.2, 1.2), resolution=0.06, direction=(1, 0, -0.4))
    sensor, runs = RayCastSensorCfg("scan", ObjRef("site", "eye", "robot"), pattern, max_distance=REACH), []
    for replaced in (False, True):
        cfg = small_task(sensor, ObservationTermCfg(func=mdp.height_scan, params={"sensor_name": "scan"}), 4)
        randomise_everything(cfg)
        if replaced:
            replace_ray_sensors(cfg)
        env = ManagerBasedRlEnv(cfg, "cpu")
        env.reset(seed=0)
        env.episode_length_buf[0] = 2
        runs.append([env.step(torch.zeros(4, 0)) and env.scene["scan"].data.distances.clone() for _ in range(9)])
    close(torch.stack(runs[1]), torch.stack(runs[0]), 1e-3)


def test_a_large_array_is_compared_when_it_is_written_and_now_and_then(monkeypatch):
    monkeypatch.setattr(warp_arrays, "LARGE", 1)
    monkeypatch.setattr(warp_arrays, "AUDIT", 8)
    cfg = camera_task(camera)
    randomise_sizes(cfg)
    env = ManagerBasedRlEnv(cfg, "cpu")
    env.reset()
    env.sim.model.geom_size[1, env.sim.mj_model.geom("wall").id, 0] = 0.8
    close(env.step(torch.zeros(ENVS, 0))[0]["actor"][:, 0], depths(env), TOLERANCE)
    env.sim.wp_data.geom_xpos.numpy()[1, env.sim.mj_model.geom("floor").id, 2] = -1
    with pytest.raises(UnsupportedError, match=r"geom_xpos of geom 'floor'.*did not go through"):
        [env.step(torch.zeros(ENVS, 0)) for _ in range(9)]


def test_a_fixed_camera_is_mounted_on_each_environments_origin():
    def task(mount):
        def make(scene, num_envs):
            return torchray.Lidar(scene, mount, patterns.Beams(0.0, -np.pi / 2), max_distance=9)

        cfg = camera_task(make)
        cfg.scene.spec_fn, cfg.scene.terrain = None, TerrainEntityCfg(terrain_type="plane")
        cfg.events["throw"].params["pose_range"] = {}
        return ManagerBasedRlEnv(cfg, "cpu")

    env = task(torchray.Mount.from_origin(pos=(0, 0, 5)))
    close(env.reset()[0]["actor"], 2.9, TOLERANCE)
    env.scene.env_origins[1, 0] += 7
    close(env.reset()[0]["actor"], 2.9, TOLERANCE)
    with pytest.raises(TorchrayError, match=r"Mount\.from_origin"):
        task(torchray.Mount("world", pos=(0, 0, 5)))
