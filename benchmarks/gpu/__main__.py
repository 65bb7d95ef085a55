"""Compiles, checks, times and tunes the CUDA path, within eight minutes on 16 cores.

Without a GPU it rehearses all that on the compiled kernels in an emulator, and the times mean nothing.
"""

import argparse
import itertools
import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import options
from benchmarks.gpu import ROOT, goals, jobs
from torchray.commands.bench import timing

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The tests that say most about a new GPU, which run first.
TELLING = ("geometry_cases", "triton", "graphs", "random_scenes", "precision", "worlds", "sensor_inputs", "ops", "time")
SETTINGS = ("g1", "envs", "checked_envs", "seed", "no_compile")


class Phase(NamedTuple):
    ends: float  # by this share of the time; what it leaves over goes to the next
    jobs: dict[str, list[str]]


def test_files() -> list[str]:
    sources = {path.stem.removeprefix("test_"): path.read_bytes() for path in sorted(ROOT.glob("tests/test_*.py"))}
    on_devices = [
        name for name, source in sources.items() if re.search(rb"def test\w+\([^)]*(kernel|device)|\.cuda", source)
    ]
    return list(dict.fromkeys([*TELLING, *on_devices]))


def phases_of(args: argparse.Namespace, lock: Path) -> list[Phase]:
    settings = json.dumps({name: getattr(args, name) for name in SETTINGS} | {"lock": lock}, default=str)
    work = ["-m", "benchmarks.gpu.trials", settings]
    kinds = [" ".join(kind) for n in range(4) for kind in itertools.combinations(("ids", "jitter", "variables"), n)]
    compiles = {f"compile {kind or 'distances'}": [*work, "compile", "default", *kind.split()] for kind in kinds}
    compiles |= {f"compile {name}": [*work, "compile", name] for name in args.variants if "registers" in name}

    def tests(speed: str) -> dict[str, list[str]]:
        chosen = ["-m", f"cuda and {speed}"] if DEVICE == "cuda" else ["--ptx", "-m", f"triton and {speed}"]
        pytest = "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *chosen
        return {f"test {name}{', slow' * (speed == 'slow')}": [*pytest, f"tests/test_{name}.py"] for name in args.tests}

    tuned = [name for name in args.workloads if name not in (goals.PIPELINE, goals.TRAINING) and args.variants]
    return [
        Phase(0.2, compiles),
        Phase(0.55, {"doctor": [*work, "doctor"]} | tests("not slow")),
        Phase(0.8, {f"time {name}": [*work, "time", name] for name in args.workloads}),
        Phase(1.0, {f"tune {name}": [*work, "time", name, *args.variants] for name in tuned} | tests("slow")),
    ]


def start_report(args: argparse.Namespace, parser: argparse.ArgumentParser) -> dict:
    report = {"version": timing.REPORT_VERSION, "machine": timing.machine(DEVICE), "cuda": torch.version.cuda}
    report |= {"device": DEVICE, "robot": "G1" if args.g1 else "built-in", "seed": args.seed, "envs": args.envs}
    report |= {"compiled": not args.no_compile, "graph": DEVICE == "cuda"}
    if not args.resume:
        return report | {"jobs": {}, "workloads": {}}
    earlier = json.loads(args.json.read_bytes())
    if other := [key for key in report if earlier.get(key) != report[key]]:
        parser.error(f"{args.json} differs from this run in: {', '.join(other)}. Give the same, or another --json")
    return {"jobs": {}} | earlier


def record(report: dict, name: str, result: dict, path: Path) -> None:
    report["jobs"][name], trials = result, result.pop("trials")
    if trials:
        workload = name.split()[1]
        trials = report["workloads"].get(workload, {}).get("trials", {}) | trials
        judged = DEVICE == "cuda" and report["envs"] == goals.GOAL_ENVS
        report["workloads"][workload] = goals.verdict(workload, trials, judged)
    # A run that is cut off while it writes keeps its last report.
    part = path.with_name(f"{path.name}.part")
    part.write_text(json.dumps(report, indent=2) + "\n")
    part.replace(path)


def summarise(report: dict, path: Path) -> int:
    print(f"\n{'ms a step':18} {'goal':>8} {'default':>9} {'best':>9}")
    for name, result in report["workloads"].items():
        times = [result["trials"].get(variant, {}).get("seconds") for variant in ("default", result["best"])]
        figures = (f"{1e3 * seconds:9.3f}" if seconds else " " * 9 for seconds in (result["target_seconds"], *times))
        outcome = {True: "; the goal is met", False: "; the goal is missed", None: ""}[result["met_by_default"]]
        print(f"{name:17} {' '.join(figures)} by {result['best']}{outcome}")
    statuses = [job["status"] for job in report["jobs"].values()]
    failed, left = statuses.count(jobs.FAILED), statuses.count(jobs.UNFINISHED)
    print(f"Of {len(statuses)} jobs, {failed} failed and {left} ran out of time. The report is {path}.")
    if failed or left:
        print("Add --resume to run only those again.")
    return 1 if failed else 3 if left else 0


def make_parser() -> argparse.ArgumentParser:
    about = (
        "A list with no names leaves those jobs out: --tests --variants --workloads height_scan times only the scan."
    )
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__, epilog=about)
    add, cores = parser.add_argument, min(len(os.sched_getaffinity(0)), 16)
    options.add_g1(parser)
    add("--resume", action="store_true", help="leave out the jobs that have passed in the report")
    add("--json", type=options.output, default=Path("torchray-gpu.json"), help="the report (default: %(default)s)")
    add("--seconds", type=float, default=460, help="all jobs end by then (default: %(default)s)")
    add("--jobs", type=options.count, default=cores, help="how many run at once (default: %(default)s)")
    for flag, names in (("--tests", test_files()), ("--workloads", goals.GOALS), ("--variants", goals.VARIANTS)):
        add(flag, nargs="*", choices=names, default=list(names), metavar="NAME", help="by default all of: %(choices)s")
    envs = goals.GOAL_ENVS if DEVICE == "cuda" else 1
    add("--envs", type=options.count, default=envs, help="environments that are timed (default: %(default)s)")
    add("--checked-envs", type=options.count, default=8, help="every ray of this many is checked against mj_ray")
    add("--seed", type=int, default=0)
    add("--no-compile", action="store_true", help="leave out torch.compile")
    return parser


def main(argv: list[str] | None = None) -> int:
    start, parser = time.monotonic(), make_parser()
    args = parser.parse_args(argv)
    if not 0 <= args.seconds < 1e6:
        parser.error("--seconds must be from 0 to a million")
    if args.resume and not args.json.exists():
        parser.error(f"there is no report {args.json} to resume")
    if args.json.exists() and not args.resume:
        parser.error(f"{args.json} exists; add --resume to go on with it, or give another --json")
    args.g1 = args.g1 and args.g1.resolve()
    report = start_report(args, parser)
    print(report["machine"] if DEVICE == "cuda" else "There is no GPU, so this is a rehearsal. Its times mean nothing.")

    def run(phase: Phase, done: tuple[str, ...]) -> None:
        left = {name: job for name, job in phase.jobs.items() if report["jobs"].get(name, {}).get("status") not in done}
        for name, result in jobs.run_all(left, args.jobs, start + phase.ends * args.seconds):
            record(report, name, result, args.json)
            print(f"[{time.monotonic() - start:3.0f} s] {name}: {result['status']}", flush=True)
            if result["status"] == jobs.FAILED:
                print(result["output"], flush=True)

    with tempfile.NamedTemporaryFile() as lock:
        phases = phases_of(args, Path(lock.name))
        for phase in phases:
            run(phase, (jobs.PASSED,))
        # What ran out of its share gets the time that is left.
        for phase in phases:
            if time.monotonic() < start + args.seconds:
                run(phase._replace(ends=1), (jobs.PASSED, jobs.FAILED))
    return summarise(report, args.json)


if __name__ == "__main__":
    sys.exit(main())
