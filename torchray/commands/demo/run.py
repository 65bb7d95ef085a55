"""Physics, and the whole training step from poses to actions, in a loop."""

import math
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from torchray import nn
from torchray.commands.demo import robot
from torchray.commands.demo.files import Sources
from torchray.commands.demo.picture import picture
from torchray.commands.demo.world import (
    DRAWN_GROUPS,
    GEOM,
    LANES,
    Simulations,
    add_geom,
    add_terrain,
    robot_spec,
    uncastable,
)
from torchray.errors import TorchrayError, UnsupportedError
from torchray.pipeline.pipeline import Pipeline
from torchray.scene import Scene
from torchray.scene.mujoco_model import LAST_GROUP, compile_model
from torchray.sensors.camera import DepthCamera
from torchray.sensors.lens import Pinhole
from torchray.sensors.mount import Mount
from torchray.sensors.randomization import Randomization
from torchray.viz import check_mount

MAX_DISTANCE = 3.0
PITCH_DEG = 40
ERRORS = Randomization(pos=0.005, rpy_deg=2, focal_length=0.02, principal_point=0.5)
# On a mast behind the front legs, which it can then see.
QUADRUPED_CAMERA = (0.05, 0.0, 0.3)


def run(
    *,
    body: str | None,
    pos: list[float] | None,
    envs: int,
    steps: int,
    device: str,
    eager: bool,
    output: Path,
    **files: Any,
) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise UnsupportedError("torch finds no CUDA device; use --device cpu")
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    sources = Sources.of(files)
    spec, model_file = robot_spec(sources), sources.model
    if sources.scene is None:
        add_terrain(spec, rng)
    else:  # the robot walks on this, which is not drawn
        add_geom(spec.worldbody, type=GEOM.mjGEOM_PLANE, size=[0, 0, 1], group=LAST_GROUP)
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
    mount = Mount(body_id, pos=place, rpy_deg=(0, PITCH_DEG, 0))
    lens = Pinhole.from_fov(width=96, height=64, horizontal_deg=90)
    camera = DepthCamera(
        seen, mount, lens, min_distance=0.05, max_distance=MAX_DISTANCE, num_envs=envs, randomize=ERRORS
    )
    stages = nn.d435(), nn.Latency((0, 2)), nn.GaussianBlur(3, sigma=1.0), nn.Normalize(0, MAX_DISTANCE), nn.History(8)
    perception = Pipeline(camera, *stages, num_envs=envs).to(device)
    layers = torch.nn.Linear(math.prod(perception.shape), 64), torch.nn.ELU(), torch.nn.Linear(64, max(model.nu, 1))
    policy = torch.nn.Sequential(torch.nn.Flatten(), *layers, torch.nn.Tanh()).to(device)

    def act(state: TensorDictBase) -> torch.Tensor:
        return policy(perception(state)["depth"])  # type: ignore[no-any-return]

    if not eager and not any(map(shutil.which, ("g++", "clang++", "cl"))):
        print("torch.compile needs a C++ compiler and finds none, so the step runs eagerly.")
        eager = True
    step = act if eager else torch.compile(act, fullgraph=True)
    simulations = Simulations(model, body_id, envs, rng, 1 if sources.scene else len(LANES))
    print(f"{seen} in {envs} environments on {device}. The first run compiles, which can take a minute.", flush=True)
    check_mount(perception, simulations.state().to(device))
    with torch.inference_mode():
        step(simulations.state().to(device))
        perception.reset()
        acting, start = 0.0, time.perf_counter()
        for number in range(steps):
            state, before = simulations.state().to(device), time.perf_counter()
            actions = step(state)[:, : model.nu].cpu().numpy()
            acting += time.perf_counter() - before
            # The policy is untrained, so a trot keeps the built-in robot walking.
            gait = robot.trot(number * simulations.CONTROL_PERIOD) if model_file is None else 0.0
            simulations.step(gait + 0.1 * actions)
        elapsed = time.perf_counter() - start
    print(f"{steps} steps of {lens.width} x {lens.height} pixels took {elapsed:.1f} s, {acting:.2f} s without physics.")
    print(
        f"{steps * envs * lens.width * lens.height / acting / 1e6:.1f} million rays a second, with a randomised "
        f"camera, noise, latency, blur, history and policy, {'eagerly' if eager else 'in one compiled graph'}."
    )
    picture(perception, simulations.state().to(device), drawn).save(output)
    print(f"Wrote {output}: the robots, and their depth images, in which near is bright and far is dark.")
