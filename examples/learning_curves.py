"""Draws success against training steps."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter


def draw(curves: dict[str, list[np.ndarray]], *, steps_per_point: int, path: str) -> None:
    """A colour for each condition, and a line for each of its seeds."""
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for colour, (name, runs) in enumerate(curves.items()):
        steps = np.arange(1, len(runs[0]) + 1) * steps_per_point / 1000
        lines = axes.plot(steps, np.transpose(runs), color=f"C{colour}", linewidth=1, alpha=0.8)
        lines[0].set_label(name)
    axes.set(xlabel="thousands of environment steps", ylabel="episodes that reach the goal", xlim=0, ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=len(curves), frameon=False)
    figure.savefig(path, dpi=100)
