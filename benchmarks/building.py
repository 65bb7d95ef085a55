"""From meshes to the first hit on one thread, beside Embree's best tree.

Run it under `benchmarks/with-embree`, or it times torchray alone. The meshes are those of `map_lidar`.
"""

import argparse
import json
import os
import sys
import time

import numpy as np
import torch
from tensordict import TensorDict

import torchray
from benchmarks import embree, options, workloads
from torchray.commands.bench import timing

Meshes = list[tuple[np.ndarray, np.ndarray]]


def meshes_of(w: workloads.Workload) -> dict[str, Meshes]:
    """The map in the world's frame, and the robot's meshes in their geoms' frames."""
    model, data, found = w.model, w.kinematics(0), {"map": [], "robot": []}
    geoms = np.flatnonzero(model.geom_type == embree.GEOM.mjGEOM_MESH)
    for geom in geoms[np.unique(model.geom_dataid[geoms], return_index=True)[1]]:
        vertices, faces = embree.triangles(model, geom)
        if model.geom_bodyid[geom]:
            found["robot"].append((vertices, faces))
        else:
            found["map"].append((vertices @ data.geom_xmat[geom].reshape(3, 3).T + data.geom_xpos[geom], faces))
    return found


def with_torchray(meshes: Meshes) -> None:
    """It casts a ray too, since the first cast verifies the trees."""
    scene = torchray.Scene.from_arrays([torchray.Mesh(*mesh) for mesh in meshes])
    ray = TensorDict(origins=torch.zeros(1, 1, 3), directions=torch.ones(1, 1, 3), batch_size=[1])
    torchray.RayCast(scene, max_distance=1)(ray)


def with_embree(meshes: Meshes) -> None:
    for mesh in meshes:
        embree.build(*mesh)


def best_seconds(meshes: Meshes, rounds: int) -> dict[str, float]:
    """Processor time, of all the process's threads. The builders take turns."""
    builders = {"torchray": with_torchray} | ({"Embree": with_embree} if "EMBREE_PEER" in os.environ else {})
    best = dict.fromkeys(builders, np.inf)
    for build in builders.values():
        build([(embree.CUBE, embree.CUBE_FACES)])  # loads the kernel
    for _ in range(rounds):
        for name, build in builders.items():
            start = time.process_time()
            build(meshes)
            best[name] = min(best[name], time.process_time() - start)
    return best


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    options.add_g1(parser)
    parser.add_argument("--meshes", nargs="+", choices=("map", "robot"), default=("map", "robot"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=options.count, default=5)
    parser.add_argument("--json", type=options.output, help="write the results here")
    args = parser.parse_args(argv)
    found, results = meshes_of(workloads.load("map_lidar", 1, args.seed, args.g1)), {}
    report = {"version": timing.REPORT_VERSION, "machine": timing.machine(), "seed": args.seed}
    print(report, flush=True)
    for name in args.meshes:
        triangles, seconds = sum(len(faces) for _, faces in found[name]), best_seconds(found[name], args.rounds)
        results[name] = {"triangles": triangles, "seconds": seconds}
        times = ", ".join(f"{builder} {value:.2f} s" for builder, value in seconds.items())
        ratio = f", ratio {seconds['torchray'] / seconds['Embree']:.2f}" if "Embree" in seconds else ""
        print(f"{name}, {triangles:,} triangles: {times}{ratio}", flush=True)
    if args.json:
        args.json.write_text(json.dumps(report | {"meshes": results}, indent=2) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
