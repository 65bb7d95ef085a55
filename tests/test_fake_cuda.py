"""Whole steps on CUDA tensors that have shapes and no values, as if a graph were being captured.

The ops run their real code, up to the launch of each kernel. Any read from the device raises, as does a tensor that
has stayed on the host.
"""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves

import torchray
from tests.helpers import moving, on_carrier
from tests.test_random_pipelines import random_cloud_pipeline, random_pipeline, states_of
from tests.test_time import everything, full_state
from torchray import DepthCamera, HeightField, Lidar, Mount, Pinhole, Pipeline, Scene, nn, patterns, refusals

triton = pytest.importorskip("triton", reason="Triton is not installed on this platform")
pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="fakes would stay in the caches of the real device"),
    pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this build of torch cannot index a CUDA tensor"),
    pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor"),
]
CUDA = "cuda:0"
DOWNWARD = Mount(1, pos=(0, 0, 2), rpy_deg=(0, 90, 0))
LENS = Pinhole.from_fov(width=12, height=10, horizontal_deg=80)


def check_devices(what, values):
    """A number in a tensor on the host is passed by value, and an empty tensor as a null pointer."""
    tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
    devices = {tensor.device.type for tensor in tensors if tensor.is_cuda or (tensor.dim() and tensor.numel())}
    assert devices <= {"cuda"}, f"{what} takes or makes a tensor on the host"


class Capturing(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "torchray":
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs or {})
        result = op(*args, **kwargs or {})
        # A copy to pinned memory need not wait.
        if op.namespace == "prim" or (op is torch.ops.aten.copy_.default and args[2:] == (True,) and args[1].is_cuda):
            return result
        assert op is not torch.ops.aten.lift_fresh.default or not result.is_cuda, "numbers are sent from the host"
        check_devices(op, (args, kwargs, result))
        return result


@pytest.fixture
def on_cuda(monkeypatch):
    """It moves its arguments, and gives them after the list of the kernels that are launched."""
    launched = []

    def launch(kernel, grid):
        launched.append(kernel.fn.__name__)
        return lambda *arguments, **options: check_devices(kernel.fn.__name__, arguments)

    @contextmanager
    def moved(*things):
        monkeypatch.setattr(triton.runtime.KernelInterface, "__getitem__", launch)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            things = [thing.to(CUDA) for thing in things]
            with Capturing():
                yield launched, *things

    return moved


def with_real_sensors(envs):
    scene = on_carrier('<geom type="plane" size="0 0 1"/>')
    beams = patterns.spinning(elevations_deg=[-5, 5], columns=20)
    lidar = Lidar(scene, DOWNWARD, beams, max_distance=5, outputs=["range", "intensity", "label"], divergence_deg=1)
    return Pipeline(lidar, nn.WeakReturns(4), nn.DriftingBias(0.01, frames=9), num_envs=envs)


PIPELINES = {
    **{kind: lambda kind=kind: (everything(kind, 5), full_state(0, 5)) for kind in ("depth", "sectors", "height")},
    **{f"random {seed}": lambda seed=seed: (random_pipeline(seed)[0], states_of(seed)[0]) for seed in range(6)},
    **{f"clouds {seed}": lambda seed=seed: (random_cloud_pipeline(seed)[0], states_of(seed)[0]) for seed in range(4)},
    "returns": lambda: (with_real_sensors(3), moving(3)),
    "unordered": lambda: (
        Pipeline(Lidar(on_carrier(), DOWNWARD, patterns.mid360(frames=2), max_distance=5, num_envs=64), num_envs=64),
        moving(64),
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_step_reads_nothing_from_the_device_and_leaves_nothing_on_the_host(name, on_cuda):
    with on_cuda(*PIPELINES[name]()) as (launched, pipeline, state):
        for _ in range(2):
            outputs = pipeline(state.copy())
            pipeline.reset(torch.ones(len(state), dtype=torch.bool, device=CUDA))
    assert all(outputs[key].is_cuda for key in pipeline.out_keys)
    assert "cast" in launched
    assert ("update_cells" in launched, "sort_rays" in launched) == (name.startswith("clouds"), name == "unordered")


def test_an_arena_with_a_policy(on_cuda):
    camera = DepthCamera(on_carrier(), DOWNWARD, LENS, max_distance=5)
    arena = torchray.Arena({"depth": Pipeline(camera, nn.d435(), nn.History(2), num_envs=3)}, num_envs=3)
    with on_cuda(arena, moving(3)) as (launched, arena, state):
        assert (arena(state)["observation"] @ torch.ones(240, 4, device=CUDA)).shape == (3, 4)
    assert {"cast", "jitter_pixels", "shadow_rows"} <= set(launched)


def test_writes_to_a_world_and_a_cast_among_many_geoms(on_cuda, monkeypatch):
    field, count = HeightField(np.zeros((3, 3)), half_size=(1, 1)), 130
    scene = Scene.from_arrays([field] + ["sphere"] * count, size=[None] + [1] * count, body=[0] + [1] * count)
    scene = scene.with_variables(num_envs=3, geoms=[1, 2], heights=[0])
    scene.set_heights(0, torch.rand(3, 3, 3))
    monkeypatch.setattr(refusals, "raise_any", lambda: None)
    monkeypatch.setattr(refusals, "_heard", {})
    with on_cuda(DepthCamera(scene, DOWNWARD, LENS, max_distance=5), moving(3)) as (launched, camera, state):
        rows = torch.ones(3, dtype=torch.bool, device=CUDA)
        # The first write of a kind sends its list of geoms.
        with _pop_mode_temporarily():
            scene.set_geom([1, 2], rows=rows, size=torch.ones(3, 2, 3, device=CUDA))
        launched.clear()
        scene.set_geom([1, 2], rows=rows, size=torch.ones(3, 2, 3, device=CUDA))
        scene.set_heights(0, torch.ones(3, 3, 3, device=CUDA), rows=rows)
        camera(state)
    assert launched == ["refit_geoms", "refit_surface", "refit_geoms", "place_mounts", "cull", "place", "cast"]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: float(x.sum()),
        lambda x: x[x > 0],
        lambda x: x.cpu(),
        lambda x: x + torch.tensor([1.0, 2.0], device=CUDA),
        lambda x: x[torch.arange(2)],
    ],
)
def test_each_such_mistake_would_show(mistake, on_cuda):
    with on_cuda(torch.ones(2)) as (_, x), pytest.raises((AssertionError, RuntimeError), match=r"host|aten\."):
        mistake(x)
