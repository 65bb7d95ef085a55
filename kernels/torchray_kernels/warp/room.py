"""Where everything lies in one thread's working memory, in words."""

import warp as wp

from torchray_kernels import layout
from torchray_kernels.warp.call import Call
from torchray_kernels.warp.lanes import PACKET

MAX_CHUNK = 8192
BUNDLE = PACKET * PACKET
# The queue is walked once it has this many rays or packets: enough to hide latency, and few enough to stay in cache.
QUEUE_RAYS = 128
QUEUE_PACKETS = 48
# Each level leaves up to seven slots waiting, and a push writes eight words.
STACK = (layout.WIDTH - 1) * layout.MAX_DEPTH + 2 * layout.WIDTH
# A ray keeps this many of the places where it enters a surface's tree. In place of any more, it gets the root.
KEPT_ENTRIES = 4
MAX_ENTRIES = 1024
# Unordered rays are sorted by their cell in a square map of directions, this many cells wide.
CELLS = 64

# A packet has a line per field, so a ray's fields lie at these offsets from its lane. `RAY` is its place in the chunk.
ORIGIN, DIRECTION, STEP, OFFSET = (3 * PACKET * field for field in range(4))
NEAR, RAY, PASSED, ORDER, FLIP, GEOM, RECORD, LINK, TOP, BOTTOM, NEXT_ENTRY, ENTRIES = (
    PACKET * field for field in range(12, 24)
)
# A queued ray has its own axes for the triangle test, with z along its longest.
SHEAR, AXES = DIRECTION, PASSED
PACKET_WORDS = ENTRIES + (KEPT_ENTRIES + 2) * PACKET

_size = 0


def _reserve(words: int) -> int:
    global _size
    start, _size = _size, _size + -(-words // layout.LINE) * layout.LINE
    return start


# Constant tables: for each mask the set slots as digits, `layout.PATCH_AS_BLOCK`, and the cells along a Hilbert curve.
SET_SLOTS = _reserve(256)
PATCH_AS_BLOCK = _reserve(9 * layout.WIDTH)
CURVE = _reserve(CELLS * CELLS)
# Per ray of the chunk. The extra line keeps the rows out of each other's cache sets.
ROW = MAX_CHUNK + layout.LINE
BEST_DISTANCE = _reserve(ROW)
BEST_GEOM = _reserve(ROW)  # its id as a float, NO_GEOM while there is none
# As a float: a row of the table, MAX_GEOMS plus one of the variants, or minus one minus a placed geom.
BEST_RECORD = _reserve(ROW)
BEST_TRIANGLE = _reserve(ROW)  # the leaf's link, shifted, and the slot in the low three bits
NO_GEOM = 2.0**30
# What the outputs need of a ray, kept only when they do. A ray is six rows: its origin, then its direction.
COSINE = _reserve(ROW)
WORLD_RAY, POINT_RAY = _reserve(6 * ROW), _reserve(6 * ROW)
POINT_SCALE = _reserve(ROW)  # from the distance of a hit to that of its point along POINT_RAY
# Sorting: the rays in each cell, the given ray at each place, and each given ray's place.
CELL_COUNTS = _reserve(CELLS * CELLS)
SOURCES, PLACES = _reserve(ROW), _reserve(ROW)
# Rays as they were given, in packets: origins, unit directions, and a line for the mask of good ones and their source.
# A pattern that all environments share stays here from task to task.
GIVEN_GOOD, GIVEN_FIRST, GIVEN_GAP = range(STEP, STEP + 3)
GIVEN_WORDS = 7 * PACKET
GIVEN = _reserve(MAX_CHUNK // PACKET * GIVEN_WORDS)
# The chunk's frames, each a rotation by columns and then a position.
FRAME, POINT_FRAME = _reserve(12), _reserve(12)
# A bundle in the world, and a bundle's walk of a surface.
PACKETS = _reserve(PACKET * PACKET_WORDS)
BEAM_WORDS = 16 * PACKET
# The bundle's beam holds all of its packets, and is the same in each lane.
WORLD_BEAMS, LOCAL_BEAMS, BUNDLE_BEAM = (_reserve(BEAM_WORDS) for _ in range(3))
SURFACE_STACK = _reserve(2 * STACK)
PLANES = _reserve(7 * layout.WIDTH)  # a node's highs and lows by axis, far to near, and then which slots those are
# What BEST_GEOM and BEST_RECORD get for a hit on it, the origin of the first ray, and the leaf that is being met.
SURFACE_GEOM, SURFACE_RECORD, EYE = _reserve(1), _reserve(1), _reserve(3)
LEAF = _reserve(29 * layout.WIDTH)
# The queue: its counts, its packets, the links that their entries name, three lists of rays, and a stack per ray.
PACKETS_QUEUED, RAYS_QUEUED, ENTRY_COUNT, ENTRIES_WAITING, NODES_WAITING, LEAVES_WAITING = (
    _reserve(1) for _ in range(6)
)
QUEUED = _reserve((QUEUE_PACKETS + PACKET) * PACKET_WORDS)
ENTRY_LINKS = _reserve(MAX_ENTRIES)
AT_ENTRIES, AT_NODES, AT_LEAVES, CROSSING = (_reserve(QUEUE_RAYS + BUNDLE + PACKET) for _ in range(4))
NOTE_WORDS = 4 * layout.WIDTH
NOTES = _reserve((QUEUE_RAYS + BUNDLE) * NOTE_WORDS)
STACK_STRIDE = 2 * STACK + layout.LINE
STACKS = _reserve((QUEUE_RAYS + BUNDLE) * STACK_STRIDE)
# Moving bodies are sorted into shells around the sensor. Their count is negative until that is done.
SHELLS = 64
SHELL_COUNTS, GROUP_COUNT = _reserve(SHELLS), _reserve(1)
# The rest grows with the moving geoms: their records, their boxes as nodes, their groups, a list of those,
# and the stack over geoms.
PLACED = _size
# Sixteen groups have a line for each coordinate of their boxes, one for their first geoms, negated until they are
# placed, and one for their own addresses.
GROUP_LOW, GROUP_HIGH, GROUP_FIRST, GROUP_AT, GROUP_WORDS = (PACKET * line for line in (0, 3, 6, 7, 8))
_NODES_AT = PACKET * layout.GEOM_WORDS
_GROUPS_AT = _NODES_AT + 2 * layout.NODE_WORDS
_NEAR_AT = _GROUPS_AT + GROUP_WORDS
_STACK_AT = _NEAR_AT + PACKET


def scratch_words(moving_geoms: int) -> int:
    return PLACED + -(-moving_geoms // PACKET) * (_STACK_AT + 2 * PACKET) + 2 * STACK


@wp.func
def blocks_of(call: Call) -> int:
    return (call.moving.size // layout.MOVING_WORDS + PACKET - 1) >> 4


@wp.func
def placed_nodes_start(call: Call) -> int:
    return PLACED + blocks_of(call) * _NODES_AT


@wp.func
def groups_start(call: Call) -> int:
    return PLACED + blocks_of(call) * _GROUPS_AT


@wp.func
def near_groups_start(call: Call) -> int:
    return PLACED + blocks_of(call) * _NEAR_AT


@wp.func
def geom_stack(call: Call) -> int:
    return PLACED + blocks_of(call) * _STACK_AT
