"""Matplotlib figures of readings. Each function takes tensors on any device, or arrays, and returns its figure."""

from collections.abc import Mapping, Sequence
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
MAX_LABELS = 16  # in a legend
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
        axes.set(xlabel="azimuth, to the left", ylabel="elevation")
        for axis, most in ((axes.xaxis, 9), (axes.yaxis, 7)):
            # Steps of 15, 30, 45 and 90 degrees, and their tenths.
            axis.set_major_locator(optional("matplotlib.ticker").MaxNLocator(most, steps=[1, 1.5, 3, 4.5, 9, 10]))
            axis.set_major_formatter("{x:g}°")
        axes.margins(x=0.01)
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


def plot_points(
    points: Any, *, valid: Any = None, labels: Any = None, names: Mapping[int, str] | Sequence[str] = ()
) -> Any:
    """A sensor's "point" output, or any [..., 3], from above and in perspective.

    It is coloured by z, or by `labels`, a whole number for each point, which `names` gives words for.
    """
    kept = cloud(points, valid, labels)
    if len(kept) > MAX_POINTS:
        kept = np.random.default_rng(0).permutation(kept)[:MAX_POINTS]
    x, y, z, *marks = kept.T
    figure = optional("matplotlib.pyplot").figure(figsize=(WIDTH, 4), layout="constrained")
    above, perspective = figure.add_subplot(121), figure.add_subplot(122, projection="3d")
    present, shade = np.unique(marks[0], return_inverse=True) if marks else ((), z)
    style = _by_label(present) if marks else _scale(z, rising=True)
    style |= {"s": float(np.clip(6000 / max(len(z), 1), 3, 14)), "linewidths": 0}
    order = np.argsort(z)
    shown = above.scatter(x[order], y[order], c=shade[order], **style)
    above.set(xlabel="x, m", ylabel="y, m", facecolor="white" if marks else np.divide(colours.NO_RETURN, 255))
    above.set_aspect("equal", adjustable="datalim")
    perspective.scatter(x, y, z, c=shade, depthshade=False, **style)
    perspective.set(xlabel="x", ylabel="y")
    perspective.set_aspect("equal")
    perspective.locator_params(nbins=4)
    perspective.locator_params(axis="z", nbins=2)
    perspective.view_init(elev=30, azim=-150)
    if not marks:
        figure.colorbar(shown, ax=above, label="z, m")
    words = names if isinstance(names, Mapping) else dict(enumerate(names))
    for place, label in enumerate(map(int, present[:MAX_LABELS])):
        above.plot([], [], "o", color=style["cmap"](place), label=words.get(label, str(label)))
    if len(present):
        figure.legend(loc="outside right center", frameon=False)
    return figure


def plot_voxels(occupancy: Any, low: Sequence[float], high: Sequence[float]) -> Any:
    """One environment's grid [z, y, x] with its corners: its highest cells from above, and all in perspective."""
    filled = measurements("occupancy", occupancy, None, {3: "[z, y, x]"}).T > 0
    least, most = checks.array("low", low, (3,)), checks.array("high", high, (3,))
    size = (most - least) / filled.shape
    levels = least[2] + size[2] * (np.arange(filled.shape[2]) + 0.5)
    heights = np.where(filled, levels, np.nan)
    figure = optional("matplotlib.pyplot").figure(figsize=(WIDTH, 4), layout="constrained")
    above, perspective = figure.add_subplot(121), figure.add_subplot(122, projection="3d")
    scale, extent = _scale(heights, rising=True), (least[0], most[0], least[1], most[1])
    shown = above.imshow(np.fmax.reduce(heights, 2).T, origin="lower", extent=extent, interpolation="nearest", **scale)
    above.set(xlabel="x, m", ylabel="y, m")
    faces, shades = [], []
    # The three faces of each cube that look towards the viewer, unless a neighbour covers them.
    for axis, way, light in ((0, -1, 0.8), (1, -1, 0.62), (2, 1, 1.0)):
        covered = np.roll(np.pad(filled, 1), -way, axis)[1:-1, 1:-1, 1:-1]
        cells = np.argwhere(filled & ~covered)
        corners = np.insert(np.array([(0, 0), (1, 0), (1, 1), (0, 1)]), axis, max(way, 0), 1)
        faces.append(least + size * (cells[:, None] + corners))
        fractions = (levels[cells[:, 2]] - scale["vmin"]) / (scale["vmax"] - scale["vmin"])
        shades.append(scale["cmap"](fractions)[:, :3] * light)
    cubes = optional("mpl_toolkits.mplot3d.art3d").Poly3DCollection
    perspective.add_collection(
        cubes(np.concatenate(faces), facecolors=np.concatenate(shades), linewidths=0), autolim=False
    )
    perspective.set(
        xlabel="x", ylabel="y", **{f"{axis}lim": ends for axis, *ends in zip("xyz", least, most, strict=True)}
    )
    perspective.set_box_aspect(most - least)
    perspective.locator_params(nbins=4)
    perspective.view_init(elev=30, azim=-150)
    figure.colorbar(shown, ax=above, label="highest cell, m")
    figure.get_layout_engine().set(wspace=0.12)
    return figure


def plot_elevation(heights: Any, points: Any, *, valid: Any = None, variance: Any = None) -> Any:
    """One environment's "height" [points] from an `ElevationMap`, from above, and its deviation if given."""
    shape = {1: "[points]"}
    panels = {"below the body, m": measurements("heights", heights, valid, shape)}
    if variance is not None:
        panels["deviation, cm"] = 100 * np.sqrt(measurements("variance", variance, valid, shape))
    x, y = checks.array("points", points, (len(panels["below the body, m"]), "2 or 3")).T[:2]
    (xs, column), (ys, row) = (np.unique(along.round(6), return_inverse=True) for along in (x, y))
    aspect = float(np.clip((np.ptp(y) + 0.01) / (np.ptp(x) + 0.01), 0.3, 1.5))
    figure, grid = _subplots((WIDTH / 2 * len(panels), 3.1 * aspect + 0.6), 1, len(panels))
    for axes, (label, values) in zip(grid, panels.items(), strict=True):
        if len(xs) * len(ys) == len(x) and min(len(xs), len(ys)) > 1:
            image = np.full((len(ys), len(xs)), np.nan)
            image[row, column] = values
            shown = axes.pcolormesh(xs, ys, image, shading="nearest", **_scale(values))
        else:
            shown = _dots(axes, x, y, values, float(np.clip(20_000 / len(x), 2, 200)))
        axes.set(xlabel="x, m", ylabel="y, m", aspect="equal")
        axes.locator_params(nbins=5)
        figure.colorbar(shown, ax=axes, label=label)
    return figure


def _subplots(size: tuple[float, float], rows: int = 1, columns: int = 1) -> tuple[Any, Any]:
    pyplot = optional("matplotlib.pyplot")
    figure, grid = pyplot.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained")
    return figure, grid.ravel()


def _by_label(labels: Any) -> dict[str, Any]:
    """A colour for each place among them. A label has the same one in every picture."""
    palette = optional("matplotlib").colormaps["tab20"]
    shades = [palette(int(label) % 10 * 2 + int(label) // 10 % 2) for label in labels] or ["black"]
    return {"cmap": optional("matplotlib.colors").ListedColormap(shades), "vmin": -0.5, "vmax": len(shades) - 0.5}


def _scale(values: Array, *, rising: bool = False) -> dict[str, Any]:
    """Small values are bright; or, for what is seen from above, `rising` ones."""
    stops = colours.SCALE[:: -1 if rising else 1] / 255
    ramp = optional("matplotlib.colors").LinearSegmentedColormap.from_list("torchray", stops)
    low, high = colours.limits(values)
    return {"cmap": ramp.with_extremes(bad=np.divide(colours.NO_RETURN, 255)), "vmin": low, "vmax": high}


def _dots(axes: Any, x: Array, y: Array, values: Array, size: float, scaled_to: Array | None = None) -> Any:
    scale = _scale(values if scaled_to is None else scaled_to)
    return axes.scatter(x, y, c=values, s=size, marker="s", linewidths=0, plotnonfinite=True, **scale)
