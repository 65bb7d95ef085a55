"""PLY. trimesh keeps a file's polygons to itself, fills in concave ones, and cannot read binary ones of mixed sizes."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchray import limits
from torchray.assets.graph import Document, Node, Options, mesh
from torchray.assets.triangles import split
from torchray.checks import Array
from torchray.errors import TorchrayError, UnsupportedError
from torchray.files import progress

_ORDERS: dict[str, Any] = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4", "float": "f4"}
_CUT = "it is damaged or cut short"


class _Property(NamedTuple):
    name: str
    value: np.dtype[np.generic]
    length: np.dtype[np.generic] | None  # of a list


# By property: how many values each row has, and all the values.
_Columns = dict[str, tuple[Array, Array]]


def read(file: Path, options: Options) -> Document:
    header, *rest = re.split(rb"end_header[ \t]*(?:\r\n|\n|\r)", file.read_bytes(), maxsplit=1)
    lines = [line.lower().split() for line in header.decode("utf-8-sig", "replace").splitlines() if line.strip()]
    if not rest or lines[:1] != [["ply"]]:
        raise TorchrayError(f"it has no header from 'ply' to 'end_header'; {_CUT}, or of another format")
    form, data = next(words[1] for words in lines if words[0] == "format"), rest[0]
    elements = _elements(lines, form)
    if "tristrips" in elements:
        raise UnsupportedError("it has triangle strips; export it as faces")
    if not elements.get("face", (0,))[0]:
        raise TorchrayError("it holds points but no faces, and rays need a surface; mesh the point cloud")
    limits.check("it", elements["vertex"][0], "vertices")
    limits.check("it", elements["face"][0], "triangles")
    tables, at = dict[str, _Columns](), 0
    text = [line for line in data.splitlines() if line.strip()] if form == "ascii" else []
    if len(text) > sum(count for count, _ in elements.values()):
        raise TorchrayError("it has more rows than its header declares")
    for name, (count, properties) in elements.items():
        if count and not {"vertex", "face"} <= set(tables):
            if form == "ascii":
                tables[name], at = _text_rows(text[at : at + count], name, count, properties), at + count
            else:
                tables[name], at = _rows(data, at, name, count, properties)
    vertices = np.stack([tables["vertex"][axis][1] for axis in "xyz"], 1).astype(float)
    counts, corners = next(column for key, column in tables["face"].items() if key.startswith("vertex_ind"))
    if (corners != np.rint(corners)).any():
        raise TorchrayError(f"a face's vertex is not a whole number; {_CUT}")
    return Document(Node(file.stem, shape=mesh(file.stem, vertices, split(vertices, counts, corners))))


def _elements(lines: list[list[str]], form: str) -> dict[str, tuple[int, list[_Property]]]:
    def dtype(word: str) -> np.dtype[np.generic]:
        return np.dtype("f8" if form == "ascii" else _TYPES.get(word, word)).newbyteorder(_ORDERS[form])

    elements, properties = dict[str, tuple[int, list[_Property]]](), list[_Property]()
    for word, *values in lines:
        if word == "element":
            if not values[1].isdecimal():
                raise TorchrayError(f"its header declares {values[1]:.60} of {values[0]:.60}; {_CUT}")
            elements[values[0]] = int(values[1]), (properties := [])
        elif word == "property":
            properties.append(_Property(values[-1], dtype(values[-2]), dtype(values[1]) if len(values) > 3 else None))
    return elements


def _text_rows(lines: list[bytes], name: str, count: int, properties: list[_Property]) -> _Columns:
    """As doubles, text is read like a binary file. A line may have more values than its header declares."""
    words = []
    for line in progress(lines, f"rows of {name}"):
        values, used = line.split(), 0
        for each in properties:
            used += 1 if each.length is None or used >= len(values) else 1 + int(values[used])
        if used > len(values):
            break
        words.append(np.array(list(map(float, values[:used]))).tobytes())
    return _rows(b"".join(words), 0, name, count, properties)[0]


def _rows(data: bytes, start: int, name: str, count: int, properties: list[_Property]) -> tuple[_Columns, int]:
    """The element's columns, and where it ends."""

    def row(at: int) -> tuple[list[Array], int]:
        values = []
        try:
            for _, value, length in properties:
                size = 1 if length is None else int(np.frombuffer(data, length, 1, at)[0])
                at += 0 if length is None else length.itemsize
                values.append(np.frombuffer(data, value, size if size >= 0 else len(data) + 1, at))
                at += values[-1].nbytes
        except ValueError:
            raise TorchrayError(f"it has fewer than its {count:,} rows of {name}; {_CUT}") from None
        return values, at

    first, end = row(start)
    if start + count * (end - start) <= len(data):
        # Most often all rows are as long as the first.
        fields = []
        for (key, value, length), values in zip(properties, first, strict=True):
            fields += [(f"{key} length", length or value, (int(length is not None),)), (key, value, (len(values),))]
        table = np.frombuffer(data, np.dtype(fields), count, start)
        if all((table[f"{key} length"] == table[key].shape[1]).all() for key, *_ in properties):
            columns = {key: (np.full(count, table[key].shape[1]), table[key].ravel()) for key, *_ in properties}
            return columns, start + table.nbytes
    rows, end = [], start
    for _ in progress(range(count), f"rows of {name}"):
        found, end = row(end)
        rows.append(found)
    by_property = zip(properties, zip(*rows, strict=True), strict=True)
    return {each.name: (np.array(list(map(len, column))), np.concatenate(column)) for each, column in by_property}, end
