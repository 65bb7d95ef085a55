"""Checks that tensors are as `layout` describes. The kernels follow links unchecked, and rely on this."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchray_kernels import layout
from torchray_kernels.query import Geometry

Array = NDArray[Any]
T = TypeVar("T")

# A static geom's position adds up those of its bodies.
MAX_POSITION = 1e3 * layout.MAX_LENGTH


class Inconsistent(ValueError):
    pass


def verify(geometry: Geometry, variants: Tensor | None) -> int:
    """Returns how many bodies need poses. Tensors are read again only after torch has changed them."""
    bodies, rows = _once(_check_geometry, *geometry)
    if rows and (variants is None or rows > variants.shape[1]):
        raise Inconsistent("the geometry names a variant that is not given")
    if variants is not None and not _is_made_for(variants, geometry):
        _once(_check_variants, variants, *geometry)
    return bodies


def vouch(variants: Tensor, surfaces: Tensor, geoms: int) -> None:
    """For the tensors that the refits keep, which are too large to read back. It lasts until torch changes one."""
    vars(variants)["_vouched"] = weakref.ref(surfaces), surfaces._version, variants._version, geoms  # noqa: SLF001


def _is_made_for(variants: Tensor, geometry: Geometry) -> bool:
    surfaces, *rest = vars(variants).get("_vouched", [type(None)])
    made = surfaces() is geometry.surfaces
    return made and rest == [geometry.surfaces._version, variants._version, len(geometry.geoms)]  # noqa: SLF001


_results: dict[tuple[Any, ...], tuple[Any, Any, Any]] = {}


def _once(check: Callable[..., T], *tensors: Tensor) -> T:
    key = (check, *map(id, tensors))
    try:
        versions = [tensor._version for tensor in tensors]  # noqa: SLF001
    except RuntimeError:  # inference tensors count no changes
        return check(*tensors)
    known = _results.get(key)
    if known is None or known[0] != versions:
        forget = _results.pop
        known = versions, check(*tensors), [weakref.ref(tensor, lambda _: forget(key, None)) for tensor in tensors]
        _results[key] = known
    result: T = known[1]
    return result


def _require(holds: Any, fault: str) -> None:
    if not np.all(holds):
        raise Inconsistent(fault)


def _words(tensor: Tensor) -> Array:
    with torch._C._DisableFuncTorch():  # noqa: SLF001
        return tensor.cpu().numpy()


def _check_geometry(geoms: Tensor, surfaces: Tensor, static: Tensor, moving: Tensor) -> tuple[int, int]:
    _require(max(len(surfaces), len(static)) <= layout.MAX_LINES, f"a tree has more than {layout.MAX_LINES:,} lines")
    _require(max(len(geoms), len(moving)) <= layout.MAX_GEOMS, f"there are more than {layout.MAX_GEOMS:,} geoms")
    records, (rows, bodies, ends, _) = _words(geoms), _words(moving).T
    _require((ends > np.arange(len(ends))) & (ends <= len(ends)), "a group of moving ends out of order")
    _require(records[:, layout.GEOM_ID] == np.arange(len(records)), "the geoms are not in the order of their ids")
    _require(rows < len(records), "moving names a geom that is not in the table")
    leaves = _leaves("static_tree", _words(static), np.array([layout.NODE] if len(static) else [], np.int32))
    fixed = leaves >> layout.TAG_BITS
    known = (leaves & layout.TAG_MASK == layout.GEOM) & (fixed >= 0) & (fixed < len(records))
    _require(known, "static_tree names a geom that is not in the table")
    _require(records[fixed, layout.GEOM_FIXED] != 0, "static_tree names a geom that moves")
    used = records[np.r_[fixed, rows[rows >= 0]]]
    _require(used[: len(fixed), layout.GEOM_HIDDEN] == 0, "static_tree names a hidden geom")
    _check_records("geoms", used, surfaces)
    return int(bodies.max(initial=-1)) + 1, max(-int(rows.min(initial=0)), int(records[:, layout.GEOM_VARIES].any()))


def _check_variants(variants: Tensor, geoms: Tensor, surfaces: Tensor, static: Tensor, moving: Tensor) -> None:
    words, sources, (envs, rows, _) = _words(variants), _words(moving)[:, layout.MOVING_SOURCE], variants.shape
    _require(rows <= 2 * layout.MAX_GEOMS, f"there are more than {2 * layout.MAX_GEOMS:,} variants")
    used = [words[:, ~sources[sources < 0]].reshape(-1, layout.GEOM_WORDS)]
    _require(rows * layout.GEOM_WORDS >= layout.NODE_WORDS, "variants has no tree")
    for env in np.flatnonzero(words.reshape(envs, rows * layout.GEOM_WORDS)[:, layout.ROOT_LEAVES]):
        leaves = _leaves("variants", words[env].reshape(-1, layout.LINE), np.array([layout.NODE], np.int32))
        hung = leaves >> layout.TAG_BITS
        _require(
            (leaves & layout.TAG_MASK == layout.GEOM) & (hung >= 0) & (hung < rows), "variants has a link past its end"
        )
        _require(words[env, hung, layout.GEOM_HIDDEN] == 0, "the tree of variants names a hidden geom")
        used.append(words[env, hung])
    records = np.concatenate(used)
    ids = records[:, layout.GEOM_ID]
    _require((ids >= 0) & (ids < len(geoms)), "a variant is of a geom that is not in the table")
    _check_records("variants", records, surfaces)


def _check_records(name: str, records: Array, surfaces: Tensor) -> None:
    kind, body = records[:, layout.GEOM_KIND], records[:, layout.GEOM_BODY]
    _require((kind > layout.ABSENT) & (kind <= layout.SURFACE), f"{name} holds an unknown kind")
    _require(
        (body >= 0) & (records[:, layout.GEOM_CELLS : layout.GEOM_END] >= 0).all(1), f"{name} holds a negative count"
    )
    shown = records[records[:, layout.GEOM_HIDDEN] == 0]
    reals = np.abs(shown.view(np.float32))
    for start, end, most in (
        (layout.GEOM_ROTATION, layout.GEOM_POSITION, 1.001),
        (layout.GEOM_POSITION, layout.GEOM_HALF, MAX_POSITION),
        (layout.GEOM_HALF, layout.GEOM_CENTRE, 2 * layout.HUGE),
        (layout.GEOM_CENTRE, layout.GEOM_KIND, MAX_POSITION),
    ):
        _require(reals[:, start:end] <= most, f"{name} holds a pose or size that is out of range")
    verified: set[int] = _once(_no_roots, surfaces)
    roots = set(np.unique(shown[shown[:, layout.GEOM_KIND] == layout.SURFACE, layout.GEOM_ROOT]).tolist()) - verified
    if roots:
        leaves = _leaves("surfaces", _words(surfaces), np.array(list(roots), np.int32))
        lines = np.where(leaves & layout.TAG_MASK == layout.PATCH, 1, layout.BLOCK_LINES)
        _require(
            (leaves >= 0) & ((leaves >> layout.TAG_BITS) + lines <= len(surfaces)), "surfaces has a link past its end"
        )
        verified |= roots


def _no_roots(surfaces: Tensor) -> set[int]:
    return set()


def _leaves(name: str, lines: Array, roots: Array) -> Array:
    """The links at the ends of these trees, which must be trees and no deeper than the stacks."""
    _require(roots & layout.TAG_MASK == layout.NODE, f"a root in {name} is not a node")
    at, parents, leaves = roots >> layout.TAG_BITS, np.full(len(roots), -1), [roots[:0]]
    for _ in range(layout.MAX_DEPTH):
        _require((at >= 0) & (at + layout.NODE_LINES <= len(lines)), f"{name} has a link past its end")
        nodes = lines[at[:, None] + np.arange(layout.NODE_LINES)].reshape(-1, layout.NODE_WORDS)
        _require(
            len(np.unique(at)) == len(at) and (nodes[:, layout.NODE_PARENT] == parents).all(), f"{name} is not a tree"
        )
        digits = nodes[:, layout.NODE_ORDER :][:, :4, None] >> 4 * np.arange(layout.WIDTH, dtype=np.int32) & 15
        _require(np.bitwise_or.reduce(1 << digits, -1) == 255, f"a node of {name} does not list each slot once")
        links = nodes[:, layout.NODE_LINKS :][:, : layout.WIDTH]
        tags, boxes = (
            links & layout.TAG_MASK,
            nodes[:, : layout.NODE_LINKS].view(np.float32).reshape(-1, 6, layout.WIDTH),
        )
        unused = (
            (boxes[:, :3] == 0).all(1) & (boxes[:, 3:] == np.float32(-layout.HUGE)).all(1) & (links == layout.EMPTY)
        )
        _require(unused | (tags != layout.EMPTY), f"an empty slot of {name} can be hit")
        _require(np.abs(boxes) <= 4 * layout.HUGE, f"a box of {name} is out of range")
        leaves.append(links[tags > layout.NODE])
        parents, at = at[np.nonzero(tags == layout.NODE)[0]], links[tags == layout.NODE] >> layout.TAG_BITS
        if not len(at):
            return np.concatenate(leaves)
    raise Inconsistent(f"{name} is more than {layout.MAX_DEPTH} levels deep")
