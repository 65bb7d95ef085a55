"""From body poses to where a sensor is."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import ModuleList, Parameter
from torch.nn.functional import pad

from torchray import rotations
from torchray.clock import Tick
from torchray.errors import TorchrayError
from torchray.module import DeviceModule
from torchray.sensors.frames import followed, is_followed
from torchray.sensors.mount import CONVENTIONS, Mount
from torchray.sensors.randomization import Randomization
from torchray.world.world import World
from torchray_kernels.query import Poses


class Placement(NamedTuple):
    """All are [envs or 1, mounts, ...]."""

    body_pos: Tensor
    body_quat: Tensor
    nominal: Tensor  # the mounts in their bodies as the robot believes them: a position and a quaternion
    mount: Tensor  # as they are, with their drift: what the op takes
    turn: Tensor | None  # the quaternion of their error

    def believed(self) -> Tensor:
        """In the world, [envs, mounts, 7]."""
        return rotations.compose(torch.cat([self.body_pos, rotations.normalise(self.body_quat)], -1), self.nominal)


def _stacked(poses: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    rows = torch.broadcast_shapes((1,), *(part.shape[:-1] for pose in poses for part in pose))
    parts = ([pos.expand(*rows, 3), rotations.normalise(quat).expand(*rows, 4)] for pos, quat in poses)
    return torch.stack([torch.cat(pose, -1) for pose in parts], 1)


class Rig(DeviceModule):
    """A sensor's mounts, resolved against its scene, with their errors."""

    def __init__(self, world: World, mounts: Sequence[Mount], envs: int | None, errors: Randomization) -> None:
        super().__init__()
        if not mounts or not all(isinstance(mount, Mount) for mount in mounts):
            raise TorchrayError(f"expected a Mount, such as Mount('torso', pos=(0.1, 0, 0)); got {list(mounts)!r:.200}")
        tables, places = world.scene.description, [mount.attachment(world.scene) for mount in mounts]
        self.ids = tuple(place.body for place in places)
        bodies = np.array(self.ids)
        self.static = tuple(tables.body_static[bodies].tolist())
        if tables.note and any(self.static):
            warnings.warn(f"the sensor is on a static body, and ignores poses. {tables.note}", stacklevel=6)
        self._carriers, self._attached = zip(*(mount.frames(world.scene) for mount in mounts), strict=True)
        # What each mount's pose is given in.
        self.frames = tuple(own if own[0] else body for body, own in zip(self._carriers, self._attached, strict=True))
        world.bodies_read |= frozenset(self.ids)
        world.frames_read |= {*self.frames, *(("body", body) for body in self.ids)}
        self.bodies, self.is_static = self.own(torch.from_numpy(bodies)), self.own(torch.tensor(self.static)[:, None])
        self.rest = self.constant(np.c_[tables.body_pos, tables.body_quat][None, bodies])
        self.attachments = self.constant([[(*place.pos, *place.quat) for place in places]])
        self.conventions = self.constant([[(0, 0, 0, *CONVENTIONS[mount.convention]) for mount in mounts]])
        self.live_mounts: Any = ModuleList(mounts) if any(mount.live for mount in mounts) else None
        if self.live_mounts is None:
            self.offsets = self.own(_stacked([(mount.pos, mount.quat) for mount in mounts]))
            self.fixed = self.own(self._compose(self.attachments, self.offsets))
            self.undrifted = self.own(pad(self.fixed, (0, 3)))
        # Rows: the errors of position, angle and drift.
        bounds = np.stack([np.broadcast_to(x, 3) for x in (errors.pos, np.radians(errors.rpy_deg), errors.drift)])
        self.randomized = bool(bounds.any())
        if self.randomized and envs is not None:
            self.bounds, self.errors = self.constant(bounds), self.hold("errors", (envs, len(mounts), 3, 3))

    def _compose(self, attachments: Tensor, offsets: Tensor) -> Tensor:
        pose = rotations.compose(attachments.to(offsets.device), offsets)
        return rotations.compose(pose, self.conventions.to(offsets.device))

    def nominal(self, world: World | None = None) -> Tensor:
        """With a `world`, on the sites and cameras as its simulator has them now."""
        attachments = self.attachments if world is None else followed(world, self._attached, self.attachments)
        if self.live_mounts is not None:
            return self._compose(attachments, _stacked([(mount.pos, mount.quat) for mount in self.live_mounts]))
        return self.fixed if attachments is self.attachments else self._compose(attachments, self.offsets)

    def may_move(self, world: World) -> bool:
        """Whether the mounts may be others than at construction."""
        return self.live_mounts is not None or is_followed(world, self._attached)

    def spec(self) -> Any:
        """The mounts; or their range, if environments differ. What is learned is in the checkpoint already."""
        if self.live_mounts is None:
            return self.fixed[0].tolist()

        def unlearned(part: Tensor, *neutral: int) -> Tensor:
            return part.new_tensor(neutral) if isinstance(part, Parameter) else part.detach()

        poses = [(unlearned(mount.pos, 0, 0, 0), unlearned(mount.quat, 1, 0, 0, 0)) for mount in self.live_mounts]
        low, high = (end.tolist() for end in self._compose(self.attachments, _stacked(poses)).aminmax(dim=0))
        return low if low == high else {"low": low, "high": high}

    def place(self, world: World, poses: Poses, envs: int, tick: Tick | None, last: Tensor | None = None) -> Placement:
        """With `last` [envs, mounts, 14], rows that are not due stay where they were at their last frame."""
        nominal, (pos, quat) = self.nominal(world), self._body_poses(world, poses, envs)
        if nominal.shape[0] not in (1, envs):
            raise TorchrayError(f"the mount has {nominal.shape[0]} rows, but there are {envs} environments")
        if last is not None and tick is not None:
            now = torch.cat([pos, quat, nominal.expand(envs, -1, -1)], -1)
            pos, quat, nominal = tick.ledger.update(last, tick.due, now).split([3, 4, 7], -1)
        if not self.randomized or tick is None:
            return Placement(pos, quat, nominal, pad(nominal, (0, 3)) if self.may_move(world) else self.undrifted, None)
        drawn = (2 * tick.uniform(*self.errors.shape[1:]) - 1) * self.bounds
        shift, angles, drift = tick.ledger.update(self.errors, tick.reset, drawn).unbind(2)
        turn = rotations.from_rpy(angles)
        true = [nominal[..., :3] + shift, rotations.multiply(nominal[..., 3:], turn), drift[:, :1].expand_as(shift)]
        return Placement(pos, quat, nominal, torch.cat(true, -1), turn)

    def _body_poses(self, world: World, poses: Poses, envs: int) -> Sequence[Tensor]:
        if all(self.static) or poses.pos is None or poses.quat is None:
            return [part.expand(envs, -1, -1) for part in self._at_rest(world)]
        if len(self.ids) == 1:
            return poses.pos.narrow(1, self.ids[0], 1), poses.quat.narrow(1, self.ids[0], 1)
        given = poses.pos.index_select(1, self.bodies), poses.quat.index_select(1, self.bodies)
        if not any(self.static):
            return given
        return [torch.where(self.is_static, *pair) for pair in zip(self._at_rest(world), given, strict=True)]

    def _at_rest(self, world: World) -> Sequence[Tensor]:
        return followed(world, self._carriers, self.rest).split([3, 4], -1)  # type: ignore[no-any-return]
