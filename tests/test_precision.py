"""The error bound of docs/limits.md, and triangles with little or no area. `pytest -s` prints the errors."""

import numpy as np
import pytest

import torchray
from tests.helpers import CUBE_VERTICES, DOWN, cast, close, data_at, floats, mj_rays, model_of, run, state_from
from torchray import Mesh, Scene

# Across the surface, as a fraction of the distance from the world's origin plus the length of the ray.
BOUND = 1e-6
KINDS = ("sphere", "capsule", "ellipsoid", "cylinder", "box", "mesh", "hfield")
AWAY = np.array([0.6, -0.64, 0.48])


def words(values):
    return " ".join(map(str, np.ravel(values)))


def one_shape(kind, size, centre, joint=""):
    assets = f"""<asset><mesh name="m" vertex="{words(CUBE_VERTICES * (1, 0.8, 0.6))}" scale="{words([size] * 3)}"/>
      <hfield name="h" nrow="2" ncol="2" size="{words([size] * 4)}" elevation="0 1 1 2"/></asset>"""
    shape = {"mesh": 'mesh="m"', "hfield": 'hfield="h"'}.get(kind, f'size="{words(size * np.array([1, 0.8, 0.6]))}"')
    return model_of(
        f"""<body pos="{words(centre)}" euler="20 30 40">{joint}<inertial pos="0 0 0" mass="1" diaginertia="1 1 1"/>
        <geom type="{kind}" {shape}/></body>""",
        assets,
    )


@pytest.mark.parametrize(
    ("offset", "size", "distance"), [(0, 0.5, 3), (1e3, 0.5, 3), (1e4, 0.5, 3), (0, 1e-3, 100), (0, 1e-2, 1e3)]
)
def test_distances_keep_to_the_bound(kernel, offset, size, distance):
    rng, centre, worst = np.random.default_rng(0), offset * AWAY + 0.1, 0
    for i, kind in enumerate(KINDS):
        model = one_shape(kind, size, centre, "<freejoint/>" * (i % 2))
        data, around = data_at(model, model.qpos0), rng.normal(size=(300, 3))
        origins = floats(centre + distance * around / np.linalg.norm(around, axis=1, keepdims=True)).double().numpy()
        directions = floats((centre + rng.uniform(-0.3, 0.3, (300, 3)) * size - origins) / distance).numpy()
        # mj_ray starts near the shape, where its own quadratics lose nothing.
        reach = {"min_distance": distance - 4 * size, "max_distance": 2 * distance}
        expected, _, normal = mj_rays(model, data, origins, directions, **reach)
        hits = cast(kernel, Scene.from_mujoco(model), origins, directions, state_from([data]), max_distance=2e3)
        assert hits["hit"].all()
        close(np.linalg.norm(hits["normal"], axis=-1), 1)
        worst = max(worst, np.abs((hits["distance"][0] - expected) * (normal * directions).sum(1)).max())
    print(f"{kernel.name}: {size} m shapes {offset} m out, seen from {distance} m: {1e3 * worst:.4f} mm")
    assert worst <= BOUND * (offset + distance)


def test_a_camera_over_a_mesh_whose_vertices_lie_a_kilometre_out(kernel):
    centre = 1e3 * AWAY
    slope = Mesh(centre + np.array([(-40, -40, -6), (40, -40, 2), (0, 40, -2)]), [(0, 1, 2)])
    model = one_shape("sphere", 0.01, centre, "<freejoint/>")
    data, lens = data_at(model, model.qpos0), torchray.Pinhole.from_fov(width=16, height=12, horizontal_deg=60)
    scene = Scene.from_arrays([slope], body_names=["world", "head"])
    camera = torchray.DepthCamera(
        scene, torchray.Mount("head", pos=(0.1, 0, 0)), lens, max_distance=30, outputs=["range"], kernel=kernel.name
    )
    ranges = run(camera.to(kernel.device), state_from([data]))
    turn, normal = data.xmat[1].reshape(3, 3), np.array([-0.1, 0, 1]) / np.hypot(0.1, 1)
    cosine = (lens.directions().double().numpy() @ turn.T @ normal).ravel()
    gap, seen = normal @ ((0, 0, -2) - 0.1 * turn[:, 0]), ranges["valid"].numpy().ravel()
    worst = np.abs(ranges["range"].numpy().ravel() * cosine - gap)[seen].max()
    print(f"{kernel.name}: a camera 1 km out: {1e3 * worst:.4f} mm")
    assert seen[cosine < -0.2].all()
    assert worst <= BOUND * 1e3


def mesh_of(corners):
    corners = np.reshape(corners, (-1, 3))
    return Mesh(corners, np.arange(len(corners)).reshape(-1, 3))


def test_triangles_without_area_hide_nothing_and_duplicates_count_once(kernel):
    ground = [(-9, -9, 0), (9, -9, 0), (0, 9, 0)]
    point, edge, line = [(0, 0, 1)] * 3, [(0, 0, 1), (0, 0, 1), (1, 1, 1)], [(-1, -1, 1), (0, 0, 1), (1, 1, 1)]
    scene = Scene.from_arrays([mesh_of([point, edge, line, [(0, 0, 1), (0, 0, 2), (0, 0, 3)], *[ground] * 20])])
    origins = [(x, x, 5) for x in np.linspace(-1, 1, 33)]
    hits = cast(kernel, scene, origins, DOWN)
    close(hits["distance"], 5)
    close(hits["normal"], (0, 0, 1))
    assert (hits["face_id"] >= 4).all()
    assert not cast(kernel, Scene.from_arrays([mesh_of([point, edge, line])]), origins, DOWN)["hit"].any()


def test_rays_aimed_at_a_line_of_a_triangle_end_on_it_or_behind_it(kernel):
    rng = np.random.default_rng(0)
    start, along = rng.uniform(-1, 1, (2, 200, 1, 3))
    lines = start + along * np.array([0, 0.37, 1])[:, None]
    origins = rng.uniform(-1, 1, (200, 3)) + np.array([0, 0, 6])
    directions = (start + 0.6 * along)[:, 0] - origins
    hits = cast(kernel, Scene.from_arrays([mesh_of(lines)]), origins, directions)
    hit, face = hits["hit"], hits["face_id"][hits["hit"]]
    assert all(np.isfinite(values).all() for values in hits.values())
    close(np.linalg.norm(hits["normal"][hit], axis=1), 1)
    low, high = lines[face].min(1) - 1e-4, lines[face].max(1) + 1e-4
    assert ((low <= hits["point"][hit]) & (hits["point"][hit] <= high)).all()


@pytest.mark.parametrize("width", [1e-3, 1e-5, 1e-7])
def test_no_ray_passes_through_a_band_of_slivers(kernel, width):
    rng = np.random.default_rng(0)
    y = np.r_[-1, width * np.arange(-50, 51), 1]
    ends = np.stack(np.broadcast_arrays(np.array([-5.0, 5]), y[:, None], 0), -1).reshape(-1, 3)
    first = 2 * np.arange(len(y) - 1)[:, None]
    sheet = Mesh(ends, (first + np.array([0, 1, 3, 0, 3, 2])).reshape(-1, 3))
    targets = rng.uniform(-1, 1, (300, 3)) * (4, 50 * width, 0)
    offsets = rng.uniform((-2, -2, 1), (2, 2, 3), (300, 3))
    hits = cast(kernel, Scene.from_arrays([sheet]), targets + offsets, -offsets)
    assert hits["hit"].all()
    close(hits["normal"], (0, 0, 1), 1e-4)
    close(hits["distance"], np.linalg.norm(offsets, axis=1), 1e-4)
