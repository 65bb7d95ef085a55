"""Carts that roll towards a wall in MuJoCo, for the tests of learning frameworks."""

import mujoco
import numpy as np

import torchray
from tests.helpers import mj_rays, model_of, wall

WORLD = f"""{wall(4)}<geom type="sphere" size="1" pos="3 2 0"/>
<body name="cart"><joint name="x" type="slide" axis="1 0 0"/>
<inertial pos="0 0 0" mass="1" diaginertia="1 1 1"/></body>"""
REST = '<option timestep="0.05"/><actuator><motor joint="x" ctrlrange="-1 1"/></actuator>'
AZIMUTHS, REACH = np.radians([0, 35, -20, 180]), 10.0


class Carts:
    """Cart i's episodes last `lengths[i]` steps. `episodes[i]` holds what mj_ray sees at each moment of each."""

    def __init__(self, lengths, seed=0):
        self.model, self.lengths, self.random = model_of(WORLD, REST), np.array(lengths), np.random.default_rng(seed)
        self.datas, self.episodes = [mujoco.MjData(self.model) for _ in lengths], [[] for _ in lengths]
        self.ages = np.zeros(len(lengths), int)

    def restart(self, rows):
        for row in np.flatnonzero(rows):
            self.datas[row].qpos, self.datas[row].qvel = self.random.uniform([-1, 0.5], [0, 1.5])
            self.ages[row] = 0
            self.episodes[row].append([self._seen(row)])

    def step(self, forces, rows=True):
        """Returns which episodes are over."""
        for row in np.flatnonzero(np.broadcast_to(rows, len(self.datas))):
            self.datas[row].ctrl = float(forces[row])
            mujoco.mj_step(self.model, self.datas[row])
            self.ages[row] += 1
            self.episodes[row][-1].append(self._seen(row))
        return self.ages >= self.lengths

    @property
    def x(self):
        return np.array([data.qpos for data in self.datas], np.float32)

    def _seen(self, row):
        # On an MjData of its own, so that the backend still meets stale kinematics.
        data = mujoco.MjData(self.model)
        mujoco.mj_forward(self.model, data)
        directions = np.c_[np.cos(AZIMUTHS), np.sin(AZIMUTHS), 0 * AZIMUTHS]
        return mj_rays(self.model, data, [self.datas[row].qpos[0], 0, 0], directions, max_distance=REACH)[0]

    def history(self, frames, period=1):
        """[carts, frames, rays], oldest first."""
        return np.array([stacked(episodes[-1], frames, period) for episodes in self.episodes])


def stacked(moments, frames, period=1):
    taken = moments[::period]
    return ([taken[0]] * frames + taken)[-frames:]


def lidar(scene, **options):
    beams = torchray.patterns.Beams(azimuth=[AZIMUTHS], elevation=[0 * AZIMUTHS])
    return torchray.Lidar(scene, torchray.Mount("cart"), beams, max_distance=REACH, **options)
