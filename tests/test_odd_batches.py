"""Every sensor and stage with no environments, odd strides, other dtypes, autocast and bad poses."""

import pytest
import torch

import torchray
from tests.helpers import FLOOR, close, moving, on_carrier, run, wall
from torchray import Mount, TorchrayError, nn, patterns

SCENE, MOUNT = on_carrier(FLOOR + wall(2)), Mount("carrier", pos=(0.1, 0, 0))
LENS = torchray.Pinhole.from_fov(width=7, height=5, horizontal_deg=90)
GRID = patterns.grid(size=(1, 1), resolution=0.5)
ERRORS = torchray.Randomization(pos=0.01, rpy_deg=1, origin_jitter=0.01, direction_jitter_deg=1)


def sensors(envs, kernel, scene=SCENE):
    plain = {"max_distance": 5, "kernel": kernel.name}
    timed = plain | {"num_envs": envs, "period": 2, "phase": "random", "randomize": ERRORS}
    everything = ("depth", "range", "point", "normal", "geom_id")
    made = [
        torchray.DepthCamera(scene, MOUNT, LENS, **plain),
        torchray.DepthCamera(scene, MOUNT, LENS, outputs=everything, frame="body", flat=True, **timed),
        torchray.Lidar(scene, MOUNT, patterns.vlp16(columns=5), outputs=("range", "sectors"), sectors=(2, 2), **plain),
        torchray.Lidar(scene, MOUNT, patterns.mid360(points_per_frame=17, frames=3), sweep=1, **timed),
        torchray.HeightScan(scene, Mount("carrier"), GRID, **plain),
        torchray.HeightScan(scene, [MOUNT, MOUNT], GRID, alignment="full", outputs=("height", "point"), **timed),
    ]
    return [sensor.to(kernel.device) for sensor in made]


def stages():
    return [
        nn.BlindMargins(left=1),
        nn.Crop(top=1),
        nn.DriftingBias(0.1, frames=3),
        nn.Dropout(0.5),
        nn.EdgeHoles(0.1),
        nn.Flatten(),
        nn.Freeze(0.5, frames=2),
        nn.GaussianBlur(3, sigma=1),
        nn.History(3, delay=(0, 2)),
        nn.Latency((0, 2), redraw=0.5),
        nn.LateralJitter(1),
        nn.Normalize(0, 5),
        nn.Patches(2, height=2, width=2),
        nn.Quantize(0.1),
        nn.RangeNoise(0.1),
        nn.Resize(3, 4),
        nn.Resize(3, 4, mode="nearest"),
        nn.StereoNoise(focal_length=400, baseline=0.05, sigma=0.1),
        nn.StereoShadows(0.5, optional=True),
    ]


def pipelines(envs):
    camera = torchray.DepthCamera(SCENE, MOUNT, LENS, max_distance=5)
    made = [torchray.Pipeline(camera, stage, num_envs=envs) for stage in (*stages(), nn.WeakReturns(1, spread=0.1))]
    lidar = torchray.Lidar(
        SCENE, MOUNT, patterns.vlp16(columns=5), max_distance=5, outputs=["range", "normal", "label"]
    )
    joined = (torchray.Pipeline([camera, lidar], *own, num_envs=envs) for own in on_clouds())
    return [*made, *joined]


def on_clouds():
    box = (-1, -1, -2), (3, 1, 1)
    return [
        [nn.PerSensor(nn.Latency(1), []), nn.Points("carrier", frames=2), nn.CropBox(*box), nn.SamplePoints(8)],
        [nn.Points("carrier", heading=True), nn.Voxels(*box, size=0.5, dropout=0.1)],
        [nn.ElevationMap(GRID, frame="carrier", size=0.2, drift=0.01)],
    ]


def readings(modules, state):
    torch.manual_seed(1)
    return [tensor for module in modules for _, tensor in sorted(run(module, state).items())]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_every_stage_is_tried():
    tried = [*stages(), *(stage for own in on_clouds() for stage in own)]
    assert {type(stage).__name__ for stage in tried} == set(nn.__all__) - {
        "d435",
        "Branch",
        "Join",
        "Stage",
        "State",
        "Tick",
        "Description",
        "Reading",
        "WeakReturns",  # in pipelines alone
    }


def test_no_environments_give_no_rows_of_the_usual_shapes(kernel):
    none, some = (readings(sensors(envs, kernel), moving(2)[:envs]) for envs in (0, 2))
    assert_same(none, [tensor[:0] for tensor in some])


def test_no_environments_pass_through_stages_arenas_and_rings():
    state = moving(2)[:0]
    assert_same(readings(pipelines(0), state), [tensor[:0] for tensor in readings(pipelines(2), moving(2))])
    assert all(len(stage(torch.ones(0, 1, 5, 7))) == 0 for stage in stages())
    arena = torchray.Arena(
        {str(i): part[part.out_keys[0]] for i, part in enumerate(pipelines(0))} | {"own": 3}, num_envs=0
    )
    arena.write("own", torch.ones(0, 3))
    arena.reset([])
    with torchray.FrameRing(arena).produce(state) as frame:
        assert frame.to_host()["observation"].shape == (0, arena.tensor.shape[1])


def test_an_empty_selection_is_all_misses(kernel):
    for sensor in sensors(2, kernel, SCENE.select(geoms=[])):
        outputs = run(sensor, moving(2))
        assert not outputs["valid"].any()
        close(outputs[sensor.outputs[0]], 5)


def test_autocast_changes_no_bit_of_a_sensor(kernel):
    state = moving(3)
    expected = readings(sensors(3, kernel), state)
    with torch.autocast(torch.device(kernel.device).type, torch.bfloat16):
        assert_same(readings(sensors(3, kernel, on_carrier(FLOOR + wall(2))), state), expected)


def test_autocast_changes_no_bit_of_a_stage():
    state = moving(3)
    expected = readings(pipelines(3), state)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(readings(pipelines(3), state), expected)


def test_a_default_dtype_of_float64_leaves_readings_in_float32(kernel):
    state = moving(3)
    expected = readings(sensors(3, kernel) + pipelines(3), state)
    torch.set_default_dtype(torch.float64)
    try:
        found = readings(sensors(3, kernel) + pipelines(3), state)
    finally:
        torch.set_default_dtype(torch.float32)
    assert [tensor.dtype for tensor in found] == [tensor.dtype for tensor in expected]
    assert_same(found[:2], expected[:2])


def test_strided_and_expanded_poses_equal_their_copies(kernel):
    state = moving(1).expand(3).contiguous()
    views = state.empty().update(
        {"body_pos": state["body_pos"][:1].expand(3, -1, -1), "body_quat": state["body_quat"].mT.contiguous().mT}
    )
    for viewing, copying in zip(sensors(3, kernel), sensors(3, kernel), strict=True):
        torch.manual_seed(1)
        found = viewing(views.to(kernel.device).copy())[viewing.outputs[0]]
        torch.manual_seed(1)
        close(found, run(copying, state)[copying.outputs[0]])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_poses_of_another_dtype_are_refused(kernel, dtype):
    for sensor in sensors(2, kernel):
        with pytest.raises(TorchrayError, match=rf"must be torch.float32; got {dtype}.*\.float\(\)"):
            run(sensor, moving(2).to(dtype))


def test_a_bad_pose_blinds_its_own_row_and_a_long_quaternion_does_not(kernel):
    good = moving(7)
    bad = good.clone()
    bad["body_quat"][:5] *= torch.tensor([1e-6, 1e6, 0, torch.nan, torch.inf])[:, None, None]
    bad["body_pos"][5:, 1, 0] = torch.tensor([torch.nan, torch.inf])
    for first, second in zip(sensors(7, kernel), sensors(7, kernel), strict=True):
        torch.manual_seed(1)
        found = run(first, bad)
        torch.manual_seed(1)
        close(found[first.outputs[0]][:2], run(second, good)[first.outputs[0]][:2], 1e-3)
        assert found["valid"].flatten(1).any(1).tolist() == [True] * 2 + [False] * 5
        assert all(tensor.isfinite().all() for tensor in found.values())


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([3], "no row 3"),
        ([-1], "no row -1"),
        ([2**70], "int64 ids"),
        ([0.5], "int64 ids"),
        ("all", "int64 ids"),
        (slice(None, None, -1), "rising slice"),
        ([True], r"shape \[3\]"),
    ],
)
def test_bad_rows_are_refused_wherever_rows_are_taken(rows, message):
    world = SCENE.with_variables(num_envs=3, geoms=["wall"])
    scan = torchray.HeightScan(world, MOUNT, GRID, max_distance=5, num_envs=3)
    arena = torchray.Arena({"scan": scan, "own": 1}, num_envs=3)
    for use in (
        scan.reset,
        arena.reset,
        lambda rows: arena.write("own", [1], rows=rows),
        lambda rows: world.set_geom("wall", rows=rows, visible=False),
    ):
        with pytest.raises(TorchrayError, match=message):
            use(rows)


def test_a_row_may_be_reset_twice_but_not_written_twice():
    arena = torchray.Arena({"scan": torchray.HeightScan(SCENE, MOUNT, GRID, max_distance=5), "own": 1}, num_envs=3)
    arena(moving(3))
    arena.reset([2, 2])
    assert arena.restarting(moving(3)).tolist() == [False, False, True]
    with pytest.raises(TorchrayError, match="row 2 is given more than once"):
        arena.write("own", [[1], [2]], rows=[2, 2])
    arena.write("own", [[1], [2]], rows=torch.arange(2).numpy()[::-1])
    assert arena["own"].tolist() == [[2], [1], [0]]
