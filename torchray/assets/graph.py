"""What every reader gives: nodes that may be shared, and the geoms and bodies that they stand for."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from torchray import limits, rotations
from torchray.assets.triangles import Triangles
from torchray.checks import Array
from torchray.errors import TorchrayError

IDENTITY = np.eye(4)
# The turns that take each axis to z. glTF's up is y.
UPRIGHT = {
    "z": np.eye(3),
    "y": np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]]),
    "x": np.array([[0.0, -1, 0], [0, 0, -1], [1, 0, 0]]),
}


@dataclass(frozen=True, eq=False)
class Shape:
    """`kind` and `size` are as in a scene. Any other kind names something that cannot be cast."""

    kind: str
    size: Sequence[float] = (0.0, 0.0, 0.0)
    name: str = ""
    triangles: Triangles | None = None
    heights: Array | None = None


@dataclass(eq=False)
class Node:
    """A node that is listed twice is instanced. `matrix` places it in its parent, and may scale, shear and mirror."""

    name: str = ""
    matrix: Array = field(default_factory=lambda: IDENTITY)
    shape: Shape | None = None
    children: list["Node"] = field(default_factory=list)
    is_body: bool = False
    static: bool = False  # with all that is below it
    joints: list[tuple[str, str]] = field(default_factory=list)  # a parent's path and its child's, from this node


class Document(NamedTuple):
    """`scale` is metres per unit. It and `up` are None if the file does not say."""

    root: Node
    scale: float | None = None
    up: str | None = None
    separator: str = ""  # if there is one, a geom is named by its path


class Options(NamedTuple):
    shapes: str | None = None  # "visual" or "collision"
    folders: tuple[Path, ...] = ()


class Geom(NamedTuple):
    name: str
    shape: Shape
    matrix: Array  # in the world
    body: int


class Body(NamedTuple):
    name: str
    parent: int
    matrix: Array  # in the world
    static: bool


def mesh(name: str, vertices: Any, faces: Array) -> Shape | None:
    """None if it has no surface."""
    if not len(faces):
        return None
    points = np.asarray(vertices, float)
    if not np.isfinite(points).all():
        raise TorchrayError(f"the vertices of {name!r:.100} must be finite")
    return Shape("mesh", name=name, triangles=(points, faces))


def affine(linear: Any = UPRIGHT["z"], offset: Any = 0.0) -> Array:
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = linear, offset
    return matrix


def turn(quat: Any) -> Array:
    """From wxyz, which need not be of unit length."""
    return rotations.matrix(rotations.normalise(torch.from_numpy(np.array(quat, float)))).numpy()


def turn_by_rpy(angles: Any) -> Array:
    (cr, cp, cy), (sr, sp, sy) = np.cos(angles), np.sin(angles)
    return np.array(
        [
            [cy * cp, cy * sp * sr - sy * cr, cy * sp * cr + sy * sr],
            [sy * cp, sy * sp * sr + cy * cr, sy * sp * cr - cy * sr],
            [-sp, cp * sr, cp * cr],
        ]
    )


def unique(names: Iterable[str]) -> list[str]:
    """The first keeps its name, and the others get the next free number."""
    given = list(names)
    taken, last, result = set(given), dict[str, int](), []
    for name in given:
        free = name
        while name in last and free in taken:
            last[name] += 1
            free = f"{name}_{last[name]}"
        last.setdefault(name, 1)
        taken.add(free)
        result.append(free)
    return result


def flatten(root: Node, matrix: Array = IDENTITY, separator: str = "") -> tuple[list[Geom], list[Body]]:
    """Every instance, with the root placed by `matrix`. Body 0 is the world, and parents come before children."""
    _check_size(root)
    geoms, bodies, paths = list[Geom](), [Body("world", 0, IDENTITY, True)], ["world"]
    joints: dict[str, str] = {}

    def below(path: str, name: str) -> str:
        return f"{path}{separator}{name}" if path and name and separator else name or path

    stack = [(root, matrix, "", 0, False)]
    while stack:
        node, above, path, body, static = stack.pop()
        placed, path, static = above @ node.matrix, below(path, node.name), static or node.static
        if node.is_body:
            bodies.append(Body(node.name, body, placed, static))
            paths.append(path)
            body = len(bodies) - 1
        if node.shape is not None:
            geoms.append(Geom(path or node.shape.name or node.shape.kind, node.shape, placed, body))
        for parent, child in node.joints:
            joints.setdefault(below(path, child), below(path, parent))
        stack += [(child, placed, path, body, static) for child in reversed(node.children)]
    # Simulators list their bodies by these short names.
    times = Counter(body.name for body in bodies)
    names = unique(body.name if times[body.name] == 1 else path for body, path in zip(bodies, paths, strict=True))
    index = {path: i for i, path in enumerate(paths)}
    parents = [index.get(joints.get(path, ""), body.parent) for body, path in zip(bodies, paths, strict=True)]
    rank = _parents_first(parents)
    return [geom._replace(body=rank[geom.body]) for geom in geoms], [
        bodies[old]._replace(name=names[old], parent=rank[parents[old]] if rank[parents[old]] < new else 0)
        for old, new in rank.items()
    ]


def _parents_first(parents: list[int]) -> dict[int, int]:
    """Each body's new index. In a loop of joints, one comes before its parent."""
    rank = {0: 0}
    for body in range(len(parents)):
        line: dict[int, None] = {}
        while body not in rank and body not in line:
            line[body], body = None, parents[body]
        for each in reversed(line):
            rank[each] = len(rank)
    return rank


def _check_size(root: Node) -> None:
    """A few shared nodes can stand for billions, so they are counted before they are walked."""
    counts: dict[Node, tuple[int, int]] = {}
    stack, entered = [(root, False)], set()
    while stack:
        node, is_done = stack.pop()
        if is_done:
            geoms = sum(counts[child][0] for child in node.children) + (node.shape is not None)
            nodes = sum(counts[child][1] for child in node.children) + 1
            limits.check("with every instance it", geoms, "geoms")
            limits.check("with every instance it", nodes, "nodes of a file")
            counts[node] = geoms, nodes
        elif node not in counts:
            if node in entered:
                raise TorchrayError(f"the node {node.name!r:.100} is its own ancestor")
            entered.add(node)
            stack += [(node, True), *((child, False) for child in node.children)]
