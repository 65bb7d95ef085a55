"""One of the ranks that test_distributed.py starts. It saves what it saw in the folder that it is given."""

import os
import re
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import torchray
from tests.helpers import posed


class Agent(torch.nn.Module):
    """Rank r scans level ground of height 1 + r."""

    def __init__(self, rank, envs):
        super().__init__()
        ground = torchray.HeightField(torch.full((30, 30), 1.0 + rank), half_size=(2, 2))
        scene = torchray.Scene.from_arrays([ground], body_names=["world", "torso"])
        scan = torchray.HeightScan(scene, torchray.Mount("torso"), [[0.1, 0.2]], max_distance=50, num_envs=envs)
        pipeline = torchray.Pipeline(scan, torchray.nn.History(4), num_envs=envs)
        self.arena, self.policy = torchray.Arena({"scan": pipeline}, num_envs=envs), torch.nn.Linear(4, 1, bias=False)
        self.register_buffer("ordinary", torch.full((5,), float(rank)))

    def forward(self, state):
        return self.policy(self.arena(state)["observation"])


def run(rank, envs, exposed=lambda pipeline: ()):
    """Two steps alone and two under DDP. What `exposed` picks is made a buffer, as it would be in a plain module."""
    torch.manual_seed(rank)
    agent, heights = Agent(rank, envs), [10.0 * (1 + rank) + step for step in range(4)]
    states = [posed([(0, 0, height)] * envs) for height in heights]
    for index, tensor in enumerate(exposed(agent.arena.pipelines[0])):
        agent.register_buffer(f"exposed_{index}", tensor)
    for state in states[:2]:
        agent(state)
    seen = {"observations": [], "gradients": [], "ordinary": []}
    with mock.patch.object(dist, "_broadcast_coalesced", wraps=dist._broadcast_coalesced) as broadcast:
        wrapped = DistributedDataParallel(agent)
        for state in states[2:]:
            seen["ordinary"].append(agent.ordinary[0].item())
            agent.ordinary.fill_(rank)
            agent.zero_grad()
            wrapped(state).mean().backward()
            seen["observations"].append(agent.arena.tensor.clone())
            seen["gradients"].append(agent.policy.weight.grad.clone())
    return seen | {"sent": [[tensor.numel() for tensor in call.args[1]] for call in broadcast.call_args_list]}


def run_the_docs():
    page = (Path(__file__).parent.parent / "docs/frameworks/distributed.md").read_text()
    names = {"__name__": "example"}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    return names["train"](torch.device("cpu")).policy.weight.detach()


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(minutes=3), world_size=2, rank=rank)
    results = {
        "plain": run(rank, envs=2 + rank),
        "history exposed": run(rank, 2, lambda pipeline: [pipeline.flows["0"].stages["stage0"].past_value]),
        "geometry exposed": run(rank, 2, lambda pipeline: pipeline.sensor.world.geometry),
        "docs": run_the_docs(),
    }
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()
