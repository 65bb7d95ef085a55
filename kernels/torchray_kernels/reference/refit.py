"""The twin of the kernels' refits, in torch. It reads the mask of rows on the host."""

from itertools import pairwise

import torch
from torch import Tensor

from torchray_kernels import layout
from torchray_kernels.query import GeomRefit, SurfaceRefit
from torchray_kernels.reference.brute_force import rotation_of


def refit_geoms(call: GeomRefit) -> None:
    envs, leaves = call.rows.nonzero()[:, 0], call.leaves
    variants, changed = call.variants[envs], call.changed.long()
    nodes, records = variants[:, : call.first_record].flatten(1), variants[:, call.first_record :]
    records[:, changed] = _records(call, envs, changed, records[:, changed, layout.GEOM_PLACE])
    if leaves and len(envs):
        levels = call.levels.tolist()
        cost, built = _hang(nodes, records[:, :leaves], levels), nodes.view(torch.float32)[:, layout.ROOT_COST]
        spoiled = ~((cost < built * layout.SPOILED) & (cost * layout.SPOILED > built))
        places = _places(_boxes(records[spoiled, :leaves])[0]).int()
        records[spoiled, :leaves, layout.GEOM_PLACE] = places
        built[spoiled] = _hang(nodes, records[:, :leaves], levels)[spoiled]
        nodes[spoiled] = _ordered(nodes[spoiled])
    call.variants[envs] = variants


def refit_surface(call: SurfaceRefit) -> None:
    levels, copies = call.levels.tolist(), call.rows.nonzero()[:, 0]
    first = call.first_line + copies * levels[-1]
    own = call.surfaces[call.first_line :][: len(call.rows) * levels[-1]].view(len(call.rows), -1)
    words, given = own[copies], call.sources >= 0
    reals = words.view(torch.float32)
    reals[:, : len(given)][:, given] = call.values[copies][:, call.sources[given].long()]
    if len(copies):
        slots = _slots(levels[0], levels[-1], words.device)
        links = words[0, slots + layout.NODE_LINKS].long()
        for tag, corners in ((layout.TRIANGLES, torch.arange(72)), (layout.PATCH, torch.tensor(layout.PATCH_AS_BLOCK))):
            chosen = links & layout.TAG_MASK == tag
            start = ((links[chosen] >> layout.TAG_BITS) - first[0]) * layout.LINE
            points = reals[:, start[:, None, None, None] + corners.to(start.device).view(3, 3, layout.WIDTH)]
            _put_boxes(reals, slots[chosen], points.amin((2, 4)), points.amax((2, 4)))
        _refit_nodes(words, levels, int(first[0]))
    own[copies] = words


def _records(call: GeomRefit, envs: Tensor, changed: Tensor, places: Tensor) -> Tensor:
    values, slots = call.values[envs][:, changed], call.slots[changed]
    size, pos, quat, surface, flags = values.split([3, 3, 4, 1, 2], -1)
    records = slots.expand(len(envs), -1, -1).clone()
    reals, anchor, kind = records.view(torch.float32), slots.view(torch.float32).double(), slots[:, layout.GEOM_KIND]
    turn = rotation_of(pos, quat)
    good = turn.isfinite().all(-1).all(-1)
    anchor_turn, pos = anchor[:, :9].unflatten(1, (3, 3)), pos.double().where(good[..., None], 0)
    rotation = anchor_turn @ turn.where(good[..., None, None], 0)
    position = anchor[:, layout.GEOM_POSITION : layout.GEOM_HALF] + (anchor_turn @ pos[..., None])[..., 0]

    terms = slots[:, layout.SLOT_TERMS :][:, :3, None] >> torch.arange(3, device=slots.device) & 1 == 1
    half = size[..., None, :].where(terms, 0).sum(-1)
    sized = ((half >= layout.MIN_SIZE) & (half <= layout.MAX_LENGTH)).all(-1)
    sized &= (kind != layout.CAPSULE) | (size[..., 1] >= 0)
    is_plane, is_surface = kind == layout.PLANE, kind == layout.SURFACE
    sized = torch.where(is_plane, (size[..., :2] >= 0).all(-1), sized)
    flat = size.where(size > 0, layout.HUGE).clamp(max=layout.HUGE) * size.new_tensor([1, 1, 0])
    half = torch.where(is_plane[:, None], flat, half).where(sized[..., None], 0)

    known = (surface[..., 0] >= slots[:, layout.SLOT_FIRST]) & (surface[..., 0] < slots[:, layout.SLOT_END])
    row = surface[..., 0].long().where(known, slots[:, layout.SLOT_FIRST])
    copies = call.bank[row, layout.BANK_COPIES]
    entry = call.bank[torch.where(copies != 0, copies + envs[:, None], row)]
    unturned = rotation @ entry.view(torch.float32)[..., :9].unflatten(-1, (3, 3)).double().mT
    reals[..., :9] = torch.where(is_surface[:, None, None], unturned, rotation).flatten(2)
    reals[..., layout.GEOM_POSITION : layout.GEOM_HALF] = position
    for words in (slice(layout.GEOM_HALF, layout.GEOM_KIND), slice(layout.GEOM_ROOT, layout.GEOM_END)):
        records[..., words] = entry[..., words] * is_surface[:, None]
    records[..., layout.GEOM_OVAL] = entry[..., layout.GEOM_OVAL] * is_surface
    box = reals[..., layout.GEOM_HALF : layout.GEOM_KIND].unflatten(-1, (2, 3))
    box[..., 0, :] = torch.where(is_surface[:, None], box[..., 0, :], half)
    shaped = torch.where(is_surface, known & (entry[..., layout.GEOM_HIDDEN] == 0), sized)
    records[..., layout.GEOM_HIDDEN] = ~(good & shaped & (flags != 0).all(-1))
    records[..., layout.GEOM_PLACE] = places
    offset = position.norm(dim=-1) * (slots[:, layout.GEOM_FIXED] == 0)
    reals[..., layout.GEOM_RADIUS] = offset + box.double().abs().sum(-2).norm(dim=-1)
    return records


def _boxes(records: Tensor) -> tuple[Tensor, Tensor]:
    """Centres and half extents in the world."""
    rotation, position, half, centre = records.view(torch.float32)[..., : layout.GEOM_KIND].split([9, 3, 3, 3], -1)
    rotation = rotation.unflatten(-1, (3, 3))
    return position + (rotation * centre[..., None, :]).sum(-1), (rotation.abs() * half[..., None, :]).sum(-1)


def _slots(first_line: int, end_line: int, device: torch.device) -> Tensor:
    nodes = torch.arange(first_line * layout.LINE, end_line * layout.LINE, layout.NODE_WORDS, device=device)
    return (nodes[:, None] + torch.arange(layout.WIDTH, device=device)).flatten()


def _put_boxes(reals: Tensor, slots: Tensor, low: Tensor, high: Tensor) -> None:
    """`slots` are [n] or [rows, n], and the corners [rows, n, 3]."""
    padding = layout.PADDING * low.abs().maximum(high.abs()).amax(-1, keepdim=True)
    empty = (low > high).any(-1, keepdim=True)
    box = torch.cat([((low + high) / 2).where(~empty, 0), ((high - low) / 2 + padding).where(~empty, -layout.HUGE)], -1)
    at = slots[..., None] + layout.WIDTH * torch.arange(6, device=slots.device)
    reals.scatter_(1, at.expand_as(box).flatten(1), box.flatten(1))


def _bounds(reals: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
    at = nodes[:, None] + torch.arange(layout.NODE_LINKS, device=nodes.device)
    centre, half = reals[:, at].unflatten(-1, (2, 3, layout.WIDTH)).unbind(2)
    return (centre - half).amin(-1), (centre + half).amax(-1)


def _refit_nodes(words: Tensor, levels: list[int], first_line: int) -> None:
    """All rows have the links of the first, whose tree lies at `first_line`."""
    reals = words.view(torch.float32)
    for start, end in reversed(list(pairwise(levels[:-1]))):
        slots = _slots(start, end, words.device)
        links = words[0, slots + layout.NODE_LINKS].long()
        inner = links & layout.TAG_MASK == layout.NODE
        _put_boxes(reals, slots[inner], *_bounds(reals, ((links[inner] >> layout.TAG_BITS) - first_line) * layout.LINE))


def _hang(nodes: Tensor, records: Tensor, levels: list[int]) -> Tensor:
    """Returns the trees' costs."""
    reals, bottom = nodes.view(torch.float32), _slots(levels[-2], levels[-1], nodes.device)
    (centre, half), shown = _boxes(records), records[..., layout.GEOM_HIDDEN] == 0
    half, slots = half.where(shown[..., None], -layout.HUGE), bottom[records[..., layout.GEOM_PLACE].long()]
    _put_boxes(reals, slots, centre - half, centre + half)
    rows = nodes.shape[1] // layout.GEOM_WORDS + torch.arange(records.shape[1], dtype=torch.int32, device=nodes.device)
    nodes.scatter_(1, slots + layout.NODE_LINKS, (rows << layout.TAG_BITS | layout.GEOM) * shown)
    _refit_nodes(nodes, levels, 0)
    low, high = _bounds(reals, bottom[:: layout.WIDTH])
    return (high - low).clamp(min=0).sum((1, 2)) + layout.TINY


def _places(centres: Tensor) -> Tensor:
    """Each run of leaves is sorted along its longest axis, and then each half of it, down to a node's eight."""
    rows, leaves, _ = centres.shape
    order, size = torch.arange(leaves, device=centres.device).repeat(rows, 1), 1 << (leaves - 1).bit_length()
    while size > layout.WIDTH:
        points = centres.gather(1, order[..., None].expand(-1, -1, 3))
        runs = torch.cat([points, points[:, -1:].expand(-1, -leaves % size, -1)], 1).unflatten(1, (-1, size))
        axis = (runs.amax(2, keepdim=True) - runs.amin(2, keepdim=True)).argmax(-1, keepdim=True)
        keys = runs.gather(3, axis.expand(-1, -1, size, -1)).flatten(1)
        keys[:, leaves:] = torch.inf
        within = keys.unflatten(1, (-1, size)).argsort(dim=2, stable=True)
        starts = size * torch.arange(within.shape[1], device=centres.device)[:, None]
        order, size = order.gather(1, (within + starts).flatten(1)[:, :leaves]), size // 2
    return order.argsort(1)


def _ordered(words: Tensor) -> Tensor:
    nodes = words.unflatten(1, (-1, layout.NODE_WORDS))
    centres = nodes.view(torch.float32)[..., : layout.NODE_HALF].unflatten(-1, (3, layout.WIDTH))
    signs = centres.new_tensor([[1, 1, 1], [-1, 1, 1], [1, -1, 1], [-1, -1, 1]])
    slots = (signs[..., None] * centres[..., None, :, :]).sum(-2).argsort(-1)
    digits = slots << 4 * torch.arange(layout.WIDTH, device=words.device)
    nodes[..., layout.NODE_ORDER : layout.NODE_PARENT] = digits.sum(-1)
    return words
