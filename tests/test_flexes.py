"""Cloth, rope and solids through the backends, against mj_rayFlex."""

import mujoco
import numpy as np
import pytest

import torchray
from tests.helpers import close, floats, model_of
from tests.mujoco_family import simulate

FLEXES = """<geom name="floor" type="plane" size="0 0 1"/>
  <flexcomp name="cloth" type="grid" dim="2" count="4 4 1" spacing=".3 .3 .3" pos="-1.2 0 1" radius="0.01">
    <edge equality="true"/><pin id="0"/></flexcomp>
  <flexcomp name="rope" type="grid" dim="1" count="5 1 1" spacing=".2 .2 .2" pos="0 0 1" radius="0.08">
    <edge equality="true"/></flexcomp>
  <flexcomp name="solid" type="grid" dim="3" count="3 3 3" spacing=".3 .3 .3" pos="1.2 0 1" radius="0.01">
    <edge equality="true"/></flexcomp>"""


def flex_rays(model, qpos, origins, directions):
    data = mujoco.MjData(model)
    data.qpos[:] = qpos
    mujoco.mj_fwdPosition(model, data)
    ranges = np.full((len(origins), model.nflex), np.inf)
    for ray, flex in np.ndindex(ranges.shape):
        rope, vertex = model.flex_dim[flex] == 1, np.zeros(1, np.int32)
        # As MuJoCo draws them: a rope by its edges, and the others by their faces.
        t = mujoco.mj_rayFlex(model, data, 0, False, rope, not rope, False, flex, origins[ray], directions[ray], vertex)
        ranges[ray, flex] = t if t >= 0 else np.inf
    hit = np.isfinite(ranges.min(1))
    return np.where(hit, ranges.min(1), 9), np.where(hit, model.ngeom + ranges.argmin(1), -1)


@pytest.mark.parametrize(
    "backend", ["mujoco", "mjbatch", "mujoco_warp", pytest.param("stepped", marks=pytest.mark.slow)]
)
def test_flexes_are_seen_as_they_are_now(backend):
    model, rng = (
        model_of(FLEXES, '<option timestep="0.01"><flag contact="disable"/></option>'),
        np.random.default_rng(0),
    )
    # MuJoCo Warp takes long to compile its step.
    steps, simulator = backend != "mujoco_warp", simulate(backend.replace("stepped", "mujoco_warp"), model, 2)
    source = simulator.create()
    cast = torchray.RayCast(
        source.scene.select(exclude_geoms=["floor"]), max_distance=9, outputs=["distance", "geom_id"]
    )
    origins = rng.uniform((-1, -1, 3), (1, 1, 4), (300, 3))
    directions = rng.uniform((-1.8, -0.4, 1), (1.6, 0.4, 1), (300, 3)) - origins
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    rays = {"origins": floats([origins] * 2), "directions": floats([directions] * 2)}
    for stage in ("start", "scatter", *["step"] * 2 * steps, "reset"):
        if stage == "scatter":
            for qpos in simulator.qpos():
                qpos += rng.normal(0, 0.03, model.nq)
        elif stage == "step":
            simulator.step()
        elif stage == "reset":
            simulator.qpos()[1][:] = model.qpos0
        hits = cast(source.poses().update(rays))
        for env, qpos in enumerate(simulator.qpos()):
            distance, geom = flex_rays(model, qpos, origins, directions)
            assert {source.scene.geom_names[i] for i in geom[geom >= 0]} == {"cloth", "rope", "solid"}
            close(hits["distance"][env], distance, 1e-4)
            close(hits["geom_id"][env], geom, 0)


def test_the_native_backend_refuses_a_flex_by_name():
    source = simulate("mujoco_warp_native", model_of(FLEXES)).create()
    with pytest.raises(torchray.UnsupportedError, match="'cloth' is a flex"):
        torchray.RayCast(source.scene, max_distance=9, allow_approximate=["raycast.native_geometry"])
