"""Types for the benchmarks' arguments, so that a mistake shows before minutes of timing."""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path


def count(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError(f"must be at least 1; got {text}")
    return int(text)


def existing(text: str) -> Path:
    if not Path(text).is_file():
        raise ArgumentTypeError(f"there is no file {text}")
    return Path(text)


def add_g1(parser: ArgumentParser) -> None:
    def mjcf(text: str) -> Path:
        if existing(text).suffix.lower() != ".xml":
            raise ArgumentTypeError(f"{text} is no MJCF file; `torchray bench --model` times other robots")
        return Path(text)

    parser.add_argument("--g1", type=mjcf, help="the Unitree G1's MJCF file (default: the built-in quadruped)")


def output(text: str) -> Path:
    if not Path(text).parent.is_dir():
        raise ArgumentTypeError(f"there is no folder {Path(text).parent}")
    return Path(text)
