"""A built-in quadruped. Like a real robot's model, it has fine meshes to look at and primitives to collide with."""

from typing import Any

import mujoco
import numpy as np

from torchray.checks import Array

TRUNK = "trunk"
STANDING_HEIGHT = 0.42
VISUAL_GROUP, COLLISION_GROUP = 2, 3
# Abduction, hip and knee, when standing.
STANCE = (0.0, 0.7, -1.4)
LINK_LENGTH = 0.25


def quadruped(*, detail: int = 48) -> Any:
    """An MjSpec with twelve position-controlled joints. Each of its 13 meshes has about 4 * detail**2 triangles."""
    spec = mujoco.MjSpec()
    spec.compiler.degree = False
    spec.option.timestep = 0.004
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    trunk = spec.worldbody.add_body(name=TRUNK, pos=[0, 0, STANDING_HEIGHT])
    trunk.add_freejoint()
    _add_part(spec, trunk, (0.28, 0.1, 0.06), (0, 0, 0), 7.0, detail)
    for name, x, y in (("front_left", 1, 1), ("front_right", 1, -1), ("rear_left", -1, 1), ("rear_right", -1, -1)):
        links = (
            ("hip", (0.24 * x, 0.08 * y, 0), (1, 0, 0), (0.05, 0.045, 0.045)),
            ("thigh", (0, 0.08 * y, 0), (0, 1, 0), (0.035, 0.025, LINK_LENGTH / 2)),
            ("calf", (0, 0, -LINK_LENGTH), (0, 1, 0), (0.02, 0.02, LINK_LENGTH / 2)),
        )
        body = trunk
        for (part, pos, axis, half), rest in zip(links, STANCE, strict=True):
            # The stance is built into the bodies, so that zero on every joint stands.
            quat = [np.cos(rest / 2), 0, np.sin(rest / 2), 0]
            body = body.add_body(name=f"{name}_{part}", pos=pos, quat=quat)
            body.add_joint(name=body.name, axis=axis, range=[-1.2, 1.2], armature=0.02)
            _add_part(spec, body, half, (0, 0, 0 if part == "hip" else -half[2]), 0.6, detail)
            motor = spec.add_actuator(name=body.name, target=body.name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
            motor.set_to_position(kp=80.0, kv=2.0)
    return spec


def _add_part(spec: Any, body: Any, half: tuple[float, ...], pos: tuple[float, ...], mass: float, detail: int) -> None:
    vertices, faces = rounded_box(half, detail)
    spec.add_mesh(name=body.name, uservert=vertices.ravel(), userface=faces.ravel())
    shell = {"type": mujoco.mjtGeom.mjGEOM_MESH, "meshname": body.name, "contype": 0, "conaffinity": 0, "density": 0}
    body.add_geom(name=f"{body.name}_shell", pos=pos, group=VISUAL_GROUP, **shell)
    slender = half[2] > half[0]
    kind = mujoco.mjtGeom.mjGEOM_CAPSULE if slender else mujoco.mjtGeom.mjGEOM_BOX
    size = (half[1], half[2], 0) if slender else half
    body.add_geom(
        name=f"{body.name}_collision", type=kind, size=size, pos=pos, mass=mass, group=COLLISION_GROUP, conaffinity=0
    )


def rounded_box(half: tuple[float, ...], detail: int) -> tuple[Array, Array]:
    """The vertices and faces of a closed superellipsoid."""
    columns = 2 * detail
    polar, azimuth = np.linspace(0, np.pi, detail + 2)[1:-1, None], np.arange(columns) * 2 * np.pi / columns
    rings = np.broadcast_arrays(np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth), np.cos(polar))
    points = np.concatenate([np.stack(rings, -1).reshape(-1, 3), [[0, 0, 1], [0, 0, -1]]])
    grid = np.arange(detail * columns).reshape(detail, columns)
    grid = np.vstack([np.full(columns, grid.size), grid, np.full(columns, grid.size + 1)])
    turned = np.roll(grid, -1, axis=1)
    lower = np.stack([grid[:-2], grid[1:-1], turned[1:-1]], -1)
    upper = np.stack([grid[1:-1], turned[2:], turned[1:-1]], -1)
    return points / np.linalg.norm(points, 4, axis=1, keepdims=True) * half, np.concatenate([lower, upper]).reshape(
        -1, 3
    )


def trot(time: float) -> Array:
    """Joint targets that swing diagonal pairs of legs."""
    phase = 2 * np.pi * (2.5 * time + np.array([0, 0.5, 0.5, 0]))
    lift = np.maximum(np.sin(phase), 0)
    return np.stack([0 * phase, 0.15 * np.cos(phase) + 0.3 * lift, -0.6 * lift], 1).ravel()
