"""Draws the JSON of benchmarks.compare or of `torchray bench`: python -m benchmarks.plots REPORT.json PICTURE.png"""

import argparse
import json

from matplotlib.figure import Figure

from benchmarks import options

OURS, PEER = "#c2410c", "#94a3b8"
AXES = ("terrain", "sensor", "envs", "rays", "period", "filter", "mode", "path")


def draw_peers(workloads: dict) -> Figure:
    figure = Figure(figsize=(10, 6.4), layout="constrained")
    for axes, (name, result) in zip(figure.subplots(3, 3).flat, workloads.items(), strict=False):
        rates = {label: rate for label, rate in result["mrays_per_second"].items() if "one thread" not in label}
        labels = sorted(rates, key=rates.get)
        colours = [OURS if label.startswith("torchray") else PEER for label in labels]
        axes.bar_label(axes.barh(labels, [rates[label] for label in labels], color=colours), fmt="%.3g", padding=2)
        axes.set(title=name, xticks=[], xlim=(0, 1.22 * max(rates.values())))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("million rays a second")
    return figure


def draw_sweep(cases: list[dict]) -> Figure:
    """Against the environments, with a line for each combination of the other axes."""
    cases, lines = [case for case in cases if "skipped" not in case], {}
    varied = [axis for axis in AXES if axis != "envs" and len({case[axis] for case in cases}) > 1]
    for case in cases:
        lines.setdefault(", ".join(f"{axis} {case[axis]}" for axis in varied) or case["terrain"], []).append(case)
    figure = Figure(figsize=(10, 3.3 + 0.12 * len(lines)), layout="constrained")
    rate, step = figure.subplots(1, 2, sharex=True)
    for label, line in lines.items():
        envs = [case["envs"] for case in line]
        rate.plot(envs, [case["mrays_per_second"] for case in line], marker="o", label=label)
        step.plot(envs, [1e3 * case["step_seconds"] for case in line], marker="o")
    rate.set(xscale="log", xlabel="environments", ylabel="million rays a second", ylim=(0, None))
    step.set(yscale="log", xlabel="environments", ylabel="ms a whole step")
    rate.set_xticks(envs, map(str, envs))
    rate.minorticks_off()
    figure.legend(loc="outside lower center", ncols=3 if len(varied) < 2 else 2, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=options.existing)
    parser.add_argument("picture", type=options.output)
    args = parser.parse_args()
    report = json.loads(args.report.read_bytes())
    if "jobs" in report or not {"workloads", "cases"} & set(report):
        parser.error(f"{args.report} is no report of benchmarks.compare or torchray bench")
    figure = draw_peers(report["workloads"]) if "workloads" in report else draw_sweep(report["cases"])
    figure.savefig(args.picture, dpi=90)


if __name__ == "__main__":
    main()
