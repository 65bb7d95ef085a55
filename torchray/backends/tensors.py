"""Any engine's pose tensors, in a declared layout."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn import Module

from torchray import checks
from torchray.backends.base import Backend
from torchray.backends.parts import FROM_XYZW
from torchray.errors import TorchrayError
from torchray.scene.scene import Scene, require_scene

# A pose, or a pose and its velocities.
_WIDTHS = (7, 13)
_COLUMNS = {"wxyz": [0, 1, 2, 3, 4, 5, 6], "xyzw": FROM_XYZW}


class TensorBackend(Backend):
    """`source` is a tensor that the engine updates in place, or a function that returns the current one.

    It is [envs, bodies, 7 or 13] or [envs * bodies, 7 or 13], with the position first and then the quaternion.
    `bodies` names one environment's rows, and must include each of the scene's moving bodies.
    `origins` [envs, 3] are subtracted, for engines that lay copies of the scene side by side.
    """

    def __init__(
        self,
        *,
        scene: Scene,
        source: Tensor | Callable[[], Tensor],
        bodies: Sequence[str],
        quat_order: str,
        origins: Any = None,
    ) -> None:
        description = require_scene(scene).description
        columns = _COLUMNS[checks.choice("quat_order", quat_order, _COLUMNS)]
        names = row_names(bodies)
        self._source, self._bodies = source, len(names)
        first = self._batched(None)
        super().__init__(scene, num_envs=len(first), device=first.device)
        rows = [
            0 if static else _row_of(body, name, names)
            for body, (name, static) in enumerate(zip(scene.body_names, description.body_static, strict=True))
        ]
        static = np.flatnonzero(description.body_static)
        with torch.inference_mode(False):
            self._rows, self._columns, self._static = (
                torch.tensor(index, device=self.device) for index in (rows, columns, static)
            )
            rest = torch.from_numpy(np.c_[description.body_pos, description.body_quat][static])
            self._rest = rest.to(self.device, torch.float32).expand(self.num_envs, -1, -1)
            self._origins = None if origins is None else self._kept_origins(origins, first.dtype)

    def _kept_origins(self, origins: Any, dtype: torch.dtype) -> Tensor:
        """A tensor is not copied, so that a curriculum can move origins in place."""
        checked = checks.array("origins", origins, (self.num_envs, 3))
        if not isinstance(origins, Tensor):
            return torch.from_numpy(checked).to(self.device, dtype)[:, None]
        if origins.device != self.device:
            raise TorchrayError(f"origins is on {origins.device} and the poses on {self.device}; move it with .to()")
        return origins[:, None]

    def _batched(self, envs: int | None) -> Tensor:
        tensor = self._source() if callable(self._source) else self._source
        if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.float32, torch.float64):
            found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TorchrayError(
                f"source must give a float32 or float64 tensor; got {found}. "
                "torch.from_numpy, torch.from_dlpack and warp.to_torch make one without a copy"
            )
        shape = list(tensor.shape)
        if tensor.dim() == 2 and not len(tensor) % self._bodies:
            tensor = tensor.unflatten(0, (len(tensor) // self._bodies, self._bodies))
        fits = tensor.dim() == 3 and tensor.shape[1] == self._bodies and tensor.shape[2] in _WIDTHS
        if not fits or envs not in (None, len(tensor)):
            count = envs or "envs"
            raise TorchrayError(
                f"bodies has {self._bodies} names, so source must have the shape [{count}, {self._bodies}, 7 or 13] "
                f"or [{count} * {self._bodies}, 7 or 13]; got {shape}"
            )
        return tensor

    @torch.no_grad()
    def poses(self, *modules: Module) -> TensorDict:
        tensor = self._batched(self.num_envs)
        if tensor.device != self.device:
            raise TorchrayError(f"source was on {self.device} and is now on {tensor.device}; make a new backend")
        poses = tensor.index_select(1, self._rows).index_select(2, self._columns)
        if self._origins is not None:
            poses[..., :3] -= self._origins
        pos, quat = poses.float().index_copy_(1, self._static, self._rest).split([3, 4], -1)
        return self._state(pos, quat)


def row_names(bodies: Any) -> list[str]:
    names = bodies.tolist() if isinstance(bodies, np.ndarray) else bodies
    # A set or a dict would give its names in an order that is not the rows'.
    listed = isinstance(names, Sequence) and not isinstance(names, str)
    if not listed or not names or not all(isinstance(name, str) for name in names):
        raise TorchrayError(f"bodies must list the names of one environment's rows, in order; got {bodies!r:.200}")
    return list(names)


def _row_of(body: int, name: str, bodies: list[str]) -> int:
    if not name:
        raise TorchrayError(f"the scene's body {body} moves and has no name, so its row cannot be found; name it")
    if name not in bodies:
        raise TorchrayError(
            f"the scene's body {name!r} moves, but {checks.unknown_name('row in bodies', name, bodies)}"
        )
    if bodies.count(name) > 1:
        raise TorchrayError(f"bodies has {name!r} more than once; list the rows of one environment, by unique names")
    return bodies.index(name)
