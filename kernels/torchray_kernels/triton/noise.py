"""The Gaussians of `hashing`, a ray to a lane."""

import triton
import triton.language as tl

from torchray_kernels import hashing
from torchray_kernels.triton.vectors import Vector

SHIFT_A, SHIFT_B, SHIFT_C = map(tl.constexpr, hashing.SHIFTS)
FACTOR_A, FACTOR_B = map(tl.constexpr, hashing.FACTORS)
TO_UNIT = tl.constexpr(hashing.TO_UNIT)


@triton.jit
def erfinv(x: tl.tensor) -> tl.tensor:
    """Giles, "Approximating the erfinv function". The interpreter has none of libdevice."""
    w = -tl.log((1.0 - x) * (1.0 + x))
    central = w < 5.0
    at = tl.where(central, w - 2.5, tl.sqrt(w) - 3.0)
    ratio = tl.where(central, 2.81022636e-08, -0.000200214257)
    ratio = tl.fma(ratio, at, tl.where(central, 3.43273939e-07, 0.000100950558))
    ratio = tl.fma(ratio, at, tl.where(central, -3.5233877e-06, 0.00134934322))
    ratio = tl.fma(ratio, at, tl.where(central, -4.39150654e-06, -0.00367342844))
    ratio = tl.fma(ratio, at, tl.where(central, 0.00021858087, 0.00573950773))
    ratio = tl.fma(ratio, at, tl.where(central, -0.00125372503, -0.0076224613))
    ratio = tl.fma(ratio, at, tl.where(central, -0.00417768164, 0.00943887047))
    ratio = tl.fma(ratio, at, tl.where(central, 0.246640727, 1.00167406))
    return x * tl.fma(ratio, at, tl.where(central, 1.50140941, 2.83297682))


@triton.jit
def gaussian(a: tl.tensor, b: tl.tensor, element: tl.tensor) -> tl.tensor:
    """Under the key (a, b)."""
    x = element.to(tl.uint32, bitcast=True)
    x = (x ^ (x >> SHIFT_A)) * FACTOR_A
    x = (x ^ (x >> SHIFT_B)) * FACTOR_B
    bits = (x ^ (x >> SHIFT_C)).to(tl.int32, bitcast=True) * (a | 1) + b
    return 2.0**0.5 * erfinv(bits.to(tl.float32) * TO_UNIT)


@triton.jit
def gaussians(a: tl.tensor, b: tl.tensor, first: tl.tensor) -> Vector:
    return gaussian(a, b, first), gaussian(a, b, first + 1), gaussian(a, b, first + 2)
