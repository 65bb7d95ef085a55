"""What only the CUDA kernel has: its plans, its queue of surfaces, its sorting, its counts and its benchmarks."""

import json
from collections import defaultdict

import numpy as np
import pytest
import torch

from tests.conftest import Kernel
from tests.helpers import CUBE_FACES, CUBE_VERTICES, DOWN, X, cast, close, floats, mj_rays, posed, state_from
from tests.test_random_scenes import KINDS, random_world
from torchray import HeightField, Mesh, Scene

pytest.importorskip("triton", reason="Triton is not installed on this platform")

from benchmarks import gpu, visits
from torchray_kernels.query import Rays
from torchray_kernels.triton import launch
from torchray_kernels.triton.kernel import cast as cast_kernel
from torchray_kernels.triton.plan import DEFAULT, STEPS, using

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TRITON = Kernel("triton", DEVICE)
pytestmark = [pytest.mark.cuda] * (DEVICE == "cuda")
CUBE = Mesh(CUBE_VERTICES, CUBE_FACES)
# Between them, every value of every choice.
PLANS = [
    DEFAULT._replace(geoms="lanes", surfaces="lanes", patience=1, span=4, registers=96, order="sorted"),
    DEFAULT._replace(surfaces="packet", warps=2, registers=96),
]


@pytest.fixture
def real_warps(monkeypatch):
    monkeypatch.setattr(launch, "MAX_INTERPRETED_BLOCK", 32)


def test_every_plan_gives_the_same_hits_and_they_are_mujocos():
    model, datas, origins, directions = random_world(KINDS + KINDS[:0:-1], np.random.default_rng(5))
    query = TRITON, Scene.from_mujoco(model), origins[0, :200], directions[0, :200], state_from(datas[:1])
    hits = cast(*query)
    distance, geom_id, _ = mj_rays(model, datas[0], *query[2:4])
    assert len(set(geom_id)) > 10
    close(hits["distance"][0], distance, 1e-3)
    close(hits["geom_id"][0], geom_id)
    for plan in PLANS:
        with using(plan):
            for name, values in cast(*query).items():
                close(values, hits[name], 0)


@pytest.mark.parametrize(("moves", "geoms"), [(False, "packet"), (False, "lanes"), (True, "packet")])
def test_a_warp_may_meet_more_surfaces_than_its_queue_holds(moves, geoms):
    count = 70
    scene = Scene.from_arrays([CUBE] * count, pos=[(0, 3 * i, 0) for i in range(count)], body=[int(moves)] * count)
    origins = [(-2 - i, 3 * i, 0) for i in range(count)]
    with using(DEFAULT._replace(geoms=geoms)):
        hits = cast(TRITON, scene, origins, X, posed([(0, 0, 0)]))
    close(hits["geom_id"][0], np.arange(count))
    close(hits["distance"][0], 1 + np.arange(count))


def test_programs_of_several_packets_cast_each_ray_once(real_warps):
    scene = Scene.from_arrays([HeightField([[0, 1], [0, 1]], half_size=(1, 1))], body=[1])
    x = np.random.default_rng(0).permutation(np.linspace(-1.5, 1.5, 70))
    with using(DEFAULT._replace(packets=2, order="sorted")):
        hits = cast(TRITON, scene, np.c_[x, 0 * x, 0 * x + 3], DOWN, posed([(0, 0, 0), (0, 0, 1)]))
    close(hits["distance"], np.where(abs(x) < 1, [[3], [2]] - (x + 1) / 2, 100))


def order_of(origins, directions, columns=0):
    rays = (part.to(DEVICE) for part in torch.broadcast_tensors(floats(origins), floats(directions)))
    order = launch.ray_order(Rays(*rays, 0.0, 5.0, columns=columns), 4096, DEFAULT).cpu().numpy()
    assert sorted(order) == list(range(len(order)))
    return order


GRID = np.stack(np.meshgrid(np.linspace(-0.8, 0.8, 64), np.linspace(-0.4, 0.4, 32)), -1).reshape(1, -1, 2)
FAN = np.concatenate([np.ones((1, 2048, 1)), GRID], -1)


@pytest.mark.parametrize(("origins", "directions"), [((9, 9, 9), FAN), (FAN[..., ::-1].copy(), DOWN)])
def test_sorting_turns_rows_into_tiles(origins, directions):
    pixels = np.stack(np.divmod(order_of(origins, directions), 64), -1).reshape(-1, 32, 2)
    # A row has sides of 31 and 0, and a tile of 8 x 4 has 7 and 3.
    assert np.ptp(pixels, axis=1).sum(1).mean() < 16


def test_images_are_cut_into_tiles():
    pixels = np.stack(np.divmod(order_of((0, 0, 0), FAN, columns=64), 64), -1).reshape(-1, 32, 2)
    close(np.ptp(pixels, axis=1), (3, 7))


@pytest.mark.parametrize(("rays", "columns"), [(187, 17), (100, 7), (33, 1), (90, 45), (64, 21)])
def test_any_width_orders_every_ray(rays, columns):
    assert len(order_of((0, 0, 0), FAN[:, :rays], columns)) == rays


def test_an_order_that_does_not_suit_the_last_environment_is_dropped():
    shuffled = FAN[:, np.random.default_rng(0).permutation(2048)]
    close(order_of((0, 0, 0), np.r_[shuffled, FAN]), np.arange(2048))


def test_bad_rays_are_sorted_too():
    origins, directions = np.zeros((1, 2048, 3)), FAN.copy()
    origins[0, 0], origins[0, 5, 1], directions[0, 7], directions[0, 9, 0] = np.nan, 1e30, 0, np.inf
    assert len(order_of(origins, directions)) == 2048


def test_the_counts_of_a_small_scene(real_warps):
    """Of 40 rays in two warps, 5 and 3 go down onto a field of one patch, and 2 more of the first onto a ball."""
    ground = HeightField(np.ones((3, 3)), half_size=(1, 1))
    scene = Scene.from_arrays([ground, "sphere"], size=[None, 1], pos=[(0, 0, 0), (5, 0, 0)])
    x = np.full(40, 9.0)
    x[:5], x[5:7], x[-3:] = 0.3, 5, -0.3
    counts = torch.zeros(len(STEPS), 2, dtype=torch.int64, device=DEVICE)
    with using(DEFAULT._replace(counts=counts)):
        cast(TRITON, scene, np.c_[x, 0 * x + 0.1, 0 * x + 3], DOWN)
    found = dict(zip(STEPS, counts.tolist(), strict=True))
    assert [found[step] for step in ("beam", "primitive", "turn", "patch")] == [[2, 40], [1, 2], [2, 8], [2, 8]]


def test_the_visits_benchmark_counts_a_sample(tmp_path, capsys):
    arguments = ["--workloads", "height_scan", "--variants", "as given", "geoms by lanes", "--warps", "2"]
    assert visits.main([*arguments, "--json", str(tmp_path / "visits.json")]) == 0
    packet, lanes = json.loads((tmp_path / "visits.json").read_text())["workloads"]["height_scan"].values()
    assert packet["steps"]["node"] == lanes["steps"]["beam_test"] == 0 < packet["slots"]
    for result in (packet, lanes):
        assert result["steps"]["rays"] == 1 <= result["primitives"]
        assert 0 < result["lanes_in_use"] <= 1
    assert "| `height_scan` | geoms by lanes |" in capsys.readouterr().out


def run_gpu_benchmark(tmp_path, workload, *arguments):
    path = tmp_path / "gpu.json"
    status = gpu.main(["--workloads", workload, "--envs", "1", "--no-compile", "--json", str(path), *arguments])
    return status, json.loads(path.read_text())["workloads"][workload]


def test_the_gpu_benchmark_checks_and_times_each_variant(tmp_path):
    status, result = run_gpu_benchmark(tmp_path, "height_scan", "--variants", "default", "sorted")
    assert (status, result["met_by_default"]) == (0, None)
    assert [(trial["agreement"], trial["different"]) for trial in result["trials"].values()] == [(1, 0)] * 2
    assert result["trials"][result["best"]]["seconds"] == min(trial["seconds"] for trial in result["trials"].values())


def test_the_gpu_benchmark_fails_a_kernel_that_misses_and_keeps_to_its_time(tmp_path, monkeypatch):
    def miss_everything(*arguments, **options):
        arguments[cast_kernel.arg_names.index("distances")].fill_(2.5)
        arguments[cast_kernel.arg_names.index("hits")].fill_(False)

    monkeypatch.setattr(launch, "cast", defaultdict(lambda: miss_everything))
    status, result = run_gpu_benchmark(tmp_path, gpu.PIPELINE, "--variants", "default")
    assert (status, result["best"]) == (1, None)
    assert result["trials"]["default"]["agreement"] < 0.5
    status, result = run_gpu_benchmark(tmp_path, "map_lidar", "--seconds", "0")
    assert status == 1
    assert [trial["skipped"] for trial in result["trials"].values()] == ["out of time"] * len(gpu.VARIANTS)


def test_tuning_combines_the_gains_of_right_variants():
    def trial(seconds, right=True, **changes):
        return {"seconds": seconds, "right": right, "changes": changes}

    trials = (
        trial(1),
        trial(0.8, packets=2),
        trial(0.9, packets=8, span=4),
        trial(0.99, warps=2),
        trial(0.1, False, a=1),
    )
    assert gpu.combined(dict(zip(["default", *"abcd"], trials, strict=True))) == {"packets": 2, "span": 4}
