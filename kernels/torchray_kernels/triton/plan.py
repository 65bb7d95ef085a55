"""The choices that change the kernel's speed and never its results. ADR 0009 gives the reasons for the defaults."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple


class Plan(NamedTuple):
    # How rays are put into warps. "auto" makes tiles of an image, and sorts other rays if the call is large.
    order: Literal["auto", "given", "sorted"] = "auto"
    tile_rows: int = 4
    # Lanes that walk alone open nodes until this many times as many of them wait at leaves.
    patience: int = 1
    # None takes the fewest that spill nothing. Only this choice compiles the kernel again.
    registers: int | None = None


DEFAULT = Plan()
current = ContextVar("plan", default=DEFAULT)


@contextmanager
def using(plan: Plan) -> Iterator[None]:
    """For benchmarks and tests: this thread's casts follow the plan."""
    token = current.set(plan)
    try:
        yield
    finally:
        current.reset(token)
