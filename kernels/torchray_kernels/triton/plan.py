"""The choices that change the kernel's speed and never its results. ADR 0009 gives the reasons for the defaults."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple

from torch import Tensor


class Plan(NamedTuple):
    # The static tree is walked by the warp as one packet, or by each lane alone.
    geoms: Literal["packet", "lanes"] = "packet"
    # Each lane walks a surface of its own; or the warp takes one surface at a time, lane by lane or as a packet.
    surfaces: Literal["own", "lanes", "packet"] = "own"
    # How rays are put into warps. "auto" makes tiles of an image, and sorts other rays if the call is large.
    order: Literal["auto", "given", "sorted"] = "auto"
    tile_rows: int = 4
    # Lanes that walk alone open nodes until this many times as many of them wait at leaves.
    patience: int = 1
    # Triangles that a lane loads at once.
    span: int = 2
    # Warps that form one packet, and packets that one program casts in turn.
    warps: int = 1
    packets: int = 1
    # None takes the fewest that spill nothing.
    registers: int | None = None
    # int64 [len(STEPS), 2], to which the kernel adds how often it took each step and how many lanes that served.
    counts: Tensor | None = None


STEPS = ("rays", "beam", "beam_test", "slot", "node", "primitive", "queue", "turn", "block", "patch")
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
