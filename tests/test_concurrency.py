"""Scenes that are built, shared and interrupted across threads and processes."""

import multiprocessing
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import torchray
from tests.helpers import close, posed
from torchray_kernels import build

POINTS = torchray.patterns.grid(size=(1.6, 1.0), resolution=0.1)
# The ramp rises by a quarter along x, and the scan is 3 m above its middle.
EXPECTED = (3 - POINTS[:, 0] / 4).numpy()


def ramp(cells=12):
    x, y = np.meshgrid(*[np.linspace(-2, 2, cells + 1)] * 2)
    corner = (np.arange(cells)[:, None] * (cells + 1) + np.arange(cells)).reshape(-1, 1)
    faces = (corner + np.array([0, 1, cells + 2, 0, cells + 2, cells + 1])).reshape(-1, 3)
    mesh = torchray.Mesh(np.stack([x, y, x / 4], -1).reshape(-1, 3), faces)
    return torchray.Scene.from_arrays([mesh], body_names=["world", "carrier"])


def scan_of(scene):
    return torchray.HeightScan(scene, torchray.Mount("carrier"), POINTS, max_distance=9)


def check(scan):
    close(scan(posed([(0, 0, 3)] * 40))["height"], EXPECTED)


def build_and_check(scene):
    check(scan_of(scene))


def succeeds(method, function, argument):
    process = multiprocessing.get_context(method).Process(target=function, args=[argument], daemon=True)
    process.start()
    process.join(200)
    process.kill()
    return process.exitcode == 0


def test_threads_that_race_to_a_new_scene_share_one_build():
    scene, together = ramp(60), threading.Barrier(4)

    def work(_):
        together.wait()
        check(scan := scan_of(scene))
        return scan

    with ThreadPoolExecutor(4) as pool:
        scans = list(pool.map(work, range(4)))
    assert len({scan.world.geometry[1].data_ptr() for scan in scans}) == 1


@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_used_sensor_works_in_a_child_process(method):
    check(scan := scan_of(ramp()))
    assert succeeds(method, check, scan)


@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
def test_a_fork_during_another_threads_build_builds_for_itself(monkeypatch):
    check(scan_of(ramp()))
    scene, building, forked, encode = ramp(), threading.Event(), threading.Event(), build.encode_surfaces

    def stalling(*arguments):
        if not building.is_set():
            building.set()
            forked.wait()
        return encode(*arguments)

    monkeypatch.setattr(build, "encode_surfaces", stalling)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(scan_of, scene)
        building.wait()
        child_succeeded = succeeds("fork", build_and_check, scene)
        forked.set()
        check(first.result())
    assert child_succeeded


def test_ctrl_c_anywhere_in_a_build_leaves_the_scene_usable():
    def calls_in_build(scene, interrupt_at=None):
        calls = 0

        def count(frame, event, argument):
            nonlocal calls
            if event == "call" and "torchray" in frame.f_globals.get("__name__", ""):
                calls += 1
                # Python drops an exception in a finaliser, such as a weak reference's lambda.
                if calls == interrupt_at and not frame.f_code.co_name.startswith("<"):
                    signal.default_int_handler(signal.SIGINT, frame)

        sys.setprofile(count)
        try:
            with torch.no_grad():
                scan_of(scene)
        except KeyboardInterrupt:
            return None
        finally:
            sys.setprofile(None)
        return calls

    scan_of(ramp())
    interrupted = 0
    for call in np.linspace(1, calls_in_build(ramp()), 40).astype(int):
        interrupted += calls_in_build(scene := ramp(), call) is None
        # From another thread, which would wait for ever on a lock that was left held.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(build_and_check, scene).result(60)
    assert interrupted >= 15
