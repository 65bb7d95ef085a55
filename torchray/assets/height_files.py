"""Height maps from .npy files and images."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from torchray import checks, limits
from torchray.checks import Array
from torchray.errors import TorchrayError

SUFFIXES = (".npy", ".png", ".tif", ".tiff", ".bmp", ".jpg", ".jpeg")
_GDAL_NODATA = 42113


def read_heights(file: Path) -> Array:
    """The stored numbers, with rows along +y. An image is a view from above, so its top row comes last."""
    # Mapping an array never unpickles, and allocates nothing on the word of a damaged header.
    values = np.lib.format.open_memmap(file, "r") if file.suffix.lower() == ".npy" else _grey_levels(file)[::-1]
    limits.check("it", values.size, "heights")
    return checks.array("heights", values, ("rows", "columns"))


def _grey_levels(file: Path) -> Array:
    try:
        opened = Image.open(file, formats=("PNG", "TIFF", "BMP", "JPEG"))
    except Image.DecompressionBombError as error:
        raise TorchrayError(f"it is too large; crop it. {error}") from None
    with opened:
        limits.check("it", opened.width * opened.height, "heights")
        deep = opened.mode.startswith(("I", "F"))
        if not deep and any(";16" in str(tile[3]) for tile in opened.tile):
            raise TorchrayError("it has 16 bits in several channels, of which 8 would be lost; save it as greyscale")
        missing = getattr(opened, "tag_v2", {}).get(_GDAL_NODATA)
        image = ImageOps.exif_transpose(opened)
        levels = np.array(image) if deep else _grey(np.array(image.convert("RGBA")))
    # The tag is decimal text, which may round the float32 that it stands for.
    if missing is not None and np.isclose(levels, float(missing), rtol=1e-5 * (levels.dtype.kind == "f"), atol=0).any():
        raise TorchrayError(f"it has pixels of GDAL_NODATA={missing}, which have no height; fill them in or crop it")
    return levels


def _grey(pixels: Array) -> Array:
    # An editor's colour profile rounds the channels of a grey apart.
    if np.ptp(pixels[..., :3], axis=-1).max() > 1:
        raise TorchrayError("it is in colour, which gives no single height; save it as greyscale")
    if (pixels[..., 3] != 255).any():
        raise TorchrayError("it has transparent pixels, which have no height; fill them in")
    return pixels[..., 0]
