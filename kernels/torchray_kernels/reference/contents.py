"""Lists what a tree holds."""

import torch
from torch import Tensor

from torchray_kernels import layout


def leaves(lines: Tensor, root: int) -> Tensor:
    """The links of all leaves under a node."""
    words, slots = lines.flatten(), torch.arange(layout.WIDTH, device=lines.device)
    found, links = [], torch.tensor([root], device=lines.device)
    while len(links):
        links = words[(links[:, None] >> layout.TAG_BITS) * layout.LINE + layout.NODE_LINKS + slots].flatten().long()
        tags = links & layout.TAG_MASK
        found.append(links[tags > layout.NODE])
        links = links[tags == layout.NODE]
    return torch.cat(found)


def triangles(lines: Tensor, root: int) -> tuple[Tensor, Tensor]:
    """A surface's triangles [n, 3, 3] and their stored face ids."""
    words, links = lines.flatten(), leaves(lines, root)[:, None]
    start, is_patch = (links >> layout.TAG_BITS) * layout.LINE, links & layout.TAG_MASK == layout.PATCH
    slots = torch.arange(layout.WIDTH, device=lines.device)
    in_patch = torch.tensor(layout.PATCH_AS_BLOCK, device=lines.device).flatten()
    at = start + torch.where(is_patch, in_patch, torch.arange(len(in_patch), device=lines.device))
    corners = words[at].view(torch.float32).double().reshape(-1, 9, layout.WIDTH).mT.reshape(-1, 3, 3)
    stored = words[start + ~is_patch * (layout.BLOCK_FACES + slots)]
    return corners, stored.where(~is_patch, 0).flatten()
