import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from tests.helpers import (
    CUBE_FACES,
    CUBE_VERTICES,
    FLOOR,
    about,
    close,
    floats,
    free_body,
    grid_mesh,
    on_carrier,
    posed,
    run,
    scene_of,
)
from torchray import HeightField, HeightScan, Mesh, Mount, Scene, TorchrayError, patterns
from torchray.ops import ground

SLOPE = '<geom type="plane" size="0 0 1" zaxis="-0.1 -0.2 1"/>'
GRID = patterns.grid(size=(1.6, 1.0), resolution=0.1)


def scan(kernel, world, state, points=((0, 0),), mount=None, **options):
    sensor = HeightScan(
        on_carrier(world), mount or Mount("carrier"), points, max_distance=5, kernel=kernel.name, **options
    )
    return run(sensor.to(kernel.device), state)


def test_a_grid_has_x_running_fastest(kernel):
    heights = scan(kernel, SLOPE, posed([(0, 0, 1)]), GRID)["height"]
    assert heights.shape == (1, 187)
    close(heights, [1 - 0.1 * (0.1 * j - 0.8) - 0.2 * (0.1 * i - 0.5) for i in range(11) for j in range(17)])


@pytest.mark.parametrize("lift", [0, 20])
def test_a_gap_reads_as_the_largest_drop(kernel, lift):
    slabs = "".join(f'<geom type="box" size="1 1 0.5" pos="{x} 0 -0.5"/>' for x in (-1.2, 1.2))
    result = scan(kernel, slabs, posed([(0, 0, 0.5)]), [(-0.5, 0), (0, 0), (0.5, 0)], lift=lift)
    close(result["height"], [0.5, 5, 0.5])
    close(result["valid"], [True, False, True])


def test_the_lift_does_not_shorten_the_reach(kernel):
    close(scan(kernel, FLOOR, posed([(0, 0, 4.9), (0, 0, 5.1)]), lift=20)["valid"][:, 0], [True, False])


@pytest.mark.parametrize("alignment", ["heading", "full", "world"])
def test_the_lift_is_along_the_worlds_vertical(kernel, alignment):
    box, state = FLOOR + '<geom type="box" size="0.1 0.1 0.4" pos="0.5 0 0.4"/>', posed([(0, 0, 0.3)], [about("y", 10)])
    close(scan(kernel, box, state, [(0.5, 0), (0, 0)], lift=20, alignment=alignment)["height"], [-0.5, 0.3])


@pytest.mark.parametrize("pitch", [90, -90])
def test_a_heading_is_defined_when_the_body_points_straight_down_or_up(kernel, pitch):
    mount, state = Mount("carrier", pos=(0, 0, -0.3)), posed([(0, 0, 1)], [about("y", pitch)])
    result = scan(kernel, FLOOR, state, [(0, 0), (0, 1)], mount, outputs=["height", "point"])
    close(result["height"], 1)
    close(result["point"], [(-0.3 * np.sign(pitch), 0, 0), (-0.3 * np.sign(pitch), 1, 0)])


@pytest.mark.parametrize(
    ("alignment", "tilt_rays"), [("heading", False), ("world", False), ("full", False), ("full", True)]
)
def test_alignments_over_a_slope(kernel, alignment, tilt_rays):
    angles, points = np.array([[2.0, 0.3, -0.2], [-1.0, -0.4, 0.5]]), np.array([(0.3, 0.1, 0), (-0.2, 0.4, 0.1)])
    bodies, offset, normal = Rotation.from_euler("ZYX", angles), np.array([0.1, 0.2, 0.3]), np.array([-0.1, -0.2, 1])
    state = posed([(0, 0, 1)] * 2, bodies.as_quat(scalar_first=True))
    options = {"alignment": alignment, "tilt_rays": tilt_rays, "lift": 2, "outputs": ["height", "point", "normal"]}
    result = scan(kernel, SLOPE, state, points, Mount("carrier", pos=offset), **options)
    for env, body in enumerate(bodies):
        turn = {"heading": Rotation.from_euler("z", angles[env, 0]), "world": Rotation.identity(), "full": body}[
            alignment
        ]
        centre, down = (
            body.apply(offset) + np.array([0, 0, 1]),
            turn.apply([0, 0, -1]) if tilt_rays else np.array([0, 0, -1]),
        )
        starts = centre + turn.apply(points) - 2 * down
        hits = starts - (starts @ normal / (down @ normal))[:, None] * down
        close(result["point"][env], hits)
        close(result["height"][env], centre[2] - hits[:, 2])
    close(result["normal"], normal / np.linalg.norm(normal))


@pytest.mark.parametrize("alignment", ["heading", "full"])
def test_four_feet_in_one_launch_equal_four_sensors(device, alignment):
    scene = scene_of(SLOPE + "".join(free_body(f"foot{i}") for i in range(4)))
    mounts, ring = [Mount(f"foot{i}", pos=(0.1 * i, 0, 0)) for i in range(4)], patterns.rings([0.1, 0.2], points=[3, 6])
    state = posed(torch.rand(3, 4, 3) + 1, torch.randn(3, 4, 4))
    together, *alone = (
        HeightScan(scene, mount, ring, max_distance=5, alignment=alignment).to(device) for mount in (mounts, *mounts)
    )
    with torch.profiler.profile() as profile:
        heights = run(together, state)["height"]
    assert [event.name for event in profile.events()].count("torchray::cast") == 1
    assert heights.shape == (3, 4, 10)
    close(heights, torch.stack([run(sensor, state)["height"] for sensor in alone], 1))


def test_rings():
    close(patterns.rings([1, 2], points=[2, 4]), [(0, 0), (1, 0), (-1, 0), (2, 0), (0, 2), (-2, 0), (0, -2)])
    assert len(patterns.rings([1], points=3, centre=False)) == 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: patterns.grid(size=(1.65, 1), resolution=0.1), "1.65 .* use 1.6 or 1.7"),
        (lambda: patterns.grid(size=(1, 1), resolution=0), "resolution must be above 0"),
        (lambda: HeightScan(on_carrier(), Mount(1), GRID.T, max_distance=1), r"got \[2, 187\]"),
        (
            lambda: HeightScan(on_carrier(), Mount(1), GRID, max_distance=1, alignment="yaw"),
            "'heading', 'full', 'world'",
        ),
        (lambda: HeightScan(on_carrier(), Mount(1), GRID, max_distance=1, tilt_rays=True), "alignment='full'"),
    ],
)
def test_bad_scans_name_the_cause(make, message):
    with pytest.raises(TorchrayError, match=message):
        make()


def box(low, high, x=0, half=5):
    return f'<geom type="box" size="{half} 5 {(high - low) / 2}" pos="{x} 0 {(high + low) / 2}"/>'


def merged(*spans):
    """Boxes as one mesh."""
    vertices = [CUBE_VERTICES * (5, 5, (high - low) / 2) + (0, 0, (high + low) / 2) for low, high in spans]
    return Mesh(np.concatenate(vertices), np.concatenate([CUBE_FACES + 8 * i for i in range(len(spans))]))


HILL = HeightField(np.full((3, 3), 2.0), half_size=(5, 5))
SHEET = grid_mesh(np.array([-5.0, 5]), np.array([-5.0, 5]), 2.0)


@pytest.mark.parametrize(
    ("world", "z", "height"),
    [
        (box(-0.5, 0), -0.002, -0.002),
        (FLOOR, -0.002, -0.002),
        (HILL, 1.998, -0.002),
        (SHEET, 1.998, -0.002),
        (FLOOR + box(0, 30), 1, -29),
        (FLOOR + box(-1, 3), 1, -2),
        (FLOOR + box(0, 1) + box(1, 2) + box(2, 3) + box(4, 5), 0.5, -2.5),
        (FLOOR + box(0, 2) + box(1, 1.5), 0.5, -1.5),
        (FLOOR + box(2, 3), -0.002, -0.002),
        (FLOOR + box(2, 3) + box(4, 5), 1, 1),
        (FLOOR + box(2, 2.00001), 1, 1),
        (FLOOR + '<geom size="0.5" pos="0.1 0.2 2"/>', 1, 1),
        (merged((-1, 0), (2, 3), (3, 4)), 1, 1),
        (merged((0, 1), (1, 2), (3, 4)), 0.5, -1.5),
        (HILL, -1, None),
    ],
)
@pytest.mark.parametrize("options", [{}, {"alignment": "full", "tilt_rays": True, "num_envs": 2}])
def test_a_point_in_the_ground_reads_the_surface_above_it_and_one_under_a_roof_does_not(
    kernel, world, z, height, options
):
    scene = on_carrier(world) if isinstance(world, str) else Scene.from_arrays([world], body_names=["world", "carrier"])
    sensor = HeightScan(
        scene,
        Mount(1),
        [(0.1, 0.2), (9, 0)],
        max_distance=5,
        outputs=["height", "point"],
        kernel=kernel.name,
        **options,
    )
    result = run(sensor.to(kernel.device), posed([(0, 0, z), (0, 0, 50)]))
    close(result["height"][0, 0], 5 if height is None else height, 2e-5)
    close(result["valid"][:, 0], [height is not None, False])
    close(result["point"][0, 0], (0.1, 0.2, z - result["height"][0, 0]), 2e-5)


def test_the_surface_above_has_a_gradient_and_its_own_id():
    state = posed([(0, 0, 1)])
    result = HeightScan(
        on_carrier(FLOOR + box(0, 3)), Mount(1), [(0, 0)], max_distance=5, outputs=["height", "geom_id"]
    )(state.apply(torch.Tensor.requires_grad_))
    assert result["geom_id"].item() == 1
    close(torch.autograd.grad(result["height"].sum(), state["body_pos"])[0][0, 1], (0, 0, 1))


@pytest.mark.parametrize("alignment", ["heading", "world", "full"])
@pytest.mark.parametrize("points", [[(0, 0, 20)], [(0, 0, -3)], [(0, 0, -30)], [(0, 0, 20), (1, 0, -3)]])
def test_the_limit_bounds_the_height_wherever_the_points_start(kernel, alignment, points):
    result = scan(kernel, FLOOR, posed([(0, 0, 1), (0, 0, 4.9), (0, 0, 7)]), points, alignment=alignment)
    close(result["height"], [[1], [4.9], [5]], 2e-5)
    close(result["valid"], [[True], [True], [False]])


@pytest.mark.parametrize("tilt_rays", [False, True])
def test_the_limit_bounds_the_height_of_a_pitched_scan(kernel, tilt_rays):
    state = posed([(0, 0, 4.9), (0, 0, 5.1)], [about("y", 30)] * 2)
    result = scan(kernel, FLOOR, state, GRID, alignment="full", tilt_rays=tilt_rays)
    close(result["valid"], [[True], [False]])
    close(result["height"], [[4.9], [5]])


def test_a_lift_runs_back_along_a_tilted_ray(kernel):
    options = {"alignment": "full", "tilt_rays": True, "lift": 20, "outputs": ["point"]}
    result = scan(kernel, FLOOR, posed([(0, 0, 0.5)], [about("y", 10)]), **options)
    close(result["point"], (-0.5 * np.tan(np.radians(10)), 0, 0))


@pytest.mark.parametrize("pitch", [90, -90, 89.5])
@pytest.mark.parametrize("kind", [tuple, floats])
def test_a_mount_that_points_down_keeps_its_heading_when_its_body_nods(kernel, pitch, kind):
    mount = Mount("carrier", quat=kind(about("y", pitch)))
    state = posed([(0, 0, 1)] * 3, [about("y", -1), about("y", 1), about("z", 90)])
    close(
        scan(kernel, FLOOR, state, [(1, 0)], mount, outputs=["point"])["point"][:, 0], [(1, 0, 0), (1, 0, 0), (0, 1, 0)]
    )


@pytest.mark.parametrize(("slabs", "height"), [(0, 0.5), (1, -0.5), (6, -5.5), (8, 0.5)])
def test_without_asking_the_device_a_scan_passes_six_solids(kernel, monkeypatch, slabs, height):
    monkeypatch.setattr(ground, "_can_ask", lambda tensor: False)
    world = FLOOR + "".join(box(i, i + 1) for i in range(slabs))
    close(scan(kernel, world, posed([(0, 0, 0.5), (9, 0, 1)]))["height"][:, 0], [height, 1])
