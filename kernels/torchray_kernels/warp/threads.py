"""Runs a Warp kernel once on each of torch's own threads.

Those threads spin for a while after every torch op, so a second pool would compete with them for cores.
"""

import ctypes
import os
import threading
from pathlib import Path
from typing import Any

import torch
import warp as wp

wp.set_module_options({"enable_backward": False})


@wp.func_native(
    """return (wp::uint64) +[](wp::int64 begin, wp::int64 end, void** launch) {
        ((void (*)(void*, void*)) launch[0])(launch[1], launch[2]);
    };"""
)
def _callback_address() -> wp.uint64: ...


@wp.kernel
def _find_callback(address: wp.array(dtype=wp.uint64)) -> None:  # type: ignore[valid-type]
    address[0] = _callback_address()


_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def available_threads() -> int:
    """OpenMP's threads do not survive a fork, and waiting for them would hang."""
    return 1 if _forked else torch.get_num_threads()


class ThreadedKernel:
    """A compiled kernel whose one argument is a struct."""

    def __init__(self, kernel: Any, struct: Any) -> None:
        address = wp.zeros(1, dtype=wp.uint64, device="cpu")
        self._finder = wp.launch(_find_callback, dim=1, inputs=[address], device="cpu", record_cmd=True)
        self._finder.launch()
        self._callback = int(address.numpy()[0])
        self._launch = wp.launch(kernel, dim=1, inputs=[struct()], device="cpu", record_cmd=True)
        self._entry = ctypes.cast(self._launch.hooks.forward, ctypes.c_void_p).value
        (library,) = (Path(torch.__file__).parent / "lib").glob("*torch_cpu.[sd][oyl]*")  # .so, .dylib or .dll
        self._parallel_for = ctypes.CDLL(str(library)).torch_parallel_for  # from torch's stable C interface
        self._parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2

    def __call__(self, argument: ctypes.Structure, threads: int) -> None:
        launch = (ctypes.c_void_p * 3)(self._entry, ctypes.addressof(self._launch.bounds), ctypes.addressof(argument))
        if self._parallel_for(0, threads, 1, self._callback, launch):
            raise RuntimeError("torch could not start its threads")


_kernels: dict[Any, ThreadedKernel] = {}
_compiling = threading.Lock()


def compiled(kernel: Any, struct: Any) -> ThreadedKernel:
    if kernel in _kernels:
        return _kernels[kernel]
    with _compiling:
        if kernel not in _kernels:
            users = wp.config.log_level, wp.config.enable_tiles_in_stack_memory
            # Tiles on the stack are found through one global pointer, which concurrent launches would race on.
            wp.config.log_level, wp.config.enable_tiles_in_stack_memory = max(users[0], wp.LOG_WARNING), False
            try:
                _start_warp()
                _kernels[kernel] = ThreadedKernel(kernel, struct)
            finally:
                wp.config.log_level, wp.config.enable_tiles_in_stack_memory = users
    return _kernels[kernel]


def _start_warp() -> None:
    """Warp's C code warns on stderr when there is no GPU, which these kernels do not need. Failures still raise."""
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as sink:
            os.dup2(sink.fileno(), 2)
        wp.init()
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
