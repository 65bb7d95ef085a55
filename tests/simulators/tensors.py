"""Newton, whose `body_q` is flat and xyzw, has no world body, and lives in two states that swap."""

import copy
import re

import mujoco
import newton
import numpy as np
import warp as wp

import torchray
from torchray.backends import conformance

# Newton's parser takes no mesh that is written in the MJCF.
MESHES = r'<asset>.*</asset>|<geom name="rock"[^>]*>'
POSES_ALONE = "pose tensors carry no sizes, meshes or sites; mirror them with `scene.set_geom` and a `Mount`'s tensors"


def replicated(xml, origins):
    """A model with a world at each origin, and the names of one world's bodies."""
    one, many = newton.ModelBuilder(), newton.ModelBuilder()
    one.add_mjcf(xml)
    for origin in origins:
        many.add_world(one, xform=wp.transform(wp.vec3(*origin), wp.quat_identity()))
    return many.finalize(device="cpu"), [label.rpartition("/")[2] for label in one.body_label]


class Engine(conformance.Simulator):
    def __init__(self, num_envs, *, origins=None, world=conformance.WORLD):
        self.origins = np.zeros((num_envs, 3)) if origins is None else origins
        self.model, self.names = replicated(re.sub(MESHES, "", world, flags=re.DOTALL), self.origins)
        self.state, self.spare = self.model.state(), self.model.state()
        self.solver, self.collisions = newton.solvers.SolverXPBD(self.model), newton.CollisionPipeline(self.model)
        self.contacts = self.collisions.contacts()
        self.backend = torchray.backends.create(
            "tensors",
            scene=torchray.Scene.from_mujoco(mujoco.MjModel.from_xml_string(world)),
            source=self.body_q,
            bodies=self.names,
            quat_order="xyzw",
            origins=origins,
        )

    def body_q(self):
        return wp.to_torch(self.state.body_q)

    def step(self):
        self.state.clear_forces()
        self.collisions.collide(self.state, self.contacts)
        self.solver.step(self.state, self.spare, None, self.contacts, conformance.TIMESTEP)
        self.state, self.spare = self.spare, self.state

    def row(self, env, body):
        return env * len(self.names) + self.names.index(body)

    def place(self, env, body, pos, *, quat=(1, 0, 0, 0), spin=0.0):
        row = self.row(env, body)
        self.state.body_q.numpy()[row] = np.r_[self.origins[env] + pos, np.roll(quat, -1)]
        self.state.body_qd.numpy()[row] = np.r_[0, 0, 0, 0, 0, spin]

    def height(self, env, body):
        # This solver's coordinates are the bodies' poses.
        return self.state.body_q.numpy()[self.row(env, body), 2] - self.origins[env, 2]

    def resize(self, *_):
        raise NotImplementedError(POSES_ALONE)

    swap_mesh = move_site = resize

    def move_body(self, env, body, pos):
        self.place(env, body, pos)

    def copied(self):
        states = self.model.state(), self.model.state()
        states[0].assign(self.state)
        shared = {id(part): part for part in (self.model, self.solver, self.collisions, self.contacts)}
        return copy.deepcopy(self, shared | {id(self.state): states[0], id(self.spare): states[1]})
