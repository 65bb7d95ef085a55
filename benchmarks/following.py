"""What it costs to follow MuJoCo's family, on parkour_depth's model: python -m benchmarks.following [g1.xml]"""

import copy
import sys
import timeit

import mjbatch
import mujoco
import mujoco_warp as mjw
import numpy as np

import torchray
from benchmarks import workloads

WORLDS = 4096


def report(name: str, call) -> None:
    call()
    print(f"{name}: {1e3 * min(timeit.repeat(call, number=1, repeat=3)):.1f} ms", flush=True)


def main() -> None:
    model = workloads.load("parkour_depth", 1, g1=sys.argv[1] if sys.argv[1:] else None).model
    datas = [mujoco.MjData(copy.copy(model)) for _ in range(8)]
    report("mujoco, 8 models", torchray.backends.create("mujoco", data=datas).poses)

    batch = mjbatch.Batch(model, 256, num_threads=1)
    report("mjbatch's forward, 256 simulations", batch.forward)
    report("mjbatch", torchray.backends.create("mjbatch", batch=batch, kinematics=False).poses)
    report("mjbatch's forward, with the fields expanded", batch.forward)

    model.geom_contype[:] = model.geom_conaffinity[:] = 0
    worlds = mjw.put_model(model, batch_sizes={"geom_size": WORLDS, "geom_pos": WORLDS})
    data, rng = mjw.make_data(model, nworld=WORLDS, nconmax=1, njmax=1), np.random.default_rng(0)
    worlds.geom_size.numpy()[:, model.geom_bodyid > 0] *= rng.uniform(0.9, 1.1, (WORLDS, 1, 1))
    worlds.geom_pos.numpy()[:, model.geom_bodyid > 0] += rng.uniform(-0.01, 0.01, (WORLDS, 1, 3))
    report(f"MuJoCo Warp's kinematics, {WORLDS} worlds", lambda: mjw.kinematics(worlds, data))
    backend = torchray.backends.create("mujoco_warp", mj_model=model, model=worlds, data=data, kinematics=False)
    report("mujoco_warp", backend.poses)
    backend.watcher.writes = lambda name: 0
    report("mujoco_warp, told that nothing was written", backend.poses)
    own = backend.scene.variables.encoded
    megabytes = sum(part.nbytes for part in (own.values, own.words, own.simulated)) / 1e6
    print(f"{len(backend.scene.variables.geoms)} variable geoms: {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
