"""Checkpoints and specs of format 1."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from torchray.pipeline.pipeline import Pipeline
from torchray.pipeline.producer import Producer


def upgrade_spec(saved: Mapping[str, Any], current: Mapping[str, Any]) -> Mapping[str, Any]:
    """Format 1 said of a mount that was a tensor only that it was "live", so any such mount passes."""
    if saved["version"] > 1 or not isinstance(saved.get("parts"), Mapping):
        return saved
    spec = copy.deepcopy(dict(saved)) | {"version": 2}
    for name, part in spec["parts"].items():
        here = current["parts"].get(name, {})
        if isinstance(part, dict) and "sensor" in here and part.get("sensor", {}).get("mounts") == "live":
            part["sensor"]["mounts"] = here["sensor"]["mounts"]
    return spec


def upgrade_checkpoint(module: Producer, state_dict: dict[str, Any], prefix: str) -> None:
    """A pipeline had no spec, and kept its weights under "sensor" and, by their place in it, under "stages"."""
    if not isinstance(module, Pipeline) or f"{prefix}_extra_state" in state_dict:
        return
    state_dict[f"{prefix}_extra_state"] = module.get_extra_state()
    names = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]
    places = sorted({int(found[1]) for name in names if (found := re.match(r"stages\.(\d+)\.", name))})
    moves = {f"stages.{place}.": f"lanes.0.flow.stages.learned{rank}.module." for rank, place in enumerate(places)}
    for old, new in (moves | {"sensor.": "lanes.0.sensor."}).items():
        for name in names:
            if name.startswith(old):
                state_dict[prefix + new + name.removeprefix(old)] = state_dict.pop(prefix + name)
