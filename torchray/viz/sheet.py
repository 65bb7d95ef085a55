"""A sensor's reading beside its scene, drawn with Pillow alone."""

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from tensordict import TensorDictBase

from torchray import rotations
from torchray.checks import Array
from torchray.errors import TorchrayError
from torchray.pipeline.pipeline import Pipeline
from torchray.scene.scene import Scene, require_scene
from torchray.sensors.sensor import Sensor
from torchray.viz import colours, render
from torchray.viz.probe import Probe, probe

MARGIN, CAPTION = 10, 24
READING, CLOSE_UP, OVERVIEW = (480, 270), (480, 260), (640, 592)
INK = (40, 44, 52)


def snapshot(
    sensor: Sensor | Pipeline, state: TensorDictBase, *, scene: Scene | None = None, env: int = 0
) -> Image.Image:
    """One environment's reading before any stages, beside the scene with the sensor's frame, rays and hits.

    What `scene` selects and the sensor does not see is drawn translucent. Neither the sensor nor the state changes.
    """
    seen = probe(sensor, state, env)
    context = seen.scene if scene is None else require_scene(scene)
    if (context.geom_names, context.body_names) != (seen.scene.geom_names, seen.scene.body_names):
        raise TorchrayError(f"scene must be the one that the sensor's was selected from; got {context}")
    return sheet(seen, context)


def sheet(seen: Probe, context: Scene) -> Image.Image:
    values = ray_values(seen)
    low, high = colours.limits(values)
    hit_colours = colours.coloured(values, low, high)
    right = 2 * MARGIN + READING[0]
    page = Image.new("RGB", (right + OVERVIEW[0] + MARGIN, CAPTION + OVERVIEW[1] + MARGIN), "white")
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(13)

    def place(image: Image.Image, caption: str, x: int, y: int) -> None:
        draw.text((x, y - 6), caption, INK, font, "ls")
        page.paste(image, (x, y))

    image, layout = reading(seen, low, high)
    place(image, f"Reading: {seen.measure}, {layout}", MARGIN, CAPTION)
    top = CAPTION + READING[1] + 6
    ramp = colours.coloured(np.tile(np.linspace(low, high, 360), (10, 1)), low, high)
    page.paste(Image.fromarray(ramp), (MARGIN, top))
    draw.text((MARGIN, top + 12), f"{low:.3g} m", INK, font, "la")
    draw.text((MARGIN + 360, top + 12), f"{high:.3g} m", INK, font, "ra")
    draw.rectangle((MARGIN + 390, top, MARGIN + READING[0] - 1, top + 9), colours.NO_RETURN)
    draw.text((MARGIN + READING[0], top + 12), f"{1 - seen.valid.float().mean():.0%} no return", INK, font, "ra")
    caption = "The mount, from the front: x forward, y left, z up"
    place(render.close_up(seen, context, CLOSE_UP, hit_colours), caption, MARGIN, CAPTION + OVERVIEW[1] - CLOSE_UP[1])
    caption = "The scene: hits in the reading's colours, the sensor's body in teal, excluded geoms translucent"
    place(render.overview(seen, context, OVERVIEW, hit_colours), caption, right, CAPTION)
    return page


def ray_values(seen: Probe) -> Array:
    """What the sensor measures along each of the first environment's rays, or NaN."""
    values = seen.hits.distance[0]
    if seen.measure == "depth":
        values = values * _in_sensor_frame(seen)[:, 0]
    elif seen.measure == "height":
        values = seen.frame_pos[0, :, 2].repeat_interleave(len(values) // len(seen.bodies)) - seen.hits.point[0, :, 2]
    return torch.where(seen.returned[0], values, torch.nan).numpy()


def reading(seen: Probe, low: float, high: float, size: tuple[int, int] = READING) -> tuple[Image.Image, str]:
    """The first environment's, and how it is laid out."""
    values = torch.where(seen.valid[0], seen.reading[0], torch.nan).numpy()
    if seen.measure == "height":
        heading = rotations.conjugate(rotations.heading(seen.frame_quat[0, 0]))
        x, y, _ = rotations.rotate(heading, seen.origins[0] - seen.frame_pos[0, 0]).numpy().T
        dots = colours.coloured(ray_values(seen), low, high)
        return _scatter(-y, -x, dots, size, to_scale=True), "from above, with forward at the top"
    if values.ndim == 2 and len(values) == 1:
        x, y, z = _in_sensor_frame(seen).double().numpy().T
        dots = colours.coloured(ray_values(seen), low, high)
        image = _scatter(-np.arctan2(y, x), -np.arctan2(z, np.hypot(x, y)).round(4), dots, size, to_scale=False)
        return image, f"{values.size:,} beams by azimuth and elevation"
    rows, columns = values.shape[-2:]
    image = Image.fromarray(colours.coloured(values.reshape(rows, columns), low, high))
    if values.ndim == 2:
        return image.resize(size, Image.Resampling.NEAREST), f"{rows} rings by {columns} columns"
    zoom = min(size[0] / columns, size[1] / rows)
    fitted = max(round(zoom * columns), 1), max(round(zoom * rows), 1)
    return image.resize(fitted, Image.Resampling.NEAREST), f"{columns} x {rows} pixels"


def _in_sensor_frame(seen: Probe) -> torch.Tensor:
    return rotations.rotate(rotations.conjugate(seen.frame_quat[0, 0]), seen.directions[0])


def _scatter(right: Array, down: Array, dots: Array, size: tuple[int, int], *, to_scale: bool) -> Image.Image:
    """Squares about as large as the gaps between the points."""
    places = np.nan_to_num(np.stack([right, down], -1))
    places -= (places.min(0) + places.max(0)) / 2
    extent = np.maximum(np.ptp(places, axis=0), 1e-6)
    across = len(dots) ** 0.5
    zoom = np.array(size) / extent / (1 + 1.5 / across)
    zoom = np.full(2, zoom.min()) if to_scale else zoom
    width, height = zoom * extent
    side = float(np.clip(max((width * height) ** 0.5 / across, max(width, height) / len(dots)), 2, 24))
    image = Image.new("RGB", size, (246, 247, 249))
    draw = ImageDraw.Draw(image)
    for (x, y), colour in zip((places * zoom + np.divide(size, 2) - side / 2).tolist(), dots.tolist(), strict=True):
        draw.rectangle((x, y, x + side - 1, y + side - 1), tuple(colour))
    return image
