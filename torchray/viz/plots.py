"""Matplotlib figures of readings. Each function takes tensors on any device, or arrays, and returns its figure."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchray import checks
from torchray.checks import Array
from torchray.errors import TorchrayError
from torchray.extras import optional
from torchray.patterns import Beams
from torchray.viz import colours
from torchray.viz.arrays import cloud, measurements

MAX_IMAGES = 64
MAX_POINTS = 100_000
WIDTH = 9.0


def plot_depth(depth: Any, *, valid: Any = None, columns: int | None = None, titles: Sequence[str] = ()) -> Any:
    """Images [H, W], [n, H, W] or [envs, frames, H, W] in a grid, on one scale. A history has a row per environment."""
    images = measurements("depth", depth, valid, {2: "[H, W]", 3: "[n, H, W]", 4: "[envs, frames, H, W]"})
    frames = images.shape[1] if images.ndim == 4 else 1
    images = images.reshape(-1, *images.shape[-2:])
    count, height, width = images.shape
    if count > MAX_IMAGES:
        raise TorchrayError(f"a grid shows up to {MAX_IMAGES} images, not {count}; pick some, as in depth[:8]")
    if len(titles) not in (0, count):
        raise TorchrayError(f"there are {count} images but {len(titles)} titles")
    columns = (frames if frames > 1 else 4) if columns is None else checks.whole("columns", columns, least=1)
    columns = min(columns, count)
    rows, side = -(-count // columns), min((WIDTH - 1) / columns, 4.0)
    size = columns * side + 1, rows * (side * min(height / width, 2) + 0.3 * bool(titles)) + 0.2
    figure, grid = _subplots(size, rows, columns)
    scale = _scale(images)
    for axes in grid:
        axes.set_axis_off()
    for axes, image in zip(grid, images, strict=False):
        shown = axes.imshow(image, interpolation="nearest", **scale)
    for axes, title in zip(grid, titles, strict=False):
        axes.set_title(title, fontsize="medium", parse_math=False)
    figure.colorbar(shown, ax=list(grid), label="depth")
    return figure


def plot_range(ranges: Any, *, valid: Any = None, beams: Beams | None = None) -> Any:
    """One environment's [rings, columns] as an image. Given its `beams`, each return is drawn at its own angles."""
    image = measurements("ranges", ranges, valid, {2: "[rings, columns]"})
    figure, (axes,) = _subplots((WIDTH, 2.6))
    if beams is None:
        shown = axes.imshow(image, aspect="auto", interpolation="nearest", **_scale(image))
        axes.set(xlabel="column", ylabel="ring")
        axes.locator_params(integer=True)
    else:
        if not isinstance(beams, Beams) or beams.shape != (1, *image.shape):
            raise TorchrayError(
                f"beams must be one frame of {image.shape[0]} rings by {image.shape[1]} columns; got {beams!r:.80}. "
                "For a pattern that moves on each frame, use plot_points"
            )
        azimuth = np.degrees(np.arctan2(np.sin(beams.azimuth), np.cos(beams.azimuth)))
        shown = _dots(axes, azimuth.ravel(), np.degrees(beams.elevation).ravel(), image.ravel(), 9)
        axes.set(xlabel="azimuth, degrees to the left", ylabel="elevation, degrees")
        axes.invert_xaxis()
    figure.colorbar(shown, ax=axes, label="range, m", pad=0.02)
    return figure


def plot_heights(heights: Any, points: Any, *, valid: Any = None) -> Any:
    """One environment's scan, [points] or [mounts, points], from above. `points` is the sensor's pattern."""
    scans = np.atleast_2d(measurements("heights", heights, valid, {1: "[points]", 2: "[mounts, points]"}))
    if len(scans) > MAX_IMAGES:
        raise TorchrayError(f"heights has {len(scans)} rows; pick one environment")
    x, y = checks.array("points", points, (scans.shape[1], "2 or 3")).T[:2]
    columns = min(len(scans), 4)
    rows, side = -(-len(scans) // columns), min((WIDTH - 1) / columns, 4.0)
    figure, grid = _subplots((columns * side + 1, rows * side), rows, columns)
    size = float(np.clip((40 * side) ** 2 / len(x), 2, 200))
    for mount, axes in enumerate(grid):
        if mount >= len(scans):
            axes.set_axis_off()
            continue
        shown = _dots(axes, y, x, scans[mount], size, scans)
        axes.set(xlabel="y, m", ylabel="x, m", aspect="equal", title=f"mount {mount}" if len(scans) > 1 else "")
        axes.margins(0.08)
        axes.invert_xaxis()
    figure.colorbar(shown, ax=list(grid), label="below the mount, m")
    return figure


def plot_points(points: Any, *, valid: Any = None) -> Any:
    """A sensor's "point" output, or any [..., 3], from above and in perspective, coloured by z."""
    kept = cloud(points, valid)
    if len(kept) > MAX_POINTS:
        kept = np.random.default_rng(0).permutation(kept)[:MAX_POINTS]
    x, y, z = kept.T
    figure = optional("matplotlib.pyplot").figure(figsize=(WIDTH, 4), layout="constrained")
    above, perspective = figure.add_subplot(121), figure.add_subplot(122, projection="3d")
    scale = _scale(z)
    style = scale | {"cmap": scale["cmap"].reversed(), "s": 3, "linewidths": 0}
    order = np.argsort(z)
    shown = above.scatter(x[order], y[order], c=z[order], **style)
    above.set(xlabel="x, m", ylabel="y, m", facecolor=np.divide(colours.NO_RETURN, 255))
    above.set_aspect("equal", adjustable="datalim")
    perspective.scatter(x, y, z, c=z, depthshade=False, **style)
    perspective.set(xlabel="x", ylabel="y")
    perspective.set_aspect("equal")
    perspective.locator_params(axis="z", nbins=2)
    perspective.view_init(elev=30, azim=-150)
    figure.colorbar(shown, ax=above, label="z, m")
    return figure


def _subplots(size: tuple[float, float], rows: int = 1, columns: int = 1) -> tuple[Any, Any]:
    pyplot = optional("matplotlib.pyplot")
    figure, grid = pyplot.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained")
    return figure, grid.ravel()


def _scale(values: Array) -> dict[str, Any]:
    ramp = optional("matplotlib.colors").LinearSegmentedColormap.from_list("torchray", colours.SCALE / 255)
    low, high = colours.limits(values)
    return {"cmap": ramp.with_extremes(bad=np.divide(colours.NO_RETURN, 255)), "vmin": low, "vmax": high}


def _dots(axes: Any, x: Array, y: Array, values: Array, size: float, scaled_to: Array | None = None) -> Any:
    scale = _scale(values if scaled_to is None else scaled_to)
    return axes.scatter(x, y, c=values, s=size, marker="s", linewidths=0, plotnonfinite=True, **scale)
