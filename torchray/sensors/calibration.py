"""Reads a camera's calibration: ROS's camera_info, as a file or a printed message, and what OpenCV's tools save."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from torchray import checks
from torchray.errors import TorchrayError, UnsupportedError
from torchray.text import fields_of, number_in, read_yaml, shown

# The names that each field goes by, in lower case and without underscores.
_NAMES = {
    "camera_matrix": "cameramatrix|intrinsicmatrix|intrinsics?|mtx|k|m",
    "distortion_coefficients": "dist(ortion)?(coef(f|ficient)?s?)?|d",
    "distortion_model": "distortionmodel",
    "projection_matrix": "projectionmatrix|p",
    "image_width": "(image)?width",
    "image_height": "(image)?height",
    "image_size": "imagesize|(camera)?resolution",
}
_FISHEYE = ("equidistant", "fisheye", "kannala_brandt")
_RADIAL_TANGENTIAL = ("plumb_bob", "rational_polynomial", "radtan", "radial-tangential")
# OpenCV's longest list of coefficients has 14.
MAX_NUMBERS = 16


class Calibration(NamedTuple):
    matrix: list[float]
    width: int
    height: int
    # `Pinhole`'s argument for the distortion, if there is any.
    model: dict[str, list[float]]
    # The left, top, width and height of what the camera delivers, and how many pixels across and down become one.
    window: list[int]
    binning: list[int]


def read_calibration(
    file: Path, size: tuple[int, int] | None, fisheye: bool | None, rectified: bool, camera: int | None
) -> Calibration:
    fields = _fields(_of_camera(read_yaml(file), camera))
    name, columns = ("projection_matrix", 4) if rectified else ("camera_matrix", 3)
    if name not in fields:
        raise TorchrayError(f"it has no {name}, only {', '.join(fields):.200}; give the YAML of ROS or OpenCV")
    numbers = _numbers(name, fields[name])
    if len(numbers) != 3 * columns:
        raise TorchrayError(f"{name} must have {3 * columns} numbers; got {len(numbers)}")
    if not any(numbers):
        raise TorchrayError(f"its {name} is zero, so the camera has not been calibrated")
    matrix = [number for place, number in enumerate(numbers) if place % columns < 3]
    width, height = _size(fields, size)
    window = _window(fields, width, height)
    if rectified and window != [0, 0, width, height]:
        raise UnsupportedError("its roi is a part of the raw image, and not of the rectified one; remove the roi")
    binning = [max(_whole(name, fields.get(name, 0)), 1) for name in ("binning_x", "binning_y")]
    return Calibration(matrix, width, height, {} if rectified else _model(fields, fisheye), window, binning)


def _of_camera(document: dict[str, Any], camera: int | None) -> dict[str, Any]:
    """OpenCV's stereo calibration numbers its fields: M1, D1, M2, D2."""
    matrices = (
        re.fullmatch(rf"({_NAMES['camera_matrix']})(?P<number>[0-9])", key.replace("_", "")) for key in document
    )
    # k1 and k2 may also be single coefficients.
    numbers = [
        int(match["number"])
        for match, value in zip(matrices, document.values(), strict=True)
        if match and not isinstance(value, str)
    ]
    if camera is None and len(numbers) > 1:
        raise TorchrayError(f"it has {len(numbers)} cameras; pass {' or '.join(f'camera={n}' for n in numbers)}")
    if camera is not None and camera not in numbers:
        raise TorchrayError(f"it has no camera {camera!r:.40}; the numbered ones are {numbers}")
    if not numbers:
        return document
    ending = str(numbers[0] if camera is None else camera)
    shared = {key: value for key, value in document.items() if not key[-1:].isdecimal()}
    return shared | {key[:-1].rstrip("_"): value for key, value in document.items() if key.endswith(ending)}


def _fields(document: dict[str, Any]) -> dict[str, Any]:
    """Under ROS's names."""
    fields = dict(document)
    for name, pattern in _NAMES.items():
        keys = [key for key in document if re.fullmatch(pattern, re.sub("[ _]", "", key))]
        if name not in keys and len(keys) > 1:
            raise TorchrayError(f"both {keys[0]!r} and {keys[1]!r} could be its {name}; give one of them that name")
        if name not in keys and keys:
            fields[name] = fields.pop(keys[0])
    return fields


def _numbers(name: str, value: Any) -> list[float]:
    """Of a list, a list of rows, or a matrix with its `data`."""
    rows = fields_of(name, value).get("data") if isinstance(value, dict) else value
    if not isinstance(rows, list):
        raise TorchrayError(f"{name} must be a list of numbers, or have one as its data; got {shown(value)}")
    rows = [row if isinstance(row, list) else [row] for row in rows]
    if (count := sum(map(len, rows))) > MAX_NUMBERS:
        raise TorchrayError(f"{name} has {count:,} numbers, and the limit is {MAX_NUMBERS}")
    return [number_in(f"each value of {name}", number) for row in rows for number in row]


def _whole(name: str, value: Any) -> int:
    number = number_in(name, value)
    return checks.whole(name, int(number) if number.is_integer() else number)


def _size(fields: dict[str, Any], given: tuple[int, int] | None) -> tuple[int, int]:
    sides = [fields[name] for name in ("image_width", "image_height") if name in fields]
    if not sides and "image_size" in fields:
        sides = _numbers("image_size", fields["image_size"])
    if len(sides) != 2:
        if given is None:
            raise TorchrayError("it has no image_width and image_height; pass the calibrated width= and height=")
        return given
    width, height = _whole("image_width", sides[0]), _whole("image_height", sides[1])
    if given not in (None, (width, height)):
        raise TorchrayError(
            f"it was calibrated at {width} x {height}; leave out width and height, then call .resized(width=, height=)"
        )
    return width, height


def _window(fields: dict[str, Any], width: int, height: int) -> list[int]:
    roi = fields_of("roi", fields.get("roi", {}))
    window = [_whole(f"the roi's {name}", roi.get(name, 0)) for name in ("x_offset", "y_offset", "width", "height")]
    if window[0] + window[2] > width or window[1] + window[3] > height:
        raise TorchrayError(f"its roi {window} reaches outside {width} x {height} pixels")
    return window if any(window) else [0, 0, width, height]


def _stated_fisheye(fields: dict[str, Any]) -> bool | None:
    if "fisheye_model" in fields:
        return number_in("fisheye_model", fields["fisheye_model"]) != 0
    # Some releases of ROS's calibrator write it as camera_model, which elsewhere is "pinhole" for both.
    model = fields.get("distortion_model", fields.get("camera_model", ""))
    if isinstance(model, str) and model.lower() in (*_FISHEYE, *_RADIAL_TANGENTIAL, "", "pinhole", "none"):
        return True if model.lower() in _FISHEYE else False if model.lower() in _RADIAL_TANGENTIAL else None
    raise UnsupportedError(
        f"its model is {shown(model)}; the known ones are plumb_bob, rational_polynomial and equidistant"
    )


def _model(fields: dict[str, Any], fisheye: bool | None) -> dict[str, list[float]]:
    stated = _stated_fisheye(fields)
    if None not in (stated, fisheye) and stated != fisheye:
        raise TorchrayError(f"it names its model, which is {'a' if stated else 'no'} fisheye; leave out `fisheye`")
    fisheye = fisheye if stated is None else stated
    if "distortion_coefficients" not in fields:
        for key in fields:
            if key != "distortion_model" and re.search(r"dist|coef|(?<![a-z])[kpd]_?\d", key):
                raise TorchrayError(f"it has {key!r:.80} but no distortion_coefficients; list them under that name")
    values = _numbers("distortion_coefficients", fields.get("distortion_coefficients", []))
    if fisheye is None and len(values) == 4:
        raise TorchrayError(
            "its four coefficients could be a fisheye's or k1, k2, p1, p2; pass fisheye=True or fisheye=False"
        )
    name, most = ("fisheye", 4) if fisheye else ("radial_tangential", 8)
    if any(values[most:]):
        extra = "a fisheye has four" if fisheye else "there is no lens with a thin prism or a tilted sensor"
        raise UnsupportedError(f"it has {len(values)} distortion_coefficients, and {extra}")
    if not any(values):
        return {name: [0.0] * most} if fisheye else {}
    return {name: values[:most]}
