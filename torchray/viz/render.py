"""Draws a sensor in its scene with torchray's own rays, since training machines seldom have OpenGL."""

import math
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn.functional import normalize

from torchray import rotations
from torchray.checks import Array
from torchray.scene import Scene
from torchray.viz import colours
from torchray.viz.probe import Hits, Probe, World

# Pictures are drawn this much larger, and then reduced to smooth their edges.
OVERSAMPLE = 2
HALF_FOV = math.radians(19)
ELEVATION = math.radians(26)
UP = torch.tensor([0.0, 0, 1])
SKY, PLANE, STATIC = torch.tensor([(240, 244, 250), (226, 227, 226), (214, 205, 188.0)])
MOVING, CARRIER = torch.tensor([(132, 150, 176), (70, 170, 175.0)])
RAY = (20, 150, 215)
RAYS_DRAWN = 10
# How much of a geom that the sensor does not see covers what is behind it.
GHOST = 0.45


class Eye(NamedTuple):
    pos: Tensor
    axes: Tensor  # rows: forward, right, down
    size: tuple[int, int]  # width, height
    cut: tuple[Tensor, Tensor] | None  # a point and a normal; all behind this plane is left out

    @property
    def focal(self) -> float:
        return min(self.size) / 2 / math.tan(HALF_FOV)

    def project(self, points: Tensor) -> Tensor:
        """Pixels [..., 2], as x and y. NaN behind the eye."""
        local = (points - self.pos) @ self.axes.T
        pixels = self.focal * local[..., 1:] / local[..., :1] + torch.tensor(self.size) / 2
        return torch.where(local[..., :1] > 0, pixels, math.nan)

    def pixels(self) -> Tensor:
        """Unit directions [height * width, 3]."""
        x, y = ((torch.arange(side) + 0.5 - side / 2) / self.focal for side in self.size)
        forward, right, down = self.axes
        return normalize(forward + x[:, None] * right + y[:, None, None] * down, dim=-1).reshape(-1, 3)

    def starts(self, directions: Tensor) -> Tensor:
        if self.cut is None:
            return self.pos.expand_as(directions)
        point, normal = self.cut
        along = ((point - self.pos) @ normal) / (directions @ normal)
        return torch.where(along[:, None] > 0, self.pos + along[:, None] * directions, math.nan)


def overview(seen: Probe, context: Scene, size: tuple[int, int], hit_colours: Array) -> Image.Image:
    """The sensor, its body and most of its hits, from behind. `seen` is of one environment."""
    sensor, points = _position(seen), seen.hits.point[0][seen.returned[0]]
    distances = (points - sensor).norm(dim=-1)
    points = points[distances <= distances.quantile(0.85)] if len(points) else points
    reach = _reach(seen, context)
    framed = torch.cat([points, torch.stack([sensor - reach, sensor + reach]), seen.carriers[0].nan_to_num(0, 0, 0)])
    centre = (framed.amin(0) + framed.amax(0)) / 2
    radius = float((framed - centre).norm(dim=-1).max())
    return _draw(seen, context, _eye(seen, context, centre, radius, -125, size), hit_colours)


def close_up(seen: Probe, context: Scene, size: tuple[int, int], hit_colours: Array) -> Image.Image:
    """The mount on its robot, from the front."""
    eye = _eye(seen, context, _position(seen), 0.7 * _reach(seen, context), 55, size)
    return _draw(seen, context, eye, hit_colours)


def spread_rays(seen: Probe) -> tuple[Tensor, Tensor]:
    """The starts and ends of a few rays that outline the field of view. Those that miss end at a typical distance."""
    real = seen.directions[0].any(-1) & (seen.origins[0] + seen.directions[0]).isfinite().all(-1)
    origins, directions = seen.origins[0][real], seen.directions[0][real]
    distance, ends = seen.hits.distance[0][real], seen.in_range[0][real]
    if not len(origins):
        return origins, origins
    typical = distance[ends].median() if ends.any() else seen.far[0].min().clamp(max=1)
    tips, chosen = origins + directions, []
    gap = (tips - tips.mean(0)).norm(dim=-1)
    for _ in range(min(RAYS_DRAWN, len(tips))):
        chosen.append(int(gap.argmax()))
        to_chosen = (tips - tips[chosen[-1]]).norm(dim=-1)
        gap = to_chosen if len(chosen) == 1 else torch.minimum(gap, to_chosen)
    return origins[chosen], (origins + torch.where(ends, distance, typical)[:, None] * directions)[chosen]


def geom_colours(seen: Probe, context: Scene) -> Tensor:
    carried = torch.isin(context.body, torch.tensor([body for body in seen.bodies if body], dtype=torch.int64))
    fixed = torch.where(_planes(context)[:, None], PLANE, STATIC)
    return torch.where(carried[:, None], CARRIER, torch.where(context.static[:, None], fixed, MOVING))


def _planes(scene: Scene) -> Tensor:
    return torch.tensor([kind == "plane" for kind in scene.kind], dtype=torch.bool)


def _position(seen: Probe) -> Tensor:
    return seen.frame_pos[0].mean(0).nan_to_num(0, 0, 0)


def _reach(seen: Probe, context: Scene) -> float:
    """About the size of the robot: how far from the sensor its moving bodies are."""
    bodies = context.body[context.selected & ~context.static].unique()
    if seen.world.body_pos is None or not len(bodies):
        return 0.5
    distances = (seen.world.body_pos[0].cpu()[bodies] - _position(seen)).norm(dim=-1)
    return float(distances.nanmedian().nan_to_num(0.5).clamp(0.35, 3))


def _eye(seen: Probe, context: Scene, centre: Tensor, radius: float, turn_deg: float, size: tuple[int, int]) -> Eye:
    """Sees a sphere whole, from `turn_deg` left of the sensor's heading, with any wall before the sensor cut away."""
    w, _, _, z = rotations.heading(seen.frame_quat[0, 0]).nan_to_num(0).tolist()
    azimuth, level = 2 * math.atan2(z, w) + math.radians(turn_deg), math.cos(ELEVATION)
    forward = -torch.tensor([level * math.cos(azimuth), level * math.sin(azimuth), math.sin(ELEVATION)])
    right = normalize(torch.linalg.cross(forward, UP), dim=0)
    pos, sensor = centre - forward * 0.92 * radius / math.sin(HALF_FOV), _position(seen)
    walls = context.select(geoms=context.static)
    wall = _cast(seen.world, walls, sensor[None], (pos - sensor)[None])
    blocked = bool(wall.hit[0] and wall.distance[0] < (pos - sensor).norm())
    cut = (wall.point[0] + 1e-3 * radius * wall.normal[0], wall.normal[0]) if blocked else None
    axes = torch.stack([forward, right, torch.linalg.cross(forward, right)])
    return Eye(pos, axes, (OVERSAMPLE * size[0], OVERSAMPLE * size[1]), cut)


def _cast(world: World, scene: Scene, origins: Tensor, directions: Tensor) -> Hits:
    return Hits(*(part[0] for part in world.cast(scene, origins[None], directions[None])))


def _draw(seen: Probe, context: Scene, eye: Eye, hit_colours: Array) -> Image.Image:
    directions, palette = eye.pixels(), geom_colours(seen, context)
    starts = eye.starts(directions)
    solid = _cast(seen.world, seen.scene, starts, directions)
    ghost = _cast(seen.world, context.select(geoms=~seen.scene.selected), starts, directions)
    pixels = _shaded(solid, directions, palette, context, eye)
    cover = (GHOST * (ghost.distance < solid.distance))[:, None]
    pixels = torch.lerp(pixels, _shaded(ghost, directions, palette, context, eye), cover)
    canvas = pixels.reshape(eye.size[1], eye.size[0], 3).byte().numpy()

    returned = seen.returned[0]
    side = int(np.clip(0.35 * min(eye.size) / math.sqrt(max(int(returned.sum()), 1)), 3, 9))
    _splat(canvas, seen, eye, seen.hits.point[0][returned], hit_colours[returned.numpy()], side)
    first, last = spread_rays(seen)
    along = torch.lerp(first, last, torch.linspace(0, 1, 4 * max(eye.size))[:, None, None] ** 2).reshape(-1, 3)
    _splat(canvas, seen, eye, along, np.broadcast_to(RAY, along.shape), 2)
    image = Image.fromarray(canvas)
    for pos, quat in zip(seen.frame_pos[0], seen.frame_quat[0], strict=True):
        _draw_frame(image, eye, pos, quat, labelled=len(seen.bodies) == 1)
    return image.reduce(OVERSAMPLE)


def _shaded(hits: Hits, directions: Tensor, palette: Tensor, scene: Scene, eye: Eye) -> Tensor:
    """Lit from above the eye's left shoulder. Planes get squares of half a metre, for scale."""
    if not hits.hit.any():
        return torch.broadcast_to(SKY, directions.shape)
    light = normalize(1.2 * UP - 0.5 * eye.axes[0] - 0.6 * eye.axes[1], dim=0)
    shade = 0.55 + 0.35 * (hits.normal @ light) - 0.2 * (hits.normal * directions).sum(-1)
    geoms = hits.geom_id.long()
    # Just off the surface, so that a plane on a square's boundary does not flicker.
    dark = (2 * (hits.point + 0.01 * hits.normal)).floor().sum(-1) % 2 * _planes(scene)[geoms]
    shade = shade * (1 - 0.06 * dark)
    return torch.where(hits.hit[:, None], (palette[geoms] * shade[:, None]).clamp(0, 255), SKY)


def _splat(canvas: Array, seen: Probe, eye: Eye, points: Tensor, point_colours: Array, side: int) -> None:
    """Draw as squares the points that nothing solid hides."""
    if not len(points):
        return
    directions = normalize(points - eye.pos, dim=-1)
    starts, distance = eye.starts(directions), (points - eye.pos).norm(dim=-1)
    clear = (starts - eye.pos).norm(dim=-1) + _cast(seen.world, seen.scene, starts, directions).distance
    corners = eye.project(points) - side / 2
    shown = (clear > 0.998 * distance) & ((corners >= 0) & (corners < torch.tensor(eye.size) - side)).all(-1)
    (x, y), point_colours = corners[shown].round().long().numpy().T, point_colours[shown.numpy()]
    for down, across in np.ndindex(side, side):
        canvas[y + down, x + across] = point_colours


def _draw_frame(image: Image.Image, eye: Eye, pos: Tensor, quat: Tensor, *, labelled: bool) -> None:
    """Over everything, so that a sensor inside a geom still shows."""
    length = (0.1 if labelled else 0.05) * max(eye.size) * (pos - eye.pos).norm() / eye.focal
    centre, tips = eye.project(pos), eye.project(pos + length * rotations.matrix(quat).T)
    if not tips.isfinite().all() or not centre.isfinite().all():
        return
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(14 * OVERSAMPLE)
    for name, tip, colour in zip("xyz", tips, colours.AXES, strict=True):
        line = [*centre.tolist(), *tip.tolist()]
        draw.line(line, "white", 5 * OVERSAMPLE)
        draw.line(line, colour, 3 * OVERSAMPLE)
        if labelled:
            x, y = (tip + 9 * OVERSAMPLE * normalize(tip - centre, dim=0)).tolist()
            draw.text((x, y), name, colour, font, "mm", stroke_width=OVERSAMPLE, stroke_fill="white")
