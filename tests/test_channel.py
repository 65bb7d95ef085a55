"""Frames between processes, which are spawned."""

import itertools
import os
import signal
import weakref
from contextlib import contextmanager

import pytest
import torch

import torchray
from tests.helpers import close
from tests.test_frames import at_height, pipeline_of
from torchray import Event, FrameError, PeerError


@contextmanager
def spawned(function, *arguments):
    process = torch.multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.join(30)
        process.kill()


def die(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)


def collect(sender, device, fate=None):
    hooks = torchray.Hooks()
    if fate == "killed":
        hooks.add(Event.POST_STEP, lambda frame: frame.frame_id == 2 and die())
    with sender:
        sender.attach(pipeline_of().to(device), slots=2, hooks=hooks)
        for step in range(1, 6):
            sender.send(at_height(step, device))


def relay_heights(device):
    """The first frame is held throughout, so that the others pass through one slot."""
    sender, receiver = torchray.frame_channel()
    with spawned(collect, sender, device) as process, receiver:
        first, heights = receiver.receive(), []
        for frame in receiver:
            with frame:
                assert frame.device.type == device
                heights.append(frame["height"][0, 0].item())
                if frame.frame_id == 1:
                    with pytest.raises(FrameError, match=r"held, by frames \[0, 1\]"):
                        receiver.receive()
        heights.insert(0, first.to_host()["height"][0, 0])
        first.release()
    assert process.exitcode == 0
    return heights


def test_a_collector_hands_frames_over_and_overwrites_none(device):
    close(relay_heights(device), [1, 2, 3, 4, 5])


@pytest.mark.slow
def test_a_collector_killed_while_it_holds_a_slot_gives_an_error():
    sender, receiver = torchray.frame_channel()
    with spawned(collect, sender, "cpu", "killed"), receiver:
        receiver.receive().release()
        held = receiver.receive()
        with pytest.raises(PeerError, match="sender has died"):
            receiver.receive()
        close(held["height"], 2)
        held.release()


@pytest.mark.parametrize("frames", [1, 9])
@pytest.mark.slow
def test_a_receiver_lets_go_of_the_slots_when_it_closes_or_the_frames_end(frames):
    sender, receiver = torchray.frame_channel()
    with spawned(collect, sender, "cpu"), receiver:
        receiver.receive().release()
        blocks = [weakref.ref(slot.block) for slot in receiver._slots]
        for frame in itertools.islice(receiver, frames):
            frame.release()
        if frames == 1:
            receiver.close()
        assert [block() for block in blocks] == [None, None]


def hold_and_die(receiver):
    die(receiver.receive())


@pytest.mark.slow
def test_a_consumer_killed_while_it_holds_a_slot_gives_an_error():
    sender, receiver = torchray.frame_channel()
    with spawned(hold_and_die, receiver), sender:
        sender.attach(pipeline_of(), slots=1)
        sender.send(at_height(1))
        with pytest.raises(PeerError, match="receiver has died"):
            sender.send(at_height(2))


def test_a_silent_peer_times_out():
    sender, receiver = torchray.frame_channel(timeout=0.05)
    still_open = os.dup(sender._connection.fileno())
    with pytest.raises(PeerError, match=r"waited 0\.05 s for the sender to send a frame"):
        receiver.receive()
    os.close(still_open)


@pytest.mark.slow
def test_a_second_process_cannot_use_the_same_end():
    sender, receiver = torchray.frame_channel()
    with spawned(collect, sender, "cpu") as first, spawned(collect, sender, "cpu") as second, receiver:
        heights = []
        for frame in receiver:
            with frame:
                heights.append(frame["height"][0, 0].item())
    close(heights, [1, 2, 3, 4, 5])
    assert {first.exitcode, second.exitcode} == {0, 1}
