"""Counts of the steps that a warp takes. Without a tensor to count into, none of this is compiled."""

import triton
import triton.language as tl

from torchray_kernels.triton.plan import STEPS

RAYS, BEAM, BEAM_TEST, SLOT, NODE, PRIMITIVE, QUEUE, TURN, BLOCK, PATCH = map(tl.constexpr, range(len(STEPS)))


@triton.jit
def tally(counts: tl.tensor, step: tl.constexpr, served: tl.tensor) -> None:
    if counts is not None:
        tl.atomic_add(counts + 2 * step, 1)
        tl.atomic_add(counts + 2 * step + 1, tl.sum(served.to(tl.int64), 0))
