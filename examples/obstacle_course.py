"""An rsl_rl environment in MuJoCo: a robot drives to a goal among obstacles. It knows nothing of rays."""

import mujoco
import numpy as np
import torch
from mjbatch import Batch
from rsl_rl.env import VecEnv
from tensordict import TensorDict

HALF_WIDTH, OBSTACLES, SUBSTEPS = 3.5, 16, 2
TRIP, GOAL_RADIUS, CLEARANCE = 4.5, 0.3, 0.9  # metres; no obstacle's centre is within CLEARANCE of a start or a goal
REACHED, CRASHED, TIMED_OUT = range(3)

SHAPES = ('type="cylinder" size="0.3 0.3"', 'type="box" size="0.45 0.15 0.3"')
WALLS = "".join(
    f'<geom type="box" size="0.1 {HALF_WIDTH} 0.3" pos="{x * (HALF_WIDTH + 0.1)} {y * (HALF_WIDTH + 0.1)} 0" '
    f'euler="0 0 {90 * y}"/>'
    for x, y in ((1, 0), (-1, 0), (0, 1), (0, -1))
)
# The robot slides in a plane. Against drag, it drives along its heading at up to 1.5 m/s and turns at up to 3 rad/s.
WORLD = f"""<mujoco>
  <option timestep="0.05" gravity="0 0 0" integrator="implicitfast"/>
  <worldbody>
    {WALLS}
    {"".join(f'<body mocap="true"><geom {SHAPES[i % 2]}/></body>' for i in range(OBSTACLES))}
    <body name="robot">
      <joint type="slide" axis="1 0 0" damping="5"/>
      <joint type="slide" axis="0 1 0" damping="5"/>
      <joint name="yaw" axis="0 0 1" damping="0.1"/>
      <geom type="sphere" size="0.15" mass="1"/>
      <site name="centre"/>
    </body>
  </worldbody>
  <actuator>
    <motor site="centre" gear="7.5 0 0 0 0 0" ctrlrange="-1 1"/>
    <motor joint="yaw" gear="0.3" ctrlrange="-1 1"/>
  </actuator>
  <sensor><contact body1="robot" data="found"/></sensor>
</mujoco>"""


class ObstacleCourse(VecEnv):
    """Each episode has its own start, goal and obstacles. It ends at the goal, at any contact, or after 10 seconds.

    `endings` has an entry per step: how each environment's episode ended, or -1 where it goes on.
    """

    num_actions, max_episode_length, device = 2, 100, "cpu"

    def __init__(self, num_envs: int, *, seed: int) -> None:
        self.num_envs, self.cfg = num_envs, {"seed": seed}
        self.batch = Batch(mujoco.MjModel.from_xml_string(WORLD), num_envs, num_threads=torch.get_num_threads())
        self.qpos, self.qvel, self.ctrl, self.contacts, self.obstacle_pos, self.obstacle_quat = map(
            self.batch.bind, ("qpos", "qvel", "ctrl", "sensordata", "mocap_pos", "mocap_quat")
        )
        self.goals, self.random = np.zeros((num_envs, 2)), np.random.default_rng(seed)
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long)
        self.endings: list[np.ndarray] = []
        self._restart(np.arange(num_envs))

    def _restart(self, rows: np.ndarray) -> None:
        uniform, count = self.random.uniform, len(rows)
        bearing = uniform(-np.pi, np.pi, count)
        half_trip, middle = TRIP / 2 * np.c_[np.cos(bearing), np.sin(bearing)], uniform(-0.7, 0.7, (count, 2))
        ends = np.stack([middle - half_trip, middle + half_trip], 1)
        places, too_near = np.zeros((count, OBSTACLES, 2)), np.ones((count, OBSTACLES), bool)
        while too_near.any():
            places[too_near] = uniform(-HALF_WIDTH, HALF_WIDTH, (too_near.sum(), 2))
            too_near = (np.linalg.norm(places[:, :, None] - ends[:, None], axis=-1) < CLEARANCE).any(-1)
        half_yaw = uniform(0, np.pi, (count, OBSTACLES))
        self.obstacle_pos[rows, :, :2] = places
        self.obstacle_quat[rows, :, 0], self.obstacle_quat[rows, :, 3] = np.cos(half_yaw), np.sin(half_yaw)
        self.qpos[rows], self.qvel[rows] = np.c_[ends[:, 0], uniform(-np.pi, np.pi, count)], 0
        self.goals[rows], self.episode_length_buf[rows] = ends[:, 1], 0

    def _distance(self) -> np.ndarray:
        return np.linalg.norm(self.goals - self.qpos[:, :2], axis=1)

    def get_observations(self) -> TensorDict:
        """The goal's direction and distance, and the velocity, as the robot sees them."""
        to_robot = np.exp(-1j * self.qpos[:, 2])
        goal, velocity = (xy @ [1, 1j] * to_robot for xy in (self.goals - self.qpos[:, :2], self.qvel[:, :2]))
        bearing = np.angle(goal)
        own = np.c_[
            np.cos(bearing), np.sin(bearing), abs(goal) / TRIP, velocity.real, velocity.imag, self.qvel[:, 2] / 3
        ]
        return TensorDict(proprio=torch.from_numpy(own).float(), batch_size=[self.num_envs])

    def step(self, actions: torch.Tensor) -> tuple[TensorDict, torch.Tensor, torch.Tensor, dict]:
        before = self._distance()
        self.ctrl[:] = actions.detach().numpy()
        crashed = np.zeros(self.num_envs, bool)
        for _ in range(SUBSTEPS):
            self.batch.step()
            crashed |= self.contacts[:, 0] > 0
        self.episode_length_buf += 1
        after, late = self._distance(), self.episode_length_buf.numpy() >= self.max_episode_length
        ending = np.select([crashed, after < GOAL_RADIUS, late], [CRASHED, REACHED, TIMED_OUT], -1)
        rewards = before - after + 3.0 * (ending == REACHED) - 3.0 * (ending == CRASHED)
        self.endings.append(ending)
        self._restart(np.flatnonzero(ending >= 0))
        extras = {"time_outs": torch.from_numpy(ending == TIMED_OUT)}
        return self.get_observations(), torch.from_numpy(rewards).float(), torch.from_numpy(ending >= 0), extras
