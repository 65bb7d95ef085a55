"""Two gloo ranks under torchrun, each with its own scene and pipeline inside the module that DDP wraps."""

import sys

import numpy as np
import pytest
import torch

from tests.helpers import close
from tests.test_processes import python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no torch.distributed"),
]

# [rank, step, frame]: rank r's torso starts at 10 (1 + r) and rises by 1 a step, over ground at 1 + r.
HISTORIES = np.array([9, 18])[:, None, None] + np.array([[0, 0, 1, 2], [0, 1, 2, 3]])


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """The ranks meet through files, so that nothing listens beyond the loopback interface."""
    folder = tmp_path_factory.mktemp("ranks")
    python(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"),
        *("--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder / 'rendezvous'}", "-m", "tests.ddp_rank", folder),
        TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_each_rank_keeps_its_own_history_of_its_own_ground(ranks):
    for rank, expected in zip(ranks, HISTORIES, strict=True):
        close(torch.stack(rank["plain"]["observations"]), expected[:, None])


def test_only_the_policy_and_an_ordinary_buffer_are_broadcast(ranks):
    for rank in ranks:
        assert rank["plain"]["sent"] == [[4, 5], [5], [5]]
    assert ranks[1]["plain"]["ordinary"] == [0, 0], "rank 0's, after wrapping and again after a forward pass"


def test_gradients_are_averaged(ranks):
    for rank in ranks:
        close(torch.cat(rank["plain"]["gradients"]), HISTORIES.mean(0))


def test_as_buffers_history_and_geometry_would_be_overwritten(ranks):
    close(ranks[1]["history exposed"]["observations"][-1], [*HISTORIES[0, -1, :3], HISTORIES[1, -1, 3]])
    close(ranks[1]["geometry exposed"]["observations"][-1], HISTORIES[1, -1] + [0, 0, 1, 1])


def test_the_docs_example_ends_with_one_policy(ranks):
    assert torch.equal(ranks[0]["docs"], ranks[1]["docs"])
