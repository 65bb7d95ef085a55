"""A sensor's second call with the same layout goes round torch's dispatcher, and nothing may show it."""

import pytest
import torch
from tensordict import TensorDict

from tests.helpers import close
from tests.watching import Ops
from torchray import RayCast, Scene, TorchrayError

DOWN = torch.tensor([0.0, 0, -1]).expand(2, 3, 3)


def above(heights):
    return torch.nn.functional.pad(heights[..., None], (2, 0))


@pytest.fixture
def distance():
    """From origins to their distances to the floor, after one call."""
    cast = RayCast(Scene.from_arrays(["plane"]), max_distance=9)

    def distance(origins):
        return cast(TensorDict(origins=origins, directions=DOWN, batch_size=[2]))["distance"]

    distance(above(torch.ones(2, 3)))
    return distance


def test_each_call_reads_its_own_tensors_and_gives_new_ones(distance):
    heights = 1 + torch.rand(3, 2, 3)
    strided = above(heights[2]).mT.contiguous().mT
    close(torch.stack([distance(above(heights[0])), distance(above(heights[1])), distance(strided)]), heights)


def test_mistakes_are_still_refused(distance):
    for origins, message in ((torch.ones(2, 3, 3).double(), "float32"), (torch.ones(2, 4, 3), "shape")):
        with pytest.raises(TorchrayError, match=message):
            distance(origins)


def test_vmap_still_batches(distance):
    heights = 1 + torch.rand(4, 2, 3)
    close(torch.vmap(distance)(above(heights)), heights)


def test_whatever_watches_ops_still_sees_the_cast(distance):
    origins, seen, cast = above(torch.ones(2, 3)), [], torch.ops.torchray.cast.sensor

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    for _ in range(2):
        distance(origins.as_subclass(Watched))
    assert seen.count(cast) == 2
    with Ops() as ops:
        distance(origins)
    assert cast in [op for op, _ in ops.calls]
    with torch.profiler.profile() as profile:
        distance(origins)
    assert "torchray::cast" in [event.name for event in profile.events()]
