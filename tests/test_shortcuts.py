"""The CPU's short cuts for crowded rays give, bit for bit, what a ray gets alone from the tree."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from tensordict import TensorDict

from tests.helpers import floats
from torchray import HeightField, Mesh, RayCast, Scene
from torchray.kernels import load_kernel
from torchray_kernels import layout
from torchray_kernels.query import Hits, Poses, Rays

OUTPUTS = "distance hit normal face_id"
SIDE = 32
GROUNDS = {
    "rough": lambda rng, shape: 0.2 + 0.1 * rng.random(shape),
    "below zero": lambda rng, shape: 0.1 * rng.normal(size=shape),
    "terraces": lambda rng, shape: 0.15 * rng.integers(0, 3, shape // 6 + 1).repeat(6, 0).repeat(6, 1),
    "spikes": lambda rng, shape: 0.1 + 3 * (rng.random(shape) < 0.03),
    "slope": lambda rng, shape: 0.02 * np.indices(shape).sum(0),
}


def cast(geometry, origins, directions, **options):
    query = {"min_distance": 0.0, "max_distance": 50.0, "outputs": OUTPUTS} | options
    return torch.ops.torchray.cast(*geometry, None, None, origins, directions, **query)


def assert_same_alone(geometry, origins, directions, **options):
    """For sets of rays [sets, rays, 3]. Returns the share that hit."""
    origins, directions = torch.broadcast_tensors(floats(origins), floats(directions))
    crowded = cast(geometry, origins.contiguous(), directions.contiguous(), columns=SIDE, **options)
    lone = cast(geometry, origins.reshape(-1, 1, 3), directions.reshape(-1, 1, 3), **options)
    for together, alone in zip(crowded, lone, strict=True):
        assert torch.equal(together.flatten(), alone.flatten())
    return float(crowded[1].float().mean())


def rays_at(corners, rng):
    """Patches of rays at the corners, edges and insides of a grid's cells, from every kind of origin."""
    origins, targets = [], []
    for _ in range(24):
        row, column = (rng.integers(0, n - 1) + np.arange(SIDE) // 4 for n in corners.shape[:2])
        row, column = row.clip(max=len(corners) - 2)[:, None], column.clip(max=corners.shape[1] - 2)
        other = corners[row + rng.integers(0, 2, (SIDE, SIDE)), column + rng.integers(0, 2, (SIDE, SIDE))]
        share = rng.choice([0, 0.5, rng.random()], (SIDE, SIDE, 1))
        aims = (corners[row, column] * (1 - share) + other * share).reshape(-1, 3)
        aims += rng.choice([0, 0, 1e-6, 0.02]) * rng.normal(size=aims.shape)
        way = rng.choice([[0, 0, 1], [1, 0, 1], [0, -1, 0.5], [1, 1, 0.6], rng.normal(size=3), rng.random(3)])
        eye = aims[rng.integers(len(aims))] + way * rng.choice([0.3, 2, 20])
        for start in (np.broadcast_to(eye, aims.shape), aims + way, eye + 0.05 * rng.normal(size=aims.shape)):
            origins.append(start)
            targets.append(aims)
    return np.stack(origins), np.stack(targets) - np.stack(origins)


def grid_of(ground, rng):
    shape, half = rng.integers(30, 70, 2), rng.uniform(1, 4, 2)
    heights = GROUNDS[ground](rng, shape)[: shape[0], : shape[1]]
    x, y = np.meshgrid(*(np.linspace(-size, size, n) for size, n in zip(half, shape[::-1], strict=True)))
    return heights, half, np.stack([x, y, heights], -1)


OPTIONS = [{}, {"cull_backfaces": True}, {"min_distance": 1.0, "max_distance": 2.2}]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("ground", GROUNDS)
def test_a_walk_over_a_height_field(ground, seed):
    rng = np.random.default_rng(seed)
    heights, half, corners = grid_of(ground, rng)
    turn, pos = Rotation.from_rotvec(0.3 * (seed == 1) * rng.normal(size=3)), 300 * (seed == 2) * rng.normal(size=3)
    scene = Scene.from_arrays([HeightField(heights, half_size=half)], pos=[pos], quat=[turn.as_quat(scalar_first=True)])
    origins, directions = (part @ turn.as_matrix().T for part in rays_at(corners, rng))
    for options in OPTIONS:
        assert assert_same_alone(scene.geometry(), origins + pos, directions, **options) > 0.1


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("ground", GROUNDS)
def test_the_quick_test_of_a_leaf(ground, seed):
    rng = np.random.default_rng(seed)
    corners = grid_of(ground, rng)[2] * [1, 0.01**seed, 1] + 40 * seed
    rows, columns, _ = corners.shape
    a = (np.arange(rows - 1)[:, None] * columns + np.arange(columns - 1)).ravel()
    faces = np.stack([a, a + 1, a + columns + 1, a, a + columns + 1, a + columns], 1).reshape(-1, 3)
    scene = Scene.from_arrays([Mesh(corners.reshape(-1, 3), np.r_[faces, faces[::7], faces[::11, [0, 1, 1]]])])
    for options in OPTIONS:
        assert assert_same_alone(scene.geometry(), *rays_at(corners, rng), **options) > 0.1


def test_a_walk_over_each_environments_own_heights():
    rng = np.random.default_rng(0)
    heights, half, corners = grid_of("terraces", rng)
    origins, directions = (floats(part[:6]) for part in rays_at(corners, rng))
    lowered = floats(heights) - torch.linspace(0, 0.3, 6)[:, None, None]
    world = Scene.from_arrays([HeightField(heights + 1, half_size=half)], geom_names=["ground"])
    world = world.with_variables(num_envs=6, heights=["ground"])
    world.set_heights("ground", lowered)
    state = TensorDict({"origins": origins, "directions": directions}, batch_size=[6])
    crowded = RayCast(world, max_distance=50)(state)["distance"]
    for env, own in enumerate(lowered):
        geometry = Scene.from_arrays([HeightField(own, half_size=half)]).geometry()
        assert torch.equal(crowded[env], cast(geometry, origins[env, :, None], directions[env, :, None])[0][:, 0])


@pytest.mark.parametrize("word", [layout.ROOT_PATCHES, layout.ROOT_FLOOR])
@pytest.mark.parametrize("value", [-(2**31), -1, 2**31 - 1])
def test_a_grid_that_does_not_fit_its_tensor_is_not_walked(word, value):
    rng = np.random.default_rng(0)
    heights, half, corners = grid_of("rough", rng)
    geoms, surfaces, *rest = Scene.from_arrays([HeightField(heights, half_size=half)]).geometry()
    root, surfaces = int(geoms[0, layout.GEOM_ROOT]) >> layout.TAG_BITS, surfaces.clone()
    assert surfaces[root:].view(-1)[word] > 0
    surfaces[root:].view(-1)[word] = value
    assert assert_same_alone((geoms, surfaces, *rest), *rays_at(corners, rng)) > 0.1


@pytest.mark.parametrize("rays", [187, 2304, 9001])
@pytest.mark.parametrize("order", ["rows", "none"])
@pytest.mark.parametrize("scaled", ["", "gain", "offset", "gain offset", "lens depth", "lens depth depth_limits"])
def test_a_shared_pattern_gives_what_each_environments_copy_of_it_does(rays, order, scaled):
    rng, envs, frames = np.random.default_rng(rays), 20, 2
    heights, half, _ = grid_of("rough", rng)
    geometry = Scene.from_arrays([HeightField(heights, half_size=half)]).geometry()
    row, column = np.divmod(np.arange(rays), 48)
    directions = np.c_[column / 24 - 1, row / row.max() - 0.5, -np.ones(rays)]
    directions = rng.normal(size=(rays, 3)) if order == "none" else directions
    origins = 0.01 * rng.normal(size=(rays, 3))
    directions[100], origins[150] = 0, np.inf
    pos, quat = rng.normal([0, 0, 1], 0.2, (envs, frames, 3)), rng.normal([1, 0, 0, 0], 0.1, (envs, frames, 4))
    pos[3, 1] = np.nan
    scales = {"gain": floats(rng.random((1, rays))), "offset": floats(rng.random((envs, 1)))}
    scales |= {"lens": floats(rng.normal([1, 0, 0, 0, 0, -1], [0.1] * 3 + [0] * 3, (envs, 1, 6)))}
    scales |= {"depth": True, "depth_limits": True}
    more = {name: scales[name] for name in scaled.split()} | {"frame_pos": floats(pos), "frame_quat": floats(quat)}
    results = []
    for copies in (1, envs):
        pattern = (floats(part).repeat(copies, 1, 1) for part in (origins, directions))
        hits = Hits(torch.zeros(envs, frames * rays), torch.zeros(envs, frames * rays, dtype=torch.bool))
        load_kernel("warp", "cpu").trace(geometry, Rays(*pattern, 0.1, 3.0, columns=48, **more), Poses(), hits)
        results.append(hits)
    assert results[0].hit.float().mean() > 0.2
    assert torch.equal(results[0].distance, results[1].distance)
    assert torch.equal(results[0].hit, results[1].hit)
