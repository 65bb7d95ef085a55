"""Builds the sensor that the options describe, checks it, and draws it."""

import sys
from argparse import Namespace

import torch

from torchray.commands.view import recipe, setting
from torchray.extras import optional
from torchray.viz import save_ply
from torchray.viz.mount_check import faults, summary
from torchray.viz.probe import probe
from torchray.viz.sheet import sheet


def run(options: Namespace) -> None:
    if options.serve:
        optional("viser")
    posed = setting.load(options)
    calls = recipe.recipe(options, posed.scene, posed.selection)
    sensor = recipe.build(calls, posed.scene)["sensor"]
    # Only the Python goes to standard output, so that it can be saved as a file.
    for note in (*posed.notes, "Casting. The first time on a machine, that compiles the kernel."):
        print(note, file=sys.stderr)
    torch.manual_seed(0)
    seen = probe(sensor, posed.state, 0)
    sheet(seen, posed.context).save(options.output)
    print(summary(seen), f"Wrote {options.output}.", sep="\n", file=sys.stderr)
    if options.ply is not None:
        save_ply(options.ply, seen.hits.point, valid=seen.returned)
        print(f"Wrote {options.ply}: the hits, in the world frame.", file=sys.stderr)
    for fault in faults(seen):
        print(f"torchray: warning: {fault}", file=sys.stderr)
    if options.serve:
        from torchray.commands.view.live import serve

        calls = serve(posed, calls, options.port)
    print(recipe.source(calls, posed.preamble))
