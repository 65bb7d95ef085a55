"""How time and memory grow, and how long a start takes."""

import argparse
import ctypes
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict

import torchray
from benchmarks import casters, options, workloads
from benchmarks.memory import resident
from benchmarks.pipeline import parkour_stages
from torchray.commands.bench import timing

FIRST_FRAME = """
import sys, time
start = time.perf_counter()
import mujoco, torch, torchray
from tensordict import TensorDict
from torchray.commands.demo.robot import quadruped
model = (mujoco.MjSpec.from_file(sys.argv[1]) if sys.argv[1] else quadruped(detail=87)).compile()
data = mujoco.MjData(model)
backend = torchray.backends.create("mujoco", data=data)
lens = torchray.Pinhole.from_fov(width=64, height=36, horizontal_deg=90)
camera = torchray.DepthCamera(backend.scene.select(groups=[2]), torchray.Mount(1), lens, max_distance=2.5)
assert camera(backend.poses())["valid"].any()
print(time.perf_counter() - start)
"""
DOWNWARD = torchray.Mount(1, quat=(0.92, 0, 0.38, 0))


def ratio(small, large, rounds: int) -> float:
    seconds = timing.seconds_per_step({"small": small, "large": large}, rounds=rounds, seconds=0.05)
    return seconds["large"] / seconds["small"]


def more_environments(name: str, args: argparse.Namespace) -> float:
    w = workloads.load(name, 640, args.seed, args.g1)
    cast, state = casters.raycast_of(w), casters.state_of(w)
    # The tenths in turn, so that both sides cast the same rays.
    tenths = [part.clone() for part in state.chunk(10)]
    return 10 * ratio(lambda: [cast(part) for part in tenths], lambda: cast(state), args.rounds)


def more_rays(args: argparse.Namespace) -> float:
    w = workloads.load("parkour_depth", 64, args.seed, args.g1)
    scene, state = casters.scene_of(w), casters.state_of(w)
    mount = torchray.Mount(w.sensor.body, pos=w.sensor.origins[0], quat=DOWNWARD.quat.tolist())
    lenses = (torchray.Pinhole.from_fov(width=x, height=y, horizontal_deg=90) for x, y in ((64, 36), (192, 120)))
    small, large = (torchray.DepthCamera(scene, mount, lens, min_distance=0.1, max_distance=2.5) for lens in lenses)
    return ratio(lambda: small(state), lambda: large(state), args.rounds)


def boxes(side: float, rng: np.random.Generator) -> torchray.Scene:
    count = round(side**2 / 2)
    pos = rng.uniform(-0.5, 0.5, (count, 3)) * (side, side, 0)
    size = rng.uniform(0.1, 0.6, (count, 3))
    return torchray.Scene.from_arrays(["box"] * count, size=size, pos=pos, body_names=["world", "carrier"])


def hills(side: float, rng: np.random.Generator) -> torchray.Scene:
    n = round(side / 0.25) + 1
    x, y = np.meshgrid(*[np.linspace(-side / 2, side / 2, n)] * 2)
    z = 0.3 * np.sin(0.7 * x) * np.cos(0.5 * y) + rng.uniform(-0.03, 0.03, x.shape)
    a = (np.arange(n - 1)[:, None] * n + np.arange(n - 1)).ravel()
    faces = np.stack([a, a + 1, a + n + 1, a, a + n + 1, a + n], 1).reshape(-1, 3)
    mesh = torchray.Mesh(np.stack([x, y, z], -1).reshape(-1, 3), faces)
    return torchray.Scene.from_arrays([mesh], body_names=["world", "carrier"])


def more_ground(make, args: argparse.Namespace) -> dict[str, float]:
    """3,200 boxes or 204,800 triangles on 80 x 80 m, then ten times both. The sensors spread over all of it."""
    rng, envs, steps = np.random.default_rng(args.seed), 256, {"camera": [], "LiDAR": []}
    lens = torchray.Pinhole.from_fov(width=64, height=36, horizontal_deg=90)
    for side in (80, 80 * 10**0.5):
        scene, yaw = make(side, rng), rng.uniform(0, np.pi, (envs, 2, 1))
        pos = rng.uniform(-0.4, 0.4, (envs, 2, 3)) * (side, side, 0) + (0, 0, 1.2)
        quat = np.concatenate([np.cos(yaw), 0 * yaw, 0 * yaw, np.sin(yaw)], -1)
        state = TensorDict(body_pos=pos, body_quat=quat, batch_size=[envs]).float()
        camera = torchray.DepthCamera(scene, DOWNWARD, lens, max_distance=2.5)
        lidar = torchray.Lidar(scene, torchray.Mount(1), torchray.patterns.vlp16(columns=512), max_distance=30)
        for runs, sensor in zip(steps.values(), (camera, lidar), strict=True):
            runs.append(lambda sensor=sensor, state=state: sensor(state.copy()))
    return {name: ratio(*runs, args.rounds) for name, runs in steps.items()}


def working_megabytes(args: argparse.Namespace, envs: int = 4096) -> dict[str, float]:
    """The peak of a step, over a process that has the trees and has cast for one."""
    w = workloads.load("parkour_depth", envs, args.seed, args.g1)
    camera, state = casters.sensor_of(w), casters.state_of(w).select("body_pos", "body_quat")
    camera(state[:1].clone())
    found = {"trees": sum(tensor.nbytes for tensor in camera.world.geometry) / 1e6}
    makers = {"camera": lambda: camera, "pipeline": lambda: torchray.Pipeline(camera, *parkour_stages(), num_envs=envs)}
    for name, make in makers.items():
        ctypes.CDLL(None).malloc_trim(0)  # or the step would reuse memory that counts as resident already
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        before, module = resident(), make()
        outputs = module(state.copy()).select(*module.out_keys)
        held = [getattr(part, name) for part in module.modules() for name in getattr(part, "held", ())]
        kept = sum(tensor.nbytes for tensor in (*outputs.values(), *held))
        found[name] = (resident("VmHWM") - before - kept) / 1e6
        del outputs, module, held
    return found


def first_frame_seconds(args: argparse.Namespace) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        command, env = [sys.executable, "-c", FIRST_FRAME, str(args.g1 or "")], os.environ | {"WARP_CACHE_PATH": cache}
        cold, *warm = (float(subprocess.check_output(command, env=env)) for _ in range(4))
        return {"cold cache": cold, "warm cache": statistics.median(warm)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    options.add_g1(parser)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=options.count, default=11)
    parser.add_argument("--json", type=options.output, help="write the results here")
    args = parser.parse_args()
    measures = {
        "seconds from import to the first frame": lambda: first_frame_seconds(args),
        "MB beyond outputs and history": lambda: working_megabytes(args),
        "time for ten times the environments": lambda: {
            name: more_environments(name, args) for name in workloads.NAMES
        },
        "time for ten times the rays": lambda: {"camera": more_rays(args)},
        "time for ten times the boxes and area": lambda: more_ground(boxes, args),
        "time for ten times the triangles and area": lambda: more_ground(hills, args),
    }
    report = {"version": timing.REPORT_VERSION, "machine": timing.machine(), "seed": args.seed}
    print(report, flush=True)
    for number, (name, measure) in enumerate(measures.items(), 1):
        print(f"[{number}/{len(measures)}] {name}", flush=True)
        with torch.inference_mode():
            report[name] = measure()
        print(*(f"  {label:16} {value:6.2f}" for label, value in report[name].items()), sep="\n", flush=True)
    if args.json:
        args.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
