"""The PTX instructions that the CUDA kernels run for 32 rays, on the CPU."""

import argparse
import json
import sys
from collections import Counter

import numpy as np
import torch
import triton

from benchmarks import casters, options, workloads
from tests.ptx import emulator
from torchray.commands.bench import timing

ENVS = {"height_scan": 32, "closeup_depth": 1}
REQUIRED_AGREEMENT = 0.999
WARP = 32


def in_warps(s: workloads.Sensor) -> np.ndarray:
    """Tiles of 8 x 4, or bands of elevation, as a caller who knows the pattern would order the rays."""
    row, column = np.divmod(np.arange(len(s.origins)), s.image[1])
    x, y, z = s.directions.T
    bands = np.arctan2(y, x), z.argsort().argsort() // 1024
    return np.lexsort((column, row, column // 8, row // 4) if s.image[0] > 1 else bands)


def by_raycast(w: workloads.Workload) -> np.ndarray:
    state, order = casters.state_of(w), in_warps(w.sensor)
    state.update({key: state[key][:, order] for key in ("origins", "directions")})
    hits = casters.raycast_of(w, kernel="triton")(state)
    return hits["distance"].where(hits["hit"], torch.inf)[:, order.argsort()].numpy()


def by_sensor(w: workloads.Workload) -> np.ndarray:
    """Its rays are ordered as in a large call."""
    from torchray_kernels.triton.plan import DEFAULT, using

    with using(DEFAULT._replace(order="auto" if w.sensor.image[0] > 1 else "sorted")):
        return casters.distance_from(w, casters.sensor_of(w, kernel="triton")(casters.state_of(w)))


def count(w: workloads.Workload, cast, lines: int) -> dict:
    emulator.instructions.clear()
    emulator.sectors.clear()
    distance = cast(w)
    agreement = np.isclose(distance[0, ::3], w.reference(0, 3)[0], rtol=0, atol=1e-3).mean()
    # A pattern is sorted once for all environments, which costs a large call nothing.
    emulator.instructions.pop("sort_rays", None)
    emulator.sectors.pop("sort_rays", None)
    by_line, share = sum(emulator.instructions.values(), Counter()), WARP / distance.size
    return {
        "instructions": round(share * by_line.total()),
        "sectors": round(share * emulator.sectors.total()),
        "agreement": float(agreement),
        "lines": {f"{file}:{line}": round(share * n) for (file, line), n in by_line.most_common(lines)},
    }


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    options.add_g1(parser)
    add("--seed", type=int, default=0)
    add("--lines", type=options.count, help="also list this many of the kernels' busiest lines")
    add("--json", type=options.output, help="write the results here")
    args = parser.parse_args(argv)
    emulator.install()
    report = {"version": timing.REPORT_VERSION, "triton": triton.__version__, "robot": "G1" if args.g1 else "built-in"}
    print(report, flush=True)
    report |= {"seed": args.seed, "workloads": {}}
    for name in args.workloads:
        w = workloads.load(name, ENVS.get(name, 6), args.seed, args.g1)
        for label, cast in (("RayCast", by_raycast), ("sensor", by_sensor)):
            result = report["workloads"].setdefault(name, {})[label] = count(w, cast, args.lines or 0)
            figures = (
                "{instructions:6,} instructions, {sectors:5,} sectors of 32 bytes, {agreement:.2%} agree with mj_ray"
            )
            print(f"{name:16} {label:8}", figures.format(**result), result["lines"] or "", flush=True)
    if args.json:
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    results = (result for both in report["workloads"].values() for result in both.values())
    return int(min(result["agreement"] for result in results) < REQUIRED_AGREEMENT)


if __name__ == "__main__":
    sys.exit(main())
