"""A file of any format as geoms and bodies, in metres and with z up."""

from collections.abc import Callable
from pathlib import Path

from torchray import checks
from torchray.assets import mesh_files, sdf, urdf, usd
from torchray.assets.addresses import Folders, checked_folders
from torchray.assets.graph import IDENTITY, UPRIGHT, Body, Document, Geom, Options, affine, flatten
from torchray.checks import Array
from torchray.errors import TorchrayError, UnsupportedError
from torchray.files import FilePath, reading

READERS: dict[str, Callable[[Path, Options], Document]] = {
    **dict.fromkeys((".usd", ".usda", ".usdc", ".usdz"), usd.read),
    **dict.fromkeys((".urdf", ".xacro"), urdf.read),
    **dict.fromkeys((".sdf", ".world"), sdf.read),
    **mesh_files.READERS,
}
_AXES = ("z", "y", "x")


def read(
    path: FilePath,
    *,
    scale: float | None = None,
    up: str | None = None,
    shapes: str | None = None,
    folders: Folders = (),
    place: Array = IDENTITY,
) -> tuple[list[Geom], list[Body]]:
    places = checked_folders(folders)
    options = Options(None if shapes is None else checks.choice("shapes", shapes, ("visual", "collision")), places)
    scale = None if scale is None else checks.positive("scale", scale)
    up = None if up is None else checks.choice("up", up, _AXES)
    with reading(path) as file:
        if file.suffix.lower() not in READERS:
            raise UnsupportedError(f"its suffix is none of {' '.join(READERS)}; for MJCF use Scene.from_mujoco")
        document = READERS[file.suffix.lower()](file, options)
        scale, up = scale or document.scale, up or document.up
        if scale is None or up is None:
            asked = ["scale=, the metres in its unit (1, or 0.001 for millimetres)"] * (scale is None)
            asked += ["up=, 'z' or 'y'"] * (up is None)
            raise TorchrayError(f"it does not say how it lies in the world; give {', and '.join(asked)}")
        upright = affine(UPRIGHT[checks.choice("its up axis", up, _AXES)] * checks.positive("its unit", scale))
        geoms, bodies = flatten(document.root, place @ upright, document.separator)
        if not geoms:
            other = "visual" if shapes == "collision" else "collision"
            is_mesh = file.suffix.lower() in mesh_files.READERS
            raise TorchrayError(
                mesh_files.NO_SURFACE if is_mesh else f"it has no {shapes or 'visual'} shapes; try shapes={other!r}"
            )
        return geoms, bodies
