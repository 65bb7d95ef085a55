"""Properties of built trees, read back from their words."""

import numpy as np
import pytest

from tests.helpers import DOWN, cast, close
from torchray import Mesh, Scene
from torchray_kernels import build, layout
from torchray_kernels.build import binary


def soup(kind, n=3000):
    rng = np.random.default_rng(0)
    triangle = np.array([[-1.0, -1, 0], [1, -1, 0], [0, 1, 0]])
    if kind == "random":
        return rng.normal(size=(n, 1, 3)) + rng.normal(0, 0.1, (n, 3, 3))
    if kind == "coincident":
        return np.tile(triangle, (n, 1, 1))
    if kind == "points":
        return rng.normal(size=(n, 1, 3)).repeat(3, 1)
    if kind == "line":
        return rng.normal(size=(n, 3, 3)) * (0, 0, 1)
    if kind == "outlier":  # all the others fall into one cell
        return np.r_[rng.normal(size=(n - 1, 3, 3)), [triangle + 1e7]]
    # Each is a little larger than the last and a little further on, which draws the heuristic into a chain.
    return (triangle * 0.3 + (1, 0, 0)) * np.geomspace(1e-18, 1e8, n)[:, None, None]


def walk(lines, link, parent, depth, faces):
    """Checks a subtree, and returns its box and its depth."""
    words = lines.ravel()[(link >> 2) * layout.LINE :]
    if link & 3 == layout.TRIANGLES:
        faces += set(words[layout.BLOCK_FACES :][:8]) - {layout.SPARE}
        corners = words[: layout.BLOCK_FACES].view(np.float32).reshape(3, 3, 8)
        return corners.min((0, 2)), corners.max((0, 2)), depth
    assert words[layout.NODE_PARENT] == parent
    for order in words[layout.NODE_ORDER :][:4]:
        assert sorted(int(order) >> 4 * rank & 15 for rank in range(8)) == list(range(8))
    centres, halves = words[: layout.NODE_LINKS].view(np.float32).astype(float).reshape(2, 3, 8).transpose(0, 2, 1)
    children = []
    for child, centre, half in zip(words[layout.NODE_LINKS :][:8], centres, halves, strict=True):
        if child != layout.EMPTY:
            children.append(walk(lines, child, link >> 2, depth + 1, faces))
            assert (centre - half <= children[-1][0]).all()
            assert (centre + half >= children[-1][1]).all()
    lows, highs, depths = zip(*children, strict=True)
    return np.min(lows, 0), np.max(highs, 0), max(depths)


@pytest.mark.parametrize("kind", ["random", "coincident", "points", "line", "outlier", "chain"])
@pytest.mark.parametrize("share", [binary.CLUSTER_SHARE, 1], ids=["fine", "clustered"])
def test_a_tree_holds_every_face_once_within_its_boxes_and_the_depth_limit(kind, share, monkeypatch):
    monkeypatch.setattr(binary, "CLUSTER_SHARE", share)
    corners, faces = soup(kind).astype(np.float32), []
    pool = build.encode_surfaces([(corners.reshape(-1, 3), np.arange(corners.size // 3).reshape(-1, 3))], [])
    assert walk(pool.lines, pool.roots[0], -1, 0, faces)[2] <= layout.MAX_DEPTH
    assert sorted(faces) == list(range(len(corners)))


def test_meshes_built_together_get_the_trees_that_they_get_alone():
    corners = soup("random", 12_000).astype(np.float32)
    parts = np.split(corners, np.cumsum([1, 8, 9, 128, 129, 150, 1000]))
    meshes = [(part.reshape(-1, 3), np.arange(part.size // 3).reshape(-1, 3)) for part in parts]
    pool = build.encode_surfaces(meshes, [])
    for mesh, root in zip(meshes, pool.roots, strict=True):
        alone, faces, expected = build.encode_surfaces([mesh], []), [], []
        walk(pool.lines, root, -1, 0, faces)
        walk(alone.lines, alone.roots[0], -1, 0, expected)
        assert faces == expected
        assert sorted(faces) == list(range(len(mesh[1])))


def random_boxes(rng, n):
    centres, halves = rng.normal(size=(3, n)), rng.uniform(0, 0.3, (3, n))
    return np.r_[centres - halves, -(centres + halves)].astype(np.float32)


def items_under(trees, node):
    left = trees.left[node]
    if left < 0:
        return np.flatnonzero(trees.node_of == node)
    return np.r_[items_under(trees, left), items_under(trees, left + 1)]


# The longest rows are scanned one by one, and the others by halves.
@pytest.mark.parametrize("long_row", [1, 10**9])
def test_every_split_is_the_cheapest_across_any_axis(long_row, monkeypatch):
    monkeypatch.setattr(binary, "LONG_ROW", long_row)
    boxes = random_boxes(np.random.default_rng(0), 120)
    trees = binary.split(boxes, np.zeros(120, int), 1, np.zeros(120, bool))

    def cost(*sides):
        extents = [-boxes[3:, side].min(1) - boxes[:3, side].min(1) for side in sides]
        return sum(e @ np.roll(e, 1) * len(side) ** 0.75 for e, side in zip(extents, sides, strict=True))

    for node in np.flatnonzero(trees.left >= 0):
        left, right = (items_under(trees, trees.left[node] + side) for side in range(2))
        items, centres = np.r_[left, right], boxes[:3] - boxes[3:]
        assert centres[trees.axis[node], left].max() <= centres[trees.axis[node], right].min()
        orders = items[centres[:, items].argsort()]
        least = min(cost(order[:i], order[i:]) for order in orders for i in range(1, len(items)))
        assert cost(left, right) <= 1.001 * least


def test_boxes_that_coincide_are_halved_rather_than_peeled_off():
    boxes = random_boxes(np.random.default_rng(0), 1).repeat(4096, 1)
    trees = binary.split(boxes, np.zeros(4096, int), 8, np.zeros(4096, bool))
    assert len(items_under(trees, trees.left[0])) == 2048


def test_items_that_are_apart_lie_alone_below_the_rest():
    rng = np.random.default_rng(0)
    apart, tree_of = rng.random(600) < 0.1, rng.integers(0, 2, 600)
    trees = binary.split(random_boxes(rng, 600), tree_of, 1, apart)
    for root in range(2):
        assert set(items_under(trees, trees.left[root])) == set(np.flatnonzero(apart & (tree_of == root)))
        assert trees.axis[root] == 2


def test_the_deepest_trees_are_walked_to_their_ends(kernel):
    corners = soup("chain")
    scene = Scene.from_arrays([Mesh(corners.reshape(-1, 3), np.arange(corners.size // 3).reshape(-1, 3))])
    targets = corners[1200::150].mean(1)
    hits = cast(kernel, scene, targets + np.array([0, 0, 1]), DOWN)
    close(hits["distance"], 1)
    assert (abs(hits["face_id"] - np.arange(1200, 3000, 150)) < 20).all()


@pytest.mark.parametrize("degrees", [10, 30, 45])
def test_a_turned_grid_is_turned_back_and_an_aligned_one_is_left(degrees):
    square, faces = np.array([(0.0, 0, 0), (1, 0, 0), (1, 1, 0), (0, 1, 0)]), np.array([(0, 1, 2), (0, 2, 3)])
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    turn = np.array([(cos, -sin, 0), (sin, cos, 0), (0, 0, 1)])
    assert np.array_equal(build.tighter_turn(square @ turn, faces, turn), turn)
    assert np.array_equal(build.tighter_turn(square, faces, turn), np.eye(3))
