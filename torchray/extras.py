"""Optional packages, imported where they are first used."""

import importlib
from typing import Any

from torchray.errors import UnsupportedError

# What pip calls each import name, where the two differ.
_DISTRIBUTIONS = {
    "collada": "pycollada",
    "mjbatch": "mjbatch-uni",
    "mujoco_warp": "mujoco-warp",
    "pxr": "usd-core",
    "pydrake": "drake",
    "rsl_rl": "rsl-rl-lib",
    "unisim": "unisim-core",
    "warp": "warp-lang",
}


def optional(module: str) -> Any:
    """The module, or an error with the command that installs what is missing."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = (error.name or module).partition(".")[0]
        raise UnsupportedError(
            f"this needs {package}, which is not installed: pip install {_DISTRIBUTIONS.get(package, package)}"
        ) from error
