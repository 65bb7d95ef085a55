"""MuJoCo does the physics. Rays see only a file of the floor and the wall, in millimetres and y up, and two proxies."""

import copy
import tempfile
from pathlib import Path

import mujoco
import numpy as np
import torch
import trimesh

import torchray
from tests.helpers import CUBE_FACES, CUBE_VERTICES
from tests.simulators import mujoco as plain
from torchray.backends import conformance

DECLARED = "a map and its proxies stay as they were declared"
PROXIES = [
    {"body": "block", "shape": "box", "size": [conformance.BLOCK_HALF, 0.5, conformance.BLOCK_HALF]},
    {"body": "probe", "shape": "sphere", "size": conformance.RADIUS},
]


def write_map(file):
    model, scene = mujoco.MjModel.from_xml_string(conformance.WORLD), trimesh.Scene()
    for geom in map(model.geom, ("floor", "wall")):
        x, y, z = (1000 * (CUBE_VERTICES * geom.size + geom.pos)).T
        scene.add_geometry(trimesh.Trimesh(np.c_[x, z, -y], CUBE_FACES))
    scene.export(file)


def shifted(origin):
    spec = mujoco.MjSpec.from_string(conformance.WORLD)
    for part in (*spec.worldbody.geoms, *spec.worldbody.bodies):
        part.pos += origin
    return spec.compile()


class Engine(plain.Engine):
    def __init__(self, num_envs, *, origins=None, world=conformance.WORLD):
        if world != conformance.WORLD:
            raise NotImplementedError(DECLARED)
        self.origins = np.zeros((num_envs, 3)) if origins is None else origins
        self.datas = [mujoco.MjData(shifted(origin)) for origin in self.origins]
        with tempfile.TemporaryDirectory() as folder:
            write_map(Path(folder, "map.glb"))
            self.backend = torchray.backends.create(
                "static_map",
                map=Path(folder, "map.glb"),
                scale=0.001,
                up="y",
                proxies=PROXIES,
                source=self.coordinates,
                bodies=["block", "probe"],
                quat_order="wxyz",
                origins=origins,
            )

    def coordinates(self):
        """Both bodies are free, so these are their poses."""
        return torch.from_numpy(np.array([data.qpos.reshape(2, 7) for data in self.datas]))

    def copied(self):
        return copy.deepcopy(self)

    def place(self, env, body, pos, **motion):
        super().place(env, body, self.origins[env] + pos, **motion)

    def height(self, env, body):
        return super().height(env, body) - self.origins[env, 2]

    def resize(self, env, geom, size):
        raise NotImplementedError(DECLARED)
