"""After `install()`, Triton's launches compile for sm_90 and run here."""

import ctypes
import hashlib
import os
import subprocess
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget

from tests.ptx.translate import translate

GCC = ["gcc", "-O0", "-w", "-ffp-contract=off", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-xc", "-", "-lm", "-o"]
SCALARS = {"u1": ctypes.c_int8, "i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}
MAX_TENSORS = 100

# By the kernel's name: the instructions that warps have run for each line of its source; the sectors of 32 bytes that
# each program has touched; and the variants that have been compiled.
instructions = defaultdict(Counter)
sectors = Counter()
variants = defaultdict(set)


class Driver:
    """All that Triton needs in order to compile."""

    def __init__(self, capability=90):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


@cache
def load(ptx):
    c, blocks = translate(ptx)
    path = Path(triton.knobs.cache.dir, "torchray-ptx", f"{hashlib.sha256(c.encode()).hexdigest()}.so")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        part = path.with_suffix(f".{os.getpid()}")
        subprocess.run([*GCC, part], input=c, text=True, check=True)
        part.replace(path)
    return ctypes.CDLL(str(path)), blocks


def flattened(kinds, values):
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from flattened(kind, value)
        elif kind != "constexpr":
            yield kind, value


def extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + tensor.element_size() * (last + 1)


def execute(name, ptx, arguments, programs, warps):
    """`arguments` are pairs of a type, as Triton writes it, and a value."""
    library, blocks = load(ptx)
    values = [
        ctypes.c_void_p(value.data_ptr()) if kind[0] == "*" else SCALARS[kind](value) for kind, value in arguments
    ]
    # Triton adds two pointers to scratch memory.
    values += [ctypes.c_void_p(), ctypes.c_void_p()]
    extents = [extent(value) for kind, value in arguments if kind[0] == "*" and value.numel()]
    (ctypes.c_uint64 * 2 * MAX_TENSORS).in_dll(library, "tensors")[: len(extents)] = extents
    ctypes.c_int.in_dll(library, "tensor_count").value = len(extents)
    error, touched = (ctypes.c_char * 300).in_dll(library, "error"), ctypes.c_uint64.in_dll(library, "sectors")
    visits = (ctypes.c_uint64 * len(blocks)).in_dll(library, "visits")
    error.value, touched.value, visits[:] = b"", 0, [0] * len(blocks)
    library.launch((ctypes.c_void_p * len(values))(*map(ctypes.addressof, values)), programs, 32 * warps)
    if error.value:
        raise RuntimeError(f"{name}: {error.value.decode()}")
    sectors[name] += touched.value
    for block, count in zip(blocks, visits, strict=True):
        for place in block if count else ():
            instructions[name][place] += count


def install():
    """Call it before any kernel is imported, and without TRITON_INTERPRET."""
    compile_kernel = triton.JITFunction.run

    def run(kernel, *arguments, grid, warmup, **options):
        compiled = compile_kernel(kernel, *arguments, grid=grid, warmup=True, **options)
        variants[compiled.name].add(compiled.hash)
        if not warmup:
            named, kinds = dict(zip(kernel.arg_names, arguments, strict=False)) | options, compiled.src.signature
            given = list(flattened(kinds.values(), map(named.get, kinds)))
            execute(compiled.name, compiled.asm["ptx"], given, *grid, compiled.metadata.num_warps)
        return compiled

    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = run

    import torchray_kernels.triton

    # The ops then let the kernels have tensors on the CPU.
    torchray_kernels.triton.INTERPRETED = True
