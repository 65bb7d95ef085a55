"""From tensors to a run of a kernel."""

import ctypes
import struct
import threading
from functools import lru_cache

import torch
from torch import Tensor

from torchray_kernels import layout
from torchray_kernels.query import Geometry, GeomRefit, Hits, Poses, Rays, SurfaceRefit, common_size
from torchray_kernels.warp import refit, room
from torchray_kernels.warp.call import Call
from torchray_kernels.warp.kernel import work
from torchray_kernels.warp.lanes import PACKET, RUN
from torchray_kernels.warp.sorting import hilbert_curve
from torchray_kernels.warp.splitting import ITEM_WORDS
from torchray_kernels.warp.threads import available_threads, compiled

# Fewer rays do not repay waking a thread, which on a busy machine can take milliseconds.
MIN_RAYS_PER_THREAD = 1024
MIN_CHUNK = room.BUNDLE
# With this many tasks each, threads finish close together.
TASKS_PER_THREAD = 8
# Small tasks are taken several at once, or threads would contend for tickets and for their outputs' cache lines.
RAYS_PER_TICKET = 2048

_caller = threading.local()
# Packing a call as bytes takes a fifth of the time of its ctypes constructor. An absent tensor is all zeros.
_MEMORY = struct.Struct("Q4i")
_CODES = {ctypes.c_int32: "i", ctypes.c_float: "f"}
_CALL_TYPE = Call.ctype  # type: ignore[attr-defined]
_CALL = struct.Struct("".join(_CODES.get(kind, f"{_MEMORY.size}s") for _, kind in _CALL_TYPE._fields_) + "0Q")


def trace(geometry: Geometry, rays: Rays, poses: Poses, hits: Hits) -> None:
    envs, frames, per_frame = hits.envs, rays.frames, common_size(1, rays.origins, rays.directions)
    total = envs * frames * per_frame
    if not total:
        return
    threads = min(available_threads(), -(-total // MIN_RAYS_PER_THREAD))
    wanted_chunks = -(-TASKS_PER_THREAD * threads // (envs * frames)) if threads > 1 else 1
    chunks = max(min(wanted_chunks, per_frame // MIN_CHUNK), -(-per_frame // room.MAX_CHUNK))
    chunk = -(-per_frame // (chunks * PACKET)) * PACKET
    # Any width gives the same results, and one that is nearly right still gives tiles of neighbours.
    columns = (rays.columns + RUN // 2) // RUN * RUN if 0 < RUN * rays.columns <= chunk else 0
    if 0 < RUN * columns < chunk:
        chunk -= chunk % (RUN * columns)
    scratch = _scratch(threads, room.scratch_words(geometry.moving.shape[0]))
    tasks = envs * frames * -(-per_frame // chunk)
    tickets = (ctypes.c_int * 2)()
    inputs = (
        rays.origins,
        rays.directions,
        rays.frame_pos,
        rays.frame_quat,
        rays.near,
        rays.far,
        rays.passed,
        rays.gain,
        rays.offset,
        rays.active,
        rays.mount,
        rays.lens,
        rays.key,
        rays.point_frame,
        *poses,
    )
    call = _CALL.pack(
        *map(_contiguous, geometry),
        *map(_strided, inputs),
        *map(_contiguous, hits),
        _MEMORY.pack(scratch.data_ptr(), scratch.numel(), scratch.shape[1], 0, 0),
        _MEMORY.pack(ctypes.addressof(tickets), len(tickets), 0, 0, 0),
        rays.min_distance,
        rays.max_distance,
        rays.miss,
        rays.origin_jitter,
        rays.direction_jitter,
        rays.cull_backfaces,
        rays.heading,
        rays.depth and rays.lens is not None,
        rays.depth_limits and rays.lens is not None,
        rays.planar,
        not (hits.normal is None and hits.body_id is None and hits.face_id is None),
        columns,
        0 if poses.variants is None else poses.variants.shape[1] * layout.GEOM_WORDS,
        frames,
        per_frame,
        chunk,
        tasks,
        max(min(RAYS_PER_TICKET // chunk, tasks // (TASKS_PER_THREAD * threads)), 1),
    )
    compiled(work, Call)(_CALL_TYPE.from_buffer_copy(call), threads)


def refit_geoms(call: GeomRefit) -> None:
    threads = _refit_threads(call.rows, len(call.changed) + call.leaves // layout.WIDTH)
    scratch, tickets = (
        torch.empty(threads, ITEM_WORDS * call.leaves, dtype=torch.int32, device="cpu"),
        (ctypes.c_int * 2)(),
    )
    given = refit.Geoms.ctype(  # type: ignore[attr-defined]
        *map(_by_row, (*call[:-1], scratch)), (ctypes.addressof(tickets), len(tickets)), call.leaves
    )
    compiled(refit.refit_geoms, refit.Geoms)(given, threads)


def refit_surface(call: SurfaceRefit) -> None:
    tickets = (ctypes.c_int * 1)()
    given = refit.Surface.ctype(  # type: ignore[attr-defined]
        *map(_by_row, call[:-1]), (ctypes.addressof(tickets), len(tickets)), call.first_line
    )
    compiled(refit.refit_surface, refit.Surface)(given, _refit_threads(call.rows, len(call.sources) // layout.LINE))


def _refit_threads(rows: Tensor, items: int) -> int:
    """An item takes about as long as a ray."""
    count = int(rows.count_nonzero())
    return max(min(available_threads(), count, count * items // MIN_RAYS_PER_THREAD), 1)


def _by_row(tensor: Tensor) -> tuple[int, ...]:
    return tensor.data_ptr(), tensor.numel(), tensor.numel() // max(len(tensor), 1)


def _contiguous(tensor: Tensor | None) -> bytes:
    return b"" if tensor is None else _MEMORY.pack(tensor.data_ptr(), tensor.numel(), 0, 0, 0)


def _strided(tensor: Tensor | None) -> bytes:
    return b"" if tensor is None else _MEMORY.pack(tensor.data_ptr(), *_extent(tensor.shape, tensor.stride()))


@lru_cache(maxsize=1024)
def _extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """The elements that a tensor spans, and three strides, which are zero along a shared or absent axis."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    steps = [stride * (size > 1) for size, stride in zip(shape, strides, strict=True)]
    return span if all(shape) else 0, *steps, *[0] * (3 - len(steps))


def _scratch(threads: int, words: int) -> Tensor:
    """Working memory, kept per calling thread so that calls may overlap."""
    scratch: Tensor | None = getattr(_caller, "scratch", None)
    if scratch is not None:
        if scratch.shape[0] >= threads and scratch.shape[1] >= words:
            return scratch
        threads, words = max(threads, scratch.shape[0]), max(words, scratch.shape[1])
    scratch = _caller.scratch = torch.zeros(threads, words, dtype=torch.int32, device="cpu")
    set_slots = [[slot for slot in range(layout.WIDTH) if mask >> slot & 1] for mask in range(256)]
    digits = [sum(slot << 4 * rank for rank, slot in enumerate(slots)) for slots in set_slots]
    patch_words = [word for row in layout.PATCH_AS_BLOCK for word in row]
    for start, table in ((room.SET_SLOTS, digits), (room.PATCH_AS_BLOCK, patch_words), (room.CURVE, hilbert_curve())):
        scratch[:, start : start + len(table)] = torch.tensor(table, device="cpu")
    return scratch
