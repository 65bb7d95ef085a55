"""Binary trees over boxes by binned SAH. A whole level of every tree is split at once, in array operations."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchray_kernels import layout

Array = NDArray[Any]

# Three binary levels fit one node, so this height can always be packed into MAX_DEPTH.
MAX_HEIGHT = 3 * layout.MAX_DEPTH
MAX_BINS = 16
MIN_BINS = 4
# Regrouping the items by node this often keeps the scatters in cache.
LEVELS_BETWEEN_SORTS = 5


class BinaryTrees(NamedTuple):
    """Nodes level by level, the roots first. Boxes are [6, n]: the low corner, then minus the high one."""

    left: Array  # -1 for a leaf; the right child is next to the left
    axis: Array
    boxes: Array
    levels: list[slice]
    node_of: Array  # the leaf of each item


def half_area(boxes: Array) -> Array:
    x, y, z = (-(boxes[axis] + boxes[axis + 3]) for axis in range(3))
    area: Array = x * y + z * (x + y)
    return area


def split(boxes: Array, tree_of: Array, leaf_size: int, apart: Array) -> BinaryTrees:
    """Split each tree's items until leaves hold `leaf_size`.

    Items marked `apart` get a subtree of their own, which counts as lying below the rest.
    """
    items, node, live = np.arange(len(tree_of)), tree_of.astype(np.intp), boxes
    node_of = np.empty_like(items)
    lefts, axes, levels = [], [], list[slice]()
    width = int(node.max()) + 1
    while width:
        level = slice(levels[-1].stop, levels[-1].stop + width) if levels else slice(0, width)
        count = np.bincount(node, minlength=width)
        inner = count > leaf_size
        rank = np.cumsum(inner) - 1
        if not inner.all():
            node_of[items] = level.start + node
            kept = np.flatnonzero(inner[node])
            items, node, live = items[kept], rank[node[kept]], live.take(kept, axis=1)
        if len(levels) % LEVELS_BETWEEN_SORTS == LEVELS_BETWEEN_SORTS - 1:
            order = np.argsort(node, kind="stable")
            items, node, live = items[order], node[order], live.take(order, axis=1)
        axis = np.zeros(width, np.intp)
        if len(items):
            right, axis[inner] = _choose_sides(live, node, count[inner], leaf_size, MAX_HEIGHT - len(levels))
            if not levels:
                marked = np.bincount(node, apart[items])
                mixed = (marked > 0) & (marked < count[inner])
                right, axis[inner] = np.where(mixed[node], ~apart[items], right), np.where(mixed, 2, axis[inner])
            node = 2 * node + right
        lefts.append(np.where(inner, level.stop + 2 * rank, -1))
        axes.append(axis)
        levels.append(level)
        width = 2 * int(inner.sum())
    return refit(BinaryTrees(np.concatenate(lefts), np.concatenate(axes), boxes, levels, node_of), boxes)


def refit(trees: BinaryTrees, boxes: Array) -> BinaryTrees:
    """The same trees around other boxes of their items."""
    left = trees.left
    node_boxes = _minimum_by(trees.node_of, boxes, len(left))
    for level in reversed(trees.levels):
        parents = level.start + np.flatnonzero(left[level] >= 0)
        node_boxes[:, parents] = np.minimum(node_boxes[:, left[parents]], node_boxes[:, left[parents] + 1])
    return trees._replace(boxes=node_boxes)


def _minimum_by(group: Array, rows: Array, groups: int) -> Array:
    minima = np.full((len(rows), groups), np.inf, rows.dtype)
    for minimum, row in zip(minima, rows, strict=True):
        np.minimum.at(minimum, group, row)
    return minima


def _choose_sides(boxes: Array, node: Array, count: Array, leaf_size: int, levels_left: int) -> tuple[Array, Array]:
    """Whether each item goes right, and each node's axis."""
    nodes = len(count)
    bins = int(np.clip(len(node) // nodes // 2, MIN_BINS, MAX_BINS))
    centres = boxes[:3] - boxes[3:]
    low = _minimum_by(node, centres, nodes)
    extent = -_minimum_by(node, -centres, nodes) - low
    scale = np.float32(bins - 0.01) / np.maximum(extent, np.float32(1e-30))
    bin_of = ((centres - low.take(node, axis=1)) * scale.take(node, axis=1)).astype(np.int8)
    cost = np.concatenate([_plane_costs(boxes, row * np.intp(nodes) + node, bins, count, leaf_size) for row in bin_of])
    axis, plane = np.divmod(cost.argmin(0), bins - 1)
    right = bin_of.take((axis * len(node))[node] + np.arange(len(node))) > plane[node]

    # Halving always ends, where the heuristic cannot part the items or would make the tree too tall.
    halve = np.isinf(cost.min(0)) | (np.ceil(np.log2(count)) >= levels_left)
    if halve.any():
        axis[halve] = extent.argmax(0)[halve]
        chosen = np.flatnonzero(halve[node])
        chosen = chosen[np.lexsort((centres[axis[node[chosen]], chosen], node[chosen]))]
        owner = node[chosen]
        right[chosen] = np.arange(len(chosen)) - np.searchsorted(owner, owner) >= count[owner] // 2
    return right, axis


def _plane_costs(boxes: Array, cell: Array, bins: int, count: Array, leaf_size: int) -> Array:
    """The cost [bins - 1, nodes] of splitting after each bin. A leaf costs the same however full it is."""
    nodes = len(count)
    binned = _minimum_by(cell, boxes, bins * nodes).reshape(6, bins, nodes)
    below, above = binned[:, :-1].copy(), binned[:, 1:]
    for step in range(1, bins - 1):
        np.minimum(below[:, step], below[:, step - 1], out=below[:, step])
        np.minimum(above[:, -1 - step], above[:, -step], out=above[:, -1 - step])
    left = np.bincount(cell, minlength=bins * nodes).reshape(bins, nodes)[:-1].cumsum(0, dtype=np.float32)
    right = count.astype(np.float32) - left
    with np.errstate(invalid="ignore", over="ignore"):
        cost = half_area(below) * np.ceil(left / leaf_size) + half_area(above) * np.ceil(right / leaf_size)
    # Among splits of equal cost, as when all areas are zero, this prefers the even one.
    cost += np.abs(left - right) * np.float32(1e-30)
    return np.where((left > 0) & (right > 0), cost, np.float32(np.inf))
