"""One job of `benchmarks.gpu`, which gives its settings as JSON, then the job's name and arguments."""

import fcntl
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from tensordict import TensorDict
from triton.testing import do_bench

import torchray
from benchmarks import casters, training, workloads
from benchmarks.gpu import goals, jobs, stand_in_for_warp
from benchmarks.pipeline import parkour_stages
from torchray.commands import doctor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = 1e-3
# A sensor's rays differ from the workload's by a rounding, which shows at a few silhouettes.
REQUIRED_AGREEMENT = 0.999
# Of the range, for a noisy camera on a shaky mount; and the share of its pixels that must be so near.
NOISY_TOLERANCE, NOISY_AGREEMENT = 0.1, 0.5


def planned(**changes: object) -> object:
    from torchray_kernels.triton.plan import DEFAULT, using

    return using(DEFAULT._replace(**changes))


@contextmanager
def on_the_gpu(lock: str, *, alone: bool) -> Iterator[None]:
    """Jobs prepare side by side, and are timed one at a time."""
    with open(lock, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield
        if DEVICE == "cuda":
            torch.cuda.synchronize()


def seconds_of(step: Callable[[], object]) -> float:
    if DEVICE == "cuda":
        # By CUDA events, with the L2 cache emptied before each step, as a simulator would leave it.
        return do_bench(step, warmup=20, rep=100, return_mode="median") / 1e3
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


class Case:
    """A workload's sensor, or a pipeline on the parkour, with MuJoCo's answers for a few environments."""

    def __init__(self, name: str, settings: SimpleNamespace) -> None:
        self.name, self.lock, envs = name, settings.lock, settings.envs
        self.has_stages = name in (goals.PIPELINE, goals.TRAINING)
        w = self.w = workloads.load("parkour_depth" if self.has_stages else name, envs, settings.seed, settings.g1)
        self.checked = np.unique(np.linspace(0, envs - 1, settings.checked_envs).astype(int)).tolist()
        self.expected = np.stack([w.reference(env)[0] for env in self.checked])
        shaky = {"num_envs": envs, "randomize": training.ERRORS} if name == goals.TRAINING else {}
        module, reach = casters.sensor_of(w, kernel="triton", **shaky), w.sensor.max_distance
        if self.has_stages:
            depth = np.nan_to_num(self.expected * w.sensor.cosines, posinf=reach).reshape(-1, 1, *w.sensor.image)
            stages = training.training_stages(reach) if shaky else parkour_stages()
            # All frames of a history that has just begun are the same.
            clean = torch.nn.Sequential(*parkour_stages()[:-1])
            self.expected = depth / reach if shaky else clean(torch.from_numpy(depth).float()).numpy()
            module = torchray.Pipeline(module, *stages, num_envs=envs)
        poses = {key: torch.from_numpy(getattr(w, key)) for key in ("body_pos", "body_quat")}
        with on_the_gpu(self.lock, alone=False):
            module, self.key = module.to(DEVICE), module.out_keys[0]
            self.state = TensorDict(poses, [envs]).set("reset", torch.rand(envs) < training.RESETTING).to(DEVICE)
        self.module = module if settings.no_compile else torch.compile(module, fullgraph=True, dynamic=False)
        self.first_output = None

    @torch.no_grad()
    def trial(self, changes: dict) -> dict:
        with planned(**changes):
            with on_the_gpu(self.lock, alone=False):
                step = torchray.capture(self.module, self.state) if DEVICE == "cuda" else self.module
                restarting = self.state.copy().set("reset", torch.ones_like(self.state["reset"]))
                # Other poses go first, so that an output that is never written cannot be right.
                step(restarting.copy().set("body_pos", self.state["body_pos"] + 0.1))
                result = self.check(step(restarting))
            with on_the_gpu(self.lock, alone=True):
                return result | {"seconds": seconds_of(partial(step, self.state.copy())), "changes": changes}

    def check(self, reading: TensorDict) -> dict:
        """A few environments against mj_ray, and all against the first variant, which they must equal."""
        output, few = reading[self.key], reading[self.checked]
        found = few[self.key].cpu().numpy() if self.has_stages else casters.distance_from(self.w, few)
        noisy = self.name == goals.TRAINING
        tolerance, required = (NOISY_TOLERANCE, NOISY_AGREEMENT) if noisy else (TOLERANCE, REQUIRED_AGREEMENT)
        with np.errstate(invalid="ignore"):
            agreement = float(((found == self.expected) | (np.abs(found - self.expected) <= tolerance)).mean())
        if self.first_output is None:
            self.first_output = output.clone()
        different = int((output != self.first_output).sum())
        right = agreement >= required and different <= output.numel() // 10**6
        return {"agreement": agreement, "different": different, "right": right}


def time_variants(settings: SimpleNamespace, name: str, *variants: str) -> bool:
    case, trials = Case(name, settings), {}
    for variant in ("default", *variants, "combined"):
        changes = goals.combined(trials) if variant == "combined" else goals.VARIANTS.get(variant, {})
        if all(changes != trial["changes"] for trial in trials.values()):
            trials[variant] = case.trial(changes)
            print(jobs.TRIAL + json.dumps([variant, trials[variant]]), flush=True)
    wrong = {variant: trial for variant, trial in trials.items() if not trial["right"]}
    print(f"These disagree with mj_ray or with the default: {wrong}" if wrong else "All agree with mj_ray.")
    return not wrong


def compile_cast(settings: SimpleNamespace, variant: str, *needs: str) -> bool:
    """Into Triton's cache, for the jobs that follow. A ray goes down onto the ground."""
    scene = torchray.Scene.from_arrays(["plane"])
    scene = scene.with_variables(num_envs=2, geoms=[0]) if "variables" in needs else scene
    errors = torchray.Randomization(origin_jitter=1e-6) if "jitter" in needs else None
    outputs, down = ["range", "geom_id"][: 1 + ("ids" in needs)], torchray.patterns.Beams([0.0], [-np.pi / 2])
    options = {"max_distance": 2, "outputs": outputs, "num_envs": 2, "randomize": errors, "kernel": "triton"}
    lidar = torchray.Lidar(scene, torchray.Mount(0, pos=(0, 0, 1)), down, **options).to(DEVICE)
    poses = {"body_pos": torch.zeros(2, 1, 3), "body_quat": torch.eye(4)[0].repeat(2, 1, 1)}
    with planned(**goals.VARIANTS.get(variant, {})):
        ranges = lidar(TensorDict(poses, [2]).to(DEVICE))["range"].flatten().tolist()
    print(f"A ray from a height of 1 reads {ranges}.")
    return np.allclose(ranges, 1, atol=TOLERANCE)


def main(settings: str, job: str, *arguments: str) -> bool:
    stand_in_for_warp()
    if DEVICE == "cpu":
        from tests.ptx import emulator

        emulator.install()
    run = {"compile": compile_cast, "time": time_variants, "doctor": lambda settings: doctor.check(DEVICE, "triton")}
    return run[job](SimpleNamespace(**json.loads(settings)), *arguments)


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
