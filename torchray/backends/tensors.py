"""Any engine's pose tensors, in a declared layout."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn import Module

from torchray import checks
from torchray.backends import isaac_lab
from torchray.backends.base import Backend
from torchray.backends.parts import Change
from torchray.backends.static_rows import StaticRows, carriers
from torchray.checks import Array
from torchray.errors import TorchrayError, UnsupportedError
from torchray.module import BLOCK, empty
from torchray.scene.scene import Scene, require_scene

# A pose, or a pose and its velocities.
_WIDTHS = (7, 13)
_SPANS = {"wxyz": [slice(7)], "xyzw": [slice(3), slice(6, 7), slice(3, 6)]}
CHANGES = (
    Change("a moving body's row", True, "at every call"),
    Change("a static body's row", True, "with the bodies welded to it; a row of NaN or zeros leaves it in its place"),
    Change("`origins`", True, "if it is a tensor, changed in place"),
    Change("`set_geom` on the scene", True, "sizes and shapes are not in the poses, so this is how to mirror them"),
    Change("the source's shape or device", False, "make a new backend"),
)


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
        self._spans = _SPANS[checks.choice("quat_order", quat_order, _SPANS)]
        names = row_names(bodies)
        self._source: Any = source
        self._bodies = len(names)
        first = self._batched(None)
        isaac_lab.check_source(source, quat_order, first.shape[2])
        rows = _rows_of(scene, names)
        carrier = carriers(scene, rows >= 0)
        if carrier.any() and scene.variables is None:
            scene = scene.followed(len(first))
        super().__init__(scene, num_envs=len(first), device=first.device)
        self._static_rows = StaticRows(scene, carrier, self.device) if carrier.any() else None
        static = np.flatnonzero(description.body_static)
        with torch.inference_mode(False):
            self._rows, self._static = (torch.tensor(index, device=self.device) for index in (rows.clip(min=0), static))
            rest = torch.from_numpy(np.c_[description.body_pos, description.body_quat][static])
            self._rest = rest.to(self.device, torch.float32).expand(self.num_envs, -1, -1)
            self._origins = None if origins is None else self._kept_origins(origins, first.dtype)

    def _kept_origins(self, origins: Any, dtype: torch.dtype) -> Tensor:
        """A tensor is not copied, so that a curriculum can move origins in place."""
        checked = checks.array("origins", origins, (self.num_envs, 3))
        if not isinstance(origins, Tensor):
            return torch.from_numpy(checked).to(self.device, dtype)
        if origins.device != self.device:
            raise TorchrayError(f"origins is on {origins.device} and the poses on {self.device}; move it with .to()")
        return origins

    def _batched(self, envs: int | None) -> Tensor:
        if self._source is _Lost:
            raise UnsupportedError(
                "this backend is a copy, and its source is a function or borrowed memory that was not copied with it; "
                "give source as a method of the simulator, or make a new backend"
            )
        tensor = self._source() if callable(self._source) else self._source
        if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.float32, torch.float64):
            found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TorchrayError(
                f"source must give a float32 or float64 tensor; got {found}. "
                "torch.from_numpy, torch.from_dlpack and warp.to_torch make one without a copy. "
                "For Isaac Lab 3, give lambda: robot.data.body_link_pose_w.torch, with quat_order='xyzw'"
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
        batched: Tensor = tensor
        return batched

    @torch.no_grad()
    def poses(self, *modules: Module) -> TensorDict:
        tensor = self._batched(self.num_envs)
        if tensor.device != self.device:
            raise TorchrayError(f"source was on {self.device} and is now on {tensor.device}; make a new backend")
        poses = empty((self.num_envs, len(self._rows), 7), tensor.dtype, self.device)
        block = max(BLOCK // (len(self._rows) * tensor.shape[2]), 1) if tensor.is_cpu else self.num_envs
        for start in range(0, self.num_envs, block):
            # Indexing the last axis is slow, so the rows are gathered whole.
            envs = slice(start, start + block)
            rows = tensor[envs].index_select(1, self._rows)
            if self._origins is not None:
                rows[..., :3] -= self._origins[envs, None]
            torch.cat([rows[..., span] for span in self._spans], -1, out=poses[envs])
        poses = poses.float()
        given = None if self._static_rows is None else poses.index_select(1, self._static_rows.carriers)
        poses.index_copy_(1, self._static, self._rest)
        if self._static_rows is not None and given is not None:
            self._static_rows.follow(given, poses)
        pos, quat = poses.split([3, 4], -1)
        return self._state(pos, quat, *modules)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = super().__deepcopy__(memo)
        # A lambda is not copied, and would go on reading the original.
        if inspect.isfunction(self._source):
            vars(twin)["_source"] = _Lost
        return twin

    def __getstate__(self) -> dict[str, Any]:
        borrowed = isinstance(self._source, Tensor) and not self._source.untyped_storage().resizable()
        return vars(self) | {"_source": _Lost if borrowed else _kept(self._source), "_origins": _kept(self._origins)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: x.base.as_strided(*x[1:]) if isinstance(x, _View) else x for name, x in state.items()})


class _Lost:
    """In a copy, a source that would not show the copied simulator."""


class _View(NamedTuple):
    """A pickle would part a view from the simulator's tensor."""

    base: Tensor
    size: Sequence[int]
    stride: Sequence[int]
    offset: Any


def _kept(value: Any) -> Any:
    base = value._base if isinstance(value, Tensor) else None  # noqa: SLF001
    return value if base is None else _View(base, value.shape, value.stride(), value.storage_offset())


def row_names(bodies: Any) -> list[str]:
    names = bodies.tolist() if isinstance(bodies, np.ndarray) else bodies
    # A set or a dict would give its names in an order that is not the rows'.
    listed = isinstance(names, Sequence) and not isinstance(names, str)
    if not listed or not names or not all(isinstance(name, str) for name in names):
        raise TorchrayError(f"bodies must list the names of one environment's rows, in order; got {bodies!r:.200}")
    return list(names)


def _rows_of(scene: Scene, names: list[str]) -> Array:
    """Each body's row, or -1 for a static one that has none."""
    row, counts = {name: index for index, name in enumerate(names) if name}, Counter(names)
    for body, (name, static) in enumerate(zip(scene.body_names, scene.description.body_static, strict=True)):
        if not static and not name:
            raise TorchrayError(f"the scene's body {body} moves and has no name, so its row cannot be found; name it")
        if not static and name not in row:
            raise TorchrayError(
                f"the scene's body {name!r} moves, but {checks.unknown_name('row in bodies', name, names)}"
            )
        if not static and counts[name] > 1:
            raise TorchrayError(
                f"bodies has {name!r} more than once; list the rows of one environment, by unique names"
            )
    return np.array([row.get(name, -1) if counts[name] == 1 else -1 for name in scene.body_names])
