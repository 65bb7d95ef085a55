"""`torchray doctor`: versions, capabilities, and a check of the kernels on this machine."""

import os
import platform
import shutil
import subprocess
import sysconfig
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from torchray import nn, ops
from torchray.errors import TorchrayError
from torchray.kernels import kernel_for
from torchray.pipeline.pipeline import Pipeline
from torchray.runtime.graphs import capture
from torchray.scene import HeightField, Mesh, Scene
from torchray.sensors.camera import DepthCamera
from torchray.sensors.lens import Pinhole
from torchray.sensors.mount import Mount
from torchray.sensors.raycast import RayCast
from torchray.world.support import capabilities

PACKAGES = ("torchray-sim", "torch", "tensordict", "numpy", "warp-lang", "triton", "mujoco")
ENVS, RAYS = 4, 5000
TOLERANCE = 1e-3
REQUIRED_AGREEMENT = 0.9999
# A camera makes its rays in float32, which shows at a few silhouettes.
STEP_AGREEMENT = 0.999


def run() -> bool:
    """Whether every device's kernel ran, and agreed with the reference."""
    print(f"Python {platform.python_version()} on {platform.platform()}")
    for package in PACKAGES:
        print(
            f"  {package:13} {next((found.version for found in metadata.distributions(name=package)), 'not installed')}"
        )
    devices = "cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))
    verdicts = [check(device) for device in devices]
    return all(verdicts)


def check(device: str, kernel: str = "auto") -> bool:
    threads = f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    print(f"\n{device}: {threads if device == 'cpu' else torch.cuda.get_device_name(device)}")
    scene, state = _trial()
    print(capabilities(scene, device=device, kernel=kernel), flush=True)
    if kernel_for(kernel, torch.device(device).type) == "triton" and (missing := missing_tools()):
        print(f"FAILED: Triton builds its launcher with a C compiler and Python's headers. {' '.join(missing)}")
        return False
    try:
        expected = _cast(scene, state, "cpu", "reference")
        share = agreement(_cast(scene, state, device, kernel), expected)
        verdict = "ok" if share >= REQUIRED_AGREEMENT else "FAILED"
        print(f"{verdict}: {share:.3%} of {ENVS * RAYS:,} rays at every kind of shape agree with the float64 reference")
        return _check_step(*_trial(), device, kernel) and share >= REQUIRED_AGREEMENT
    except (TorchrayError, RuntimeError, subprocess.CalledProcessError) as error:
        print(f"FAILED: {error}")
        return False


def missing_tools() -> list[str]:
    """Where Triton looks for them."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    # Debian's default scheme names a folder that does not have the headers.
    headers = Path(sysconfig.get_paths("posix_prefix")["include"], "Python.h")
    missing = []
    if not any(map(shutil.which, compilers)):
        missing.append(f"There is no {' or '.join(compilers)}: install one (apt install gcc), or name it in CC.")
    if not headers.exists():
        missing.append(f"There is no {headers}: install it (apt install python{sysconfig.get_python_version()}-dev).")
    return missing


def _check_step(scene: Scene, state: TensorDict, device: str, kernel: str) -> bool:
    """A camera with stages, on CUDA as one graph, against the reference's readings."""

    def pipeline(kernel: str) -> Pipeline:
        lens, mount = Pinhole.from_fov(width=32, height=18, horizontal_deg=90), Mount(0, pos=(-5, 0, 2))
        camera = DepthCamera(scene, mount, lens, max_distance=10, kernel=kernel)
        return Pipeline(camera, nn.Normalize(0, 10), nn.History(2), num_envs=ENVS)

    states = [state.select("body_pos", "body_quat") + by for by in (0.0, 0.1)]
    reference = pipeline("reference").cpu()
    expected = [reference(one.copy())["depth"] for one in states][-1]
    step: Any = pipeline(kernel).to(device)
    states = [one.to(device) for one in states]
    if device != "cpu":
        step = capture(step, states[0])
    found = [step(one.copy())["depth"].cpu() for one in states][-1]
    share = float(((found - expected).abs() <= TOLERANCE).float().mean())
    verdict, way = "ok" if share >= STEP_AGREEMENT else "FAILED", "" if device == "cpu" else " in a CUDA graph"
    print(f"{verdict}: {share:.1%} of the pixels of a camera's history{way} agree with it")
    return share >= STEP_AGREEMENT


def agreement(hits: TensorDict, expected: TensorDict) -> float:
    same = ((hits["distance"] - expected["distance"]).abs() <= TOLERANCE) & (hits["geom_id"] == expected["geom_id"])
    return float((same & ((hits["normal"] - expected["normal"]).abs().amax(-1) <= 10 * TOLERANCE)).float().mean())


def _trial() -> tuple[Scene, TensorDict]:
    """Each kind of shape, once static and once moving."""
    rng = np.random.default_rng(0)
    mesh = Mesh(
        (rng.normal(0, 0.5, (100, 1, 3)) + rng.normal(0, 0.2, (100, 3, 3))).reshape(-1, 3),
        np.arange(300).reshape(-1, 3),
    )
    shapes: list[str | Mesh | HeightField] = ["plane", "sphere", "capsule", "ellipsoid", "cylinder", "box", mesh]
    shapes = 2 * [*shapes, HeightField(rng.uniform(0, 0.5, (7, 8)), half_size=(1, 1))]
    n = len(shapes)
    size, pos, quat = rng.uniform(0.3, 0.9, (n, 3)), rng.uniform(-2, 2, (n, 3)), rng.normal(size=(n, 4))
    scene = Scene.from_arrays(shapes, size=size, pos=pos, quat=quat, body=np.arange(n) // (n // 2))
    sizes = {"body_pos": (2, 3), "body_quat": (2, 4), "origins": (RAYS, 3), "directions": (RAYS, 3)}
    state = {name: torch.from_numpy(rng.normal(size=(ENVS, *shape))).float() for name, shape in sizes.items()}
    return scene.with_variables(num_envs=ENVS, geoms=[1], heights=[7]), TensorDict(state, batch_size=[ENVS])


def _cast(scene: Scene, state: TensorDict, device: str, kernel: str) -> TensorDict:
    cast = RayCast(scene, max_distance=10, outputs=ops.OUTPUTS, kernel=kernel).to(device)
    hits: TensorDict = cast(state.copy().to(device)).cpu()
    return hits
