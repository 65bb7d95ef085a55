"""The `torchray` command. It stands outside the package, whose import takes seconds, so that help comes at once.

Each subcommand imports what it needs when it runs, and returns the exit status.
"""

import argparse
import io
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

BAD_INPUT, INTERRUPTED = 2, 130
MAX_ENVS = 4096
MODEL_HELP = "MJCF, or any of the files below (default: a quadruped)"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # argparse would take "-4e-3" or "-0.1," for an option.
        self._negative_number_matcher = re.compile(r"-\.?\d")


def _whole(least: int = 1, most: int = 10**9) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"expected a whole number from {least} to {most:,}, not {text!r}")
        return int(text)

    return parse


def _number(text: str) -> float:
    """Numbers pasted from a tuple or a list keep their commas."""
    try:
        return float(text.removesuffix(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers such as 0.25, parted by spaces, not {text!r}") from None


def _output(suffix: str) -> Callable[[str], Path]:
    """The suffix keeps a slip of the hand from overwriting a model."""

    def parse(text: str) -> Path:
        path = Path(text)
        if path.suffix.lower() != suffix or path.is_dir() or not path.parent.is_dir():
            raise argparse.ArgumentTypeError(f"cannot write {text!r}; name a {suffix} file in a folder that exists")
        return path

    return parse


def _folder(text: str) -> str:
    if not os.path.isdir(os.path.expanduser(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder; a model goes before --folders")
    return text


def _declare_files(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("files: USD, URDF, SDF, glTF, DAE, OBJ, STL or PLY").add_argument
    add("--scene", type=Path, metavar="FILE", help="what the model stands in; none of it moves")
    add("--scale", type=_number, metavar="M", help="metres per unit: of an OBJ, STL or PLY, else the scene's")
    add("--up", choices=("z", "y", "x"), help="its up axis; OBJ, STL and PLY need this and --scale")
    add("--shapes", choices=("visual", "collision"), help="which of a URDF's, an SDF's or a USD's")
    add("--folders", type=_folder, nargs="+", metavar="FOLDER", help="where package:// and model:// are looked for")


def _declare_demo(commands: Any) -> None:
    about = "step a robot over terrain with a depth camera and a small policy, and save what it sees"
    demo = commands.add_parser("demo", help=about, description=about)
    add = demo.add_argument
    add("--model", type=Path, metavar="FILE", help=MODEL_HELP)
    add("--body", metavar="NAME", help="the body that carries the camera; needed with --model")
    add("--pos", type=_number, nargs=3, metavar=("X", "Y", "Z"), help="the camera's place in that body")
    add("--envs", type=_whole(most=MAX_ENVS), default=24, help="environments (default: %(default)s)")
    add("--steps", type=_whole(), default=60, help="control steps of 20 ms (default: %(default)s)")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="where to cast (default: %(default)s)")
    add("--eager", action="store_true", help="leave out torch.compile, and the wait for it")
    add("--output", type=_output(".png"), default="torchray-demo.png", help="the PNG (default: %(default)s)")
    _declare_files(demo)
    demo.set_defaults(command=_demo)


def _demo(options: argparse.Namespace) -> int:
    from torchray.commands.demo.run import run

    run(**vars(options))
    return 0


def _declare_view(commands: Any) -> None:
    about = "draw a sensor and its reading on your robot, check its mount, and print the Python that builds it"
    view = commands.add_parser("view", help=about, description=about, usage="%(prog)s [MODEL] --body NAME [options]")
    view.add_argument("model", nargs="?", type=Path, metavar="MODEL", help=MODEL_HELP)
    view.add_argument("--sensor", choices=("camera", "lidar", "scan"), default="camera", help="(default: camera)")
    _declare_mount(view.add_argument_group("mount"))
    _declare_rays(view)
    _declare_files(view)
    add = view.add_argument_group("scene").add_argument
    add("--groups", type=_whole(0, 5), nargs="+", metavar="N", help="the geom groups seen (default: 0 1 2)")
    add("--exclude-bodies", nargs="+", metavar="NAME", help="names or regular expressions")
    add("--exclude-subtrees", nargs="+", metavar="NAME", help="these bodies and their descendants")
    add("--exclude-geoms", nargs="+", metavar="NAME", help="names, regular expressions or ids")
    add("--exclude-meshes", nargs="+", metavar="NAME", help="the geoms that show these meshes")
    add("--keyframe", metavar="NAME", help="pose the model in this keyframe, by name or number")
    add("--room", action=argparse.BooleanOptionalAction, help="add a floor, walls and props (default: if it has none)")
    add = view.add_argument_group("output").add_argument
    add("--output", type=_output(".png"), default="torchray-view.png", metavar="PNG", help="(default: %(default)s)")
    add("--ply", type=_output(".ply"), help="also save the hits as points")
    add("--serve", action="store_true", help="then serve a live 3-D view on 127.0.0.1, until Ctrl-C; needs viser")
    add("--port", type=_whole(0, 65535), default=8080, help="or the next that is free (default: %(default)s)")
    view.set_defaults(command=_view)


def _declare_mount(group: Any) -> None:
    add = group.add_mutually_exclusive_group().add_argument
    add("--body", metavar="NAME", help="the body that carries the sensor")
    add("--site", metavar="NAME", help="or an MJCF site")
    add("--camera", metavar="NAME", help="or an MJCF camera, with its pose and lens")
    group.add_argument("--pos", type=_number, nargs=3, metavar=("X", "Y", "Z"), help="metres, in that body or site")
    add = group.add_mutually_exclusive_group().add_argument
    add("--quat", type=_number, nargs=4, metavar=("W", "X", "Y", "Z"), help="the rotation, with w first")
    add("--rpy-deg", type=_number, nargs=3, metavar=("R", "P", "Y"), help="or URDF's angles: pitch 30 looks down")
    about = "looks along: world +x with z up (default), ros +z with y down, opengl -z with y up"
    group.add_argument("--convention", choices=("world", "ros", "opengl"), help=about)


def _declare_rays(view: argparse.ArgumentParser) -> None:
    add = view.add_argument_group("range").add_argument
    add("--min-distance", type=_number, metavar="M", help="nearer surfaces are transparent")
    add("--blind-distance", type=_number, metavar="M", help="nearer hits are invalid")
    add("--max-distance", type=_number, metavar="M", help="(default: camera 10, lidar 30, scan 5)")
    add = view.add_argument_group("camera").add_argument
    add("--size", type=_whole(), nargs=2, metavar=("W", "H"), help="pixels (default: 160 90)")
    add("--fov-deg", type=_number, nargs="+", metavar="DEG", help="horizontal, and perhaps vertical (default: 87)")
    add = view.add_argument_group("lidar").add_argument
    add("--pattern", help="vlp16 (default), hdl64e, os0, os1, airy, mid360, or a CSV, .npy, YAML or JSON file")
    add("--columns", type=_whole(), metavar="N", help="firings in a turn, which a table of rings needs")
    add("--unit", choices=("deg", "rad"), help="of a table that does not say")
    add("--points-per-frame", type=_whole(), metavar="N", help="for a table that spans several frames")
    add = view.add_argument_group("scan").add_argument
    add("--grid", type=_number, nargs=2, metavar=("X", "Y"), help="metres (default: 1.6 1)")
    add("--resolution", type=_number, metavar="M", help="between points (default: 0.1)")
    add("--lift", type=_number, metavar="M", help="start the rays this much higher")
    add("--alignment", choices=("heading", "full", "world"), help="what the grid turns with (default: heading)")


def _view(options: argparse.Namespace) -> int:
    from torchray.commands.view.run import run

    run(options)
    return 0


def _declare_bench(commands: Any) -> None:
    about = "time a step from poses to actions, and its segments apart, for every combination of the axes"
    bench = commands.add_parser("bench", help=about, description=about)
    add = bench.add_argument
    add("--model", type=Path, metavar="FILE", help=MODEL_HELP)
    add("--body", metavar="NAME", help="the body that carries the sensor; needed with --model")
    add("--pos", type=_number, nargs=3, metavar=("X", "Y", "Z"), help="the sensor's place in that body")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="(default: %(default)s)")
    add("--threads", type=_whole(most=1024), metavar="N", help="(default: torch's)")
    add("--seed", type=_whole(0), default=0, metavar="N", help="of the terrain and the poses (default: 0)")
    add("--rounds", type=_whole(), default=7, metavar="N", help="the best counts (default: %(default)s)")
    add("--json", type=_output(".json"), metavar="FILE", help="write the results, hardware and versions")
    add("--profile", type=Path, metavar="FOLDER", help="write a trace of each case, for torch-tb-profiler")
    axis = bench.add_argument_group("axes; each takes several values, and defaults to its first").add_argument
    for name, choices, meaning in (
        (
            "--terrain",
            ("primitives", "mesh", "hfield", "own"),
            "added to the model; own, the default with --scene, adds none",
        ),
        ("--sensor", ("camera", "lidar", "scan"), None),
        ("--filter", ("none", "kernel", "multihop"), "how rays pass the robot's own geoms"),
        ("--mode", ("eager", "compiled", "graph"), "of the whole step"),
        ("--path", ("zero-copy", "numpy"), "from the observation to the policy"),
    ):
        axis(name, choices=choices, nargs="+", default=choices[:1], help=meaning)
    axis("--envs", type=_whole(most=MAX_ENVS), nargs="+", default=[256], metavar="N", help="(default: 256)")
    axis("--rays", type=_whole(most=2**20), nargs="+", metavar="N", help="about this many (default: 2304, 8192, 187)")
    axis("--period", type=_whole(most=1000), nargs="+", default=[1], metavar="N", help="steps a frame (default: 1)")
    _declare_files(bench)
    bench.set_defaults(command=_bench, terrain=None)


def _bench(options: argparse.Namespace) -> int:
    from torchray.commands.bench.run import run

    run(options)
    return 0


def _declare_doctor(commands: Any) -> None:
    about = "print versions and capabilities, and check the kernels on this machine's devices"
    commands.add_parser("doctor", help=about, description=about).set_defaults(command=_doctor)


def _doctor(options: argparse.Namespace) -> int:
    from torchray.commands import doctor

    return 0 if doctor.run() else 1


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="torchray", description="Ray casting for robot learning.")
    version = next((found.version for found in metadata.distributions(name="torchray-sim")), "(not installed)")
    parser.add_argument("--version", action="version", version=f"torchray {version}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", title="commands")
    for declare in (_declare_demo, _declare_view, _declare_bench, _declare_doctor):
        declare(commands)
    return parser


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"torchray: warning: {message}", file=sys.stderr)


def _with_flags(message: str, options: argparse.Namespace) -> str:
    """The readers of files ask for Python's arguments."""
    for name in {"scale", "up", "shapes", "folders", "columns", "unit", "points_per_frame"}.intersection(vars(options)):
        flag = "--" + name.replace("_", "-")
        message = re.sub(rf"(?<= ){name}=(?=[\w'])", f"{flag} ", message)
        message = re.sub(rf"(?<= ){name}=|`{name}`", flag, message)
    return message


def _run(options: argparse.Namespace) -> int:
    from torchray.errors import TorchrayError

    command: Callable[[argparse.Namespace], int] = vars(options).pop("command")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return command(options)
    except TorchrayError as error:
        print(f"torchray: {_with_flags(str(error), options)}", file=sys.stderr)
    except UnicodeDecodeError as error:
        print(f"torchray: {error.object!r:.80} is not UTF-8; save the model as UTF-8", file=sys.stderr)
    except MemoryError:
        print("torchray: out of memory; ask for fewer rays or environments", file=sys.stderr)
    return BAD_INPUT


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model's names need not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(_parser().parse_args(argv))
    except OSError as error:
        print(f"torchray: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
