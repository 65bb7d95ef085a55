"""The whole training step on parkour_depth, with 1% of the environments resetting at each step.

Under benchmarks/with-embree, Embree's bare cast is timed in the same run.
"""

import argparse
import json
import os
from itertools import cycle
from pathlib import Path

import torch

import torchray
from benchmarks import casters, options, workloads
from benchmarks.embree import embree_native
from torchray import nn
from torchray.commands.bench import timing

RESETTING = 0.01
ERRORS = torchray.Randomization(pos=0.01, rpy_deg=2, focal_length=0.02, principal_point=0.5)


def training_stages(max_distance: float) -> list[torch.nn.Module]:
    return [nn.d435(), nn.Latency((0, 2)), nn.GaussianBlur(3, sigma=1), nn.Normalize(0, max_distance), nn.History(8)]


@torch.inference_mode()
def step_times(w: workloads.Workload, rounds: int) -> dict[str, float]:
    envs, scene = len(w.qpos), casters.scene_of(w)
    camera = casters.sensor_of(w, scene, num_envs=envs, randomize=ERRORS)
    eager, compiled = (
        torchray.Pipeline(camera, *training_stages(w.sensor.max_distance), num_envs=envs) for _ in range(2)
    )
    modules = {
        "bare cast": casters.sensor_of(w, scene),
        "randomised camera": camera,
        "world points": casters.sensor_of(w, scene, outputs=["point"], frame="world"),
        "whole step, eager": eager,
        "whole step, compiled": torch.compile(compiled, fullgraph=True, dynamic=False),
    }
    state = casters.state_of(w).select("body_pos", "body_quat")
    states = cycle([state.copy().set("reset", torch.rand(envs) < RESETTING) for _ in range(64)])
    steps = {name: lambda module=module: module(next(states).copy()) for name, module in modules.items()}
    if os.environ.get("EMBREE_PEER"):
        steps["Embree"] = embree_native(w)[0]
    return timing.seconds_per_step(steps, rounds=rounds)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_g1(parser)
    parser.add_argument("--envs", type=options.count, nargs="+", default=[256, 4096])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=options.count, default=7)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args(argv)
    report = {"version": timing.REPORT_VERSION, "machine": timing.machine(), "seed": args.seed, "seconds": {}}
    print(report["machine"], flush=True)
    for envs in args.envs:
        times = report["seconds"][envs] = step_times(
            workloads.load("parkour_depth", envs, args.seed, args.g1), args.rounds
        )
        print(f"{envs:,} environments")
        for name, seconds in times.items():
            embree = f", {seconds / times['Embree']:.2f} of Embree's" if "Embree" in times else ""
            print(
                f"  {name:22} {1e3 * seconds:8.1f} ms, {seconds / times['bare cast']:.2f} of our cast{embree}",
                flush=True,
            )
    if args.json:
        args.json.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
