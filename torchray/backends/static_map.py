"""A map from a file or an array, and declared shapes on moving bodies: a proxy for any simulator's geometry."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchray import checks, rotations
from torchray.assets import height_files, mesh_files
from torchray.assets.files import reading
from torchray.backends.tensors import TensorBackend, row_names
from torchray.checks import Array
from torchray.errors import TorchrayError, UnsupportedError
from torchray.scene import HeightField, Mesh, Scene

_UP = {"z": np.eye(3), "y": mesh_files.Y_UP}
_ORIGIN, _UNTURNED = (0.0, 0.0, 0.0), (1.0, 0.0, 0.0, 0.0)
_OPTIONAL = {"size": None, "pos": _ORIGIN, "quat": _UNTURNED, "name": "", "group": 0}


class StaticMapBackend(TensorBackend):
    """`map` is a file, a list of candidate files, or an array of heights. It becomes the geom "map", at `pos`, `quat`.

    `scale` is metres per unit of the map, and `up` its axis "y" or "z". With `cell_size`, it is a height map.
    A proxy is a dict with "body" and "shape", and as needed "size", "pos", "quat", "name" and "group".
    The other options are `TensorBackend`'s.
    """

    def __init__(
        self,
        *,
        map: Any,
        scale: float,
        up: str,
        source: Tensor | Callable[[], Tensor],
        bodies: Sequence[str],
        quat_order: str,
        origins: Any = None,
        proxies: Sequence[Mapping[str, Any]] = (),
        cell_size: float | Sequence[float] | None = None,
        pos: Sequence[float] = _ORIGIN,
        quat: Sequence[float] = _UNTURNED,
    ) -> None:
        scale, upright = checks.positive("scale", scale), _UP[checks.choice("up", up, _UP)]
        place, turn = checks.array("pos", pos, (3,)), checks.unit_quaternions("quat", quat, (4,))
        names = list(dict.fromkeys(["world", *filter(None, row_names(bodies))]))
        if isinstance(proxies, str) or not isinstance(proxies, Sequence):
            raise TorchrayError(f"proxies must be a list of dicts; got {proxies!r:.200}")
        ids = {name: body for body, name in enumerate(names)}
        geoms = [_proxy(f"proxies[{i}]", proxy, ids) for i, proxy in enumerate(proxies)]
        self.file = _chosen_file(map, heights=cell_size is not None)
        if cell_size is not None:
            if up != "z":
                raise TorchrayError(f"a height map's values lie along z, so up must be 'z'; got {up!r}")
            ground = {"shape": _field(self.file or map, scale, cell_size), "pos": place, "quat": turn}
        elif self.file is None:
            raise TorchrayError("map is an array of heights, so give cell_size, the metres between two samples")
        else:
            linear = rotations.matrix(torch.from_numpy(turn)).numpy() @ upright * scale
            ground = {"shape": _mesh(self.file, linear, place)}
        geoms.insert(0, {**_OPTIONAL, "name": "map", "body": 0, **ground})
        columns = {key: [geom[key] for geom in geoms] for key in geoms[0]}
        scene = Scene.from_arrays(
            columns["shape"],
            size=columns["size"],
            pos=columns["pos"],
            quat=columns["quat"],
            body=columns["body"],
            group=columns["group"],
            geom_names=columns["name"],
            body_names=names,
            proxy=True,
        )
        super().__init__(scene=scene, source=source, bodies=bodies, quat_order=quat_order, origins=origins)


def _chosen_file(source: Any, *, heights: bool) -> Path | None:
    """None for an array. Meshes and height maps are never candidates together, since `scale` differs between them."""
    candidates = [source] if isinstance(source, str | os.PathLike) else source
    if isinstance(source, np.ndarray | Tensor):
        return None
    if not isinstance(candidates, Sequence) or not candidates:
        raise TorchrayError(f"map must be a path, a list of paths or an array of heights; got {source!r:.200}")
    if not all(isinstance(each, str | os.PathLike) for each in candidates):
        return None
    files = [checks.path(each) for each in candidates]
    for file in files:
        if file.suffix.lower() in (height_files if heights else mesh_files).SUFFIXES:
            return file
    raise UnsupportedError(
        f"no map is in a supported format {'with' if heights else 'without'} cell_size: "
        f"{', '.join(str(file) for file in files)}. Meshes take no cell_size, and are {' '.join(mesh_files.SUFFIXES)}; "
        f"height maps need one, and are {' '.join(height_files.SUFFIXES)}"
    )


def _mesh(file: Path, linear: Array, offset: Array) -> Mesh:
    vertices, faces = mesh_files.read_triangles(file)
    with reading(file):
        # Placed in float64, so that a surveyed map keeps its detail when pos brings it to the origin.
        return Mesh(vertices @ linear.T + offset, faces)


def _field(source: Any, scale: float, cell_size: Any) -> HeightField:
    cell = checks.array("cell_size", [cell_size] * 2 if np.ndim(cell_size) == 0 else cell_size, (2,))
    if (cell <= 0).any():
        raise TorchrayError(f"cell_size must be above 0; got {cell_size!r}")
    is_file = isinstance(source, Path)
    with reading(source) if is_file else nullcontext():
        heights = height_files.read_heights(source) if is_file else checks.array("map", source, ("rows", "columns"))
        return HeightField(heights * scale, half_size=cell * np.subtract(heights.shape[::-1], 1) / 2)


def _proxy(label: str, proxy: Any, bodies: dict[str, int]) -> dict[str, Any]:
    if not isinstance(proxy, Mapping) or not {"body", "shape"} <= set(proxy) <= {"body", "shape", *_OPTIONAL}:
        raise TorchrayError(
            f"{label} must be a dict with body and shape, and as needed {', '.join(_OPTIONAL)}; got {proxy!r:.200}"
        )
    geom = {**_OPTIONAL, **proxy}
    try:
        if not isinstance(geom["body"], str) or geom["body"] not in bodies:
            raise checks.unknown_name("name in bodies", str(geom["body"]), bodies)
        # Checked alone, so that the error can say which proxy is wrong.
        alone: dict[str, Any] = {key: [geom[key]] for key in ("size", "pos", "quat", "group")}
        Scene.from_arrays([geom["shape"]], **alone)
    except TorchrayError as error:
        raise TorchrayError(f"{label}: {str(error).replace('size[0]', 'size')}") from None
    return geom | {"body": bodies[geom["body"]]}
