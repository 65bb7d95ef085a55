"""Compiles the CUDA kernels without a GPU, and prints their resources as JSON: python -m tests.compile_triton 80 90

It needs a process of its own, because the other tests put Triton in its interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

import torchray
from torchray.ops import OUTPUTS
from torchray_kernels.query import Hits, Poses, Rays
from torchray_kernels.triton.launch import launches


class CompileOnlyDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


def variants():
    geometry = torchray.Scene.from_arrays(["plane", "sphere"], size=[None, 1], body=[0, 1]).geometry()
    poses, vectors, limits = Poses(torch.zeros(2, 2, 3), torch.zeros(2, 2, 4)), torch.zeros(2, 5, 3), torch.zeros(2, 5)
    hits = Hits(*(torch.zeros(2, 5, *tail, dtype=dtype) for dtype, tail in OUTPUTS.values()))
    plain = Rays(vectors, vectors, 0.0, 1.0)
    posed = plain._replace(frame_pos=torch.zeros(2, 1, 3), frame_quat=torch.zeros(2, 1, 4))
    everything = posed._replace(
        cull_backfaces=True, near=limits, far=limits, passed=limits, active=torch.ones(2, dtype=torch.bool)
    )
    yield "place", next(launches(geometry, plain, poses, hits))
    varied = Poses(variants=torch.zeros(2, 1, 32, dtype=torch.int32))
    yield "place variants", next(launches(geometry, plain, varied, hits))
    for name, rays, wanted in (
        ("rays", plain, Hits(*hits[:2])),
        ("pattern", posed, Hits(*hits[:2])),
        ("all", everything, hits),
    ):
        yield name, list(launches(geometry, rays, poses, wanted))[-1]


def resources(launch):
    compiled = launch.kernel.warmup(*launch.arguments, grid=(launch.programs,), **launch.options)
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    usage = {key.lower(): int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    ptx = compiled.asm["ptx"]
    return usage | {"shared": compiled.metadata.shared, "wide_loads": len(re.findall(r"ld\.global\S*\.v4", ptx))}


if __name__ == "__main__":
    found = {}
    for capability in map(int, sys.argv[1:]):
        triton.runtime.driver.set_active(CompileOnlyDriver(capability))
        found |= {f"sm_{capability} {name}": resources(launch) for name, launch in variants()}
    print(json.dumps(found, indent=1))
