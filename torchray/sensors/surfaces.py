"""What a hit's surface adds to a reading."""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchray.module import DeviceModule
from torchray.ops import rays as in_torch
from torchray.scene.appearance import DEFAULTS
from torchray.sensors.keyed import Tensors
from torchray.world.world import World
from torchray_kernels.query import Rays

OF_SURFACES = {"label", "intensity", "signal"}
REFLECTIVITY = float(DEFAULTS["reflectivity"])


class Surfaces(DeviceModule):
    """The "label" and "intensity" of each hit, and its "signal": the intensity over the square of the distance."""

    def __init__(self, world: World, wanted: Collection[str]) -> None:
        super().__init__()
        scene, self._shades = world.scene, "intensity" in wanted or "signal" in wanted
        self.labels = self.own(scene.labels) if "label" in wanted else None
        self.reflectivity = self.own(scene.reflectivity) if self._shades and scene.appearance.reflectivity else None
        by_geom = self.labels is not None or self.reflectivity is not None
        self.traced = ("normal",) * self._shades + ("geom_id",) * by_geom
        world.require(*self.traced)

    def forward(self, hits: Tensors, rays: Rays, headroom: float) -> Tensors:
        found = {} if self.labels is None else {"label": _of_geoms(self.labels, hits["geom_id"])}
        if self._shades:
            facing = (hits["normal"] * normalize(in_torch.in_world(rays)[1], dim=-1)).sum(-1).abs().clamp(max=1)
            share = REFLECTIVITY if self.reflectivity is None else _of_geoms(self.reflectivity, hits["geom_id"])
            found["intensity"] = intensity = torch.where(hits["hit"], share * facing, 0)
            along = torch.where(hits["hit"], in_torch.distances(rays, hits["distance"]) - headroom, 1).detach()
            found["signal"] = intensity / along.square().clamp(min=1e-12)
        return found


def _of_geoms(table: Tensor, geoms: Tensor) -> Tensor:
    """A miss takes any value, since the mask hides it."""
    if not len(table):
        return table.new_zeros(geoms.shape)
    return table.index_select(0, geoms.flatten().clamp(0, len(table) - 1)).view(geoms.shape)
