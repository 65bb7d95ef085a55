"""Every combination of the chosen axes, as a table and as JSON."""

import json
import sys
from argparse import Namespace
from dataclasses import asdict, fields, replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import profiler

from torchray.commands.bench import timing
from torchray.commands.bench.step import Case, Run, Step
from torchray.commands.bench.world import World
from torchray.commands.demo.files import Sources
from torchray.errors import UnsupportedError

USUAL_RAYS = {"camera": 2304, "lidar": 8192, "scan": 187}
PROFILED_STEPS = 5
FUSED = {
    "bounds update": "fused into the intersection; timed apart by a cast of one dropped ray",
    "tree refit": "there is none: trees are built once, and moving geoms hang beside them",
    "ray generation": "fused into the intersection; timed apart by a cast into an empty scene",
    "intersection": "includes those two, and the filter",
    "arena write": "fused into the history in a whole step; timed apart as a copy",
}


def run(options: Namespace) -> None:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise UnsupportedError("torch finds no CUDA device; use --device cpu")
    if options.threads:
        torch.set_num_threads(options.threads)
    if options.profile:
        options.profile.mkdir(parents=True, exist_ok=True)
    cases, worlds, results = _cases(options), dict[str, World](), list[dict[str, Any]]()
    report = {"version": timing.REPORT_VERSION, "machine": timing.machine(options.device), "seed": options.seed}
    report |= {"model": options.model and options.model.name, "body": options.body, "pos": options.pos}
    report |= {"scene": options.scene.name} if options.scene else {}
    report |= {"rounds": options.rounds, "fused": FUSED, "cases": results}
    for number, case in enumerate(cases, 1):
        if case.terrain not in worlds:
            worlds = {case.terrain: World(Sources.of(vars(options)), options.body, case.terrain, options.seed)}
        print(
            f"[{number}/{len(cases)}]", ", ".join(f"{axis} {value}" for axis, value in asdict(case).items()), flush=True
        )
        try:
            step = Step(worlds[case.terrain], case, options.pos, options.device)
        except UnsupportedError as reason:
            if len(cases) == 1:
                raise
            results.append(asdict(case) | {"skipped": str(reason)})
            print(f"  skipped: {reason}")
        else:
            results.append(_measure(step, options, f"case_{number}"))
            _show(results[-1])
        # After every case, so that an interrupted sweep keeps what it has.
        if options.json:
            options.json.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    print("Segments run eagerly, each on its own.", *(f"  {name}: {how}" for name, how in FUSED.items()), sep="\n")
    for written in filter(None, (options.json, options.profile)):
        print(f"Wrote {written}", file=sys.stderr)


def _cases(options: Namespace) -> list[Case]:
    terrains = options.terrain or ["own" if options.scene else "primitives"]
    chosen = vars(options) | {"rays": options.rays or [None], "terrain": terrains}
    names = [field.name for field in fields(Case)]
    rows = (dict(zip(names, values, strict=True)) for values in product(*(chosen[name] for name in names)))
    return [replace(Case(**row), rays=row["rays"] or USUAL_RAYS[row["sensor"]]) for row in rows]


@torch.no_grad()
def _measure(step: Step, options: Namespace, name: str) -> dict[str, Any]:
    whole, segments = step.whole(), step.segments()
    seconds = timing.seconds_per_step(
        {"step": whole, **segments}, device=options.device, rounds=options.rounds, seconds=0.02
    )
    if options.profile:
        _profile(whole, options.profile, name)
    cast = step.case.envs * step.rays / step.case.period
    return asdict(step.case) | {
        "rays": step.rays,
        "hit_share": step.hit_share(),
        "step_seconds": seconds["step"],
        "mrays_per_second": cast / seconds["intersection"] / 1e6,
        "segment_seconds": {segment: seconds[segment] for segment in segments},
    }


def _profile(whole: Run, folder: Path, name: str) -> None:
    schedule = profiler.schedule(wait=0, warmup=1, active=PROFILED_STEPS, repeat=1)
    save = profiler.tensorboard_trace_handler(str(folder), name)
    with profiler.profile(schedule=schedule, on_trace_ready=save, record_shapes=True) as trace:
        for _ in range(1 + PROFILED_STEPS):
            whole()
            trace.step()


def _show(result: dict[str, Any]) -> None:
    print(f"  {result['hit_share']:.0%} of the rays return")
    for name, seconds in (*result["segment_seconds"].items(), ("whole step", result["step_seconds"])):
        rate = f"  {result['mrays_per_second']:.3g} Mrays/s" if name == "intersection" else ""
        print(f"  {name:15} {1e3 * seconds:9.3f} ms{rate}", flush=True)
