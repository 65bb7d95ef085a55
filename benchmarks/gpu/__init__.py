"""The first run on a GPU. It works in a bare clone: with no install, no Warp and no network."""

import importlib
import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "kernels"))


def stand_in_for_warp() -> None:
    """Scenes are built, and answers worked out, on the CPU. Where Warp is missing, the reference does that."""
    if importlib.util.find_spec("warp") is None:
        sys.modules["torchray_kernels.warp"] = importlib.import_module("torchray_kernels.reference")
