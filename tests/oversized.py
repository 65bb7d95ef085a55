"""Asks for too much, under a cap on memory and processor time, and prints each refusal: python -m tests.oversized"""

import json
import resource
import tempfile
from pathlib import Path

import mujoco  # noqa: F401 (so that its import is not under the cap)
import numpy as np
import torch
from tensordict import TensorDict

import torchray
from torchray import Mount, Scene, nn, patterns

SPARE_BYTES, SPARE_SECONDS = 2**29, 20
SCENE = Scene.from_arrays(["plane", "box"], size=[None, (1, 1, 1)], body=[0, 1], body_names=["world", "torso"])
LENS = torchray.Pinhole.from_fov(width=64, height=36, horizontal_deg=90)


def repeated(*shape, dtype=float):
    return np.broadcast_to(np.zeros((), dtype), shape)


def camera(**options):
    return torchray.DepthCamera(SCENE, Mount("torso"), LENS, max_distance=2, **options)


def file_of(folder, name, content):
    """`content` is text, or the size of a file that takes no room on the disk."""
    with (path := folder / name).open("w") as stream:
        stream.write(content) if isinstance(content, str) else stream.truncate(content)
    return path


def requests(folder):
    rays = torch.zeros(1, 1, 3).expand(2**16, 2**16, 3)
    field = '<mujoco><asset><hfield name="h" nrow="40000" ncol="40000" size="1 1 1 1"/></asset></mujoco>'
    poses = {"source": torch.zeros(1, 1, 7), "bodies": ["torso"], "quat_order": "wxyz"}
    return {
        "triangles": lambda: torchray.Mesh(np.eye(3), repeated(10**9, 3, dtype=int)),
        "vertices": lambda: torchray.Mesh(repeated(10**9, 3), [(0, 1, 2)]),
        "heights": lambda: torchray.HeightField(repeated(10**5, 10**5), half_size=(1, 1)),
        "heights in a model": lambda: Scene.from_mujoco(file_of(folder, "field.xml", field)),
        "geoms": lambda: Scene.from_arrays(["plane"] * 1_000_001),
        "bodies": lambda: Scene.from_arrays(["plane"], body=[10**12]),
        "environments": lambda: camera(num_envs=10**12),
        "rays of a call": lambda: torchray.RayCast(SCENE.select(geoms=[0]), max_distance=1)(
            TensorDict(origins=rays, directions=rays, batch_size=[2**16])
        ),
        "rays of a sensor with state": lambda: camera(num_envs=10**6),
        "rays of a pipeline": lambda: torchray.Pipeline(camera(), nn.History(2), num_envs=10**6),
        "rays of a tracer": lambda: torchray.Tracer(SCENE, num_envs=10**5, num_rays=10**5, max_distance=1),
        "pixels": lambda: torchray.Pinhole.from_fov(width=10**6, height=10**6, horizontal_deg=90),
        "resized pixels": lambda: nn.Resize(10**6, 10**6),
        "grid": lambda: patterns.grid(size=(1e3, 1e3), resolution=1e-3),
        "rings": lambda: patterns.rings([1], points=10**12),
        "columns": lambda: patterns.vlp16(columns=10**12),
        "scans": lambda: patterns.mid360(frames=10**9),
        "table": lambda: patterns.Beams(repeated(1, 10**5), repeated(10**5, 1)),
        "frames": lambda: nn.History(10**9),
        "history": lambda: torchray.Pipeline(camera(), nn.History(60_000), num_envs=4096),
        "arena": lambda: torchray.Arena({"wide": 10**9, "depth": camera()}, num_envs=4096),
        "slots": lambda: torchray.FrameRing(torchray.Pipeline(camera(), num_envs=1), slots=10**9),
        "hops": lambda: torchray.MultiReturn(SCENE, returns=10**9, max_distance=1),
        "blur": lambda: nn.GaussianBlur(10**9 + 1, sigma=1),
        "model file": lambda: Scene.from_mujoco(file_of(folder, "big.xml", 2**33)),
        "scene file": lambda: Scene.load(file_of(folder, "big.npz", 2**33)),
        "table file": lambda: patterns.read_angles(file_of(folder, "big.csv", 2**33)),
        "metadata file": lambda: patterns.read_ouster(file_of(folder, "big.json", 2**33)),
        "map file": lambda: torchray.backends.create(
            "static_map", map=file_of(folder, "big.stl", 2**33), scale=1, up="z", **poses
        ),
    }


def main():
    torch.set_num_threads(1)
    camera()
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    used = round(sum(resource.getrusage(resource.RUSAGE_SELF)[:2]))
    for kind, most in ((resource.RLIMIT_AS, mapped + SPARE_BYTES), (resource.RLIMIT_CPU, used + SPARE_SECONDS)):
        resource.setrlimit(kind, (most, most))
    refusals = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, request in requests(Path(folder)).items():
            try:
                refusals[name] = f"no refusal, but {type(request())}"
            except torchray.TorchrayError as error:
                refusals[name] = str(error)
    print(json.dumps(refusals, indent=1))


if __name__ == "__main__":
    main()
