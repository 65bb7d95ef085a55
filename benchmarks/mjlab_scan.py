"""mjlab's ray sensors and torchray's, in its rough-terrain Go1 task: python -m benchmarks.mjlab_scan"""

import argparse
import contextlib
import io
import json
from importlib import metadata

import torch
from mjlab.envs import ManagerBasedRlEnv, mdp
from mjlab.tasks.registry import load_env_cfg

import torchray
from benchmarks.options import count
from torchray.commands.bench.timing import machine, seconds_per_step
from torchray.integrations.mjlab import TorchraySensorCfg, observation, replace_ray_sensors

SCAN = "terrain_scan"
REPLACED, OURS = "replace_ray_sensors: terrain and feet", "two HeightScans: terrain and feet"


def height_scan(scene: torchray.Scene, num_envs: int) -> torchray.HeightScan:
    grid = torchray.patterns.grid(size=(1.6, 1.0), resolution=0.1)
    return torchray.HeightScan(scene.select(groups=[0]), torchray.Mount("robot/trunk"), grid, max_distance=5)


def both_scans(scene: torchray.Scene, num_envs: int) -> torchray.Pipeline:
    """The rays of the task's two sensors."""
    sites = [torchray.Mount.from_site(f"robot/{foot}") for foot in ("FR", "FL", "RR", "RL")]
    cross = [(0, 0), (0.04, 0), (0, 0.04), (-0.04, 0), (0, -0.04)]
    feet = torchray.HeightScan(scene.select(groups=[0]), sites, cross, max_distance=1, keys={"height": "feet"})
    return torchray.Pipeline([height_scan(scene, num_envs), feet], num_envs=num_envs)


def go1(envs: int, device: str, *, replaced: bool) -> ManagerBasedRlEnv:
    cfg = load_env_cfg("Mjlab-Velocity-Rough-Unitree-Go1")
    cfg.seed, cfg.scene.num_envs, cfg.scene.terrain.terrain_generator.seed = 0, envs, 0
    if replaced:
        replace_ray_sensors(cfg)
        cfg.scene.sensors += (TorchraySensorCfg("terrain", height_scan), TorchraySensorCfg("both", both_scans))
    with contextlib.redirect_stdout(io.StringIO()):
        env = ManagerBasedRlEnv(cfg, "cuda:0" if device == "cuda" else device)
        env.reset(seed=0)
    return env


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=count, default=256)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    built_in, replaced = (go1(options.envs, options.device, replaced=flag) for flag in (False, True))

    def sensed(env: ManagerBasedRlEnv) -> torch.Tensor:
        """Both of the task's sensors, and mjlab's refit if it has a tree."""
        env.sim.sense()
        return mdp.height_scan(env, SCAN)

    def scanned(name: str) -> torch.Tensor:
        replaced.scene[name].update(0.0)
        return observation(replaced, sensor_name=name)

    steps = {
        "mjlab: terrain and feet": lambda: sensed(built_in),
        REPLACED: lambda: sensed(replaced),
        OURS: lambda: scanned("both"),
        "HeightScan: terrain": lambda: scanned("terrain"),
    }
    expected = sensed(built_in)
    errors = {name: (step() - expected).abs() for name, step in steps.items()}
    seconds = seconds_per_step(steps, device=options.device)
    print(json.dumps(machine(options.device) | {"mjlab": metadata.version("mjlab")}))
    print(f"{options.envs} environments, {built_in.sim.mj_model.ngeom} geoms, {expected.numel()} heights")
    print("| sensors | ms a step | heights more than 0.1 mm from mjlab's |\n|---|---|---|")
    for name, error in errors.items():
        print(f"| {name} | {1e3 * seconds[name]:.2f} | {int((error > 1e-4).sum())} |")
    print(f"replace_ray_sensors takes {seconds[REPLACED] / seconds[OURS]:.2f} times as long as ours on the same rays")


if __name__ == "__main__":
    main()
