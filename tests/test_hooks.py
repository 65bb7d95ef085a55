import numpy as np
import pytest
import torch

from tests.helpers import close
from tests.test_frames import at_height, pipeline_of
from torchray import Event, FrameError, FrameRing, Hooks, Recorder, TorchrayError


def fail(*arguments):
    raise OSError("disk full")


def test_order_cadence_and_closing():
    hooks, log, pipeline = Hooks(), [], pipeline_of()
    hooks.add(Event.POST_STEP, lambda frame: log.append(f"post {frame.frame_id}"))
    hooks.add(Event.POST_STEP, lambda frame: log.append(f"third {frame.frame_id}"), every=3)
    hooks.add(Event.PRE_STEP, lambda state: log.append("pre"), every=2)
    hooks.add(Event.EPISODE_START, lambda rows: log.append(f"start {rows.int().tolist()}"))
    hooks.add(Event.EPISODE_END, lambda rows: log.append(f"end {rows.int().tolist()}"))
    for name in "ab":
        hooks.add(Event.CLOSE, lambda name=name: log.append(f"close {name}"))
    with FrameRing(pipeline, hooks=hooks) as ring:
        for step in range(4):
            pipeline.reset([0] * (step == 3))
            ring.produce(at_height(1).set("reset", torch.tensor([False, step == 2]))).release()
    ring.close()
    assert "; ".join(log) == (
        "start [1, 1]; pre; post 0; third 0; post 1; end [0, 1]; start [0, 1]; pre; post 2; "
        "end [1, 0]; start [1, 0]; post 3; third 3; end [1, 1]; close b; close a"
    )
    with pytest.raises(FrameError, match="closed"):
        ring.produce(at_height(1))


def test_a_failing_hook_raises_skips_the_rest_and_loses_no_slot():
    ring, later = FrameRing(pipeline_of(), slots=1), []
    ring.hooks.add(Event.POST_STEP, fail, every=2)
    ring.hooks.add(Event.POST_STEP, lambda frame: later.append(frame.frame_id))
    with pytest.raises(OSError, match="disk full"):
        ring.produce(at_height(1))
    assert [ring.produce(at_height(1)).frame_id] == later == [1]


def test_a_hook_may_only_warn():
    hooks, later = Hooks(), []
    hooks.add(Event.PRE_STEP, fail, on_error="warn")
    hooks.add(Event.PRE_STEP, later.append)
    with pytest.warns(RuntimeWarning, match="disk full"):
        hooks.emit(Event.PRE_STEP, 7)
    assert later == [7]


def test_every_hook_is_closed_even_if_one_fails():
    hooks, closed = Hooks(), []
    hooks.add(Event.CLOSE, lambda: closed.append(1))
    hooks.add(Event.CLOSE, fail)
    with pytest.raises(OSError, match="disk full"):
        hooks.close()
    assert closed == [1]


def test_a_recording_reads_back_and_is_never_overwritten(tmp_path):
    ring, folder = FrameRing(pipeline_of()), tmp_path / "run é"
    Recorder(folder, ring.hooks, every=2)
    for step in range(5):
        ring.produce(at_height(step + 1)).release()
    ids, frames = zip(*Recorder.read(folder), strict=True)
    assert ids == (0, 2, 4)
    close([frame["height"][0, 0] for frame in frames], [1, 3, 5])
    assert frames[0]["valid"].dtype == bool
    with pytest.raises(TorchrayError, match="already holds"):
        Recorder(folder, Hooks())


def test_a_damaged_or_newer_recording_is_explained(tmp_path):
    np.savez(file := tmp_path / "frame-000000000.npz", version=2, frame_id=0)
    with pytest.raises(TorchrayError, match="format 2"):
        list(Recorder.read(tmp_path))
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(TorchrayError, match="no recorded frame"):
        list(Recorder.read(tmp_path))


def produce(ring, frames):
    for _ in range(frames):
        ring.produce(at_height(1)).release()


def test_hooks_that_one_ring_closed_are_refused_by_the_next(tmp_path):
    hooks = Hooks()
    Recorder(tmp_path / "first", hooks)
    assert [event for event in Event if hooks.listens(event)] == [Event.POST_STEP]
    with FrameRing(pipeline_of(), hooks=hooks) as ring:
        produce(ring, 5)
    with pytest.raises(TorchrayError, match="hooks are closed"), FrameRing(pipeline_of(), hooks=hooks) as ring:
        produce(ring, 1)
    with pytest.raises(TorchrayError, match="hooks are closed"):
        Recorder(tmp_path / "second", hooks)
    assert len(list(Recorder.read(tmp_path / "first"))) == 5


def test_a_ring_whose_hooks_another_closed_stops_but_can_close():
    hooks = Hooks()
    first, second = (FrameRing(pipeline_of(), hooks=hooks) for _ in range(2))
    produce(second, 1)
    first.close()
    with pytest.raises(TorchrayError, match="hooks are closed"):
        produce(second, 1)
    second.close()


@pytest.mark.parametrize("every", [1, 2])
def test_two_rings_do_not_share_a_recording(tmp_path, every):
    Recorder(tmp_path, hooks := Hooks(), every=every)
    produce(FrameRing(pipeline_of(), hooks=hooks), 5)
    with pytest.raises(TorchrayError, match="another ring's frames"):
        produce(FrameRing(pipeline_of(), hooks=hooks), 5)
    assert [frame_id for frame_id, _ in Recorder.read(tmp_path)] == list(range(0, 5, every))
