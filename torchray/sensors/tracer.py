"""`Tracer`: selected rows, into buffers that stay where they are."""

from collections.abc import Iterable

import torch
from torch import Tensor

from torchray import checks, limits, ops
from torchray.errors import TorchrayError, UnsupportedError
from torchray.rows import Rows, fit_rows, resolve_rows, write_rows
from torchray.scene import Scene
from torchray.sensors.keyed import Tensors
from torchray.sensors.raycast import Caster
from torchray.world.world import Held
from torchray_kernels.query import Poses


class Tracer(Caster):
    """For frameworks that update and read some environments at a time. Its outputs are those of `RayCast`.

    `rows` is a bool mask, with values for every environment, or ids or a slice, with values for those alone.
    Until a row's poses are given its moving bodies are unseen, and until it is traced it reads as misses.
    """

    def __init__(
        self,
        scene: Scene,
        *,
        num_envs: int,
        num_rays: int,
        max_distance: float,
        min_distance: float = 0.0,
        outputs: Iterable[str] = ("distance", "hit"),
        cull_backfaces: bool = False,
        kernel: str = "auto",
        allow_approximate: Iterable[str] = (),
    ) -> None:
        super().__init__(scene, min_distance, max_distance, cull_backfaces, kernel, allow_approximate)
        self.num_envs, self.num_rays = limits.environments(num_envs), checks.whole("num_rays", num_rays)
        ops.check_call(self.num_envs, self.num_rays)
        self.outputs = checks.choices("outputs", outputs, ops.OUTPUTS)
        if scene.description.native is not None:
            raise UnsupportedError("a Tracer keeps poses of its own, which a native scene cannot show; use RayCast")
        self.world.require("per_env_rays", "selected_rows", *self.outputs, envs=num_envs)
        self.body_pos = self.hold("body_pos", (num_envs, self.world.num_bodies, 3))
        self.body_quat = self.hold("body_quat", (num_envs, self.world.num_bodies, 4))
        for name in self.outputs:
            shape, dtype = ops.result_kind(name, num_envs, num_rays)
            miss = self.max_distance if name == "distance" else -1 if dtype == torch.int32 else 0
            self.hold(name, shape, dtype, miss)

    def update_poses(self, body_pos: Tensor, body_quat: Tensor, *, rows: Rows = None) -> None:
        chosen = resolve_rows(rows, self.num_envs, self.device)
        poses = {"body_pos": (self.body_pos, body_pos), "body_quat": (self.body_quat, body_quat)}
        checked = [self._fitted(name, values, chosen, store.shape[1:]) for name, (store, values) in poses.items()]
        for (store, _), values in zip(poses.values(), checked, strict=True):
            write_rows(store, chosen, values)

    @torch.no_grad()
    def trace(self, origins: Tensor, directions: Tensor, *, rows: Rows = None) -> Tensors:
        """Rays are [rows, num_rays, 3], or [num_rays, 3] for all. Returns the same tensors every time."""
        chosen, results = (
            resolve_rows(rows, self.num_envs, self.device),
            {name: getattr(self, name) for name in self.outputs},
        )
        given = {"origins": origins, "directions": directions}
        rays = self.rays(*(self._fitted(name, values, chosen, (self.num_rays, 3)) for name, values in given.items()))
        poses = Poses(self.body_pos, self.body_quat, self.world.variants)
        if chosen.dtype == torch.bool:
            return self.world.cast(self.outputs, poses, rays, Held(results, chosen))
        few = Poses(*(None if part is None else part.index_select(0, chosen) for part in poses))
        for name, values in self.world.cast(self.outputs, few, rays).items():
            write_rows(results[name], chosen, values)
        return results

    def _fitted(self, name: str, values: Tensor, chosen: Tensor, shape: tuple[int, ...]) -> Tensor:
        if not isinstance(values, Tensor) or values.dtype != torch.float32 or values.device != self.device:
            found = f"{values.dtype} on {values.device}" if isinstance(values, Tensor) else type(values).__name__
            raise TorchrayError(f"{name} must be a tensor of torch.float32 on {self.device}; got {found}")
        return fit_rows(name, values, chosen, shape)
