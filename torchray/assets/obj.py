"""Wavefront OBJ. trimesh misplaces faces after a BOM, a tab or an indent, and fills in concave ones."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from torchray import limits
from torchray.assets.graph import Document, Node, Options, mesh
from torchray.assets.triangles import triangulate, trimmed
from torchray.errors import TorchrayError, UnsupportedError
from torchray.files import progress


def read(file: Path, options: Options) -> Document:
    """A node for each object or, in a file that has none, for each group."""
    points: list[tuple[float, float, float]] = []
    text = file.read_text("utf-8-sig", errors="replace").replace("\\\n", " ")
    limits.check("it", text.count("\nf "), "triangles")
    limits.check("it", text.count("\nv "), "vertices")
    polygons, name, has_objects = defaultdict(list), file.stem, False
    for line in progress(text.split("\n"), f"lines of {file.name}"):
        word, *values = line.partition("#")[0].split() or [""]
        try:
            if word == "v":
                points.append((float(values[0]), float(values[1]), float(values[2])))
            elif word == "f":
                indices = (int(value.partition("/")[0]) for value in values)
                polygons[name].append([index + len(points) if index < 0 else index - 1 for index in indices])
            elif word == "o" or (word == "g" and not has_objects):
                name, has_objects = " ".join(values) or file.stem, word == "o"
        except (ValueError, IndexError):
            wanted = "three numbers, with decimal points" if word == "v" else "vertex numbers"
            raise TorchrayError(f"the line {line.strip()!r:.100} must hold {wanted}") from None
        if word == "surf":
            raise UnsupportedError("it has free-form surfaces; export it as polygons")
    if not polygons:
        raise TorchrayError(
            "it holds points but no faces, and rays need a surface; mesh the point cloud, or export it again"
            if points
            else "it holds no triangles; it may be cut short, of another format, or text that is not UTF-8"
        )
    vertices = np.array(points).reshape(-1, 3)
    parts = {name: trimmed(vertices, triangulate(vertices, faces)) for name, faces in polygons.items()}
    return Document(Node(children=[Node(name, shape=mesh(name, *part)) for name, part in parts.items()]))
