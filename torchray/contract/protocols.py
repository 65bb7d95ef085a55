"""The shapes of casters, frames, and what makes frames."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from torchray.checks import Array
from torchray.contract.capabilities import Capabilities
from torchray.rows import Rows

Key = Any  # a string, or a tuple of strings for a nested key


class Spec(NamedTuple):
    shape: tuple[int, ...]  # less the environments
    dtype: torch.dtype


@runtime_checkable
class Caster(Protocol):
    """Keeps poses, and traces selected rows into buffers that stay where they are."""

    @property
    def capabilities(self) -> Capabilities: ...

    def update_poses(self, body_pos: Tensor, body_quat: Tensor, *, rows: Rows = None) -> None: ...

    def trace(self, origins: Tensor, directions: Tensor, *, rows: Rows = None) -> Mapping[str, Tensor]: ...


@runtime_checkable
class Frame(Protocol):
    """One step's outputs, which nothing overwrites until `release`."""

    frame_id: int
    backend: str
    device: torch.device
    stream: torch.cuda.Stream | None
    shapes: Mapping[Key, tuple[int, ...]]
    dtypes: Mapping[Key, torch.dtype]

    def __getitem__(self, key: Key) -> Tensor: ...

    def to_host(self) -> Mapping[Key, Array]: ...

    def release(self) -> None: ...


class Producer(Protocol):
    """What a ring of frames needs: a `Pipeline` or an `Arena`, compiled or not."""

    num_envs: int

    @property
    def device(self) -> torch.device: ...

    @property
    def capabilities(self) -> Capabilities: ...

    @property
    def specs(self) -> dict[Key, Spec]: ...

    def note_resets(self, state: Any) -> None: ...

    def restarting(self, state: Any) -> Tensor: ...

    def __call__(self, state: Any, into: Mapping[Key, Tensor] | None = None) -> Any: ...
