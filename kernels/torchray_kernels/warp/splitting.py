"""Orders the leaves of a full tree, so that each node holds neighbours."""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp.lanes import at_most, count, less
from torchray_kernels.warp.memory import Memory, load_slots, load_vec3, put_word, real, word
from torchray_kernels.warp.operators import add, div, mul, sub  # noqa: F401

# A point, and a word that goes with it.
ITEM_WORDS = 4


@wp.func
def longest_axis(items: Memory, start: int, end: int) -> int:
    low = wp.vec3(layout.HUGE)
    high = wp.vec3(-layout.HUGE)
    for sample in range(layout.AXIS_SAMPLES):
        point = load_vec3(items, (start + (end - start) * sample // layout.AXIS_SAMPLES) * ITEM_WORDS, 1)
        low = wp.min(low, point)
        high = wp.max(high, point)
    return int(wp.argmax(high - low))


@wp.func
def part_at(items: Memory, start: int, middle: int, end: int, axis: int) -> None:
    """Hoare's selection: afterwards no item before `middle` lies further along the axis than one after it."""
    low = int(start)
    high = int(end - 1)
    while low < high:
        pivot = real(items, middle * ITEM_WORDS + axis)
        i = int(low)
        j = int(high)
        while i <= j:
            while real(items, i * ITEM_WORDS + axis) < pivot:
                i += 1
            while pivot < real(items, j * ITEM_WORDS + axis):
                j -= 1
            if i <= j:
                for at in range(ITEM_WORDS):
                    kept = word(items, i * ITEM_WORDS + at)
                    put_word(items, i * ITEM_WORDS + at, word(items, j * ITEM_WORDS + at))
                    put_word(items, j * ITEM_WORDS + at, kept)
                i += 1
                j -= 1
        if j < middle:
            low = i
        if middle < i:
            high = j


@wp.func
def sort_items(items: Memory, n: int) -> None:
    """Parts each run of items in two across its longest axis, and then each half, down to a node's eight."""
    half = int(layout.WIDTH)
    while 2 * half < n:
        half *= 2
    while half >= layout.WIDTH:
        start = int(0)
        while start + half < n:
            end = wp.min(start + 2 * half, n)
            part_at(items, start, start + half, end, longest_axis(items, start, end))
            start = end
        half //= 2


@wp.func
def order_slots(lines: Memory, node: int) -> None:
    x = load_slots(lines, node + layout.NODE_CENTRE)
    y = load_slots(lines, node + layout.NODE_CENTRE + layout.WIDTH)
    z = load_slots(lines, node + layout.NODE_CENTRE + 2 * layout.WIDTH)
    for octant in range(4):
        keys = x * float(1 - 2 * (octant & 1)) + y * float(1 - (octant & 2)) + z
        digits = int(0)
        for slot in range(layout.WIDTH):
            digits |= slot << 4 * count(less(keys, keys[slot]) | at_most(keys, keys[slot]) & (1 << slot) - 1)
        put_word(lines, node + layout.NODE_ORDER + octant, digits)
