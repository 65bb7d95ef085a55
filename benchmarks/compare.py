"""torchray beside its peers on the workloads: python -m benchmarks.compare --help"""

import argparse
import json
import sys
from collections.abc import Callable

import numpy as np
import torch

from benchmarks import casters, options, peers, workloads
from torchray.commands.bench import timing

TOLERANCE = 1e-3
REQUIRED_AGREEMENT = 0.9999
RAYCAST, SENSOR = "torchray RayCast", "torchray sensor"
ONE_THREAD = ", one thread"


def agreement(distance: np.ndarray, expected: np.ndarray) -> float:
    with np.errstate(invalid="ignore"):
        return float(((distance == expected) | (np.abs(distance - expected) <= TOLERANCE)).mean())


def on_threads(step: Callable[[], object], threads: int) -> Callable[[], object]:
    def limited() -> object:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        return step()

    return limited


def casters_for(w: workloads.Workload, args: argparse.Namespace) -> tuple[dict[str, casters.Caster], dict[str, str]]:
    """Those that can run, each on all threads and, if that matters, on one; and why the others cannot."""
    scene, running, skipped = casters.scene_of(w), {}, {}
    makers = {
        RAYCAST: lambda w, device: casters.with_torchray(w, device, scene),
        SENSOR: lambda w, device: casters.with_sensor(w, device, scene),
    }
    for label, make in (makers | ({} if args.alone else peers.PEERS)).items():
        threaded = args.device == "cpu" and args.threads > 1 and label in (RAYCAST, *peers.THREADED)
        for name, threads in {label: args.threads, **({label + ONE_THREAD: 1} if threaded else {})}.items():
            torch.set_num_threads(threads)
            try:
                caster = make(w, args.device)
                running[name] = caster._replace(step=on_threads(caster.step, threads))
            except peers.Unsuited as reason:
                skipped[label] = str(reason)
            except ModuleNotFoundError as error:
                skipped[label] = f'{error.name} is not installed: pip install -e ".[bench]"'
    return running, skipped


def compare(name: str, args: argparse.Namespace) -> dict:
    envs = args.envs or (256 if name == "height_scan" else 32)
    w = workloads.load(name, envs, args.seed, args.g1)
    expected = np.stack([w.reference(env)[0] for env in range(min(envs, args.checked_envs))])
    running, skipped = casters_for(w, args)
    agreed = dict.fromkeys(running, 1.0)

    def check(label: str) -> None:
        agreed[label] = min(agreed[label], agreement(running[label].distance()[: len(expected)], expected))

    steps = {label: caster.step for label, caster in running.items()}
    seconds = timing.seconds_per_step(steps, device=args.device, rounds=args.rounds, seconds=0.05, after_round=check)
    rates = {label: envs * expected.shape[1] / step / 1e6 for label, step in seconds.items()}
    peer = max((rate for label, rate in rates.items() if not label.startswith("torchray")), default=None)
    lead = peer and rates[RAYCAST] / peer
    return {"envs": envs, "mrays_per_second": rates, "agreement": agreed, "skipped": skipped, "lead": lead}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    add("--g1", type=options.existing, help="the Unitree G1's MJCF file (default: the built-in quadruped)")
    add("--envs", type=options.count, help="default: 32, and 256 for height_scan")
    add("--seed", type=int, default=0)
    add("--rounds", type=options.count, default=15)
    add("--threads", type=options.count, default=torch.get_num_threads())
    add("--checked-envs", type=options.count, default=256, help="every ray of this many is checked against mj_ray")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--alone", action="store_true", help="leave out the peers")
    add("--json", type=options.output, help="write the results here")
    args = parser.parse_args(argv)
    torch.set_num_threads(args.threads)
    report = {"version": timing.REPORT_VERSION, "machine": timing.machine(args.device)}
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
        if result["lead"]:
            print(f"  {result['lead']:.1f} times the fastest peer, with {result['envs']} environments")
    torch.set_num_threads(args.threads)
    if args.json:
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    ours = (result["agreement"][label] for result in results.values() for label in (RAYCAST, SENSOR))
    return int(min(ours) < REQUIRED_AGREEMENT)


if __name__ == "__main__":
    sys.exit(main())
