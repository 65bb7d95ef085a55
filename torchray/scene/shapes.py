"""Height fields, meshes and flexes whose heights or vertices change."""

import numpy as np
import torch
from torch import Tensor

from torchray import limits, rotations
from torchray.module import DeviceModule
from torchray.rows import write_rows
from torchray.scene.surfaces import HeightField, Mesh, Rope
from torchray_kernels import build, layout


class Shape(DeviceModule):
    """One surface's numbers, with one row for all environments or a row for each.

    `index` is its row of the bank. A rope has none, being a capsule for each edge.
    """

    def __init__(self, surface: HeightField | Mesh | Rope, index: int, copies: int) -> None:
        super().__init__()
        self.surface, self.index, self.template = surface, index, None
        if isinstance(surface, HeightField):
            rest, self.template = surface._heights, build.field_template(surface._heights.shape, surface._extent)
        elif isinstance(surface, Mesh):
            rest, self.template = surface._vertices, build.mesh_template(surface._vertices, surface._faces)
        else:
            rest, self.edges = surface.vertices, self.own(torch.from_numpy(surface.edges).long())
        if self.template is not None:
            parts = (self.own(torch.from_numpy(part)) for part in self.template[2:])
            self.sources, self.levels, self.terms, self.weights = parts
        self.size = tuple(rest.shape)
        self.check_room(copies)
        self.values = self.own(self._values(torch.from_numpy(rest)[None]).expand(copies, -1))

    @property
    def lines(self) -> int:
        """That one copy takes in the pool."""
        return 0 if self.template is None else len(self.template.lines)

    @property
    def numbers(self) -> Tensor:
        return torch.unflatten(self.values[:, : int(np.prod(self.size))], 1, self.size)

    def check_room(self, copies: int) -> None:
        limits.check("the scene", copies * 4 * layout.LINE * self.lines, "bytes of surfaces")

    def spread(self, copies: int) -> None:
        self.check_room(copies)
        self.values = self.own(self.values.expand(copies, -1))

    def write(self, rows: Tensor, numbers: Tensor) -> None:
        write_rows(self.values, rows, self._values(numbers))

    def _values(self, numbers: Tensor) -> Tensor:
        """As its template reads them."""
        flat = numbers.flatten(1)
        if isinstance(self.surface, HeightField):
            floor = flat.amin(1, keepdim=True).clamp(max=0)
            flat = torch.cat([flat, floor, floor - self.surface.base], 1)
        if self.template is None or not len(self.terms):
            return flat
        # In float64, since a corner near the origin is a small sum of large terms.
        a, b, c = (flat[:, self.terms.to(flat.device)] * self.weights.to(flat.device)).unbind(2)
        return torch.cat([flat, (a + b + c).float()], 1)

    def copies_at(self, first_line: int) -> Tensor:
        """Its lines, for `refit_surface` to fill in."""
        assert self.template is not None
        lines, shifts = (torch.from_numpy(part).to(self.device) for part in self.template[:2])
        starts = first_line + self.lines * torch.arange(len(self.values), dtype=torch.int32, device=self.device)
        return (shifts * starts[:, None, None]).add_(lines).flatten(0, 1)

    def boxes(self, rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Half extents and centres [rows, 6], and whether each row's numbers are usable."""
        count = int(np.prod(self.size))
        values = self.values[rows]
        if isinstance(self.surface, HeightField):
            across = (torch.full_like(values[:, 0], half) for half in self.surface.half_size)
            high = torch.stack([*across, values.amax(1)], 1)
            low = torch.cat([-high[:, :2], values[:, count + 1, None]], 1)
        else:
            # The extremes of a middle axis are slow to find on the CPU.
            low, high = values[:, :count].unflatten(1, self.size).mT.contiguous().aminmax(dim=2)
        usable = ((low >= -2 * layout.MAX_LENGTH) & (high <= layout.MAX_LENGTH)).all(1)
        return torch.cat([high - low, high + low], 1) / 2, usable

    def capsules(self, rows: Tensor | slice) -> Tensor:
        """A rope's sizes, positions and quaternions, [rows, edges, 10]."""
        assert isinstance(self.surface, Rope)
        start, end = self.numbers[rows][:, self.edges].unbind(2)
        x, y, z = (end - start).unbind(-1)
        length, zero = (x * x + y * y + z * z).sqrt(), torch.zeros_like(x)
        # Half way from z to the edge or, if that points down, to its opposite.
        up = torch.where(z < 0, -1, 1)
        quat = rotations.normalise(torch.stack([(length + z * up).clamp(min=1e-12), -y * up, x * up, zero], -1))
        return torch.cat([torch.stack([zero + self.surface.radius, length / 2, zero], -1), (start + end) / 2, quat], -1)
