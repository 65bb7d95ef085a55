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
from torchray.ledger import Dice
from torchray.module import tensors_of
from torchray.nn.flow import Flow
from torchray.nn.foreign import Foreign
from torchray.nn.stage import Stage
from torchray.nn.timing import Hold
from torchray.pipeline import onnx
from torchray.pipeline.feed import IDENTITY, POSE_SPEC, Feed, Place, pose_of
from torchray.pipeline.joint import Body, Joint, captured
from torchray.pipeline.memory import Memory, columns
from torchray.pipeline.snapshot import SNAPSHOTS
from torchray.settings import Configured, is_ours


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
            frame = self.constant([0]).long() if joined else None
            example = feed({name: self._blank(name, spec, 1) for name, spec in feed.inputs.items()}, frame)
            example = example.replace(value=torch.ones_like(example.value), valid=torch.ones_like(example.valid))
            self.flows.append(Flow([*[Hold()] * fresh, *own], example, 1, fresh, "join" if joined else "outputs"))
        self.joint, self._last = None, list(enumerate(self.endings))
        if joined:
            ends, self._last = [flow.end for flow in self.flows], [(len(feeds), "")]
            self.joint = Joint(joined, ends, [{}] * len(ends), captured(joined), 1, posed=posed)
            self.flows.append(Flow(self.joint.stages, self.joint.blank(), 1, holds=True))
            self.inputs |= {place: POSE_SPEC for _, place in bodies if isinstance(place, str)}
        self._choose(wanted)
        # The steps are counted; and with "fresh", each flow's frames. Without state, it need not count far.
        dtype = torch.int64 if self._held() or joined else torch.int32
        self.counts = self.hold("counts", (1, 1 + fresh * len(self.flows)), dtype)
        self.memory_size = sum(map(columns, self._held()))
        self.inputs["memory"] = Spec((self.memory_size,), torch.float32)
        self.eval()
        if any(
            isinstance(part, Foreign) or not is_ours(type(part)) for part in self.modules() if isinstance(part, Stage)
        ):
            self._refuse_other_state()

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the first reading, less the batch."""
        return next(iter(self.inputs.values())).shape

    def _choose(self, wanted: Sequence[str]) -> None:
        offered = {name: None for at, _ in self._last for name in self.flows[at].specs}
        checks.choices("outputs", wanted or offered, offered)
        self._taken, self.outputs = list[tuple[int, str]](), list[str]()
        for at, ending in self._last:
            first = next(iter(self.flows[at].specs))
            for name in (name for name in wanted or [first] if name in self.flows[at].specs):
                self._taken.append((at, name))
                self.outputs.append(("observation" if name == first else f"observation_{name}") + ending)
        self.outputs.append("next_memory")

    def _held(self) -> list[Tensor]:
        states = (part for part in self.modules() if isinstance(part, OnRobot | State))
        stages = (part for part in self.modules() if isinstance(part, Stage) and part.stores_frames)
        stores = [getattr(part, name) for part in stages for name in part.held if name.startswith(("past_", "last_"))]
        return [*(getattr(part, name) for part in states for name in part.held), *stores]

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
        if self in SNAPSHOTS:
            SNAPSHOTS[self].check()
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
        ledger = Memory(self._held(), given["memory"])
        step, *frames = ledger.read(self.counts).long().unbind(1)
        reset, every, counts = step == 0, step >= 0, [step + 1]
        poses = {body: pose_of(place, given, step) for body, place in self.bodies}

        def next_tick(new: Tensor) -> Tick:
            if self.fresh:
                counts.append(frames[len(counts) - 1] + new.long())
            return Tick(reset, new, new, counts[-1] - 1, every, step, Dice(ledger, step, None), ledger, None, poses)

        readings, arrived = [], reset
        for feed, ending in zip(self.feeds, self.endings, strict=True):
            tick = next_tick(given[f"fresh{ending}"] | reset if self.fresh else every)
            own = {name: given[name + ending] for name in feed.inputs}
            readings.append(feed(own, None if self.joint is None else tick.frame).replace(tick=tick))
            arrived = arrived | tick.advance
        if self.joint is not None:
            tick = next_tick(arrived if self.joint.stage.follows is None else every)
            readings.append(self.joint([self.flows[at](reading) for at, reading in enumerate(readings)], tick))
        outputs = {at: self.flows[at].outputs(readings[at]) for at, _ in self._last}
        ledger.put(self.counts, torch.stack(counts, 1))
        return (*(outputs[at][name] for at, name in self._taken), ledger.packed())
