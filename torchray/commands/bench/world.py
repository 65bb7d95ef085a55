"""A robot in seeded poses on a terrain, served as a simulator on the host would serve it."""

from typing import Any

import mujoco
import numpy as np

from torchray.backends.host import HostBackend
from torchray.checks import Array
from torchray.commands.bench import terrains
from torchray.commands.demo import robot
from torchray.commands.demo.files import Sources
from torchray.commands.demo.world import drawn_groups, robot_spec, uncastable
from torchray.errors import TorchrayError
from torchray.scene import Scene
from torchray.scene.mujoco_model import compile_model

TERRAINS = {"primitives": terrains.stairs, "mesh": terrains.town, "hfield": terrains.hfield}
JOINT = mujoco.mjtJoint
JOINT_SPREAD = 0.3


class World:
    """`terrain` is one of TERRAINS, or "own" for the model as it is."""

    def __init__(self, sources: Sources, body: str | None, terrain: str, seed: int) -> None:
        spec = robot_spec(sources)
        scene = Scene.from_mujoco(spec)
        if body is None and sources.model is not None:
            names = ", ".join(repr(name) for name in scene.body_names if name)
            raise TorchrayError(f"--model needs --body, the sensor's; the bodies are {names:.2000}")
        self.body, self.seed, groups = scene.body_id(body or robot.TRUNK), seed, drawn_groups(scene)
        self.ground = None
        if terrain != "own":
            own = len(spec.worldbody.geoms)
            self.ground = TERRAINS[terrain](spec, np.random.default_rng(seed))
            for geom in spec.worldbody.geoms[own:]:
                geom.group = groups[0]
        self.model = compile_model(spec)
        scene = Scene.from_mujoco(self.model).select(groups=groups)
        self.root = int(self.model.body_rootid[self.body])
        self.scene = scene.select(exclude_geoms=uncastable(scene), exclude_bodies=[self.body] if self.body else [])

    def poses(self, envs: int) -> tuple[Array, Array]:
        model, data, rng = self.model, mujoco.MjData(self.model), np.random.default_rng(self.seed)
        pos, quat = np.empty((envs, model.nbody, 3)), np.empty((envs, model.nbody, 4))
        for env, qpos in enumerate(self._qpos(envs, rng)):
            data.qpos[:] = qpos
            mujoco.mj_kinematics(model, data)
            pos[env], quat[env] = data.xpos, data.xquat
        return pos, quat

    def _qpos(self, envs: int, rng: np.random.Generator) -> Array:
        model = self.model
        qpos = np.tile(model.qpos0, (envs, 1))
        for joint, at in enumerate(model.jnt_qposadr):
            if model.jnt_type[joint] == JOINT.mjJNT_HINGE.value:
                limits: Any = model.jnt_range[joint] if model.jnt_limited[joint] else (-np.inf, np.inf)
                qpos[:, at] = np.clip(qpos[:, at] + rng.normal(0, JOINT_SPREAD, envs), *limits)
            elif model.jnt_type[joint] == JOINT.mjJNT_FREE.value and model.jnt_bodyid[joint] == self.root:
                half_yaw, (w, x, y, z) = rng.uniform(0, np.pi, envs), model.qpos0[at + 3 : at + 7]
                qpos[:, at + 3 : at + 7] = np.outer(np.cos(half_yaw), (w, x, y, z))
                qpos[:, at + 3 : at + 7] += np.outer(np.sin(half_yaw), (-z, -y, x, w))
                if self.ground is not None:
                    place = rng.uniform(-terrains.INNER_HALF_WIDTH, terrains.INNER_HALF_WIDTH, (2, envs))
                    qpos[:, at : at + 3] += np.c_[place.T, self.ground(*place)]
        return qpos


class StoredPoses(HostBackend):
    """Float64 arrays for all environments, as a batched MuJoCo has. No physics is timed."""

    def __init__(self, world: World, envs: int, device: str) -> None:
        super().__init__(world.scene, num_envs=envs, device=device)
        self._pos, self._quat = world.poses(envs)

    def read_poses(self, bodies: Array, out: Array) -> None:
        out[..., :3], out[..., 3:] = self._pos[:, bodies], self._quat[:, bodies]
