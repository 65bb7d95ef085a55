"""Pictures of readings."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from torchray.errors import TorchrayError

ZOOM = 3
GUTTER = 4


def save_depth_grid(depth: Tensor, path: Path, *, max_distance: float, columns: int) -> None:
    """Images [n, H, W] side by side, as a PNG."""
    count, height, width = depth.shape
    nearness = (255 * (1 - depth / max_distance).clamp(0, 1)).cpu().numpy().astype(np.uint8)
    columns, step_x, step_y = min(columns, count), ZOOM * width + GUTTER, ZOOM * height + GUTTER
    sheet = Image.new("RGB", (columns * step_x - GUTTER, -(-count // columns) * step_y - GUTTER), "white")
    for i, image in enumerate(nearness):
        tile = ImageOps.colorize(
            Image.fromarray(image.repeat(ZOOM, 0).repeat(ZOOM, 1)), "#0b0724", "#fcf6b1", "#c73e4c"
        )
        sheet.paste(tile, (i % columns * step_x, i // columns * step_y))
    try:
        sheet.save(path, format="PNG")
    except OSError as error:
        raise TorchrayError(f"cannot write {path}: {error.strerror}") from None
