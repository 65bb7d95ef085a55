"""From names, patterns and ids to masks."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from torchray import checks
from torchray.checks import Array
from torchray.errors import TorchrayError
from torchray.scene.description import Description
from torchray.scene.surfaces import Mesh

Name = str | int | re.Pattern[str]
Names = Name | Iterable[Name]


def listed(values: Names) -> list[Name]:
    plain = values.tolist() if isinstance(values, Tensor | np.ndarray) else values
    return list(plain) if isinstance(plain, Iterable) and not isinstance(plain, str) else [plain]


def is_mask(items: list[Name]) -> bool:
    """An empty list counts as one."""
    return all(isinstance(item, bool) for item in items)


def matching(kind: str, wanted: Names, names: Sequence[str]) -> Array:
    mask = np.zeros(len(names), bool)
    mask[in_order(kind, wanted, names)] = True
    return mask


def in_order(kind: str, wanted: Names, names: Sequence[str]) -> list[int]:
    """A string is a name if there is such a name, and otherwise a regular expression for whole names."""
    items, ids = listed(wanted), list[int]()
    if len(items) == len(names) and is_mask(items):
        return [i for i, item in enumerate(items) if item]
    index = {name: i for i, name in enumerate(names) if name}
    for item in items:
        if not isinstance(item, str | re.Pattern):
            ids.append(checks.whole(f"a {kind} id", item, most=len(names) - 1))
        elif isinstance(item, str) and item in index:
            ids.append(index[item])
        else:
            try:
                pattern = re.compile(item)
            except re.error as error:
                unknown = checks.unknown_name(kind, str(item), names)
                raise TorchrayError(f"{unknown}. As a regular expression it is invalid: {error}") from None
            found = [i for name, i in index.items() if pattern.fullmatch(name)]
            if not found:
                raise checks.unknown_name(kind, pattern.pattern, names)
            ids += found
    return ids


def showing(wanted: Names, meshes: Sequence[Mesh], surfaces: Sequence[object]) -> Array:
    """The geoms that show these meshes. Several meshes may have one name, as the copies at different scales do."""
    names = [mesh.name for mesh in meshes]
    chosen = in_order("mesh", wanted, names)
    named = {names[index] for index in chosen} - {""}
    found = {meshes[index] for index in chosen} | {mesh for mesh in meshes if mesh.name in named}
    return np.array([surface in found for surface in surfaces], bool)


def by_mesh(scene: Description, geoms: Array, among: Array) -> tuple[list[str], list[str | int]]:
    """These geoms by words that outlast their ids: their own names, or their meshes' if no other `among` shows one."""
    shown = np.array([surface.name if isinstance(surface, Mesh) else "" for surface in scene.surface], object)
    unnamed = np.array([not name for name in scene.geom_names], bool)
    meshes = set(shown[geoms & unnamed]) - set(shown[among & ~geoms]) - {""}
    rest = (geom for geom in np.flatnonzero(geoms).tolist() if shown[geom] not in meshes)
    return sorted(meshes), [scene.geom_names[geom] or geom for geom in rest]


def in_groups(wanted: Names, group: Array) -> Array:
    groups = [checks.whole("a group", item) for item in listed(wanted)]
    if len(set(groups)) < len(groups):
        raise TorchrayError(f"groups={groups} repeats a group; list their numbers, such as (0, 2), and not a mask")
    mask = np.isin(group, groups)
    if groups and len(group) and not mask.any():
        raise TorchrayError(f"no geom is in groups={groups}; the scene has groups {np.unique(group).tolist()}")
    return mask


def with_descendants(bodies: Array, parent: Array) -> Array:
    mask = bodies.copy()
    for body in range(1, len(mask)):
        mask[body] |= mask[parent[body]]
    return mask
