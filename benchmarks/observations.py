"""What clouds, voxel grids and elevation maps add to a cast.

It exits with 1 if one of them misses its target.
"""

import argparse
import sys
from collections.abc import Callable

import numpy as np
import torch

import torchray
from benchmarks import casters, memory, options, workloads
from torchray import nn, patterns
from torchray.commands.bench import timing

SAMPLED = 512
# The usual loop takes as long for each environment of a large batch, or longer, so it is timed on this many.
LOOPED = 64
FASTER_THAN_THE_LOOP = 10
GRID = (-0.8, -0.8, -1.2), (0.8, 0.8, 0.8)


def sensors_of(w: workloads.Workload) -> dict[str, list]:
    """On stairs. The cameras and the LiDARs of the grid see the robot's limbs; those of the map must not."""
    body, head, scene = w.sensor.body, w.sensor.origins[0], casters.scene_of(w)
    terrain, limits = scene.select(groups=[0]), {"min_distance": 0.1, "max_distance": 2.5}
    lens = torchray.Pinhole.from_fov(width=64, height=64, horizontal_deg=70)
    azimuth, elevation = np.meshgrid(np.linspace(np.pi, -np.pi, 128, endpoint=False), np.linspace(1.5, 0, 128))
    dome = patterns.Beams(azimuth, elevation)
    spinning = patterns.Beams(*np.meshgrid(azimuth[0, 0] - np.arange(256) * np.pi / 128, np.linspace(0.1, -0.9, 32)))
    return {
        "cloud": [
            torchray.DepthCamera(scene, torchray.Mount(body, pos=head, rpy_deg=(0, 50, yaw)), lens, **limits)
            for yaw in (-40, 0, 40)
        ],
        "grid": [
            torchray.Lidar(
                scene, torchray.Mount(body, pos=(0.15 * way, 0, 0.2), rpy_deg=(0, 90 * way, 0)), dome, **limits
            )
            for way in (1, -1)
        ],
        "map": [
            torchray.Lidar(terrain, torchray.Mount(body, pos=head), spinning, max_distance=30),
            casters.sensor_of(w, terrain),
        ],
    }


def stages_of(body: str | int) -> dict[str, tuple[str, list[torch.nn.Module]]]:
    """By name, each observation's sensors and stages."""
    scan = patterns.grid(size=(1.6, 1.0), resolution=0.1)
    return {
        "farthest points": ("cloud", [nn.Points(frame=body), nn.SamplePoints(SAMPLED)]),
        "points by voxel": ("cloud", [nn.Points(frame=body), nn.SamplePoints(SAMPLED, "voxel")]),
        "voxel grid": ("grid", [nn.Points(frame=body), nn.Voxels(*GRID, size=0.05, dropout=0.02)]),
        "elevation map": ("map", [nn.ElevationMap(scan, frame=body, drift=0.01, yaw_drift_deg=0.5)]),
    }


def usual_loop(points: torch.Tensor, count: int) -> torch.Tensor:
    rows, gaps = torch.arange(len(points), device=points.device), torch.full_like(points[..., 0], torch.inf)
    chosen = [torch.zeros_like(rows)]
    for _ in range(count - 1):
        gaps = torch.minimum(gaps, (points - points[rows, chosen[-1], None]).square().sum(-1))
        chosen.append(gaps.argmax(1))
    return points[rows[:, None], torch.stack(chosen, 1)]


def stepper(modules: list[torch.nn.Module], w: workloads.Workload, device: str) -> Callable[[], None]:
    """The robots sway by a cell or so a step, so that maps scroll, and 1% of them reset."""
    modules, state = [module.to(device) for module in modules], casters.state_of(w, device)
    states = [state.select("body_pos", "body_quat").clone() for _ in range(2)]
    states[1]["body_pos"][..., :2] += 0.03

    @torch.inference_mode()
    def step() -> None:
        states.reverse()
        states[0]["reset"] = torch.rand(len(state), device=device) < 0.01
        for module in modules:
            module(states[0].copy())

    return step


def measure(w: workloads.Workload, device: str, rounds: int) -> bool:
    envs, sensors, met = len(w.qpos), sensors_of(w), True
    for name, (kind, stages) in stages_of(w.sensor.body).items():
        pipeline = torchray.Pipeline(sensors[kind], *stages, num_envs=envs)
        steps = {"cast": stepper(sensors[kind], w, device), "whole": stepper([pipeline], w, device)}
        times = timing.seconds_per_step(steps, device=device, rounds=rounds)
        added = times["whole"] - times["cast"]
        line = f"{envs:5} environments, {name:15}: cast {1e3 * times['cast']:8.1f} ms, and {1e3 * added:8.1f} ms more"
        line += f", or {added / times['cast']:.2f} casts"
        if name == "farthest points":
            whole = torchray.Pipeline(sensors[kind], stages[0], num_envs=min(envs, LOOPED)).to(device)
            points = whole(casters.state_of(w, device)[:LOOPED])["point"]
            points = points.contiguous() if device == "cpu" else points.repeat(-(-envs // LOOPED), 1, 1)[:envs]
            loop = {"loop": lambda points=points: usual_loop(points, SAMPLED)}
            lead = timing.seconds_per_step(loop, device=device, rounds=1)["loop"] * envs / len(points) / added
            line, met = f"{line}; {lead:.0f} times as fast as the usual loop", met and lead >= FASTER_THAN_THE_LOOP
        else:
            met = met and added <= times["cast"]
        print(line, flush=True)
    return met


def memory_is_flat(w: workloads.Workload, device: str, steps: int) -> bool:
    sensors, observations = sensors_of(w), stages_of(w.sensor.body).values()
    pipelines = [torchray.Pipeline(sensors[kind], *stages, num_envs=len(w.qpos)) for kind, stages in observations]
    step, readings = stepper(pipelines, w, device), []
    for tenth in range(1, 11):
        for _ in range(steps // 10):
            step()
        readings.append(memory.in_use(device))
        print(f"after {tenth * (steps // 10):6} steps of all four: {readings[-1] / 2**20:.1f} MiB", flush=True)
    return max(readings) - readings[0] <= memory.FLAT_WITHIN


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    options.add_g1(parser)
    parser.add_argument("--envs", type=options.count, nargs="+", default=[256, 4096])
    parser.add_argument("--rounds", type=options.count, default=5)
    parser.add_argument("--steps", type=int, default=10_000, help="over which memory is watched, with 2 environments")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    args = parser.parse_args()
    print(timing.machine(args.device), flush=True)
    met = (
        [memory_is_flat(workloads.load("parkour_depth", 2, g1=args.g1), args.device, args.steps)] if args.steps else []
    )
    met += [measure(workloads.load("parkour_depth", envs, g1=args.g1), args.device, args.rounds) for envs in args.envs]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
