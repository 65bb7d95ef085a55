"""The kernel's argument."""

from torchray_kernels.warp.lanes import struct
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
    gain: Memory
    offset: Memory
    active: Memory
    mount: Memory
    lens: Memory
    key: Memory
    point_frame: Memory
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
    miss: float
    origin_jitter: float
    direction_jitter: float
    cull_backfaces: int
    heading: int
    depth: int  # only with a lens, as is the next
    depth_limits: int
    planar: int
    described: int  # whether a normal, a body or a face is wanted
    columns: int  # a multiple of 4, or zero
    variant_words: int  # of one environment
    frames: int
    rays: int
    chunk: int  # the rays of one task, all from one frame of one environment
    tasks: int
    batch: int  # the tasks that one ticket gives
