"""Rays that go on past a hit."""

from collections.abc import Callable, Iterable
from typing import Unpack

import torch
from torch import Tensor

from torchray import checks, limits, ops
from torchray.errors import TorchrayError
from torchray.scene import Scene
from torchray.sensors.keyed import Tensors
from torchray.sensors.raycast import CastOptions, RayCast
from torchray_kernels import layout
from torchray_kernels.query import Poses, Rays


def _beyond(rays: Rays, hits: Tensors, going_on: Tensor) -> Rays:
    """A ray keeps its origin, so it finds the same distances again, and goes on in the order of distance and id."""
    near = torch.where(going_on, hits["distance"].detach(), layout.HUGE)
    return rays._replace(near=near, passed=hits["geom_id"].float())


class MultiHop(RayCast):
    """A `RayCast` whose rays pass the hits that `accept` rejects. After `hops` casts, a ray still rejected is a miss.

    `accept` takes a dict of each cast's results, with "distance", "hit" and those in `outputs` and `reads`, and returns
    a bool tensor [envs, rays].
    """

    def __init__(
        self,
        scene: Scene,
        accept: Callable[[Tensors], Tensor],
        *,
        hops: int,
        max_distance: float,
        reads: Iterable[str] | None = None,
        **options: Unpack[CastOptions],
    ) -> None:
        super().__init__(scene, max_distance=max_distance, **options)
        if not callable(accept):
            raise TorchrayError(f"accept must be a function from a dict of results to a bool tensor; got {accept!r}")
        if reads is None:
            ids = ("geom_id", "body_id") if scene.description.native else ("geom_id", "body_id", "face_id")
            reads = ("distance", "hit", "point", "normal", *(() if scene.description.proxy else ids))
        self.accept, self.hops = accept, limits.passes("hops", hops)
        self._shown = tuple(
            dict.fromkeys(["distance", "hit", *self.outputs, *checks.choices("reads", reads, ops.OUTPUTS)])
        )
        self.world.require(*self._shown)
        self._traced = tuple(dict.fromkeys([*self._shown, "geom_id"]))

    def cast(self, poses: Poses, rays: Rays) -> Tensors:
        # An empty range costs no traversal, and gives every output its value for a miss.
        kept = self.world.cast(self.outputs, poses, rays._replace(near=rays.origins.new_full((1, 1), layout.HUGE)))
        for _ in range(self.hops):
            hits = self.world.cast(self._traced, poses, rays)
            try:
                accepted, hit = self.accept({name: hits[name] for name in self._shown}), hits["hit"]
            except KeyError as error:
                raise TorchrayError(f"accept read {error}, but was given {self._shown}; name it in reads") from error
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
            rays = _beyond(rays, hits, hit & ~accepted)
        return kept


class MultiReturn(RayCast):
    """The first `returns` surfaces along each ray, nearest first: outputs are [envs, rays, returns, ...].

    A solid has two, its front and its back, unless back faces are culled.
    """

    def __init__(self, scene: Scene, *, returns: int, max_distance: float, **options: Unpack[CastOptions]) -> None:
        super().__init__(scene, max_distance=max_distance, **options)
        self.returns = limits.passes("returns", returns)
        self._traced = tuple(dict.fromkeys(["distance", "hit", "geom_id", *self.outputs]))

    def cast(self, poses: Poses, rays: Rays) -> Tensors:
        casts = []
        for _ in range(self.returns):
            casts.append(self.world.cast(self._traced, poses, rays))
            rays = _beyond(rays, casts[-1], casts[-1]["hit"])
        return {name: torch.stack([hits[name] for hits in casts], 2) for name in self.outputs}
