"""From body poses to where a sensor is."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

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
        quat = rotations.normalise(self.body_quat)
        pos = self.body_pos + rotations.rotate(quat, self.nominal[..., :3])
        return torch.cat([pos, rotations.multiply(quat, self.nominal[..., 3:])], -1)


class Rig(DeviceModule):
    """A sensor's mounts, resolved against its scene, with their errors."""

    def __init__(self, world: World, mounts: Sequence[Mount], envs: int | None, randomize: Randomization) -> None:
        super().__init__()
        if not mounts or not all(isinstance(mount, Mount) for mount in mounts):
            raise TorchrayError(f"expected a Mount, such as Mount('torso', pos=(0.1, 0, 0)); got {list(mounts)!r:.200}")
        description, attachments = world.scene.description, [mount.attachment(world.scene) for mount in mounts]
        self.ids = tuple(attachment.body for attachment in attachments)
        named = {"site": list(description.sites), "camera": list(description.cameras)}
        self.frames = tuple(
            (mount.kind, named[mount.kind].index(str(mount.body)) if mount.kind in named else body)
            for mount, body in zip(mounts, self.ids, strict=True)
        )
        self._attached = tuple(kind for kind in named if any(mount.kind == kind for mount in mounts))
        # In a tuple, since the sensor already has it as a submodule.
        self._world = (world,)
        world.frames_read |= {*self.frames, *(("body", body) for body in self.ids)}
        bodies = np.array(self.ids)
        self.static = tuple(description.body_static[bodies].tolist())
        if description.note and any(self.static):
            warnings.warn(f"the sensor is on a static body, and ignores poses. {description.note}", stacklevel=6)
        self.bodies, self.is_static = self.own(torch.from_numpy(bodies)), self.own(torch.tensor(self.static)[:, None])
        self.rest_pos, self.rest_quat = (
            self.own(torch.from_numpy(part[None, bodies]).float())
            for part in (description.body_pos, description.body_quat)
        )
        bases = [
            (*place.pos, *place.quat, *CONVENTIONS[mount.convention])
            for place, mount in zip(attachments, mounts, strict=True)
        ]
        self.bases = self.own(torch.tensor(bases, dtype=torch.float32))
        self.live_mounts = torch.nn.ModuleList(mounts) if any(mount.live for mount in mounts) else None
        if self.live_mounts is None:
            self.offsets = self.own(torch.stack([torch.cat([mount.pos, mount.quat]) for mount in mounts]))
            self.fixed = self.own(self._compose((mount.pos, mount.quat) for mount in mounts))
            self.undrifted = self.own(torch.nn.functional.pad(self.fixed, (0, 3)))
        # Rows: the errors of position, angle and drift.
        bounds = np.stack(
            [np.broadcast_to(x, 3) for x in (randomize.pos, np.radians(randomize.rpy_deg), randomize.drift)]
        )
        self.randomized = bool(bounds.any())
        if self.randomized and envs is not None:
            self.bounds = self.own(torch.from_numpy(bounds).float())
            self.errors = self.hold("errors", (envs, len(mounts), 3, 3))

    def _compose(self, poses: Iterable[tuple[Tensor, Tensor]], *, now: bool = False) -> Tensor:
        """`now` takes the sites and cameras as the simulator has them, and not as the scene does."""
        composed = []
        for base, (kind, index), (pos, quat) in zip(self.bases, self.frames, poses, strict=True):
            attachment, turn = base.to(pos.device).split([7, 4])
            if now and kind in self._attached:
                attachment = followed(self._world[0], kind, index, attachment)
            base_pos, base_quat = attachment.split([3, 4], -1)
            quat = rotations.multiply(rotations.multiply(base_quat, rotations.normalise(quat)), turn)
            pos = base_pos + rotations.rotate(base_quat, pos)
            rows = torch.broadcast_shapes((1,), pos.shape[:-1], quat.shape[:-1])
            composed.append(torch.cat([pos.expand(*rows, 3), quat.expand(*rows, 4)], -1))
        return torch.stack(torch.broadcast_tensors(*composed), 1)

    def nominal(self) -> Tensor:
        mounts: Any = self.live_mounts
        return self.fixed if mounts is None else self._compose((mount.pos, mount.quat) for mount in mounts)

    def follows(self) -> bool:
        """Whether the simulator has moved any site or camera, of the kinds that these mounts are on."""
        return bool(self._attached) and any(is_followed(self._world[0], kind) for kind in self._attached)

    def _now(self) -> Tensor:
        if not self.follows():
            return self.nominal()
        mounts: Any = self.live_mounts
        poses = [(row[:3], row[3:]) for row in self.offsets] if mounts is None else [(m.pos, m.quat) for m in mounts]
        return self._compose(poses, now=True)

    def spec(self) -> Any:
        """The mounts; or their range, if environments differ. What is learned is in the checkpoint already."""
        mounts: Any = self.live_mounts
        if mounts is None:
            return self.fixed[0].tolist()
        poses = (
            (
                torch.zeros_like(mount.pos) if isinstance(mount.pos, torch.nn.Parameter) else mount.pos,
                mount.quat.new_tensor([1, 0, 0, 0]) if isinstance(mount.quat, torch.nn.Parameter) else mount.quat,
            )
            for mount in mounts
        )
        rows = self._compose(poses).detach()
        return (
            rows[0].tolist()
            if (rows == rows[0]).all()
            else {"low": rows.amin(0).tolist(), "high": rows.amax(0).tolist()}
        )

    def place(self, poses: Poses, envs: int, tick: Tick | None, last: Tensor | None = None) -> Placement:
        """With `last` [envs, mounts, 14], rows that are not due stay where they were at their last frame."""
        nominal, (pos, quat) = self._now(), self._body_poses(poses, envs)
        if nominal.shape[0] not in (1, envs):
            raise TorchrayError(f"the mount has {nominal.shape[0]} rows, but there are {envs} environments")
        if last is not None and tick is not None:
            now = torch.cat([pos, quat, nominal.expand(envs, -1, -1)], -1)
            pos, quat, nominal = tick.ledger.update(last, tick.due, now).split([3, 4, 7], -1)
        if not self.randomized or tick is None:
            mount = (
                self.undrifted
                if self.live_mounts is None and not self.follows()
                else torch.nn.functional.pad(nominal, (0, 3))
            )
            return Placement(pos, quat, nominal, mount, None)
        drawn = (2 * tick.uniform(*self.errors.shape[1:]) - 1) * self.bounds
        shift, angles, drift = tick.ledger.update(self.errors, tick.reset, drawn).unbind(2)
        turn = rotations.from_rpy(angles)
        true = [nominal[..., :3] + shift, rotations.multiply(nominal[..., 3:], turn), drift[:, :1].expand_as(shift)]
        return Placement(pos, quat, nominal, torch.cat(true, -1), turn)

    def _body_poses(self, poses: Poses, envs: int) -> tuple[Tensor, Tensor]:
        if all(self.static) or poses.pos is None or poses.quat is None:
            pos, quat = self._rest()
            return pos.expand(envs, -1, -1), quat.expand(envs, -1, -1)
        if len(self.ids) == 1:
            return poses.pos.narrow(1, self.ids[0], 1), poses.quat.narrow(1, self.ids[0], 1)
        pos, quat = poses.pos.index_select(1, self.bodies), poses.quat.index_select(1, self.bodies)
        if not any(self.static):
            return pos, quat
        rest_pos, rest_quat = self._rest()
        return torch.where(self.is_static, rest_pos, pos), torch.where(self.is_static, rest_quat, quat)

    def _rest(self) -> tuple[Tensor, Tensor]:
        """Where the static bodies are in each environment."""
        world = self._world[0]
        if not is_followed(world, "body") and not is_followed(world, "origin"):
            return self.rest_pos, self.rest_quat
        described = torch.cat([self.rest_pos, self.rest_quat], -1).unbind(1)
        poses = [
            followed(world, "origin" if kind == "origin" else "body", body, pose)
            for (kind, _), body, pose in zip(self.frames, self.ids, described, strict=True)
        ]
        stacked = torch.stack(torch.broadcast_tensors(*poses), 1)
        return stacked[..., :3], stacked[..., 3:]
