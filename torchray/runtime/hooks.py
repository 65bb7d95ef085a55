"""`Hooks`: functions that run around a step."""

import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum, auto
from typing import Any, NamedTuple

from torchray import checks
from torchray.errors import TorchrayError


class Event(Enum):
    """What a ring gives its hooks: the state, the frame, a mask of rows, a mask of rows, and nothing."""

    PRE_STEP = auto()
    POST_STEP = auto()
    EPISODE_START = auto()
    EPISODE_END = auto()
    CLOSE = auto()


class _Hook(NamedTuple):
    function: Callable[..., object]
    every: int
    on_error: str
    first: int  # how often its event had happened when it was added

    def __call__(self, *arguments: Any) -> None:
        try:
            self.function(*arguments)
        except Exception as error:
            if self.on_error == "raise":
                raise
            warnings.warn(f"the hook {self.function!r} failed: {error!r}", RuntimeWarning, stacklevel=3)


class Hooks:
    """Hooks run in the order they were added, and those for `Event.CLOSE` in reverse. Closing is final."""

    def __init__(self) -> None:
        self._hooks: dict[Event, list[_Hook]] = {event: [] for event in Event}
        self._counts: Counter[Event] = Counter()
        self._closed = False

    def _check_open(self) -> None:
        if self._closed:
            raise TorchrayError(
                "these hooks are closed, which closing a ring does too; give each ring its own Hooks and Recorder"
            )

    def add(self, event: Event, function: Callable[..., object], *, every: int = 1, on_error: str = "raise") -> None:
        """Call `function` the next time that `event` happens, and then each `every` times.

        If it fails, "raise" passes the exception on and skips the event's later hooks; "warn" warns and goes on.
        """
        if not isinstance(event, Event) or not callable(function):
            raise TorchrayError(f"expected a torchray.Event and a function; got {event!r} and {function!r}")
        every, on_error = checks.whole("every", every, least=1), checks.choice("on_error", on_error, ("raise", "warn"))
        self._check_open()
        self._hooks[event].append(_Hook(function, every, on_error, self._counts[event]))

    def listens(self, event: Event) -> bool:
        """Whether any hook waits for `event`, so that costly arguments need be made only then."""
        return bool(self._hooks[event])

    def emit(self, event: Event, *arguments: Any) -> None:
        if event is Event.CLOSE:
            self.close()
            return
        self._check_open()
        count, self._counts[event] = self._counts[event], self._counts[event] + 1
        for hook in tuple(self._hooks[event]):
            if (count - hook.first) % hook.every == 0:
                hook(*arguments)

    def close(self) -> None:
        """Run every closing hook, even if one fails, and remove all hooks."""
        with ExitStack() as closing:
            for hook in self._hooks[Event.CLOSE]:
                closing.callback(hook.__call__)
            self._hooks, self._closed = {event: [] for event in Event}, True
