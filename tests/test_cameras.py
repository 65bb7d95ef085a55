import mujoco
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from tensordict import TensorDict

import torchray
from tests.helpers import FLOOR, about, close, free_body, model_of, on_carrier, posed, run, scene_of, state_from, wall
from torchray import DepthCamera, Mount, Pinhole, TorchrayError

SQUARE = Pinhole.from_fov(width=2, height=2, horizontal_deg=90, vertical_deg=90)
K = [[52, 0, 30.5], [0, 49, 21], [0, 0, 1]]
AT_ORIGIN = [(0, 0, 0)]


def shoot(kernel, world, mount=None, lens=SQUARE, state=None, **options):
    camera = DepthCamera(
        on_carrier(world), mount or Mount("carrier"), lens, kernel=kernel.name, **{"max_distance": 10} | options
    )
    return run(camera.to(kernel.device), posed(AT_ORIGIN) if state is None else state)


@pytest.mark.parametrize("outputs", [("depth", "range"), ("range", "depth")])
def test_depth_is_along_the_axis_and_range_along_the_ray(kernel, outputs):
    image = shoot(kernel, wall(2), outputs=outputs)
    assert image["depth"].shape == image["valid"].shape == (1, 1, 2, 2)
    close(image["depth"], 2)
    close(image["range"], 2.449490)


@pytest.mark.parametrize(("limit", "depth", "valid"), [("depth", 2, True), ("range", 2.2, False)])
def test_the_far_limit_bounds_either(kernel, limit, depth, valid):
    image = shoot(kernel, wall(2), max_distance=2.2, limit=limit)
    close(image["depth"], depth)
    close(image["valid"], valid)


def test_a_depth_limit_still_misses_beyond_it(kernel):
    image = shoot(kernel, wall(2.3), max_distance=2.2, limit="depth", outputs=["range", "depth"])
    assert not image["valid"].any()
    close(torch.cat([image["range"], image["depth"]]), 2.2)


def test_looking_up_and_down_at_a_floor(kernel):
    image = shoot(kernel, FLOOR, state=posed([(0, 0, 1)] * 2, [about("y", -90), about("y", 90)]))
    close(image["depth"].flatten(1), [[10], [1]])
    close(image["valid"].flatten(1), [[False], [True]])


def test_a_mount_offset_turns_with_its_body(kernel):
    state = posed(AT_ORIGIN * 2, [about("z", 0), about("x", 90)])
    close(shoot(kernel, wall(2), Mount("carrier", pos=(0.3, 0, 0)), state=state)["depth"], 1.7)
    mount = Mount("carrier", pos=(0, -0.3, 0), quat=about("z", -90))
    close(shoot(kernel, wall(2), mount, state=posed(AT_ORIGIN, [about("z", 90)]))["depth"], 1.7)


def test_a_near_clip_sees_through_and_a_blind_zone_does_not(kernel):
    world = '<geom type="box" size="0.005 5 5" pos="0.055 0 0"/>' + wall(2)
    close(shoot(kernel, world, min_distance=0.1)["depth"], 2)
    blind = shoot(kernel, world, blind_distance=0.1, outputs=["depth", "geom_id"])
    assert not blind["valid"].any()
    close(blind["depth"], 10)
    close(blind["geom_id"], -1)


@pytest.mark.parametrize("fill", [0.0, float("nan"), float("inf")])
def test_misses_take_the_fill(kernel, fill):
    image = shoot(kernel, FLOOR, state=posed([(0, 0, 1)]), fill=fill, outputs=["depth", "range"])
    close(image["depth"][0, 0], [[fill], [2]])
    close(image["range"][0, 0, 0], fill)


@pytest.mark.parametrize(
    ("frame", "normal", "centre"),
    [("sensor", (-1, 0, 0), (1.5, 0, 0)), ("body", (0, 1, 0), (0, -2, 0)), ("world", (-1, 0, 0), (2, 0, 1))],
)
def test_normals_points_and_ids_are_images(kernel, frame, normal, centre):
    mount, state = Mount("carrier", pos=(0, -0.5, 0), quat=about("z", -90)), posed([(0, 0, 1)], [about("z", 90)])
    image = shoot(
        kernel,
        '<geom pos="-9 0 0" size="1"/>' + wall(2),
        mount,
        state=state,
        frame=frame,
        outputs=["normal", "point", "geom_id", "body_id"],
    )
    assert image["normal"].shape == image["point"].shape == (1, 3, 2, 2)
    close(image["normal"][0].permute(1, 2, 0), normal)
    close(image["point"].mean((0, 2, 3)), centre)
    assert image["geom_id"].tolist() == [[[[1, 1], [1, 1]]]]
    close(image["body_id"], 0)


def test_flat_is_the_native_image_by_rows(kernel):
    options = {"state": posed([(0, 0, 1)], [about("x", 30)]), "outputs": ["depth", "normal"]}
    native, flat = (shoot(kernel, FLOOR, flat=flat, **options) for flat in (False, True))
    assert all(torch.equal(flat[key], native[key].flatten(1)) for key in ("depth", "normal", "valid"))


@pytest.mark.parametrize(
    ("convention", "axes"),
    [("ros", [(0, -1, 0), (0, 0, -1), (1, 0, 0)]), ("opengl", [(0, -1, 0), (0, 0, 1), (-1, 0, 0)])],
)
def test_conventions_describe_the_same_camera(kernel, convention, axes):
    quat = Rotation.from_matrix(np.transpose(axes)).as_quat(scalar_first=True)
    world, state = FLOOR + '<geom size="1" pos="2 1 2"/>', posed([(0, 0, 1)])
    expected = shoot(kernel, world, state=state)["depth"]
    assert len(expected.unique()) == 3
    close(shoot(kernel, world, Mount("carrier", quat=quat, convention=convention), state=state)["depth"], expected)


def test_sites_and_static_mounts_need_no_state():
    scene = scene_of(
        wall(2)
        + '<body name="post" pos="0.5 0 0" euler="0 0 90"><site name="eye" pos="0 -0.25 0" euler="0 0 -90"/></body>'
    )
    camera = DepthCamera(scene, Mount.from_site("eye", pos=(0.25, 0, 0)), SQUARE, max_distance=9)
    assert camera.in_keys == []
    depth = camera(TensorDict(batch_size=[3]))["depth"]
    assert len(depth) == 3
    close(depth, 1)


def test_an_mjcf_camera_sees_what_mujocos_rangefinder_does():
    eye = '<camera name="eye" pos="0.1 0.2 0" euler="60 10 -80" resolution="12 8" fovy="70"/>'
    world = FLOOR + wall(3) + '<geom size="0.7" pos="2 1 0.5"/>' + free_body("head", eye)
    model = model_of(world, '<sensor><rangefinder camera="eye" data="depth"/></sensor>')
    data = mujoco.MjData(model)
    data.qpos = [0, 0, 1, *about("z", 10)]
    mujoco.mj_forward(model, data)
    scene = torchray.Scene.from_mujoco(model)
    camera = DepthCamera(scene, Mount.from_camera("eye"), Pinhole.from_camera(scene, "eye"), max_distance=1e4, fill=-1)
    np.testing.assert_allclose(camera(state_from([data]))["depth"].flatten(), data.sensordata, rtol=1e-3)


def test_an_mjcf_principal_point_matches_mujocos_frustum():
    model = model_of(
        '<camera name="eye" resolution="40 30" sensorsize="0.008 0.006" focal="0.005 0.004" principal="0.001 0.0005"/>'
    )
    data, view, drawn = mujoco.MjData(model), mujoco.MjvCamera(), mujoco.MjvScene(model, 10)
    view.type, view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, 0
    mujoco.mj_forward(model, data)
    mujoco.mjv_updateCamera(model, data, view, drawn)
    frustum, lens = drawn.camera[0], Pinhole.from_camera(torchray.Scene.from_mujoco(model), "eye")
    edges = [frustum.frustum_top, frustum.frustum_bottom, frustum.frustum_center, frustum.frustum_width]
    close(
        np.array(edges) / frustum.frustum_near,
        [lens.cy / lens.fy, (lens.cy - 30) / lens.fy, (20 - lens.cx) / lens.fx, 20 / lens.fx],
    )


def test_intrinsics_agree_however_they_are_given():
    lens = Pinhole.from_fov(width=64, height=36, horizontal_deg=90)
    for other in (
        Pinhole.from_fov(width=64, height=36, vertical_deg=np.degrees(2 * np.arctan(18 / 32))),
        Pinhole.from_aperture(width=64, height=36, focal_length=10, horizontal_aperture=20, vertical_aperture=11.25),
        Pinhole.from_aperture(width=64, height=36, focal_length=10, horizontal_aperture=20),
        Pinhole.from_matrix([32, 0, 32, 0, 32, 18, 0, 0, 1], width=64, height=36, opencv=False),
        Pinhole.from_matrix([[320, 0, 319.5], [0, 320, 179.5], [0, 0, 1]], width=640, height=360, opencv=True).resized(
            width=64, height=36
        ),
    ):
        close(other.directions(), lens.directions(), 1e-6)
    corner = np.array([1, 31.5 / 32, 17.5 / 32])
    close(lens.directions()[0, 0], corner / np.linalg.norm(corner))


@pytest.mark.parametrize(
    "distortion",
    [
        {"radial_tangential": (-0.2, 0.05, 0.003, -0.002)},
        {"radial_tangential": (0.1, -0.05, -0.001, 0.004, 0.02)},
        {"radial_tangential": (0.5, 0.1, 0.001, 0.002, 0.01, 0.7, 0.2, 0.03)},
        {"fisheye": (-0.02, 0.01, -0.004, 0.001)},
    ],
)
def test_opencv_projects_each_ray_back_to_its_pixel(distortion):
    cv2 = pytest.importorskip("cv2", reason="OpenCV is the oracle")
    rays = Pinhole.from_matrix(K, width=64, height=40, opencv=True, **distortion).directions().double().numpy()
    optical, still = (rays[..., [1, 2, 0]] * (-1, -1, 1)).reshape(-1, 1, 3), np.zeros(3)
    project = cv2.fisheye.projectPoints if "fisheye" in distortion else cv2.projectPoints
    pixels, _ = project(optical, still, still, np.array(K, float), np.array(*distortion.values()))
    close(pixels.reshape(40, 64, 2), np.stack(np.meshgrid(np.arange(64), np.arange(40)), -1), 1e-3)


def test_a_fisheye_sees_behind_itself_and_nothing_outside_its_circle(kernel):
    lens = Pinhole(width=21, height=21, fx=4, fy=4, cx=10.5, cy=10.5, fisheye=(0, 0, 0, 0))
    image = shoot(kernel, '<geom size="3"/>', lens=lens, outputs=["range", "point"])
    angle = np.hypot(*np.meshgrid(np.arange(-10, 11), np.arange(-10, 11))) / 4
    close(image["valid"][0, 0], angle <= np.pi)
    close(image["point"][0, 0], np.where(angle <= np.pi, 3 * np.cos(angle), 0))
    with pytest.raises(TorchrayError, match="range"):
        shoot(kernel, "", lens=lens)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Pinhole.from_fov(width=0, height=2, horizontal_deg=90), "width .* got 0"),
        (lambda: Pinhole.from_fov(width=2, height=2, horizontal_deg=180), "horizontal_deg .* got 180"),
        (lambda: Pinhole.from_fov(width=2, height=2), "horizontal_deg, vertical_deg or both"),
        (lambda: Pinhole.from_matrix(np.transpose(K), width=2, height=2, opencv=True), "by rows"),
        (
            lambda: Pinhole.from_matrix(K, width=64, height=40, opencv=True, radial_tangential=(-2, 0, 0, 0)),
            "folds over",
        ),
        (lambda: Pinhole.from_matrix(K, width=64, height=40, opencv=True, fisheye=(0, 0)), "4 coefficients; got 2"),
        (lambda: Pinhole.from_matrix(K, width=16, height=10, opencv=True), "resized"),
        (lambda: Mount("carrier", convention="usd"), "'ros', 'opengl'; got 'usd'"),
        (lambda: Mount("carrier", quat=(0, 0, 1)), r"quat .* \[4\]; got \[3\]"),
        (lambda: DepthCamera(on_carrier(), Mount("carier"), SQUARE, max_distance=1), "nearest are 'carrier'"),
        (lambda: DepthCamera(on_carrier(), Mount.from_site("imu"), SQUARE, max_distance=1), "no site matches 'imu'"),
        (lambda: DepthCamera(on_carrier(), "carrier", SQUARE, max_distance=1), "expected a Mount"),
        (
            lambda: DepthCamera(
                scene_of('<camera name="c" mode="track"/>'), Mount.from_camera("c"), SQUARE, max_distance=1
            ),
            "'track'",
        ),
        (lambda: DepthCamera(on_carrier(), Mount(1), SQUARE, max_distance=1, period=2), "num_envs"),
        (lambda: DepthCamera(on_carrier(), Mount(1), SQUARE, max_distance=1, keys={"dept": "d"}), "got 'dept'"),
        (
            lambda: DepthCamera(on_carrier(), Mount(1), SQUARE, max_distance=1)(posed(np.zeros((1, 2, 3)))),
            r"\[envs, 2, 3\].*got \[1, 3, 3\]",
        ),
        (lambda: DepthCamera(on_carrier(), Mount(1), SQUARE, max_distance=1)(posed(AT_ORIGIN).double()), "float32"),
        (
            lambda: DepthCamera(on_carrier(), Mount(1), SQUARE, max_distance=1)(posed(AT_ORIGIN).exclude("body_quat")),
            "no 'body_quat'",
        ),
        (
            lambda: DepthCamera(on_carrier(), Mount(1), SQUARE, max_distance=1).to("meta")(posed(AT_ORIGIN)),
            "on cpu and the module on meta",
        ),
    ],
)
def test_bad_cameras_name_the_cause(make, message):
    with pytest.raises(TorchrayError, match=message):
        make()
