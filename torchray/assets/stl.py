"""STL. trimesh reads the text form; a binary file is an array as it stands, and needs no library."""

import io
import re
from pathlib import Path

import numpy as np

from torchray import limits
from torchray.assets.graph import Document, Node, Options, mesh
from torchray.errors import TorchrayError
from torchray.extras import optional

_FACET = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])


def read(file: Path, options: Options) -> Document:
    """A node for each solid. A binary file has one, with the file's name."""
    data = file.read_bytes()
    facets = int.from_bytes(data[80:84], "little")
    # Some exporters pad the file. In text, those four bytes would count over a hundred million facets.
    if 0 <= len(data) - 84 - facets * _FACET.itemsize < _FACET.itemsize:
        limits.check("it", facets, "triangles")
        corners = np.frombuffer(data, _FACET, facets, 84)["corners"].reshape(-1, 3)
        return Document(Node(file.stem, shape=mesh(file.stem, corners, np.arange(3 * facets).reshape(-1, 3))))
    root, (_, *parts) = Node(), re.split(r"(?im)^[ \t]*solid(.*)", file.read_text("utf-8-sig", errors="replace"))
    for title, part in zip(parts[::2], parts[1::2], strict=True):
        # A solid's name may hold any word, so trimesh gets each without it.
        name, text = title.strip() or file.stem, re.sub("endsolid.*", "endsolid", part.lower())
        count = text.count("loop") - text.count("endloop")
        limits.check("it", count, "triangles")
        loaded = optional("trimesh").exchange.stl.load_stl(io.BytesIO(f"solid{text}".encode()))
        if (found := len(loaded.get("faces", ()))) != count:
            raise TorchrayError(f"only {found} of its {count} triangles are whole; it is damaged or cut short")
        if count:
            root.children.append(Node(name, shape=mesh(name, loaded["vertices"], loaded["faces"])))
    return Document(root)
