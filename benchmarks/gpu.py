"""Checks, tunes and times the CUDA kernel's variants, within eight minutes: python -m benchmarks.gpu --help

Without a GPU it runs in Triton's interpreter, on one environment, and the times mean nothing.
"""

import argparse
import faulthandler
import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

# Before TensorDict, which imports Triton.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from tensordict import TensorDict
from triton.testing import do_bench

import torchray
from benchmarks import casters, options, workloads
from benchmarks.pipeline import parkour_stages
from torchray.commands.bench import timing
from torchray_kernels.triton.plan import DEFAULT, Plan, using

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PIPELINE = "parkour_pipeline"
# Seconds a step on an H100, from rates in rays a second where the target is one.
TARGET_ENVS = 4096
TARGETS = {
    "parkour_depth": TARGET_ENVS * 2304 / 5e9,
    "hfield_depth": TARGET_ENVS * 2304 / 3e9,
    "height_scan": 50e-6,
    "clutter_lidar": TARGET_ENVS * 8192 / 8e9,
    "map_lidar": TARGET_ENVS * 8192 / 3e9,
    "scattered_lidar": TARGET_ENVS * 8192 / 1.5e9,
    PIPELINE: 1e-3,
}
# Changes to the default plan. Those that compile nothing new come first, in case time runs out.
VARIANTS = {
    "default": {},
    "2 packets": {"packets": 2},
    "8 packets": {"packets": 8},
    "patience 2": {"patience": 2},
    "patience 4": {"patience": 4},
    "tiles of 2 rows": {"tile_rows": 2},
    "sorted": {"order": "sorted"},
    "as given": {"order": "given"},
    "64 registers": {"registers": 64},
    "80 registers": {"registers": 80},
    "span 4": {"span": 4, "registers": 80},
    "surfaces by packet": {"surfaces": "packet", "registers": 80},
    "geoms by lanes": {"geoms": "lanes", "registers": 80},
    "one surface at a time": {"surfaces": "lanes"},
    "2 warps": {"warps": 2, "registers": 80},
}
COMBINED = "combined"
# A variant must save this much to count as a gain.
GAIN = 0.02
TOLERANCE = 1e-3
# A sensor's rays differ from the workload's by a rounding, which shows at a few silhouettes.
REQUIRED_AGREEMENT = 0.999
# No trial starts after --seconds. One that is still running this much later is ended, and the process with it.
GRACE_SECONDS = 70


class Case:
    """A workload's sensor, or the parkour pipeline, with MuJoCo's answers for a few environments."""

    def __init__(self, name: str, args: argparse.Namespace) -> None:
        w = self.w = workloads.load("parkour_depth" if name == PIPELINE else name, args.envs, args.seed, args.g1)
        self.is_pipeline = name == PIPELINE
        module = casters.sensor_of(w, kernel="triton")
        self.checked = np.unique(np.linspace(0, args.envs - 1, args.checked_envs).astype(int)).tolist()
        self.expected = np.stack([w.reference(env)[0] for env in self.checked])
        self.rays = args.envs * self.expected.shape[1]
        if self.is_pipeline:
            depth = (torch.from_numpy(self.expected).float() * module.cosines).nan_to_num(posinf=w.sensor.max_distance)
            # All frames of a history that has just begun are the same.
            self.expected = torch.nn.Sequential(*parkour_stages()[:-1])(depth.reshape(-1, 1, *w.sensor.image)).numpy()
            self.rays = args.envs * self.expected[0].size
            module = torchray.Pipeline(module, *parkour_stages(), num_envs=args.envs)
        module, self.key = module.to(DEVICE), module.out_keys[0]
        self.module = module if args.no_compile else torch.compile(module, fullgraph=True, dynamic=False)
        poses = {key: torch.from_numpy(getattr(w, key)) for key in ("body_pos", "body_quat")}
        self.state = TensorDict(poses, batch_size=[args.envs]).to(DEVICE)
        self.state["reset"] = torch.zeros(args.envs, dtype=torch.bool, device=DEVICE)
        self.first_output = None

    @torch.no_grad()
    def trial(self, plan: Plan) -> dict:
        with using(plan):
            step = torchray.capture(self.module, self.state) if DEVICE == "cuda" else self.module
            restarting = self.state.copy().set("reset", ~self.state["reset"])
            # Other poses go first, so that an output that is never written cannot be right.
            step(restarting.copy().set("body_pos", self.state["body_pos"] + 0.1))
            result = self.check(step(restarting))
            seconds = seconds_of(partial(step, self.state.copy()))
        return result | {"seconds": seconds, "grays_per_second": self.rays / seconds / 1e9}

    def check(self, reading: TensorDict) -> dict:
        """A few environments against mj_ray, and all against the first variant, which they must equal."""
        output, few = reading[self.key], reading[self.checked]
        found = few[self.key].cpu().numpy() if self.is_pipeline else casters.distance_from(self.w, few)
        with np.errstate(invalid="ignore"):
            agreement = float(((found == self.expected) | (np.abs(found - self.expected) <= TOLERANCE)).mean())
        if self.first_output is None:
            self.first_output = output.clone()
        different = int((output != self.first_output).sum())
        right = agreement >= REQUIRED_AGREEMENT and different <= output.numel() // 10**6
        return {"agreement": agreement, "different": different, "right": right}


def seconds_of(step: Callable[[], object]) -> float:
    if DEVICE == "cuda":
        # By CUDA events, with the L2 cache emptied before each step, as a simulator would leave it.
        return do_bench(step, warmup=20, rep=200, return_mode="median") / 1e3
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def combined(trials: dict[str, dict]) -> dict:
    """The changes of all variants that gained; where they clash, those of the fastest."""
    bar = trials["default"]["seconds"] * (1 - GAIN) if trials.get("default", {}).get("right") else 0
    gains = [trial for trial in trials.values() if trial.get("right") and trial["seconds"] < bar]
    gains.sort(key=lambda trial: -trial["seconds"])
    return {field: value for trial in gains for field, value in trial["changes"].items()}


def verdict(name: str, trials: dict[str, dict], envs: int) -> dict:
    right = {variant: trial["seconds"] for variant, trial in trials.items() if trial.get("right")}
    best = min(right, key=right.get, default=None)
    judged = DEVICE == "cuda" and envs == TARGET_ENVS and "default" in right
    met = right["default"] <= TARGETS[name] if judged else None
    return {"target_seconds": TARGETS[name], "met_by_default": met, "best": best, "trials": trials}


def line_of(trial: dict) -> str:
    if "seconds" not in trial:
        return trial.get("error") or trial["skipped"]
    speed = f"{1e3 * trial['seconds']:9.3f} ms {trial['grays_per_second']:6.2f} Grays/s"
    checks = f"{trial['agreement']:8.3%} agree with mj_ray, {trial['different']} differ from the first variant"
    return f"{speed}, {checks}" + ("" if trial["right"] else ": WRONG")


def run(args: argparse.Namespace) -> dict:
    start, cases, trials = time.monotonic(), {}, {name: {} for name in args.workloads}
    report = {"version": 1, "machine": timing.machine(DEVICE), "cuda": torch.version.cuda, "device": DEVICE}
    report |= {"robot": "G1" if args.g1 else "built-in", "seed": args.seed, "envs": args.envs}
    report |= {"compiled": not args.no_compile, "graph": DEVICE == "cuda"}
    print(report, flush=True)
    jobs = [(variant, name) for variant in (*args.variants, COMBINED) for name in args.workloads]
    for done, (variant, name) in enumerate(jobs, 1):
        changes = combined(trials[name]) if variant == COMBINED else VARIANTS[variant]
        if variant == COMBINED and changes in ({}, *(trial["changes"] for trial in trials[name].values())):
            continue
        if time.monotonic() - start >= args.seconds:
            trial = {"skipped": "out of time"}
        else:
            try:
                if name not in cases:
                    cases[name] = Case(name, args)
                trial = cases[name].trial(DEFAULT._replace(**changes))
            except Exception as error:  # One variant's failure must not cost the others their turn.
                traceback.print_exc()
                trial = {"error": f"{type(error).__name__}: {error}"[:300], "right": False}
        trials[name][variant] = trial | {"changes": changes}
        report["seconds"] = time.monotonic() - start
        report["workloads"] = {name: verdict(name, own, args.envs) for name, own in trials.items()}
        args.json.write_text(json.dumps(report, indent=2) + "\n")
        print(f"[{done}/{len(jobs)} {report['seconds']:3.0f} s] {name:16} {variant:21} {line_of(trial)}", flush=True)
    return report


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument(
        "--g1", type=options.existing, help="the Unitree G1's MJCF file (default: the built-in quadruped)"
    )
    parser.add_argument("--envs", type=options.count, default=TARGET_ENVS if DEVICE == "cuda" else 1)
    parser.add_argument(
        "--checked-envs", type=options.count, default=8, help="every ray of this many is checked against mj_ray"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=390, help="no trial starts later than this")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument(
        "--json", type=options.output, default=Path("torchray-gpu.json"), help="rewritten after every trial"
    )
    args = parser.parse_args(argv)
    if not 0 <= args.seconds < 1e6:
        parser.error("--seconds must be from 0 to a million")
    if DEVICE == "cuda":
        faulthandler.dump_traceback_later(args.seconds + GRACE_SECONDS, exit=True, file=sys.__stderr__)
    else:
        print("There is no GPU, so this runs in Triton's interpreter. Its times mean nothing.")
    # All sensors share one forward, and each needs a compilation of it.
    with torch._dynamo.config.patch(recompile_limit=8 * len(TARGETS)):
        results = run(args)["workloads"]
    if DEVICE == "cuda":
        faulthandler.cancel_dump_traceback_later()
    print(f"\n{'ms a step':16} {'target':>8} {'default':>9} {'best':>9}")
    for name, result in results.items():
        times = (result["trials"].get(variant, {}).get("seconds", np.nan) for variant in ("default", result["best"]))
        outcome = {True: "met", False: "missed", None: "not judged"}[result["met_by_default"]]
        figures = " ".join(f"{1e3 * seconds:9.3f}" for seconds in times)
        print(f"{name:16} {1e3 * TARGETS[name]:8.3f} {figures} by {result['best']}; target {outcome}")
    trials = [trial for result in results.values() for trial in result["trials"].values()]
    wrong, skipped = sum(trial.get("right") is False for trial in trials), sum("skipped" in trial for trial in trials)
    print(f"Of {len(trials)} trials, {wrong} failed and {skipped} were skipped. The results are in {args.json}.")
    return int(wrong > 0 or skipped == len(trials))


if __name__ == "__main__":
    sys.exit(main())
