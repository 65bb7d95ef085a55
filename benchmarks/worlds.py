"""Worlds that differ and change, beside static ones.

Under benchmarks/with-embree, the crowds are timed beside Embree. The memory and the cloth need MuJoCo Warp.
"""

import argparse
import ctypes
import gc
import json
import os
from itertools import cycle

import mujoco
import numpy as np
import torch
from tensordict import TensorDict

import torchray
from benchmarks import casters, options, workloads
from benchmarks.compare import REQUIRED_AGREEMENT, agreement
from benchmarks.embree import embree_native
from benchmarks.memory import resident
from torchray import rotations
from torchray.commands.bench import timing

BOXES = 3000
# Square metres.
AREA_PER_BOX = 2
LENS = torchray.Pinhole.from_fov(width=64, height=36, horizontal_deg=87)
CLOTH = """<mujoco><worldbody><geom type="plane" size="0 0 1"/><geom size="0.15" pos="0 0 0.15"/>
  <camera name="above" pos="0 -0.7 0.9" xyaxes="1 0 0 0 0.75 0.66" fovy="50" resolution="64 64"/>
  <flexcomp name="cloth" type="grid" dim="2" count="40 25 1" spacing="0.02 0.03 0.02" pos="0 0 0.4" radius="0.0002">
    <edge equality="true"/><contact contype="0" conaffinity="0"/></flexcomp></worldbody></mujoco>"""


def drawn_boxes(count: int) -> dict[str, torch.Tensor]:
    """Upright, at any heading, on a square."""
    half_side, size = (count * AREA_PER_BOX) ** 0.5 / 2, 0.1 + torch.rand(count, 3) * torch.tensor([0.3, 0.3, 0.9])
    pos = torch.cat([half_side * (2 * torch.rand(count, 2) - 1), size[:, 2:]], 1)
    return {"size": size, "pos": pos, "quat": rotations.from_rpy(torch.rand(count, 1) * torch.tensor([0, 0, 7]))}


def field_of_boxes(count: int, envs: int, *, variable: bool):
    """A scene, and a step of a level camera in it. The boxes are the same whether or not they are variable."""
    torch.manual_seed(count)
    boxes, floor = drawn_boxes(count), {"size": torch.zeros(1, 3), "pos": torch.zeros(1, 3), "quat": torch.eye(4)[:1]}
    scene = torchray.Scene.from_arrays(
        ["plane", *["box"] * count],
        **{name: torch.cat([floor[name], values]).numpy() for name, values in boxes.items()},
        geom_names=["floor", *(f"box_{k}" for k in range(count))],
        body_names=["world", "head"],
    )
    scene = scene.with_variables(num_envs=envs, geoms="box_.*") if variable else scene
    camera = torchray.DepthCamera(scene, torchray.Mount("head"), LENS, max_distance=10)
    heads = drawn_boxes(envs)
    pos = heads["pos"] * 0.75 * (count / envs) ** 0.5
    pos[:, 2] = 1.2
    state = TensorDict(
        body_pos=pos[:, None].repeat(1, 2, 1), body_quat=heads["quat"][:, None].repeat(1, 2, 1), batch_size=[envs]
    )
    return scene, lambda: camera(state)["depth"]


def boxes(args: argparse.Namespace) -> dict[str, float]:
    _, static = field_of_boxes(BOXES, args.envs, variable=False)
    (_, same), (scene, other), (_, tenfold) = (
        field_of_boxes(count, args.envs, variable=True) for count in (BOXES, BOXES, 10 * BOXES)
    )
    assert torch.allclose(static(), same(), atol=1e-3)
    draws, rows = cycle([drawn_boxes(BOXES) for _ in range(7)]), cycle(torch.eye(args.envs, dtype=torch.bool))

    def redrawn() -> object:
        scene.set_geom("box_.*", rows=next(rows), **next(draws))
        return other()

    steps = {"static": static, "variable": same, "with one environment drawn anew": redrawn, "tenfold": tenfold}
    return timing.seconds_per_step(steps, rounds=args.rounds)


def crowd(name: str, args: argparse.Namespace) -> dict[str, float]:
    w = workloads.load(name, 64, args.seed, args.g1)
    ours = casters.with_sensor(w, "cpu")
    steps = {"torchray": ours.step} | ({"Embree": embree_native(w)[0]} if os.environ.get("EMBREE_PEER") else {})
    seconds = timing.seconds_per_step(steps, rounds=args.rounds)
    assert agreement(ours.distance()[:4], np.stack([w.reference(env)[0] for env in range(4)])) >= REQUIRED_AGREEMENT
    return seconds


def settled() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return resident()


def memory(args: argparse.Namespace) -> dict[str, float]:
    """What a backend and a camera take after a step, with the robot's geoms as compiled and then randomised."""
    import mujoco_warp as mjw
    import warp as wp

    w, envs, taken = workloads.load("parkour_depth", 1, args.seed, args.g1), args.memory_envs, {}
    fields, robot = ("geom_size", "geom_pos", "geom_quat"), torch.from_numpy(w.model.geom_bodyid > 0)
    w.model.geom_contype = w.model.geom_conaffinity = 0
    data = mjw.make_data(w.model, nworld=envs, nconmax=1, njmax=1)
    for name in ("warm-up", "static", "randomised"):
        model = mjw.put_model(w.model, batch_sizes=dict.fromkeys(fields if name == "randomised" else (), envs))
        for field in fields if name == "randomised" else ():
            values = wp.to_torch(getattr(model, field))
            values[:, robot] *= 1 + 0.05 * torch.rand_like(values[:, robot])
        mjw.kinematics(model, data)
        before = settled()
        backend = torchray.backends.create("mujoco_warp", mj_model=w.model, model=model, data=data)
        camera = casters.sensor_of(w, backend.scene.select(groups=w.sensor.groups, exclude_bodies=[w.sensor.body]))
        camera(backend.poses())
        taken[name] = settled() - before
        del backend, camera
    return {name: taken[name] for name in ("static", "randomised")}


def cloth(args: argparse.Namespace) -> dict[str, float]:
    """From the vertices to a 64 x 64 depth image, with the refit."""
    import mujoco_warp as mjw
    import warp as wp

    source, envs = mujoco.MjModel.from_xml_string(CLOTH), args.cloth_envs
    model, data = mjw.put_model(source), mjw.make_data(source, nworld=envs, nconmax=1, njmax=1)
    for stage in (mjw.kinematics, mjw.com_pos, mjw.camlight, mjw.flex):
        stage(model, data)
    vertices = wp.to_torch(data.flexvert_xpos)
    vertices[..., 2] += 0.04 * (vertices[..., :2] * torch.randn(envs, 1, 2) * 12).sum(-1).sin()
    context = mjw.create_render_context(source, nworld=envs, render_rgb=False, render_depth=True, use_textures=False)
    scene = torchray.Scene.from_mujoco(source).with_variables(num_envs=envs, vertices="cloth")
    camera = torchray.DepthCamera(
        scene, torchray.Mount.from_camera("above"), torchray.Pinhole.from_camera(scene, "above"), max_distance=5
    )

    def ours() -> torch.Tensor:
        scene.set_vertices("cloth", vertices)
        return camera(TensorDict(batch_size=[envs]))["depth"]

    def theirs() -> None:
        mjw.refit_bvh(model, data, context)
        mjw.render(model, data, context)

    seconds = timing.seconds_per_step({"torchray": ours, "MuJoCo Warp's renderer": theirs}, rounds=args.rounds)
    assert ((ours().flatten(1) - wp.to_torch(context.depth_data)).abs() < 5e-3).float().mean() > 0.99
    return seconds


PARTS = {
    "boxes": boxes,
    "crowd_depth": lambda args: crowd("crowd_depth", args),
    "crowd_lidar": lambda args: crowd("crowd_lidar", args),
    "memory": memory,
    "cloth": cloth,
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options.add_g1(parser)
    add("--envs", type=options.count, default=256, help="for the boxes")
    add("--memory-envs", type=options.count, default=4096)
    add("--cloth-envs", type=options.count, default=64)
    add("--seed", type=int, default=0)
    add("--rounds", type=options.count, default=7)
    add("--json", type=options.output)
    args = parser.parse_args(argv)
    report = {"version": timing.REPORT_VERSION, "machine": timing.machine(), "seed": args.seed}
    print(report["machine"], flush=True)
    for part in args.parts:
        results = report[part] = PARTS[part](args)
        scale, unit = (1e-6, "MB") if part == "memory" else (1e3, "ms")
        print(part)
        for name, value in results.items():
            print(f"  {name:32} {scale * value:8.1f} {unit}, {value / next(iter(results.values())):5.2f} of the first")
    if args.json:
        args.json.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
