"""Small scenes, and MuJoCo's answers."""

import mujoco
import numpy as np
import torch
from tensordict import TensorDict

import torchray
from torchray.clock import Clock
from torchray.ledger import Ledger
from torchray.ops import OUTPUTS
from torchray.reading import plain_reading

X, DOWN, UP = (1, 0, 0), (0, 0, -1), (0, 0, 1)
FLOOR = '<geom name="floor" type="plane" size="0 0 1"/>'
CUBE_VERTICES = np.array([[x, y, z] for x in (-1, 1) for y in (-1, 1) for z in (-1, 1)], float)
_CUBE_SIDES = np.array([[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]])
CUBE_FACES = _CUBE_SIDES[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)


def model_of(world, rest=""):
    return mujoco.MjModel.from_xml_string(f"<mujoco>{rest}<worldbody>{world}</worldbody></mujoco>")


def scene_of(world, rest=""):
    return torchray.Scene.from_mujoco(model_of(world, rest))


def wall(x, name="wall"):
    return f'<geom name="{name}" type="box" size="0.5 50 50" pos="{x + 0.5} 0 0"/>'


def free_body(name, inside=""):
    return f'<body name="{name}"><freejoint/><inertial pos="0 0 0" mass="1" diaginertia="1 1 1"/>{inside}</body>'


def floats(values):
    return torch.tensor(np.asarray(values), dtype=torch.float32)


def posed(pos, quat=None, device="cpu"):
    """A state with the world at body 0, and after it these bodies [envs, bodies, 3] (or [envs, 3] for one)."""
    pos = floats(pos).reshape(len(pos), np.asarray(pos[0]).size // 3, 3)
    identity = torch.tensor([1.0, 0, 0, 0]).repeat(len(pos), 1 + pos.shape[1], 1)
    if quat is not None:
        identity[:, 1:] = floats(quat).reshape(len(quat), -1, 4)
    body_pos = torch.cat([torch.zeros_like(pos[:, :1]), pos], 1)
    return TensorDict(body_pos=body_pos, body_quat=identity, batch_size=[len(pos)]).to(device)


def state_from(datas):
    poses = {"body_pos": floats([data.xpos for data in datas]), "body_quat": floats([data.xquat for data in datas])}
    return TensorDict(poses, batch_size=[len(datas)])


def about(axis, degrees):
    half = np.radians(degrees) / 2
    return np.r_[np.cos(half), np.sin(half) * np.eye(3)["xyz".index(axis)]]


def cast(kernel, scene, origins, directions, state=None, *, max_distance=100.0, **options):
    """Every output as NumPy. Rays broadcast; without a state, the environment axis is dropped."""
    rays = torch.broadcast_tensors(floats(origins), floats(directions))
    envs = 1 if state is None else len(state)
    origins, directions = (torch.atleast_2d(ray).expand(envs, -1, -1) for ray in rays)
    inputs = (TensorDict(batch_size=[1]) if state is None else state.clone()).update(
        {"origins": origins, "directions": directions}
    )
    module = torchray.RayCast(scene, max_distance=max_distance, outputs=OUTPUTS, kernel=kernel.name, **options)
    hits = module.to(kernel.device)(inputs.to(kernel.device)).cpu()
    return {name: hits[name].numpy()[0 if state is None else slice(None)] for name in OUTPUTS}


def run(module, state):
    """The outputs alone, on the CPU; the state is left as it is."""
    return module(state.clone().to(module.device)).select(*module.out_keys).cpu()


def stepped(stage, value, valid, miss=0.0):
    """The whole reading that a stateless stage makes of one frame."""
    reading = plain_reading(value)
    reading = reading.replace(valid=valid, description=reading.description.replace(miss=miss))
    return stage.step(reading, Clock(len(value))(len(value), {}, Ledger()))


def moving(envs, spread=0.3):
    """Random poses of one body, about a metre up."""
    return posed(
        spread * torch.randn(envs, 3) + torch.tensor([0, 0, 1.0]), torch.eye(4)[0] + spread / 2 * torch.randn(envs, 4)
    )


def on_carrier(world=""):
    """A scene whose body 1, "carrier", is free and has no geoms."""
    return scene_of(free_body("carrier") + world)


def mj_rays(model, data, origins, directions, *, min_distance=0.0, max_distance=100.0, groups=None, exclude=-1):
    """Distance (`max_distance` on a miss), geom id and normal facing the ray, from mj_ray."""
    origins, directions = np.broadcast_arrays(np.asarray(origins, float), np.asarray(directions, float))
    mask = None if groups is None else np.isin(np.arange(6), groups).astype(np.uint8)
    distance, geom_id = np.full(len(origins), float(max_distance)), np.full(len(origins), -1)
    normals, geom, normal = np.zeros((len(origins), 3)), np.zeros(1, np.int32), np.zeros(3)
    for i, (origin, direction) in enumerate(zip(origins, directions, strict=True)):
        unit = direction / np.linalg.norm(direction)
        t = mujoco.mj_ray(model, data, origin + min_distance * unit, unit, mask, True, exclude, geom, normal)
        if 0 <= t <= max_distance - min_distance:
            distance[i], geom_id[i], normals[i] = t + min_distance, geom[0], normal * -np.sign(normal @ unit)
    return distance, geom_id, normals


def grid_mesh(x, y, z):
    vertices = np.stack(np.broadcast_arrays(x, y[:, None], z), -1).reshape(-1, 3)
    a = (np.arange(len(y) - 1)[:, None] * len(x) + np.arange(len(x) - 1)).ravel()
    return torchray.Mesh(
        vertices, np.stack([a, a + 1, a + len(x) + 1, a, a + len(x) + 1, a + len(x)], 1).reshape(-1, 3)
    )


def close(actual, expected, tolerance=1e-5):
    actual, expected = (x.detach().cpu().numpy() if isinstance(x, torch.Tensor) else x for x in (actual, expected))
    np.testing.assert_allclose(actual, np.broadcast_to(expected, np.shape(actual)), rtol=0, atol=tolerance)


def menagerie(extra=""):
    """Every shape, static and on an articulated arm, with a mocap body and a jointless child."""
    cube = f'<mesh name="cube" vertex="{" ".join(map(str, (CUBE_VERTICES * (0.3, 0.2, 0.4)).ravel()))}"/>'
    field = '<hfield name="hills" nrow="3" ncol="3" size="1 1 0.5 0.1" elevation="0 1 0 2 3 1 0 1 2"/>'
    shapes = ("sphere", "capsule", "ellipsoid", "cylinder", "box")

    def row(name):
        sized = (f'type="{kind}" size="0.2 0.3 0.25"' for kind in shapes)
        return "".join(
            f'<geom name="{name}{i}" {shape} pos="{0.7 * i - 1.5} 0.4 0.3" euler="{20 * i} 30 0"/>'
            for i, shape in enumerate([*sized, 'type="mesh" mesh="cube"'])
        )

    world = f"""{FLOOR}{row("fixed")}<geom name="hills" type="hfield" hfield="hills" pos="0 -2 0.01"/>
      <body name="base" pos="0 0 2"><freejoint/><geom name="hull" size="0.1"/>
        <body name="arm" pos="0 1 -0.5"><joint axis="1 1 0"/>{row("held")}
          <body name="tip" pos="0 0.8 0"><geom name="tip" size="0.2"/></body></body></body>
      <body name="marker" mocap="true" pos="2 -1 1"><geom name="marker" type="box" size="0.3 0.2 0.4"/></body>{extra}"""
    return model_of(world, f'<option><flag contact="disable" multiccd="disable"/></option><asset>{cube}{field}</asset>')


def scattered_qpos(model, envs):
    return model.qpos0 + np.random.default_rng(0).normal(0, 0.2, (envs, model.nq))


def data_at(model, qpos):
    data = mujoco.MjData(model)
    data.qpos[:] = qpos
    mujoco.mj_kinematics(model, data)
    return data


def rays_from_above(count=300):
    """They start clear of the menagerie, and aim into it."""
    rng = np.random.default_rng(1)
    origins = rng.uniform((-1, -1, 4), (1, 1, 5), (count, 3))
    return floats(origins), floats(rng.uniform((-2.5, -2.8, 0), (2.5, 2.5, 1), (count, 3)) - origins)


def assert_sees_as_mujoco(backend, datas, *, scene=None, exclude=-1, min_distance=0.0, **options):
    origins, directions = rays_from_above()
    outputs = ("distance", "geom_id", "normal")
    module = torchray.RayCast(
        scene or backend.scene, max_distance=20, min_distance=min_distance, outputs=outputs, **options
    ).to(backend.device)
    rays = {"origins": origins, "directions": directions}
    rays = {name: part.expand(len(datas), -1, -1).to(backend.device) for name, part in rays.items()}
    hits = module(backend.poses(module).update(rays)).cpu()
    for env, data in enumerate(datas):
        expected = mj_rays(
            data.model, data, origins, directions, max_distance=20, min_distance=min_distance, exclude=exclude
        )
        assert len(set(expected[1])) > 8
        for name, values in zip(outputs, expected, strict=True):
            close(hits[name][env], values, 1e-3)
