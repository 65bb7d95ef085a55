import mujoco
import mujoco_warp as mjw
import torch
import warp as wp

import torchray
from tests.simulators.mujoco import NO_ORIGINS, addresses, free_state
from torchray.backends import conformance


class Engine(conformance.Simulator):
    NAME = "mujoco_warp"

    def __init__(self, num_envs, *, origins=None):
        if origins is not None:
            raise NotImplementedError(NO_ORIGINS)
        self.mj_model = mujoco.MjModel.from_xml_string(conformance.WORLD)
        self.model = mjw.put_model(self.mj_model, batch_sizes={"geom_size": num_envs})
        self.data = mjw.make_data(self.mj_model, nworld=num_envs)
        self.qpos, self.qvel = wp.to_torch(self.data.qpos), wp.to_torch(self.data.qvel)
        self.backend = torchray.backends.create(self.NAME, mj_model=self.mj_model, model=self.model, data=self.data)

    def step(self):
        mjw.step(self.model, self.data)

    def place(self, env, body, pos, *, quat=(1, 0, 0, 0), spin=0.0):
        qpos, qvel = addresses(self.mj_model, body)
        self.qpos[env, qpos], self.qvel[env, qvel] = map(torch.from_numpy, free_state(pos, quat, spin))

    def height(self, env, body):
        return self.qpos[env, addresses(self.mj_model, body)[0]][2].item()

    def resize(self, env, geom, size):
        wp.to_torch(self.model.geom_size)[env, self.mj_model.geom(geom).id] = torch.tensor(size)
