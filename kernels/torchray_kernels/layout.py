"""How geometry is encoded. The builder writes it and every kernel reads it.

Everything is an int32 tensor of 4-byte words, with floats kept as their bits. So one record can mix
both, and no change of dtype rounds it.

Trees are made of 16-word lines. A link names what hangs in a slot of a node: `index << 2 | tag`,
where the index is a line, or a row of the geom table.
"""

LINE = 16

EMPTY = 0
NODE = 1
TRIANGLES = 2  # in the tree of a mesh or height field
PATCH = 3  # in the tree of a height field
GEOM = 2  # in a tree over geoms
TAG_BITS = 2
TAG_MASK = 3

# A node has eight slots and stores one row of eight words per quantity.
WIDTH = 8
NODE_LINES = 4
NODE_WORDS = 64
NODE_CENTRE = 0  # three rows: x, y, z
NODE_HALF = 24  # three rows of half extents
NODE_LINKS = 48
# Four words, for rays that rise in z, indexed by (dx < 0) + 2 (dy < 0). Each lists the slots from near to far,
# four bits apiece from the low end. A ray that descends reads the opposite ray's word backwards.
NODE_ORDER = 56
NODE_PARENT = 60  # its line
IN_SLOT_ORDER = 0x76543210
# The builder keeps to this, so that every stack can have a fixed size.
MAX_DEPTH = 16
# A leaf's link and a slot share a word, and geom ids pass through floats.
MAX_LINES = 2**26
MAX_GEOMS = 2**22

# A block of up to eight triangles: rows ax, ay, az, bx, ... cz, then face ids.
BLOCK_LINES = 5
BLOCK_FACES = 72
# The face id of a slot that repeats an earlier one. It is never reported, since ties go to the lower slot.
SPARE = -2

# A patch is 2 x 2 cells of a height field in one line: three x, three y, nine heights by rows.
# A height field's face ids come from where it is hit, because its lowest ground ties with the top of its base.
# Only its sides and bottom are blocks with the face id -1.
PATCH_X = 0
PATCH_Y = 3
PATCH_Z = 6
PATCH_END = 15
# The corners (row, column) of a cell's two triangles, anticlockwise from above. The diagonal is MuJoCo's.
CELL_TRIANGLES = (((0, 0), (0, 1), (1, 1)), ((0, 0), (1, 1), (1, 0)))
# The word of a patch that holds what each row and slot of a block would. Slot = 4 row + 2 column + triangle.
PATCH_AS_BLOCK = tuple(
    tuple(
        (PATCH_X + c, PATCH_Y + r, PATCH_Z + 3 * r + c)[axis]
        for r, c in (
            (row + triangle[corner][0], column + triangle[corner][1])
            for row in range(2)
            for column in range(2)
            for triangle in CELL_TRIANGLES
        )
    )
    for corner in range(3)
    for axis in range(3)
)

# A height field that is all patches has two more words in its root: how many lines before it the patches begin, row
# by row, and how many a block of the top of its base. Otherwise they are zero.
ROOT_PATCHES = 61
ROOT_FLOOR = 62

# A geom's record. Its pose is in the world if it is static and in its body if it moves.
GEOM_WORDS = 32
GEOM_ROTATION = 0  # 3 x 3 by rows
GEOM_POSITION = 9
GEOM_HALF = 12  # half extents of its box, in its own frame; for a primitive they give its size
GEOM_CENTRE = 15  # of that box; for a primitive, zero along the axes in which it is round
GEOM_KIND = 18
GEOM_ID = 19
GEOM_BODY = 20
GEOM_ROOT = 21  # link to the tree of its mesh or height field
GEOM_CELLS = 22  # two words: a height field's cells along x and y; zero for all else
GEOM_END = 24  # of what placing a geom copies
GEOM_FIXED = 24  # not zero if its pose is in the world
GEOM_HIDDEN = 25
GEOM_VARIES = 26  # in the table: not zero if it is selected, and hangs in each environment's own tree
GEOM_PLACE = 26  # in a variant: which leaf of that tree it is
GEOM_RADIUS = 27  # in a variant: how far it reaches from its body's origin, or if it is fixed from its own
# Not zero for a rounded mesh: this many times the ellipsoid in its box holds it. That is fattened by OVAL_SLACK of its
# longest axis, so that none is nearly zero.
GEOM_OVAL = 28
OVAL_SLACK = 0.05

# An entry of the list of moving geoms. Those of one body follow each other as a group; a variant is a group alone.
MOVING_WORDS = 4
MOVING_SOURCE = 0  # a row of the table, or minus one minus a row of the variants
MOVING_BODY = 1  # -1 if its pose is in the world
MOVING_END = 2  # of its group
MOVING_RADIUS = 3  # of its group around the body's origin; a variant has its own

# An environment's variants are rows of GEOM_WORDS: a full tree, level by level, then a record for each slot.
# The first slots hang in the tree. Its links count lines and rows from its own root, which has two more words.
ROOT_LEAVES = 61
ROOT_COST = 62  # when it was last built: the summed sides of its lowest nodes
# It is built again once that has changed by this factor. Shrinking counts too, since it can hide a shuffle.
SPOILED = 1.3
# A run of leaves is parted across the axis along which this many of them spread most.
AXIS_SAMPLES = 8

# The floats that a variant is made from.
VALUE_WORDS = 13
VALUE_SIZE = 0
VALUE_POS = 3
VALUE_QUAT = 6
VALUE_SURFACE = 10  # a row of the bank
VALUE_VISIBLE = 11  # as the user has it
VALUE_SHOWN = 12  # as the simulator has it
# A slot is a record whose pose is that of its static body. Three words have a bit for each size that adds to a half
# extent, and two bound the surfaces that it may show.
SLOT_TERMS = 12
SLOT_FIRST = 21
SLOT_END = 22
# The bank has a record for each surface, whose rotation is the one that it has in its tree.
BANK_COPIES = 26  # not zero if each environment has its own: the first of their rows

ABSENT = 0
PLANE = 1
ELLIPSOID = 2  # spheres too
CAPSULE = 3
CYLINDER = 4
BOX = 5
SURFACE = 6  # a mesh or a height field

# Stands in for infinity. The product of two still fits a float32, so no NaN arises.
HUGE = 1e18
TINY = 1e-18
# Coordinates and distances past this are refused or count as bad numbers.
MAX_LENGTH = 1e9
# Smaller shapes would overflow the kernels' arithmetic.
MIN_SIZE = 1e-9
# Boxes grow, and exits from them move back, by this much of their magnitude: about eight roundings.
PADDING = 1e-6
# A ray parallel to a box's face touches it within one rounding, so none slips between abutting boxes.
ROUNDING = 2.0**-24
# Directions shorter than 1e-12 are multiplied by this, and those longer than 1e12 divided, before they are squared.
RESCALE = 2.0**90
# A ray that goes on past a geom does not meet it again within this distance, or within PADDING of the way so far.
HOP_GAP = 1e-4
# Where the square of its x axis's shadow is less than this, a frame takes its heading from its y axis.
UPRIGHT = 1e-8
# Adding this much of itself to a float32 gives the next one.
NEXT_FLOAT = 1.001 * ROUNDING
