"""torchray beside its peers on the six workloads: python -m benchmarks.compare --help"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

from benchmarks import casters, timing, workloads

TOLERANCE = 1e-3
REQUIRED_AGREEMENT = 0.9999


def agreement(distance: np.ndarray, expected: np.ndarray) -> float:
    with np.errstate(invalid="ignore"):
        return float(((distance == expected) | (np.abs(distance - expected) <= TOLERANCE)).mean())


def compare(name: str, args: argparse.Namespace) -> dict:
    envs = args.envs or (256 if name == "height_scan" else 32)
    w = workloads.load(name, envs, args.seed, args.g1)
    checked = range(min(envs, args.checked_envs))
    expected = np.stack([w.reference(env)[0] for env in checked])
    running, skipped = {}, {}
    for label, make in {"torchray": casters.with_torchray, **({} if args.alone else casters.PEERS)}.items():
        try:
            running[label] = make(w, args.device)
        except casters.Unsuited as reason:
            skipped[label] = str(reason)
        except ModuleNotFoundError as error:
            skipped[label] = f'{error.name} is not installed: pip install -e ".[bench]"'
    agreed = dict.fromkeys(running, 1.0)

    def check(label: str) -> None:
        agreed[label] = min(agreed[label], agreement(running[label].distance()[: len(checked)], expected))

    steps = {label: caster.step for label, caster in running.items()}
    seconds = timing.seconds_per_step(steps, device=args.device, rounds=args.rounds, after_round=check)
    rates = {label: envs * expected.shape[1] / step / 1e6 for label, step in seconds.items()}
    peer = max((rate for label, rate in rates.items() if label != "torchray"), default=None)
    lead = peer and rates["torchray"] / peer
    return {"envs": envs, "mrays_per_second": rates, "agreement": agreed, "skipped": skipped, "lead": lead}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    parser.add_argument("--g1", type=Path, help="the Unitree G1's MJCF file (default: the built-in quadruped)")
    parser.add_argument("--envs", type=int, help="default: 32, and 256 for height_scan")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--checked-envs", type=int, default=256, help="every ray of this many is checked against mj_ray"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    parser.add_argument("--json", type=Path, help="write the results here")
    args = parser.parse_args(argv)
    if args.g1 and not args.g1.is_file():
        parser.error(f"there is no file {args.g1}")
    report = {"machine": timing.machine(args.device), "robot": "G1" if args.g1 else "built-in", "seed": args.seed}
    print(report, flush=True)
    results = report["workloads"] = {}
    for name in args.workloads:
        result = results[name] = compare(name, args)
        print(f"\n{name}, {result['envs']} environments" + (f": {result['lead']:.1f}x" if result["lead"] else ""))
        for label, rate in result["mrays_per_second"].items():
            print(f"  {label:12} {rate:8.2f} Mrays/s, {result['agreement'][label]:9.4%} agree with mj_ray", flush=True)
        for label, reason in result["skipped"].items():
            print(f"  {label:12} skipped: {reason}", flush=True)
    if args.json:
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    return int(any(result["agreement"]["torchray"] < REQUIRED_AGREEMENT for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
