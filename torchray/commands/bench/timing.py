"""Timing that shares a machine's drift evenly among the things compared."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

# Of the JSON that the benchmarks write.
REPORT_VERSION = 1
PACKAGES = ("torchray-sim", "torch", "tensordict", "warp-lang", "triton", "mujoco")
PEERS = ("mujoco-warp", "uniray", "mujoco-lidar")


def seconds_per_step(
    steps: Mapping[str, Callable[[], object]],
    *,
    device: str = "cpu",
    rounds: int = 7,
    seconds: float = 0.2,
    after_round: Callable[[str], None] = lambda name: None,
) -> dict[str, float]:
    """The steps take turns, each running for `seconds` a round. Returns each one's best round, by its median."""
    wait: Callable[[], None] = torch.cuda.synchronize if device == "cuda" else lambda: None
    best = dict.fromkeys(steps, float("inf"))
    for step in steps.values():
        step()
    for _ in range(rounds):
        for name, step in steps.items():
            times, end = list[float](), time.perf_counter() + seconds
            while not times or time.perf_counter() < end:
                wait()
                start = time.perf_counter()
                step()
                wait()
                times.append(time.perf_counter() - start)
            best[name] = min(best[name], statistics.median(times))
            after_round(name)
    return best


def machine(device: str = "cpu") -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    installed = {dist.name.lower().replace("_", "-"): dist.version for dist in metadata.distributions()}
    return {
        "cpu": next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.processor()),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
        "versions": {name: installed[name] for name in PACKAGES + PEERS if name in installed},
    }
