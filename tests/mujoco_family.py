"""The four backends of MuJoCo's family behind one face, for tests that edit their arrays."""

import copy

import mujoco
import numpy as np
import pytest

import torchray

APPROXIMATE = ["raycast.native_geometry", "raycast.rigid_mesh", "raycast.hfield"]


class Plain:
    def __init__(self, model, envs):
        self.datas = [mujoco.MjData(copy.copy(model)) for _ in range(envs)]
        self.parts = {"data": self.datas}

    def write(self, name, env, values):
        """Returns the environments that now have these values, or None if there is no such field."""
        data = self.datas[env]
        array = getattr(data.model, name, getattr(data, name, None))
        if array is None:
            return None
        array[:] = np.reshape(values, array.shape)
        return [env]

    def step(self):
        for data in self.datas:
            mujoco.mj_step(data.model, data)

    def qpos(self):
        return [data.qpos for data in self.datas]


class Batch:
    def __init__(self, model, envs):
        mjbatch = pytest.importorskip("mjbatch", reason="mjbatch is not installed")
        self.batch = mjbatch.Batch(model, envs, num_threads=1)
        self.parts, self.step = {"batch": self.batch}, self.batch.step

    def write(self, name, env, values):
        array = self.batch.expand(name) if hasattr(self.batch.model, name) else self.batch.bind(name)
        array[env] = np.reshape(values, array.shape[1:])
        return [env]

    def qpos(self):
        return self.batch.bind("qpos")


class Warp:
    def __init__(self, model, envs):
        self.mjw = pytest.importorskip("mujoco_warp", reason="mujoco-warp is not installed")
        self.wp, self.envs = pytest.importorskip("warp"), envs
        self.model, self.data = self.mjw.put_model(model), self.mjw.make_data(model, nworld=envs)
        self.parts = {"mj_model": model, "model": self.model, "data": self.data}

    def write(self, name, env, values):
        """As frameworks do, it replaces an array to give it a row per world."""
        array = getattr(self.model, name, getattr(self.data, name, None))
        if array is None:
            return None
        if array.ndim == 1:
            array.numpy()[:] = np.reshape(values, array.numpy().shape)
            return list(range(self.envs))
        self.expand(name)[env] = np.reshape(values, array.numpy().shape[1:])
        return [env]

    def expand(self, name):
        owner = self.model if hasattr(self.model, name) else self.data
        if len(array := getattr(owner, name)) < self.envs:
            setattr(owner, name, self.wp.array(array.numpy().repeat(self.envs, 0), dtype=array.dtype))
        return getattr(owner, name).numpy()

    def step(self):
        self.mjw.step(self.model, self.data)

    def qpos(self):
        return self.data.qpos.numpy()


def simulate(backend, model, envs=3):
    simulator = {"mujoco": Plain, "mjbatch": Batch}.get(backend, Warp)(model, envs)
    simulator.create = lambda **options: torchray.backends.create(backend, **simulator.parts, **options)
    return simulator
