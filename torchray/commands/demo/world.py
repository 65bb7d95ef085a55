"""A robot in a batch of MuJoCo simulations, on three lanes of terrain: stairs, a height field and a mesh."""

from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np
import torch
from tensordict import TensorDict

from torchray.checks import Array
from torchray.commands.demo.files import SCENE_PREFIX, Sources, add_scene
from torchray.commands.demo.robot import quadruped, rounded_box
from torchray.scene import Scene
from torchray.scene.description import KINDS
from torchray.scene.model_files import is_urdf, load_spec
from torchray.scene.mujoco_model import compile_model

GEOM = mujoco.mjtGeom
LANES = ("stairs", "height field", "mesh")
LANE_WIDTH = 4.0
# How far ahead of the robots the terrain starts.
RUN_UP = 0.7
# What MuJoCo's viewer shows at first. Robots keep their collision shapes in group 3.
DRAWN_GROUPS = (0, 1, 2)


def drawn_groups(scene: Scene) -> tuple[int, ...]:
    groups = scene.group.unique().tolist()
    return DRAWN_GROUPS if not groups or set(groups) & set(DRAWN_GROUPS) else tuple(groups)


def uncastable(scene: Scene) -> list[int]:
    return [geom for geom in scene.selected.nonzero()[:, 0].tolist() if scene.kind[geom] not in KINDS]


def lowest_point(model: Any, data: Any) -> float:
    """Of the boxes around all geoms but planes, or infinity."""
    upward, (centre, half) = data.geom_xmat[:, 6:], np.split(model.geom_aabb, 2, axis=1)
    lows = data.geom_xpos[:, 2] + (upward * centre - np.abs(upward) * half).sum(1)
    return float(np.min(lows[model.geom_type != GEOM.mjGEOM_PLANE.value], initial=np.inf))


def state_of(datas: Sequence[Any]) -> TensorDict:
    pos, quat = (np.array([getattr(data, name) for data in datas], np.float32) for name in ("xpos", "xquat"))
    return TensorDict(body_pos=torch.from_numpy(pos), body_quat=torch.from_numpy(quat), batch_size=[len(datas)])


def robot_spec(sources: Sources) -> Any:
    """The user's model, or else the built-in robot, in the user's scene. A robot alone stands on the floor."""
    file = sources.model
    if file is None or sources.is_for_mujoco:
        spec, is_robot = quadruped() if file is None else load_spec(file, sources.folders or ()), is_urdf(file)
    else:
        spec, scene = mujoco.MjSpec(), sources.read(file)
        add_scene(spec, scene)
        is_robot = not scene.static.any()
    if is_robot:
        set_free(spec)
    if sources.scene is not None:
        if spec.compiler.discardvisual:  # it is for the model alone, and would take all of the scene
            for geom in [geom for geom in spec.geoms if not geom.contype and not geom.conaffinity]:
                spec.delete(geom)
            spec.compiler.discardvisual = False
        # On a last body, so that the model's ids stay.
        add_scene(spec, sources.read(sources.scene), SCENE_PREFIX, spec.worldbody.add_body())
    return spec


def set_free(spec: Any) -> None:
    """Keep a URDF's fixed links, and stand its base on the floor with a free joint."""
    spec.compiler.fusestatic = False
    model = compile_model(spec)
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    for base in spec.worldbody.bodies:
        if not base.joints:
            base.add_freejoint()
        if base.joints[0].type == mujoco.mjtJoint.mjJNT_FREE:
            base.pos[2] -= min(lowest_point(model, data), 0)


def add_geom(body: Any, **attributes: Any) -> None:
    """One that is solid and visible, whatever the model's own defaults are."""
    plain = {"group": 0, "rgba": [0.5, 0.5, 0.5, 1], "material": "", "meshname": "", "contype": 1, "conaffinity": 1}
    body.add_geom(**plain | {"pos": [0, 0, 0], "quat": [1, 0, 0, 0], "fromto": [np.nan] * 6} | attributes)


def add_terrain(spec: Any, rng: np.random.Generator) -> None:
    world = spec.worldbody
    if not any(geom.type == GEOM.mjGEOM_PLANE for geom in world.geoms):
        add_geom(world, type=GEOM.mjGEOM_PLANE, size=[0, 0, 1])
    for step in range(8):
        top = 0.06 * (step + 1)
        add_geom(world, type=GEOM.mjGEOM_BOX, size=[0.15, 1.2, top / 2], pos=[RUN_UP + 0.15 + 0.3 * step, 0, top / 2])
    x, y = np.meshgrid(np.linspace(0, 3, 31), np.linspace(0, 3, 31))
    hills = np.minimum(x, 1) * (1.2 + np.sin(4 * x) * np.cos(5 * y)) + rng.uniform(0, 0.1, x.shape)
    spec.add_hfield(name="torchray_hills", nrow=31, ncol=31, size=[1.5, 1.5, 0.3, 0.1], userdata=hills.ravel())
    add_geom(world, type=GEOM.mjGEOM_HFIELD, hfieldname="torchray_hills", pos=[RUN_UP + 1.5, LANE_WIDTH, 0.001])
    vertices, faces = rounded_box((0.22, 0.16, 0.12), 12)
    spec.add_mesh(name="torchray_rock", uservert=vertices.ravel(), userface=faces.ravel())
    for ahead, aside in rng.uniform([0.3, -1.2], [2.5, 1.2], (14, 2)):
        pos = [RUN_UP + ahead, 2 * LANE_WIDTH + aside, 0.02]
        add_geom(world, type=GEOM.mjGEOM_MESH, meshname="torchray_rock", pos=pos, quat=rng.normal(size=4))


class Simulations:
    """Steps one MjData per environment, and restarts those whose body has fallen."""

    CONTROL_PERIOD = 0.02

    def __init__(self, model: Any, body: int, envs: int, rng: np.random.Generator, lanes: int) -> None:
        self.model, self.body, self.rng, self.lanes = model, body, rng, lanes
        self.datas = [mujoco.MjData(model) for _ in range(envs)]
        root = model.body_rootid[body]
        floats = model.body_jntnum[root] and model.jnt_type[model.body_jntadr[root]] == mujoco.mjtJoint.mjJNT_FREE
        self.root_qpos = model.jnt_qposadr[model.body_jntadr[root]] if floats else None
        for env in range(envs):
            self._restart(env)
        self.start_height = self.datas[0].xpos[body, 2]
        self.restarted = np.ones(envs, bool)

    def _restart(self, env: int) -> None:
        data = self.datas[env]
        mujoco.mj_resetData(self.model, data)
        if self.root_qpos is not None:
            place = self.rng.uniform([-0.1, -0.5], [0.2, 0.5]) + np.array([0, LANE_WIDTH * (env % self.lanes)])
            data.qpos[self.root_qpos : self.root_qpos + 2] = place
        mujoco.mj_kinematics(self.model, data)

    def step(self, controls: Array) -> None:
        for env, data in enumerate(self.datas):
            data.ctrl[:] = controls[env]
            mujoco.mj_step(self.model, data, max(round(self.CONTROL_PERIOD / self.model.opt.timestep), 1))
            # mj_step leaves the poses of the step before.
            mujoco.mj_kinematics(self.model, data)
            self.restarted[env] = self.root_qpos is not None and data.xpos[self.body, 2] < 0.6 * self.start_height
            if self.restarted[env]:
                self._restart(env)

    def state(self) -> TensorDict:
        return state_of(self.datas).set("reset", torch.tensor(self.restarted))
