"""InstinctMJ's two depth pipelines, against a float64 implementation of their description over mj_ray."""

import mujoco
import numpy as np
import pytest
import torch

import torchray
from benchmarks import workloads
from tests.helpers import FLOOR, close, on_carrier, posed, run
from torchray import nn

QUAT = (0.9135367613, 0.0043633093, 0.4067366431, 0)
CONFIGURATIONS = {
    "parkour": {
        "size": (64, 36),
        "fov": (89.51, 58.29),
        "pos": (0.0487988662, 0.01, 0.4378029938),
        "range": (0.1, 2.5),
    },
    "shadowing": {"size": (48, 27), "fov": (87, 58), "pos": (0.0487988662, 0.015, 0.4378029938), "range": (0.05, 1e6)},
}


def camera_of(name, scene, body, **options):
    size, fov, pos, (near, far) = CONFIGURATIONS[name].values()
    lens = torchray.Pinhole.from_fov(width=size[0], height=size[1], horizontal_deg=fov[0], vertical_deg=fov[1])
    mount = torchray.Mount(body, pos=pos, quat=QUAT)
    return torchray.DepthCamera(scene, mount, lens, min_distance=near, max_distance=far, cull_backfaces=True, **options)


def stages_of(name):
    if name == "shadowing":
        return nn.Normalize(0, 2), nn.Crop(top=2, bottom=2, left=2, right=2), nn.Resize(18, 32)
    return (
        nn.Crop(top=18, left=16, right=16),
        nn.GaussianBlur(3, sigma=1),
        nn.Normalize(0, 2.5),
        nn.History(8, stride=5, delay=1),
    )


def test_the_parkour_camera_over_a_floor(kernel):
    camera, state = (
        camera_of("parkour", on_carrier(FLOOR), "carrier", kernel=kernel.name).to(kernel.device),
        posed([(0, 0, 0.9)]),
    )
    image = run(camera, state)
    assert (~image["valid"]).sum() == 778
    close(image["depth"][0, 0, [8, 9, 18, 18, 35], [32, 32, 32, 63, 0]], [2.5, 2.359141, 1.775162, 1.757307, 1.218298])
    final = run(torchray.Pipeline(camera, *stages_of("parkour"), num_envs=1), state)["depth"]
    assert final.shape == (1, 8, 18, 32)
    close(final[0, :, [0, 9, 17], [0, 16, 31]], [0.703156, 0.569325, 0.487312])
    close(final.mean(), 0.583340)


def exact_depth(name, model, data, body):
    """Back faces are passed by casting again from just beyond them. Also returns how many pixels see the robot."""
    (width, height), fov, pos, (near, far) = CONFIGURATIONS[name].values()
    turn, geom, normal = np.zeros(9), np.zeros(1, np.int32), np.zeros(3)
    mujoco.mju_quat2Mat(turn, np.array(QUAT) / np.linalg.norm(QUAT))
    frame = data.xmat[body].reshape(3, 3)
    origin, turn, groups = (
        data.xpos[body] + frame @ pos,
        frame @ turn.reshape(3, 3),
        np.array([1, 1, 1, 0, 0, 0], np.uint8),
    )
    fx, fy = np.array([width, height]) / 2 / np.tan(np.radians(fov) / 2)
    depth, limbs = np.full((height, width), float(far)), 0
    for i, j in np.ndindex(height, width):
        ray = np.array([1, -(j + 0.5 - width / 2) / fx, -(i + 0.5 - height / 2) / fy])
        direction, start = turn @ ray / np.linalg.norm(ray), near
        for _ in range(7):
            t = mujoco.mj_ray(model, data, origin + start * direction, direction, groups, True, body, geom, normal)
            if t < 0 or start + t > far:
                break
            if normal @ direction < 0:
                depth[i, j], limbs = (start + t) / np.linalg.norm(ray), limbs + (model.geom_bodyid[geom[0]] > 0)
                break
            start += t + 1e-4
    return depth, limbs


def exact_frame(name, depth):
    if name == "parkour":
        weights = np.exp([-0.5, 0, -0.5]) / np.exp([-0.5, 0, -0.5]).sum()
        padded = np.pad(depth[18:, 16:-16], 1, mode="reflect")
        blurred = sum(weights[i] * weights[j] * padded[i : i + 18, j : j + 32] for i in range(3) for j in range(3))
        return blurred.clip(0, 2.5) / 2.5
    image = (depth.clip(0, 2) / 2)[2:-2, 2:-2]
    for size in (18, 32):
        centres = (np.arange(size) + 0.5) * len(image) / size - 0.5
        image = np.stack([np.interp(centres, np.arange(len(image)), column) for column in image.T])
    return image


@pytest.mark.parametrize("name", CONFIGURATIONS)
@pytest.mark.parametrize("robot", ["built-in", "g1"])
def test_pipelines_match_on_stairs_with_limbs_in_view_through_resets(device, name, robot, request):
    envs, steps, poses = 3, 60, 7
    w = workloads.load("parkour_depth", poses, seed=2, g1=request.getfixturevalue("g1") if robot == "g1" else None)
    body = w.model.body(w.sensor.body).id
    depths, limbs = zip(*(exact_depth(name, w.model, w.kinematics(pose), body) for pose in range(poses)), strict=True)
    assert sum(limbs) > 50
    frames = [exact_frame(name, depth) for depth in depths]
    scene = torchray.Scene.from_mujoco(w.model).select(groups=(0, 1, 2), exclude_bodies=[body])
    pipeline = torchray.Pipeline(camera_of(name, scene, body), *stages_of(name), num_envs=envs).to(device)
    rng, episodes, resets = np.random.default_rng(0), [[] for _ in range(envs)], {(9, 1), (10, 1), (41, 2)}
    for step in range(steps):
        chosen = rng.integers(poses, size=envs)
        state = posed(w.body_pos[chosen, 1:], w.body_quat[chosen, 1:])
        state["reset"] = torch.tensor([(step, env) in resets for env in range(envs)])
        output = run(pipeline, state)["depth"]
        for env, episode in enumerate(episodes):
            if state["reset"][env]:
                episode.clear()
            episode.append(frames[chosen[env]])
            ages = range(36, 0, -5) if name == "parkour" else [0]
            close(output[env], np.stack([episode[max(len(episode) - 1 - age, 0)] for age in ages]), 1e-4)
