"""A G1 learns to walk on rough terrain in mjlab, with a noisy depth actor and a clean critic from one cast.

It trains in rsl_rl, goes on from the folder's checkpoint if there is one, and writes the file that the robot runs.
"""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import yaml
from mjlab.envs import ManagerBasedRlEnv
from mjlab.managers import ObservationGroupCfg, ObservationTermCfg
from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg

import torchray
from torchray.integrations.mjlab import TorchraySensorCfg, observation, replace_ray_sensors


def make_env(settings: dict[str, Any], envs: int, rows: int | None, device: str) -> RslRlVecEnvWrapper:
    cfg = load_env_cfg(settings["task"])
    cfg.scene.num_envs = envs
    if rows is not None:
        cfg.scene.terrain.terrain_generator.num_rows = rows
    # The camera takes the place of the height scan, which no robot has. The feet's scans serve the rewards.
    for group in ("actor", "critic"):
        del cfg.observations[group].terms["height_scan"]
    cfg.scene.sensors = tuple(sensor for sensor in cfg.scene.sensors if sensor.name != "terrain_scan")
    replace_ray_sensors(cfg)

    def perception(scene: torchray.Scene, num_envs: int) -> torchray.Pipeline:
        return torchray.from_config(settings["perception"], scene, num_envs=num_envs)

    cfg.scene.sensors += (TorchraySensorCfg("head", perception),)
    for group, branch in (("noisy_depth", "actor"), ("clean_depth", "critic")):
        term = ObservationTermCfg(func=observation, params={"sensor_name": "head", "key": branch})
        cfg.observations[group] = ObservationGroupCfg({"depth": term})
    return RslRlVecEnvWrapper(ManagerBasedRlEnv(cfg, device))


def train(env: RslRlVecEnvWrapper, settings: dict[str, Any], folder: Path, iterations: int) -> MjlabOnPolicyRunner:
    pipeline, checkpoint = env.unwrapped.scene["head"].pipeline, folder / "latest.pt"
    runner = MjlabOnPolicyRunner(
        env, asdict(load_rl_cfg(settings["task"])) | settings["runner"], str(folder), env.device
    )
    if checkpoint.exists():
        # This refuses a policy that was trained on another lens, mount or history.
        pipeline.check_spec(runner.load(str(checkpoint), map_location=env.device)["perception"])
        runner.current_learning_iteration += 1
    runner.learn(iterations, init_at_random_ep_len=True)
    runner.save(str(checkpoint), {"perception": pipeline.spec})
    return runner


class Actor(torch.nn.Module):
    """rsl_rl's network takes its groups side by side."""

    def __init__(self, runner: MjlabOnPolicyRunner) -> None:
        super().__init__()
        self.network = runner.alg.get_policy().as_onnx(verbose=False).cpu()

    def forward(self, depth: torch.Tensor, proprio: torch.Tensor) -> torch.Tensor:
        return self.network(torch.cat([proprio, depth.flatten(1)], 1))


def export(runner: MjlabOnPolicyRunner, settings: dict[str, Any], path: Path) -> None:
    robot = runner.env.unwrapped.scene["head"].pipeline.on_robot(**settings["robot"]).cpu()
    robot.save_onnx(path, Actor(runner), inputs={"proprio": runner.env.get_observations()["actor"]})


def main(arguments: list[str] | None = None) -> MjlabOnPolicyRunner:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=Path(__file__).with_suffix(".yaml"))
    parser.add_argument("--folder", type=Path, default=Path("g1_depth"), help="for the logs, checkpoints and ONNX file")
    parser.add_argument("--iterations", type=int, default=3)
    parser.add_argument("--envs", type=int, default=8)
    parser.add_argument("--terrain-rows", type=int, help="by default the task's")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args(arguments)
    settings = yaml.safe_load(options.config.read_text())
    env = make_env(settings, options.envs, options.terrain_rows, options.device)
    runner = train(env, settings, options.folder, options.iterations)
    export(runner, settings, options.folder / "robot.onnx")
    print(f"wrote {options.folder / 'robot.onnx'} after iteration {runner.current_learning_iteration}")
    return runner


if __name__ == "__main__":
    main()
