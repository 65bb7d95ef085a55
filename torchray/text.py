"""A calibration file as text, and as YAML."""

import math
import re
import reprlib
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped, unused-ignore]

from torchray.errors import TorchrayError


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise TorchrayError("it is not UTF-8 text; save it as UTF-8, which spreadsheets call 'CSV UTF-8'") from None


def read_yaml(file: Path) -> dict[str, Any]:
    """The first document that has fields, with keys in lower case. Every value is text, and tags are ignored.

    YAML 1.1 takes 1e-05 for text anyway, and knows neither OpenCV's tags nor its first line, "%YAML:1.0".
    """
    text = re.sub(r"(?im)^%YAML.*", "", read_text(file))
    try:
        fields = next((part for part in yaml.load_all(text, yaml.BaseLoader) if isinstance(part, dict)), None)
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # the last two for an escape that is no character
        raise TorchrayError(f"it is not YAML: {' '.join(str(error).split()):.400}") from None
    except RecursionError:
        raise TorchrayError("it is nested too deeply to be a calibration") from None
    if fields is None:
        raise TorchrayError("it is not YAML with lines of 'name: value'")
    return fields_of("it", fields)


def fields_of(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise TorchrayError(f"{name} must have fields of 'name: value'; got {shown(value)}")
    return {key.lower(): field for key, field in value.items()}


def number_in(name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise TorchrayError(f"{name} must be a finite number; got {shown(value)}")
    return number


def shown(value: Any) -> str:
    """Aliases let a small file hold a value whose whole `repr` has terabytes."""
    return reprlib.repr(value)[:80]
