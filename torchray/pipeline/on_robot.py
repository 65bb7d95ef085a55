"""A pipeline's stages as a pure function, for a real sensor's readings."""

import copy
import math
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchray import checks
from torchray.clock import State, Tick
from torchray.errors import TorchrayError, UnsupportedError
from torchray.ledger import Dice, Ledger
from torchray.module import tensors_of
from torchray.nn.flow import Flow, is_simulated
from torchray.nn.noise import Noise
from torchray.reading import Description, Reading
from torchray.sensors.sensor import Sensor
from torchray.settings import Configured

# A float32 counts exactly only so far, so the number of the frame takes two.
LOW_DIGIT = 2**20


class _Memory(Ledger):
    """Keeps the stages' state in the columns of one float32 tensor, and writes nothing in place."""

    simulated = False

    def __init__(self, held: Sequence[Tensor], memory: Tensor) -> None:
        super().__init__()
        sizes = [tensor.numel() for tensor in held]
        self._held, columns = held, memory.split(sizes, 1) if held else ()
        self._before: list[Tensor] = [
            part.reshape(len(part), *like.shape[1:]).to(like.dtype) for part, like in zip(columns, held, strict=True)
        ]
        self.after = list(self._before)

    def _index(self, held: Tensor) -> int:
        return [index for index, own in enumerate(self._held) if own is held][0]  # noqa: RUF015

    def read(self, held: Tensor) -> Tensor:
        return self._before[self._index(held)]

    def put(self, held: Tensor, value: Tensor) -> None:
        self.after[self._index(held)] = value

    def exchange(self, store: Tensor, slot: Tensor, value: Tensor, wanted: Tensor, into: Tensor | None) -> Tensor:
        # As floats, because ONNX Runtime cannot choose between bools.
        slots, past = store.shape[1], self.read(store).float()
        written = torch.arange(slots, device=slot.device) == slot[:, None]
        past = torch.where(written.reshape(*written.shape, *[1] * (value.dim() - 1)), value[:, None].float(), past)
        self.put(store, past)
        rows = slots * torch.arange(len(slot), device=slot.device)[:, None] + wanted
        return past.flatten(0, 1).index_select(0, rows.flatten()).reshape(*rows.shape, *value.shape[1:]).to(store.dtype)

    def draw(self, held: Tensor, rows: Tensor | None) -> Tensor:
        raise UnsupportedError("a stage draws random numbers on the robot; mark it with simulated = True")


class OnRobot(Configured):
    """`observation, memory = module(reading, memory)`, once per frame of the real sensor. Zeros start an episode.

    The reading is float32 in metres, shaped as the simulated sensor's is before any crop. Values that are zero, not
    finite or outside the sensor's range become the simulated sensor's value for a miss.
    """

    def __init__(
        self,
        *,
        quantity: str,
        axes: Sequence[str],
        shape: Sequence[int],
        fill: float,
        least: Tensor,
        most: Tensor,
        holes: float | None,
        flat: bool,
        stages: Sequence[Module],
    ) -> None:
        super().__init__()
        self.to(most.device)
        self.shape, self.fill, self.holes, self.least, self.most = tuple(shape), fill, holes, least, most
        self.description = Description(
            quantity, "m", tuple(axes), self.shape, fill, outputs=(quantity,), reach=float(most.max()), fill=fill
        )
        blank = most.new_ones(1, *shape)
        self.flow = Flow(stages, Reading(blank, blank.bool(), self.description, {}, {}), 1, flat=flat)
        self._digits = 2 if self._held() else 1
        self.memory_size = self._digits + sum(tensor.numel() for tensor in self._held())
        self.eval()
        self._refuse_other_state()

    def _held(self) -> list[Tensor]:
        stores = (
            getattr(part, name)
            for part in self.flow.modules()
            for name in getattr(part, "held", ())
            if name.startswith("past_")
        )
        states = (
            tensor for part in self.flow.modules() if isinstance(part, State) for tensor in (part.before, part.latest)
        )
        return [*stores, *states]

    @torch.no_grad()
    def _refuse_other_state(self) -> None:
        """State that is not in the memory would be frozen into an export."""
        twin = copy.deepcopy(self)

        def seen() -> dict[tuple[Module, str], Any]:
            tensors = (
                (part, name, x)
                for part in twin.modules()
                for name, x in (tensors_of(part) | dict(part.named_buffers(recurse=False))).items()
            )
            return {(part, name): (x, x.clone()) for part, name, x in tensors}

        before, (reading, memory) = seen(), twin.example_inputs()
        twin(reading + twin.most / 2, memory)
        for (part, name), (tensor, _) in seen().items():
            known, values = before.get((part, name), (None, None))
            if known is not tensor or not torch.equal(tensor.nan_to_num(), values.nan_to_num()):
                raise UnsupportedError(
                    f"{type(part).__name__} changes its {name!r} at each step, which an export would not; "
                    "keep it in an nn.State, with tick.recall and tick.keep"
                )

    def example_inputs(self, batch: int = 1) -> tuple[Tensor, Tensor]:
        """A blank reading, and the memory that starts an episode."""
        return self.most.new_zeros(batch, *self.shape), self.most.new_zeros(batch, self.memory_size)

    def save_onnx(self, path: str | os.PathLike[str]) -> None:
        """As one file, with the inputs "reading" and "memory", and the outputs "observation" and "next_memory"."""
        names = ["observation", "next_memory"]
        torch.onnx.export(
            self, self.example_inputs(), checks.path(path), output_names=names, external_data=False, verbose=False
        )

    def forward(self, reading: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        for name, tensor, shape in (("reading", reading, self.shape), ("memory", memory, (self.memory_size,))):
            if tensor.shape[1:] != shape or tensor.dtype != torch.float32:
                raise TorchrayError(
                    f"the {name} must be torch.float32 [batch, {', '.join(map(str, shape))}]; "
                    f"got {tensor.dtype} {list(tensor.shape)}"
                )
        valid = (reading >= self.least) & (reading <= self.most)
        hole = (reading == 0) | reading.isnan()
        value = torch.where(
            valid, reading, self.fill if self.holes is None else torch.where(hole, self.holes, self.fill)
        )
        frame = memory[:, 0].long() + (LOW_DIGIT * memory[:, 1].long() if self._digits > 1 else 0)
        ledger, every = _Memory(self._held(), memory[:, self._digits :]), frame >= 0
        tick = Tick(frame == 0, every, every, frame, every, frame, Dice(ledger, frame, None), ledger)
        outputs = self.flow(Reading(value, valid, self.description, {}, {}, tick))
        digits = [(frame + 1) % LOW_DIGIT, (frame + 1) // LOW_DIGIT] if self._digits > 1 else [frame + 1]
        kept = [part.reshape(len(frame), -1).float() for part in (*digits, *ledger.after)]
        return outputs[self.description.quantity,], torch.cat(kept, 1)


def for_robot(sensor: Sensor, stages: Sequence[Module], holes: float | None) -> OnRobot:
    described, holes = sensor.description, checks.fill(holes)
    if described.outputs[0] != described.quantity:
        raise UnsupportedError(
            f"the stages act on {described.outputs[0]!r}; only those on {described.quantity!r} take real readings"
        )
    _check_holes(sensor, stages, holes)
    (least, most), kept = sensor.limits(), [copy.deepcopy(stage) for stage in stages if not is_simulated(stage)]
    kind = {name: getattr(described, name) for name in ("quantity", "axes", "shape", "fill")}
    return OnRobot(**kind, least=least, most=most, holes=holes, flat=sensor.flat, stages=kept)


def _check_holes(sensor: Sensor, stages: Sequence[Module], holes: float | None) -> None:
    """A real reading's holes must be able to read what lost returns did in training."""
    source = sensor.source()
    source.prepare(spoilt=True, posed=True, needs=[name for stage in stages for name in getattr(stage, "needs", ())])
    flow = Flow(copy.deepcopy(stages), source.blank(), 1, flat=sensor.flat)
    for stage, given in zip(flow.stages.values(), flow.descriptions, strict=False):
        noise = getattr(stage, "module", stage)
        if not isinstance(noise, Noise) or noise.fill is None or _same(noise.fill, given.miss):
            continue
        if given.unit != "m":
            raise TorchrayError(
                f"in training, {type(noise).__name__} writes fill={noise.fill:g} after the reading has been rescaled, "
                "which no real hole would become; put it before Normalize, with its fill in metres"
            )
        if holes is None:
            raise TorchrayError(
                f"in training, misses read {sensor.fill} and lost returns {noise.fill}; "
                "say what a real reading's holes should read, in metres, with on_robot(holes=...)"
            )


def _same(value: float, other: float | None) -> bool:
    return other is not None and (value == other or (math.isnan(value) and math.isnan(other)))
