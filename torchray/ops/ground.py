"""Rays that may start in the ground, as a height scan's do. Those read the surface above them.

Every ray is cast from `headroom` before its true start. One that meets nothing on that stretch is done, which over
open terrain is all of them. For the others, the tops and bottoms on it say whether the start lies in a solid.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchray import limits
from torchray.ops import rays as in_torch
from torchray.ops.arguments import OUTPUTS
from torchray_kernels import layout
from torchray_kernels.query import Geometry, Hits, Kernel, Poses, Rays

# The CPU stops when no ray has more above it. A GPU cannot be asked that, and looks at this many.
LAYERS_ON_A_GPU = 6
# Solids that are nearer to each other than this touch.
TOUCH = 1e-3


def _can_ask(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _all_beyond(measured: Tensor, offset: Tensor | float, start: float) -> bool:
    """In one pass. A miss may make it false, which only costs time."""
    return not measured.numel() or float(measured.min()) >= start + float(
        offset if isinstance(offset, float) or offset.numel() == 1 else offset.max()
    )


def trace(kernel: Kernel, geometry: Geometry, rays: Rays, poses: Poses, hits: Hits, headroom: float) -> None:
    """`min_distance` counts from the true start, and the distance and `max_distance` from the origins as given."""
    kernel(geometry, rays._replace(min_distance=0.0) if rays.min_distance else rays, poses, hits)
    assert hits.distance is not None
    assert hits.hit is not None
    (gain, offset), start = in_torch.scale(rays), headroom + rays.min_distance
    if _can_ask(hits.hit) and rays.gain is None and _all_beyond(hits.distance, offset, start):
        return
    distance = hits.distance - offset
    covered = ((distance if rays.gain is None else distance / gain) < start) & hits.hit
    if rays.active is not None:
        covered &= rays.active[:, None]
    if _can_ask(covered) and not covered.any():
        return
    origins, directions = (part.expand(*covered.shape, 3) for part in in_torch.in_world(rays))
    plain = Rays(origins, normalize(directions, dim=-1), 0.0, headroom, True, active=covered.any(1))
    top = _top_of_solid(kernel, geometry, plain, poses, covered)
    near = torch.where(covered, torch.where(top < headroom, top - TOUCH / 2, start), layout.HUGE)
    again = plain._replace(max_distance=rays.max_distance, cull_backfaces=rays.cull_backfaces, near=near)
    found = Hits(*(None if output is None else torch.empty_like(output) for output in hits))
    kernel(geometry, again._replace(far=in_torch.limits(rays)[1]), poses, found)
    results = in_torch.measured(rays, {name: x for name, x in zip(Hits._fields, found, strict=True) if x is not None})
    for name, result in results.items():
        output = getattr(hits, name)
        torch.where(covered if output.dim() == 2 else covered[..., None], result, output, out=output)


def _top_of_solid(kernel: Kernel, geometry: Geometry, down: Rays, poses: Poses, covered: Tensor) -> Tensor:
    """How far along each ray the solids begin that reach down to its true start without a gap; else that start."""
    start = down.max_distance
    # The front faces that a ray meets going down are tops, and those going up from its start are bottoms.
    both = down._replace(
        origins=torch.cat([down.origins, down.origins + start * down.directions], 1),
        directions=torch.cat([down.directions, -down.directions], 1),
    )
    hit, layers = covered.repeat(1, 2), list[tuple[Tensor, Tensor]]()
    distance, geom = torch.zeros_like(hit, dtype=torch.float32), torch.full_like(hit, -1, dtype=torch.int32)
    for _ in range(limits.LIMITS["passes"] if _can_ask(covered) else LAYERS_ON_A_GPU + 1):
        onward = both._replace(near=torch.where(hit, distance, layout.HUGE), passed=geom.float(), active=hit.any(1))
        distance, hit, geom = (torch.zeros_like(hit, dtype=OUTPUTS[name][0]) for name in ("distance", "hit", "geom_id"))
        kernel(geometry, onward, poses, Hits(distance, hit, geom_id=geom))
        layers.append((distance, torch.where(hit, geom, -1)))
        if _can_ask(hit) and not hit.any():
            break
    (tops, ups), (top_ids, bottom_ids) = (torch.stack(part).chunk(2, -1) for part in zip(*layers, strict=True))
    bottoms, surface = start - ups, torch.full_like(tops[0], start)
    for top, geom in zip(tops.flip(0)[1:], top_ids.flip(0)[1:], strict=True):
        own = bottom_ids == geom
        # A bottom level with this top is of a part that stands on it, if the geom has a top to spare, else its own.
        spare = (top_ids == geom).sum(0) > own.sum(0)
        end = torch.where(own & (bottoms > top + torch.where(spare, TOUCH, -TOUCH)), bottoms, start).amin(0)
        surface = torch.where((geom >= 0) & (end >= surface - TOUCH * (surface < start)), top, surface)
    # A ray with more above it than was looked at is taken to be in the open.
    return torch.where(hit.unflatten(1, (2, -1)).any(1), start, surface)
