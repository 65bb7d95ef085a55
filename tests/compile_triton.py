"""Compiles the CUDA kernels without a GPU, and prints their resources as JSON: python -m tests.compile_triton 80 90

It needs a process of its own, because the other tests put Triton in its interpreter.
"""

import argparse
import itertools
import json
import re
import subprocess
import tempfile
from pathlib import Path

import torch
import triton

import torchray
from tests.ptx.emulator import Driver
from torchray.ops import OUTPUTS
from torchray_kernels.clouds import Grid
from torchray_kernels.elevation import Frame, Rules
from torchray_kernels.query import GeomRefit, Hits, Poses, Rays, SurfaceRefit
from torchray_kernels.triton import clouds, elevation, stereo
from torchray_kernels.triton.launch import refit_geoms, refit_surface, trace
from torchray_kernels.triton.plan import DEFAULT, using


def launches():
    """By name, which for a cast says what it is compiled for."""
    geometry = torchray.Scene.from_arrays(["sphere"] * 200, size=[1] * 200, body=[1] * 200).geometry()
    poses, values = Poses(torch.zeros(2, 2, 3), torch.zeros(2, 2, 4)), torch.zeros(2, 64)
    hits = Hits(*(torch.zeros(2, 64, *tail, dtype=dtype) for dtype, tail in OUTPUTS.values()))
    rays = Rays(torch.zeros(1, 1, 3), torch.zeros(1, 64, 3), 0.0, 1.0, False, poses.pos, poses.quat)
    variants, words = torch.zeros(2, 4, 32, dtype=torch.int32), torch.zeros(2, 32, dtype=torch.int32)
    rows, found = torch.ones(2, dtype=torch.bool), []
    refit_geoms(GeomRefit(variants, values, words, words, words[0], words[0], rows, 2), found.append)
    refit_surface(SurfaceRefit(words, values, words[0], words[0], rows, 2), found.append)
    with using(DEFAULT._replace(order="sorted")):
        trace(geometry, rays._replace(mount=torch.zeros(2, 2, 10)), poses, Hits(*hits[:2]), found.append)
    by_name = dict(zip(("refit geoms", "refit surface", "mounts", "cull", "place", "sort", "cast"), found, strict=True))
    for ids, jitter, own in itertools.product(("", " ids"), ("", " jitter"), ("", " variables")):
        given = rays._replace(key=words[:, None, :2] if jitter else None)
        trace(
            geometry,
            given,
            poses._replace(variants=variants if own else None),
            hits if ids else Hits(*hits[:2]),
            found.append,
        )
        by_name[f"cast{ids}{jitter}{own}"] = found[-1]
    return by_name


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
        triton.runtime.driver.set_active(Driver(capability))
        by_name = launches() | cloud_launches() | stereo_launches()
        found |= {f"sm_{capability} {name}": resources(by_name[name]) for name in args.only or by_name}
    print(json.dumps(found, indent=1))
