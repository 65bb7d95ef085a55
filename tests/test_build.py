"""Properties of built trees, read back from their words."""

import numpy as np
import pytest

from tests.helpers import DOWN, cast, close
from torchray import Mesh, Scene
from torchray_kernels import build, layout


def soup(kind, n=3000):
    rng = np.random.default_rng(0)
    triangle = np.array([[-1.0, -1, 0], [1, -1, 0], [0, 1, 0]])
    if kind == "random":
        return rng.normal(size=(n, 1, 3)) + rng.normal(0, 0.1, (n, 3, 3))
    if kind == "coincident":
        return np.tile(triangle, (n, 1, 1))
    if kind == "points":
        return rng.normal(size=(n, 1, 3)).repeat(3, 1)
    # Each is a little larger than the last and a little further on, which draws the heuristic into a chain.
    return (triangle * 0.3 + (1, 0, 0)) * np.geomspace(1e-18, 1e8, n)[:, None, None]


def walk(lines, link, parent, depth, faces):
    """Checks a subtree, and returns its box and its depth."""
    words = lines.ravel()[(link >> 2) * layout.LINE :]
    if link & 3 == layout.TRIANGLES:
        faces += set(words[layout.BLOCK_FACES :][:8])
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


@pytest.mark.parametrize("kind", ["random", "coincident", "points", "chain"])
def test_a_tree_holds_every_face_once_within_its_boxes_and_the_depth_limit(kind):
    corners, faces = soup(kind).astype(np.float32), []
    pool = build.encode_surfaces([(corners.reshape(-1, 3), np.arange(corners.size // 3).reshape(-1, 3))], [])
    assert walk(pool.lines, pool.roots[0], -1, 0, faces)[2] <= layout.MAX_DEPTH
    assert sorted(faces) == list(range(len(corners)))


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
