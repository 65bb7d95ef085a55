"""The one mistake in a mount that shows without any poses: the sensor sits inside a geom of its own body."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchray import rotations
from torchray.errors import MountWarning
from torchray.scene import Scene
from torchray_kernels import layout

# A geom encloses a point if it lies in this share of directions from it. Robots' shells have openings.
ENCLOSED = 0.85
DIRECTIONS = 48
MOVE_IT = "Move the mount clear of it, or exclude it from what the sensor sees."


def all_round() -> Tensor:
    """Directions [1, DIRECTIONS, 3], spread evenly by the golden angle."""
    index = torch.arange(DIRECTIONS, dtype=torch.float32, device="cpu") + 0.5
    z, angle = 1 - 2 * index / DIRECTIONS, index * math.pi * (3 - 5**0.5)
    level = (1 - z * z).sqrt()
    return torch.stack([level * angle.cos(), level * angle.sin(), z], -1)[None]


def geom_label(scene: Scene, geom: int) -> str:
    """Most of a robot's geoms have no name, so this also says where to find it."""
    body, name, kind = int(scene.body[geom]), scene.geom_names[geom], scene.kind[geom]
    if (mesh := getattr(scene.surface[geom], "name", "")) and not name:
        kind = f"mesh {mesh!r}"
    return f"geom {name or geom!r} ({kind}, on body {scene.body_names[body] or body!r})"


def warn_if_enclosed(sensor: Any) -> None:
    """By the reference kernel, which has nothing to compile, on the few geoms whose boxes hold a mount."""
    scene: Scene = sensor.world.scene
    description = scene.description
    if description.native is not None or sensor.cull_backfaces:
        return
    records = sensor.world.geometry[0].cpu().view(torch.float32)
    for body, place in zip(sensor.rig.ids, sensor.rig.nominal()[0, :, :3].detach().cpu(), strict=True):
        pos, quat = (
            torch.tensor(part, dtype=torch.float32, device="cpu")
            for part in (description.body_pos, description.body_quat)
        )
        pos[~description.body_static], quat[~description.body_static] = 0, quat.new_tensor([1, 0, 0, 0])
        # A static body's geoms are kept in the world. A scan's rays start above its mount.
        start = pos[body] + rotations.rotate(quat[body], place) + place.new_tensor([0, 0, getattr(sensor, "lift", 0)])
        for geom in np.flatnonzero(scene.selection & (description.body == body) & (body != 0)).tolist():
            record = records[geom]
            local = (start - record[layout.GEOM_POSITION :][:3]) @ record[:9].view(3, 3) - record[layout.GEOM_CENTRE :][
                :3
            ]
            if not (local.abs() < record[layout.GEOM_HALF :][:3]).all() or (
                scene.variables and geom in (*scene.variables.geoms, *scene.variables.deformed)
            ):
                continue
            alone = Scene(scene.encoding, np.arange(len(scene.kind)) == geom).geometry()
            query = (
                *alone,
                pos[None],
                quat[None],
                start[None, None],
                all_round(),
                sensor.min_distance,
                layout.MAX_LENGTH,
            )
            (hit,) = torch.ops.torchray.cast(*query, "hit", kernel_name="reference")
            if hit.float().mean() >= ENCLOSED:
                text = f"The sensor sits inside {geom_label(scene, geom)}, and will see little else. {MOVE_IT}"
                warnings.warn(text, MountWarning, stacklevel=5)
                return
