"""Users' stages and plain modules, which are tried out at construction to learn what they do to a reading."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torchray.clock import Clock, Tick
from torchray.errors import TorchrayError
from torchray.ledger import Ledger
from torchray.module import by_row, tensors_of
from torchray.nn.stage import Stage, need_whole, plain_attributes
from torchray.reading import IMAGE, Description, Reading, axes_of

# A module that draws random numbers is taken to move elements in one way if it does so under this many seeds.
SEEDS = 16
# Results that stay this near to their inputs, as a fraction, are a bias or noise and still metres.
NEAR = 0.15


def trial(stage: Stage, example: Reading) -> Callable[[Reading], Reading]:
    """A copy of the stage as a function of one environment, at an episode's start."""
    twin = copy.deepcopy(stage).eval()

    def run(reading: Reading) -> Reading:
        twin.allocate(1, example)
        tick = Clock(1).to(example.value.device)(1, {}, Ledger())
        tick.dice.key = torch.ones((1, 2), dtype=torch.int32, device=example.value.device)
        given = reading.replace(value=reading.value.clone(), valid=reading.valid.clone(), tick=tick)
        try:
            return twin.step(given, tick)
        except (RuntimeError, TypeError, IndexError) as error:
            found = f"{example.value.dtype} [envs, {', '.join(map(str, example.value.shape[1:]))}]"
            name = type(getattr(stage, "module", stage)).__name__
            raise TorchrayError(f"the stage {name} cannot take {found}: {error}") from error

    return run


class Foreign(Stage):
    """Makes the mask, the other outputs and the description follow whatever its module does to the value."""

    def __init__(self, module: Module) -> None:
        super().__init__()
        self.module = module.unbound() if isinstance(module, Stage) else module
        self.is_stage = isinstance(module, Stage)
        self.sources: Tensor | None = None  # of each element of the result, if it moves them
        self.mixes = self.rescales = self.random = False

    def spec(self) -> dict[str, Any]:
        return self.module.spec() if isinstance(self.module, Stage) else plain_attributes(self.module)

    def examine(self, example: Reading) -> Description:
        """In place of `bind`."""
        given = example.description
        declared = self.module.bind(given) if isinstance(self.module, Stage) else None
        if self.is_stage and not isinstance(declared, Description):
            raise TorchrayError(f"{type(self.module).__name__}.bind must return a description, such as the one it got")
        example = self._taken(example.replace(valid=torch.ones_like(example.valid)))
        described, run = example.description, trial(_Bare(self.to(example.value.device).module), example)
        found = _study(lambda value: run(example.replace(value=value)).value, example.value, described)
        self.mixes, self.random = found.sources is None, found.random
        in_place = found.shape == example.value.shape[1:] and (found.sources is None or _is_identity(found.sources))
        if not in_place and found.sources is not None:
            need_whole(self.module, described)
            self.sources = self.own(found.sources)
        if isinstance(self.module, Stage):
            # Its own word counts, and it answers for its mask if it keeps the shape.
            self.mixes &= not in_place
            if type(self.module).bind is not Stage.bind and declared is not None:
                self.rescales = declared.unit != given.unit
                return declared.settle() if self.mixes else declared
        # What a module with weights makes of metres and of a miss changes as it learns.
        if list(self.module.parameters()):
            found = found._replace(miss=None, keeps_unit=False)
        self.rescales = not found.keeps_unit
        if len(found.shape) != len(described.axes):
            described = described.settle().replace(axes=axes_of(found.shape))
            self.mixes |= len(described.outputs) > 1
        described = described.settle() if self.mixes else described
        return described.replace(unit=described.unit if found.keeps_unit else None, miss=found.miss)

    def allocate(self, envs: int, example: Reading) -> None:
        if isinstance(self.module, Stage):
            self.module.allocate(envs, example)
            self.module.held = tuple(name for name in tensors_of(self.module) if name != "_anchor")

    def _taken(self, reading: Reading) -> Reading:
        """A plain module is given the first output."""
        return (
            reading
            if self.is_stage or reading.description.outputs[0] == reading.description.quantity
            else reading.settle()
        )

    def step(self, reading: Reading, tick: Tick) -> Reading:
        reading = self._taken(reading)
        # Copies, since it may work in place, and another branch may read the same tensors.
        given = reading.replace(
            value=reading.value.clone(), valid=reading.valid.clone() if self.is_stage else reading.valid
        )
        result = _call(self.module, given, tick)
        value, valid, has_mask = result.value, result.valid, result.valid is not given.valid
        if self.sources is not None:
            valid = valid if has_mask else self._moved(_spread(reading))
            if result.pixels is given.pixels:
                result = result.replace(
                    pixels={name: reading.each_axis(self._moved, x) for name, x in reading.pixels.items()}
                )
        elif self.mixes and not has_mask:
            valid = _any_return(reading, value)
        if self.mixes:
            return reading.settle().replace(value=value, valid=valid)
        if self.rescales and result.pixels:
            metres = reading.value if self.sources is None else self._moved(reading.value)
            result = result.replace(pixels={"metres": metres, **result.pixels})
        return result.replace(valid=valid)

    def _moved(self, x: Tensor) -> Tensor:
        sources: Any = self.sources
        return x.flatten(1).index_select(1, sources.flatten()).reshape(x.shape[0], *sources.shape)


class _Bare(Stage):
    """A module with nothing done for it."""

    def __init__(self, module: Module) -> None:
        super().__init__()
        self.module = module

    def allocate(self, envs: int, example: Reading) -> None:
        if isinstance(self.module, Stage):
            self.module.allocate(envs, example)

    def step(self, reading: Reading, tick: Tick) -> Reading:
        return _call(self.module, reading, tick)


def _call(module: Module, reading: Reading, tick: Tick) -> Reading:
    name = type(module).__name__
    if isinstance(module, Stage):
        result = module.step(reading, tick)
        if not isinstance(result, Reading):
            raise TorchrayError(f"{name}.step must return a reading, such as reading.replace(value=...)")
        if result.valid is not reading.valid and (result.valid.dtype, result.valid.shape) != (
            torch.bool,
            result.value.shape,
        ):
            raise TorchrayError(f"{name} must give a bool mask of its value's shape; got {list(result.valid.shape)}")
    else:
        result = reading.replace(value=module(reading.value))
    if not isinstance(result.value, Tensor) or result.value.shape[:1] != reading.value.shape[:1]:
        raise TorchrayError(f"the stage {name} must return one tensor, with the environments first")
    return result


def _spread(reading: Reading) -> Tensor:
    """The mask, for each coordinate too if the value is a vector."""
    valid, value, axes = reading.valid, reading.value, reading.description.axes
    if valid.shape == value.shape:
        return valid
    if axes == IMAGE or axes[-1] == "xyz":
        return valid.repeat_interleave(3, 1 if axes == IMAGE else -1).reshape(value.shape)
    return _any_return(reading, value)


def _any_return(reading: Reading, like: Tensor) -> Tensor:
    """Where it is unknown which elements a result is made of, its mask can only say whether there was any return."""
    return by_row(reading.valid.flatten(1).any(1), like).expand(like.shape).clone()


class _Found(NamedTuple):
    shape: tuple[int, ...]
    sources: Tensor | None  # the one element that each result depends on, if there is just one
    miss: float | None
    keeps_unit: bool
    random: bool


def _is_identity(sources: Tensor) -> bool:
    return torch.equal(sources.flatten(), torch.arange(sources.numel(), device=sources.device))


def _seed(seed: int, device: torch.device) -> None:
    """Not `torch.manual_seed`, which also seeds the devices whose generators were not forked."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def _study(function: Callable[[Tensor], Tensor], like: Tensor, described: Description) -> _Found:
    """Call it under `fork_rng`."""

    def run(value: Tensor, seed: int = 0) -> Tensor:
        _seed(seed, like.device)
        return function(value.to(like.dtype))[0]

    count, reach = like.numel(), described.reach if described.unit == "m" and described.reach else 1.0
    index = torch.arange(count, device=like.device).reshape(like.shape)
    base = (0.02 + 0.96 * ((index + 1).double() * (5**0.5 - 1) / 2 % 1)) * reach
    spoilt = math.nan if like.is_floating_point() else 12345

    def touched(elements: Tensor, plain: Tensor, seed: int = 0) -> Tensor:
        changed = run(base.masked_fill(elements, spoilt), seed)
        return (changed != plain) & ~(changed.isnan() & plain.isnan())

    plain = run(base)
    after = torch.rand(1, device=like.device), torch.rand(1)
    _seed(0, like.device)
    random = not all(torch.equal(drawn, torch.rand(1, device=drawn.device)) for drawn in after)
    # Each bit of an element's number splits the input in two, and a result with one source follows one half alone.
    sources: Tensor | None = torch.zeros_like(plain, dtype=torch.int64)
    for bit in range(max(count - 1, 1).bit_length()):
        upper = (index >> bit & 1).bool()
        high, low = touched(upper, plain), touched(~upper, plain)
        if (high & low).any() or (plain.shape != like.shape[1:] and not (high | low).all()):
            sources = None
            break
        # One that shows no change, as a comparison may not, is taken to stay in place.
        high = high | ~low & upper[0] if plain.shape == like.shape[1:] else high
        sources = sources | high.long() << bit  # type: ignore[operator]
    for seed in range(1, SEEDS if random and sources is not None else 0):
        half = base > base.median()
        if sources is not None and (touched(half, run(base, seed), seed) & ~half.flatten()[sources]).any():
            sources = None
    misses = None if described.miss is None else run(torch.full_like(base, described.miss)).double().flatten()
    steady = misses is not None and torch.allclose(misses, misses[:1], equal_nan=True)
    return _Found(
        tuple(plain.shape),
        sources,
        float(misses[0]) if misses is not None and steady else None,
        _keeps_unit(run, base, plain, sources),
        random,
    )


def _keeps_unit(run: Callable[[Tensor], Tensor], base: Tensor, plain: Tensor, sources: Tensor | None) -> bool:
    """Whether it leaves some values as they are, as a clamp does, or all of them near to that."""
    if sources is not None and plain.numel() > 1 and (plain == base.flatten()[sources].to(plain.dtype)).sum() > 1:
        return True
    levels = base.max() * torch.tensor([0.2, 0.5, 0.9], device=base.device)
    results = torch.stack([run(level.expand_as(base)).double().median() for level in levels])
    return bool(((results - levels).abs() <= NEAR * levels).all() or (results.float() == levels.float()).any())
