"""Makes today's module out of the empty one that an old pickle has created."""

import zlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchray.clock import Clock, Tick
from torchray.contract.protocols import Key
from torchray.ledger import Dice, Ledger
from torchray.module import DeviceModule, pin_address
from torchray.sensors.keyed import KeyedModule
from torchray.settings import arguments, is_ours

# An old module's attributes, with its parameters and submodules among them.
Old = Mapping[str, Any]


class Gone(Module):
    """Holds the attributes of a class that no longer exists, until the module that it was part of has read them."""


def our_class(module: Module) -> Any:
    return next(kind for kind in type(module).__mro__ if is_ours(kind))


def become(module: DeviceModule, old: Old, settings: dict[str, Any]) -> None:
    """Constructs it in place, since the rest of the pickle already refers to it."""
    kind, own = our_class(module), vars(module)
    args, kwargs = arguments(kind, settings)
    own.clear()
    kind.__init__(module, *args, **kwargs)
    if type(module).__init__ is not kind.__init__:
        # A user's subclass whose own arguments are unknown cannot be built again, so it is pickled as any module is.
        own.update(_given=settings, __reduce_ex__=partial(object.__reduce_ex__, module))
    if not is_ours(type(module)):
        added = {name: value for name, value in old.items() if not hasattr(module, name)}
        for name, value in added.items():
            if name not in old["_buffers"] and not isinstance(value, Gone):
                Module.__setattr__(module, name, value)
    own["_buffers"].update(old["_buffers"])
    own.update({name: value for name, value in old.items() if name.startswith("_") and "hook" in name})
    module.to(old["_anchor"].device)
    earlier = {inner for part in old["_modules"].values() if part is not None for inner in part.modules()}
    for part in set(module.modules()) - earlier:
        part.training = old["training"]
    if isinstance(module, KeyedModule):
        own.update({name: old[name] for name in ("_out_keys", "_out_keys_apparent")})


def keys_of(old: Old) -> dict[str, Key]:
    """The renamed ones."""
    reads = dict(zip(old["_reads"], old["_in_keys"], strict=True))
    # Writing over an input is refused now, but only at construction, after which `become` sets the outputs' keys.
    writes = {
        name: f"{name}_written" if key in reads.values() else key
        for name, key in zip(old["_writes"], old["_out_keys"], strict=True)
    }
    keys = {name: key for name, key in (reads | writes).items() if key != name}
    # The mask did not follow a renamed measurement.
    return keys | {"valid": writes["valid"]} if "valid" in writes and old["_writes"][0] in keys else keys


def adopt(module: DeviceModule, old: Old) -> None:
    """Holds the very tensors, of which a user may have pickled views."""
    for name in module.held:
        vars(module)[name] = module.own(old[name]) if old[name].is_inference() else pin_address(old[name])


def fresh_keys(held: Tensor, seed: Tensor) -> None:
    """From a generator of their own, so that a file always opens alike."""
    generator = torch.Generator().manual_seed(zlib.crc32(seed.numpy(force=True).tobytes()))
    held.copy_(torch.randint(-(2**31), 2**31, held.shape, generator=generator, device="cpu"))


def still(clock: Clock) -> Tick:
    """A tick at which no row is due, so that each shows its last frame. Its ledger is never committed."""
    none, ledger = torch.zeros_like(clock.pending), Ledger()
    return Tick(none, none, none, clock.frame, none, clock.step, Dice(ledger, clock.key, none), ledger)
