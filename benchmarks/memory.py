"""Memory over many steps, and what one step allocates."""

import argparse
import sys
from pathlib import Path

import torch

import torchray
from benchmarks import casters, options, workloads
from benchmarks.pipeline import parkour_stages
from torchray.commands.bench import timing

# The allocator's own drift.
FLAT_WITHIN = 2 * 2**20


def stepper(w: workloads.Workload, scene: torchray.Scene, frames: int, device: str, arena: bool = False):
    envs, stages = len(w.qpos), (*parkour_stages()[:-1], torchray.nn.History(frames, stride=5, delay=1))
    producer = torchray.Pipeline(casters.sensor_of(w, scene), *stages, num_envs=envs)
    producer = torchray.Arena({"proprio": 48, "depth": producer}, num_envs=envs) if arena else producer
    ring, state = torchray.FrameRing(producer.to(device)), casters.state_of(w, device).select("body_pos", "body_quat")

    def step() -> None:
        with torch.inference_mode():
            ring.produce(state.set("reset", torch.rand(envs, device=device) < 0.01)).release()

    step()
    return step


def resident(field: str = "VmRSS") -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def in_use(device: str) -> int:
    return torch.cuda.memory_allocated() if device == "cuda" else resident()


def peak_of_a_step(step, device: str) -> tuple[int, int]:
    """The most bytes that a step holds at once, and its largest allocation."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events = sorted(
        (event for event in events if event.device_type().name.lower() == device), key=lambda event: event.start_ns()
    )
    sizes = torch.tensor([event.nbytes() for event in events])
    return int(sizes.cumsum(0).max()), int(sizes.max())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    options.add_g1(parser)
    parser.add_argument("--envs", type=options.count, default=32)
    parser.add_argument("--steps", type=options.count, default=10_000)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    args = parser.parse_args()
    print(timing.machine(args.device), flush=True)
    w = workloads.load("parkour_depth", args.envs, g1=args.g1)
    scene = casters.scene_of(w)

    step, readings = stepper(w, scene, 8, args.device, arena=True), []
    for tenth in range(1, 11):
        for _ in range(args.steps // 10):
            step()
        readings.append(in_use(args.device))
        print(f"after {tenth * (args.steps // 10):6} steps: {readings[-1] / 2**20:.1f} MiB", flush=True)

    floor = scene.select(geoms=[scene.kind.index("plane")])
    for arena in (False, True):
        for label, seen, frames in (
            ("the floor alone", floor, 8),
            ("the whole scene", scene, 8),
            ("the whole scene", scene, 64),
        ):
            peak, largest = peak_of_a_step(stepper(w, seen, frames, args.device, arena), args.device)
            into = "an arena" if arena else "a slot"
            print(f"{label}, {frames:2} frames, into {into}: peak {peak >> 10} KiB, largest {largest >> 10} KiB")
    return int(max(readings) - readings[0] > FLAT_WITHIN)


if __name__ == "__main__":
    sys.exit(main())
