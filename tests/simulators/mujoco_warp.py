import mujoco
import mujoco_warp as mjw
import torch
import warp as wp

import torchray
from tests.simulators.mujoco import NO_ORIGINS, addresses, free_state
from torchray.backends import conformance


class Engine(conformance.Simulator):
    NAME = "mujoco_warp"

    def __init__(self, num_envs, *, origins=None, world=conformance.WORLD):
        if origins is not None:
            raise NotImplementedError(NO_ORIGINS)
        self.mj_model = mujoco.MjModel.from_xml_string(world)
        per_world = dict.fromkeys(("geom_size", "geom_dataid", "body_pos", "site_pos"), num_envs)
        self.model = mjw.put_model(self.mj_model, batch_sizes=per_world)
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

    def move_body(self, env, body, pos):
        # Its physics places static geoms once, so they are moved along by hand.
        body, places = self.mj_model.body(body), wp.to_torch(self.model.body_pos)
        shift = torch.tensor(pos) - places[env, body.id]
        places[env, body.id] += shift
        wp.to_torch(self.data.geom_xpos)[env, self.mj_model.geom_bodyid == body.id] += shift

    def swap_mesh(self, env, geom, mesh):
        wp.to_torch(self.model.geom_dataid)[env, self.mj_model.geom(geom).id] = self.mj_model.mesh(mesh).id

    def move_site(self, env, site, pos):
        wp.to_torch(self.model.site_pos)[env, self.mj_model.site(site).id] = torch.tensor(pos)

    def copied(self):
        raise NotImplementedError("the engine cannot be copied")
