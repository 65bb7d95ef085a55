"""torchray beside its peers on the workloads."""

import argparse
import json
import os
import sys

import numpy as np
import torch

from benchmarks import casters, options, peers, workloads
from torchray.commands.bench import timing

TOLERANCE = 1e-3
REQUIRED_AGREEMENT = 0.9999
ENVS = {"height_scan": 1024, "closeup_depth": 8}
RAYCAST, SENSOR = "torchray RayCast", "torchray sensor"


def agreement(distance: np.ndarray, expected: np.ndarray) -> float:
    with np.errstate(invalid="ignore"):
        return float(((distance == expected) | (np.abs(distance - expected) <= TOLERANCE)).mean())


def casters_for(w: workloads.Workload, args: argparse.Namespace) -> tuple[dict[str, casters.Caster], dict[str, str]]:
    """Those that can run, and why the others cannot."""
    scene, running, skipped = casters.scene_of(w), {}, {}
    makers = {
        RAYCAST: lambda w, device: casters.with_torchray(w, device, scene),
        SENSOR: lambda w, device: casters.with_sensor(w, device, scene),
    }
    for label, make in (makers | {label: peers.PEERS[label] for label in args.peers}).items():
        try:
            running[label] = make(w, args.device)
        except peers.Unsuited as reason:
            skipped[label] = str(reason)
        except ModuleNotFoundError as error:
            skipped[label] = f'{error.name} is not installed: pip install -e ".[bench]"'
    return running, skipped


def compare(name: str, args: argparse.Namespace) -> dict:
    envs = args.envs or ENVS.get(name, 64)
    w = workloads.load(name, envs, args.seed, args.g1)
    expected = np.stack([w.reference(env)[0] for env in range(min(envs, args.checked_envs))])
    running, skipped = casters_for(w, args)
    agreed = dict.fromkeys(running, 1.0)

    def check(label: str) -> None:
        agreed[label] = min(agreed[label], agreement(running[label].distance()[: len(expected)], expected))

    steps = {label: caster.step for label, caster in running.items()}
    seconds = timing.seconds_per_step(steps, device=args.device, rounds=args.rounds, seconds=0.05, after_round=check)
    rates = {label: envs * expected.shape[1] / step / 1e6 for label, step in seconds.items()}
    leads = {
        key: rates[SENSOR] / max(found) if (found := [rates[label] for label in labels if label in rates]) else None
        for key, labels in (("lead", peers.PEERS), ("lead_over_simulators", peers.SHIPPED))
    }
    return {"envs": envs, "mrays_per_second": rates, "agreement": agreed, "skipped": skipped, **leads}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    options.add_g1(parser)
    add("--envs", type=options.count, help="default: 64, but 1,024 for height_scan and 8 for closeup_depth")
    add("--seed", type=int, default=0)
    add("--rounds", type=options.count, default=15)
    add("--threads", type=options.count, default=torch.get_num_threads())
    add("--checked-envs", type=options.count, default=8, help="every ray of this many is checked against mj_ray")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--peers", nargs="*", choices=list(peers.PEERS), default=list(peers.PEERS), help="default: all")
    add("--json", type=options.output, help="write the results here")
    args = parser.parse_args(argv)
    torch.set_num_threads(args.threads)
    report = {"version": timing.REPORT_VERSION, "machine": timing.machine(args.device)}
    if march := os.environ.get("MARCH"):
        import warp

        warp.config.cpu_compiler_flags = f"-target-cpu {march}"
        report["machine"]["vectors"] = march
    report |= {"robot": "G1" if args.g1 else "built-in", "seed": args.seed}
    print(report, flush=True)
    results = report["workloads"] = {}
    for number, name in enumerate(args.workloads, 1):
        print(f"\n[{number}/{len(args.workloads)}] {name}", flush=True)
        result = results[name] = compare(name, args)
        for label, rate in result["mrays_per_second"].items():
            print(f"  {label:30} {rate:8.2f} Mrays/s, {result['agreement'][label]:9.4%} agree with mj_ray")
        for label, reason in result["skipped"].items():
            print(f"  {label:30} skipped: {reason}")
        for key, rival in (("lead", "peer"), ("lead_over_simulators", "that a simulator ships")):
            if result[key]:
                print(f"  The sensor is {result[key]:.1f} times as fast as the fastest {rival}")
    if args.json:
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    ours = (result["agreement"][label] for result in results.values() for label in (RAYCAST, SENSOR))
    return int(min(ours) < REQUIRED_AGREEMENT)


if __name__ == "__main__":
    sys.exit(main())
