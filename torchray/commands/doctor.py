"""`torchray doctor`: versions, capabilities, and a check of the kernels on this machine."""

import platform
from importlib import metadata

import numpy as np
import torch
from tensordict import TensorDict

from torchray import ops
from torchray.errors import TorchrayError
from torchray.scene import HeightField, Mesh, Scene
from torchray.sensors.raycast import RayCast
from torchray.world.support import capabilities

PACKAGES = ("torchray-sim", "torch", "tensordict", "numpy", "warp-lang", "triton", "mujoco")
ENVS, RAYS = 4, 5000
TOLERANCE = 1e-3
REQUIRED_AGREEMENT = 0.9999


def run() -> bool:
    """Whether every device's kernel ran, and agreed with the reference."""
    print(f"Python {platform.python_version()} on {platform.platform()}")
    for package in PACKAGES:
        print(
            f"  {package:13} {next((found.version for found in metadata.distributions(name=package)), 'not installed')}"
        )
    scene, state = _trial()
    expected, healthy = _cast(scene, state, "cpu", "reference"), True
    for device in ("cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))):
        threads = f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
        print(f"\n{device}: {threads if device == 'cpu' else torch.cuda.get_device_name(device)}")
        print(capabilities(scene, device=device), flush=True)
        try:
            share = agreement(_cast(scene, state, device, "auto"), expected)
        except TorchrayError as error:
            share = 0.0
            print(error)
        verdict = "ok" if share >= REQUIRED_AGREEMENT else "FAILED"
        print(f"{verdict}: {share:.3%} of {ENVS * RAYS:,} rays at every kind of shape agree with the float64 reference")
        healthy &= share >= REQUIRED_AGREEMENT
    return healthy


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
