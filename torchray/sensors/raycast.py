"""`RayCast`: any rays, in the world frame."""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from tensordict import TensorDictBase
from torch import Tensor

from torchray import checks, ops
from torchray.contract import Capabilities
from torchray.errors import TorchrayError
from torchray.scene import Scene
from torchray.sensors.keyed import Key, KeyedModule, Tensors
from torchray.settings import Configured
from torchray.world.world import POSE_KEYS, world_of
from torchray_kernels.query import Poses, Rays

RAY_KEYS = ("origins", "directions")


class CastOptions(TypedDict, total=False):
    min_distance: float
    outputs: Iterable[str]
    cull_backfaces: bool
    kernel: str
    allow_approximate: Iterable[str]
    keys: Mapping[str, Key] | None


def checked_range(min_distance: float, max_distance: float) -> tuple[float, float]:
    limits = checks.number("min_distance", min_distance), checks.number("max_distance", max_distance)
    ops.check_range(*limits)
    return limits


class Caster(Configured):
    """A module that casts into a scene."""

    def __init__(
        self,
        scene: Scene,
        min_distance: float,
        max_distance: float,
        cull_backfaces: bool,
        kernel: str,
        allow_approximate: Iterable[str],
    ) -> None:
        super().__init__()
        self.min_distance, self.max_distance = checked_range(min_distance, max_distance)
        self.world, self.cull_backfaces = world_of(scene, kernel, allow_approximate), bool(cull_backfaces)

    @property
    def capabilities(self) -> Capabilities:
        return self.world.capabilities

    def rays(self, origins: Tensor, directions: Tensor, **more: Any) -> Rays:
        return Rays(origins, directions, self.min_distance, self.max_distance, self.cull_backfaces, **more)


class RayCast(Caster, KeyedModule):
    """Reads "origins" and "directions" [envs, rays, 3], and body poses if any selected geom moves.

    Writes each of `outputs`: "distance", "hit", "geom_id", "body_id" and "face_id" [envs, rays], and
    "point" and "normal" [envs, rays, 3] in the world frame. A miss has `max_distance`, a zero normal and ids of -1.
    """

    def __init__(
        self,
        scene: Scene,
        *,
        max_distance: float,
        min_distance: float = 0.0,
        outputs: Iterable[str] = ("distance", "hit"),
        cull_backfaces: bool = False,
        kernel: str = "auto",
        allow_approximate: Iterable[str] = (),
        keys: Mapping[str, Key] | None = None,
    ) -> None:
        super().__init__(scene, min_distance, max_distance, cull_backfaces, kernel, allow_approximate)
        self.outputs = checks.choices("outputs", outputs, ops.OUTPUTS)
        self.declare_names(RAY_KEYS + POSE_KEYS * self.world.needs_poses, self.outputs, keys)
        self.world.require("per_env_rays", *self.outputs)

    def forward(self, state: TensorDictBase) -> TensorDictBase:
        """Write the outputs into `state`, and return it."""
        inputs = self.inputs(state)
        poses = self.world.poses(inputs, state.batch_size[0])
        for name in RAY_KEYS:
            if inputs[name].dim() != 3:
                raise TorchrayError(f"{name} must have the shape [envs, rays, 3]; got {list(inputs[name].shape)}")
        return self.store(state, self.cast(poses, self.rays(inputs["origins"], inputs["directions"])))

    def cast(self, poses: Poses, rays: Rays) -> Tensors:
        return self.world.cast(self.outputs, poses, rays)
