import motrixsim
import numpy as np

import torchray
from tests.simulators.mujoco import NO_ORIGINS
from torchray.backends import conformance


class Engine(conformance.Simulator):
    def __init__(self, num_envs, *, origins=None):
        if origins is not None:
            raise NotImplementedError(NO_ORIGINS)
        world = motrixsim.msd.from_str(conformance.WORLD)
        self.model = world.build()
        self.data = motrixsim.SceneData(self.model, batch=[num_envs])
        self.backend = torchray.backends.create(
            "motrix", model=self.model, data=self.data, world=world, variable_geoms=["block_geom"]
        )

    def step(self):
        self.model.step(self.data)

    def place(self, env, body, pos, *, quat=(1, 0, 0, 0), spin=0.0):
        placed, dof_pos, dof_vel = self.model.get_body(body), self.data.dof_pos, self.data.dof_vel
        dof_pos[env, placed.get_dof_pos_indices()] = np.r_[pos, np.roll(quat, -1)]
        dof_vel[env, placed.get_dof_vel_indices()] = np.r_[0, 0, 0, 0, 0, spin]
        self.data.set_dof_pos(dof_pos, self.model)
        self.data.set_dof_vel(dof_vel)

    def height(self, env, body):
        return self.data.dof_pos[env, self.model.get_body(body).get_dof_pos_indices()[2]]

    def resize(self, env, geom, size):
        box = self.model.get_geom(geom)
        sizes = box.get_size_override(self.data)
        sizes[env] = size
        box.set_size_override(self.data, sizes)
