"""A map from a file or an array, and declared shapes on moving bodies: a proxy for any simulator's geometry."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from torchray import checks
from torchray.assets import formats, height_files, mesh_files
from torchray.assets.addresses import Folders
from torchray.assets.graph import affine, turn
from torchray.backends.tensors import TensorBackend, row_names
from torchray.checks import Array
from torchray.errors import TorchrayError, UnsupportedError
from torchray.files import reading
from torchray.scene import HeightField, Mesh, Scene
from torchray.scene.encoding import Encoding
from torchray.scene.file_model import describe_file

_ORIGIN, _UNTURNED = (0.0, 0.0, 0.0), (1.0, 0.0, 0.0, 0.0)
_OPTIONAL = {"size": None, "pos": _ORIGIN, "quat": _UNTURNED, "name": "", "group": 0}


class StaticMapBackend(TensorBackend):
    """`map` is a file, a list of candidate files, or an array of heights. It lies at `pos` and `quat`.

    `scale`, `up`, `shapes` and `folders` are `Scene.from_file`'s. With `cell_size`, it is a height map.
    A proxy is a dict with "body" and "shape", and as needed "size", "pos", "quat", "name" and "group".
    The other options are `TensorBackend`'s.
    """

    def __init__(
        self,
        *,
        map: Any,
        source: Tensor | Callable[[], Tensor],
        bodies: Sequence[str],
        quat_order: str,
        scale: float | None = None,
        up: str | None = None,
        shapes: str | None = None,
        folders: Folders = (),
        origins: Any = None,
        proxies: Sequence[Mapping[str, Any]] = (),
        cell_size: float | Sequence[float] | None = None,
        pos: Sequence[float] = _ORIGIN,
        quat: Sequence[float] = _UNTURNED,
    ) -> None:
        place, facing = checks.array("pos", pos, (3,)), checks.unit_quaternions("quat", quat, (4,))
        names = list(dict.fromkeys(["world", *filter(None, row_names(bodies))]))
        if isinstance(proxies, str) or not isinstance(proxies, Sequence):
            raise TorchrayError(f"proxies must be a list of dicts; got {proxies!r:.200}")
        ids = {name: body for body, name in enumerate(names)}
        geoms = [_proxy(f"proxies[{i}]", proxy, ids) for i, proxy in enumerate(proxies)]
        self.file = _chosen_file(map, heights=cell_size is not None)
        if cell_size is not None:
            if up not in (None, "z"):
                raise TorchrayError(f"a height map's values lie along z, so up must be 'z'; got {up!r}")
            if scale is None:
                raise TorchrayError("give scale, the metres in one stored unit of height")
            field = _field(self.file or map, checks.positive("scale", scale), cell_size)
            ground = Scene.from_arrays([field], pos=[place], quat=[facing], geom_names=["map"])
        elif self.file is None:
            raise TorchrayError("map is an array of heights, so give cell_size, the metres between two samples")
        else:
            ground = _ground(self.file, affine(turn(facing), place), scale=scale, up=up, shapes=shapes, folders=folders)
        columns = {key: [geom[key] for geom in geoms] for key in ("shape", "body", *_OPTIONAL)}
        riders = Scene.from_arrays(
            columns["shape"],
            size=columns["size"],
            pos=columns["pos"] or None,
            quat=columns["quat"] or None,
            body=columns["body"],
            group=columns["group"],
            geom_names=columns["name"],
            body_names=names,
            proxy=True,
        )
        scene = ground.with_scene(riders)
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
        if file.suffix.lower() in (height_files.SUFFIXES if heights else formats.READERS):
            return file
    raise UnsupportedError(
        f"no map is in a supported format {'with' if heights else 'without'} cell_size: "
        f"{', '.join(str(file) for file in files)}. Meshes take no cell_size, and are {' '.join(formats.READERS)}; "
        f"height maps need one, and are {' '.join(height_files.SUFFIXES)}"
    )


def _ground(file: Path, place: Array, **options: Any) -> Scene:
    """Placed in float64, so that a surveyed map keeps its detail when pos brings it to the origin."""
    geoms, bodies = formats.read(file, place=place, **options)
    with reading(file):
        if file.suffix.lower() in mesh_files.READERS:
            return Scene.from_arrays([Mesh(*mesh_files.merged(geoms), name=file.stem)], geom_names=["map"])
        named = [geom._replace(name=f"map/{geom.name.lstrip('/')}") for geom in geoms]
        return Scene(Encoding(describe_file(named, bodies, static=True)), np.ones(len(geoms), bool))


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
