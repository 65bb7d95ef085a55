"""`layout`, with its numbers wrapped as Triton's compile-time constants."""

import zlib
from types import ModuleType
from typing import Any

import triton.language as tl

from torchray_kernels import layout as plain

_numbers = {name: value for name, value in vars(plain).items() if name.isupper() and isinstance(value, int | float)}
# Kernels may read the attributes of a module, but of no other object.
layout: Any = ModuleType("layout")
vars(layout).update({name: tl.constexpr(value) for name, value in _numbers.items()})
# Triton's cache does not see those attributes, so their fingerprint is an argument of every kernel.
FINGERPRINT = zlib.crc32(repr(_numbers).encode())
