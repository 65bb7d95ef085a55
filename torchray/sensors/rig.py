"""From body poses to the frames that a sensor casts from."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from torchray import rotations
from torchray.errors import TorchrayError
from torchray.module import DeviceModule, update_rows
from torchray.nn.clock import Tick
from torchray.scene import Scene
from torchray.sensors.mount import CONVENTIONS, Mount
from torchray.sensors.randomization import Randomization
from torchray.sensors.rays import Frames
from torchray_kernels.query import Poses


class Rig(DeviceModule):
    """A sensor's mounts, resolved against its scene, with their errors."""

    def __init__(self, scene: Scene, mounts: Sequence[Mount], envs: int | None, randomize: Randomization) -> None:
        super().__init__()
        if not mounts or not all(isinstance(mount, Mount) for mount in mounts):
            raise TorchrayError(f"expected a Mount, such as Mount('torso', pos=(0.1, 0, 0)); got {list(mounts)!r:.200}")
        description, attachments = scene.description, [mount._attachment(scene) for mount in mounts]
        bodies = np.array([attachment.body for attachment in attachments])
        self.static = tuple(description.body_static[bodies].tolist())
        if description.note and any(self.static):
            warnings.warn(f"the sensor is on a static body, and ignores poses. {description.note}", stacklevel=4)
        self.bodies = self._own(torch.from_numpy(bodies))
        self.is_static = self._own(torch.tensor(self.static)[:, None])
        self.rest_pos, self.rest_quat = (
            self._own(torch.from_numpy(part[bodies]).float()) for part in (description.body_pos, description.body_quat)
        )
        bases = [
            (*attachment.pos, *attachment.quat, *CONVENTIONS[mount.convention])
            for attachment, mount in zip(attachments, mounts, strict=True)
        ]
        self.bases = self._own(torch.tensor(bases, dtype=torch.float32))
        self.live_mounts = torch.nn.ModuleList(mounts) if any(mount.live for mount in mounts) else None
        if self.live_mounts is None:
            self.pos, self.quat = map(self._own, self._compose(mounts))
        # Rows: the errors of position, angle and drift.
        bounds = np.stack(
            [np.broadcast_to(bound, 3) for bound in (randomize.pos, np.radians(randomize.rpy_deg), randomize.drift)]
        )
        self.randomized = bool(bounds.any())
        if self.randomized and envs is not None:
            self.bounds = self._own(torch.from_numpy(bounds).float())
            self.errors = self._own(torch.zeros(envs, len(mounts), 3, 3, dtype=torch.float32))

    def _compose(self, mounts: Iterable[Any]) -> Frames:
        poses = [mount(*self.bases[i].to(mount.pos.device).split([3, 4, 4])) for i, mount in enumerate(mounts)]
        pos, quat = (torch.stack(torch.broadcast_tensors(*(pose[part] for pose in poses)), 1) for part in range(2))
        return Frames(pos, quat)

    def nominal(self) -> Frames:
        """The mounts in their bodies, as the robot believes them to be."""
        return Frames(self.pos, self.quat) if self.live_mounts is None else self._compose(self.live_mounts)

    def forward(self, poses: Poses, envs: int, tick: Tick | None) -> Frames:
        pos, quat = self.nominal()
        if max(pos.shape[0], quat.shape[0]) not in (1, envs):
            raise TorchrayError(
                f"the mount has {max(pos.shape[0], quat.shape[0])} rows, but there are {envs} environments"
            )
        body_pos, body_quat = self._body_frames(poses)
        if self.randomized and tick is not None:
            errors = update_rows(self.errors, tick.reset, (2 * torch.rand_like(self.errors) - 1) * self.bounds)
            pos, quat = pos + errors[:, :, 0], rotations.multiply(quat, rotations.from_rpy(errors[:, :, 1]))
            body_pos = body_pos + errors[:, :, 2][:, :1]
        pos, quat = body_pos + rotations.rotate(body_quat, pos), rotations.multiply(body_quat, quat)
        return Frames(pos.expand(envs, -1, -1), quat.expand(envs, -1, -1))

    def _body_frames(self, poses: Poses) -> Frames:
        if all(self.static) or poses.pos is None or poses.quat is None:
            return Frames(self.rest_pos[None], self.rest_quat[None])
        pos, quat = poses.pos.index_select(1, self.bodies), poses.quat.index_select(1, self.bodies)
        if any(self.static):
            pos, quat = (
                torch.where(self.is_static, self.rest_pos, pos),
                torch.where(self.is_static, self.rest_quat, quat),
            )
        return Frames(pos, rotations.normalise(quat))
