import copy
import pickle

import numpy as np
import pytest
import torch
import torch._dynamo.testing

import torchray
from tests.helpers import FLOOR, close, on_carrier, posed, run
from tests.test_time import everything, full_state
from tests.watching import HostReads, Ops
from torchray import FrameError, FrameRing, nn


def pipeline_of(*stages, outputs=("height",)):
    scan = torchray.HeightScan(
        on_carrier(FLOOR), torchray.Mount(1), [(0, 0), (1, 0), (2, 0)], max_distance=99, outputs=outputs
    )
    return torchray.Pipeline(scan, *stages, num_envs=2)


def at_height(z, device="cpu"):
    return posed([(0, 0, z)] * 2, device=device)


def test_a_frame_describes_itself(device):
    frame = FrameRing(pipeline_of(nn.History(4), outputs=["height", "geom_id"]).to(device)).produce(
        at_height(1, device)
    )
    assert isinstance(frame, torchray.contract.Frame)
    assert (frame.frame_id, frame.backend, frame.device.type) == (0, {"cpu": "warp", "cuda": "triton"}[device], device)
    assert frame.stream == (torch.cuda.current_stream() if device == "cuda" else None)
    assert dict(frame.shapes) == {"height": (2, 4, 3), "geom_id": (2, 4, 3), "valid": (2, 4, 3)}
    assert list(frame.dtypes.values()) == [torch.float32, torch.int32, torch.bool]
    assert "0x" not in repr(frame)


@pytest.mark.parametrize("kind", ["depth", "sectors", "height"])
def test_frames_hold_what_the_pipeline_returns(device, kind):
    ring, twin = FrameRing(everything(kind, 5).to(device)), everything(kind, 5).to(device)
    for step in range(6):
        state = full_state(step, 5, device)
        torch.manual_seed(step)
        expected = run(twin, state)
        torch.manual_seed(step)
        with ring.produce(state) as frame:
            assert all(torch.equal(frame[key].cpu(), value) for key, value in expected.items())


def test_a_compiled_pipeline_fills_every_slot_with_one_graph(device):
    counter = torch._dynamo.testing.CompileCounterWithBackend("inductor")
    ring = FrameRing(torch.compile(pipeline_of(nn.History(2)).to(device), fullgraph=True, backend=counter), slots=3)
    for step in range(1, 6):
        with ring.produce(at_height(step, device)) as frame:
            close(frame["height"][0, :, 0], [max(step - 1, 1), step])
    assert counter.frame_count == 1


def test_a_held_slot_is_never_overwritten(device):
    ring = FrameRing(pipeline_of(nn.History(2)).to(device), slots=2)
    kept, second = ring.produce(at_height(1, device)), ring.produce(at_height(2, device))
    with pytest.raises(FrameError, match=r"held, by frames \[0, 1\]"):
        ring.produce(at_height(50, device))
    second.release()
    second.release()
    for step in range(3, 7):
        with ring.produce(at_height(step, device)) as frame:
            close(frame["height"][0, :, 0], [step - 1, step])
            assert frame.frame_id == step - 1
            with pytest.raises(FrameError, match="held"):
                ring.produce(at_height(50, device))
    close(kept["height"], 1)


def test_a_released_frame_cannot_be_read():
    with FrameRing(pipeline_of()).produce(at_height(1)) as frame:
        taken = frame["height"]
        frame.to_host()
    for read in (lambda: frame["height"], frame.to_host, frame.__enter__, lambda: np.from_dlpack(taken)):
        with pytest.raises(FrameError, match="frame 0 was released"):
            read()


def test_a_failed_step_loses_no_slot():
    ring = FrameRing(pipeline_of(), slots=1)
    with pytest.raises(torchray.TorchrayError, match="body_quat"):
        ring.produce(at_height(1).exclude("body_quat"))
    assert ring.produce(at_height(1)).frame_id == 0


def test_acquiring_copies_nothing_and_the_slots_stay_where_they_are(device):
    ring, addresses = FrameRing(pipeline_of().to(device), slots=2), []
    for step in range(6):
        with torch.inference_mode(step % 2 == 0), ring.produce(at_height(1, device)) as frame, Ops() as ops:
            addresses.append(frame["height"].data_ptr())
        assert not ops.copies() + ops.allocated
    assert addresses == addresses[:2] * 3
    frame = ring.produce(at_height(1, device))
    assert torch.from_dlpack(frame["height"]).data_ptr() == frame["height"].data_ptr()


def test_numpy_shares_a_frame_through_dlpack():
    frame = FrameRing(pipeline_of()).produce(at_height(3))
    array = np.from_dlpack(frame["height"])
    assert array.ctypes.data == frame["height"].data_ptr()
    close(array, 3)


def test_a_consumer_on_another_device_is_refused(device):
    pipeline = pipeline_of().to(device)
    ring, other = FrameRing(pipeline), {"cpu": ("cuda", (2, 0)), "cuda": ("cpu", (1, 0))}[device]
    frame = ring.produce(at_height(1, device))
    close(frame.get("height", device=device), 1)
    for read in (lambda: frame.get("height", device=other[0]), lambda: frame["height"].__dlpack__(dl_device=other[1])):
        with pytest.raises(FrameError, match="its consumer on"):
            read()
    pipeline.to("meta")
    with pytest.raises(FrameError, match="the producer on meta"):
        ring.produce(at_height(1, "meta"))


def test_one_download_per_frame_which_outlives_it(device):
    ring = FrameRing(pipeline_of(outputs=["height", "point"]).to(device), slots=1)
    with ring.produce(at_height(1, device)) as frame, Ops() as ops:
        host, again = frame.to_host(), frame.to_host()
    assert len(ops.copies()) == 1
    assert again["point"] is host["point"]
    assert torch.from_numpy(host["height"]).is_pinned() == (device == "cuda")
    close(ring.produce(at_height(2, device)).to_host()["height"], 2)
    close(host["height"], 1)
    assert host["valid"].all()


@pytest.mark.parametrize("kind", ["depth", "sectors", "height"])
def test_nothing_is_read_on_the_host_between_trace_and_policy(device, kind):
    ring, state = FrameRing(everything(kind, 5).to(device)), full_state(0, 5, device)
    policy = torch.nn.LazyLinear(2).to(device)
    policy(ring.produce(state)[kind])
    with HostReads() as reads, Ops() as ops, ring.produce(state) as frame:
        action = policy(frame[kind])
    assert reads.seen + ops.data_dependent() == []
    with HostReads() as reads, Ops() as ops:
        action.detach().cpu().numpy(), action.sum().item()
    assert reads.seen == ["cpu", "numpy", "item"]
    assert ops.data_dependent()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("in_arena", [False, True])
def test_a_step_allocates_nothing_that_grows_with_the_history(in_arena, compiled):
    largest = []
    for frames in (2, 64):
        lens = torchray.Pinhole.from_fov(width=32, height=32, vertical_deg=90)
        camera = torchray.DepthCamera(on_carrier(FLOOR), torchray.Mount(1), lens, max_distance=9)
        producer = torchray.Pipeline(camera, nn.History(frames, stride=3), nn.Flatten(), num_envs=2)
        producer = torchray.Arena({"own": 1, "depth": producer}, num_envs=2) if in_arena else producer
        ring = FrameRing(torch.compile(producer, fullgraph=True, dynamic=False) if compiled else producer)
        ring.produce(at_height(1))
        with torch.profiler.profile(profile_memory=True) as profile:
            ring.produce(at_height(1))
        events = profile.profiler.kineto_results.events()
        largest.append(max(event.nbytes() for event in events if event.name() == "[memory]"))
    assert largest[0] == largest[1] == 2 * 32 * 32 * 4


def test_a_frame_refuses_to_be_pickled_and_names_the_way():
    frame = FrameRing(pipeline_of()).produce(at_height(1))
    for duplicate in (pickle.dumps, copy.deepcopy):
        with pytest.raises(FrameError, match="frame_channel"):
            duplicate({"observation": frame})


def test_a_frames_tensor_goes_to_a_compiled_policy_but_not_to_another_process():
    ring = FrameRing(pipeline_of(), slots=1)
    with ring.produce(at_height(1)) as frame:
        close(torch.compile(lambda x: 2 * x, fullgraph=True, backend="aot_eager")(frame["height"]), 2)
        close(pickle.loads(pickle.dumps(frame["height"].clone())), 1)
        frame["height"].share_memory_()
    with pytest.raises(FrameError, match="shared memory"):
        ring.produce(at_height(2))


@pytest.mark.cuda
@pytest.mark.parametrize("slow", ["producer", "consumer"])
def test_streams_are_ordered_in_both_directions(slow):
    ring, consumer, seen = FrameRing(pipeline_of().cuda(), slots=1), torch.cuda.Stream(), []
    states = [at_height(step, "cuda") for step in range(1, 6)]
    ring.produce(states[-1]).release()
    for state in states:
        torch.cuda._sleep(10**8 * (slow == "producer"))
        with ring.produce(state) as frame, torch.cuda.stream(consumer):
            heights = frame["height"]
            torch.cuda._sleep(10**8 * (slow == "consumer"))
            seen.append(heights.clone())
    torch.cuda.synchronize()
    close(torch.stack(seen)[:, 0, 0], [1, 2, 3, 4, 5])
