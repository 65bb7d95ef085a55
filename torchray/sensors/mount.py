"""`Mount`: where a sensor sits."""

from typing import Any

import torch
from torch import Tensor

from torchray import checks, rotations
from torchray.errors import TorchrayError, UnsupportedError
from torchray.scene import Scene
from torchray.scene.description import Attachment, Camera
from torchray.scene.surfaces import lengths
from torchray.settings import Configured

# The rotation from our sensor frame (x forward, y left, z up) to each convention's.
CONVENTIONS = {
    "world": (1.0, 0.0, 0.0, 0.0),
    "ros": (0.5, 0.5, -0.5, 0.5),  # z forward, y down
    "opengl": (0.5, -0.5, 0.5, 0.5),  # -z forward, y up
}
# A "body", "site", "camera", "lens" or "origin" that a simulator may change, and its place among the scene's.
Frame = tuple[str, int]


class Mount(Configured):
    """A pose in a body. `convention` says which way the sensor looks in that pose.

    The rotation is `quat`, or `rpy_deg`: a roll about x, then a pitch about the fixed y, then a yaw about the fixed z.
    A positive pitch looks down. `pos` and `quat` may be float32 tensors, [3] and [4] or with a row per environment.
    Those are kept and not copied, so they can be learned or changed in place.
    """

    pos: Tensor
    quat: Tensor

    def __init__(
        self,
        body: str | int,
        *,
        pos: Any = (0, 0, 0),
        quat: Any = None,
        rpy_deg: Any = None,
        convention: str = "world",
        kind: str = "body",
    ) -> None:
        super().__init__()
        self.body, self.kind = body, checks.choice("kind", kind, ("body", "site", "camera", "origin"))
        self.convention = checks.choice("convention", convention, CONVENTIONS)
        if rpy_deg is not None:
            if quat is not None:
                raise TorchrayError("give a Mount its rotation once: as quat or as rpy_deg")
            if isinstance(rpy_deg, Tensor):
                raise TorchrayError("rpy_deg takes three numbers; for a rotation that is learned or changed, use quat")
            quat = rotations.from_rpy(torch.from_numpy(checks.array("rpy_deg", rpy_deg, (3,))).deg2rad()).tolist()
        self.live = isinstance(pos, Tensor) or isinstance(quat, Tensor)
        for name, value, width in (("pos", pos, 3), ("quat", CONVENTIONS["world"] if quat is None else quat, 4)):
            shape = ("envs", width) if isinstance(value, Tensor) and value.dim() == 2 else (width,)
            checked = lengths(name, value, shape) if name == "pos" else checks.unit_quaternions(name, value, shape)
            if isinstance(value, Tensor) and value.dtype != torch.float32:
                raise TorchrayError(
                    f"a tensor for {name} must be torch.float32; got {value.dtype}. Convert it with .float()"
                )
            setattr(self, name, value if isinstance(value, Tensor) else self.constant(checked))

    @classmethod
    def from_site(
        cls, name: str, *, pos: Any = (0, 0, 0), quat: Any = None, rpy_deg: Any = None, convention: str = "world"
    ) -> "Mount":
        """A pose in an MJCF site."""
        return cls(name, pos=pos, quat=quat, rpy_deg=rpy_deg, convention=convention, kind="site")

    @classmethod
    def from_camera(cls, name: str) -> "Mount":
        """Looks where an MJCF camera does."""
        return cls(name, convention="opengl", kind="camera")

    @classmethod
    def from_origin(
        cls, *, pos: Any = (0, 0, 0), quat: Any = None, rpy_deg: Any = None, convention: str = "world"
    ) -> "Mount":
        """A pose fixed at each environment's origin, which is the world's unless environments share one terrain."""
        return cls(0, pos=pos, quat=quat, rpy_deg=rpy_deg, convention=convention, kind="origin")

    @property
    def settings(self) -> dict[str, Any]:
        """With the tensors that it has now: moving it to a device replaces them."""
        return {name: getattr(self, name) if isinstance(x, Tensor) else x for name, x in super().settings.items()}

    def __setattr__(self, name: str, value: Any) -> None:
        """A tensor that is live may be replaced, as `mount.pos += shift` and `load_state_dict(assign=True)` do."""
        if isinstance(value, Tensor) and isinstance(vars(self).get("_given", {}).get(name), Tensor):
            torch.nn.Module.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def attachment(self, scene: Scene) -> Attachment:
        """What `pos` and `quat` are relative to."""
        if self.kind in ("body", "origin"):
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

    def frames(self, scene: Scene) -> tuple[Frame, Frame]:
        """Those of its body and of its attachment. One on the body itself has none, of the kind ""."""
        named: Any = {"site": scene.description.sites, "camera": scene.description.cameras}.get(self.kind)
        attached = ("", 0) if named is None else (self.kind, list(named).index(str(self.body)))
        return ("origin" if self.kind == "origin" else "body", self.attachment(scene).body), attached

    def extra_repr(self) -> str:
        return f"{self.kind}={self.body!r}"


def find_camera(scene: Scene, name: str) -> Camera:
    if name not in scene.description.cameras:
        raise checks.unknown_name("camera", name, scene.description.cameras)
    return scene.description.cameras[name]
