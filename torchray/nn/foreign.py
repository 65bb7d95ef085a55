"""Users' stages and plain modules, which are tried out at construction to learn what they do to a reading."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchray.clock import Tick
from torchray.errors import TorchrayError
from torchray.module import by_row, tensors_of
from torchray.nn import cloud
from torchray.nn.stage import Stage, is_simulated, need_whole
from torchray.nn.study import SEEDS, Found, is_identity, study
from torchray.nn.trials import Draws, copied, first_tick, read_twice, reads_due, rehearse, seed_all, trial, varied
from torchray.reading import IMAGE, Description, Reading, axes_of


class Foreign(Stage):
    """Makes the mask, the other outputs and the description follow whatever its module does to the value."""

    def __init__(self, module: Module) -> None:
        super().__init__()
        self.module = module.unbound() if isinstance(module, Stage) else module
        self.is_stage = isinstance(module, Stage)
        self.sources: Tensor | None = None  # of each element of the result, if it moves them
        self.mixes = self.rescales = self.draws = self.gives_cloud = False

    def examine(self, example: Reading) -> Description:
        """In place of `bind`."""
        given = example.description
        declared = self.module.bind(given) if isinstance(self.module, Stage) else None
        if self.is_stage and not isinstance(declared, Description):
            raise TorchrayError(f"{type(self.module).__name__}.bind must return a description, such as the one it got")
        example = self._taken(example.replace(valid=torch.ones_like(example.valid)))
        described, bare = example.description, _Bare(self.to(example.value.device).module)
        draws, run = rehearse(bare, example), trial(bare, example)
        self.draws = draws.always
        self.unsteady = self._reads_due(bare, example) or draws.always or draws.training
        if given.is_cloud and declared is not None and self._keeps_cloud(run, example, declared):
            self.gives_cloud = True
            return declared
        described = described._replace(sources=0)
        declared = declared if declared is None or declared is given else declared._replace(sources=0)

        found = self._study(bare, example, described, draws)
        stays = not found.shuffles if found.sources is None else is_identity(found.sources)
        in_place = stays and found.shape == example.value.shape[1:]
        # A stage that keeps the shape answers for its own mask, and one that shuffles has been seen to move it.
        self.mixes = found.sources is None and not (self.is_stage and (in_place or found.shuffles))
        if not in_place and not self.mixes:
            need_whole(self.module, described)
            self.sources = None if found.sources is None else self.own(found.sources)
        described = described if in_place else described.replace(optics=None)
        if declared is not None and declared is not given:
            declared = declared if in_place else declared.replace(optics=None)
            self.rescales = declared.unit != given.unit
            return declared.settle() if self.mixes else declared
        if is_simulated(self.module):
            found = found._replace(miss=described.miss, keeps_unit=True)
        elif list(self.module.parameters()):
            # What it makes of metres and of a miss changes as it learns.
            found = found._replace(miss=None, keeps_unit=False)
        self.rescales = not found.keeps_unit
        if len(found.shape) != len(described.axes):
            described = described.settle().replace(axes=axes_of(found.shape))
            self.mixes |= len(described.outputs) > 1
        described = described.settle() if self.mixes else described
        self.gives_cloud = given.is_cloud and in_place and found.keeps_unit and not self.mixes
        if self.gives_cloud:
            return given
        return described.replace(unit=described.unit if found.keeps_unit else None, miss=found.miss)

    def _study(self, bare: Stage, example: Reading, described: Description, draws: Draws) -> Found:
        def kept_values(run: Callable[[Reading], Reading], value: Tensor) -> Tensor:
            """What it loses says nothing of what it does to the rest."""
            result = run(example.replace(value=value))
            in_place = result.valid.shape == result.value.shape == value.shape
            return torch.where(result.valid, result.value, value) if in_place else result.value

        def in_mode(training: bool, draws: bool) -> Found:
            return study(partial(kept_values, trial(bare, example, training)), example.value, described, draws)

        found = in_mode(False, draws.always or draws.by_tick)
        # An augmentation moves elements only in training. A batch norm may then refuse a single environment.
        with suppress(ValueError, TorchrayError):
            if found.sources is not None:
                other = in_mode(True, draws.training or draws.by_tick)
                if other.shuffles or (other.sources is not None and not torch.equal(other.sources, found.sources)):
                    found = found._replace(sources=None, shuffles=True)
        if found.shuffles and self.is_stage:
            self._check_moved(bare, example)
        return found

    def _reads_due(self, bare: Stage, example: Reading) -> bool:
        if not isinstance(self.module, Stage) or self.module.stores_frames:
            return False
        if not self.draws:
            read_twice(bare, example)
        twin = copied(self.module)
        twin.allocate(1, example)
        return reads_due(lambda tick: twin.step(_copy_of(example), tick), self.device)

    def _check_moved(self, bare: Stage, example: Reading) -> None:
        """No fixed table can make the rest of a reading follow a value that moves at random."""
        twin, others = copied(bare, training=True), len(example.description.outputs) > 1
        for seed in range(SEEDS):
            seed_all(seed, self.device)
            twin.allocate(1, example)
            result = twin.step(given := _copy_of(example), first_tick(self.device))
            if result.valid is not given.valid and not (others and result.pixels is given.pixels):
                return
        raise TorchrayError(
            f"{type(self.module).__name__} moves the value's elements at random, and not the mask and the other "
            "outputs; move all together, with reading.map"
        )

    def _keeps_cloud(self, run: Callable[[Reading], Reading], example: Reading, declared: Description) -> bool:
        """Refuses a stage that moves a cloud's points and leaves their outputs behind."""
        numbers = torch.arange(example.value.shape[1], dtype=torch.int32, device=example.value.device)[None]
        points = varied(example.value, example.description).float()
        result = run(example.replace(value=points, frame={**example.frame, cloud.SOURCE: numbers}))
        if not declared.is_cloud or result.value.shape != (*result.valid.shape, 3) or result.valid.dim() != 2:
            return False
        sources, x = result.frame.get(cloud.SOURCE), result.value[..., 0]
        follows = sources is not None and sources.shape == result.valid.shape
        if follows:
            strays = result.valid & torch.isin(x, points[..., 0]) & (x != points[0, sources.long(), 0])  # type: ignore[union-attr]
            follows = bool(strays.sum() <= result.valid.sum() / 4)
        if not follows:
            raise TorchrayError(
                f"{type(self.module).__name__} moves a cloud's points and not their labels and sensors; "
                "move all together, with reading.map"
            )
        return True

    def allocate(self, envs: int, example: Reading) -> None:
        if isinstance(self.module, Stage):
            self.module.allocate(envs, example)
            self.module.held = tuple(name for name in tensors_of(self.module) if name != "_anchor")

    def _taken(self, reading: Reading) -> Reading:
        """A plain module is given the first output."""
        is_first = reading.description.outputs[0] == reading.description.quantity
        return reading if self.is_stage or is_first else reading.settle()

    def step(self, reading: Reading, tick: Tick) -> Reading:
        reading = self._taken(reading)
        given = _copy_of(reading) if self.is_stage else reading.replace(value=reading.value.clone())
        # The metres that the other outputs are made from then move with those.
        given = reading.rescaled(given.value).replace(valid=given.valid) if self.rescales else given
        result = _call(self.module, given, tick)
        if self.gives_cloud:
            return cloud.keep(result, result.valid)
        value, valid, has_mask = result.value, result.valid, result.valid is not given.valid
        if self.sources is not None:
            valid = valid if has_mask else self._moved(_spread(reading))
            if result.pixels is given.pixels:
                result = result.replace(
                    pixels={name: reading.each_axis(self._moved, x) for name, x in given.pixels.items()}
                )
        elif self.mixes and not has_mask:
            valid = _any_return(reading, value)
        if self.mixes:
            return reading.settle().replace(value=value, valid=valid)
        return result.replace(valid=valid)

    def _moved(self, x: Tensor) -> Tensor:
        sources: Any = self.sources
        return x.flatten(1).index_select(1, sources.flatten()).reshape(x.shape[0], *sources.shape)


class _Bare(Stage):
    """A module with nothing done for it."""

    def __init__(self, module: Module) -> None:
        super().__init__()
        self.module = module

    def allocate(self, envs: int, example: Reading) -> None:
        if isinstance(self.module, Stage):
            self.module.allocate(envs, example)

    def step(self, reading: Reading, tick: Tick) -> Reading:
        return _call(self.module, reading, tick)


def _copy_of(reading: Reading) -> Reading:
    """A module may work in place, and another branch may read the same tensors."""
    return reading.replace(value=reading.value.clone(), valid=reading.valid.clone())


def _call(module: Module, reading: Reading, tick: Tick) -> Reading:
    name = type(module).__name__
    if isinstance(module, Stage):
        result = module.step(reading, tick if module.stores_frames else tick.replayed())
        if not isinstance(result, Reading):
            raise TorchrayError(f"{name}.step must return a reading, such as reading.replace(value=...)")
        found = result.valid.dtype, list(result.valid.shape)
        of_points = reading.description.is_cloud and result.value.shape == (*result.valid.shape, 3)
        wanted = torch.bool, list(result.value.shape[: -1 if of_points else None])
        if result.valid is not reading.valid and found != wanted:
            raise TorchrayError(
                f"{name}'s mask must be torch.bool {list(result.value.shape)}, as its value is; got {found}"
            )
    else:
        result = reading.replace(value=module(reading.value))
    if not isinstance(result.value, Tensor) or result.value.shape[:1] != reading.value.shape[:1]:
        raise TorchrayError(
            f"the stage {name} must return one tensor, with a row for each environment that it is given"
        )
    return result


def _spread(reading: Reading) -> Tensor:
    """The mask, for each coordinate too if the value is a vector."""
    valid, value, axes = reading.valid, reading.value, reading.description.axes
    if valid.shape == value.shape:
        return valid
    if axes == IMAGE or axes[-1] == "xyz":
        return valid.repeat_interleave(3, 1 if axes == IMAGE else -1).reshape(value.shape)
    return _any_return(reading, value)


def _any_return(reading: Reading, like: Tensor) -> Tensor:
    """Where it is unknown which elements a result is made of, its mask can only say whether there was any return."""
    return by_row(reading.valid.flatten(1).any(1), like).expand(like.shape).clone()
