"""`Orthographic`: a lens whose rays are parallel."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchray import checks
from torchray.errors import TorchrayError
from torchray.scene import Scene
from torchray.scene.scene import require_scene
from torchray.sensors.lens import checked_sides, sides_of
from torchray.sensors.mount import find_camera
from torchray_kernels import layout


@dataclass(frozen=True, kw_only=True)
class Orthographic:
    """`width` by `height` pixels over a rectangle about the mount, `horizontal` by `vertical` metres from edge to edge.

    With one of those alone, pixels are square.
    """

    width: int
    height: int
    horizontal: float | None = None
    vertical: float | None = None

    def __post_init__(self) -> None:
        width, height = checked_sides(self.width, self.height)
        extents = {"horizontal": (self.horizontal, width), "vertical": (self.vertical, height)}
        given = {
            name: checks.positive(name, extent, most=layout.MAX_LENGTH)
            for name, (extent, _) in extents.items()
            if extent is not None
        }
        if not given:
            raise TorchrayError("give horizontal, vertical or both, in metres")
        pitch = next(extent / extents[name][1] for name, extent in given.items())
        vars(self).update({"horizontal": pitch * width, "vertical": pitch * height} | given, width=width, height=height)

    @classmethod
    def from_camera(
        cls, scene: Scene, name: str, *, width: int | None = None, height: int | None = None
    ) -> "Orthographic":
        """An orthographic MJCF camera's view, whose `fovy` is its height in metres."""
        camera = find_camera(require_scene(scene), name)
        if camera.projection != "orthographic":
            raise TorchrayError(f"camera {name!r} has the projection {camera.projection!r}; use Pinhole.from_camera")
        width, height = sides_of(camera, name, width, height)
        return cls(width=width, height=height, vertical=camera.fovy_deg)

    def resized(self, *, width: int, height: int) -> "Orthographic":
        """The same view with another number of pixels."""
        return replace(self, width=width, height=height)

    def pixels(self) -> Tensor:
        """Each pixel's centre [height, width, 2], in metres to the right of the axis and below it."""
        right, down = (
            ((torch.arange(count, dtype=torch.float64, device="cpu") + 0.5) / count - 0.5) * (extent or 0)
            for count, extent in ((self.width, self.horizontal), (self.height, self.vertical))
        )
        return torch.stack(torch.meshgrid(right, down, indexing="xy"), -1)

    def unproject(self, pixels: Tensor) -> Tensor:
        return pixels.new_tensor([1, 0, 0]).expand(*pixels.shape[:-1], 3)

    def directions(self) -> Tensor:
        return self.unproject(self.pixels()).float()
