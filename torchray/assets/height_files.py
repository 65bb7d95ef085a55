"""Height maps from .npy files and images."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from torchray import checks
from torchray.assets.files import check_limit
from torchray.checks import Array
from torchray.errors import TorchrayError

SUFFIXES = (".npy", ".png", ".tif", ".tiff", ".bmp", ".jpg", ".jpeg")


def read_heights(file: Path) -> Array:
    """The stored numbers, with rows along +y. An image is a view from above, so its top row comes last."""
    # Mapping an array never unpickles, and allocates nothing on the word of a damaged header.
    values = np.lib.format.open_memmap(file, "r") if file.suffix.lower() == ".npy" else _grey_levels(file)[::-1]
    check_limit(values.size, "heights")
    return checks.array("heights", values, ("rows", "columns"))


def _grey_levels(file: Path) -> Array:
    try:
        opened = Image.open(file, formats=("PNG", "TIFF", "BMP", "JPEG"))
    except Image.DecompressionBombError as error:
        raise TorchrayError(f"it is too large; crop it. {error}") from None
    with opened:
        check_limit(opened.width * opened.height, "heights")
        deep = opened.mode.startswith(("I", "F"))
        if not deep and any(";16" in str(tile[3]) for tile in opened.tile):
            raise TorchrayError("it has 16 bits in several channels, of which 8 would be lost; save it as greyscale")
        image = ImageOps.exif_transpose(opened)
        if deep:
            return np.array(image)
        pixels = np.array(image.convert("RGBA"))
    if (pixels[..., :3] != pixels[..., :1]).any():
        raise TorchrayError("it is in colour, which gives no single height; save it as greyscale")
    if (pixels[..., 3] != 255).any():
        raise TorchrayError("it has transparent pixels, which have no height; fill them in")
    return pixels[..., 0]
