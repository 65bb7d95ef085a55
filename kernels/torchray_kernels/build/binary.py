"""Binary trees over boxes by the surface area heuristic, in array operations on many nodes at once.

Every split is the best of a sweep along each axis. The top of a large tree sweeps clusters of items, to save time.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchray_kernels import layout

Array = NDArray[Any]

# Three binary levels fit one node, so this height can always be packed into MAX_DEPTH.
MAX_HEIGHT = 3 * layout.MAX_DEPTH
# A cluster holds at most this share of its tree's items, and this many. Coarser ones loosen the trees of CAD meshes.
CLUSTER_SHARE = 1 / 2048
MAX_CLUSTER = 64
# Nodes of no more items than this are swept item by item.
FEW = 128
# The cells of Morton's curve along an axis, as a power of two. That leaves 24 bits of a code for its tree.
CELL_BITS = 13
# The weight of whole leaves in a side's cost, against its items. Full leaves are fewer, but have looser boxes.
FULLNESS = 0.5
# Sweeping about this many items at a time keeps the arrays in cache.
BATCH = 16384
# Rows of this many numbers repay a call each.
LONG_ROW = 1000


class BinaryTrees(NamedTuple):
    """Nodes in levels, the roots first and every child in a later level than its parent.

    Boxes are [6, n]: the low corner, then minus the high one.
    """

    left: Array  # -1 for a leaf; the right child is next to the left
    axis: Array
    boxes: Array
    levels: list[slice]
    node_of: Array  # the leaf of each item
    items: Array  # leaf by leaf, from left to right


def half_area(boxes: Array) -> Array:
    x, y, z = (boxes[axis] + boxes[axis + 3] for axis in range(3))  # minus its sides
    area: Array = x * y + z * (x + y)
    return area


class _Runs(NamedTuple):
    """Nodes, each with a run of the items."""

    node: Array
    start: Array
    length: Array
    depth: Array

    def only(self, chosen: Array) -> "_Runs":
        return _Runs(*(column[chosen] for column in self))


class _Growth:
    """The trees so far."""

    def __init__(self, roots: int, items: int) -> None:
        self.left, self.axis = np.full(roots + 2 * items, -1), np.zeros(roots + 2 * items, np.int8)
        self.levels = [slice(0, roots)]

    def fork(self, runs: _Runs, to_left: Array, axis: Array | int) -> _Runs:
        """Give these nodes children, the left one with the first `to_left` items."""
        first = self.levels[-1].stop
        children = first + np.arange(2 * len(to_left))
        self.left[runs.node], self.axis[runs.node] = children[::2], axis
        if len(children):
            self.levels.append(slice(first, first + len(children)))
        start, count = np.stack([runs.start, runs.start + to_left], 1), np.stack([to_left, runs.length - to_left], 1)
        return _Runs(children, start.ravel(), count.ravel(), runs.depth.repeat(2) + 1)


def split(boxes: Array, tree_of: Array, leaf_size: int, apart: Array) -> BinaryTrees:
    """Split each tree's items until leaves hold `leaf_size`.

    Items marked `apart` get a subtree of their own, which counts as lying below the rest.
    """
    count, marked = np.bincount(tree_of), np.bincount(tree_of, apart).astype(int)
    growth, items = _Growth(len(count), len(tree_of)), np.argsort(2 * tree_of + ~apart, kind="stable")
    roots = _Runs(np.arange(len(count)), np.cumsum(count) - count, count, np.zeros_like(count))
    mixed = (marked > 0) & (marked < count) & (count > leaf_size)
    runs = _joined([roots.only(~mixed), growth.fork(roots.only(mixed), marked[mixed], 2)])

    order, runs = _split_clusters(growth, runs, boxes.take(items, axis=1), leaf_size)
    items = items[order]
    order, runs = _split_runs(growth, runs, _Sweeper(boxes.take(items, axis=1), None, leaf_size))
    items, node_of, nodes = items[order], np.empty_like(items), growth.levels[-1].stop
    node_of[items] = runs.node.repeat(runs.length)
    return refit(BinaryTrees(growth.left[:nodes], growth.axis[:nodes], boxes, growth.levels, node_of, items), boxes)


def refit(trees: BinaryTrees, boxes: Array) -> BinaryTrees:
    """The same trees around other boxes of their items."""
    left = trees.left
    node_boxes = np.full((6, len(left)), np.inf, boxes.dtype)
    for minimum, row in zip(node_boxes, boxes, strict=True):
        np.minimum.at(minimum, trees.node_of, row)
    for level in reversed(trees.levels):
        parents = level.start + np.flatnonzero(left[level] >= 0)
        node_boxes[:, parents] = np.minimum(node_boxes[:, left[parents]], node_boxes[:, left[parents] + 1])
    return trees._replace(boxes=node_boxes)


def _joined(parts: list[_Runs]) -> _Runs:
    """In the order of their items."""
    runs = _Runs(*map(np.concatenate, zip(*parts, strict=True)))
    return runs.only(np.argsort(runs.start))


def _split_clusters(growth: _Growth, runs: _Runs, boxes: Array, leaf_size: int) -> tuple[Array, _Runs]:
    """The tops of the trees. Returns the items' new order, and the nodes that are left to split."""
    codes = _morton_codes(boxes[:3] - boxes[3:], runs)
    items = np.argsort(codes, kind="stable")
    first = _clusters(codes[items], runs)
    sizes, start = np.diff(first, append=len(items)), np.searchsorted(first, runs.start)
    sweeper = _Sweeper(np.minimum.reduceat(boxes.take(items, axis=1), first, axis=1), sizes, leaf_size)
    order, runs = _split_runs(growth, runs._replace(start=start, length=np.diff(start, append=len(first))), sweeper)
    first, sizes = first[order], sizes[order]
    moved_to = np.cumsum(sizes) - sizes
    items = items[(first - moved_to).repeat(sizes) + np.arange(len(items))]
    return items, runs._replace(start=moved_to[runs.start], length=np.add.reduceat(sizes, runs.start))


def _morton_codes(points: Array, runs: _Runs) -> Array:
    """Each point's run, followed by its place on Morton's curve through a cube around that run."""
    low = np.minimum.reduceat(points, runs.start, axis=1)
    side = (np.maximum.reduceat(points, runs.start, axis=1) - low).max(0)
    scale = (2**CELL_BITS - 1) / np.maximum(side, 1e-30)
    spread = sum((np.arange(2**CELL_BITS, dtype=np.int64) >> bit & 1) << 3 * bit for bit in range(CELL_BITS))
    x, y, z = np.take(spread, ((points - low.repeat(runs.length, 1)) * scale.repeat(runs.length)).astype(np.int16))
    codes: Array = np.arange(len(side), dtype=np.int64).repeat(runs.length) << 3 * CELL_BITS | x << 2 | y << 1 | z
    return codes


def _clusters(codes: Array, runs: _Runs) -> Array:
    """Where each starts among these sorted codes. A cluster is a whole cell, so that clusters hardly overlap."""
    start, end = runs.start, runs.start + runs.length
    most, starts = np.minimum(runs.length * CLUSTER_SHARE, MAX_CLUSTER), [start]
    while len(start):
        differing = codes[start] ^ codes[end - 1]
        crowded = (end - start > most) & (differing > 0)
        start, end, most, bit = start[crowded], end[crowded], most[crowded], np.frexp(differing[crowded])[1] - 1
        starts.append(np.searchsorted(codes, codes[end - 1] >> bit << bit))
        start, end, most = np.r_[start, starts[-1]], np.r_[starts[-1], end], np.tile(most, 2)
    return np.sort(np.concatenate(starts))


class _Sweeper:
    """Finds where to split runs of boxes, and sorts each along its axis. With `sizes` the boxes are clusters."""

    def __init__(self, boxes: Array, sizes: Array | None, leaf_size: int) -> None:
        # One more box, empty and last along every axis, pads runs to a common length.
        self.order, self.leaf_size = np.arange(boxes.shape[1] + 1), leaf_size
        self.sizes = None if sizes is None else np.append(sizes, 0)
        # NumPy gathers rows of eight floats faster than rows of six.
        self.boxes = np.full((len(self.order), 8), np.inf, np.float32)
        self.boxes[:-1, :6] = boxes.T
        # A key is a centre as an integer, and then the box's index. No two are equal, so every sort gives one result.
        bits = np.pad((boxes[:3] - boxes[3:]).astype(np.float32), ((0, 0), (0, 1)), constant_values=np.inf).view(
            np.int32
        )
        self.keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).astype(np.int64) << 32 | self.order

    def sweep(self, runs: _Runs) -> tuple[Array, Array]:
        """How many boxes of each run go left, and its axis."""
        place, each = np.arange(runs.length.max()), np.arange(len(runs.length))
        at = np.where(place < runs.length[:, None], runs.start[:, None] + place, -1)
        by_axis = np.sort(self.keys.take(self.order[at], axis=1)) & 0xFFFFFFFF
        by_place = np.ascontiguousarray(by_axis.transpose(2, 0, 1))
        boxes = self.boxes.take(by_place, axis=0)
        above, below = _running_areas(boxes[:0:-1].copy())[::-1], _running_areas(boxes)
        if self.sizes is None:
            left, total = place[1:, None, None].astype(np.float32), runs.length.astype(np.float32)
        else:
            sums = self.sizes[by_place].cumsum(0, dtype=np.float32)
            left, total = sums[:-1], sums[-1]
        with np.errstate(over="ignore"):
            cost = below[:-1] * self._work(left, total) + above * self._work(total - left, total)
            unsplit = (below[-1] * self._work(total, total))[0]
        last, axis = np.divmod(cost.reshape(-1, len(each)).argmin(0), 3)
        least = cost[last, axis, each]
        self.order[at] = by_axis[axis, each]
        # Among boxes that all overlap, the heuristic would peel off a few at a time.
        futile = (least == 0) | np.isinf(least) | (least >= unsplit) & (runs.length > FEW)
        halve = futile | _is_tall(runs.length, runs.depth)
        return np.where(halve, runs.length // 2, last + 1), axis

    def _work(self, items: Array, total: Array) -> Array:
        """What a ray pays in a side that has this many of the items. Of equal splits, the even one costs least."""
        leaves = np.maximum(items, 1) / self.leaf_size
        leaves += FULLNESS * (np.ceil(leaves) - leaves)
        # A ray visits few of the leaves, hence the power of 3/4. Unlike `**`, roots round alike on every processor.
        work: Array = np.sqrt(leaves * np.sqrt(leaves)) * (1 + 1e-4 * items / total)
        return work


def _split_runs(growth: _Growth, runs: _Runs, sweeper: _Sweeper) -> tuple[Array, _Runs]:
    """Returns the boxes' new order, and the nodes at which it stopped."""
    done = []
    while len(runs.node):
        if sweeper.sizes is None:
            inner = runs.length > sweeper.leaf_size
        else:
            before = np.r_[0, sweeper.sizes[sweeper.order].cumsum()]
            items = before[runs.start + runs.length] - before[runs.start]
            inner = (items > FEW) & (runs.length > 1) & ~_is_tall(items, runs.depth)
        done.append(runs.only(~inner))
        runs = runs.only(inner)
        to_left, axis = np.empty((2, len(runs.node)), int)
        # Runs whose lengths differ by less than a fifth are swept together.
        kinds = np.ceil(4 * np.log2(runs.length))
        for kind in np.unique(kinds):
            alike = np.flatnonzero(kinds == kind)
            step = BATCH // runs.length[alike[0]] + 1
            for batch in np.split(alike, range(step, len(alike), step)):
                to_left[batch], axis[batch] = sweeper.sweep(runs.only(batch))
        runs = growth.fork(runs, to_left, axis)
    return sweeper.order[:-1], _joined(done)


def _is_tall(items: Array, depth: Array) -> Array:
    """Whether only halving from here on keeps a subtree within MAX_HEIGHT."""
    tall: Array = np.ceil(np.log2(items)) >= MAX_HEIGHT - depth
    return tall


def _running_areas(boxes: Array) -> Array:
    """Half the area around the first one, two and so on of the boxes [n, axes, runs, 8], which it overwrites."""
    _accumulate(boxes)
    return half_area(boxes.transpose(3, 0, 1, 2))


def _accumulate(rows: Array) -> None:
    """`np.minimum.accumulate` in place, which itself would take one number at a time."""
    if rows[0].size >= LONG_ROW:
        for previous, row in pairwise(rows):
            np.minimum(previous, row, out=row)
    elif len(rows) > 1:
        odd, even = rows[1::2], rows[2::2]
        np.minimum(odd, rows[:-1:2], out=odd)
        _accumulate(odd)
        np.minimum(even, rows[1:-1:2], out=even)
