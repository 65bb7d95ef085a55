"""The error bound of docs/limits.md, and triangles with little or no area. `pytest -s` prints the errors."""

import mujoco
import numpy as np
import pytest

import torchray
from tests.helpers import (
    CUBE_FACES,
    CUBE_VERTICES,
    DOWN,
    cast,
    close,
    data_at,
    floats,
    grid_mesh,
    mj_rays,
    model_of,
    posed,
    run,
    state_from,
)
from torchray import HeightField, Mesh, Scene
from torchray_kernels.build import cutting

# Across the surface, as a fraction of the distance from the world's origin plus the length of the ray.
BOUND = 1e-6
KINDS = ("sphere", "capsule", "ellipsoid", "cylinder", "box", "mesh", "hfield")
AWAY = np.array([0.6, -0.64, 0.48])
LEVEL, TILTED = np.array([1.0, 0, 0, 0]), np.array([7, 2, -1, 3]) / 8
# No float32 holds these.
HUGE, ASIDE = 9876.54321, np.array([7000.1, -3000.2, 0])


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


def matrix_of(quat):
    matrix = np.zeros(9)
    mujoco.mju_quat2Mat(matrix, quat / np.linalg.norm(quat))
    return matrix.reshape(3, 3)


def rounded(origins, directions):
    origins, directions = (floats(part).double().numpy() for part in (origins, directions))
    return origins, directions / np.linalg.norm(directions, axis=1, keepdims=True)


def rays_at_the_ground(turn, count=200):
    """From about a metre above z = 0 in these axes, most of them near the origin."""
    rng = np.random.default_rng(0)
    targets = rng.uniform(-1, 1, (count, 3)) * (1, 1, 0) * (1 + 1000 * rng.random((count, 1)) ** 12)
    offsets = rng.uniform((-2, -2, 0.5), (2, 2, 1.5), (count, 3))
    return rounded((targets + offsets) @ turn.T, -offsets @ turn.T)


def assert_within_the_bound(distance, origins, directions, expected, normal):
    bound = BOUND * (np.linalg.norm(origins + expected[:, None] * directions, axis=1) + expected)
    worst = (np.abs((distance - expected) * (normal * directions).sum(-1)) / bound).max()
    print(f"{worst:.2f} of the bound")
    assert worst <= 1


def sloping(points):
    """Heights that stay exact in float32, at the points of the grids below."""
    return points[..., 0] / 16 - points[..., 1] / 32


@pytest.mark.parametrize("quat", [LEVEL, TILTED], ids=["level", "tilted"])
@pytest.mark.parametrize("place", ["centred", "aside", "moving aside", "written"])
@pytest.mark.parametrize("kind", ["mesh", "field"])
def test_a_ground_of_huge_triangles_keeps_to_the_bound_and_to_its_face_ids(kernel, kind, place, quat):
    turn, shift = matrix_of(quat), ASIDE * ("aside" in place)
    x, y = np.linspace(-9600, 9600, 4), np.linspace(-8000, 8000, 2)
    heights = sloping(np.stack(np.meshgrid(x, y), -1))
    rest, shift[2] = heights * (place != "written"), sloping(shift)
    surface = grid_mesh(x, y, rest) if kind == "mesh" else HeightField(rest, half_size=(9600, 8000))
    pose = {"body": [1], "pos": [shift]} if "moving" in place else {"pos": [turn @ shift], "quat": [quat]}
    scene = Scene.from_arrays([surface], geom_names=["ground"], **pose)
    if place == "written" and kind == "mesh":
        scene = scene.with_variables(num_envs=2, vertices="ground")
        scene.set_vertices("ground", grid_mesh(x, y, heights).vertices[None], rows=[1])
    elif place == "written":
        scene = scene.with_variables(num_envs=2, heights="ground")
        scene.set_heights("ground", heights[None], rows=[1])
    normal = turn @ (-1 / 16, 1 / 32, 1) / np.linalg.norm([1 / 16, 1 / 32, 1])
    along = np.cross(normal, turn[:, 1]) / np.linalg.norm(np.cross(normal, turn[:, 1]))
    origins, directions = rays_at_the_ground(np.c_[along, np.cross(normal, along), normal])
    hits = cast(kernel, scene, origins, directions, posed([(0, 0, 0)] * 2, [quat] * 2))
    expected = -(origins @ normal) / (directions @ normal)
    assert_within_the_bound(hits["distance"][1], origins, directions, expected, normal)
    close(hits["normal"][1], normal)
    cell, within = np.divmod(
        (((origins + expected[:, None] * directions) @ turn - shift)[:, :2] + (9600, 8000)), (6400, 16000)
    )
    assert np.array_equal(hits["face_id"][1], 2 * cell[:, 0] + (within[:, 1] / 16000 > within[:, 0] / 6400))


@pytest.mark.parametrize("quat", [LEVEL, TILTED], ids=["level", "tilted"])
def test_the_base_of_a_wide_field_of_fine_cells_does_not_show_through_its_lowest_ground(kernel, quat):
    turn = matrix_of(quat)
    scene = Scene.from_arrays([HeightField(np.zeros((3, 2001)), half_size=(2000, 2))], quat=[quat])
    origins, directions = rays_at_the_ground(turn)
    expected = -(origins @ turn[:, 2]) / (directions @ turn[:, 2])
    on = np.abs((origins + expected[:, None] * directions) @ turn[:, 1]) < 1.9
    hits = cast(kernel, scene, origins[on], directions[on])
    assert_within_the_bound(hits["distance"], origins[on], directions[on], expected[on], turn[:, 2])


@pytest.mark.parametrize("moving", [False, True])
@pytest.mark.parametrize(
    ("shape", "pos"),
    [
        ('type="mesh" mesh="slab"', (0, 0, 0)),
        ('type="hfield" hfield="flat"', ASIDE),
        (f'type="box" size="{HUGE} {HUGE} {HUGE}"', ASIDE - (0, 0, HUGE)),
        (f'type="cylinder" size="{HUGE} {HUGE}"', (0, 0, -HUGE)),
        (f'type="ellipsoid" size="{HUGE} {HUGE} 0.3"', (0, 0, -0.3)),
        (f'type="plane" size="{HUGE} {HUGE} 1"', ASIDE),
        ('type="plane" size="0 0 1"', ASIDE),
    ],
    ids=["mesh", "hfield", "box", "cylinder", "ellipsoid", "plane", "endless plane"],
)
def test_huge_shapes_from_mujoco_keep_to_the_bound_far_from_their_centres(kernel, shape, pos, moving):
    assets = f"""<asset><mesh name="slab" vertex="{words(CUBE_VERTICES * (HUGE, 8000, 50) + ASIDE - (0, 0, 50))}"/>
      <hfield name="flat" nrow="2" ncol="2" size="{HUGE} {HUGE} 1 1"/></asset>"""
    geom = f'<geom {shape} pos="{words(pos)}"/>'
    model = model_of(f'<body mocap="{str(moving).lower()}" quat="{words(TILTED)}">{geom}</body>', assets)
    data, rays = data_at(model, model.qpos0), rays_at_the_ground(matrix_of(TILTED))
    expected, _, normal = mj_rays(model, data, *rays)
    hits = cast(kernel, Scene.from_mujoco(model), *rays, posed([(0, 0, 0)], [TILTED]))
    assert hits["hit"].all()
    assert_within_the_bound(hits["distance"][0], *rays, expected, normal)
    close(hits["normal"][0], normal)


@pytest.mark.parametrize("kind", ["capsule", "cylinder"])
@pytest.mark.parametrize(("half_length", "centre"), [(50, 0), (HUGE, 0), (HUGE, HUGE - 1)])
def test_long_rods_keep_to_the_bound_also_for_rays_nearly_along_them(kernel, kind, half_length, centre):
    rng, turn = np.random.default_rng(0), matrix_of(TILTED)
    model = model_of(
        f'<geom type="{kind}" size="0.05 {half_length}" pos="{words(centre * turn[:, 2])}" quat="{words(TILTED)}"/>'
    )
    angle, slope = rng.uniform(0, 2 * np.pi, 300), 10 ** rng.uniform(-4.3, 0.5, (300, 1))
    outward = np.c_[np.cos(angle), np.sin(angle), np.zeros(300)]
    back = (slope * outward - (0, 0, 1)) * rng.uniform(1, 2, (300, 1)) / slope**0.35
    # Some are aimed at the near end.
    targets = np.r_[0.05 * outward[:250], 0.02 * outward[250:] + (0, 0, centre - half_length)]
    back[250:] = 0.5 * outward[250:] - (0, 0, 1)
    rays = rounded((targets + back) @ turn.T, -back @ turn.T)
    expected, _, normal = mj_rays(model, data_at(model, model.qpos0), *rays)
    hits = cast(kernel, Scene.from_mujoco(model), *rays)
    assert hits["hit"].all()
    assert_within_the_bound(hits["distance"], *rays, expected, normal)


def test_a_ray_that_closes_in_on_a_capsule_by_a_fraction_of_a_milliradian(kernel):
    scene = Scene.from_arrays(["capsule"], size=[(0.05, 50)])
    hits = cast(kernel, scene, (0.029270645, 0.049636222, -67.449554), (-4.1888774e-4, 4.7214974e-7, 0.99999994))
    close(hits["distance"], 56.035, 1e-3)


@pytest.mark.parametrize("most", [cutting.MAX_ADDED, 200])
def test_the_pieces_of_a_closed_mesh_share_every_edge_exactly(monkeypatch, most):
    monkeypatch.setattr(cutting, "MAX_ADDED", most)
    triangles = ((CUBE_VERTICES * (HUGE, 300, 5) + (7000, 299, -5)) @ matrix_of(TILTED).T)[CUBE_FACES]
    pieces = cutting.cut(triangles, np.zeros(12, int))
    corners = np.r_[np.delete(triangles, pieces.parents, 0), pieces.of(triangles)]
    ends = np.roll(corners, 1, 1)
    assert 12 < len(corners) <= 12 + most
    assert sorted(np.c_[corners, ends].reshape(-1, 6).tolist()) == sorted(np.c_[ends, corners].reshape(-1, 6).tolist())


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
