"""Small scenes with known answers, on every kernel."""

import itertools

import mujoco
import numpy as np
import pytest

import torchray
from tests.helpers import (
    CUBE_FACES,
    CUBE_VERTICES,
    DOWN,
    FLOOR,
    UP,
    X,
    about,
    cast,
    close,
    free_body,
    grid_mesh,
    posed,
    scene_of,
    wall,
)
from torchray import HeightField, Mesh, Scene

CUBE = Mesh(CUBE_VERTICES, CUBE_FACES)
# Each reaches x = 1 from its centre.
UNIT_SOLIDS = {"sphere": 1, "ellipsoid": (1, 2, 3), "capsule": (1, 2), "cylinder": (1, 2), "box": (1, 2, 3), CUBE: None}
each_solid = pytest.mark.parametrize("solid", UNIT_SOLIDS, ids=lambda solid: "mesh" if solid is CUBE else solid)


def with_wall(shape, size, x):
    return Scene.from_arrays([shape, "box"], size=[size, (0.5, 50, 50)], pos=[(0, 0, 0), (x + 0.5, 0, 0)])


def mujoco_hfield(heights):
    spec = mujoco.MjSpec()
    rows, columns = np.shape(heights)
    spec.add_hfield(name="field", nrow=rows, ncol=columns, size=[2, 1, 1, 0.1], userdata=np.ravel(heights))
    spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_HFIELD, hfieldname="field")
    return Scene.from_mujoco(spec)


def test_planes_are_one_sided_and_finite_where_they_have_a_size(kernel):
    hits = cast(kernel, scene_of(FLOOR), [(5000, 0, 1), (0, 0, -1), (0, 0, 1)], [DOWN, UP, X])
    assert hits["hit"].tolist() == [True, False, False]
    close(hits["distance"][0], 1)
    small = cast(kernel, scene_of('<geom type="plane" size="1 1 1"/>'), [(2, 0, 1), (0, 2, 1), (1, -1, 1)], DOWN)
    assert small["hit"].tolist() == [False, False, True]
    strip = cast(kernel, scene_of('<geom type="plane" size="0 1 1"/>'), [(900, 0, 1), (0, 2, 1)], DOWN)
    assert strip["hit"].tolist() == [True, False]


@pytest.mark.parametrize("kind", ["mesh", "hfield"])
def test_vertical_rays_hit_vertices_edges_and_diagonals(kernel, kind):
    lines = np.linspace(-0.4, 0.4, 9)
    ground = grid_mesh(lines, lines, 0.0) if kind == "mesh" else HeightField(np.zeros((9, 9)), half_size=(0.4, 0.4))
    points = [(x, y, 1) for x in np.linspace(-0.4, 0.4, 17) for y in np.linspace(-0.4, 0.4, 17)]
    directions = [(x, y, -1) for x in (0.0, -0.0) for y in (0.0, -0.0)]
    hits = cast(kernel, Scene.from_arrays([ground]), np.repeat(points, 4, 0), np.tile(directions, (len(points), 1)))
    close(hits["distance"], 1)
    close(hits["normal"], UP)
    assert (hits["face_id"] >= 0).all()


@pytest.mark.parametrize("start", [0.0, 36.1])
def test_vertical_rays_do_not_slip_between_abutting_boxes(kernel, start):
    centres = [(start + 0.3 * i + 0.15, 0, 0) for i in range(30)]
    scene = Scene.from_arrays(["box"] * 30, size=[(0.15, 1, 0.5)] * 30, pos=centres)
    seams = [(start + 0.3 * i, y, 1) for i in range(1, 30) for y in (-1, 0, 1)]
    close(cast(kernel, scene, seams, DOWN)["distance"], 0.5)


def test_rays_aimed_at_vertices_and_edges_never_leave_a_closed_mesh(kernel):
    from torchray.commands.demo.robot import rounded_box

    vertices, faces = rounded_box((1.0, 0.7, 0.4), 6)
    targets = np.concatenate([vertices, vertices[faces[:, :2]].mean(1), vertices[faces[:, 1:]].mean(1)])
    origin = np.array([0.13, -0.07, 0.05])
    hits = cast(kernel, Scene.from_arrays([Mesh(vertices, faces)]), origin, targets - origin)
    close(hits["distance"], np.linalg.norm(targets - origin, axis=1))


def test_a_sloped_height_field_has_its_sides_and_base(kernel):
    scene = mujoco_hfield(np.tile(np.linspace(0, 1, 6), (4, 1)))
    origins = [(0.2, 0.3, 2), (-3, 0.1, 0.9), (3, 0.1, 0.9), (1, -3, 0.5), (0, 0, -1), (-3, 0, -0.05)]
    hits = cast(kernel, scene, origins, [DOWN, X, (-1, 0, 0), (0, 1, 0), UP, X])
    close(hits["distance"], [1.45, 4.6, 1, 2, 0.9, 1])
    assert hits["face_id"][2:].tolist() == [-1] * 4


def test_height_field_cells_are_cut_along_mujocos_diagonal(kernel):
    close(cast(kernel, mujoco_hfield([[0, 0], [0, 1]]), (0, 0, 2), DOWN)["distance"], 1.5)


def test_height_field_faces_count_by_row_column_and_triangle(kernel):
    scene = Scene.from_arrays([HeightField(np.zeros((4, 6)), half_size=(2.5, 1.5))])
    corners = itertools.product(range(3), range(5), ((0.7, 0.2), (0.2, 0.7)))
    origins = [(column + x - 2.5, row + y - 1.5, 1) for row, column, (x, y) in corners]
    assert cast(kernel, scene, origins, DOWN)["face_id"].tolist() == list(range(30))


def test_a_height_field_may_dip_below_zero(kernel):
    scene = Scene.from_arrays([HeightField([[-1, -1], [1, 1]], half_size=(1, 1), base=0.5)])
    close(cast(kernel, scene, [(0, -0.5, 2), (0, 0, -3)], [DOWN, UP])["distance"], [2.5, 1.5])


@each_solid
@pytest.mark.parametrize("first_moves", [False, True])
def test_coincident_geoms_give_the_lowest_id(kernel, solid, first_moves):
    body = [int(first_moves)] + [0, 1] * 4
    scene = Scene.from_arrays([solid] * 9, size=[UNIT_SOLIDS[solid]] * 9, pos=[(1.5, 0, 0)] * 9, body=body)
    hits = cast(kernel, scene, (0, 0, 0), X, posed([(0, 0, 0)]))
    close(hits["distance"], 0.5)
    assert hits["geom_id"] == 0


@each_solid
def test_solids_are_hit_from_inside_unless_back_faces_are_culled(kernel, solid):
    scene = with_wall(solid, UNIT_SOLIDS[solid], 3)
    inside = cast(kernel, scene, (0, 0, 0), X)
    close(inside["distance"], 1)
    close(inside["normal"], (-1, 0, 0))
    close(cast(kernel, scene, [(0, 0, 0), (-2, 0, 0)], X, cull_backfaces=True)["distance"], [3, 1])


def test_culling_continues_within_one_mesh(kernel):
    second = CUBE_VERTICES * (0.5, 1, 1) + (2.5, 0, 0)
    scene = Scene.from_arrays([Mesh(np.r_[CUBE_VERTICES, second], np.r_[CUBE_FACES, CUBE_FACES + 8])])
    close(cast(kernel, scene, (0, 0, 0), X, cull_backfaces=True)["distance"], 2)


def test_rays_that_start_on_a_face_leave_it(kernel):
    origins = np.c_[np.ones(200), np.random.default_rng(0).uniform(-1, 1, (200, 2))]
    close(cast(kernel, with_wall(CUBE, None, 2), origins, X, min_distance=1e-4)["distance"], 1)


def test_directions_of_any_length_give_metres(kernel):
    scene = Scene.from_arrays(["sphere"], size=[1], pos=[(3, 0, 0)])
    close(cast(kernel, scene, (0, 0, 0), np.outer([2, 1e-3, 1e-30, 1e30, 3e38], X))["distance"], 2)


@pytest.mark.parametrize(
    ("world", "distance", "hit"), [(wall(1.9), 1.9, True), (wall(2), 2, True), (wall(2.1), 2, False), ("", 2, False)]
)
def test_the_far_limit_is_inclusive(kernel, world, distance, hit):
    hits = cast(kernel, scene_of(world), (0, 0, 0), X, max_distance=2)
    assert hits["hit"] == hit
    close(hits["distance"], distance)


@each_solid
def test_surfaces_nearer_than_the_near_limit_are_transparent(kernel, solid):
    scene = with_wall(solid, UNIT_SOLIDS[solid], 3)
    for near, distance in ((0.5, 1), (1.5, 3), (3.5, 5)):
        close(cast(kernel, scene, (-2, 0, 0), X, min_distance=near)["distance"], distance)


def test_a_miss_has_the_documented_values(kernel):
    hits = cast(kernel, scene_of(FLOOR), (1, 2, 3), (0, 0, 2), max_distance=7)
    expected = {
        "distance": 7,
        "hit": False,
        "point": (1, 2, 10),
        "normal": 0,
        "geom_id": -1,
        "body_id": -1,
        "face_id": -1,
    }
    for name, value in expected.items():
        close(hits[name], value)


@pytest.mark.parametrize(
    ("excluded", "distance"),
    [
        ({"exclude_bodies": ["torso"]}, 0.05),
        ({"exclude_geoms": ["housing"]}, 0.3),
        ({"exclude_subtrees": ["torso"]}, 2),
    ],
)
def test_excluding_a_body_keeps_its_children(kernel, excluded, distance):
    parts = '<body><geom name="housing" size="0.05"/></body><body><geom size="0.1" pos="0.4 0 0"/></body>'
    scene = scene_of(wall(2) + free_body("torso", parts)).select(**excluded)
    close(cast(kernel, scene, (0, 0, 0), X, posed(np.zeros((1, 3, 3))))["distance"], distance)


def test_mocap_bodies_and_their_children_move(kernel):
    box = '<geom type="box" size="0.5 0.5 0.5"/>'
    scene = scene_of(f'<body mocap="true">{box}<body pos="0 2 0">{box}</body></body>')
    state = posed([[(2 + env, 0, 0), (2 + env, 2, 0)] for env in range(3)])
    hits = cast(kernel, scene, [(0, 0, 0), (0, 2, 0)], X, state)
    close(hits["distance"], [[1.5], [2.5], [3.5]])
    close(hits["body_id"], [1, 2])


def test_jointless_bodies_are_placed_once_with_their_parents(kernel):
    scene = scene_of('<body pos="0 1 0" euler="0 0 90"><body pos="-1 -4 0"><geom size="1" pos="0 -1 0"/></body></body>')
    hits = cast(kernel, scene, (0, 0, 0), X)
    close(hits["distance"], 4)
    assert hits["body_id"] == 2


def test_geoms_of_alpha_zero_are_skipped(kernel):
    materials = '<asset><material name="clear" rgba="1 1 1 0"/></asset>'
    ghosts = '<geom size="0.1" pos="1 0 0" rgba="1 1 1 0"/><geom size="0.1" pos="2 0 0" material="clear"/>'
    close(cast(kernel, scene_of(ghosts + wall(3), materials), (0, 0, 0), X)["distance"], 3)


def test_environments_are_independent_and_permute(kernel):
    scene, order = scene_of(free_body("mover", wall(0))), [3, 0, 4, 1, 2]
    state = posed([(1 + env, 0, 0) for env in range(5)])
    close(cast(kernel, scene, (0, 0, 0), X, state)["distance"][:, 0], 1 + np.arange(5))
    close(cast(kernel, scene, (0, 0, 0), X, state[order])["distance"][:, 0], 1 + np.array(order))


def test_quaternions_are_normalised(kernel):
    scene = scene_of(free_body("mover", '<geom size="1" pos="0 -3 0"/>'))
    state = posed(np.zeros((3, 3)), np.outer([1, 40, -1e-3], about("z", 90)))
    close(cast(kernel, scene, (0, 0, 0), X, state)["distance"], 2)


@each_solid
def test_bad_rays_miss_and_leave_their_neighbours_alone(kernel, solid):
    origins, directions = np.tile([-3.0, 0, 0], (40, 1)), np.tile([1.0, 0, 0], (40, 1))
    origins[1, 0], origins[5, 1], origins[9, 2], origins[11, 0] = np.nan, np.inf, -np.inf, -1e30
    directions[0], directions[17, 1], directions[33, 0] = 0, np.nan, np.inf
    bad = np.isin(np.arange(40), [1, 5, 9, 11, 0, 17, 33])
    hits = cast(kernel, with_wall(solid, UNIT_SOLIDS[solid], 3), origins, directions)
    close(hits["distance"], np.where(bad, 100, 2))
    assert (hits["hit"] == ~bad).all()
    assert all(np.isfinite(values).all() for values in hits.values())


@each_solid
def test_a_body_with_a_bad_pose_is_unseen(kernel, solid):
    scene = Scene.from_arrays([solid, "sphere"], size=[UNIT_SOLIDS[solid], 1], pos=[(3, 0, 0), (6, 0, 0)], body=[1, 2])
    state = posed(np.zeros((6, 2, 3)))
    state["body_pos"][1, 1, 0], state["body_pos"][2, 1, 2] = np.nan, np.inf
    state["body_quat"][3, 1], state["body_quat"][4, 1, 2] = 0, np.nan
    close(cast(kernel, scene, (0, 0, 0), X, state)["distance"][:, 0], [2, 5, 5, 5, 5, 2])


def test_axial_rays_meet_the_ends_of_capsules_and_cylinders(kernel):
    scene = Scene.from_arrays(["capsule", "cylinder"], size=[(0.5, 1), (0.5, 1)], pos=[(0, 0, 0), (5, 0, 0)])
    origins = [(0, 0, 3), (0.3, 0, 3), (0.6, 0, 3), (0, 0, 0), (5.3, 0, 3), (5.6, 0, 3), (5, 0, 0)]
    close(cast(kernel, scene, origins, DOWN)["distance"], [1.5, 1.6, 100, 1.5, 2, 100, 1])


@pytest.mark.parametrize(
    ("world", "rest", "name"),
    [
        (
            '<geom name="blob" type="sdf" mesh="m"/>',
            '<asset><mesh name="m" vertex="0 0 0 1 0 0 0 1 0 0 0 1"/></asset>',
            "blob",
        ),
        (
            '<flexcomp name="cloth" type="grid" count="3 3 1" spacing=".1 .1 .1" dim="2">'
            '<edge equality="true"/></flexcomp>',
            "",
            "cloth",
        ),
    ],
)
def test_unsupported_geometry_is_refused_by_name_until_it_is_left_out(world, rest, name):
    scene = scene_of(FLOOR + world, rest)
    with pytest.raises(torchray.UnsupportedError, match=f"'{name}'.*exclude_geoms"):
        torchray.RayCast(scene, max_distance=1)
    assert torchray.RayCast(scene.select(exclude_geoms=[name]), max_distance=1).in_keys[0] == "origins"
