import mjbatch
import mujoco

import torchray
from tests.simulators.mujoco import NO_ORIGINS, addresses, free_state
from torchray.backends import conformance


class Engine(conformance.Simulator):
    def __init__(self, num_envs, *, origins=None, world=conformance.WORLD):
        if origins is not None:
            raise NotImplementedError(NO_ORIGINS)
        self.model = mujoco.MjModel.from_xml_string(world)
        self.batch = mjbatch.Batch(self.model, num_envs, num_threads=1)
        self.backend = torchray.backends.create("mjbatch", batch=self.batch)

    def step(self):
        self.batch.step()

    def place(self, env, body, pos, *, quat=(1, 0, 0, 0), spin=0.0):
        qpos, qvel = addresses(self.model, body)
        self.batch.bind("qpos")[env, qpos], self.batch.bind("qvel")[env, qvel] = free_state(pos, quat, spin)

    def height(self, env, body):
        return self.batch.bind("qpos")[env, addresses(self.model, body)[0]][2]

    def resize(self, env, geom, size):
        self.batch.expand("geom_size")[env, self.model.geom(geom).id] = size

    def move_body(self, env, body, pos):
        self.batch.expand("body_pos")[env, self.model.body(body).id] = pos

    def swap_mesh(self, env, geom, mesh):
        self.batch.expand("geom_dataid")[env, self.model.geom(geom).id] = self.model.mesh(mesh).id

    def move_site(self, env, site, pos):
        self.batch.expand("site_pos")[env, self.model.site(site).id] = pos

    def copied(self):
        raise NotImplementedError("the engine cannot be copied")
