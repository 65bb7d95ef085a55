"""What a period, a crop and the stages cost on parkour_depth."""

import argparse

import numpy as np
import torch

import torchray
from benchmarks import casters, options, workloads
from torchray import nn
from torchray.commands.bench import timing

PERIOD = 4


def parkour_stages() -> list[torch.nn.Module]:
    return [
        nn.Crop(top=18, left=16, right=16),
        nn.GaussianBlur(3, sigma=1),
        nn.Normalize(0, 2.5),
        nn.History(8, stride=5, delay=1),
    ]


def step_times(w: workloads.Workload, device: str, rounds: int) -> dict[str, float]:
    envs, scene = len(w.qpos), casters.scene_of(w)
    camera, stages = casters.sensor_of(w, scene), parkour_stages()
    compiled = {
        "pipeline": torchray.Pipeline(camera, *stages, num_envs=envs),
        "pipeline, all pixels cast": torchray.Pipeline(camera, torch.nn.Identity(), *stages, num_envs=envs),
        "pipeline, crop only": torchray.Pipeline(camera, stages[0], num_envs=envs),
    }
    modules = {name: torch.compile(module.to(device), fullgraph=True) for name, module in compiled.items()}
    modules["camera, period 1"] = camera.to(device)
    # Staggered phases make every step cost the same.
    modules[f"camera, period {PERIOD}"] = casters.sensor_of(
        w, scene, num_envs=envs, period=PERIOD, phase=np.arange(envs) % PERIOD
    ).to(device)
    state = casters.state_of(w, device).select("body_pos", "body_quat")

    def cycle(module: torch.nn.Module) -> None:
        for _ in range(PERIOD):
            module(state.copy())

    steps = {name: lambda module=module: cycle(module) for name, module in modules.items()}
    with torch.inference_mode():
        return {
            name: seconds / PERIOD
            for name, seconds in timing.seconds_per_step(steps, device=device, rounds=rounds).items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    options.add_g1(parser)
    parser.add_argument("--envs", type=options.count, default=256)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=options.count, default=15)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    args = parser.parse_args()
    print(timing.machine(args.device), flush=True)
    times = step_times(workloads.load("parkour_depth", args.envs, args.seed, args.g1), args.device, args.rounds)
    for name, seconds in times.items():
        print(f"{name:28} {1e3 * seconds:7.2f} ms a step")
    period = times[f"camera, period {PERIOD}"] / times["camera, period 1"]
    print(f"a period of {PERIOD} costs {period:.0%} of a period of 1")
    cropped = times["pipeline"] / times["pipeline, all pixels cast"]
    print(f"the pipeline, which casts only its crop, costs {cropped:.0%} of the one with all pixels cast")
    print(f"the stages take {1 - times['pipeline, crop only'] / times['pipeline']:.0%} of the pipeline's step")


if __name__ == "__main__":
    main()
