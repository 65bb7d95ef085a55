"""The robot's state: all that the stages hold, in the columns of one float32 tensor that the caller keeps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchray.errors import UnsupportedError
from torchray.ledger import Ledger

# A float32 counts exactly only so far, so an int64 takes two.
LOW_DIGIT = 2**20


def columns(held: Tensor) -> int:
    return held.numel() * (1 + (held.dtype == torch.int64))


class Memory(Ledger):
    """Stands in for the `held` tensors, which have one row and are never written."""

    simulated = False

    def __init__(self, held: Sequence[Tensor], memory: Tensor) -> None:
        super().__init__()
        self._held = held
        self._before: list[Tensor] = []
        for part, like in zip(memory.split([columns(x) for x in held], 1), held, strict=True):
            if like.dtype == torch.int64:
                part = part[:, : like.numel()].long() + LOW_DIGIT * part[:, like.numel() :].long()
            self._before.append(part.reshape(len(part), *like.shape[1:]).to(like.dtype))
        self._after = list(self._before)

    def packed(self) -> Tensor:
        """For the next call."""
        parts = []
        for value, like in zip(self._after, self._held, strict=True):
            x = value.reshape(len(value), -1).to(like.dtype)
            parts += [x - x // LOW_DIGIT * LOW_DIGIT, x // LOW_DIGIT] if like.dtype == torch.int64 else [x]
        return torch.cat([part.float() for part in parts], 1)

    def _index(self, held: Tensor) -> int:
        return [index for index, own in enumerate(self._held) if own is held][0]  # noqa: RUF015

    def read(self, held: Tensor) -> Tensor:
        return self._before[self._index(held)]

    def put(self, held: Tensor, value: Tensor) -> None:
        self._after[self._index(held)] = value

    def exchange(self, store: Tensor, slot: Tensor, value: Tensor, wanted: Tensor, into: Tensor | None) -> Tensor:
        # ONNX Runtime cannot choose between bools.
        slots, kind = store.shape[1], torch.int64 if store.dtype == torch.int64 else torch.float32
        written = (torch.arange(slots, device=slot.device) == slot[:, None]).reshape(
            -1, slots, *[1] * (value.dim() - 1)
        )
        past = torch.where(written, value[:, None].to(kind), self.read(store).to(kind))
        self.put(store, past)
        rows = slots * torch.arange(len(slot), device=slot.device)[:, None] + wanted
        return past.flatten(0, 1).index_select(0, rows.flatten()).reshape(*rows.shape, *value.shape[1:]).to(store.dtype)

    def draw(self, held: Tensor, rows: Tensor | None) -> Tensor:
        raise UnsupportedError("a stage draws random numbers on the robot; mark it with simulated = True")
