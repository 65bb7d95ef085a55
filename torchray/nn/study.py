"""What a module does to the elements of a tensor, found by trial."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchray.nn.trials import seed_all, varied
from torchray.reading import Description

# A module that draws random numbers is taken to move elements in one way if it does so under this many seeds.
SEEDS = 512
# Results that stay this near to their inputs, as a fraction, are a bias or noise and still metres.
NEAR = 0.15


class Found(NamedTuple):
    shape: tuple[int, ...]
    sources: Tensor | None  # the one element that each result depends on, if there is just one
    shuffles: bool  # there is just one, but it is another at each draw
    miss: float | None
    keeps_unit: bool


def is_identity(sources: Tensor) -> bool:
    return torch.equal(sources.flatten(), torch.arange(sources.numel(), device=sources.device))


def study(function: Callable[[Tensor], Tensor], like: Tensor, described: Description, draws: bool) -> Found:
    """What it does to the elements of its input. Unless it `draws`, one seed will do."""

    def run(value: Tensor, seed: int = 0) -> Tensor:
        seed_all(seed, like.device)
        return function(value.to(like.dtype))[0]

    count, base = like.numel(), varied(like, described)
    index = torch.arange(count, device=like.device).reshape(like.shape)
    spoilt = math.nan if like.is_floating_point() else 12345

    def touched(elements: Tensor, plain: Tensor, seed: int = 0) -> Tensor:
        changed = run(base.masked_fill(elements, spoilt), seed)
        return (changed != plain) & ~(changed.isnan() & plain.isnan()) if repeats else changed.isnan()

    def sources_under(seed: int) -> Tensor | None:
        """Each bit of an element's number splits the input in two, and a result with one source follows one half."""
        plain = run(base, seed)
        sources = torch.zeros_like(plain, dtype=torch.int64)
        for bit in range(max(count - 1, 1).bit_length()):
            upper = (index >> bit & 1).bool()
            high, low = touched(upper, plain, seed), touched(~upper, plain, seed)
            if (high & low).any() or (plain.shape != like.shape[1:] and not (high | low).all()):
                return None
            # One that shows no change, as a comparison may not, is taken to stay in place.
            sources |= (high | ~low & upper[0] if plain.shape == like.shape[1:] else high).long() << bit
        return sources

    plain, half = run(base), base > base.median()
    repeats = torch.equal(plain.nan_to_num(), run(base).nan_to_num())
    sources, shuffles = sources_under(0), False
    for seed in range(1, SEEDS if draws else 0):
        if sources is not None and (touched(half, run(base, seed), seed) & ~half.flatten()[sources]).any():
            sources, shuffles = None, sources_under(seed) is not None
    misses = None if described.miss is None else run(torch.full_like(base, described.miss)).double().flatten()
    steady = misses is not None and torch.allclose(misses, misses[:1], equal_nan=True)
    return Found(
        tuple(plain.shape),
        sources,
        shuffles,
        float(misses[0]) if misses is not None and steady else None,
        _keeps_unit(run, base, plain, sources),
    )


def _keeps_unit(run: Callable[[Tensor], Tensor], base: Tensor, plain: Tensor, sources: Tensor | None) -> bool:
    """Whether it leaves some values as they are, as a clamp does, or all of them near to that."""
    if sources is not None and plain.numel() > 1 and (plain == base.flatten()[sources].to(plain.dtype)).sum() > 1:
        return True
    levels = base.max() * torch.tensor([0.2, 0.5, 0.9], device=base.device)
    results = torch.stack([run(level.expand_as(base)).double().median() for level in levels])
    return bool(((results - levels).abs() <= NEAR * levels).all() or (results.float() == levels.float()).any())
