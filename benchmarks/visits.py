"""The steps that a warp takes on each workload, and the lanes that they serve: python -m benchmarks.visits --help

It runs the CUDA kernel itself, on the GPU or else in Triton's interpreter, on a sample of warps.
"""

import argparse
import json
import os
import sys

import numpy as np
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from benchmarks import casters, options, workloads
from torchray_kernels.query import Geometry, Hits, Poses, Rays
from torchray_kernels.triton.launch import ray_order, trace
from torchray_kernels.triton.plan import DEFAULT, STEPS, Plan, using

WARP = 32
# Rays are ordered as they would be in a call of this size.
ENVS = 4096
# Changes to the default plan.
VARIANTS = {
    "default": {},
    "as given": {"order": "given"},
    "sorted": {"order": "sorted"},
    "tiles of 2 rows": {"tile_rows": 2},
    "geoms by lanes": {"geoms": "lanes"},
    "one surface at a time": {"surfaces": "lanes"},
    "surfaces by packet": {"surfaces": "packet"},
    "patience 2": {"patience": 2},
}
# Rounded from the machine code for sm_90, with each step's share of the loop around it. A primitive takes 85 to 170.
INSTRUCTIONS = {
    "rays": 270,
    "beam": 130,
    "beam_test": 70,
    "slot": 65,
    "node": 340,
    "primitive": 110,
    "queue": 95,
    "turn": 110,
    "block": 560,
    "patch": 490,
}


def order_of(w: workloads.Workload, plan: Plan, device: torch.device) -> np.ndarray:
    """Which of the sensor's rays each lane takes."""
    s = w.sensor
    pattern = (torch.from_numpy(part).float()[None].to(device) for part in (s.origins, s.directions))
    rays = Rays(*pattern, s.min_distance, s.max_distance, columns=s.image[1])
    order = ray_order(rays, ENVS, plan)
    return np.arange(len(s.origins)) if order is None else order.cpu().numpy()


def count(w: workloads.Workload, geometry: Geometry, variant: str, seed: int) -> dict:
    """One warp of each environment: the one that holds a ray drawn at random, the same ray for every variant."""
    plan, device = DEFAULT._replace(**VARIANTS[variant]), geometry.geoms.device
    envs, rays, _ = w.origins.shape
    order = order_of(w, plan, device)
    # One ray from each of as many equal parts of the pattern as there are environments.
    drawn = ((np.arange(envs) + np.random.default_rng(seed).random(envs)) * rays / envs).astype(int)
    places = np.argsort(order)[drawn, None] // WARP * WARP + np.arange(WARP)
    lanes = order[np.minimum(places, rays - 1), None]
    origins, directions = (np.take_along_axis(part, lanes, 1) for part in (w.origins, w.directions))
    directions[places >= rays] = 0
    tensors = [torch.from_numpy(part).to(device) for part in (origins, directions, w.body_pos, w.body_quat)]
    counts = torch.zeros(len(STEPS), 2, dtype=torch.int64, device=device)
    hits = Hits(torch.empty(envs, WARP, device=device))
    with using(plan._replace(counts=counts)):
        trace(geometry, Rays(*tensors[:2], w.sensor.min_distance, w.sensor.max_distance), Poses(*tensors[2:]), hits)
    return summary(*(dict(zip(STEPS, column, strict=True)) for column in (counts.T / envs).tolist()))


def summary(steps: dict[str, float], lanes: dict[str, float]) -> dict:
    """Per warp. A node is opened by one beam test or by one step of the lanes, and a leaf has eight triangles."""
    tests = ("slot", "node", "primitive", "block", "patch")
    paid = sum(steps[name] * INSTRUCTIONS[name] for name in tests)
    return {
        "nodes": steps["beam_test"] + steps["node"],
        "slots": steps["slot"],
        "primitives": steps["primitive"],
        "triangles": 8 * (steps["block"] + steps["patch"]),
        "lanes_in_use": sum(lanes[name] * INSTRUCTIONS[name] for name in tests) / (WARP * paid) if paid else 0.0,
        "instructions": sum(steps[name] * INSTRUCTIONS[name] for name in STEPS),
        "steps": steps,
        "lanes": lanes,
    }


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument(
        "--g1", type=options.existing, help="the Unitree G1's MJCF file (default: the built-in quadruped)"
    )
    parser.add_argument(
        "--warps", type=options.count, default=32, help="how many to sample, each from another environment"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=options.output, help="write the results here")
    args = parser.parse_args(argv)
    report = {"version": 1, "robot": "G1" if args.g1 else "built-in", "seed": args.seed, "warps": args.warps}
    print("| workload | variant | nodes | slots | primitives | triangles | lanes in use | instructions |")
    print("|---|---|---|---|---|---|---|---|")
    row = "{nodes:.1f} | {slots:.1f} | {primitives:.1f} | {triangles:.0f} | {lanes_in_use:.0%} | {instructions:,.0f} |"
    for name in args.workloads:
        w = workloads.load(name, args.warps, args.seed, args.g1)
        geometry = casters.scene_of(w).geometry("cuda" if torch.cuda.is_available() else "cpu")
        for variant in args.variants:
            result = count(w, geometry, variant, args.seed)
            report.setdefault("workloads", {}).setdefault(name, {})[variant] = result
            print(f"| `{name}` | {variant} | {row.format(**result)}", flush=True)
    if args.json:
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
