"""Cuts large triangles into pieces that are small beside their distance from their frame's origin.

The kernels' error grows with the distance from a ray's origin to a triangle's corners, not to the hit.
"""

from typing import NamedTuple

import numpy as np

from torchray_kernels.build.binary import Array

# An edge may be this much longer than its distance from the origin.
SHORT = 8.0
# Twice that in a surface with no triangle this wide: finer cuts slow a camera over such ground by up to a third.
WIDE = 100.0
# Thousands of huge triangles around the origin are cut less finely, so as to add no more than this.
MAX_ADDED = 1_000_000


class Pieces(NamedTuple):
    """What replaces the triangles that were cut."""

    parents: Array
    weights: Array  # [pieces, 3, 3]: of its parent's corners, in each of its own

    def of(self, triangles: Array) -> Array:
        """Float64 corners. Not a matrix product, whose fused sums could differ on the two sides of an edge."""
        corners: Array = (self.weights[..., None] * triangles[self.parents, None]).sum(2)
        return corners


def may_be_long(boxes: Array) -> Array:
    """The indices of the boxes [6, n] that have room for an edge to cut."""
    sides = -(boxes[:3] + boxes[3:])
    large = np.flatnonzero(sides.max(0) > SHORT / 2)
    gap = np.maximum(boxes[:3, large], boxes[3:, large]).clip(min=0)
    roomy: Array = np.linalg.norm(sides[:, large], axis=0) > 0.99 * (SHORT + np.linalg.norm(gap, axis=0))
    return np.extract(roomy, large)


def as_seen(boxes: Array) -> Array:
    """Shrunk with their distance from the origin, so that a tree shaped by them gives near pieces their due."""
    shrunk: Array = np.arcsinh(boxes / np.float32(SHORT)) * np.float32(SHORT)
    return shrunk


def cut(triangles: Array, surface_of: Array) -> Pieces:
    """Halves edges until none is long. That depends on an edge alone, so both its sides get the same corners."""
    is_wide = np.bincount(surface_of, np.ptp(triangles, axis=1).max(1) > WIDE)[surface_of] > 0
    return _halve(triangles, np.where(is_wide, SHORT, 2 * SHORT)[:, None])


def _halve(triangles: Array, short: Array) -> Pieces:
    parents = np.flatnonzero(_long_edges(triangles, short).any(1))
    corners = np.concatenate([triangles[parents], np.broadcast_to(np.eye(3), (len(parents), 3, 3))], 2)
    done, added = [Pieces(parents[:0], corners[:0, :, 3:])], 0
    while len(parents):
        lengths = _long_edges(corners[..., :3], short[parents])
        long = lengths.any(1)
        done.append(Pieces(parents[~long], corners[~long, :, 3:]))
        added += long.sum()
        if added > MAX_ADDED:
            return _halve(triangles, 4 * short)
        a, b, c = (corners[long, (lengths[long].argmax(1) + i) % 3] for i in range(3))
        middle = (a + b) / 2
        corners = np.concatenate([np.stack([a, middle, c], 1), np.stack([middle, b, c], 1)])
        parents = np.tile(parents[long], 2)
    return Pieces(*map(np.concatenate, zip(*done, strict=True)))


def _long_edges(triangles: Array, short: Array) -> Array:
    """The length of the edge from each corner to the next, or zero if it is short. Its direction changes no bit."""
    ends = np.roll(triangles, -1, 1)
    edge, middle = ends - triangles, (ends + triangles) / 2
    square = (edge * edge).sum(2)
    along = ((middle * edge).sum(2) / np.maximum(square, 1)).clip(-0.5, 0.5)
    distance, length = np.linalg.norm(middle - along[..., None] * edge, axis=2), np.sqrt(square)
    return np.where(length > short + distance, length, 0)
