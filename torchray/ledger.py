"""All that a step does beyond computing: it draws a key, and it changes state, at its very end and all at once.

These are ops so that the compiler keeps their order and makes no output of a tensor that is held, and so that
`torch.func` lets them write.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from torchray.module import BLOCK, by_rows, empty
from torchray_kernels import hashing

_library = torch.library.Library("torchray", "FRAGMENT")


def _define(schema: str, run: object, fake: object, *tags: torch.Tag) -> torch._ops.OpOverload:
    name = _library.define(schema, tags=tags)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"torchray::{name}", fake, lib=_library)  # type: ignore[arg-type]
    return getattr(torch.ops.torchray, name).default  # type: ignore[no-any-return]


def _nothing(*arguments: object) -> None:
    return None


def _copy_all(targets: list[Tensor], values: list[Tensor], after: list[Tensor]) -> None:
    """In one call, which no signal interrupts. `after` only makes the compiler wait for it."""
    torch._foreach_copy_(targets, values)


def _put_rows(store: Tensor, slots: Tensor, values: Tensor) -> None:
    store, values = (part.reshape(len(part), math.prod(part.shape[1:])) for part in (store, values.contiguous()))
    # It copies element by element, so the wider the faster.
    if store.is_cpu and store.shape[1] * store.itemsize % 8 == values.storage_offset() * values.itemsize % 8 == 0:
        store, values = store.view(torch.int64), values.view(torch.int64)
    store.index_copy_(0, slots, values)


def _take_rows_into(target: Tensor, store: Tensor, slots: Tensor) -> None:
    if target.dtype != store.dtype:
        target.copy_(_take_rows(store, slots).view(target.shape))
    elif target.is_contiguous():
        torch.index_select(store, 0, slots.flatten(), out=target.view(slots.numel(), *store.shape[1:]))
    else:
        torch.ops.aten.index.Tensor_out(store, [slots], out=target.view(*slots.shape, *store.shape[1:]))


def _take_rows(store: Tensor, slots: Tensor) -> Tensor:
    taken = empty((*slots.shape, *store.shape[1:]), store.dtype, store.device)
    _take_rows_into(taken, store, slots)
    return taken


_few_scattered = lru_cache(maxsize=64)(hashing.scattered)


def _scattered(key: Tensor, first: int, count: int) -> Tensor:
    """Each step asks for the same ones, and a few cost less to copy than to work out."""
    if key.is_cpu and count <= 2**14:
        return _few_scattered(first, count, key.device).clone()
    return hashing.scattered(first, count, key.device)


def _gaussian(key: Tensor, first: int, count: int) -> Tensor:
    elements, rows = _scattered(key, first, count), max(BLOCK // max(count, 1), 1)
    if not key.is_cpu or len(key) < 2 * rows:
        return hashing.normal(hashing.bits(key, elements))
    drawn = empty((len(key), count), torch.float32, key.device)
    for block, keys in zip(drawn.split(rows), key.split(rows), strict=True):
        block.copy_(hashing.normal(hashing.bits(keys, elements)))
    return drawn


commit = _define("_commit(Tensor(a!)[] targets, Tensor[] values, Tensor[] after) -> ()", _copy_all, _nothing)
put_rows = _define("_put_rows(Tensor(a!) store, Tensor slots, Tensor values) -> ()", _put_rows, _nothing)
take_rows_into = _define("_take_rows_into(Tensor(a!) to, Tensor store, Tensor slots) -> ()", _take_rows_into, _nothing)
take_rows = _define(
    "_take_rows(Tensor store, Tensor slots) -> Tensor",
    _take_rows,
    lambda store, slots: store.new_empty(*slots.shape, *store.shape[1:]),
)
copy_of = _define(
    "_copy_of(Tensor held) -> Tensor",
    lambda held: empty(held.shape, held.dtype, held.device).copy_(held),
    lambda held: held.new_empty(held.shape),
)
empty_rows = _define(
    "_empty_rows(Tensor like, SymInt rows) -> Tensor",
    lambda like, rows: empty((rows, *like.shape[1:]), like.dtype, like.device),
    lambda like, rows: like.new_empty(rows, *like.shape[1:]),
)
# From torch's generator itself, so that a compiled step draws what an eager one does.
draw_keys = _define(
    "_draw_keys(Tensor like) -> Tensor",
    lambda like: torch.randint(-(2**31), 2**31, like.shape, dtype=torch.int32, device=like.device),
    lambda like: like.new_empty(like.shape),
    torch.Tag.nondeterministic_seeded,
)
# Inlined, it would be computed again for each environment.
scattered = _define(
    "_scattered(Tensor key, int first, SymInt count) -> Tensor",
    _scattered,
    lambda key, first, count: key.new_empty(count),
)

# Inductor has no vector code for erfinv, and torch has.
gaussian = _define(
    "_gaussian(Tensor key, int first, SymInt count) -> Tensor",
    _gaussian,
    lambda key, first, count: key.new_empty(len(key), count, dtype=torch.float32),
)
_as_mask = _define(
    "_as_mask(Tensor bytes) -> Tensor",
    lambda flags: flags.view(torch.bool).clone(memory_format=torch.contiguous_format),
    lambda flags: flags.new_empty(flags.shape, dtype=torch.bool),
)


def compiles_for_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and torch.compiler.is_compiling() and not torch.compiler.is_exporting()


def stored_mask(mask: Tensor) -> Tensor:
    """The same mask. On the CPU, Inductor takes sixty times as long to store bools as to store bytes."""
    return _as_mask(torch.where(mask, 1.0, 0.0).to(torch.uint8)) if compiles_for_cpu(mask) else mask


class Ledger:
    """A step reads state as the last step left it. What it `put`s takes effect with `commit`, or never."""

    simulated = True

    def __init__(self) -> None:
        self._targets: list[Tensor] = []
        self._values: list[Tensor] = []

    def read(self, held: Tensor) -> Tensor:
        return held

    def put(self, held: Tensor, value: Tensor) -> None:
        self._targets.append(held)
        self._values.append(value.detach())

    def update(self, held: Tensor, rows: Tensor, fresh: Tensor) -> Tensor:
        """Take `fresh` into the masked rows. The result is a tensor of its own, with those rows' gradients."""
        merged = by_rows(rows, fresh, self.read(held))
        self.put(held, merged)
        return merged

    def exchange(self, store: Tensor, slot: Tensor, value: Tensor, wanted: Tensor, into: Tensor | None) -> Tensor:
        """Write each row's `slot` of a store [envs, slots, ...], and read its `wanted` ones [envs, n].

        A store is too large to copy, so this writes at once: give it slots that no completed step has left in use.
        """
        rows, first = store.flatten(0, 1), torch.arange(0, store.shape[:2].numel(), store.shape[1], device=slot.device)
        put_rows(rows, first + slot, value.detach().to(store.dtype))
        if into is None:
            return take_rows(rows, first[:, None] + wanted)  # type: ignore[no-any-return]
        take_rows_into(into, rows, first[:, None] + wanted)
        return into.view(*wanted.shape, *store.shape[2:])

    def draw(self, held: Tensor, rows: Tensor | None) -> Tensor:
        key: Tensor = draw_keys(held)
        return key if rows is None else self.update(held, rows, key)

    def commit(self, outputs: Iterable[Tensor]) -> None:
        if self._targets:
            commit(self._targets, self._values, [output.detach() for output in outputs])


class Dice:
    """A key for each row's frame, drawn at its first use, and the count of the elements that have been hashed."""

    def __init__(self, ledger: Ledger, held: Tensor, due: Tensor | None) -> None:
        self._ledger, self._held, self._due = ledger, held, due
        self.key: Tensor | None = None
        self.used = 0
        self._part_of: tuple[Dice, slice] | None = None

    def drawn(self) -> Tensor:
        if self.key is None and self._part_of is not None:
            self.key = self._part_of[0].drawn()[self._part_of[1]]
        if self.key is None:
            self.key = self._ledger.draw(self._held, self._due)
        return self.key

    def _next(self, shape: Sequence[int]) -> tuple[Tensor, int, int]:
        self.used += math.prod(shape)
        return self.drawn(), self.used - math.prod(shape), math.prod(shape)

    def bits(self, shape: Sequence[int]) -> Tensor:
        """int32 [envs, *shape]."""
        key, elements = self.reserve(shape)
        return hashing.bits(key, elements).reshape(key.shape[0], *shape)

    def reserve(self, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The arguments of `hashing.bits`, for a kernel that needs only a few of them."""
        key, first, count = self._next(shape)
        return key, scattered(key, first, count)

    def normal(self, shape: Sequence[int]) -> Tensor:
        key, first, count = self._next(shape)
        return gaussian(key, first, count).reshape(key.shape[0], *shape)  # type: ignore[no-any-return]

    def of_rows(self, rows: slice) -> "Dice":
        """Dice that give these rows the numbers that they would get next."""
        part = Dice(self._ledger, self._held, self._due)
        part._part_of, part.used = (self, rows), self.used
        return part
