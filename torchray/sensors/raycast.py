"""`RayCast`: any rays, in the world frame."""

from collections.abc import Iterable, Mapping

from torchray import checks, ops
from torchray.contract import Capabilities
from torchray.errors import TorchrayError
from torchray.scene import Scene
from torchray.sensors.caster import POSE_KEYS, SceneCaster
from torchray.sensors.keyed import Key, KeyedModule, Tensors
from torchray.sensors.rays import Rays

RAY_KEYS = ("origins", "directions")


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
        self.caster = SceneCaster(scene, min_distance, max_distance, cull_backfaces, kernel, allow_approximate)
        self._declare(
            RAY_KEYS + POSE_KEYS * self.caster.needs_poses, checks.choices("outputs", outputs, ops.OUTPUTS), keys
        )
        self.caster.require("per_env_rays", *self._writes)

    @property
    def capabilities(self) -> Capabilities:
        return self.caster.capabilities

    def _compute(self, inputs: Tensors, envs: int) -> Tensors:
        return self.caster.cast(self._writes, self.caster.poses(inputs, envs), self._rays(inputs))

    def _rays(self, inputs: Tensors) -> Rays:
        for name in RAY_KEYS:
            if inputs[name].dim() != 3:
                raise TorchrayError(f"{name} must have the shape [envs, rays, 3]; got {list(inputs[name].shape)}")
        return Rays(inputs["origins"], inputs["directions"])
