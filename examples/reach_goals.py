"""PPO learns to avoid obstacles from a LiDAR, and is compared with the same policy whose rays are blanked."""

import argparse
import contextlib
import io
import time
from typing import NamedTuple

import numpy as np
import torch
from learning_curves import draw
from obstacle_course import REACHED, ObstacleCourse
from rsl_rl.runners import OnPolicyRunner

import torchray
from torchray import backends, patterns
from torchray.integrations.rsl_rl import RayObservations

STEPS_PER_ITERATION, REACH = 24, 2.0


class Blank(torch.nn.Module):
    def forward(self, ranges: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(ranges)


def with_lidar(course: ObstacleCourse, *, blanked: bool) -> RayObservations:
    """All that torchray adds."""
    backend = backends.create("mjbatch", batch=course.batch)
    beams = patterns.spinning(elevations_deg=[0], columns=32)
    lidar = torchray.Lidar(
        backend.scene.select(exclude_bodies=["robot"]), torchray.Mount("robot"), beams, max_distance=REACH
    )
    nearness = torchray.nn.Normalize(0, REACH, to=(1, 0))
    rays = torchray.Pipeline(lidar, Blank() if blanked else nearness, num_envs=course.num_envs)
    return RayObservations(course, {"rays": rays}, poses=backend)


def ppo_settings() -> dict:
    network = {"class_name": "MLPModel", "hidden_dims": [64, 64]}
    return {
        "num_steps_per_env": STEPS_PER_ITERATION,
        "obs_groups": {"actor": ["proprio", "rays"], "critic": ["proprio", "rays"]},
        "actor": {**network, "distribution_cfg": {"class_name": "GaussianDistribution", "init_std": 0.7}},
        "critic": {**network},
        "algorithm": {"class_name": "PPO", "gamma": 0.98, "entropy_coef": 0.003, "num_learning_epochs": 4},
    }


class Run(NamedTuple):
    endings: np.ndarray  # of training [steps, envs]
    shares: np.ndarray  # of the test's episodes that reached the goal, crashed and timed out
    cpu_seconds: float
    wall_seconds: float


def train_and_test(seed: int, *, blanked: bool, envs: int, iterations: int, episodes: int) -> Run:
    cpu, wall = time.process_time(), time.perf_counter()
    torch.manual_seed(seed)
    course = ObstacleCourse(envs, seed=seed)
    with contextlib.redirect_stdout(io.StringIO()):  # the runner prints its networks
        runner = OnPolicyRunner(with_lidar(course, blanked=blanked), ppo_settings())
    runner.learn(iterations, init_at_random_ep_len=True)
    unseen = with_lidar(ObstacleCourse(episodes, seed=1_000_000 + seed), blanked=blanked)
    shares = first_endings(runner.get_inference_policy(), unseen)
    return Run(np.array(course.endings), shares, time.process_time() - cpu, time.perf_counter() - wall)


@torch.inference_mode()
def first_endings(policy: torch.nn.Module, env: RayObservations) -> np.ndarray:
    """Only each environment's first episode counts; to count all would favour short ones."""
    observations = env.get_observations()
    for _ in range(env.max_episode_length):
        observations, *_ = env.step(policy(observations))
    endings = np.array(env.endings)
    first = endings[(endings >= 0).argmax(0), np.arange(env.num_envs)]
    return np.bincount(first, minlength=3) / env.num_envs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="each gives a run of either kind")
    parser.add_argument("--iterations", type=int, default=120, help="of PPO")
    parser.add_argument("--envs", type=int, default=256, help="to train in")
    parser.add_argument("--episodes", type=int, default=1000, help="to test each trained policy on")
    parser.add_argument("--threads", type=int, default=1, help="for physics, rays and learning")
    parser.add_argument("--plot", default="reach_goals.png", help="where the curves go")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    sizes = {name: getattr(options, name) for name in ("envs", "iterations", "episodes")}
    curves: dict[str, list[np.ndarray]] = {"LiDAR": [], "blanked": []}
    print("rays     seed  reached  crashed  timed out  CPU s  wall s")
    for seed in options.seeds:
        for name, runs in curves.items():
            run = train_and_test(seed, blanked=name == "blanked", **sizes)
            by_iteration = run.endings.reshape(options.iterations, -1)
            runs.append((by_iteration == REACHED).sum(1) / (by_iteration >= 0).sum(1).clip(min=1))
            reached, crashed, late = run.shares
            times = f"{run.cpu_seconds:6.0f} {run.wall_seconds:7.0f}"
            print(f"{name:8} {seed:4} {reached:8.1%} {crashed:8.1%} {late:10.1%} {times}", flush=True)
    draw(curves, steps_per_point=options.envs * STEPS_PER_ITERATION, path=options.plot)


if __name__ == "__main__":
    main()
