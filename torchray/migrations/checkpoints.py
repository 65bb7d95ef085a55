"""Checkpoints and specs of format 1."""

import copy
import math
import re
from collections.abc import Mapping
from typing import Any

from torchray.pipeline.on_robot import OnRobot
from torchray.pipeline.pipeline import Pipeline
from torchray.pipeline.producer import Producer


def upgrade_spec(saved: Mapping[str, Any], current: Mapping[str, Any]) -> Mapping[str, Any]:
    if saved["version"] > 1 or not isinstance(saved.get("parts"), Mapping):
        return saved
    spec: dict[str, Any] = copy.deepcopy(dict(saved)) | {"version": 2}
    for name, part in spec["parts"].items():
        here = current["parts"].get(name, {})
        if not (isinstance(part, dict) and isinstance(part.get("sensor"), dict) and "sensor" in here):
            continue
        # Of a mount that was a tensor it said only that, so any mount passes.
        if part["sensor"].get("mounts") == "live":
            part["sensor"]["mounts"] = here["sensor"]["mounts"]
        # Nor did it look inside a stage, or at its tensors.
        for stage, now in zip(part.get("stages", ()), here["stages"], strict=False):
            if isinstance(stage, dict):
                stage.update({name: now[name] for name in ("modules", "tensors") if name in now})
        # A history merged its frames with the first axis of anything that had three. The columns are the same.
        shape = here["shape"]
        if len(shape) > 3 and part.get("shape") == [math.prod(shape[:-2]), *shape[-2:]]:
            part["shape"] = shape
    return spec


def upgrade_checkpoint(module: Producer, state_dict: dict[str, Any], prefix: str) -> None:
    """A pipeline had no spec, and kept its sensor's weights under "sensor"."""
    if not isinstance(module, Pipeline) or f"{prefix}_extra_state" in state_dict:
        return
    state_dict[f"{prefix}_extra_state"] = module.get_extra_state()
    _move(state_dict, f"{prefix}sensor.", f"{prefix}lanes.0.sensor.")
    _move_stages(state_dict, prefix, f"{prefix}flows.0.")


def _move_stages(state_dict: dict[str, Any], prefix: str, flow: str) -> None:
    """Weights were under "stages", by their stage's place among all."""
    found = (re.match(rf"{re.escape(prefix)}stages\.(\d+)\.", key) for key in state_dict)
    for rank, place in enumerate(sorted({int(match[1]) for match in found if match})):
        _move(state_dict, f"{prefix}stages.{place}.", f"{flow}stages.learned{rank}.module.")


def _move(state_dict: dict[str, Any], old: str, new: str) -> None:
    for key in [key for key in state_dict if key.startswith(old)]:
        state_dict[new + key.removeprefix(old)] = state_dict.pop(key)


def install() -> None:
    name = "_load_from_state_dict"
    usual = getattr(OnRobot, name)

    def load(module: OnRobot, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        _move_stages(state_dict, prefix, f"{prefix}flows.0.")
        usual(module, state_dict, prefix, *arguments)

    setattr(OnRobot, name, load)
