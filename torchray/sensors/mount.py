"""`Mount`: where a sensor sits."""

from typing import Any

import torch
from torch import Tensor

from torchray import checks, rotations
from torchray.errors import TorchrayError, UnsupportedError
from torchray.module import DeviceModule
from torchray.scene import Scene
from torchray.scene.description import Attachment, Camera
from torchray.scene.surfaces import lengths

# The rotation from our sensor frame (x forward, y left, z up) to each convention's.
CONVENTIONS = {
    "world": (1.0, 0.0, 0.0, 0.0),
    "ros": (0.5, 0.5, -0.5, 0.5),  # z forward, y down
    "opengl": (0.5, -0.5, 0.5, 0.5),  # -z forward, y up
}


class Mount(DeviceModule):
    """A pose in a body. `convention` says which way the sensor looks in that pose.

    `pos` and `quat` may be float32 tensors, [3] and [4] or with a row per environment. Those are kept and not copied,
    so they can be learned or changed in place.
    """

    def __init__(
        self, body: str | int, *, pos: Any = (0, 0, 0), quat: Any = (1, 0, 0, 0), convention: str = "world"
    ) -> None:
        super().__init__()
        self.body, self.kind = body, "body"
        self.convention = checks.choice("convention", convention, CONVENTIONS)
        self.live = isinstance(pos, Tensor) or isinstance(quat, Tensor)
        for name, value, width in (("pos", pos, 3), ("quat", quat, 4)):
            shape = ("envs", width) if isinstance(value, Tensor) and value.dim() == 2 else (width,)
            checked = lengths(name, value, shape) if name == "pos" else checks.unit_quaternions(name, value, shape)
            if isinstance(value, Tensor) and value.dtype != torch.float32:
                raise TorchrayError(
                    f"a tensor for {name} must be torch.float32; got {value.dtype}. Convert it with .float()"
                )
            setattr(self, name, value if isinstance(value, Tensor) else self._own(torch.from_numpy(checked).float()))

    pos: Tensor
    quat: Tensor

    @classmethod
    def from_site(
        cls, name: str, *, pos: Any = (0, 0, 0), quat: Any = (1, 0, 0, 0), convention: str = "world"
    ) -> "Mount":
        """A pose in an MJCF site."""
        mount = cls(name, pos=pos, quat=quat, convention=convention)
        mount.kind = "site"
        return mount

    @classmethod
    def from_camera(cls, name: str) -> "Mount":
        """Looks where an MJCF camera does."""
        mount = cls(name, convention="opengl")
        mount.kind = "camera"
        return mount

    def _attachment(self, scene: Scene) -> Attachment:
        """What `pos` and `quat` are relative to."""
        if self.kind == "body":
            return Attachment(scene.body_id(self.body), (0.0, 0.0, 0.0), CONVENTIONS["world"])
        name = str(self.body)
        if self.kind == "site":
            if name not in scene.description.sites:
                raise checks.unknown_name("site", name, scene.description.sites)
            return scene.description.sites[name]
        camera = find_camera(scene, name)
        if camera.mode != "fixed":
            raise UnsupportedError(f"camera {name!r} has mode {camera.mode!r}; a mount needs one of mode 'fixed'")
        return camera.attachment

    def forward(self, base_pos: Tensor, base_quat: Tensor, turn: Tensor) -> tuple[Tensor, Tensor]:
        """The sensor's frame [envs or 1, ...], given its attachment's pose and its convention's rotation."""
        quat = rotations.multiply(rotations.multiply(base_quat, rotations.normalise(self.quat)), turn)
        return torch.atleast_2d(base_pos + rotations.rotate(base_quat, self.pos)), torch.atleast_2d(quat)

    def extra_repr(self) -> str:
        return f"{self.kind}={self.body!r}"


def find_camera(scene: Scene, name: str) -> Camera:
    if name not in scene.description.cameras:
        raise checks.unknown_name("camera", name, scene.description.cameras)
    return scene.description.cameras[name]
