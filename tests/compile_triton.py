"""Compiles the CUDA kernels without a GPU, and prints their resources as JSON: python -m tests.compile_triton 80 90

It needs a process of its own, because the other tests put Triton in its interpreter.
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

import torchray
from torchray.ops import OUTPUTS
from torchray_kernels.clouds import Grid
from torchray_kernels.elevation import Frame, Rules
from torchray_kernels.query import GeomRefit, Hits, Poses, Rays, SurfaceRefit
from torchray_kernels.triton import clouds, elevation, stereo
from torchray_kernels.triton.launch import refit_geoms, refit_surface, trace
from torchray_kernels.triton.plan import DEFAULT, using


class CompileOnlyDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


def launches():
    """By name. Triton compiles anew for strides of 1 and for multiples of 16, so these have the sensors' own."""
    geometry = torchray.Scene.from_arrays(["plane", "sphere"], size=[None, 1], body=[0, 1]).geometry()
    poses, limits = Poses(torch.zeros(2, 2, 3), torch.zeros(2, 2, 4)), torch.zeros(2, 64)
    hits = Hits(*(torch.zeros(2, 64, *tail, dtype=dtype) for dtype, tail in OUTPUTS.values()))
    one, pattern = torch.zeros(1, 1, 3), torch.zeros(1, 64, 3)
    row = torch.zeros(1, 64)
    world = Rays(torch.zeros(2, 64, 3), torch.zeros(2, 64, 3), 0.0, 1.0)
    sensor = Rays(one, pattern, 0.0, 1.0, frame_pos=torch.zeros(2, 1, 3), frame_quat=torch.zeros(2, 1, 4))
    scan = sensor._replace(origins=pattern, directions=one, heading=True, offset=row[:, :1])
    timed = sensor._replace(gain=row, active=torch.ones(2, dtype=torch.bool))
    everything = timed._replace(cull_backfaces=True, near=limits, far=limits, passed=limits, gain=limits, offset=limits)
    camera = sensor._replace(mount=torch.zeros(2, 1, 10), lens=torch.zeros(2, 1, 6), depth=True)
    key, frame = torch.zeros(2, 1, 2, dtype=torch.int32), torch.zeros(2, 1, 7)
    randomised = camera._replace(key=key, point_frame=frame, gain=limits, offset=limits, active=timed.active)

    crowd = torchray.Scene.from_arrays(["sphere"] * 200, size=[1] * 200, body=[1] * 200).geometry()
    own, words = (
        poses._replace(variants=torch.zeros(2, 4, 32, dtype=torch.int32)),
        torch.zeros(2, 32, dtype=torch.int32),
    )
    refits = []
    refit_geoms(GeomRefit(own.variants, limits, words, words, words[0], words[0], timed.active, 2), refits.append)
    refit_surface(SurfaceRefit(words, limits, words[0], words[0], timed.active, 2), refits.append)

    def launched(rays, poses=poses, wanted=hits[:2], order="sorted", geometry=geometry):
        found = []
        with using(DEFAULT._replace(order=order)):
            trace(geometry, rays, poses, Hits(*wanted), found.append)
        return found

    return dict(zip(("place", "keys", "order", "sensor"), launched(sensor._replace(gain=row)), strict=True)) | {
        "tiles": launched(sensor._replace(columns=8), order="auto")[1],
        "place variants": launched(sensor, own)[0],
        "cull": launched(randomised, own, geometry=crowd)[1],
        "place culled": launched(randomised, own, geometry=crowd)[2],
        "refit geoms": refits[0],
        "refit surface": refits[1],
        "camera, variables": launched(camera, own)[-1],
        "all, variables": launched(everything, own, wanted=hits)[-1],
        "scan": launched(scan, order="given")[-1],
        "jittered scan": launched(scan._replace(key=key), wanted=hits[:3], order="given")[-1],
        "timed sensor": launched(timed)[-1],
        "limited sensor": launched(timed._replace(far=row))[-1],
        "mounts": launched(camera)[1],
        "camera": launched(camera)[-1],
        "randomised camera": launched(randomised, wanted=hits[:3])[-1],
        "randomised camera, all": launched(randomised, wanted=hits)[-1],
        "rays": launched(world)[-1],
        "all": launched(everything, wanted=hits)[-1],
    }


def cloud_launches():
    points, valid, found = torch.zeros(2, 3, 4096).mT, torch.ones(2, 4096, dtype=torch.bool), []
    words, numbers = torch.zeros(2, 4096, dtype=torch.int32), torch.zeros(2, 2048, dtype=torch.int64)
    grid, rules = Grid((0.0,) * 3, (20.0,) * 3, (32, 32, 40), 0), Rules(*[0.1] * 6)
    frame = Frame(points, valid, words, torch.zeros(2, 2, 4), torch.zeros(2, 13), numbers[:, :2], numbers[:, :128])
    clouds.thin(points, valid, words[:, 0], 200.0, 8, found.append)
    clouds.farthest(points, numbers, 512, found.append)
    clouds.occupy(points, valid, grid, None, None, found.append)
    clouds.occupy(points, valid, grid, words[:, :2], words[0], found.append)
    elevation.fuse(torch.zeros(2, 2, 3, 64, 64), numbers[:, 0], frame, rules, found.append)
    names = "thin", "farthest", "voxels", "voxels, dropout", "map tops", "map sums", "map rays", "map cells"
    return dict(zip(names, found, strict=True))


def stereo_launches():
    value, valid, found = torch.zeros(2, 36, 64), torch.ones(2, 36, 64, dtype=torch.bool), []
    stereo.shadow(value, valid, value, 1.0, 0.5, 1e-4, 2.0, found.append)
    stereo.jitter(value, valid, value.int(), [20000, 30000], 2.0, found.append)
    return dict(zip(("shadows", "jitter"), found, strict=True))


def resources(launch):
    compiled = launch.kernel.warmup(*launch.arguments, grid=(launch.programs,), **launch.options)
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    usage = {key.lower(): int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    patterns = {"wide_loads": r"ld\.global\S*\.v[24]", "shuffles": r"shfl\."}
    found = {name: len(re.findall(pattern, compiled.asm["ptx"])) for name, pattern in patterns.items()}
    return usage | {"shared": compiled.metadata.shared} | found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", nargs="+", type=int)
    parser.add_argument("--only", nargs="+", help="kernels, by the names that it prints")
    args, found = parser.parse_args(), {}
    for capability in args.capabilities:
        triton.runtime.driver.set_active(CompileOnlyDriver(capability))
        by_name = launches() | cloud_launches() | stereo_launches()
        found |= {f"sm_{capability} {name}": resources(by_name[name]) for name in args.only or by_name}
    print(json.dumps(found, indent=1))
