"""Lenses that fold, and those of MJCF cameras."""

import dataclasses
import pickle

import mujoco
import numpy as np
import pytest
import torch

from tests.helpers import close, model_of, on_carrier, posed, scene_of
from tests.test_cli import status
from tests.test_saved_scenes import FORMAT_1
from torchray import DepthCamera, Mount, Pinhole, Randomization, Scene, TorchrayError, UnsupportedError

MODELS = ["radial_tangential", "fisheye"]
SENSOR = 'sensorsize="0.008 0.006" focal="0.005 0.004" principal="0.001 0.0005"'
needs_distortion = pytest.mark.skipif(not hasattr(mujoco, "mjNDISTCOEF"), reason="this MuJoCo has no lens distortion")


def centred(width, height, focal, **distortion):
    return Pinhole(width=width, height=height, fx=focal, fy=focal, cx=width / 2, cy=height / 2, **distortion)


def off_axis(lens):
    """Each pixel's angle from the axis, or NaN."""
    rays = lens.unproject(lens.pixels()).numpy()
    return np.where(rays.any(-1), np.arctan2(np.hypot(rays[..., 1], rays[..., 2]), rays[..., 0]), np.nan)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("width", "height", "focal", "k1", "k2"),
    [
        (1280, 800, 415, -0.018, -0.007),
        (64, 48, 45, -0.35, 0.045),  # rises again after its fold
        (64, 48, 18, 0.6, -0.25),  # images its fold further out than it is
    ],
)
def test_pixels_past_the_fold_have_no_ray_and_all_others_their_first(model, width, height, focal, k1, k2):
    lens = centred(width, height, focal, **{model: (k1, k2, 0, 0)})
    true = np.linspace(0, 3, 300_000)
    imaged = true * (1 + k1 * true**2 + k2 * true**4)
    fold, radius = np.argmax(np.diff(imaged) < 0), lens.pixels().norm(dim=-1).numpy() / focal
    expected = np.interp(radius, imaged[:fold], true[:fold], right=np.nan)
    clear = abs(radius - imaged[fold]) > 1e-4
    assert np.isnan(expected[0, 0])
    close(off_axis(lens)[clear], (expected if model == "fisheye" else np.arctan(expected))[clear], 1e-4)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_camera_misses_past_the_fold_also_with_a_random_lens(compiled):
    for k1 in (-0.35, -0.36):
        lens = centred(16, 12, 11, radial_tangential=(k1, 0.045, 0.001, 0))
        options = {"max_distance": 9, "num_envs": 1, "randomize": Randomization(focal_length=1e-4)}
        camera = DepthCamera(on_carrier('<geom size="3"/>'), Mount("carrier"), lens, **options)
        step = torch.compile(camera, backend="eager", fullgraph=True) if compiled else camera
        valid = step(posed([(0, 0, 0)]))["valid"][0, 0]
        assert torch.equal(valid, lens.directions().any(-1))
        assert (valid[0, 0], valid[6, 8]) == (False, True)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("k1", [-2, -1e300])
def test_a_lens_that_folds_near_its_axis_is_refused(model, k1):
    with pytest.raises(TorchrayError, match=f"{model}=.*most pixels have no ray"):
        centred(64, 40, 50, **{model: (k1, 0, 0, 0)})


def test_a_circular_fisheye_may_leave_most_of_its_image_dark():
    angles = off_axis(centred(64, 32, 12, fisheye=(-0.1, 0, 0, 0)))
    assert np.isnan(angles).mean() > 0.6
    assert np.nanmax(angles) > np.pi / 2


@pytest.mark.parametrize("model", MODELS)
def test_a_lens_is_a_plain_value_whatever_held_its_coefficients(model):
    omegaconf = pytest.importorskip("omegaconf", reason="Hydra is not installed")
    values = (-0.25, 0.0, 0.0, 0.0)
    lens = centred(8, 6, 5, **{model: values})
    for given in (list(values), omegaconf.ListConfig(values), np.array([values]), torch.tensor(values)):
        other = centred(8, 6, 5, **{model: given})
        assert {other, pickle.loads(pickle.dumps(other)), Pinhole(**dataclasses.asdict(other))} == {lens}
        assert [type(value) for value in getattr(other, model)] == [float] * 4
    assert torch.equal(pickle.loads(pickle.dumps(lens)).directions(), lens.directions())


def lens_of(attributes, **sides):
    return Pinhole.from_camera(scene_of(f'<camera name="eye" {attributes}/>'), "eye", **sides)


@needs_distortion
@pytest.mark.parametrize(
    ("attributes", "corner_deg"),
    [
        ("", 43.4),
        ('distortion="-0.2 0.05"', 49.0),
        ('projection="fisheye"', 54.2),
        ('projection="fisheye" distortion="0.1"', 50.3),
    ],
)
def test_an_mjcf_cameras_distortion_and_projection_move_its_corner(attributes, corner_deg):
    close(np.degrees(off_axis(lens_of(f'fovy="60" resolution="64 48" {attributes}'))[0, 0]), corner_deg, 0.05)


@needs_distortion
@pytest.mark.parametrize(
    ("projection", "coefficients"),
    [("perspective", (0.5, 0.1, 0.003, -0.002, 0.01, 0.7, 0.2, 0.03)), ("fisheye", (-0.02, 0.01, -0.004, 0.001))],
)
def test_a_calibration_written_as_mujocos_manual_says_is_opencvs(projection, coefficients):
    """MuJoCo's rangefinder ignores distortion, so it is no oracle here."""
    cv2 = pytest.importorskip("cv2", reason="OpenCV is the oracle")
    lens = lens_of(
        f'projection="{projection}" distortion="{" ".join(map(str, coefficients))}" resolution="64 40" '
        f'sensorsize="0.008 0.005" focalpixel="52 49" principalpixel="{63 / 2 - 30.5} {39 / 2 - 21}"'
    )
    optical = (lens.directions().double().numpy()[..., [1, 2, 0]] * (-1, -1, 1)).reshape(-1, 1, 3)
    project = cv2.fisheye.projectPoints if projection == "fisheye" else cv2.projectPoints
    matrix = np.array([[52, 0, 30.5], [0, 49, 21], [0, 0, 1]])
    pixels, _ = project(optical, np.zeros(3), np.zeros(3), matrix, np.array(coefficients))
    close(pixels.reshape(40, 64, 2), np.stack(np.meshgrid(np.arange(64), np.arange(40)), -1), 1e-3)


def test_what_no_lens_can_follow_is_refused_by_name():
    with pytest.raises(UnsupportedError, match="'eye' is orthographic"):
        lens_of('projection="orthographic" resolution="4 4"')
    scene = scene_of('<camera name="eye" resolution="4 4"/>')
    cameras = scene.description.cameras
    for changes, message in (
        ({"projection": "cylindrical"}, "projection 'cylindrical'"),
        ({"projection": "fisheye", "distortion": (0, 0, 0, 0, 0.1)}, "fisheye takes 4 coefficients"),
    ):
        cameras["eye"] = cameras["eye"]._replace(**changes)
        with pytest.raises(UnsupportedError, match=message):
            Pinhole.from_camera(scene, "eye")


@needs_distortion
def test_a_saved_or_pickled_scene_keeps_its_lenses(tmp_path):
    scene = scene_of('<camera name="eye" resolution="8 6" projection="fisheye" distortion="0.125"/>')
    scene.save(tmp_path / "scene.npz")
    for again in (Scene.load(tmp_path / "scene.npz"), pickle.loads(pickle.dumps(scene))):
        assert Pinhole.from_camera(again, "eye").fisheye == (0.125, 0, 0, 0)


def test_the_cameras_of_format_1_still_open():
    scene = Scene.load(FORMAT_1)
    close(Pinhole.from_camera(scene, "eye").directions(), centred(4, 2, 1).directions())
    cameras = scene.description.cameras
    cameras |= {"eye": cameras["eye"]._replace(projection=False), "map": cameras["eye"]._replace(projection=True)}
    scene = pickle.loads(pickle.dumps(scene))
    close(Pinhole.from_camera(scene, "eye").directions(), centred(4, 2, 1).directions())
    with pytest.raises(UnsupportedError, match="orthographic"):
        Pinhole.from_camera(scene, "map")


@pytest.mark.parametrize(("width", "height"), [(64, 36), (32, 48)])
def test_an_image_of_another_shape_is_a_crop_of_the_sensor(width, height):
    whole, top, left = lens_of(SENSOR, width=64, height=48).directions(), (48 - height) // 2, (64 - width) // 2
    close(lens_of(SENSOR, width=width, height=height).directions(), whole[top : top + height, left : left + width])


@pytest.mark.parametrize("attributes", [SENSOR, 'fovy="70"'])
@pytest.mark.parametrize(("width", "height"), [(64, 36), (12, 20)])
def test_rays_are_those_that_mujoco_warp_renders(attributes, width, height):
    mjw = pytest.importorskip("mujoco_warp", reason="mujoco_warp is not installed")
    model = model_of(f'<geom size="1"/><camera name="eye" resolution="40 30" {attributes}/>')
    rays = mjw.create_render_context(model, cam_res=(width, height)).ray.numpy()[:, [2, 0, 1]] * (-1, -1, 1)
    lens = Pinhole.from_camera(Scene.from_mujoco(model), "eye", width=width, height=height)
    # MuJoCo Warp 4 keeps its rays in tiles, so only the first is in its place.
    gaps = np.abs(lens.directions().numpy().reshape(-1, 1, 3) - rays).max(-1)
    close([gaps[0, 0], gaps.min(0).max(), gaps.min(1).max()], 0)


@pytest.mark.parametrize(
    ("attributes", "output", "shape"),
    [
        pytest.param('resolution="16 12" fovy="120" projection="fisheye"', "range", (12, 16), marks=needs_distortion),
        pytest.param('resolution="16 12" fovy="60" distortion="-0.2 0.05"', "depth", (12, 16), marks=needs_distortion),
        (SENSOR, "depth", (120, 160)),
    ],
)
def test_view_prints_a_sensor_with_the_cameras_whole_lens(attributes, output, shape, tmp_path, capsys):
    world = f'<geom type="box" size="3 3 3"/><camera name="eye" {attributes}/>'
    (file := tmp_path / "room.xml").write_text(f"<mujoco><worldbody>{world}</worldbody></mujoco>")
    assert status(["view", str(file), "--camera", "eye", "--output", str(tmp_path / "view.png")]) == 0
    exec(capsys.readouterr().out, names := {})
    assert names["lens"] == lens_of(attributes, width=shape[1], height=shape[0])
    assert names["sensor"](posed(np.zeros((1, 0, 3))))[output].shape == (1, 1, *shape)
