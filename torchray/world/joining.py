"""How a module comes to see the same variables as the backend whose poses it reads.

A state names its backend's variables in the key of an empty entry. A key survives `clone` and `stack`, and compiled
code checks it when it is traced. While a world is as described there is no entry, so that such states are poses alone;
their positions carry that name instead, for a sensor that comes from a world that has changed.
"""

from dataclasses import fields
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from torchray.scene.description import Description
from torchray.scene.scene import Scene
from torchray.scene.surfaces import HeightField, Mesh
from torchray.scene.variables import Variables

PREFIX, MARKED = "world_", "marked positions"
_KEY_LENGTH = len(PREFIX) + 32
_NAMED: WeakValueDictionary[str, Variables] = WeakValueDictionary()


def varies(variables: Variables) -> bool:
    return variables.encoded is not None or bool(variables.frames)


def key_of(variables: Variables) -> str:
    _NAMED[PREFIX + variables.token] = variables
    return PREFIX + variables.token


def mark(pos: Tensor, variables: Variables) -> None:
    vars(pos)["world_key"] = key_of(variables)


def is_key(key: Any) -> bool:
    return isinstance(key, str) and len(key) == _KEY_LENGTH and key.startswith(PREFIX)


def named(key: str) -> Variables | None:
    """None if they are in another process, or gone."""
    return _NAMED.get(key)


def is_as_described(variables: Variables) -> bool:
    """Geoms were declared variable, and have not changed. This reads from the device."""
    own = variables.encoded
    if own is None or variables.frames or variables.shape_of:
        return not varies(variables)
    return torch.allclose(own.values, own.described.expand_as(own.values), atol=1e-6)


def alike(a: Any, b: Any) -> bool:
    """Whether two descriptions, or parts of them, are equal in every value."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Description):
        # Geoms may share a surface, which is compared once.
        return all(alike(_part(a, field.name), _part(b, field.name)) for field in fields(a))
    if isinstance(a, Mesh | HeightField):
        return alike(vars(a), vars(b))
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(alike(a[key], b[key]) for key in a)
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(alike, a, b))
    return np.array_equal(a, b) if isinstance(a, np.ndarray) else bool(a == b)


def _part(scene: Description, name: str) -> Any:
    if name != "surface":
        return getattr(scene, name)
    index: dict[Any, int] = {surface: i for i, surface in enumerate((*scene.meshes, *scene.fields))}
    return tuple(index.get(surface) for surface in scene.surface)


def fork(variables: Variables, memo: dict[int, Any]) -> None:
    """Give this `deepcopy` variables of its own, also in the scenes and modules that it has copied already."""
    if id(variables) in memo:
        return
    twin = object.__new__(Variables)
    twin.__setstate__(variables.__getstate__())
    twin.kernel, copies = variables.kernel, list(memo.values())
    memo[id(variables)] = twin
    for scene in copies:
        if isinstance(scene, Scene) and scene.variables is variables:
            scene.variables = twin
    for reader in copies:
        if isinstance(reader, torch.nn.Module) and reader in variables.worlds:
            variables.worlds.discard(reader)
            reader.take_variables()  # type: ignore[operator]


def marks(entries: Any) -> dict[str, Tensor]:
    """Of a state's entries beside its poses, those by which a backend names its world."""
    names = [key for key in entries.keys() if is_key(key) or key == "body_pos"]  # noqa: SIM118
    return {MARKED if key == "body_pos" else key: entries.get(key) for key in names}
