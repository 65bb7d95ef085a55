"""Trials of a stage at construction, on copies of it. Run them under `trying`."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchray.clock import Clock, Tick
from torchray.errors import TorchrayError
from torchray.ledger import Ledger
from torchray.nn.stage import Stage
from torchray.reading import Description, Reading


@contextmanager
def trying(device: torch.device) -> Iterator[None]:
    """Leaves the user's random numbers as they were."""
    pythons, numpys = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            seed_all(0, device)
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)  # noqa: NPY002


def seed_all(seed: int, device: torch.device) -> None:
    """Not `torch.manual_seed`, which also seeds the devices whose generators were not forked."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def _next_draws(device: torch.device) -> tuple[float, ...]:
    torchs = (float(torch.rand((), device=place)) for place in ("cpu", device))
    return random.random(), np.random.random(), *torchs  # noqa: NPY002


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


def copied(stage: Stage, training: bool = False) -> Stage:
    try:
        return copy.deepcopy(stage).train(training)
    except (RuntimeError, TypeError) as error:
        raise TorchrayError(f"the stage {_name(stage)} is tried on copies, and cannot be copied: {error}") from error


def trial(stage: Stage, example: Reading, training: bool = False) -> Callable[[Reading], Reading]:
    """The stage as a function of one environment, at an episode's start."""
    twin = copied(stage, training)

    def run(reading: Reading) -> Reading:
        twin.allocate(1, example)
        return _stepped(twin, reading, first_tick(example.value.device))

    return run


class Draws(NamedTuple):
    """Whether a stage takes random numbers, even if they have no effect yet."""

    always: bool  # from a generator, in `eval()` mode
    training: bool  # from a generator, in `train()` mode
    by_tick: bool


def rehearse(stage: Stage, example: Reading) -> Draws:
    """Refuses a stage that confuses environments or episodes."""
    device, shape = example.value.device, trial(stage, example)(example).value.shape[1:]
    # Of a size that no other axis has, so that a slip in broadcasting cannot fit.
    envs = next(size for size in range(5, 99) if size not in (*example.value.shape, *shape))
    pixels, frame = ({name: x.expand(envs, *x.shape[1:]) for name, x in part.items()} for part in example[3:5])
    batch = example.replace(valid=example.valid.expand(envs, *example.valid.shape[1:]), pixels=pixels, frame=frame)
    base = varied(example.value, example.description).expand(envs, *example.value.shape[1:])

    def second_episode(first: float, training: bool = False) -> tuple[Tensor, bool, bool]:
        """Its first frame, and whether a generator and the tick were drawn from."""
        twin, clock = copied(stage, training), Clock(envs).to(device)
        twin.allocate(envs, example)
        seed_all(0, device)
        untouched = _next_draws(device)
        seed_all(0, device)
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
        return value.double().nan_to_num(), _next_draws(device) != untouched, tick.dice.used > 0

    (usual, always, by_tick), (_, training, by_tick_in_training) = second_episode(0.5), second_episode(0.5, True)
    # It may have a generator of its own.
    repeats = torch.allclose(usual, second_episode(0.5)[0])
    if repeats and not torch.allclose(usual, second_episode(0.9)[0]):
        raise TorchrayError(
            f"the stage {_name(stage)} shows one episode's frames in the next; "
            "make it an nn.Stage that keeps its state in an nn.State, with tick.recall and tick.keep"
        )
    return Draws(always or not repeats, training, by_tick or by_tick_in_training)


def read_twice(stage: Stage, example: Reading) -> None:
    """Refuses a stage that counts a frame each time that it is computed."""
    twin, clock, results = copied(stage), Clock(1).to(example.value.device), []
    twin.allocate(1, example)
    for step, scale in ((0, 0.5), (1, 1), (1, 1)):
        seed_all(step, clock.device)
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
