"""Values that a GPU finds unusable. Nothing waits for it to look, so the error comes at a later write or cast."""

from functools import cache

import torch
from torch import Tensor

from torchray.errors import TorchrayError

# The number of a refusal, counted from 1, then the geom, and its values padded with zeros.
_FIELDS = 6
# What was written, how many values it has, and the rule that they broke.
_kinds: list[tuple[str, int, str]] = []
_heard: dict[torch.device, Tensor] = {}


def can_ask(tensor: Tensor) -> bool:
    """Whether reading it makes nothing wait."""
    return tensor.is_cpu


@cache
def _first(device: torch.device) -> Tensor:
    """The earliest refusal that has not been raised. It and its copy on the host stay, since graphs write them."""
    with torch.inference_mode(False):
        _heard[device] = torch.zeros(_FIELDS, device="cpu", pin_memory=device.type == "cuda")
        return torch.zeros(_FIELDS, device=device)


def send(name: str, rule: str, usable: Tensor, geoms: Tensor, values: Tensor) -> None:
    """`usable` is [rows, geoms], `geoms` their ids, and `values` [rows, geoms, up to 4]."""
    if not usable.numel() or usable.is_meta:
        return
    kind, first = (name, values.shape[-1], rule), _first(usable.device)
    if kind not in _kinds:
        _kinds.append(kind)
    fine, place = usable.flatten().min(0, keepdim=True)
    row, column = place // usable.shape[1], place % usable.shape[1]
    bad, number = values.expand(*usable.shape, -1)[row, column][0], ~fine * (_kinds.index(kind) + 1.0)
    refusal = torch.cat([number, geoms[column].float(), torch.nn.functional.pad(bad, (0, _FIELDS - 2 - len(bad)))])
    torch.where(first[:1] != 0, first, refusal, out=first)
    _heard[usable.device].copy_(first, non_blocking=True)


def raise_any() -> None:
    for device, heard in _heard.items():
        if heard[0] and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            number, geom, *values = _first(device).tolist()
            # This copy waits, and so comes after all that were on their way.
            heard.copy_(_first(device).zero_())
            name, width, rule = _kinds[int(number) - 1]
            raise TorchrayError(
                f"an earlier write gave geom {int(geom)} {name}={values[:width]}; {rule}. A GPU tells of that late, so "
                "the geom is hidden in that row until it is written again"
            )
