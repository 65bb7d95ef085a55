"""Builds the sensor that the options describe, checks it, and draws it."""

import sys
from argparse import Namespace

import torch

from torchray.extras import optional
from torchray.view import recipe, setting
from torchray.viz import save_ply
from torchray.viz.mount_check import faults
from torchray.viz.probe import Probe, geom_label, probe
from torchray.viz.sheet import sheet


def run(options: Namespace) -> None:
    if options.serve:
        optional("viser")
    stage = setting.load(options)
    calls = recipe.recipe(options, stage.scene, stage.selection)
    sensor = recipe.build(calls, stage.scene)["sensor"]
    # Only the Python goes to standard output, so that it can be saved as a file.
    for note in (*stage.notes, "The first run compiles the kernel, which takes a few seconds."):
        print(note, file=sys.stderr)
    torch.manual_seed(0)
    seen = probe(sensor, stage.state, 0)
    sheet(seen, stage.context).save(options.output)
    print(summary(seen), f"Wrote {options.output}.", sep="\n", file=sys.stderr)
    if options.ply is not None:
        save_ply(options.ply, seen.hits.point, valid=seen.returned)
        print(f"Wrote {options.ply}: the hits, in the world frame.", file=sys.stderr)
    for fault in faults(seen):
        print(f"torchray: warning: {fault}", file=sys.stderr)
    if options.serve:
        from torchray.view.live import serve

        calls = serve(stage, calls, options.port)
    print(recipe.source(calls, stage.preamble))


def summary(seen: Probe) -> str:
    geoms = seen.hits.geom_id[seen.returned].long()
    lines, rays = [f"{seen.valid.float().mean():.0%} of {seen.valid.numel():,} rays return."], seen.returned.numel()
    counts, commonest = geoms.bincount(minlength=1).sort(descending=True, stable=True)
    for count, geom in zip(counts[:4].tolist(), commonest.tolist(), strict=False):
        if count:
            lines.append(f"{count / rays:6.1%} end on {geom_label(seen.scene, geom)}")
    return "\n".join(lines)
