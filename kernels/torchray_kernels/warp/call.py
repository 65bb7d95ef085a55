"""The kernel's argument, and the working memory of one thread."""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp.lanes import PACKET, struct
from torchray_kernels.warp.memory import Memory


@struct
class Call:
    """The tensors of `query` under their own names, then how the work is cut into tasks."""

    geoms: Memory
    surfaces: Memory
    static_tree: Memory
    moving: Memory
    origins: Memory
    directions: Memory
    frame_pos: Memory
    frame_quat: Memory
    near: Memory
    far: Memory
    passed: Memory
    active: Memory
    body_pos: Memory
    body_quat: Memory
    variants: Memory
    distance: Memory
    hit: Memory
    point: Memory
    normal: Memory
    geom_id: Memory
    body_id: Memory
    face_id: Memory
    scratch: Memory  # a row per thread
    tickets: Memory  # the next task, and the next row of the scratch
    min_distance: float
    max_distance: float
    cull_backfaces: int
    bodies: int
    frames: int
    rays: int
    chunk: int  # the rays of one task, all from one frame of one environment
    tasks: int


MAX_CHUNK = 4096
# The queue is walked once it has this many rays or packets: enough to hide latency, and few enough to stay in cache.
QUEUE_RAYS = 128
QUEUE_PACKETS = 32
QUEUED_FIELDS = 22
# Each level leaves up to seven slots waiting, and a push writes eight words.
STACK = (layout.WIDTH - 1) * layout.MAX_DEPTH + 2 * layout.WIDTH

_size = 0


def _reserve(words: int) -> int:
    global _size
    start, _size = _size, _size + -(-words // layout.LINE) * layout.LINE
    return start


# Constant tables: for each mask the set slots as digits, and `layout.PATCH_AS_BLOCK`.
SET_SLOTS = _reserve(256)
PATCH_AS_BLOCK = _reserve(9 * layout.WIDTH)
# Per ray of the chunk. The extra line keeps the rows out of each other's cache sets.
ROW = MAX_CHUNK + layout.LINE
BEST_DISTANCE = _reserve(ROW)
BEST_GEOM = _reserve(ROW)  # its id as a float, NO_GEOM while there is none
BEST_RECORD = _reserve(ROW)  # as a float: a row of the geom table, or minus one minus the placed geom
BEST_TRIANGLE = _reserve(ROW)  # the leaf's link, shifted, and the slot in the low three bits
WORLD_RAYS = _reserve(6 * ROW)
NO_GEOM = 2.0**30
PASSED = _reserve(PACKET)
BEAM = _reserve(2 * layout.LINE)
# The queue: how many rays and packets it has, the packets by field, lists of rays, and a stack per ray.
PACKETS_QUEUED, NODES_WAITING, LEAVES_WAITING = (_reserve(1) for _ in range(3))
QUEUED = _reserve(QUEUE_PACKETS * QUEUED_FIELDS * PACKET)
AT_NODES = _reserve(QUEUE_RAYS + 2 * PACKET)
AT_LEAVES = _reserve(QUEUE_RAYS + 2 * PACKET)
NOTE_WORDS = 4 * layout.WIDTH
NOTES = _reserve((QUEUE_RAYS + PACKET) * NOTE_WORDS)
STACK_STRIDE = 2 * STACK + layout.LINE
STACKS = _reserve((QUEUE_RAYS + PACKET) * STACK_STRIDE)
# The rest grows with the moving geoms: their records, their nodes, then the packet's stack.
PLACED = _size
WORDS_PER_PLACED_NODE = layout.WIDTH * (layout.GEOM_WORDS + 1) + layout.NODE_WORDS


def scratch_words(moving_geoms: int) -> int:
    words = PLACED + -(-moving_geoms // layout.WIDTH) * WORDS_PER_PLACED_NODE + STACK
    return -(-words // layout.LINE) * layout.LINE


@wp.func
def placed_nodes(call: Call) -> int:
    return (call.moving.size + layout.WIDTH - 1) >> 3


@wp.func
def placed_tree_start(call: Call) -> int:
    return PLACED + placed_nodes(call) * layout.WIDTH * layout.GEOM_WORDS


@wp.func
def packet_stack_start(call: Call) -> int:
    return placed_tree_start(call) + placed_nodes(call) * layout.NODE_WORDS
