"""Seeded terrains. Each adds its geoms to an MjSpec, in group 0, and returns the ground's height under (x, y)."""

from collections.abc import Callable
from typing import Any

import mujoco
import numpy as np

from torchray.checks import Array
from torchray.commands.demo.world import GEOM, add_geom

Height = Callable[[Array, Array], Array]
# A robot within this of the centre has terrain all around it.
INNER_HALF_WIDTH = 34


def stairs(spec: Any, rng: np.random.Generator) -> Height:
    """80 x 80 m: 100 pyramids of 8 steps, 4 boxes a step, on a plane. 3,301 static geoms."""
    add_geom(spec.worldbody, type=GEOM.mjGEOM_PLANE, size=[0, 0, 1])
    rise = rng.uniform(0.05, 0.2, (10, 10))
    for (i, j), h in np.ndenumerate(rise):
        x, y = 8.0 * i - 36, 8.0 * j - 36
        for step in range(8):
            r, z = 3.5 - 0.3 * step - 0.15, h * (step + 1) / 2
            for dx, dy in ((r, 0), (-r, 0), (0, r), (0, -r)):
                size = [0.15, r + 0.15, z] if dx else [r - 0.15, 0.15, z]
                add_geom(spec.worldbody, type=GEOM.mjGEOM_BOX, size=size, pos=[x + dx, y + dy, z])
        add_geom(spec.worldbody, type=GEOM.mjGEOM_BOX, size=[1.1, 1.1, 4.5 * h], pos=[x, y, 4.5 * h])

    def height(x: Array, y: Array) -> Array:
        i, j = ((x + 40) // 8).astype(int), ((y + 40) // 8).astype(int)
        r = np.maximum(abs((x + 40) % 8 - 4), abs((y + 40) % 8 - 4))
        return np.asarray(rise[i, j] * np.clip(np.ceil((3.5 - r) / 0.3), 0, 9))

    return height


def _hills(x: Array, y: Array) -> Array:
    return np.asarray(0.5 + 0.3 * np.sin(0.7 * x) * np.cos(0.5 * y) + 0.15 * np.sin(2.1 * x + 1.3 * y))


def _rough_grid(rng: np.random.Generator, n: int) -> tuple[Array, Array, Array]:
    x, y = np.meshgrid(np.linspace(-40, 40, n), np.linspace(-40, 40, n))
    return x, y, _hills(x, y) + rng.uniform(-0.03, 0.03, (n, n))


def hfield(spec: Any, rng: np.random.Generator) -> Height:
    """80 x 80 m of rough hills as one 801 x 801 height field."""
    z = _rough_grid(rng, 801)[2]
    size = [40, 40, np.ptp(z), 0.1]
    spec.add_hfield(name="torchray_hills", nrow=801, ncol=801, size=size, userdata=z.ravel())
    add_geom(spec.worldbody, type=GEOM.mjGEOM_HFIELD, hfieldname="torchray_hills", pos=[0, 0, z.min()])
    return _hills


def town(spec: Any, rng: np.random.Generator) -> Height:
    """One static mesh of 500,000 triangles: rough hills with 150 blocks standing on them."""
    n = 501
    x, y, z = _rough_grid(rng, n)
    for cx, cy, w, h in rng.uniform([-38, -38, 0.5, 1], [38, 38, 2, 5], (150, 4)):
        z[(abs(x - cx) < w) & (abs(y - cy) < w)] = 1 + h
    a = (np.arange(n - 1)[:, None] * n + np.arange(n - 1)).ravel()
    faces = np.stack([a, a + 1, a + n + 1, a, a + n + 1, a + n], 1)
    spec.add_mesh(
        name="torchray_town",
        uservert=np.stack([x, y, z], -1).ravel(),
        userface=faces.ravel(),
        inertia=mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL,
    )
    add_geom(spec.worldbody, type=GEOM.mjGEOM_MESH, meshname="torchray_town", contype=0, conaffinity=0)
    return lambda px, py: z[np.rint((py + 40) / 0.16).astype(int), np.rint((px + 40) / 0.16).astype(int)]
