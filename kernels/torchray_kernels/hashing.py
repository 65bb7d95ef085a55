"""Random numbers as a hash of a key and an element's number. Every kernel computes the same ones.

The elements' numbers are scattered once, for all environments. A key (a, b) then maps each to a * scattered + b, in
32 bits. Over random keys any two elements are independent (Dietzfelbinger's multiply-add-shift), and under one key
all are as unrelated as the scattered numbers. So a draw costs one multiplication and one addition an element.
"""

import torch
from torch import Tensor

# Chris Wellons's "lowbias32": shift, multiply, shift, multiply, shift.
SHIFTS = (16, 15, 16)
FACTORS = (0x7FEB352D, 0x846CA68B)
# Takes an int32 to a float32 strictly between -1 and 1.
TO_UNIT = 2.0**-31 * (1 - 2.0**-23)


def signed(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31


def scattered(first: int, count: int, device: torch.device) -> Tensor:
    """int32 [count], for the elements numbered from `first`."""
    x = torch.arange(count, dtype=torch.int32, device=device).add_(signed(first))
    for shift, factor in zip(SHIFTS, (*FACTORS, 1), strict=True):
        x = x.bitwise_xor_((x >> shift).bitwise_and_(2 ** (32 - shift) - 1)).mul_(signed(factor))
    return x


def bits(key: Tensor, elements: Tensor) -> Tensor:
    """int32 [envs, count], from keys [envs, 2] and what `scattered` gives."""
    return ((key[:, :1] | 1) * elements).add_(key[:, 1:])


def normal(bits: Tensor) -> Tensor:
    """A standard Gaussian, by its inverse distribution function."""
    return bits.float().mul_(TO_UNIT).erfinv_().mul_(2**0.5)
