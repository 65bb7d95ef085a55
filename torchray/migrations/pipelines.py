"""Pipelines, arenas and robots' modules from pickles of format 1."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch.nn import Module

from torchray.errors import TorchrayError
from torchray.migrations.building import Gone, Old, adopt, become, keys_of
from torchray.migrations.sensors import WHOLE_LENSES, last_reading
from torchray.migrations.stages import carry_frames, lacks_frames
from torchray.migrations.unchecked import admitted
from torchray.nn.image import Crop
from torchray.nn.timing import History
from torchray.nn.values import Normalize
from torchray.pipeline.feed import Feed
from torchray.pipeline.on_robot import OnRobot
from torchray.pipeline.pipeline import Pipeline
from torchray.reading import IMAGE
from torchray.runtime.arena import Arena
from torchray.sensors.camera import DepthCamera
from torchray.sensors.sensor import Sensor


def open_pipeline(pipeline: Pipeline, old: Old) -> None:
    sensor = stored = old["sensor"]
    # The holds that followed noise are gone, since a frame's noise now comes from its key.
    stages = [stage for stage in (*old["noise"], *old["stages"]) if not isinstance(stage, Gone)]
    if old["folded_crop"] is not None:
        # It followed only stages that it commutes with, of which the spec lists the Normalizes.
        before = [settings["type"] for settings in old["_stage_settings"]].index("Crop")
        places = [0, *(at + 1 for at, stage in enumerate(stages) if isinstance(stage, Normalize))]
        stages.insert(places[before], old["folded_crop"])
        sensor = DepthCamera(**stored.settings | {"lens": WHOLE_LENSES.pop(stored, stored.lens)}).to(stored.device)
    keys = {name: name for name in sensor.renames()} | keys_of(old)
    settings = {"sensor": sensor, "num_envs": old["num_envs"]} | ({"keys": keys} if keys != sensor.renames() else {})
    _become_with(pipeline, old, settings, stages, old["_miss"])
    lane, clock = pipeline.lanes[0], stored.clock or old["own_clock"]
    for name in clock.held:
        getattr(lane.clock, name).copy_(getattr(clock, name))
    stored.followers.clocks.add(lane.clock)
    _carry_hits(lane.sensor, stored, stages)
    latest = last_reading(lane.sensor, lane.clock) if lacks_frames(pipeline.flows["0"]) else None
    carry_frames(pipeline.flows["0"], stages, lane.clock.frame, latest)


def _become_with(module: Any, old: Old, settings: dict[str, Any], stages: Sequence[Module], miss: float) -> None:
    kind: Any = Pipeline if isinstance(module, Pipeline) else OnRobot

    def having(some: Sequence[Module]) -> dict[str, Any]:
        # An OnRobot had one sensor, whose settings were its own.
        return settings | {"stages": some} if kind is Pipeline else {"feeds": [Feed(**settings)], "stages": [some]}

    try:
        become(module, old, having(stages))
    except TorchrayError:
        become(module, old, having(admitted(stages, miss, lambda some: kind(**having(some)))))


def _carry_hits(source: Sensor, stored: Sensor, stages: Sequence[Module]) -> None:
    for part, old in ((source, stored), (source.rig, stored.rig), (source.reader, stored.reader)):
        for name in part.held:
            held = getattr(old, name)
            if source.shape != stored.shape and name.startswith("last_") and name != "last_pose":
                # A camera with several outputs used to cast the pixels that its crop removes.
                crop = next(stage for stage in stages if isinstance(stage, Crop))
                held = crop.within(held.unflatten(-1, stored.shape[1:])).flatten(-2)
            getattr(part, name).copy_(held)


def open_arena(arena: Arena, old: Old) -> None:
    parts = old["_shapes"] | dict(zip(old["_sensed"], old["pipelines"], strict=True))
    become(arena, old, {"parts": parts, "num_envs": old["num_envs"], "key": old["_out_keys"][0]})
    adopt(arena, old)


def upgrade_transform(transform: Any) -> None:
    """TorchRL's is not imported here, so it asks. It held no leases, and counted steps on its sensors' clocks."""
    if clocks := vars(transform).pop("_clocks", None):
        leases = [producer.lease(transform) for producer in transform.producers]
        specs = [producer.specs for producer in transform.producers]
        vars(transform).update(_leases=leases, _specs=specs, _steps=clocks[0].counter.clone())


def open_on_robot(module: OnRobot, old: Old) -> None:
    stages = [_history(stage) if isinstance(stage, Gone) else stage for stage in old["stages"]]
    shape, crop, limits = old["shape"], old["crop"], {name: old[name] for name in ("least", "most")}
    if crop is not None:
        # The limits were those of the pixels that it keeps.
        margins = crop.left, crop.right, crop.top, crop.bottom
        limits = {name: F.pad(x, margins, mode="replicate") if x.dim() else x for name, x in limits.items()}
        stages.insert(0, crop)
    # The sensor was not kept, but only a depth has a least value for each pixel, and only a height a negative one.
    quantity = "depth" if old["least"].dim() else "height" if old["least"] < 0 else "range"
    axes = ("mount", "point")[-len(shape) :] if quantity == "height" else ("ring", "column")
    settings = {name: old[name] for name in ("shape", "fill", "holes", "flat")} | limits
    settings |= {"quantity": quantity, "axes": IMAGE if len(shape) == 3 else axes}
    _become_with(module, old, settings, stages, old["fill"])
    module.train(old["training"])


def _history(shift: Any) -> History:
    return History((shift.span - 1) // shift.stride + 1, stride=shift.stride, delay=shift.length - shift.span)
