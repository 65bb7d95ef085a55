"""Types for the benchmarks' arguments, so that a mistake shows before minutes of timing."""

from argparse import ArgumentTypeError
from pathlib import Path


def count(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError(f"must be at least 1; got {text}")
    return int(text)


def existing(text: str) -> Path:
    if not Path(text).is_file():
        raise ArgumentTypeError(f"there is no file {text}")
    return Path(text)


def output(text: str) -> Path:
    if not Path(text).parent.is_dir():
        raise ArgumentTypeError(f"there is no folder {Path(text).parent}")
    return Path(text)
