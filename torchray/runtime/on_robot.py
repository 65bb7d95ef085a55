"""A pipeline's stages as a pure function, for a real sensor's readings."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import Module

from torchray.errors import TorchrayError, UnsupportedError
from torchray.module import DeviceModule
from torchray.nn.image import Crop
from torchray.nn.stage import Stage
from torchray.nn.timing import History
from torchray.sensors.sensor import Sensor


class _Shift(Module):
    """A `History` whose frames lie in a stretch of the memory, oldest first. A drawn delay takes its least value."""

    def __init__(self, history: History, start: int) -> None:
        super().__init__()
        self.frame, self.stride = tuple(history.values.shape[1:]), history.stride
        self.span = (history.frames - 1) * history.stride + 1
        self.length = self.span + history.delay[0]
        self.start, self.stop = start, start + (self.length - 1) * history.values.shape[1:].numel()

    def forward(self, x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        earlier = memory[:, self.start : self.stop].reshape(x.shape[0], self.length - 1, *self.frame)
        started = (memory[:, 0] > 0).reshape(-1, *[1] * x.dim())
        frames = torch.cat([torch.where(started, earlier, x[:, None]), x[:, None]], 1)
        return History._arrange(frames[:, : self.span : self.stride]), frames[:, 1:].flatten(1)


class OnRobot(DeviceModule):
    """`observation, memory = module(reading, memory)`, once per frame of the real sensor. Zeros start an episode.

    The reading is float32 in metres, shaped as the simulated sensor's is before any crop. Values that are zero, not
    finite or outside the sensor's range become the simulated sensor's value for a miss.
    """

    def __init__(self, sensor: Sensor, crop: Crop | None, stages: Iterable[Module], holes: float | None) -> None:
        super().__init__()
        if sensor.outputs[0] != sensor._measure:
            raise UnsupportedError(
                f"the stages act on {sensor.outputs[0]!r}; only those on {sensor._measure!r} take real readings"
            )
        self.to(sensor.device)
        self.crop, self.fill, self.flat, self.shape = copy.deepcopy(crop), sensor.fill, sensor.flat, sensor.shape
        if crop is not None:
            self.shape = (1, sensor.shape[1] + crop.top + crop.bottom, sensor.shape[2] + crop.left + crop.right)
        self.holes = holes
        self.least, self.most = sensor._limits()
        self.memory_size = 1  # the first element says that the episode has started
        self.stages = torch.nn.ModuleList()
        for stage in stages:
            if isinstance(stage, History):
                shift = _Shift(stage, self.memory_size)
                self.memory_size = shift.stop
                self.stages.append(shift)
            elif not (isinstance(stage, Stage) and stage._simulated):
                self.stages.append(copy.deepcopy(stage))
        self.eval()

    def example_inputs(self, batch: int = 1) -> tuple[Tensor, Tensor]:
        """A blank reading, and the memory that starts an episode."""
        return self.most.new_zeros(batch, *self.shape), self.most.new_zeros(batch, self.memory_size)

    def forward(self, reading: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        for name, tensor, shape in (("reading", reading, self.shape), ("memory", memory, (self.memory_size,))):
            if tensor.shape[1:] != shape or tensor.dtype != torch.float32:
                raise TorchrayError(
                    f"the {name} must be torch.float32 [batch, {', '.join(map(str, shape))}]; "
                    f"got {tensor.dtype} {list(tensor.shape)}"
                )
        x = reading if self.crop is None else self.crop(reading)
        in_range = (x >= self.least) & (x <= self.most)
        missing = self.fill if self.holes is None else torch.where((x == 0) | x.isnan(), self.holes, self.fill)
        x = torch.where(in_range, x, missing)
        x, kept = x.flatten(1) if self.flat else x, [torch.ones_like(memory[:, :1])]
        for stage in self.stages:
            if isinstance(stage, _Shift):
                x, frames = stage(x, memory)
                kept.append(frames)
            else:
                x = stage(x)
        return x, torch.cat(kept, 1)
