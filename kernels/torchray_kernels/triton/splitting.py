"""Orders the leaves of a full tree, so that each node holds neighbours."""

import triton
import triton.language as tl

from torchray_kernels.triton.constants import layout
from torchray_kernels.triton.vectors import real


@triton.jit
def exchange(order: tl.tensor, keys: tl.tensor, n: tl.tensor, flip: tl.tensor, block: tl.constexpr) -> None:
    """One pass of a bitonic sort in which every pair rises, so that items past the end need not exist."""
    first = tl.zeros_like(n)
    while first < n:
        i = first + tl.arange(0, block)
        j = i ^ flip
        pair = (i < j) & (j < n)
        a, b = tl.load(keys + i, pair, 0), tl.load(keys + j, pair, 0)
        swap = pair & (a.to(tl.float32, bitcast=True) > b.to(tl.float32, bitcast=True))
        former, latter = tl.load(order + i, swap), tl.load(order + j, swap)
        tl.store(keys + i, b, swap)
        tl.store(keys + j, a, swap)
        tl.store(order + i, latter, swap)
        tl.store(order + j, former, swap)
        first += block
    tl.debug_barrier()


@triton.jit
def put_keys(
    order: tl.tensor, keys: tl.tensor, centres: tl.tensor, n: tl.tensor, size: tl.tensor, block: tl.constexpr
) -> None:
    """Each item's coordinate along the longest axis of its run."""
    first = tl.zeros_like(n)
    while first < n:
        i = tl.minimum(first + tl.arange(0, block), n - 1)
        start = i // size * size
        steps = tl.minimum(size, n - start)[:, None] * tl.arange(0, layout.AXIS_SAMPLES)[None, :] // layout.AXIS_SAMPLES
        samples = centres + tl.load(order + start[:, None] + steps)
        spreads: tl.tuple = ()
        for axis in tl.static_range(3):
            spreads = spreads + (tl.max(real(samples + axis * n), 1) - tl.min(real(samples + axis * n), 1),)
        longest = tl.where(spreads[2] > tl.maximum(spreads[0], spreads[1]), 2, (spreads[1] > spreads[0]).to(tl.int32))
        tl.store(keys + i, tl.load(centres + longest * n + tl.load(order + i)))
        first += block
    tl.debug_barrier()


@triton.jit
def sort_items(order: tl.tensor, keys: tl.tensor, centres: tl.tensor, n: tl.tensor, block: tl.constexpr) -> None:
    """Sorts each run of items along its longest axis, and then each half of it, down to a node's eight."""
    size = tl.zeros_like(n) + layout.WIDTH
    while size < n:
        size *= 2
    while size > layout.WIDTH:
        put_keys(order, keys, centres, n, size, block)
        merged = tl.zeros_like(n) + 2
        while merged <= size:
            gap = merged // 2
            while gap > 0:
                exchange(order, keys, n, tl.where(2 * gap == merged, merged - 1, gap), block)
                gap //= 2
            merged *= 2
        size //= 2


@triton.jit
def order_slots(lines: tl.tensor, nodes: tl.tensor, block: tl.constexpr) -> None:
    """A lane for each order word."""
    first, slots = tl.zeros_like(nodes), tl.arange(0, layout.WIDTH)[None, :]
    while first < 4 * nodes:
        index = tl.minimum(first + tl.arange(0, block), 4 * nodes - 1)
        node, octant = lines + index // 4 * layout.NODE_WORDS, index % 4
        centres = node[:, None] + layout.NODE_CENTRE + slots
        keys = real(centres + 2 * layout.WIDTH) + real(centres) * (1 - 2 * (octant & 1))[:, None]
        keys += real(centres + layout.WIDTH) * (1 - (octant & 2))[:, None]
        digits = tl.zeros_like(index)
        for slot in tl.static_range(1, layout.WIDTH):
            own = tl.sum(tl.where(slots == slot, keys, 0.0), 1)[:, None]
            digits |= slot << 4 * tl.sum(((keys < own) | ((keys == own) & (slots < slot))).to(tl.int32), 1)
        tl.store(node + layout.NODE_ORDER + octant, digits)
        first += block
