import copy

import mujoco
import numpy as np

import torchray
from torchray.backends import conformance

NO_ORIGINS = "each environment is a world of its own, with no origin"


def free_state(pos, quat, spin):
    """A free joint's qpos and qvel."""
    return np.r_[pos, quat], np.r_[0, 0, 0, 0, 0, spin]


def addresses(model, body):
    joint = model.joint(model.body(body).jntadr[0])
    return slice(joint.qposadr[0], joint.qposadr[0] + 7), slice(joint.dofadr[0], joint.dofadr[0] + 6)


class Engine(conformance.Simulator):
    def __init__(self, num_envs, *, origins=None, world=conformance.WORLD):
        if origins is not None:
            raise NotImplementedError(NO_ORIGINS)
        self.datas = [mujoco.MjData(mujoco.MjModel.from_xml_string(world)) for _ in range(num_envs)]
        self.backend = torchray.backends.create("mujoco", data=self.datas)

    def step(self):
        for data in self.datas:
            mujoco.mj_step(data.model, data)

    def place(self, env, body, pos, *, quat=(1, 0, 0, 0), spin=0.0):
        data = self.datas[env]
        qpos, qvel = addresses(data.model, body)
        data.qpos[qpos], data.qvel[qvel] = free_state(pos, quat, spin)

    def height(self, env, body):
        return self.datas[env].qpos[addresses(self.datas[env].model, body)[0]][2]

    def resize(self, env, geom, size):
        self.datas[env].model.geom(geom).size = size

    def move_body(self, env, body, pos):
        self.datas[env].model.body(body).pos = pos

    def swap_mesh(self, env, geom, mesh):
        model = self.datas[env].model
        model.geom(geom).dataid = model.mesh(mesh).id

    def move_site(self, env, site, pos):
        self.datas[env].model.site(site).pos = pos

    def copied(self):
        return copy.deepcopy(self)
