"""The `torchray` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from torchray.errors import TorchrayError


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torchray", description="Ray casting for robot learning.")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "step a robot over terrain with a depth camera and a small policy, and save what it sees"
    demo = commands.add_parser("demo", help=about, description=about)
    demo.add_argument(
        "--model", dest="model_file", type=Path, metavar="FILE", help="MJCF or URDF (default: a quadruped)"
    )
    demo.add_argument("--body", metavar="NAME", help="the body that carries the camera; needed with --model")
    demo.add_argument("--pos", type=float, nargs=3, metavar=("X", "Y", "Z"), help="the camera's place in that body")
    demo.add_argument("--envs", type=_count, default=24, help="environments (default: %(default)s)")
    demo.add_argument("--steps", type=_count, default=60, help="control steps of 20 ms (default: %(default)s)")
    demo.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="where to cast (default: %(default)s)")
    demo.add_argument("--output", type=Path, default=Path("torchray-demo.png"), help="the PNG (default: %(default)s)")
    about = "print versions and capabilities, and check the kernels on this machine's devices"
    commands.add_parser("doctor", help=about, description=about)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    try:
        if options.pop("command") == "doctor":
            from torchray import doctor

            return 0 if doctor.run() else 1
        from torchray.demo.run import run

        run(**options)
    except TorchrayError as error:
        print(f"torchray: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
