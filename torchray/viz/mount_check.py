"""Finds the usual mistakes in a mount."""

import math
import warnings
from collections.abc import Iterator

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchray import checks
from torchray.errors import MountWarning as MountWarning
from torchray.pipeline.pipeline import Pipeline
from torchray.sensors.enclosure import ENCLOSED, MOVE_IT, all_round, geom_label
from torchray.sensors.sensor import Sensor
from torchray.viz.probe import Hits, Probe, probes

NEAR, MOST = 0.05, 0.5
# How many of the nearest geoms, and of the most hit, are tried for enclosing the sensor.
SUSPECTS = 8
# A mount further out was probably given in millimetres.
FAR_FROM_BODY = 10.0


def check_mount(
    sensor: Sensor | Pipeline, state: TensorDictBase, *, near: float = NEAR, share: float = MOST
) -> list[str]:
    """Warn if the sensor sees the inside of a geom that it sits in, or if more than `share` of its rays end within
    `near` metres, or hit nothing. Returns the messages. Neither the sensor nor the state changes.
    """
    near, share = checks.number("near", near, least=0), checks.probability("share", share)
    messages = [message for seen in probes(sensor, state) for message in faults(seen, near, share)]
    for message in messages:
        warnings.warn(message, MountWarning, stacklevel=2)
    return messages


def faults(seen: Probe, near: float = NEAR, share: float = MOST) -> Iterator[str]:
    """Each kind of fault once, as the environment that has it worst shows it."""
    posed = torch.cat([seen.frame_pos, seen.frame_quat], -1).isfinite().flatten(1).all(1)
    if not posed.all():
        yield _placed(~posed, int((~posed).nonzero()[0]), "the sensor's pose is NaN or infinite, so it sees nothing.")
    real = seen.directions.any(-1) & posed[:, None]

    def share_of(rays: Tensor) -> Tensor:
        return (rays & real).sum(1) / real.sum(1).clamp(min=1)

    inside = torch.zeros_like(posed)
    for geom in _suspects(seen):
        on_it = seen.in_range & (seen.hits.geom_id == geom)
        within = _sits_inside(seen, geom, on_it) & ~inside
        if within.any():
            shares = share_of(on_it) * within
            env, label = int(shares.argmax()), geom_label(seen.scene, geom)
            hidden = f", though min_distance hides what is within {seen.min_distance:g} m" if seen.min_distance else ""
            text = f"the sensor sits inside {label}, and {_percent(shares[env])} of its rays end on it{hidden}."
            yield _placed(within, env, f"{text} {MOVE_IT}")
        inside |= within

    # What lies nearest, clipped or not: a ray that is clipped into a solid ends on its far side.
    first = seen.world.cast(seen.scene, seen.origins, seen.directions)
    near = max(near, seen.blind_distance)
    entered = (first.distance < near) & (first.geom_id == seen.hits.geom_id)
    blocked = seen.in_range & ((seen.hits.distance < near) | entered)
    shares = share_of(blocked) * ~inside
    if (shares > share).any():
        env = int(shares.argmax())
        label = geom_label(seen.scene, _commonest(seen.hits.geom_id[env][blocked[env]]))
        text = f"{_percent(shares[env])} of the rays are stopped within {100 * near:g} cm, most of them by {label}."
        yield _placed(shares > share, env, f"{text} {MOVE_IT}")

    shares = share_of(~seen.in_range)
    if (shares > share).any():
        env = int(shares.argmax())
        cause = _cause_of_misses(seen, first, env, ~seen.in_range[env] & real[env])
        yield _placed(shares > share, env, f"{_percent(shares[env])} of the rays hit nothing. {cause}")


def summary(seen: Probe) -> str:
    """How many rays return, and from which geoms."""
    lines, rays = [f"{seen.valid.float().mean():.0%} of {seen.valid.numel():,} rays return."], seen.returned.numel()
    counts, geoms = seen.hits.geom_id[seen.returned].long().bincount().sort(descending=True, stable=True)
    for count, geom in zip(counts[:4].tolist(), geoms.tolist(), strict=False):
        if count:
            lines.append(f"{count / rays:7.1%} end on {geom_label(seen.scene, geom)}")
    return "\n".join(lines)


def _suspects(seen: Probe) -> list[int]:
    geoms, distances = seen.hits.geom_id[seen.in_range].long(), seen.hits.distance[seen.in_range]
    counts = torch.bincount(geoms, minlength=len(seen.scene.kind))
    nearest = torch.full((len(counts),), math.inf).scatter_reduce(0, geoms, distances, "amin")
    ranked = torch.cat([counts.argsort(descending=True)[:SUSPECTS], nearest.argsort()[:SUSPECTS]])
    return [geom for geom in dict.fromkeys(ranked.tolist()) if counts[geom] and seen.scene.kind[geom] != "plane"]


def _sits_inside(seen: Probe, geom: int, on_it: Tensor) -> Tensor:
    """By environment, whether the shortest of the rays that end on this geom starts inside it."""
    shortest = torch.where(on_it, seen.hits.distance, math.inf).argmin(1)
    rays = seen.scene.select(geoms=[geom]), seen.origins[torch.arange(len(on_it)), shortest][:, None], all_round()
    hits = seen.world.cast(*rays)
    enclosed = hits.hit
    # A static mesh whose faces look inward is a room. On a robot, it is a hollow shell.
    if seen.scene.static[geom]:
        enclosed = enclosed & (hits.distance < seen.world.cast(*rays, cull_backfaces=True).distance)
    return on_it.any(1) & (enclosed.float().mean(1) >= ENCLOSED)


def _cause_of_misses(seen: Probe, first: Hits, env: int, missed: Tensor) -> str:
    if not seen.scene.selected.any():
        return "No geom is selected; check the groups and exclusions."
    offset = (seen.frame_pos[env] - seen.carriers[env]).norm(dim=-1).max()
    if offset > FAR_FROM_BODY:
        return f"The mount is {offset:.3g} m from its body; positions are in metres."
    beyond = missed & seen.hits.hit[env]
    if 2 * beyond.sum() > missed.sum():
        label = geom_label(seen.scene, _commonest(seen.hits.geom_id[env][beyond]))
        distance = seen.hits.distance[env][beyond].median()
        return f"Past max_distance they would meet {label}, some {distance:.3g} m away."
    passed = missed & first.hit[env]
    if 2 * passed.sum() > missed.sum():
        label = geom_label(seen.scene, _commonest(first.geom_id[env][passed]))
        return f"They pass {label}, which min_distance or cull_backfaces hides."
    if seen.measure == "height":
        return "Nothing selected lies under them; for ground above the mount, give the scan a lift."
    rise = math.degrees(seen.directions[env][missed][:, 2].clamp(-1, 1).asin().mean())
    return (
        f"They point {abs(rise):.0f} degrees {'above' if rise >= 0 else 'below'} the horizon on average. "
        "Check the mount's rotation (wxyz) and convention, and that the scene has something there."
    )


def _commonest(geoms: Tensor) -> int:
    return int(geoms.long().bincount().argmax())


def _percent(share: Tensor) -> str:
    return "under 1%" if share < 0.01 else f"{share:.0%}"


def _placed(faulty: Tensor, env: int, text: str) -> str:
    if len(faulty) == 1:
        return text[0].upper() + text[1:]
    return f"In {int(faulty.sum())} of {len(faulty)} environments, such as number {env}: {text}"
