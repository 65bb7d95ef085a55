"""Finds the geoms that a simulator has otherwise than the scene does, so that only those become variable."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchray import rotations
from torchray.checks import Array
from torchray.scene import Scene
from torchray.scene.description import KINDS, SIZES

# Below these, a difference is the rounding of float32: of a geom's values, and of a body some 100 m from the origin.
ROUNDING, PLACE_ROUNDING = 1e-6, 2e-5


class Differences:
    """For these `geoms` of a scene with variables. Values are as `Variables.follow` takes them, for all of `geoms`."""

    def __init__(
        self, scene: Scene, geoms: Array, device: torch.device | str = "cpu", sizeless: Sequence[str] = ()
    ) -> None:
        self.scene, self.geoms = scene, geoms
        described, index = scene.description, scene.encoding.surface_index
        kinds = [described.kind[geom] for geom in geoms]
        self._cast = np.isin(kinds, KINDS) & scene.selection[geoms]
        surface = np.array([index.get(described.surface[geom], 0) for geom in geoms], int)
        tables = {name: getattr(described, name)[geoms] for name in ("size", "pos", "quat")}
        tables |= {"surface": surface, "shown": np.ones(len(geoms))}
        used = {
            "size": np.arange(3)
            < np.array([len(SIZES.get(kind, ())) * (kind not in sizeless) for kind in kinds])[:, None],
            "surface": np.isin(kinds, ("mesh", "hfield")),
        }
        with torch.inference_mode(False):
            self.described = {name: torch.from_numpy(x).to(device, torch.float32) for name, x in tables.items()}
            self._used = {name: torch.from_numpy(x).to(device) for name, x in used.items()}
        self._columns: tuple[tuple[int, ...], Tensor] | None = None

    def _meant(self, name: str, value: Tensor) -> Tensor:
        """A number that a geom's kind does not read is the scene's, whatever the simulator keeps there."""
        value = value.detach().float()
        return torch.where(self._used[name], value, self.described[name]) if name in self._used else value

    def differing(self, values: Mapping[str, Tensor]) -> Tensor:
        """A mask of `geoms`, on the device."""
        found = torch.zeros_like(self.described["shown"], dtype=torch.bool)
        for name, value in values.items():
            # The extremes are enough, and take a fraction of the time of comparing each environment.
            for end in (value.amin(0), value.amax(0)):
                same = (self._meant(name, end) - self.described[name]).abs() <= ROUNDING
                found |= ~same.all(1) if same.dim() == 2 else ~same
        return found

    def follow(self, values: Mapping[str, Tensor], differing: Array | None = None) -> None:
        """Write those that differ or already vary. Unless told which differ, this reads from the values' device."""
        variables: Any = self.scene.variables
        differing = self.differing(values).numpy(force=True) if differing is None else differing
        chosen = np.flatnonzero(self._cast & (differing | np.isin(self.geoms, variables.geoms)))
        if not len(chosen):
            return
        geoms = tuple(self.geoms[chosen].tolist())
        if self._columns is None or self._columns[0] != geoms:
            self._columns = geoms, torch.from_numpy(chosen).to(self.described["shown"].device)
        columns = self._columns[1]
        variables.follow(geoms, {name: self._meant(name, x).index_select(1, columns) for name, x in values.items()})


def composed(outer: Tensor, inner: Tensor) -> Tensor:
    """Of poses [..., 7]."""
    pos = outer[..., :3] + rotations.rotate(outer[..., 3:], inner[..., :3])
    return torch.cat([pos, rotations.multiply(outer[..., 3:], inner[..., 3:])], -1)


def relative(frame: Tensor, pose: Tensor) -> Tensor:
    """`pose` as seen from `frame`."""
    back = rotations.conjugate(frame[..., 3:])
    pos = rotations.rotate(back, pose[..., :3] - frame[..., :3])
    return torch.cat([pos, rotations.multiply(back, pose[..., 3:])], -1)


def displaced(pose: Tensor, rest: Tensor) -> Tensor:
    """Where poses [..., 7] are not those at `rest`. NaN is not."""
    gap = torch.minimum(*((pose[..., 3:] - sign * rest[..., 3:]).abs().amax(-1) for sign in (1, -1)))
    return ((pose[..., :3] - rest[..., :3]).abs().amax(-1) > PLACE_ROUNDING) | (gap > ROUNDING)
