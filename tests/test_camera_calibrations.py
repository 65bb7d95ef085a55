"""`Pinhole.from_file`, against OpenCV's projection of its rays."""

import json

import numpy as np
import pytest
import yaml

from tests.helpers import close
from tests.test_fuzzed_files import damaged, survivors
from tests.test_pattern_files import saved
from tests.test_saved_scenes import spoiled_json
from torchray import Pinhole, TorchrayError

cv2 = pytest.importorskip("cv2", reason="OpenCV is not installed")

K = np.array([[61.5, 0, 30.25], [0, 60.5, 24.75], [0, 0, 1]])
P = np.array([[55.0, 0, 31, -2.75], [0, 56, 23, 0], [0, 0, 1, 0]])
PLUMB_BOB, FISHEYE = [-0.21, 0.06, 1e-05, -0.002, 0.01], [-0.03, 0.02, -0.01, 0.002]
RATIONAL = [0.4, -0.1, 0.001, 0.002, 0.02, 0.6, -0.05, 0.03]


def camera_info(model="plumb_bob", coefficients=PLUMB_BOB):
    return f"""image_width: 64
image_height: 48
camera_name: head
camera_matrix:
  rows: 3
  cols: 3
  data: {K.ravel().tolist()}
distortion_model: {model}
distortion_coefficients:
  rows: 1
  cols: {len(coefficients)}
  data: {coefficients}
projection_matrix:
  rows: 3
  cols: 4
  data: {P.ravel().tolist()}
"""


ROS = camera_info()
MESSAGE = {
    "header": {"frame_id": "head"},
    "height": 48,
    "width": 64,
    "distortion_model": "plumb_bob",
    "d": PLUMB_BOB,
    "k": K.ravel().tolist(),
    "r": np.eye(3).ravel().tolist(),
    "p": P.ravel().tolist(),
    "binning_x": 0,
    "binning_y": 0,
    "roi": {"x_offset": 0, "y_offset": 0, "height": 0, "width": 0, "do_rectify": False},
}


def read(tmp_path, text, **options):
    return Pinhole.from_file(saved(tmp_path, text, "my camera é.yaml"), **options)


def projected(lens, coefficients=PLUMB_BOB, fisheye=False, matrix=K):
    """Where OpenCV puts each pixel's ray in the image."""
    ahead, left, up = lens.directions().double().numpy().reshape(-1, 3).T
    project = cv2.fisheye.projectPoints if fisheye else cv2.projectPoints
    rays, still = np.stack([-left, -up, ahead], -1)[:, None], np.zeros((3, 1))
    pixels = project(rays, still, still, matrix, np.array(coefficients or [0] * 4, float))[0]
    return pixels.reshape(lens.height, lens.width, 2)


def grid(across=range(64), down=range(48)):
    return np.stack(np.meshgrid(across, down), -1)


def by_opencv(tmp_path, **fields):
    storage = cv2.FileStorage(str(tmp_path / "opencv.yml"), cv2.FILE_STORAGE_WRITE)
    for name, value in fields.items():
        storage.write(name, value)
    storage.release()
    return (tmp_path / "opencv.yml").read_text()


@pytest.mark.parametrize(
    "text",
    [
        ROS,
        "\ufeff# Head camera, réglée\n\n" + ROS.replace("\n", "\r\n"),
        ROS.upper(),
        "Head camera\n---\n" + ROS.replace("64\n", "64.0\n"),
        ROS.replace("distortion_model", "camera_model"),
        ROS.replace("distortion_model: plumb_bob\n", ""),
        "%YAML:1.0\n" + ROS.replace("matrix:", "matrix: !!opencv-matrix"),
        (yaml.safe_dump(MESSAGE) + "---\n") * 2,
        yaml.safe_dump({key.upper(): value for key, value in MESSAGE.items()}, default_flow_style=None),
        json.dumps({"cameraMatrix": K.tolist(), "dist_coeff": [PLUMB_BOB], "imageSize": [64, 48]}),
    ],
)
def test_calibrations_as_people_save_them(tmp_path, text):
    close(projected(read(tmp_path, text)), grid(), 1e-3)


@pytest.mark.parametrize(
    ("model", "coefficients"),
    [
        ("plumb_bob", []),
        ("plumb_bob", PLUMB_BOB[:4]),
        ("rational_polynomial", RATIONAL),
        ("rational_polynomial", RATIONAL + [0] * 6),
        ("equidistant", FISHEYE),
        ("equidistant", [*FISHEYE, 0]),
        ("equidistant", [0] * 4),
    ],
)
def test_each_model_from_ros_and_from_opencv(tmp_path, model, coefficients):
    fisheye, lens = model == "equidistant", read(tmp_path, camera_info(model, coefficients))
    close(projected(lens, coefficients[: 4 if fisheye else None], fisheye), grid(), 1e-3)
    fields = {"image_width": 64, "image_height": 48, "fisheye_model": int(fisheye), "camera_matrix": K}
    fields |= {"distortion_coefficients": np.array(coefficients, float)[:, None]} if coefficients else {}
    assert read(tmp_path, by_opencv(tmp_path, calibration_time="Tue 10:00:00", **fields)) == lens


@pytest.mark.parametrize("fisheye", [False, True])
def test_what_a_file_does_not_say_is_asked_for(tmp_path, fisheye):
    text = by_opencv(tmp_path, K=K.astype(np.float32), D=np.array([FISHEYE]))
    with pytest.raises(TorchrayError, match="pass the calibrated width= and height="):
        read(tmp_path, text)
    with pytest.raises(TorchrayError, match="pass fisheye=True or fisheye=False"):
        read(tmp_path, text, width=64, height=48)
    close(projected(read(tmp_path, text, width=64, height=48, fisheye=fisheye), FISHEYE, fisheye), grid(), 1e-3)


def test_one_camera_of_a_stereo_pair(tmp_path):
    other = P[:, :3].copy()
    text = by_opencv(
        tmp_path, imageSize=np.array([[64.0, 48]]), M1=K, D1=np.array([PLUMB_BOB]), M2=other, D2=np.array([RATIONAL])
    )
    with pytest.raises(TorchrayError, match="pass camera=1 or camera=2"):
        read(tmp_path, text)
    close(projected(read(tmp_path, text, camera=1)), grid(), 1e-3)
    close(projected(read(tmp_path, text, camera=2), RATIONAL, matrix=other), grid(), 1e-3)


def test_the_rectified_image(tmp_path):
    close(projected(read(tmp_path, ROS, rectified=True), [], matrix=P[:, :3].copy()), grid(), 1e-3)


def test_a_binned_pixel_is_the_middle_of_its_part_of_the_roi(tmp_path):
    roi = {"x_offset": 40, "y_offset": 6, "width": 21, "height": 30}
    lens = read(tmp_path, yaml.safe_dump(MESSAGE | {"binning_x": 2, "binning_y": 3, "roi": roi}))
    close(projected(lens), grid(40.5 + 2 * np.arange(10), 7 + 3 * np.arange(10)), 1e-3)


ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("<opencv_storage/>", {}, "not YAML with lines"),
        ("Head camera\n" + ROS, {}, "not YAML.*line 2"),
        (ROS.encode("utf-16"), {}, "not UTF-8"),
        ("lasers: []\nk1: 1\nk2: 1", {}, "no camera_matrix, only lasers, k1, k2"),
        (ROS, {"camera": 2}, "no camera 2"),
        (yaml.safe_dump(MESSAGE | {"k": [0] * 9}), {}, "has not been calibrated"),
        (yaml.safe_dump(MESSAGE | {"mtx": [0] * 9}), {}, "both 'k' and 'mtx'"),
        (yaml.safe_dump(MESSAGE | {"roi": {"width": 65, "height": 4}}), {}, "reaches outside 64 x 48"),
        (yaml.safe_dump(MESSAGE | {"roi": {"width": 6, "height": 4}}), {"rectified": True}, "remove the roi"),
        (ROS.replace("61.5", "61,5"), {}, "camera_matrix must have 9 numbers; got 10"),
        (ROS.replace("61.5, 0.0", "61.5, 0.3"), {}, r"must be \[\[fx, 0, cx\]"),
        (ROS.replace("61.5", ".nan"), {}, "camera_matrix must be a finite number; got '.nan'"),
        (ROS.replace("coefficients", "coefficents"), {}, "'distortion_coefficents' but no distortion_coefficients"),
        (ROS.replace("width: 64", "width: 640000"), {}, "width .* 8192"),
        (camera_info("double_sphere"), {}, "its model is 'double_sphere'"),
        (camera_info("equidistant"), {}, "5 distortion_coefficients, and a fisheye has four"),
        (camera_info("rational_polynomial", RATIONAL + [0.1] * 4), {}, "thin prism"),
        (ROS, {"fisheye": True}, "no fisheye; leave out `fisheye`"),
        (ROS, {"width": 32, "height": 24}, "calibrated at 64 x 48.*resized"),
        (ALIASES + "camera_matrix: *a60", {}, "camera_matrix must be a finite number"),
        ("camera_matrix: " + "[" * 10**4, {}, "nested too deeply"),
        ("#" * (2**20 + 1), {}, "bytes, and the limit is 1,048,576"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_errors_name_the_file_and_the_cause(tmp_path, text, options, message):
    with pytest.raises(TorchrayError, match=f"my camera é.yaml.*{message}"):
        read(tmp_path, text, **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["bytes", "values"])
def test_damaged_calibrations_are_refused_or_usable(tmp_path, kind):
    rng = np.random.default_rng(0)
    spoiled = (json.dumps(spoiled_json(MESSAGE, rng)).encode() for _ in range(150))
    contents = damaged(ROS.encode(), 150) if kind == "bytes" else spoiled
    lenses = survivors(tmp_path / "camera.yaml", contents, Pinhole.from_file)
    assert 0 < len(lenses) < 150
    assert all(lens.resized(width=4, height=3).directions().isfinite().all() for lens in lenses)
