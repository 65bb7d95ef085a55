"""`torchray bench`, and the peers that `benchmarks` sets beside it. Nothing here depends on how long anything takes."""

import json
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks import building, compare, peers, scaling
from tests.helpers import close
from torchray.commands.bench.step import Case, Step
from torchray.commands.bench.world import World
from torchray_cli import main

CASE = Case("primitives", "camera", envs=4, rays=576, period=1, filter="none", mode="eager", path="zero-copy")
SEGMENTS = ["pose assembly", "pose upload", "bounds update", "ray generation", "intersection", "stages", "arena write"]
ROVER = """<mujoco><default><geom group="2" rgba="1 1 1 1"/></default><worldbody>
  <body name="châssis" pos="0 0 0.5"><freejoint/><geom size="0.1"/></body></worldbody></mujoco>"""


@pytest.fixture(scope="module")
def world():
    return World(None, None, "primitives", seed=0)


def observed(world, device, **axes):
    step = Step(world, replace(CASE, **axes), None, device)
    with torch.no_grad():
        actions = step.whole()()
    return step.arena.tensor, actions


def test_the_two_filters_see_the_same_and_differ_from_none(world, device):
    none, kernel, multihop = (observed(world, device, filter=name)[0] for name in ("none", "kernel", "multihop"))
    assert ((kernel - multihop).abs() > 1e-4).float().mean() < 1e-3
    assert ((kernel - none).abs() > 0.01).float().mean() > 0.01


@pytest.mark.parametrize(
    "axes", [{"path": "numpy"}, {"period": 2}, pytest.param({"mode": "graph"}, marks=pytest.mark.cuda)]
)
def test_every_way_gives_the_same_first_actions(world, axes):
    device = "cuda" if "mode" in axes else "cpu"
    close(observed(world, device, **axes)[1], observed(world, device)[1])


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ünï côde")
    (folder / "rover.xml").write_text(ROVER, encoding="utf-8")
    model = ["--model", str(folder / "rover.xml"), "--body", "châssis"]
    axes = "--sensor lidar scan --envs 1 3 --rays 64 --mode eager graph --path numpy --rounds 1"
    assert (
        main(["bench", *model, *axes.split(), "--json", str(folder / "a.json"), "--profile", str(folder / "traces")])
        == 0
    )
    return folder


def test_a_sweep_reports_every_case_with_its_hardware(sweep):
    plots = pytest.importorskip("benchmarks.plots", reason="Matplotlib is not installed")
    report = json.loads((sweep / "a.json").read_bytes())
    assert report["machine"]["versions"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert [(case["sensor"], case["envs"]) for case in report["cases"][::2]] == [
        (sensor, envs) for sensor in ("lidar", "scan") for envs in (1, 3)
    ]
    for eager, graph in zip(report["cases"][::2], report["cases"][1::2], strict=True):
        assert list(eager["segment_seconds"]) == [*SEGMENTS, "policy", "download"]
        assert graph["skipped"] == "a CUDA graph needs --device cuda"
    assert len(plots.draw_sweep(report["cases"]).axes[0].lines) == 2


def test_the_profiler_plugin_lists_the_op(sweep):
    data = pytest.importorskip("torch_tb_profiler.profiler.data", reason="torch-tb-profiler is not installed")
    (trace,) = (sweep / "traces").glob("case_1.*.pt.trace.json")
    profile = data.RunProfileData.parse("worker", "span", str(trace), str(sweep))
    assert {op.name: op.calls for op in profile.op_list_groupby_name}["torchray::cast"] == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--mode graph", "needs --device cuda"),
        ("--body tail", "no body matches 'tail'"),
        ("--model none.xml", "none.xml"),
    ],
)
def test_a_bad_request_is_named(arguments, message, capsys):
    assert main(["bench", "--terrain", "own", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["parkour_depth", "height_scan"])
def test_the_comparison_checks_raycast_and_the_sensor(name, tmp_path, monkeypatch):
    plots = pytest.importorskip("benchmarks.plots", reason="Matplotlib is not installed")
    arguments = ["--workloads", name, "--peers", "--envs", "2", "--rounds", "1", "--json", str(tmp_path / "a.json")]
    assert compare.main(arguments) == 0
    assert plots.draw_peers(json.loads((tmp_path / "a.json").read_bytes())["workloads"]).axes[0].get_title() == name
    monkeypatch.setattr(compare, "TOLERANCE", 0.0)
    assert compare.main(arguments) == 1


def test_every_peer_answers_the_same_question(tmp_path):
    for package in ("mujoco_warp", "uni_ray", "mujoco_lidar"):
        pytest.importorskip(package, reason=f'{package} is not installed: pip install -e ".[bench]"')
    if "EMBREE_PEER" not in os.environ:
        pytest.skip("run the tests under benchmarks/with-embree")
    arguments = "--workloads parkour_depth map_lidar --envs 1 --rounds 1 --threads 1 --json"
    threads = torch.get_num_threads()
    compare.main([*arguments.split(), str(tmp_path / "a.json")])
    torch.set_num_threads(threads)
    results = json.loads((tmp_path / "a.json").read_bytes())["workloads"].values()
    assert {label for result in results for label in result["agreement"]} >= set(peers.PEERS)
    assert min(share for result in results for share in result["agreement"].values()) > 0.999


def test_building_is_timed_beside_embree_where_that_is_at_hand(tmp_path):
    assert building.main(["--meshes", "map", "--rounds", "1", "--json", str(tmp_path / "a.json")]) == 0
    result = json.loads((tmp_path / "a.json").read_bytes())["meshes"]["map"]
    assert result["triangles"] == 500_000
    assert list(result["seconds"]) == ["torchray", "Embree"][: 1 + ("EMBREE_PEER" in os.environ)]


def test_the_memory_benchmark_runs():
    found = scaling.working_megabytes(SimpleNamespace(seed=0, g1=None), envs=8)
    assert list(found) == ["trees", "camera", "pipeline"]
    assert found["trees"] > 1
