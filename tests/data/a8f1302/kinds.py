"""The kinds of module that program.py leaves out. Run under the release, it writes kinds.pickle.xz."""

import io
import lzma
import pickle
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import mujoco
import numpy as np
import torch
from program import ENVS, Nearness, world
from program import state as poses
from tensordict import TensorDict

from torchray import (
    Arena,
    DepthCamera,
    HeightScan,
    Lidar,
    Mount,
    MultiHop,
    MultiReturn,
    Pinhole,
    Pipeline,
    Randomization,
    RayCast,
    Scene,
    Tracer,
    nn,
    patterns,
)

BEFORE, AFTER = range(5), range(5, 10)
LENS = Pinhole.from_fov(width=8, height=6, horizontal_deg=87)
MJCF = """<mujoco><worldbody><geom type="plane" size="0 0 1"/><body name="torso"><freejoint/><geom size=".01"/>
<site name="chin" pos=".1 0 0" euler="0 50 0"/><camera name="eye" pos="0 .1 0" euler="20 0 0"/>
</body></worldbody></mujoco>"""


def state(step):
    """Rays, and a reset that sets one row's frames apart from the others'."""
    rays = torch.tensor([[0.1 * step, 0.1, -1], [0.2, -0.3, -1]]).expand(ENVS, 2, 3)
    inputs = {"origins": torch.tensor([0.9, 0.6, 2]).expand(ENVS, 2, 3), "directions": rays}
    return poses(step).update(inputs | {"reset": torch.tensor([False, step == 3, False])})


def run(module, step):
    if isinstance(module, Tracer):
        now, rows = state(step), [step % ENVS]
        module.update_poses(now["body_pos"][rows], now["body_quat"][rows], rows=rows)
        outputs = module.trace(now["origins"][rows], now["directions"][rows], rows=rows)
    elif hasattr(module, "out_keys"):
        outputs = module(state(step)).select(*module.out_keys).flatten_keys()
    else:
        frame = 1.5 + (torch.arange(ENVS * 48.0).reshape(ENVS, 1, 6, 8) + step).sin()
        outputs = {"output": module(frame)}
    return {key: value.numpy(force=True).copy() for key, value in outputs.items()}


def not_the_crate(hits):
    return hits["geom_id"] != 3


class Policy(torch.nn.Module):
    def __init__(self, scene):
        super().__init__()
        self.mount = Mount("torso", pos=torch.nn.Parameter(torch.rand(3) / 10), quat=(0.92, 0, 0.38, 0))
        self.eye = camera(scene, self.mount)
        self.depth = Pipeline(self.eye, *learned(), num_envs=ENVS)
        scan = HeightScan(scene, Mount("torso", pos=torch.eye(3) / 10), [(0.2, 0), (0.5, 0.3)], max_distance=2)
        points = Pipeline(lidar(scene, outputs=["point"]), nn.History(2), num_envs=ENVS)
        self.arena = Arena({"own": 2, "depth": self.depth, "scan": scan, "points": points}, num_envs=ENVS, key="seen")
        self.arena.write("own", torch.ones(ENVS, 2))
        self.head, self.out_keys = torch.nn.Linear(self.arena.tensor.shape[1], 2), ["seen", "action"]
        self.eval()

    def forward(self, state):
        return state.set("action", self.head(self.arena(state)["seen"]))


class Eye(DepthCamera):
    def __init__(self, scene, label):
        super().__init__(scene, Mount("torso", quat=(0.92, 0, 0.38, 0)), LENS, max_distance=3)
        self.label, self.gain = label, torch.nn.Parameter(torch.rand(1))

    def forward(self, state):
        return super().forward(state).set("depth", self.gain * len(self.label) * state["depth"])


class Robot(torch.nn.Module):
    """Runs a short episode at each call."""

    def __init__(self, pipeline):
        super().__init__()
        self.module = pipeline.on_robot(holes=0.5)

    def forward(self, frame):
        blank, memory = self.module.example_inputs(ENVS)
        for gain in 1.0, 0.7, 0.9, 1.1, 1.3:
            output, memory = self.module(gain * frame.flatten(1)[:, : blank[0].numel()].view_as(blank), memory)
        return output


def camera(scene, mount=None, lens=LENS, **options):
    mount = mount or Mount("torso", pos=(0.1, 0, 0.1), quat=(0.92, 0, 0.38, 0))
    return DepthCamera(scene, mount, lens, max_distance=3, **options)


def lidar(scene, beams=None, **options):
    beams = beams or patterns.Beams(np.linspace(np.pi, -np.pi, 12, endpoint=False), np.radians([[-20], [-40], [-60]]))
    return Lidar(scene, Mount("torso", pos=(0, 0.1, 0.1)), beams, max_distance=4, **options)


def scan(scene, **options):
    mounts = [Mount("torso", pos=(0.1, 0, 0), quat=(0.99, 0.1, 0, 0.1)), Mount("torso", pos=(0, -0.2, 0))]
    return HeightScan(scene, mounts, [(0, 0, 0.1), (0.3, 0, 0), (-0.6, 0.3, 0)], max_distance=2, **options)


def learned():
    layers = torch.nn.Conv2d(2, 2, 3), torch.nn.BatchNorm2d(2).eval(), nn.Flatten(), torch.nn.Linear(40, 3)
    return nn.Quantize(0.01), nn.Normalize(0, 3), nn.Crop(left=1), nn.Latency(1), nn.History(2), *layers


def with_weights(scene):
    """Each is also stored as a checkpoint."""
    mount = Mount("torso", pos=torch.nn.Parameter(torch.rand(3) / 10), quat=torch.nn.Parameter(torch.rand(4)))
    return {
        "policy": Policy(scene),
        "learned": Pipeline(camera(scene, mount), *learned(), num_envs=ENVS),
        "learned arena": Policy(scene).arena,
        "learned robot": Robot(Pipeline(camera(scene), *learned(), num_envs=ENVS)),
    }


def kinds():
    scene, model = world(), Scene.from_mujoco(mujoco.MjSpec.from_string(MJCF))
    slow = {"num_envs": ENVS, "period": 3, "phase": [0, 1, 2]}
    placed = Randomization(pos=0.02, rpy_deg=3, drift=0.02)
    optics = Randomization(pos=0.02, rpy_deg=3, focal_length=0.1, principal_point=1)
    every = ["depth", "range", "point", "normal", "geom_id"]
    fisheye = Pinhole(width=8, height=6, fx=5, fy=5, cx=4, cy=3, fisheye=(0.01, 0, 0, 0))
    turning = patterns.Beams(
        torch.rand(3, 2, 4) * 6, -torch.rand(3, 2, 4), origins=torch.rand(2, 4, 3) / 20, firing=[[0, 1, 5, 9]] * 2
    )
    fine = patterns.Beams(np.linspace(np.pi, -np.pi, 180, endpoint=False), np.radians([[-30], [-45], [-60]]))
    used = nn.History(3)
    used(torch.ones(ENVS, 1, 6, 8))

    def piped(sensor, *stages, **options):
        return Pipeline(sensor, *stages, num_envs=ENVS, **options)

    return with_weights(scene) | {
        "camera": camera(scene, fill=-1, min_distance=0.2, **slow),
        "camera ids": camera(scene, outputs=["geom_id", "body_id"], **slow),
        "camera errors": camera(scene, outputs=every, randomize=optics, nominal_axis=True, frame="body", **slow),
        "camera world": camera(scene, outputs=every, randomize=placed, frame="world", blind_distance=0.1, **slow),
        "camera fisheye": camera(scene, lens=fisheye, outputs=["range", "depth"], limit="depth", flat=True, **slow),
        "camera site": camera(model, Mount.from_site("chin", pos=(0, 0, 0.1)), keys={"depth": ("front", "depth")}),
        "camera mjcf": camera(model, Mount.from_camera("eye"), outputs=["depth", "range"]).select_out_keys("range"),
        "camera enclosed": camera(model, Mount("torso")),
        "camera subclass": Eye(scene, label="left"),
        "camera of a pipeline": piped(camera(scene, **slow), nn.Crop(top=1, left=3)).sensor,
        "lidar sweep": lidar(scene, turning, sweep=0.8, outputs=["range", "point"], frame="world", **slow),
        "lidar points": lidar(scene, outputs=["point", "normal"], randomize=placed, **slow),
        "lidar sectors": lidar(scene, fine, outputs=["sectors"], sectors=(2, 180), **slow),
        "scan fixed": HeightScan(scene, Mount("torso"), [(0.2, 0), (0.5, 0.3)], max_distance=2, lift=0.5, **slow),
        "scan heading": scan(scene, lift=0.3, outputs=["height", "point"], randomize=placed, **slow),
        "scan world": scan(scene, alignment="world", **slow),
        "scan full": scan(scene, alignment="full", lift=0.3, **slow),
        "scan tilted": scan(scene, alignment="full", tilt_rays=True, **slow),
        "ray cast": RayCast(scene, max_distance=5, outputs=["point", "hit"], keys={"point": "origins"}),
        "multi hop": MultiHop(scene, not_the_crate, hops=3, max_distance=5, reads=["geom_id"]),
        "multi return": MultiReturn(scene, returns=2, max_distance=5, cull_backfaces=True),
        "tracer": Tracer(scene, num_envs=ENVS, num_rays=2, max_distance=5, outputs=["distance", "normal"]),
        "stages": torch.nn.Sequential(
            nn.BlindMargins(left=1, fill=2),
            nn.Patches(1, height=9, width=9, band=(0, 1), fill=1),
            nn.Dropout(1, band=(2.3, 3)),
            nn.Quantize(0.125),
            nn.Crop(top=1),
            nn.Resize(4, 4, mode="nearest"),
            nn.GaussianBlur(3, sigma=1),
            nn.Normalize(0, 2, to=(1, -1)),
            nn.Flatten(),
        ),
        "history": nn.History(3, stride=2, delay=(0, 3)),
        "latency": nn.Latency((1, 4)),
        "freeze": nn.Freeze(1, frames=(20, 30)),
        "delays": piped(camera(scene, **slow), nn.Quantize(0.01), nn.Latency((0, 2)), nn.History(2, delay=(0, 1))),
        "frozen": piped(lidar(scene), nn.Freeze(1, frames=(20, 30)), Nearness()),
        "used stage": piped(camera(scene, **slow), used),
        "renamed": piped(camera(scene, keys={"depth": "a", "valid": "b"}), keys={"depth": "c", "valid": "valid"}),
        "flat": piped(camera(scene, flat=True, **slow), nn.Latency(1), torch.nn.Tanh(), nn.History(2)),
        "cropped errors": piped(camera(scene, randomize=optics, **slow), nn.Crop(bottom=2, right=1), nn.History(2)),
        "several": piped(camera(scene, outputs=every, **slow), nn.Crop(top=2), nn.Latency(1), nn.History(2)),
        "several stateless": piped(camera(scene, outputs=every), nn.Normalize(0, 3), nn.Latency(2), nn.Crop(top=2)),
        "late points": piped(camera(scene, outputs=["point"], **slow), nn.Latency(1), nn.Crop(top=2)),
        "late normals": piped(camera(scene, outputs=["normal"]), nn.Latency(2), nn.Crop(top=2)),
        "late sectors": piped(lidar(scene, outputs=["sectors"], sectors=4), nn.Latency(2), Nearness()),
        "random module": piped(camera(scene, **slow), torch.nn.Dropout(1e-9), torch.nn.RReLU()),
        "noise after normalize": piped(
            camera(scene, **slow), nn.Normalize(0, 6), nn.Quantize(0.01), nn.Dropout(1, band=(0, 0.2)), *learned()[2:]
        ),
        "image of frames": piped(scan(scene), nn.Flatten(), nn.History(3), nn.Crop(left=1)),
        "merged points": piped(lidar(scene, outputs=["point"]), nn.History(2), torch.nn.Conv2d(6, 1, 2)),
        "robot lidar": Robot(piped(lidar(scene), nn.History(2, stride=2, delay=(1, 2)), nn.Flatten())),
        "robot scan": Robot(piped(scan(scene, flat=True), nn.History(2), nn.Crop(left=1))),
    }


def transformed(transform, step):
    """As an environment would call it."""
    with mock.patch.object(type(transform), "container", SimpleNamespace()):
        return transform._step(TensorDict(batch_size=[ENVS]), poses(step))["depth"].numpy()


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def entry(module):
    for step in BEFORE:
        run(module, step)
    return {"module": saved(module), "checkpoint": saved(module.state_dict()), "next": [run(module, n) for n in AFTER]}


if __name__ == "__main__":
    from torchray.integrations.torchrl import RayTransform

    torch.manual_seed(0)
    stored = {name: entry(module) for name, module in kinds().items()}
    waiting = Pipeline(camera(world(), num_envs=ENVS, period=2), nn.History(3), num_envs=ENVS)
    for step in 0, 1, 2, 3:
        waiting(state(step).set("step", torch.full([ENVS], step + 40)))
    waiting.reset([2])
    again = saved(waiting), waiting(state(4).set("step", torch.full([ENVS], 43)))["depth"].numpy()
    jittered = camera(world(), num_envs=ENVS, randomize=Randomization(direction_jitter_deg=1))
    jittered(state(0))
    others = {"waiting": again, "jittered": saved(jittered), "d435": saved(nn.d435(dropout=0.1))}
    transform = RayTransform(Pipeline(camera(world(), num_envs=ENVS, period=2), nn.History(3), num_envs=ENVS))
    transformed(transform, 0)
    others["transform"] = saved(transform), [transformed(transform, step) for step in range(1, 5)]
    Path(__file__).with_name("kinds.pickle.xz").write_bytes(lzma.compress(pickle.dumps((stored, others))))
