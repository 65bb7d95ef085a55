"""The Gaussians of `hashing`, a packet at a time."""

import warp as wp

from torchray_kernels import hashing
from torchray_kernels.warp.lanes import Lanes, snippet
from torchray_kernels.warp.rays import Triple

# Giles, "Approximating the erfinv function". With w = -log(1 - x x), erfinv(x) / x is a polynomial in w - 2.5 below
# w = 5, and in sqrt(w) - 3 above. Highest power first.
# fmt: off
CENTRE = (2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087, -0.00125372503,
          -0.00417768164, 0.246640727, 1.50140941)
TAILS = (-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773, -0.0076224613,
         0.00943887047, 1.00167406, 2.83297682)
# fmt: on


def _polynomial(factors: tuple[float, ...], x: str) -> str:
    *higher, constant = factors
    return f"({_polynomial(tuple(higher), x)} * {x} + {constant}f)" if higher else f"{constant}f"


# The logarithm takes out a power of two, to leave m within a factor sqrt(2) of 1, and sums the series of 2 atanh.
_GAUSSIAN = f"""typedef unsigned U __attribute__((ext_vector_type(16)));
U h = 6u * (__builtin_bit_cast(U, rays) + (unsigned)start) + (unsigned)element;
h = (h ^ h >> {hashing.SHIFTS[0]}) * {hashing.FACTORS[0]}u;
h = (h ^ h >> {hashing.SHIFTS[1]}) * {hashing.FACTORS[1]}u;
h = (h ^ h >> {hashing.SHIFTS[2]}) * (unsigned)(a | 1) + (unsigned)b;
F x = __builtin_convertvector((I)h, F) * {hashing.TO_UNIT}f;
I rest = (I)((1.0f - x) * (1.0f + x)), power = (rest - 0x3F3504F3) >> 23;
F m = (F)(rest - power * 0x800000), s = (m - 1.0f) / (m + 1.0f), square = s * s;
F w = __builtin_convertvector(power, F) * -0.69314718f - s * {_polynomial((2 / 7, 2 / 5, 2 / 3, 2.0), "square")};
F centre = w - 2.5f, tail = __builtin_elementwise_sqrt(w) - 3.0f;
F ratio = w < 5.0f ? {_polynomial(CENTRE, "centre")} : {_polynomial(TAILS, "tail")};
return __builtin_bit_cast(V, ratio * x * {2**0.5}f);"""


@wp.func_native(snippet(Lanes, _GAUSSIAN))
def gaussian(a: int, b: int, rays: Lanes, start: int, element: int) -> Lanes:
    """Under the key (a, b), one of the six elements of these rays, which are int bits counted from `start`."""


@wp.func
def gaussians(a: int, b: int, rays: Lanes, start: int, first: int) -> Triple:
    x = gaussian(a, b, rays, start, first)
    return Triple(x, gaussian(a, b, rays, start, first + 1), gaussian(a, b, rays, start, first + 2))
