"""Trials of a stage at construction, on copies of it. Run them under `trying`."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchray.clock import Clock, Tick
from torchray.errors import TorchrayError
from torchray.ledger import Ledger
from torchray.nn.stage import Stage
from torchray.reading import Description, Reading

# A module that draws random numbers is taken to move elements in one way if it does so under this many seeds.
SEEDS = 16
# Results that stay this near to their inputs, as a fraction, are a bias or noise and still metres.
NEAR = 0.15


@contextmanager
def trying(device: torch.device) -> Iterator[None]:
    """Leaves the user's random numbers as they were."""
    with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        _seed(0, device)
        yield


def first_tick(device: torch.device) -> Tick:
    """Of one environment."""
    tick: Tick = Clock(1).to(device)(1, {}, Ledger())
    return tick._replace(poses=None)


def _name(stage: Stage) -> str:
    return type(getattr(stage, "module", stage)).__name__


def _stepped(stage: Stage, reading: Reading, tick: Tick) -> Reading:
    try:
        return stage.step(reading.replace(value=reading.value.clone(), valid=reading.valid.clone(), tick=tick), tick)
    except (RuntimeError, TypeError, IndexError, AttributeError) as error:
        found = f"{reading.value.dtype} [envs, {', '.join(map(str, reading.value.shape[1:]))}]"
        hint = "; a reading is changed with reading.replace(value=...)" * ("can't set" in str(error))
        raise TorchrayError(
            f"the stage {_name(stage)} cannot take {found}, tried with {len(reading.value)} for envs: {error}{hint}"
        ) from error


def trial(stage: Stage, example: Reading) -> Callable[[Reading], Reading]:
    """The stage as a function of one environment, at an episode's start."""
    twin = copy.deepcopy(stage).eval()

    def run(reading: Reading) -> Reading:
        twin.allocate(1, example)
        return _stepped(twin, reading, first_tick(example.value.device))

    return run


def rehearse(stage: Stage, example: Reading) -> tuple[bool, bool]:
    """Refuses a stage that confuses environments or episodes.

    Returns whether it draws numbers that are not its tick's: in `eval()` mode, and in any.
    """
    device, shape = example.value.device, trial(stage, example)(example).value.shape[1:]
    # Of a size that no other axis has, so that a slip in broadcasting cannot fit.
    envs = next(size for size in range(5, 99) if size not in (*example.value.shape, *shape))
    pixels, frame = ({name: x.expand(envs, *x.shape[1:]) for name, x in part.items()} for part in example[3:5])
    batch = example.replace(valid=example.valid.expand(envs, *example.valid.shape[1:]), pixels=pixels, frame=frame)
    base = varied(example.value, example.description).expand(envs, *example.value.shape[1:])

    def second_episode(first: float, seed: int = 0, training: bool = False) -> Tensor:
        twin, clock = copy.deepcopy(stage).train(training), Clock(envs).to(device)
        twin.allocate(envs, example)
        _seed(seed, device)
        for scale, restarts in ((first, True), (first, False), (1, True)):
            clock.reset(None if restarts else [])
            tick = clock(envs, {}, ledger := Ledger())._replace(poses=None)
            tick.dice.key = torch.arange(2 * envs, dtype=torch.int32, device=device).view(envs, 2)
            value = _stepped(twin, batch.replace(value=(scale * base).to(example.value.dtype)), tick).value
            ledger.commit([])
            if value.shape != (envs, *shape):
                raise TorchrayError(
                    f"the stage {_name(stage)} gives {[1, *shape]} for one environment, but {list(value.shape)} for "
                    f"{envs} or at a later step; keep the environments first and the shape fixed, "
                    "and check what broadcasts"
                )
        return value.double().nan_to_num()

    usual = second_episode(0.5)
    if not torch.allclose(usual, second_episode(0.5)):
        return True, True
    if not torch.allclose(usual, second_episode(0.9)):
        raise TorchrayError(
            f"the stage {_name(stage)} shows one episode's frames in the next; "
            "make it an nn.Stage that keeps its state in an nn.State, with tick.recall and tick.keep"
        )
    always = not torch.allclose(usual, second_episode(0.5, 1))
    return always, always or not torch.allclose(second_episode(0.5, 0, True), second_episode(0.5, 1, True))


def read_twice(stage: Stage, example: Reading) -> None:
    """Refuses a stage that counts a frame each time that it is computed."""
    twin, clock, results = copy.deepcopy(stage).eval(), Clock(1).to(example.value.device), []
    twin.allocate(1, example)
    for step, scale in ((0, 0.5), (1, 1), (1, 1)):
        _seed(step, clock.device)
        tick = clock(1, {"step": clock.counter.new_full([1], step)}, ledger := Ledger())._replace(poses=None)
        value = (scale * varied(example.value, example.description)).to(example.value.dtype)
        results.append(_stepped(twin, example.replace(value=value), tick).value.double().nan_to_num())
        ledger.commit([])
    if not torch.allclose(results[1], results[2]):
        raise TorchrayError(
            f"the stage {_name(stage)} changes at each call, and a frame may be computed many times; "
            "keep its state in an nn.State, with tick.recall and tick.keep"
        )


def reads_due(step: Callable[[Tick], object], device: torch.device) -> bool:
    """Whether `step`, which is known to work, fails without the masks of the rows that are due."""
    absent: Any = object()
    try:
        step(first_tick(device).replayed()._replace(advance=absent, due=absent))
    except (TypeError, AttributeError, IndexError, RuntimeError):
        return True
    return False


def varied(like: Tensor, described: Description) -> Tensor:
    """Values within the sensor's range that all differ."""
    reach = described.reach if described.unit == "m" and described.reach else 1.0
    index = torch.arange(1, like.numel() + 1, dtype=torch.float64, device=like.device).reshape(like.shape)
    return (0.02 + 0.96 * (index * (5**0.5 - 1) / 2 % 1)) * reach


class Found(NamedTuple):
    shape: tuple[int, ...]
    sources: Tensor | None  # the one element that each result depends on, if there is just one
    shuffles: bool  # there is just one, but it is another at each draw
    miss: float | None
    keeps_unit: bool


def is_identity(sources: Tensor) -> bool:
    return torch.equal(sources.flatten(), torch.arange(sources.numel(), device=sources.device))


def _seed(seed: int, device: torch.device) -> None:
    """Not `torch.manual_seed`, which also seeds the devices whose generators were not forked."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def study(function: Callable[[Tensor], Tensor], like: Tensor, described: Description, random: bool) -> Found:
    """What it does to the elements of its input. Unless it may be `random`, one seed will do."""

    def run(value: Tensor, seed: int = 0) -> Tensor:
        _seed(seed, like.device)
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
    for seed in range(1, SEEDS if random else 0):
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
