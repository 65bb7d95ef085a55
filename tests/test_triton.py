"""What only the CUDA kernel has: its plans, its queue of surfaces, its groups, its orders of rays and its arguments."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from tests import test_shortcuts as shortcuts
from tests.conftest import Kernel
from tests.helpers import CUBE_FACES, CUBE_VERTICES, DOWN, X, cast, close, floats, mj_rays, posed, state_from
from tests.test_random_scenes import KINDS, random_world
from torchray import HeightField, Mesh, Scene

pytest.importorskip("triton", reason="Triton is not installed on this platform")

import triton
import triton.language as tl

from torchray_kernels import layout
from torchray_kernels.query import Geometry, Hits, Poses, Rays
from torchray_kernels.triton import launch, sorting
from torchray_kernels.triton.plan import DEFAULT, using

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TRITON = Kernel("triton", DEVICE)
pytestmark = pytest.mark.cuda if DEVICE == "cuda" else pytest.mark.triton
CUBE = Mesh(CUBE_VERTICES, CUBE_FACES)


def test_every_plan_gives_the_same_hits_and_they_are_mujocos():
    model, datas, origins, directions = random_world(KINDS + KINDS[:0:-1], np.random.default_rng(5))
    query = TRITON, Scene.from_mujoco(model), origins[0, :200], directions[0, :200], state_from(datas[:1])
    hits = cast(*query)
    distance, geom_id, _ = mj_rays(model, datas[0], *query[2:4])
    assert len(set(geom_id)) > 10
    close(hits["distance"][0], distance, 1e-3)
    close(hits["geom_id"][0], geom_id)
    with using(DEFAULT._replace(patience=4, order="sorted")):
        for name, values in cast(*query).items():
            close(values, hits[name], 0)


@pytest.mark.parametrize(("kind", "count"), [("static", 70), ("variable", 70), ("moving", 60), ("moving", 140)])
def test_a_warp_may_meet_more_surfaces_than_its_queue_holds(kind, count):
    """Every ray passes the boxes of all the wedges, and hits only its own."""
    tips = np.linspace(-1, 1, count)
    corners = [[(0, -9, -9), (0, y - 0.005, 9), (0, y + 0.005, 9), (0, 9, -9)] for y in tips]
    wedges = [Mesh(four, [[0, 1, 2], [3, 3, 3]]) for four in corners]
    scene = Scene.from_arrays(wedges, pos=[(1 + i, 0, 0) for i in range(count)], body=[int(kind == "moving")] * count)
    scene = scene.with_variables(num_envs=1, geoms=range(30, count)) if kind == "variable" else scene
    last = np.arange(count - 3, count)
    hits = cast(TRITON, scene, [(0, tips[i], 8.999) for i in last], X, posed([(0, 0, 0)]), max_distance=200)
    close(hits["geom_id"][0], last)
    close(hits["distance"][0], 1 + last)


def test_moving_geoms_are_found_among_more_groups_than_a_warp_tests_at_once():
    rng, count = np.random.default_rng(0), 1300
    centres = np.stack([*np.divmod(rng.permutation(count), 40), np.zeros(count)], 1)
    scene = Scene.from_arrays(["sphere"] * count, size=[0.3] * count, body=np.arange(1, count + 1))
    aimed = np.r_[rng.choice(count, 12), np.abs(centres).sum(1).argsort()[[0, -1]], centres[:, 1].argsort()[[0, -1]]]
    hits = cast(TRITON, scene, centres[aimed] + (0, 0, 2), DOWN, posed([centres]))
    close(hits["geom_id"][0], aimed)
    close(hits["distance"], 1.7)


def with_root_word(geometry, word, value):
    root, surfaces = int(geometry.geoms[0, layout.GEOM_ROOT]) >> layout.TAG_BITS, geometry.surfaces.clone()
    surfaces[root:].view(-1)[word] = value
    return geometry._replace(surfaces=surfaces)


def hits_of(geometry, origins, directions, **options):
    rays = (floats(part).to(DEVICE) for part in (origins, directions))
    return shortcuts.cast(geometry, *rays, kernel_name="triton", **options)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("ground", shortcuts.GROUNDS)
def test_a_walk_over_a_grid_gives_what_the_tree_does_bit_for_bit(ground, seed):
    if launch.INTERPRETED and seed:
        pytest.skip("the interpreter is slow; --ptx runs it")
    rng = np.random.default_rng(seed)
    heights, half, corners = shortcuts.grid_of(ground, rng)
    turn, pos = Rotation.from_rotvec(0.3 * (seed == 1) * rng.normal(size=3)), 300 * (seed == 2) * rng.normal(size=3)
    scene = Scene.from_arrays([HeightField(heights, half_size=half)], pos=[pos], quat=[turn.as_quat(scalar_first=True)])
    some = np.s_[:3, ::32] if launch.INTERPRETED else np.s_[:, ::4]
    origins, directions = (part[some] @ turn.as_matrix().T for part in shortcuts.rays_at(corners, rng))
    geometry, options = scene.geometry(DEVICE), shortcuts.OPTIONS[seed]
    both = geometry, with_root_word(geometry, layout.ROOT_FLOOR, 0)
    by_grid, by_tree = (hits_of(one, origins + pos, directions, **options) for one in both)
    assert by_grid[1].float().mean() > 0.1
    assert all(map(torch.equal, by_grid, by_tree))


@pytest.mark.parametrize("word", [layout.ROOT_PATCHES, layout.ROOT_FLOOR])
@pytest.mark.parametrize("value", [-(2**31), 2**31 - 1])
def test_a_grid_that_does_not_fit_its_tensor_is_not_walked(word, value):
    geometry = Scene.from_arrays([HeightField(np.ones((9, 9)), half_size=(1, 1))]).geometry(DEVICE)
    close(hits_of(with_root_word(geometry, word, value), [[(0.1, 0.2, 3)]], [[DOWN]])[0], 2)


def orders_of(origins, directions):
    rays = (part.to(DEVICE) for part in torch.broadcast_tensors(floats(origins), floats(directions)))
    orders = launch.ray_order(Rays(*rays, 0.0, 5.0), 4096, DEFAULT).cpu().numpy()
    assert (np.sort(orders) == np.arange(orders.shape[1])).all()
    return orders


GRID = np.stack(np.meshgrid(np.linspace(-0.8, 0.8, 64), np.linspace(-0.4, 0.4, 32)), -1).reshape(1, -1, 2)
FAN = np.concatenate([np.ones((1, 2048, 1)), GRID], -1)


def sides_of(pixels):
    """Of each warp's pixels. A row has sides of 0 and 31, and a tile of 8 x 4 has 3 and 7."""
    return np.ptp(np.stack(np.divmod(pixels, 64), -1).reshape(-1, 32, 2), axis=1)


@pytest.mark.parametrize(("origins", "directions"), [((9, 9, 9), FAN), (FAN[..., ::-1].copy(), DOWN)])
def test_sorting_turns_rows_into_tiles(origins, directions):
    assert sides_of(orders_of(origins, directions)).sum(1).mean() < 16


def test_environments_on_different_frames_of_a_pattern_each_get_an_order():
    shuffles = np.stack([np.random.default_rng(seed).permutation(2048) for seed in range(3)])
    pixels = np.take_along_axis(shuffles, orders_of((0, 0, 0), FAN[0, shuffles]), 1)
    assert sides_of(pixels).sum(1).mean() < 16


def test_bad_rays_and_more_than_a_program_sorts_all_get_a_place():
    directions = np.tile(FAN, (1, 17, 1))[:, :-5]
    origins = np.zeros_like(directions)
    origins[0, 0], origins[0, 5, 1], directions[0, 7], directions[0, 9, 0] = np.nan, 1e30, 0, np.inf
    assert orders_of(origins, directions).shape[1] == directions.shape[1] > sorting.RUN.value


@triton.jit
def list_tiles(order, rays, columns):
    place = tl.minimum(tl.arange(0, 2048), rays - 1)
    tl.store(order + place, sorting.in_tiles(place, rays, columns, 4))


@pytest.mark.parametrize(("rays", "columns"), [(2048, 64), (187, 17), (100, 7), (33, 1), (90, 45), (64, 21)])
def test_tiles_of_any_width_have_every_ray(rays, columns):
    order = torch.zeros(rays, dtype=torch.int32, device=DEVICE)
    list_tiles[(1,)](order, rays, columns)
    close(order.sort().values, np.arange(rays))
    if columns == 64:
        close(sides_of(order.cpu().numpy()), (3, 7))


def launches_of(envs, rays, shift, spacing):
    """A cast down onto moving balls, whose inputs are views with this offset and these gaps."""

    def view(values, *shape):
        room = torch.zeros(shift + spacing * np.prod(shape), device=DEVICE)
        return room[shift::spacing].view(shape).copy_(floats(values).expand(shape))

    geometry = Scene.from_arrays(["sphere"] * 130, size=[1] * 130, body=[1] * 130).geometry(DEVICE)
    given = Rays(view((0, 0, 3), envs, rays, 3), view(DOWN, 1, rays, 3), 0.0, 9.0, gain=view(2, envs, rays))
    poses = Poses(view(0, envs, 2, 3), view((1, 0, 0, 0), envs, 2, 4))
    hits, found = Hits(torch.empty(shift + envs * rays, device=DEVICE)[shift:].view(envs, rays)), []
    launch.trace(Geometry(*geometry), given, poses, hits, lambda one: (found.append(one), launch.run(one)))
    close(hits.distance, 4)
    return found


LAYOUTS = [(1, 1, 0, 1), (16, 32, 0, 1), (3, 5, 1, 16), (2, 33, 3, 3)]


@pytest.mark.parametrize("layout", LAYOUTS[::2])
def test_views_may_begin_anywhere_and_have_any_strides(layout):
    assert [one.kernel.fn.__name__ for one in launches_of(*layout)] == ["cull", "place", "cast"]


@pytest.mark.skipif(launch.INTERPRETED, reason="the interpreter compiles nothing")
def test_no_size_stride_or_alignment_compiles_anything_again():
    launches = [one for layout in LAYOUTS for one in launches_of(*layout)]
    compiled = {one.kernel.run(*one.arguments, grid=(1,), warmup=True, **one.options).hash for one in launches}
    assert len(compiled) == 3
