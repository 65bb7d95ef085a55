"""A pipeline's stages as a pure function, for real sensors' readings."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from torchray import checks
from torchray.clock import State, Tick
from torchray.contract.protocols import Spec
from torchray.errors import TorchrayError, UnsupportedError
from torchray.ledger import Dice, Ledger
from torchray.module import tensors_of
from torchray.nn.flow import Flow
from torchray.nn.join import NUMBER
from torchray.nn.timing import Hold
from torchray.pipeline import onnx
from torchray.pipeline.feed import IDENTITY, POSE_SPEC, Feed, Place, pose_of
from torchray.pipeline.joint import Body, Joint, captured
from torchray.settings import Configured

# A float32 counts exactly only so far, so each count takes two.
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
    """`*observations, memory = module(*inputs)`, in the order of `outputs` and `inputs`, or with inputs by name.

    For one sensor that is `observation, memory = module(reading, memory)`. A memory of zeros starts an episode.
    Call it at every control step if it has inputs "fresh", and otherwise once for each frame.
    """

    feeds: Any  # a ModuleList
    flows: Any

    def __init__(
        self,
        *,
        feeds: Sequence[Feed],
        stages: Sequence[Sequence[Module]],
        joined: Sequence[Module] = (),
        bodies: Sequence[tuple[Body, Place]] = (),
        posed: bool = True,
        fresh: bool = False,
        wanted: Sequence[str] = (),
        slow: bool = False,
    ) -> None:
        """`stages` are each sensor's own, and `joined` those from a joining stage on, which follow `bodies`.

        `slow` says that a sensor has a period, and that nobody has said how the module will be called.
        """
        super().__init__()
        self.to(feeds[0].device)
        self.feeds, self.bodies, self.fresh, self.slow = ModuleList(feeds).to(self.device), bodies, fresh, slow
        self.endings = [f"_{at}" * (len(feeds) > 1) for at in range(len(feeds))]
        self.inputs: dict[str, Spec] = {}
        self.flows = ModuleList()
        for feed, own, ending in zip(feeds, stages, self.endings, strict=True):
            specs = feed.inputs | ({"fresh": Spec((), torch.bool)} if fresh else {})
            self.inputs |= {name + ending: spec for name, spec in specs.items()}
            example = feed({name: self._blank(name, spec, 1) for name, spec in feed.inputs.items()})
            number = {NUMBER: example.value.new_zeros(1, dtype=torch.int64)} if joined else {}
            example = example.replace(value=torch.ones_like(example.value), valid=torch.ones_like(example.valid))
            example = example.replace(frame={**example.frame, **number})
            self.flows.append(Flow([*[Hold()] * fresh, *own], example, 1, flat=feed.flat, ends=not joined))
        self.inputs |= {place: POSE_SPEC for _, place in bodies if isinstance(place, str)}
        ends = [flow.end for flow in self.flows]
        self.joint = Joint(joined, ends, [{}] * len(ends), captured(joined), 1, posed=posed) if joined else None
        self._choose(wanted)
        # The steps are counted; and with "fresh", each sensor's frames and the joint ones.
        self._counts = 1 + fresh * (len(feeds) + bool(joined))
        self._digits = 2 if self._held() or joined else 1
        self.memory_size = self._counts * self._digits + sum(tensor.numel() for tensor in self._held())
        self.inputs["memory"] = Spec((self.memory_size,), torch.float32)
        self.eval()
        self._refuse_other_state()

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the first reading, less the batch."""
        return next(iter(self.inputs.values())).shape

    def _choose(self, wanted: Sequence[str]) -> None:
        last = zip(self.flows, self.endings, strict=True) if self.joint is None else [(self.joint.flow, "")]
        self._taken: list[tuple[int, str]] = []
        self.outputs: list[str] = []
        offered: list[str] = []
        for at, (flow, ending) in enumerate(last):
            names = [name for (name,) in flow.specs]
            offered += names
            for name in [name for name in wanted if name in names] if wanted else names[:1]:
                self._taken.append((at, name))
                self.outputs.append(("observation" if name == names[0] else f"observation_{name}") + ending)
        checks.choices("outputs", wanted or offered, dict.fromkeys(offered))
        self.outputs.append("next_memory")

    def _held(self) -> list[Tensor]:
        parts = [*self.flows.modules(), *(() if self.joint is None else self.joint.modules())]
        stores = (
            getattr(part, name)
            for part in parts
            for name in getattr(part, "held", ())
            if name.startswith("last_" if isinstance(part, Hold) else "past_")
        )
        states = (tensor for part in parts if isinstance(part, State) for tensor in (part.before, part.latest))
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

        before, examples = seen(), dict(zip(twin.inputs, twin.example_inputs(), strict=True))
        for feed, ending in zip(twin.feeds, twin.endings, strict=True):
            blank = examples[f"reading{ending}"]
            examples[f"reading{ending}"] = torch.full_like(
                blank, float(feed.most.min()) / 2 + (feed.driver is not None)
            )
        twin(**examples)
        for (part, name), (tensor, _) in seen().items():
            known, values = before.get((part, name), (None, None))
            if known is not tensor or not torch.equal(tensor.nan_to_num(), values.nan_to_num()):
                raise UnsupportedError(
                    f"{type(part).__name__} changes its {name!r} at each step, which an export would not; "
                    "keep it in an nn.State, with tick.recall and tick.keep"
                )

    def stored(self) -> dict[str, Any]:
        """Its state is in the caller's memory, and its weights are in its stages."""
        return {"training": [self.training]}

    def restore(self, stored: Mapping[str, Any]) -> None:
        self.train(stored["training"][0])

    def _blank(self, name: str, spec: Spec, batch: int) -> Tensor:
        if "pose" in name:
            return torch.tensor([IDENTITY] * batch, dtype=torch.float32, device=self.device)
        return torch.full((batch, *spec.shape), spec.dtype == torch.bool, dtype=spec.dtype, device=self.device)

    def example_inputs(self, batch: int = 1) -> tuple[Tensor, ...]:
        """Blank readings, and last the memory that starts an episode."""
        return tuple(self._blank(name, spec, batch) for name, spec in self.inputs.items())

    def save_onnx(
        self,
        path: str | os.PathLike[str],
        policy: onnx.Policy | None = None,
        *,
        inputs: Mapping[str, Any] | None = None,
    ) -> None:
        """As one file, with its `inputs` and `outputs`.

        A `policy` is called with the observations and then with the further `inputs`, of which each is an example.
        Its result is the file's first output, "action"; or, if it is a dict, its entries are.
        """
        if policy is not None and self.slow:
            raise TorchrayError(
                "a policy runs at every control step, and this sensor has a period; use on_robot(fresh=True), "
                "or fresh=False to call the file once for each frame"
            )
        onnx.save(self, checks.path(path), policy, inputs)

    def _named(self, tensors: Sequence[Tensor], named: Mapping[str, Tensor]) -> dict[str, Tensor]:
        given = dict(zip(self.inputs, tensors, strict=False)) | dict(named)
        if len(tensors) + len(named) != len(self.inputs) or set(given) != set(self.inputs):
            found = ", ".join([f"{len(tensors)} by position", *named])
            raise TorchrayError(f"expected the inputs {', '.join(self.inputs)}; got {found}")
        for name, (shape, dtype) in self.inputs.items():
            x = given[name]
            if not isinstance(x, Tensor) or not x.dim() or x.shape[1:] != shape or x.dtype != dtype:
                found = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
                hint = ". For a camera's own image, use on_robot(image=, scale=)" * ("uint16" in found)
                sizes = ", ".join(map(str, ("batch", *shape)))
                raise TorchrayError(
                    f"the {name} must be {dtype} [{sizes}]; got {found}{hint * (dtype != torch.uint16)}"
                )
        if any(x.shape[0] != given["memory"].shape[0] for x in given.values()):
            raise TorchrayError(f"the inputs' batches differ: { ({name: len(x) for name, x in given.items()}) }")
        return given

    def forward(self, *tensors: Tensor, **named: Tensor) -> tuple[Tensor, ...]:
        given = self._named(tensors, named)
        memory, columns = given["memory"], self._counts * self._digits
        digits = memory[:, :columns].long().unbind(1)
        counts = list(digits)
        if self._digits > 1:
            counts = [low + LOW_DIGIT * high for low, high in zip(digits[::2], digits[1::2], strict=True)]
        ledger, step = _Memory(self._held(), memory[:, columns:]), counts[0]
        reset, every, after = step == 0, step >= 0, [step + 1]
        poses = {body: pose_of(place, given, memory) for body, place in self.bodies}

        def next_tick(new: Tensor) -> Tick:
            if self.fresh:
                after.append(counts[len(after)] + new.long())
            return Tick(reset, new, new, after[-1] - 1, every, step, Dice(ledger, step, None), ledger, None, poses)

        results, arrived = [], reset
        for feed, flow, ending in zip(self.feeds, self.flows, self.endings, strict=True):
            tick = next_tick(given[f"fresh{ending}"] | reset if self.fresh else every)
            reading = feed({name: given[name + ending] for name in feed.inputs})
            number = {} if self.joint is None else {NUMBER: tick.frame % LOW_DIGIT}
            results.append(flow(reading.replace(frame={**reading.frame, **number}, tick=tick)))
            arrived = arrived | tick.advance
        if self.joint is not None:
            tick = next_tick(arrived if self.joint.stage.follows is None else every)
            results = [self.joint([result[()] for result in results], tick)]
        if self._digits > 1:
            after = [digit for count in after for digit in (count % LOW_DIGIT, count // LOW_DIGIT)]
        kept = [part.reshape(len(step), -1).float() for part in (*after, *ledger.after)]
        return (*(results[at][name,] for at, name in self._taken), torch.cat(kept, 1))
