"""Three cameras around a table, fused into 512 labelled points, from which a small network learns where the mug is.

Each environment has other objects, drawn again at each reset, and a cloth that flutters over a part of the table.
"""

import argparse

import numpy as np
import torch
from tensordict import TensorDict

import torchray
from torchray import nn, viz

NAMES = {0: "table", 1: "mug", 2: "clutter", 3: "cloth"}
CLUTTER = ["box", "ellipsoid", "cylinder", "capsule", "box"]
SIDE, EPISODE = 12, 10  # the cloth's vertices, and steps
FLAT = torch.cartesian_prod(*[torch.linspace(-0.12, 0.12, SIDE)] * 2, torch.zeros(1))


def build_table(envs: int) -> torchray.Scene:
    """The table's top is at z = 0, over a floor."""
    first = np.arange(SIDE * SIDE).reshape(SIDE, SIDE)[:-1, :-1].reshape(-1, 1)
    cloth = torchray.Mesh(FLAT, (first + np.array([0, SIDE, SIDE + 1, 0, SIDE + 1, 1])).reshape(-1, 3))
    scene = torchray.Scene.from_arrays(
        ["plane", "box", "cylinder", cloth, *CLUTTER],
        size=[None, (0.5, 0.4, 0.02), (0.045, 0.05), None, *[(0.03, 0.03, 0.03)] * len(CLUTTER)],
        pos=[(0, 0, -0.75), (0, 0, -0.02), *[(0, 0, 0)] * 7],
        geom_names=["floor", "table", "mug", "cloth", *(f"clutter{n}" for n in range(len(CLUTTER)))],
        body_names=["world"],
    )
    scene = scene.with_labels({"mug": 1, "clutter.*": 2, "cloth": 3})
    return scene.with_variables(num_envs=envs, geoms=["mug", "cloth", "clutter.*"], vertices=["cloth"])


def build_cloud(scene: torchray.Scene, envs: int) -> torchray.Pipeline:
    lens = torchray.Pinhole.from_fov(width=64, height=64, horizontal_deg=55)
    errors = torchray.Randomization(pos=0.003, rpy_deg=0.3)  # of their calibration
    options = {"max_distance": 2, "outputs": ["depth", "label"], "num_envs": envs, "randomize": errors}
    cameras = []
    for yaw in np.radians([0, 120, 240]):
        place = -0.7 * np.cos(yaw), -0.7 * np.sin(yaw), 0.6
        mount = torchray.Mount("world", pos=place, rpy_deg=(0, 42, np.degrees(yaw)))
        cameras.append(torchray.DepthCamera(scene, mount, lens, **options))
    workspace = nn.CropBox((-0.4, -0.3, -0.02), (0.4, 0.3, 0.4))
    return torchray.Pipeline(cameras, nn.RangeNoise(0.001), nn.Points(), workspace, nn.SamplePoints(512), num_envs=envs)


def places(*shape: int) -> torch.Tensor:
    return (2 * torch.rand(*shape, 3) - 1) * torch.tensor([0.3, 0.2, 0])


def lay_table(scene: torchray.Scene, rows: torch.Tensor, mugs: torch.Tensor) -> None:
    """Draws these rows again, and notes where their mugs are."""
    shape = len(rows), len(CLUTTER)
    mugs[rows] = places(int(rows.sum())) + torch.tensor([0, 0, 0.05])
    size, pos = 0.02 + 0.03 * torch.rand(*shape, 3), places(*shape) + torch.tensor([0, 0, 0.03])
    scene.set_geom("mug", rows=rows, pos=mugs)
    scene.set_geom("cloth", rows=rows, pos=places(len(rows)))
    scene.set_geom("clutter.*", rows=rows, size=size, pos=pos, visible=torch.rand(shape) < 0.7)


def flutter(scene: torchray.Scene, time: torch.Tensor) -> None:
    """A simulator would give these vertices."""
    waves = 0.03 + 0.02 * (25 * FLAT[:, 0] + 12 * FLAT[:, 1] + time[:, None]).sin()
    scene.set_vertices("cloth", FLAT + waves[..., None] * torch.tensor([0, 0, 1.0]))


class Locator(torch.nn.Module):
    """A weighted mean of the points, with weights that it learns from their places and labels."""

    def __init__(self) -> None:
        super().__init__()
        self.score = torch.nn.Sequential(torch.nn.Linear(3 + len(NAMES), 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))

    def forward(self, seen: TensorDict) -> torch.Tensor:
        labels = seen["label"][..., None] == torch.arange(len(NAMES))
        scores = self.score(torch.cat([seen["point"], labels], -1)).masked_fill(~seen["valid"][..., None], -1e9)
        return (scores.softmax(1) * seen["point"]).sum(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=int, default=32)
    parser.add_argument("--iterations", type=int, default=60)
    parser.add_argument("--plot", help="a PNG file for the first environment's last cloud")
    args = parser.parse_args()
    torch.manual_seed(0)
    scene, locator, mugs = build_table(args.envs), Locator(), torch.zeros(args.envs, 3)
    cloud, optimiser = build_cloud(scene, args.envs), torch.optim.Adam(locator.parameters(), lr=0.03)
    for iteration in range(args.iterations):
        time = iteration + torch.arange(args.envs)
        reset = (time % EPISODE == 0) | (iteration == 0)
        lay_table(scene, reset, mugs)
        flutter(scene, 0.5 * time)
        seen = cloud(TensorDict(reset=reset, batch_size=[args.envs]))
        error = (locator(seen) - mugs)[:, :2].norm(dim=1).mean()
        optimiser.zero_grad()
        error.backward()
        optimiser.step()
        if iteration % 10 == 0 or iteration == args.iterations - 1:
            print(f"iteration {iteration:3}: the mug is found to {100 * error.item():.1f} cm")
    if args.plot:
        first = seen[0]
        viz.plot_points(first["point"], valid=first["valid"], labels=first["label"], names=NAMES).savefig(args.plot)


if __name__ == "__main__":
    main()
