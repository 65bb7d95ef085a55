"""`SamplePoints` and `Voxels`, against NumPy."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch

import torchray
from tests.helpers import about, posed
from torchray import cloud_ops, nn
from torchray.errors import TorchrayError
from torchray.module import empty
from torchray.nn import blocks
from torchray.pipeline import joint
from torchray_kernels.clouds import Grid

LOW, HIGH = (0.0, -1.0, -0.83), (2.0, 0.6, 0.17)


def random_cloud(seed, device, n=None):
    """Rows with many, few and no returns, and some points that are no numbers. Every other seed is not contiguous."""
    rng = np.random.default_rng(seed)
    n = n or int(rng.integers(200, 500))
    points = rng.normal(size=(3, n, 3)).astype(np.float32)
    points[0, :3, 1] = np.nan, np.inf, -3e38
    valid = rng.random((3, n)) < np.array([[0.9], [0.03], [0]])
    tensor = torch.from_numpy(points).to(device)
    return points, valid, tensor.mT.contiguous().mT if seed % 2 else tensor, torch.from_numpy(valid).to(device)


def farthest_from(points, first, count):
    chosen, gaps = [first], np.full(len(points), np.inf)
    while len(chosen) < min(count, len(points)):
        gaps = np.minimum(gaps, np.linalg.norm(points.astype(float) - points[chosen[-1]], axis=1))
        chosen.append(int(gaps.argmax()))
    return chosen


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("size", [0.001, 0.5, 2.0])
def test_thinning_gives_the_first_point_of_as_many_cubes_as_it_can(kernel, seed, size):
    points, valid, *given = random_cloud(seed, kernel.device)
    salt = torch.arange(3, device=kernel.device) * 1_000_003
    chosen = cloud_ops.thin(*given, salt, 1 / size, 60, kernel.name)
    assert torch.equal(chosen, cloud_ops.thin(*given, salt, 1 / size, 60, "reference"))
    for row, mask, own in zip(points, valid, chosen.cpu().numpy(), strict=True):
        (numbers,) = np.nonzero(mask & (np.abs(row) < 1e9).all(1))
        firsts = numbers[np.unique(np.floor(row[numbers].astype(float) / size + 0.5), axis=0, return_index=True)[1]]
        count = min(len(firsts), 60)
        assert len(set(own[:count]) & set(firsts)) == count
        assert (own[count:] == -1).all()


def test_thinning_is_even_over_cubes_however_many_points_they_hold_and_in_any_order():
    cubes = torch.cartesian_prod(*[torch.arange(6.0)] * 3)
    points = torch.cat([cubes, cubes[:8].repeat(100, 1)]).expand(2000, -1, -1)
    valid, salt = torch.ones(points.shape[:2], dtype=torch.bool), torch.arange(2000)
    chosen = cloud_ops.thin(points, valid, salt, 1.0, 54, "auto")
    share = chosen.flatten().bincount() / 2000
    assert share.shape == (216,)
    assert (share - 0.25).abs().max() < 0.04  # four deviations
    shuffled = points[:, torch.randperm(points.shape[1])]
    assert torch.equal(shuffled[0, cloud_ops.thin(shuffled, valid, salt, 1.0, 54, "auto")], points[0, chosen])


@pytest.mark.parametrize("seed", range(4))
def test_farthest_points_are_those_of_the_usual_loop(kernel, seed):
    points, _, *given = random_cloud(seed, kernel.device)
    candidates = cloud_ops.thin(*given, torch.zeros(3, device=kernel.device), 0.0, 101, kernel.name)
    chosen = cloud_ops.farthest(given[0], candidates, 25, kernel.name)
    for row, among, own in zip(points, candidates.cpu().numpy(), chosen.tolist(), strict=True):
        among = among[among >= 0]
        expected = among[farthest_from(row[among], 0, 25)].tolist() if len(among) else []
        assert own == expected + [-1] * (25 - len(expected))


def test_ties_and_repeated_points_are_settled_as_in_the_twin(kernel):
    points = torch.cartesian_prod(*[torch.arange(3.0)] * 3).repeat(1, 2, 1).to(kernel.device)
    candidates = torch.randperm(54, device=kernel.device)[None]
    chosen = cloud_ops.farthest(points, candidates, 54, kernel.name)
    assert torch.equal(chosen, cloud_ops.farthest(points, candidates, 54, "reference"))
    assert chosen.sort().values.tolist() == [[*range(54)]]


@pytest.mark.parametrize("seed", range(4))
def test_occupancy_is_a_histogram(kernel, seed):
    points, valid, *given = random_cloud(seed, kernel.device)
    grid = Grid((-1.0, -0.5, -2.0), (4.0, 2.0, 1.0), (7, 4, 3), 0)
    filled = cloud_ops.occupy(*given, grid, None, kernel.name).cpu().numpy()
    for row, mask, own in zip(points, valid, filled, strict=True):
        counts = np.histogramdd(row[mask & np.isfinite(row).all(1)], (7, 4, 3), [(-1, 0.75), (-0.5, 1.5), (-2, 1)])[0]
        np.testing.assert_array_equal(own, counts.T > 0)
    dice = tuple(
        torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=kernel.device) for shape in [(3, 2), (84,)]
    )
    assert torch.equal(*(cloud_ops.occupy(*given, grid, dice, name) for name in (kernel.name, "reference")))


def test_a_cell_has_its_low_faces_and_not_its_high_ones(kernel):
    points = torch.tensor([[[-0.01, 0.5, 0.5], [0, 0, 0], [2, 0.5, 0.5], [1, 1, 0.5]]], device=kernel.device)
    valid = torch.ones(1, 4, dtype=torch.bool, device=kernel.device)
    grid = Grid((0.0, 0.0, 0.0), (1.0, 1.0, 1.0), (2, 2, 1), 0)
    assert cloud_ops.occupy(points, valid, grid, None, kernel.name).tolist() == [[[[True, False], [False, True]]]]
    assert not cloud_ops.occupy(points[:, :1], valid[:, :1], grid, None, kernel.name).any()


SCENE = torchray.Scene.from_arrays(
    ["plane", "sphere"], size=[None, 0.3], pos=[(0, 0, 0), (1.2, 0, 0.3)], body_names=["world", "torso"]
)


def cameras(**options):
    lens = torchray.Pinhole.from_fov(width=16, height=12, horizontal_deg=70)
    mounts = (torchray.Mount("torso", pos=(0, side / 5, 0), rpy_deg=(0, 35, -10 * side)) for side in (1, -1))
    return [torchray.DepthCamera(SCENE, mount, lens, max_distance=2, **options) for mount in mounts]


def observe(*stages, sensors=None):
    return torchray.Pipeline(sensors or cameras(), nn.Points(frame="torso"), *stages, num_envs=3)


def state(step=0):
    """The second robot sees little, and the third nothing."""
    return posed([(step / 10, 0, 0.7), (0, 0, 1.8), (0, 0, 9)], [about("z", 7)] * 3)


@pytest.mark.parametrize("method", ["farthest", "voxel", "random"])
def test_other_outputs_follow_their_points_and_places_left_over_are_blank(device, method):
    sensors = cameras(outputs=["depth", "normal", "geom_id"])
    whole = observe(sensors=sensors).to(device)(state().to(device)).cpu()
    some = observe(nn.SamplePoints(150, method), sensors=sensors).to(device)(state().to(device)).cpu()
    returns = whole["valid"].sum(1)
    assert returns[0] > 150 > returns[1] > returns[2] == 0
    assert torch.equal(some["valid"], torch.arange(150) < returns[:, None])
    for env in (0, 1):
        own = some[env].apply(lambda x, env=env: x[: returns[env]])
        numbers = (own["point"][:, None] == whole["point"][env]).all(-1).nonzero()[:, 1]
        assert len(numbers.unique()) == len(own["point"])
        assert all(torch.equal(own[key], whole[key][env, numbers]) for key in ("normal", "geom_id", "valid"))
    blank = ~some["valid"]
    assert not some["point"][blank].any()
    assert not some["normal"][blank].any()
    assert (some["geom_id"][blank] == -1).all()


def test_farthest_points_of_a_small_cloud_are_exact_and_those_of_a_large_one_cover_it():
    whole = observe()(state())[0]
    points = whole["point"][whole["valid"]]

    def sample(*arguments, **options):
        return observe(nn.SamplePoints(*arguments, **options))(state())["point"][0]

    def gap(some):
        return torch.cdist(points, some).amin(1).max()

    exact = sample(30, candidates=20)
    first = int((points == exact[0]).all(1).nonzero())
    assert torch.equal(exact, points[farthest_from(points.numpy(), first, 30)])
    assert gap(sample(30)) < min(1.5 * gap(exact), gap(sample(30, "random")))


def test_a_batch_has_the_very_points_that_one_robot_has():
    """One is placed by a kernel and the other in torch. A last digit could change every sample."""
    beams = torchray.patterns.Beams([[0.1, 0.7, -0.3] * 7], -0.6, origins=np.linspace(0, 0.1, 63).reshape(1, 21, 3))
    sensors = [*cameras(), torchray.Lidar(SCENE, torchray.Mount("torso"), beams, max_distance=5)]
    one = torchray.Pipeline(sensors, nn.Points(frame="torso"), num_envs=1)(state()[:1])
    assert one["valid"][0, -21:].all()
    assert torch.equal(observe(sensors=sensors)(state())["point"][:1], one["point"])


@pytest.mark.parametrize("last", [nn.SamplePoints(40, "random"), nn.Voxels(LOW, HIGH, size=0.1, dropout=0.3)])
def test_a_large_batch_is_taken_in_blocks_and_gives_the_same(last, monkeypatch):
    sensors = cameras(outputs=["depth", "normal", "fresh"], num_envs=5, period=2, phase=[0, 1, 0, 1, 1])
    stages = nn.RangeNoise(0.01), nn.Points("torso", frames=2), nn.CropBox(LOW, HIGH), last, nn.Latency((0, 1))
    states = [posed([(step / 10, env / 10, 0.7) for env in range(5)]) for step in range(3)]

    def run():
        torch.manual_seed(0)
        pipeline = torchray.Pipeline(sensors, *stages, num_envs=5)
        return torch.stack([pipeline(own.copy()) for own in states]).to_dict()

    whole, sizes, usual = run(), [], blocks.in_blocks
    monkeypatch.setattr(joint, "POINTS", 1600)
    monkeypatch.setattr(blocks, "in_blocks", lambda *given: sizes.append(given[3]) or usual(*given))
    torch.testing.assert_close(run(), whole, rtol=0, atol=0)
    assert sizes == [2] * 3


def test_a_clouds_memory_is_used_again_only_when_nothing_refers_to_it():
    first = empty((3, 2**22 + 1), torch.float32, torch.device("cpu"))
    address, view = first.data_ptr(), first[1]
    del first
    second = empty((3, 2**22 + 1), torch.float32, torch.device("cpu"))
    assert second.data_ptr() != address
    view[0] = 7
    del view
    assert empty((3, 2**22 + 1), torch.float32, torch.device("cpu"))[1, 0] == 7


def test_random_points_change_with_each_frame_and_not_between_frames():
    pipeline = observe(nn.SamplePoints(20, "random"), sensors=cameras(num_envs=3, period=2))
    first, held, second = (pipeline(state())["point"][0] for _ in range(3))
    assert torch.equal(first, held)
    assert not torch.equal(first, second)


def test_a_grid_is_that_of_the_clouds_points(device):
    cloud = observe()(state())[0]
    grid = observe(nn.Voxels(LOW, HIGH, size=(0.1, 0.2, 0.25))).to(device)(state().to(device)).cpu()
    counts = np.histogramdd(cloud["point"][cloud["valid"]].numpy(), (20, 8, 4), [*zip(LOW, HIGH, strict=True)])[0]
    assert grid["occupancy"].dtype == torch.bool
    assert grid["occupancy"][0].sum() > 50
    np.testing.assert_array_equal(grid["occupancy"][0], counts.T > 0)
    assert torch.equal(grid["valid"], grid["occupancy"])


def test_cells_drop_out_at_their_rate_for_as_long_as_the_frame_lasts():
    voxels = nn.Branch(clean=nn.Voxels(LOW, HIGH, size=0.05), noisy=nn.Voxels(LOW, HIGH, size=0.05, dropout=0.25))
    pipeline = observe(voxels, sensors=cameras(num_envs=3, period=2))
    outputs = torch.stack([pipeline(state()) for _ in range(30)])
    clean, noisy = outputs["clean", "occupancy"], outputs["noisy", "occupancy"]
    assert not (noisy & ~clean).any()
    assert noisy.sum() / clean.sum() == pytest.approx(0.75, abs=0.025)
    assert torch.equal(noisy[0], noisy[1])
    assert not torch.equal(noisy[1], noisy[2])
    assert pipeline.spec["parts"]["clean"] == pipeline.spec["parts"]["noisy"]


@pytest.mark.parametrize("dtype", ["bool", "float32"])
def test_a_history_of_grids_goes_into_an_arena(dtype):
    stages = nn.Voxels(LOW, HIGH, size=0.2, dtype=dtype), nn.History(2)
    alone, arena = observe(*stages), torchray.Arena({"grid": observe(*stages)}, num_envs=3)
    torchray.from_config(json.loads(json.dumps(alone.config())), SCENE)
    for step in range(2):
        expected = alone(state(step))["occupancy"]
        arena(state(step))
    assert expected.shape == (3, 2, 5, 8, 10)
    assert torch.equal(arena.tensor, expected.flatten(1).float())


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_copied_and_configured_pipelines_give_the_same(backend):
    both = nn.Branch(cloud=nn.SamplePoints(16), grid=nn.Voxels(LOW, HIGH, size=0.1, dropout=0.1))
    pipeline = observe(both, sensors=cameras()[:1])
    twins = [
        pickle.loads(pickle.dumps(pipeline)),
        torchray.from_config(json.loads(json.dumps(pipeline.config())), SCENE),
        torch.compile(copy.deepcopy(pipeline), fullgraph=True, backend=backend),
    ]
    torch.manual_seed(1)
    expected = pipeline(state())
    for twin in twins:
        torch.manual_seed(1)
        torch.testing.assert_close(twin(state()).to_dict(), expected.to_dict())


@pytest.mark.slow
def test_onnx_runtime_gives_what_the_kernels_give(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    class All(torch.nn.Module):
        def forward(self, points, valid, kernel="reference"):
            candidates = cloud_ops.thin(points, valid, torch.arange(3), 20.0, 128, kernel)
            grid = cloud_ops.occupy(points, valid, Grid((-1.0,) * 3, (5.0,) * 3, (10, 8, 6), 0), None, kernel)
            return candidates, cloud_ops.farthest(points, candidates, 32, kernel), grid

    torch.onnx.export(All().eval(), random_cloud(0, "cpu", 300)[2:], tmp_path / "all.onnx", verbose=False)
    points, valid, *given = random_cloud(2, "cpu", 300)
    results = onnxruntime.InferenceSession(tmp_path / "all.onnx").run(None, {"points": points, "valid": valid})
    for result, expected in zip(results, All()(*given, "warp"), strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: torchray.Pipeline(cameras()[0], nn.SamplePoints(8), num_envs=1), "put nn.Points before it"),
        (lambda: observe(nn.History(2), nn.Voxels(LOW, HIGH, size=0.1)), "History, .* after it"),
        (lambda: nn.SamplePoints(8)(torch.zeros(1, 20, 3)), "only in a Pipeline"),
        (lambda: nn.SamplePoints(8, "fps"), "'farthest', 'voxel', 'random'"),
        (lambda: nn.SamplePoints(8, "random", size=0.1), "leave it out"),
        (lambda: nn.Voxels(HIGH, LOW, size=0.1), "low < high"),
        (lambda: nn.Voxels(LOW, HIGH, size=0.3), "end it at 2.1"),
        (lambda: nn.Voxels(LOW, HIGH, size=0.001), "raise size"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(TorchrayError, match=message):
        mistake()
