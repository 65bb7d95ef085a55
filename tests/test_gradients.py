"""Gradients against central differences of mj_ray, in float64."""

import mujoco
import numpy as np
import pytest
import torch
from tensordict import TensorDict

import torchray
from tests.helpers import FLOOR, X, about, close, floats, mj_rays, moving, on_carrier, posed, wall
from tests.test_random_scenes import KINDS, random_world
from torchray import DepthCamera, HeightScan, Lidar, Mount, Pinhole, RayCast, patterns

NAMES = ("origins", "directions", "body_pos", "body_quat")
LENS = Pinhole.from_fov(width=4, height=3, horizontal_deg=40)


def exact(model, data, origins, directions, body_pos, body_quat):
    moved = model.body_mocapid >= 0
    data.mocap_pos, data.mocap_quat = body_pos[0, moved], body_quat[0, moved]
    mujoco.mj_kinematics(model, data)
    distance = mj_rays(model, data, origins[0], directions[0], max_distance=9)[0][:, None]
    return np.c_[distance, origins[0] + distance * directions[0] / np.linalg.norm(directions[0], axis=1, keepdims=True)]


@pytest.mark.parametrize("name", NAMES)
def test_distance_and_point_in_every_mode(device, name):
    rng = np.random.default_rng(11)
    model, (data, _), origins, directions = random_world([*KINDS, *KINDS[::-1]], rng)
    arrays = dict(zip(NAMES, (origins[:1, :200], directions[:1, :200], data.xpos[None], data.xquat[None]), strict=True))
    arrays = {key: value.astype(np.float32).astype(float) for key, value in arrays.items()}
    tangent = rng.normal(size=arrays[name].shape)
    plus, minus = (exact(model, data, **arrays | {name: arrays[name] + step * tangent}) for step in (1e-7, -1e-7))
    expected = (plus - minus) / 2e-7
    # At grazing angles the slope itself is too steep for float32.
    steady = np.abs(expected).max(1) < 30
    assert (np.abs(expected[steady, 0]) > 0.01).sum() > 40

    module = RayCast(torchray.Scene.from_mujoco(model), max_distance=9, outputs=["distance", "point"]).to(device)
    tensors = {key: floats(value).to(device) for key, value in arrays.items()}
    x, tangent, weights = (
        tensors[name],
        floats(tangent).to(device),
        floats(rng.normal(size=expected.shape) * steady[:, None]).to(device),
    )

    def outputs(x):
        hits = module(TensorDict(tensors | {name: x}, batch_size=[1]))
        return torch.cat([hits["distance"][0, :, None], hits["point"][0]], 1)

    value, forward = torch.func.jvp(outputs, (x,), (tangent,))
    assert torch.equal(value, outputs(x))
    np.testing.assert_allclose(forward.cpu()[steady], expected[steady], rtol=5e-3, atol=1e-3)
    leaf = x.clone().requires_grad_()
    for gradient in (
        torch.autograd.grad((outputs(leaf) * weights).sum(), leaf)[0],
        torch.func.grad(lambda x: (outputs(x) * weights).sum())(x),
    ):
        close((gradient * tangent).sum(), (weights * forward).sum(), 1e-2)


@pytest.mark.parametrize("kind", ["depth", "range", "height"])
@pytest.mark.parametrize("options", [{}, {"num_envs": 2}])
def test_mounts_and_carriers(kind, options):
    scene = on_carrier('<geom type="plane" size="0 0 1" zaxis="0.2 0.1 1"/>')
    mount, state = (
        Mount(1, pos=torch.nn.Parameter(floats([0.1, 0.2, 0])), quat=torch.nn.Parameter(floats(about("y", 60)))),
        moving(2, 0.1),
    )
    sensor = {
        "depth": lambda: DepthCamera(scene, mount, LENS, max_distance=9, **options),
        "range": lambda: Lidar(
            scene, mount, patterns.spinning(elevations_deg=[0], columns=5, horizontal_deg=40), max_distance=9, **options
        ),
        "height": lambda: HeightScan(scene, mount, [(0.5, 0.2), (0, 1)], max_distance=9, **options),
    }[kind]()
    inputs = [*sensor.parameters(), state["body_pos"].requires_grad_(), state["body_quat"].requires_grad_()]
    assert len(inputs) == 4
    for tensor, gradient in zip(inputs, torch.autograd.grad(sensor(state.copy())[kind].mean(), inputs), strict=True):
        tangent, means = torch.randn_like(tensor), []
        with torch.no_grad():
            for step in (2e-3, -4e-3, 2e-3):
                tensor.add_(step * tangent)
                means.append(sensor(state.copy())[kind].double().mean())
        assert gradient.abs().max() > 1e-3
        close((gradient * tangent).sum(), (means[0] - means[1]) / 4e-3, 3e-3)


def test_torch_func_reaches_a_mount_through_functional_call():
    camera, state = (
        DepthCamera(on_carrier(wall(2)), Mount(1, pos=torch.nn.Parameter(torch.zeros(3))), LENS, max_distance=9),
        posed([(0, 0, 0)]),
    )
    ((name, pos),) = camera.named_parameters()
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        close(
            jacobian(lambda pos: torch.func.functional_call(camera, {name: pos}, (state.copy(),))["depth"])(pos),
            (-1, 0, 0),
        )


@pytest.mark.slow
def test_a_learned_mount_is_shared_with_a_compiled_pipeline():
    mount = Mount(1, pos=torch.nn.Parameter(torch.zeros(3)))
    pipeline = torchray.Pipeline(
        DepthCamera(on_carrier(wall(2)), mount, LENS, max_distance=9), torchray.nn.Normalize(0, 4), num_envs=1
    )
    torch.compile(pipeline, fullgraph=True)(posed([(0, 0, 0)]))["depth"].mean().backward()
    close(mount.pos.grad, (-0.25, 0, 0))


def test_misses_and_bad_numbers_give_zero_gradients():
    scene = torchray.Scene.from_arrays(["sphere", "sphere"], size=[1, 1], body=[1, 2])
    state = posed([[(3, 0, 0), (np.nan, 0, 0)]])
    state["origins"], state["directions"] = (
        floats([[(0, 0, 0)] * 3 + [(np.inf, 0, 0)]]),
        floats([[X, (0, 1, 0), (0, 0, 0), X]]),
    )
    inputs = [state[name].requires_grad_() for name in NAMES]
    origins, directions, pos, quat = torch.autograd.grad(
        RayCast(scene, max_distance=9)(state)["distance"].sum(), inputs
    )
    close(origins[0, :, 0], [-1, 0, 0, 0])
    close(pos[0, :, 0], [0, 1, 0])
    close(torch.cat([directions.flatten(), quat.flatten()]), 0)


def test_unused_gradients_cost_nothing():
    cast, state = (
        RayCast(on_carrier(FLOOR), max_distance=9),
        TensorDict(origins=torch.ones(1, 1, 3), directions=-torch.ones(1, 1, 3), batch_size=[1]),
    )
    for tracked, enabled in ((False, True), (True, False)):
        state["origins"].requires_grad_(tracked)
        with torch.set_grad_enabled(enabled), torch.profiler.profile() as profile:
            cast(state)
        assert [event.name for event in profile.events() if event.cpu_parent is None] == ["torchray::cast"]


@pytest.mark.parametrize("stage", [torchray.nn.Quantize(0.01), torchray.nn.d435(dropout=0)])
def test_gradients_pass_through_rounding(stage):
    mount = Mount(1, pos=torch.nn.Parameter(torch.zeros(3)))
    pipeline = torchray.Pipeline(DepthCamera(on_carrier(wall(2)), mount, LENS, max_distance=9), stage, num_envs=1)
    pipeline(posed([(0, 0, 0)]))["depth"].mean().backward()
    close(mount.pos.grad, (-1, 0, 0), 0.02)
