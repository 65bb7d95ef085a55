"""Static bodies that have a row in an engine's poses, which may put them elsewhere than the scene does."""

import numpy as np
import torch
from torch import Tensor

from torchray import rotations
from torchray.backends.differences import Differences, composed, displaced, relative
from torchray.backends.parts import place_mounts
from torchray.checks import Array
from torchray.scene import Scene


def carriers(scene: Scene, has_row: Array) -> Array:
    """For each static body, the nearest one with a row among itself and its ancestors. 0 where there is none."""
    described = scene.description
    carrier = np.zeros(len(has_row), int)
    for body in np.flatnonzero(described.body_static)[1:]:
        carrier[body] = body if has_row[body] else carrier[described.body_parent[body]]
    return carrier


class StaticRows:
    def __init__(self, scene: Scene, carrier: Array, device: torch.device) -> None:
        described, self.scene, self.bodies = scene.description, scene, np.flatnonzero(carrier)
        geoms = np.flatnonzero(carrier[described.body])
        self._differences, self._has_moved = Differences(scene, geoms, device), False
        rest = torch.from_numpy(np.c_[described.body_pos, described.body_quat])
        tables = rest[self.bodies], rest[carrier[self.bodies]], relative(rest[carrier[self.bodies]], rest[self.bodies])
        ids = self.bodies, carrier[self.bodies], np.searchsorted(self.bodies, described.body[geoms])
        with torch.inference_mode(False):
            self._rest, self._carrier_rest, self._offset = (x.to(device, torch.float32, copy=True) for x in tables)
            self._rows, self.carriers, self._body_of = (torch.from_numpy(x).to(device) for x in ids)

    def follow(self, rows: Tensor, poses: Tensor) -> None:
        """From the engine's `rows` of the `carriers`, put these bodies into `poses`, and move their geoms."""
        # An engine may leave a static body's row blank.
        usable = rows.isfinite().all(-1) & (rows[..., 3:] != 0).any(-1)
        rows[..., 3:] = rotations.normalise(rows[..., 3:])
        moved = (usable & displaced(rows, self._carrier_rest))[..., None]
        # Asking a GPU would wait for it, so there they all vary.
        self._has_moved = self._has_moved or not moved.is_cpu or bool(moved.any())
        if not self._has_moved:
            return
        now = torch.where(moved, composed(rows, self._offset), self._rest)
        poses.index_copy_(1, self._rows, now)
        place_mounts(self.scene, self.bodies, now)
        described, shift = self._differences.described, relative(self._rest, now).index_select(1, self._body_of)
        local = torch.cat([described["pos"], described["quat"]], -1)
        pos, quat = torch.where(moved.index_select(1, self._body_of), composed(shift, local), local).split([3, 4], -1)
        self._differences.follow({"pos": pos, "quat": quat}, None if moved.is_cpu else np.ones(len(local), bool))
