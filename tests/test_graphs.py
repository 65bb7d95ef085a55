import copy

import pytest
import torch
import torch.fx.experimental.proxy_tensor

import torchray
from tests.helpers import close, moving
from tests.test_arena import parts_of
from tests.test_time import everything, full_state
from tests.watching import HostReads, Ops
from torchray import TorchrayError, nn
from torchray.runtime.graphs import CapturedStep


class Agent(torch.nn.Module):
    def __init__(self, parts):
        super().__init__()
        self.arena = torchray.Arena(parts, num_envs=3)
        self.policy = torch.nn.Linear(self.arena.tensor.shape[1], 4)

    def forward(self, state):
        return self.policy(self.arena(state)["observation"].clamp(max=5))


def state_with_resets(device="cpu"):
    return moving(3).set("reset", torch.rand(3) < 0.2).to(device)


def traced_on_the_cpu(step, state):
    """Like a CUDA graph, a trace replays fixed ops on fixed tensors and runs none of the Python again."""

    def record(run):
        run()
        return torch.fx.experimental.proxy_tensor.make_fx(run)()

    return CapturedStep(step, state, record)


def reduce_overhead(step, state):
    return torch.compile(step, mode="reduce-overhead", fullgraph=True)


each_way = pytest.mark.parametrize(
    ("capture", "device"),
    [
        (traced_on_the_cpu, "cpu"),
        *(pytest.param(way, "cuda", marks=pytest.mark.cuda) for way in (torchray.capture, reduce_overhead)),
    ],
)


@each_way
@torch.no_grad()
def test_replays_follow_new_poses_and_resets(capture, device):
    agent = Agent(parts_of()).to(device)
    agent(state_with_resets(device))
    twin, replay = copy.deepcopy(agent), capture(agent, state_with_resets(device))
    for step in range(12):
        if step == 6:
            agent.arena.reset([0])
            twin.arena.reset([0])
        state = state_with_resets(device)
        close(replay(state.clone()), twin(state), 1e-2 if device == "cuda" else 1e-6)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@each_way
@torch.no_grad()
def test_replays_draw_fresh_noise(capture, device):
    state = state_with_resets(device)
    replay = capture(Agent(parts_of(noise=[nn.RangeNoise(0.5)])).to(device), state)
    assert len({tuple(replay(state.clone()).flatten().tolist()) for _ in range(6)}) == 6


def test_a_step_has_fixed_shapes_and_reads_nothing_on_the_host():
    agent, logs = Agent({kind: everything(kind, 3) for kind in ("depth", "height")}), []
    for step in range(8):
        state = full_state(step, 3)
        with torch.no_grad(), HostReads() as reads, Ops() as ops:
            agent(state)
        assert reads.seen + ops.data_dependent() == []
        logs.append(ops.calls)
    assert all(log == logs[0] for log in logs)


def test_state_and_geometry_are_static_inputs_off_the_cpu():
    """reduce-overhead copies every other input at each replay, and gives up on a graph that writes to one."""
    agent, found = Agent(parts_of()).to("meta"), {}

    def compiler(graph, inputs):
        metadata = torch._guards.TracingContext.get().fw_metadata
        found["dynamic"] = len(inputs) - len(set(metadata.static_input_indices))
        return graph

    with torch.no_grad():
        torch.compile(agent, fullgraph=True, backend=torch._dynamo.backends.common.aot_autograd(fw_compiler=compiler))(
            state_with_resets("meta")
        )
    assert found["dynamic"] == 3


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (state_with_resets, "would ignore 'reset'"),
        (lambda: moving(2), r"\[3, 2, 3\] on cpu; got .*\[2, 2, 3\]"),
        (lambda: moving(3).exclude("body_quat"), "got nothing"),
    ],
)
def test_a_replay_refuses_a_state_unlike_its_example(state, message):
    with pytest.raises(TorchrayError, match=message):
        traced_on_the_cpu(Agent(parts_of()), moving(3))(state())


def test_there_is_no_graph_on_the_cpu():
    with pytest.raises(torchray.UnsupportedError, match=r"torch\.compile"):
        torchray.capture(Agent(parts_of()), moving(3))
