"""Rays that go on past a hit."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from torchray import checks, ops
from torchray.errors import TorchrayError
from torchray.scene import Scene
from torchray.sensors.keyed import Key, Tensors
from torchray.sensors.raycast import RayCast
from torchray.sensors.rays import Rays
from torchray_kernels import layout


def _beyond(distance: Tensor, going_on: Tensor, gap: float) -> Tensor:
    """The next near limit. A ray keeps its origin, so it meets the old surface at exactly the old distance."""
    distance = distance.detach()
    return torch.where(going_on, distance + (distance * layout.PADDING).clamp(min=gap), layout.HUGE)


class MultiHop(RayCast):
    """A `RayCast` whose rays pass the hits that `accept` rejects. After `hops` casts, a ray still rejected is a miss.

    `accept` takes a dict of each cast's results, with "distance", "hit" and those in `outputs` and `reads`, and returns
    a bool tensor [envs, rays]. Surfaces within `gap` behind a rejected hit are passed with it.
    """

    def __init__(
        self,
        scene: Scene,
        accept: Callable[[Tensors], Tensor],
        *,
        hops: int,
        max_distance: float,
        min_distance: float = 0.0,
        gap: float = 1e-4,
        outputs: Iterable[str] = ("distance", "hit"),
        reads: Iterable[str] | None = None,
        cull_backfaces: bool = False,
        kernel: str = "auto",
        allow_approximate: Iterable[str] = (),
        keys: Mapping[str, Key] | None = None,
    ) -> None:
        super().__init__(
            scene,
            max_distance=max_distance,
            min_distance=min_distance,
            outputs=outputs,
            cull_backfaces=cull_backfaces,
            kernel=kernel,
            allow_approximate=allow_approximate,
            keys=keys,
        )
        if not callable(accept):
            raise TorchrayError(f"accept must be a function from a dict of results to a bool tensor; got {accept!r}")
        if reads is None:
            reads = ("distance", "hit", "point", "normal") if scene._description.proxy else ops.OUTPUTS
        self.accept, self.hops, self.gap = accept, checks.whole("hops", hops, least=1), checks.positive("gap", gap)
        self._traced = tuple(
            dict.fromkeys(["distance", "hit", *self._writes, *checks.choices("reads", reads, ops.OUTPUTS)])
        )
        self.caster.require(*self._traced)

    def _compute(self, inputs: Tensors, envs: int) -> Tensors:
        poses, (origins, directions, *_) = self.caster.poses(inputs, envs), self._rays(inputs)
        # An empty range costs no traversal, and gives every output its value for a miss.
        kept = self.caster.cast(
            self._writes, poses, Rays(origins, directions, near=origins.new_full((1, 1), layout.HUGE))
        )
        near = None
        for _ in range(self.hops):
            hits = self.caster.cast(self._traced, poses, Rays(origins, directions, near=near))
            accepted, hit = self.accept(hits), hits["hit"]
            if not isinstance(accepted, Tensor) or accepted.dtype != torch.bool or accepted.shape != hit.shape:
                found = (
                    f"{accepted.dtype} {list(accepted.shape)}"
                    if isinstance(accepted, Tensor)
                    else type(accepted).__name__
                )
                raise TorchrayError(f"accept must return torch.bool {list(hit.shape)}, a value per ray; got {found}")
            taken = hit & accepted
            kept = {
                name: torch.where(taken if old.dim() == 2 else taken[..., None], hits[name], old)
                for name, old in kept.items()
            }
            near = _beyond(hits["distance"], hit & ~accepted, self.gap)
        return kept


class MultiReturn(RayCast):
    """The first `returns` surfaces along each ray, nearest first: outputs are [envs, rays, returns, ...].

    A solid has two, its front and its back, unless back faces are culled. Surfaces within `gap` count as one.
    """

    def __init__(
        self,
        scene: Scene,
        *,
        returns: int,
        max_distance: float,
        min_distance: float = 0.0,
        gap: float = 1e-4,
        outputs: Iterable[str] = ("distance", "hit"),
        cull_backfaces: bool = False,
        kernel: str = "auto",
        allow_approximate: Iterable[str] = (),
        keys: Mapping[str, Key] | None = None,
    ) -> None:
        super().__init__(
            scene,
            max_distance=max_distance,
            min_distance=min_distance,
            outputs=outputs,
            cull_backfaces=cull_backfaces,
            kernel=kernel,
            allow_approximate=allow_approximate,
            keys=keys,
        )
        self.returns, self.gap = checks.whole("returns", returns, least=1), checks.positive("gap", gap)
        self._traced = tuple(dict.fromkeys(["distance", "hit", *self._writes]))

    def _compute(self, inputs: Tensors, envs: int) -> Tensors:
        poses, (origins, directions, *_) = self.caster.poses(inputs, envs), self._rays(inputs)
        casts, near = [], None
        for _ in range(self.returns):
            casts.append(self.caster.cast(self._traced, poses, Rays(origins, directions, near=near)))
            near = _beyond(casts[-1]["distance"], casts[-1]["hit"], self.gap)
        return {name: torch.stack([hits[name] for hits in casts], 2) for name in self._writes}
