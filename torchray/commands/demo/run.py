"""Physics, a depth pipeline and a policy, in a loop."""

import math
import time
from pathlib import Path

import numpy as np
import torch

from torchray import nn
from torchray.commands.demo import robot
from torchray.commands.demo.picture import picture
from torchray.commands.demo.world import DRAWN_GROUPS, Simulations, add_terrain, robot_spec, uncastable
from torchray.errors import TorchrayError, UnsupportedError
from torchray.pipeline.pipeline import Pipeline
from torchray.scene import Scene
from torchray.scene.mujoco_model import compile_model
from torchray.sensors.camera import DepthCamera
from torchray.sensors.lens import Pinhole
from torchray.sensors.mount import Mount
from torchray.viz import check_mount

MAX_DISTANCE = 3.0
PITCH = math.radians(40)
# On a mast behind the front legs, which it can then see.
QUADRUPED_CAMERA = (0.05, 0.0, 0.3)


def run(
    *,
    model_file: Path | None,
    body: str | None,
    pos: list[float] | None,
    envs: int,
    steps: int,
    device: str,
    output: Path,
) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise UnsupportedError("torch finds no CUDA device; use --device cpu")
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    spec = robot_spec(model_file)
    add_terrain(spec, rng)
    model = compile_model(spec)
    scene = Scene.from_mujoco(model)
    if body is None and model_file is not None:
        raise TorchrayError(
            f"--model needs --body, the camera's; the model has {', '.join(filter(None, scene.body_names))}"
        )
    body_id = scene.body_id(body or robot.TRUNK)
    left_out = uncastable(scene)
    if left_out:
        print(f"Leaving out {len(left_out)} SDF geoms or flexes, which torchray cannot cast.")
    drawn = scene.select(groups=DRAWN_GROUPS, exclude_geoms=left_out)
    seen = drawn.select(exclude_bodies=[body_id] if body_id else [])
    place = pos or (QUADRUPED_CAMERA if model_file is None else (0.1, 0.0, 0.3))
    mount = Mount(body_id, pos=place, quat=(math.cos(PITCH / 2), 0, math.sin(PITCH / 2), 0))
    lens = Pinhole.from_fov(width=96, height=64, horizontal_deg=90)
    camera = DepthCamera(seen, mount, lens, min_distance=0.05, max_distance=MAX_DISTANCE)
    stages = nn.Resize(16, 24), nn.GaussianBlur(3, sigma=1.0), nn.Normalize(0, MAX_DISTANCE), nn.History(4, stride=2)
    perception = Pipeline(camera, *stages, num_envs=envs).to(device)
    layers = torch.nn.Linear(math.prod(perception.shape), 64), torch.nn.ELU(), torch.nn.Linear(64, max(model.nu, 1))
    policy = torch.nn.Sequential(torch.nn.Flatten(), *layers, torch.nn.Tanh()).to(device)

    simulations = Simulations(model, body_id, envs, rng)
    print(f"{seen} in {envs} environments on {device}. The first run compiles the kernel, which takes a few seconds.")
    check_mount(perception, simulations.state().to(device))
    sensing, start = 0.0, time.perf_counter()
    with torch.inference_mode():
        for step in range(steps):
            state, before = simulations.state().to(device), time.perf_counter()
            observation = perception(state)["depth"]
            if device == "cuda":
                torch.cuda.synchronize()
            sensing += time.perf_counter() - before
            # The policy is untrained, so a trot keeps the built-in robot walking.
            gait = robot.trot(step * simulations.CONTROL_PERIOD) if model_file is None else 0.0
            simulations.step(gait + 0.1 * policy(observation)[:, : model.nu].cpu().numpy())
        elapsed = time.perf_counter() - start
    rate = steps * envs * lens.width * lens.height / sensing
    print(
        f"{steps} steps of {lens.width} x {lens.height} pixels took {elapsed:.1f} s, {sensing:.2f} s in the pipeline."
    )
    print(f"{rate / 1e6:.1f} million rays a second, stages included.")
    picture(perception, simulations.state().to(device), drawn).save(output)
    print(f"Wrote {output}: the robots, and their depth images, in which near is bright and far is dark.")
