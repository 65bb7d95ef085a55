"""Packs binary trees into nodes of eight slots."""

from typing import NamedTuple

import numpy as np

from torchray_kernels import layout
from torchray_kernels.build.binary import Array, BinaryTrees, half_area

WIDTH = layout.WIDTH
# Whether a ray runs against each axis, for the four directions that have an order word.
_AGAINST = np.array([[0, 1, 0, 1], [0, 0, 1, 1], [0, 0, 0, 0]], bool)


class _Level(NamedTuple):
    """The filled slots of one level of wide nodes."""

    owner: Array  # the wide node, counted within the level
    child: Array  # the binary node in the slot
    room: Array  # how many slots it was given; all but the first stay empty
    rank: Array  # [n, 4]: its place from near to far for each direction; the first is its slot


def link(index: Array | int, tag: Array | int) -> Array:
    return np.asarray(index << layout.TAG_BITS | tag)


def pack(trees: BinaryTrees, leaf_links: Array, first_line: int, shaped_like: BinaryTrees) -> Array:
    """The lines of all nodes, the roots first and every child after its parent.

    `leaf_links` is indexed by binary node, and `first_line` is where the caller will put the result.
    The boxes of `shaped_like`, the same trees, decide which nodes there are.
    """
    levels = _gather_levels(trees, _best_shares(shaped_like))
    if len(levels) > layout.MAX_DEPTH:
        levels = _gather_levels(trees, np.arange(WIDTH + 1)[:, None] // 2 * (trees.left >= 0))
    packed, parents, line = [], np.full(trees.levels[0].stop, -1), first_line
    for level in levels:
        inner = trees.left[level.child] >= 0
        next_line = line + layout.NODE_LINES * len(parents)
        links = leaf_links[level.child]
        links[inner] = link(next_line + layout.NODE_LINES * np.arange(inner.sum()), layout.NODE)
        packed.append(_encode(level, trees.boxes[:, level.child], links, parents))
        parents, line = line + layout.NODE_LINES * level.owner[inner], next_line
    return np.concatenate(packed).reshape(-1, layout.LINE)


def _best_shares(trees: BinaryTrees) -> Array:
    """Of k slots given to a subtree, how many go to its left child: [k, node], 0 if it stays whole.

    Minimises the summed area of the wide nodes, after Ylitie, Karras and Laine (2017).
    """
    area = half_area(trees.boxes.astype(np.float64))
    cost = np.zeros((WIDTH + 1, len(area)))
    share = np.zeros(cost.shape, np.int8)
    for level in reversed(trees.levels):
        nodes = level.start + np.flatnonzero(trees.left[level] >= 0)
        left, right = cost[:, trees.left[nodes]], cost[:, trees.left[nodes] + 1]
        for slots in range(WIDTH, 1, -1):
            options = left[1:slots] + right[slots - 1 : 0 : -1]
            opened = options.min(0)
            if slots == WIDTH:
                cost[1, nodes] = area[nodes] + opened
            cost[slots, nodes] = np.minimum(opened, cost[1, nodes])
            share[slots, nodes] = (options.argmin(0) + 1) * (opened <= cost[1, nodes])
    return share


def _gather_levels(trees: BinaryTrees, share: Array) -> list[_Level]:
    levels, tops = [], np.arange(trees.levels[0].stop)
    while len(tops):
        open_, settled = (
            _Level(np.arange(len(tops)), tops, np.full(len(tops), WIDTH), np.zeros((len(tops), 4), int)),
            [],
        )
        while len(open_.child):
            whole = share[open_.room, open_.child] == 0
            settled.append([column[whole] for column in open_])
            owner, node, room, rank = (column[~whole] for column in open_)
            to_left, against = share[room, node].astype(int), _AGAINST[trees.axis[node]]
            left = owner, trees.left[node], to_left, rank + against * (room - to_left)[:, None]
            right = owner, trees.left[node] + 1, room - to_left, rank + ~against * to_left[:, None]
            open_ = _Level(*map(np.concatenate, zip(left, right, strict=True)))
        level = _Level(*map(np.concatenate, zip(*settled, strict=True)))
        order = np.argsort(level.owner, kind="stable")  # siblings lie together in memory
        levels.append(_Level(*(column[order] for column in level)))
        tops = levels[-1].child[trees.left[levels[-1].child] >= 0]
    return levels


def _encode(level: _Level, boxes: Array, links: Array, parents: Array) -> Array:
    nodes = np.zeros((len(parents), layout.NODE_WORDS), np.int32)
    reals = nodes.view(np.float32)
    reals[:, layout.NODE_HALF : layout.NODE_LINKS] = -layout.HUGE
    low, high = boxes[:3].astype(np.float64), -boxes[3:].astype(np.float64)
    slot, rows = level.rank[:, 0], WIDTH * np.arange(3)[:, None]
    reals[level.owner, layout.NODE_CENTRE + rows + slot] = (low + high) / 2
    reals[level.owner, layout.NODE_HALF + rows + slot] = (high - low) / 2 + layout.PADDING * np.abs(boxes).max(0)
    nodes[level.owner, layout.NODE_LINKS + slot] = links
    digits = np.zeros(level.rank.shape, np.int64)
    for spare in range(WIDTH):
        given = level.room > spare
        digits[given] |= (slot[given, None] + spare) << 4 * (level.rank[given] + spare)
    starts = np.searchsorted(level.owner, np.arange(len(parents)))
    nodes[:, layout.NODE_ORDER : layout.NODE_ORDER + 4] = np.add.reduceat(digits, starts)
    nodes[:, layout.NODE_PARENT] = parents
    return nodes
