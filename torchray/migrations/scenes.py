"""Scenes of format 1."""

from typing import Any

import numpy as np
import torch

from torchray.checks import Array
from torchray.scene.consistency import check_ids, check_table
from torchray.scene.description import Description
from torchray.scene.storage import joined, split
from torchray.scene.variables import STORED, Variables


def _projection(stored: Any) -> Any:
    """There was a flag for "orthographic" in its place."""
    return ("orthographic" if stored else "perspective") if isinstance(stored, bool) else stored


def _variables(old: dict[str, Any], surfaces: Array, meshes: int, heights: dict[int, Array]) -> dict[str, Array]:
    """Geoms that only showed a variable field had values too, after the others. Only a mesh could be chosen."""
    geoms = check_table("variables/geoms", old["geoms"], ("n",), np.int64)
    check_ids("variable geoms", geoms, len(surfaces))
    values = {
        name: check_table(f"variables/{name}", old[name], ("envs", "geoms", *tail), dtype)[:, : len(geoms)]
        for stored, (dtype, tail) in STORED.items()
        for name in [stored.replace("surface", "mesh")]
    }
    values["surface"] = np.where(surfaces[geoms] >= meshes, surfaces[geoms], values.pop("mesh"))
    declared = {"geoms": geoms, "fields": old["fields"], "deformed": geoms[:0], "selected": old["selected"]}
    return values | declared | {f"shape/{geom}": grid[None] for geom, grid in heights.items()}


def upgrade_file(header: dict[str, Any], arrays: dict[str, Array]) -> None:
    """Heights that had been replaced followed the scene's own."""
    header.update(sheets=[], ropes=[], followed=False)
    arrays |= joined("rope_vertices", [], np.float32) | joined("edges", [], np.int32)
    for camera in header["cameras"].values():
        camera[2:3] = map(_projection, camera[2:3])
    if "num_envs" not in header:
        return
    old = {key.removeprefix("variables/"): arrays.pop(key) for key in list(arrays) if key.startswith("variables/")}
    replaced = check_table("variables/replaced", old["replaced"], ("n",), np.int64).tolist()
    grids = list(split(arrays, "heights", np.float32, "n"))
    own = max(len(grids) - len(replaced), 0)
    arrays |= joined("heights", grids[:own], np.float32) | {"extents": arrays["extents"][:own]}
    heights = dict(zip(replaced, grids[own:], strict=True))
    surfaces = check_table("surface", arrays["surface"], ("n",), np.int64) - 1
    new = _variables(old, surfaces, len(arrays["faces/shapes"]), heights)
    arrays |= {f"variables/{name}": values for name, values in new.items()}


def _open_description(description: Description, state: dict[str, Any]) -> None:
    cameras = {name: one._replace(projection=_projection(one.projection)) for name, one in state["cameras"].items()}
    vars(description).update({"fields": (), "flexes": {}, **state, "cameras": cameras})
    description.__post_init__()


def _upgrade_variables(state: dict[str, Any]) -> dict[str, Any]:
    encoding = state["encoding"]
    tensors = {name: x for name, x in state.items() if isinstance(x, torch.Tensor)}
    old = state | {
        name: (torch.zeros_like(x, device="cpu") if x.is_meta else x).numpy(force=True) for name, x in tensors.items()
    }
    old |= {name: np.array(state[name], np.int64) for name in ("geoms", "fields")}
    surfaces = np.array([encoding.surface_index.get(surface, 0) for surface in encoding.description.surface], np.int64)
    heights = {geom: field.heights.numpy() for geom, field in state["heights"].items()}
    return state | {
        "arrays": _variables(old, surfaces, len(encoding.description.meshes), heights),
        "kept": None,
        "followed": False,
    }


def install() -> None:
    Description.__setstate__ = _open_description  # type: ignore[attr-defined]
    usual = Variables.__setstate__
    Variables.__setstate__ = lambda self, state: usual(self, state if "arrays" in state else _upgrade_variables(state))  # type: ignore[method-assign]
