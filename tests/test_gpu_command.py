"""The logic of `benchmarks.gpu`, and the count of instructions."""

import json
from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import goals, jobs
from tests.test_processes import python

TRIAL = f"print({jobs.TRIAL + json.dumps(['default', {'seconds': 2.0, 'right': True}])!r}, flush=True)"
SLEEP = "import time; time.sleep(60)"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run_phases(phases, *arguments):
        made = [command.Phase(ends, {name: ["-c", code] for name, code in codes.items()}) for ends, codes in phases]
        monkeypatch.setattr(command, "phases_of", lambda args, lock: made)
        status = command.main(["--json", str(tmp_path / "gpu.json"), "--jobs", "2", *arguments])
        report = json.loads((tmp_path / "gpu.json").read_text())
        return status, {name: job["status"] for name, job in report["jobs"].items()}, report

    return run_phases


@pytest.mark.slow
def test_a_crash_or_a_hang_costs_only_its_job_and_a_second_run_does_only_those(run, tmp_path, capsys):
    once = f"open({str(tmp_path / 'once')!r}, 'x')"
    first = {"test a": once, "test b": "import os; print('the cause', flush=True); os.abort()"}
    status, statuses, report = run([(0.5, first), (1, {"time map_lidar": f"{TRIAL}; {SLEEP}"})], "--seconds", "6")
    assert (status, statuses) == (1, {"test a": "passed", "test b": "failed", "time map_lidar": "out of time"})
    assert "the cause" in report["jobs"]["test b"]["output"]
    assert report["workloads"]["map_lidar"]["best"] == "default"
    assert "1 failed and 1 ran out of time" in capsys.readouterr().out

    status, statuses, _ = run([(0.5, first | {"test b": ""}), (1, {"time map_lidar": TRIAL})], "--resume")
    assert (status, set(statuses.values())) == (0, {"passed"})
    kept = (tmp_path / "gpu.json").read_bytes()
    for arguments, message in ((["--resume", "--seed", "1"], "from this run in: seed"), ([], "exists; add --resume")):
        with pytest.raises(SystemExit, match="2"):
            run([(1, {"test c": ""})], *arguments)
        assert message in capsys.readouterr().err
    assert (tmp_path / "gpu.json").read_bytes() == kept


def test_time_that_is_left_goes_to_the_jobs_that_ran_out_of_their_share(run, capsys):
    assert run([(0, {"first": ""}), (1, {"second": "exit(1)"})])[:2] == (1, {"first": "passed", "second": "failed"})
    assert capsys.readouterr().out.count("second: failed") == 1


def test_the_report_is_written_as_the_jobs_end(run, tmp_path):
    reads = f"import json; assert json.load(open({str(tmp_path / 'gpu.json')!r}))['jobs']['first']"
    assert run([(0.5, {"first": ""}), (1, {"second": reads})])[0] == 0
    status, statuses, _ = run([(1, {"third": ""})], "--resume", "--seconds", "0")
    assert (status, statuses) == (3, {"first": "passed", "second": "passed", "third": "out of time"})


def test_it_compiles_then_checks_then_times_then_tunes_and_leaves_out_no_test():
    phases = command.phases_of(command.make_parser().parse_args([]), "lock")
    assert [next(iter(phase.jobs)).split()[0] for phase in phases] == ["compile", "doctor", "time", "tune"]
    assert list(phases[1].jobs)[1] == "test geometry_cases"
    assert {"channel", "frames", "stereo", "elevation", "sampling", "bench"} <= set(command.test_files())


def test_tuning_combines_the_gains_of_right_variants():
    def trial(seconds, right=True, **changes):
        return {"seconds": seconds, "right": right, "changes": changes}

    trials = trial(1), trial(0.8, a=2), trial(0.9, a=8, b=4), trial(0.99, c=2), trial(0.1, False, d=1)
    assert goals.combined(dict(zip(["default", *"abcd"], trials, strict=True))) == {"a": 2, "b": 4}


@pytest.mark.parametrize("name", ["height_scan", goals.PIPELINE, goals.TRAINING])
def test_a_trial_fails_a_kernel_that_misses(name, tmp_path, monkeypatch):
    pytest.importorskip("triton", reason="Triton is not installed on this platform")
    import torchray_kernels.triton
    from benchmarks.gpu import trials

    def miss_everything(geometry, rays, poses, hits):
        hits.distance.fill_(rays.miss), hits.hit.fill_(False)

    monkeypatch.setattr(torchray_kernels.triton, "trace", miss_everything)
    (tmp_path / "lock").touch()
    settings = SimpleNamespace(g1=None, envs=1, checked_envs=1, seed=0, no_compile=True, lock=tmp_path / "lock")
    assert not trials.time_variants(settings, name)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="here the command itself runs the tests")
def test_the_whole_command_runs_on_the_compiled_kernels_without_warp(tmp_path):
    pytest.importorskip("triton", reason="Triton is not installed on this platform")
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['warp'] = None")
    chosen = "--tests", "triton", "--workloads", "height_scan", goals.TRAINING, "--variants", "sorted", "--no-compile"
    said = python(
        "-m",
        "benchmarks.gpu",
        *chosen,
        "--seconds",
        "3000",
        "--json",
        tmp_path / "gpu.json",
        PYTHONPATH=tmp_path,
        timeout=900,
    )
    report = json.loads((tmp_path / "gpu.json").read_text())
    assert "0 failed and 0 ran out of time" in said.stdout
    assert " passed" in report["jobs"]["test triton"]["output"]
    assert [trial["right"] for trial in report["workloads"]["height_scan"]["trials"].values()] == [True, True]
    assert report["workloads"][goals.TRAINING]["best"] == "default"


@pytest.mark.slow
def test_the_compiled_kernel_agrees_with_mujoco_on_every_workload(tmp_path):
    pytest.importorskip("triton", reason="Triton is not installed on this platform")
    python("-m", "benchmarks.instructions", "--json", tmp_path / "counts.json")
    counts = json.loads((tmp_path / "counts.json").read_text())["workloads"]
    assert len(counts) == 9
    assert 0 < counts["height_scan"]["sensor"]["instructions"] < counts["map_lidar"]["sensor"]["instructions"]
