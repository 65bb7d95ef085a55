"""`RayCast`: any rays, in the world frame."""

from collections.abc import Iterable, Mapping
from typing import TypedDict

from tensordict import TensorDictBase

from torchray import checks, ops
from torchray.contract import Capabilities
from torchray.errors import TorchrayError
from torchray.scene import Scene
from torchray.sensors.keyed import Key, KeyedModule, Tensors, renamed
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


class RayCast(KeyedModule):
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
        super().__init__()
        self.min_distance, self.max_distance = checked_range(min_distance, max_distance)
        self.world, self.cull_backfaces = world_of(scene, kernel, allow_approximate), bool(cull_backfaces)
        self.outputs, reads = (
            checks.choices("outputs", outputs, ops.OUTPUTS),
            RAY_KEYS + POSE_KEYS * self.world.needs_poses,
        )
        where = renamed((*reads, *self.outputs), keys)
        self.declare([{name: where[name] for name in reads}], {name: where[name] for name in self.outputs})
        self.world.require("per_env_rays", *self.outputs)

    @property
    def capabilities(self) -> Capabilities:
        return self.world.capabilities

    def forward(self, state: TensorDictBase) -> TensorDictBase:
        """Write the outputs into `state`, and return it."""
        inputs = self.inputs(state)
        poses = self.world.poses(inputs, state.batch_size[0])
        for name in RAY_KEYS:
            if inputs[name].dim() != 3:
                raise TorchrayError(f"{name} must have the shape [envs, rays, 3]; got {list(inputs[name].shape)}")
        rays = Rays(inputs["origins"], inputs["directions"], self.min_distance, self.max_distance, self.cull_backfaces)
        return self.store(state, self.cast(poses, rays))

    def cast(self, poses: Poses, rays: Rays) -> Tensors:
        return self.world.cast(self.outputs, poses, rays)
