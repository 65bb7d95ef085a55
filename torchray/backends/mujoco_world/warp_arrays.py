"""MuJoCo Warp's arrays, watched on their device."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchray.backends.mujoco_world.baseline import IN_WORLD, Baseline, Sampler
from torchray.backends.mujoco_world.fields import ASSETS
from torchray.backends.mujoco_world.follower import Follower
from torchray.extras import optional
from torchray.scene.selection import Names

# Frameworks randomise at start-up and at the first reset, so these calls wait for the device.
WAITED_CALLS = 4
# An array of this many numbers is compared only when it is known to have been written, and else once in so many calls.
LARGE, AUDIT = 2**20, 64


class _Report(NamedTuple):
    """Spans on their way to the host."""

    shapes: dict[str, torch.Size]
    numbers: Tensor
    arrived: Any  # an event, on a GPU
    why_late: str


class WarpWatcher:
    """On the CPU it `waits` for each comparison. On a GPU it reads one when it has arrived, some calls later.

    `writes` may count the writes to a field, or give None where it cannot.
    """

    def __init__(self, baseline: Baseline, mj_model: Any, model: Any, data: Any, hints: Names) -> None:
        self._baseline, self._model, self._data = baseline, model, data
        self._views: dict[str, tuple[Any, Tensor]] = {}
        self._calls, self._patience = 0, WAITED_CALLS
        self._reports: deque[_Report] = deque()
        self._counted: dict[str, Any] = {}
        self._expected: Any = None
        self._heights: dict[int, Tensor] = {}
        self.writes: Callable[[str], Any] = lambda name: None
        device = self.view("xpos").device
        self.waits = device.type == "cpu"

        def send(values: Any) -> Tensor:
            with torch.inference_mode(False):
                return torch.tensor(values.astype(np.float32) if values.dtype.kind == "f" else values, device=device)

        self._first = {name: send(getattr(mj_model, name)) for name in ASSETS}
        self._samplers = {
            name: Sampler(getattr(mj_model, f"{name}adr"), getattr(mj_model, f"{name}num"), send)
            for name in ("mesh_vert", "mesh_face")
        }
        self._field_starts = mj_model.hfield_adr.tolist()
        self._field_ends = send(mj_model.hfield_adr.astype(int) + mj_model.hfield_nrow * mj_model.hfield_ncol - 1)
        for name in [name for name in baseline.ids if not hasattr(model, name) and not hasattr(data, name)]:
            del baseline.ids[name]
        self.follower = Follower(baseline, self.read, data.nworld, hints)
        self.follower.write(self.read)

    def view(self, name: str) -> Tensor:
        """Frameworks replace an array to give it a row per world, and are about to fill it."""
        array = getattr(self._model if hasattr(self._model, name) else self._data, name)
        if name not in self._views or self._views[name][0] is not array:
            if name in self._views:
                self._patience = WAITED_CALLS
                self._counted.pop(name, None)
            with torch.inference_mode(False):
                self._views[name] = array, optional("warp").to_torch(array, requires_grad=False)
        return self._views[name][1]

    def read(self, name: str) -> Tensor:
        if name in ASSETS:
            return self._edited(name).view(1, -1, 1)
        return self.view(IN_WORLD.get(name, name)).view(-1, *self._baseline.values[name].shape)

    def _edited(self, name: str) -> Tensor:
        now, first = self.view(name), self._first[name]
        if name in self._samplers:
            rows = self._samplers[name].rows(self._calls)
            edited: Tensor = (now[rows] != first[rows]).flatten(1).any(1)
            return edited
        sizes = self.view("hfield_size") != self._first["hfield_size"]
        if name == "hfield_size":
            return sizes[:, :2].any(1) | sizes[:, 3]
        if now.is_cpu and torch.equal(now, first):
            return sizes[:, 2]
        so_far = (now != first).cumsum(0, dtype=torch.int32)[self._field_ends]
        return sizes[:, 2] | (so_far.diff(prepend=so_far.new_zeros(1)) > 0)

    def update(self) -> None:
        """Kinematics must be current."""
        follower, names, self._calls = self.follower, self._baseline.ids, self._calls + 1
        counts = {name: self._count(name) for name in names}
        due = [name for name, count in counts.items() if count is None or count != self._counted.get(name)]
        waits, self._patience = self.waits or self._patience > 0, self._patience - 1
        if not self.waits:
            self._expect()
        while self._reports and (waits or self._reports[0].arrived is None or self._reports[0].arrived.query()):
            self._receive(self._reports.popleft())
        if waits:
            follower.look(self.read, due)
        elif due:
            self._send(self._baseline.spans(self.read, due), "the backend does not wait for the GPU")
        self._counted = counts
        if self._calls % AUDIT == 0 and (others := [name for name in names if name not in due]):
            self._send(self._baseline.spans(self.read, others), "the write did not go through the framework's tensor")
        follower.check()
        follower.write(self.read)
        for field in follower.followed["hfield"].tolist():
            self._write_heights(field)
        if follower.variables.deformed:
            follower.write_flexes(self.view("flexvert_xpos"))

    def _count(self, name: str) -> Any:
        large = self.view(IN_WORLD.get(name, name)).numel() >= LARGE
        return self.writes(name) if large and name not in IN_WORLD and name not in ASSETS else None

    def _expect(self) -> None:
        worlds = self._data.nworld
        names = [
            name
            for name in self._baseline.ids
            if name not in ASSETS and self.view(name).numel() >= min(worlds, 2) * self._baseline.values[name].size
        ]
        expected = names, {frame for world in self.follower.variables.worlds for frame in world.frames_read}
        if expected != self._expected:
            self.follower.expect(names)
            self._expected = expected

    def _send(self, spans: Mapping[str, Tensor], why_late: str) -> None:
        numbers = torch.cat([span.flatten().float() for span in spans.values()])
        # Without blocking, torch copies into pinned memory.
        landing, arrived = numbers.to("cpu", non_blocking=True), torch.cuda.Event() if numbers.is_cuda else None
        if arrived is not None:
            arrived.record(torch.cuda.current_stream(numbers.device))
        self._reports.append(_Report({name: span.shape for name, span in spans.items()}, landing, arrived, why_late))

    def _receive(self, report: _Report) -> None:
        if report.arrived is not None:
            report.arrived.synchronize()
        parts = np.split(report.numbers.numpy(), np.cumsum([shape.numel() for shape in report.shapes.values()])[:-1])
        spans = {name: part.reshape(shape) for (name, shape), part in zip(report.shapes.items(), parts, strict=True)}
        self.follower.notice(spans, report.why_late)

    def _write_heights(self, field: int) -> None:
        shape = self._baseline.description.fields[field]._heights.shape
        data = self.view("hfield_data")[self._field_starts[field] :][: shape[0] * shape[1]]
        heights = data.view(shape) * self.view("hfield_size")[field, 2]
        if not (heights.is_cpu and field in self._heights and torch.equal(heights, self._heights[field])):
            self.follower.write_heights(field, None, heights)
            self._heights[field] = heights
