"""Every declared layout against MuJoCo's own poses and rays, and real Newton."""

import itertools
import sys
import types

import mujoco
import numpy as np
import pytest
import torch

import torchray
from tests import changes, zoo
from tests.helpers import X, close, free_body, scene_of
from torchray import TorchrayError

# Not the scene's order; with a row that it lacks, and one of a welded body.
ROWS = ["tip", "spare", "crate", "arm", "shelf", "hand"]
ORIGINS = np.array([[0.0, 0, 0], [8, -4, 0.5], [-6, 2, 0]])


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    model = mujoco.MjModel.from_xml_path(zoo.write(tmp_path_factory.mktemp("zoo")))
    return model, zoo.postures(model, 3), torchray.Scene.from_mujoco(model)


def laid_out(datas, *, order="wxyz", width=7, origins=0.0, dtype=torch.float32):
    """What must not be read is NaN."""
    poses = np.full((len(datas), len(ROWS), width), np.nan)
    for (env, data), name in itertools.product(enumerate(datas), ("tip", "crate", "arm", "hand")):
        body = data.body(name)
        poses[env, ROWS.index(name), :7] = np.r_[body.xpos, body.xquat[["wxyz".index(axis) for axis in order]]]
    poses[..., :3] += np.broadcast_to(origins, (len(datas), 3))[:, None]
    return torch.from_numpy(poses).to(dtype)


def backend_of(scene, source, **options):
    options = {"scene": scene, "source": source, "bodies": ROWS, "quat_order": "wxyz"} | options
    return torchray.backends.create("tensors", **options)


def matches(state, datas, tolerance=2e-6):
    assert state["body_pos"].dtype == state["body_quat"].dtype == torch.float32
    close(state["body_pos"], np.array([data.xpos for data in datas]), tolerance)
    close(state["body_quat"], np.array([data.xquat for data in datas]), tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("order", ["wxyz", "xyzw"])
@pytest.mark.parametrize("width", [7, 13])
@pytest.mark.parametrize("flat", [False, True])
def test_every_layout_gives_mujocos_poses(world, device, flat, width, order, dtype):
    _, datas, scene = world
    for origins in (None, ORIGINS, ORIGINS.tolist(), torch.tensor(ORIGINS, dtype=torch.float32, device=device)):
        source = laid_out(datas, order=order, width=width, origins=0 if origins is None else ORIGINS, dtype=dtype)
        source = (source.flatten(0, 1) if flat else source).to(device)
        before = source.clone()
        matches(backend_of(scene, source, quat_order=order, origins=origins).poses(), datas)
        torch.testing.assert_close(source, before, rtol=0, atol=0, equal_nan=True)


def test_rays_agree_with_mj_ray(world):
    model, datas, scene = world
    source = laid_out(datas, order="xyzw", width=13, origins=ORIGINS).flatten(0, 1)
    state = backend_of(scene, source, quat_order="xyzw", origins=ORIGINS).poses()
    assert len(zoo.agrees_with_mujoco(scene, state, model, datas)) == model.ngeom


@pytest.mark.parametrize(
    "view",
    [
        lambda: torch.zeros(3, 6, 13)[..., :7],
        lambda: torch.zeros(3, 9, 7)[:, 2:8],
        lambda: torch.zeros(7, 6, 3).permute(2, 1, 0),
        lambda: torch.zeros(36, 13)[::2, 3:10],
        lambda: torch.zeros(7, 18).T,
    ],
)
def test_a_strided_view_is_read_where_it_lies(world, view):
    _, datas, scene = world
    source = view()
    backend = backend_of(scene, source)
    source.copy_(laid_out(datas).reshape(source.shape))
    matches(backend.poses(), datas)


def test_float64_poses_keep_their_precision_far_from_the_origin(world):
    _, datas, scene = world
    far = ORIGINS * 1e6 + 0.123
    matches(backend_of(scene, laid_out(datas, origins=far, dtype=torch.float64), origins=far).poses(), datas)


def test_many_bodies_are_gathered_in_blocks_of_environments():
    names = [f"body{index}" for index in range(3000)]
    scene = torchray.Scene.from_arrays(["plane"], body_names=["world", *names])
    source, origins = torch.randn(20, 3000, 13), torch.randn(20, 3)
    state = backend_of(scene, source, bodies=names[::-1], quat_order="xyzw", origins=origins).poses()
    close(state["body_pos"][:, 1:], source.flip(1)[..., :3] - origins[:, None], 0)
    close(state["body_quat"][:, 1:], source.flip(1)[..., [6, 3, 4, 5]], 0)


def test_origins_that_move_in_place_are_followed(world):
    _, datas, scene = world
    origins = torch.zeros(3, 3)
    backend = backend_of(scene, laid_out(datas, origins=ORIGINS), origins=origins)
    origins += torch.from_numpy(ORIGINS)
    matches(backend.poses(), datas)


def test_a_state_is_the_callers_in_and_out_of_inference_mode(world):
    _, datas, scene = world
    source = laid_out(datas).requires_grad_()
    with torch.inference_mode():
        backend = backend_of(scene, lambda: source * 1, origins=np.zeros((3, 3)))
        first = backend.poses()
    state = backend.poses()
    backend.poses().zero_()
    matches(first, datas)
    assert not state["body_pos"].requires_grad
    matches(state, datas)


def test_sizes_come_from_the_scenes_variables():
    scene = scene_of(free_body("ball", '<geom name="skin" size="1"/>')).with_variables(num_envs=2, geoms="skin")
    backend = backend_of(scene, torch.tensor([3.0, 0, 0, 1, 0, 0, 0]).repeat(2, 1), bodies=np.array(["ball"]))
    backend.scene.set_geom("skin", rows=[1], size=(0.5, 0, 0))
    close(zoo.seen(backend.scene, backend.poses(), (0, 0, 0), X)["distance"][:, 0], [2, 2.5])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": torch.zeros(3, 6, 8)}, r"\[envs, 6, 7 or 13\].*got \[3, 6, 8\]"),
        ({"source": torch.zeros(3, 5, 7)}, "bodies has 6 names"),
        ({"source": torch.zeros(17, 7)}, r"got \[17, 7\]"),
        ({"source": torch.zeros(42)}, r"got \[42\]"),
        ({"source": torch.zeros(0, 7)}, "at least 1"),
        ({"source": torch.zeros(3, 6, 7).half()}, "float32 or float64 tensor; got torch.float16"),
        ({"source": np.zeros((3, 6, 7))}, "got ndarray. torch.from_numpy"),
        ({"source": lambda: None}, "got NoneType"),
        ({"quat_order": "xyz"}, "'wxyz', 'xyzw'"),
        ({"bodies": "tip"}, "must list the names"),
        ({"bodies": set(ROWS)}, "in order"),
        ({"bodies": range(6)}, "must list the names"),
        ({"bodies": ["/robot/tip", *ROWS[1:]]}, "'tip' moves.*nearest are '/robot/tip'"),
        ({"bodies": ["tip", "tip", *ROWS[2:]]}, "'tip' more than once"),
        ({"origins": np.zeros((2, 3))}, r"origins must have the shape \[3, 3\]"),
        ({"origins": np.full((3, 3), np.nan)}, "origins must be finite"),
        ({"scene": "zoo.xml"}, "expected a Scene"),
    ],
)
def test_a_wrong_layout_is_named(world, options, message):
    with pytest.raises(TorchrayError, match=message):
        backend_of(**{"scene": world[2], "source": torch.zeros(3, 6, 7)} | options)


def test_a_moving_body_needs_a_name():
    with pytest.raises(TorchrayError, match="body 1 moves and has no name"):
        backend_of(scene_of('<body><freejoint/><geom size="1"/></body>'), torch.zeros(1, 7), bodies=[""])


@pytest.mark.parametrize(
    ("later", "message"), [(torch.zeros(24, 7), r"\[3 \* 6, 7 or 13\]"), (torch.zeros(18, 7, device="meta"), "now on")]
)
def test_a_source_that_changes_its_layout_is_refused(world, later, message):
    backend = backend_of(world[2], iter([torch.zeros(18, 7), later]).__next__)
    with pytest.raises(TorchrayError, match=message):
        backend.poses()


def test_newtons_articulated_worlds_agree_with_mj_ray_while_two_states_swap(tmp_path):
    newton = pytest.importorskip("newton", reason="newton is not installed")
    import warp as wp

    from tests.simulators.tensors import replicated

    path = zoo.write(tmp_path)
    reference, (model, names) = mujoco.MjModel.from_xml_path(path), replicated(path, ORIGINS)
    states, scene = [model.state(), model.state()], torchray.Scene.from_mujoco(reference)
    backend = backend_of(scene, lambda: wp.to_torch(states[0].body_q), bodies=names, quat_order="xyzw", origins=ORIGINS)
    for datas in (zoo.postures(reference, 6)[:3], zoo.postures(reference, 6)[3:]):
        joint_q = model.joint_q.numpy().reshape(3, -1).copy()
        for env, data in enumerate(datas):
            joint_q[env] = np.r_[data.qpos[:2], data.qpos[2:5] + ORIGINS[env], np.roll(data.qpos[5:], -1)]
        newton.eval_fk(model, wp.array(joint_q.ravel(), dtype=float, device="cpu"), model.joint_qd, states[1])
        states.reverse()
        assert len(zoo.agrees_with_mujoco(scene, backend.poses(), reference, datas)) == reference.ngeom


@pytest.mark.parametrize("row", changes.rows("backends.tensors"), ids=lambda row: row.what)
def test_each_change_is_as_listed(row, device):
    lid = '<body name="lid" pos="-1 0 0"><geom name="lid" size="0.5"/></body>'
    fixed = f'<geom size="1" pos="0 9 0"/><body name="shelf" pos="5 0 0">{lid}</body>'
    scene = scene_of(fixed + free_body("ball", '<geom name="skin" size="0.5"/>'))
    scene = scene.with_variables(num_envs=2, geoms="skin")
    source = [torch.tensor([[5.0, 0, 0, 1, 0, 0, 0], [9, 0, 0, 1, 0, 0, 0]], device=device).repeat(2, 1, 1)]
    origins = torch.zeros(2, 3, device=device)
    backend = backend_of(scene, lambda: source[0], bodies=["shelf", "ball"], origins=origins)
    backend.poses()
    change, distance = {
        "a moving body's row": (lambda: source[0][1, 1, 0].fill_(2), 1.5),
        "a static body's row": (lambda: source[0][1, 0].copy_(torch.tensor([6, 0, 0, 0, 0, 0, 1])), 6.5),
        "`origins`": (lambda: origins[1, 0].fill_(1), 2.5),
        "`set_geom` on the scene": (lambda: scene.set_geom("skin", rows=[1], size=(7, 0, 0)), 2),
        "the source's shape or device": (lambda: source.insert(0, source[0][:1]), None),
    }[row.what]
    change()
    with changes.as_listed(row, "source"):
        state = backend.poses().cpu()
        close(zoo.seen(scene, state, (0, 0, 0), X)["distance"][:, 0], [3.5, distance])
    assert 0 not in scene.variables.geoms


def test_a_sensor_goes_with_a_static_bodys_row():
    scene = scene_of('<geom size="1" pos="9 0 0"/><body name="post"><body name="arm" pos="1 0 0"/></body>')
    source = torch.tensor([0.0, 0, 0, 1, 0, 0, 0]).repeat(2, 1)
    backend = backend_of(scene, source, bodies=["post"])
    lidar = torchray.Lidar(scene, torchray.Mount("arm"), torchray.patterns.Beams([[0.0]], [[0.0]]), max_distance=9)
    for x in (0, 2, 0):
        source[1, 0] = x
        close(lidar(backend.poses())["range"].flatten(), [7, 7 - x])


@pytest.mark.parametrize(("order", "other"), [("wxyz", "xyzw"), ("xyzw", "wxyz")])
def test_where_isaac_lab_is_imported_a_tensor_and_the_other_order_are_refused(world, monkeypatch, order, other):
    """Isaac Lab needs a GPU, so this has only the one function of it that tells its versions apart."""
    math = types.SimpleNamespace(quat_from_euler_xyz=lambda *_: torch.eye(4)[[order.index("w")]])
    monkeypatch.setitem(sys.modules, "isaaclab.utils.math", math)
    (_, datas, scene), source = world, laid_out(world[1], order=order, width=13)
    with pytest.raises(TorchrayError, match="give source a function"):
        backend_of(scene, source, quat_order=order)
    with pytest.raises(TorchrayError, match=f"quaternions are {order}"):
        backend_of(scene, lambda: source, quat_order=other)
    matches(backend_of(scene, lambda: source, quat_order=order).poses(), datas)
